"""Every regulariser, with a check against its formula. Listing one here puts it under test."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from scipy import stats
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as vision

from reglab.data.encoder import Encoder
from reglab.networks.introspection import Weights
from reglab.regularizers.penalty import Step
from reglab.tasks import make_task
from reglab.training import build, components

from stock import ReferenceLoop, assert_same_weights

IDENTITY_ENCODER = Encoder(mean=[0], std=[1], takes_bytes=False)


@dataclass
class RegularizerCase:
    options: str  # with {} for the strength
    strength: object
    check: object  # of the run's config and its trained weights
    zero: object = 0

    def format_overrides(self, strength):
        return self.options.format(strength).split()

    @property
    def enabled_overrides(self):
        return self.format_overrides(self.strength)


def make_training_check(**formula):
    return lambda config, trained: assert_same_weights(
        trained, ReferenceLoop(**formula).train_network(config)
    )


def compute_adversarial_loss(network, x, y):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(network(x), y), x)
    attacked = (x + 0.05 * gradient.sign()).detach()
    return (F.cross_entropy(network(x), y) + F.cross_entropy(network(attacked), y)) / 2


def check_ema(config, trained):
    loop = ReferenceLoop()
    loop.train_network(config)
    average = loop.steps[0]
    for state in loop.steps[1:]:
        average = [0.9 * old + 0.1 * new for old, new in zip(average, state, strict=True)]
    assert_same_weights(trained, average)


def check_swa(config, trained):
    loop = ReferenceLoop()
    loop.train_network(config)
    third, fourth = loop.steps[11], loop.steps[15]  # an epoch is four steps
    assert_same_weights(trained, [(a + b) / 2 for a, b in zip(third, fourth, strict=True)])


def make_dropout_check(layer, p):
    def check_dropout(config, trained):
        y = getattr(components.build_network(config, IDENTITY_ENCODER, [4], 2), layer)(
            torch.ones(40_000)
        )
        assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)
        assert stats.binomtest(int((y == 0).sum()), len(y), p).pvalue > 1e-3

    return check_dropout


def check_input_gradient(config, trained):
    network = components.build_network(config, IDENTITY_ENCODER, [5], 3)
    x = torch.randn(4, 5)
    jacobians = torch.stack([torch.autograd.functional.jacobian(network, row[None]) for row in x])
    inputs = x.repeat(5000, 1).requires_grad_()
    step = Step(network, Weights(network), inputs, None, network(inputs), None, None)
    value = build.build_penalties(config)["input_gradient"](step)
    assert value.item() == pytest.approx(0.5 * jacobians.square().sum().item() / 12, rel=0.01)


def build_augmentation(config):
    (step,) = build.build_augmentations(config).values()
    return step


def count_matches(config, x, candidates):
    """The count of each candidate among the outputs, which must all be candidates."""
    y = build_augmentation(config)(x.expand(2000, -1, -1, -1))
    counts = [int((y == candidate).flatten(1).all(1).sum()) for candidate in candidates]
    assert sum(counts) == 2000
    return counts


def make_flip_check(flip):
    def check_flip(config, trained):
        x = torch.rand(3, 5, 6)
        assert stats.binomtest(count_matches(config, x, [flip(x), x])[0], 2000, 0.3).pvalue > 1e-3

    return check_flip


def check_crop(config, trained):
    x = torch.rand(3, 5, 6)
    crops = [vision.crop(vision.pad(x, [1]), i, j, 5, 6) for i in range(3) for j in range(3)]
    assert stats.chisquare(count_matches(config, x, crops)).pvalue > 1e-3


def check_rotation(config, trained):
    ramp = torch.linspace(-1, 1, 21).expand(1, 15, 21)  # the angle can be read off its slope
    rotated = build_augmentation(config)(ramp.expand(300, -1, -1, -1))
    centre = rotated[:, 0, 7, 10]
    angles = torch.atan2(rotated[:, 0, 6, 10] - centre, rotated[:, 0, 7, 11] - centre).rad2deg()
    assert stats.kstest(angles, stats.uniform(-30, 60).cdf).pvalue > 1e-3
    for image, angle in zip(rotated[:5], angles.tolist(), strict=False):
        expected = vision.rotate(ramp, angle, vision.InterpolationMode.BILINEAR)
        torch.testing.assert_close(image, expected, rtol=0, atol=1e-3)


def check_noise(config, trained):
    noise = build_augmentation(config)(torch.ones(500, 20)) - 1
    assert stats.kstest(noise.flatten(), stats.norm(0, 0.3).cdf).pvalue > 1e-3


def is_rectangle(mask):
    return torch.equal(mask, mask.any(0, keepdim=True) & mask.any(1, keepdim=True))


def check_cutout(config, trained):
    holes = build_augmentation(config)(torch.ones(4000, 2, 8, 8)) == 0
    assert torch.equal(holes[:, 0], holes[:, 1])
    assert all(is_rectangle(hole) for hole in holes[:100, 0])
    assert holes[:, 0].sum((1, 2)).max() == 16
    assert holes.float().mean() == pytest.approx((7 / 16) ** 2, rel=0.03)  # edges cut the box


def mix_pairs(config):
    """Alternating images of all 0 and all 1, labelled by their value."""
    values = (torch.arange(4000) % 2).float()
    x, y = build_augmentation(config)(values.view(-1, 1, 1, 1).repeat(1, 1, 8, 8), values[:, None])
    torch.testing.assert_close(x.flatten(1).mean(1), y[:, 0])
    return x[::2, 0]


def check_mixup(config, trained):
    x = mix_pairs(config)
    assert torch.equal(x, x[:, :1, :1].expand_as(x))
    shares = x[x[:, 0, 0] > 0, 0, 0]
    assert stats.binomtest(len(shares), len(x), 0.5).pvalue > 1e-3
    assert stats.kstest(shares, stats.beta(1, 1).cdf).pvalue > 1e-3


def check_swap_noise(config, trained):
    x = torch.arange(4000.0).view(1000, 4)
    swapped = build_augmentation(config)(x)
    assert torch.equal(swapped % 4, x % 4)
    assert stats.binomtest(int((swapped != x).sum()), x.numel(), 0.2).pvalue > 1e-3


def check_cutmix(config, trained):
    x = mix_pairs(config)
    assert x.unique().tolist() == [0, 1]
    assert all(is_rectangle(image == 1) for image in x[:100])
    # A side of s = √u covers s − s²/4 of a row on average, and E[(s − s²/4)²] = 77/240.
    assert x.mean() == pytest.approx(0.5 * 77 / 240, rel=0.08)


def check_gaussian_dropout(config, trained):
    noise = components.build_network(config, IDENTITY_ENCODER, [4], 2).gaussian_dropout2(
        torch.ones(10_000)
    )
    assert stats.kstest(noise, stats.norm(1, 0.5).cdf).pvalue > 1e-3


@torch.no_grad()
def check_dropconnect(config, trained):
    layer = components.build_network(config, IDENTITY_ENCODER, [500], 2).hidden1
    ratios = (layer(torch.eye(500)) - layer.bias).T / layer.weight
    is_dropped = ratios.abs() < 0.1
    assert ratios[~is_dropped].median() == pytest.approx(1 / 0.7, rel=1e-3)
    assert stats.binomtest(int(is_dropped.sum()), ratios.numel(), 0.3).pvalue > 1e-3


@torch.no_grad()
def check_stochastic_depth(config, trained):
    network, x = components.build_network(config, IDENTITY_ENCODER, [4], 2), torch.randn(1, 4)
    first = network.hidden1(x).relu()
    outputs = network(x.expand(2000, -1))
    candidates = [
        network.output(first + kept * network.hidden2(first).relu()) for kept in (0, 1 / 0.75)
    ]
    counts = [int(torch.isclose(outputs, item, atol=1e-6).all(1).sum()) for item in candidates]
    assert sum(counts) == 2000
    assert stats.binomtest(counts[0], 2000, 0.25).pvalue > 1e-3


def check_r_drop(config, trained):
    penalty, y = build.build_penalties(config)["r_drop"], torch.tensor([0, 2, 1, 1])
    penalty.setup(SimpleNamespace(task=make_task("classification", 3, "abc")))
    first, second = torch.randn(2, 4, 3)
    loss = F.cross_entropy(first, y)
    step = Step(torch.nn.Identity(), None, second, y, first, loss, F.cross_entropy)
    one, other = (Categorical(logits=item) for item in (first, second))
    both = (kl_divergence(one, other) + kl_divergence(other, one)).mean() / 2
    expected = (loss + F.cross_entropy(second, y)) / 2 + 0.7 * both
    assert (loss + penalty(step)).item() == pytest.approx(expected.item())


def compute_sam_loss(network, x, y):
    """As in the paper: the gradient at the perturbed weights, applied to the original ones."""
    start = [p.detach().clone() for p in network.parameters()]
    uphill = torch.autograd.grad(F.cross_entropy(network(x), y), list(network.parameters()))
    length = torch.cat([g.flatten() for g in uphill]).norm()
    for p, g in zip(network.parameters(), uphill, strict=True):
        p.data = p.data + 0.3 * g / length
    there = torch.autograd.grad(F.cross_entropy(network(x), y), list(network.parameters()))
    for p, w in zip(network.parameters(), start, strict=True):
        p.data = w
    return sum((p * g).sum() for p, g in zip(network.parameters(), there, strict=True))


def compute_activation_loss(network, x, y):
    squares = [network[:end](x).square().mean() for end in (3, 5)]
    return F.cross_entropy(network(x), y) + 0.5 * sum(squares)


def check_spectral_norm(config, trained):
    def clip_spectral_norm(w):
        return w * min(0.8 / torch.linalg.matrix_norm(w, 2).item(), 1)

    assert_same_weights(
        trained, ReferenceLoop(after_step=clip_spectral_norm).train_network(config), 5e-3
    )


def build_lookahead_optimizer(parameters):
    optimizer, steps = torch.optim.SGD(parameters := list(parameters), lr=0.1), []
    slow = [p.detach().clone() for p in parameters]

    def synchronize_weights(*_):
        steps.append(1)
        for fast, w in zip(parameters, slow, strict=True) if len(steps) % 5 == 0 else ():
            w += 0.7 * (fast.data - w)
            fast.data = w.clone()

    optimizer.register_step_post_hook(synchronize_weights)
    return optimizer


def check_snapshot_ensemble(config, trained):
    loop = ReferenceLoop(
        scheduler=lambda o: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, 8)
    )
    last = loop.train_network(config)
    assert_same_weights(
        {k: w for k, w in trained.items() if "taken" not in k}, [*last, *loop.steps[7]]
    )


def check_l2_sp(config, trained):
    starts = []

    def compute_penalty(weights):
        if not starts:  # the first step, at the initial weights
            starts.extend([*(w.detach().clone() for w in weights[:-1]), 0])
        return 0.2 * sum(((w - w0) ** 2).sum() for w, w0 in zip(weights, starts, strict=True))

    make_training_check(penalty=compute_penalty)(config, trained)


def make_sum_penalty(function):
    return lambda weights: sum(function(w).sum() for w in weights)


def build_momentum_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


DETERMINISTIC_CASES = {
    "l1": RegularizerCase(
        "l1={}", 0.003, make_training_check(penalty=make_sum_penalty(lambda w: 0.003 * w.abs()))
    ),
    "l2": RegularizerCase(
        "l2={}", 0.01, make_training_check(penalty=make_sum_penalty(lambda w: 0.01 * w**2))
    ),
    "l2_sp": RegularizerCase("l2_sp={}", 0.2, check_l2_sp),
    "l1_proximal": RegularizerCase(
        "l1_proximal=true l1={}",
        0.02,
        make_training_check(after_step=lambda w: F.softshrink(w, 0.002)),
    ),
    "weight_decay": RegularizerCase(
        "momentum=0.5 weight_decay={}",
        0.1,
        make_training_check(optimizer=build_momentum_optimizer, before_step=lambda w: 0.99 * w),
    ),
    "group_lasso": RegularizerCase(
        "group_lasso={}",
        0.01,
        make_training_check(
            penalty=lambda weights: make_sum_penalty(lambda w: 0.01 * w.norm(dim=1))(weights[:2])
        ),
    ),
    "max_norm": RegularizerCase(
        "max_norm={}", 0.58, make_training_check(after_step=lambda w: w.renorm(2, 0, 0.58))
    ),
    "label_smoothing": RegularizerCase(
        "label_smoothing={}",
        0.2,
        make_training_check(loss=lambda net, x, y: F.cross_entropy(net(x), y, label_smoothing=0.2)),
    ),
    "fgsm": RegularizerCase("fgsm={}", 0.05, make_training_check(loss=compute_adversarial_loss)),
    "batch_norm": RegularizerCase(
        "batch_norm={}",
        True,
        make_training_check(min_batch_size=2, layers={"batch_norm": True}),
        zero=False,
    ),
    "layer_norm": RegularizerCase(
        "layer_norm={}", True, make_training_check(layers={"layer_norm": True}), zero=False
    ),
    "skip": RegularizerCase(
        "hidden=[12,12] skip={}", True, make_training_check(layers={"skip": True}), zero=False
    ),
    "activation_penalty": RegularizerCase(
        "activation_penalty={}", 0.5, make_training_check(loss=compute_activation_loss)
    ),
    "spectral_norm": RegularizerCase("spectral_norm={}", 0.8, check_spectral_norm),
    "lookahead": RegularizerCase(
        "lookahead={}", 0.3, make_training_check(optimizer=build_lookahead_optimizer)
    ),
    "snapshot_ensemble": RegularizerCase("snapshot_ensemble={}", 2, check_snapshot_ensemble),
    "ema": RegularizerCase("ema={}", 0.9, check_ema),
    "swa": RegularizerCase("swa={}", 0.5, check_swa),
}
STOCHASTIC_CASES = {
    "dropout": RegularizerCase("dropout={}", 0.3, make_dropout_check("dropout2", 0.3)),
    "torch_dropout": RegularizerCase(
        "dropout_layer=torch dropout={}", 0.3, make_dropout_check("dropout1", 0.3)
    ),
    "input_dropout": RegularizerCase(
        "input_dropout={}", 0.2, make_dropout_check("input_dropout", 0.2)
    ),
    "gaussian_dropout": RegularizerCase("gaussian_dropout={}", 0.2, check_gaussian_dropout),
    "dropconnect": RegularizerCase("dropconnect={}", 0.3, check_dropconnect),
    "stochastic_depth": RegularizerCase(
        "hidden=[12,12] stochastic_depth={}", 0.25, check_stochastic_depth
    ),
    "r_drop": RegularizerCase("dropout=0.3 r_drop={}", 0.7, check_r_drop),
    "sam": RegularizerCase(
        "sam={}", 0.3, make_training_check(loss=compute_sam_loss)
    ),  # each rank has its own perturbation
    "input_gradient": RegularizerCase("input_gradient={}", 0.5, check_input_gradient),
    "input_noise": RegularizerCase("input_noise={}", 0.3, check_noise),
    "noise": RegularizerCase("augment=noise augment.noise.std={}", 0.3, check_noise),
    "swap_noise": RegularizerCase("swap_noise={}", 0.2, check_swap_noise),
    "cutout": RegularizerCase("cutout={}", 0.5, check_cutout),
    "mixup": RegularizerCase("mixup={}", 0.5, check_mixup),
    "cutmix": RegularizerCase("cutmix={}", 0.5, check_cutmix),
    "crop": RegularizerCase("augment=crop augment.crop.padding={}", 1, check_crop),
    "rotation": RegularizerCase("augment=rotation augment.rotation.degrees={}", 30, check_rotation),
    "hflip": RegularizerCase(
        "augment=hflip augment.hflip.p={}", 0.3, make_flip_check(vision.horizontal_flip)
    ),
    "vflip": RegularizerCase(
        "augment=vflip augment.vflip.p={}", 0.3, make_flip_check(vision.vertical_flip)
    ),
}
REGULARIZER_CASES = DETERMINISTIC_CASES | STOCHASTIC_CASES
