"""The models of timm and torchvision, and using one after training."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision import models, ops

import reglab
from reglab.errors import Refusal
from reglab.inference.exporting import export_onnx
from reglab.networks.libraries import TimmModel, TorchvisionModel

from harness import load_weights, open_onnx, train_run

OFFLINE_SCRIPT = """
import sys
from reglab.cli import evaluate, export, predict
run, data = sys.argv[1:]
sys.exit(evaluate.main([run]) or predict.main([run, data]) or export.main([run]))
"""


@pytest.mark.filterwarnings("ignore:The default weight initialization")
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "squeezenet1_1", "googlenet"])
def test_torchvision_model_matches_stock_up_to_its_head(install_weights, name):
    install_weights(name)
    network = TorchvisionModel(name, 3).eval()
    weights, expected = models.get_model_weights(name).DEFAULT, []
    stock_model, transform = models.get_model(name, weights=weights).eval(), weights.transforms()
    head = stock_model.classifier[1] if "squeeze" in name else stock_model.fc
    head.register_forward_pre_hook(lambda _, inputs: expected.extend(inputs))
    x = torch.rand(2, 3, 224, 224)
    stock_model(
        (x - torch.tensor(transform.mean)[:, None, None])
        / torch.tensor(transform.std)[:, None, None]
    )
    torch.testing.assert_close(network.extract_features(x), expected[0].flatten(1))

    rebuilt = TorchvisionModel(name, 3, load_weights=False).eval()
    rebuilt.load_state_dict(network.state_dict())
    assert torch.equal(rebuilt(x), network(x))
    assert network.train()(x).shape == (2, 3)


def test_rates_equal_those_of_torchvisions_arguments():
    def get_rates(model, layer_class):
        return [layer.p for layer in model.modules() if isinstance(layer, layer_class)]

    with torch.device("meta"):
        for rate in (0, 0.3):
            actual = TorchvisionModel("convnext_tiny", 3, None, stochastic_depth=rate)
            expected = get_rates(
                models.convnext_tiny(stochastic_depth_prob=rate), ops.StochasticDepth
            )
            assert get_rates(actual, ops.StochasticDepth) == pytest.approx(expected)
        for arguments in ({}, {"dropout": 0.0}, {"dropout": 0.3}):
            actual, model = (
                TorchvisionModel("vgg11", 3, None, **arguments),
                models.vgg11(**arguments),
            )
            assert get_rates(actual, torch.nn.Dropout) == get_rates(model, torch.nn.Dropout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dropout": 0.1}, "dropout=0.1: resnet18 has no such layer"),
        ({"stochastic_depth": 0.1}, "stochastic_depth=0.1: resnet18 has no such layer"),
        ({"weights": "V9"}, "choose from IMAGENET1K_V1"),
        ({"model_name": "fcn_resnet50"}, "not a torchvision classifier"),
    ],
)
def test_invalid_torchvision_argument_is_refused(arguments, message):
    with pytest.raises(Refusal, match=message):
        TorchvisionModel(**{"model_name": "resnet18", "weights": None} | arguments, out_features=3)


def test_timm_default_of_stochastic_depth_is_disabled():
    with torch.device("meta"):
        network = TimmModel("swin_tiny_patch4_window7_224", 3, pretrained=False)
    assert {layer.drop_prob for layer in network.modules() if hasattr(layer, "drop_prob")} == {0}


def test_torchvision_function_with_weights(install_weights, images, tmp_path, monkeypatch):
    file = install_weights("shufflenet_v2_x0_5")
    (tmp_path / "conf/model").mkdir(parents=True)
    content = "_target_: torchvision.models.shufflenet_v2_x0_5\nweights: DEFAULT\ninput_size: 32\n"
    (tmp_path / "conf/model/shuffle.yaml").write_text(content)
    monkeypatch.chdir(tmp_path)
    run = train_run(tmp_path / "out", *images, "model=shuffle", "freeze=true", "epochs=2")
    expected = torch.load(file)["conv5.0.weight"]
    assert torch.equal(load_weights(run)["network.model.conv5.0.weight"], expected)
    file.unlink()
    assert reglab.load_model(run.path).predict(np.zeros((1, 3, 12, 12))).mean.shape == (1, 3)


def test_pretrained_resnet_is_usable_without_the_hub(images, tmp_path):
    name = "timm/resnet18.a1_in1k"
    model = ["model=timm", f"model.model_name={name}", "model.input_size=32", "freeze=true"]
    run = train_run(tmp_path / "out", *images, *model, "epochs=2", "keep_last=false")
    expected = load_file(hf_hub_download(name, "model.safetensors", local_files_only=True))
    for layer in ("layer4.1.conv2.weight", "bn1.running_var"):
        assert torch.equal(load_weights(run)[f"network.model.{layer}"], expected[layer])

    x = np.random.default_rng(0).random((5, 3, 12, 12), np.float32)
    np.save(tmp_path / "x.npy", x)
    hub = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-c", OFFLINE_SCRIPT, run.path, tmp_path / "x.npy"]
    output = subprocess.check_output(command, env=os.environ | hub, text=True)
    assert f"{run.read_result().metrics['test/loss']:.3f}"[:-1] in output
    assert not (tmp_path / "hub").exists()
    (exported,) = open_onnx(run.path / "model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(exported, reglab.load_model(run.path).predict(x).mean, atol=1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])  # bilinear and bicubic
@pytest.mark.parametrize("size", [[20, 20], [90, 70]])
def test_export_includes_resizing_of_greyscale_images(options, tmp_path, name, size):
    x = np.random.default_rng(0).integers(256, size=(60, 1, *size), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(60) % 3)
    model_options = [f"model.model_name={name}", "model.pretrained=false", "epochs=1"]
    run = train_run(tmp_path / "out", *options, *model_options, f"data.root='{tmp_path}/data.npz'")
    model = reglab.load_model(run.path)
    export_onnx(model, tmp_path / "model.onnx", uint8=True)
    (exported,) = open_onnx(tmp_path / "model.onnx").run(None, {"input": x[:2]})
    np.testing.assert_allclose(exported, model.predict(x[:2]).mean, atol=1e-4)
