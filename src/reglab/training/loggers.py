"""A run's loggers. Lightning sends them `self.log` values, and `SaveCallback` the scores."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse
from weakref import WeakKeyDictionary

import numpy as np
from filelock import FileLock
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from reglab.data.lazy import select_inputs
from reglab.data.source import Samples
from reglab.datamodule import DataModule
from reglab.errors import Refusal
from reglab.storage.directories import Result
from reglab.storage.options import flatten_config
from reglab.training.build import build_augmentations
from reglab.training.components import bind_component, wrap_option_errors
from reglab.training.image_grids import TILE_COUNT, downsample_tiles, encode_grid
from reglab.training.job import Job
from reglab.training.tensorboard import TensorBoard

OPTIONAL_LOGGERS = ("wandb", "mlflow")
MAX_INPUT_SIZE = 112  # pixels, of each logged image

# The members of a stack share a data module if their batches are identical.
_input_samples: WeakKeyDictionary[DataModule, bytes] = WeakKeyDictionary()


def build_logger_factories(job: Job) -> list[Callable[[], Logger]]:
    """Return a factory for each entry of the option `logger`. This writes no file."""
    path = job.directory.path
    defaults = {"save_dir": str(path), "name": path.name, "run_name": path.name}
    factories: list[Callable[[], Logger]] = []
    for name, entry in job.config.logger.items():
        if name in OPTIONAL_LOGGERS and not find_spec(name):
            raise Refusal(f"logger={name} needs its package: pip install {name}")
        with wrap_option_errors(f"logger.{name}"):
            factories.append(bind_component(entry, **defaults))
    return factories


@contextmanager
def open_loggers(job: Job, result: Result, data: DataModule, rank: int) -> Iterator[list[Logger]]:
    """Yield the run's loggers, and close them with the status that `result` has after the block.

    Only rank 0 logs. Lightning calls `finalize` as soon as the fit ends, before the test, so a
    logger that has to end a session does so in a method `close`.
    """

    def close_logger(logger: Logger) -> None:
        if isinstance(logger, TensorBoard):
            if result.status == "finished" and (features := job.directory.features).exists():
                logger.log_png("weights/first_layer", features.read_bytes(), result.epochs_run)
            logger.log_status(result.status)
        close = getattr(logger, "close", logger.finalize)
        close("success" if result.status == "finished" else "failed")

    loggers = []
    with ExitStack() as exit_stack, warnings.catch_warnings():
        # A resumed run logs its whole history again, so the CSV logger may overwrite its file.
        warnings.filterwarnings("ignore", "Experiment logs directory")
        for factory in build_logger_factories(job) if rank == 0 else []:
            loggers.append(logger := factory())
            exit_stack.callback(close_logger, logger)
            if isinstance(logger, TensorBoard) and len(data.input_shape) == 3:
                if data not in _input_samples:
                    _input_samples[data] = _encode_input_sample(job, data)
                logger.log_png("train/inputs", _input_samples[data])
            logger.log_hyperparams(flatten_config(job.config.to_dict()))
        yield loggers or [NullLogger(job.directory.path)]


def _encode_input_sample(job: Job, data: DataModule) -> bytes:
    """Return a PNG of evenly spaced training images, preprocessed as in a training step.

    Images that are neither greyscale nor RGB show their first channel.
    """
    x, y = data.splits.train
    rows = np.linspace(0, len(y) - 1, min(TILE_COUNT, len(y)), dtype=np.intp)
    augment = list(build_augmentations(job.config).values())  # the run's own may be stateful
    batches = data.build_batches(Samples(select_inputs(x, rows), y[rows]), len(rows), augment)
    batches.worker_count = 0
    images = next(iter(batches)).x.detach().cpu().float()
    images = downsample_tiles(images if images.shape[1] == 3 else images[:, :1], MAX_INPUT_SIZE)
    low, high = images.aminmax()
    return encode_grid((images - low) / (high - low).clamp(1e-30))


class NullLogger(DummyLogger):
    """Accepts any call to `trainer.logger`, under `logger=none` and on the ranks above 0."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory

    @property
    def save_dir(self) -> str:
        return str(self._directory)


class Wandb(WandbLogger):
    """Weights & Biases, with one W&B run per job.

    Lightning's logger never finishes its run, so it would merge all the jobs of a worker process.

    Args:
        save_dir: The run directory. The name of its parent is the default `group`.
        name: The name of the W&B run.
        **options: Passed to `wandb.init`.
    """

    def __init__(self, save_dir: str, name: str, **options: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        options.setdefault("group", Path(save_dir).parent.name)
        options.setdefault("settings", {"silent": True, "console": "off"})
        run = wandb.init(dir=save_dir, name=name, reinit="create_new", **options)
        run.define_metric("*", step_metric="trainer/global_step")  # here it counts epochs
        super().__init__(save_dir=save_dir, experiment=run)

    def close(self, status: str) -> None:
        """Finish the W&B run. `status` is `success` or `failed`."""
        self.experiment.finish(exit_code=int(status != "success"))


class MLflow(MLFlowLogger):
    """MLflow, by default with one database for all the runs in an output directory.

    Args:
        save_dir: The run directory.
        run_name: The name of the MLflow run.
        tracking_uri: A tracking server or store. None is `mlflow.db` in the parent of `save_dir`.
        **options: Passed to Lightning's `MLFlowLogger`.
    """

    def __init__(
        self, save_dir: str, run_name: str, tracking_uri: str | None = None, **options: Any
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        out = Path(save_dir).parent
        for name in ("mlflow.store", MLFlowLogger.__module__):
            logging.getLogger(name).setLevel(logging.ERROR)
        is_set = mlflow.is_tracking_uri_set()  # type: ignore[no-untyped-call]
        previous_uri: Any = mlflow.get_tracking_uri() if is_set else None
        # Jobs that start together would each create the database and the experiment.
        with FileLock(out / ".mlflow.lock"):
            uri = tracking_uri or f"sqlite:///{quote((out / 'mlflow.db').as_posix(), safe='/:')}"
            super().__init__(run_name=run_name, tracking_uri=uri, **options)
            _ = self.experiment  # created on first access
        self._uses_file_store = urlparse(uri).scheme == "file" or "://" not in uri
        mlflow.set_tracking_uri(previous_uri)  # Lightning has changed it for the whole process

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._uses_file_store:  # `weights/norm` cannot be both a file and a directory
            metrics = {name.replace("/", "."): value for name, value in metrics.items()}
        super().log_metrics(metrics, step)
