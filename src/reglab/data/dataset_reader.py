"""Reading the samples of a torch `Dataset`, with its random transforms under reglab's seeds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from reglab.data.canonical import select_float_dtype, to_inputs
from reglab.data.checksums import ORDER_HINT, compute_checksum
from reglab.data.generators import (
    find_generators,
    iterate_attributes,
    preserve_states,
    seed_generators,
)
from reglab.data.lazy import RowReader, get_chunk_size
from reglab.data.memory_maps import release_pages
from reglab.errors import Refusal, format_error

TARGET_KEYS = ("label", "labels", "target", "targets", "y")


class DatasetReader(RowReader):
    """Reads `dataset[index]`, and finds out from a probe of its rows whether that is random.

    Each sample is read under a seed of its own, so its inputs depend on neither the batch size,
    nor the number of workers or ranks.

    Args:
        dataset: A map-style data set of (input, target) pairs.
        name: What error messages call it.
        adapt: As the option `data.adapt`.

    Attributes:
        generators: The random number generators that reading uses.
        evaluation_reader: The same samples without random transforms, if they are available.
        probe: The inputs of a fixed sample of the rows.
        probe_checksum: Identifies them, as far as they are reproducible, and their targets.
    """

    def __init__(self, dataset: Any, name: str, adapt: bool = True) -> None:
        self.dataset, self.name, self.row_count = dataset, name, _count_samples(dataset, name)
        self.evaluation_reader: DatasetReader | None = None
        attributes = list(iterate_attributes(dataset))
        self.generators = self._known_generators = find_generators(attributes)
        self._arrays = [value for value in attributes if isinstance(value, np.ndarray)]
        with preserve_states(self.generators):
            self._first_input = self._get_sample(0)[0]
        probe_size = get_chunk_size(self._first_input.nbytes)
        self._probe_rows = np.random.default_rng(0).permutation(self.row_count)[:probe_size]
        self._drop_unused_generators()

        self.probe, y = self._read_rows(self._probe_rows, 0)
        self.is_reproducible = not self.has_changed()
        self.is_random = bool(self.generators) or not self.is_reproducible
        if self.is_random and not _are_equal(y, self._read_rows(self._probe_rows, 1)[1]):
            raise Refusal(
                f"{name} gives a sample different targets at each access, so it can be neither "
                "split nor scored: move the transform that changes them to conf/augment"
            )
        inputs = [self.probe.numpy()] if self.is_reproducible else []
        self.probe_checksum = compute_checksum(y.tolist(), *inputs)
        first = to_inputs(self.probe[:1], name, select_float_dtype(self.probe, adapt))
        self.sample_shape, self.dtype = first.shape[1:], first.dtype
        # Workers would repeat an unknown generator in each epoch, and cannot share a GPU's tensors.
        is_on_cpu = all(value.is_cpu for value in attributes if isinstance(value, Tensor))
        self.needs_workers = self.is_reproducible and is_on_cpu

    @property
    def draw_checksum(self) -> str:
        return self.probe_checksum if self.is_random and not self.evaluation_reader else ""

    def has_changed(self) -> bool:
        """Whether the probe's rows, under the same seeds, now give other inputs."""
        return self.is_reproducible and not _are_equal(
            self.probe, self._read_rows(self._probe_rows, 0)[0]
        )

    def read_rows(self, rows: NDArray[np.intp], seed: int | None = None) -> Tensor:
        reader = (seed is None and self.evaluation_reader) or self
        x, y = reader._read_rows(rows, seed or 0)
        if self.scan.y is not None and not np.array_equal(y, self.scan.y[rows]):
            raise Refusal(f"the targets of {self.name} have changed during the command{ORDER_HINT}")
        return x

    def read_samples(self, rows: NDArray[np.intp]) -> tuple[Tensor, NDArray[Any]]:
        """All rows get the same draw of the random transforms, so that duplicates stay equal."""
        with preserve_states(self._known_generators) as find_advanced:
            samples = (self.evaluation_reader or self)._read_rows(rows, 0, is_scan=True)
            if find_advanced():  # a scan would freeze that draw
                raise Refusal(
                    f"one of {self.name}[{rows[0]}:{rows[-1] + 1}] uses a random number generator "
                    "that a probe of the others did not: if it replaces a corrupt sample, remove "
                    "that sample; otherwise draw from the generator for every sample"
                )
        return samples

    def _read_rows(
        self, rows: NDArray[np.intp], seed: int, is_scan: bool = False
    ) -> tuple[Tensor, NDArray[Any]]:
        samples = []
        with preserve_states(self.generators):
            for row in rows.tolist():
                seed_generators(self.generators, seed, 0 if is_scan else row)
                samples.append(self._get_sample(row))
        inputs, targets = zip(*samples, strict=True)
        for row, x in zip(rows, inputs, strict=True):
            if x.shape != self._first_input.shape or x.dtype != self._first_input.dtype:
                raise Refusal(
                    f"{self.name}[{row}] has an input of {_describe_tensor(x)}, and "
                    f"{self.name}[0] one of {_describe_tensor(self._first_input)}: "
                    "make them equal with a transform, such as Resize"
                )
        # In a worker, `default_collate` stacks them in shared memory, which a scan does not need.
        x = torch.stack(inputs) if is_scan else default_collate(list(inputs))
        for array in self._arrays:
            release_pages(array)
        try:
            return x, np.array(
                [y.numpy(force=True) if isinstance(y, Tensor) else y for y in targets]
            )
        except (TypeError, ValueError) as error:
            raise Refusal(f"{self.name}: its targets must have one shape: {error}") from error

    def _get_sample(self, row: int) -> tuple[Tensor, Any]:
        try:
            x, y = _unpack_sample(self.dataset[row])
            return _to_tensor(x), y
        except Exception as error:  # from the user's code
            raise Refusal(f"{self.name}[{row}]: {format_error(error)}") from error

    def _drop_unused_generators(self) -> None:
        """Keep the generators that the probe advances, as seeding the others costs time."""
        with preserve_states(self.generators) as find_advanced:
            for row in self._probe_rows.tolist():
                self._get_sample(row)
            self.generators = find_advanced()


def _count_samples(dataset: Any, name: str) -> int:
    try:
        count = len(dataset)
    except Exception as error:  # from the user's code
        raise Refusal(f"len({name}): {format_error(error)}") from error
    if not count:
        raise Refusal(f"{name} has no samples")
    if hasattr(getattr(dataset, "dataset", None), "set_epoch") or hasattr(dataset, "set_epoch"):
        raise Refusal(
            f"the set_epoch of {name} would not run, which freezes its transforms: remove it, and "
            "draw from torch's global generator, which reglab seeds for each epoch and sample"
        )
    return count


def _unpack_sample(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping) and len(sample) == 2:
        for key in sample.keys() & set(TARGET_KEYS):
            return next(value for name, value in sample.items() if name != key), sample[key]
    if isinstance(sample, tuple | list) and len(sample) == 2:
        return sample[0], sample[1]
    found = type(sample).__name__
    if isinstance(sample, Mapping | tuple | list):
        found += f" of {list(sample) if isinstance(sample, Mapping) else len(sample)}"
    raise Refusal(
        f"a sample must be (input, target), or a dict of an input and a `label`, not a {found}: "
        "wrap the data set in one whose __getitem__ returns such a pair"
    )


def _to_tensor(x: Any) -> Tensor:
    if isinstance(x, Image.Image):
        x = x.convert("RGB") if x.mode in ("P", "RGBA", "CMYK", "YCbCr") else x
        return torch.from_numpy(np.atleast_3d(np.array(x))).permute(2, 0, 1)
    if type(x) is Tensor and x.is_cpu and not x.requires_grad and x.dtype != torch.bfloat16:
        return x
    if isinstance(x, Tensor):
        tensor = x.as_subclass(Tensor).detach().cpu()
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    array = np.asarray(x)
    if array.dtype.kind == "O":  # a row of a DataFrame with columns of several types
        array = np.asarray(array.tolist())
    if array.dtype.kind not in "biuf":
        raise Refusal(
            f"an input must be numbers in a tensor or an array, or a PIL image, not {x!r:.40}"
        )
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _describe_tensor(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}"


def _are_equal(first: Any, second: Any) -> bool:
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()
