"""`reglab.sweep`: as a call, in a script with no guard, and in a real Jupyter kernel."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import reglab

from harness import ROOT, read_results

TOY = {"data": "toy", "epochs": 3, "accelerator": "cpu", "quiet": True}
SCRIPT = """
import reglab
print("from the top")
SIZE = {size}

class Own(reglab.Penalty):
    def forward(self, step):
        return SIZE + 0 * step.loss

own = {{"+penalty.own._target_": "__main__.Own"}}
for _ in range(2):
    study = reglab.sweep(own, data="toy", hidden=4, epochs=2, seed=range(2), out="out")
print(study.results["penalty/own"].tolist())
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_study_has_report_tables_verdict_and_figures():
    study = reglab.sweep(
        **TOY, hidden=[[4], [4, 4]], l2=np.array([0, 0.1]), seed=range(2), metrics=["mae"]
    )
    assert len(study.runs) == 8
    for name in ("summary", "results", "comparison", "references"):
        table, written = getattr(study, name), pd.read_csv(study.folder / f"{name}.csv")
        assert (list(table), len(table)) == (list(written), len(written))
    assert study.summary["hidden"].value_counts().to_dict() == {"[4]": 2, "[4,4]": 2}
    assert study.best.folder == study.verdict.run
    assert study.verdict.headline in study._repr_html_()
    assert str(reglab.load_study(study.folder)) == str(study.verdict)

    figure = study.figures["loss"]
    assert isinstance(figure, Figure)
    assert (figure.get_suptitle(), len(figure.legends)) == ("MSE (lower is better)", 1)
    figure.savefig("loss.pdf")
    assert b"/Type3" not in Path("loss.pdf").read_bytes()
    assert "<svg" in study.best._repr_html_()


def test_sweep_accepts_experiment_dataframe_and_baseline():
    study = reglab.sweep(
        experiment="toy_dropout",
        epochs=2,
        seed=[0, 1],
        baseline={"dropout": [0.4, 0.2]},
        quiet=True,
    )
    assert study.summary.set_index("dropout")["is_baseline"].to_dict() == {
        0: False,
        "[0.4,0.2]": True,
    }
    frame = pd.DataFrame(np.random.default_rng(0).random((60, 4)), columns=[*"abxy"])
    study = reglab.sweep(
        {"data.target": "y", "data.drop": ["a", "b"]},
        data=frame,
        epochs=2,
        swap_noise=[0, 0.1],
        quiet=True,
    )
    assert [run.status for run in study.runs] == ["finished"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": [64, 64]}, r"write \[\[64, 64\]\]"),
        ({"l2": []}, "0 values"),
        ({"seed": range(10**12)}, "from 1 to 10,000"),
        ({"dropuot": [0, 1]}, "did you mean dropout"),
        ({"l2": [0, -1]}, "l2=-1"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_run(options, message, tmp_path):
    with pytest.raises(reglab.Refusal, match=message):
        reglab.sweep(**TOY, **options)
    assert not list(tmp_path.iterdir())


def test_failed_runs_warn_or_raise():
    fault = {"+penalty.f._target_": "faults.Fault", "+penalty.f.unless": "nowhere"}
    with pytest.warns(UserWarning, match="1 of 2 runs failed.*injected fault"):
        reglab.sweep(fault | {"+penalty.f.kind": ["raise", "no"]}, **TOY)
    with pytest.raises(RuntimeError, match="2 of 2 runs failed"):
        reglab.sweep(fault | {"+penalty.f.kind": "raise"}, seed=[0, 1], **TOY)


def test_unguarded_script_runs_once_and_workers_get_its_classes(tmp_path):
    for size in (0.5, 0.25):
        (tmp_path / "mine.py").write_text(SCRIPT.format(size=size))
        printed = subprocess.check_output([sys.executable, "mine.py"], text=True)
        assert printed.count("from the top") == printed.count("2 of 2 already done") == 1
        assert printed.endswith(f"[{size}, {size}]\n")
    assert len(read_results(tmp_path / "out/superseded")) == 2


def test_tutorial_runs_in_kernel_with_progress_bar(tmp_path):
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    html_outputs = [output.data.get("text/html", "") for output in outputs if "data" in output]
    assert any('<progress value="15.00" max="15"' in html for html in html_outputs)
    assert sum('class="reglab cell"' in html for html in html_outputs) >= 2  # a run, and a sweep
    assert any("image/svg+xml" in output.get("data", ()) for output in outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert (tmp_path / "loss.pdf").exists()
