"""What regularisers need of any network: its weights, its hidden activations and its buffers."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

DROPOUT_LAYERS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
NOT_ELEMENTWISE = (nn.MultiheadAttention, nn.Softmax, nn.Softmax2d, nn.Softmin, nn.LogSoftmax)
HISTOGRAM_BINS, HISTOGRAM_SAMPLE_SIZE = 31, 10_000

Histogram = tuple[float, float, list[int]]  # the minimum, the maximum, and counts in equal bins


class Weights:
    """The trainable matrices, convolution kernels and biases of `network`.

    The scales of normalisation layers are not included.

    Attributes:
        by_layer: Each matrix or kernel, by the name of its layer.
        matrices: The same tensors as a list, from the input layer to the output layer.
        biases: The biases of those layers.
    """

    def __init__(self, network: nn.Module) -> None:
        trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.by_layer: dict[str, Tensor] = {
            name.removesuffix(".weight"): p for name, p in trainable.items() if p.ndim > 1
        }
        self.matrices = list(self.by_layer.values())
        bias_names = {name.replace("weight", "bias") for name, p in trainable.items() if p.ndim > 1}
        self.biases: list[Tensor] = [
            p for name, p in trainable.items() if name in bias_names and p.ndim == 1
        ]

    def select(self, bias: bool) -> list[Tensor]:
        """The matrices, followed by the biases if `bias` is true."""
        return self.matrices + self.biases if bias else self.matrices

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The same layers, with `function` applied to each matrix and bias."""
        mapped = copy(self)
        mapped.by_layer = {name: function(w) for name, w in self.by_layer.items()}
        mapped.matrices = list(mapped.by_layer.values())
        mapped.biases = list(map(function, self.biases))
        return mapped

    def filter_by_groups(self, groups: Iterable[Mapping[str, Any]]) -> Self:
        """The weights that belong to an optimiser's parameter `groups`."""
        ids = {id(parameter) for group in groups for parameter in group["params"]}
        if all(id(w) in ids for w in self.select(bias=True)):
            return self
        subset = copy(self)
        subset.by_layer = {name: w for name, w in self.by_layer.items() if id(w) in ids}
        subset.matrices = list(subset.by_layer.values())
        subset.biases = [bias for bias in self.biases if id(bias) in ids]
        return subset

    @torch.no_grad()
    def compute_layer_norms(self) -> dict[str, float]:
        """Each layer's Frobenius norm. `sum` adds pairwise, so it is more exact than `norm`."""
        return {layer: w.square().sum().item() ** 0.5 for layer, w in self.by_layer.items()}

    @torch.no_grad()
    def compute_histograms(self) -> dict[str, Histogram]:
        """Each layer's histogram. A large layer is sampled across all its rows and columns."""
        histograms = {}
        for layer, w in self.by_layer.items():
            step = w.numel() // HISTOGRAM_SAMPLE_SIZE + 1
            step = next(n for n in itertools.count(step) if math.gcd(n, w[0].numel()) == 1)
            counts, edges = w.flatten()[::step].float().cpu().histogram(HISTOGRAM_BINS)
            histograms[layer] = edges[0].item(), edges[-1].item(), counts.int().tolist()
        return histograms

    @torch.no_grad()
    def compute_statistics(self) -> dict[str, float]:
        """The Frobenius norm, in total and by layer, and the fraction of exact zeros."""
        norms = self.compute_layer_norms()
        size = sum(w.numel() for w in self.matrices)
        zeros = size - sum(int(w.count_nonzero()) for w in self.matrices)
        return {
            "weights/norm": sum(norm**2 for norm in norms.values()) ** 0.5,
            "weights/zero_fraction": zeros / max(size, 1),
            **{f"weights/norm/{layer}": norm for layer, norm in norms.items()},
        }


class HiddenLayers:
    """Finds the hidden activations of `network`: the outputs of modules such as `nn.ReLU`.

    A network that calls `F.relu` has no such module, so the inputs of its later layers are used.
    """

    def __init__(self, network: nn.Module) -> None:
        self.activation_modules = [
            module
            for module in network.modules()
            if type(module).__module__ == nn.ReLU.__module__
            and not isinstance(module, NOT_ELEMENTWISE)
        ]
        self.layers = [m for m in network.modules() if _has_weight_matrix(m)]

    @contextmanager
    def record_activations(self, enabled: bool = True) -> Iterator[list[Tensor]]:
        """Yield a list that holds the activations once the block has run one forward pass."""
        outputs: list[Tensor] = []
        if not enabled:
            yield outputs
            return
        inputs: list[Tensor] = []
        ends: list[int] = []  # `len(outputs)` at the start of each layer

        def record_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.extend(arguments[:1])
            ends.append(len(outputs))

        with ExitStack() as hooks:
            for module in self.activation_modules:
                hooks.enter_context(module.register_forward_hook(lambda *x: outputs.append(x[2])))
            for module in self.layers:
                hooks.enter_context(module.register_forward_pre_hook(record_input))
            yield outputs
        # An activation after the last layer belongs to the output, and is not hidden.
        outputs[:] = outputs[: max(ends, default=0)] or inputs[1:]


def _has_weight_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def find_head(network: nn.Module) -> list[nn.Module]:
    """The output layers: the result of a method `get_classifier`, as in timm, or the last layer."""
    for module in network.modules():
        if get_classifier := getattr(module, "get_classifier", None):
            head = get_classifier()
            return list(head) if isinstance(head, tuple) else [head]
    layers = [module for module in network.modules() if _has_weight_matrix(module)]
    return [layer for layer in layers if any(w.requires_grad for w in layer.parameters())][-1:]


def find_dropout_layers(network: nn.Module) -> list[nn.Module]:
    """The dropout layers of `network` whose probability is above 0."""
    return [layer for layer in network.modules() if isinstance(layer, DROPOUT_LAYERS) and layer.p]


@contextmanager
def preserve_buffers(network: nn.Module) -> Iterator[None]:
    """Run the block on copies of the buffers, so that batch norm's statistics stay as they are."""
    originals = [(module._buffers, dict(module._buffers)) for module in network.modules()]
    for buffers, saved in originals:
        buffers.update({name: value.clone() for name, value in saved.items() if value is not None})
    try:
        yield
    finally:
        for buffers, saved in originals:
            buffers.update(saved)
