"""The multilayer perceptron. `MLP.__init__` shows where dropout sits among its layers."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from reglab.networks.batch_norm import BatchNorm, LayerNorm
from reglab.networks.dropout import DropConnect, Dropout, GaussianDropout, Skip
from reglab.networks.embeddings import Layout, build_embeddings
from reglab.networks.ensemble import MemberOutputs, MemberScaling
from reglab.speed.linear import Linear

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
INITIALIZERS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "pytorch": None,
    "normal": partial(nn.init.normal_, std=0.01),
    "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "xavier": nn.init.xavier_uniform_,
}
DROPOUT_CLASSES: dict[str, Callable[[float], nn.Module]] = {"scratch": Dropout, "torch": nn.Dropout}


class MLP(nn.Module):
    """(n, ...) → (n, out_features). Each hidden layer is linear, norm, activation, dropout, skip.

    A run takes these arguments from `conf/config.yaml`, so change their defaults there.

    Args:
        in_features: The size of a flattened sample.
        out_features: The number of classes or of predicted values.
        hidden: The width of each hidden layer. Empty gives a linear model.
        activation: A key of `ACTIVATIONS`.
        init: A key of `INITIALIZERS`.
        batch_norm: Add batch normalisation before each activation.
        layer_norm: Add layer normalisation before each activation.
        dropout: The dropout probability after each activation: one for all, or one per layer.
        input_dropout: The dropout probability of the inputs.
        gaussian_dropout: Multiply by normal noise with the variance of dropout at this probability.
        dropconnect: The probability of dropping each weight of a hidden layer.
        skip: Add a hidden layer's input to its output, where their widths agree.
        stochastic_depth: The probability that a sample bypasses such a layer. It implies `skip`.
        dropout_layer: `scratch` for the `Dropout` in dropout.py, or `torch` for `nn.Dropout`.
        members: The size of an ensemble that shares the hidden layers.
        embedding: Of numeric features: `none`, `periodic` or `piecewise_linear`.
        embedding_size: The values that the embedding adds to each numeric feature.
        frequency: The standard deviation of the periodic embedding's initial frequencies.
        category_embedding: The size of a category's embedding. 0 keeps it one-hot.
        layout: A table's bin edges and cardinalities. None means all inputs are numeric.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int] = (256, 256),
        *,
        activation: str = "relu",
        init: str = "pytorch",
        batch_norm: bool = False,
        layer_norm: bool = False,
        dropout: float | Sequence[float] = 0.0,
        input_dropout: float = 0.0,
        gaussian_dropout: float = 0.0,
        dropconnect: float = 0.0,
        skip: bool = False,
        stochastic_depth: float = 0.0,
        dropout_layer: str = "scratch",
        members: int = 1,
        embedding: str = "none",
        embedding_size: int = 4,
        frequency: float = 1.0,
        category_embedding: int = 0,
        layout: Layout | None = None,
    ) -> None:
        super().__init__()
        probabilities = dropout if isinstance(dropout, Sequence) else [dropout] * len(hidden)
        if len(probabilities) != len(hidden):
            raise ValueError(f"dropout={dropout} needs one rate for each of {len(hidden)} layers")

        if embedding != "none" or (category_embedding and layout):
            sizes = embedding_size, category_embedding
            self.embeddings = build_embeddings(in_features, layout, embedding, frequency, *sizes)
            in_features = self.embeddings.out_features
        if members > 1:
            self.add_module("members", MemberScaling(members, in_features))
        if input_dropout:
            self.add_module("input_dropout", DROPOUT_CLASSES[dropout_layer](input_dropout))
        widths = [in_features, *hidden]
        for layer, p in enumerate(probabilities, start=1):
            sizes = widths[layer - 1], widths[layer]
            linear = DropConnect(dropconnect, *sizes) if dropconnect else Linear(*sizes)
            self.add_module(f"hidden{layer}", _initialize_layer(linear, init))
            if batch_norm:
                self.add_module(f"batch_norm{layer}", BatchNorm(widths[layer]))
            if layer_norm:
                self.add_module(f"layer_norm{layer}", LayerNorm(widths[layer]))
            self.add_module(f"activation{layer}", ACTIVATIONS[activation]())
            if p:
                self.add_module(f"dropout{layer}", DROPOUT_CLASSES[dropout_layer](p))
            if gaussian_dropout:
                self.add_module(f"gaussian_dropout{layer}", GaussianDropout(gaussian_dropout))
            if (skip or stochastic_depth) and layer > 1 and sizes[0] == sizes[1]:
                self.add_module(f"skip{layer}", Skip(stochastic_depth))
        output = _initialize_layer(Linear(widths[-1], members * out_features), init)
        self.add_module("output", MemberOutputs(members, output) if members > 1 else output)

    def forward(self, x: Tensor) -> Tensor:
        x = inputs = x.flatten(1)  # `inputs` is the input of the latest linear layer
        for layer in self.children():  # in the order in which `__init__` added them
            inputs = x if isinstance(layer, Linear) else inputs
            x = layer(x, inputs) if isinstance(layer, Skip) else layer(x)
        return x


def _initialize_layer(layer: Linear, init: str) -> Linear:
    if initialize := INITIALIZERS[init]:
        initialize(layer.weight)
        nn.init.zeros_(layer.bias)
    return layer
