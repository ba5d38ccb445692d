"""The arrays in an .npz file or in a directory of .npy files, to read or to memory-map."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import FileIO
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from reglab.errors import Refusal

ZIP_HEADER_SIZE = 30  # of a local header, which ends with the lengths of the two fields after it


@dataclass(frozen=True)
class ArrayFile:
    """One array in the .npy format.

    Attributes:
        name: The array's name.
        open_stream: Opens its bytes.
        path: The file that contains them.
        offset: Their position in that file, or None if they are compressed.
    """

    name: str
    open_stream: Callable[[], IO[bytes]]
    path: Path
    offset: int | None

    def read_header(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Return the shape and the type."""
        shape, _, dtype, _ = self._parse_header()
        return shape, dtype

    def read_array(self) -> NDArray[Any]:
        """Load the array into memory."""
        with self.open_stream() as stream:
            return npy.read_array(stream, allow_pickle=False)

    def map_array(self) -> NDArray[Any]:
        """Return a read-only memory map of an uncompressed array."""
        shape, is_fortran, dtype, header_size = self._parse_header()
        offset = (self.offset or 0) + header_size
        return np.memmap(self.path, dtype, "r", offset, shape, "F" if is_fortran else "C")

    def _parse_header(self) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
        with self.open_stream() as stream:
            is_v1 = npy.read_magic(stream) == (1, 0)
            header = (npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0)(stream)
            if header[2].hasobject:
                raise Refusal(
                    f"{self.name} holds Python objects, which are never unpickled: "
                    "save it as .astype(float) or .astype(str)"
                )
            return *header, stream.tell()


@contextmanager
def open_array_files(path: Path) -> Iterator[dict[str, ArrayFile]]:
    """Yield the arrays of an .npz file or of a directory, by name."""
    if files := sorted(path.glob("[!.]*.npy")):
        yield {f.stem: ArrayFile(f.stem, partial(FileIO, f), f, 0) for f in files}
        return
    with ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        yield {
            name: ArrayFile(name, partial(archive.open, member), path, _find_offset(path, member))
            for name, member in members.items()
        }


def _find_offset(path: Path, member: ZipInfo) -> int | None:
    if member.compress_type != ZIP_STORED:
        return None
    start = member.header_offset + ZIP_HEADER_SIZE
    return start + int(np.fromfile(path, "<u2", count=2, offset=start - 4).sum())
