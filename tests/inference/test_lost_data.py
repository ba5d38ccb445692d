"""No command overwrites a user's file, or uses a corrupt one."""

import os
import shutil
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

from reglab import Refusal, load_model

from harness import train_run


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    x = np.random.default_rng(0).normal(size=60)
    pd.DataFrame({"x": x, "y": x > 0}).to_csv(directory / "base.csv", index=False)
    options = ["data=table", f"data.root={directory}/base.csv", "data.target=y", "epochs=1"]
    return train_run(directory / "out", *options)


@pytest.mark.parametrize("name", ["predict", "evaluate"])
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_out_cannot_overwrite_input_or_training_data(run_command, table_run, tmp_path, name, link):
    base = table_run.path.parents[1] / "base.csv"
    new = shutil.copy(base, tmp_path / "new.csv")
    for protected in (new, base, table_run.history):
        out, before = protected, protected.read_bytes()
        if link:
            link(protected, out := tmp_path / f"link-{protected.name}")
        with pytest.raises(Refusal, match="would be overwritten"):
            run_command(name, table_run.path, new, "--out", out)
        assert protected.read_bytes() == before


def test_zeroed_weights_in_a_checkpoint_are_detected(table_run, tmp_path):
    best = shutil.copytree(table_run.path, tmp_path / "run") / "best.ckpt"
    with ZipFile(best) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size)
    with best.open("r+b") as file:
        file.seek(largest.header_offset + 1000)
        file.write(bytes(4096))
    with pytest.raises(Refusal, match=r"best\.ckpt as a checkpoint: .*CRC"):
        load_model(best.parent)


@pytest.mark.parametrize("name", ["a%20b", "a?b c"])
def test_mlflow_database_stays_inside_out(tiny, tmp_path, monkeypatch, name):
    pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    run = train_run(tmp_path / name, *tiny, "logger=mlflow")
    assert run.read_result().status == "finished", run.read_result().message
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    assert (tmp_path / name / "mlflow.db").stat().st_size
