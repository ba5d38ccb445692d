"""The tables of methods against conditions, as formatted cells."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median_high, mode

from reglab.analysis.baseline import find_enabled_regularizers
from reglab.analysis.comparison import Comparison
from reglab.analysis.method_groups import BASELINE
from reglab.analysis.methods import OUTCOMES, MethodComparison, MethodResult
from reglab.analysis.records import format_options
from reglab.files import MISSING_CELL
from reglab.report import formatting
from reglab.report.names import name_conditions, name_data, name_methods
from reglab.report.report_data import ReportData
from reglab.report.text_tables import OUTCOME_MARKS, SPLIT_NAMES, Table, describe_intervals
from reglab.storage.options import Options, format_compact

RECORD_HEADING = "wins/ties/losses"


def build_overview_tables(report: ReportData) -> list[Table]:
    """Build the tables over all conditions, the main one first. With one method, it has scores."""
    methods, extra_tests = report.methods, report.methods_by_extra_test
    if methods.methods == [BASELINE]:
        return [_build_scores_table(methods)]
    tables = [_build_gain_table(methods), _build_strength_table(methods)]
    return [*tables, _build_test_sets_table([methods, *extra_tests])] if extra_tests else tables


def build_extra_gain_tables(report: ReportData) -> list[Table]:
    """Build the main table again for each further test set."""
    return [_build_gain_table(m) for m in report.methods_by_extra_test if len(m.methods) > 1]


def _build_gain_table(methods: MethodComparison) -> Table:
    """Build the baseline's score and each method's gain on `methods.split`, with their records."""

    def format_cell(result: MethodResult) -> str:
        comparison, metric = result.comparison, f"{split}/{result.comparison.measure}"
        if result.setting.count_runs("diverged"):
            return "diverged"
        if result.method == BASELINE:
            return formatting.format_score_cell(result.setting.get_estimate(metric), metric)
        differences = (
            other.get_difference(split) for other in methods.results[comparison].values()
        )
        magnitude = median_high(
            [max(abs(d.mean), d.interval or 0) for d in differences if d] or [0]
        )
        gain = formatting.format_gain(result.get_difference(split), comparison, magnitude)
        return gain + OUTCOME_MARKS[result.get_outcome(split)]

    split, order = methods.split, _order_methods(methods)
    table = _build_grid(methods, format_cell, with_measures=True)
    records = [_format_record(methods, method) for method in order]
    ranks = [formatting.format_rank(methods.get_mean_rank(method), len(order)) for method in order]
    bold_cells = {
        (row, 1 + order.index(method))
        for row, results in enumerate(methods.results.values())
        for method, result in results.items()
        if methods.ranks.get(result)
        == min(methods.ranks.get(r, len(order)) for r in results.values())
    }
    subject = "Test" if split == "test" else f"On the test set {split.removeprefix('test_')}:"
    caption = (
        f"{subject} {_describe_measure(methods)} of the baseline{_name_common_data(methods)}, and "
        "each method's gain over it at the strength chosen on validation. "
        f"{describe_baseline(methods)} A positive gain is better, and the best in each condition "
        f"is bold. {describe_intervals(methods.conditions)} A win (↑) or a loss (↓) is a paired "
        "interval that excludes 0. A mean rank's 95% interval is over conditions."
    )
    rows = [*table.rows, [RECORD_HEADING, *records], ["mean rank", *ranks]]
    name = "comparison" if split == "test" else f"comparison-{split.removeprefix('test_')}"
    table = replace(table, rows=rows, caption=caption, name=name, bold_cells=bold_cells)
    return _orient_table(replace(table, footer_length=2), methods)


def _build_test_sets_table(by_split: Sequence[MethodComparison]) -> Table:
    """Build each method's mean rank and record, with a column per test set in `by_split`."""
    names, rows = name_methods(by_split[0]), []
    for method in _order_methods(by_split[0]):
        rows.append([names[method]])
        for methods in by_split:
            rank = formatting.format_rank(methods.get_mean_rank(method), len(names), interval=False)
            record = _format_record(methods, method)
            rows[-1].append(rank if record == MISSING_CELL else f"{rank} ({record})")
    header = ["method", *(methods.split.removeprefix("test_") for methods in by_split)]
    caption = f"Mean rank ({RECORD_HEADING}) on each test set. None of them affects selection."
    return Table(header, rows, caption, "test-sets")


def _build_strength_table(methods: MethodComparison) -> Table:
    def format_cell(result: MethodResult) -> str:
        strength = result.group.strength
        options = strength | result.group.tuned_options
        if result.method == BASELINE:
            options = own_regularizers[result.comparison] | options
        if len(options) == 1 and options == strength and "+" not in result.method:
            return format_compact(*options.values())
        return format_options(options, options) or MISSING_CELL

    own_regularizers = _split_baseline_regularizers(methods)[1]
    table = _build_grid(methods, format_cell)
    if all(row[1] == MISSING_CELL for row in table.rows):  # nothing was chosen for the baseline
        header, *rows = ([label, *cells] for label, _, *cells in (table.header, *table.rows))
        table = replace(table, header=header, rows=rows)
    caption = "The strength, and any other option that varies, as chosen on validation."
    return _orient_table(replace(table, caption=caption, name="strengths"), methods)


def _build_scores_table(methods: MethodComparison) -> Table:
    """Build a row per condition and a column per split, for the best setting on validation."""
    extra_tests = dict.fromkeys(split for c in methods.conditions for split in c.extra_tests)
    splits = SPLIT_NAMES | {split: split.removeprefix("test_") for split in extra_tests}
    rows = []
    for label, condition in zip(_label_conditions(methods), methods.conditions, strict=True):
        estimates = [condition.best.get_estimate(f"{s}/{condition.measure}") for s in splits]
        rows.append(
            [label, *(formatting.format_score_cell(e, condition.measure) for e in estimates)]
        )
    caption = f"{_describe_measure(methods)} by split{_name_common_data(methods)}. "
    if intervals := describe_intervals(methods.conditions):
        caption += f"{intervals} On training and validation, it is over seeds alone."
    return Table(
        ["condition", *splits.values()], rows, formatting.capitalize_first(caption), "comparison"
    )


def _build_grid(
    methods: MethodComparison,
    format_cell: Callable[[MethodResult], str],
    with_measures: bool = False,
) -> Table:
    """Build a row per condition and a column per method."""
    names, order = name_methods(methods), _order_methods(methods)
    labels = _label_conditions(methods) if with_measures else name_conditions(methods.conditions)
    rows = [
        [label, *(format_cell(results[m]) if m in results else MISSING_CELL for m in order)]
        for label, results in zip(labels, methods.results.values(), strict=True)
    ]
    return Table(["condition", *(names[method] for method in order)], rows, "", "")


def _orient_table(table: Table, methods: MethodComparison) -> Table:
    """Give the rows to the methods if they outnumber the rows of `table`, so that it is narrow."""
    if len(methods.methods) <= len(methods.conditions) + 2:
        return table
    header, *rows = map(list, zip(table.header, *table.rows, strict=True))
    bold_cells = {(column - 1, row + 1) for row, column in table.bold_cells}
    return Table(["method", *header[1:]], rows, table.caption, table.name, bold_cells)


def _order_methods(methods: MethodComparison) -> list[str]:
    return sorted(methods.methods, key=lambda method: method != BASELINE)


def _label_conditions(methods: MethodComparison) -> list[str]:
    """Name the conditions, each with its measure unless that is the most common one."""
    measures = list(map(formatting.get_compared_name, methods.conditions))
    pairs = zip(name_conditions(methods.conditions), measures, strict=True)
    return [name if measure == mode(measures) else f"{name} ({measure})" for name, measure in pairs]


def _describe_measure(methods: MethodComparison) -> str:
    measures = list(map(formatting.format_compared_heading, methods.conditions))
    if len(set(measures)) == 1:
        return measures[0]
    others = dict.fromkeys(measure for measure in measures if measure != mode(measures))
    return f"{mode(measures)}, or where marked {' or '.join(others)},"


def _name_common_data(methods: MethodComparison) -> str:
    """Return ` on NAME` if all conditions have one data set, which their names then omit."""
    name, *others = {name_data(condition.baseline.options) for condition in methods.conditions}
    return "" if others else f" on {name}"


def describe_baseline(methods: MethodComparison) -> str:
    """Return a sentence that names the regularisers that the baseline has."""
    common, own = _split_baseline_regularizers(methods)
    text = format_options(common, common)
    if any(own.values()):
        text += (
            f"{', and other ' if text else ''}regularisers in some conditions (see the strengths)"
        )
    return f"The baseline has {text or 'no regulariser'}."


def _split_baseline_regularizers(
    methods: MethodComparison,
) -> tuple[Options, dict[Comparison, Options]]:
    """Return the regularisers that every condition's baseline has, and each one's others."""
    enabled = {
        condition: find_enabled_regularizers(results[BASELINE].setting.options)
        for condition, results in methods.results.items()
    }
    first, *others = enabled.values()
    common = {key: x for key, x in first.items() if all(o.get(key) == x for o in others)}
    return common, {c: {k: x for k, x in enabled[c].items() if k not in common} for c in enabled}


def _format_record(methods: MethodComparison, method: str) -> str:
    counts = methods.count_outcomes(method)
    return "/".join(str(counts[outcome]) for outcome in OUTCOMES) if counts else MISSING_CELL
