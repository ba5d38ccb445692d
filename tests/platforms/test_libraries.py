"""Assumptions that reglab makes about its dependencies."""

import pkgutil
import re
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from torch import nn
from torch.autograd import forward_ad

from reglab.speed import linear

from harness import ROOT, train_run

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"][
    "dependencies"
]
BOUNDS = {requirement.name: requirement.specifier for requirement in map(Requirement, DEPENDENCIES)}
PRIVATE_NAMES = [
    "torch._C._are_functorch_transforms_active",
    "torch._foreach_lerp_",
    "torch._foreach_mul_",
    "torch.ops.mkldnn._is_mkldnn_bf16_supported",
    "torch.ops.mkldnn._linear_pointwise",
    "joblib.externals.loky.ProcessPoolExecutor",
    "hydra._internal.core_plugins.file_config_source",
    "hydra._internal.sources_registry.SourcesRegistry",
    "tensorboard.backend.event_processing.event_file_loader.LegacyEventFileLoader",
]


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_private_library_name_exists(name):
    if "mkldnn" in name and not torch.backends.mkldnn.is_available():
        pytest.skip("no oneDNN")
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{name} no longer exists: replace its use, or add an upper bound")


def test_module_stores_tensors_in_the_dicts_that_stacking_modifies():
    layer = nn.BatchNorm1d(1)
    assert layer._parameters["weight"] is layer.weight
    assert layer._buffers["running_mean"] is layer.running_mean


def test_every_private_name_in_the_source_is_listed():
    source = "".join(file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py"))
    used = re.findall(
        r"\b(?:torch|hydra|joblib|lightning)(?:\.\w+)*\.(?:_[a-zA-Z]|externals)[\w.]*", source
    )
    assert used
    assert [name for name in used if not any(k.startswith(name) for k in PRIVATE_NAMES)] == []


@pytest.mark.parametrize("package", ["lightning", "pytorch-lightning"])
def test_malicious_lightning_releases_are_excluded(package):
    assert list(BOUNDS[package].filter(["2.6.2", "2.6.3", "2.6.6"])) == ["2.6.6"]


def test_constraints_pin_every_dependency_within_bounds_without_urls():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()[1:]
    pins = dict(re.fullmatch(r"([\w-]+)==([\w.]+)(?: ; [^/]+)?", line).groups() for line in lines)
    assert [name for name, bounds in BOUNDS.items() if pins[name] not in bounds] == []


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_fast_linear_supports_functional_transforms(monkeypatch):
    monkeypatch.setattr(linear, "CAN_USE_ONEDNN", True)
    monkeypatch.setattr(linear, "MIN_WEIGHT_COUNT", 0)
    fast_layer, stock_layer = linear.Linear(256, 256), nn.Linear(256, 256)
    stock_layer.load_state_dict(fast_layer.state_dict())
    x, tangent = torch.randn(2, 256, 256)

    def compute_dual_tangent(layer):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent

    def compute_batched_gradients(layer):
        seeds = torch.stack([x, tangent])
        return torch.autograd.grad(layer(x), layer.weight, seeds, is_grads_batched=True)

    for transform in (
        lambda layer: torch.func.jvp(layer, (x,), (tangent,)),
        lambda layer: torch.func.vmap(layer)(torch.stack([x, tangent])),
        lambda layer: torch.func.grad(lambda x: layer(x).square().sum())(x),
        compute_dual_tangent,
        compute_batched_gradients,
    ):
        torch.testing.assert_close(
            transform(fast_layer), transform(stock_layer), rtol=1e-3, atol=1e-3
        )


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_network_can_skip_a_layer_in_some_steps(tiny, tmp_path, optimizer):
    network = ["model._target_=faults.SkipsALayer", "hidden=null", "dropout=null"]
    run = train_run(tmp_path, *tiny, *network, "momentum=0.9", f"optimizer={optimizer}")
    assert run.read_result().status == "finished", run.read_result().message


def test_mlflow_file_store_accepts_every_metric_name(tiny, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = (tmp_path / "mlruns").as_uri()
    run = train_run(tmp_path / "out", *tiny, "logger=mlflow", f"logger.mlflow.tracking_uri='{uri}'")
    assert run.read_result().status == "finished", run.read_result().message
    client = mlflow.MlflowClient(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("reglab").experiment_id])
    for name in ("weights/norm", "weights/norm/hidden1"):
        assert logged.data.metrics[name.replace("/", ".")] == run.read_history()[-1][name]
