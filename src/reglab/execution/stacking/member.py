"""A run within a stack. It has all the parts of a run, but the stack takes its steps."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from lightning import Callback, Trainer

from reglab import run
from reglab.data.batches import Batches
from reglab.datamodule import DataModule
from reglab.storage.directories import Row
from reglab.training import checkpoints
from reglab.training.history import DivergenceError
from reglab.training.job import Job, Placement
from reglab.training.python_state import PythonState
from reglab.training.saver import SaveCallback

Checkpoint = dict[str, Any]
TRAINER_STATE_KEYS = ["epoch", "global_step", "pytorch-lightning_version", "loops"]
TRAINER_STATE_KEYS += ["optimizer_states", "lr_schedulers"]


class TrainerView:
    """The stack's trainer with one member's optimiser, metrics and stop flag, for its callbacks."""

    def __init__(self, trainer: Trainer, optimizer: Any) -> None:
        self._trainer = trainer
        self.optimizers = [optimizer]
        self.callback_metrics: dict[str, Any] = {}
        self.logged_metrics: dict[str, Any] = {}
        self.should_stop = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


class Member:
    """One run of a stack. Creating it locks the run directory, until `exit_stack` is closed.

    Args:
        job: The config and the run directory.
        placement: The resources of this process.
        on_row: Called with the scores of each validation.
        data: The data module of another member that has identical batches, if there is one.
    """

    def __init__(
        self, job: Job, placement: Placement, on_row: Callable[[Row], None], data: DataModule | None
    ) -> None:
        self.job, self.config, self.result = job, job.config, job.build_result("running")
        if job.directory.result.exists():
            self.result.stack = job.directory.read_result().stack
        self.exit_stack = ExitStack()  # the directory lock, and later the loggers
        self.exit_stack.enter_context(job.record_result(self.result, placement))
        try:
            self.run = run.build_run(job, placement, self.result, on_row, data)
        except BaseException:
            self.exit_stack.close()
            raise
        self.learner, self.history = self.run.learner, self.run.history
        # Stackable parts have no Python state to save, and the stack decides when to save.
        excluded = PythonState, SaveCallback
        self.callbacks = [c for c in self.run.callbacks if not isinstance(c, excluded)]
        self.trainer_view: Any = None
        self.trainer_state: Checkpoint = {}  # Lightning's loops, the optimiser and the scheduler
        self.divergence_message = ""
        self._hooks: dict[str, list[Callable[..., None]]] = {}

    @cached_property
    def trainer(self) -> Trainer:
        """The member's separate trainer, for logging and testing."""
        return self.exit_stack.enter_context(run.open_trainer(self.run))

    @cached_property
    def _val_batches(self) -> Batches:
        return self.run.data.val_dataloader()

    @property
    def has_ended(self) -> bool:
        """Whether the run has completed its epochs, stopped early or diverged."""
        is_complete = self.trainer_state.get("epoch", -1) + 1 >= self.config.epochs
        return is_complete or self.history.stopped or bool(self.divergence_message)

    def _call_hooks(self, name: str, *args: Any) -> None:
        """Call the hook `name` of each callback that overrides it."""
        if name not in self._hooks:
            default = getattr(Callback, name)
            overriding = [c for c in self.callbacks if getattr(type(c), name) is not default]
            self._hooks[name] = [getattr(callback, name) for callback in overriding]
        for hook in self._hooks[name]:
            hook(self.trainer_view, self.learner, *args)

    @torch.no_grad()
    def run_validation(self) -> None:
        """Validate, calling the hooks in Lightning's order, and record a stop or a divergence."""
        try:
            self._call_hooks("on_validation_start")
            for index, batch in enumerate(self._val_batches):
                self._call_hooks("on_validation_batch_start", batch, index)
                outputs = self.learner.validation_step(batch, index)
                self._call_hooks("on_validation_batch_end", outputs, batch, index)
            self._call_hooks("on_validation_epoch_end")
            self._call_hooks("on_validation_end")
            self.history.stopped = self.trainer_view.should_stop
        except DivergenceError as error:
            self.divergence_message = str(error)

    def build_checkpoint(self) -> Checkpoint:
        """Return the checkpoint that this run would have saved outside a stack."""
        weights = {name: tensor.clone() for name, tensor in self.learner.state_dict().items()}
        states = {c.state_key: state for c in self.callbacks if (state := c.state_dict())}
        checkpoint = self.trainer_state | {"state_dict": weights, "callbacks": states}
        self._call_hooks("on_save_checkpoint", checkpoint)
        self.run.saver.on_save_checkpoint(self.trainer_view, self.learner, checkpoint)
        return checkpoint

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load the weights, the callbacks' states and `trainer_state` from `checkpoint`."""
        self.learner.load_state_dict(checkpoint["state_dict"])
        for callback in self.callbacks:
            callback.on_load_checkpoint(self.trainer_view, self.learner, checkpoint)
            if state := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        self.trainer_state = {name: checkpoint[name] for name in TRAINER_STATE_KEYS}

    def publish_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` as `last.ckpt`, and update the run's other files."""
        checkpoints.save_checkpoint(checkpoint, self.job.directory.last)
        self.run.saver.publish_progress(self.trainer)

    def finalize_run(self, checkpoint: Checkpoint) -> None:
        """Train any remaining epochs alone, then select, test and save, as `run.run_job` does.

        A failure is recorded in `result.json`, and does not affect the other members.
        """
        with self.exit_stack, run.record_divergence(self.run, self.trainer):
            if self.divergence_message:
                raise DivergenceError(self.divergence_message)
            if self.has_ended:
                checkpoints.save_checkpoint(checkpoint, self.job.directory.last)
            else:  # too few members remain for a stack
                for tensor in (*self.learner.parameters(), *self.learner.buffers()):
                    tensor.data = tensor.data.clone()  # a view would save the whole stack
                run.fit_network(self.run, self.trainer)
            scores = run.select_weights(self.run, self.trainer)
            scores |= run.evaluate_weights(self.run, self.trainer)
            run.save_results(self.run, self.trainer, scores)
