"""Torch data sets and data modules as sources."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import user_datasets
from PIL import Image
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.transforms import v2
from user_datasets import Blobs, BlobsDataModule, FileRecords

import reglab
from reglab.data.checksums import compute_fingerprint
from reglab.data.lazy import LazyArray
from reglab.data.loading import load_source
from reglab.data.objects import store_object
from reglab.data.scanning import Scanner
from reglab.data.splits import split_source
from reglab.datamodule import DataModule
from reglab.errors import Refusal
from reglab.execution import forkserver

from harness import interrupt_at_epoch, load_weights, read_results, run_cli, train_run

RECIPE = ["hidden=[8]", "dropout=0.2", "batch_size=32", "epochs=3", "accelerator=cpu"]
RANDOM_KINDS = ["torch", "numpy", "python", "attribute", "module"]


@pytest.fixture(scope="module", autouse=True)
def started_forkserver():
    """Started under a temporary cache, it would pass that to the commands of all later tests."""
    forkserver.start_forkserver()


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "cache"))


def load_object(value, **options):
    options |= {"_target_": "reglab.data.objects.load_object", "root": str(store_object(value))}
    return load_source(options, 0)


def to_overrides(value):
    return ["data=object", f"data.root='{store_object(value)}'", *RECIPE]


def read_epoch(data, epoch):
    batches = data.train_dataloader()
    batches.get_epoch = lambda: epoch
    x, y = map(torch.cat, zip(*batches, strict=True))
    return x, y


def test_dataset_trains_like_its_arrays(tmp_path):
    dataset = Blobs()
    np.savez(tmp_path / "blobs.npz", x=dataset.x, y=dataset.y)
    arrays = ["data=arrays", f"data.root='{tmp_path / 'blobs.npz'}'", "data.normalize=false"]
    expected = load_weights(train_run(tmp_path / "arrays", *arrays, *RECIPE))
    for index, options in enumerate([[], ["data.stream=true", "loader_workers=2"]]):
        run = train_run(tmp_path / str(index), *to_overrides(dataset), *options)
        torch.testing.assert_close(load_weights(run), expected, rtol=0, atol=0)
        assert "(ant, bee, fly)" in run.read_result().data_summary


def test_deterministic_dataset_is_loaded_and_keeps_its_splits():
    parts = {"train": Blobs(), "valid": Blobs(60, start=1), "test": Blobs(90, start=2)}
    splits = split_source(load_object(parts), seed=3)
    assert isinstance(splits.train.x, np.ndarray)
    for samples, dataset in zip((splits.val, splits.test), list(parts.values())[1:], strict=True):
        assert sorted(map(bytes, samples.x)) == sorted(map(bytes, dataset.x.numpy()))


def test_random_split_of_a_data_module_is_the_same_in_every_run():
    sources = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        state = torch.get_rng_state()
        sources.append(load_source({"_target_": "user_datasets.BlobsDataModule"}, seed))
        assert torch.equal(torch.get_rng_state(), state)
    assert [len(samples.y) for samples in sources[0].get_sets().values()] == [500, 100, 90]
    assert compute_fingerprint(sources[0]) == compute_fingerprint(sources[1])


def test_random_split_in_a_function_is_the_same_in_every_run():
    fingerprints = set()
    for seed in (1, 2):
        torch.manual_seed(seed)
        fingerprints.add(
            compute_fingerprint(load_source({"_target_": "user_datasets.split_unseeded"}, seed))
        )
    assert len(fingerprints) == 1


def test_subset_samplers_define_the_splits():
    dataset, indices = Blobs(), {"train": range(100, 600), "val": range(100)}
    samplers = {name: torch_data.SubsetRandomSampler(rows) for name, rows in indices.items()}
    source = load_object({name: DataLoader(dataset, 8, sampler=s) for name, s in samplers.items()})
    np.testing.assert_array_equal(source.val.x, dataset.x[:100])
    np.testing.assert_array_equal(source.train.x, dataset.x[100:])


@pytest.mark.parametrize("noise", RANDOM_KINDS)
def test_random_transforms_depend_on_seed_epoch_and_sample_only(noise):
    source = load_object(Blobs(noise=noise))

    def read_noise(epoch=0, seed=0, batch_size=32, workers=0):
        data = DataModule(source, batch_size, seed=seed)
        data.loader_workers = workers
        plain = DataModule(load_object(Blobs()), batch_size, seed=seed)
        return (read_epoch(data, epoch)[0] - read_epoch(plain, epoch)[0]).mean((1, 2, 3))

    first = read_noise()
    assert 0 < first.min() < 0.05
    assert first.std() == pytest.approx(12**-0.5, rel=0.1)  # uniform, and new for each sample
    assert torch.equal(read_noise(batch_size=50, workers=2), first)
    for other in read_noise(epoch=1), read_noise(seed=1):
        assert not torch.allclose(other.sort().values, first.sort().values, atol=1e-4)


def test_repeated_random_samples_stay_in_one_split():
    rows = np.arange(900) % 300
    source = load_object(Subset(Blobs(noise="torch"), rows.tolist()))
    splits = split_source(source, 0)
    assert not set(rows[splits.train.x.rows]) & set(rows[splits.test_origin.rows])


def test_plain_and_augmented_copies_stay_in_one_split():
    splits = split_source(load_object(Blobs() + Blobs(noise="torch")), 0)
    assert not set(splits.train.x.rows % 600) & set(splits.test_origin.rows % 600)


def test_reordered_samples_do_not_get_the_scanned_labels(tmp_path):
    def load_in_order(order):
        file = store_object(Subset(Blobs(noise="torch"), order))
        options = {"_target_": "reglab.data.objects.load_object", "root": str(file)}
        return load_source(options, 0, Scanner(prefix=tmp_path / "scans/command/source"))

    first, order = load_in_order(range(600)), np.random.default_rng(0).permutation(600)
    np.testing.assert_array_equal(load_in_order(order.tolist()).train.y, order % 3)
    first.train.x.reader.dataset.indices = order
    with pytest.raises(Refusal, match="targets of train have changed"):
        first.train.x[:50]


@pytest.mark.parametrize("target", ["SeededDataModule", "split_blobs"])
def test_seed_argument_keeps_its_default(target):
    sources = [load_source({"_target_": f"user_datasets.{target}"}, seed) for seed in (1, 2)]
    expected = user_datasets.split_blobs(seed=42)["val"]
    for source in sources:
        np.testing.assert_array_equal(source.val.x, expected.dataset.x[expected.indices])


def test_subset_of_many_classes_is_still_classification():
    dataset = Blobs()
    dataset.classes, dataset.y = [f"c{i}" for i in range(40)], np.arange(600) ** 2 // 12_000
    assert load_object(dataset).task == "classification"


def test_transform_that_rarely_acts_is_not_frozen():
    assert load_object(Blobs(noise="rare")).train.x.is_random


def test_unseedable_dataset_is_streamed_with_a_note():
    first, second = (load_object(Blobs(noise="entropy")) for _ in range(2))
    assert first.train.x.is_random
    assert "cannot seed" in first.notes[-1]
    assert compute_fingerprint(first) == compute_fingerprint(second)


def test_validation_samples_do_not_get_a_shift_of_the_test_set():
    test = Blobs(90, start=1, transform=lambda x: x + 5)
    source = load_object({"train": Blobs(transform=v2.GaussianNoise(clip=False)), "test": test})
    assert abs(split_source(source, 0).val.x[:].mean()) < 0.5
    assert "the val samples are scored under one draw" in source.notes[-1]


@pytest.mark.parametrize("test", [Blobs(90, start=1), list(Blobs(90, start=1))])
def test_validation_samples_get_the_transform_of_the_test_set(test):
    train = Subset(Blobs(transform=v2.GaussianNoise(clip=False)), range(450))
    splits = split_source(load_object({"train": train, "test": test}), 0)
    np.testing.assert_array_equal(splits.val.x[:], Blobs().x[splits.val_origin.rows])
    assert not set(map(bytes, read_epoch(DataModule(splits), 0)[0].numpy())) & set(
        map(bytes, Blobs().x.numpy())
    )


@pytest.mark.parametrize("noise", ["none", "torch"])
def test_any_changed_sample_changes_the_fingerprint(noise):
    datasets = [Blobs(noise=noise) for _ in range(4)]
    datasets[2].x[517, 0, 5, 5] += 0.001
    datasets[3].y[433] += 1
    fingerprints = [compute_fingerprint(load_object(dataset)) for dataset in datasets]
    assert fingerprints[0] == fingerprints[1]
    assert len(set(fingerprints)) == 3


def test_changed_training_transform_changes_the_fingerprint():
    trains = [Blobs(transform=v2.GaussianNoise(sigma=sigma)) for sigma in (0.1, 0.2)]
    sources = [load_object({"train": train, "test": Blobs(start=1)}) for train in trains]
    assert compute_fingerprint(sources[0]) != compute_fingerprint(sources[1])


@pytest.mark.parametrize("noise", ["torch", "attribute"])
def test_resuming_is_exact_with_any_worker_count(tmp_path, noise):
    options = to_overrides(Blobs(noise=noise))
    expected = train_run(tmp_path / "whole", *options, "loader_workers=0")
    interrupt_at_epoch(2, tmp_path / "parts", *options, "loader_workers=2")
    resumed = train_run(tmp_path / "parts", *options, "loader_workers=1")
    torch.testing.assert_close(
        load_weights(resumed, "last"), load_weights(expected, "last"), rtol=0, atol=0
    )
    assert resumed.read_result().metrics == expected.read_result().metrics


def test_workers_do_not_share_a_file_offset(tmp_path):
    x = np.random.default_rng(0).random((5000, 4), np.float32)
    x.tofile(tmp_path / "records")
    options = {"_target_": "user_datasets.FileRecords", "root": tmp_path / "records", "width": 4}
    np.testing.assert_array_equal(load_source(options, 0, Scanner(workers=3)).train.x, x)


def test_pil_images_dicts_and_text_labels_are_read():
    pixels = np.random.default_rng(0).integers(256, size=(40, 5, 7, 3), dtype=np.uint8)
    samples = [{"image": Image.fromarray(x), "label": "ab"[i % 2]} for i, x in enumerate(pixels)]
    source = load_object({"train": samples})
    np.testing.assert_array_equal(source.train.x, pixels.transpose(0, 3, 1, 2))
    assert source.classes == ("a", "b")


def test_float_targets_give_a_streamed_regression(tmp_path):
    x = torch.linspace(-1, 1, 400)[:, None]
    options = [*to_overrides(TensorDataset(x, 2 * x[:, 0])), "data.stream=true", "epochs=20"]
    result = train_run(tmp_path, *options).read_result()
    assert result.data_summary.startswith("regression of 1 value from streamed")
    assert result.metrics["test/r2"] > 0.9


class RandomTargets(Blobs):
    def __getitem__(self, index):
        return self.x[index], torch.randint(3, ()).item()


class MissingClass(Blobs):
    classes = ("ant", "fly")


class Unlabelled(Blobs):
    classes = ("unknown",)


class ByEpoch(Blobs):
    def set_epoch(self, epoch):
        self.epoch = epoch


class SharedWithTest(BlobsDataModule):
    def setup(self, stage):
        super().setup(stage)
        self.train.dataset.noise = "torch" if stage == "fit" else "none"


class NeedsTrainer(BlobsDataModule):
    def train_dataloader(self):
        return DataLoader(self.train, 32 // self.trainer.world_size)


class Unbounded(torch_data.IterableDataset):
    def __iter__(self):
        return iter(Blobs())


class DeviceAugmentation(BlobsDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


def create_samples(**changes):
    samples = [(torch.full((2,), float(i)), i % 2) for i in range(900)]
    return {"train": [changes.get(f"row_{i}", sample) for i, sample in enumerate(samples)]}


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (RandomTargets, "different targets at each access"),
        (Unbounded, "IterableDataset.*__getitem__"),
        (DeviceAugmentation, "on_after_batch_transfer would not run.*conf/augment"),
        (lambda: DataLoader(Blobs(), collate_fn=list), "collate_fn"),
        (
            lambda: DataLoader(Blobs(), sampler=torch_data.WeightedRandomSampler([1] * 600, 600)),
            "WeightedRandomSampler.*class_weight=balanced",
        ),
        (lambda: {"training set": Blobs()}, "must have train"),
        (lambda: {"train": Blobs(), "test": MissingClass()}, "1 means 'bee' in train"),
        (lambda: {"train": Blobs(), "test": Unlabelled()}, "0 means 'ant' in train and 'unknown'"),
        (ByEpoch, "set_epoch of train would not run"),
        (SharedWithTest, r"setup\('test'\) changes the training set"),
        (NeedsTrainer, "NeedsTrainer.train_dataloader.*no trainer"),
        (lambda: {"train": [DataLoader(Blobs())] * 2}, "train has 2 loaders"),
        (lambda: {"train": []}, "train has no samples"),
        (lambda: TensorDataset(*torch.ones(3, 9, 2)), r"train\[0\].*not a tuple of 3"),
        (lambda: create_samples(row_801=(torch.ones(3), 0)), r"train\[801\].*\(3,\).*Resize"),
        (lambda: create_samples(row_801=("text", 0)), r"train\[801\].*not 'text'"),
        (lambda: create_samples(row_801=(torch.ones(2) / 0, 0)), "train has inf in sample 801"),
    ],
)
def test_unsupported_data_is_refused(create, message):
    with pytest.raises(Refusal, match=message) as refusal:
        load_object(create())
    assert "\n" not in str(refusal.value)


def test_random_data_cannot_be_forced_into_memory():
    assert isinstance(load_object(Blobs(), stream=True).train.x, LazyArray)
    with pytest.raises(Refusal, match="would freeze"):
        load_object(Blobs(noise="torch"), stream=False)


def test_only_the_cache_is_unpickled(tmp_path):
    file = shutil.move(store_object(Blobs()), tmp_path)
    with pytest.raises(Refusal, match="cache has no"):
        load_source({"_target_": "reglab.data.objects.load_object", "root": file}, 0)


def test_unpicklable_object_is_refused(tmp_path):
    (tmp_path / "records").write_bytes(bytes(64))
    dataset = FileRecords(tmp_path / "records", 4)
    with dataset.file, pytest.raises(Refusal, match=r"cannot be pickled.*conf/data"):
        reglab.train(data=dataset)


@pytest.mark.parametrize(
    "data", [[Blobs(), Blobs()], {"trian": Blobs()}, (np.ones((5, 2)), [1] * 5)]
)
def test_other_python_values_are_refused(data):
    with pytest.raises(Refusal, match="give one Dataset"):
        reglab.sweep(data=data)


def test_python_sweep_takes_a_dict_and_resumes(tmp_path):
    def run_sweep():
        data = {"train": Blobs(noise="torch"), "test": Blobs(90, start=1)}
        options = {"hidden": [[8]], "epochs": 2, "out": str(tmp_path / "out"), "quiet": True}
        reglab.sweep(data=data, dropout=[0, 0.3], seed=[0, 1], **options)
        return [result.seconds for result in read_results(tmp_path / "out")]

    seconds = run_sweep()
    assert len(seconds) == 4
    assert run_sweep() == seconds


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "project"
    (directory / "conf/data").mkdir(parents=True)
    shutil.copy(user_datasets.__file__, directory / "blob_data.py")
    Path(directory, "conf/data/module.yaml").write_text("_target_: blob_data.BlobsDataModule\n")
    Path(directory, "conf/data/pair.yaml").write_text(
        "_target_: builtins.dict\n"
        "train:\n"
        "  _target_: blob_data.Blobs\n"
        "  transform: {_target_: torchvision.transforms.v2.RandomHorizontalFlip, p: 0.5}\n"
        "test: {_target_: blob_data.Blobs, start: 1, count: 90}\n"
    )
    return directory


def run_command(project, *arguments):
    process = run_cli(*arguments, cwd=project, env={"REGLAB_CACHE": str(project / ".cache")})
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("name", ["module", "pair"])
def test_yaml_sweep_is_reproduced_by_evaluate(project, name):
    run_command(project, "train", "-m", f"data={name}", *RECIPE, "seed=0,1", "out=out")
    run = sorted((project / "out").glob("*/result.json"))[0].parent
    accuracy = read_results(run)[0].metrics["test/acc"]
    assert f"acc {accuracy:.4f}" in run_command(project, "evaluate", run)


def test_training_transforms_are_compared_as_pairs(project):
    options = ["data=pair", *RECIPE, "data.train.transform.p=0,0.5", "seed=0,1"]
    assert "Gain: " in run_command(project, "train", "-m", *options)


def test_sweep_of_a_loader_batch_size_is_refused(project):
    process = run_cli("train", "-m", "data=module", "+data.batch_size=8,64", cwd=project)
    assert "sweep batch_size" in process.stderr


def test_two_ranks_train_like_one(project):
    options = ["train", "data=pair", *RECIPE, "dropout=0"]
    for devices in (1, 2):
        run_command(project, *options, f"devices={devices}", f"out=out_{devices}")
    one, two = (read_results(project / f"out_{devices}")[0].metrics for devices in (1, 2))
    assert two == pytest.approx(one, rel=1e-4)
