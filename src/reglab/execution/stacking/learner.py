"""`Learner.training_step`, mapped over the members of a stack by `torch.func.vmap`."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reglab.callbacks import UpdateRuleCallback
from reglab.config.regularizers import REGULARIZERS
from reglab.execution.stacking.batches import StackedBatches, SubBatch
from reglab.execution.stacking.groups import ParameterGroups, UnstackableError
from reglab.execution.stacking.member import Member
from reglab.learner import Learner
from reglab.networks.introspection import DROPOUT_LAYERS
from reglab.seeds import use_seed
from reglab.training import build


class PrecomputedMask(nn.Module):
    """Replaces a dropout layer, and multiplies by the mask that came with the batch."""

    def forward(self, x: Tensor) -> Tensor:
        if "mask" not in vars(self):
            raise UnstackableError("the network calls a dropout layer twice in one pass")
        mask: Tensor = vars(self).pop("mask")
        return x * mask


class StackedLearner(Learner):
    """Trains all `members` in one step.

    Its network and penalties are those of a run with every option that any member enables. During
    a step, each of their tensors and strengths is replaced by the stacked tensor of all members,
    through a slot: a dict and a key in it. The members' parameters are views of the stacked
    tensors, so they are updated without a copy.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        learners, data = [member.learner for member in members], members[0].run.data
        config = members[0].config.model_copy(update=_merge_enabled_options(members))
        model = build.build_learner(config, copy(data.task), data.splits.encoder, data.splits.train)
        parts = {"schedule": model.schedule, "loss": model.criterion}
        super().__init__(model.network, model.task, model.terms, **parts)  # type: ignore[arg-type]
        self.members = members
        self.losses: list[Tensor] = []  # (members,) for each step since the last validation
        self.to(learners[0].device)
        self._slots: list[tuple[Any, Any]] = []
        self._tensors: list[Tensor] = []  # (members, ...) for each slot

        self.leaves = self._stack_tensors(learners)
        self._stack_strengths(learners)
        self._stack_metric_sums(learners)
        self._mask_slots, self._widths = self._replace_dropout()
        self.groups = ParameterGroups(members, self.leaves)
        self.optimizer_factory = lambda _: self.groups.build_optimizer()
        self.rules, self.required_callbacks = {"groups": self.groups}, [UpdateRuleCallback()]

    def training_step(self, batch: list[SubBatch], batch_idx: int) -> Tensor:
        """The sum of the members' losses, which gives each member the gradient of its own loss."""
        losses = [self._compute_losses(sub_batch) for sub_batch in batch]
        by_member = losses[0].detach()
        if len(batch) > 1:
            indices = [part.member_indices for part in batch if part.member_indices is not None]
            by_member = torch.cat(losses).detach()[torch.cat(indices).argsort()]
        self.losses.append(by_member)
        return sum((loss.sum() for loss in losses[1:]), losses[0].sum())

    def _compute_losses(self, sub_batch: SubBatch) -> Tensor:
        indices, x, y, masks = sub_batch
        tensors = self._tensors if indices is None else [t[indices] for t in self._tensors]
        previous = [container.get(key) for container, key in self._slots]
        try:
            losses: Tensor = torch.func.vmap(self._run_member_step)(x, y, *masks, *tensors)
        finally:  # vmap's batched tensors are invalid outside it
            for (container, key), value in zip(self._slots, previous, strict=True):
                container[key] = value
        if indices is not None:  # indexing copied the running statistics and the metric sums
            for stacked, updated in zip(self._tensors, tensors, strict=True):
                if not stacked.requires_grad:
                    stacked[indices] = updated
        return losses

    def _run_member_step(self, x: Tensor, y: Tensor, *tensors: Tensor) -> Tensor:
        for (container, key), tensor in zip(self._mask_slots + self._slots, tensors, strict=True):
            container[key] = tensor
        self.weights = self._template_weights.map_tensors(self._get_stacked_tensor)
        self.training_state.pass_count = 0
        return super().training_step((x, y), 0)

    def _get_stacked_tensor(self, parameter: Tensor) -> Tensor:
        container, key = self._parameter_slots[parameter]
        return container[key]

    def train_dataloader(self) -> StackedBatches:
        return StackedBatches(self.members, self._widths, lambda: self.current_epoch)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def on_train_epoch_start(self) -> None:
        self._metric_sums.zero_()

    def _register_slot(self, container: dict[Any, Any], key: Any, stacked: Tensor) -> None:
        self._slots.append((container, key))
        self._tensors.append(stacked)

    def _stack_tensors(self, learners: Sequence[Learner]) -> list[Tensor]:
        """Stack the members' parameters and buffers, and return the stacked parameters.

        Slots do the work of `functional_call`, whose overhead is as long as a small step.
        """
        leaves = []
        self._template_weights = self.weights
        self._parameter_slots: dict[Tensor, tuple[dict[str, Tensor], str]] = {}
        for (name, first), *others in zip(*map(iterate_tensors, learners), strict=True):
            tensors = [first, *(tensor for _, tensor in others)]
            stacked = torch.stack([tensor.detach() for tensor in tensors])
            for tensor, view in zip(tensors, stacked, strict=True):
                tensor.data = view
            path, _, key = name.rpartition(".")
            module, is_parameter = self.get_submodule(path), isinstance(first, nn.Parameter)
            container: Any = module._parameters if is_parameter else module._buffers
            self._register_slot(container, key, stacked.detach().requires_grad_(is_parameter))
            if is_parameter:
                leaves.append(self._tensors[-1])
                self._parameter_slots[container[key]] = container, key
        return leaves

    def _stack_strengths(self, learners: Sequence[Learner]) -> None:
        """Stack each penalty's strength, which is its first argument, and the targets' std."""
        for name, term in self.terms.items():
            key = next(iter(inspect.signature(type(term)).parameters))
            values = [getattr(learner.terms.get(name), key, 0.0) for learner in learners]
            self._register_slot(vars(term), key, torch.tensor(values, device=self.device))
        if self.task.scaling:
            self.task.scaling = self.task.scaling.model_copy(deep=True)
            stds = [learner.task.scaling.std for learner in learners if learner.task.scaling]
            stacked = torch.tensor(stds, device=self.device)
            self._register_slot(self.task.scaling.std_by_device, self.device, stacked)

    def _stack_metric_sums(self, learners: Sequence[Learner]) -> None:
        """Make the members' accumulators views of one (metrics, members) tensor."""
        counts = ["n", "train/acc"] if self.task.classes else ["n"]
        names = ["train/loss", *counts, *(f"penalty/{name}" for name in self.terms)]
        shape = len(names), len(learners)
        self._metric_sums = torch.zeros(shape, dtype=torch.float64, device=self.device)
        sums = dict(zip(names, self._metric_sums, strict=True))
        for name in names:
            self._register_slot(self.training_state.accumulator.sums, name, sums[name])
        for index, learner in enumerate(learners):
            keys = ["train/loss", *(f"penalty/{name}" for name in learner.terms), *counts]
            learner.training_state.accumulator.sums = {key: sums[key][index] for key in keys}

    def _replace_dropout(self) -> tuple[list[tuple[Any, str]], dict[str, int]]:
        """Return the slots of the masks, and their widths: the input sizes of the next layers."""
        slots, widths, layers = [], {}, list(self.network.named_children())
        for index, (name, layer) in enumerate(layers):
            if isinstance(layer, DROPOUT_LAYERS):
                _require_multiplicative_mask(layer)
                setattr(self.network, name, replacement := PrecomputedMask())
                slots.append((vars(replacement), "mask"))
                next_layer = next(x for _, x in layers[index:] if hasattr(x, "weight"))
                widths[name] = next_layer.get_parameter("weight").shape[1]
        return slots, widths


def iterate_tensors(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    """Yield the learner's parameters and then its buffers, with their names."""
    return itertools.chain(learner.named_parameters(), learner.named_buffers())


def _merge_enabled_options(members: Sequence[Member]) -> dict[str, Any]:
    """The options that enable every regulariser that any member has."""
    names = [name for name, spec in REGULARIZERS.items() if spec.domain]
    options = {name: max(getattr(member.config, name) for member in members) for name in names}
    has_dropout = any(member.config.dropout for member in members)
    return options | {"dropout": 0.5 if has_dropout else 0.0, "metrics": {}}


def _require_multiplicative_mask(layer: nn.Module) -> None:
    """Raise if a fork has made a dropout layer do anything but multiply its input by a mask."""
    x, outputs = torch.randn(8, 8), []
    for inputs in (x, torch.ones_like(x)):
        with use_seed(0):
            outputs.append(layer(inputs))
    if not torch.allclose(outputs[0], x * outputs[1]):
        raise UnstackableError(f"{type(layer).__name__} does not multiply by a mask")
