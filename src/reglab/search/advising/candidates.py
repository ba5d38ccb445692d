"""The search space of `reglab advise`: its methods, and the overrides for a choice of them.

A method is an option that regularises, with the values to try for it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from reglab.analysis.baseline import get_disabled_value
from reglab.config.compose import ConfigCache, compose_config, read_yaml
from reglab.config.hydra_errors import translate_hydra_errors
from reglab.config.overrides import create_parser
from reglab.config.regularizers import REGULARIZERS
from reglab.config.schema import CONF_DIRECTORY, TABLE_TARGET, Config
from reglab.config.targets import iterate_targets
from reglab.storage.options import format_value
from reglab.sweeps.fine_tuning import resolve_model

VALIDATION_COUNT = 6  # per run
PREREQUISITE_DROPOUT = "0.3"  # for a method that needs dropout
ENSEMBLE_SIZES = ("2", "4", "8")
CUSTOM_STRENGTH_FACTORS = (0.1, 1, 3, 10)  # multiply the strength in a project's config file
LIST_GROUPS = ("augment", "penalty")
STOCK_PACKAGES = ("reglab.", "torchvision.")  # of the components that reglab's `conf/` ships


@dataclass(frozen=True)
class Candidate:
    """A point in the search space.

    Attributes:
        lr: The learning rate.
        epochs: The number of epochs.
        overrides: The enabled methods as sorted (option, value) pairs, in command-line syntax.
    """

    lr: float
    epochs: int
    overrides: tuple[tuple[str, str], ...] = ()

    def __contains__(self, option: str) -> bool:
        return option in dict(self.overrides)

    def add_option(self, option: str, value: str) -> Self:
        """Return a copy with `option` set to `value`."""
        overrides = dict(self.overrides) | {option: value}
        return replace(self, overrides=tuple(sorted(overrides.items())))

    def drop_option(self, option: str) -> Self:
        """Return a copy without `option`."""
        return replace(self, overrides=tuple(pair for pair in self.overrides if pair[0] != option))


def format_override(option: str, value: str) -> str:
    """Return `OPTION=VALUE`, or `GROUP=NAME` for `GROUP.NAME`, a component without a strength."""
    return option.replace(".", "=") if option.count(".") == 1 else f"{option}={value}"


def format_overrides(options: Mapping[str, str], separator: str = " ") -> str:
    """Format each option with `format_override`, and join them."""
    return separator.join(format_override(option, value) for option, value in options.items())


class SearchSpace:
    """The methods to choose from. A method is disabled unless a candidate enables it.

    Args:
        arguments: The user's overrides. The options that they set are fixed in every candidate.

    Attributes:
        base_config: The config that `arguments` alone give.
        fixed_options: The options that `arguments` set.
        methods: The values to try, by option. They are screened in this order while time remains.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = list(arguments)
        self._configs = ConfigCache(create_parser(), compose_config)
        self._candidate_configs: dict[Candidate, Config] = {}
        self.base_config = self._compose_config(self.arguments)
        self.fixed_options = {argument.partition("=")[0].lstrip("+") for argument in arguments}
        methods = dict(_find_custom_methods(Path.cwd() / "conf")) | {"members": ENSEMBLE_SIZES}
        for option, spec in REGULARIZERS.items():
            if spec.sweep_values and option != "select":  # the baseline selects its best epoch too
                methods[option] = tuple(map(format_value, spec.sweep_values))
        self.methods = {key: values for key, values in methods.items() if not self._is_fixed(key)}
        self._disabled = {k: get_disabled_value(k) or "1" for k in self.methods if "." not in k}

    def _is_fixed(self, option: str) -> bool:
        group, _, path = option.partition(".")
        components = getattr(self.base_config, group) if group in LIST_GROUPS else ()
        return option in self.fixed_options or path.partition(".")[0] in components

    def get_default_overrides(self) -> tuple[tuple[str, str], ...]:
        """Return the regularisers that `reglab train` enables by default, as `overrides`."""
        options = dict(self.base_config)
        enabled = (key for key in self._disabled if key in REGULARIZERS and options[key])
        return tuple(sorted((key, format_value(options[key])) for key in enabled))

    def get_enabled_options(self, candidate: Candidate) -> dict[str, str]:
        """Return the candidate's options, and `dropout` if one of them needs it."""
        options = dict(candidate.overrides)
        needs = {REGULARIZERS[key].needs for key in options if key in REGULARIZERS}
        if "dropout" in needs and "dropout" in self.methods:
            return {"dropout": PREREQUISITE_DROPOUT} | options
        return options

    def build_overrides(self, candidate: Candidate) -> list[str]:
        """Return the complete list of overrides that trains `candidate`."""
        base, enabled = self.base_config, self.get_enabled_options(candidate)
        training: dict[str, Any] = {"lr": candidate.lr, "epochs": candidate.epochs}
        if base.data.target != TABLE_TARGET:  # a table has a data-dependent `val_every`
            training["val_every"] = math.ceil(candidate.epochs / VALIDATION_COUNT)
        if base.module.name == "learner":  # a user's module may configure its own optimiser
            if base.optimizer.name == "sgd" and not resolve_model(base).has_library_model:
                training["optimizer"] = "adamw"
            if base.scheduler.name == "constant":
                training["scheduler"] = "warmup_linear"
        options = {k: format_value(x) for k, x in training.items() if k not in self.fixed_options}
        paths = [key.split(".") for key in self.methods if key in enabled]
        for group in LIST_GROUPS:
            if names := [path[1] for path in paths if path[0] == group]:
                options[group] = format_value([*getattr(base, group), *names])
        options |= self._disabled | {k: x for k, x in enabled.items() if k.count(".") != 1}
        fixed = (line for line in self.arguments if line.partition("=")[0] not in options)
        return [*fixed, *(f"{option}={value}" for option, value in options.items())]

    def get_minimal_overrides(self, candidate: Candidate) -> list[str]:
        """Return `build_overrides` without those that disable what is off by default."""
        on = dict(self.get_default_overrides()) | self.get_enabled_options(candidate)
        omitted = self._disabled.keys() - on.keys()
        return [x for x in self.build_overrides(candidate) if x.partition("=")[0] not in omitted]

    def get_training_overrides(self, candidate: Candidate) -> list[str]:
        """Return the overrides that `reglab train` needs beyond the user's and the enabled ones."""
        enabled = self.get_enabled_options(candidate)
        added = (
            line for line in self.get_minimal_overrides(candidate) if line not in self.arguments
        )
        return [line for line in added if line.partition("=")[0] not in enabled]

    def build_config(self, candidate: Candidate, seed: int) -> Config:
        """Return the config that trains `candidate` under `seed`."""
        if candidate not in self._candidate_configs:
            overrides = self.build_overrides(candidate)
            self._candidate_configs[candidate] = self._compose_config(overrides)
        return self._candidate_configs[candidate].model_copy(update={"seed": seed})

    def _compose_config(self, overrides: list[str]) -> Config:
        with translate_hydra_errors(self.arguments, compose_config):
            return self._configs.get_config(overrides)


def find_strength_argument(arguments: Mapping[str, Any]) -> str | None:
    """Return the name of a component's first non-zero float argument, or None if it has none."""
    return next((key for key, x in arguments.items() if isinstance(x, float) and x), None)


def _find_custom_methods(conf: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the option and values of each penalty, augmentation and module in a project's `conf`.

    In a fork, `conf` is reglab's own directory, so the stock components are skipped.
    """
    is_fork = conf.resolve() == CONF_DIRECTORY.resolve()
    for group in LIST_GROUPS:
        for file in sorted((conf / group).glob("*.yaml")):
            component = read_yaml(file).get(file.stem)
            if not (isinstance(component, Mapping) and "_target_" in component):
                continue
            targets = iterate_targets({group: component})
            if is_fork and any(target.startswith(STOCK_PACKAGES) for target in targets):
                continue
            if name := find_strength_argument(component):
                values = (f"{component[name] * factor:.3g}" for factor in CUSTOM_STRENGTH_FACTORS)
                yield f"{group}.{file.stem}.{name}", tuple(values)
            else:
                yield f"{group}.{file.stem}", ("on",)
    if modules := sorted({file.stem for file in (conf / "module").glob("*.yaml")} - {"learner"}):
        yield "module", tuple(modules)
