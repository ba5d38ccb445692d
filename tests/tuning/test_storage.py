import csv
import json
import shlex
import shutil

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from reglab.errors import Refusal
from reglab.search.tuning.ranges import Range, Span
from reglab.search.tuning.trials import Trial, TrialStorage

from harness import ROOT, run_cli

SPACE = [
    Range("l2", ("0",), Span(1e-4, 1, log=True)),
    Range("patience", ("null",), Span(3, 20, is_integer=True)),
    Range("+batch", ("8", "16")),
    Range("optimizer", ("sgd", "adam")),
]
DISABLED = {"l2": "0", "patience": "null", "+batch": "8", "optimizer": "sgd"}
ENABLED = {"l2": "0.01", "patience": "5", "+batch": "16", "optimizer": "adam"}


def open_storage(out):
    return TrialStorage(out, SPACE, {"monitor": "val/loss"})


def load_study(out):
    storage = JournalStorage(JournalFileBackend(str(out / "optuna.jsonl")))
    return optuna.load_study(study_name="search", storage=storage)


def add_trial(storage, values, status, score=None):
    trial = Trial(number=len(storage.trials) + 1, values=values)
    storage.trials.append(trial)
    storage.save_trial(trial)
    trial.status, trial.score = status, score
    storage.save_trial(trial)


def test_optuna_reads_params_values_and_states(tmp_path):
    storage = open_storage(tmp_path)
    add_trial(storage, DISABLED, "finished", 0.5)
    add_trial(storage, ENABLED, "finished", 0.25)
    for status, score in [("pruned", 0.1), ("diverged", 0.2), ("invalid", None), ("running", None)]:
        add_trial(storage, ENABLED, status, score)

    study = load_study(tmp_path)
    assert study.trials[0].params == {"l2": 0, "batch": 8, "optimizer": "sgd"}
    assert study.best_params == {"l2": 0.01, "patience": 5, "batch": 16, "optimizer": "adam"}
    assert [trial.value for trial in study.trials] == [0.5, 0.25, 0.1, None, None, None]
    states = [trial.state.name for trial in study.trials]
    assert states == ["COMPLETE", "COMPLETE", "PRUNED", "FAIL", "FAIL", "RUNNING"]
    assert open_storage(tmp_path).trials == storage.trials


def test_retry_replaces_failed_trial(tmp_path):
    add_trial(open_storage(tmp_path), DISABLED, "failed")
    add_trial(open_storage(tmp_path), ENABLED, "finished", 2)
    for status, score in [("running", None), ("finished", 1)]:
        storage = open_storage(tmp_path)
        storage.trials[0].status, storage.trials[0].score = status, score
        storage.save_trial(storage.trials[0])
    assert [(t.number, t.score) for t in open_storage(tmp_path).trials] == [(1, 1), (2, 2)]
    assert [t.state.name for t in load_study(tmp_path).trials] == ["FAIL", "COMPLETE", "COMPLETE"]


def test_journal_truncated_at_any_offset_resumes(tmp_path):
    add_trial(open_storage(tmp_path), DISABLED, "finished", 1)
    add_trial(open_storage(tmp_path), ENABLED, "finished", 2)
    journal = tmp_path / "optuna.jsonl"
    content = journal.read_bytes()
    ends = [offset + 1 for offset, byte in enumerate(content) if byte == ord("\n")]
    (tmp_path / "optuna.jsonl.lock").touch()

    statuses = []
    for length in (end - missing for end in ends for missing in (20, 1, 0)):
        journal.write_bytes(content[:length])
        storage = open_storage(tmp_path)
        statuses.append(" ".join(trial.status for trial in storage.trials))
        for trial in storage.trials:
            if trial.status == "running":
                trial.status, trial.score = "finished", trial.number
                storage.save_trial(trial)
        while len(storage.trials) < 2:
            add_trial(storage, ENABLED, "finished", len(storage.trials) + 1)
        assert [trial.value for trial in load_study(tmp_path).trials] == [1, 2]
    expected = ["", "running", "finished", "finished running", "finished finished"]
    assert list(dict.fromkeys(statuses)) == expected
    assert (tmp_path / "optuna.jsonl.lock").exists()  # Optuna would wait for it, then remove it


def test_corrupt_journal_is_rejected(tmp_path):
    add_trial(open_storage(tmp_path), DISABLED, "finished", 1)
    journal = tmp_path / "optuna.jsonl"
    journal.write_bytes(b"?" + journal.read_bytes())
    with pytest.raises(Refusal, match=r"Cannot parse .*optuna\.jsonl"):
        open_storage(tmp_path)


@pytest.mark.parametrize("last_status", ["finished", "running"])
def test_format_1_search_resumes_without_retraining(last_status, tmp_path):
    def read_rows():
        with (out / "trials.csv").open(newline="") as lines:
            return list(csv.DictReader(lines))

    def get_run_file_mtimes():
        files = [*out.glob("trials/*/*"), *out.glob("*seed*/*")]
        return {file: file.stat().st_mtime_ns for file in files if file.name != ".lock"}

    out = shutil.copytree(ROOT / "tests/stored/format_1_search", tmp_path / "search")
    _, *command = shlex.split(json.loads((out / "study.json").read_text())["commands"][0])
    old = json.loads((out / "search.json").read_text())
    if last_status == "running":
        old["trials"][-1] |= {"status": "running", "score": None, "epochs_run": 0, "seconds": 0}
        (out / "search.json").write_text(json.dumps(old))
    before, files = read_rows(), get_run_file_mtimes()

    process = run_cli(*command, cwd=tmp_path)
    assert (process.returncode, process.stderr) == (0, "")
    assert f"{3 if last_status == 'running' else 4} of 4 trials already done" in process.stdout
    assert read_rows() == before
    assert get_run_file_mtimes().items() >= files.items()
    assert load_study(out).best_params == {"lr": 0.0925, "l2": 0.0122}
    stored = json.loads((out / "search.json").read_text())
    assert stored["format"] == 3
    assert "trials" not in stored

    # The state after a kill just before the new search.json is written.
    (out / "search.json").write_text(json.dumps(old))
    assert run_cli(*command, "tune.trials=6", cwd=tmp_path).returncode == 0
    assert read_rows()[:4] == before
    assert len({(row["lr"], row["l2"]) for row in read_rows()}) == len(load_study(out).trials) == 6
    assert files.items() < get_run_file_mtimes().items()
