import errno
import json
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback

from reglab import Augmentation, Penalty
from reglab.errors import Refusal
from reglab.training import checkpoints, saver

import stock
from harness import interrupt_at_epoch, load_weights, run_cli, train_run


def read_files(run):
    return {path.name: path.read_bytes() for path in (run.best, run.last, run.history)}


def test_last_checkpoint_has_final_weights_when_earlier_epoch_is_best(tiny, tmp_path):
    options = [*tiny, "lr=0.5", "epochs=25", "monitor=val/loss"]
    best, last = train_run(tmp_path, *options), train_run(tmp_path, *options, "select=last")
    assert best.read_result().best_epoch < 25
    stock.assert_same_weights(load_weights(best, "last"), load_weights(last), tolerance=0)


@pytest.mark.parametrize("epoch", [2, 5, 8])
def test_optimizer_schedule_and_early_stopping_resume_exactly(tiny, tmp_path, epoch):
    options = [*tiny, "optimizer=adam", "scheduler=cosine", "dropout=0.2", "ema=0.5", "epochs=60"]
    options += ["lr=0.02"]
    options += ["patience=6", "monitor=val/loss", f"val_every={1 + (epoch == 8)}"]
    uninterrupted = train_run(tmp_path / "uninterrupted", *options)
    assert (
        interrupt_at_epoch(epoch, tmp_path / "resumed", *options).read_result().status
        == "interrupted"
    )
    resumed = train_run(tmp_path / "resumed", *options)
    assert 8 < uninterrupted.read_result().epochs_run < 60
    assert resumed.history.read_text() == uninterrupted.history.read_text()
    assert resumed.read_result().metrics == uninterrupted.read_result().metrics
    assert resumed.snapshots.read_text() == uninterrupted.snapshots.read_text()


@pytest.mark.parametrize("options", [[], ["lr=0.5", "epochs=200", "patience=2"], ["ema=0.9"]])
def test_run_killed_after_final_save_takes_no_further_step(tiny, tmp_path, options):
    run = train_run(tmp_path, *tiny, *options)
    before, history = run.read_result(), run.history.read_text()
    for path in (run.result, run.history, run.best):
        path.unlink()
    train_run(tmp_path, *tiny, *options, on_row=lambda row: pytest.fail("it took another step"))
    assert run.read_result().model_dump(exclude={"seconds"}) == before.model_dump(
        exclude={"seconds"}
    )
    assert run.history.read_text() == history
    assert run.best.exists()


def test_permission_error_on_save_fails_run(tiny, tmp_path, monkeypatch):
    replace = Path.replace

    def forbid_checkpoints(self, target):
        assert self.parent == target.parent
        if target.suffix == ".ckpt":
            raise PermissionError(errno.EACCES, "Permission denied", str(self))
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", forbid_checkpoints)
    run = train_run(tmp_path, *tiny)
    assert run.read_result().status == "failed"
    assert (
        run.read_result().message
        == f"{run.last}: Permission denied; close it in any program that has it open"
    )


def test_full_disk_fails_run_and_preserves_saved_files(tiny, tmp_path, monkeypatch):
    run = interrupt_at_epoch(3, tmp_path / "resumed", *tiny)
    saved = read_files(run)
    monkeypatch.setattr(saver, "SAVE_INTERVAL", 0)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        # The kernel then truncates a write, as it does on a full disk.
        limit = (len(saved["last.ckpt"]) // 2, limits[1])
        train_run(
            run.path.parent,
            *tiny,
            on_row=lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert run.read_result().message == f"{run.last}: File too large"
    assert read_files(run) == saved
    assert not list(run.path.glob(".*.partial"))

    retried, uninterrupted = (
        train_run(run.path.parent, *tiny),
        train_run(tmp_path / "uninterrupted", *tiny),
    )
    assert retried.read_result().metrics == uninterrupted.read_result().metrics


@pytest.mark.parametrize("file", ["last", "result"])
def test_truncated_file_is_reported_and_not_overwritten(tiny, tmp_path, file):
    run = interrupt_at_epoch(3, tmp_path, *tiny)
    path = getattr(run, file)
    path.write_bytes(path.read_bytes()[:500])
    saved = read_files(run)
    process = run_cli("train", *tiny, f"out={tmp_path}", env={"COLUMNS": "400"})
    assert process.returncode != 0
    assert f"Cannot parse {path} as " in process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    assert read_files(run) == saved

    path.unlink()
    assert train_run(tmp_path, *tiny).read_result().status == "finished"


def test_uncreatable_output_directory_is_reported(tiny, tmp_path):
    (tmp_path / "file").touch()
    process = run_cli("train", *tiny, f"out={tmp_path}/file/out")
    assert (process.returncode, process.stderr) == (
        1,
        f"error: {tmp_path}/file/out: Not a directory\n",
    )


def test_code_in_checkpoint_is_never_executed(tiny, tmp_path):
    class FileToucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    run = interrupt_at_epoch(2, tmp_path, *tiny)
    torch.save({"reglab": {"format": 1}, "state_dict": FileToucher()}, run.last)
    assert "contains code" in train_run(tmp_path, *tiny).read_result().message
    assert not (tmp_path / "touched").exists()


def test_newer_format_is_refused_with_file_name(tiny, tmp_path):
    run = train_run(tmp_path, *tiny)
    torch.save({"reglab": {"format": 99}}, run.best)
    with pytest.raises(Refusal, match=r"best\.ckpt has format 99"):
        checkpoints.load_checkpoint(run.best)
    run.result.write_text(json.dumps({"format": 99}))
    with pytest.raises(Refusal, match=r"result\.json has format 99"):
        run.read_result()


class StatefulPenalty(Penalty):
    def __init__(self):
        super().__init__()
        self.t, self.losses = 0, []

    def setup(self, learner):
        self.live = [learner.weights.matrices[0].detach()]  # must remain a view after resuming

    def forward(self, step):
        self.t += 1
        self.losses.append(step.loss.item())
        self.mean = 0.9 * getattr(self, "mean", 0) + step.outputs.detach().mean(0)
        self.scratch = step.outputs
        scale = self.t * sum(self.losses) * self.mean.norm() * self.live[0].norm()
        return 1e-4 * scale * step.outputs.square().mean()


class StatefulAugmentation(Augmentation):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls)


class StatefulCallback(Callback):
    epochs = 0

    def on_train_epoch_start(self, trainer, learner):
        self.epochs += 1
        learner.network.output.weight.data /= self.epochs


class PenaltyWithGenerator(Penalty):
    def __init__(self):
        super().__init__()
        self.random = np.random.default_rng(0)

    def forward(self, step):
        return self.random.random() * step.loss


@pytest.mark.parametrize(
    ("group", "cls"),
    [
        ("penalty", StatefulPenalty),
        ("augment", StatefulAugmentation),
        ("callback", StatefulCallback),
    ],
)
def test_plain_attributes_resume_exactly(tiny, tmp_path, monkeypatch, group, cls):
    monkeypatch.setattr("harness.Custom", cls, raising=False)
    options = [*tiny, f"+{group}.own={{_target_:harness.Custom}}"]
    for epoch in (2, 4):
        interrupt_at_epoch(epoch, tmp_path / "resumed", *options)
    resumed, uninterrupted = (
        train_run(tmp_path / name, *options) for name in ("resumed", "uninterrupted")
    )
    assert resumed.history.read_text() == uninterrupted.history.read_text()


def test_unserializable_attribute_is_reported_on_resume(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.Custom", PenaltyWithGenerator, raising=False)
    options = [*tiny, "+penalty.own={_target_:harness.Custom}"]
    interrupt_at_epoch(3, tmp_path, *options)
    run = train_run(tmp_path, *options)
    assert run.read_result().message.startswith("penalties.own.random changes during the run")
    run.last.unlink()
    assert train_run(tmp_path, *options).read_result().status == "finished"


@pytest.mark.parametrize("name", ["results.csv", "summary.csv", "trials.csv", "report.html"])
def test_user_file_in_output_directory_is_never_overwritten(tiny, tmp_path, name):
    run = train_run(tmp_path / "other", *tiny)
    (tmp_path / name).write_text("mine")
    for command in (["train", *tiny, f"out={tmp_path}"], ["report", run.path, "--out", tmp_path]):
        process = run_cli(*command)
        assert (process.returncode, f"{name} was not written by" in process.stderr) == (2, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(["other", name])
    assert (tmp_path / name).read_text() == "mine"
