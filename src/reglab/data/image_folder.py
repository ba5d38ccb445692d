"""`data=image_folder`: image files in one directory per class, or with a label file."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from reglab.config.field_types import parse_image_size
from reglab.data.cache import load_cached_array
from reglab.data.image_files import ImageReader, find_images, read_images, to_nfc
from reglab.data.image_listing import (
    SPLIT_ALIASES,
    ImageListing,
    LabeledImages,
    LabelOptions,
    find_split_name,
    find_tables,
)
from reglab.data.lazy import Inputs, LazyArray, select_inputs, should_stream
from reglab.data.limits import require_capacity
from reglab.data.source import Samples, Source
from reglab.errors import Refusal, suggest_name

DECODER_VERSION = 2  # increment it when decoding gives different pixels, to invalidate the caches

ImagesByDirectory = dict[Path, list[Path]]


def image_folder(
    root: str | Path | None,
    size: int | Sequence[int] = 32,
    channels: int = 3,
    subdirectories: str | None = None,
    compatibility: str | None = None,
    *,
    labels: str | Path | Mapping[str, str | Path] | bool | None = None,
    image_column: str | int | None = None,
    target: str | int | Sequence[str | int] | None = None,
    group: str | int | None = None,
    columns: Mapping[str | int, str] | None = None,
    missing: str | Sequence[str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    task: str = "auto",
    stream: bool | str = "auto",
) -> Source:
    """Read the images in `root/CLASS/`, in `root/{train,val,test}/CLASS/`, or in a label file.

    Args:
        root: The directory, or a label file in it.
        size: The side length, or (height, width), that images are scaled and cropped to.
        channels: 3 for RGB, 1 for greyscale.
        subdirectories: "classes" accepts class directories whose subdirectories have the same
            names. None rejects them, as they are more likely to be splits or domains.
        compatibility: The earlier version whose rules apply, which accepted such directories.
        labels: A table with a row per image, relative to `root`, or one for each split. True
            detects the tables, and None does so unless `root` has class directories.
        image_column: The column with the file names, paths or IDs. None detects it.
        target: The column to predict, or a list of columns. None detects it.
        group: A column whose values each stay within one split, such as a patient ID.
        columns: As in `table`, for the targets. So are `missing`, `encoding`, `sheet` and `task`.
        stream: The option `data.stream`. Streamed images are decoded again in each epoch.
    """
    if root is None:
        raise Refusal("data=image_folder needs data.root=DIRECTORY, with a subdirectory per class")
    root = Path(root).expanduser().resolve()
    shape = parse_image_size(size, "data.size")
    if type(channels) is not int or channels not in (1, 3):
        raise Refusal(f"data.channels={channels}: choose 3 for RGB or 1 for greyscale")
    if subdirectories not in (None, "classes"):
        raise Refusal(f"data.subdirectories={subdirectories}: give classes or null")

    options = LabelOptions(labels, image_column, target, group, columns, missing, encoding, sheet)
    listing = list_images(root, options, task, checks_layout=not (subdirectories or compatibility))
    if "train" not in listing.splits:
        raise Refusal(
            f"data.root: {root} has labels only for {' and '.join(listing.splits)} images: "
            "set data.labels={train:FILE}"
        )

    key = (root, shape, channels, DECODER_VERSION, *([] if labels is None else [labels]))
    paths = [path for split in listing.splits.values() for path in split.paths]
    if should_stream(stream, len(paths) * channels * math.prod(shape)):
        require_capacity(len(paths), 0, "streaming it")
        x: Inputs = LazyArray.from_reader(ImageReader(paths, shape, channels, key))
    else:
        x = load_cached_array(key, paths, lambda: read_images(paths, shape, channels))
    samples, start = {}, 0
    for name, split in listing.splits.items():
        samples[name] = Samples(select_inputs(x, slice(start, start + len(split.y))), split.y)
        start += len(split.y)
    groups = {name: split.groups for name, split in listing.splits.items()}
    return Source(
        samples["train"],
        samples.get("val"),
        samples.get("test"),
        listing.classes,
        listing.task,
        left_out=listing.left_out,
        notes=listing.notes,
        groups=groups["train"],
        val_groups=groups.get("val"),
        test_groups=groups.get("test"),
    )


def list_images(
    root: Path,
    options: LabelOptions,
    task: str = "auto",
    classes: tuple[str, ...] | None = None,
    checks_layout: bool = False,
) -> ImageListing:
    """Return the images under `root` and their targets, by class directory or else by label file.

    Args:
        root: The directory, or a label file in it.
        options: If any of them is set, the targets come from label files.
        task: The value of `data.task`.
        classes: The classes of a trained single-label model, or None to take them from the data.
        checks_layout: Whether to reject class directories that look like splits or domains.
    """
    if root.is_file() and options.labels is None:
        root, options = root.parent, replace(options, labels=root.name)
    if not root.is_dir():
        raise Refusal(f"data.root: there is no directory {root}")
    option_names = [name for name, value in vars(options).items() if value is not None]
    if option_names:
        error = Refusal(
            f"data.{option_names[0]} needs a label file, and no table in {root} names its images: "
            "set data.labels=FILE"
        )
    else:
        try:
            listing = _list_class_directories(root, classes, checks_layout)
            if not (checks_layout and _has_split_classes(root, listing)):
                return listing
            raise Refusal(
                f"data.root: {' and '.join(listing.classes or ())} look like splits, not classes: "
                "give a label file as data.labels=FILE, or set data.subdirectories=classes"
            )
        except Refusal as refusal:
            if not (find_tables(root) or find_tables(root, "*/*")):
                raise
            error = Refusal(f"{refusal}. No table there names its images either")

    from reglab.data.label_files import list_labeled_images  # imports pandas

    if labeled := list_labeled_images(root, options, task, classes):
        return labeled
    raise error


def _has_split_classes(root: Path, listing: ImageListing) -> bool:
    """Whether the classes are such as `train_images` and `test_images`, beside a table."""
    split_names = {find_split_name(name) for name in listing.classes or ()}
    return len(split_names) > 1 and None not in split_names and bool(find_tables(root))


def _list_class_directories(
    root: Path, classes: tuple[str, ...] | None, checks_layout: bool
) -> ImageListing:
    splits = find_split_directories(root)
    if checks_layout:
        _require_class_directories(splits["train"])
    if classes is None:
        classes = tuple(sorted({to_nfc(directory.name) for directory in splits["train"]}))
        if len(classes) < 2:
            raise Refusal(
                f"data.root: {next(iter(splits['train']))} is the only class; "
                "give a directory with one subdirectory for each of at least two classes"
            )
    labeled = {}
    for name, directories in splits.items():
        indices = np.array([get_class_index(path, classes) for path in directories], np.int64)
        y = indices.repeat([len(images) for images in directories.values()])
        labeled[name] = LabeledImages(list(itertools.chain(*directories.values())), y)
    notes = [
        f"the classes are the directories; to take them from {path.name}, set data.labels=true"
        for path in find_tables(root)[:1]
    ]
    return ImageListing(labeled, classes, notes=tuple(notes))


def _require_class_directories(directories: ImagesByDirectory) -> None:
    """Raise `Refusal` if two directories share most subdirectory names, as splits or domains do."""
    names = {
        root: {to_nfc(path.relative_to(root).parts[0]) for path in images if path.parent != root}
        for root, images in directories.items()
    }
    for first, second in itertools.combinations([key for key in names if len(names[key]) > 1], 2):
        shared = sorted(names[first] & names[second])
        if len(shared) > max(1, min(len(names[first]), len(names[second])) / 2):
            raise Refusal(
                f"data.root: {first} and {second} both hold the directories {shared[0]} and "
                f"{shared[1]}. If those are the classes, rename the outer ones train, val and "
                "test, or name one as data.root; if the outer ones are, set "
                "data.subdirectories=classes"
            )


def find_split_directories(root: Path) -> dict[str, ImagesByDirectory]:
    """Return the class directories under "train", and under "val" and "test" if those exist.

    Beside `car` and `plane`, a `train` directory with images but no subdirectories is a class.
    """
    directories = _group_by_subdirectory(root, find_images(root))
    split_names = {path: _infer_split_name(path, images) for path, images in directories.items()}
    has_holdout = bool({"val", "test"} & set(split_names.values()))
    has_splits = all(path.name.lower() in SPLIT_ALIASES for path in directories) or any(
        split_name == "train"
        and _has_subdirectories(path, directories[path])
        and (has_holdout or path.name.lower() in SPLIT_ALIASES)
        for path, split_name in split_names.items()
    )
    if not has_splits:
        return {"train": directories}

    splits: dict[str, ImagesByDirectory] = {}
    for directory, split_name in split_names.items():
        if split_name is None or split_name in splits:
            raise Refusal(
                f"{directory} does not fit the layout root/{{train,val,test}}/CLASS: "
                "move it, or begin its name with a dot"
            )
        images = directories[directory]
        if {path.relative_to(directory).parts[0] for path in images} == {directory.name}:
            directory /= directory.name  # an archive was unpacked into a directory of its name
        splits[split_name] = _group_by_subdirectory(directory, images)
    if "train" not in splits:
        raise Refusal(f"data.root: {root} has no training images; put them in train/CLASS/")
    return splits


def _infer_split_name(directory: Path, images: list[Path]) -> str | None:
    """Match a name such as `train`, or if there are subdirectories, `seg_train` or `TestSet`."""
    if _has_subdirectories(directory, images):
        return find_split_name(directory.name)
    return SPLIT_ALIASES.get(directory.name.lower())


def _has_subdirectories(directory: Path, images: list[Path]) -> bool:
    return any(path.parent != directory for path in images)


def _group_by_subdirectory(parent: Path, images: list[Path]) -> ImagesByDirectory:
    """Group `images` by subdirectory. Those directly in `parent` have no class, and are skipped."""
    depth = len(parent.parts)
    groups = defaultdict(list)
    for path in images:
        if len(path.parts) > depth + 1:
            groups[path.parts[depth]].append(path)
    if not groups:
        raise Refusal(f"{parent} has no subdirectory with images: put them in {parent}/CLASS/")
    return {parent / name: paths for name, paths in groups.items()}


def get_class_index(directory: Path, classes: tuple[str, ...]) -> int:
    """Return the index of a class directory's name in the training `classes`.

    All splits use these indices, so a class that is missing from one of them shifts no label.
    """
    if (name := to_nfc(directory.name)) in classes:
        return classes.index(name)
    matches = [i for i, label in enumerate(classes) if label.casefold() == name.casefold()]
    if len(matches) != 1:
        hint = suggest_name(name, classes)
        raise Refusal(f"{directory} is not one of the training classes: {hint}")
    return matches[0]
