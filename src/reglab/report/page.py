"""Render `report.html`: a self-contained file that needs no network and runs no script."""

import re
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import RunRecord, Setting, find_varying_keys, format_options
from reglab.files import to_csv
from reglab.report import listing, markup, method_tables, tables
from reglab.report.answers import build_answer
from reglab.report.charts import COLORS, GRID_COLOR, MUTED_COLOR, TEXT_COLOR, Chart, Gallery
from reglab.report.figures import FigureFiles, Galleries
from reglab.report.names import name_conditions
from reglab.report.report_data import ReportData
from reglab.report.sweep_charts import exclude_outliers
from reglab.report.text_tables import Table, build_further_tables, build_ranking_table
from reglab.report.verdict import build_verdict
from reglab.storage.directories import select_summaries

MAX_ROWS = 24  # in the ranking table; the full table is in a collapsed section below it
THEME_VARIABLES = {  # chart colours that are replaced by the CSS variables of style.css
    TEXT_COLOR: "text",
    MUTED_COLOR: "muted",
    GRID_COLOR: "grid",
    "#ffffff": "background",
    COLORS[0]: "blue",
}
MEDIA_TYPES = {"svg": "image/svg+xml", "pdf": "application/pdf", "png": "image/png"}
CSV_BUILDERS = {"summary": tables.build_summary_rows, "comparison": tables.build_comparison_rows}
ENVIRONMENT = Environment(
    loader=PackageLoader("reglab.report", "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_page(
    report: ReportData, galleries: Galleries, files: FigureFiles, in_notebook: bool = False
) -> str:
    """Return the report as HTML.

    Args:
        report: The runs and their comparisons.
        galleries: The result of `draw_galleries`.
        files: PDF and PNG files to embed as downloads, from `write_figures`. May be empty.
        in_notebook: Whether to return a fragment for a notebook cell, which ends after the first
            charts, instead of a complete document.
    """
    runs, has_conditions = report.collected.runs, len(report.comparisons) > 1
    chart_names = {chart: name for name, chart in galleries.index_charts().items()}
    varying_keys = find_varying_keys(runs)
    common_keys = [key for key in runs[0].options if all(key in run.options for run in runs)]
    constant_keys = [key for key in common_keys if key not in varying_keys]
    names = name_conditions(report.comparisons)
    sections = zip(report.comparisons, names, galleries.by_condition, strict=True)
    template = ENVIRONMENT.get_template("cell.html.jinja" if in_notebook else "page.html.jinja")
    return template.render(
        report=report,
        answer=build_answer(report),
        galleries=galleries,
        overview_tables=method_tables.build_overview_tables(report) if has_conditions else [],
        extra_tables=method_tables.build_extra_gain_tables(report) if has_conditions else [],
        sections=[_build_section(report, *section) for section in sections],
        commands=dict.fromkeys(report.collected.commands),
        shared_options=format_options(runs[0].options, constant_keys),
        metadata=_collect_run_metadata(runs),
        embed_figure=lambda chart: _embed_figure(chart, chart_names[chart], files.get(chart, {})),
        export_table=_export_table,
        export_csv=lambda name: _to_data_url("csv", to_csv(CSV_BUILDERS[name](report)).encode()),
        has_files=bool(files),
        in_notebook=in_notebook,
        listing=listing,
    )


def _to_data_url(suffix: str, content: bytes) -> str:
    media_type = MEDIA_TYPES.get(suffix, "text/plain;charset=utf-8")
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def _export_table(table: Table, brief_table: Table | None = None) -> dict[str, tuple[str, str]]:
    """Return the file name and the URL of `table` in each markup language.

    LaTeX takes `brief_table` if there is one, because a printed page is narrow.
    """
    exports = {
        "LaTeX": ("tex", markup.render_latex_table(brief_table or table)),
        "Markdown": ("md", markup.render_markdown_table(table)),
    }
    return {
        language: (f"{table.name}.{suffix}", _to_data_url(suffix, f"{text}\n".encode()))
        for language, (suffix, text) in exports.items()
    }


def _embed_figure(chart: Chart, name: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Return the chart as inline SVG that follows the page's theme, and its download links."""
    files = files | {"svg": chart.figure.to_bytes("svg")}
    svg = files["svg"].decode()
    svg = re.sub(r'<g id="\w+\.?\w*"', "<g", svg[svg.index("<svg") :])  # IDs repeat across charts
    svg = re.sub(r"<style.*?</style>", "", svg)  # it would apply to the whole page
    for color, variable in THEME_VARIABLES.items():
        svg = re.sub(rf'(fill|stroke): {color}(?=[;"])', rf"\1: var(--{variable})", svg)
    links = {f"{name}.{suffix}": _to_data_url(suffix, content) for suffix, content in files.items()}
    return {"svg": svg, "links": links}


def _build_section(
    report: ReportData, comparison: Comparison, name: str, galleries: Sequence[Gallery]
) -> dict[str, Any]:
    top_settings = comparison.get_top_settings(MAX_ROWS)
    is_truncated = len(top_settings) < len(comparison.ranked)
    can_select = not galleries and comparison.condition.keys() <= comparison.best.options.keys()
    return {
        "comparison": comparison,
        "name": name,
        "data_summaries": select_summaries(run.result.data_summary for run in comparison.runs),
        "columns": report.collected.columns.get(comparison.best.runs[0].result.data_fingerprint),
        "verdict": build_verdict(comparison) if len(report.comparisons) > 1 else None,
        "table": _build_table_context(comparison, top_settings),
        "further_tables": build_further_tables(comparison, top_settings, comparison.measures),
        "full_table": _build_table_context(comparison, comparison.ranked) if is_truncated else None,
        "galleries": galleries,
        "chart_command": report.format_command(where=comparison.condition) if can_select else "",
    }


def _build_table_context(comparison: Comparison, settings: Sequence[Setting]) -> dict[str, Any]:
    """Return a ranking table, with each row's gain as an error bar, so that right is better.

    A bar is (lower bound, mean, upper bound). Bars and `zero` are scaled to the range [0, 100].
    """
    bars = {}
    for setting in exclude_outliers(comparison, settings):
        if difference := comparison.get_difference(setting):
            mean, half_width = comparison.sign * difference.mean, difference.interval or 0
            bars[setting] = (mean - half_width, mean, mean + half_width)
    values = [0, *(value for bar in bars.values() for value in bar)]
    low, span = min(values), max(values) - min(values) or 1
    return {
        "content": build_ranking_table(comparison, settings),
        "brief_content": build_ranking_table(comparison, settings, brief=True),
        "settings": [*settings, *comparison.references.values()],
        "zero": round(-100 * low / span, 1),
        "bars": {key: [round(100 * (x - low) / span, 1) for x in bar] for key, bar in bars.items()},
    }


def _collect_run_metadata(runs: Sequence[RunRecord]) -> dict[str, str]:
    """Return the distinct seeds, devices and package versions of `runs`, in order of appearance."""
    metadata: dict[str, list[str]] = {}
    for run in runs:
        run_metadata = {"seeds": str(run.seed), "device": run.result.device, **run.result.versions}
        for name, value in run_metadata.items():
            if value:
                metadata.setdefault(name, []).append(value)
    return {name: ", ".join(dict.fromkeys(values)) for name, values in metadata.items()}
