"""Reading run directories, and writing the CSV files."""

import json
import subprocess
import sys

import pandas
import pytest
from scipy import stats

from reglab.api import load_sweep
from reglab.errors import Refusal
from reglab.files import to_csv
from reglab.report.build import write_report
from reglab.report.report_data import load_runs
from reglab.storage.directories import Manifest


def test_summary_matches_scipy(study):
    baseline, scores = [0.70, 0.72, 0.71], [0.74, 0.73, 0.78]
    study.setting([0.5] * 3, baseline)
    study.setting([0.6] * 3, scores, l2=0.1)
    study.setting([0.4] * 3, [0.72, 0.70, 0.715], l2=0.2)
    study.run(l2=0.1, seed=3, status="failed")
    study.run(l2=0.1, seed=4, status="interrupted")
    study.run(l2=0.2, seed=3, status="running")
    study.run(l2=0.3, status="diverged")
    write_report([study.out], study.out)

    summary = pandas.read_csv(study.out / "summary.csv")
    assert list(summary.columns[:2]) == ["l2", "n"]
    assert summary[["l2", "n", "diverged", "failed", "unfinished"]].to_numpy().tolist() == [
        [0.1, 3, 0, 1, 1],
        [0.0, 3, 0, 0, 0],
        [0.2, 3, 0, 0, 1],
        [0.3, 0, 1, 0, 0],
    ]
    assert summary["is_baseline"].tolist() == [False, True, False, False]
    best, p = summary.iloc[0], stats.ttest_rel(scores, baseline).pvalue
    assert best["test/acc_mean"] == pytest.approx(0.75)
    assert best["test/acc_ci95"] == pytest.approx(stats.t.ppf(0.975, 2) * stats.sem(scores))
    assert best["difference_mean"] == pytest.approx(0.04)
    assert best["gap_mean"] == pytest.approx(0.65 - 0.75)
    assert (best["p"], best["p_holm"]) == pytest.approx((p, 2 * p))


def test_load_sweep_matches_results_csv(study):
    study.setting([0.7, None], dropout=[0.2, 0.5])
    study.setting([0.8, 0.9], dropout=[0.1, 0.1])
    write_report([study.out], study.out)
    frame, written = load_sweep(str(study.out)), pandas.read_csv(study.out / "results.csv")
    assert list(frame.columns) == list(written.columns)
    columns = ["run", "dropout", "seed", "status", "test/acc", "lr"]
    pandas.testing.assert_frame_equal(frame[columns], written[columns])
    means = frame.groupby("dropout")["val/acc"].mean().to_dict()
    assert means == pytest.approx({"[0.1,0.1]": 0.85, "[0.2,0.5]": 0.7})


def test_csv_escapes_formulas_but_not_negative_numbers(study):
    study.run(0.8, activation="=1+1", lr=-0.5)
    study.run(0.7, activation="relu", status="failed", result={"message": '@SUM(A1),\r"x"'})
    write_report([study.out], study.out)
    first, second = study.read("results.csv")
    assert (first["activation"], first["lr"]) == ("'=1+1", "-0.5")
    assert second["message"] == '\'@SUM(A1),\r"x"'
    assert study.read("summary.csv")[0]["activation"] == "'=1+1"


def test_repeated_directory_is_read_once(study):
    run, _ = study.setting([0.7, 0.8])
    Manifest(planned=[run.path.name, "to-come"]).to_directory(study.out)
    collected = load_runs([study.out, run.path, run.path / ".."])
    assert (len(collected.runs), collected.pending_count, collected.problems) == (2, 1, [])


def test_duplicate_runs_keep_the_finished_one(study, other_study):
    unfinished = study.run(status="interrupted")
    finished = other_study.run(logger={"csv": {}})
    collected = load_runs([study.out, other_study.out])
    assert [run.directory for run in collected.runs] == [finished]
    assert collected.problems == [f"{unfinished.path} is excluded: it duplicates {finished.path}"]


def test_load_sweep_warns_about_duplicates_and_empty_directories(study, other_study, tmp_path):
    study.run()
    other_study.run(result={"data_fingerprint": "edited"})
    (tmp_path / "empty").mkdir()
    with pytest.warns(UserWarning, match="contains no runs|on different data") as warnings:
        assert len(load_sweep(study.out, other_study.out, tmp_path / "empty")) == 1
    assert len(warnings) == 2


def test_disabled_new_option_does_not_split_setting(study):
    study.run(seed=0)
    study.run(seed=1, added_later=0)
    comparison = study.compare()
    assert (len(comparison.ranked), comparison.varying_keys) == (1, [])


@pytest.mark.parametrize(
    ("file", "content", "n"),
    [
        ("result", '{"format": 1, "sta', "2"),
        ("result", '{"format": 99}', "2"),
        ("result", '{"format": 1, "status": "finished", "config": {"data": 1}}', "2"),
        ("history", "epoch,val/loss\n1,0.5\n2", "3"),
        ("snapshots", "", "3"),
    ],
)
def test_corrupt_file_warns_and_other_runs_are_reported(study, file, content, n):
    corrupt_path = getattr(study.setting([0.7, 0.8, 0.9])[0], file)
    corrupt_path.write_text(content)
    (line,) = write_report([study.out], study.out).warnings
    assert str(corrupt_path) in line
    assert str(corrupt_path) in (study.out / "report.html").read_text(encoding="utf-8")
    assert study.read("summary.csv")[0]["n"] == n


def test_load_sweep_warns_about_corrupt_result(study):
    study.setting([0.7, 0.8])[0].result.write_text("")
    with pytest.warns(UserWarning, match=r"Cannot parse .*result\.json as Result"):
        assert len(load_sweep(study.out)) == 1


def test_nan_score_is_excluded(study):
    run = study.setting([0.7, 0.8])[0]
    content = json.loads(run.result.read_text())
    content["metrics"]["test/acc"] = float("nan")
    run.result.write_text(json.dumps(content))
    write_report([study.out], study.out)
    assert study.read("summary.csv")[0]["test/acc_mean"] == "0.8"


def test_missing_or_empty_directory_raises(study, tmp_path):
    with pytest.raises(Refusal, match="study does not exist"):
        write_report([study.out], study.out)
    with pytest.raises(Refusal, match="nothing to report: no runs in"):
        write_report([tmp_path], tmp_path)
    assert not list(tmp_path.iterdir())


def test_report_imports_no_slow_library(study):
    study.run()
    code = "import sys; from reglab.cli.report import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, str(study.out)]
    loaded = set(subprocess.run(command, capture_output=True, check=True).stdout.decode().split())
    assert "matplotlib" in loaded
    assert not loaded & {"torch", "hydra", "pandas", "scipy.stats", "matplotlib.pyplot"}


def test_csv_does_not_escape_signed_numbers_or_lone_signs():
    cells = ["-1", "+0.5", "+", "-1+1", "-A1"]
    assert to_csv([{"class": c} for c in cells]).split()[1:] == [*cells[:3], "'-1+1", "'-A1"]
