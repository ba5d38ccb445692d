"""Arguments and path checks shared by `evaluate`, `predict` and `export`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from reglab.errors import Refusal
from reglab.inference.run_lookup import FinishedRun, find_run
from reglab.storage.directories import FILE_SIGNATURES


def create_run_parser(command: str, description: str, out_help: str) -> argparse.ArgumentParser:
    """Create the parser of `reglab COMMAND`, with the arguments RUN, `--out` and `--project`."""
    parser = argparse.ArgumentParser(prog=f"reglab {command}", description=description)
    run_help = "a run directory, or an output directory to use its best run on validation"
    parser.add_argument("run", type=Path, metavar="RUN", help=run_help)
    parser.add_argument("-o", "--out", type=Path, metavar="FILE", help=out_help)
    project_help = "the project that defines the run's custom network or data source (default: .)"
    parser.add_argument("--project", type=Path, metavar="DIR", help=project_help)
    return parser


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--sheet` and `--encoding`, which control how a table file is read."""
    parser.add_argument("--sheet", help="workbook sheet (default: the first with the columns)")
    parser.add_argument("--encoding", help="text encoding, if not Unicode or Windows-1252")


def resolve_run(args: argparse.Namespace, inputs: Sequence[Path], suffix: str) -> FinishedRun:
    """Validate the command's paths and return the run that RUN refers to.

    Call this before importing torch, which takes seconds, so that a bad path fails at once.

    Args:
        args: Parsed by a parser from `create_run_parser`.
        inputs: The files and directories that the command reads.
        suffix: Required suffix of `--out`. It also stops a typo from overwriting a checkpoint.
    """
    out = args.out
    for path in inputs:
        if not path.exists():
            raise Refusal(f"{path} does not exist")
    if out and (out.suffix.lower() != suffix or out.is_dir()):
        raise Refusal(f"--out {out}: expected the name of a {suffix} file")
    if out and not out.parent.is_dir():
        raise Refusal(f"--out {out}: directory {out.parent} does not exist")
    run = find_run(args.run, args.project)
    if out and out.exists():
        _require_safe_output(out, inputs, run)
    if run.is_selected:  # on stderr, so that stdout holds only the command's result
        print(f"Using {run.directory.path}, the best run on validation", file=sys.stderr)
    return run


def _require_safe_output(out: Path, inputs: Sequence[Path], run: FinishedRun) -> None:
    """Reject an `out` that is, or links to, an input, the training data or a result file."""
    data_options = run.result.config["data"].values()
    report_files = [run.directory.path.parent / name for name in FILE_SIGNATURES]
    protected_paths = {
        "an input of this command": inputs,
        "the run's data": [Path(value) for value in data_options if isinstance(value, str)],
        "a result of the run": [run.directory.history, *report_files],
    }
    for role, paths in protected_paths.items():
        if any(path.is_file() and out.samefile(path) for path in paths):
            raise Refusal(f"--out {out} is {role}, and would be overwritten: choose another name")


def print_data_summary(run: FinishedRun) -> None:
    """Print what the run was trained for to stderr, if stderr is a terminal."""
    if sys.stderr.isatty():
        print(run.data_summary_line, end="", file=sys.stderr)
