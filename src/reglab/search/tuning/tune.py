"""The steps of `reglab tune`: search on validation, save the winners, test them on new seeds."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from reglab.analysis.baseline import is_regularizer
from reglab.analysis.method_groups import BASELINE
from reglab.errors import Refusal
from reglab.files import format_count, format_number, to_csv, write_text
from reglab.report.search_commands import (
    describe_edges,
    suggest_test_seeds,
    suggest_training,
    suggest_wider_search,
)
from reglab.report.terminal import print_suggestions
from reglab.search.experiment_file import format_experiment, save_experiment
from reglab.search.final_comparison import (
    build_train_arguments,
    list_run_digests,
    run_final_comparison,
)
from reglab.search.tuning.composer import get_option
from reglab.search.tuning.finalists import (
    FinalSetting,
    build_final_settings,
    identify_final_baseline,
    iterate_final_configs,
)
from reglab.search.tuning.plan import TuningPlan
from reglab.search.tuning.ranges import to_overrides
from reglab.search.tuning.scheduler import TrialScheduler
from reglab.search.tuning.search import SEARCHES_DIRECTORY, Search, get_search_directory
from reglab.search.tuning.summary import find_wider_ranges, merge_wider_ranges, summarize_search
from reglab.search.tuning.trials import read_first_root
from reglab.storage.searches import Finalist, SearchSummary
from reglab.sweeps.planning import Planner, require_applicable_shifts
from reglab.sweeps.sweep import lock_output_directory
from reglab.sweeps.unused_parameters import require_used_parameters


def run_tuning(plan: TuningPlan, out: Path, command: str) -> bool:
    """Run the searches and the final comparison. Return whether both succeeded in full."""
    with lock_output_directory(out):
        searches = _open_searches(plan, out)
        _print_plan(plan, out)
        TrialScheduler(searches).run_trials()
        if not plan.is_plain:
            _write_trials(searches, out)
        _print_outcomes(searches, out)
        if not (settings := build_final_settings(plan, searches)):
            scope = "" if plan.is_plain else " of the baseline"
            print(f"error: no trial{scope} finished, so there is no winner", file=sys.stderr)
            return False
        wider_ranges = list(map(find_wider_ranges, searches))
        summary = SearchSummary(
            command=command,
            finalists=[_save_finalist(plan, setting, command) for setting in settings],
            searches=list(map(summarize_search, searches, map(list, wider_ranges))),
            wider_ranges=merge_wider_ranges(wider_ranges),
        )
        summary.to_directory(out)

    statuses: set[str] = {trial.status for search in searches for trial in search.trials}
    if plan.test_seeds:
        seeds = ", ".join(map(str, plan.test_seeds))
        print(f"\nThe final comparison, on fresh seeds ({seeds}):", flush=True)
        configs = list(iterate_final_configs(settings, plan.test_seeds))
        baseline = identify_final_baseline(plan, settings)
        results = run_final_comparison(configs, baseline, searches[0].planner, command)
        statuses |= {result.status for result in results.values()}
    else:
        _print_next_steps(summary, out)
    return "failed" not in statuses and all(search.winner is not None for search in searches)


def _open_searches(plan: TuningPlan, out: Path) -> list[Search]:
    """Check each search against its data and against what `out` has stored of it."""
    if (out / (SEARCHES_DIRECTORY if plan.is_plain else "search.json")).exists():
        kind = "searches by condition or method" if plan.is_plain else "one plain search"
        raise Refusal(f"{out} has {kind}, which this command cannot resume. Choose a new out")
    requests = plan.searches
    require_used_parameters([r.build_config(x) for r in requests for x in [{}, *r.extremes]])
    roots = [read_first_root(get_search_directory(request, out)) for request in requests]
    planner = Planner(out, {fingerprint: root for x in roots for fingerprint, root in x.items()})
    searches = [Search(request, planner) for request in requests]
    require_applicable_shifts([search.probes[0] for search in searches])
    return searches


def _print_plan(plan: TuningPlan, out: Path) -> None:
    if plan.is_plain:
        print(f"{plan.tune.method} search over", *plan.searches[0].space, f"in {out}", flush=True)
        return
    conditions = format_count(len({tuple(s.condition) for s in plan.searches}), "condition")
    print(f"{plan.tune.method} searches for {conditions} in {out}")
    lines = (
        f"  {s.method}: up to {s.budget} trials over {' '.join(map(str, s.space))}"
        if s.space
        else f"  {s.method}: no range, so no trials"
        for s in plan.searches
    )
    print(*dict.fromkeys(lines), sep="\n", flush=True)


def _write_trials(searches: Sequence[Search], out: Path) -> None:
    """Write the trials of all searches to one `trials.csv`."""
    rows = []
    for search in searches:
        condition = {get_option(x): x.partition("=")[2] for x in search.request.condition}
        labels = {"method": search.request.method, **condition}
        rows += [labels | row for row in search.storage.tabulate_trials()]
    write_text(out / "trials.csv", to_csv(rows))


def _print_outcomes(searches: Sequence[Search], out: Path) -> None:
    counts = Counter(trial.status for search in searches for trial in search.trials)
    summary = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(f"\nTrials: {summary}. All are in {out / 'trials.csv'}")
    for search in searches:
        scope = f" of {search.request.label}" if search.request.label else ""
        for trial in search.trials:
            if trial.status == "failed":
                print(f"! trial {trial.number}{scope} failed: {trial.message}")
        if best := search.best_trial:
            score = f"(trial {best.number}, {search.metric} {format_number(best.score or 0)})"
            print(f"Winner{scope}:", *to_overrides(search.winner or {}), score)
        elif scope and search.trials:
            omitted = "its condition" if search.request.method == BASELINE else "it"
            print(f"! no trial{scope} finished, so the final comparison omits {omitted}")


def _save_finalist(plan: TuningPlan, setting: FinalSetting, command: str) -> Finalist:
    """Describe `setting` for the report, and write its experiment file if it is a winner."""
    search, label, file = setting.search, " ".join(setting.label), ""
    if setting.role == "winner":
        config = plan.composer.build_config(setting.overrides)
        heading = f"The winner of a search: {f'{search.request.label} {label}'.strip()}"
        text = format_experiment(config, setting.overrides, plan.test_seeds, heading, command)
        search.directory.mkdir(parents=True, exist_ok=True)  # one without ranges may be new
        file = save_experiment(search.directory, text).relative_to(search.out).as_posix()
    values = setting.label
    if setting.role == "control":
        values = [x for x in to_overrides(search.winner or {}) if x not in setting.overrides]
    return Finalist(
        role=setting.role,
        label=label,
        regularizers=" ".join(line for line in values if is_regularizer(get_option(line))),
        arguments=build_train_arguments(setting.config, setting.overrides, command),
        file=file,
        digests=list_run_digests(setting.config, plan.test_seeds, search.planner),
    )


def _print_next_steps(summary: SearchSummary, out: Path) -> None:
    """Without a final comparison there is no report, which would otherwise print these."""
    for note in describe_edges(summary):
        print(f"- {note}")
    winners = [finalist for finalist in summary.finalists if finalist.role == "winner"]
    suggestions = list(suggest_training(winners[0], out)) if len(winners) == 1 else []
    suggestions += [*suggest_wider_search(summary), suggest_test_seeds(summary.command, out)]
    print_suggestions(suggestions)
