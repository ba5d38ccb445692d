"""Replaying the forward and backward passes as one CUDA graph.

A step of a small network has dozens of kernels, each quicker to run than to launch. But a replay
runs no Python. So a graph is used only for the code of torch, Lightning and reglab and, because a
fork may have edited reglab, only while that code is observed to do the same in every step.
"""

import operator
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reglab.config.regularizers import get_spec
from reglab.speed.lean import LeanStrategy, get_hook_owners

WARM_UP_STEPS = 3  # the first initialises libraries and accumulators; the others are compared
GRAPHABLE_MODULE_PREFIXES = ("torch.", "lightning.", "reglab.")
HOST_SYNC_FUNCTIONS = {"item", "tolist", "numpy", "cpu"}
HOST_SYNC_FUNCTIONS |= {"__bool__", "__float__", "__int__", "__index__"}

StepFunction = Callable[[Any, int], Any]  # (batch, batch index) → loss
Trace = list[tuple[Any, ...]]  # the name and the numeric arguments of each call into torch


class GraphStrategy(LeanStrategy):
    """Captures one CUDA graph per batch size after the warm-up steps, and replays it.

    The optimiser step stays outside the graph, so schedules, constraints and hooks still work.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.uses_graphs = False
        self._traces: defaultdict[int, list[Trace]] = defaultdict(list)  # by batch size
        self._graphs: dict[int, _Graph] = {}
        self._initial_state: list[Any] = []
        self._active_graph: _Graph | None = None

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.lightning_module is not None
        self.uses_graphs = self.skips_backward_hooks and _can_capture_graph(self.lightning_module)

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        assert self.lightning_module is not None
        step, self._active_graph = super().training_step, None
        if self.uses_graphs:
            state = _collect_python_state(self.lightning_module)
            self._initial_state = self._initial_state or state
            accumulates = self.lightning_module.trainer.accumulate_grad_batches > 1
            self.uses_graphs = _is_same_state(state, self._initial_state) and not accumulates
        if not self.uses_graphs:
            return step(batch, batch_idx)

        size = len(batch.x)
        if len(self._traces[size]) < WARM_UP_STEPS:
            return self._trace_step(step, batch, batch_idx)
        if size not in self._graphs:
            self._graphs[size] = _Graph(step, batch, self.lightning_module)
        self._active_graph = self._graphs[size]
        return self._active_graph.replay(batch)

    def _trace_step(self, step: StepFunction, batch: Any, batch_idx: int) -> Any:
        """Run a warm-up step, and disable graphs unless a replay would be equivalent to it."""
        rng_states, traces = _get_rng_states(), self._traces[len(batch.x)]
        with _CallTracer() as tracer:
            loss = step(batch, batch_idx)
        is_repeatable = not tracer.has_host_sync and rng_states == _get_rng_states()
        self.uses_graphs = is_repeatable and all(tracer.calls == trace for trace in traces[1:])
        traces.append(tracer.calls)
        return loss

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._active_graph is None:
            return super().backward(closure_loss, *args, **kwargs)
        self._active_graph.assign_gradients()
        return closure_loss

    def teardown(self) -> None:
        self._graphs.clear()
        self._active_graph = None
        super().teardown()


def _can_capture_graph(learner: Any) -> bool:
    modules = list(learner.modules())
    loss = getattr(learner.criterion, "function", learner.criterion)
    parts = [*modules, *get_hook_owners(learner.trainer), learner.task, getattr(loss, "func", loss)]
    optimizers = learner.trainer.optimizers
    parts += optimizers
    return (
        # L-BFGS evaluates several passes in a step, of which only the first records metrics.
        not any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers)
        and all(
            getattr(part, "__module__", "").startswith(GRAPHABLE_MODULE_PREFIXES) for part in parts
        )
        and all(spec.graphable for spec in map(get_spec, modules) if spec)
        and not torch.is_anomaly_enabled()
    )


def _collect_python_state(learner: LightningModule) -> list[Any]:
    """Every attribute of every module, the items of its lists and dicts, and `requires_grad`."""
    state = [value for module in learner.modules() for value in vars(module).values()]
    for container in [value for value in state if isinstance(value, list | dict) and value]:
        state += container.values() if isinstance(container, dict) else container
    return state + [value.requires_grad for value in state if isinstance(value, nn.Parameter)]


def _is_same_state(state: list[Any], previous: list[Any]) -> bool:
    return len(state) == len(previous) and all(map(operator.is_, state, previous))


def _get_rng_states() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


class _CallTracer(TorchFunctionMode):
    """Records each call into torch with its numeric arguments, which a graph would freeze."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Trace = []
        self.has_host_sync = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, values = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        self.calls.append((name, *(value for value in values if isinstance(value, int | float))))
        self.has_host_sync |= name in HOST_SYNC_FUNCTIONS
        return func(*args, **kwargs or {})


class _Graph:
    """A captured forward and backward pass, with its static input and gradient tensors."""

    def __init__(self, step: StepFunction, batch: Any, module: nn.Module) -> None:
        self.batch = replace(batch, x=batch.x.clone(), y=batch.y.clone())
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            loss = step(self.batch, 0)
            self.gradients = [g.contiguous() for g in torch.autograd.grad(loss, self.parameters)]
        self.loss: Tensor = loss.detach()

    def replay(self, batch: Any) -> Tensor:
        self.batch.x.copy_(batch.x)
        self.batch.y.copy_(batch.y)
        self.graph.replay()
        return self.loss

    def assign_gradients(self) -> None:
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
