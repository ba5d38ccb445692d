"""The options `freeze` and `backbone_lr_factor`. The backbone is everything except the head."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from reglab.errors import Refusal
from reglab.networks.introspection import find_head
from reglab.networks.pretrained import PretrainedModel


def freeze_layers(network: nn.Module, last_layer: str | None = None) -> None:
    """Stop training the backbone, and keep its running statistics, such as batch norm's, fixed.

    Args:
        network: The network to modify.
        last_layer: The name of a submodule. Only it and those defined before it are frozen.
    """
    model = network.model if isinstance(network, PretrainedModel) else network
    head = {module for layer in find_head(model) for module in layer.modules()}
    modules = {name: module for name, module in model.named_modules() if module not in head}
    names = list(modules)
    if last_layer is not None:
        if not last_layer or last_layer not in modules:
            choices = ", ".join(name for name in names if name and "." not in name)
            raise Refusal(f"freeze={last_layer}: give true, false or a layer, such as {choices}")
        last = max(i for i, name in enumerate(names) if f"{name}.".startswith(f"{last_layer}."))
        names = names[: last + 1]
    for name in names:
        for parameter in modules[name].parameters(recurse=False):
            parameter.requires_grad_(False)
    # By name and in a hook, because Lightning calls `train()`, and DDP replaces the layers.
    norms = [name for name in names if getattr(modules[name], "track_running_stats", False)]
    model.register_forward_pre_hook(partial(_set_evaluation_mode, norms))


def _set_evaluation_mode(names: Sequence[str], model: nn.Module, _: Any) -> None:
    for name in names if model.training else ():
        model.get_submodule(name).eval()


def scale_backbone_lr(network: nn.Module, factor: float) -> None:
    """Multiply the learning rate of the backbone of `network` by `factor`."""
    vars(network)["lr_factor"] = factor
    for layer in find_head(network):
        vars(layer)["lr_factor"] = 1.0
