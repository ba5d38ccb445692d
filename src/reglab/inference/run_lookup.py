"""Resolve a user-supplied directory to one finished run. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from reglab.errors import Refusal
from reglab.storage.directories import Result, RunDirectory, find_runs, select_summaries


@dataclass(frozen=True)
class FinishedRun:
    """A run that has finished and has a checkpoint.

    Attributes:
        directory: The run's files.
        result: The contents of its `result.json`.
        requested_path: The path that the user gave: the run directory or its output directory.
        project: The directory that holds the user's `conf/` and modules.
        is_selected: Whether the run was selected on validation from several.
    """

    directory: RunDirectory
    result: Result
    requested_path: Path
    project: Path
    is_selected: bool = False

    @property
    def data_summary_line(self) -> str:
        """A line that describes the training data. Empty for format 1, which stores none."""
        summaries = select_summaries([self.result.data_summary])
        return f"Trained for {summaries[0]}\n" if summaries else ""


def find_run(path: str | Path, project: str | Path | None = None) -> FinishedRun:
    """Return the finished run at `path`, or raise `Refusal` if it has no usable model.

    Args:
        path: A run directory, or an output directory to use its best run on validation.
        project: The user's project directory. Defaults to the working directory.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        raise Refusal(f"{path} is not a directory: pass a run directory")
    runs = find_runs(path)
    if not runs:
        raise Refusal(f"{path} contains no run: pass the directory with result.json and best.ckpt")
    run = runs[0] if len(runs) == 1 else _select_best_run(path)
    result = run.read_result()
    if result.status in ("diverged", "failed"):
        raise Refusal(f"{run.path} {result.status}, and has no model: {result.message}")
    if result.status != "finished":
        raise Refusal(f"{run.path} has not finished: rerun its command with the same out to resume")
    if not run.best.is_file():
        raise Refusal(f"{run.best} is missing: copy the whole run directory")
    project = Path(project or ".").expanduser().resolve()
    return FinishedRun(run, result, path.resolve(), project, is_selected=len(runs) > 1)


def _select_best_run(out: Path) -> RunDirectory:
    # These import SciPy, which is slow and is not needed to load a single run.
    from reglab.analysis.conditions import compare_by_test_set
    from reglab.analysis.records import collect_runs

    comparisons = compare_by_test_set(collect_runs([out], with_test_statistics=False).runs)
    best_runs = [run.directory for comparison in comparisons if (run := comparison.best_run)]
    if not best_runs:
        raise Refusal(f"no run in {out} has finished with a validation score: pass a run directory")
    if len(comparisons) > 1:
        names = ", ".join(directory.path.name for directory in best_runs)
        raise Refusal(f"{out} has runs on several test sets; pass one of the best runs: {names}")
    return best_runs[0]
