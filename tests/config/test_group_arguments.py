"""Sweeps over a group's choices, with an argument that only some of them have."""

import pytest

import reglab
from reglab.config.compose import compose_configs
from reglab.config.overrides import create_parser, expand_sweep
from reglab.errors import Refusal

from harness import read_results, run_cli

MODULE = """
from reglab import Learner

class Scaled(Learner):
    def __init__(self, alpha, **parts):
        super().__init__(**parts)
        self.alpha = alpha

    def training_step(self, batch, batch_idx):
        return self.alpha * super().training_step(batch, batch_idx)
"""


def compose_sweep(command):
    return compose_configs(expand_sweep(create_parser(), command.split(), {}, {}))


@pytest.mark.parametrize(
    ("command", "group", "argument"),
    [
        ("scheduler=cosine,plateau scheduler.factor=0.1,0.3", "scheduler", "factor"),
        ("data=fashion_mnist,toy data.noise=0.1,0.3", "data", "noise"),
        ("loss=auto,huber loss.delta=0.1,0.3", "loss", "delta"),
        ("data=toy,table scheduler.warmup=0.1,0.3", "scheduler", "warmup"),  # table selects it
    ],
)
def test_argument_applies_to_the_choices_that_have_it(command, group, argument):
    values = [getattr(config, group).arguments.get(argument) for config in compose_sweep(command)]
    assert values == [None, None, 0.1, 0.3]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("scheduler.factr=0.1", "scheduler.factr: did you mean scheduler.factor"),
        ("scheduler.warmup=0.1", "no option is called scheduler.warmup"),
        ("optimizer.alpha=0.1", "optimizer.alpha: no swept optimizer has arguments"),
    ],
)
def test_argument_that_no_choice_has_is_refused(override, message):
    with pytest.raises(Refusal, match=message):
        compose_sweep(f"scheduler=cosine,plateau {override}")


@pytest.mark.parametrize("alphas", [[0.2, 2], [0.2]])
def test_choice_without_the_argument_runs_once(tmp_path, alphas):
    (tmp_path / "conf/module").mkdir(parents=True)
    (tmp_path / "conf/module/mine.yaml").write_text("_target_: scaled.Scaled\nalpha: 1\n")
    (tmp_path / "scaled.py").write_text(MODULE)
    sweep = ["module=learner,mine", f"module.alpha={','.join(map(str, alphas))}"]
    options = ["data=toy", "hidden=[4]", "epochs=1", "jobs=1", "out=out"]
    completed = run_cli("train", "-m", *sweep, *options, cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr
    modules = [result.config["module"] for result in read_results(tmp_path / "out")]
    assert [module.get("alpha") for module in modules] == [None, *alphas]
    assert "module.alpha=null" not in completed.stdout


def test_python_sweep_runs_the_choice_without_the_argument_once(tmp_path):
    options = {"scheduler": ["cosine", "plateau"], "scheduler.factor": [0.1, 0.3]}
    reglab.sweep(options, data="toy", hidden=[[4]], epochs=1, jobs=1, out=tmp_path, quiet=True)
    factors = [result.config["scheduler"].get("factor") for result in read_results(tmp_path)]
    assert factors == [None, 0.1, 0.3]
