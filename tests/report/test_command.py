"""The `reglab report` command and its output."""

import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from reglab.cli.report import main
from reglab.errors import Refusal
from reglab.report.formatting import format_estimate
from reglab.storage.directories import Manifest


@pytest.fixture
def run_report(study, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        assert main([str(study.out), *arguments]) == 0
        return capsys.readouterr().out

    return run


def test_single_run_prints_splits_table(study, run_report):
    run = study.run(0.87, 0.868)
    text = run_report()
    assert re.search(r"^accuracy \(%\) +92\.00 +87\.00 +86\.80$", text, re.MULTILINE)
    assert re.search(r"^cross-entropy +0\.540 +0\.690 +0\.696$", text, re.MULTILINE)
    assert "Best epoch 7 of 10. Weight norm 20.00." in text
    assert "seed" not in text.partition("Report:")[0]
    assert f"Report: {study.out / 'report.html'}\n\nNext:\n" in text
    assert text.endswith(f"  reglab evaluate {run.path}\n")


def test_row_fits_in_80_columns(study, run_report):
    study.setting([0.70, 0.72, 0.71])
    study.setting([0.80, 0.83, 0.80], dropout=0.25, l2=0.0001)
    rows = [line.split() for line in run_report().splitlines()]
    expected = "dropout=0.25 l2=0.0001 3 81.00 81.00±4.30 +10.00±2.48 0.003 5.00 21.00"
    assert expected.split() in rows


def test_truncated_table_includes_baseline(study, run_report):
    for index in range(30):
        study.run(0.5 + index / 100, l2=index)
    labels = re.findall(r"^l2=(\d+)  ", run_report(), re.MULTILINE)
    assert list(map(int, labels)) == [*range(29, 6, -1), 0]
    assert len(study.read("summary.csv")) == 30


def test_unsuccessful_runs_are_printed(study, run_report):
    study.setting([0.7, None])
    study.run(l2=0.1, status="failed", result={"message": "no [/bold] memory\nat all"})
    Manifest(planned=["to-come"]).to_directory(study.out)
    text = run_report()
    assert "4 runs: 1 finished, 1 diverged, 1 failed, 1 not started." in text
    assert "l2=0 (1 diverged)" in text
    assert "failed: no [/bold] memory\n" in text


def test_single_diverged_run_is_reported(study, run_report):
    study.run(status="diverged", result={"message": "lower lr"})
    text = run_report()
    assert "The run diverged." in text
    assert "diverged: lower lr" in text


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("table", "activation=[red]a|_$"),
        ("markdown", r"| **activation=\[red\]a\|\_\$** | 2 | **81.00 ± 12.71** |"),
        (
            "latex",
            r"\textbf{activation={[}red{]}a$|$\_\$} & 2 & \textbf{81.00} &",
        ),
    ],
)
def test_special_characters_are_escaped(study, run_report, language, expected):
    study.setting([0.70, 0.71])
    study.setting([0.80, 0.82], activation="[red]a|_$")
    assert expected in run_report("--format", language)


def test_stdout_contains_only_markup(study, run_report):
    study.setting([0.70, None])
    text = run_report("--format", "latex").strip()
    assert text.startswith(r"\begin{table}")
    assert text.endswith(r"\end{table}")
    assert not re.search(r"(?<!\\)%", text)


def test_baseline_flag_selects_baseline(study, run_report):
    study.setting([0.70, 0.71])
    study.setting([0.80, 0.82], dropout=[0.2, 0.5], l2=1e-4)
    run_report("--baseline", "dropout=[0.2,0.5]", "l2=1e-4")
    assert [row["is_baseline"] for row in study.read("summary.csv")] == ["True", "False"]
    with pytest.raises(Refusal, match="KEY=VALUE"):
        run_report("--baseline", "dropout")


def test_combined_report_is_written_outside_input_directories(
    study, other_study, run_report, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    study.run(seed=0)
    other_study.run(seed=1)
    assert "over 2 seeds" in run_report(str(other_study.out))
    run_report(str(other_study.out), "--out", "both")
    pages = {page.parent.relative_to(tmp_path).as_posix() for page in tmp_path.rglob("*.html")}
    assert pages == {"outputs/report", "both"}


@pytest.mark.parametrize(
    ("mean", "ci95", "metric", "text"),
    [
        (0.87014, 0.0031, "val/acc", "87.01 ± 0.31"),
        (-1e-9, None, "acc", "0.00"),
        (0.35, 0.012, "loss", "0.350 ± 0.012"),
        (1234.56, None, "loss", "1235"),
        (2e-5, 1e-6, "loss", "2.00e-05 ± 1.00e-06"),
        (3e20, None, "loss", "3.00e+20"),
    ],
)
def test_format_estimate_adapts_to_magnitude(mean, ci95, metric, text):
    assert format_estimate(SimpleNamespace(mean=mean, interval=ci95), metric) == text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_narrow_terminal_does_not_truncate_numbers(study, run_report, monkeypatch, is_terminal):
    study.setting([0.7, 0.71], l2=0.000123456789, lr=0.123456789)
    study.setting([0.8, 0.83], l2=0.987654321, lr=0.123456789)
    words = set(run_report().partition("ranked")[0].split())
    monkeypatch.setenv("COLUMNS", "40")
    if is_terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    assert "l2=0.000123456789" in words
    assert words <= set(re.sub(r"\x1b\[[\d;]*m", "", run_report()).split()) | {max(words, key=len)}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_compiles_and_fits_page_width(study, run_report, tmp_path):
    study.setting([0.70, 0.72, 0.71], hidden=[256, 256])
    study.setting([0.80, 0.83, 0.80], hidden=[8], l2=1e-5, activation='é_&%$#{}_~^\\<>|_²"猫')
    text = run_report("--format", "latex")
    caption = re.search(r"\\caption(.*)\n\\label\{tab:results\}", text)[1]
    assert ("try a" in run_report(), "try a" in caption) == (True, False)
    assert r"\textbf{81.00$\pm$" in text
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{text}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert (process.returncode, "Overfull" in process.stdout) == (0, False), process.stdout
