"""Animal Faces (AFHQ; Choi, Uh, Yoo and Ha, 2020; CC BY-NC 4.0), in Neuromatch's 32×32 version."""

import shutil
import zlib
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from reglab.data.cache import download_file, get_cache_directory, lock_cache_directory
from reglab.data.image_folder import image_folder
from reglab.data.source import Source
from reglab.errors import Refusal

MIRRORS = (
    "https://osf.io/kgfvj/download",
    "https://raw.githubusercontent.com/arashash/AnimalFaces32x32/"
    "32cf209e4759006dd6e3895e3436a076c6b35fe2/afhq_32x32.zip",
)
MAX_UNPACKED_BYTES = 2 * 10**9  # far more than its 16,130 small images need


def animal_faces(
    root: str | Path | None = None, size: int | Sequence[int] = 32, channels: int = 3
) -> Source:
    """Load Animal Faces. Its `val` directory is the test set, and validation comes from `train`.

    Args:
        root: An unpacked copy, with `train/` and `val/`. None downloads one into the cache.
        size: The side length, or (height, width), that images are scaled and cropped to.
        channels: 3 for RGB, 1 for greyscale.
    """
    if root is None:
        root = get_cache_directory() / "animal_faces" / "afhq"
        if not root.is_dir():
            with lock_cache_directory(root.parent):
                if not root.is_dir():  # another job may have downloaded it in the meantime
                    _fetch_archive(root)
    source = image_folder(root, size, channels)
    if source.val is None:
        raise Refusal(f"data.root: {root} has no val directory; give one with train/ and val/")
    return Source(source.train, test=source.val, classes=source.classes)


def _fetch_archive(root: Path) -> None:
    error_hint = (
        "Animal Faces cannot be downloaded: use data=fashion_mnist, or data=image_folder "
        f"data.root=DIRECTORY, or unpack its archive in {root.parent}"
    )
    content = download_file(MIRRORS, _validate_archive, error_hint)
    staging = root.with_name(".unpacking")
    shutil.rmtree(staging, ignore_errors=True)  # a killed job may have left it
    with ZipFile(BytesIO(content)) as archive:
        archive.extractall(staging)
    (staging / "afhq").rename(root)
    shutil.rmtree(staging)


def _validate_archive(content: bytes) -> None:
    """Check the layout and each member's CRC, since no checksum of the whole archive is known."""
    try:
        with ZipFile(BytesIO(content)) as archive:
            names = archive.namelist()
            for name in names:
                if name.startswith("/") or ".." in Path(name).parts:
                    raise ValueError(f"its member {name} is outside the target directory")
            for directory in ("afhq/train/", "afhq/val/"):
                if not any(name.startswith(directory) for name in names):
                    raise ValueError(f"it has no {directory}")
            byte_count = sum(member.file_size for member in archive.infolist())
            if byte_count > MAX_UNPACKED_BYTES:
                raise ValueError(f"it would unpack to {byte_count:,} bytes")
            if corrupt_name := archive.testzip():
                raise ValueError(f"its member {corrupt_name} has a wrong checksum")
    except (BadZipFile, EOFError, RuntimeError, zlib.error) as error:
        raise ValueError("not a valid zip file") from error
