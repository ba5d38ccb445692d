import importlib.util
import subprocess
import sys

import pytest

from reglab.cli.tune import main
from reglab.config.compose import compose_config, compose_configs
from reglab.errors import Refusal
from reglab.search.experiment_file import format_experiment, save_experiment
from reglab.search.tuning.plan import TuningPlan


@pytest.fixture
def experiment_directory(tmp_path, monkeypatch):
    """`conf/experiment` of a project that is the working directory."""
    directory = tmp_path / "conf/experiment"
    directory.mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return directory


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("epochs=3", "nothing to search"),
        ("dropout=0..1.5", "dropout=1.5: must be a rate"),
        ("batch_size=0.5..8", "batch_size=0.5: must be an integer"),
        ("dropuot=0..0.5", "did you mean dropout"),
        ("optimizer=sgd,adm", "did you mean adam"),
        ("lr=interval(1", "cannot parse"),
        ("seed=0,1", "seed cannot be searched"),
        ("data.val_size=100..200", "would not compare"),
        ("data=toy,fashion_mnist", "nothing to search"),
        ("l2=0..1 data.train_size=10..100", "as in data.train_size=10,100"),
        ("l2=0..1 conditions=[optimiser]", "did you mean optimizer"),
        ("tune.methods=[dropuot]", "did you mean dropout"),
        ("tune.methods=3", "must be each, or a list"),
        ("tune.methods=each lr=0.1,1", "needs a regulariser's range"),
        ("tune.methods=[dropout] l2=0..1", "belongs to none of tune.methods"),
        ("tune.methods=[l1,l2] l2=0", "l2 is off"),
        ("tune.methods=[patience]", "no default range"),
        ("tune.methods=[flips]", "name its components"),
        ("tune.methods=[l2] baseline={lr:1}", "its own search"),
        ("optimizer=sgd,adam optimizer.alhpa=0..1", "no option is called optimizer.alhpa"),
        ("monitor=val/acc,val/loss", "would not compare"),
        ("l2=0..1 data=toy data.folds=3", "samples that chose the winner"),
        ("jobs=1,2", "whole command"),
        ("l2=0..1 tune.trials=0", "tune.trials=0: must be"),
        ("l2=0..1 tune.trials=null", "needs a number"),
        ("l2=0..1 l1=0..1 tune=grid tune.points=101", "10,201 points"),
        ("l2=0..1 baseline={dropout:2}", "dropout=2: must be"),
        ("l2=0..1 -m", "takes no -m"),
    ],
)
def test_invalid_command_is_rejected_before_any_trial(arguments, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        main([*arguments.split(), f"out={tmp_path}/out"])
    assert not (tmp_path / "out").exists()


def test_missing_optuna_is_named_in_error(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Refusal, match="needs Optuna: pip install optuna"):
        main(["l2=0..1"])


def test_help_and_validation_import_no_heavy_library():
    script = (
        "import sys; from reglab.cli import tune; tune.main(['--help']); "
        "assert 'scipy' not in sys.modules; "
        "from reglab.search.tuning.plan import TuningPlan; TuningPlan(['l2=0..1']); "
        "print({'optuna', 'torch', 'scipy.stats'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "trials: 30" in output
    assert output.endswith("set()\n")


def test_option_type_determines_whether_span_is_integer():
    integer = ["batch_size=interval(8,64)", "hidden=16..64", "augment.crop.padding=1..4"]
    real = ["max_norm=1..4", "augment.crop.p=0..1"]
    (request,) = TuningPlan(["augment=crop", *integer, *real]).searches
    assert [range_.span.is_integer for range_ in request.space] == [True] * 3 + [False] * 2


def test_command_line_overrides_ranges_from_experiment(experiment_directory):
    (experiment_directory / "mine.yaml").write_text("""# @package _global_
epochs: 7
tune:
  space:
    lr: 1e-3..1:log
    l1: 0..1
    l2: [0, 1e-6..1e-2:log]
    hidden: [[8], [4, 4]]
    data: {normalize: [true, false]}
hydra: {mode: MULTIRUN, sweeper: {params: {seed: range(5)}}}
""")
    (request,) = TuningPlan(["experiment=mine", "lr=0.3", "l1=0..0.1", "tune=random"]).searches
    assert sorted(map(str, request.space)) == [
        "data.normalize=True,False",
        "hidden=[8],[4,4]",
        "l1=0..0.1",
        "l2=0,1e-06..0.01:log",
    ]
    assert (request.config.epochs, request.config.lr, request.config.seed) == (7, 0.3, 0)


def test_incompatible_values_invalidate_only_their_trial():
    (request,) = TuningPlan(["ema=0,0.9", "swa=0,0.5"]).searches
    with pytest.raises(Refusal, match="choose one"):
        request.build_config({"ema": "0.9", "swa": "0.5"})
    assert request.build_config({"ema": "0.9", "swa": "0"}).ema == 0.9


def test_experiment_file_reproduces_winner_without_original_experiment(experiment_directory):
    fixed = ["experiment=l1_l2", "augment=flips", "logger=none", "+trainer.gradient_clip_val=1"]
    fixed += ["+penalty.own={_target_:my.Penalty,strength:2}"]
    (request,) = TuningPlan(
        [*fixed, "optimizer=sgd,adam", "l2=1e-6..1:log", "out=elsewhere"]
    ).searches
    values = {"optimizer": "adam", "l2": "1e-05"}
    winner = request.build_config(values), request.get_overrides(values)
    text = format_experiment(*winner, range(1, 6), "The winner", "reglab tune\nl2=...")
    save_experiment(experiment_directory, text)

    saved, winner = compose_configs([["experiment=tuned"], [*fixed, "optimizer=adam", "l2=1e-5"]])
    assert saved == winner
    assert compose_config(["experiment=tuned"]).hydra.sweeper.params == {"seed": "range(1,6)"}


def test_edited_experiment_file_is_never_overwritten(tmp_path):
    first = save_experiment(tmp_path, "lr: 1\n")
    assert save_experiment(tmp_path, "lr: 1\n") == first
    first.write_text("lr: 1  # mine\n")
    assert save_experiment(tmp_path, "lr: 1\n").name == "tuned_2.yaml"
    assert first.read_text() == "lr: 1  # mine\n"
