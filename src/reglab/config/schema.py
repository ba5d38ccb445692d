"""The type and the constraints of every option. The defaults are in `conf/config.yaml`."""

import itertools
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

import pydantic
from omegaconf import OmegaConf
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    model_validator,
)
from pydantic.functional_validators import ModelWrapValidatorHandler

from reglab.config import field_types as types
from reglab.config.extra_tests import Shifts, TestPaths
from reglab.config.field_types import Auto, Count, describe_as
from reglab.config.regularizers import REGULARIZERS, RegularizerSpec
from reglab.config.yaml_files import parse_yaml, read_text
from reglab.storage.formats import MOVED_TARGETS
from reglab.storage.formats import TABLE_TARGET as TABLE_TARGET
from reglab.storage.options import MULTIPLE_GROUPS, SINGLE_GROUPS, format_value

CONF_DIRECTORY = Path(__file__).parents[1] / "conf"  # in a wheel
if not CONF_DIRECTORY.is_dir():
    CONF_DIRECTORY = Path(__file__).parents[3] / "conf"  # in a checkout
BUILT_IN_MLP = "reglab.networks.mlp.MLP"
TIMM_MODEL = "reglab.networks.libraries.TimmModel"
TORCHVISION_MODEL = "reglab.networks.libraries.TorchvisionModel"
IMAGE_FILE_TARGETS = (
    "reglab.data.image_folder.image_folder",
    "reglab.data.animal_faces.animal_faces",
)
AUTO_IMAGE_SIZE = 32  # until planning adapts it to a pretrained model
BUILT_IN_OPTIMIZERS = ("torch.optim.SGD", "torch.optim.Adam", "torch.optim.AdamW")
TABLE_DROPOUT = 0.1
SPLIT_OPTIONS = {"train_size", "val_size", "test_size", "folds", "label_noise", "normalize"}
# The value of each `auto` option, until planning adapts it to the data and to the optimiser.
AUTO_VALUES = {
    **{"lr": "auto", "monitor": "auto", "epochs": 10, "val_every": 1, "patience": None},
    **{"ema": 0.99, "momentum": 0, "beta2": 0.999, "shrinkage": False},
}

# A network gets each of `NETWORK_OPTIONS` that its signature names, unless the option is null, or
# is in `EXTRA_NETWORK_OPTIONS` and at its default. The exception keeps reglab's defaults from
# replacing those of a user's network that happens to have an argument of the same name.
CORE_NETWORK_OPTIONS = (
    *("hidden", "activation", "init", "dropout_layer"),
    *("batch_norm", "dropout", "input_dropout"),
)
_LAYER_OPTIONS = [option for option, spec in REGULARIZERS.items() if spec.is_in_network]
EXTRA_NETWORK_OPTIONS = (
    *("members", "embedding", "embedding_size", "frequency", "category_embedding"),
    *(option for option in _LAYER_OPTIONS if option not in CORE_NETWORK_OPTIONS),
)
NETWORK_OPTIONS = (*CORE_NETWORK_OPTIONS, *EXTRA_NETWORK_OPTIONS)
ImportPath = Annotated[str, AfterValidator(lambda path: MOVED_TARGETS.get(path, path))]


@cache
def load_defaults() -> dict[str, Any]:
    """Return the options of `conf/config.yaml`, before any group or override is applied."""
    file = CONF_DIRECTORY / "config.yaml"
    return cast(dict[str, Any], OmegaConf.to_container(parse_yaml(read_text(file), file)))


def format_validation_error(error: pydantic.ValidationError, prefix: str = "") -> str:
    """Return the first error as one line, such as `lr=-1: must be a finite number above 0`.

    Args:
        error: The exception that pydantic raised.
        prefix: The dotted option name under which the validated values are nested.
    """
    details = error.errors()[0]
    reason = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    option = ".".join(map(str, filter(None, [prefix, *details["loc"]])))
    if not option:
        return reason
    if details["type"].startswith("missing"):
        return f"{option} is missing"
    return f"{option}={format_value(details['input'])}: {reason}"


class Component(BaseModel):
    """A class or function to call, named by `_target_`. The other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    target: ImportPath = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        """A copy of the keyword arguments for `target`."""
        return dict(self.model_extra or {})


class Choice(Component):
    """The component chosen in a config group. `name` is the stem of its YAML file."""

    name: str


class LossConfig(Choice):
    """The choice of `loss`. An empty `target` selects the task's default loss."""

    target: str = Field("", alias="_target_")


class DataConfig(Choice):
    """The choice of `data`, with the options that apply to every data source."""

    root: types.AbsolutePath = None
    task: str
    adapt: types.BooleanOrAuto
    compatibility: Annotated[Literal["0.2.0"] | Auto | None, describe_as("0.2.0, auto or null")]
    stream: types.BooleanOrAuto
    train_size: types.SplitSize
    val_size: types.SplitSize
    test_size: types.TestSize
    folds: Annotated[Annotated[Count, Field(ge=2)] | None, describe_as("2 or more, or null")]
    group: types.Column
    time: types.Column
    label_noise: types.UnitInterval
    normalize: Annotated[
        bool | Literal["symmetric", "robust", "whiten"],
        describe_as("true, false, symmetric, robust or whiten"),
    ]
    extra_tests: TestPaths = Field({}, exclude=True)  # no part of a run's identity

    _has_auto_size: bool = pydantic.PrivateAttr(False)

    @model_validator(mode="after")
    def _resolve_image_size(self) -> Self:
        if self.target in IMAGE_FILE_TARGETS and self.model_extra is not None:
            self._has_auto_size |= self.model_extra.get("size", "auto") == "auto"
            if self.model_extra.get("size") == "auto":
                self.model_extra["size"] = AUTO_IMAGE_SIZE
        return self

    @model_validator(mode="after")
    def _resolve_test_path(self) -> Self:
        if self.target == TABLE_TARGET and self.model_extra and self.model_extra.get("test"):
            self.model_extra["test"] = types.resolve_path(self.model_extra["test"])
        return self

    def replace_options(self, options: Mapping[str, Any]) -> Self:
        """Return an unvalidated copy with `options`, whose `target` is a column, not `_target_`."""
        copy = self.model_copy(update={k: v for k, v in options.items() if k != "target"})
        if "target" in options and copy.model_extra is not None:
            copy.model_extra["target"] = options["target"]
        return copy

    @property
    def has_auto_size(self) -> bool:
        """Whether the source reads image files, and the user has not chosen their `size`."""
        return self._has_auto_size

    @property
    def loading_options(self) -> tuple[Any, ...]:
        """The options that `load_source` applies to the result of `_target_`, as a cache key."""
        return self.task, self.adapt, self.compatibility, self.stream, repr([self.group, self.time])

    @property
    def split_options(self) -> dict[str, Any]:
        """The values of `SPLIT_OPTIONS`."""
        return self.model_dump(include=SPLIT_OPTIONS)


def _build_regularizer_fields() -> dict[str, Any]:
    """Return a required field for each spec that has a `domain`, and for its further options."""
    types_by_domain: dict[str, Any] = {
        "strength": types.Strength,
        "fraction": types.UnitInterval,
        "below_one": types.BelowOne,
        "count": types.SmallCount,
        "switch": types.Boolean,
    }
    positive_number = Annotated[types.PositiveNumber, describe_as("a finite number above 0")]
    fields: dict[str, Any] = {}
    for option, spec in REGULARIZERS.items():
        if spec.domain:
            field_type = types_by_domain[spec.domain]
            fields[option] = field_type | None if spec.is_in_network else field_type
        fields |= dict.fromkeys(spec.switches.values(), types.Boolean)
        fields |= dict.fromkeys(spec.parameters.values(), positive_number)
    return {option: (field_type, ...) for option, field_type in fields.items()}


if TYPE_CHECKING:
    _Regularizers = BaseModel
else:
    _Regularizers = pydantic.create_model("Regularizers", **_build_regularizer_fields())


class Config(_Regularizers):
    """The validated options of one run, which `conf/config.yaml` describes.

    It inherits a field for each regulariser whose spec has a `domain`. Extra keys are a user's
    custom options, which other options read through `${...}`.
    """

    model_config = ConfigDict(extra="allow")

    data: DataConfig
    model: Choice
    optimizer: Choice
    scheduler: Choice
    loss: LossConfig
    module: Choice
    augment: dict[str, Component]
    penalty: dict[str, Component]
    metrics: dict[str, Component]
    callback: dict[str, Component]
    logger: dict[str, Component]

    hidden: types.Widths | None
    activation: Literal["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid"] | None
    init: Literal["pytorch", "normal", "kaiming", "xavier"] | None
    batch_norm: types.Boolean | None
    dropout: Annotated[
        types.UnitInterval | list[types.UnitInterval] | Auto | None,
        describe_as("a rate from 0 to 1, or a list of them"),
    ]
    dropout_layer: Literal["scratch", "torch"] | None
    members: Annotated[
        Annotated[Count, Field(le=256)] | None, describe_as("an integer from 1 to 256")
    ]
    embedding: Literal["none", "periodic", "piecewise_linear"] | None
    embedding_size: Count | None
    frequency: types.Strength | None
    category_embedding: Annotated[
        types.NonNegativeInteger | None, describe_as("an integer, 0 or more")
    ]

    freeze: Annotated[
        Annotated[StrictBool | str, BeforeValidator(lambda x: str(x) if type(x) is int else x)],
        describe_as("true, false or the name of a layer"),
    ] = False
    backbone_lr_factor: Annotated[
        types.PositiveNumber, describe_as("a finite number above 0; freeze=true stands for 0")
    ] = 1
    schedule: types.Schedules

    class_weight: Annotated[Literal["balanced"] | None, describe_as("balanced or null")]
    lr: Annotated[types.PositiveNumber | Auto, describe_as("a finite number above 0")]
    momentum: types.BelowOne
    beta2: types.BelowOne
    batch_size: Count
    epochs: Count
    val_every: Count
    patience: Count | None
    monitor: Annotated[str, Field(pattern="^(auto|val/.+)$"), describe_as("auto or val/METRIC")]
    shrinkage: Annotated[bool, describe_as("auto, true or false")]
    select: Literal["best", "last"]
    seed: Annotated[types.NonNegativeInteger, describe_as("an integer, 0 or more")]

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: Annotated[Count, Field(le=64), describe_as("a number of devices from 1 to 64")]
    num_nodes: Count
    precision: Annotated[
        Literal["32-true", "bf16-mixed", "16-mixed"],
        BeforeValidator(lambda value: "32-true" if value in (32, "32") else value),
    ]
    trainer: dict[str, Any]

    # Options of the whole command. They change no run, and so are not stored with one.
    advise: dict[str, Any] = Field({}, exclude=True)
    tune: dict[str, Any] = Field({}, exclude=True)
    jobs: Annotated[Count | Auto, describe_as("1 or more, or auto")] = Field("auto", exclude=True)
    stack: types.AutoOrFalse = Field("auto", exclude=True)
    loader_workers: Annotated[
        types.NonNegativeInteger | Auto, describe_as("0 or more, or auto")
    ] = Field("auto", exclude=True)
    out: types.AbsolutePath = Field(None, exclude=True)
    keep_last: types.Boolean = Field(True, exclude=True)
    references: types.BooleanOrAuto = Field("auto", exclude=True)
    baseline: types.OptionMapping = Field(None, exclude=True)
    conditions: types.OptionNames = Field([], exclude=True)
    shift: Shifts = Field([], exclude=True)

    _auto_options: frozenset[str] = pydantic.PrivateAttr(frozenset())

    @model_validator(mode="wrap")
    @classmethod
    def _record_auto_options(cls, options: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Replace each `auto` by its entry in `AUTO_VALUES`, and record it for planning."""
        auto_options = frozenset(name for name in AUTO_VALUES if options.get(name) == "auto")
        config = validate(options | {name: AUTO_VALUES[name] for name in auto_options})
        config._auto_options = auto_options
        return config

    @model_validator(mode="after")
    def _resolve_options(self) -> Self:
        """Resolve `lr=auto` and `dropout=auto`, and reject incompatible options."""
        if self.lr == "auto":
            sgd_lr = 0.5 if self.data.name == "fashion_mnist" else 0.02
            self.lr = sgd_lr if self.optimizer.name == "sgd" else 0.001
        for option, spec in REGULARIZERS.items():
            for excluded_option, message in spec.excludes.items():
                if getattr(self, option) and getattr(self, excluded_option):
                    raise ValueError(message)
        if self.shrinkage and not self.can_shrink:
            raise ValueError(
                "shrinkage=true needs the built-in MLP, module and loss, select=best, and no "
                "class_weight or snapshot_ensemble"
            )
        self._validate_freezing()
        self._validate_extra_tests()
        if self.model.target == BUILT_IN_MLP:
            self._resolve_mlp_options()
        elif self.dropout == "auto":
            self.dropout = None
        return self

    def _validate_freezing(self) -> None:
        scales_lr = self.backbone_lr_factor != 1
        if (self.freeze or scales_lr) and self.model.target == BUILT_IN_MLP:
            option = "freeze" if self.freeze else "backbone_lr_factor"
            raise ValueError(f"{option} needs a pretrained model, such as model=timm")
        if self.freeze is True:
            options = ["backbone_lr_factor"] if scales_lr else []
            for spec, _ in self.get_enabled_regularizers():
                if spec.needs == "hidden layers" and not spec.is_in_network:
                    options.append(spec.option)
            if options:
                raise ValueError(f"{options[0]} has no effect on a backbone with freeze=true")

    def _validate_extra_tests(self) -> None:
        if (self.shift or self.data.extra_tests) and self.data.test_size is False:
            option = "shift" if self.shift else "data.extra_tests"
            raise ValueError(f"{option} needs a test set, and data.test_size=false leaves none")
        for shift in self.shift:
            if shift.name in self.data.extra_tests:
                raise ValueError(
                    f"shift and data.extra_tests both give test_{shift.name}: rename the latter"
                )

    def _resolve_mlp_options(self) -> None:
        for option in NETWORK_OPTIONS:
            if getattr(self, option) is None:
                raise ValueError(f"{option}=null: the MLP needs a value")
        depth = len(self.hidden or [])
        if self.dropout == "auto" and self.data.target == TABLE_TARGET:
            self.dropout = [TABLE_DROPOUT] * depth
        elif self.dropout == "auto":
            self.dropout = [0.5 if index else 0.2 for index in range(depth)]
        if isinstance(self.dropout, list):
            if len(self.dropout) != depth:
                raise ValueError(f"dropout has {len(self.dropout)} rates for {depth} hidden layers")
            if len(set(self.dropout)) <= 1:  # so that [0.3, 0.3] and 0.3 are the same setting
                self.dropout = max(self.dropout, default=0.0)
        has_equal_layers = any(a == b for a, b in itertools.pairwise(self.hidden or []))
        for option, spec in REGULARIZERS.items():
            if spec.needs == "hidden layers" and getattr(self, option) and not depth:
                raise ValueError(f"{option} acts on hidden layers, and hidden=[] has none")
            if spec.needs == "equal layers" and getattr(self, option) and not has_equal_layers:
                raise ValueError(f"{option} needs two consecutive hidden layers of equal width")

    @property
    def auto_options(self) -> frozenset[str]:
        """The options of `AUTO_VALUES` that were given as `auto`."""
        return self._auto_options

    @property
    def can_shrink(self) -> bool:
        """Whether `shrinkage` supports this config's output layer, loss and epoch selection."""
        is_built_in = self.model.target == BUILT_IN_MLP and self.module.name == "learner"
        has_custom_loss = self.loss.target or self.class_weight or "." in self.data.task
        is_wrapped = any(spec.network_wrapper for spec, _ in self.get_enabled_regularizers())
        return is_built_in and self.select == "best" and not (has_custom_loss or is_wrapped)

    @property
    def has_library_model(self) -> bool:
        """Whether the network is a model of timm or torchvision, with its own preprocessing."""
        return self.model.target in (TIMM_MODEL, TORCHVISION_MODEL)

    @property
    def world_size(self) -> int:
        """The number of processes that train the run."""
        return self.devices * self.num_nodes

    def get_enabled_regularizers(self) -> list[tuple[RegularizerSpec, Any]]:
        """Return (spec, value) of each enabled top-level regulariser, in `config.yaml`'s order."""
        specs = (REGULARIZERS[option] for option in load_defaults() if option in REGULARIZERS)
        pairs = ((spec, getattr(self, spec.option)) for spec in specs)
        return [(spec, value) for spec, value in pairs if value and value != spec.off]

    def to_dict(self) -> dict[str, Any]:
        """Return the options as plain values, as `result.json` and checkpoints store them."""
        values = self.model_dump(by_alias=True, exclude_unset=True)
        order = (*SINGLE_GROUPS, *MULTIPLE_GROUPS, *load_defaults())
        return {key: values[key] for key in order if key in values} | values


COMMAND_OPTIONS = [name for name, field in Config.model_fields.items() if field.exclude]
