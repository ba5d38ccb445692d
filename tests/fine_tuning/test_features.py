"""The feature cache of a frozen backbone."""

import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from reglab.networks.pretrained import PretrainedModel
from reglab.training import features

import stock
from harness import train_run


@pytest.fixture
def options(options):
    return [*options, "freeze=true"]


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that is computed for the cache."""
    sizes, load_features = [], features._load_features

    def record_batches(directory, locations, compute, batch_size):
        def compute_batch(batch):
            sizes.append(len(batch))
            return compute(batch)

        return load_features(directory, locations, compute_batch, batch_size)

    monkeypatch.setattr(features, "_load_features", record_batches)
    return sizes


@pytest.mark.parametrize(
    "overrides",
    [
        "dropout=0.3 weight_decay=0.1 label_smoothing=0.1 data.label_noise=0.2",
        "dropout=0.2 r_drop=1 sam=0.05 ema=0.5 data.normalize=true",
        "model.normalize=false data.normalize=true",
        "model.model_name=test_vit model.input_size=48 model.pretrained=false "
        "dropout=0.2 +schedule.dropout=[1,0]",
        "model.model_name=test_efficientnet model.pretrained=false dropout=0.2",
    ],
)
def test_cached_run_equals_uncached_run(options, computed, tmp_path, monkeypatch, overrides):
    options = [*options, "optimizer=sgd", "lr=0.01", *overrides.split()]
    cached = train_run(tmp_path / "cached", *options)
    assert sum(computed) == 33 + 12 + 12
    monkeypatch.setattr(features, "can_cache_features", lambda config: False)
    stock.assert_same_run(cached, train_run(tmp_path / "uncached", *options))


def test_shifted_images_are_cached_and_score_as_uncached(options, computed, tmp_path, monkeypatch):
    options = [*options, "shift=[blur,noise]", "data.normalize=true"]
    train_run(tmp_path / "cached", *options, "l2=0.1")
    cached = train_run(tmp_path / "cached", *options).read_result()
    assert sum(computed) == 57 + 2 * 12
    monkeypatch.setattr(features, "can_cache_features", lambda config: False)
    uncached = train_run(tmp_path / "uncached", *options).read_result()
    assert cached.metrics["test_noise/loss"] != cached.metrics["test/loss"]
    assert cached.metrics == pytest.approx(uncached.metrics, rel=1e-3)


def test_each_sample_is_computed_once_per_backbone(options, computed, tmp_path):
    train_run(tmp_path, *options)
    train_run(tmp_path, *options, "l2=0.1", "dropout=0.5", "data.normalize=true")
    assert sum(computed) == 57
    for seed in (1, 2):
        train_run(tmp_path, *options, f"seed={seed}", "data.train_size=null")
    assert sum(computed) == 120
    train_run(tmp_path, *options, "model.input_size=48")
    assert sum(computed) == 120 + 57


def test_changed_weights_are_noticed(options, timm_weights, computed, tmp_path):
    file, weights = tmp_path / "weights.pth", torch.load(timm_weights)
    for index in range(2):
        weights["bn1.running_mean"] += 0.1
        torch.save(weights, file)
        train_run(tmp_path / str(index), *options, f"++model.pretrained_cfg_overlay.file='{file}'")
    assert sum(computed) == 2 * 57


@pytest.mark.parametrize(
    "overrides",
    [
        *("augment=hflip", "mixup=0.5", "input_noise=0.1", "fgsm=0.01", "input_gradient=0.1"),
        *("stochastic_depth=0.01", "snapshot_ensemble=2", "freeze=layer3"),
        *("+model.drop_path_rate=0.01", "augment=resized_crop"),
    ],
)
def test_cache_is_declined(options, computed, tmp_path, overrides):
    run = train_run(tmp_path / "out", *options, "epochs=1", overrides)
    assert (run.read_result().status, computed) == ("finished", [])


def make_dataset(is_random):
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.rand(60, 1, 9, 9, generator=generator), torch.arange(60) % 3)
    return NoisyDataset(*data.tensors) if is_random else data


class NoisyDataset(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * (0.9 + 0.1 * torch.rand(())), y


@pytest.mark.parametrize(("is_random", "expected"), [(False, 57), (True, 0)])
def test_streamed_dataset_is_cached_unless_random(
    options, computed, tmp_path, monkeypatch, is_random, expected
):
    monkeypatch.setattr("harness.make_dataset", make_dataset, raising=False)
    (tmp_path / "conf/data").mkdir(parents=True)
    content = f"_target_: harness.make_dataset\nis_random: {is_random}\nstream: true\n"
    (tmp_path / "conf/data/mine.yaml").write_text(content)
    monkeypatch.chdir(tmp_path)
    options = [option for option in options if not option.startswith(("data=", "data.root"))]
    result = train_run(tmp_path / "out", *options, "data=mine", "loader_workers=0").read_result()
    assert "streamed" in result.data_summary
    assert (result.status, sum(computed)) == ("finished", expected)


def test_backbone_does_not_run_in_training(options, tmp_path, monkeypatch):
    calls, apply_model = [], PretrainedModel._apply_model
    train_run(tmp_path, *options)
    monkeypatch.setattr(
        PretrainedModel, "_apply_model", lambda *x: calls.append(1) or apply_model(*x)
    )
    train_run(tmp_path, *options, "epochs=10")
    assert len(calls) == 1 + 1 + 3  # the preflight check's two, and those of `_is_head_separable`


def test_corrupt_or_unwritable_cache_changes_no_result(options, tmp_path, monkeypatch):
    expected = train_run(tmp_path / "first", *options).history.read_text()
    for file in (tmp_path / "cache").glob("features/*/*.npz"):
        file.write_bytes(file.read_bytes()[:200])
    assert train_run(tmp_path / "corrupt", *options).history.read_text() == expected
    monkeypatch.setattr(features, "get_cache_directory", lambda: file)
    assert train_run(tmp_path / "unwritable", *options).history.read_text() == expected


@given(st.lists(st.sets(st.integers(0, 255), min_size=1), min_size=2, max_size=3))
def test_concurrent_readers_compute_each_sample_once(tmp_path_factory, row_sets):
    directory, counts, results = tmp_path_factory.mktemp("shards"), Counter(), []

    def compute_features(locations):
        time.sleep(0.001)  # lets the other threads run
        counts.update(row for _, row in locations)
        return np.array([[row, -row] for _, row in locations], np.float32)

    def load_rows(rows):
        locations = {f"{row:02x}": ("train", row) for row in rows}
        loaded = features._load_features(directory, locations, compute_features, 4)
        results.append(all(loaded[f"{row:02x}"].tolist() == [row, -row] for row in rows))

    threads = [threading.Thread(target=load_rows, args=(rows,)) for rows in row_sets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * len(row_sets)
    assert counts == Counter(set().union(*row_sets))
