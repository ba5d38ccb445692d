"""What Lightning's manual tells a user to do."""

import inspect

import pytest
import torch
from lightning import Callback
from lightning.pytorch import callbacks as stock_callbacks
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ReduceLROnPlateau

import reglab
from reglab.storage.directories import RunDirectory
from reglab.training import trainer

import stock
from harness import interrupt_at_epoch, load_weights, read_config, run_sweep, train_run

TOY = {"data": "toy", "hidden": [4], "batch_size": 4, "epochs": 3, "accelerator": "cpu"}
RULES = ["l2=0.01", "weight_decay=0.3", "max_norm=0.6", "label_smoothing=0.1", "batch_norm=true"]


@pytest.fixture
def select_module(monkeypatch):
    """The override that chooses a subclass of `Learner`."""

    def select_module(cls):
        monkeypatch.setattr("harness.Own", cls, raising=False)
        return "module._target_=harness.Own"

    return select_module


def read_scalars(directory, tag):
    return [(e.step, e.value) for e in EventAccumulator(str(directory)).Reload().Scalars(tag)]


def test_every_hook_fires_as_under_lightnings_own_strategy(tmp_path, monkeypatch):
    def record_hooks(out):
        calls = []
        hooks = [name for name, _ in inspect.getmembers(Callback) if name.startswith("on_")]
        cls = type("All", (Callback,), {h: lambda *_, h=h: calls.append(h) for h in hooks})
        reglab.train(TOY, callbacks=[cls()], out=out, quiet=True)
        return calls

    actual = record_hooks(tmp_path / "ours")
    monkeypatch.setattr(trainer, "_select_strategy", lambda *_: "auto")
    assert actual == record_hooks(tmp_path / "stock")
    assert actual.count("on_after_backward") == actual.count("on_before_optimizer_step") == 9
    assert actual.count("on_test_start") == 1


@pytest.mark.parametrize(
    "hook", ["on_after_batch_transfer", "backward", "configure_gradient_clipping"]
)
def test_overridden_module_hook_is_called(tiny, tmp_path, select_module, hook):
    calls = []

    def record_call(self, *arguments, **keywords):
        calls.append(self.training)
        return getattr(reglab.Learner, hook)(self, *arguments, **keywords)

    train_run(tmp_path, *tiny, select_module(type("Own", (reglab.Learner,), {hook: record_call})))
    assert sum(calls) == 16


class LoggingCallback(Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        x, _ = batch
        self.log("step_number", float(trainer.global_step))
        self.log("size", float(len(x)), on_step=False, on_epoch=True, reduce_fx="sum")

    def on_train_epoch_start(self, trainer, pl_module):
        trainer.logger.log_metrics({"direct": 10 * trainer.current_epoch}, step=trainer.global_step)

    def on_train_epoch_end(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            self.log("once", 7.0)
            trainer.logger.experiment.add_scalar("by_hand", 5, 0)

    def on_validation_epoch_end(self, trainer, pl_module):
        self.log("val/twice", 2 * trainer.callback_metrics["val/loss"])

    def on_test_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.log("test/samples", float(len(batch[0])), reduce_fx="sum")


@pytest.mark.parametrize("logger", ["tensorboard", "none"])
def test_what_is_logged_reaches_the_history_and_the_loggers(tiny, tmp_path, monkeypatch, logger):
    monkeypatch.setattr("harness.LoggingCallback", LoggingCallback, raising=False)
    options = [*tiny, "+callback.own={_target_:harness.LoggingCallback}", f"logger={logger}"]
    whole = train_run(tmp_path / "whole", *options)
    interrupt_at_epoch(3, tmp_path / "cut", *options)
    run = train_run(tmp_path / "cut", *options)
    assert run.history.read_text() == whole.history.read_text()

    rows, metrics = run.read_history(), run.read_result().metrics
    values = [[row.get(name) for name in ("step_number", "size", "direct", "once")] for row in rows]
    assert values == [[4, 97, 0, None], [8, 97, 10, 7], [12, 97, 20, None], [16, 97, 30, None]]
    assert metrics["val/twice"] == pytest.approx(2 * metrics["val/loss"])
    assert metrics["test/samples"] == 101
    if logger == "tensorboard":
        assert sorted(read_scalars(run.path, "direct")) == [(0, 0), (4, 10), (8, 20), (12, 30)]
        assert sorted(read_scalars(run.path, "size")) == [(3, 97), (7, 97), (11, 97), (15, 97)]
        assert read_scalars(run.path, "by_hand") == [(0, 5)]
        assert len(read_scalars(run.path, "step_number")) == 5


def test_lightning_callbacks_work_from_python(tmp_path):
    seen = []
    best = ModelCheckpoint(monitor="val/r2", mode="max", save_last=True)
    spy = type("Spy", (Callback,), {"on_fit_start": lambda _, t, __: seen.append(t.logger)})
    callbacks = [best, LearningRateMonitor("epoch"), TQDMProgressBar(0), spy()]
    options = TOY | {"scheduler": "cosine", "lr": 0.1, "monitor": "val/r2", "ema": 0.5}
    run = reglab.train(options, callbacks=callbacks, out=tmp_path, quiet=True)

    assert isinstance(seen[0], TensorBoardLogger)
    assert [row["lr-SGD"] for row in run.history] == pytest.approx([0.1, 0.075, 0.025])
    assert [value for _, value in read_scalars(run.folder, "lr-SGD")] == pytest.approx(
        [0.1, 0.075, 0.025]
    )
    assert best.best_model_score == pytest.approx(run.metrics["val/r2"])
    expected = torch.load(best.best_model_path, weights_only=True)["state_dict"]
    torch.testing.assert_close(expected, load_weights(RunDirectory(run.folder)), rtol=0, atol=0)


def test_a_callback_object_is_a_part_of_the_runs_identity(tmp_path):
    class Shrink(Callback):
        def __init__(self, factor):
            self.factor, self.calls = factor, 0

        def on_train_epoch_start(self, trainer, pl_module):
            self.calls += 1
            pl_module.network.output.weight.data.mul_(self.factor)

    def run(*callbacks):
        return reglab.train(TOY, callbacks=callbacks, out=tmp_path, quiet=True)

    halving = Shrink(0.5)
    runs = [run(), run(halving), run(Shrink(0.1)), run(halving)]
    assert len({item.metrics["weights/norm"] for item in runs}) == 3
    assert halving.calls == 3  # the last was already done
    with pytest.raises(reglab.Refusal, match="give objects as callbacks="):
        reglab.train(TOY, callback=[halving])


def test_logging_works_under_two_ranks(tiny, tmp_path):
    monitor = "+callback.rates={_target_:lightning.pytorch.callbacks.LearningRateMonitor}"
    best = "+callback.best={_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:val/loss}"
    (run,) = run_sweep(tmp_path, [*tiny, monitor, best, "devices=2"])
    assert [row["lr-SGD"] for row in run.read_history()] == [0.1] * 4
    assert len(list(run.path.glob("checkpoints/*.ckpt"))) == 1


class OverridesHooks(reglab.Learner):
    """Overrides hooks as the manual does, with no call of `super`."""

    def __init__(self, **parts):
        super().__init__(**parts)
        self.save_hyperparameters()

    def setup(self, stage): ...
    def configure_callbacks(self): ...
    def on_train_start(self): ...
    def on_train_epoch_start(self): ...
    def on_before_optimizer_step(self, optimizer): ...
    def on_validation_epoch_end(self): ...
    def validation_step(self, batch, batch_idx): ...
    def test_step(self, batch, batch_idx): ...


class TwoPasses(reglab.Learner):
    def training_step(self, batch, batch_idx):
        first = super().training_step(batch, batch_idx)
        super().training_step(
            (2 * batch[0], batch[1]), batch_idx
        )  # must not affect metrics or buffers
        return first


class Manual(reglab.Learner):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.filterwarnings("ignore:Attribute .* is an instance", "ignore:.*cannot be pickled")
@pytest.mark.parametrize("cls", [OverridesHooks, TwoPasses, Manual])
def test_equivalent_module_gives_identical_results(tiny, tmp_path, select_module, cls):
    options = [*tiny, *RULES, "scheduler=cosine", *["dropout=0.2"] * (cls is OverridesHooks)]
    plain = train_run(tmp_path / "plain", *options)
    interrupt_at_epoch(3, tmp_path / "own", *options, select_module(cls))
    custom = train_run(tmp_path / "own", *options, select_module(cls))
    assert custom.read_result().metrics == plain.read_result().metrics, custom.read_result().message
    assert custom.read_history() == plain.read_history()
    torch.testing.assert_close(load_weights(custom), load_weights(plain), rtol=0, atol=0)


def test_decay_applies_once_with_two_closure_calls(tiny, tmp_path, monkeypatch):
    class TwoClosureCalls(torch.optim.SGD):
        def step(self, closure):
            closure()
            return super().step(closure)

    monkeypatch.setattr("harness.TwoClosureCalls", TwoClosureCalls, raising=False)
    options = [
        "optimizer._target_=harness.TwoClosureCalls",
        "l2=0.01",
        "weight_decay=0.5",
        "select=last",
    ]
    run = train_run(tmp_path, *tiny, *options)

    # The second gradient is taken at the decayed weights.
    loop = stock.ReferenceLoop(penalty=lambda ws: 0.01 * sum(w.square().sum() for w in ws))

    def compute_decayed_loss(network, x, y):
        for w in stock.get_weight_matrices(network):
            w.data *= 0.95
        return cross_entropy(network(x), y)

    loop.loss = compute_decayed_loss
    stock.assert_same_weights(load_weights(run), loop.train_network(read_config(run)))


def test_custom_training_step_matches_the_base_step(tiny, tmp_path, select_module):
    cls = type("Own", (reglab.Learner,), {"training_step": Scratch.training_step})
    plain, custom = (
        train_run(tmp_path, *tiny, "l2=0.01", *extra) for extra in ([], [select_module(cls)])
    )
    without_accuracy = [
        {k: v for k, v in r.items() if k != "train/acc"} for r in plain.read_history()
    ]
    assert custom.read_history() == without_accuracy


class Scratch(reglab.Learner):
    def training_step(self, batch, batch_idx):
        x, y = batch
        return cross_entropy(self(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class UncountedSteps(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(reglab.Learner.training_step(self, batch, batch_idx))
        self.optimizers().optimizer.step()


@pytest.mark.parametrize(
    ("cls", "option", "expected_option"),
    [
        (Scratch, "label_smoothing=0.1", "label_smoothing"),
        (Scratch, "lr=0.3", "optimizer, lr and momentum"),
        (Scratch, "scheduler=cosine", "scheduler"),
        (Scratch, "class_weight=balanced", "loss and class_weight"),
        (UncountedSteps, "ema=0.9", "schedules, averages and update rules"),
    ],
)
def test_option_ignored_by_module_fails_the_run(
    tiny, tmp_path, select_module, cls, option, expected_option
):
    result = train_run(tmp_path, *tiny, "lr=auto", select_module(cls), option).read_result()
    assert result.status == "failed"
    assert result.message.startswith(f"{expected_option} would do nothing")
    assert (
        train_run(tmp_path, *tiny, select_module(TwoPasses), option).read_result().status
        == "finished"
    )


@pytest.mark.parametrize("epoch", [3, 4])
def test_a_plateau_scheduler_resumes_exactly(tiny, tmp_path, select_module, epoch):
    class Plateau(reglab.Learner):
        def configure_optimizers(self):
            optimizer = self.make_optimizer(self.parameters())
            halving = ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5)
            return {"optimizer": optimizer, "lr_scheduler": halving, "monitor": "val/loss"}

    options = [*tiny, "epochs=8", select_module(Plateau)]
    interrupt_at_epoch(epoch, tmp_path / "cut", *options)
    resumed, whole = (train_run(tmp_path / name, *options) for name in ("cut", "whole"))
    assert resumed.read_history() == whole.read_history()
    assert whole.read_history()[-1]["lr"] < 0.05


def test_optimizer_with_kwargs_gets_the_learning_rate(tiny, tmp_path, monkeypatch):
    class Wrapper(torch.optim.SGD):
        def __init__(self, params, **keywords):
            super().__init__(params, **keywords)

    monkeypatch.setattr("harness.Wrapper", Wrapper, raising=False)
    options = [*tiny, "momentum=0.5"]
    custom = train_run(tmp_path, *options, "optimizer._target_=harness.Wrapper")
    stock.assert_same_weights(load_weights(custom), load_weights(train_run(tmp_path, *options)))


def test_lightning_weight_averaging_is_selected(tmp_path):
    def load_selected_weights(*callbacks, **options):
        options = TOY | {"select": "last", "epochs": 6} | options
        run = reglab.train(options, callbacks=callbacks, out=tmp_path, quiet=True)
        return load_weights(RunDirectory(run.folder))

    ema = stock_callbacks.EMAWeightAveraging(decay=0.9)
    stock.assert_same_weights(load_selected_weights(ema), load_selected_weights(ema=0.9))

    swa = stock_callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=1)
    ends = [
        load_selected_weights(epochs=epochs).values() for epochs in range(1, 6)
    ]  # it averages as epochs start
    stock.assert_same_weights(
        load_selected_weights(swa), [sum(item) / 5 for item in zip(*ends, strict=True)]
    )


def test_schedules_span_a_run_whose_accumulation_changes(tmp_path):
    def run(scheduling):
        callback = stock_callbacks.GradientAccumulationScheduler(scheduling)
        return reglab.train(TOY, scheduler="cosine", callbacks=[callback], out=tmp_path, quiet=True)

    first, second = run({0: 1, 1: 3}), run({0: 2})
    assert first.folder != second.folder
    assert first.history[-1]["lr"] == second.history[-1]["lr"] == 0


def test_a_callback_with_the_state_of_another_run_is_refused(tmp_path):
    stopping = stock_callbacks.EarlyStopping("val/loss")
    reglab.train(TOY, callbacks=[stopping], out=tmp_path, quiet=True)
    with pytest.raises(reglab.Refusal, match="holds the state of an earlier run"):
        reglab.train(TOY, callbacks=[stopping], out=tmp_path, seed=1)


def test_a_forward_that_predict_would_not_use_is_refused(tiny, tmp_path, select_module):
    cls = type("Hot", (reglab.Learner,), {"forward": lambda self, x: self.network(x) / 2})
    with pytest.raises(reglab.Refusal, match="its forward differs"):
        train_run(tmp_path, *tiny, select_module(cls))
