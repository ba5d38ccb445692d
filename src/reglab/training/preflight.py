"""The checks that need torch. They build every part of each run before any run starts."""

import pkgutil
from collections.abc import Mapping, Sequence
from copy import deepcopy

import torch
from lightning import Callback
from torch import Tensor, nn

from reglab.config import schema
from reglab.config.compose import read_yaml
from reglab.config.schema import Config
from reglab.data.encoder import Encoder
from reglab.data.evaluation_steps import fit_image_steps
from reglab.data.preprocessing import Normalize, Preprocessing, Transform, to_float
from reglab.errors import Refusal
from reglab.learner import Learner
from reglab.metrics import compute_scores, is_higher_better
from reglab.regularizers.transforms import takes_labels
from reglab.seeds import use_seed
from reglab.storage.options import format_value
from reglab.training import build
from reglab.training.components import filter_kwargs, has_var_keyword, wrap_option_errors
from reglab.training.job import Job, Placement, PreflightResult
from reglab.training.loggers import build_logger_factories
from reglab.training.process import configure_process
from reglab.training.trainer import build_trainer, resolve_accelerator

DRY_RUN_BATCH_SIZE = 7  # rarely equals the output count, which would let a wrong shape broadcast


def run_preflight(jobs: Sequence[Job], is_local: bool) -> PreflightResult:
    """Raise a `Refusal` for the first job that cannot run. Of several seeds, one is checked.

    Args:
        jobs: The planned runs.
        is_local: Whether they will run on this machine. If not, the devices are not checked.
    """
    by_setting: dict[str, Job] = {}
    for job in jobs:
        by_setting.setdefault(job.config.model_dump_json(exclude={"seed"}), job)
    with configure_process(Placement(threads=1)):  # thread pools inherit its denormal mode
        results = [_check_job(job, is_local) for job in by_setting.values()]
    accelerators = {resolve_accelerator(job.config) for job in by_setting.values() if is_local}
    gpu_counts = [torch.get_device_module(name).device_count() for name in accelerators - {"cpu"}]
    names = [jobs[0].config.monitor.removeprefix("val/"), "loss"]
    names += [name for _, metric_names in results for name in metric_names]
    return PreflightResult(max(gpu_counts, default=0), results[0][0], list(dict.fromkeys(names)))


def _check_job(job: Job, is_local: bool) -> tuple[bool, list[str]]:
    """Return whether the job's monitored score is maximised, and the names of its metrics."""
    job.check_data()
    config, splits = job.config, job.data_store.get_splits(job.config)
    task, encoder, train = deepcopy(splits.task), splits.encoder, splits.train
    rows = [row % len(train.y) for row in range(DRY_RUN_BATCH_SIZE)]
    x, y = to_float(torch.tensor(train.x[rows])), torch.tensor(task.for_loss(train.y[rows]))
    augment = build.build_augmentations(config)
    encoder = _check_augmentations(config, augment, encoder, x, y, task.n_outputs)
    learner = build.build_learner(config, task, encoder, train)
    _check_single_normalization(encoder, learner.network)
    scores = _check_learner(config, learner, Normalize.from_encoder(encoder)(x), y)
    _check_options_take_effect(config)
    callbacks = build.build_callbacks(config, learner, augment, job.callbacks)
    build_logger_factories(job)
    if is_local:
        _check_devices(job, learner.network, callbacks)
    names = ["acc", *learner.metrics] if "acc" in scores else list(learner.metrics)
    return is_higher_better(config.monitor, learner.metrics), names


@torch.no_grad()
def _check_learner(config: Config, learner: Learner, x: Tensor, y: Tensor) -> dict[str, float]:
    """Run the network, the loss and the metrics on one batch, and return its loss and accuracy."""
    task, n = learner.task, learner.task.n_outputs
    with wrap_option_errors("optimizer"):
        learner.make_optimizer(learner.parameters())
    with wrap_option_errors("model"), use_seed(0):
        outputs = learner.eval().network(x)
        if outputs.shape not in ((len(x), n), (len(x) * n,)):
            raise Refusal(f"model: gives shape {tuple(outputs.shape[1:])} per sample, not ({n},)")
        outputs = task.align(outputs, y)

    def reproduces_outputs(module: nn.Module) -> bool:
        with use_seed(0):
            return torch.allclose(module(x).view_as(outputs), outputs, equal_nan=True)

    # A network may be random in evaluation too, and use a generator that `use_seed` does not reset.
    if not reproduces_outputs(learner) and reproduces_outputs(learner.network):
        raise Refusal(
            "module: its forward differs from the network's, which is what is scored and saved; "
            "make that change in a custom network"
        )

    with wrap_option_errors(f"loss={config.loss.name}"):
        if learner.criterion(outputs, y).ndim:
            raise ValueError("it must give one number, the mean over the samples")
        scores = compute_scores(task, learner.criterion, {}, outputs, y)
    if config.monitor == "val/acc" and "acc" not in scores:
        raise Refusal("monitor=val/acc needs classes, and this data has none")
    for name in config.metrics:
        with wrap_option_errors(f"metrics={name} cannot score this data"):
            compute_scores(task, learner.criterion, {name: learner.metrics[name]}, outputs, y)
    return scores


def _check_devices(job: Job, network: nn.Module, callbacks: Sequence[Callback]) -> None:
    with wrap_option_errors("trainer"):
        build_trainer(job.config, job.directory.path, callbacks)
    has_batch_norm = any(type(m) in (nn.BatchNorm1d, nn.BatchNorm2d) for m in network.modules())
    if has_batch_norm and job.config.world_size > 1 and resolve_accelerator(job.config) == "cpu":
        raise Refusal("devices: PyTorch's batch norm can be synchronised across ranks on GPUs only")


def _check_options_take_effect(config: Config) -> None:
    """Refuse an option that its target would ignore, as a sweep would report "no difference"."""
    # For each option, its config group and the names of the arguments that it may be passed as.
    routes = {name: ("model", [name]) for name in schema.NETWORK_OPTIONS}
    routes |= {"lr": ("optimizer", ["lr"]), "momentum": ("optimizer", ["momentum", "betas"])}
    routes["beta2"] = "optimizer", ["betas"]
    is_table = config.data.target == schema.TABLE_TARGET
    table_defaults = read_yaml(schema.CONF_DIRECTORY / "data/table.yaml") if is_table else {}
    for option, (group, arguments) in routes.items():
        value, choice = getattr(config, option), getattr(config, group)
        default = schema.AUTO_VALUES.get(option, schema.load_defaults()[option])
        if value is None or value in (default, table_defaults.get(option)):
            continue
        prefix = f"{option}={format_value(value)}: {group}={choice.name}"
        if any(choice.arguments.get(name, value) != value for name in arguments):
            raise Refusal(f"{prefix} sets its own value; remove that from its YAML file")
        function = pkgutil.resolve_name(choice.target)
        forwards_kwargs = group == "optimizer" and has_var_keyword(function)
        if value and not (forwards_kwargs or filter_kwargs(function, **dict.fromkeys(arguments))):
            off_value = "null" if group == "model" else default
            hint = "add an argument lr to it" if option == "lr" else f"set {option}={off_value}"
            raise Refusal(f"{prefix} takes no such argument; {hint}")


def _check_augmentations(
    config: Config,
    augment: Mapping[str, Transform],
    encoder: Encoder,
    x: Tensor,
    y: Tensor,
    n_outputs: int,
) -> Encoder:
    """Add the augmentations one by one, to name the one that fails. Return the run's encoder."""
    fitted = encoder
    for count, (option, transform) in enumerate(augment.items(), 1):
        needs_images = getattr(transform, "needs_pictures", False) or takes_labels(transform)
        if needs_images and x.ndim != 4:
            hint = "; greyscale images need a channel axis, as in x[:, None]" if x.ndim == 3 else ""
            raise Refusal(f"{option} needs images, and data={config.data.name} has none{hint}")
        transforms = list(augment.values())[:count]
        with wrap_option_errors(option):
            fitted = fit_image_steps(encoder, x.shape[1:], transforms)
            preprocessing = Preprocessing(Normalize.from_encoder(fitted), transforms, n_outputs)
            shape = tuple(preprocessing(x.clone(), y)[0].shape[1:])
        if shape != (expected := fitted.get_network_shape(x.shape[1:])):
            raise Refusal(f"{option} must preserve a sample's shape {expected}, but gives {shape}")
    return fitted


def _check_single_normalization(encoder: Encoder, network: nn.Module) -> None:
    """A pretrained model normalises its own inputs, unless its attribute `normalize` is false."""
    is_normalized = any(step.function == "normalize" for step in encoder.image_steps)
    if is_normalized and any(getattr(m, "normalize", None) is True for m in network.modules()):
        raise Refusal(
            "augment: Normalize and the model would both normalise the images: remove Normalize, "
            "or set model.normalize=false"
        )
