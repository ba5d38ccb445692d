"""Training a stack, and finalising each member as it ends.

The stack's checkpoint takes precedence over those of its members, because a kill between their
saves would leave them at different epochs.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer

from reglab import run
from reglab.datamodule import DataModule
from reglab.errors import Refusal, format_error
from reglab.execution.stacking import planning
from reglab.execution.stacking.groups import get_update_key
from reglab.execution.stacking.learner import StackedLearner, iterate_tensors
from reglab.execution.stacking.member import TRAINER_STATE_KEYS, Checkpoint, Member, TrainerView
from reglab.regularizers.averaging import Averaging
from reglab.storage.directories import Result, Row, has_code_changed
from reglab.storage.formats import FORMAT_VERSION
from reglab.training import build, checkpoints, saver
from reglab.training.job import Job, Placement
from reglab.training.process import configure_process
from reglab.training.trainer import CheckpointIO, build_trainer

MAX_SAVE_TIME_FRACTION = 0.1  # of the wall time
MAX_LAST_BATCH_SIZES = 3  # distinct sizes in one stack; each needs a separate forward pass

ProgressReporter = Callable[[Job, Row | Result], None]


def run_stack(jobs: Sequence[Job], placement: Placement, report: ProgressReporter) -> list[Result]:
    """Train `jobs` as one batched network, and return their results in the same order.

    If the stack fails, its runs resume one by one from their checkpoints.

    Args:
        jobs: Runs that `planning` has assigned to one stack.
        placement: The resources of this process.
        report: Called with a job and the scores of each validation, and finally with its result.
    """
    with configure_process(placement), ExitStack() as exit_stack:
        stack = _StackRunner(jobs, placement, report)
        try:
            stack.load_members(exit_stack)
            stack.train_members()
        except Exception as error:
            if not isinstance(error, Refusal | OSError):  # each run will raise these again
                message = f"stacking failed, so the runs resume one by one: {format_error(error)}"
                warnings.warn(message, stacklevel=1)
        while stack.members:
            stack.members.pop().exit_stack.close()
    with suppress(OSError):
        stack.checkpoint_path.unlink()
    for job in jobs:
        if job.name not in stack.results:
            stack.results[job.name] = run.run_job(job, placement, partial(report, job))
            report(job, stack.results[job.name])
    return [stack.results[job.name] for job in jobs]


class _StackRunner:
    def __init__(self, jobs: Sequence[Job], placement: Placement, report: ProgressReporter) -> None:
        self.jobs, self.placement, self.report = jobs, placement, report
        self.checkpoint_path = planning.get_checkpoint_path(jobs[0])
        self.members: list[Member] = []  # not yet finalised
        self.results: dict[str, Result] = {}  # by job name
        self.next_save_time = time.monotonic() + saver.SAVE_INTERVAL

    def load_members(self, exit_stack: ExitStack) -> None:
        """Build each member, and restore it from the stack's checkpoint or else its `last.ckpt`."""
        path = self.checkpoint_path
        entries = checkpoints.load_checkpoint(path)["members"] if path.exists() else {}
        data_modules: dict[str, DataModule] = {}
        device = self._build_trainer([]).strategy.root_device
        for job in self.jobs:
            key = _get_batches_key(job)
            member = Member(job, self.placement, partial(self.report, job), data_modules.get(key))
            exit_stack.enter_context(member.exit_stack)
            self.members.append(member)
            data_modules[key] = member.run.data
            member.learner.to(device).eval()
            entry = entries.get(job.name, {})
            is_same_data = entry.get("data") == job.data_fingerprint
            if is_same_data and not has_code_changed(entry["code"], job.code):
                if entry["checkpoint"]:
                    member.restore_checkpoint(entry["checkpoint"])
                member.divergence_message, member.result.stack = entry["divergence"], entry["stack"]
            elif job.directory.last.exists():
                member.restore_checkpoint(checkpoints.load_checkpoint(job.directory.last))

    def train_members(self) -> None:
        """Train and finalise all members. When one ends, the others are stacked again."""
        for group in _group_by_shape(self.members):
            while len(active := [m for m in group if not m.has_ended]) >= planning.MIN_STACK_SIZE:
                self._fit_members(sorted(active, key=get_update_key))
        self.save_checkpoint()
        self.checkpoint_path.unlink()  # from here on, each member resumes from its `last.ckpt`
        for member in list(self.members):
            self._finalize_member(member, {})

    def _fit_members(self, members: Sequence[Member]) -> None:
        """Train `members` as one network until one of them ends."""
        learner, io = StackedLearner(members), _InMemoryCheckpointIO()
        trainer = self._build_trainer([*learner.required_callbacks, _HookDispatcher(self, io)])
        trainer.strategy.checkpoint_io = io
        for member in members:
            member.run.data.trainer = trainer  # it reads the device, and looks for batch norm
            member.result.stack = max(member.result.stack, len(members))
        if members[0].trainer_state:
            io.checkpoint = learner.groups.gather_state() | {"state_dict": learner.state_dict()}
        trainer.fit(learner, ckpt_path=self.checkpoint_path if members[0].trainer_state else None)

    def _build_trainer(self, callbacks: Sequence[Callback]) -> Trainer:
        config = self.jobs[0].config.model_copy(update={"trainer": {"limit_val_batches": 0}})
        directory = self.checkpoint_path.parent
        return build_trainer(config, directory, callbacks, slot=self.placement.slot)

    def save_checkpoint(self) -> None:
        """Save the stack and its active members, then finalise the members that have ended.

        In this order, the stack's checkpoint is never older than a finalised member.
        """
        start_time = time.monotonic()
        states = {m: m.build_checkpoint() if m.trainer_state else {} for m in self.members}
        entries = {
            member.job.name: {
                "checkpoint": state,
                "divergence": member.divergence_message,
                "stack": member.result.stack,
                "code": member.job.code,
                "data": member.job.data_fingerprint,
            }
            for member, state in states.items()
        }
        checkpoint = {"reglab": {"format": FORMAT_VERSION}, "members": entries}
        checkpoints.save_checkpoint(checkpoint, self.checkpoint_path)
        for member, state in states.items():
            if state and not member.has_ended:
                member.publish_checkpoint(state)
        min_interval = (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
        for member, state in states.items():
            if member.has_ended:
                self._finalize_member(member, state)
        interval = max(saver.SAVE_INTERVAL, min_interval) if saver.SAVE_INTERVAL else 0
        self.next_save_time = time.monotonic() + interval

    def _finalize_member(self, member: Member, checkpoint: Checkpoint) -> None:
        self.members.remove(member)
        member.finalize_run(checkpoint)
        self.results[member.job.name] = member.result
        self.report(member.job, member.result)


class _InMemoryCheckpointIO(CheckpointIO):
    """Exchanges the trainer's state with Lightning without a file."""

    checkpoint: Checkpoint

    def save_checkpoint(self, checkpoint: Checkpoint, *_: Any, **__: Any) -> None:
        self.checkpoint = checkpoint

    def load_checkpoint(self, *_: Any, **__: Any) -> Checkpoint:
        return self.checkpoint


class _HookDispatcher(Callback):
    """Forwards the trainer's hooks to the members' callbacks, and validates each member."""

    def __init__(self, stack: _StackRunner, checkpoint_io: _InMemoryCheckpointIO) -> None:
        self.stack, self.checkpoint_io = stack, checkpoint_io

    def on_train_start(self, trainer: Trainer, learner: StackedLearner) -> None:
        self.averaging_hooks = []
        for index, group in enumerate(learner.groups.groups):
            for member in group:
                member.trainer_view = TrainerView(trainer, learner.groups.optimizer_views[index])
                for callback in member.callbacks:
                    if isinstance(callback, Averaging):
                        callback.on_train_start(member.trainer_view, member.learner)
                        hook = partial(callback.on_train_batch_end, trainer, member.learner)
                        self.averaging_hooks.append(hook)

    def on_train_batch_end(self, *_: Any) -> None:
        for hook in self.averaging_hooks:
            hook()

    def on_train_epoch_end(self, trainer: Trainer, learner: StackedLearner) -> None:
        epoch, members = trainer.current_epoch + 1, learner.members
        is_last = epoch == trainer.max_epochs
        if is_last or epoch % members[0].config.val_every == 0:
            losses = torch.stack(learner.losses, 1)  # (members, steps)
            learner.losses.clear()
            is_finite = losses.isfinite().all(1).tolist()
            for index, member in enumerate(members):
                step_losses = [] if is_finite[index] else list(losses[index])
                member.learner.training_state.step_losses = step_losses
                member.run_validation()
        trainer.should_stop = is_last or any(member.has_ended for member in members)
        is_due = time.monotonic() >= self.stack.next_save_time and not is_last
        if trainer.should_stop or is_due:
            trainer.save_checkpoint(self.stack.checkpoint_path)
            checkpoint = self.checkpoint_io.checkpoint
            learner.groups.scatter_state({key: checkpoint[key] for key in TRAINER_STATE_KEYS})
        if is_due:
            self.stack.save_checkpoint()


def _get_batches_key(job: Job) -> str:
    """A key that is equal for runs that get identical batches."""
    augment = [(name, x, vars(x)) for name, x in build.build_augmentations(job.config).items()]
    return repr((job.config.seed, job.config.data, augment))


def _group_by_shape(members: Sequence[Member]) -> list[list[Member]]:
    """Group the members by their tensor shapes, step counts and current epoch.

    Planning cannot do this, because a table's categories, and so its shapes, depend on the split.
    """
    groups: dict[str, list[Member]] = {}
    for member in members:
        data, batch_size = member.run.data, member.config.batch_size
        shapes = [(name, tensor.shape) for name, tensor in iterate_tensors(member.learner)]
        n, layout = len(data.splits.train.y), data.splits.encoder.layout
        columns = layout and (len(layout.numbers), layout.sizes)
        steps = n // batch_size, min(n % batch_size, 2), n // MAX_LAST_BATCH_SIZES
        key = shapes, columns, data.input_shape, steps, member.trainer_state.get("epoch")
        groups.setdefault(repr(key), []).append(member)
    return list(groups.values())
