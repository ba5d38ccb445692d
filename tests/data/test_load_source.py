import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import yaml

import reglab
from reglab.config.compose import compose_configs
from reglab.data import arrays, canonical, duplicates, loading, splits
from reglab.data.checksums import compute_fingerprint
from reglab.data.loading import load_source
from reglab.data.source import Samples, Source
from reglab.data.toy import toy
from reglab.errors import Refusal

CONF = Path(__file__).parents[2] / "conf"


def read_data_options(name, **overrides):
    shared = yaml.safe_load((CONF / "config.yaml").read_bytes())["data"]
    return shared | yaml.safe_load((CONF / f"data/{name}.yaml").read_bytes()) | overrides


@pytest.fixture
def load_custom_source(monkeypatch):
    def load_custom_source(function, **options):
        monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(source=function))
        return load_source({"name": "mine", "_target_": "mine.source", **options}, seed=3)

    return load_custom_source


def test_config_files_match_source_signatures(write_images, tmp_path):
    directory = write_images({"train/a/1.png": 1, "train/b/1.png": 2, "val/a/1.png": 3})
    np.savez(tmp_path / "data.npz", x=[1, 2], y=["a", "b"])
    roots = {"image_folder": directory, "animal_faces": directory, "arrays": tmp_path / "data.npz"}
    for name, root in roots.items():
        (config,) = compose_configs([[f"data={name}", f"data.root='{root}'"]])
        assert load_source(config.to_dict()["data"], seed=0).classes == ("a", "b")
    source = load_source(read_data_options("toy", train_size=7, noise=0.5), seed=4)
    np.testing.assert_array_equal(source.train, toy(4, 7, 0.5).train)


def test_sources_import_no_heavy_library():
    names = "animal_faces, arrays, cache, fashion_mnist, splits, toy"
    code = f"import sys; from reglab.data import {names}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "torchvision", "scipy", "sklearn"} & set(modules)


def test_source_receives_declared_parameters_and_may_return_lists(load_custom_source):
    def source(width, seed, train_size=2):
        return Source(Samples([[seed] * width] * train_size, [0.5] * train_size))

    x, y = load_custom_source(source, width=4, train_size=None, val_size=9, normalize=True).train
    np.testing.assert_array_equal(x, np.full((2, 4), 3, np.float32), strict=True)
    np.testing.assert_array_equal(y, np.full((2, 1), 0.5, np.float32), strict=True)
    assert len(load_custom_source(source, width=1, train_size=5).train.x) == 5


def test_labels_of_any_dtype_index_given_classes(load_custom_source):
    source = load_custom_source(
        lambda: Source(([1, 2], np.array([2.0, 0.0], object)), classes=list("abc"))
    )
    assert source.classes == ("a", "b", "c")
    np.testing.assert_array_equal(source.train.y, np.array([2, 0]), strict=True)


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (Source(([1, 2], [1, 2]), classes=("a", "b")), {}, "mine: y has the label 2"),
        (Source(([1, 2], [0, -1]), classes=("a", "b")), {}, "mine: y has the label -1"),
        (Source(([1, 2], [0, 1]), classes=("a", "a")), {}, "'a' more than once"),
        (Source(([[1, 2], [3]], [0, 1])), {}, "mine: x is not an array"),
        (([1], [1]), {}, "expected a Source, a Dataset .* type tuple"),
        (None, {"colour": 1}, "mine: .*colour"),
        (None, {"_target_": "mine.sauce"}, "_target_=mine.sauce"),
        (None, {"_target_": None}, "_target_=None"),
    ],
)
def test_invalid_source_is_refused(load_custom_source, result, options, message):
    with pytest.raises(Refusal, match=message):
        load_custom_source(lambda: result, **options)


def test_fingerprint_depends_only_on_content():
    x, y = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([0, 1, 1])
    source = Source(Samples(x, y), val=Samples(x, y), classes=("a", "b"))
    assert compute_fingerprint(source) == compute_fingerprint(
        replace(source, val=Samples(np.asfortranarray(x), y))
    )
    variants = [
        source,
        replace(source, train=Samples(x[::-1], y)),
        replace(source, train=Samples(x.reshape(3, 2, 2), y)),
        replace(source, val=Samples(x, 1 - y)),
        replace(source, val=None, test=source.val),
        replace(source, classes=("b", "a")),
    ]
    assert len(set(map(compute_fingerprint, variants))) == len(variants)


@pytest.fixture
def count_calls(monkeypatch):
    """Wrap the data pipeline's steps wherever they are imported, and return a call counter."""
    steps = {
        "read": arrays._load_arrays,
        "load": loading.load_source,
        "canonicalize": canonical.canonicalize_source,
        "find duplicates": duplicates.find_duplicates,
        "split": splits.split_source,
    }
    mocks = {step: Mock(wraps=function) for step, function in steps.items()}
    for name in ("reglab.api", "reglab.run", "reglab.datamodule", "reglab.data.store"):
        import_module(name)  # so that no module keeps a mock after the test
    modules = [module for name, module in sys.modules.items() if name.startswith("reglab.")]
    for module, (step, function) in product(modules, steps.items()):
        if vars(module).get(function.__name__) is function:
            monkeypatch.setattr(module, function.__name__, mocks[step])
    return lambda: {step: mock.call_count for step, mock in mocks.items()}


@pytest.fixture
def npz_path(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 4))
    np.savez(tmp_path / "data.npz", x=x, y=x[:, 0] > 0)
    return tmp_path / "data.npz"


def test_train_loads_canonicalizes_and_splits_once(count_calls, npz_path, tmp_path):
    options = {"data": "arrays", "data.root": npz_path, "hidden": [4], "epochs": 1}
    reglab.train(**options, out=tmp_path / "out")
    expected = {"read": 1, "load": 1, "canonicalize": 1, "find duplicates": 1, "split": 1}
    assert count_calls() == expected


def test_custom_source_is_canonicalized_once(count_calls, load_custom_source):
    splits.split_source(load_custom_source(lambda: Source((range(30), [0, 1] * 15))), seed=0)
    assert count_calls()["canonicalize"] == count_calls()["find duplicates"] == 1


def test_arrays_modified_in_place_are_validated_again(npz_path, load_custom_source):
    source = reglab.arrays(npz_path)
    source.train.x[3, 0] = np.nan
    with pytest.raises(Refusal, match="x has nan in sample 3"):
        reglab.DataModule(source)
    with pytest.raises(Refusal, match="x has nan in sample 3"):
        load_custom_source(lambda: source)
