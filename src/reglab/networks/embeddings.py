"""Embeddings of a table's numbers and categories, in front of an MLP.

Their parameters are stored flat, so that no penalty mistakes them for a layer's weights.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

FREQUENCY_COUNT = 16
DEFAULT_BIN_COUNT = 16  # without a layout


class Layout(Protocol):
    """The structure of a table's inputs."""

    edges: list[list[float]]  # the bin edges of each numeric feature
    sizes: list[int]  # the cardinality of each categorical feature


class PeriodicBasis(nn.Module):
    """(features, n) → (features, n, terms): cosines, whose frequencies and phases are learned."""

    def __init__(self, feature_count: int, frequency_std: float) -> None:
        super().__init__()
        self.term_count = FREQUENCY_COUNT
        size = feature_count * FREQUENCY_COUNT
        self.frequency = nn.Parameter(2 * math.pi * frequency_std * torch.randn(size))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(size))

    def forward(self, x: Tensor) -> Tensor:
        phase, frequency = (p.view(len(x), 1, -1) for p in (self.phase, self.frequency))
        return torch.addcmul(phase, x[:, :, None], frequency).cos()


class PiecewiseLinearBasis(nn.Module):
    """(features, n) → (features, n, terms): the position of a value within each bin."""

    start: Tensor
    slope: Tensor

    def __init__(self, edges: Sequence[Sequence[float]]) -> None:
        super().__init__()
        bounds = torch.tensor(edges)[:, None]
        widths = bounds.diff()
        self.term_count = widths.shape[2]
        self.register_buffer("start", bounds[..., :-1], persistent=False)
        self.register_buffer("slope", widths.reciprocal().where(widths > 1e-6, 0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return ((x[:, :, None] - self.start) * self.slope).clamp(0, 1) - 0.5


class Embeddings(nn.Module):
    """(n, in_features) → (n, out_features). The inputs are numeric features, then one-hots.

    Each of the `numeric_count` features gains `embedding_size` learned combinations of its `basis`
    terms. A category whose cardinality is above `category_size` becomes that many learned values.
    """

    def __init__(
        self,
        in_features: int,
        numeric_count: int,
        basis: PeriodicBasis | PiecewiseLinearBasis | None,
        embedding_size: int,
        cardinalities: Sequence[int],
        category_size: int,
    ) -> None:
        super().__init__()
        self.numeric_count, self.basis = numeric_count, basis
        self.out_features = in_features
        if basis:
            bound = (
                0.1 * basis.term_count**-0.5
            )  # small, so that the raw features dominate at first
            size = numeric_count * basis.term_count * embedding_size
            self.projection = nn.Parameter(torch.empty(size).uniform_(-bound, bound))
            self.out_features += numeric_count * embedding_size

        self.widths = [in_features - sum(cardinalities), *cardinalities]
        self.tables = nn.ParameterDict()
        for index, count in enumerate(cardinalities, start=1):
            if 0 < category_size < count:
                self.tables[str(index)] = torch.randn(count * category_size) / category_size**0.5
                self.out_features += category_size - count

    def forward(self, x: Tensor) -> Tensor:
        parts = list(x.split(self.widths, 1)) if self.tables else [x]
        for index, table in self.tables.items():
            one_hot = parts[int(index)]
            parts[int(index)] = one_hot @ table.view(one_hot.shape[1], -1)
        if self.basis:
            terms = self.basis(x[:, : self.numeric_count].T)
            embedded = terms @ self.projection.view(self.numeric_count, self.basis.term_count, -1)
            parts.append(embedded.transpose(0, 1).flatten(1))
        return torch.cat(parts, 1)


def build_embeddings(
    in_features: int,
    layout: Layout | None,
    kind: str,
    frequency: float,
    embedding_size: int,
    category_size: int,
) -> Embeddings:
    """The embedding layer for the MLP's options. `kind` is its option `embedding`."""
    normal = torch.special.ndtri(torch.linspace(0.001, 0.999, DEFAULT_BIN_COUNT + 1)).tolist()
    edges, levels = (layout.edges, layout.sizes) if layout else ([normal] * in_features, [])
    basis: PeriodicBasis | PiecewiseLinearBasis | None = None
    if edges and kind == "periodic":
        basis = PeriodicBasis(len(edges), frequency)
    elif edges and kind != "none":
        basis = PiecewiseLinearBasis(edges)
    return Embeddings(in_features, len(edges), basis, embedding_size, levels, category_size)
