import os
import unicodedata

import pytest

from reglab.data import image_folder as module
from reglab.data.image_folder import image_folder
from reglab.errors import Refusal

LEVELS = {"cat/a.png": 1, "cat/b.png": 2, "dog/a.png": 3}


def list_samples(source, part="train"):
    x, y = getattr(source, part)
    return [(source.classes[label], int(x[row].max())) for row, label in enumerate(y)]


def prefix_paths(directory, levels):
    return {f"{directory}/{name}": level for name, level in levels.items()}


def test_directories_are_classes(write_images, monkeypatch):
    monkeypatch.setenv("HOME", str(write_images(LEVELS).parent))
    source = image_folder("~/images")
    assert list_samples(source) == [("cat", 1), ("cat", 2), ("dog", 3)]
    assert source.train.x.shape == (3, 3, 32, 32)
    assert (source.val, source.test) == (None, None)


@pytest.mark.parametrize(
    "names",
    [
        *[("train", "val", "test"), ("Train", "VALID", "Test"), ("training", "validation", "TEST")],
        *[("seg_train", "seg_val", "seg_test"), ("TrainSet", "validation data", "test-2024")],
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_class_missing_from_val_shifts_no_label(write_images, names):
    train, val, test = names
    source = image_folder(
        write_images(prefix_paths(train, LEVELS) | {f"{val}/dog/a.png": 4, f"{test}/Cat/a.png": 5})
    )
    assert list_samples(source) == [("cat", 1), ("cat", 2), ("dog", 3)]
    assert list_samples(source, "val") == [("dog", 4)]
    assert list_samples(source, "test") == [("cat", 5)]


@pytest.mark.parametrize("part", [".", "train"])
def test_hidden_and_system_files_are_ignored(write_images, part):
    junk_files = {
        ".ipynb_checkpoints/a.png": 9,
        "__MACOSX/cat/a.png": 9,
        "cat/.ipynb_checkpoints/a-checkpoint.png": 9,
        "cat/@eaDir/a.png/thumbnail.png": 9,
        "preview.png": 9,
    }
    root = write_images(prefix_paths(part, LEVELS | junk_files) | junk_files)
    for name in ("cat/._a.jpg", ".DS_Store", "dog/Thumbs.db", "dog/a.png~", "README.txt"):
        (root / part / name).write_text("junk")
    (root / "New folder").mkdir()
    source = image_folder(root)
    assert source.classes == ("cat", "dog")
    assert list_samples(source) == [("cat", 1), ("cat", 2), ("dog", 3)]


def test_nested_and_linked_directories_belong_to_their_class(write_images):
    root = write_images({"cat/2024/may/a.png": 1, "cat/b.png": 2})
    (root / "dog").symlink_to(write_images({"a.png": 3}, root="elsewhere"))
    assert list_samples(image_folder(root)) == [("cat", 1), ("cat", 2), ("dog", 3)]


def test_class_names_are_unicode_normalized(write_images):
    decomposed = unicodedata.normalize("NFD", "éléphant")
    root = write_images(
        {f"train/{decomposed}/a.png": 1, "train/猫/a.png": 2, "val/éléphant/a.png": 3}
    )
    source = image_folder(root)
    assert source.classes == ("éléphant", "猫")
    assert list_samples(source, "val") == [("éléphant", 3)]


def test_train_can_be_a_class(write_images):
    vehicles = write_images({"car/old/a.png": 1, "freight train/old/a.png": 2}, root="vehicles")
    assert image_folder(vehicles).classes == ("car", "freight train")
    assert image_folder(write_images({"car/a.png": 1, "train/a.png": 2})).classes == (
        "car",
        "train",
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/a", "train/dog/a", "val/dogs/a"], "val/dogs is not.*did you mean dog"),
        (["train/cat/a", "train/dog/a", "extra/dog/a"], "extra does not fit"),
        (["train/cat/a", "val/cat/a", "valid/cat/a"], "valid does not fit"),
        (["train/cat/a", "train/dog/a", "test/a"], "test has no subdirectory with images"),
        (["train/a", "test/a"], "has no subdirectory with images"),
        (["val/cat/a", "test/cat/a"], "no training images"),
        (["cat/a", "cat/b"], "cat is the only class"),
        (["a", "b"], "images has no subdirectory with images"),
    ],
)
def test_ambiguous_layout_is_refused(write_images, names, message):
    with pytest.raises(Refusal, match=message):
        image_folder(write_images({f"{name}.png": 0 for name in names}))


@pytest.mark.parametrize(
    "options",
    [
        {"root": None},
        {"root": "absent"},
        {"size": 0},
        {"size": "32"},
        {"size": [8]},
        {"channels": 2},
    ],
)
def test_error_names_invalid_option(write_images, options):
    with pytest.raises(Refusal, match=f"data.{next(iter(options))}"):
        image_folder(**{"root": write_images(LEVELS)} | options)


@pytest.mark.parametrize(
    ("name", "create_file"),
    [
        ("gone.png", lambda path: path.symlink_to("nowhere")),
        ("loop", lambda path: path.symlink_to(".")),
        ("phone.HEIC", lambda path: path.write_bytes(b"\0\0\0\x18ftypheic")),
    ],
)
def test_unreadable_file_is_refused_not_skipped(write_images, name, create_file):
    root = write_images(LEVELS)
    create_file(root / "dog" / name)
    with pytest.raises(Refusal, match=f"dog/{name}"):
        image_folder(root)


def test_images_are_decoded_once_per_shape(write_images, monkeypatch):
    root = write_images(LEVELS)
    image_folder(root)
    image_folder(root, [4, 6], 1)
    monkeypatch.delattr(module, "read_images")
    assert list_samples(image_folder(root)) == [("cat", 1), ("cat", 2), ("dog", 3)]
    assert image_folder(root, [4, 6], 1).train.x.shape == (3, 1, 4, 6)


def test_cache_is_invalidated_by_file_changes(write_images):
    root = write_images({"cat/a.bmp": 1, "dog/a.bmp": 2})
    image_folder(root)

    before = (root / "cat/a.bmp").stat()
    write_images({"cat/a.bmp": 7})  # replaced by a file of the same size and modification time
    os.utime(root / "cat/a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list_samples(image_folder(root)) == [("cat", 7), ("dog", 2)]

    write_images({"cat/b.bmp": 8})
    assert list_samples(image_folder(root)) == [("cat", 7), ("cat", 8), ("dog", 2)]

    (root / "dog").rename(root / "ape")
    (root / "cat/a.bmp").unlink()
    assert list_samples(image_folder(root)) == [("ape", 2), ("cat", 8)]
