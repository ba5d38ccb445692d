from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torchvision import models

from reglab.seeds import use_seed


@pytest.fixture(autouse=True)
def isolate_caches(tmp_path, monkeypatch):
    """Empty caches for features and for torchvision's weights, which must never be downloaded."""

    def fail_download(url, *_, **__):
        pytest.fail(f"tried to download {url}")

    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)


def randomize_statistics(model):
    """Give batch norm the non-trivial state that it has after pretraining."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
            layer.weight.data.uniform_(0.5, 1.5)
    return model


@pytest.fixture(scope="session")
def timm_weights(tmp_path_factory):
    """A file of weights for timm's `test_resnet`."""
    file = tmp_path_factory.mktemp("timm") / "weights.pth"
    with use_seed(0):
        torch.save(randomize_statistics(timm.create_model("test_resnet")).state_dict(), file)
    return file


@pytest.fixture
def install_weights():
    """Puts weights for a torchvision model into `TORCH_HOME`, and returns their file."""

    def install_weights(name):
        url = models.get_model_weights(name).DEFAULT.url
        file = Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
        file.parent.mkdir(parents=True, exist_ok=True)
        with use_seed(0):
            torch.save(randomize_statistics(models.get_model(name)).state_dict(), file)
        return file

    return install_weights


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Overrides for a few 12×12 colour images in three classes."""
    generator, y = np.random.default_rng(0), np.arange(120) % 3
    x = generator.integers(128, size=(3, 3, 1, 1))[y] + generator.integers(
        128, size=(120, 3, 12, 12)
    )
    file = tmp_path_factory.mktemp("data") / "images.npz"
    np.savez(file, x=x.astype(np.uint8), y=y)
    sizes = ["data.train_size=33", "data.val_size=12", "data.test_size=12", "batch_size=16"]
    return ["data=arrays", f"data.root='{file}'", "accelerator=cpu", "logger=none", *sizes]


@pytest.fixture(scope="session")
def options(images, timm_weights):
    """Overrides that fine-tune `test_resnet` on `images`."""
    model = ["model=timm", "model.model_name=test_resnet", "model.input_size=40"]
    weights = f"+model.pretrained_cfg_overlay.file='{timm_weights}'"
    return [*images, *model, weights, "epochs=3", "select=last"]
