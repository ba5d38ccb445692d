"""Building the optimiser and the learning-rate schedule from a config."""

import inspect
import pkgutil
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from torchmetrics import Metric

from reglab.config.schema import BUILT_IN_MLP, Component, Config
from reglab.errors import Refusal, suggest_name
from reglab.metrics import is_higher_better
from reglab.optim.groups import GroupedOptimizer, OptimizerFactory, ParameterGroup
from reglab.optim.schedulers import TorchScheduler
from reglab.schedules import Schedule
from reglab.training.components import (
    bind_component,
    filter_kwargs,
    has_var_keyword,
    wrap_option_errors,
)


def build_optimizer_factory(config: Config) -> OptimizerFactory:
    """A function parameters → optimiser. Its `weight_decay` is 0, as `WeightDecay` applies that."""
    betas, fused = (config.momentum or 0.9, config.beta2), _can_fuse_optimizer(config)
    defaults: dict[str, Any] = {"lr": config.lr, "momentum": config.momentum, "weight_decay": 0}
    defaults |= {"betas": betas, "beta2": config.beta2, "fused": fused}
    with wrap_option_errors("optimizer"):
        factory = _bind_without_partial(config.optimizer, **defaults)
        if has_var_keyword(factory.func):  # it may pass these on to an optimiser that it wraps
            factory.keywords.setdefault("lr", config.lr)
            if config.momentum:
                factory.keywords.setdefault("momentum", config.momentum)
    if "groups" not in factory.keywords or filter_kwargs(factory.func, groups=None):
        return factory
    with wrap_option_errors("optimizer.groups"):
        adapter = TypeAdapter(dict[str, ParameterGroup])
        return GroupedOptimizer(
            factory, adapter.validate_python(factory.keywords.pop("groups") or {})
        )


def _bind_without_partial(component: Component, **defaults: Any) -> partial[Any]:
    """Hydra's `_partial_: true` is accepted, and implied: the object is built later."""
    factory = bind_component(component, **defaults)
    factory.keywords.pop("_partial_", None)
    return factory


def _can_fuse_optimizer(config: Config) -> bool:
    """Whether the optimiser's faster, fused implementation is safe.

    Lightning cannot unscale or clip the gradients of a fused optimiser. Fused SGD also fails on
    sparse gradients and on layers that some steps skip, which any custom code might cause.
    """
    if config.precision == "16-mixed" or "gradient_clip_val" in config.trainer:
        return False
    if config.optimizer.target in ("torch.optim.Adam", "torch.optim.AdamW"):
        return True
    is_built_in = config.model.target == BUILT_IN_MLP and config.module.name == "learner"
    has_custom_parts = config.penalty or config.callback or config.trainer
    return config.optimizer.name == "sgd" and is_built_in and not has_custom_parts


def build_lr_schedule(config: Config, metrics: Mapping[str, Metric]) -> Schedule | TorchScheduler:
    """Return what the option `scheduler` names: a function of (step, steps), or a torch scheduler.

    Args:
        config: The run's options.
        metrics: The run's metrics by name, one of which `ReduceLROnPlateau` may follow.
    """
    wrappers = [pair for pair in config.get_enabled_regularizers() if pair[0].schedule_wrapper]
    with wrap_option_errors("scheduler"):
        target = pkgutil.resolve_name(config.scheduler.target)
        if _is_subclass(target, LRScheduler) or filter_kwargs(target, optimizer=None):
            for spec, _ in wrappers:
                raise Refusal(
                    f"{spec.option} restarts the schedule, which scheduler={config.scheduler.name} "
                    "cannot do: choose constant, cosine or warmup_linear"
                )
            return _build_torch_scheduler(config, metrics)
        bound = _bind_without_partial(config.scheduler)
        bound(0, 1)  # invalid arguments fail here, and not during training
    schedule: Schedule = bound if bound.keywords else bound.func  # `Learner` tests `is constant`
    for spec, value in wrappers:
        schedule = pkgutil.resolve_name(spec.schedule_wrapper)(schedule, value)
    return schedule


def _build_torch_scheduler(config: Config, metrics: Mapping[str, Metric]) -> TorchScheduler:
    entry = config.scheduler.model_dump(by_alias=True, exclude={"name"})
    interval, monitor = entry.pop("interval", None), entry.pop("monitor", None)
    factory = _bind_scheduler(entry)
    if _is_subclass(factory.func, ReduceLROnPlateau):
        if interval not in (None, "epoch"):
            raise Refusal(f"scheduler.interval={interval}: this one steps after each validation")
        monitor = monitor or config.monitor
        mode = _get_plateau_mode(monitor, metrics)
        if factory.keywords.setdefault("mode", mode) != mode:
            raise Refusal(
                f"scheduler.mode={factory.keywords['mode']}, but {monitor} needs {mode}: "
                "remove mode, or name another score in the scheduler's key monitor"
            )
        return TorchScheduler(factory, monitor=monitor)
    if monitor:
        raise Refusal(f"scheduler.monitor={monitor}: only ReduceLROnPlateau follows a score")
    if interval is None and inspect.isclass(factory.func):
        interval = "step" if _is_stepped_per_batch(factory) else "epoch"
    if interval not in ("step", "epoch"):
        raise Refusal(f"scheduler.interval must be step or epoch, got {interval}")
    return TorchScheduler(factory, interval)


def _bind_scheduler(entry: Mapping[str, Any]) -> partial[Any]:
    """The items of `schedulers` are bound too, and not called, as each needs the optimiser."""
    arguments = {name: value for name, value in entry.items() if name != "schedulers"}
    factory = _bind_without_partial(Component.model_validate(arguments))
    if "schedulers" in entry:
        factory.keywords["schedulers"] = list(map(_bind_scheduler, entry["schedulers"]))
    return factory


def _is_stepped_per_batch(factory: partial[Any]) -> bool:
    """torch documents these two as stepped after each batch, and the others after each epoch."""
    parts = factory.keywords.get("schedulers", [])
    return _is_subclass(factory.func, OneCycleLR, CyclicLR) or any(
        map(_is_stepped_per_batch, parts)
    )


def _get_plateau_mode(monitor: str, metrics: Mapping[str, Metric]) -> str:
    choices = [f"val/{name}" for name in ("loss", "acc", *metrics)]
    if monitor not in choices:
        raise Refusal(
            f"scheduler.monitor={monitor} is not scored: {suggest_name(monitor, choices)}"
        )
    return "max" if is_higher_better(monitor, metrics) else "min"


def _is_subclass(target: Any, *bases: type) -> bool:
    return inspect.isclass(target) and issubclass(target, bases)
