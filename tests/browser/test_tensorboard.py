"""TensorBoard's tabs, served on loopback, for sweeps on two data sets and for a search."""

import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from reglab.storage.directories import find_runs

from harness import run_cli, run_sweep

TOY = ["data=toy", "hidden=[4]", "epochs=3", "lr=0.01"]


@pytest.fixture(scope="module")
def outputs(tiny, tmp_path_factory):
    outputs = tmp_path_factory.mktemp("project") / "outputs"
    run_sweep(outputs / "toy", *([*TOY, f"dropout={p}"] for p in (0, 0.5)))
    run_sweep(outputs / "toy", [*TOY, "dropout=0", "lr=1e20"])
    run_sweep(outputs / "tiny", *([*tiny, f"l2={l2}"] for l2 in (0, 0.1)))
    return outputs


@contextmanager
def serve_tensorboard(browser, log_directory, run_count):
    """Yield a function that opens a tab, once `run_count` runs are loaded."""
    pytest.importorskip("tensorboard.main")
    arguments = ["--logdir", log_directory, "--host", "127.0.0.1", "--port", "0"]
    command = [sys.executable, "-m", "tensorboard.main", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(filter(None, map(re.compile(r"http://127\S+").search, server.stderr)))[0]
            page = browser.new_page(viewport={"width": 1600, "height": 900})
            page.set_default_timeout(90_000)
            while len(page.request.get(address + "data/runs").json()) < run_count:
                page.wait_for_timeout(200)
            page.wait_for_timeout(1000)

            def navigate_to_tab(tab):
                page.goto(f"{address}#{tab}")
                return page

            yield navigate_to_tab
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def open_tab(browser, outputs):
    with serve_tensorboard(browser, outputs, run_count=5) as navigate_to_tab:
        yield navigate_to_tab


def test_run_list_has_only_runs(open_tab, outputs):
    page = open_tab("timeseries")
    names = page.request.get(page.url.partition("#")[0] + "data/runs").json()
    assert {outputs / name for name in names} == {p.parent for p in outputs.rglob("result.json")}


def test_images_tab_shows_inputs_and_features_without_augmentation(open_tab):
    page = open_tab("images")
    for tag in ("train/inputs", "weights/first_layer"):
        images = page.locator("tf-image-loader", has_text=tag).locator("img")
        images.nth(1).wait_for()
        assert images.evaluate_all("all => all.map(image => image.naturalWidth)") == [7 * 9] * 2


@pytest.mark.parametrize("seed_count", [0, 1])
def test_parallel_coordinates_show_trials(browser, tmp_path, seed_count):
    pytest.importorskip("optuna")
    options = [*TOY, "l2=0.001..0.1:log", "tune.trials=3", f"tune.seeds={seed_count}"]
    assert run_cli("tune", *options, f"out={tmp_path}").returncode == 0
    run_count = len(list(tmp_path.rglob("result.json")))
    assert (run_count > 3) == bool(seed_count)
    with serve_tensorboard(browser, tmp_path, run_count) as navigate_to_tab:
        page = navigate_to_tab("hparams")
        page.get_by_text("PARALLEL COORDINATES VIEW").click()
        plot = page.locator("tf-hparams-parallel-coords-plot")
        plot.locator(".foreground path").first.wait_for(state="attached")
        assert plot.locator(".foreground path").count() == run_count
        assert plot.locator(".axis-title").all_text_contents()[:3] == ["l2", "seed", "val/loss"]


def test_name_of_added_run_includes_newly_varying_option(outputs):
    names = [run.path.name.rpartition("_")[0] for run in find_runs(outputs / "toy")]
    assert "dropout-0_lr-1e20_seed-0" in names


def test_time_series_tab_shows_curves_first(open_tab):
    page = open_tab("timeseries")
    page.wait_for_selector("scalar-card")
    assert page.locator("scalar-card .tag").first.inner_text().startswith("curves")


@pytest.mark.parametrize(
    ("tab", "chart"),
    [("histograms", "vz-histogram-timeseries"), ("distributions", "vz-distribution-chart")],
)
def test_weight_tabs_show_charts(open_tab, tab, chart):
    page = open_tab(tab)
    page.wait_for_selector(f"{chart} svg path[d]", state="attached")
    assert page.get_by_text("weights/hidden1").count()


def test_hparams_lists_varying_options_before_scores_and_flags_divergence(open_tab):
    page = open_tab("hparams")
    rows = page.locator(
        "tf-hparams-table-view vaadin-grid-cell-content", has_text=re.compile("seed-0")
    )
    rows.nth(4).wait_for()
    headers = page.locator("tf-hparams-table-view .table-header").all_inner_texts()
    visible_headers = [text.strip() for text in headers if text.strip()]
    assert not {"activation", "l1", "optimizer"} & set(visible_headers)

    experiment = page.request.post(
        page.url.partition("#")[0] + "data/plugin/hparams/experiment", data="{}"
    ).json()
    types = {column["displayName"]: column["type"] for column in experiment["hparamInfos"]}
    assert {types[name] for name in ("dropout", "l2", "lr", "seed")} == {"DATA_TYPE_FLOAT64"}
    assert set(list(types)[:3]) == {"l2", "dropout", "lr"}
    assert visible_headers[2 + 5] == "val/loss"

    page.get_by_text("PARALLEL COORDINATES VIEW").click()
    lines = page.locator("tf-hparams-parallel-coords-plot .foreground path")
    lines.nth(3).wait_for(state="attached")
    assert lines.count() == 4  # the runs that have scores
    page.get_by_text("TABLE VIEW").click()
    page.locator("paper-checkbox", has_text="Success").click()
    rows.nth(1).wait_for(state="hidden")
    assert "lr-1e20" in rows.first.inner_text()
