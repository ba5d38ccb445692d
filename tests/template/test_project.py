import runpy
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reglab
from reglab.cli import new
from reglab.config.compose import compose_configs
from reglab.storage.directories import find_runs

from harness import load_weights, read_doc_examples, read_results, run_cli

SWEPT_OPTIONS = ["data.noise", "model.width", "augment.invert.p", "penalty.confidence.strength"]


def test_generated_test_passes(project, tmp_path, monkeypatch):
    namespace = runpy.run_path(str(project / "tests/test_penalties.py"))
    namespace["test_orthogonality_makes_the_units_orthonormal"](tmp_path / "out", monkeypatch)


def test_generated_experiment_sweeps_the_penalty(project):
    process = run_cli("train", "experiment=orthogonality", "--cfg", "hydra", cwd=project)
    assert "penalty.orthogonality.strength: 0,0.001,0.01" in process.stdout
    job = ["experiment=orthogonality", "penalty.orthogonality.strength=0.01"]
    (config,) = compose_configs([job])
    assert config.penalty["orthogonality"].arguments == {"strength": 0.01}


def test_existing_files_are_not_overwritten(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(reglab.Refusal, match=r"train\.py exists"):
        new.main([str(tmp_path)])
    with pytest.raises(reglab.Refusal, match=r"train\.py is a file"):
        new.main([str(tmp_path / "train.py")])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_local_defaults_apply_and_git_ignores_them(extended):
    jobs = [[], ["batch_size=8"], ["experiment=l1_l2"]]
    assert [config.batch_size for config in compose_configs(jobs)] == [64, 8, 128]
    subprocess.run(["git", "init", "--quiet"], check=True)
    command = ["git", "check-ignore", "conf/local/default.yaml", "conf/data/bars.yaml"]
    assert subprocess.check_output(command, text=True) == "conf/local/default.yaml\n"


def test_documented_components_run_in_a_parallel_sweep(extended, tmp_path):
    (line,) = read_doc_examples("extending.md", "sh")
    _, script, *options = shlex.split(line.replace("\\\n", ""))
    out = tmp_path / "out"
    # From another directory: train.py locates its project itself.
    subprocess.run(
        [sys.executable, extended / script, *options, "out=out"], cwd=tmp_path, check=True
    )

    runs = find_runs(out)
    assert [result.status for result in read_results(out)] == ["finished"] * 16
    assert len({load_weights(run)["network.0.weight"].sum().item() for run in runs}) == 16
    assert len(pd.read_csv(out / "summary.csv")[SWEPT_OPTIONS].drop_duplicates()) == 16
    assert "confidence.strength" in (out / "report.html").read_text(encoding="utf-8")

    table = reglab.load_sweep(out).set_index(SWEPT_OPTIONS)
    (run,) = find_runs(out / table.loc[(0.8, 8, 0.5, 1), "run"])
    terms = [row["penalty/confidence"] for row in run.read_history()]
    assert terms == pytest.approx([-np.log(2)] * 2, abs=0.1)  # near-uniform predictions
    events = EventAccumulator(str(run.path)).Reload()
    assert [event.value for event in events.Scalars("penalty/confidence")] == pytest.approx(terms)
    assert events.Images("train/inputs")

    model = reglab.load_model(run.path)
    assert (model.network[0].out_channels, model.classes) == (8, ("across", "down"))
    assert model.config.augment["invert"].arguments == {"p": 0.5}
    scored = run_cli("evaluate", run.path, "--project", extended, cwd=tmp_path)
    assert f"loss {run.read_result().metrics['test/loss']:.4f}" in scored.stdout
    exported = run_cli("export", run.path, cwd=extended)
    assert (exported.returncode, exported.stderr) == (0, "")
