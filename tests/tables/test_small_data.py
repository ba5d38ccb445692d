"""The default model and the reference models, on small tables and rare classes."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss

import reglab
from reglab.tasks import Regression
from reglab.training.shrinkage import select_factor

import stock
from harness import plan_jobs, run_cli, train_run, train_stack


def make_table(row_count, width, seed=0):
    values = np.random.default_rng(seed).normal(size=(row_count, width)).round(3)
    return pd.DataFrame(values).add_prefix("x")


def write_table_options(frame, tmp_path):
    frame.to_csv(tmp_path / "table.csv", index=False)
    return ["data=table", f"data.root={tmp_path}/table.csv", "data.target=y", "logger=none"]


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_loss_on_noise_is_close_to_constant_predictor(tmp_path, seed, members):
    frame = make_table(2060, 6, seed).assign(y=np.where(np.arange(2060) % 20, "no", "yes"))
    run = train_run(
        tmp_path, *write_table_options(frame[:60], tmp_path), f"members={members}", f"seed={seed}"
    )
    new_rows = frame[60:]
    loss = log_loss(new_rows.y, reglab.load_model(run.path).predict(new_rows).mean)
    assert loss < 1.1 * log_loss(new_rows.y, np.tile([0.95, 0.05], (2000, 1)))
    assert run.read_result().shrinkage < 1
    for split in ("val", "test"):
        expected = run.read_result().metrics[f"{split}/loss"]
        assert f"loss {expected:.4f}" in run_cli("evaluate", run.path, "--split", split).stdout


def test_shrinkage_is_the_same_in_a_stack_and_after_a_resume(tmp_path):
    options = [*write_table_options(make_table(90, 4).assign(y=make_table(90, 1, 1).x0), tmp_path)]
    jobs = [[*options, "hidden=[8]", "epochs=8", f"seed={seed}"] for seed in range(3)]
    stacked_run, single_run = (
        train_stack(tmp_path / "stack", *jobs)[1],
        train_run(tmp_path / "alone", *jobs[1]),
    )
    stock.assert_same_run(stacked_run, single_run)
    before = single_run.read_result()
    single_run.result.unlink()
    assert before.shrinkage < 1
    assert train_run(tmp_path / "alone", *jobs[1]).read_result().metrics == before.metrics


def test_factor_has_the_closed_form_in_regression():
    y = torch.tensor([[1.0], [-1], [1], [-1]] * 2)
    noise = torch.tensor([[1.0], [1], [-1], [-1]] * 2)
    # The least-squares factor is 1/4, and halves the squared error.
    gain = 8 / 2 * np.log(2)
    factor = select_factor(Regression(), torch.zeros(1), 2 * (y + noise), y)
    assert factor == pytest.approx((1 - 1 / gain) / 4, rel=0.1)
    assert select_factor(Regression(), torch.zeros(1), y + noise / 10, y) == 1


def test_default_ema_is_not_biased_by_initial_weights_on_a_small_table(tmp_path):
    frame = make_table(150, 4)
    frame["y"] = 100 + 20 * frame.x0 + 10 * frame.x1 + frame.pop("x3")
    options = write_table_options(frame, tmp_path)
    result, without_ema = (
        train_run(tmp_path, *options, *extra).read_result() for extra in ([], ["ema=0"])
    )
    assert result.metrics["test/mae"] < 1.2 * without_ema.metrics["test/mae"] < 3
    assert result.shrinkage == 1


def test_network_and_references_beat_constant_predictor_on_rare_classes(tmp_path):
    frame, generator = make_table(1400, 40), np.random.default_rng(1)
    is_rare = frame.x0 + frame.x1 + generator.normal(size=1400) > 1.7
    frame["y"] = np.where(is_rare, generator.choice(list("bcdefgh"), 1400), "a")
    process = run_cli("train", *write_table_options(frame, tmp_path), f"out={tmp_path}/out")
    assert process.returncode == 0, process.stderr
    losses = pd.read_csv(tmp_path / "out/references.csv").set_index("model")["test/loss"]
    losses["network"] = reglab.load_sweep(tmp_path / "out")["test/loss"][0]
    assert (losses.drop("constant") < losses["constant"]).all(), losses


def test_references_have_test_intervals_for_every_metric(tmp_path):
    frame = make_table(200, 3)
    options = write_table_options(frame.assign(y=frame.x0 + frame.pop("x2")), tmp_path)
    process = run_cli("train", *options, "epochs=2", "out=out", cwd=tmp_path)
    assert "The best epoch was the last: more epochs may do better." in process.stdout
    assert " epochs=4 " in process.stdout.partition("Next:")[2]
    linear = pd.read_csv(tmp_path / "out/references.csv").set_index("model").loc["linear"]
    # The absolute error of a standard normal has a standard deviation of 0.6, on 30 samples.
    assert linear["test/mae_ci95_full"] == pytest.approx(2 * 0.6 / 30**0.5, rel=0.4)
    assert linear["test/r2_ci95_full"] > 0.1


def test_auto_epochs_depend_on_train_size_as_count_or_fraction(tmp_path):
    options = write_table_options(make_table(1000, 3).assign(y=np.arange(1000) % 2), tmp_path)
    for fraction, count in (0.3, 300), (0.6, 600):
        sizes = ([*options, f"data.train_size={size}"] for size in (fraction, count))
        assert len({job.config.epochs for job in plan_jobs(tmp_path, *sizes)}) == 1
    np.savez(tmp_path / "a.npz", x=make_table(20_000, 2).to_numpy(), y=np.arange(20_000) % 2)
    options = ["data=arrays", f"data.root={tmp_path}/a.npz"]
    jobs = plan_jobs(tmp_path, options, [*options, "data.train_size=500"])
    assert [job.config.epochs for job in jobs] == [50, 200]


def test_shrinkage_is_on_for_all_settings_of_a_sweep_or_for_none(tmp_path):
    options = write_table_options(make_table(90, 2).assign(y=np.arange(90) % 2), tmp_path)
    for override, expected in ("l2=0.1", True), ("select=last", False):
        jobs = plan_jobs(tmp_path, options, [*options, override])
        assert [job.config.shrinkage for job in jobs] == [expected] * 2
