"""A result is tied to the fingerprints of its data and its code."""

import ast
import os
import shutil
import subprocess
import sys
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import reglab
from reglab.config.compose import compose_configs
from reglab.errors import Refusal
from reglab.files import is_library_path
from reglab.storage.directories import find_runs, has_code_changed
from reglab.sweeps.fingerprint import CodeReader, serialize_ast

from harness import ROOT, read_results, run_cli

TOY_OVERRIDES = ["data=toy", "hidden=[3]", "epochs=2", "logger=none", "jobs=1", "accelerator=cpu"]
FAST_OPTIONS = {"hidden": [3], "epochs": 1, "logger": "none", "accelerator": "cpu", "quiet": True}


def edit_file(file, old, new):
    text = file.read_text("utf-8")
    assert old in text
    file.write_text(text.replace(old, new), "utf-8")


def test_edit_reruns_only_affected_runs_and_never_pools_versions(project):
    def run_seeds(seeds):
        arguments = ["-m", *TOY_OVERRIDES, "penalty=none,orthogonality", f"seed={seeds}", "out=out"]
        return run_cli("train", *arguments, cwd=project)

    run_seeds("0,1")
    edit_file(project / "penalties.py", "terms = []", "terms = [  # a comment\n        ]")
    edit_file(project / "penalties.py", "which penalises", "that penalises")
    with (project / "penalties.py").open("a") as file:
        file.write("\ndef unrelated(): return 1\n")
    assert "4 of 4 already done" in run_seeds("0,1").stdout

    edit_file(project / "penalties.py", "self.strength = strength", "self.strength = undefined")
    assert (run_seeds("0,1").returncode, len(read_results(project / "out"))) == (2, 4)

    edit_file(project / "penalties.py", "self.strength = undefined", "self.strength = 2 * strength")
    assert "1 of 4 already done" in run_seeds("0,2").stdout
    summary = pd.read_csv(project / "out/summary.csv").set_index("penalty")
    assert summary["n"].to_dict() == {"none": 3, "orthogonality": 2}
    assert len(find_runs(project / "out/superseded")) == 2
    assert "not started" not in run_cli("report", project / "out").stdout

    both = [project / "out", project / "out/superseded", "--out", project / "both"]
    assert run_cli("report", *both).returncode == 0
    assert sorted(pd.read_csv(project / "both/summary.csv")["n"]) == [2, 2, 3]


def test_edit_takes_effect_in_same_process(project):
    def get_penalty_value():
        run = reglab.train(data="toy", penalty="orthogonality", out="out", **FAST_OPTIONS)
        return run.metrics["penalty/orthogonality"]

    before = get_penalty_value()
    edit_file(project / "penalties.py", "return self.strength *", "return 10 * self.strength *")
    assert get_penalty_value() == pytest.approx(10 * before, rel=1e-5)


def test_search_refuses_to_resume_with_edited_code(project):
    options = [*TOY_OVERRIDES, "penalty=orthogonality", "lr=0.01..0.1", "tune.seeds=0", "out=out"]
    assert run_cli("tune", *options, "tune.trials=1", cwd=project).returncode == 0
    edit_file(project / "penalties.py", ".square()", ".abs()")
    assert "code has been edited" in run_cli("tune", *options, cwd=project).stderr


@pytest.mark.parametrize(
    ("source", "is_dependent"),
    [
        ("from helpers.maths import half\nX = half", True),
        ("import helpers.maths as m\nX = m.half", True),
        ("import helpers.maths\nX = helpers.maths.half", True),
        ("from helpers import maths\nX = maths.half", True),
        ("from helpers import half\nX = half", True),
        ("from helpers.maths import *\nX = half", True),
        ("def X():\n    from helpers.maths import half\n    return half", True),
        ("try:\n from helpers import half\nexcept OSError:\n from os import half\nX = half", True),
        ("from helpers import half\nR = []\nadd = R.append\n@add\ndef f(): half()\nX = R", True),
        ("from helpers.maths import half, third\nX = third", False),
    ],
)
def test_fingerprint_follows_imports(project, source, is_dependent):
    (project / "helpers").mkdir()
    (project / "helpers/__init__.py").write_text("from .maths import half")
    (project / "helpers/maths.py").write_text("TWO = 2\ndef half(): 1 / TWO\ndef third(): 1 / 3")
    (project / "own.py").write_text(source)
    config = compose_configs([["+penalty.own={_target_:own.X}"]])[0].to_dict()
    before = CodeReader().get_fingerprint(config)
    edit_file(project / "helpers/maths.py", "TWO = 2", "TWO = 2.5")
    assert (CodeReader().get_fingerprint(config) != before) == is_dependent


def test_import_edit_changes_fingerprint_but_syntax_error_does_not(project):
    (project / "own.py").write_text("from torch import abs as size\nX = size")
    config = compose_configs([["+penalty.own={_target_:own.X}"]])[0].to_dict()
    before = CodeReader().get_fingerprint(config)
    edit_file(project / "own.py", "abs", "square")
    assert has_code_changed(before, CodeReader().get_fingerprint(config))
    edit_file(project / "own.py", "X = size", "X = (")
    assert not has_code_changed(before, CodeReader().get_fingerprint(config))


def test_fingerprint_is_independent_of_python_version(project):
    """The expected digest was computed under Python 3.12, 3.13, 3.14 and 3.15."""
    shutil.copy(ROOT / "tests/stored/format_2_project/penalties.py", project / "own.py")
    with (project / "own.py").open("a", encoding="utf-8") as file:
        file.write("from math import pi\nprint(f'{pi:{1}.{2}f}' '' f'{pi=}', u'\\U0001fae9')")
    config = compose_configs([["+penalty.own={_target_:own.Quartic}"]])[0].to_dict()
    assert CodeReader().get_fingerprint(config)["user"] == "9ee576d0"


def test_serialized_ast_differs_for_different_code():
    sources = [
        *("x = 0", "x = 0.0", "x = False", "x = None", "x = ''", "x = b''", "x = ...", "x = 'x'"),
        *("f(a, b)", "f((a, b))", "f(a)(b)", "f(a(b))", "f(a=b)", "f(**b)", "a - b - c"),
        *("a - (b - c)", "a[b:]", "a[:b]", "f'{a!r}'", "f'{a}'", "f'{a:b}'", "{**a, b: c}"),
        *("{a: b, **c}", "if a:\n b\n c", "if a:\n b\nelse:\n c", "if a:\n b\nc"),
    ]
    assert len({serialize_ast(ast.parse(source)) for source in sources}) == len(sources)


def test_fingerprint_handles_deep_expression_and_ignores_site_packages(project):
    (packages := project / "venv/lib/site-packages").mkdir(parents=True)
    sys.path.append("conf/../venv/lib/site-packages")
    (packages / "library.py").write_text("ONE = 1")
    (project / "own.py").write_text("from library import ONE\nX = ONE" + " + ONE" * 1500)
    config = compose_configs([["+penalty.own={_target_:own.X}"]])[0].to_dict()
    before = CodeReader().get_fingerprint(config)
    edit_file(packages / "library.py", "1", "2")
    assert CodeReader().get_fingerprint(config) == before
    edit_file(project / "own.py", "X = ONE", "X = -ONE")
    assert has_code_changed(before, CodeReader().get_fingerprint(config))


@pytest.mark.parametrize(
    ("definition", "change"),
    [
        ("value = [1, 2]", "value[0] = 3"),
        ("value = {'a': [1]}", "value['a'].append(2)"),
        ("import numpy; value = numpy.zeros(5000)", "value[2500] = 1"),
        ("import torch; value = torch.zeros(5000)", "value[2500] = 1"),
        ("class Settings: pass\nvalue = Settings()", "value.size = 2"),
    ],
)
def test_fingerprint_covers_globals_read_by_notebook_class(monkeypatch, definition, change):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    exec(f"{definition}\nclass Own:\n def forward(self): return value", vars(main))
    config = {"penalty": {"own": {"_target_": "__main__.Own"}}}
    before = CodeReader().get_fingerprint(config)
    assert not has_code_changed(before, CodeReader().get_fingerprint(config))
    exec(change, vars(main))
    assert has_code_changed(before, CodeReader().get_fingerprint(config))


@pytest.mark.parametrize("name", ["site-packages", "dist-packages"])
def test_library_path_detection_includes_debian_layout(tmp_path, name):
    assert is_library_path(tmp_path / name / "torch/hub.py")
    assert not is_library_path(tmp_path / f"my-{name}" / "models.py")


def test_edited_data_source_triggers_rerun(extended):
    def train_bars():
        return reglab.train(data="bars", out="out", **FAST_OPTIONS)

    before = train_bars()
    edit_file(extended / "bars.py", "default_rng(0)", "default_rng(10)")
    assert train_bars().data_fingerprint != before.data_fingerprint
    assert len(read_results(extended / "out/superseded")) == 1


def test_fork_edit_changes_fingerprint_but_version_upgrade_does_not(tmp_path):
    for directory in ("src", "conf"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    source = tmp_path / "src/reglab"
    script = """
from reglab.config.compose import compose_configs
from reglab.sweeps.fingerprint import CodeReader
print([CodeReader().get_fingerprint(c.to_dict()) for c in compose_configs([[], ["l2=1"]])])
"""

    def compute_fingerprints():
        environment = os.environ | {"PYTHONPATH": str(source.parent)}
        return eval(
            subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
        )

    def get_stale_flags():
        return list(map(has_code_changed, first, compute_fingerprints()))

    first = compute_fingerprints()
    edit_file(source / "report/verdict.py", "No run has finished.", "Nothing yet.")
    assert get_stale_flags() == [False, False]
    edit_file(source / "regularizers/weight_penalties.py", "w.square()", "w.pow(4)")
    assert get_stale_flags() == [False, True]
    edit_file(source / "learner.py", "start=loss", "start=2 * loss")
    assert get_stale_flags() == [True, True]
    edit_file(source / "__init__.py", '__version__ = "', '__version__ = "9')
    assert get_stale_flags() == [False, False]


def save_arrays(file, seed):
    x = np.random.default_rng(seed).normal(size=(60, 3))
    np.savez(file, x=x, y=x[:, 0] > 0)
    return {"name": "arrays", "root": file}


def build_report(*directories):
    process = run_cli("report", *directories, "--out", directories[0].parent / "report")
    return sorted(pd.read_csv(directories[0].parent / "report/summary.csv")["n"]), process.stdout


@pytest.mark.parametrize("update", [{}, {"data_content": None}], ids=["format 2", "format 1"])
def test_replaced_data_is_reported_separately(tmp_path, update):
    for seed in (0, 1):
        data = save_arrays(tmp_path / "a.npz", seed)
        reglab.train(data=data, seed=seed, out=tmp_path / str(seed), **FAST_OPTIONS)
    (first,) = find_runs(tmp_path / "0")
    first.read_result().model_copy(update=update).write_json(first.result)
    counts, text = build_report(tmp_path / "0", tmp_path / "1")
    assert (counts, "Scores in 2 conditions." in text) == ([1, 1], True)


def test_moved_data_is_recognized(tmp_path):
    first = reglab.train(
        data=save_arrays(tmp_path / "a.npz", 0), out=tmp_path / "out", **FAST_OPTIONS
    )
    search = ["tune", "data=arrays", "hidden=[3]", "epochs=1", "l2=0..1", "tune.trials=2"]
    search += ["tune.seeds=0", "jobs=1", f"out={tmp_path}/search"]
    run_cli(*search, f"data.root={tmp_path}/a.npz")
    moved = {"name": "arrays", "root": (tmp_path / "a.npz").rename(tmp_path / "b.npz")}
    assert reglab.train(data=moved, out=tmp_path / "out", **FAST_OPTIONS) == first
    reglab.train(data=moved, seed=1, out=tmp_path / "out", **FAST_OPTIONS)
    assert build_report(tmp_path / "out")[0] == [2]
    assert "2 of 2 trials already done" in run_cli(*search, f"data.root={moved['root']}").stdout


def test_image_runs_are_compared_across_sizes_but_not_across_class_sets(tmp_path, monkeypatch):
    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "cache"))
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(30, 8, 8))):
        (directory := tmp_path / "images" / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")

    def train_and_report(size):
        data = {"name": "image_folder", "root": tmp_path / "images", "size": size}
        reglab.train(data=data, out=tmp_path / "out", **FAST_OPTIONS)
        return build_report(tmp_path / "out")[1]

    train_and_report(8)
    assert train_and_report(6).count("ranked on validation") == 1
    shutil.rmtree(tmp_path / "images/c")
    train_and_report(4)
    summary = pd.read_csv(tmp_path / "report/summary.csv").set_index("data.size")
    assert summary.is_baseline.to_dict() == {4: True, 6: True, 8: False}


def test_custom_source_test_sets_are_reported_separately(extended, tmp_path):
    for noise in (0.2, 0.8):
        reglab.train(data={"name": "bars", "noise": noise}, out=tmp_path / "out", **FAST_OPTIONS)
        reglab.train(data={"name": "toy", "noise": noise}, out=tmp_path / "toy", **FAST_OPTIONS)
    for name in ("out", "toy"):
        assert "Scores in 2 conditions." in build_report(tmp_path / name)[1]
    assert reglab.load_study(tmp_path / "toy").best  # its test set has no noise
    with pytest.raises(Refusal, match="several test sets"):
        _ = reglab.load_study(tmp_path / "out").best
