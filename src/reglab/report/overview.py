"""The verdict over several conditions."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from reglab.analysis.baseline import find_enabled_regularizers
from reglab.analysis.comparison import Comparison
from reglab.analysis.method_groups import BASELINE
from reglab.analysis.methods import MethodComparison, MethodResult
from reglab.analysis.records import format_options
from reglab.analysis.statistics import ALPHA
from reglab.files import format_count
from reglab.report import recommendations
from reglab.report.diagnosis import diagnose_no_learning
from reglab.report.formatting import format_rank
from reglab.report.method_tables import describe_baseline
from reglab.report.names import name_conditions, name_methods
from reglab.report.recommendations import MIN_SEEDS, Recommendation
from reglab.report.verdict import Verdict

MAX_LISTED_NAMES = 4
MAX_GRID_RECOMMENDATIONS = 3


def build_overview_verdict(methods: MethodComparison) -> Verdict:
    """Summarise the methods' records over all conditions."""
    findings: list[str | Recommendation] = [*_iterate_caveats(methods)]
    if remedies := _recommend_stable_values(methods):  # any other command would diverge again
        findings += remedies
    else:
        findings += _recommend_seeds(methods)
        findings += islice(_recommend_grid_values(methods), MAX_GRID_RECOMMENDATIONS)
    return Verdict.from_findings(*_describe_methods(methods), findings)


def _describe_methods(methods: MethodComparison) -> tuple[str, str]:
    """Return the headline and the detail. The headline counts only wins that survive correction."""
    conditions, ranks = format_count(len(methods.conditions), "condition"), _describe_ranks(methods)
    if not any(condition.best.finished for condition in methods.conditions):
        return "No run has finished.", ""
    if methods.methods == [BASELINE]:
        detail = "Conditions are different problems, so they are not ranked against each other."
        return f"Scores in {conditions}.", detail
    if not methods.p_holm:
        return "No winner: no method has two seeds in common with a stable baseline.", ranks
    wins = [result for result in methods.p_holm if result.get_outcome() == "win"]
    win_counts = Counter(result.method for result in wins)
    confirmed_counts = Counter(result.method for result in wins if methods.p_holm[result] < ALPHA)
    top = max(methods.methods, key=lambda method: (confirmed_counts[method], win_counts[method]))
    name, counts = name_methods(methods)[top], methods.count_outcomes(top)
    headline = f"No method is shown to beat the baseline in any of {conditions}"
    if not wins:
        return f"{headline}.", ranks
    headline = f"{headline}, after correction."
    if confirmed_counts:
        headline = f"{name} beats the baseline in {confirmed_counts[top]} of {conditions}."
    return headline, (
        f"By its 95% intervals, {name} wins in {counts['win']}, ties in {counts['tie']} and loses "
        f"in {counts['loss']}. Holm's correction for all {methods.test_count} settings tried "
        f"confirms {confirmed_counts[top] or 'none'} of those wins. {ranks}"
    ).rstrip()


def _describe_ranks(methods: MethodComparison) -> str:
    if not methods.ranked_conditions:
        return ""
    names, first = name_methods(methods), methods.methods[0]
    rank, baseline_rank = (
        format_rank(methods.get_mean_rank(m), len(names)) for m in (first, BASELINE)
    )
    subject = "The baseline" if first == BASELINE else names[first]
    contrast = "" if first == BASELINE else f", against the baseline's {baseline_rank}"
    means = [estimate.mean for m in methods.methods[:2] if (estimate := methods.get_mean_rank(m))]
    verb = "shares" if len(set(means)) < len(means) else "has"
    return f"{subject} {verb} the best mean rank of {len(names)} methods: {rank}{contrast}."


def _iterate_caveats(methods: MethodComparison) -> Iterator[str]:
    names = dict(zip(methods.conditions, name_conditions(methods.conditions), strict=True))
    finished = [condition for condition in methods.conditions if condition.best.finished]
    findings = {
        "Runs diverged in": [c for c in names if any(r.outcome == "diverged" for r in c.runs)],
        "No setting is shown to beat a constant in": list(filter(diagnose_no_learning, finished)),
        "The data changed between runs in": [c for c in names if c.data_changed],
    }
    for finding, conditions in findings.items():
        if len(conditions) > MAX_LISTED_NAMES:
            yield f"{finding} {len(conditions)} of {len(names)} conditions."
        elif conditions:
            yield f"{finding}: {'; '.join(names[condition] for condition in conditions)}."
    enabled = (find_enabled_regularizers(r.setting.options) for r in methods.get_results(BASELINE))
    varying_keys = {key for condition in names for key in condition.varying_keys}
    if any(key in varying_keys for options in enabled for key in options):
        yield f"{describe_baseline(methods)} Gains are against that, not against no regulariser."
    if 0 < len(methods.ranked_conditions) < len(names) and len(methods.methods) > 1:
        count = format_count(len(methods.ranked_conditions), "condition")
        yield f"Mean ranks cover only the {count} in which every method has a result."


def _recommend_seeds(methods: MethodComparison) -> Iterator[Recommendation]:
    """Yield more seeds if there are few, unless most differences are already significant."""
    seed_count = min(len(setting.runs) for c in methods.conditions for setting in c.ranked)
    tie_count = sum(result.get_outcome() == "tie" for result in methods.p_holm)
    if seed_count < 3:
        yield recommendations.recommend_seeds(MIN_SEEDS)
    elif seed_count < 2 * MIN_SEEDS and 2 * tie_count > len(methods.p_holm):
        yield recommendations.recommend_seeds(2 * MIN_SEEDS)


def _recommend_stable_values(methods: MethodComparison) -> list[Recommendation]:
    """Return sweeps without a value that diverged in every run, with values in its place."""
    conditions = methods.conditions
    finished = [setting for c in conditions for setting in c.ranked if setting.finished]

    def has_always_diverged(condition: Comparison, key: str) -> bool:
        values = (s.options.get(key) for s in condition.ranked if s.count_runs("diverged"))
        return any(all(s.options.get(key) != value for s in finished) for value in values)

    for condition in (c for c in conditions if c.best.finished):
        items = recommendations.recommend_grid_values(condition, conditions)
        if remedies := [
            x for x in items if any(has_always_diverged(condition, k) for k in x.overrides)
        ]:
            return remedies
    return []


def _recommend_grid_values(methods: MethodComparison) -> Iterator[Recommendation]:
    """Yield a further value for each option that is at one boundary in most of its selections."""
    selections: defaultdict[str, list[tuple[str, MethodResult]]] = defaultdict(list)  # by option
    for result in (result for method in methods.methods for result in methods.get_results(method)):
        comparison, group = result.comparison, result.group
        for key in [] if comparison.is_search else group.strength | group.tuned_options:
            if len({format_options(setting.options, [key]) for setting in group.candidates}) > 1:
                side = recommendations.get_grid_boundary(comparison, result.setting, key)
                selections[key].append((side, result))
    for key, pairs in selections.items():
        ((side, count),) = Counter(side for side, _ in pairs).most_common(1)
        if side and 2 * count > len(pairs):
            result = next(result for other_side, result in pairs if other_side == side)
            value = recommendations.extend_grid(result.comparison, result.setting, key)
            note = f"The best {key} is the {side} tried in {count} of {len(pairs)} cases."
            yield recommendations.recommend_values(methods.conditions, key, [value], note)
