"""Finding, seeding and restoring the random number generators that a user's object may use."""

import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from reglab.seeds import derive_seed

MAX_OBJECTS = 10_000
MAX_CONTAINER_SIZE = 100  # a larger list or dict holds data, not transforms


class Generator(NamedTuple):
    """One interface to the generators of torch, NumPy and Python."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    set_seed: Callable[[int], Any]


def iterate_attributes(root: object) -> Iterator[Any]:
    """Yield `root` and the objects that it holds, breadth-first, each once."""
    queue, visited = deque([root]), set[int]()
    while queue and len(visited) < MAX_OBJECTS:
        if id(value := queue.popleft()) in visited or isinstance(value, type | ModuleType):
            continue
        visited.add(id(value))
        yield value
        if not isinstance(value, list | tuple | dict):
            queue += getattr(value, "__dict__", {}).values()
        elif len(value) <= MAX_CONTAINER_SIZE:
            queue += value.values() if isinstance(value, dict) else value


def find_generators(objects: Iterable[Any] = ()) -> list[Generator]:
    """Return the global generators, torch's if it is imported, and those among `objects`."""
    torch = sys.modules.get("torch")
    candidates = torch and torch.default_generator, random, np.random, *objects
    return list(filter(None, map(_wrap_generator, candidates)))


def _wrap_generator(value: Any) -> Generator | None:
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return Generator(value.get_state, value.set_state, value.manual_seed)
    if value is random or type(value) is random.Random:
        return Generator(value.getstate, value.setstate, value.seed)
    if value is np.random or isinstance(value, np.random.RandomState):
        return Generator(value.get_state, value.set_state, lambda seed: value.seed(seed % 2**32))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        set_state = partial(setattr, bits, "state")
        return Generator(lambda: bits.state, set_state, lambda s: set_state(type(bits)(s).state))
    return None


def seed_generators(generators: Sequence[Generator], *purpose: int | str) -> None:
    """Give each of `generators` a seed of its own, which `purpose` determines."""
    for index, generator in enumerate(generators):
        generator.set_seed(derive_seed(index, *purpose))


@contextmanager
def preserve_states(generators: Sequence[Generator]) -> Iterator[Callable[[], list[Generator]]]:
    """Restore `generators` after the block. Yield a function that lists those used so far."""
    saved = [(generator, generator.get_state()) for generator in generators]
    try:
        yield lambda: [g for g, state in saved if _to_bytes(g.get_state()) != _to_bytes(state)]
    finally:
        for generator, state in saved:
            generator.set_state(state)


def _to_bytes(state: Any) -> bytes:
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)
