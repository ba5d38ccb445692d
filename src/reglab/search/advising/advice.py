"""The steps of `reglab advise`: three stages on validation, then a test on new seeds."""

from functools import partial
from pathlib import Path

from reglab.execution.runner import JobRunner
from reglab.report.build import write_report
from reglab.report.report_data import ReportData, load_report_data
from reglab.search.advising.candidates import SearchSpace, format_override
from reglab.search.advising.evaluator import Evaluator
from reglab.search.advising.findings import Findings
from reglab.search.advising.stages import Advisor
from reglab.search.experiment_file import format_experiment, save_experiment
from reglab.search.final_comparison import (
    build_train_arguments,
    identify_baseline,
    list_run_digests,
    run_final_comparison,
)
from reglab.storage.directories import Manifest, select_summaries
from reglab.storage.identity import hash_config
from reglab.storage.searches import Finalist, SearchSummary
from reglab.sweeps.sweep import lock_output_directory

MIN_SEEDS, MAX_SEEDS = 3, 10  # of the test
TEST_SEED_OFFSET = 100  # from the command's seed; more than the stages can use
REPORT_SECONDS, TEST_SECONDS = 3, 0.35  # to write the report, and to test one run


def run_advisor(
    space: SearchSpace, out: Path, time_budget: float, start_time: float, command: str
) -> ReportData:
    """Search for the best combination of regularisers, and test it.

    Args:
        space: The fixed options and the methods to try.
        out: The output directory.
        time_budget: The seconds that the whole command may take.
        start_time: The value of `time.monotonic()` when the command started.
        command: The command line to record.

    Returns:
        The report, which includes the advice.
    """
    with lock_output_directory(out), JobRunner() as runner:
        evaluator = Evaluator(space, out, runner, time_budget, start_time)
        for text in select_summaries([evaluator.base_job.data_summary]):
            print(f"Data: {text}")
        advisor = Advisor(evaluator, partial(_log_progress, evaluator))
        advisor.tune_baseline()
        advisor.screen_methods()
        combination = advisor.combine_methods()
        finalists = advisor.get_final_candidates(combination)
        seed_cost = sum(evaluator.estimate_cost(finalist) + TEST_SECONDS for finalist in finalists)
        remaining = evaluator.get_remaining_time(0.98 - REPORT_SECONDS / time_budget)
        seed_count = min(max(int(remaining / seed_cost), MIN_SEEDS), MAX_SEEDS)
        seeds = evaluator.seeds[TEST_SEED_OFFSET:][:seed_count]
        names = " ".join(format_override(*pair) for pair in combination.overrides)
        _log_progress(evaluator, f"Testing {names or 'the baseline'} on {len(seeds)} fresh seeds.")

    planner = evaluator.planner
    configs = [space.build_config(finalist, seeds[0]) for finalist in finalists]
    configs = planner.resolve_configs(configs)
    seeded = [config.model_copy(update={"seed": seed}) for seed in seeds for config in configs]
    run_final_comparison(seeded, identify_baseline(configs), planner, command, writes_report=False)

    (comparison,) = load_report_data([out], out).comparisons
    by_digest = {hash_config(run.result.config): s for s in comparison.ranked for run in s.runs}
    digests = [hash_config(config.to_dict()) for config in configs]
    settings = dict(zip(finalists, (by_digest[digest] for digest in digests), strict=True))
    findings = Findings(advisor, comparison, settings, combination)
    manifest = Manifest.from_directory(out)
    manifest.advice = [findings.format_headline(), *findings.iterate_notes()]
    manifest.to_directory(out)

    config = configs[finalists.index(findings.advice)]
    overrides = space.build_overrides(findings.advice)
    text = format_experiment(config, overrides, seeds, manifest.advice[0], command)
    finalist = Finalist(
        role="winner",
        label=findings.regularizers,
        arguments=build_train_arguments(
            config, space.get_minimal_overrides(findings.advice), command
        ),
        file=save_experiment(out, text, "advice").name,
        digests=list_run_digests(config, seeds, planner),
    )
    detail, screening = findings.format_detail(), findings.tabulate_methods()
    summary = SearchSummary(
        command=command, finalists=[finalist], detail=detail, screening=screening
    )
    summary.to_directory(out)
    return write_report([out], out)


def _log_progress(evaluator: Evaluator, text: str) -> None:
    minutes, seconds = divmod(round(evaluator.elapsed), 60)
    print(f"[{minutes}:{seconds:02}] {text}", flush=True)
