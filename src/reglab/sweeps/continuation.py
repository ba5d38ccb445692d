"""Resuming a run from the checkpoint of a shorter run, where that changes no result."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import is_zipfile

from reglab.config.schema import Config
from reglab.errors import Refusal
from reglab.files import open_atomic
from reglab.storage.directories import Result, find_runs
from reglab.storage.identity import hash_config
from reglab.training.job import Job

SAFE_TRAINER_OPTIONS = {"gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches"}
# The schedulers that are independent of the run's length, unless an argument is a percentage of it.
SAFE_SCHEDULERS = {
    "reglab.schedules.constant",
    *(f"torch.optim.lr_scheduler.{name}" for name in ("StepLR", "MultiStepLR", "ExponentialLR")),
    "torch.optim.lr_scheduler.ReduceLROnPlateau",
}


def extend_shorter_runs(pending: Sequence[Job], out: Path) -> int:
    """Copy to each job the checkpoint of the longest run in `out` that is a prefix of it.

    Returns:
        The number of jobs that received a checkpoint.
    """
    finished: dict[str, dict[Path, Result]] = {}  # by config without `epochs`, then by checkpoint
    for run in find_runs(out):
        with suppress(Refusal):
            if (result := run.read_result()).status == "finished" and is_zipfile(run.last):
                key = hash_config(result.config | {"epochs": 0})
                finished.setdefault(key, {})[run.last] = result
    extended_count = 0
    for job in pending if finished else ():
        results = finished.get(hash_config(job.config.to_dict() | {"epochs": 0}), {})
        prefixes = {r.config["epochs"]: path for path, r in results.items() if _is_prefix(r, job)}
        has_started = job.directory.last.exists() or job.needs_only_scores()
        if prefixes and not has_started and not _depends_on_length(job.config):
            job.directory.path.mkdir(exist_ok=True)
            with open_atomic(job.directory.last) as file:
                file.write(prefixes[max(prefixes)].read_bytes())
            extended_count += 1
    return extended_count


def _is_prefix(result: Result, job: Job) -> bool:
    """A run always validates its last epoch, so the longer run must validate that epoch too."""
    epochs: int = result.config["epochs"]
    has_same_inputs = (result.data_fingerprint, result.code) == (job.data_fingerprint, job.code)
    return has_same_inputs and epochs < job.config.epochs and epochs % job.config.val_every == 0


def _depends_on_length(config: Config) -> bool:
    """Whether `epochs` may affect the earlier epochs.

    A user's penalty, callback or module may read the progress, or act at the end of training.
    """
    if config.penalty or config.callback or config.module.target != "reglab.learner.Learner":
        return True
    if config.scheduler.target not in SAFE_SCHEDULERS or "%" in str(config.scheduler.arguments):
        return True
    if config.schedule or config.trainer.keys() - SAFE_TRAINER_OPTIONS:
        return True
    return any(spec.depends_on_length for spec, _ in config.get_enabled_regularizers())
