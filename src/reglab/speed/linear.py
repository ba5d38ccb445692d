"""`nn.Linear`, with large float32 products sent to oneDNN on CPUs where MKL is slow.

MKL uses only 256-bit instructions on AMD, which halves its speed from Zen 5 on. Zen 4 splits wider
instructions in two anyway, and gains only on very large matrices. The rule is fixed, because a
choice by timing would change the rounding from run to run.
"""

from typing import Any

import torch
from torch import Tensor, nn

_CPU_CAPABILITIES = torch.cpu.get_capabilities()
_IS_AMD = "AMD" in _CPU_CAPABILITIES.get("cpu_name", "")
_IS_ZEN_4_OR_LATER = bool(_IS_AMD and _CPU_CAPABILITIES.get("avx512_f"))
_IS_ZEN_5_OR_LATER = _IS_ZEN_4_OR_LATER and _CPU_CAPABILITIES.get("avx_vnni")

CAN_USE_ONEDNN = _IS_ZEN_4_OR_LATER and torch.backends.mkldnn.is_available()
MIN_WEIGHT_COUNT = 0 if _IS_ZEN_5_OR_LATER else 2**20
# Below these sizes, oneDNN's set-up costs more time than it saves.
MIN_BATCH_SIZE, MIN_FEATURES, MIN_MULTIPLY_ADDS = 32, 96, 2**22


class Linear(nn.Linear):
    """An `nn.Linear` that uses oneDNN where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        return self.apply_linear(input, self.weight)

    def apply_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return x·weightᵀ + bias. A subclass may pass a masked `weight`."""
        if CAN_USE_ONEDNN and self._should_use_onednn(x):
            return apply_onednn_linear(x, weight, self.bias)
        return nn.functional.linear(x, weight, self.bias)

    def _should_use_onednn(self, x: Tensor) -> bool:
        size = self.in_features * self.out_features
        return (
            size >= MIN_WEIGHT_COUNT
            and min(self.in_features, self.out_features) >= MIN_FEATURES
            and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
            and (x.is_cpu and x.dtype == torch.float32 and x.ndim == 2)
            and len(x) >= max(MIN_BATCH_SIZE, MIN_MULTIPLY_ADDS / size)
        )


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`nn.functional.linear` by oneDNN, for a 2-D float32 `x` on the CPU."""
    if torch._C._are_functorch_transforms_active():  # vmap has no rule for oneDNN's operator
        return nn.functional.linear(x, weight, bias)
    product: Tensor = _OneDNNLinear.apply(x, weight, bias)
    return product


class _OneDNNLinear(torch.autograd.Function):
    """x·weightᵀ + bias. Its gradients are such products too, so it can be differentiated twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.save_for_forward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (x, weight), (dx, dweight, dbias) = ctx.saved_tensors, tangents
        return apply_onednn_linear(dx, weight) + apply_onednn_linear(x, dweight, dbias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            apply_onednn_linear(grad, weight.T) if needs_x else None,
            apply_onednn_linear(grad.T, x.T) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
