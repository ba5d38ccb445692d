"""Any torchvision classification data set, which torchvision locates, downloads and verifies."""

import inspect
import itertools
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from reglab.data.cache import get_cache_directory, load_cached_array, lock_cache_directory
from reglab.data.limits import require_capacity
from reglab.data.source import Samples, Source
from reglab.errors import Refusal, format_error, suggest_name


def torchvision_set(
    dataset: str,
    root: str | Path | None = None,
    size: int | Sequence[int] | None = None,
    splits: Mapping[str, Mapping[str, Any]] | None = None,
    **arguments: Any,
) -> Source:
    """Load a data set through torchvision, and cache its decoded arrays.

    Args:
        dataset: The name of a class in `torchvision.datasets`, such as "SVHN".
        root: A directory with the data set's files, which is never written to. None downloads them
            into the cache.
        size: The side length, or (height, width), that images are scaled and cropped to. None keeps
            their size, which must then be the same for all.
        splits: The constructor arguments that select `train` and, optionally, `val` and `test`.
            None uses `train=True` and `train=False`, or `split="train"` and `split="test"`.
        **arguments: Further constructor arguments, for all splits.
    """
    cache_directory = get_cache_directory() / "torchvision" / dataset
    directory = Path(root).expanduser() if root else cache_directory
    if root and not directory.is_dir():
        raise Refusal(f"data.root: there is no directory {directory}")

    @cache
    def read_arrays() -> dict[str, NDArray[Any]]:
        is_cache = directory == cache_directory
        return _read_dataset(dataset, directory, is_cache, size, splits, arguments)

    if not any(directory.glob("[!.]*")):
        read_arrays()  # download first, since the cache entries depend on the files
    files = sorted(path for path in directory.rglob("[!.]*") if path.is_file())

    def load_array(name: str) -> NDArray[Any]:
        key = dataset, str(directory), size, splits, arguments, name
        return load_cached_array(key, files, lambda: read_arrays()[name])

    names = splits or ("train", "test")
    sets = {name: Samples(load_array(f"{name} x"), load_array(f"{name} y")) for name in names}
    classes = tuple(load_array("classes").tolist()) or None
    return Source(**sets, classes=classes, task="classification")  # type: ignore[arg-type]


def _read_dataset(
    name: str,
    directory: Path,
    is_cache: bool,
    size: int | Sequence[int] | None,
    splits: Mapping[str, Mapping[str, Any]] | None,
    arguments: Mapping[str, Any],
) -> dict[str, NDArray[Any]]:
    """Return the arrays "SPLIT x", "SPLIT y" and "classes".

    Unless `directory` is the cache, `download=True` only unpacks archives, in a staging directory.
    """
    dataset_class = _get_dataset_class(name)
    parameters = inspect.signature(dataset_class).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not splits and ("train" in parameters or has_kwargs):
        splits = {"train": {"train": True}, "test": {"train": False}}
    elif not splits:
        splits = {"train": {"split": "train"}, "test": {"split": "test"}}
    if "train" not in splits or splits.keys() - {"train", "val", "test"}:
        raise Refusal("data.splits must have train, and may have val and test")

    can_download = "download" in parameters or has_kwargs
    arrays = {}
    with lock_cache_directory(directory) if is_cache else TemporaryDirectory() as staging:
        root = _arrange_files(dataset_class, directory, Path(staging)) if staging else directory
        options = {"download": True} if can_download and (is_cache or root != directory) else {}
        try:
            for split_name, split_arguments in splits.items():
                dataset = dataset_class(str(root), **options, **{**arguments, **split_arguments})
                arrays[f"{split_name} x"], arrays[f"{split_name} y"] = _to_arrays(dataset, size)
        except Refusal:
            raise
        except Exception as error:  # the exception types differ between the classes
            if is_cache:
                raise Refusal(
                    f"the download of {name} failed ({format_error(error)}): "
                    f"put its files in {directory}, or set data.root to their directory"
                ) from error
            raise Refusal(
                f"data.root: torchvision cannot read {name} from {directory} "
                f"({format_error(error)}): give the directory of its files, or set data.root=null"
            ) from error
    classes = [str(label) for label in getattr(dataset, "classes", ())]
    are_valid = len(set(classes)) == len(classes) > arrays["train y"].max()
    return arrays | {"classes": np.array(classes if are_valid else [], str)}


def _get_dataset_class(name: str) -> Any:
    from torchvision import datasets  # slow to import, and not needed with a warm cache

    classes = {key: value for key, value in vars(datasets).items() if isinstance(value, type)}
    names = [key for key, value in classes.items() if issubclass(value, datasets.VisionDataset)]
    if name not in names:
        raise Refusal(f"data.dataset={name}: {suggest_name(name, names)}")
    return classes[name]


def _list_expected_files(dataset_class: Any) -> tuple[list[Path], list[Path]]:
    """Return the relative paths of the unpacked files and of the archives, for MNIST and CIFAR."""
    if hasattr(dataset_class, "tgz_md5"):
        names = [name for name, _ in dataset_class.train_list + dataset_class.test_list]
        names.append(dataset_class.meta["filename"])
        unpacked = [Path(dataset_class.base_folder, name) for name in names]
        return unpacked, [Path(dataset_class.filename)]
    names = [name for name, *_ in getattr(dataset_class, "resources", ()) if isinstance(name, str)]
    archives = [Path(dataset_class.__name__, "raw", name) for name in names]
    return [path.with_suffix("") for path in archives], archives


def _arrange_files(dataset_class: Any, directory: Path, staging: Path) -> Path:
    """Return a root in torchvision's layout: `directory`, or `staging` with copies of its files.

    The search is not recursive: beside MNIST, a root may hold KMNIST under the same file names.
    """
    unpacked, archives = _list_expected_files(dataset_class)
    if all((directory / path).is_file() for path in unpacked):
        return directory
    parents = [directory, directory / "raw", directory / dataset_class.__name__ / "raw"]
    for parent, paths in itertools.product(parents, (unpacked, archives)):
        # Some archivers write train-images.idx3-ubyte.
        files = {f.name.replace(".idx", "-idx"): f for f in parent.glob("*") if f.is_file()}
        if all(path.name in files for path in paths):
            for path in paths:
                (staging / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(files[path.name], staging / path)
            return staging
    return directory


def _to_arrays(dataset: Any, size: int | Sequence[int] | None) -> tuple[NDArray[Any], NDArray[Any]]:
    first_image = dataset[0][0]
    height, width = (size, size) if isinstance(size, int) else size or first_image.size[::-1]
    mode, n = "L" if first_image.mode == "L" else "RGB", len(dataset)
    require_capacity(n, n * len(mode) * height * width, "this data set (see data.size)")
    x, y = np.empty((n, len(mode), height, width), np.uint8), np.empty(n, np.int64)
    for row in range(n):
        image, y[row] = dataset[row]
        if image.size != (width, height):
            if not size:
                raise Refusal("the images differ in size: add size: 32 to their file in conf/data")
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        x[row] = np.atleast_3d(np.asarray(image.convert(mode))).transpose(2, 0, 1)
    return x, y
