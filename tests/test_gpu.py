import pytest
import torch

from reglab import datamodule
from reglab.data.source import Samples
from reglab.networks.dropout import Dropout
from reglab.speed import graphs
from reglab.training import trainer
from reglab.training.history import HistoryCallback

import stock
from formulas import DETERMINISTIC_CASES, REGULARIZER_CASES
from harness import interrupt_at_epoch, load_weights, read_results, run_cli, run_sweep, train_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def gpu(tiny):
    return [*tiny, "accelerator=auto", "select=last"]


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], graphs._Graph.replay
    monkeypatch.setattr(graphs._Graph, "replay", lambda *args: calls.append(1) or replay(*args))
    return calls


@pytest.mark.parametrize("name", DETERMINISTIC_CASES)
def test_gpu_matches_cpu(gpu, tmp_path, name):
    on_gpu = train_run(tmp_path, *gpu, *REGULARIZER_CASES[name].enabled_overrides)
    on_cpu = train_run(
        tmp_path, *gpu, *REGULARIZER_CASES[name].enabled_overrides, "accelerator=cpu"
    )
    assert on_gpu.read_result().device == torch.cuda.get_device_name()
    stock.assert_same_weights(load_weights(on_gpu), load_weights(on_cpu), 1e-4)
    assert on_gpu.read_result().metrics == pytest.approx(on_cpu.read_result().metrics, rel=1e-3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", REGULARIZER_CASES)
def test_cuda_graph_matches_eager_execution(gpu, tmp_path, monkeypatch, replays, name, precision):
    options = [
        *gpu,
        *REGULARIZER_CASES[name].enabled_overrides,
        "scheduler=cosine",
        f"precision={precision}",
    ]
    graphed = train_run(tmp_path / "graphed", *options)
    assert replays or name == "lookahead", graphed.read_result().message
    monkeypatch.setattr(trainer, "_select_strategy", lambda *_: "auto")
    eager = train_run(tmp_path / "eager", *options)
    stock.assert_same_weights(load_weights(graphed), load_weights(eager), 1e-6)
    for actual, expected in zip(graphed.read_history(), eager.read_history(), strict=True):
        assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", REGULARIZER_CASES)
def test_epoch_has_no_host_sync(gpu, tmp_path, monkeypatch, name):
    def forbid_sync(self, trainer, learner):
        if trainer.current_epoch == 5:  # the graphs have been captured by then
            torch.cuda.set_sync_debug_mode("error")

    def allow_sync(*_):
        torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(HistoryCallback, "on_train_epoch_start", forbid_sync)
    monkeypatch.setattr(HistoryCallback, "on_validation_start", allow_sync, raising=False)
    monkeypatch.setattr(HistoryCallback, "on_exception", allow_sync, raising=False)
    run = train_run(
        tmp_path,
        *gpu,
        "optimizer=adam",
        "lr=0.01",
        "epochs=6",
        *REGULARIZER_CASES[name].enabled_overrides,
    )
    assert run.read_result().status == "finished", run.traceback.read_text()


def test_gpu_dropout_preserves_rate_and_mean():
    torch.manual_seed(0)
    y = Dropout(0.3)(torch.ones(10**7, device="cuda"))
    assert (y == 0).float().mean().item() == pytest.approx(0.3, abs=1e-3)
    assert y.mean().item() == pytest.approx(1, abs=2e-3)


def test_streamed_data_matches_resident_data(gpu, tmp_path, monkeypatch):
    resident = train_run(tmp_path / "resident", *gpu, "augment=crop")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
    assert not datamodule._can_fit_on_device(
        Samples(torch.zeros(999).numpy(), None), torch.device("cuda")
    )
    streamed = train_run(tmp_path / "streamed", *gpu, "augment=crop")
    assert streamed.history.read_text() == resident.history.read_text()


def test_gpu_run_resumes_exactly(gpu, tmp_path):
    options = [*gpu, "dropout=0.3", "augment=crop", "optimizer=adam", "lr=0.01", "epochs=8"]
    interrupt_at_epoch(5, tmp_path / "resumed", *options)
    resumed, uninterrupted = (
        train_run(tmp_path / name, *options) for name in ("resumed", "uninterrupted")
    )
    assert resumed.history.read_text() == uninterrupted.history.read_text()


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_checkpoint_resumes_on_other_device(gpu, tmp_path, monkeypatch, devices):
    options = [*gpu, "optimizer=adam", "lr=0.01", "ema=0.9"]
    monkeypatch.setattr(trainer, "resolve_accelerator", lambda config: devices[0])
    uninterrupted = train_run(tmp_path / "uninterrupted", *options)
    interrupt_at_epoch(3, tmp_path / "moved", *options)
    monkeypatch.setattr(trainer, "resolve_accelerator", lambda config: devices[1])
    moved = train_run(tmp_path / "moved", *options)
    assert moved.read_result().device != uninterrupted.read_result().device
    stock.assert_same_weights(load_weights(moved), load_weights(uninterrupted), 1e-3)


def test_float16_loss_scaling_excludes_penalty(gpu, tmp_path):
    full, half = (train_run(tmp_path, *gpu, "l2=0.1", f"precision={p}") for p in ("32", "16-mixed"))
    norm = full.read_result().metrics["weights/norm"]
    assert half.read_result().metrics["weights/norm"] == pytest.approx(norm, rel=0.05)


def test_concurrent_gpu_jobs_match_separate_runs(gpu, tmp_path):
    jobs = [[*gpu, "dropout=0.2", "jobs=3", f"seed={seed}"] for seed in range(4)]
    for run, job in zip(run_sweep(tmp_path / "sweep", *jobs), jobs, strict=True):
        assert (
            run.read_result().metrics
            == train_run(tmp_path / "separate", *job).read_result().metrics
        )


def test_invisible_gpu_is_not_used(gpu, tmp_path):
    process = run_cli("train", *gpu, f"out={tmp_path}", env={"CUDA_VISIBLE_DEVICES": ""})
    assert process.returncode == 0, process.stderr
    assert read_results(tmp_path)[0].device == "cpu"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_match_one(gpu, tmp_path):
    one, two = run_sweep(tmp_path, gpu, [*gpu, "devices=2"])
    stock.assert_same_weights(load_weights(two), load_weights(one), 1e-4)
