"""The verdict: what a comparison shows, in sentences."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_low
from typing import Self

from reglab.analysis.comparison import Comparison
from reglab.files import format_count
from reglab.report import formatting, recommendations
from reglab.report.diagnosis import diagnose_no_learning, iterate_diagnoses
from reglab.report.effects import describe_effects
from reglab.report.formatting import format_difference, get_compared_name
from reglab.report.recommendations import Recommendation
from reglab.storage.options import format_compact

MAX_LISTED_SETTINGS = 3


@dataclass(frozen=True)
class Verdict:
    """The conclusion of a comparison.

    Attributes:
        headline: The result in one sentence.
        detail: The evidence for it.
        notes: Effects of single options, diagnoses, caveats and recommendations.
        run: The directory of the run that validation selected, if there are several runs.
        recommendations: Changes to the command, most important first.
    """

    headline: str
    detail: str
    notes: list[str]
    run: Path | None = None
    recommendations: list[Recommendation] = field(default_factory=list)

    @classmethod
    def from_findings(
        cls,
        headline: str,
        detail: str,
        findings: Iterable[str | Recommendation],
        run: Path | None = None,
    ) -> Self:
        """Build a verdict whose notes and recommendations are `findings`, in their order."""
        items = [Recommendation(item) if isinstance(item, str) else item for item in findings]
        notes = [item.note for item in items if item.note]
        return cls(headline, detail, notes, run, [item for item in items if item.overrides])

    def __str__(self) -> str:
        return "\n- ".join([f"{self.headline} {self.detail}".strip(), *self.notes])


def build_verdict(comparison: Comparison) -> Verdict:
    """Summarise `comparison` as a headline, its evidence and notes."""
    if not comparison.best.finished:
        return _build_no_result_verdict(comparison)
    if not (best_run := comparison.best_run):
        remedy = "Nothing can be chosen by it: monitor another score, or validate on more samples."
        return Verdict(f"No answer: {comparison.val_metric} is undefined on this data.", remedy, [])
    run = best_run.directory.path if len(comparison.runs) > 1 else None
    grid = list(recommendations.recommend_grid_values(comparison))
    findings: list[str | Recommendation] = [
        *iterate_diagnoses(comparison),
        *_describe_shrinkage(comparison),
        *recommendations.recommend_folds_and_epochs(comparison),
    ]
    divergence = _describe_divergence(comparison)
    if failure := diagnose_no_learning(comparison):
        headline, detail = failure
    else:
        describe = (
            _describe_best_setting if len(comparison.ranked) > 1 else _describe_single_setting
        )
        headline, detail = describe(comparison)
        findings = [*describe_effects(comparison), *findings]
        findings += recommendations.recommend_sample_size(comparison)
        findings += _iterate_caveats(comparison)
        findings += [] if divergence else grid
    if divergence and grid:  # any other command would repeat the values that diverged
        notes = [item if isinstance(item, str) else item.note for item in findings]
        findings = [*grid, *notes]
    return Verdict.from_findings(f"{divergence} {headline}".strip(), detail, findings, run)


def _describe_divergence(comparison: Comparison) -> str:
    """Return a sentence that names the settings with a diverged run, or "" if there are none."""
    diverged = [setting for setting in comparison.ranked if setting.count_runs("diverged")]
    if not diverged:
        return ""
    labels = ", ".join(map(comparison.get_label, diverged))
    is_whole = not any(setting.finished for setting in diverged)
    if is_whole and len(diverged) <= MAX_LISTED_SETTINGS and len(labels) < 60:
        return f"{labels} diverged."
    count = sum(setting.count_runs("diverged") for setting in diverged)
    return f"{count} of {len(comparison.runs)} runs diverged."


def _build_no_result_verdict(comparison: Comparison) -> Verdict:
    outcomes = {run.outcome for run in comparison.runs}
    if outcomes != {"diverged"}:
        state = "are still running, or were interrupted" if "unfinished" in outcomes else "failed"
        return Verdict("No run has finished.", f"The runs {state}.", [])
    min_lr = min(run.options["lr"] for run in comparison.runs)
    return Verdict.from_findings(
        "Every run diverged." if len(comparison.runs) > 1 else "The run diverged.",
        f"The loss grew until it was no longer finite, even at lr={format_compact(min_lr)}.",
        [recommendations.recommend_lower_rates(comparison)],
    )


def _describe_single_setting(comparison: Comparison) -> tuple[str, str]:
    """Return the headline and the detail for one setting, which is not compared with anything."""
    setting, measure = comparison.best, comparison.measure
    estimate = setting.get_estimate(comparison.test_metric)
    score = formatting.format_score(estimate, measure) if estimate else "is undefined"
    best_epoch = median_low(run.result.best_epoch or 0 for run in setting.finished)
    last_epoch = median_low(run.result.epochs_run for run in setting.finished)
    seeds = f" over {len(setting.finished)} seeds" if len(setting.finished) > 1 else ""
    epoch = f"{'Median best' if seeds else 'Best'} epoch {best_epoch} of {last_epoch}"
    if setting.options.get("select") == "last":
        epoch += "; the scores are those of the last"
    norm = formatting.format_estimate(setting.get_estimate("weights/norm"), "norm")
    return f"Test {get_compared_name(comparison)} {score}{seeds}.", f"{epoch}. Weight norm {norm}."


def _describe_best_setting(comparison: Comparison) -> tuple[str, str]:
    """Return the headline and the detail for the best of several settings."""
    best, measure, unit = comparison.best, comparison.measure, comparison.sampling_unit
    baseline, label = comparison.get_baseline(best), comparison.get_label(best)
    article = "a" if best is baseline else "its"
    baseline_term = "the baseline" if len(comparison.baselines) == 1 else f"{article} baseline"
    baseline_label = "" if comparison.has_relative_labels else f", {comparison.get_label(baseline)}"
    reference = baseline_term + baseline_label
    detail = f"{'It' if comparison.winner else label} ranks first on validation."
    if best is baseline:
        detail = f"First on validation is {reference}."
    if difference := comparison.get_difference(best):
        size = format_difference(replace(difference, mean=abs(difference.mean)), measure, sign="")
        change = f"{'lower' if difference.mean < 0 else 'higher'} by {size}"
        detail += f" Against {reference}, its test {get_compared_name(comparison)} is {change}."

    if error := _find_comparison_error(comparison):
        return f"No winner: {error[0]}.", f"{detail} {error[1]}".rstrip()
    if not difference:
        headline = "No setting ranks above the baseline."
        if best is baseline and len(comparison.baselines) != 1:
            headline = "No regularised setting ranks above the best baseline."
        return headline, f"{detail} {_summarize_effects(comparison)}"

    evidence = format_count(difference.n, "paired seed")
    if unit:
        evidence += f" on {format_count(difference.variance.unit_count, f'test {unit}')}"
    evidence += f", Holm-corrected {formatting.format_p_clause(comparison.p_holm[best])}"
    chance = f"{_get_noise_term(comparison)} ({evidence})"
    if comparison.winner:
        headline = f"{label} beats {baseline_term}."
        detail += f" That is more than {chance}. {_describe_lead(comparison)}".rstrip()
    elif comparison.classify_effect(best):
        headline = "No winner: validation and test disagree."
        detail += f" That is worse, by more than {chance}."
    else:
        headline = f"No difference shown between the best setting and {baseline_term}."
        detail += f" That could be {chance}."
    if len(comparison.p_holm) > 1:
        detail += f" {_summarize_effects(comparison)}"
    return headline, detail


def _get_noise_term(comparison: Comparison) -> str:
    return "chance" if comparison.sampling_unit else "seed noise"


def _find_comparison_error(comparison: Comparison) -> tuple[str, str] | None:
    """Return a reason and an explanation if the best setting cannot be tested."""
    best, baseline = comparison.best, comparison.get_baseline(comparison.best)
    if comparison.data_changed:
        detail = "Runs with the same seed and data options saw different data and cannot be paired."
        return "the data changed between runs", detail
    if not baseline.finished:
        detail = "To compare with another setting, give reglab report --baseline KEY=VALUE."
        return "the baseline has no finished run", detail
    if best.count_runs("diverged"):
        detail = "The seeds that finished are a biased sample."
        return "every setting with a result also diverged", detail
    if not best.get_scores(comparison.test_metric):
        reason = f"there are no test scores of {get_compared_name(comparison)}"
        return reason, "Validation alone cannot judge its choice."
    if best in comparison.p_holm or (best is baseline and comparison.p_holm):
        return None
    if best is baseline and not any(setting.is_stable for setting in comparison.ranked[1:]):
        return "only the baseline has a result", ""
    return "it takes two paired seeds to measure noise", ""


def _describe_lead(comparison: Comparison) -> str:
    """Say whether the winner also beats the other settings; nothing if no other was tested."""
    unbeaten = comparison.top_unbeaten_setting
    if len(comparison.p_holm) == 1 and unbeaten in (None, comparison.get_baseline(comparison.best)):
        return ""
    if unbeaten is None:
        return "It also beats every other setting that trained without diverging."
    return f"It is not shown to beat {comparison.get_label(unbeaten)}."


def _summarize_effects(comparison: Comparison) -> str:
    counts = Counter(map(comparison.classify_effect, comparison.p_holm))
    baselines = "the baseline" if len(comparison.baselines) == 1 else "their baselines"
    subject = f"Of {format_count(len(comparison.p_holm), 'setting')} tested against {baselines}"
    effects = " and ".join(f"{counts[e]} did {e}" for e in ("better", "worse") if counts[e])
    return f"{subject}, {effects or 'none differed'} by more than {_get_noise_term(comparison)}."


def _iterate_caveats(comparison: Comparison) -> Iterator[str]:
    settings, metric = [s for s in comparison.ranked if s.finished], comparison.val_metric
    if len(comparison.monitors) > 1:
        yield f"Runs chose their epochs on different metrics; the ranking is on {metric}."
    elif comparison.losses_differ and metric not in comparison.monitors:
        yield f"Different losses do not compare, so the ranking is on {metric}."
    if comparison.epoch_selection_differs and comparison.ranking_metric == metric:
        yield "The ranking favours settings that choose from more epochs, by an unrecorded amount."
    if len({tuple(run.seed for run in setting.finished) for setting in settings}) > 1:
        yield "Settings differ in their finished seeds; each difference uses those that both have."
    if any(setting.count_runs("diverged") for setting in settings):
        yield "A setting in which seeds diverged ranks last, and its scores omit those seeds."


def _describe_shrinkage(comparison: Comparison) -> Iterator[str]:
    results = [run.result for run in comparison.best.finished]
    if factors := [result.shrinkage for result in results if result.shrinkage < 1]:
        scope = f" in {len(factors)} of {len(results)} runs" if len(results) > 1 else ""
        yield (
            f"Validation shows no clear gain over a constant{scope}, so the outputs were shrunk "
            f"toward it by a factor of {median_low(factors):.2g}. shrinkage=false turns that off."
        )
