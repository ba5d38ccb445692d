"""Building the network, the loss and the metrics from a config's `_target_`s.

Inference uses this module too, so it imports no Lightning, which is slow to load.
"""

import inspect
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

import hydra
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from reglab.config import schema
from reglab.config.compose import read_yaml
from reglab.config.schema import CONF_DIRECTORY, Component, Config
from reglab.config.targets import has_nested_target
from reglab.data.encoder import Encoder
from reglab.data.limits import EVAL_BATCH_SIZE
from reglab.errors import Refusal, format_error
from reglab.seeds import derive_seed, use_seed
from reglab.tasks import TASKS, Task

if TYPE_CHECKING:
    from torchmetrics import Metric

    from reglab.metrics import Criterion

MAX_LIBRARY_EVAL_BATCH_SIZE = 64


def build_network(
    config: Config,
    encoder: Encoder,
    sample_shape: Sequence[int],
    n_outputs: int,
    load_weights: bool = True,
) -> nn.Module:
    """Call the class or the factory function that the option `model` names.

    It gets the arguments in its YAML file, and those of the data's sizes and the network options
    that its signature names. A `_target_` among its arguments stays a plain value.

    Args:
        config: The run's options.
        encoder: Gives the shape and the column layout of the network's inputs.
        sample_shape: The shape of one stored sample, without the batch axis.
        n_outputs: The number of outputs per sample.
        load_weights: False downloads no pretrained weights, as a checkpoint will replace them.
    """
    with wrap_option_errors("model"):
        factory = pkgutil.resolve_name(config.model.target)
        shape = encoder.get_network_shape(sample_shape)
        sizes = {"input_shape": shape, "in_features": math.prod(shape)}
        sizes |= {"out_features": n_outputs, "num_classes": n_outputs}
        kwargs = filter_kwargs(factory, **sizes, **_get_network_options(config, encoder))
        takes_any_keyword = inspect.isfunction(factory) and has_var_keyword(factory)
        if takes_any_keyword and "out_features" not in kwargs:
            kwargs["num_classes"] = n_outputs  # for the factories of torchvision and timm
        kwargs |= config.model.arguments
        if config.has_library_model:
            kwargs["load_weights"] = load_weights
        with use_seed(derive_seed(config.seed, "weights")):
            network = factory(**kwargs)
    if not isinstance(network, nn.Module):
        raise Refusal(f"model: {config.model.target} must give an nn.Module")
    if config.has_library_model or config.freeze or config.backbone_lr_factor != 1:
        from reglab.training.fine_tuning import prepare_network

        prepare_network(network, config, encoder, shape)
    for spec, value in config.get_enabled_regularizers():
        if spec.network_wrapper:
            network = pkgutil.resolve_name(spec.network_wrapper)(network, value)
    return cast(nn.Module, network)


def get_eval_batch_size(config: Config) -> int:
    """The samples per batch in evaluation. A library's model has large activations."""
    return (
        min(config.batch_size, MAX_LIBRARY_EVAL_BATCH_SIZE)
        if config.has_library_model
        else EVAL_BATCH_SIZE
    )


def _get_network_options(config: Config, encoder: Encoder) -> dict[str, Any]:
    """The network options that are not null. A custom network gets an extra one only if set."""
    options = {name: getattr(config, name) for name in schema.NETWORK_OPTIONS}
    defaults = schema.load_defaults()
    for name in schema.EXTRA_NETWORK_OPTIONS:
        if config.model.target != schema.BUILT_IN_MLP and options[name] == defaults[name]:
            del options[name]
    options["layout"] = encoder.layout
    return {name: value for name, value in options.items() if value is not None}


def build_criterion(
    config: Config, task: Task, class_weights: Mapping[str, list[float]]
) -> "Criterion":
    """Return the function or module (outputs, targets) → mean loss that the option `loss` names.

    Args:
        config: The run's options.
        task: Gives the loss under `loss=auto`.
        class_weights: Keyword arguments for the loss, such as `weight`. Empty for no weighting.
    """
    name = config.loss.name
    if name not in task.losses and any(name in other.losses for other in TASKS.values()):
        raise Refusal(f"loss={name} is for another task: choose from {', '.join(task.losses)}")
    with wrap_option_errors("loss"):
        loss = bind_component(config.loss) if config.loss.target else partial(task.loss)
        weights = {argument: torch.tensor(values) for argument, values in class_weights.items()}
        if weights and not filter_kwargs(loss, **weights):
            raise Refusal(f"class_weight: loss={name} takes no argument {', '.join(weights)}")
        if isinstance(loss.func, type):  # such as `nn.CrossEntropyLoss`
            return cast("Criterion", loss(**weights))
        return _WeightedLoss(loss, weights) if weights else loss


class _WeightedLoss(nn.Module):
    """Holds the class weights as buffers, so that they move to the network's device."""

    def __init__(self, function: Callable[..., Tensor], weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.function = function
        for argument, values in weights.items():
            self.register_buffer(argument, values, persistent=False)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(outputs, targets, **dict(self.named_buffers()))


def build_metrics(config: Config, task: Task) -> dict[str, "Metric"]:
    """Return the task's default metrics, then those of the option `metrics`, by name."""
    from torchmetrics import Metric  # slow to import, and predicting needs none

    entries = {name: _load_built_in_metric(name) for name in task.metrics} | config.metrics
    metrics = {}
    for name, entry in entries.items():
        defaults = task.metric_arguments()
        if defaults.get("task") == "binary" and entry.arguments.get("average") == "macro":
            defaults["task"] = "multiclass"  # a binary metric would score only the second class
        with wrap_option_errors(f"metrics={name} cannot score this data"):
            factory = bind_component(entry, **defaults)
            higher_is_better = factory.keywords.pop("higher_is_better", None)
            metrics[name] = metric = factory()
        if name in ("loss", "acc") or not isinstance(metric, Metric):
            raise Refusal(f"metrics.{name} must be a torchmetrics Metric, not named loss or acc")
        if higher_is_better is not None:  # `Metric` rejects a plain assignment
            vars(metric)["higher_is_better"] = bool(higher_is_better)
    return metrics


@cache
def _load_built_in_metric(name: str) -> Component:
    return Component.model_validate(read_yaml(CONF_DIRECTORY / "metrics" / f"{name}.yaml")[name])


def bind_component(component: Component, **defaults: Any) -> partial[Any]:
    """Return a config entry's class or function with its arguments bound, without calling it.

    Args:
        component: The `_target_` and its arguments. Hydra instantiates any nested `_target_`.
        **defaults: Each is bound only if the signature names it and `component` does not set it.
    """
    function, arguments = pkgutil.resolve_name(component.target), component.arguments
    if has_nested_target(arguments):
        arguments = hydra.utils.instantiate(arguments, _convert_="all")
    return partial(function, **filter_kwargs(function, **defaults) | arguments)


def filter_kwargs(function: Callable[..., Any], /, **kwargs: Any) -> dict[str, Any]:
    """Return the items of `kwargs` that the signature of `function` names."""
    parameters = inspect.signature(function).parameters if kwargs else {}
    return {name: value for name, value in kwargs.items() if name in parameters}


def has_var_keyword(function: Callable[..., Any]) -> bool:
    """Whether the signature of `function` has `**kwargs`."""
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


@contextmanager
def wrap_option_errors(option: str) -> Iterator[None]:
    """Turn any exception in the block into a `Refusal` whose message starts with `option`."""
    try:
        yield
    except Refusal:
        raise
    except ValidationError as error:
        raise Refusal(schema.format_validation_error(error, option)) from error
    except Exception as error:
        raise Refusal(f"{option}: {format_error(error)}") from error
