"""A pretrained image model, together with the preprocessing that its weights expect."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from reglab.networks.introspection import find_dropout_layers, find_head


class PretrainedModel(nn.Module):
    """(n, channels, height, width) → (n, outputs): resizes, normalises, and applies `model`.

    The preprocessing is a part of the network, so prediction and ONNX export include it.

    Args:
        model: The model, with its new head.
        input_size: The (height, width) to resize to.
        interpolation: `bilinear` or `bicubic`.
        mean: The channel means that `model` expects to be subtracted from pixels in [0, 1].
        std: The corresponding divisors. Greyscale inputs are broadcast to their length.
        normalize: Whether to apply `mean` and `std`. False is for inputs that have been normalised.

    Attributes:
        data_mean: With `data_std`, the normalisation that the data has applied to pixels in
            [0, 1]. `forward` inverts it, so that no input is normalised twice.
    """

    mean: Tensor
    std: Tensor
    data_mean: Tensor
    data_std: Tensor

    def __init__(
        self,
        model: nn.Module,
        input_size: tuple[int, int],
        interpolation: str,
        mean: Sequence[float],
        std: Sequence[float],
        normalize: bool = True,
    ) -> None:
        super().__init__()
        self.model = model
        self._dropout_layers = find_dropout_layers(model)  # a list, so not registered again
        self.input_size, self.interpolation, self.normalize = input_size, interpolation, normalize
        if not normalize:
            mean, std = [0.0] * len(mean), [1.0] * len(std)
        self.register_buffer("mean", torch.tensor(mean).float().view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).float().view(-1, 1, 1))
        self.register_buffer("data_mean", torch.zeros(()), persistent=False)
        self.register_buffer("data_std", torch.ones(()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is a batch of images, or the (n, features) that `extract_features` gives for one."""
        if x.ndim == 2:
            return self._apply_head(x)
        return self._apply_model(x * self.data_std + self.data_mean)

    def extract_features(self, pixels: Tensor) -> Tensor:
        """Return the head's inputs, as (n, features), for `pixels` in [0, 1]."""
        inputs: list[Tensor] = []
        with find_head(self)[0].register_forward_pre_hook(lambda _, x: inputs.append(x[0])):
            self._apply_model(pixels)
        return inputs[0].flatten(1)

    def _apply_model(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self.input_size:
            x = functional.interpolate(x, self.input_size, mode=self.interpolation, antialias=True)
        outputs: Tensor = self.model((x - self.mean) / self.std)
        return outputs

    def _apply_head(self, features: Tensor) -> Tensor:
        """Dropout and one layer. `training/features.py` checks that against `model` first."""
        layers = self._dropout_layers
        p: Any = layers[-1].p if layers else getattr(self.model, "drop_rate", 0.0)
        outputs: Tensor = find_head(self)[0](functional.dropout(features, p, self.training))
        return outputs
