"""The option `schedule`: varying a regularisation strength or a dropout rate with the step."""

import inspect
import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

from lightning import Callback, Trainer

from reglab import schedules
from reglab.config.regularizers import REGULARIZERS
from reglab.config.schema import Config
from reglab.errors import Refusal
from reglab.learner import Learner
from reglab.networks.introspection import find_dropout_layers
from reglab.regularizers.snapshot_ensemble import unwrap_ensemble
from reglab.training.components import wrap_option_errors


@dataclass(eq=False)
class StrengthScheduler(Callback):
    """Before each step, sets an attribute to its initial value times the schedule's factor.

    Attributes:
        option: The scheduled option, such as `l2` or `penalty.mine.strength`.
        owners: The objects that hold its value.
        attribute: The attribute that they hold it in.
        schedule: (step, step count) → factor.
        is_limit: A smaller value regularises more strongly, so it is divided by the factor.
    """

    option: str
    owners: Sequence[object]
    attribute: str
    schedule: schedules.Schedule
    is_limit: bool = False

    def __post_init__(self) -> None:
        self.initial_values = [getattr(owner, self.attribute) for owner in self.owners]
        self.factor = 1.0

    def on_train_start(self, trainer: Trainer, learner: Learner) -> None:
        self.on_train_batch_end(trainer, learner)

    def on_train_batch_end(self, trainer: Trainer, learner: Learner, *_: Any) -> None:
        # `on_train_batch_start` would be too late: the batch is already augmented then.
        steps = int(learner.training_state.planned_steps)
        self.factor = self.schedule(min(trainer.global_step, steps - 1), steps)
        self._apply_factor(self.factor)

    def on_validation_start(self, *_: Any) -> None:
        if self.option.startswith(("model.", "loss.")):  # score them as `evaluate` builds them
            self._apply_factor(1)

    def on_train_end(self, *_: Any) -> None:
        self.on_validation_start()

    def on_validation_end(self, trainer: Trainer, learner: Learner) -> None:
        if trainer.state.fn == "fit":
            self._apply_factor(self.factor)

    def on_validation_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        learner.training_state.scores[f"schedule/{self.option}"] = self.factor

    def _apply_factor(self, factor: float) -> None:
        """Scale the initial values. A count, such as a padding, is rounded.

        The type hint in `__init__` distinguishes a count from a strength that is written as 1.
        """
        if self.is_limit:
            factor = 1 / factor if factor else math.inf
        for owner, initial in zip(self.owners, self.initial_values, strict=True):
            hints = get_type_hints(type(owner).__init__) if isinstance(initial, int) else {}
            value, is_count = initial * factor, hints.get(self.attribute) is int
            setattr(owner, self.attribute, round(value) if is_count else value)


def build_strength_schedulers(
    config: Config, learner: Learner, components: Mapping[str, Any]
) -> list[StrengthScheduler]:
    """Return a callback for each entry of the option `schedule`.

    Args:
        config: The run's options.
        learner: Holds the network, the loss and the penalties.
        components: The run's augmentations and callbacks, by option.
    """
    network = unwrap_ensemble(learner.network)
    parts = {**components, "model": network, "module": learner, "loss": learner.criterion}
    for name, penalty in learner.penalties.items():
        parts[f"penalty.{name}" if name in config.penalty else name] = penalty
    return [_build_scheduler(config, option, parts) for option in config.schedule]


def _build_scheduler(config: Config, option: str, parts: Mapping[str, Any]) -> StrengthScheduler:
    value = config.schedule[option]  # a list of factors, an import path or a name in `schedules`
    with wrap_option_errors(f"schedule.{option}"):
        if isinstance(value, list):
            schedule: Any = partial(schedules.piecewise_linear, factors=value)
        else:
            schedule = pkgutil.resolve_name(value if "." in value else f"reglab.schedules.{value}")
        schedule(0, 1)  # an invalid schedule fails here, and not during training
    is_limit = option in REGULARIZERS and REGULARIZERS[option].is_limit
    return StrengthScheduler(option, *_find_owners(config, option, parts), schedule, is_limit)


def _find_owners(config: Config, option: str, parts: Mapping[str, Any]) -> tuple[list[Any], str]:
    """The objects that hold an option's value, and the attribute that they hold it in."""
    part, _, attribute = option.rpartition(".")
    if part:
        if part not in parts:
            raise Refusal(f"schedule.{option}: {part} is not in this run")
        value = getattr(parts[part], attribute, None)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise Refusal(f"schedule.{option}: {part} has no numeric attribute {attribute}")
        return [parts[part]], attribute

    spec = REGULARIZERS.get(option)
    if not (spec and spec.schedulable):
        hint = "; use the option `scheduler` for lr" if option == "lr" else ""
        raise Refusal(f"schedule.{option}: {option} is not a schedulable strength{hint}")
    attribute = next(iter(inspect.signature(pkgutil.resolve_name(spec.target)).parameters))
    # A disabled option has no owner and stays disabled, so that a sweep can include its baseline.
    if not spec.is_in_network:
        return [parts[option]] if option in parts else [], attribute
    input_layer = getattr(parts["model"], "input_dropout", None)

    def get_option(layer: object) -> str:
        return "input_dropout" if layer is input_layer else getattr(layer, "option", "dropout")

    layers = [layer for layer in find_dropout_layers(parts["model"]) if get_option(layer) == option]
    if not layers and getattr(config, option) != 0:
        raise Refusal(f"schedule.{option}: model={config.model.name} has no such dropout layer")
    return layers, attribute
