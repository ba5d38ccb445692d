"""The answer of a search: one setting, its gain, and the commands that train and use it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from reglab.analysis.comparison import Comparison
from reglab.analysis.method_groups import BASELINE
from reglab.analysis.records import RunRecord, Setting
from reglab.analysis.statistics import ALPHA, Difference
from reglab.files import format_count
from reglab.processes import split_command
from reglab.report import recommendations, search_commands
from reglab.report.diagnosis import diagnose_no_learning, iterate_diagnoses
from reglab.report.formatting import (
    format_difference,
    format_p_clause,
    format_score,
    get_compared_name,
)
from reglab.report.recommendations import Recommendation
from reglab.report.report_data import ReportData
from reglab.report.suggestions import Answer, Suggestion, suggest_resuming, suggest_using
from reglab.report.verdict import Verdict
from reglab.storage.searches import Finalist, Role, SearchSummary


@dataclass(frozen=True)
class FinalComparison:
    """The finalists of the search `summary` in `out`, within one condition."""

    summary: SearchSummary
    out: Path
    comparison: Comparison

    @cached_property
    def settings(self) -> list[tuple[Finalist, Setting]]:
        """Each finalist with its runs, best on validation first. Finalists may share a setting."""
        return [
            (finalist, setting)
            for setting in self.comparison.ranked
            for finalist in sorted(self.summary.finalists, key=lambda f: f.role != "winner")
            if any(
                run.directory.path.name.endswith(tuple(finalist.digests)) for run in setting.runs
            )
        ]

    def find_finalist(self, role: Role) -> tuple[Finalist, Setting] | None:
        """Return the first of `settings` that has `role`."""
        return next((pair for pair in self.settings if pair[0].role == role), None)

    def suggest_commands(self, subject: str = "it") -> Iterator[Suggestion]:
        """Yield the commands that train the first of `settings`, and that use its model."""
        yield from search_commands.suggest_training(self.settings[0][0], self.out, subject)
        if run := self.find_best_run():
            yield suggest_using(run)

    def find_best_run(self) -> RunRecord | None:
        """Return the run of the first of `settings` that is best on validation."""
        return self.comparison.find_best_run(self.settings[0][1])


def build_search_answer(report: ReportData, default: Answer) -> Answer:
    """Return the answer of the search in `report`, or `default` if there was none."""
    finals, advice = find_final_comparisons(report), report.collected.advice
    resuming = list(suggest_resuming(report.collected))
    if not finals:
        if not advice:
            return default
        verdict = replace(default.verdict, headline=advice[0], notes=advice[1:])  # of 0.2.0
        return replace(default, verdict=verdict)
    final = finals[0]
    if not final.summary.searches:
        if not advice:  # a later command has added runs
            return default
        answer = build_advice_answer(final, advice)
        return replace(answer, suggestions=[*resuming, *answer.suggestions])
    if len(report.comparisons) == 1:
        answer = build_tuning_answer(final, default.verdict)
    else:
        notes = [*search_commands.describe_edges(final.summary), *default.verdict.notes]
        subject = f"the best setting for {final.comparison.title}"
        others = [suggestion for suggestion in default.suggestions if suggestion not in resuming]
        suggestions = [*final.suggest_commands(subject), *others]
        answer = Answer(replace(default.verdict, notes=notes), suggestions)
    further = [] if resuming else _suggest_searches(final, answer.verdict.recommendations)
    return replace(answer, suggestions=[*resuming, *answer.suggestions, *further])


def _suggest_searches(
    final: FinalComparison, recommendations: Sequence[Recommendation]
) -> Iterator[Suggestion]:
    """Yield the `reglab tune` commands for wider ranges, and for those of `recommendations`."""
    summary = final.summary
    yield from search_commands.suggest_wider_search(summary)
    is_searched = any(r.option == "epochs" for search in summary.searches for r in search.ranges)
    for recommendation in recommendations:
        if recommendation.seed_count:
            seed_count = recommendation.seed_count
            yield search_commands.suggest_test_seeds(summary.command, final.out, seed_count)
        elif (epochs := recommendation.overrides.get("epochs")) and not is_searched:
            overrides = {"epochs": epochs, "out": None}
            command = search_commands.edit_search_command(summary.command, overrides)
            yield Suggestion(f"Search with {epochs} epochs, in a new directory", command)


def find_final_comparisons(report: ReportData) -> list[FinalComparison]:
    """Return the conditions with finalists, if `report` is about the directory of one search.

    It is not, once another command has added settings to that directory.
    """
    collected, summary = report.collected, None
    if collected.is_search and len(collected.commands_by_directory) == 1:
        out: Path = next(iter(collected.commands_by_directory))
        with collected.record_read_errors():
            summary = SearchSummary.from_directory(out)
    if not summary:
        return []
    finals = [FinalComparison(summary, out, comparison) for comparison in report.comparisons]
    has_other_settings = any(
        len({setting for _, setting in final.settings}) < len(final.comparison.ranked)
        for final in finals
    )
    programs = {tuple(split_command(c)[:2]) for c in [summary.command, *collected.commands]}
    return [] if has_other_settings and len(programs) > 1 else [f for f in finals if f.settings]


def format_gain_clause(comparison: Comparison, difference: Difference) -> str:
    """Format `difference` for a sentence, so that a positive number is an improvement."""
    return format_difference(comparison.to_gain(difference), comparison.measure)


def format_recommendation(
    comparison: Comparison,
    setting: Setting,
    difference: Difference | None,
    label: str,
    reference: str = "the baseline",
) -> str:
    """Return a headline that recommends `setting` as `label`, with its gain on `reference`."""
    if not difference:
        return f"Use {label}. There is no result of {reference} to compare it with."
    gain = format_gain_clause(comparison, difference)
    if comparison.classify_effect(setting) == "better":
        return f"Use {label}. Its gain against {reference} is {gain}."
    doubt = "could be chance" if comparison.sign * difference.mean > 0 else "does not confirm it"
    return f"Best guess: {label}. Its gain against {reference}, {gain}, {doubt}."


def describe_evidence(comparison: Comparison, setting: Setting, baseline: Setting) -> str:
    """Return a sentence with the test scores of `setting` and `baseline`."""
    metric, measure = comparison.test_metric, comparison.measure
    score, other = (
        format_score(s.get_estimate(metric), measure, interval=False) for s in (setting, baseline)
    )
    text = f"Its test {get_compared_name(comparison)} is {score}"
    if setting is not baseline:
        text += f", against the baseline's {other}"
    text += f", on {format_count(len(setting.finished), 'fresh seed')}"
    if setting in comparison.p_holm:
        text += f" (Holm-corrected {format_p_clause(comparison.p_holm[setting])})"
    return f"{text}."


def build_advice_answer(final: FinalComparison, advice: Sequence[str]) -> Answer:
    """Return the stored `advice`, with the run and the commands of the setting that it names."""
    (headline, *notes), run = advice, final.find_best_run()
    notes += iterate_diagnoses(final.comparison) if run else []
    verdict = Verdict(headline, final.summary.detail, notes, run.directory.path if run else None)
    return Answer(verdict, list(final.suggest_commands()))


def build_tuning_answer(final: FinalComparison, default: Verdict) -> Answer:
    """Return the answer of `reglab tune` in one condition. It selects on validation only."""
    comparison, run = final.comparison, final.find_best_run()
    edges = list(search_commands.describe_edges(final.summary))
    if not run:
        return Answer(replace(default, notes=edges, recommendations=[]), [])
    headline, detail = diagnose_no_learning(comparison) or _describe_best_finalist(final)
    findings: list[str | Recommendation] = [
        *edges,
        *_describe_rejected_winner(final),
        *iterate_diagnoses(comparison),
        *recommendations.recommend_sample_size(comparison),
        *recommendations.recommend_folds_and_epochs(comparison),
    ]
    verdict = Verdict.from_findings(headline, detail, findings, run.directory.path)
    suggestions = list(final.suggest_commands())
    if (winner := final.find_finalist("winner")) and not final.settings[0][0].file:
        from_file = winner[0].model_copy(update={"arguments": None})
        suggestions += search_commands.suggest_training(from_file, final.out, "the search's winner")
    return Answer(verdict, suggestions)


def _describe_best_finalist(final: FinalComparison) -> tuple[str, str]:
    """Return the headline and the detail. Only a control shows what a regulariser contributes."""
    comparison, (finalist, setting) = final.comparison, final.settings[0]
    baseline, searches = comparison.get_baseline(setting), final.summary.searches
    detail = describe_evidence(comparison, setting, baseline)
    has_methods = any(search.method for search in searches)
    is_tuned = any(search.method == BASELINE and search.trials for search in searches)
    reference = "the tuned baseline" if is_tuned else "the baseline"
    if has_methods:
        detail += f" It ranks first of {len(final.settings)} on validation."
    if setting is baseline:
        options = f", {finalist.label}" if finalist.label else ""
        return f"Keep {reference}{options}: no setting ranks above it.", detail
    difference = comparison.get_difference(setting)
    headline = format_recommendation(comparison, setting, difference, finalist.label, reference)
    if not has_methods and finalist.role == "winner":
        headline = f"{headline} {_attribute_gain(final, finalist, setting)}".rstrip()
    return headline, detail


def _attribute_gain(final: FinalComparison, winner: Finalist, setting: Setting) -> str:
    """Return a sentence on the regularisers' part of the gain, or "" if it is all or nothing."""
    comparison, control = final.comparison, final.find_finalist("control")
    if control and control[1] in (setting, comparison.get_baseline(setting)):
        return ""
    if not control or not (difference := comparison.get_difference(setting, control[1])):
        is_confounded = winner.regularizers not in ("", winner.label)
        return f"The part due to {winner.regularizers} is not measured." if is_confounded else ""
    gain, name = format_gain_clause(comparison, difference), control[0].regularizers
    # This is one more test beside those against the baseline.
    is_significant = difference.p is not None and difference.p * len(comparison.p_holm) < ALPHA
    if is_significant and comparison.sign * difference.mean > 0:
        return f"Against the same setting without it, {name} gains {gain}."
    return f"None of that is shown to come from {name} ({gain})."


def _describe_rejected_winner(final: FinalComparison) -> Iterator[str]:
    """Yield a note if the winner of a plain search is not the best finalist on validation."""
    finalist, setting = final.settings[0]
    if finalist.role != "winner" and (winner := final.find_finalist("winner")):
        difference = final.comparison.get_difference(winner[1], setting)
        gain = difference and format_gain_clause(final.comparison, difference)
        yield (
            f"The search's winner, {winner[0].label}, does no better on validation with fresh "
            f"seeds.{f' Its test gain against the setting above is {gain}.' if gain else ''}"
        )
