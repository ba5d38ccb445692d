"""Declaring the columns of TensorBoard's HParams tab for a sweep or a search."""

from collections.abc import Sequence
from pathlib import Path

from reglab.storage.options import flatten_config
from reglab.sweeps.planning import read_run_options
from reglab.training.job import Job


def declare_columns(out: Path, jobs: Sequence[Job], metric_names: Sequence[str]) -> None:
    """Declare the options that vary among `jobs` and the runs and trials already in `out`.

    Args:
        out: The output directory.
        jobs: The first that logs to TensorBoard must be about to run. The others need not be.
        metric_names: From `PreflightResult`.
    """
    if first := next((job for job in jobs if "tensorboard" in job.config.logger), None):
        from reglab.storage.hparams import write_columns  # imports TensorBoard

        trials = read_run_options(out / "trials")
        runs = [flatten_config(job.config.to_dict()) for job in jobs] + read_run_options(out)
        has_trials = bool(trials) or not first.score_test
        run_directory = first.directory.path.relative_to(out).as_posix()
        write_columns(out, runs + trials, metric_names, run_directory, has_trials)
