"""Detecting the options that a custom `module` ignores."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch import nn

from reglab.config.schema import Config
from reglab.errors import Refusal
from reglab.learner import Learner
from reglab.optim.schedulers import TorchScheduler


class CustomModuleCheck(Callback):
    """Fails the run after the first epoch if a `Learner` subclass has ignored an option.

    A sweep over such an option would report "no difference". Only training can reveal this, by
    recording which of the learner's parts are called.
    """

    def __init__(self, config: Config, learner: Learner) -> None:
        self._unused_options: dict[str, str] = {}  # options → the remedy
        is_default = config.optimizer.name == "sgd" and not config.optimizer.arguments
        has_lr_factor = any(getattr(m, "lr_factor", 1) not in (1, None) for m in learner.modules())
        if not is_default or has_lr_factor or config.momentum or "lr" not in config.auto_options:
            hint = "its configure_optimizers must call self.make_optimizer"
            self._track_calls(learner, "make_optimizer", "optimizer, lr and momentum", hint)
        if config.scheduler.name != "constant":
            hint = "its configure_optimizers must call super().configure_optimizers"
            if isinstance(learner.schedule, TorchScheduler):
                self._track_calls(learner.schedule, "build_scheduler", "scheduler", hint)
            else:
                self._track_calls(learner, "schedule", "scheduler", hint)
        if config.loss.name != "auto" or config.class_weight:
            hint = "its training_step must call self.criterion"
            self._track_calls(learner, "criterion", "loss and class_weight", hint)

    def _track_calls(self, owner: object, attribute: str, options: str, hint: str) -> None:
        """Count `options` as unused until the `attribute` of `owner` is called."""
        self._unused_options[options] = hint
        function = getattr(owner, attribute)

        def mark_used(*_: Any) -> None:
            if attribute != "criterion" or torch.is_grad_enabled():  # scoring does not count
                self._unused_options.pop(options, None)

        def call_tracked(*args: Any, **kwargs: Any) -> Any:
            mark_used()
            return function(*args, **kwargs)

        if isinstance(function, nn.Module):
            function.register_forward_pre_hook(mark_used)
        else:
            setattr(owner, attribute, call_tracked)

    def on_train_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        if learner.terms and not learner.training_state.uses_base_step:
            self._unused_options[", ".join(learner.terms)] = "it must call super().training_step"
        if not trainer.global_step:
            hint = "it must call self.optimizers().step(), by which Lightning counts steps"
            self._unused_options["schedules, averages and update rules"] = hint
        for options, hint in self._unused_options.items():
            raise Refusal(f"{options} would do nothing under this module: {hint}")
