"""The metadata of each built-in regulariser. It imports no torch, so that planning starts quickly.

The schema, the builders, `--help`, the baseline rule, the leaderboard and the tests all read
`REGULARIZERS`. To add a regulariser, write its class, a spec here, and a line in
`conf/config.yaml`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

Domain = Literal["strength", "fraction", "below_one", "count", "switch"]
Need = Literal[
    "classes", "images", "features", "hidden layers", "equal layers", "dropout", "pretraining"
]


@dataclass(frozen=True)
class RegularizerSpec:
    """One option that regularises.

    Attributes:
        option: Its name on the command line.
        path: The class or factory, relative to `reglab`. A penalty, augmentation or callback gets
            the option's value as its first argument. For a layer in `networks`, the network gets
            the value as a keyword argument, and builds the layer itself.
        domain: The valid values. None if `config.schema` declares the option itself.
        sweep_values: The values that the leaderboard and `reglab advise` try.
        needs: What the data or the network must have for the option to take effect.
        off: The value that disables it.
        is_limit: A smaller value regularises more strongly.
        switches: Further arguments of the class, each with the boolean option that sets it.
        parameters: The same for options that are positive numbers, with the default 1.
        excludes: Incompatible options, each with the error message.
        schedulable: The option `schedule` may change its value during a run.
        graphable: It runs the same kernels in every step, so a CUDA graph may replay them.
        stackable: Runs with it may train as one batched network.
        chunkable: An augmentation that may get several batches in one call.
        blends_targets: An augmentation that turns class indices into probabilities.
        depends_on_length: It reads the planned step count, so a longer run differs from the start.
        network_wrapper: The path of a function (network, value) → network.
        schedule_wrapper: The path of a function (learning-rate schedule, value) → schedule.
    """

    option: str
    path: str
    domain: Domain | None = None
    sweep_values: Sequence[Any] = ()
    needs: Need | None = None
    _: KW_ONLY
    off: Any = 0
    is_limit: bool = False
    switches: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, str] = field(default_factory=dict)
    excludes: Mapping[str, str] = field(default_factory=dict)
    schedulable: bool = True
    graphable: bool = True
    stackable: bool = False
    chunkable: bool = False
    blends_targets: bool = False
    depends_on_length: bool = False
    network_wrapper: str = ""
    schedule_wrapper: str = ""

    @property
    def target(self) -> str:
        """The absolute import path of the class or factory."""
        return f"reglab.{self.path}"

    @property
    def argument_options(self) -> dict[str, str]:
        """The option that sets each further argument of the class."""
        return {**self.switches, **self.parameters}

    @property
    def is_in_network(self) -> bool:
        """Whether the network implements the option, and so gets it as an argument."""
        return self.path.startswith("networks.")


_NORM, _DROP = "networks.batch_norm", "networks.dropout"
_AUGMENT, _MIX = "regularizers.augmentation", "regularizers.mixing"
_AVERAGE, _SNAPSHOT = "regularizers.averaging", "regularizers.snapshot_ensemble"
_OUTPUT, _WEIGHT = "regularizers.output_penalties", "regularizers.weight_penalties"
_EARLY_STOPPING = "regularizers.early_stopping.EarlyStopping"

# Sweep values.
_RATES, _LOW_RATES = (0.1, 0.3, 0.5, 0.7), (0.05, 0.1, 0.25, 0.5)
_MIX_RATES, _SWAP_RATES = (0.1, 0.3, 0.6, 1), (0.03, 0.1, 0.2, 0.3)
_LAMBDAS, _L1_LAMBDAS = (1e-5, 1e-4, 1e-3, 1e-2), (1e-6, 1e-5, 1e-4, 1e-3)
_BIG_LAMBDAS, _DECAYS = (0.01, 0.1, 0.3, 1), (0.1, 0.3, 1, 3)
_EPSILONS, _ANGLES = (0.03, 0.1, 0.3, 0.5), (2, 5, 10, 20)

_HIDDEN: Need = "hidden layers"
_EQUAL: Need = "equal layers"
_BIAS = {"bias": "penalize_bias"}
_L1_SWITCHES = {"proximal": "l1_proximal"} | _BIAS

# Common combinations of flags.
_STACK: dict[str, Any] = {"stackable": True}
_CHUNK: dict[str, Any] = _STACK | {"chunkable": True}
_BLEND: dict[str, Any] = _CHUNK | {"blends_targets": True}
_FIXED: dict[str, Any] = _STACK | {"schedulable": False}
_SWITCH: dict[str, Any] = _FIXED | {"off": False}

Spec = RegularizerSpec
_SPECS = [
    Spec("batch_norm", f"{_NORM}.BatchNorm", None, [True], _HIDDEN, **_SWITCH),
    Spec("layer_norm", f"{_NORM}.LayerNorm", "switch", [True], _HIDDEN, **_SWITCH),
    Spec("dropout", f"{_DROP}.Dropout", None, _RATES, _HIDDEN, **_STACK),
    Spec("input_dropout", f"{_DROP}.Dropout", "fraction", [0.1, 0.2, 0.4, 0.6], **_STACK),
    Spec("gaussian_dropout", f"{_DROP}.GaussianDropout", "below_one", _RATES, _HIDDEN, **_STACK),
    Spec("dropconnect", f"{_DROP}.DropConnect", "below_one", _RATES, _HIDDEN),
    Spec("stochastic_depth", f"{_DROP}.Skip", "below_one", _LOW_RATES, _EQUAL, schedulable=False),
    Spec("skip", f"{_DROP}.Skip", "switch", [True], _EQUAL, **_SWITCH),
    Spec("augment.hflip.p", f"{_AUGMENT}.Flip", None, _LOW_RATES, "images", **_CHUNK),
    Spec("augment.vflip.p", f"{_AUGMENT}.Flip", None, _LOW_RATES, "images", **_CHUNK),
    Spec("augment.crop.padding", f"{_AUGMENT}.Crop", None, [1, 2, 3, 4], "images", **_CHUNK),
    Spec("augment.rotation.degrees", f"{_AUGMENT}.Rotation", None, _ANGLES, "images", **_CHUNK),
    Spec("input_noise", f"{_AUGMENT}.Noise", "strength", [0.05, 0.1, 0.2, 0.4], **_CHUNK),
    Spec("swap_noise", f"{_AUGMENT}.SwapNoise", "fraction", _SWAP_RATES, "features", **_CHUNK),
    Spec("cutout", f"{_AUGMENT}.Cutout", "fraction", [0.2, 0.35, 0.5, 0.7], "images", **_CHUNK),
    Spec(
        "ema",
        f"{_AVERAGE}.EMA",
        "below_one",
        [0.9, 0.97, 0.99, 0.997],
        excludes={"swa": "ema and swa both replace the weights by an average: choose one"},
        stackable=True,
    ),
    Spec(
        "swa",
        f"{_AVERAGE}.SWA",
        "fraction",
        [0.25, 0.5, 0.75, 1],
        excludes={"patience": "patience could stop the run before swa begins: use ema with it"},
        depends_on_length=True,
        **_FIXED,
    ),
    Spec("lookahead", f"{_AVERAGE}.Lookahead", "below_one", [0.2, 0.35, 0.5, 0.7], graphable=False),
    Spec("patience", _EARLY_STOPPING, off=None, is_limit=True, **_FIXED),
    Spec("select", _EARLY_STOPPING, None, ["best"], off="last", **_FIXED),  # post-hoc stopping
    Spec(
        "mixup",
        f"{_MIX}.Mixup",
        "fraction",
        _MIX_RATES,
        parameters={"alpha": "mixup_alpha"},
        **_BLEND,
    ),
    Spec(
        "cutmix",
        f"{_MIX}.CutMix",
        "fraction",
        _MIX_RATES,
        "images",
        parameters={"alpha": "cutmix_alpha"},
        **_BLEND,
    ),
    Spec(
        "label_smoothing", f"{_OUTPUT}.LabelSmoothing", "fraction", _EPSILONS, "classes", **_STACK
    ),
    Spec("input_gradient", f"{_OUTPUT}.InputGradient", "strength", [1e-3, 1e-2, 0.1, 1]),
    Spec("fgsm", f"{_OUTPUT}.FGSM", "strength", [0.003, 0.01, 0.03, 0.1]),
    Spec(
        "activation_penalty",
        f"{_OUTPUT}.ActivationPenalty",
        "strength",
        _BIG_LAMBDAS,
        _HIDDEN,
        **_STACK,
    ),
    Spec("r_drop", f"{_OUTPUT}.RDrop", "strength", [0.1, 0.3, 1, 3], "dropout"),
    Spec("sam", f"{_OUTPUT}.SAM", "strength", [0.02, 0.05, 0.1, 0.3]),
    Spec(
        "snapshot_ensemble",
        f"{_SNAPSHOT}.SnapshotEnsemble",
        "count",
        [2, 3, 4, 6],
        excludes={
            "ema": "ema would average over the restarts of snapshot_ensemble: choose one",
            "swa": "swa would average over the restarts of snapshot_ensemble: choose one",
            "patience": "patience would stop snapshot_ensemble at a restart: set it to null",
        },
        schedulable=False,
        depends_on_length=True,
        network_wrapper=f"reglab.{_SNAPSHOT}.build_ensemble",
        schedule_wrapper=f"reglab.{_SNAPSHOT}.add_warm_restarts",
    ),
    Spec("l2", f"{_WEIGHT}.L2", "strength", _LAMBDAS, switches=_BIAS, **_STACK),
    Spec("l2_sp", f"{_WEIGHT}.L2SP", "strength", [1e-4, 1e-3, 1e-2, 0.1], "pretraining"),
    Spec("l1", f"{_WEIGHT}.build_l1", "strength", _L1_LAMBDAS, switches=_L1_SWITCHES, **_STACK),
    Spec("weight_decay", f"{_WEIGHT}.WeightDecay", "strength", _DECAYS, switches=_BIAS, **_STACK),
    Spec("max_norm", f"{_WEIGHT}.MaxNorm", "strength", [0.25, 0.5, 1, 2], is_limit=True, **_STACK),
    Spec("group_lasso", f"{_WEIGHT}.GroupLasso", "strength", _LAMBDAS, _HIDDEN, **_STACK),
    Spec("spectral_norm", f"{_WEIGHT}.SpectralNorm", "strength", [0.5, 1, 2, 4], is_limit=True),
]
REGULARIZERS = {spec.option: spec for spec in _SPECS}
PARAMETER_OWNERS = {key: spec.option for spec in _SPECS for key in spec.parameters.values()}


def get_spec(component: object) -> RegularizerSpec | None:
    """Return the spec of the exact class of `component`. A subclass may violate it, so has none."""
    target = f"{type(component).__module__}.{type(component).__qualname__}"
    return next((spec for spec in _SPECS if spec.target == target), None)
