"""The charts' colours, labels, axis limits and ticks."""

import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb

import reglab.report
from reglab.analysis.records import collect_runs
from reglab.report import chart_axes, listing
from reglab.report.charts import COLORS, use_chart_style
from reglab.report.traces import remove_spikes
from reglab.study import Study

# Machado, Oliveira and Fernandes (2009), at severity 1, on linear RGB.
VISION_MATRICES = {
    "trichromacy": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
MIN_OKLAB_DISTANCES = {"trichromacy": 0.15, "tritanopia": 0.05}  # otherwise 0.07
RGB_TO_LMS = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
LMS_TO_OKLAB = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]
REGULARIZERS = {"dropout": 0.435, "l1": 2.02e-05, "l2": 0.000158, "max_norm": 1.25, "mixup": 0.297}


def to_oklab(color, vision):
    rgb = np.array(to_rgb(color))
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    return LMS_TO_OKLAB @ np.cbrt(RGB_TO_LMS @ (VISION_MATRICES[vision] @ linear).clip(0, 1))


def get_legend_labels(figure):
    return [text.get_text().replace("\n", " ") for text in figure.legends[0].texts]


def build_history(val_losses):
    return [
        {"epoch": epoch, "train/loss": 0.3, "val/loss": loss}
        for epoch, loss in enumerate(val_losses, 1)
    ]


def get_visible_y_ticks(axes):
    low, high = axes.get_ylim()
    return [tick for tick in axes.get_yticks() if low <= tick <= high]


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_series_colors_are_distinct_in_both_themes(vision):
    css = (Path(reglab.report.__file__).parent / "templates/style.css").read_text("utf-8")
    light_blue, dark_blue = re.findall(r"--blue: (#\w{6})", css)
    for blue in (light_blue, dark_blue):
        for first, second in combinations([blue, *COLORS[1:]], 2):
            distance = np.linalg.norm(to_oklab(first, vision) - to_oklab(second, vision))
            assert distance > MIN_OKLAB_DISTANCES.get(vision, 0.07), (first, second)


def test_running_median_matches_scipy():
    ndimage = pytest.importorskip("scipy.ndimage")
    for length, size in ((2, 3), (9, 3), (50, 11)):
        values = np.random.default_rng(length).normal(size=length)
        assert (remove_spikes(values) == ndimage.median_filter(values, size, mode="mirror")).all()


@pytest.mark.parametrize("spike_epochs", [[1], [15], [15, 16], [30]])
@pytest.mark.parametrize("peak", [8, 1e6])
def test_spike_is_clipped_and_captioned(study, spike_epochs, peak):
    losses = np.linspace(0.8, 0.4, 30)
    losses[np.array(spike_epochs) - 1] = peak
    study.run(0.9, epochs=30).write_history(build_history(losses))
    axes = Study([study.out]).figures["loss"].axes[0]
    low, high = axes.get_ylim()
    assert axes.get_yscale() == "linear"
    assert 0.2 < low < 0.3
    assert 0.78 < high < 1
    page = Study([study.out])._repr_html_()
    assert f"validation reaches {peak:.3g} at epoch {spike_epochs[0]}." in page

    comparison = study.compare()
    sparkline = next(
        listing.build_sparklines(comparison, comparison.best, collect_runs([study.out]))
    )
    assert float(sparkline.max_label) == pytest.approx(0.8, abs=0.02)


def test_sustained_rise_is_not_clipped(study):
    study.run(epochs=30).write_history(build_history([0.4] * 20 + list(np.linspace(1, 9, 10))))
    assert Study([study.out]).figures["loss"].axes[0].get_ylim()[1] > 9
    assert "clipped" not in Study([study.out])._repr_html_()


def test_spike_is_clipped_on_log_scale(study):
    losses = np.geomspace(10, 0.001, 30)
    losses[15] = 1e9
    study.run(epochs=30).write_history(build_history(losses))
    axes = Study([study.out]).figures["loss"].axes[0]
    assert axes.get_yscale() == "log"
    assert 10 < axes.get_ylim()[1] < 100


def test_long_labels_are_given_as_differences(study):
    study.run(0.7)
    study.run(0.9, **REGULARIZERS)
    study.run(0.8, **REGULARIZERS | {"dropout": 0.0})
    study.run(0.75, l2=0.1)
    figures = Study([study.out]).figures
    assert get_legend_labels(figures["loss"])[:4] == [
        "best (dropout=0.435 l1=2.02e-05 l2=0.000158 max_norm=1.25 mixup=0.297)",
        "best with dropout=0",
        "baseline with l2=0.1",
        "baseline",
    ]


def test_long_title_and_legend_keep_their_beginning_and_fit_in_figure():
    options = " ".join(f"option_{index}=0.125" for index in range(30))
    labels = [options, options.replace("_15=0.125", "_15=0.999"), options[:100]]
    with use_chart_style():
        legend = [chart_axes.make_legend_entry(label) for label in labels]
        axes = chart_axes.create_axes(f"Confusion matrix, {options}", "x", "y", legend)
        figure = axes.figure
        figure.draw_without_rendering()
    assert figure.get_suptitle().startswith("Confusion matrix, option_0=0.125")
    first, second, third = get_legend_labels(figure)
    assert all(label.startswith("option_0=0.125") for label in (first, second))
    assert ("_15=0.125" in first, "_15=0.999" in second, third) == (True, True, labels[2])
    title, legend, plot = (x.get_window_extent() for x in (*figure.texts, *figure.legends, axes))
    assert figure.bbox.y1 >= title.y1 > title.y0 >= legend.y1 > legend.y0 >= plot.y1
    assert max(title.x1, legend.x1) <= figure.bbox.x1


def test_truncated_tick_labels_are_distinct():
    layers = [f"backbone.layer{i}.{j}.downsample.conv" for i in (1, 2) for j in (0, 1)]
    axes = chart_axes.create_axes("title", "x", "y")
    chart_axes.set_y_labels(axes, layers)
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert len(set(labels)) == len(layers)
    assert all(label.startswith("back") and len(label) <= 16 for label in labels)


def test_every_curve_of_one_epoch_run_is_visible(study):
    row = {"epoch": 1, "train/loss": 2, "val/loss": 1, "weights/norm": 13, "lr/muon": 0.02}
    study.run(epochs=1).write_history([row])
    figures = Study([study.out]).figures
    for name, value in (("loss", 2), ("loss", 1), ("norm-by-epoch", 13), ("lr-muon", 0.02)):
        axes = figures[name].axes[0]
        (line,) = (line for line in axes.lines if line.get_ydata()[0] == value)
        assert np.ptp(line.get_xdata()) > 0.2 * np.ptp(axes.get_xlim())
    assert figures["lr-muon"].axes[0].get_ylabel() == "learning rate"


def test_log_axis_has_ticks_for_any_range():
    generator = np.random.default_rng(0)
    axes = chart_axes.create_axes("title", "x", "y")
    chart_axes.set_log_y_scale(axes)
    for low, decades in 10 ** generator.uniform([-4, -2], [4, 1.3], (100, 2)):
        axes.set_ylim(low, low * 10**decades)
        assert 2 <= len(get_visible_y_ticks(axes)) <= 10


def test_score_charts_name_loss_and_direction(study):
    study.run()
    figures = Study([study.out]).figures
    assert figures["loss"].get_suptitle() == "Cross-entropy (lower is better)"
    assert figures["loss"].axes[0].get_ylabel() == "cross-entropy"
    assert figures["accuracy"].get_suptitle() == "Accuracy (higher is better)"
    comparison = study.compare()
    sparklines = listing.build_sparklines(comparison, comparison.best, collect_runs([study.out]))
    assert [sparkline.title for sparkline in sparklines] == [
        "cross-entropy, lower is better",
        "accuracy (%), higher is better",
    ]
