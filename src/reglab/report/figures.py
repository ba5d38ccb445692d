"""Draw and name all charts of a report, and write them to `figures/`."""

import re
from dataclasses import dataclass
from pathlib import Path

from reglab.analysis.comparison import Comparison
from reglab.analysis.conditions import compare_by_test_set
from reglab.analysis.records import CollectedRuns
from reglab.errors import Refusal
from reglab.files import write_bytes, write_text
from reglab.report.charts import Chart, Gallery, use_chart_style
from reglab.report.gain_charts import draw_gain_gallery
from reglab.report.prediction_charts import draw_prediction_gallery
from reglab.report.report_data import ReportData
from reglab.report.searches import SearchSection, build_search_section
from reglab.report.sweep_charts import draw_sweep_gallery
from reglab.report.traces import read_traces
from reglab.report.training_charts import draw_logged_gallery, draw_training_gallery
from reglab.report.weight_charts import draw_weight_gallery

MAX_CONDITIONS = 3  # that get their own charts, a dozen each
FIGURE_FORMATS = ("pdf", "png")
FIGURE_MANIFEST = "figures/.reglab"  # lists the files that reglab wrote and may overwrite

FigureFiles = dict[Chart, dict[str, bytes]]  # rendered bytes, by chart and file format


@dataclass(frozen=True)
class Galleries:
    """All charts of a report.

    Attributes:
        overview: The galleries that span conditions.
        search: The charts and tables of a search's trials, if the runs are its finalists.
        by_condition: The galleries of each comparison. They may be empty.
    """

    overview: list[Gallery]
    search: SearchSection | None
    by_condition: list[list[Gallery]]

    def index_charts(self) -> dict[str, Chart]:
        """Assign each chart a unique file stem, such as `loss` or `confusion-dropout-0.5`.

        Names in the second condition start with `2-`, and so on.
        """
        first, *others = self.by_condition
        first = [*self.overview, *([self.search.gallery] if self.search else []), *first]
        charts: dict[str, Chart] = {}
        for number, galleries in enumerate([first, *others], start=1):
            prefix = f"{number}-" if number > 1 else ""
            for chart in (chart for gallery in galleries for chart in gallery.charts):
                text = (chart.name or chart.title).replace("(baseline)", "").lower()
                stem = (prefix + "-".join(re.findall(r"[a-z0-9_.]+", text))[:60]).strip(".")
                name, duplicate_number = stem or "figure", 1
                while name in charts:
                    duplicate_number += 1
                    name = f"{stem}-{duplicate_number}"
                charts[name] = chart
        return charts


def draw_galleries(report: ReportData, max_conditions: float = MAX_CONDITIONS) -> Galleries:
    """Draw the non-empty galleries of `report`.

    Args:
        report: The runs and their comparisons.
        max_conditions: With more conditions than this, only the overview is drawn.
    """
    comparisons, collected = report.comparisons, report.collected
    overview: list[Gallery] = []
    has_own_charts = len(comparisons) <= max_conditions
    with use_chart_style():
        if len(comparisons) > 1 and len(report.methods.methods) > 1:
            overview = [
                gallery for gallery in [draw_gain_gallery(report.methods)] if gallery.charts
            ]
        elif len(comparisons) > 1 and len(test_sets := compare_by_test_set(collected.runs)) == 1:
            overview, has_own_charts = _draw_comparison(test_sets[0], collected), False
        by_condition = [
            _draw_comparison(c, collected) if has_own_charts else [] for c in comparisons
        ]
        return Galleries(overview, build_search_section(report), by_condition)


def _draw_comparison(comparison: Comparison, collected: CollectedRuns) -> list[Gallery]:
    traces, outlier_labels = read_traces(comparison, collected)
    # Single-setting charts show the top-ranked setting, and its baseline or else the runner-up.
    baseline = comparison.get_baseline(comparison.best)
    featured = traces[:1] + sorted(traces[1:], key=lambda trace: trace.setting is not baseline)[:1]
    galleries = [
        draw_sweep_gallery(comparison),
        draw_training_gallery(traces, outlier_labels, comparison),
        draw_prediction_gallery(traces, featured, collected),
        draw_weight_gallery(traces, featured, collected),
        draw_logged_gallery(traces, comparison),
    ]
    return [gallery for gallery in galleries if gallery.charts]


def write_figures(charts: dict[str, Chart], output_directory: Path) -> FigureFiles:
    """Write each chart to `figures/` as PDF and PNG, and return the contents of the files.

    Stale figures of an earlier report are deleted, since they would be mistaken for current ones.
    Files that the manifest does not list are never overwritten or deleted.
    """
    manifest = output_directory / FIGURE_MANIFEST
    directory = manifest.parent
    old_names = set(manifest.read_text("utf-8").split()) if manifest.exists() else set()
    new_names = {f"{name}.{suffix}" for name in charts for suffix in FIGURE_FORMATS}
    for name in sorted(new_names - old_names):
        if (path := directory / name).exists():
            raise Refusal(f"{path} was not written by reglab, and would be overwritten: move it")
    directory.mkdir(exist_ok=True)
    write_text(manifest, "\n".join(sorted(old_names | new_names)))  # valid if interrupted below
    files = {c: {s: c.figure.to_bytes(s) for s in FIGURE_FORMATS} for c in charts.values()}
    for name, chart in charts.items():
        for suffix, content in files[chart].items():
            write_bytes(directory / f"{name}.{suffix}", content)
    for path in directory.iterdir():
        if path.name in old_names - new_names:
            path.unlink()
    write_text(manifest, "\n".join(sorted(new_names)))
    return files
