"""Planning for a model of timm or torchvision: its defaults, its image size and its memory.

The model is built once, without weights, to measure it. Only such a command imports torch here.
"""

import json
import math
import pkgutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from reglab.config.schema import BUILT_IN_OPTIMIZERS, TORCHVISION_MODEL, Choice, Config

STEP_BUDGET, MIN_EPOCHS, MAX_EPOCHS = 200, 5, 50
SGD_MOMENTUM = 0.9
# The learning rates of (Adam, SGD with that momentum).
HEAD_LRS, BATCH_NORM_LRS, OTHER_LRS = (1e-2, 0.03), (1e-3, 0.01), (1e-4, 1e-3)
IMAGE_SAMPLE_SIZE = 200  # files whose size is read
# Copies of a weight: itself, two for selection and two in a checkpoint's buffer. A trained weight
# also has a gradient, and Adam's two moments both in memory and in that buffer.
WEIGHT_COPIES, TRAINED_WEIGHT_COPIES = 5, 5
LIVE_LAYER_COUNT = 4  # outputs that are in memory at once, if no gradient needs them


@dataclass(frozen=True)
class ModelInfo:
    """The measurements of a model.

    Attributes:
        input_size: The (height, width) that it resizes images to.
        weight_count: The number of its parameters.
        output_sizes: The number of values that each of its layers gives for one image.
        has_batch_norm: Whether it has batch normalisation.
    """

    input_size: tuple[int, int]
    weight_count: int
    output_sizes: list[int]
    has_batch_norm: bool


def resolve_model(config: Config) -> Config:
    """Return `config` with `TorchvisionModel` in place of a torchvision function with `weights`.

    Such a function cannot change its head, and leaves the preprocessing to the caller.
    """
    module, _, name = config.model.target.rpartition(".")
    if not (module.startswith("torchvision.models") and config.model.arguments.get("weights")):
        return config
    options = config.model.model_dump(by_alias=True)
    options |= {"_target_": TORCHVISION_MODEL, "model_name": name}
    return config.model_copy(update={"model": Choice.model_validate(options)})


def is_pretrained(config: Config) -> bool:
    """Whether the network may start from pretrained weights. A custom one is assumed to."""
    config = resolve_model(config)
    if config.has_library_model:
        return all(config.model.arguments.get(name, True) for name in ("pretrained", "weights"))
    return not config.model.target.startswith("reglab.")


def resolve_image_size(config: Config, image_sides: dict[str, float]) -> Config:
    """Return `config` with `data.size=auto` as a library's model needs it.

    That is the model's input size, or less if the files are smaller: the model enlarges those.

    Args:
        config: The result of `resolve_model`.
        image_sides: A cache of the files' side length, by `data.root`.
    """
    if not (config.has_library_model and config.data.has_auto_size and config.data.root):
        return config
    if (root := str(config.data.root)) not in image_sides:
        image_sides[root] = _read_image_side(Path(root))
    height, width = _measure_model(config).input_size
    scale = min(image_sides[root] / min(height, width), 1)
    size = [round(scale * height), round(scale * width)]
    data = config.data.replace_options({"size": size[0] if height == width else size})
    return config.model_copy(update={"data": data})


def get_training_defaults(config: Config, train_count: int) -> dict[str, Any]:
    """Return the values of `lr`, `momentum` and `epochs`, for those that `config` leaves at `auto`.

    Args:
        config: Options with a library's model.
        train_count: The number of training samples.
    """
    options: dict[str, Any] = {}
    if is_pretrained(config):
        epochs = math.ceil(STEP_BUDGET / math.ceil(train_count / config.batch_size))
        options["epochs"] = min(max(epochs, MIN_EPOCHS), MAX_EPOCHS)
    rates = BATCH_NORM_LRS if _measure_model(config).has_batch_norm else OTHER_LRS
    adam_lr, sgd_lr = HEAD_LRS if config.freeze is True else rates
    if config.optimizer.target == "torch.optim.SGD":  # momentum scales the steps by 1 / (1 - it)
        momentum = SGD_MOMENTUM if "momentum" in config.auto_options else config.momentum
        lr = float(f"{sgd_lr * (1 - momentum) / (1 - SGD_MOMENTUM):.2g}")
        options |= {"lr": lr, "momentum": momentum}
    elif config.optimizer.target in BUILT_IN_OPTIMIZERS:
        options["lr"] = adam_lr
    return {name: value for name, value in options.items() if name in config.auto_options}


def count_model_floats(config: Config, train_count: int) -> int:
    """Estimate the floats that a library's model holds in memory during training."""
    info = _measure_model(config)
    weight_copies, activations = WEIGHT_COPIES, LIVE_LAYER_COUNT * max(info.output_sizes)
    if config.freeze is not True:
        weight_copies += TRAINED_WEIGHT_COPIES
        activations += sum(info.output_sizes)
    return weight_copies * info.weight_count + min(config.batch_size, train_count) * activations


def _measure_model(config: Config) -> ModelInfo:
    return _measure_serialized_model(config.model.target, json.dumps(config.model.arguments))


@cache
def _measure_serialized_model(target: str, arguments: str) -> ModelInfo:
    import torch

    from reglab.seeds import use_seed
    from reglab.training.components import wrap_option_errors

    thread_count, output_sizes = torch.get_num_threads(), list[int]()

    def record_output(_: object, __: object, output: object) -> None:
        output_sizes.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    torch.set_num_threads(1)  # a thread pool that started now would miss a run's denormal mode
    try:
        with wrap_option_errors("model"), use_seed(0), torch.no_grad():
            options = json.loads(arguments) | {"out_features": 2, "load_weights": False}
            network = pkgutil.resolve_name(target)(**options).eval()
            for layer in network.modules():
                if not (list(layer.children()) or getattr(layer, "inplace", False)):
                    layer.register_forward_hook(record_output)
            network(torch.zeros(1, 1, *network.input_size))
    finally:
        torch.set_num_threads(thread_count)
    weight_count = sum(w.numel() for w in network.parameters())
    has_batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules())
    return ModelInfo(network.input_size, weight_count, output_sizes, has_batch_norm)


def _read_image_side(root: Path) -> float:
    """The largest shorter side among a sample of the images in `root`, or infinity if unknown."""
    from PIL import Image

    from reglab.data.decoding import IMAGE_FORMATS
    from reglab.data.image_files import find_images

    paths, sides = find_images(root) if root.is_dir() else [], []
    for path in paths[:: len(paths) // IMAGE_SAMPLE_SIZE + 1]:
        with suppress(Exception), Image.open(path, formats=IMAGE_FORMATS) as image:
            sides.append(min(image.size))  # decoding reports a file that cannot be opened
    return max(sides, default=math.inf)
