import pytest
import torch
from lightning import Callback

from reglab.speed.lean import LeanStrategy
from reglab.training import trainer

from formulas import REGULARIZER_CASES
from harness import load_weights, train_run


@pytest.fixture
def lean_steps(monkeypatch):
    calls, backward = [], LeanStrategy.backward
    monkeypatch.setattr(LeanStrategy, "backward", lambda *args: calls.append(1) or backward(*args))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        *(method.enabled_overrides for method in REGULARIZER_CASES.values()),
        ["precision=bf16-mixed", "optimizer=adam", "lr=0.01", "scheduler=cosine", "l1=0.01"],
        ["optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=3", "l2=0.01"],
    ],
    ids=[*REGULARIZER_CASES, "bf16", "an optimiser that calls its closure often"],
)
def test_lean_strategy_matches_default_strategy_bit_for_bit(
    tiny, tmp_path, monkeypatch, lean_steps, options
):
    lean = train_run(tmp_path / "lean", *tiny, "select=last", *options)
    assert lean_steps, lean.read_result().message
    lean_steps.clear()
    monkeypatch.setattr(trainer, "_select_strategy", lambda *_: "auto")
    stock = train_run(tmp_path / "stock", *tiny, "select=last", *options)
    assert not lean_steps
    assert lean.read_history() == stock.read_history()
    torch.testing.assert_close(load_weights(lean), load_weights(stock), rtol=0, atol=0)


def test_custom_callback_receives_skippable_hooks(tiny, tmp_path, monkeypatch):
    called = []
    hooks = ["on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    listener = type("Listener", (Callback,), {h: lambda *_, h=h: called.append(h) for h in hooks})
    monkeypatch.setattr("harness.Listener", listener, raising=False)
    train_run(tmp_path, *tiny, "epochs=1", "+trainer.callbacks=[{_target_:harness.Listener}]")
    assert called == hooks * 4


def test_custom_callback_can_monitor_validation_scores(tiny, tmp_path):
    stopping = "_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,min_delta:9"
    run = train_run(tmp_path, *tiny, f"+trainer.callbacks=[{{{stopping},patience:1}}]")
    assert (run.read_result().status, run.read_result().epochs_run) == ("finished", 2)


def test_gradient_clipping_bounds_every_step(tiny, tmp_path):
    def train_weights(epochs):
        options = ["select=last", f"epochs={epochs}", "+trainer.gradient_clip_val=0.01"]
        state = load_weights(train_run(tmp_path / str(epochs), *tiny, *options))
        return torch.cat([tensor.flatten() for tensor in state.values()])

    assert (
        0 < (train_weights(2) - train_weights(1)).norm() <= 4 * 0.1 * 0.01
    )  # steps × lr × the limit
