"""Update rules under several parameter groups and optimisers, and optimisers' own defaults."""

import itertools
from copy import deepcopy

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.nn.functional import cross_entropy, kl_div
from torch.utils.data import DataLoader, TensorDataset

from reglab import L2, Learner, MaxNorm, ProximalL1, WeightDecay
from reglab.regularizers.averaging import Lookahead
from reglab.regularizers.output_penalties import FGSM, SAM, LabelSmoothing, RDrop
from reglab.regularizers.weight_penalties import SpectralNorm
from reglab.training.optimization import build_optimizer_factory
from reglab.training.process import silence_lightning

import stock
from harness import load_weights, plan_jobs, train_run

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(16, 4, generator=GENERATOR), torch.randint(3, (16,), generator=GENERATOR)
STEP_COUNT = 6


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def fit_learner(learner):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with silence_lightning():
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=STEP_COUNT,
            limit_val_batches=0,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(learner, DataLoader(TensorDataset(X, Y), 16))
    return learner.network.state_dict()


def make_groups(network):
    return [{"params": network[n].parameters(), "lr": lr} for n, lr in ((0, 0.01), (2, 0.2))]


@pytest.mark.parametrize("rule", [WeightDecay, ProximalL1])
def test_update_rule_uses_each_groups_learning_rate(network, rule):
    expected = deepcopy(network)
    optimizer = torch.optim.SGD(make_groups(expected), weight_decay=0.1 * (rule is WeightDecay))
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        cross_entropy(expected(X), Y).backward()
        optimizer.step()
        for group in optimizer.param_groups if rule is ProximalL1 else ():
            for w in group["params"]:
                w.data = nn.functional.softshrink(w.data, 0.1 * group["lr"])
    learner = Learner(
        network,
        "classification",
        [rule(0.1, True)],
        lambda _: torch.optim.SGD(make_groups(network)),
    )
    torch.testing.assert_close(fit_learner(learner), expected.state_dict())


@pytest.mark.parametrize("rule", [WeightDecay, ProximalL1])
def test_innermost_lr_factor_equals_explicit_groups(network, rule):
    explicit = deepcopy(network)
    parts = "classification", [rule(0.1, True)]
    expected = Learner(explicit, *parts, lambda _: torch.optim.SGD(make_groups(explicit)))
    network.lr_factor, network[2].lr_factor = 0.1, 2
    torch.testing.assert_close(fit_learner(Learner(network, *parts)), fit_learner(expected))


def test_lr_factor_omits_frozen_parameters(network):
    network[0].requires_grad_(False)
    network.lr_factor, network[2].lr_factor = 0.1, 1
    learner = Learner(network, "classification")
    (group,) = learner.make_optimizer(learner.parameters()).param_groups
    assert (group["lr"], set(group["params"])) == (0.1, set(network[2].parameters()))


class TwoOptimizers(Learner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.make_optimizer(self.network[index].parameters()) for index in (0, 2)]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()


@pytest.mark.parametrize("rule", [L2, WeightDecay, ProximalL1, MaxNorm, SpectralNorm, Lookahead])
def test_two_optimizers_apply_rule_once_per_step(network, rule):
    one, two = (
        cls(deepcopy(network), "classification", [rule(0.3)]) for cls in (Learner, TwoOptimizers)
    )
    torch.testing.assert_close(fit_learner(two), fit_learner(one))


def test_optimizer_keeps_defaults_of_unset_options(tiny, tmp_path):
    def get_defaults(target, *overrides):
        options = [option for option in tiny if not option.startswith("lr=")]
        (job,) = plan_jobs(tmp_path, [*options, f"optimizer._target_={target}", *overrides])
        return build_optimizer_factory(job.config)([torch.zeros(2, 2, requires_grad=True)]).defaults

    assert get_defaults("torch.optim.Muon")["momentum"] == 0.95
    assert get_defaults("torch.optim.Muon", "momentum=0")["momentum"] == 0
    assert get_defaults("torch.optim.Adadelta")["lr"] == 1
    assert get_defaults("torch.optim.NAdam", "beta2=0.9")["betas"] == (0.9, 0.9)


def compute_paper_objective(network, methods):
    """R-Drop's passes agree here, as there is no dropout: it must then change nothing."""

    def compute_loss(parameters):
        def compute_data_term(x):
            outputs = torch.func.functional_call(network, parameters, x)
            return cross_entropy(outputs, Y, label_smoothing=0.2 * ("label_smoothing" in methods))

        if "fgsm" not in methods:
            return compute_data_term(X)
        x = X.clone().requires_grad_()
        direction = torch.autograd.grad(compute_data_term(x), x)[0].sign()
        return (compute_data_term(X) + compute_data_term(X + 0.3 * direction)) / 2

    parameters = dict(network.named_parameters())
    if "sam" in methods:
        gradients = torch.autograd.grad(compute_loss(parameters), [*parameters.values()])
        norm = torch.cat([g.flatten() for g in gradients]).norm()
        pairs = zip(parameters.items(), gradients, strict=True)
        parameters = {name: w + 0.5 * g / norm for (name, w), g in pairs}
    return compute_loss(parameters)


METHODS = {
    "label_smoothing": (LabelSmoothing, 0.2),
    "fgsm": (FGSM, 0.3),
    "r_drop": (RDrop, 1),
    "sam": (SAM, 0.5),
}


def compute_gradients(network, methods):
    learner = Learner(network, "classification", {k: METHODS[k][0](METHODS[k][1]) for k in methods})
    learner.required_callbacks[0].setup(None, learner, "fit")
    return torch.autograd.grad(learner.training_step((X, Y), 0), [*network.parameters()])


@pytest.mark.parametrize(
    "methods", [*itertools.combinations(METHODS, 2), tuple(METHODS)], ids="+".join
)
def test_combined_data_terms_match_published_gradient(network, methods):
    expected = torch.autograd.grad(
        compute_paper_objective(network, methods), [*network.parameters()]
    )
    torch.testing.assert_close(compute_gradients(network, methods), expected)


def test_sam_evaluates_r_drop_objective_at_perturbed_weights(network):
    network.insert(2, nn.Dropout(0.5))

    def compute_r_drop(parameters):
        one, other = (
            torch.func.functional_call(network, parameters, X).log_softmax(1) for _ in "ab"
        )
        divergence = sum(
            kl_div(a, b, reduction="batchmean", log_target=True)
            for a, b in ((one, other), (other, one))
        )
        return (cross_entropy(one, Y) + cross_entropy(other, Y) + divergence) / 2

    torch.manual_seed(1)
    parameters = dict(network.named_parameters())
    gradients = torch.autograd.grad(compute_r_drop(parameters), [*parameters.values()])
    norm = torch.cat([g.flatten() for g in gradients]).norm()
    perturbed = {
        k: w + 0.5 * g / norm for (k, w), g in zip(parameters.items(), gradients, strict=True)
    }
    expected = torch.autograd.grad(compute_r_drop(perturbed), [*parameters.values()])
    torch.manual_seed(1)
    torch.testing.assert_close(compute_gradients(network, ["r_drop", "sam"]), expected)


@pytest.mark.parametrize("option", ["dropout", "input_dropout"])
def test_dropout_schedule_targets_same_layers_in_snapshot_ensemble(tiny, tmp_path, option):
    options = [*tiny, "dropout=0.3", "input_dropout=0.2", "snapshot_ensemble=2", "select=last"]
    disabled = train_run(tmp_path, *options, f"++schedule.{option}=[0,0]")
    stock.assert_same_weights(
        load_weights(disabled), load_weights(train_run(tmp_path, *options, f"{option}=0"))
    )
