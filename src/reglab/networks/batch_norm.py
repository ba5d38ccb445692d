"""Layer norm, and batch norm over the whole batch, however many ranks share it."""

from typing import Any

import torch
from torch import Tensor, distributed, nn


class BatchNorm(nn.BatchNorm1d):
    """Uses the statistics of all ranks under DDP. `nn.SyncBatchNorm` does so on GPUs only."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and distributed.is_available() and distributed.is_initialized()):
            return super().forward(input)

        x = input.float()
        count = _AllReduceSum.apply(x.new_full((), len(x)))
        mean = _AllReduceSum.apply(x.sum(0)) / count
        variance = _AllReduceSum.apply((x - mean).square().sum(0)) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        return torch.addcmul(self.bias, x - mean, self.weight * (variance + self.eps).rsqrt())


class LayerNorm(nn.LayerNorm):
    """Standardises each sample over its units, in evaluation too."""


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllReduceSum.apply(grad)
