"""The tables of a report as formatted cells, shared by the terminal, the page and the markup."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import UNSUCCESSFUL_OUTCOMES, Setting
from reglab.report import formatting
from reglab.report.formatting import format_compared_heading, format_estimate, format_score_cell

SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}
OUTCOME_MARKS = {"win": "↑", "loss": "↓", "tie": "", "": ""}
RANKING_HEADER = [
    *("setting", "seeds", "validation", "test", "gain", "adjusted p"),
    *("generalisation gap", "weight norm"),
]
BRIEF_RANKING_HEADER = ["setting", "n", "val", "test", "gain", "adj. p", "gen. gap", "weight norm"]


@dataclass(frozen=True)
class Table:
    """A table of formatted cells.

    Attributes:
        header: The column headings.
        rows: Each is a label, followed by numbers.
        caption: The text below the table.
        name: The stem of its file name and of its LaTeX label.
        bold_cells: The (row, column) of each cell to emphasise, as the caption explains.
        footer_length: The number of final rows that summarise the others.
    """

    header: list[str]
    rows: list[list[str]]
    caption: str
    name: str = "table"
    bold_cells: Collection[tuple[int, int]] = ()
    footer_length: int = 0


def build_ranking_table(
    comparison: Comparison, settings: Sequence[Setting], *, brief: bool = False
) -> Table:
    """Build the main table. If `comparison` has only one setting, it has a row per measure instead.

    Args:
        comparison: The source of the scores.
        settings: The settings that get a row, including the best. The references follow them.
        brief: Fit 80 columns: abbreviate the headings, and show intervals only for test scores.
    """
    if len(comparison.ranked) == 1:
        return _build_splits_table(comparison, brief)
    measure, rows = comparison.measure, []
    for setting in [*settings, *comparison.references.values()]:
        val = setting.get_estimate(comparison.ranking_metric)
        val = val or setting.get_estimate(comparison.val_metric)
        gain = formatting.format_gain(comparison.get_difference(setting), comparison)
        row = [
            _format_row_label(comparison, setting),
            str(len(setting.finished)),
            format_score_cell(val, measure, interval=not brief),
            format_score_cell(setting.get_estimate(comparison.test_metric), measure),
            "baseline" if comparison.is_baseline(setting) else gain,
            formatting.format_p_value(comparison.p_holm.get(setting)),
            format_estimate(comparison.compute_gap(setting), measure, interval=not brief),
            format_estimate(setting.get_estimate("weights/norm"), "norm", interval=False),
        ]
        rows.append(row)
    best_rows = [settings.index(comparison.best)] if comparison.best.finished else []
    bold_cells = [(row, column) for row in best_rows for column in (0, 2, 3)]
    header = BRIEF_RANKING_HEADER if brief else RANKING_HEADER
    caption = _describe_ranking(comparison, len(settings), brief)
    return Table(header, rows, caption, "results", bold_cells)


def _describe_ranking(comparison: Comparison, row_count: int, brief: bool) -> str:
    heading = formatting.capitalize_first(format_compared_heading(comparison))
    caption = f"{heading}, ranked on validation"
    if comparison.ranking_metric != comparison.val_metric:
        caption += ", corrected for the gain from choosing the epoch there"
    if comparison.by_option and row_count < len(comparison.ranked):
        caption += ", each option at its best value"
    caption = f"{caption}; the first is bold. {describe_intervals([comparison])}".rstrip()
    baseline = "the baseline"
    if len(comparison.baselines) > 1:
        baseline += " that shares the setting's other options"
    direction = "higher" if comparison.sign > 0 else "lower"
    n, p, gap = (
        ("n: seeds. ", "Adj. p", "Gen. gap (generalisation gap)")
        if brief
        else ("", "Adjusted p", "Generalisation gap")
    )
    return (
        f"{caption} {n}Gain: how much {direction} the test score is than that of {baseline}. "
        f"{p}: its p value, with Holm's correction for testing several settings. {gap}: how much "
        "worse the score is on test than on the training data. Weight norm: the L2 norm of "
        "all weights."
    )


def describe_intervals(comparisons: Sequence[Comparison]) -> str:
    """Return the sentence that explains ±, or an empty string if there are no intervals."""
    has_seeds = any(len(setting.finished) > 1 for c in comparisons for setting in c.ranked)
    units = {c.sampling_unit for c in comparisons if c.best.finished} or {""}
    if "" not in units:
        sources = f"test {' or '.join(f'{unit}s' for unit in sorted(units))}"
        sources = f"seeds and {sources}" if has_seeds else f"{sources}, for this one seed"
        return f"± is the 95% interval over {sources}."
    if not any(run.jackknife for comparison in comparisons for run in comparison.runs):
        reason = "these runs stored no test predictions"
        return f"± is the 95% interval over seeds alone: {reason}." if has_seeds else ""
    return (
        "± is the 95% interval over seeds and test samples, but over seeds alone where a run "
        "stored no test predictions, or too few."
    )


def build_further_tables(
    comparison: Comparison, settings: Sequence[Setting], measures: Sequence[str]
) -> list[Table]:
    """Build the tables of the further test sets and of the further `measures`, if there are any."""
    extra_tests = _build_extra_tests_table(comparison, settings)
    return list(filter(None, [extra_tests, _build_measures_table(comparison, settings, measures)]))


def _build_extra_tests_table(comparison: Comparison, settings: Sequence[Setting]) -> Table | None:
    """Build a column per test set: each baseline's score, and each other setting's gain over it."""
    if not comparison.extra_tests:
        return None
    splits, rows = ["test", *comparison.extra_tests], []
    references = comparison.references.values()
    references_with_scores = [
        r for r in references if r.get_scores(f"{splits[1]}/{comparison.measure}")
    ]
    for setting in [*settings, *references_with_scores]:
        rows.append([_format_row_label(comparison, setting)])
        for split in splits:
            estimate = setting.get_estimate(f"{split}/{comparison.measure}")
            cell = format_score_cell(estimate, comparison.measure)
            if len(comparison.ranked) > 1 and not comparison.is_baseline(setting):
                cell = formatting.format_gain(
                    comparison.get_difference(setting, split=split), comparison
                )
            rows[-1].append(cell)
    caption = f"{formatting.capitalize_first(format_compared_heading(comparison))} on each test set"
    if len(comparison.ranked) > 1:
        caption += ": the baseline's score, and each setting's paired gain over it"
    header = ["setting", *(split.removeprefix("test_") for split in splits)]
    return Table(header, rows, f"{caption}. None of them affects selection.", "test-sets")


def _build_measures_table(
    comparison: Comparison, settings: Sequence[Setting], measures: Sequence[str]
) -> Table | None:
    """Build a table of test scores for the `measures` that the main table lacks, if there are any.

    The loss is omitted if the settings have different loss functions.
    """
    omitted = {comparison.measure, "loss"} if comparison.losses_differ else {comparison.measure}
    measures = [measure for measure in measures if measure not in omitted]
    if len(comparison.ranked) == 1 or not measures:
        return None
    rows = []
    for setting in [*settings, *comparison.references.values()]:
        cells = [format_score_cell(setting.get_estimate(f"test/{m}"), m) for m in measures]
        rows.append([_format_row_label(comparison, setting), *cells])
    caption = "Other scores on test. They neither rank the settings nor judge them."
    headings = [format_compared_heading(comparison, measure) for measure in measures]
    return Table(["setting", *headings], rows, caption, "scores")


def _build_splits_table(comparison: Comparison, brief: bool) -> Table:
    """Build the table for one setting: a row per measure, and a column per split and reference."""
    references, rows = comparison.references, []
    columns = [(comparison.best, split, split == "test" or not brief) for split in SPLIT_NAMES]
    columns += [(reference, "test", False) for reference in references.values()]
    for measure in comparison.measures:
        rows.append([format_compared_heading(comparison, measure)])
        for setting, split, with_interval in columns:
            estimate = setting.get_estimate(f"{split}/{measure}")
            rows[-1].append(format_score_cell(estimate, measure, interval=with_interval))
    header = ["score", *(SPLIT_NAMES if brief else SPLIT_NAMES.values()), *references]
    note = "The references are scored on test." if references else ""
    return Table(header, rows, f"{describe_intervals([comparison])} {note}".strip(), "results")


def _format_row_label(comparison: Comparison, setting: Setting) -> str:
    counts = {outcome: setting.count_runs(outcome) for outcome in UNSUCCESSFUL_OUTCOMES}
    remarks = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    return comparison.get_label(setting) + (f" ({remarks})" if remarks else "")
