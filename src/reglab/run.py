"""One run, from top to bottom: build, fit, select, test. Start reading at `run_job`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lightning import Callback, Trainer

from reglab.callbacks import score_split
from reglab.data.splits import Splits
from reglab.datamodule import DataModule
from reglab.errors import Refusal
from reglab.learner import Learner
from reglab.metrics import get_metric_directions, is_higher_better
from reglab.storage.directories import Result, Row
from reglab.training import build
from reglab.training.checkpoints import ModelSpec
from reglab.training.extra_tests import score_extra_tests, score_finished_run
from reglab.training.history import DivergenceError, History, build_history_callbacks
from reglab.training.job import Job, Placement
from reglab.training.loggers import open_loggers
from reglab.training.process import VERSIONS, configure_process, reserve_loader_cores
from reglab.training.references import save_references
from reglab.training.resampling import CrossFit, save_test_predictions
from reglab.training.saver import SaveCallback
from reglab.training.selection import SelectionCallback
from reglab.training.shrinkage import shrink_outputs
from reglab.training.snapshots import SnapshotCallback
from reglab.training.trainer import build_trainer, get_device_name


@dataclass
class RunContext:
    """The objects of one run. `callbacks` has all its callbacks, the four named ones included."""

    job: Job
    placement: Placement
    result: Result
    splits: Splits  # with the raw inputs, also where `data` has cached features
    data: DataModule
    learner: Learner
    history: History
    selection: SelectionCallback
    crossfit: CrossFit
    snapshots: SnapshotCallback
    saver: SaveCallback
    callbacks: list[Callback]


def run_job(job: Job, placement: Placement, on_row: Callable[[Row], None]) -> Result:
    """Train or resume one run, and test it. However it ends, `result.json` records its status.

    Args:
        job: The config and the run directory.
        placement: The thread count, GPU slot and DDP rank of this process.
        on_row: Called with the scores of each validation.
    """
    if job.needs_only_scores():  # `shift` or `data.extra_tests` was added to a finished run
        with configure_process(placement):
            return score_finished_run(job, placement)
    result = job.build_result("running")
    with job.record_result(result, placement), configure_process(placement):
        run = build_run(job, placement, result, on_row)
        with open_trainer(run) as trainer, record_divergence(run, trainer):
            fit_network(run, trainer)
            scores = select_weights(run, trainer)
            scores |= evaluate_weights(run, trainer)
            save_results(run, trainer, scores)
    return result


def build_run(
    job: Job,
    placement: Placement,
    result: Result,
    on_row: Callable[[Row], None],
    data: DataModule | None = None,
) -> RunContext:
    """Build the data, the learner and the callbacks. Runs trained together may share `data`."""
    config = job.config
    result.threads, result.versions = placement.threads, VERSIONS

    augment = build.build_augmentations(config)
    if data is None:
        job.check_data()
        splits = job.data_store.pop_splits(config)  # `split_source`, in data/splits.py
        data = build.build_data_module(config, splits, augment)
        reserve_loader_cores(job, splits.train.x)
    # The network (networks/mlp.py, with its dropout), the loss, the penalties and the optimiser.
    learner = build.build_learner(config, data.task, data.splits.encoder, data.splits.train)
    learner.training_state.logs_scores = False
    result.data_summary = result.data_summary or data.splits.format_summary()
    result.higher_is_better = get_metric_directions(learner.metrics)

    if job.fits_references and placement.rank == 0:  # a constant, a linear model and boosting
        save_references(job, learner, data.splits, placement.threads)

    history, maximize = History(), is_higher_better(config.monitor, learner.metrics)
    selection = SelectionCallback(history, config.monitor, maximize, config.select)
    crossfit = CrossFit(selection, data.splits)
    snapshots = SnapshotCallback(learner, data)
    saver = SaveCallback(job.directory, result, history, ModelSpec.from_data(config, data))
    callbacks = [
        *learner.required_callbacks,
        *build.build_callbacks(config, learner, augment, job.callbacks),  # early stopping, EMA, ...
        *([snapshots] if snapshots.records_fit else []),
        *build_history_callbacks(history, on_row, job.should_stop),
        *(selection, crossfit, saver),  # in this order: each reads what those before it wrote
    ]
    named_callbacks = selection, crossfit, snapshots, saver
    parts = data.splits, data, learner, history, *named_callbacks
    return RunContext(job, placement, result, *parts, callbacks)


def cache_frozen_features(run: RunContext, trainer: Trainer) -> None:
    """Under `freeze=true`, replace the images by the backbone's features, if that is equivalent."""
    if run.job.config.freeze is True:
        from reglab.training.features import replace_images_by_features

        data = replace_images_by_features(run.job.config, run.learner.network, run.data, trainer)
        if data is not run.data:  # then the run has no code that could unfreeze a weight
            frozen = {name for name, w in run.learner.named_parameters() if not w.requires_grad}
            run.data, run.selection.constant_names = data, frozen


def fit_network(run: RunContext, trainer: Trainer) -> None:
    """Train with Lightning, from `last.ckpt` if the run was interrupted."""
    cache_frozen_features(run, trainer)
    last = run.job.directory.last
    trainer.fit(run.learner, run.data, ckpt_path=last if last.exists() else None)
    if trainer.global_step and not run.selection.has_validated(trainer):
        trainer.validate(run.learner, run.data, verbose=False)
    if not run.history.rows:
        raise Refusal("training ended before any validation: check the trainer options")


def select_weights(run: RunContext, trainer: Trainer) -> Row:
    """Load the weights that validation selected, and return their validation scores.

    They are those of the epoch with the best `monitor` score, or of the last under `select=last`.
    On tables and arrays, `shrinkage` may then scale the output layer, also by validation alone.
    """
    run.saver.publish_progress(trainer)  # a resumed run may have had no epoch left
    run.learner.load_state_dict(run.history.selected_weights)
    scores = run.selection.get_selected_scores() | run.crossfit.compute_score()
    if run.job.config.shrinkage:
        run.result.shrinkage, scores = shrink_outputs(trainer, run.learner, run.data, scores)
        if run.result.shrinkage != 1 and trainer.is_global_zero:
            run.saver.save_best_weights(run.learner.state_dict())
    return scores


def evaluate_weights(run: RunContext, trainer: Trainer) -> Row:
    """Score the loaded weights on the test sets, which they see only here, and the training set."""
    learner, data = run.learner, run.data
    scores: Row = {}
    if run.job.score_test:  # false for the trials of a search
        (logged,) = trainer.test(learner, data, verbose=False)
        scores = {**logged, **learner.training_state.scores}
        scores = {name: value for name, value in scores.items() if name.startswith("test/")}
        if trainer.is_global_zero:
            save_test_predictions(run.job.directory, learner, data.splits)
    scores |= score_split(trainer, learner, data.build_scored_train_batches(), "train")
    if not math.isfinite(scores["train/loss"] + scores.get("test/loss", 0)):
        raise DivergenceError("the final scores were not finite")
    return scores | score_extra_tests(run.job, run.placement, run.result, learner, run.splits)


def save_results(run: RunContext, trainer: Trainer, scores: Row) -> None:
    """Record the final scores and the data for the report's figures."""
    run.saver.publish_scores(trainer, scores)
    if trainer.is_global_zero:
        run.snapshots.write_snapshots(run.job.directory, run.learner)
    run.result.status = "finished"


@contextmanager
def open_trainer(run: RunContext) -> Iterator[Trainer]:
    """Yield the run's `Trainer`, and close its loggers afterwards."""
    job, slot, train_size = run.job, run.placement.slot, len(run.data.splits.train.y)
    with open_loggers(job, run.result, run.data, run.placement.rank) as loggers:
        directory = job.directory.path
        trainer = build_trainer(job.config, directory, run.callbacks, loggers, train_size, slot)
        run.result.device = get_device_name(trainer)
        yield trainer


@contextmanager
def record_divergence(run: RunContext, trainer: Trainer) -> Iterator[None]:
    """Turn a `DivergenceError` into the status `diverged`, which is a result and not a failure."""
    try:
        yield
    except DivergenceError as error:
        hint = "Try a lower lr" + (", or a weaker penalty" if run.learner.penalties else "")
        hint += "" if run.job.config.data.normalize else ", or data.normalize=true"
        run.result.status, run.result.message = "diverged", f"{error}. {hint}"
        run.saver.publish_progress(trainer)
