"""Every command that a report suggests runs as it is printed."""

import html
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reglab import processes
from reglab.report.answers import build_answer
from reglab.report.recommendations import recommend_grid_values
from reglab.report.report_data import load_report_data
from reglab.report.suggestions import replace_overrides
from reglab.storage.directories import Manifest

from harness import run_cli

SMALL = ["hidden=[8]", "logger=none", "references=false", "accelerator=cpu", "jobs=1"]
CASES = {
    "one run": (["data=digits", "epochs=2"], ["epochs=4", "seed=range(5)", "evaluate"]),
    "diverged run": (["data=toy", "lr=1e9"], ["lr=0.01,0.1,1"]),
    "diverged setting": (["-m", "data=toy", "lr=0.01,1e9"], ["lr=0.01,0.03,0.1,0.3", "evaluate"]),
    "table": (
        ["-m", "data=table", "data.root=my table.csv", "data.target=y", "epochs=3", "select=last",
         "l2=0,0.01", "seed=0,1,2"],
        ["data.folds=5", "predict"],
    ),
    "arrays": (["data=arrays", "data.root=a.npz", "epochs=1"], ["predict"]),
    "images": (["data=image_folder", "data.root=images", "data.size=8", "epochs=1"], ["predict"]),
    "conditions": (
        ["-m", "data=toy", "data.train_size=10,20", "data.noise=1,2", "l2=0,0.1", "epochs=2"],
        ["seed=range(5)", "--format=latex", "--where=data.train_size=20"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_suggested_commands_succeed(name, tmp_path):
    x = np.random.default_rng(0).normal(size=(120, 3))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.where(x.sum(1) > 0, "yes", "no")})
    table.to_csv(tmp_path / "my table.csv", index=False)
    np.savez(tmp_path / "a.npz", x=x, y=x.sum(1))
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 8, 8, 3))):
        path = (
            tmp_path / "images" / ("train", "test")[index > 29] / "ab"[index % 2] / f"{index}.png"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    arguments, expected_parts = CASES[name]
    out, backup = tmp_path / "the study", tmp_path / "backup"
    output = run_cli("train", *arguments, *SMALL, f"out={out}", cwd=tmp_path).stdout
    printed = re.findall(r"^  (reglab .*)$", output.partition("\nNext:\n")[2], re.MULTILINE)
    page = (out / "report.html").read_text("utf-8")
    commands = list(map(html.unescape, re.findall(r'<pre class="command">(.*?)</pre>', page)))
    assert commands[: len(printed)] == printed
    assert "penalty" not in output  # none that is enabled diverges
    assert output.endswith(f"{printed[-1]}\n")
    assert [part for part in expected_parts if part not in " ".join(commands)] == []

    shutil.copytree(out, backup)
    for command in commands:
        process = run_cli(*shlex.split(command)[1:], cwd=tmp_path)
        assert process.returncode == 0, f"{command}\n{process.stderr}"
        shutil.rmtree(out)
        shutil.copytree(backup, out)


@pytest.mark.parametrize(
    ("key", "best", "others", "expected"),
    [
        ("l2", 1e-3, [0.0, 1e-4], "0,0.0001,0.001,0.01"),
        ("l2", 1e-4, [1e-3], "1e-05,0.0001,0.001"),
        ("dropout", 0.5, [0.0, 0.2], "0,0.2,0.5,0.8"),
        ("ema", 0.99, [0.0, 0.9], "0,0.9,0.99,0.995"),
        ("batch_size", 32, [64], "16,32,64"),
        ("batch_size", 1, [2], None),
        ("max_norm", 1.0, [0.0], "0,0.5,1"),
    ],
)
def test_grid_is_extended_by_a_valid_value(study, key, best, others, expected):
    study.run(0.9, **{key: best})
    for value in others:
        study.run(0.8, **{key: value})
    (recommendation,) = recommend_grid_values(study.compare())
    assert recommendation.overrides.get(key) == expected


def test_override_keeps_its_position_and_prefix():
    arguments = ["+trainer.x=1", "out=a", "lr=1", "seed=0", "lr=2"]
    edited = replace_overrides(arguments, {"trainer.x": "2", "out": None, "lr": "3", "l2": "4"})
    assert edited == ["+trainer.x=2", "lr=3", "seed=0", "l2=4"]


@pytest.mark.parametrize("platform", ["linux", "win32"])
@given(arguments=st.lists(st.text("ab =\\'\"$[,é", min_size=1)))
def test_split_command_inverts_join_command(platform, arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes.sys, "platform", platform)
        assert processes.split_command(processes.join_command(arguments)) == arguments


def test_more_seeds_take_each_command_that_added_settings(study):
    for dropout in (0.0, 0.2, 0.5):
        study.run(0.8 - dropout, dropout=dropout)
    grids = ["dropout=0", "dropout=0,0.2", "dropout=0.5"]
    Manifest(commands=[f"reglab train -m {grid}" for grid in grids]).to_directory(study.out)
    suggestions = build_answer(load_report_data([study.out], study.out)).suggestions
    commands = [shlex.split(s.command) for s in suggestions if "seed=range(5)" in s.command]
    assert [words[3] for words in commands] == grids[1:]


@pytest.mark.parametrize(
    ("python", "expected"), [("python", "reglab"), (".venv/bin/python", ".venv/bin/reglab")]
)
def test_reglab_is_taken_from_the_environment_that_trained(study, python, expected):
    study.run()
    Manifest(commands=[f"{python} train.py"]).to_directory(study.out)
    command = build_answer(load_report_data([study.out], study.out)).suggestions[-1].command
    assert Path(processes.split_command(command)[0]) == Path(expected)
