"""A stack's optimiser, with one parameter group for the members that have equal update settings.

A group's layer concatenates its members' layers: (members · out, in). An optimiser or an update
rule that treats each weight or each unit independently sees that as one larger layer.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from reglab.execution.stacking.member import Checkpoint, Member
from reglab.networks.introspection import Weights
from reglab.regularizers.penalty import UpdateRule


class UnstackableError(Exception):
    """A layer or an update rule would behave differently in a stack."""


def get_update_key(member: Member) -> str:
    """Return a key that is equal for members with equal optimiser settings and update rules."""
    config, rules = member.config, {}
    for name, rule in member.learner.rules.items():
        settings = [x for key, x in vars(rule).items() if key[0] != "_" and key != "training"]
        rules[name] = [type(rule), *settings]
    return repr((config.lr, config.momentum, config.beta2, rules))


class ParameterGroups(UpdateRule):
    """Gives each group its slice of the gradients, and applies that group's update rules.

    Args:
        members: The runs, sorted by `get_update_key`.
        leaves: The stacked parameters, each (members, ...), which receive the gradients.
    """

    def __init__(self, members: Sequence[Member], leaves: Sequence[Tensor]) -> None:
        super().__init__()
        self.groups = [list(group) for _, group in itertools.groupby(members, get_update_key)]
        self.leaves = leaves
        self.row_counts = [[len(group) * leaf.shape[1] for group in self.groups] for leaf in leaves]
        self.slices = list(map(_split_rows, map(Tensor.detach, leaves), self.row_counts))
        self.optimizer_views: list[_OptimizerView] = []  # one for each group
        self.bound_rules: list[tuple[UpdateRule, Weights, Any]] = []

    def build_optimizer(self) -> Optimizer:
        """Return the optimiser of all groups, and bind each group's rules to its slices."""
        learners = [group[0].learner for group in self.groups]
        by_group = list(zip(learners, zip(*self.slices, strict=True), strict=True))
        options = [learner.make_optimizer(slices).param_groups[0] for learner, slices in by_group]
        optimizer = learners[0].make_optimizer(options)
        for index, (learner, slices) in enumerate(by_group):
            self.optimizer_views.append(view := _OptimizerView(optimizer, index))
            stacked: dict[Tensor, Tensor] = dict(zip(learner.parameters(), slices, strict=True))
            weights = learner.weights.map_tensors(stacked.__getitem__)
            for rule in learner.rules.values():
                rule.setup(learner)
                _require_separable(rule)
                self.bound_rules.append((rule, weights, view))
        return optimizer

    def add_gradient(self, _: Weights) -> None:
        for leaf, row_counts, slices in zip(self.leaves, self.row_counts, self.slices, strict=True):
            for tensor, gradient in zip(slices, _split_rows(leaf.grad, row_counts), strict=True):
                tensor.grad = gradient
        for rule, weights, _view in self.bound_rules:
            rule.add_gradient(weights)

    def before_update(self, *_: Any) -> None:
        for rule, weights, view in self.bound_rules:
            rule.before_update(weights, view)

    def after_update(self, *_: Any) -> None:
        for rule, weights, view in self.bound_rules:
            rule.after_update(weights, view)

    def scatter_state(self, trainer_state: Checkpoint) -> None:
        """Split the stack's optimiser and scheduler state into each member's `trainer_state`."""
        (optimizer,) = trainer_state["optimizer_states"]
        for index, group in enumerate(self.groups):
            options, size = optimizer["param_groups"][index], len(group)
            states = [optimizer["state"].get(number) for number in options["params"]]
            param_groups = [options | {"params": list(range(len(states)))}]
            schedulers = [
                {key: [x[index]] if isinstance(x, list) else x for key, x in state.items()}
                for state in trainer_state["lr_schedulers"]
            ]
            for position, member in enumerate(group):
                sliced = {n: _slice_state(x, position, size) for n, x in enumerate(states) if x}
                member.trainer_state = trainer_state | {
                    "optimizer_states": [{"state": sliced, "param_groups": param_groups}],
                    "lr_schedulers": schedulers,
                }

    def gather_state(self) -> Checkpoint:
        """Merge the members' `trainer_state` into the stack's: the inverse of `scatter_state`."""
        merged: dict[str, Any] = {"state": {}, "param_groups": []}
        for index, group in enumerate(self.groups):
            optimizers = [member.trainer_state["optimizer_states"][0] for member in group]
            start = index * len(self.leaves)
            numbers = list(range(start, start + len(self.leaves)))
            merged["param_groups"].append(optimizers[0]["param_groups"][0] | {"params": numbers})
            for number in optimizers[0]["state"]:
                states = [optimizer["state"][number] for optimizer in optimizers]
                merged["state"][start + number] = _concatenate_states(states)
        group_states = [group[0].trainer_state for group in self.groups]
        by_scheduler = zip(*(state["lr_schedulers"] for state in group_states), strict=True)
        schedulers = [_merge_scheduler_states(states) for states in by_scheduler]
        return group_states[0] | {"optimizer_states": [merged], "lr_schedulers": schedulers}


@dataclass(eq=False)
class _OptimizerView:
    """The stack's optimiser, restricted to the parameter group `index`."""

    optimizer: Optimizer
    index: int

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [self.optimizer.param_groups[self.index]]

    @property
    def state(self) -> Any:
        return self.optimizer.state


def _split_rows(stacked: Any, row_counts: list[int]) -> Any:
    return stacked.flatten(0, 1).split_with_sizes(row_counts)


def _slice_state(state: dict[str, Any], index: int, member_count: int) -> dict[str, Any]:
    """A copy of one member's part of a parameter's optimiser state. Scalars are shared."""
    sliced = dict(state)
    for key, x in state.items():
        if isinstance(x, Tensor):
            sliced[key] = (x.unflatten(0, (member_count, -1))[index] if x.ndim else x).clone()
    return sliced


def _concatenate_states(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The inverse of `_slice_state`."""
    keys = [key for key, x in states[0].items() if isinstance(x, Tensor) and x.ndim]
    return states[0] | {key: torch.cat([state[key] for state in states]) for key in keys}


def _merge_scheduler_states(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the groups' states. Each list in them has one item per parameter group."""
    keys = [key for key, value in states[0].items() if isinstance(value, list)]
    return states[0] | {key: [state[key][0] for state in states] for key in keys}


@torch.no_grad()
def _require_separable(rule: UpdateRule) -> None:
    """Raise if a fork has made a unit's update depend on other units, and so on other members.

    The first three units of two layers must get the same update with and without three more.
    """
    initial, results = torch.linspace(-2, 3, 30).view(6, 5) ** 3, []
    for unit_count in (3, 6):
        layers = nn.ModuleList(nn.Linear(4, unit_count) for _ in range(2))
        for w in layers.parameters():
            w.copy_(initial[:unit_count, 1:] if w.ndim > 1 else initial[:unit_count, 0])
            w.grad = torch.zeros_like(w)
        weights, optimizer = Weights(layers), SGD(layers.parameters(), lr=0.1)
        rule.add_gradient(weights)
        rule.before_update(weights, optimizer)
        rule.after_update(weights, optimizer)
        tensors = [tensor for w in layers.parameters() for tensor in (w, w.grad)]
        results.append(torch.cat([t[:3].flatten() for t in tensors if t is not None]))
    if not torch.allclose(results[0], results[1], atol=0):
        raise UnstackableError(f"{type(rule).__name__} does not treat each unit independently")
