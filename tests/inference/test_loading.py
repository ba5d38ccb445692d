"""Loading run directories that are unfinished, corrupt or reference untrusted code."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import reglab
from reglab.errors import Refusal
from reglab.storage.directories import RunDirectory

CUSTOM_MODULE = """\
from pathlib import Path
from reglab import MLP
Path(__file__).with_suffix(".imported").touch()
class Net(MLP): pass
def function(**_): Path(__file__).with_suffix(".called").touch()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty project as the working directory."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield directory
    sys.modules.pop("custom", None)


def edit_spec(run, change):
    checkpoint = torch.load(run.best, weights_only=True)
    change(checkpoint["reglab"])
    torch.save(checkpoint, run.best)


def set_target(run, group, target):
    edit_spec(run, lambda spec: spec["config"][group].update(_target_=target))


def write_project(directory, target=None):
    (directory / "custom.py").write_text(CUSTOM_MODULE)
    if target:
        (directory / "conf/model").mkdir(parents=True)
        (directory / "conf/model/custom.yaml").write_text(f"_target_: {target}")


def test_runs_on_several_test_sets_are_listed(copied_run, tmp_path):
    other = RunDirectory(shutil.copytree(copied_run.path, tmp_path / "second"))
    result = other.read_result()
    result.config["data"]["test_size"] = 7
    result.write_json(other.result)
    with pytest.raises(Refusal, match=r"several test sets; pass one of the best runs: .*second"):
        reglab.load_model(tmp_path)


def test_path_without_run_is_rejected(project):
    with pytest.raises(Refusal, match="contains no run"):
        reglab.load_model(project)
    with pytest.raises(Refusal, match="nowhere is not a directory"):
        reglab.load_model("nowhere")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"status": "running"}, "has not finished"),
        ({"status": "interrupted"}, "has not finished"),
        ({"status": "diverged", "message": "why"}, "diverged, and has no model: why"),
        ({"format": 99}, "result.json has format 99"),
    ],
)
def test_result_without_usable_model_is_rejected(copied_run, change, message):
    copied_run.result.write_text(json.dumps(json.loads(copied_run.result.read_text()) | change))
    with pytest.raises(Refusal, match=message):
        reglab.load_model(copied_run.path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda run: run.best.unlink(), "best.ckpt is missing"),
        (
            lambda run: run.best.write_bytes(run.best.read_bytes()[:999]),
            "best.ckpt as a checkpoint",
        ),
        (lambda run: run.result.write_text('{"format": 1, "sta'), "result.json as Result: JSON"),
        (
            lambda run: edit_spec(run, lambda spec: spec.update(format=99)),
            "best.ckpt has format 99",
        ),
        (lambda run: edit_spec(run, lambda spec: spec.pop("mean")), "model description is missing"),
        (
            lambda run: edit_spec(run, lambda spec: spec.update(n_outputs=4)),
            "incompatible with model=mlp",
        ),
    ],
)
def test_corrupt_run_file_is_reported(copied_run, corrupt, message):
    corrupt(copied_run)
    with pytest.raises(Refusal, match=message):
        reglab.load_model(copied_run.path)


def test_checkpoint_without_newer_option_uses_default(run_command, array_run, copied_run):
    edit_spec(copied_run, lambda spec: spec["config"].pop("cutmix"))
    assert run_command("evaluate", copied_run.path) == run_command("evaluate", array_run.path)


def test_pickled_code_is_not_executed(copied_run, project):
    class PicklePayload:
        def __reduce__(self):
            return Path.touch, (project / "touched",)

    edit_spec(copied_run, lambda spec: spec.update(extra=PicklePayload()))
    with pytest.raises(Refusal, match="contains code"):
        reglab.load_model(copied_run.path)
    assert not (project / "touched").exists()


@pytest.mark.parametrize("group", ["model", "data"])
def test_untrusted_target_is_not_imported(run_command, copied_run, project, group):
    write_project(project)
    sys.path.append(str(project))
    set_target(copied_run, group, "custom.Net")
    with pytest.raises(
        Refusal, match=f"requires 'custom.Net', which no file in conf/{group} names"
    ):
        run_command("evaluate", copied_run.path)
    assert not (project / "custom.imported").exists()


def test_training_only_components_are_not_built(run_command, array_run, copied_run, project):
    write_project(project)
    sys.path.append(str(project))
    component = {"_target_": "custom.function"}
    components = {
        group: {"custom": component}
        for group in ("penalty", "augment", "callback", "logger", "trainer")
    }
    components |= {
        group: {"name": "custom", **component} for group in ("optimizer", "scheduler", "module")
    }
    edit_spec(copied_run, lambda spec: spec["config"].update(components))
    assert run_command("evaluate", copied_run.path) == run_command("evaluate", array_run.path)
    assert not (project / "custom.imported").exists()


@pytest.mark.parametrize(("group", "argument"), [("model", "activation"), ("data", "extra")])
def test_nested_target_is_not_instantiated(run_command, copied_run, project, group, argument):
    write_project(project)
    sys.path.append(str(project))
    nested = {argument: {"_target_": "custom.function"}}
    edit_spec(copied_run, lambda spec: spec["config"][group].update(nested))
    with pytest.raises(Refusal):
        run_command("evaluate", copied_run.path)
    assert not (project / "custom.imported").exists()


def test_interpolation_is_not_resolved(run_command, copied_run, monkeypatch):
    monkeypatch.setenv("WHERE", copied_run.read_result().config["data"]["root"])
    edit_spec(copied_run, lambda spec: spec["config"]["data"].update(root="${oc.env:WHERE}"))
    with pytest.raises(Refusal, match=r"cannot read .*\$\{oc.env:WHERE\}"):
        run_command("evaluate", copied_run.path)


def test_network_named_in_project_loads(run_command, array_run, copied_run, project, monkeypatch):
    write_project(project, "custom.Net")
    set_target(copied_run, "model", "custom.Net")
    monkeypatch.chdir(array_run.path)
    assert run_command("evaluate", copied_run.path, "--project", project) == run_command(
        "evaluate", "."
    )
    monkeypatch.chdir(project)
    assert type(reglab.load_model(copied_run.path).network).__name__ == "Net"


def test_invalid_project_yaml_is_reported(copied_run, project):
    write_project(project, "[custom.Net")
    set_target(copied_run, "model", "custom.Net")
    with pytest.raises(Refusal, match=r"custom\.yaml"):
        reglab.load_model(copied_run.path)


def test_factory_must_return_module(copied_run, project):
    write_project(project, "custom.function")
    set_target(copied_run, "model", "custom.function")
    with pytest.raises(Refusal, match=r"must give an nn\.Module"):
        reglab.load_model(copied_run.path)


def test_library_loader_accepts_only_strings_from_project_config(copied_run, project):
    write_project(project, "torch.hub.load\nrepo_or_dir: mine\nmodel: net\nsource: local")
    (copied_run.path / "hubconf.py").write_text(CUSTOM_MODULE)
    arguments = {"_target_": "torch.hub.load", "model": "net", "source": "local"}
    edit_spec(
        copied_run,
        lambda spec: spec["config"]["model"].update(arguments, repo_or_dir=str(copied_run.path)),
    )
    with pytest.raises(Refusal, match=r"calls torch\.hub\.load with repo_or_dir="):
        reglab.load_model(copied_run.path)
    assert not (copied_run.path / "hubconf.imported").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec["config"]["loss"].update(_target_="custom.function"),
        lambda spec: spec["config"]["metrics"].update(custom={"_target_": "custom.function"}),
        lambda spec: spec["config"]["metrics"].update(
            custom={"_target_": "torchmetrics.AUROC", "thresholds": {"_target_": "custom.function"}}
        ),
        lambda spec: spec.update(task="custom.Net"),
    ],
    ids=["loss", "metric", "a metric's argument", "task"],
)
def test_evaluate_does_not_import_untrusted_code(run_command, copied_run, project, change):
    write_project(project)
    sys.path.append(str(project))
    edit_spec(copied_run, change)
    with pytest.raises(Refusal, match="which no file in conf/"):
        run_command("evaluate", copied_run.path)
    assert not (project / "custom.imported").exists()


def test_run_directory_is_not_trusted_as_project(copied_run, monkeypatch):
    write_project(copied_run.path, "custom.Net")
    set_target(copied_run, "model", "custom.Net")
    monkeypatch.chdir(copied_run.path)
    with pytest.raises(Refusal, match="which no file in conf/model names"):
        reglab.load_model(".")
    assert not (copied_run.path / "custom.imported").exists()


def test_module_inside_run_directory_is_not_imported(copied_run, project):
    write_project(project, "custom.Net")
    write_project(copied_run.path)
    sys.path.insert(0, str(copied_run.path))
    set_target(copied_run, "model", "custom.Net")
    with pytest.raises(Refusal, match=r"custom\.py is inside the run directory"):
        reglab.load_model(copied_run.path)
    assert not (copied_run.path / "custom.imported").exists()
