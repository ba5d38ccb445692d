"""An ensemble in one MLP, as in TabM-mini.

Members share the hidden layers, and each has its own input scaling and output layer. Between those
two, row i belongs to member i mod `member_count`. In training a sample goes through one member, so
the batch's loss is the mean of the members' losses, for any loss and penalty. In evaluation it goes
through all members, and their outputs are averaged.
"""

import torch
from torch import Tensor, nn


class MemberScaling(nn.Module):
    """(n, features) → the same in training, and (n · members, features) in evaluation."""

    def __init__(self, member_count: int, feature_count: int) -> None:
        super().__init__()
        self.member_count = member_count
        # Flat, so that no penalty mistakes it for a layer's weights.
        self.scale = nn.Parameter(torch.randint(2, (member_count * feature_count,)) * 2.0 - 1)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.scale.view(self.member_count, -1)
        if self.training:
            return (_group_by_member(x, self.member_count) * scale).flatten(0, 1)[: len(x)]
        return (x[:, None] * scale).flatten(0, 1)


class MemberOutputs(nn.Module):
    """The rows that `MemberScaling` gave → (n, outputs)."""

    def __init__(self, member_count: int, layer: nn.Linear) -> None:
        """`layer` has the weights of all members' outputs, one member after the other."""
        super().__init__()
        self.member_count, self.weight, self.bias = member_count, layer.weight, layer.bias

    def forward_members(self, x: Tensor) -> Tensor:
        """Each member's outputs, as (n, members, outputs)."""
        weight = self.weight.view(self.member_count, -1, x.shape[1])
        x = x.reshape(-1, self.member_count, x.shape[1])
        products = torch.einsum("nmi,moi->nmo", x, weight)
        return products + self.bias.view(self.member_count, -1)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            padded = _group_by_member(x, self.member_count).flatten(0, 1)
            return self.forward_members(padded).flatten(0, 1)[: len(x)]
        return self.forward_members(x).mean(1)


def _group_by_member(x: Tensor, member_count: int) -> Tensor:
    if missing := -len(x) % member_count:
        x = nn.functional.pad(x, (0, 0, 0, missing))
    return x.reshape(-1, member_count, x.shape[1])
