"""Every experiment, shortened, on the real Fashion-MNIST or on its own toy data."""

import pytest

from reglab.config.compose import compose_config
from reglab.config.overrides import create_parser, expand_sweep
from reglab.config.schema import CONF_DIRECTORY

from harness import read_results, run_cli, run_sweep

EXPERIMENTS = sorted(path.stem for path in (CONF_DIRECTORY / "experiment").glob("*.yaml"))


def expand_experiment(experiment, *arguments):
    sweeper = compose_config([f"experiment={experiment}"]).hydra.sweeper
    parse = create_parser()
    return expand_sweep(
        parse, [f"experiment={experiment}", *arguments], sweeper.params, sweeper.alone
    )


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_shortened_experiment_finishes(experiment, tmp_path):
    overrides = ["epochs=2", "accelerator=cpu", "logger=none", "seed=3"]
    if not experiment.startswith("toy"):
        overrides += [
            "data=fashion_mnist",
            "data.train_size=100",
            "data.val_size=100",
            "data.test_size=100",
        ]
    jobs = expand_experiment(experiment, *overrides)
    assert len(expand_experiment(experiment)) >= 5 * len(jobs)
    runs = run_sweep(tmp_path, *jobs)
    assert [run.read_result().status for run in runs] == ["finished"] * len(jobs)


def test_experiment_sweeps_without_multirun_flag_and_accepts_overrides(tmp_path):
    process = run_cli("train", "experiment=toy_overfit", "epochs=100", "seed=3", f"out={tmp_path}")
    assert process.returncode == 0, process.stderr
    (result,) = read_results(tmp_path)
    assert (result.config["seed"], result.config["hidden"]) == (3, [300, 500])
