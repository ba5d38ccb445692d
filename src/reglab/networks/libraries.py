"""`model=timm` and `model=torchvision`: a library's model with a new head."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from torch import nn

from reglab.config.field_types import parse_image_size
from reglab.errors import Refusal, suggest_name
from reglab.networks.introspection import find_dropout_layers, find_head
from reglab.networks.pretrained import PretrainedModel

Size = int | Sequence[int] | None
AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}


class TimmModel(PretrainedModel):
    """A model of timm.

    Args:
        model_name: A name in timm's registry, such as `resnet18.a1_in1k`.
        out_features: The number of classes or of predicted values.
        pretrained: Whether to start from the pretrained weights.
        input_size: The side length or (height, width) to resize to. None is that of the weights.
        normalize: Whether to normalise the pixels as the weights expect.
        dropout: timm's `drop_rate`. None keeps the model's default.
        stochastic_depth: timm's `drop_path_rate`.
        load_weights: False reads no weights, for a caller that will load a checkpoint.
        **arguments: Further arguments of `timm.create_model`.
    """

    def __init__(
        self,
        model_name: str,
        out_features: int,
        pretrained: bool = True,
        input_size: Size = None,
        normalize: bool = True,
        dropout: float | None = None,
        stochastic_depth: float = 0.0,
        load_weights: bool = True,
        **arguments: Any,
    ) -> None:
        if not find_spec("timm"):
            raise Refusal("model=timm needs the extra reglab[timm]: pip install timm")
        import timm
        from timm.layers.drop import DropPath
        from timm.models import get_pretrained_cfg, is_model, list_models

        name = model_name.removeprefix("hf-hub:").removeprefix("timm/")
        if not is_model(name):  # any other source would have to be read again for each prediction
            raise Refusal(
                f"model.model_name={model_name} is not in timm's registry: "
                f"{suggest_name(name.partition('.')[0], list_models())}. For other weights, name "
                "the architecture, and add +model.pretrained_cfg_overlay.file=PATH"
            )
        _require_single_rate(dropout)
        source = get_pretrained_cfg(name)
        if input_size and source and source.fixed_input_size:
            arguments["img_size"] = parse_image_size(
                input_size, "model.input_size"
            )  # timm resamples the embeddings
        if not load_weights:
            arguments.pop("checkpoint_path", None)
        elif pretrained and source:
            overlay = arguments.get("pretrained_cfg_overlay", {})
            arguments["pretrained_cfg_overlay"] = overlay or _find_cached_weights(source)
        rates: dict[str, Any] = {"drop_rate": dropout, "drop_path_rate": stochastic_depth or None}
        rates = {argument: rate for argument, rate in rates.items() if rate is not None}
        model = timm.create_model(
            name, pretrained and load_weights, num_classes=out_features, **rates, **arguments
        )
        skips = [layer for layer in model.modules() if isinstance(layer, DropPath)]
        if not (stochastic_depth or "drop_path_rate" in arguments):  # some default to above 0
            for layer in skips:
                layer.drop_prob = 0.0
        has_dropout = bool(find_dropout_layers(model) or vars(model).get("drop_rate"))
        _require_layers("dropout", dropout, has_dropout, model_name)
        _require_layers("stochastic_depth", stochastic_depth, skips, model_name)
        config: Any = model.pretrained_cfg
        size = parse_image_size(
            input_size or arguments.get("img_size") or config["input_size"][1:], "model.input_size"
        )
        mode = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
        super().__init__(model, size, mode, config["mean"], config["std"], normalize)


class TorchvisionModel(PretrainedModel):
    """A classification model of torchvision. The other arguments are those of `TimmModel`.

    Args:
        model_name: A function in `torchvision.models`, such as `resnet18`.
        weights: A name such as `DEFAULT` or `IMAGENET1K_V1`. None starts from random weights, with
            the preprocessing of `DEFAULT`.
        dropout: The rate of the model's dropout layers. None keeps their defaults.
        stochastic_depth: The rate of the deepest block. The others keep their ratios to it.
        **arguments: Further arguments of the function.
    """

    def __init__(
        self,
        model_name: str,
        out_features: int,
        weights: str | None = "DEFAULT",
        input_size: Size = None,
        normalize: bool = True,
        dropout: float | None = None,
        stochastic_depth: float = 0.0,
        load_weights: bool = True,
        **arguments: Any,
    ) -> None:
        from torchvision import models, ops

        if model_name not in (names := models.list_models(models)):
            hint = suggest_name(model_name, names)
            raise Refusal(f"model.model_name={model_name} is not a torchvision classifier: {hint}")
        choices = models.get_model_weights(model_name).__members__
        if (name := str(weights or "DEFAULT").rpartition(".")[2]) not in choices:
            raise Refusal(f"model.weights={weights}: choose from {', '.join(choices)} and null")
        _require_single_rate(dropout)
        transform = choices[name].transforms()
        size = parse_image_size(input_size or transform.crop_size[0], "model.input_size")
        # The function derives these from the weights, which are not always passed to it.
        if model_name.startswith("vit_"):
            arguments["image_size"] = size[0]
        if model_name in AUXILIARY_HEADS:
            arguments |= {"transform_input": True, "init_weights": not weights}
        initial = choices[name] if weights and load_weights else None
        model = models.get_model(model_name, weights=initial, **arguments)
        for attribute in AUXILIARY_HEADS.get(model_name, ()):
            setattr(model, attribute, None)
            model.aux_logits = False
        _replace_head(model, out_features)

        masks = [layer for layer in model.modules() if isinstance(layer, nn.Dropout)]
        skips = [layer for layer in model.modules() if isinstance(layer, ops.StochasticDepth)]
        _require_layers("dropout", dropout, masks, model_name)
        _require_layers("stochastic_depth", stochastic_depth, skips, model_name)
        for mask in masks:
            mask.p = mask.p if dropout is None else dropout
        deepest_rate = max((layer.p for layer in skips), default=0)
        for layer in skips if deepest_rate and "stochastic_depth_prob" not in arguments else ():
            layer.p *= stochastic_depth / deepest_rate
        mode = transform.interpolation.value
        super().__init__(model, size, mode, transform.mean, transform.std, normalize)


def _find_cached_weights(source: Any) -> dict[str, Any]:
    """Return the overlay that loads the weights of a `PretrainedCfg` if they are cached.

    timm would ask the Hub for the latest revision in every run, and fail the run on an error.
    """
    from huggingface_hub import try_to_load_from_cache

    if not source.hf_hub_id or source.hf_hub_filename:
        return {}
    repository, _, revision = source.hf_hub_id.partition("@")
    file = try_to_load_from_cache(repository, "model.safetensors", revision=revision or None)
    return {"file": file, "custom_load": False} if isinstance(file, str) else {}


def _replace_head(model: nn.Module, out_features: int) -> None:
    (head,) = find_head(model)
    name = next(name for name, module in model.named_modules() if module is head)
    if isinstance(head, nn.Linear):
        new_head: nn.Module = nn.Linear(head.in_features, out_features)
    else:  # SqueezeNet
        new_head = nn.Conv2d(head.get_parameter("weight").shape[1], out_features, kernel_size=1)
    model.set_submodule(name, new_head)


def _require_single_rate(dropout: object) -> None:
    if isinstance(dropout, Sequence):
        raise Refusal(f"dropout={dropout}: a model of timm or torchvision takes a single rate")


def _require_layers(option: str, rate: float | None, layers: object, model_name: str) -> None:
    if rate and not layers:
        raise Refusal(f"{option}={rate:g}: {model_name} has no such layer; set {option}=0")
