"""torchvision's transforms as augmentations, against torchvision itself."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import v2

import reglab
from reglab import Augmentation, DataModule, Refusal, Samples, Source
from reglab.data.preprocessing import Normalize, Preprocessing, to_float
from reglab.inference.exporting import export_onnx
from reglab.regularizers.mixing import CutMix, Mixup, sample_symmetric_beta
from reglab.seeds import use_seed

from harness import interrupt_at_epoch, load_weights, plan_jobs, run_sweep, train_run, train_stack

IMAGES = np.random.default_rng(0).integers(256, size=(60, 3, 16, 16), dtype=np.uint8)
LABELS = np.arange(60) % 3
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def build_data(*augment, x=IMAGES, **options):
    return DataModule(Source(Samples(x, LABELS)), 64, augment, **options)


def apply_augmentations(augment, x, y):
    with use_seed(0):
        return Preprocessing(Normalize(0, 1), augment, 3)(x, y)


def get_first_batch(loader):
    return next(iter(loader))


ARGUMENTS = {
    "CenterCrop": [12], "ColorJitter": [0.2], "Compose": [[v2.Identity()]], "FiveCrop": [8],
    "GaussianBlur": [3], "JPEG": [(5, 50)], "Lambda": [torch.sqrt], "Normalize": [MEAN, STD],
    "LinearTransformation": [torch.eye(768), torch.zeros(768)], "Pad": [2], "TenCrop": [8],
    "RandomAdjustSharpness": [2], "RandomAffine": [10], "RandomApply": [[v2.JPEG(5)]],
    "RandomChoice": [[v2.MixUp(), v2.CutMix()]], "RandomCrop": [12], "RandomPosterize": [2],
    "RandomOrder": [[v2.RandomCrop(12), v2.JPEG(5)]], "RandomResize": [8, 24], "Resize": [20],
    "RandomResizedCrop": [12], "RandomRotation": [10], "RandomShortestSize": [[8, 24]],
    "RandomSolarize": [128], "ScaleJitter": [(16, 16), (0.5, 2)], "ToDtype": [torch.uint8, True],
    "ConvertBoundingBoxFormat": ["XYXY"], "SetClampingMode": ["soft"],
    "UniformTemporalSubsample": [2], "ElasticTransform": [10.0, 1.0],
}  # fmt: skip
VARYING_SIZE = ["RandomResize", "RandomShortestSize", "RandomZoomOut", "ScaleJitter"]
UNSUPPORTED = {
    **dict.fromkeys(VARYING_SIZE, "different shapes.*Compose"),
    **dict.fromkeys(["FiveCrop", "TenCrop"], "one image, not a tuple"),
    **dict.fromkeys(["RandomIoUCrop", "SanitizeBoundingBoxes"], "(?i)bounding ?box|labels"),
    "SanitizeKeyPoints": "(?i)keypoints",
    "UniformTemporalSubsample": "index",
    "LinearTransformation": "data.normalize=whiten",
}
PUBLIC_NAMES = [
    name
    for name, cls in vars(v2).items()
    if isinstance(cls, type) and issubclass(cls, v2.Transform) and cls is not v2.Transform
]


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_each_public_transform_works_or_fails_at_set_up(name):
    transform = getattr(v2, name)(*ARGUMENTS.get(name, ()))
    if name in UNSUPPORTED:
        with pytest.raises((ValueError, TypeError, IndexError), match=UNSUPPORTED[name]):
            build_data(transform)
        if name not in VARYING_SIZE:
            return
        transform = v2.Compose([transform, v2.RandomCrop(12, pad_if_needed=True)])
    data = build_data(transform)
    train, val = get_first_batch(data.train_dataloader()), get_first_batch(data.val_dataloader())
    assert train.x.shape[1:] == val.x.shape[1:] == data.input_shape
    assert (type(train.x), train.x.dtype) == (torch.Tensor, torch.float32)
    assert train.x.abs().max() < 4


@pytest.mark.parametrize(
    "transform",
    [
        v2.JPEG((5, 95)),
        v2.RandomApply([v2.JPEG(5)]),
        v2.RandomSolarize(128),
        v2.RandomRotation(45, fill=(255, 128, 0)),
        v2.RandAugment(fill=128),
        v2.RandomErasing(value=200),
        v2.Compose([v2.RandomCrop(12, padding=2), v2.JPEG((5, 95)), v2.RandomHorizontalFlip()]),
    ],
)
def test_byte_transform_matches_torchvision_on_uint8(transform):
    x = torch.from_numpy(IMAGES)
    with use_seed(0):
        expected = torch.stack([transform(image) for image in x])
    actual, _ = apply_augmentations([transform], x, torch.from_numpy(LABELS))
    torch.testing.assert_close(actual, expected / 255)


def test_compose_draws_its_parameters_sample_by_sample():
    transform = v2.Compose([v2.RandomResizedCrop(16), v2.TrivialAugmentWide(), v2.RandomErasing()])
    x = to_float(torch.from_numpy(IMAGES))
    with use_seed(0):
        expected = torch.stack([transform(image) for image in x])
    assert torch.equal(apply_augmentations([transform], x, torch.from_numpy(LABELS))[0], expected)


@pytest.mark.parametrize(
    "transform",
    [v2.MixUp(alpha=0.4), v2.CutMix(num_classes=3), v2.RandomChoice([v2.MixUp(), v2.CutMix()])],
)
def test_mixed_targets_match_the_pixels_and_vary_by_sample(transform):
    y = torch.arange(300) % 3
    x = torch.eye(3)[y][:, :, None, None].repeat(1, 1, 16, 16)  # channel c is 1 in class c
    x, targets = apply_augmentations([v2.Compose([v2.RandomHorizontalFlip(), transform])], x, y)
    torch.testing.assert_close(x.mean((2, 3)), targets)
    own_fractions = targets[range(300), y]
    assert len(own_fractions.unique()) > 30
    if isinstance(transform, v2.MixUp):
        assert stats.kstest(own_fractions, stats.beta(0.4, 0.4).cdf).pvalue > 1e-3


class Subsample(Augmentation):
    def forward(self, x):
        return x[:, :, ::2, ::2]


@pytest.mark.parametrize(
    ("augment", "reference"),
    [
        ([v2.RandomResizedCrop(12)], [v2.Resize(12)]),
        ([v2.RandomResizedCrop((4, 8))], [v2.CenterCrop((8, 16)), v2.Resize((4, 8))]),
        ([v2.RandomCrop(12)], [v2.CenterCrop(12)]),
        ([v2.RandomCrop(18, 2, padding_mode="edge")], [v2.Pad(1, padding_mode="edge")]),
        ([v2.Resize(24), reglab.Flip(), v2.RandomCrop(20)], [v2.Resize(24), v2.CenterCrop(20)]),
        ([v1.Compose([v1.CenterCrop(8), v1.Resize(16)])], [v2.CenterCrop(8), v2.Resize(16)]),
        ([v2.Resize(9, 0)], [v2.Resize(9, v2.InterpolationMode.NEAREST)]),
        ([v2.Pad([1, 2], fill=255)], [v2.Pad([1, 2], fill=1)]),
        ([v2.Grayscale()], [v2.Grayscale()]),
        ([v2.Normalize(MEAN, STD), v2.RandomErasing()], [v2.Normalize(MEAN, STD)]),
        ([v2.RandomChoice([v2.RandomCrop(8), v2.CenterCrop(8)])], [v2.CenterCrop(8)]),
        ([Subsample()], [v2.Resize(8)]),
        ([v2.Pad(2), v2.RandomCrop(16), v2.RandomResizedCrop(16)], []),
        ([v2.RandomApply([v2.Grayscale(3)]), v2.RandomChoice([v2.Grayscale(3), v2.JPEG(5)])], []),
    ],
)
def test_evaluation_applies_the_deterministic_counterpart(augment, reference):
    data = build_data(*augment)
    expected = v2.Compose([v2.Identity(), *reference])(torch.from_numpy(data.splits.test.x) / 255)
    torch.testing.assert_close(get_first_batch(data.test_dataloader()).x, expected)
    assert bool(data.splits.encoder.image_steps) == bool(reference)


DETERMINISTIC_TRANSFORMS = st.one_of(
    st.builds(v2.Resize, st.integers(4, 24) | st.tuples(st.integers(4, 24), st.integers(4, 24))),
    st.builds(v2.CenterCrop, st.integers(4, 24)),
    st.builds(v2.Pad, st.integers(0, 3), st.sampled_from([0, 0.5, 1])),
    st.builds(v2.Grayscale, st.just(3)),
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(DETERMINISTIC_TRANSFORMS, min_size=1, max_size=4))
def test_deterministic_transforms_give_equal_training_and_evaluation_inputs(augment):
    data = build_data(*augment, normalize=True)
    training, evaluation = (data.build_batches(data.splits.val, 64, x) for x in (augment, ()))
    torch.testing.assert_close(get_first_batch(training).x, get_first_batch(evaluation).x)


@pytest.mark.parametrize(
    ("augment", "options", "message"),
    [
        ([v2.Normalize(MEAN, STD)], {"normalize": True}, "set data.normalize=false"),
        ([v2.Grayscale()], {"normalize": True}, "data.channels"),
        ([v2.RandomCrop(8)], {"normalize": "whiten"}, "data.size"),
        ([v2.Normalize(MEAN, STD), v2.JPEG(5)], {}, "before any Normalize"),
        ([v2.JPEG(5)], {"x": IMAGES / 50 - 2}, r"needs pixels in \[0, 1\]"),
        ([v2.ToDtype(torch.uint8)], {}, "needs scale: true"),
        ([lambda image: image[:1]], {}, "turns 3 channels into 1"),
    ],
)
def test_inconsistent_preprocessing_is_refused(augment, options, message):
    with pytest.raises(Refusal, match=message):
        build_data(*augment, **options)


def test_color_transform_warns_of_inputs_outside_the_unit_range():
    with pytest.warns(UserWarning, match=r"ColorJitter assumes pixels in \[0, 1\]"):
        build_data(v2.ColorJitter(0.2), x=IMAGES.astype(np.float32))


@pytest.fixture
def write_recipe(tmp_path, monkeypatch):
    """Write a `Compose` of (name, arguments) to conf/augment, and return a run's overrides."""

    def write_file(*transforms):
        target = "torchvision.transforms.v2."
        entries = [{"_target_": target + name, **arguments} for name, arguments in transforms]
        recipe = {"mine": {"_target_": f"{target}Compose", "transforms": entries}}
        (tmp_path / "conf/augment").mkdir(parents=True)
        (tmp_path / "conf/augment/mine.yaml").write_text(json.dumps(recipe))
        np.savez(tmp_path / "images.npz", x=IMAGES, y=LABELS)
        monkeypatch.chdir(tmp_path)
        data = ["data=arrays", "data.root=images.npz", "accelerator=cpu", "augment=mine"]
        return [*data, "hidden=[8]", "epochs=3", "batch_size=16", "lr=0.01", "data.normalize=false"]

    return write_file


def test_run_resumes_exactly_and_its_model_takes_stored_images(write_recipe, tmp_path):
    overrides = write_recipe(
        ("RandomResizedCrop", {"size": 12}),
        ("JPEG", {"quality": [20, 90]}),
        ("Normalize", {"mean": MEAN, "std": STD}),
        ("MixUp", {"alpha": 0.2}),
    )
    run = train_run(tmp_path / "whole", *overrides)
    interrupt_at_epoch(2, tmp_path / "resumed", *overrides)
    resumed = train_run(tmp_path / "resumed", *overrides)
    torch.testing.assert_close(
        load_weights(resumed, "last"), load_weights(run, "last"), rtol=0, atol=0
    )

    model, x = reglab.load_model(run.path), torch.from_numpy(IMAGES)
    expected = model.network(v2.Normalize(MEAN, STD)(v2.Resize(12)(x / 255)))
    torch.testing.assert_close(model(x), expected)
    pytest.importorskip("onnxscript")
    assert export_onnx(model, tmp_path / "model.onnx", uint8=True) < 1e-4


def test_preflight_names_the_option_that_fails(write_recipe, tmp_path):
    with pytest.raises(Refusal, match=r"augment.mine: .*num_classes"):
        train_run(tmp_path / "out", *write_recipe(("CutMix", {"num_classes": 10})))


@pytest.mark.parametrize("alpha", [0.2, 1, 8])
def test_mixup_weight_follows_the_beta_distribution(alpha):
    x = (torch.arange(4000) % 2).float()[:, None]
    with use_seed(0):
        mixed, targets = Mixup(1, alpha)(x, x)
    assert torch.equal(mixed, targets)
    assert stats.kstest(mixed[::2, 0], stats.beta(alpha, alpha).cdf).pvalue > 1e-3


def test_tiny_alpha_does_not_underflow():
    with use_seed(0):
        fractions = sample_symmetric_beta(1e-6, torch.empty(1000), torch.float32)
    assert ((fractions - 0.5).abs() > 0.49).all()
    assert fractions.mean() == pytest.approx(0.5, abs=0.06)


def test_cutmix_area_concentrates_with_a_large_alpha():
    y = (torch.arange(4000) % 2).float()[:, None]
    with use_seed(0):
        _, targets = CutMix(1, 1e4)(y[:, :, None, None].repeat(1, 1, 32, 32), y)
    side = 0.5**0.5  # a side s covers s − s²/4 of a row on average
    assert targets[::2].mean() == pytest.approx((side - side**2 / 4) ** 2, rel=0.03)


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_alpha_needs_its_regularizer_and_gives_one_baseline(name, tiny, tmp_path):
    with pytest.raises(Refusal, match=f"{name}_alpha=0.2 has no effect with {name}=0"):
        run_sweep(tmp_path, [*tiny, f"{name}_alpha=0.2"])
    grid = [[*tiny, f"{name}={p}", f"{name}_alpha={alpha}"] for p in (0, 1) for alpha in (0.2, 1)]
    jobs = plan_jobs(tmp_path, *grid)
    settings = [(getattr(job.config, name), getattr(job.config, f"{name}_alpha")) for job in jobs]
    assert settings == [(0, 1), (1, 0.2), (1, 1)]


def test_stack_members_keep_their_own_alpha(tiny, tmp_path):
    jobs = [[*tiny, "mixup=1", f"mixup_alpha={alpha}"] for alpha in (0.2, 4)]
    stacked = [load_weights(run, "last") for run in train_stack(tmp_path / "stack", *jobs)]
    alone = [load_weights(train_run(tmp_path / "alone", *job), "last") for job in jobs]
    torch.testing.assert_close(stacked, alone, rtol=1e-3, atol=1e-4)
    assert not all(map(torch.allclose, alone[0].values(), alone[1].values()))
