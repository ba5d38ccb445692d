import io
import time

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from reglab.storage.hparams import write_columns

from harness import interrupt_at_epoch, load_weights, train_run, train_stack


def read_events(run):
    files = sorted(run.path.glob("events.out.tfevents.*"), key=lambda file: file.stat().st_mtime_ns)
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value) for event in events for value in event.summary.value]


def test_scalars_match_history_without_duplicates_after_resume(tiny, tmp_path):
    interrupt_at_epoch(3, tmp_path, *tiny, "l2=0.01")
    run = train_run(tmp_path, *tiny, "l2=0.01")
    rows = run.read_history()
    assert {"weights/norm/hidden1", "penalty/l2"} < rows[0].keys()
    for name in rows[0].keys() - {"epoch"}:
        logged = [
            (step, value.simple_value) for step, value in read_events(run) if value.tag == name
        ]
        assert logged == [(row["epoch"], pytest.approx(row[name])) for row in rows]


def test_histograms_match_weights_without_duplicates_after_resume(tiny, tmp_path):
    interrupt_at_epoch(3, tmp_path, *tiny, "select=last")
    run = train_run(tmp_path, *tiny, "select=last")
    logged = [
        (step, value.histo) for step, value in read_events(run) if value.tag == "weights/hidden2"
    ]
    assert [step for step, _ in logged] == [1, 2, 3, 4]
    counts, edges = np.histogram(load_weights(run)["network.hidden2.weight"], 31)
    assert list(logged[-1][1].bucket) == counts.tolist()
    assert list(logged[-1][1].bucket_limit) == pytest.approx(edges[1:], abs=1e-6)


def read_images(run):
    values = (value for _, value in read_events(run) if value.HasField("image"))
    return [(value.tag, value.image.encoded_image_string) for value in values]


def decode_tiles(png, size):
    """Return the first channel of a grid's tiles, of shape (tiles, size, size)."""
    grid = np.asarray(Image.open(io.BytesIO(png)))[..., 0].reshape(4, size + 1, 7, size + 1)
    return grid.transpose(0, 2, 1, 3).reshape(28, size + 1, size + 1)[:, :-1, :-1]


@pytest.mark.parametrize(
    ("options", "is_augmented"), [([], False), (["augment=[rotation,noise]", "cutmix=1"], True)]
)
def test_logged_inputs_are_training_images(tiny, tmp_path, options, is_augmented):
    run = train_run(tmp_path, *tiny, *options, "epochs=1")
    tiles = decode_tiles(dict(read_images(run))["train/inputs"], 8).reshape(28, -1)
    samples = np.load(run.read_result().config["data"]["root"])["x"].reshape(300, -1)
    correlations = np.corrcoef(tiles, samples)[:28, 28:].max(1)
    assert (correlations.min() > 0.999) != is_augmented


def test_images_are_logged_once_by_resumed_and_stacked_runs(tiny, tmp_path):
    interrupt_at_epoch(3, tmp_path / "resumed", *tiny)
    resumed = train_run(tmp_path / "resumed", *tiny)
    stacked = train_stack(tmp_path / "stack", *([*tiny, f"l2={l2}"] for l2 in (0, 0.01, 0.1)))
    assert [run.read_result().stack for run in stacked] == [3, 3, 3]
    for run in (resumed, *stacked):
        inputs, features = read_images(run)
        assert inputs[0] == "train/inputs"
        assert features == ("weights/first_layer", run.features.read_bytes())


def test_rows_and_histograms_have_wall_time_of_their_epoch(tiny, tmp_path):
    times = [time.time()]
    run = train_run(tmp_path, *tiny, on_row=lambda row: times.append(time.time()))
    (file,) = run.path.glob("events.out.tfevents.*")
    events = [
        event
        for event in LegacyEventFileLoader(str(file)).Load()
        if {"val/loss", "weights/hidden1"} & {value.tag for value in event.summary.value}
    ]
    assert len(events) == 2 * 4
    for event in events:
        assert times[event.step - 1] <= event.wall_time <= times[event.step]


def test_columns_file_replaces_earlier_ones_except_those_of_nested_study(tmp_path):
    runs = [{"seed": 0, "lr": 0.1}, {"seed": 0, "lr": 0.2}]
    (tmp_path / "events.out.tfevents.0.columns").touch()  # as 0.2.0 wrote it
    (tmp_path / "nested").mkdir()
    write_columns(tmp_path / "nested", runs, ["loss"], "run", has_trials=False)
    write_columns(tmp_path, runs, ["loss"], "superseded/first", has_trials=False)
    write_columns(tmp_path, runs, ["loss"], "second", has_trials=False)
    directories = {path.parent for path in tmp_path.rglob("*tfevents*")}
    assert directories == {tmp_path / "second", tmp_path / "nested/run"}
