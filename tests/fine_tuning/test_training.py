"""Fine-tuning against a plain PyTorch loop, and the options that configure it."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as vision

import reglab
from reglab.errors import Refusal
from reglab.networks import libraries
from reglab.seeds import derive_mask_seed
from reglab.training import build

import stock
from harness import interrupt_at_epoch, load_weights, plan_jobs, read_config, run_sweep, train_run


def preprocess(x, model, size=40):
    config = timm.data.resolve_model_data_config(model)
    x = vision.resize(
        x.expand(-1, 3, -1, -1), [size, size], InterpolationMode(config["interpolation"])
    )
    return vision.normalize(x, config["mean"], config["std"])


def load_model_weights(run):
    weights = load_weights(run).items()
    return {k.removeprefix("network.model."): w for k, w in weights if ".model." in k}


def train_plain_loop(config, file, frozen=(), factor=1.0, l2_sp=0.0, **arguments):
    """Only the batches, the head's initial weights and the seeds are reglab's."""
    data = stock.build_data_module(config)
    learner = build.build_learner(config, data.task, data.splits.encoder, data.splits.train)
    model = timm.create_model("test_resnet", num_classes=3, **arguments)
    head = learner.network.model.fc.state_dict(prefix="fc.")
    model.load_state_dict(torch.load(file) | head)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False).eval()
    backbone = [w for name, w in model.named_parameters() if name not in head and w.requires_grad]
    starts = [(w, w.detach().clone()) for w in backbone if w.ndim > 1] + [(model.fc.weight, 0)]
    groups = [{"params": model.fc.parameters()}, {"params": backbone, "lr": 0.01 * factor}]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    batches = data.train_dataloader()
    batches.min_batch_size = 2
    for epoch in range(config.epochs):
        batches.get_epoch = lambda epoch=epoch: epoch
        torch.manual_seed(derive_mask_seed(config.seed, epoch))
        for x, y in batches:
            optimizer.zero_grad()
            penalty = l2_sp * sum(((w - start) ** 2).sum() for w, start in starts)
            (F.cross_entropy(model(preprocess(x, model)), y) + penalty).backward()
            optimizer.step()
    return model.state_dict()


STEM = ("conv1", "bn1")
BACKBONE = (*STEM, "layer1", "layer2", "layer3", "layer4")


@pytest.mark.parametrize(
    ("overrides", "arguments"),
    [
        ("", {}),
        ("backbone_lr_factor=0.1 l2_sp=0.5", {"factor": 0.1, "l2_sp": 0.5}),
        ("freeze=layer1", {"frozen": (*STEM, "layer1")}),
        ("freeze=true dropout=0.3", {"frozen": BACKBONE, "drop_rate": 0.3}),
        ("dropout=0.2 stochastic_depth=0.4", {"drop_rate": 0.2, "drop_path_rate": 0.4}),
    ],
)
def test_weights_match_a_plain_loop(options, timm_weights, tmp_path, overrides, arguments):
    training = [
        "optimizer=sgd",
        "scheduler=constant",
        "lr=0.01",
        "data.normalize=false",
        *overrides.split(),
    ]
    run = train_run(tmp_path / "out", *options, *training)
    expected = train_plain_loop(read_config(run), timm_weights, **arguments)
    stock.assert_same_weights(load_model_weights(run), expected, tolerance=1e-4)


@pytest.mark.parametrize("freeze", ["true", "layer2"])
def test_regularizers_leave_frozen_layers_alone(options, timm_weights, tmp_path, freeze):
    regularizers = ["weight_decay=1", "l1=0.01", "l2_sp=0.1", "max_norm=0.1", "ema=0.5", "mixup=1"]
    run = train_run(tmp_path / "out", *options, f"freeze={freeze}", *regularizers)
    initial, trained = torch.load(timm_weights), load_model_weights(run)
    changed = {k.split(".")[0] for k, w in trained.items() if not torch.equal(w, initial[k])}
    assert changed == ({"fc"} if freeze == "true" else {"layer3", "layer4", "fc"})


@pytest.mark.parametrize(
    "overrides", ["l2_sp=0.5 backbone_lr_factor=0.3", "freeze=true dropout=0.3"]
)
def test_resume_is_exact(options, tmp_path, overrides):
    options = [*options, *overrides.split()]
    expected = train_run(tmp_path / "whole", *options)
    assert interrupt_at_epoch(3, tmp_path / "out", *options).read_result().epochs_run == 2
    resumed = train_run(tmp_path / "out", *options)
    assert resumed.history.read_text() == expected.history.read_text()
    stock.assert_same_weights(load_weights(resumed), load_weights(expected), tolerance=0)


@pytest.mark.parametrize("normalize", ["false", "true", "symmetric"])
@pytest.mark.parametrize(("channels", "white"), [(3, None), (1, None), (3, 1), (1, 255)])
def test_model_gets_the_inputs_that_its_weights_expect(
    options, tmp_path, normalize, channels, white
):
    pixels = np.random.default_rng(0).integers(256, size=(60, channels, 9, 9), dtype=np.uint8)
    x = pixels if white is None else (pixels * (white / 255)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(60) % 3)
    data = [f"data.root='{tmp_path}/data.npz'", f"data.normalize={normalize}", "epochs=1"]
    model = reglab.load_model(train_run(tmp_path / "out", *options, *data).path)
    inputs = []
    model.network.model.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    model.predict(x)
    expected = preprocess(torch.tensor(pixels) / 255, model.network.model)
    torch.testing.assert_close(torch.cat(inputs), expected, atol=1e-4, rtol=0)
    assert max(map(len, inputs)) == 16  # the batch size


def test_normalized_floats_need_model_normalize_false(options, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3, 40, 40)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(60) % 3)
    options = [*options, f"data.root='{tmp_path}/data.npz'", "data.normalize=false", "epochs=1"]
    with pytest.raises(Refusal, match=r"set model\.normalize=false"):
        train_run(tmp_path / "out", *options)
    model = reglab.load_model(train_run(tmp_path / "out", *options, "model.normalize=false").path)
    torch.testing.assert_close(model(torch.tensor(x)), model.network.model(torch.tensor(x)))


@pytest.mark.parametrize(
    ("side", "overrides", "expected"),
    [
        (200, "model=timm model.model_name=test_resnet", 160),
        (200, "model=timm model.model_name=test_resnet model.input_size=[40,48]", [40, 48]),
        (50, "model=timm model.model_name=test_resnet", 50),
        (200, "model=timm model.model_name=test_resnet data.size=32", 32),
        (200, "model=cnn", 32),
    ],
)
def test_image_size_follows_the_weights(tmp_path, side, overrides, expected):
    generator = np.random.default_rng(0)
    for index in range(14):
        (directory := tmp_path / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(256, size=(side, side + 9, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    data = ["data=image_folder", f"data.root='{tmp_path}/images'"]
    (job,) = plan_jobs(tmp_path / "out", [*data, *overrides.split()])
    assert job.config.data.arguments["size"] == expected


def test_memory_estimate_covers_the_tensors_that_autograd_saves(images, tmp_path):
    full, frozen = plan_jobs(
        tmp_path, *([*images, "model=timm", f"freeze={x}"] for x in (False, True))
    )
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        outputs = timm.create_model("resnet18")(torch.zeros(16, 3, 224, 224))
    assert outputs.requires_grad
    assert sum(storages.values()) < full.memory_bytes < 4 * sum(storages.values())
    assert frozen.memory_bytes < full.memory_bytes / 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.model_name=resnet81", "not in timm's registry: did you mean resnet"),
        ("model.model_name=hf-hub:someone/model", "name the architecture"),
        ("model.input_size=0.5", r"model\.input_size=0\.5"),
        ("freeze=layer9", "freeze=layer9: give true, false or a layer, such as conv1"),
        ("freeze=true backbone_lr_factor=0.1", "backbone_lr_factor has no effect"),
        ("freeze=true group_lasso=0.1", "group_lasso has no effect"),
        ("backbone_lr_factor=0", "above 0"),
        ("dropout=[0.1,0.2]", "takes a single rate"),
        ("input_dropout=0.1", "takes no such argument"),
        (
            "+augment.n={_target_:torchvision.transforms.v2.Normalize,mean:[0.5],std:[0.2]}",
            "would both normalise",
        ),
        ("data.normalize=whiten", "normalises pixels as its weights expect"),
        ("model.model_name=test_efficientnet model.pretrained=false devices=2", "would drop"),
    ],
)
def test_invalid_option_is_refused(options, tmp_path, overrides, message):
    with pytest.raises(Refusal, match=message):
        train_run(tmp_path / "out", *options, *overrides.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("freeze=true", "freeze needs a pretrained model"),
        ("model=timm model.pretrained=false data=toy", "needs images"),
    ],
)
def test_unsuitable_model_or_data_is_refused(tmp_path, overrides, message):
    with pytest.raises(Refusal, match=message):
        train_run(tmp_path / "out", *overrides.split())


def test_missing_timm_is_named(monkeypatch):
    monkeypatch.setattr(libraries, "find_spec", lambda name: None)
    with pytest.raises(Refusal, match=r"reglab\[timm\]: pip install timm"):
        libraries.TimmModel("resnet18", 3)


def test_any_network_can_be_frozen(images, tmp_path):
    options = [*images, "model=cnn", "hidden=[4]", "batch_norm=true", "freeze=true", "select=last"]
    first, later = (
        load_weights(train_run(tmp_path / "out", *options, f"epochs={n}")) for n in "12"
    )
    changed = [name for name in first if not torch.equal(first[name], later[name])]
    assert changed == ["network.head.output.weight", "network.head.output.bias"]


def test_keep_last_false_deletes_only_the_checkpoints_of_finished_runs(tiny, tmp_path):
    interrupted = interrupt_at_epoch(3, tmp_path, *tiny, "keep_last=false")
    assert interrupted.last.exists()
    (earlier,) = run_sweep(tmp_path, [*tiny, "seed=1"])
    jobs = [[*tiny, "keep_last=false", f"seed={seed}"] for seed in range(3)]
    runs = run_sweep(tmp_path, *jobs)
    assert runs[:2] == [interrupted, earlier]
    assert [(run.last.exists(), run.best.exists()) for run in runs] == [(False, True)] * 3
    assert all(job.is_done() for job in plan_jobs(tmp_path, *jobs))
    assert train_run(tmp_path, *tiny, "epochs=5").read_result().epochs_run == 5
