"""The base classes for your own regularisers: `Penalty` and `UpdateRule`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from reglab.networks.introspection import Weights, preserve_buffers

if TYPE_CHECKING:
    from reglab.learner import Learner


@dataclass(frozen=True)
class Step:
    """One forward pass in training, as a `Penalty` sees it.

    Attributes:
        network: The network, in training mode.
        weights: Its matrices and biases.
        inputs: (n, ...), augmented and normalised.
        targets: (n,) class indices; (n, outputs) in regression, and under mixup or CutMix.
        outputs: (n, outputs).
        loss: The data term, a mean over the batch.
        criterion: (outputs, targets) → the data term.
        epoch: Counted from 1.
        progress: 0 in the first step of the run, and 1 in the last.
        activations: (n, ...) for each hidden layer, before its dropout.
        data_terms: The penalties that `loss` includes; see `Penalty.replaces_data_term`.
        parameters: Tensors that replace the network's parameters of those names in this pass.
    """

    network: nn.Module
    weights: Weights
    inputs: Tensor
    targets: Tensor
    outputs: Tensor
    loss: Tensor
    criterion: Callable[[Tensor, Tensor], Tensor]
    epoch: int = 1
    progress: float = 0.0
    activations: Sequence[Tensor] = ()
    data_terms: Sequence["Penalty"] = ()
    parameters: Mapping[str, Tensor] | None = None

    def rerun(self, inputs: Tensor) -> Tensor:
        """The outputs for `inputs`, with new dropout masks. Batch norm's statistics stay."""
        with preserve_buffers(self.network):
            if self.parameters:
                outputs: Tensor = functional_call(self.network, dict(self.parameters), inputs)
            else:
                outputs = self.network(inputs)
        return outputs.view_as(self.outputs)

    def repeat(self, **changes: Any) -> Self:
        """Another pass and its data term. `changes` may give other `inputs` or `parameters`."""
        step = replace(self, data_terms=(), **changes)
        outputs = step.rerun(step.inputs)
        step = replace(step, outputs=outputs, loss=self.criterion(outputs, self.targets))
        for term in self.data_terms:
            step = step.add_data_term(term, term(step))
        return step

    def add_data_term(self, term: "Penalty", value: Tensor) -> Self:
        """This step, with the `value` of `term` as a part of its data term."""
        return replace(self, loss=self.loss + value, data_terms=(*self.data_terms, term))


class Penalty(nn.Module):
    """A term that is added to the loss. Write `forward`; autograd does the rest.

    Attributes:
        needs_classes: It works only for single-label classification.
        needs_input_gradient: It differentiates with respect to `step.inputs`.
        replaces_data_term: It returns another data term minus `step.loss`. Such penalties nest:
            the `step.loss` and `step.repeat` of each include those before it.
    """

    needs_classes: ClassVar[bool] = False
    needs_input_gradient: ClassVar[bool] = False
    replaces_data_term: ClassVar[bool] = False

    def setup(self, learner: "Learner") -> None:
        """Runs once, with the initial weights in `learner.network`.

        Parameters that are made here are trained, and buffers are saved and resumed.
        """

    def forward(self, step: Step) -> Tensor:
        """The penalty for this `step`, as a scalar."""
        raise NotImplementedError


class UpdateRule(Penalty):
    """A regulariser that acts on the weights at the optimiser step, outside the loss.

    Use it for a constraint, a proximal step or a known gradient. Each hook runs without
    autograd, and gets the `weights` of the `optimizer` that steps.
    """

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls):
            raise TypeError(
                f"{cls.__name__}.forward would never be called, as this is an UpdateRule: "
                "override `value` of L1 or L2, or subclass Penalty"
            )

    def value(self, weights: Weights) -> Tensor | None:
        """The term to log as `penalty/NAME`, if any. `L1` and `L2` also train on its gradient."""
        return None

    def add_gradient(self, weights: Weights) -> None:
        """Add to `w.grad`. It runs after each backward pass whose gradients an optimiser uses."""

    def before_update(self, weights: Weights, optimizer: Optimizer) -> None:
        """Runs once a step, when the gradients are ready."""

    def after_update(self, weights: Weights, optimizer: Optimizer) -> None:
        """Runs once a step, when the optimiser has stepped."""
