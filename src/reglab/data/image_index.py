"""Resolving the file names, paths and IDs in a label file to image files."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from reglab.data.image_files import IMAGE_SUFFIXES, find_images
from reglab.data.image_listing import find_split_name
from reglab.data.tables.cells import fold_text


class ImageIndex:
    """The images under `root`, by the last components of their paths.

    Attributes:
        splits: For each image, the split that the name of one of its directories gives, if any.
    """

    def __init__(self, root: Path) -> None:
        self.root, self._fold = root, cache(fold_text)
        get_split = cache(lambda directory: find_split_name(str(directory.relative_to(root))))
        self.splits = {path: get_split(path.parent) for path in find_images(root)}
        self._split_names = set(self.splits.values()) - {None}
        self._get_lookup = cache(self._build_lookup)

    def find_matches(self, cell: str, directory: Path, split_name: str | None) -> list[Path]:
        """Return the images that `cell` may denote.

        Args:
            cell: The end of a path, with or without the extension, or a path on another machine
                that ends with the path relative to `root`.
            directory: The label file's directory, whose images are preferred.
            split_name: The split of the cell's row, if it is known.
        """
        parts = [part for part in cell.strip().replace("\\", "/").split("/") if part.strip(".")]
        has_suffix = cell.strip().lower().endswith(IMAGE_SUFFIXES)
        for length in range(len(parts), 0, -1):
            matches = self._get_lookup(length, has_suffix).get(self._to_key(parts[-length:]), [])
            if length < len(parts):
                matches = [path for path in matches if path.parents[length - 1] == self.root]
            if matches:
                break
        else:
            return []
        if len(parts) == 1 and split_name in self._split_names:  # train/1.png, test/1.png
            matches = [path for path in matches if self.splits[path] in (split_name, None)]
        for is_preferred in (
            lambda path: path.is_relative_to(directory),
            lambda path: parts[-1] in (path.name, path.stem),
            lambda path: len(parts) > 1 and path.parents[length - 1] == directory,
        ):
            if len(matches) > 1:
                matches = list(filter(is_preferred, matches)) or matches
        return matches

    def _to_key(self, parts: list[str]) -> tuple[str, ...]:
        return tuple(map(self._fold, parts))

    def _build_lookup(self, length: int, has_suffix: bool) -> dict[tuple[str, ...], list[Path]]:
        lookup = defaultdict(list)
        for path in self.splits:
            parts = [*path.parts[-length:-1], path.name if has_suffix else path.stem]
            lookup[self._to_key(parts)].append(path)
        return lookup
