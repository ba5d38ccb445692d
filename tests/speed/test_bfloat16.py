"""bfloat16 products by way of float32."""

import pytest
import torch

from reglab.speed import bfloat16


@pytest.mark.parametrize("size", [8, bfloat16.MIN_DIMENSION])
def test_products_match_torchs_kernel_up_to_rounding(monkeypatch, size):
    monkeypatch.setattr(bfloat16, "HAS_FAST_KERNEL", False)
    a, b = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = a @ b.T, torch.addmm(a, a, b, beta=2, alpha=-3)
    with bfloat16.Float32Products():
        actual = a @ b.T, torch.addmm(a, a, b, beta=2, alpha=-3)
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-3)
