"""Building a run's data module, learner and callbacks from its config.

Each part that may use random numbers is built under a separate seed, so that enabling one part
never changes the initial state of another.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any

import hydra
from lightning import Callback

from reglab.config.schema import Component, Config
from reglab.data.encoder import Encoder
from reglab.data.preprocessing import Transform
from reglab.data.source import Samples
from reglab.data.splits import Splits
from reglab.datamodule import DataModule
from reglab.errors import Refusal
from reglab.learner import Learner
from reglab.metrics import is_higher_better
from reglab.regularizers.augmentation import Augmentation
from reglab.regularizers.early_stopping import EarlyStopping
from reglab.regularizers.penalty import Penalty
from reglab.seeds import derive_seed, use_seed
from reglab.tasks import Task
from reglab.training import components, optimization
from reglab.training.components import bind_component, wrap_option_errors
from reglab.training.custom_module import CustomModuleCheck
from reglab.training.python_state import PythonState
from reglab.training.scheduling import build_strength_schedulers


def build_data_module(
    config: Config, splits: Splits, augment: Mapping[str, Transform]
) -> DataModule:
    """Return the data module that batches `splits`, and applies `augment` to training batches."""
    data = DataModule(splits, config.batch_size, list(augment.values()), config.seed)
    data.member_count = config.members or 1
    data.eval_batch_size = components.get_eval_batch_size(config)
    data.loader_workers = config.loader_workers
    # `schedule` names an option, such as `mixup`, or an attribute, such as `augment.noise.std`.
    scheduled = {*config.schedule, *(option.rpartition(".")[0] for option in config.schedule)}
    data.is_augment_fixed = scheduled.isdisjoint(augment)
    return data


def build_learner(config: Config, task: Task, encoder: Encoder, train: Samples) -> Learner:
    """Return the `Learner`, or the subclass that the option `module` names, with all its parts.

    Args:
        config: The run's options.
        task: Gives the output count, the default loss and the default metrics.
        encoder: Gives the shape and the column layout of the network's inputs.
        train: The training samples, for their shape and the class weights.
    """
    class_weights = task.class_weights(train.y) if config.class_weight else {}
    metrics = components.build_metrics(config, task)
    arguments = {
        "network": components.build_network(config, encoder, train.x.shape[1:], task.n_outputs),
        "task": task,
        "penalties": build_penalties(config),
        "optimizer": optimization.build_optimizer_factory(config),
        "schedule": optimization.build_lr_schedule(config, metrics),
        "seed": config.seed,
        "loss": components.build_criterion(config, task, class_weights),
        "metrics": metrics,
    }
    with wrap_option_errors("module"), use_seed(derive_seed(config.seed, "module")):
        learner = bind_component(config.module)(**arguments)
    if not isinstance(learner, Learner):
        raise Refusal(f"module: {config.module.target} is not a subclass of reglab.Learner")
    return learner


def build_penalties(config: Config) -> dict[str, Penalty]:
    """Return the enabled built-in penalties, then those of the `penalty` group, by name."""
    with use_seed(derive_seed(config.seed, "penalties")):
        custom = _build_group("penalty", config.penalty)
    built_in = _build_regularizers(config, Penalty)
    for name, penalty in custom.items():
        if name in built_in or not isinstance(penalty, Penalty):
            raise Refusal(f"penalty.{name} must be a reglab.Penalty with a unique name")
    return built_in | custom


def build_augmentations(config: Config) -> dict[str, Transform]:
    """Return the augmentations in the order that they run, by option: `augment.crop`, `mixup`."""
    group = _build_group("augment", config.augment)
    by_option = {f"augment.{name}": transform for name, transform in group.items()}
    return by_option | _build_regularizers(config, Augmentation)


def build_callbacks(
    config: Config,
    learner: Learner,
    augment: Mapping[str, Transform],
    overrides: Mapping[str, Callback],
) -> list[Callback]:
    """Return the user's callbacks, and those that options such as `ema` and `patience` enable.

    Args:
        config: The run's options.
        learner: The option `schedule` may change its penalties and its layers.
        augment: The result of `build_augmentations`. `schedule` may change these too.
        overrides: Callbacks given in Python. Each replaces the `callback` entry of its name.
    """
    entries = {name: entry for name, entry in config.callback.items() if name not in overrides}
    with use_seed(derive_seed(config.seed, "callbacks")):
        custom = _build_group("callback", entries) | dict(overrides)
    for name, callback in custom.items():
        if not isinstance(callback, Callback):
            raise Refusal(f"callback.{name} must be a Callback of the package `lightning`")

    by_option = {f"callback.{name}": callback for name, callback in custom.items()}
    by_option |= _build_regularizers(config, Callback)
    maximize = is_higher_better(config.monitor, learner.metrics)
    if config.patience:
        stopping = EarlyStopping(config.patience, config.val_every, config.monitor, maximize)
        by_option["patience"] = stopping
    with wrap_option_errors("trainer.callbacks"):
        unnamed = hydra.utils.instantiate(config.trainer.get("callbacks", []), _convert_="all")

    stateful = {**by_option, **augment}
    schedulers = build_strength_schedulers(config, learner, stateful)
    checks = [] if type(learner) is Learner else [CustomModuleCheck(config, learner)]
    return [*unnamed, *by_option.values(), *schedulers, *checks, PythonState(stateful)]


def _build_regularizers[T](config: Config, base_class: type[T]) -> dict[str, T]:
    """The enabled regularisers that subclass `base_class`, in the order of `conf/config.yaml`."""
    by_option = {}
    for spec, value in config.get_enabled_regularizers():
        if spec.domain and not spec.is_in_network:
            kwargs = {name: getattr(config, key) for name, key in spec.argument_options.items()}
            by_option[spec.option] = pkgutil.resolve_name(spec.target)(value, **kwargs)
    return {option: part for option, part in by_option.items() if isinstance(part, base_class)}


def _build_group(group: str, entries: Mapping[str, Component]) -> dict[str, Any]:
    """Instantiate each entry of a config group, such as `penalty` or `augment`."""
    instances = {}
    for name, entry in entries.items():
        with wrap_option_errors(f"{group}.{name}"):
            instances[name] = bind_component(entry)()
    return instances
