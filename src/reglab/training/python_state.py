"""Saving plain attributes that change during a run, such as a penalty's step counter.

A `state_dict` holds only parameters and buffers, so resuming would otherwise reset them.
"""

import hashlib
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from reglab.errors import Refusal

SCALAR_TYPES = (bool, int, float, str, type(None))
CONTAINER_TYPES = (list, tuple, dict, set, deque)
# A change in these can be detected, but `torch.load(weights_only=True)` could not restore them.
GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
UNSERIALIZABLE_TYPES = (np.ndarray, np.generic, *GENERATOR_TYPES)
FRAMEWORK_ATTRIBUTES = set(vars(LightningModule()))


class PythonState(Callback):
    """Saves and restores the changed attributes of the learner's modules and of `components`.

    Args:
        components: The run's callbacks and augmentations, by option.
    """

    def __init__(self, components: Mapping[str, object]) -> None:
        self.components = components
        self._initial_digests: dict[str, bytes] = {}

    def setup(self, trainer: Trainer, learner: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._learner = learner
        modules = {name or "module": module for name, module in learner.named_modules()}
        owners = {**modules, **self.components}
        self._tracked = {name: owner for name, owner in owners.items() if _is_tracked(owner)}
        self._initial_digests = {key: _hash_value(x) for key, x in self._iterate_attributes()}

    def state_dict(self) -> dict[str, Any]:
        initial, attributes = self._initial_digests, self._iterate_attributes()
        changed = {key: x for key, x in attributes if _hash_value(x) != initial.get(key)}
        values = {key: value for key, value in changed.items() if _is_serializable(value)}
        return {"values": values, "lost": sorted(changed.keys() - values.keys())} if changed else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["lost"]:
            raise Refusal(
                f"{state_dict['lost'][0]} changes during the run, and cannot be saved: store it in "
                "a buffer or as plain numbers, or use Step.progress; delete last.ckpt to restart"
            )
        device = self._learner.trainer.strategy.root_device
        for key, value in state_dict["values"].items():
            owner_name, _, name = key.rpartition(".")
            setattr(self._tracked[owner_name], name, move_data_to_device(value, device))

    def _iterate_attributes(self) -> Iterator[tuple[str, Any]]:
        """Yield ("owner.attribute", value) for each attribute that holds only data.

        That excludes modules, functions, views of the parameters, and tensors that require a
        gradient, which are temporaries of one step.
        """
        pointers = {tensor.untyped_storage().data_ptr() for tensor in self._learner.parameters()}

        def is_data(leaf: Any) -> bool:
            if isinstance(leaf, Tensor) and not (leaf.is_sparse or leaf.requires_grad):
                return leaf.untyped_storage().data_ptr() not in pointers
            return isinstance(leaf, (*SCALAR_TYPES, *UNSERIALIZABLE_TYPES))

        for owner_name, owner in self._tracked.items():
            for name, value in vars(owner).items():
                if name not in FRAMEWORK_ATTRIBUTES and all(map(is_data, _iterate_leaves(value))):
                    yield f"{owner_name}.{name}", value


def _is_tracked(owner: object) -> bool:
    """False for a callback that has a `state_dict`, and for the classes of the frameworks."""
    if isinstance(owner, Callback) and type(owner).state_dict is not Callback.state_dict:
        return False
    is_framework = type(owner).__module__.startswith(("torch", "lightning.", "reglab.training."))
    return hasattr(owner, "__dict__") and not is_framework


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINER_TYPES):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _hash_value(value: Any) -> bytes:
    """A digest of the data in `value` that does not depend on its device."""
    digest = hashlib.sha256()
    for leaf in _iterate_leaves(value):
        if isinstance(leaf, Tensor):
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            digest.update(pickle.dumps(leaf))
    return digest.digest()


def _is_serializable(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_serializable, value.items() if isinstance(value, dict) else value))
    return type(value) in SCALAR_TYPES or type(value) is Tensor
