"""Searches over conditions and methods, controls for custom regularisers, and the answer."""

import os
import shlex
import shutil
import signal
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from suggested_commands import run_suggested_commands

from reglab.config.compose import compose_configs
from reglab.config.overrides import normalize_override
from reglab.search.final_comparison import build_train_arguments
from reglab.search.tuning.methods import disable_searched_regularizers
from reglab.search.tuning.plan import TuningPlan
from reglab.search.tuning.ranges import Span
from reglab.storage.directories import Manifest
from reglab.storage.searches import SearchSummary

from harness import ROOT, CliProcess, read_results, run_cli, wait_until

CUSTOM_CODE = """
import reglab

class Nothing(reglab.Penalty):
    def __init__(self, strength):
        super().__init__()

    def forward(self, step):
        return 0 * step.outputs.sum()

class Plain(reglab.Learner):
    def __init__(self, *args, alpha, **kwargs):
        super().__init__(*args, **kwargs)
"""
METHODS = ["tune.methods=[dropout,l2,nothing]", "dropout=0..0.5", "lr=0.01..0.5:log"]
STUDY = [*METHODS, "data.train_size=40,90", "tune.trials=3", "tune.startup=2", "tune.seeds=3"]


def create_project(directory):
    files = {
        "custom.py": CUSTOM_CODE,
        "conf/penalty/nothing.yaml": "nothing: {_target_: custom.Nothing, strength: 0.01}",
        "conf/module/plain.yaml": "{_target_: custom.Plain, alpha: 0.5}",
        "conf/experiment/mine.yaml": "defaults: [{override /penalty: nothing}]\nepochs: 2",
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(create_project(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.fixture(scope="module")
def options(tiny):
    return [*tiny, "logger=none", "references=false", "jobs=1"]


@pytest.fixture(scope="module")
def study(options, tmp_path_factory):
    """The output directory and the terminal output of 2 conditions × 4 methods."""
    directory = create_project(tmp_path_factory.mktemp("study"))
    completed = run_cli("tune", *options, *STUDY, "out=out", cwd=directory)
    assert (completed.returncode, completed.stderr) == (0, "")
    return directory / "out", completed.stdout


def describe_searches(*arguments):
    searches = TuningPlan(list(map(normalize_override, arguments))).searches
    return {search.label: " ".join(map(str, search.space)) for search in searches}


def get_headline(out):
    return (out / "report.html").read_text("utf-8").partition("<h1>")[2].partition("</h1>")[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "tune.methods=each lr=0.1,1 l2=0,1e-4..1:log mixup=0,0.5 mixup_alpha=1,2",
            {
                "baseline": "lr=0.1,1",
                "l2": "lr=0.1,1 l2=0.0001..1:log",
                "mixup": "lr=0.1,1 mixup_alpha=1,2",
            },
        ),
        (
            "tune.methods=[batch_norm,crop,nothing,plain,l1+l2] penalize_bias=true,false",
            {
                "baseline": "",
                "batch_norm": "",
                "crop": "augment.crop.padding=1..4",
                "nothing": "penalty.nothing.strength=0.001..0.1:log",
                "plain": "module.alpha=0.05..5:log",
                "l1+l2": "penalize_bias=True,False l1=1e-06..0.001:log l2=1e-05..0.01:log",
            },
        ),
        (
            "tune.methods=each penalty=none,nothing penalty.nothing.strength=0,0.1,1",
            {"baseline": "", "nothing": "penalty.nothing.strength=0.1,1"},
        ),
        (
            "data=toy,fashion_mnist data.noise=1,2 lr=0.1,1",
            {
                "data=toy data.noise=1 baseline": "lr=0.1,1",
                "data=toy data.noise=2 baseline": "lr=0.1,1",
                "data=fashion_mnist baseline": "lr=0.1,1",
            },
        ),
        (
            "conditions=[optimizer] optimizer=sgd,adam l1=0,1 l2=0,1",
            {
                "optimizer=sgd baseline": "",
                "optimizer=sgd l1+l2": "l1=0,1 l2=0,1",
                "optimizer=adam baseline": "",
                "optimizer=adam l1+l2": "l1=0,1 l2=0,1",
            },
        ),
    ],
)
def test_ranges_are_assigned_to_conditions_and_methods(project, arguments, expected):
    assert describe_searches(*arguments.split()) == expected


@pytest.mark.parametrize("fixed", [[], ["penalty=nothing", "augment=flips"], ["experiment=mine"]])
def test_each_method_has_the_others_off(project, fixed):
    plan = TuningPlan([*fixed, "tune.methods=[dropout,nothing,hflip,plain]"])
    for search in plan.searches:
        for config in map(search.build_config, search.extremes or [{}]):
            enabled = {*config.penalty, *config.augment, config.module.name} - {"learner", "vflip"}
            enabled |= {"dropout"} if config.dropout else set()
            assert enabled == {search.method} - {"baseline"}
            assert ("vflip" in config.augment) == ("augment=flips" in fixed)


@given(st.floats(0, 0.6), st.integers(2, 9))
def test_span_that_excludes_low_never_gives_zero(value, count):
    span = Span(0, 0.6, excludes_low=True)
    points = list(map(float, span.get_points(count)))
    assert points == pytest.approx([0.6 * (i + 1) / count for i in range(count)], abs=1e-3)
    assert 0 < float(span.format_value(value)) == pytest.approx(value, abs=1.1e-3)


@pytest.mark.parametrize(
    ("range_", "value", "expected"),
    [
        ("lr=0.01..1:log", "0.95", "0.01..10:log"),
        ("lr=0.01..1:log", "0.0101", "0.001..1:log"),
        ("lr=0.01..1:log", "0.1", "None"),
        ("dropout=0..0.8", "0.79", "0..0.9"),
        ("dropout=0..0.8", "0.001", "None"),
        ("mixup=0..1", "1", "None"),
        ("batch_size=8..64", "8", "4..64"),
        ("batch_size=1..64", "1", "None"),
    ],
)
def test_range_is_widened_only_to_valid_values(range_, value, expected):
    (search,) = TuningPlan([range_]).searches
    assert str(search.find_wider_span(search.space[0], {search.space[0].key: value})) == expected


def test_argument_applies_only_to_the_choice_that_has_it(project):
    (search,) = TuningPlan(["module=learner,plain", "module.alpha=1..4"]).searches
    assert search.space[1].span.is_integer
    assert search.build_config({"module": "plain", "module.alpha": "2"}).module.alpha == 2
    assert search.filter_values({"module": "learner", "module.alpha": "2"}) == {"module": "learner"}


@pytest.mark.parametrize(
    ("fixed", "range_"),
    [
        ("penalty=nothing", "penalty.nothing.strength=0.1..1"),
        ("+penalty.own={_target_:custom.Nothing,strength:1}", "penalty.own.strength=0.1..1"),
        ("augment=crop", "augment.crop.p=0..1"),
        ("module=plain", "module.alpha=0..1"),
        ("mixup=1", "mixup_alpha=0.1..1"),
    ],
)
def test_control_is_the_winner_without_the_regularizer(project, fixed, range_):
    plan = TuningPlan([fixed, range_, "lr=0.1..1"])
    (search,) = plan.searches
    winner = search.get_overrides({search.space[0].key: "0.7", "lr": "0.3"})
    control = disable_searched_regularizers(plan.composer, winner, search.space)
    arguments = build_train_arguments(plan.composer.build_config(control), control, "reglab tune")
    actual, expected = compose_configs([arguments, ["lr=0.3"]])
    assert actual.to_dict() == expected.to_dict()


def test_every_method_gets_the_same_number_of_trials(study):
    trials = pd.read_csv(study[0] / "trials.csv")
    assert trials.groupby(["data.train_size", "method"]).size().tolist() == [3] * 8
    for method, option in [("dropout",) * 2, ("l2",) * 2, ("nothing", "penalty.nothing.strength")]:
        assert ((trials[option] > 0) == (trials.method == method)).all()
    assert trials[trials.trial == 1].lr.nunique() == 1  # the methods start from the same draws
    runs = read_results(study[0] / "trials")
    assert not [name for run in runs for name in run.metrics if name.startswith("test/")]


def test_final_comparison_pairs_each_winner_with_its_tuned_baseline(study):
    out, _ = study
    trials = pd.read_csv(out / "trials.csv").query("status == 'finished'")
    winners = trials.loc[trials.groupby(["data.train_size", "method"])["val/acc"].idxmax()]
    rows = []
    for run in read_results(out):
        names = [*run.config["penalty"], *(key for key in ("dropout", "l2") if run.config[key])]
        (method,) = names or ["baseline"]
        size, seed = run.config["data"]["train_size"], run.config["seed"]
        rows.append((size, method, seed, run.config["lr"], run.metrics["test/acc"]))
    runs = pd.DataFrame(rows, columns=["size", "method", "seed", "lr", "acc"])
    runs = runs.set_index(["size", "method", "seed"]).sort_index()
    table = pd.read_csv(out / "comparison.csv").set_index(["data.train_size", "method"])
    assert (len(runs), len(table)) == (24, 8)
    for (size, method), winner in winners.set_index(["data.train_size", "method"]).iterrows():
        assert runs.lr[size, method].to_dict() == dict.fromkeys([1, 2, 3], winner.lr)
        if method != "baseline":
            row, gains = (
                table.loc[size, method],
                runs.acc[size, method] - runs.acc[size, "baseline"],
            )
            assert row.difference_mean == pytest.approx(gains.mean())
            assert row.difference_ci95 == pytest.approx(stats.t.ppf(0.975, 2) * gains.sem())
            assert float(row.strength) == winner.get(method, winner["penalty.nothing.strength"])
    assert Manifest.from_directory(out).baseline == {"dropout": 0, "l2": 0, "penalty": "none"}


def test_killed_study_resumes_to_the_same_trials(study, options, project):
    def read_trials(out):
        return pd.read_csv(out / "trials.csv").drop(columns="seconds")

    arguments = ["tune", *options, *STUDY, "tune.seeds=0", "out=out"]
    command = CliProcess(*arguments, cwd=project)
    wait_until(lambda: any(project.glob("out/trials/40_l2_*trial-002_*/result.json")))
    os.killpg(command.process.pid, signal.SIGKILL)
    command.wait_for_exit()
    completed = run_cli(*arguments, cwd=project)
    assert " of 24 trials already done" in completed.stdout
    pd.testing.assert_frame_equal(read_trials(project / "out"), read_trials(study[0]))
    extended = run_cli(*arguments, "tune.methods=[dropout,l2,nothing,l1]", cwd=project)
    assert "24 of 30 trials already done" in extended.stdout
    refused = run_cli("tune", *options, "lr=0.1,1", "out=out", cwd=project)
    assert "has searches by condition or method" in refused.stderr


def test_commands_suggested_after_a_study_run(study):
    out, output = study
    commands = run_suggested_commands(output, out, out.parent)
    assert [command[1] for command in commands[:4]] == ["train", "train", "predict", "report"]


def test_gain_of_lr_is_not_credited_to_a_penalty_that_does_nothing(options, project):
    ranges = ["lr=0.0001", "lr=0.1..0.2", "penalty.nothing.strength=0.1..1", "tune=grid"]
    fixed = [*options, "penalty=nothing", "tune.points=2", "tune.seeds=4"]
    completed = run_cli("tune", *fixed, *ranges, "out=out", cwd=project)
    assert (completed.returncode, completed.stderr) == (0, "")
    out = project / "out"
    assert get_headline(out).startswith("Use lr=0.2 penalty=none. Its gain against the baseline")
    assert pd.read_csv(out / "comparison.csv").set_index("method").difference_mean["nothing"] == 0

    page = (out / "report.html").read_text("utf-8")
    for text in ("lr=0.2 is at the edge of 0.1..0.2", "Trials by lr", "4 of 4 trials, best first"):
        assert text in page
    commands = run_suggested_commands(completed.stdout, out, project)
    (wider,) = (command for command in commands if "lr=0.1..0.25" in command)
    assert "lr=0.0001" in wider
    # `commands[0]` trains the advised setting, and `commands[1]` uses one of its runs.
    (config,) = compose_configs([commands[0][2:]])
    assert (config.lr, config.penalty, "penalty-none_lr-0.2" in commands[1][2]) == (0.2, {}, True)


@pytest.mark.parametrize(
    ("control_scores", "expected"),
    [
        ([0.89, 0.91, 0.86], "None of that is shown to come from penalty.nothing.strength="),
        ([0.5, 0.501, 0.502], "Against the same setting without it, penalty.nothing.strength="),
    ],
)
def test_headline_separates_the_regularizer_from_lr(options, project, control_scores, expected):
    ranges = ["lr=0.0001", "lr=0.1..0.2", "penalty.nothing.strength=0.1..1", "tune.trials=1"]
    run_cli("tune", *options, "penalty=nothing", *ranges, "tune.seeds=3", "out=out", cwd=project)
    scores = {"baseline": [0.3, 0.31, 0.32], "winner": [0.9] * 3, "control": control_scores}
    for finalist in SearchSummary.from_directory(project / "out").finalists:
        for digest, score in zip(finalist.digests, scores[finalist.role], strict=True):
            (path,) = project.glob(f"out/*_{digest}")
            (result,) = read_results(path)
            result.metrics |= {"val/acc": score, "test/acc": score}
            result.write_json(path / "result.json")
            (path / "jackknife.json").unlink()
    assert run_cli("report", "out", cwd=project).returncode == 0
    assert expected in get_headline(project / "out")


def test_method_needs_no_range_and_one_condition_has_one_headline(options, project):
    arguments = ["tune.methods=[batch_norm,l2]", "l2=0,10,20", "tune.seeds=2", "out=out"]
    completed = run_cli("tune", *options, *arguments, cwd=project)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert pd.read_csv(project / "out/trials.csv").method.tolist() == ["l2"] * 2
    methods = pd.read_csv(project / "out/comparison.csv").method
    assert sorted(methods) == ["baseline", "batch_norm", "l2"]
    assert "batch_norm=true. Its gain against the baseline" in get_headline(project / "out")


def test_commands_suggested_without_a_test_run(options, project):
    arguments = ["experiment=mine", "penalty.nothing.strength=0.1..1", "tune.trials=1"]
    out = project / "my résults"
    completed = run_cli("tune", *options, *arguments, "tune.seeds=0", f"out={out}", cwd=project)
    commands = run_suggested_commands(completed.stdout, out, project)
    assert commands[0] == ["reglab", "train", f"experiment={out.as_posix()}/tuned.yaml"]
    assert "tune.seeds=5" in commands[-1]


def test_search_of_format_2_keeps_its_range_over_train_size(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/format_2_project/search", tmp_path / "search")
    for arguments, is_plain in [([f"out={shlex.quote(str(out))}"], True), ([], False)]:
        plan = TuningPlan(["data=toy", "data.train_size=10,20", "lr=0.1,1", *arguments])
        assert plan.is_plain == is_plain
