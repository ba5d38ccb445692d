"""Penalties that depend on the network's outputs, activations or gradients on a batch."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from reglab.regularizers.penalty import Penalty, Step
from reglab.tasks import Classification, MultiLabel

if TYPE_CHECKING:
    from reglab.learner import Learner


class LabelSmoothing(Penalty):
    """Spread `fraction` of each label over all classes.

    It returns what that adds to the cross-entropy, so that the logged loss stays comparable.
    """

    needs_classes = True
    replaces_data_term = True

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction

    def forward(self, step: Step) -> Tensor:
        uniform_loss = -step.outputs.log_softmax(1).mean()
        return self.fraction * (uniform_loss - step.loss)


class InputGradient(Penalty):
    """Tikhonov's penalty: `strength`·‖∂outputs/∂input‖², a mean over samples and outputs.

    Random signs on the outputs estimate it without bias in one backward pass, where the whole
    Jacobian would take a pass per output. With one output it is exact.
    """

    needs_input_gradient = True

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, step: Step) -> Tensor:
        signs = torch.randint_like(step.outputs, 2) * 2 - 1
        (gradient,) = torch.autograd.grad(step.outputs, step.inputs, signs, create_graph=True)
        return self.strength * gradient.square().sum() / step.outputs.numel()


class FGSM(Penalty):
    """Adversarial training: half of the loss is at x + `epsilon`·sign(∂loss/∂x)."""

    needs_input_gradient = True
    replaces_data_term = True

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon

    def forward(self, step: Step) -> Tensor:
        if step.outputs.dtype == torch.float16:
            direction = _compute_normalized_gradient(step)
            (gradient,) = torch.autograd.grad(
                step.outputs, step.inputs, direction, retain_graph=True
            )
        else:
            (gradient,) = torch.autograd.grad(step.loss, step.inputs, retain_graph=True)
        adversarial = step.inputs.detach() + self.epsilon * gradient.sign()
        return (step.repeat(inputs=adversarial).loss - step.loss) / 2


def _compute_normalized_gradient(step: Step) -> Tensor:
    """∂loss/∂outputs, rescaled per sample so that float16 does not round it to 0."""
    outputs = step.outputs.detach().float().requires_grad_()
    (gradient,) = torch.autograd.grad(step.criterion(outputs, step.targets), outputs)
    largest = gradient.abs().amax(-1, keepdim=True)
    return (gradient / largest.where(largest > 0, 1)).to(step.outputs.dtype)


class ActivationPenalty(Penalty):
    """`strength` times the mean square of each hidden layer's outputs, summed over the layers."""

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, step: Step) -> Tensor:
        return self.strength * torch.stack([h.square().mean() for h in step.activations]).sum()


class RDrop(Penalty):
    """Two passes with different masks share the loss, plus `alpha` times their symmetric KL."""

    replaces_data_term = True

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def setup(self, learner: "Learner") -> None:
        task = learner.task  # one that was given by name has no class names
        has_classes = task.classes or isinstance(task, Classification | MultiLabel)
        self.link = task.predictions if has_classes else torch.clone

    def forward(self, step: Step) -> Tensor:
        if not self.alpha:  # scheduled to 0: skip the second pass
            return step.loss.new_zeros(())
        repeated = step.repeat()
        first, second = step.outputs, repeated.outputs
        # KL(p‖q) + KL(q‖p) has this form for softmax, sigmoids and unit-variance normals.
        divergence = ((self.link(first) - self.link(second)) * (first - second)).sum() / len(first)
        return (repeated.loss - step.loss + self.alpha * divergence) / 2


class SAM(Penalty):
    """Sharpness-aware minimisation: the loss at the weights moved `rho` along its gradient."""

    replaces_data_term = True

    def __init__(self, rho: float) -> None:
        super().__init__()
        self.rho = rho

    def forward(self, step: Step) -> Tensor:
        weights = {name: w for name, w in step.network.named_parameters() if w.requires_grad}
        direction = torch.autograd.grad(
            step.loss, [*weights.values()], retain_graph=True, materialize_grads=True
        )
        norm = torch.stack([g.norm() for g in direction]).norm().clamp(min=1e-12)
        perturbed = {
            name: w + g * (self.rho / norm)
            for (name, w), g in zip(weights.items(), direction, strict=True)
        }
        return step.repeat(parameters=perturbed).loss - step.loss
