"""Training and scoring in stock PyTorch, as an independent answer.

Only the batches are reglab's.
"""

import itertools
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from reglab.data.store import DataStore
from reglab.datamodule import DataModule
from reglab.training import components

from harness import load_weights


def build_data_module(config):
    source = DataStore().get_source(config).source
    return DataModule(source, config.batch_size, seed=config.seed, **config.data.split_options)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def build_stock_network(config, data, state=None):
    """Stock layers with the weights in `state`, or with those that the run starts from."""
    shape = data.splits.train.x.shape[1:]
    plain = config.model_copy(update={"snapshot_ensemble": 0})
    state = (
        state
        or components.build_network(plain, data.splits.encoder, shape, data.n_outputs).state_dict()
    )
    widths, layers = [data.splits.train.x[0].size, *config.hidden], [nn.Flatten()]
    for fan_in, fan_out in itertools.pairwise(widths):
        norms = [nn.BatchNorm1d(fan_out)] * config.batch_norm + [
            nn.LayerNorm(fan_out)
        ] * config.layer_norm
        block = [nn.Linear(fan_in, fan_out), *norms, nn.ReLU()]
        has_skip = (config.skip or config.stochastic_depth) and fan_in == fan_out
        layers += [Residual(*block)] if has_skip else block
    network = nn.Sequential(*layers, nn.Linear(widths[-1], data.n_outputs))
    values = [value for name, value in state.items() if "taken" not in name]
    network.load_state_dict(dict(zip(network.state_dict(), values, strict=False)))
    return network


def get_weight_matrices(network):
    return [layer.weight for layer in network.modules() if isinstance(layer, nn.Linear)]


@torch.no_grad()
def score_split(network, data, split):
    """Loss and accuracy over a whole split in one pass."""
    x, y = (torch.from_numpy(array) for array in getattr(data.splits, split))
    encoder = data.splits.encoder
    x = x / 255 if x.dtype == torch.uint8 else x
    networks = network if isinstance(network, list) else [network]
    x = (x - torch.tensor(encoder.mean)) / torch.tensor(encoder.std)
    outputs = sum(member.eval()(x) for member in networks) / len(networks)
    return cross_entropy(outputs, y).item(), int((outputs.argmax(1) == y).sum()) / len(y)


@dataclass
class ReferenceLoop:
    """A plain training loop, with hooks for a regulariser's formula."""

    loss: object = lambda network, x, y: cross_entropy(network(x), y)
    penalty: object = lambda weights: 0
    before_step: object = lambda w: w
    after_step: object = lambda w: w
    optimizer: object = lambda parameters: torch.optim.SGD(parameters, lr=0.1)
    scheduler: object = lambda optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    min_batch_size: int = 1
    layers: dict = field(default_factory=dict)  # options of the network, whatever the config says
    steps: list = field(default_factory=list)  # the state after each
    objectives: list = field(default_factory=list)

    def train_network(self, config):
        data = build_data_module(config)
        network = build_stock_network(config.model_copy(update=self.layers), data)
        optimizer = self.optimizer(network.parameters())
        scheduler = self.scheduler(optimizer)
        batches = data.train_dataloader()
        batches.min_batch_size = self.min_batch_size
        for epoch in range(config.epochs):
            batches.get_epoch = lambda epoch=epoch: epoch
            for x, y in batches:
                objective = self.loss(network, x, y) + self.penalty(get_weight_matrices(network))
                self.objectives.append(objective.item())
                optimizer.zero_grad()
                objective.backward()
                for w in get_weight_matrices(network):
                    w.data = self.before_step(w.data)
                optimizer.step()
                scheduler.step()
                for w in get_weight_matrices(network):
                    w.data = self.after_step(w.data)
                self.steps.append([value.clone() for value in network.state_dict().values()])
        return self.steps[-1]


def assert_same_weights(actual, expected, tolerance=2e-5):
    expected = expected.values() if isinstance(expected, dict) else expected
    if not isinstance(expected, type({}.values())):  # a plain loop's, which has the network's alone
        actual = {
            name: value for name, value in actual.items() if not name.startswith("penalties.")
        }
    for (name, value), other in zip(actual.items(), expected, strict=True):
        if value.is_floating_point():
            torch.testing.assert_close(
                value, other, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format
            )


def assert_same_run(run, expected):
    """Status, scores, history and weights are equal up to rounding."""
    actual_result, expected_result = run.read_result(), expected.read_result()
    for name in ("status", "message", "best_epoch", "epochs_run"):
        assert getattr(actual_result, name) == getattr(expected_result, name)
    assert actual_result.metrics == pytest.approx(expected_result.metrics, rel=2e-3, abs=1e-5)
    for row, other in zip(run.read_history(), expected.read_history(), strict=True):
        assert list(row) == list(other)
        assert row == pytest.approx(other, rel=2e-3, abs=1e-5)
    if expected.best.exists():
        assert_same_weights(load_weights(run), load_weights(expected), 1e-4)
