"""The gradient of a penalty on the weights: by autograd, or by a closed form that agrees with it.

Autograd takes several passes over the weights, and a closed form one. The penalty's `value` is the
only definition: a closed form is used only after it has reproduced the gradient of that.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from reglab.networks.introspection import Weights

ClosedForm = Callable[[Tensor, Tensor, float], Tensor]  # adds to a gradient, given w and λ
PROBE_STRENGTH = 0.37


def add_l2_gradient(gradient: Tensor, w: Tensor, strength: float) -> Tensor:
    """Add 2λ·w in place. This is only a fast path: to change the penalty, edit `L2.value`."""
    return gradient.add_(w, alpha=2 * strength)


def add_l1_gradient(gradient: Tensor, w: Tensor, strength: float) -> Tensor:
    """Add λ·sign(w) in place. To change the penalty, edit `L1.value`."""
    return gradient.add_(w.sign(), alpha=strength)


@torch.enable_grad()
def compute_gradients(value: Callable[[Weights], Tensor], weights: Weights) -> list[Tensor]:
    """The gradient of `value(weights)` for each of `weights.select(bias=True)`, by autograd."""
    leaves = weights.map_tensors(lambda w: w.detach().requires_grad_())
    return list(torch.autograd.grad(value(leaves), leaves.select(True), materialize_grads=True))


def find_closed_form(penalty: Any, weights: Weights) -> ClosedForm | None:
    """The closed form that equals autograd's gradient of `penalty.value`, if there is one.

    The probe has the layers and shapes of `weights`, with both signs, at sizes from 1e-6 to 1e3.
    """
    penalty, probe = copy(penalty), weights.map_tensors(_make_probe)
    if not probe.matrices:
        return None
    penalty.strength, penalized = PROBE_STRENGTH, probe.select(penalty.bias)
    expected = compute_gradients(penalty.value, probe)
    for closed_form in (add_l2_gradient, add_l1_gradient):
        actual = [torch.zeros_like(gradient) for gradient in expected]
        for gradient, w in zip(actual, penalized, strict=False):  # the biases come last
            closed_form(gradient, w, PROBE_STRENGTH)
        if all(torch.allclose(a, b, atol=0) for a, b in zip(actual, expected, strict=True)):
            return closed_form
    return None


def _make_probe(w: Tensor) -> Tensor:
    values = torch.logspace(-6, 3, w.numel())
    values[1::2] *= -1
    return values.view(w.shape)
