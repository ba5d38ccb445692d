"""`reglab advise`: its decisions on simulated runs with a known optimum, and the real command."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from suggested_commands import run_suggested_commands

from reglab.config.compose import compose_configs
from reglab.errors import Refusal
from reglab.execution.runner import JobRunner
from reglab.execution.stacking.executor import StackingExecutor
from reglab.search.advising.candidates import Candidate, SearchSpace
from reglab.search.advising.evaluator import Evaluator
from reglab.search.advising.stages import Advisor
from reglab.storage.directories import Manifest, RunDirectory, find_runs
from reglab.storage.identity import hash_config
from reglab.training.job import PreflightResult

from faults import KILL
from harness import CliProcess, read_results, run_cli, wait_until

CUSTOM_PENALTIES = """
import reglab

class Own(reglab.Penalty):
    def __init__(self, strength):
        super().__init__()
        self.strength = strength

    def forward(self, step):
        return self.strength * step.outputs.square().mean()

class Broken(reglab.Penalty):
    def forward(self, step):
        raise RuntimeError("out of luck")
"""


class SimulatedExecutor(StackingExecutor):
    """Scores in which lr=0.009 is best and two regularisers help. Each run takes a second."""

    def __init__(self):
        super().__init__()
        self.clock = 0.0

    def check_jobs(self, jobs, is_local):
        return PreflightResult(0, True, [])

    def run_stacks(self, stacks, allocation, display):
        for job in (job for stack in stacks for job in stack):
            options, result = dict(job.config), job.build_result("finished")
            score = 0.8 - abs(np.log(options["lr"] / 0.009)) / 50
            score += {0: 0, 0.1: 0.01, 0.3: 0.03, 0.5: 0.02}.get(np.mean(options["dropout"]), -0.1)
            score += {0: 0, 0.6: 0.02}.get(options["mixup"], 0.005)
            others = (options[name] for name in ("l2", "fgsm", "ema", "r_drop", "cutout", "sam"))
            score -= 0.02 * sum(map(bool, others))
            digest = hash_config(result.config | {"data": {}})  # without the temporary path
            score += np.random.default_rng(int(digest, 16)).normal(0, 0.001)
            result.metrics, result.seconds = {"val/acc": score}, 1
            job.directory.path.mkdir(parents=True, exist_ok=True)
            job.directory.write_history([{"epoch": 1, "train/loss": 0.1, "val/loss": 1}])
            result.write_json(job.directory.result)
            self.clock += 1 / allocation.concurrency
            yield job, result


def build_advisor(overrides, out, executor):
    space = SearchSpace([*overrides, "jobs=2"])
    return Advisor(Evaluator(space, out, JobRunner(executor), time_budget=300, start_time=0), print)


def test_advisor_finds_true_optimum_within_budget_and_replays(tiny, tmp_path, monkeypatch):
    def run_stages():
        executor = SimulatedExecutor()
        monkeypatch.setattr(Evaluator, "elapsed", property(lambda _: executor.clock))
        overrides = [override for override in tiny if not override.startswith(("lr", "dropout"))]
        advisor = build_advisor(overrides, tmp_path, executor)
        advisor.tune_baseline()
        advisor.screen_methods()
        return advisor, advisor.combine_methods(), executor.clock

    advisor, combination, seconds = run_stages()
    assert (advisor.baseline, advisor.overfits) == (Candidate(0.009, 4), True)
    assert {("dropout", "0.3"), ("mixup", "0.6")} <= set(combination.overrides)
    assert not {"l2", "fgsm", "ema", "cutout", "sam"} & set(advisor.shortlist)
    assert "swap_noise" not in advisor.screened
    assert "augment.crop.padding" in advisor.screened
    assert seconds < 0.8 * 300  # the rest is for the test
    assert run_stages()[1:] == (combination, 0)


@pytest.mark.parametrize("spent", [100, 1000])
def test_budget_spent_before_screening_raises(tiny, tmp_path, monkeypatch, spent):
    executor = SimulatedExecutor()
    monkeypatch.setattr(Evaluator, "elapsed", property(lambda _: spent + executor.clock))
    advisor = build_advisor(tiny, tmp_path, executor)
    advisor.tune_baseline()
    with pytest.raises(Refusal, match=r"advise\.minutes=5 is too small"):
        advisor.screen_methods()


def test_explicit_options_stay_fixed_and_others_are_disabled(tiny):
    space = SearchSpace([*tiny, "l2=0.5", "augment=hflip"])
    assert not {"l2", "dropout", "augment.hflip.p"} & space.methods.keys()
    config = space.build_config(Candidate(9, 9).add_option("augment.crop.padding", "2"), 0)
    assert (config.l2, config.lr, config.epochs, list(config.augment)) == (
        0.5,
        0.1,
        4,
        ["hflip", "crop"],
    )
    assert SearchSpace([]).build_config(Candidate(1, 1), 0).dropout == 0


def test_command_on_random_labels_with_custom_penalties_resumes_after_kill(tmp_path, monkeypatch):
    generator = np.random.default_rng(0)
    np.savez(
        tmp_path / "a.npz", x=generator.normal(size=(300, 4)), y=generator.integers(2, size=300)
    )
    (tmp_path / "mine.py").write_text(CUSTOM_PENALTIES)
    (tmp_path / "conf/penalty").mkdir(parents=True)
    (tmp_path / "conf/penalty/own.yaml").write_text("own: {_target_: mine.Own, strength: 0.1}")
    (tmp_path / "conf/penalty/broken.yaml").write_text("broken: {_target_: mine.Broken}")
    # Most methods are fixed and the budget is ample, so the search ends after trying the others.
    monkeypatch.chdir(tmp_path)
    searched = ("l2", "penalty", "augment")
    fixed = [
        f"{k}={int(k == 'members')}" for k in SearchSpace([]).methods if not k.startswith(searched)
    ]
    arguments = [
        "advise",
        "data=arrays",
        "data.root=a.npz",
        "hidden=8",
        "epochs=3",
        *fixed,
        "out=out",
    ]
    command = CliProcess(*arguments, cwd=tmp_path)
    wait_until(lambda: "Without regularisers" in command.output)
    os.kill(command.process.pid, KILL)
    command.wait_for_exit()
    mtimes = {
        run.path: run.result.stat().st_mtime_ns
        for run in find_runs(tmp_path / "out/screening")
        if run.read_result().is_final
    }
    entries = json.loads((tmp_path / "out/advise.json").read_text())["entries"]

    completed = run_cli(*arguments, cwd=tmp_path)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert all((path / "result.json").stat().st_mtime_ns == mtime for path, mtime in mtimes.items())
    assert (
        json.loads((tmp_path / "out/advise.json").read_text())["entries"][: len(entries)] == entries
    )
    headline, *notes = Manifest.from_directory(tmp_path / "out").advice
    assert headline.startswith("Nothing helps")
    assert "penalty.broken could not run: RuntimeError: out of luck" in notes
    assert headline in (tmp_path / "out/report.html").read_text("utf-8")

    screened, tested = read_results(tmp_path / "out/screening"), read_results(tmp_path / "out")
    assert any("own" in result.config["penalty"] for result in screened)
    assert not [name for result in screened for name in result.metrics if name.startswith("test/")]
    assert {r.config["seed"] for r in screened}.isdisjoint(r.config["seed"] for r in tested)
    assert run_cli("predict", "out", "a.npz", cwd=tmp_path).returncode == 0
    assert completed.stdout.count("Nothing helps") == completed.stdout.count("Run to use") == 1
    commands = run_suggested_commands(completed.stdout, tmp_path / "out", tmp_path)
    assert [command[1] for command in commands] == ["train", "train", "predict"]
    assert commands[1][2].endswith("advice.yaml")
    advised = RunDirectory(Path(commands[2][2])).read_result().config
    assert (advised["l2"], advised["penalty"]) == (0, {})

    (tmp_path / "conf/experiment").mkdir()
    shutil.copy(tmp_path / "out/advice.yaml", tmp_path / "conf/experiment")
    (config,) = compose_configs([["experiment=advice"]])
    assert (config.l2, config.penalty, config.optimizer.name) == (0, {}, "adamw")
    assert "already done" in run_cli("train", "experiment=advice", "out=out", cwd=tmp_path).stdout
    assert "other options" in run_cli(*arguments, "hidden=9", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("advise.minutes=0", "above 0"),
        ("data.folds=3", "needs a held-out test set"),
        ("-m", "takes no -m"),
        ("l2=0,1", "several values"),
    ],
)
def test_invalid_request_is_rejected(tmp_path, option, message):
    completed = run_cli("advise", "data=toy", option, cwd=tmp_path)
    assert (completed.returncode, message in completed.stderr) == (2, True)


@pytest.mark.parametrize("data", [[], ["data=table", "data.root=a.csv", "data.target=y"]])
def test_advised_overrides_reproduce_tested_config(data):
    space, candidate = (
        SearchSpace(data),
        Candidate(0.002, 30).add_option("mixup", "0.2").add_option("ema", "0.9"),
    )
    (config,) = compose_configs(
        [[*data, "mixup=0.2", "ema=0.9", *space.get_training_overrides(candidate)]]
    )
    assert config.to_dict() == space.build_config(candidate, 0).to_dict()
    assert "l2=0" not in space.get_training_overrides(candidate)
