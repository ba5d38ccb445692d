"""A trained network together with its training-time preprocessing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError
from torch import Tensor, nn

from reglab.config.schema import Config, load_defaults
from reglab.data.encoder import Encoder
from reglab.data.external import ExternalReader
from reglab.data.preprocessing import Normalize, to_float
from reglab.errors import Refusal
from reglab.inference.run_lookup import FinishedRun
from reglab.inference.trust import authorize_component, authorize_target
from reglab.networks.ensemble import MemberOutputs
from reglab.networks.introspection import find_dropout_layers
from reglab.seeds import derive_seed, use_seed
from reglab.tasks import TASKS, make_task
from reglab.training import checkpoints, components
from reglab.training.checkpoints import ModelSpec


class Prediction(NamedTuple):
    """The result of `Model.predict`.

    Attributes:
        mean: Class probabilities or regression values, of shape (n, outputs).
        std: Their standard deviation over dropout masks if any were sampled, otherwise over the
            members of an ensemble network. None if neither applies.
    """

    mean: NDArray[np.floating]
    std: NDArray[np.floating] | None


class Model(nn.Module):
    """A trained network with its preprocessing. Use `reglab.load_model` to create one.

    Args:
        spec: The checkpoint's description of the task, the input shape and the preprocessing.
        config: The run's config, from which the network is built.

    Attributes:
        network: The bare network, which takes normalised inputs.
        classes: The class names in output order, or None in regression.
        input_shape: The shape of one sample.
        reader: Reads files into the form of the training samples.
        loss_state: The `state_dict` of a loss that has learned parameters.
    """

    def __init__(self, spec: ModelSpec, config: Config) -> None:
        super().__init__()
        self.config = config
        self.task = make_task(spec.task, spec.n_outputs, spec.classes)
        self.task.scaling = spec.scaling
        self.classes = self.task.classes
        self.class_weights = spec.class_weights
        self.loss_state: dict[str, Any] = {}
        self.input_shape = tuple(spec.input_shape)
        self.encoder: Encoder = spec
        self.reader = ExternalReader(
            config.data, self.task, self.input_shape, spec.table, spec.takes_doubles
        )
        self.n_outputs = spec.n_outputs
        self.normalize = Normalize.from_encoder(spec)
        self.precision: Tensor  # tracks the dtype set by `double()`, `half()` or `to()`
        self.register_buffer("precision", torch.zeros(()), persistent=False)
        self.network = components.build_network(
            config, spec, spec.input_shape, spec.n_outputs, load_weights=False
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map unnormalised inputs (n, *input_shape) to logits or values (n, outputs)."""
        return self.task.in_own_units(self.compute_outputs(x))

    def compute_outputs(self, x: Tensor) -> Tensor:
        """Return the network's raw outputs. In regression they may be in scaled target units."""
        if x.dtype == torch.uint8 and self.encoder.white == 255:
            x = x.float()
        x = self.normalize(to_float(x))
        outputs: Tensor = self.network(x.to(self.precision.dtype))
        return outputs.reshape(-1, self.n_outputs)

    def predict_batch(self, x: Tensor) -> Tensor:
        """Like `forward`, but return class probabilities instead of logits."""
        return self.task.predictions(self.compute_outputs(x))

    @torch.no_grad()
    def predict(
        self, x: ArrayLike, samples: int | None = None, seed: int = 0, names: Sequence[str] = ()
    ) -> Prediction:
        """Predict in batches, without gradients.

        Args:
            x: Unnormalised inputs of shape (n, *input_shape). A tabular model also accepts a
                DataFrame or the path of a table.
            samples: The number of Monte Carlo dropout passes, at least 2, each with new masks.
                None leaves dropout off.
            seed: The seed of the dropout masks.
            names: A name for each row of `x`, used in error messages.
        """
        batches = self.iterate_batches(self.encoder.to_training_units(self.checked(x), "the input"))
        heads = getattr(self.network, "output", None)
        if samples is not None:
            with use_seed(derive_seed(seed, "prediction"), self.normalize.mean.device):
                moments = [self._sample_mc_dropout(batch, samples) for batch in batches]
        elif isinstance(heads, MemberOutputs):
            moments = [self._compute_member_moments(heads, batch) for batch in batches]
        else:
            mean = torch.cat([self.predict_batch(batch) for batch in batches]).cpu()
            return Prediction(require_finite(mean, names).numpy(), None)
        mean, std = torch.cat(moments, dim=1)
        return Prediction(require_finite(mean, names).numpy(), std.numpy())

    def _sample_mc_dropout(self, x: Tensor, sample_count: int) -> Tensor:
        """Return the mean and standard deviation over dropout masks, as (2, n, outputs)."""
        if sample_count < 2:
            raise Refusal(f"samples must be at least 2, got {sample_count}")
        sums = torch.zeros((), dtype=torch.float64)
        center = self.predict_batch(x).cpu()  # subtracted to avoid cancellation in the variance
        with _enable_dropout(self.network):
            for _ in range(sample_count):
                residual = self.predict_batch(x).cpu().double() - center
                sums = sums + torch.stack([residual, residual.square()])
        mean, mean_square = sums / sample_count
        variance = (mean_square - mean.square()).clamp(min=0) * sample_count / (sample_count - 1)
        return torch.stack([center + mean, variance.sqrt()]).to(center.dtype)

    def _compute_member_moments(self, heads: MemberOutputs, x: Tensor) -> Tensor:
        """Return the prediction and the standard deviation over members, as (2, n, outputs)."""
        head_inputs: list[Tensor] = []
        with heads.register_forward_pre_hook(lambda _, args: head_inputs.extend(args)):
            mean = self.predict_batch(x)
        by_member = self.task.predictions(heads.forward_members(head_inputs[0]).flatten(0, 1))
        return torch.stack([mean, by_member.view(len(x), heads.member_count, -1).std(1)]).cpu()

    def checked(self, values: ArrayLike, name: str = "x") -> NDArray[Any]:
        """Validate and convert inputs as in training, and return them as (n, *input_shape).

        Args:
            values: An array. A tabular model also accepts a DataFrame or the path of a table.
            name: The name of `values` in error messages.
        """
        schema = self.encoder.table
        if schema and (hasattr(values, "columns") or isinstance(values, str | Path)):
            from reglab.data.tables.external import read_table_inputs

            values = read_table_inputs(schema, values).x
        return self.reader.convert_inputs(values, name)

    def iterate_batches(self, x: NDArray[Any]) -> Iterator[Tensor]:
        """Yield `x` in evaluation batches, on the model's device."""
        batch_size = components.get_eval_batch_size(self.config)
        for start in range(0, len(x), batch_size):
            batch = x[start : start + batch_size].copy()  # writable and C-contiguous
            yield torch.from_numpy(batch).to(self.normalize.mean.device)


def require_finite(outputs: Tensor, names: Sequence[str] = ()) -> Tensor:
    """Return `outputs`, or raise `Refusal` if a row has NaN or infinity.

    `argmax` would silently map a row of NaN to the first class. `names` label the rows.
    """
    if indices := (~outputs.isfinite().all(1)).nonzero().flatten().tolist():
        name = names[indices[0]] if names else f"row {indices[0]}"
        others = f" and {len(indices) - 1:,} more" if len(indices) > 1 else ""
        raise Refusal(
            f"the model's output is not finite for {name}{others}: "
            "check that the inputs are in the units of the training data"
        )
    return outputs


def load_run_model(run: FinishedRun) -> Model:
    """Load the run's selected checkpoint on the CPU, in evaluation mode."""
    path = run.directory.best
    checkpoint = checkpoints.load_checkpoint(path)
    try:
        spec = ModelSpec.model_validate(checkpoint["reglab"])
        # Bypasses Hydra, so `${...}` is not interpolated. Newer options get their defaults.
        config = Config.model_validate(load_defaults() | spec.config)
        weights: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # by learner submodule
        for name, tensor in checkpoint["state_dict"].items():
            submodule, _, key = name.partition(".")
            weights[submodule][key] = tensor
    except (AttributeError, KeyError, ValidationError) as error:
        message = f"Cannot parse {path}: its model description is missing or invalid"
        raise Refusal(message) from error

    authorize_component(run, "model", config.model)
    if spec.task not in TASKS:
        authorize_target(run, "task", spec.task)
    with components.wrap_option_errors(f"{path} is incompatible with model={config.model.name}"):
        model = Model(spec, config)
        model.network.load_state_dict(weights["network"])
    model.loss_state = weights["criterion"]
    return model.eval()


@contextmanager
def _enable_dropout(network: nn.Module) -> Iterator[None]:
    """Put only the dropout layers in training mode.

    Batch norm in training mode would make each prediction depend on the rest of the batch.
    """
    layers = find_dropout_layers(network)
    if not layers:
        raise Refusal("--samples needs dropout, but this network has no active dropout layer")
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(layer.train, layer.training)
            layer.train()
        yield
