import html
import os
import re
import shutil
import subprocess
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reglab.errors import Refusal
from reglab.report import chart_axes
from reglab.report.build import write_report
from reglab.report.sweep_charts import compute_axis_positions
from reglab.report.traces import aggregate_curves
from reglab.storage.directories import Manifest, Status
from reglab.study import Study

TOY = {"name": "toy", "_target_": "reglab.data.toy.toy"}
WEIGHT_CHART_TITLES = ["Weight norm by epoch", "Weight norm by layer", "Weight histogram"]


def render_report(study):
    return write_report([study.out], study.out).page_path.read_text(encoding="utf-8")


def extract_figure_texts(page):
    """Return the text elements of each figure, by title."""
    matches = re.findall(r'<figure[^>]* aria-label="(.*?)">(.*?)</figure>', page, re.DOTALL)
    return {
        html.unescape(title): list(map(html.unescape, re.findall(r">([^<]*)</text>", svg)))
        for title, svg in matches
    }


def test_single_run_page_has_figures_command_and_versions(study):
    study.run()
    Manifest(commands=["python train.py lr=0.5"]).to_directory(study.out)
    page = render_report(study)
    assert list(extract_figure_texts(page)) == ["Cross-entropy", "Accuracy", *WEIGHT_CHART_TITLES]
    assert "layers.3" in extract_figure_texts(page)["Weight norm by layer"]
    assert "<pre>python train.py lr=0.5</pre>" in page
    assert "<dt>torch</dt><dd>2.11.0</dd>" in page
    assert render_report(study) == page


@pytest.mark.parametrize(("last", "is_rotated"), [("crop", False), ("crop+hflip+rotation", True)])
def test_overflowing_tick_label_is_rotated(last, is_rotated):
    axes = chart_axes.create_axes("title", "augment", "loss")
    axes.set_xlim(-0.14, 1.14)
    chart_axes.set_x_labels(axes, [0, 1], ["none", last])
    assert bool(axes.get_xticklabels()[-1].get_rotation()) == is_rotated


def test_two_option_sweep_has_slices_and_heat_map(study):
    for dropout in (0.0, 0.5):
        for l2 in (0.0, 1e-4, 1e-2):
            study.setting([0.7 + dropout / 10 + l2] * 2, dropout=dropout, l2=l2)
    page = render_report(study)
    figures = extract_figure_texts(page)
    assert {"0", "0.0001", "0.01", "l2 (log scale)"} <= set(figures["l2, at dropout=0.5"])
    assert "dropout, at l2=0.01" in figures
    assert {"70.00", "70.01", "71.00", "75.00", "76.00"} <= set(figures["Validation accuracy (%)"])
    assert "interval over seeds alone" in page


def test_leaderboard_has_one_figure_per_option(study):
    study.run(0.8)
    study.run(0.83, patience=5)
    study.run(0.82, augment={"crop": {"padding": 1}})
    study.run(0.81, l2=0.1)
    figures = extract_figure_texts(render_report(study))
    assert list(figures)[:3] == ["patience", "augment", "l2"]
    assert {"off", "5"} <= set(figures["patience"])


def test_toy_study_has_fit_charts_with_shared_limits(study):
    for dropout, loss in ((0.0, 2.0), (0.4, 1.0)):
        study.run(loss, dropout=dropout, data=TOY, monitor="val/loss")
        study.run(loss, dropout=dropout, data=TOY, monitor="val/loss", seed=1)
    figures = Study([study.out]).figures
    fits = [figure for name, figure in figures.items() if name.startswith("fit")]
    assert len(fits) == 4
    assert len({figure.axes[0].axis() for figure in fits}) == 1
    curves = [line.get_xydata().tolist() for line in figures["fitted-dropout-0.4"].axes[0].lines]
    assert [[0, 0], [1, 2]] in curves
    assert [len(curve) for curve in curves].count(30) == 2  # a fit for each seed


@pytest.mark.filterwarnings("error")
def test_non_finite_and_zero_losses_are_plotted(study):
    losses = [(1, 2), (0, 1e30), (np.nan, np.inf)]
    rows = [{"epoch": n, "train/loss": a, "val/loss": b} for n, (a, b) in enumerate(losses, 1)]
    study.run(status="diverged").write_history(rows)
    assert "loss (log scale)" in extract_figure_texts(render_report(study))["Loss"]


def test_corrupt_history_is_reported_once(study):
    runs = [study.run(0.5 + index / 100, l2=index) for index in range(3)]
    runs[1].history.write_text("epoch\nbroken")
    (problem,) = write_report([study.out], study.out).warnings
    assert problem.startswith(f"Cannot parse {runs[1].history} as CSV")


def get_dot_coordinates(figure):
    return [
        line.get_xydata()[0].tolist() for line in figure.axes[0].lines if line.get_marker() == "o"
    ]


@pytest.mark.parametrize(("select", "epoch"), [("best", 630), ("last", 900)])
def test_dot_matches_table_score_on_subsampled_curve(study, select, epoch):
    study.setting([0.8146, 0.8346], [0.7, 0.7], epochs=900, select=select)
    assert get_dot_coordinates(Study([study.out]).figures["accuracy"]) == [
        [epoch, pytest.approx(82.46)]
    ]


def test_validation_loss_increase_is_visible_and_captioned(study):
    rows = [
        {"epoch": n, "train/loss": 10 ** (-n / 50), "val/loss": 0.6 + abs(n - 40) / 500}
        for n in range(10, 301, 10)
    ]
    study.run(epochs=300).write_history(rows)
    page = render_report(study)
    assert "overfitting: after epoch 40, from 0.6 to 1.12." in page
    assert "best val. accuracy" in extract_figure_texts(page)["Cross-entropy"]
    axes = Study([study.out]).figures["loss"].axes[0]
    assert (axes.get_yscale(), axes.get_ylim()[1] < 1.5) == ("linear", True)


def test_outlier_run_is_excluded_and_intervals_are_clipped_to_metric_bounds(study):
    study.setting([0.60, 0.99], lr=0.1)
    study.setting([0.80, 0.81], lr=0.5)
    for run in study.setting([0.1, 0.1], lr=1e9):
        run.write_history(
            [dict.fromkeys(["train/loss", "val/loss", "weights/norm"], 1e9) | {"epoch": 1}]
        )
    figures, page = Study([study.out]).figures, render_report(study)
    assert all(figures[name].axes[0].get_ylim()[1] < 30 for name in ("loss", "norm-by-epoch"))
    assert (figures["lr"].axes[0].dataLim.y0, figures["lr"].axes[0].dataLim.y1) == (0, 100)
    assert "Excluded as outliers: lr=1e9." in page
    assert "Outside the axis range: 10.00% at 1e9." in page
    assert "1000000000" not in re.sub(r"<svg.*?</svg>|base64,\S+", "", page, flags=re.DOTALL)


def test_page_without_results_suggests_next_command(study, other_study):
    study.run(status="diverged", lr=20.0)
    Manifest(commands=["reglab train lr=20"]).to_directory(study.out)
    assert f">reglab train -m lr=0.01,0.1,1 out={study.out}</pre>" in render_report(study)
    other_study.run(status="interrupted")
    Manifest(commands=["python train.py -m l2=0,1"], planned=["later"]).to_directory(
        other_study.out
    )
    command = f"python train.py -m l2=0,1 out={other_study.out}"
    assert f'<pre class="command">{command}</pre>' in render_report(other_study)


def test_figure_files_are_updated_and_user_files_are_preserved(study):
    study.setting([0.7, 0.8], l2=0.0)
    write_report([study.out], study.out, with_figures=True)
    directory = study.out / "figures"
    (directory / "user.pdf").write_text("user content")
    before = (directory / "loss.png").read_bytes()
    assert (directory / "loss.pdf").read_bytes().startswith(b"%PDF")
    assert b"/Type3" not in (directory / "loss.pdf").read_bytes()

    other = study.setting([0.8, 0.9], l2=0.1)
    write_report([study.out], study.out)
    assert (directory / "loss.png").read_bytes() != before
    assert (directory / "l2.pdf").exists()
    for run in other:
        shutil.rmtree(run.path)
    write_report([study.out], study.out)
    assert ((directory / "l2.pdf").exists(), (directory / "user.pdf").read_text()) == (
        False,
        "user content",
    )

    (directory / "dropout.png").write_text("user content")
    study.setting([0.8, 0.9], dropout=0.1)
    with pytest.raises(Refusal, match=r"dropout\.png was not written by reglab"):
        write_report([study.out], study.out)


def test_band_covers_only_seeds_that_reached_the_epoch():
    histories = [[{"epoch": 1, "x": 1}, {"epoch": 2, "x": 5}], [{"epoch": 1, "x": 3}]]
    assert aggregate_curves(histories, "x").tolist() == [[1, 2], [2, 5], [1, 5], [3, 5]]


def test_long_curve_is_subsampled_and_retains_endpoints():
    epochs = aggregate_curves([[{"epoch": n, "x": 0} for n in range(1, 10_001)]], "x")[0]
    assert (epochs[0], epochs[-1]) == (1, 10_000)
    assert len(epochs) < 300


def test_zero_is_separated_on_log_axis():
    (zero, *rest), line_start, is_log = compute_axis_positions([0, 1e-5, 1e-4, 1e-2])
    assert (rest, line_start, is_log) == ([-5, -4, -2], 1, True)
    assert zero < -6
    assert compute_axis_positions([0, 0.2, 0.5]) == ([0, 0.2, 0.5], 0, False)


@pytest.mark.filterwarnings("error")
def test_page_loads_in_chromium_and_escapes_user_text(study, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    name = r"z<b>$\x{$猫"
    study.setting([0.70, 0.72, 0.71])
    study.setting([0.80, 0.83, 0.80], activation=name)
    study.run(seed=3, status="failed", result={"message": "</li><b>"})
    Manifest(commands=["</pre><b>"]).to_directory(study.out)
    page = write_report([study.out], study.out).page_path
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()

    assert f"<h1>activation={html.escape(name)} beats the baseline.</h1>" in dom
    assert list(extract_figure_texts(dom)) == [
        "activation",
        "Cross-entropy",
        "Accuracy",
        *WEIGHT_CHART_TITLES,
    ]
    assert name in extract_figure_texts(dom)["activation"]
    assert re.findall("<b>(.*?)</b>", dom) == ["reglab"]
    assert not re.search(r'<script|<link|src=|href="(?!#|data:)|url\([^#]', dom)


VALUES = {
    "dropout": [0.0, 0.3, [0.2, 0.5], None],
    "l2": [0.0, 1e-30, 1.0],
    "patience": [None, 0, 3],
    "hidden": [[], [8]],
    "batch_norm": [False, True],
    "penalty": [{}, {"own": {"strength": -1}}, {"own": {"strength": 2}}],
    "monitor": ["val/acc", "val/loss"],
}
RUNS = st.fixed_dictionaries(
    {"seed": st.integers(0, 2), "status": st.sampled_from(["finished", *get_args(Status)])},
    optional={key: st.sampled_from(values) for key, values in VALUES.items()},
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=10)
@given(runs=st.lists(RUNS, min_size=1, max_size=8))
def test_any_combination_of_runs_is_reported_and_counted(new_study, runs):
    studies = [new_study() for _ in runs]
    for index, (study, run) in enumerate(zip(studies, runs, strict=True)):
        study.run(0.5 + index % 3 / 10, **run)
    report = write_report([study.out for study in studies], studies[0].out)
    columns = ("n", "diverged", "failed", "unfinished")
    run_count = sum(int(row[name]) for row in studies[0].read("summary.csv") for name in columns)
    assert run_count + len(report.collected.problems) == len(runs)
