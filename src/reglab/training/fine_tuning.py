"""Applying a config's fine-tuning options to a network that has just been built."""

from collections.abc import Sequence

import torch
from torch import nn

from reglab.config.schema import Config
from reglab.config.targets import iterate_targets
from reglab.data.encoder import Encoder
from reglab.errors import Refusal
from reglab.networks.freezing import freeze_layers, scale_backbone_lr
from reglab.networks.pretrained import PretrainedModel


def prepare_network(
    network: nn.Module, config: Config, encoder: Encoder, input_shape: Sequence[int]
) -> None:
    """Apply `freeze` and `backbone_lr_factor`, and adapt a library's model to the data.

    Args:
        network: The network to modify.
        config: The run's options.
        encoder: The normalisation that the data applies.
        input_shape: The shape of one sample, as the network receives it.
    """
    if isinstance(network, PretrainedModel):
        _validate_model(network, config, input_shape)
        if network.normalize:
            _invert_normalization(network, config, encoder)
    if config.freeze:
        freeze_layers(network, None if config.freeze is True else config.freeze)
    if config.backbone_lr_factor != 1:
        scale_backbone_lr(network, config.backbone_lr_factor)


def _validate_model(network: PretrainedModel, config: Config, shape: Sequence[int]) -> None:
    channel_counts = sorted({1, len(network.mean)})
    if len(shape) != 3 or shape[0] not in channel_counts:
        raise Refusal(
            f"model={config.model.name} needs images as (channels, height, width), with "
            f"{' or '.join(map(str, channel_counts))} channels, "
            f"and data={config.data.name} has samples of shape {tuple(shape)}"
        )
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    if config.world_size > 1 and any(list(layer.children()) for layer in norms):
        raise Refusal(
            "devices: this model's batch norm layers include an activation, which Lightning's "
            "synchronised batch norm would drop; set devices=1, and run the jobs in parallel"
        )


def _invert_normalization(network: PretrainedModel, config: Config, encoder: Encoder) -> None:
    if encoder.components:
        raise Refusal(
            f"data.normalize=whiten: model={config.model.name} normalises pixels as its weights "
            "expect; set data.normalize=false, or model.normalize=false"
        )
    targets = iterate_targets({"augment": config.to_dict()["augment"]})
    if any(
        target.startswith("torchvision.") and target.endswith(".Normalize") for target in targets
    ):
        raise Refusal(
            f"augment: Normalize and model={config.model.name} would both normalise the images: "
            "remove Normalize, or set model.normalize=false"
        )
    if not (white := 1 if encoder.takes_bytes else encoder.white):
        raise Refusal(
            f"model={config.model.name} normalises pixels as its weights expect, and the floats of "
            f"data={config.data.name} are not known to be pixels from 0 to 1: give uint8 images, "
            "or set model.normalize=false if the data set normalises them itself"
        )
    network.data_mean = torch.tensor(encoder.mean) / white
    network.data_std = torch.tensor(encoder.std).nan_to_num(posinf=0) / white  # a constant channel
