"""`reglab tune`: a search on validation, then a test of its winner against the baseline."""

import importlib.util
import textwrap

from reglab.cli.invocation import print_resume_hint
from reglab.config.overrides import normalize_override
from reglab.config.schema import CONF_DIRECTORY
from reglab.errors import Refusal
from reglab.processes import join_command

HELP = """\
Search for the best options on validation, then test the winner on fresh seeds.

  reglab tune dropout=0..0.6 lr=0.01..1:log epochs=20 tune.trials=40

Ranges
  dropout=0..0.6           any number between the two; an integer for an integer option
  lr=1e-3..1:log           the same on a log scale
  l2=0,1e-6..1e-2:log      a range that can be switched off
  optimizer=sgd,adam       choices, of a group or of anything else: hidden=[256],[512,512]
  Hydra's choice(...), range(...), interval(...) and tag(log,interval(...)) work too.

Any other option of `reglab train` is fixed for all trials. The baseline is the same command
without its ranges. Repeat the command with the same out=DIRECTORY to resume.

To compare regularisers, give each its own search with the same number of trials:

  reglab tune 'tune.methods=[dropout,l2]' lr=0.01..1:log data.train_size=500,5000

Each method searches its own range, or a default one, together with the other ranges. The baseline
searches only those. Choices of data, of data.train_size or of an option that conditions=[...]
names are never ranked: each gets its own searches.

Samplers: tune=tpe (the default), random, grid or coordinate. Their options, as in tune.trials=40"""


def main(arguments: list[str]) -> int:
    """Run the command, and return its exit code."""
    if {"-h", "--help"} & set(arguments):
        options = (CONF_DIRECTORY / "tune/tpe.yaml").read_text(encoding="utf-8").splitlines()[2:]
        print(HELP, textwrap.indent("\n".join(options), "  "), sep="\n")
        return 0
    for argument in arguments:
        if argument.startswith(("-", "hydra/launcher", "hydra/sweeper")):
            raise Refusal(f"reglab tune takes no {argument}: it runs its trials on this machine")
    if not importlib.util.find_spec("optuna"):
        raise Refusal("reglab tune needs Optuna: pip install optuna")

    from reglab.search.tuning.plan import TuningPlan

    plan = TuningPlan(list(map(normalize_override, arguments)))

    from reglab.search.tuning.tune import run_tuning  # slow imports follow the option checks
    from reglab.sweeps.sweep import choose_output_directory

    out = choose_output_directory([plan.config], "tune")
    command = f"reglab tune {join_command(arguments)}"
    with print_resume_hint(command, out, has_out_option=bool(plan.config.out)):
        return 0 if run_tuning(plan, out, command) else 1
