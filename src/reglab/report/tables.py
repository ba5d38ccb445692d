"""The rows of the CSV files: results, summary, comparison and references."""

from collections.abc import Iterable, Sequence
from typing import Any

from reglab.analysis import records
from reglab.analysis.baseline import get_regularization_key
from reglab.analysis.methods import MethodComparison, MethodResult
from reglab.analysis.records import UNSUCCESSFUL_OUTCOMES, RunRecord, find_varying_keys
from reglab.analysis.statistics import Estimate
from reglab.files import Record
from reglab.report.report_data import ReportData
from reglab.storage.identity import SPLIT_DIGEST_OPTIONS
from reglab.storage.options import Options, format_value


def build_result_rows(runs: Sequence[RunRecord]) -> list[Record]:
    """Return the rows of `results.csv`: one per run, least regularised first."""
    keys, metrics = find_varying_keys(runs), _list_metrics(runs)
    other_keys = list(dict.fromkeys(key for run in runs for key in run.options if key not in keys))
    return [
        {
            "run": run.directory.path.resolve().name,
            **_build_option_columns(run.options, keys),
            "seed": run.seed,
            "status": run.result.status,
            **{metric: run.metrics.get(metric) for metric in metrics},
            "best_epoch": run.result.best_epoch,
            "epochs_run": run.result.epochs_run,
            "seconds": run.result.seconds,
            "message": run.result.message,
            **_build_option_columns(run.options, other_keys),
            "folder": str(run.directory.path),
        }
        for run in sorted(runs, key=lambda r: (get_regularization_key(r.options, keys), r.seed))
    ]


def build_summary_rows(report: ReportData) -> list[Record]:
    """Return the rows of `summary.csv`: one per setting, by condition and then by rank."""
    keys, metrics = find_varying_keys(report.collected.runs), _list_metrics(report.collected.runs)
    rows = []
    for comparison in report.comparisons:
        for rank, setting in enumerate(comparison.ranked, start=1):
            difference = comparison.get_difference(setting)
            row = _build_option_columns(setting.options, keys) | {"n": len(setting.finished)}
            for metric in metrics:
                row |= _build_estimate_columns(metric, setting.get_estimate(metric))
            row |= {
                "rank": rank if setting.finished else None,
                "is_baseline": comparison.is_baseline(setting),
                "baseline_rank": comparison.ranked.index(comparison.get_baseline(setting)) + 1,
                "judged_on": comparison.test_metric,
                **_build_estimate_columns("gap", comparison.compute_gap(setting)),
                **_build_estimate_columns("difference", difference),
                "pairs": difference and difference.n,
                "p": difference.p if difference and setting in comparison.p_holm else None,
                "p_holm": comparison.p_holm.get(setting),
                **{outcome: setting.count_runs(outcome) for outcome in UNSUCCESSFUL_OUTCOMES},
            }
            for split in (methods.split for methods in report.methods_by_extra_test):
                difference = comparison.get_difference(setting, split=split)
                row |= _build_estimate_columns(f"{split}/difference", difference)
            rows.append(row)
    return rows


def build_comparison_rows(report: ReportData) -> list[Record]:
    """Return the rows of `comparison.csv`: one per condition and method."""
    keys = ["data", "data.train_size", *(key for c in report.comparisons for key in c.condition)]
    methods, rows = report.methods, []
    for condition, results in methods.results.items():
        for method, result in results.items():
            setting, strength = result.setting, result.group.strength
            difference = result.get_difference()
            row = {
                "method": method,
                **_build_option_columns(setting.options | condition.condition, keys),
                "strength": _format_strength(strength),
                "setting": records.format_options(setting.options, condition.varying_keys),
                "candidates": len(result.group.candidates),
                "n": len(setting.finished),
                "judged_on": condition.test_metric,
                "higher_is_better": condition.sign > 0,
                **_build_estimate_columns("val", setting.get_estimate(condition.ranking_metric)),
                **_build_test_columns(methods, result, ""),
                "p": difference and difference.p,
                "p_holm": methods.p_holm.get(result),
            }
            for extra in report.methods_by_extra_test:
                extra_result = extra.results.get(condition, {}).get(method)
                row |= _build_test_columns(extra, extra_result, f"{extra.split}/")
            rows.append(row)
    return rows


def _format_strength(strength: Options) -> Any:
    """Return the value of a single option, or the overrides of several."""
    if len(strength) == 1:
        return next(iter(_build_option_columns(strength, strength).values()))
    return records.format_options(strength, strength) or None


def _build_test_columns(
    methods: MethodComparison, result: MethodResult | None, prefix: str
) -> Record:
    """Return the columns of `result` on the test set `methods.split`; empty cells if it is None."""
    split = methods.split
    score = result.setting.get_estimate(f"{split}/{result.comparison.measure}") if result else None
    return {
        **_build_estimate_columns(f"{prefix}score", score),
        **_build_estimate_columns(
            f"{prefix}difference", result.get_difference(split) if result else None
        ),
        f"{prefix}outcome": result and result.get_outcome(split),
        f"{prefix}rank": methods.ranks.get(result) if result else None,
    }


def build_reference_rows(runs: Sequence[RunRecord]) -> list[Record]:
    """Return the rows of `references.csv`, with means over seeds.

    There is one row per reference model and combination of the options that affect its scores.
    """
    keys = [key for key in find_varying_keys(runs) if key.partition(".")[0] in SPLIT_DIGEST_OPTIONS]
    groups = records.group_runs(runs, lambda run: records.format_options(run.options, keys))
    rows = []
    for group in groups.values():
        option_columns = _build_option_columns(group[0].options, keys)
        for model, reference in records.build_reference_settings(group).items():
            row = {"model": model, **option_columns, "n": len(reference.runs)}
            for metric in _list_metrics(reference.runs):
                columns = _build_estimate_columns(metric, reference.get_estimate(metric))
                row |= {metric: columns.pop(f"{metric}_mean")} | columns
            rows.append(row)
    return rows


def _list_metrics(runs: Iterable[RunRecord]) -> list[str]:
    """Return the metrics in column order: by split, loss and accuracy first; then all others."""
    names = {name for run in runs for name in run.metrics}
    other_measures = {name.partition("/")[2] for name in names} - {"loss", "acc"}
    measures = ["loss", "acc", *sorted(other_measures)]
    ordered = [f"{split}/{measure}" for split in ("train", "val", "test") for measure in measures]
    return [name for name in ordered if name in names] + sorted(names.difference(ordered))


def _build_option_columns(options: Options, keys: Iterable[str]) -> Record:
    """Lists are formatted as on the command line, so that pandas can group by their column."""
    values = {key: options.get(key) for key in keys}
    return {k: format_value(v) if isinstance(v, list) else v for k, v in values.items()}


def _build_estimate_columns(name: str, estimate: Estimate | None) -> Record:
    """Only quantities measured on the test set have a `ci95_full` column."""
    is_test_score = name.startswith(("test/", "test_")) or name in ("gap", "difference", "score")
    fields = ("mean", "ci95", "ci95_full") if is_test_score else ("mean", "ci95")
    return {f"{name}_{field}": estimate and getattr(estimate, field) for field in fields}
