"""Training the head of a frozen backbone on features that are computed once.

They are cached on disk by a digest of the backbone and a digest of each sample. So all settings,
seeds, processes and commands share them, and only the samples of a run's splits are computed.
"""

import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock, Timeout
from lightning import Trainer
from numpy.typing import NDArray
from torch import Tensor, nn

from reglab.config.schema import Config
from reglab.data.cache import get_cache_directory
from reglab.data.encoder import Encoder
from reglab.data.lazy import Inputs
from reglab.data.preprocessing import Normalize, to_float
from reglab.data.source import Samples
from reglab.datamodule import DataModule
from reglab.files import open_atomic
from reglab.networks.introspection import find_head, preserve_buffers
from reglab.networks.pretrained import PretrainedModel
from reglab.regularizers.augmentation import Augmentation
from reglab.seeds import use_seed
from reglab.training.build import build_data_module

SPLITS = ("train", "val", "test")
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 8, 64
READ_BATCH_SIZE = 64

Array = NDArray[Any]
Location = tuple[str, int]  # a split, and a row of it


def can_cache_features(config: Config) -> bool:
    """Whether the backbone is frozen, and nothing in `config` changes or reads its inputs."""
    has_custom_code = config.penalty or config.callback or "callbacks" in config.trainer
    if has_custom_code or config.augment or config.module.target != "reglab.learner.Learner":
        return False
    for spec, _ in config.get_enabled_regularizers():
        part = pkgutil.resolve_name(spec.target)
        is_augmentation = isinstance(part, type) and issubclass(part, Augmentation)
        if is_augmentation or spec.network_wrapper or getattr(part, "needs_input_gradient", False):
            return False
    is_varying = dict(config)["stochastic_depth"] or any(
        key.startswith("model.") for key in config.schedule
    )
    return config.freeze is True and config.has_library_model and not is_varying


def replace_images_by_features(
    config: Config,
    network: nn.Module,
    data: DataModule,
    trainer: Trainer,
    split_names: Sequence[str] = SPLITS,
) -> DataModule:
    """Return a data module with the backbone's features, or `data` if that would change the run.

    Args:
        config: The run's options.
        network: The run's network, with its initial weights.
        data: The run's data module.
        trainer: Gives the device and the precision.
        split_names: The splits to convert. The result cannot batch the others.
    """
    splits, encoder = data.splits, data.splits.encoder
    images = {split: getattr(splits, split).x for split in split_names}
    is_random = any(getattr(x, "is_random", False) for x in images.values())
    if is_random or not (isinstance(network, PretrainedModel) and can_cache_features(config)):
        return data
    # `forward` inverts the data's normalisation. Skipping both steps is independent of the seed.
    scale = Normalize(0, encoder.white or 1)
    normalize = scale if network.normalize else Normalize.from_encoder(encoder)
    sample = splits.train.x[np.arange(2) % len(splits.train.x)]
    if not _is_head_separable(network, normalize(to_float(torch.tensor(sample)))):
        return data

    device = trainer.strategy.root_device
    batch_size = CPU_BATCH_SIZE if device.type == "cpu" else GPU_BATCH_SIZE

    @torch.no_grad()
    def compute_features(locations: Sequence[Location]) -> Array:
        # Padded to a constant batch size, on which the rounding may depend.
        x = np.concatenate([images[split][np.array([row])] for split, row in locations])
        pixels = normalize(to_float(torch.tensor(x[np.arange(batch_size) % len(x)])))
        with trainer.precision_plugin.forward_context():
            features = network.extract_features(pixels.to(device))
        return features[: len(x)].float().cpu().numpy()

    scaling = [buffer.tolist() for buffer in normalize.buffers()]
    context = sample.shape, sample.dtype, scaling, device.type, config.precision
    directory = get_cache_directory() / "features" / _hash_backbone(config, network, context)
    digests = {split: _hash_samples(x) for split, x in images.items()}
    locations = {key: (split, row) for split in images for row, key in enumerate(digests[split])}
    network.to(device).eval()
    features = _load_features(directory, locations, compute_features, batch_size)
    network.cpu().train()

    width = len(next(iter(features.values())))
    changes: dict[str, Any] = {"encoder": Encoder(mean=[0], std=[1], takes_bytes=False)}
    for split, keys in digests.items():
        x = np.array([features[key] for key in keys], np.float32).reshape(-1, width)
        changes[split] = Samples(x, getattr(splits, split).y)
    return build_data_module(config, replace(splits, **changes), augment={})


@torch.no_grad()
def _is_head_separable(network: PretrainedModel, pixels: Tensor) -> bool:
    """Whether the head alone reproduces the whole network on the features, in training too.

    It does not if the backbone is random, or if the model has further layers around its head.
    """
    try:
        features = network.eval().extract_features(pixels)
        for is_training in (False, True):
            outputs, rng_states = [], []
            for x in (features, (pixels - network.data_mean) / network.data_std):
                with use_seed(0), preserve_buffers(network):
                    outputs.append(network.train(is_training)(x))
                    rng_states.append(torch.get_rng_state())
            is_close = torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-3)
            if not (is_close and torch.equal(*rng_states)):
                return False
    except (IndexError, RuntimeError):  # the head is never called, or takes another shape
        return False
    finally:
        network.train()
    return True


def _hash_backbone(config: Config, network: PretrainedModel, context: object) -> str:
    """A digest of the architecture, the weights outside the head, and the `repr` of `context`."""
    digest = sha256(repr((config.model, network.input_size, torch.__version__, context)).encode())
    head = {id(w) for layer in find_head(network) for w in layer.parameters()}
    for tensor in network.state_dict(keep_vars=True).values():
        if id(tensor) not in head:
            digest.update(tensor.detach().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _hash_samples(x: Inputs) -> list[str]:
    rows = np.arange(len(x))
    batches = (x[rows[i : i + READ_BATCH_SIZE]] for i in range(0, len(x), READ_BATCH_SIZE))
    return [sha256(sample.tobytes()).hexdigest()[:32] for batch in batches for sample in batch]


def _load_features(
    directory: Path,
    locations: Mapping[str, Location],
    compute_features: Callable[[Sequence[Location]], Array],
    batch_size: int,
) -> dict[str, Array]:
    """Return the features by sample digest, and compute and store those that are missing.

    The cache has 16 shards with a lock each. A process first takes the shards that are free, so
    concurrent runs divide the work, and no sample is computed twice.
    """
    shards: defaultdict[str, list[str]] = defaultdict(list)
    for key in locations:
        shards[key[0]].append(key)
    features: dict[str, Array] = {}

    def compute_missing(keys: Sequence[str]) -> bool:
        missing = [key for key in keys if key not in features]
        for start in range(0, len(missing), batch_size):
            batch = missing[start : start + batch_size]
            features.update(
                zip(batch, compute_features([locations[k] for k in batch]), strict=True)
            )
        return bool(missing)

    with suppress(OSError):  # without a writable cache, each run computes its own features
        directory.mkdir(parents=True, exist_ok=True)
        for timeout in (0, -1):
            for shard, keys in list(shards.items()):
                path = directory / f"{shard}.npz"
                with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout):
                    features |= (stored := _read_shard(path))
                    if compute_missing(keys):
                        _write_shard(path, {key: features[key] for key in [*stored, *keys]})
                    del shards[shard]
    compute_missing(list(locations))
    return features


def _read_shard(path: Path) -> dict[str, Array]:
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as file:  # or corrupt
        return dict(zip(file["digests"].tolist(), file["features"], strict=True))
    return {}


def _write_shard(path: Path, features: Mapping[str, Array]) -> None:
    with open_atomic(path) as file:
        np.savez(file, digests=list(features), features=np.stack(list(features.values())))
