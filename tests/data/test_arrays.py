from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import pytest

from reglab.data.arrays import arrays, read_inputs
from reglab.errors import Refusal

X = np.arange(8.0).reshape(4, 2)
Y = np.array([0, 1, 0, 1])
IMAGES = np.random.default_rng(0).integers(256, size=(4, 3, 5, 6), dtype=np.uint8)


@pytest.fixture
def write_npz(tmp_path):
    def write_npz(**contents):
        np.savez_compressed(tmp_path / "data.npz", **contents)
        return tmp_path / "data.npz"

    return write_npz


@pytest.mark.parametrize(
    ("y", "classes", "indices"),
    [
        ([10, -1, 2, 10], ("-1", "2", "10"), [2, 0, 1, 2]),
        (np.array([[7], [3], [3], [7]], np.uint8), ("3", "7"), [1, 0, 0, 1]),
        ([True, False, True, True], ("False", "True"), [1, 0, 1, 1]),
        (["猫", "dog", "dog", "猫"], ("dog", "猫"), [1, 0, 0, 1]),
        ([b"b", "é".encode(), b"b", b"b"], ("b", "é"), [0, 1, 0, 0]),
    ],
)
def test_labels_become_class_indices(write_npz, y, classes, indices):
    source = arrays(write_npz(x=X, y=y))
    assert source.classes == classes
    np.testing.assert_array_equal(source.train.y, np.array(indices), strict=True)


@pytest.mark.parametrize(("y", "outputs"), [(Y * 0.5, 1), (X, 2)])
def test_fractional_targets_mean_regression(write_npz, y, outputs):
    source = arrays(write_npz(x=X, y=y))
    assert source.classes is None
    expected = y.reshape(4, outputs).astype(np.float32)
    np.testing.assert_array_equal(source.train.y, expected, strict=True)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (Y, Y[:, None].astype("f4")),
        (X.astype("u1"), X.astype("f4")),
        (np.asfortranarray(X.astype(">f8")), X.astype("f4")),
        (IMAGES, IMAGES),
        (IMAGES[:, 0], IMAGES[:, :1]),
        (np.moveaxis(IMAGES, 1, 3), IMAGES),
        (np.moveaxis(IMAGES, 1, 3) / 2, IMAGES.astype("f4") / 2),
    ],
)
def test_inputs_are_converted_identically_for_training_and_prediction(
    write_npz, tmp_path, x, expected
):
    np.save(tmp_path / "x.npy", x)
    np.testing.assert_array_equal(arrays(write_npz(x=x, y=Y)).train.x, expected, strict=True)
    # Prediction keeps float64 until the model's input dtype is known.
    expected_inputs = expected.astype("f8") if x.itemsize == 8 else expected
    for inputs in (read_inputs(write_npz(x=x)), read_inputs(tmp_path / "x.npy")):
        np.testing.assert_array_equal(inputs, expected_inputs, strict=True)


@pytest.mark.parametrize("names", ["x y x_val y_val", "X_train y_train X_valid Y_validation"])
def test_predefined_splits_are_kept_and_use_training_classes(write_npz, names):
    contents = dict(zip(names.split(), [X, Y + 5, X[:1], [6]], strict=True))
    source = arrays(write_npz(**contents, x_test=X[2:], y_test=[6, 5], notes=np.array([{}])))
    assert (source.val.x.tolist(), source.val.y.tolist()) == ([[0, 1]], [1])
    assert (source.test.x.tolist(), source.test.y.tolist()) == ([[4, 5], [6, 7]], [1, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.where(X == 5, np.nan, X)}, "x has nan in sample 2"),
        ({"x": X * 1e300}, r"x has 1e\+300 in sample 0"),
        ({"y": [0, 1, 2, -np.inf]}, "y has -inf in sample 3"),
        ({"x_test": X * np.nan, "y_test": Y}, "x_test has nan"),
        ({"y": Y[:3]}, "x has 4 samples and y has 3"),
        ({"x_val": X[:, :1], "y_val": Y}, r"x_val is float32 \(1,\)"),
        ({"x": IMAGES, "x_val": IMAGES / 255, "y_val": Y}, "x_val is float32.*x is uint8"),
        ({"y": X, "x_val": X, "y_val": X[:, 0]}, r"y_val is float32 \(1,\)"),
        ({"x_val": X}, "only one of x_val and y_val"),
        ({"y_test": Y}, "only one of x_test and y_test"),
        ({"x_val": X, "y_val": Y + 1}, "y_val has the label 2"),
        ({"y": np.array([["a", "b"]] * 4)}, "y has shape.*data.task"),
        ({"x": np.zeros(500), "y": np.arange(500)}, "500 distinct integers.*data.task"),
        ({"x": X.astype(str)}, "x holds text"),
        ({"x": X * 1j}, "x holds values of type complex"),
        ({"x": X[:0], "y": Y[:0]}, r"has shape \(0,"),
        ({"x_train": X}, "could be x"),
    ],
)
def test_error_names_invalid_array(write_npz, changes, message):
    with pytest.raises(Refusal, match=f"data.npz: .*{message}"):
        arrays(write_npz(**{"x": X, "y": Y} | changes))


def test_missing_array_error_lists_stored_arrays(write_npz):
    with pytest.raises(Refusal, match=r"called y.*answers"):
        arrays(write_npz(x=X, answers=Y))


def test_error_names_unreadable_file(write_npz):
    path = write_npz(x=X, y=Y)
    path.write_bytes(path.read_bytes()[:100])
    for root in (path, path.parent, path.with_name("absent.npz")):
        with pytest.raises(Refusal, match=f"cannot read {root}"):
            arrays(root)
    with pytest.raises(Refusal, match=r"data\.root"):
        arrays(None)


def test_nothing_is_unpickled(write_npz, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    with pytest.raises(Refusal, match="x holds Python objects"):
        arrays(write_npz(x=np.array([Trap()]), y=[0]))
    np.save(tmp_path / "x.npy", np.array([Trap()]))
    with pytest.raises(Refusal, match="Python objects"):
        read_inputs(tmp_path / "x.npy")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("shape", "compression", "message"),
    [
        ((10**6, 1000), ZIP_DEFLATED, "needs 8.0 GB of memory, and 1.0 GB is free"),
        ((10**6, 1000), ZIP_STORED, "loading y needs 4.0 GB of memory"),  # x would be streamed
        ((10**6, 10**6), ZIP_DEFLATED, "needs 8,000.0 GB .* limits"),
        ((10**8,), ZIP_STORED, "100,000,000 samples, and the limits"),
    ],
)
def test_oversized_arrays_are_refused_from_headers(
    tmp_path, set_free_memory, shape, compression, message
):
    set_free_memory(10**9)
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    with ZipFile(tmp_path / "data.npz", "w", compression) as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(Refusal, match=message):
        arrays(tmp_path / "data.npz")
