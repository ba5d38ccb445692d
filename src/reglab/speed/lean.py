"""Reducing Lightning's overhead per step, through its public extension points.

A step calls about fifty hooks. On a small network, they take as long as the arithmetic.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

TRANSFER_HOOKS = ("transfer_batch_to_device", "on_after_batch_transfer")
BACKWARD_HOOKS = ("on_before_backward", "backward", "on_after_backward")
STEP_HOOKS = ("on_before_optimizer_step", "configure_gradient_clipping")
_NULL_CONTEXT = nullcontext()


class LeanModule(LightningModule):
    """A `LightningModule` with faster versions of two methods that every step calls."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning stores the name of each hook that it calls, and `nn.Module`'s setter is slow.
        if name in self.__dict__ and isinstance(value, str | None):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:  # `zero_grad` spends most of its time in wrappers
            for parameter in group["params"]:
                parameter.grad = None


class LeanCallback(Callback):
    """Lightning skips a hook that is not callable, so a step pays only for overridden hooks."""

    on_train_batch_start: Any = None
    on_before_zero_grad: Any = None
    on_train_batch_end: Any = None


class NullProfiler(PassThroughProfiler):
    """Does nothing, like its base class, but without creating a generator for every hook."""

    def profile(self, action_name: str) -> Any:
        return _NULL_CONTEXT


class LeanStrategy(SingleDeviceStrategy):
    """Skips a group of hooks only if no object in the trainer overrides any of them."""

    skips_transfer = skips_backward_hooks = skips_step_hooks = False

    def on_train_start(self) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        has_scaler = getattr(self.precision_plugin, "scaler", None) is not None
        is_plain = self.lightning_module.automatic_optimization and not has_scaler
        self.skips_transfer = not is_hook_overridden(trainer, TRANSFER_HOOKS)
        self.skips_backward_hooks = is_plain and not is_hook_overridden(trainer, BACKWARD_HOOKS)
        needs_step_hooks = trainer.gradient_clip_val or is_hook_overridden(trainer, STEP_HOOKS)
        self.skips_step_hooks = is_plain and not needs_step_hooks

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.skips_transfer:
            return batch  # `DataModule` creates it on the device
        return super().batch_to_device(batch, *args, **kwargs)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.skips_backward_hooks:
            return super().backward(closure_loss, *args, **kwargs)
        closure_loss.backward()
        return closure_loss

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self.skips_step_hooks:
            return super().optimizer_step(optimizer, closure, *args, **kwargs)
        return optimizer.step(closure=closure, **kwargs)


def get_hook_owners(trainer: Trainer) -> list[Any]:
    """Return the objects whose hooks Lightning calls: module, data module and callbacks."""
    untyped: Any = trainer  # Lightning's annotations lack these attributes
    return [trainer.lightning_module, untyped.datamodule, *untyped.callbacks]


def is_hook_overridden(trainer: Trainer, hooks: tuple[str, ...]) -> bool:
    """Whether the module, the data module or a callback overrides any of `hooks`."""
    bases = ("lightning.pytorch.core.", "lightning.pytorch.callbacks.callback")
    methods = (getattr(owner, hook, None) for owner in get_hook_owners(trainer) for hook in hooks)
    return any(not getattr(m, "__module__", "").startswith(bases) for m in methods if m)
