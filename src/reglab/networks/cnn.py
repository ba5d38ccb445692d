"""A small convolutional network, for comparison with the MLP."""

import itertools
from collections.abc import Sequence

from torch import nn

from reglab.networks.mlp import ACTIVATIONS, MLP


class CNN(nn.Sequential):
    """(n, channels, height, width) → (n, out_features): convolution blocks, then an `MLP`.

    Each block is a 3×3 convolution and a max pooling that halves the height and the width.

    Args:
        input_shape: (channels, height, width) of one image.
        out_features: The number of classes or of predicted values.
        channels: The output channels of each block.
        hidden: The widths of the MLP's hidden layers.
        activation: A key of `ACTIVATIONS`.
        batch_norm: Add batch normalisation to the blocks and to the MLP.
        dropout: The dropout probability in the MLP: one for all layers, or one per layer.
        input_dropout: The dropout probability of the pixels.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        out_features: int,
        channels: Sequence[int] = (16, 32),
        hidden: Sequence[int] = (256, 256),
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float | Sequence[float] = 0.0,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise ValueError("the CNN needs images, as (channels, height, width)")
        depth, height, width = input_shape
        if input_dropout:
            self.add_module("input_dropout", nn.Dropout(input_dropout))
        for block, sizes in enumerate(itertools.pairwise([depth, *channels]), start=1):
            self.add_module(f"convolution{block}", nn.Conv2d(*sizes, kernel_size=3, padding=1))
            if batch_norm:
                self.add_module(f"batch_norm{block}", nn.BatchNorm2d(sizes[1]))
            self.add_module(f"pooling{block}", nn.MaxPool2d(2, ceil_mode=True))
            self.add_module(f"activation{block}", ACTIVATIONS[activation]())
            depth, height, width = sizes[1], (height + 1) // 2, (width + 1) // 2
        head = MLP(
            depth * height * width,
            out_features,
            hidden,
            activation=activation,
            batch_norm=batch_norm,
            dropout=dropout,
        )
        self.add_module("head", head)
