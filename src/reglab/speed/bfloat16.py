"""bfloat16 matrix products on CPUs for which torch has no fast kernel. Muon computes in that type.

Such a product accumulates in float32 and rounds once. A float32 product that is then rounded does
the same, up to the order of summation.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HAS_FAST_KERNEL = (
    torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
)
MIN_DIMENSION = 96  # torch's own kernel is fast enough for smaller matrices
PRODUCT_FUNCTIONS = ("matmul", "__matmul__", "addmm")


class Float32Products(TorchFunctionMode):
    """Within its block, computes large bfloat16 products in float32 where that is faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in PRODUCT_FUNCTIONS and all(map(_is_slow_operand, args)):
            return func(*map(Tensor.float, args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def _is_slow_operand(x: Tensor) -> bool:
    is_slow_type = x.is_cpu and x.dtype == torch.bfloat16 and not HAS_FAST_KERNEL
    return is_slow_type and min(x.shape) >= MIN_DIMENSION
