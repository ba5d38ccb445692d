"""`optimizer=muon`: torch's Muon for the hidden matrices, and its AdamW for all else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.optimizer import ParamsT

from reglab.errors import Refusal
from reglab.speed.bfloat16 import Float32Products

MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase)
MUON_ARGUMENTS = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")


class MuonWithAdamW(Optimizer):
    """Splits each parameter group in two, and steps each half with a stock optimiser.

    It is one optimiser, so schedulers, clipping and checkpoints need nothing special. A group's
    key `use_muon` overrides the split. In a group for AdamW, the key `momentum` is β₁.

    Args:
        params: Parameters or parameter groups.
        network: Owns the parameters; see `find_hidden_matrices`.
        lr: The learning rate of both optimisers.
        momentum: Muon's momentum.
        beta1: AdamW's β₁.
        beta2: AdamW's β₂.
        weight_decay: Decoupled weight decay, for both.
        nesterov: Whether Muon's momentum is Nesterov's.
        ns_steps: The number of Muon's Newton-Schulz iterations.
        adjust_lr_fn: How Muon scales `lr` by a matrix's shape. The default gives its updates the
            size of AdamW's, so that one `lr` suits both.
    """

    def __init__(
        self,
        params: ParamsT,
        network: nn.Module,
        lr: float = 0.003,
        momentum: float = 0.95,
        beta1: float = 0.9,
        beta2: float = 0.999,
        weight_decay: float = 0.0,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
    ) -> None:
        self._hidden_matrices = set(find_hidden_matrices(network))
        self._beta1 = beta1
        values = lr, weight_decay, momentum, nesterov, ns_steps, adjust_lr_fn
        defaults = dict(zip(MUON_ARGUMENTS, values, strict=True))
        super().__init__(params, defaults | {"beta2": beta2, "use_muon": None})
        muon_groups = [group for group in self.param_groups if group["use_muon"]]
        if not any(p.requires_grad for group in muon_groups for p in group["params"]):
            raise Refusal(
                "optimizer=muon: the network has no trainable hidden matrix; set optimizer=adamw"
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group for Muon and one for AdamW, unless it would be empty."""
        halves: dict[bool, list[Tensor]] = {}
        override, parameters = param_group.get("use_muon"), param_group["params"]
        for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
            use_muon = parameter in self._hidden_matrices if override is None else override
            halves.setdefault(use_muon, []).append(parameter)
        for use_muon in sorted(halves, reverse=True):
            group = {} if use_muon else {"momentum": self._beta1}
            half = group | param_group | {"params": halves[use_muon], "use_muon": use_muon}
            if "name" in half and len(halves) > 1:
                half["name"] = f"{half['name']}_{'muon' if use_muon else 'adamw'}"
            super().add_param_group(half)
            _build_stock_optimizer(half, halves[use_muon])  # validates the arguments

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, and return the loss that `closure` computes."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                optimizer = _build_stock_optimizer(group, parameters)
                pairs = list(zip(parameters, optimizer.param_groups[0]["params"], strict=True))
                for parameter, tensor in pairs:
                    tensor.grad = parameter.grad.reshape_as(tensor)
                    optimizer.state[tensor] = self.state[parameter]
                with Float32Products():
                    optimizer.step()
                for parameter, tensor in pairs:
                    if tensor.data_ptr() != parameter.data_ptr():  # a channels-last kernel's copy
                        parameter.copy_(tensor.view_as(parameter))
        return loss


def find_hidden_matrices(network: nn.Module) -> list[Tensor]:
    """Return the weights of the linear, convolutional, attention and recurrent layers.

    The last layer that `network` registers is its output layer, and is excluded.
    """
    layers = [module for module in network.modules() if isinstance(module, MATRIX_LAYERS)]
    return [p for layer in layers[:-1] for p in layer.parameters(recurse=False) if p.ndim > 1]


def _build_stock_optimizer(group: dict[str, Any], parameters: list[Tensor]) -> Optimizer:
    """Muon takes only matrices, so it gets a kernel as (output channels, all other axes)."""
    if not group["use_muon"]:
        betas = float(group["momentum"]), float(group["beta2"])
        return AdamW(parameters, group["lr"], betas, weight_decay=group["weight_decay"])
    matrices = [p.detach().flatten(1) if p.ndim > 2 else p for p in parameters]
    return Muon(matrices, **{name: group[name] for name in MUON_ARGUMENTS})
