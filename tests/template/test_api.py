import logging
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import reglab
from reglab.storage.directories import RunDirectory

from harness import load_weights, read_doc_examples, read_results, train_run

TOY = {"data": "toy", "hidden": [4], "epochs": 3, "accelerator": "cpu"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_documented_examples():
    namespace = {}
    torch.manual_seed(0)
    for block in read_doc_examples("python.md", "python"):
        exec(block, namespace)

    assert namespace["toy"].config["data"]["noise"] == 1
    assert namespace["toy"].config["trainer"] == {"gradient_clip_val": 1}
    assert namespace["watched"].history[-1]["lr-SGD"] < 0.01
    assert namespace["scores"]["test/auroc"] > 0.95
    table = namespace["table"].set_index(["dropout", "seed"])
    assert len(table) == 4
    assert table.loc[(0.2, 0), "test/acc"] == namespace["run"].metrics["test/acc"]
    assert (namespace["names"] == namespace["y"]).mean() > 0.9

    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv").dropna(subset="val/acc")
    assert len(logged) == 5
    assert (logged[["train/loss", "penalty/l2", "penalty/labelsmoothing"]] > 0).all(axis=None)
    assert namespace["best"].best_model_score == pytest.approx(logged["val/acc"].max())
    assert torch.load(namespace["best"].best_model_path, weights_only=True)["state_dict"]
    assert namespace["scores"]["test/acc"] > 0.9
    slopes = namespace["line"].network.weight[0].tolist()
    assert slopes == pytest.approx([2 - 0.1 / 2, 0, 0, 0, 0], abs=0.02)  # the lasso's solution


def test_train_matches_command(tiny, tmp_path):
    expected = train_run(
        tmp_path / "a", *tiny, "dropout=[0.1,0.3]", "augment=[crop,hflip]", "l2=1e-5"
    )
    root = Path(expected.read_result().config["data"]["root"])
    run = reglab.train(
        {"data.train_size": 97, "augment": ["crop", "hflip"], "hidden": (16, 12), "epochs": 9},
        data={"name": "arrays", "root": root, "val_size": 101, "test_size": 101},
        **{"dropout": [0.1, 0.3], "l2": np.float64(1e-5), "lr": 0.1, "batch_size": 32},
        **{"epochs": 4, "patience": None, "penalty": [], "accelerator": "cpu", "out": "b, é"},
    )
    assert run.folder == tmp_path / "b, é" / expected.path.name
    assert run.history == expected.read_history()
    torch.testing.assert_close(
        load_weights(RunDirectory(run.folder)), load_weights(expected), rtol=0, atol=0
    )


def test_train_preserves_process_state(capfd):
    def get_process_state():
        logs = [logging.getLogger(name) for name in (None, "lightning.pytorch")]
        return (
            (torch.get_num_threads(), torch.is_grad_enabled(), GlobalHydra().is_initialized()),
            (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
            [(log.level, list(log.handlers)) for log in logs],
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        )

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        before = get_process_state()
        reglab.load_model(reglab.train(TOY, quiet=True).folder)
        assert get_process_state() == before
    finally:
        torch.set_num_threads(threads)
    assert capfd.readouterr() == ("", "")


def test_invalid_option_raises_and_divergence_is_returned():
    with pytest.raises(reglab.Refusal, match="no option is called dropuot: did you mean dropout"):
        reglab.train(TOY, dropuot=0.1)
    assert reglab.train(TOY, lr=1e20).status == "diverged"


def test_failed_run_raises(monkeypatch):
    monkeypatch.setattr(reglab.L2, "before_update", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="failed: ZeroDivisionError"):
        reglab.train(TOY, l2=0.1)


def test_sigint_raises_keyboard_interrupt(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(reglab.L2, "before_update", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            reglab.train(TOY, l2=0.1, out="out")
    assert [result.status for result in read_results("out")] == ["interrupted"]
    assert reglab.train(TOY, l2=0.1, out="out").status == "finished"


def test_tables_and_sources_do_not_import_torch():
    directory = reglab.train(TOY).folder
    script = "import reglab, sys; reglab.Source; print(len(reglab.load_sweep(sys.argv[1])))"
    script += "; import reglab.cli.evaluate, reglab.cli.predict, reglab.cli.export"
    script += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, directory]).split() == [
        b"1",
        b"False",
    ]


def test_exports_match_type_checking_imports():
    source = Path(reglab.__file__).read_text()
    for name in reglab.__all__:
        assert f"from {getattr(reglab, name).__module__} import {name} as {name}\n" in source
    assert source.count(" as ") == len(reglab.__all__)
