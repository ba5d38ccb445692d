"""The text of `--help`, generated from the YAML files so that it stays in sync with them."""

import textwrap
from pathlib import Path

from reglab.config.compose import format_sweep_values
from reglab.config.schema import CONF_DIRECTORY
from reglab.config.yaml_files import read_text
from reglab.storage.options import MULTIPLE_GROUPS, SINGLE_GROUPS

USAGE = """\
Train a network, and find out which regulariser helps it.

  {program} dropout=0.3 epochs=20              one run
  {program} -m dropout=0,0.2,0.5 seed=0,1,2    a sweep, which ends with a comparison
  {program} experiment=l1_l2                   a whole study
"""
FOOTER = """\
The groups from augment to logger also take a list: augment=[crop,hflip]. A choice's arguments are
nested under it: augment.crop.padding=2, data.root=images. --cfg job prints the whole config."""


def format_train_help(program: str, project: Path) -> str:
    """Return the help of the training command.

    Args:
        program: The command to show in the examples, such as `python train.py`.
        project: The directory whose `conf/` adds choices and experiments to the built-in ones.
    """
    groups = [
        f"{group + ':':11}{', '.join(_find_choices(group, project))}"
        for group in (*SINGLE_GROUPS, *MULTIPLE_GROUPS, "debug")
    ]
    experiment_files = _find_choices("experiment", project)
    experiments = [f"{name:18} {_read_summary(file)}" for name, file in experiment_files.items()]
    sweeps = "  ".join(f"{option}={values}" for option, values in format_sweep_values().items())
    paragraphs = "\n".join(read_text(CONF_DIRECTORY / "config.yaml").splitlines()).split("\n\n")
    sections = {
        "Options, with their defaults": "\n\n".join(paragraphs[1:-1]),  # the others configure Hydra
        "Values worth trying, with -m": textwrap.fill(sweeps, 96, break_on_hyphens=False),
        "Groups, as in optimizer=adam": "\n".join(groups),
        "Experiments": "\n".join(experiments),
    }
    body = [f"{title}\n{textwrap.indent(text, '  ')}\n" for title, text in sections.items()]
    return "\n".join([USAGE.format(program=program), *body, FOOTER])


def _find_choices(group: str, project: Path) -> dict[str, Path]:
    """Return the YAML files of `group`, sorted by name. A project's file replaces a built-in."""
    files = [*(CONF_DIRECTORY / group).glob("*.yaml"), *(project / "conf" / group).glob("*.yaml")]
    return {file.stem: file for file in sorted(files, key=lambda file: file.stem)}


def _read_summary(file: Path) -> str:
    """Return the first comment line of `file`, apart from its `@package` directive."""
    comments = (line[2:] for line in read_text(file).splitlines() if line.startswith("# "))
    return next((comment for comment in comments if "@package" not in comment), "")
