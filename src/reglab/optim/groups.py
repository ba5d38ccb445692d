"""Dividing a module's parameters into an optimiser's parameter groups."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.optim import Optimizer

from reglab.errors import Refusal, suggest_name

DEFAULT_GROUP = "default"  # has the parameters that no pattern matches
MAX_LISTED_NAMES = 12
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class ParameterGroup(BaseModel):
    """An entry of `optimizer.groups`. Its other keys are arguments of the optimiser.

    Attributes:
        params: One or more shell-style patterns for parameter names, such as `*.bias`.
        lr: The group's learning rate. None is the optimiser's.
        lr_factor: Multiplies the group's learning rate.
    """

    model_config = ConfigDict(extra="allow", defer_build=True)
    params: str | Annotated[list[str], Field(min_length=1)]
    lr: NonNegative | None = None
    lr_factor: NonNegative = 1


@dataclass(frozen=True)
class GroupedOptimizer:
    """An optimiser with parameter groups, for the argument `optimizer` of a `Learner`.

    Attributes:
        factory: Builds the optimiser from a list of parameter groups.
        groups: The groups by name. A parameter belongs to the first one that matches it.
    """

    factory: Callable[..., Optimizer]
    groups: Mapping[str, ParameterGroup]


OptimizerFactory = Callable[..., Optimizer] | GroupedOptimizer


def build_optimizer(
    factory: OptimizerFactory, module: nn.Module, network: nn.Module, parameters: Iterable[Any]
) -> Optimizer:
    """Build the optimiser, with a parameter group for each named group and each `lr_factor`.

    A submodule's attribute `lr_factor` multiplies the learning rate of its parameters, and the
    innermost one applies. The default group comes first, and frozen parameters are in no group.
    Without such an attribute or a named group, `factory` gets `parameters` unchanged.

    Args:
        factory: Builds the optimiser. It is passed `network` if its signature names that.
        module: Owns all parameters.
        network: The submodule to which the names of its parameters are relative.
        parameters: The tensors to optimise. Parameter groups, as dicts, are passed on unchanged.
    """
    named_groups: Mapping[str, ParameterGroup] = {}
    if isinstance(factory, GroupedOptimizer):
        named_groups, factory = factory.groups, factory.factory
    kwargs = {"network": network} if "network" in inspect.signature(factory).parameters else {}
    parameters, factors = list(parameters), _find_lr_factors(module)
    if not all(isinstance(parameter, Tensor) for parameter in parameters):
        if named_groups:
            raise Refusal("optimizer.groups: the module must pass tensors to make_optimizer")
        factors = {}
    if not (factors or named_groups):
        return factory(parameters, **kwargs)

    names = {p: name for owner in (module, network) for name, p in owner.named_parameters()}
    group_names = _match_groups(named_groups, {p: names[p] for p in names if p.requires_grad})
    groups = _build_groups(parameters, named_groups, group_names, factors)
    optimizer = factory(groups, **kwargs)
    for name, named_group in named_groups.items():  # torch ignores unknown keys
        for key in (named_group.model_extra or {}).keys() - optimizer.defaults.keys():
            hint = suggest_name(key, ["lr_factor", *optimizer.defaults])
            raise Refusal(f"optimizer.groups.{name}: the optimiser has no argument {key}; {hint}")
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * group.get("lr_factor", 1)
    return optimizer


def _find_lr_factors(module: nn.Module) -> dict[Tensor, float]:
    factors: dict[Tensor, float] = {}
    for submodule in module.modules():  # parents precede their children
        if (factor := getattr(submodule, "lr_factor", None)) is not None:
            factors |= dict.fromkeys(submodule.parameters(), float(factor))
    return factors


def _match_groups(
    groups: Mapping[str, ParameterGroup], names: Mapping[Any, str]
) -> dict[Tensor, str]:
    """Return the name of the first group that matches each parameter in `names`, if any does."""
    group_names: dict[Tensor, str] = {}
    for group_name, group in groups.items():
        option = f"optimizer.groups.{group_name}"
        if group_name == DEFAULT_GROUP:
            raise Refusal(f"{option}: that name is reserved for the unmatched parameters")
        for pattern in [group.params] if isinstance(group.params, str) else group.params:
            matches = [parameter for parameter in names if fnmatchcase(names[parameter], pattern)]
            if not matches:
                listed = list(names.values())
                if len(listed) > MAX_LISTED_NAMES:
                    listed[MAX_LISTED_NAMES // 2 : -MAX_LISTED_NAMES // 2] = ["..."]
                raise Refusal(
                    f"{option}.params: {pattern} matches no trainable parameter; "
                    f"their names are {', '.join(listed)}"
                )
            group_names = dict.fromkeys(matches, group_name) | group_names
        if group_name not in group_names.values():
            raise Refusal(f"{option}: earlier groups have all of its parameters; put it first")
    return group_names


def _build_groups(
    parameters: Iterable[Tensor],
    named_groups: Mapping[str, ParameterGroup],
    group_names: Mapping[Tensor, str],
    factors: Mapping[Tensor, float],
) -> list[dict[str, Any]]:
    """Return torch's dicts in the order of `named_groups`. Within each, factor 1 comes first."""
    groups = []
    for name, group in {DEFAULT_GROUP: ParameterGroup(params="*"), **named_groups}.items():
        by_factor: dict[float, list[Tensor]] = {}
        for parameter in parameters:
            if parameter.requires_grad and group_names.get(parameter, DEFAULT_GROUP) == name:
                by_factor.setdefault(factors.get(parameter, 1), []).append(parameter)
        arguments = dict(group.model_extra or {}) | ({} if group.lr is None else {"lr": group.lr})
        if "weight_decay" in arguments:
            arguments["has_own_weight_decay"] = True  # `WeightDecay` skips the group
        for factor in sorted(by_factor, key=lambda factor: (factor != 1, -factor)):
            label = name if factor == 1 else f"{name}_x{factor:g}"
            keys = {"name": label, "lr_factor": factor * group.lr_factor}
            groups.append(arguments | keys | {"params": by_factor[factor]})
    return groups
