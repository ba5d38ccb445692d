import pytest
import torch
from torch import nn

from reglab.networks.dropout import Dropout
from reglab.networks.introspection import Weights
from reglab.networks.mlp import MLP
from reglab.speed import linear

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture
def onednn_calls(monkeypatch):
    """Takes the oneDNN path whatever this CPU is, and counts its products."""
    calls, product = [], linear.apply_onednn_linear
    monkeypatch.setattr(linear, "CAN_USE_ONEDNN", True)
    monkeypatch.setattr(linear, "MIN_WEIGHT_COUNT", 0)
    monkeypatch.setattr(
        linear, "apply_onednn_linear", lambda *args: calls.append(1) or product(*args)
    )
    return calls


def test_dropout_follows_each_activation_with_its_probability():
    layers = list(MLP(4, 2, [8, 8], dropout=[0.2, 0.5], input_dropout=0.1).children())
    classes = [Dropout, *[linear.Linear, nn.ReLU, Dropout] * 2, linear.Linear]
    assert [type(layer) for layer in layers] == classes
    assert [layer.p for layer in layers if isinstance(layer, Dropout)] == [0.1, 0.2, 0.5]


def test_d2l_concise_variant():
    network = MLP(784, 10, dropout=0.5, dropout_layer="torch", init="normal")
    assert type(network.dropout1) is nn.Dropout
    assert network.hidden1.weight.std().item() == pytest.approx(0.01, rel=0.02)
    assert not network.hidden1.bias.any()


def test_weights_exclude_batch_norm_parameters():
    network = MLP(4, 2, [8], batch_norm=True)
    weights = Weights(network)
    assert list(weights.by_layer) == ["hidden1", "output"]
    assert list(map(id, weights.biases)) == [id(network.hidden1.bias), id(network.output.bias)]
    flat = torch.cat([network.hidden1.weight.flatten(), network.output.weight.flatten()])
    assert weights.compute_statistics()["weights/norm"] == pytest.approx(flat.norm().item())


@needs_onednn
@pytest.mark.parametrize(
    ("rows", "fan_in", "fan_out"), [(256, 784, 256), (101, 333, 257), (32, 3072, 128)]
)
def test_onednn_gives_stock_values_and_first_and_second_derivatives(
    onednn_calls, rows, fan_in, fan_out
):
    torch.manual_seed(0)
    layer_under_test, stock = linear.Linear(fan_in, fan_out), nn.Linear(fan_in, fan_out)
    stock.load_state_dict(layer_under_test.state_dict())
    x = torch.randn(rows, fan_in, requires_grad=True)

    def compute_derivatives(layer):
        y = layer(x)
        first = torch.autograd.grad(y.tanh().sum(), [x, *layer.parameters()], create_graph=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), list(layer.parameters()))

    torch.testing.assert_close(
        compute_derivatives(layer_under_test), compute_derivatives(stock), rtol=1e-4, atol=2e-4
    )
    assert onednn_calls


@needs_onednn
def test_small_products_autocast_and_export_take_the_stock_path(onednn_calls):
    layer, x = linear.Linear(784, 256), torch.randn(256, 784)
    layer(x[:8])
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    assert "mkldnn" not in str(torch.export.export(layer, (x,)))
    assert not onednn_calls
