"""`reglab advise`: recommend regularisers and their strengths, within a time budget."""

import time

from reglab.cli.invocation import print_resume_hint
from reglab.config.overrides import normalize_override
from reglab.errors import Refusal
from reglab.execution import forkserver
from reglab.processes import join_command

HELP = """\
Find out which regularisers to use, at which strengths, and what each is worth.

  reglab advise data=table data.root=churn.csv data.target=Churn advise.minutes=5

It selects the learning rate and the number of epochs, screens every regulariser that suits the
data, and combines the best, all on validation. Then it tests the combination on fresh seeds.

It takes the options of `reglab train`, and keeps those that you set. advise.minutes is the time
budget (5). Repeat the command with the same out=DIRECTORY to resume."""


def main(arguments: list[str]) -> int:
    """Run the command, and return its exit code."""
    start_time = time.monotonic()
    if {"-h", "--help"} & set(arguments):
        print(HELP)
        return 0
    for argument in arguments:
        if argument.startswith(("-", "hydra/launcher", "hydra/sweeper", "tune", "baseline=")):
            raise Refusal(f"reglab advise takes no {argument}: it plans its own local runs")
    with forkserver.preload_forkserver():
        return _run_advice(arguments, start_time)


def _run_advice(arguments: list[str], start_time: float) -> int:
    from reglab.search.advising.candidates import SearchSpace

    space = SearchSpace(list(map(normalize_override, arguments)))
    config, minutes = space.base_config, space.base_config.advise.get("minutes")
    if not isinstance(minutes, int | float) or isinstance(minutes, bool) or not 0 < minutes < 1e6:
        raise Refusal(f"advise.minutes={minutes}: must be a number above 0")
    if config.data.folds or config.data.test_size is False:
        requirement = "reglab advise needs a held-out test set"
        raise Refusal(f"{requirement}: remove data.folds and data.test_size=false")
    if config.num_nodes > 1:
        raise Refusal("num_nodes: reglab advise runs on one machine")

    from reglab.report.terminal import print_report
    from reglab.search.advising.advice import run_advisor
    from reglab.sweeps.sweep import choose_output_directory

    out = choose_output_directory([config], "advise")
    command = f"reglab advise {join_command(arguments)}".strip()
    with print_resume_hint(command, out, has_out_option=bool(config.out)):
        report = run_advisor(space, out, 60 * minutes, start_time, command)
    print_report(report)
    return int(any(run.outcome == "failed" for run in report.collected.runs))
