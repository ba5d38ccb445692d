"""Experiment files in different encodings, and with different `@package` headers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reglab.cli.help import format_train_help
from reglab.config.compose import compose_configs
from reglab.errors import Refusal
from reglab.files import detect_encoding

from harness import read_results, run_cli

HEADER, COMMENT = "# @package _global_\n", "# Größe – a café’s study\n"
BODY = "defaults:\n  - override /data: toy\nepochs: 2\nhidden: [3]\n"
VARIANTS = {
    "clean": (HEADER + COMMENT + BODY).encode(),
    "byte-order mark": (HEADER + COMMENT + BODY).encode("utf-8-sig"),
    "UTF-16": (HEADER + COMMENT + BODY).encode("utf-16"),
    "Windows-1252 with CRLF": (HEADER + COMMENT + BODY).replace("\n", "\r\n").encode("cp1252"),
    "document marker": ("---\n" + HEADER + COMMENT + BODY).encode(),
    "comment first": (COMMENT + "#\n" * 400 + HEADER + BODY).encode(),
    "no header": (COMMENT + BODY).encode(),
    "a comment like a header": (HEADER + "#@todo\n" + COMMENT + BODY).encode(),
}


@pytest.fixture
def experiment_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    return tmp_path / "conf/experiment/mine.yaml"


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_encodings_and_headers_compose_the_same_config(experiment_file, tmp_path, variant):
    experiment_file.write_bytes(VARIANTS[variant])
    (config,) = compose_configs([["experiment=mine"]])
    assert (config.data.name, config.epochs, config.hidden) == ("toy", 2, [3])
    assert COMMENT[2:] in format_train_help("train", tmp_path)


def test_cli_reads_utf_16_experiment(experiment_file, tmp_path):
    experiment_file.write_bytes(("---\n" + BODY).encode("utf-16"))
    assert run_cli("train", "experiment=mine", "out=out", cwd=tmp_path).returncode == 0
    assert [result.epochs_run for result in read_results(tmp_path / "out")] == [2]


@pytest.mark.parametrize("content", [bytes(range(256)), b"epochs: [1\n", b"\tepochs: 1\n"])
def test_refusal_names_unparsable_file(experiment_file, content):
    experiment_file.write_bytes(content)
    with pytest.raises(Refusal, match=r"mine\.yaml"):
        compose_configs([["experiment=mine"]])


@given(st.text(st.sampled_from("ab1:[]{}$#_-.,'\"\n ±λ²é猫")))
def test_utf_8_is_detected_correctly(text):
    assert text.encode().decode(detect_encoding(text.encode())) == text
