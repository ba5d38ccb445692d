"""L1, L2, weight decay and the other regularisers that depend on the weights alone.

`weights.select(bias)` lists every weight matrix of the network, and optionally the biases.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reglab.errors import Refusal
from reglab.networks.introspection import Weights, find_head
from reglab.regularizers import gradients
from reglab.regularizers.penalty import Penalty, Step, UpdateRule

if TYPE_CHECKING:
    from reglab.learner import Learner


class WeightRule(UpdateRule):
    """An update rule with a strength.

    Args:
        strength: λ.
        bias: Whether it acts on the biases too.
    """

    def __init__(self, strength: float, bias: bool = False) -> None:
        super().__init__()
        self.strength = strength
        self.bias = bias


class WeightPenalty(WeightRule):
    """A loss term that is defined by `value` alone. Edit or override that, and training follows.

    Its gradient is added just before each optimiser step, which equals adding it to the loss.
    """

    _closed_form: gradients.ClosedForm | None = None

    def value(self, weights: Weights) -> Tensor:
        """The penalty, as a differentiable scalar."""
        raise NotImplementedError

    def setup(self, learner: "Learner") -> None:
        if type(self).value in (L1.value, L2.value):  # an override may depend on changing state
            self._closed_form = gradients.find_closed_form(self, learner.weights)

    def add_gradient(self, weights: Weights) -> None:
        if self._closed_form:  # verified against `value` in `setup`
            for w in weights.select(self.bias):
                self._closed_form(_ensure_gradient(w), w, self.strength)
        elif weights.matrices:
            computed = gradients.compute_gradients(self.value, weights)
            for w, gradient in zip(weights.select(bias=True), computed, strict=True):
                _ensure_gradient(w).add_(gradient)


class L2(WeightPenalty):
    """λ·Σw², with no ½. It takes `strength` (λ), and `bias` to include the biases."""

    def value(self, weights: Weights) -> Tensor:
        sums = [w.square().sum() for w in weights.select(self.bias)]
        return self.strength * torch.stack(sums).sum()


class L1(WeightPenalty):
    """λ·Σ|w|, by its subgradient, which gives no exact zeros. It takes the arguments of `L2`."""

    def value(self, weights: Weights) -> Tensor:
        sums = [w.abs().sum() for w in weights.select(self.bias)]
        return self.strength * torch.stack(sums).sum()


class L2SP(WeightPenalty):
    """λ·Σ(w − w₀)² (Li et al., 2018): w₀ is the initial weight in the backbone, and 0 in the head.

    Args:
        strength: λ.
    """

    def __init__(self, strength: float) -> None:
        super().__init__(strength)

    def setup(self, learner: "Learner") -> None:
        # It runs before a checkpoint is restored, so the checkpoint needs no copy of w₀.
        head = {id(w) for layer in find_head(learner.network) for w in layer.parameters()}
        self._layers = list(learner.weights.by_layer)
        for index, w in enumerate(learner.weights.matrices):
            start = torch.zeros_like(w) if id(w) in head else w.detach().clone()
            self.register_buffer(f"start{index}", start, persistent=False)

    def value(self, weights: Weights) -> Tensor:
        starts = dict(zip(self._layers, self.buffers(), strict=True))
        sums = [(w - starts[layer]).square().sum() for layer, w in weights.by_layer.items()]
        return self.strength * torch.stack(sums).sum()


class ProximalL1(WeightRule):
    """λ·Σ|w|, by soft thresholding, which gives exact zeros. It takes the arguments of `L2`."""

    value = L1.value

    def setup(self, learner: "Learner") -> None:
        if gradients.find_closed_form(self, learner.weights) is not gradients.add_l1_gradient:
            raise Refusal(
                "soft thresholding minimises λ·Σ|w|, and `value` computes something else: "
                "set l1_proximal=false to train on its gradient"
            )

    def after_update(self, weights: Weights, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            # The momentum buffer of a constant gradient of 1. Checkpoints store the group.
            group["unit_velocity"] = 1 + group.get("momentum", 0) * group.get("unit_velocity", 0)
            for w in weights.filter_by_groups([group]).select(self.bias):
                threshold = self.strength * _compute_step_size(group, optimizer.state.get(w, {}))
                w.sub_(w.clamp(-threshold, threshold))  # type: ignore[arg-type]


def build_l1(strength: float, proximal: bool, bias: bool) -> UpdateRule:
    """`ProximalL1` or `L1`, as the option `l1_proximal` says."""
    return (ProximalL1 if proximal else L1)(strength, bias)


class WeightDecay(WeightRule):
    """Decoupled: w ← (1 − lr·λ)·w, outside momentum and Adam. It takes the arguments of `L2`."""

    def before_update(self, weights: Weights, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            if group.get("has_own_weight_decay"):  # set in `optimizer.groups`
                continue
            if decayed := weights.filter_by_groups([group]).select(self.bias):
                torch._foreach_mul_(decayed, 1 - group["lr"] * self.strength)


class MaxNorm(UpdateRule):
    """After each step, rescale each unit's incoming weights to a norm of at most `limit`."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def after_update(self, weights: Weights, optimizer: Optimizer) -> None:
        for w in weights.matrices:
            w.mul_((self.limit / _compute_unit_norms(w)).clamp_(max=1))


class GroupLasso(Penalty):
    """`strength`·Σ‖a unit's incoming weights‖ over the hidden units. It shrinks whole units."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, step: Step) -> Tensor:
        sums = [_compute_unit_norms(w).sum() for w in step.weights.matrices[:-1]]
        return self.strength * torch.stack(sums).sum()


class SpectralNorm(UpdateRule):
    """After each step, rescale each layer to a largest singular value of at most `limit`."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit

    def setup(self, learner: "Learner") -> None:
        self._layers = list(learner.weights.by_layer)
        for index, w in enumerate(learner.weights.matrices):
            start = torch.randn(w[0].numel(), device=w.device)
            self.register_buffer(f"direction{index}", _run_power_iteration(w.detach(), start, 50))

    def after_update(self, weights: Weights, optimizer: Optimizer) -> None:
        directions = dict(zip(self._layers, self.buffers(), strict=True))
        for layer, w in weights.by_layer.items():
            direction = directions[layer]
            direction.copy_(_run_power_iteration(w, direction, 2))  # warm start
            w.mul_((self.limit / (w.flatten(1) @ direction).norm()).clamp_(max=1))


def _run_power_iteration(w: Tensor, direction: Tensor, iterations: int) -> Tensor:
    """Refine `direction` toward the first right singular vector of `w`."""
    matrix = w.flatten(1)
    for _ in range(iterations):
        direction = nn.functional.normalize(matrix @ direction @ matrix, dim=0, eps=1e-30)
    return direction


def _compute_unit_norms(w: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(w, dim=tuple(range(1, w.ndim)), keepdim=True)
    return norms


def _ensure_gradient(w: Tensor) -> Tensor:
    if w.grad is None:  # a layer that the forward pass skipped
        w.grad = torch.zeros_like(w)
    return w.grad


def _compute_step_size(group: Mapping[str, Any], state: Mapping[str, Any]) -> Tensor | float:
    """How far a constant gradient of 1 moves a weight in a step.

    Thresholding by λ·lr alone would solve for another λ under momentum and under Adam.
    """
    if "exp_avg_sq" not in state:
        return float(group["lr"] * group["unit_velocity"])
    second_moment: Tensor = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"])
    return second_moment.sqrt_().add_(group["eps"]).reciprocal_().mul_(group["lr"])
