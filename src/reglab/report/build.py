"""Writing a report: four CSV files, an HTML page and, on request, figure files."""

from collections.abc import Sequence
from pathlib import Path

from reglab.errors import format_error
from reglab.files import to_csv, write_text
from reglab.report import figures, tables
from reglab.report.page import render_page
from reglab.report.report_data import ReportData, ReportOptions, load_report_data
from reglab.storage.directories import require_no_foreign_files


def write_report(
    directories: Sequence[Path],
    output_directory: Path,
    options: ReportOptions | None = None,
    with_figures: bool = False,
) -> ReportData:
    """Write the CSV files and `report.html`, and return the data that they show.

    Args:
        directories: The output directories or run directories to read.
        output_directory: Where to write the files.
        options: The baseline, the conditions and the runs to include.
        with_figures: Also write each figure as PDF and PNG. Existing figures are always updated.
    """
    require_no_foreign_files(output_directory)
    report = load_report_data(directories, output_directory, options)
    output_directory.mkdir(parents=True, exist_ok=True)
    rows_by_path = {
        output_directory / "results.csv": tables.build_result_rows(report.collected.runs),
        output_directory / "summary.csv": tables.build_summary_rows(report),
        output_directory / "comparison.csv": tables.build_comparison_rows(report),
        output_directory / "references.csv": tables.build_reference_rows(report.collected.runs),
    }
    for path, rows in rows_by_path.items():
        try:
            if rows:
                write_text(path, to_csv(rows))
            else:  # runs of format 1 have no references
                path.unlink(missing_ok=True)
        except PermissionError as error:  # a file locked by a spreadsheet must not abort the report
            report.collected.problems.append(f"not updated: {format_error(error)}")
    galleries, figure_files = figures.draw_galleries(report), {}
    if with_figures or (output_directory / figures.FIGURE_MANIFEST).exists():
        charts = galleries.index_charts()
        figure_files = figures.write_figures(charts, output_directory)
    for run in report.collected.runs:  # record every read error before the page lists them
        report.collected.get_history(run)
    write_text(report.page_path, render_page(report, galleries, figure_files))
    return report
