import numpy as np
import pytest

from reglab.data.image_folder import image_folder
from reglab.errors import Refusal

TRAIN = {"train/1.png": 1, "train/2.png": 2, "train/3.png": 3}
TEST = {"test/1.png": 4, "test/2.png": 5}
EXPECTED = [("cat", 1), ("dog", 2), ("cat", 3)]
CSV = "id,label\n1,cat\n2,dog\n3,cat\n"


@pytest.fixture
def load(write_images):
    def load_source(images, tables, **options):
        root = write_images(images)
        for name, text in tables.items():
            (root / name).write_text(text)
        return image_folder(root, 4, **options)

    return load_source


def list_samples(source, split_name="train"):
    x, y = getattr(source, split_name)
    return [(source.classes[label], int(x[row].max())) for row, label in enumerate(y)]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "file,breed\n1.png,cat\n2.png,dog\n3.png,cat\n",
        "1.png,cat\n2.png,dog\n3.png,cat\n",
        "\ufeffTier;Bild\r\ncat;1.PNG\r\ndog;2.PNG\r\ncat;3.PNG\r\n",
        "path,label\ntrain/1.png,cat\n./train/2.png,dog\nC:\\data\\train\\3.png,cat\n",
        "id,width,label,source\n001,8,cat,a\n002,8,dog,b\n003,9,cat,a\n",
        ",id,breed\n0,1,cat\n1,2,dog\n2,3,cat\n",
        "id,file,label\n3,1.png,cat\n1,2.png,dog\n2,3.png,cat\n",
        CSV + "1,cat\n",
    ],
)
@pytest.mark.parametrize("name", ["train.csv", "labels.csv", "train/metadata.csv"])
def test_label_file_is_detected(load, name, text):
    source = load(TRAIN | TEST, {name: text, "sample_submission.csv": "id,label\n1,cat\n2,cat\n"})
    assert list_samples(source) == EXPECTED
    assert source.test is None
    assert source.left_out[-1] == "2 images without a label (test/1.png)"
    assert source.notes[0].startswith(f"labels from {name} (images in ")


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": CSV, "test.csv": "id,label\n1,dog\n2,Cat\n"},
        {"all.csv": "id,y,part\n1,cat,train\n2,dog,train\n3,cat,train\n1,dog,test\n2,cat,test\n"},
        {"all.csv": "id,y\ntrain/1,cat\ntrain/2,dog\ntrain/3,cat\ntest/1,dog\ntest/2,cat\n"},
    ],
)
def test_test_split_is_kept(load, tables):
    source = load(TRAIN | TEST, tables)
    assert list_samples(source) == EXPECTED
    assert list_samples(source, "test") == [("dog", 4), ("cat", 5)]


@pytest.mark.parametrize("text", ["id\n1\n2\n", "id,label\n1,\n2,\n", "id,width\n1,8\n2,8\n"])
def test_unlabelled_test_file_is_reported(load, text):
    source = load(TRAIN | TEST, {"train.csv": CSV, "test.csv": text})
    assert source.test is None
    assert source.left_out[0].startswith("test.csv, which has no ")


def test_directories_named_after_splits_are_not_classes(load):
    images = {f"train_images/{index}.png": index for index in (1, 2, 3)}
    assert list_samples(load(images | {"test_images/9.png": 9}, {"train.csv": CSV})) == EXPECTED


def test_class_directories_take_precedence_and_the_table_is_reported(load):
    images = {"a/1.png": 1, "a/2.png": 2, "b/3.png": 3}
    source = load(images, {"train.csv": CSV})
    assert source.classes == ("a", "b")
    assert "train.csv, set data.labels=true" in source.notes[0]
    assert list_samples(load(images, {}, labels=True)) == EXPECTED


def test_options_name_the_files_and_columns(load):
    tables = {
        "a.txt": "x,y,z,who\n1,3,cat,p\n2,1,dog,q\n3,2,cat,p\n",
        "b.txt": "x,z,who\n1,dog,r\n",
    }
    labels = {"train": "a.txt", "test": "b.txt"}
    source = load(TRAIN | TEST, tables, labels=labels, image_column="x", target="z", group="who")
    assert (list_samples(source), list_samples(source, "test")) == (EXPECTED, [("dog", 4)])
    assert (list(source.groups), list(source.test_groups)) == (["p", "q", "p"], ["r"])


@pytest.mark.parametrize(
    ("target", "task", "classes", "expected"),
    [
        ("a", "auto", ("0", "1"), [0, 1, 1]),
        ("age", "regression", None, [[0.5], [1.5], [7.25]]),
        (["a", "b"], "multilabel", ("a", "b"), [[0, 1], [1, 1], [1, 0]]),
    ],
)
def test_numeric_targets(load, target, task, classes, expected):
    text = "id,a,b,age\n1,0,1,0.5\n2,1,1,1.5\n3,1,0,7.25\n"
    source = load(TRAIN, {"train.csv": text}, target=target)
    assert (source.task, source.classes) == (task, classes)
    np.testing.assert_array_equal(source.train.y, expected)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"train.csv": CSV + "4,dog\n"}, "1 row of 4 whose id matches no image .* such as '4'"),
        ({"train.csv": CSV + "1,dog\n"}, "1.png is listed with different labels"),
        ({"train.csv": "id,a,b\n1,x,u\n2,y,u\n3,x,v\n"}, "needs data.target=COLUMN.* from a, b"),
        ({"train.csv": "a,b,label\n1,2,x\n2,3,y\n3,1,x\n"}, "both a and b: set data.image_column"),
        ({"train.csv": "id\n1\n2\n3\n"}, "has no label column"),
        ({"train.csv": "file,label\nx.png,a\ny.png,b\n"}, "names no image under"),
        ({"a.csv": CSV, "b.csv": CSV}, "a.csv and b.csv both name images"),
        ({"train.csv": CSV, "test.csv": "id,label\n4,cow\n"}, "has the class 'cow'"),
        ({"test.csv": "id,label\n4,cat\n"}, "has labels only for test images"),
        ({"prices.csv": "fruit,price\nfig,0.5\n"}, "No table there names its images"),
    ],
)
def test_invalid_label_file_is_refused(load, tables, message):
    with pytest.raises(Refusal, match=message):
        load(TRAIN | {"test/4.png": 4}, tables)


def test_id_that_matches_two_files_is_refused(load):
    with pytest.raises(Refusal, match=r"'1' in id, which matches both .*1.jpg and .*1.png"):
        load(TRAIN | {"train/1.jpg": 1}, {"train.csv": CSV})
