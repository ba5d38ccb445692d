"""The preflight checks of the optimiser and the learning-rate scheduler."""

import io
import pickle
from collections.abc import Iterable

import torch
from torch import Tensor, optim

from reglab.config.schema import BUILT_IN_OPTIMIZERS, Config
from reglab.errors import Refusal
from reglab.learner import Learner
from reglab.optim.schedulers import TorchScheduler
from reglab.training.components import wrap_option_errors
from reglab.training.job import Job

# `ProximalL1` knows the step size per unit of gradient only for SGD and for Adam's variants.
UNKNOWN_STEP_SIZE = {"Adadelta", "Adafactor", "Adagrad", "Adamax", "LBFGS", "RMSprop", "Rprop"}
UNKNOWN_STEP_SIZE |= {"Muon", "MuonWithAdamW"}


def check_optimization(job: Job, learner: Learner, x: Tensor, y: Tensor) -> None:
    """Build the optimiser and the scheduler, or raise a `Refusal`. It may change the weights.

    Args:
        job: The planned run.
        learner: Built from its config.
        x: (n, ...), a batch of normalised inputs.
        y: Their targets.
    """
    config = job.config
    if config.optimizer.target == "torch.optim.Muon":
        for name in (name for name, p in learner.named_parameters() if p.ndim != 2):
            raise Refusal(
                f"optimizer: torch.optim.Muon takes only matrices, and {name} is not one; "
                "set optimizer=muon, which gives the other parameters to AdamW"
            )
    with wrap_option_errors("optimizer"):
        optimizer = learner.make_optimizer(learner.parameters())
    if not isinstance(optimizer, optim.Optimizer):
        raise Refusal(f"optimizer: {config.optimizer.target} must give a torch.optim.Optimizer")
    _check_compatible_options(config, optimizer)
    if isinstance(learner.schedule, TorchScheduler):
        _check_scheduler(job, learner.schedule, optimizer)
        if learner.schedule.monitor == "val/acc" and not learner.task.classes:
            raise Refusal("scheduler.monitor=val/acc needs classes, and this data has none")
    # Other optimisers may need a module's hooks, or the GPU.
    is_stock = type(optimizer).__module__.startswith("torch.optim.") and type(learner) is Learner
    is_built_in = config.optimizer.target in BUILT_IN_OPTIMIZERS
    if is_stock and not (is_built_in or optimizer.defaults.get("capturable")):

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = learner.criterion(learner.task.align(learner.network(x), y), y)
            loss.backward()
            return loss

        with wrap_option_errors("optimizer"):
            optimizer.step(compute_loss)  # type: ignore[arg-type]


def _check_compatible_options(config: Config, optimizer: optim.Optimizer) -> None:
    name, options = type(optimizer).__name__, config.to_dict()
    if options["l1"] and options["l1_proximal"] and name in UNKNOWN_STEP_SIZE:
        raise Refusal(
            f"l1_proximal=true needs the step size of SGD or Adam, and the optimiser is {name}: "
            "set l1_proximal=false"
        )
    if isinstance(optimizer, optim.LBFGS):  # it evaluates the loss several times in a step
        conflicts = {
            "devices=1 and num_nodes=1": config.world_size > 1,  # the ranks' losses differ
            "a precision other than 16-mixed": config.precision == "16-mixed",
            "no trainer.accumulate_grad_batches; raise batch_size instead": (
                config.trainer.get("accumulate_grad_batches", 1) != 1
            ),
        }
        for requirement in filter(conflicts.get, conflicts):
            raise Refusal(f"optimizer: LBFGS needs {requirement}")


def _check_scheduler(job: Job, schedule: TorchScheduler, optimizer: optim.Optimizer) -> None:
    config = job.config
    # Lower bounds: batch norm may drop a batch, and `trainer` or a callback may shorten the run.
    epoch_count = 1 if config.trainer else config.epochs
    is_full_length = not (config.trainer or config.callback)
    step_count = epoch_count * (max(job.steps_per_epoch - 1, 1) if is_full_length else 1)
    with wrap_option_errors("scheduler"):
        scheduler = schedule.build_scheduler(optimizer, step_count, epoch_count)
        if not isinstance(scheduler, optim.lr_scheduler.LRScheduler):
            raise Refusal(
                f"scheduler: {config.scheduler.target} must give a torch LRScheduler, "
                "or be a function of (step, steps) that returns a factor"
            )
        torch.save(scheduler.state_dict(), file := io.BytesIO())
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        raise Refusal(
            f"scheduler: the state_dict of {config.scheduler.target} must hold only tensors and "
            "plain values, or the run could not resume"
        ) from None


def check_swept_options(configs: Iterable[Config]) -> None:
    """Refuse several values of `lr` or `momentum` under a scheduler that overwrites them."""
    first_values: dict[tuple[str, str], float] = {}
    for config in configs:
        scheduler, arguments = config.scheduler, config.scheduler.arguments
        lr_argument = {"OneCycleLR": "max_lr", "CyclicLR": "base_lr"}
        if not (lr_name := lr_argument.get(scheduler.target.rpartition(".")[2])):
            continue
        remedies = {}
        if lr_name in arguments:
            remedies["lr"] = f"sweep scheduler.{lr_name}, or omit it so that it equals lr"
        if arguments.get("cycle_momentum", True):
            remedies["momentum"] = "set the scheduler's cycle_momentum to false"
        for option in remedies.keys() - config.auto_options:
            value, key = getattr(config, option), (option, f"{scheduler!r} {config.optimizer!r}")
            if first_values.setdefault(key, value) != value:
                prefix = f"{option} has several values, but scheduler={scheduler.name}"
                raise Refusal(f"{prefix} overwrites it: {remedies[option]}")
