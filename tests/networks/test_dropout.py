import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from reglab.networks.dropout import Dropout
from reglab.speed.masks import MAX_UNPACKED_ELEMENTS


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_p_0_and_evaluation_are_the_identity():
    x = torch.randn(7, 5)
    assert torch.equal(Dropout(0)(x), x)
    assert torch.equal(Dropout(0.7).eval()(x), x)


def test_p_1_gives_zeros_and_zero_gradients():
    x = torch.tensor([1.0, -2.0, float("inf")], requires_grad=True)
    y = Dropout(1)(x)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize("p", [-0.1, 1.1, float("nan")])
def test_invalid_probability_is_refused(p):
    with pytest.raises(ValueError, match="between 0 and 1"):
        Dropout(p)


@pytest.mark.parametrize("p", [0.001, 0.2, 0.5, 0.999])
def test_packed_masks_drop_with_probability_p(p):
    dropped = (Dropout(p)(torch.ones(250_000, 4)) == 0).sum(0)
    assert min(stats.binomtest(int(count), 250_000, p).pvalue for count in dropped) > 1e-3


@pytest.mark.parametrize("p", [0.01, 0.2, 0.9])
def test_small_masks_drop_with_probability_p(p):
    dropped = sum(int((Dropout(p)(torch.ones(1000)) == 0).sum()) for _ in range(200))
    assert stats.binomtest(dropped, 200_000, p).pvalue > 1e-3


def test_adjacent_elements_and_successive_masks_are_independent():
    first, second = (Dropout(0.5)(torch.ones(200_000)) > 0 for _ in range(2))
    for a, b in [(first, second), *((first[:-lag], first[lag:]) for lag in (1, 2, 3, 4))]:
        table = torch.bincount(2 * a + b).view(2, 2)
        assert stats.chi2_contingency(table).pvalue > 1e-3


def test_scale_uses_the_quantized_probability():
    # 2.6 of 65,536 levels would survive; 3 do, and 1 / (1 − p) would be 15% too much.
    assert Dropout(1 - 4e-5)(torch.ones(20_000_000)).mean() == pytest.approx(1, abs=0.09)


@pytest.mark.parametrize("rows", [1, MAX_UNPACKED_ELEMENTS + 1])
@given(p=st.floats(0.01, 0.9), sample=st.lists(st.integers(1, 7), max_size=3))
def test_values_and_gradients_match_torch_dropout(rows, p, sample):
    shape = [rows, *sample]
    x = (torch.rand(shape) + 1).requires_grad_()
    y = Dropout(p)(x)
    upstream = torch.randn(shape)
    y.backward(upstream)
    stock_scale = torch.nn.functional.dropout(torch.ones(1000), p).max()
    torch.testing.assert_close(y, x * (y != 0) * stock_scale, rtol=1e-4, atol=0)
    torch.testing.assert_close(x.grad, upstream * (y != 0) * stock_scale, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_and_mean_are_preserved(dtype):
    x = torch.rand(500, 1000).to(dtype).T
    y = Dropout(0.3)(x)
    assert y.dtype == dtype
    assert y.double().mean().item() == pytest.approx(x.double().mean().item(), rel=4e-3)
