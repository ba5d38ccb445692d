"""The regularisers in a search: enabling and disabling one, and the ranges that belong to it.

A regulariser is identified by its *switch*, the option that enables it: `dropout`, `module`, or the
path of a component, such as `penalty.decov`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reglab.analysis.baseline import DISABLED_CHOICES, get_disabled_value, is_regularizer
from reglab.analysis.method_groups import ARGUMENT_OWNERS, get_method_name
from reglab.config.regularizers import REGULARIZERS
from reglab.config.schema import CONF_DIRECTORY, Config
from reglab.errors import Refusal, suggest_name
from reglab.search.advising.candidates import (
    CUSTOM_STRENGTH_FACTORS,
    LIST_GROUPS,
    STOCK_PACKAGES,
    find_strength_argument,
)
from reglab.search.tuning.composer import Composer, get_option, remove_options
from reglab.search.tuning.ranges import Range, Span
from reglab.storage.options import flatten_config, format_value


@dataclass(frozen=True)
class Regularizer:
    """A regulariser, with the `name` that `tune.methods` and the report give it."""

    name: str
    switch: str

    def owns_option(self, option: str) -> bool:
        """Return whether `option` sets the regulariser's strength or another of its arguments."""
        return self.switch in (get_switch(option), *ARGUMENT_OWNERS.get(option, []))


def get_switch(option: str) -> str:
    """Return the switch of the regulariser that `option` configures."""
    group, *path = option.removeprefix("schedule.").split(".")
    if group in LIST_GROUPS:
        return ".".join([group, *path[:1]])
    return group if group == "module" else get_method_name(group, {})


def list_regularizer_names(ranges: Sequence[Range], config: Config) -> list[str]:
    """Return the names of the regularisers that `ranges` configure, or choose between."""
    names: list[str] = []
    for range_ in ranges:
        switch = get_switch(range_.option)
        if range_.option in DISABLED_CHOICES:
            names += range_.choices
        elif is_regularizer(range_.option) and switch not in ARGUMENT_OWNERS:
            names.append(get_method_name(switch, flatten_config(config.to_dict())))
    return [name for name in dict.fromkeys(names) if name not in DISABLED_CHOICES.values()]


def find_regularizer(name: str, config: Config) -> Regularizer:
    """Look `name` up among the options, the components of `config` and the files in `conf/`."""
    switches = {}
    for group in DISABLED_CHOICES:
        roots = CONF_DIRECTORY, Path.cwd() / "conf"
        names = {file.stem for root in roots for file in (root / group).glob("*.yaml")}
        for other in names - {DISABLED_CHOICES[group]}:
            switches[other] = get_switch(f"{group}.{other}")
    switches |= {key: f"{group}.{key}" for group in LIST_GROUPS for key in getattr(config, group)}
    switches |= {option: option for option in REGULARIZERS if "." not in option}
    if name not in switches:
        raise Refusal(f"tune.methods: unknown regulariser {name}; {suggest_name(name, switches)}")
    return Regularizer(name, switches[name])


def enable_regularizer(
    composer: Composer, overrides: Sequence[str], regularizer: Regularizer
) -> list[str]:
    """Return `overrides` with the regulariser's config file selected, if it has one."""
    group, name = regularizer.switch.partition(".")[0], regularizer.name
    if group == "module":
        return [*overrides, f"module={name}"]
    if group not in LIST_GROUPS or name in getattr(composer.build_config(overrides), group):
        return list(overrides)
    selected = _read_selection(composer, overrides, group)
    if selected is None:
        selected = list(getattr(composer.build_config(overrides), group))
    overrides = _replace_selection(overrides, group, [*selected, name])
    if name not in getattr(composer.build_config(overrides), group):
        raise Refusal(
            f"tune.methods: {group}/{name}.yaml has no component called {name}; "
            "name its components instead, joined by +"
        )
    return overrides


def disable_regularizer(composer: Composer, overrides: Sequence[str], switch: str) -> list[str]:
    """Return `overrides` without the arguments and the schedule of `switch`, and with it off."""
    overrides = remove_options(overrides, switch, f"schedule.{switch}")
    group, _, name = switch.partition(".")
    if name:
        if selected := _read_selection(composer, overrides, group):
            overrides = _replace_selection(overrides, group, [x for x in selected if x != name])
        # An experiment, or a file with several components, may still define it.
        is_enabled = name in getattr(composer.build_config(overrides), group)
        return [*overrides, f"~{switch}"] if is_enabled else overrides
    if value := get_disabled_value(switch):
        overrides.append(f"{switch}={value}")
    if switch == "module":  # an experiment may set its arguments
        overrides += [f"~module.{key}" for key in composer.build_config(overrides).module.arguments]
    return overrides


def disable_searched_regularizers(
    composer: Composer, overrides: Sequence[str], ranges: Sequence[Range]
) -> list[str]:
    """Return `overrides` with every regulariser off that one of `ranges` configures."""
    options = [range_.option for range_ in ranges if is_regularizer(range_.option)]
    strengths = [option for option in options if "." in option and option in REGULARIZERS]
    disabled = [f"{option}={get_disabled_value(option)}" for option in strengths]
    overrides = [*remove_options(overrides, *strengths), *disabled]
    for switch in dict.fromkeys(get_switch(x) for x in options if x not in strengths):
        overrides = disable_regularizer(composer, overrides, switch)
    return overrides


def _read_selection(composer: Composer, overrides: Sequence[str], group: str) -> list[str] | None:
    """Return the files that `overrides` select in `group`, or None if they do not set it."""
    if not (lines := [line for line in overrides if get_option(line) == group]):
        return None
    value: Any = composer.parse(lines[-1]).value()
    return [name for name in (value if isinstance(value, list) else [value]) if name != "none"]


def _replace_selection(overrides: Sequence[str], group: str, names: list[str]) -> list[str]:
    value = format_value(names) if len(names) > 1 else "".join(names) or "none"
    return [*(line for line in overrides if get_option(line) != group), f"{group}={value}"]


def build_default_range(
    regularizer: Regularizer, config: Config, given_options: Sequence[str]
) -> Iterator[Range]:
    """Yield the range that `reglab advise` covers, unless the user has set the strength.

    Args:
        regularizer: A regulariser that `config` enables, if it is a component.
        config: The config of the fixed options.
        given_options: The options for which the command gives a value or a range.
    """
    switch = regularizer.switch
    if any(f"{option}.".startswith(f"{switch}.") for option in set(given_options) - {"module"}):
        return
    if spec := next((s for s in REGULARIZERS.values() if get_switch(s.option) == switch), None):
        if not spec.sweep_values:
            raise Refusal(f"tune.methods: {switch} has no default range, so give it one")
        low, high = min(spec.sweep_values), max(spec.sweep_values)
        span = Span(low, high, log=spec.domain == "strength") if low != high else None
        yield Range(spec.option, () if span else (format_value(low),), span)
        return
    group, _, name = switch.partition(".")
    component = getattr(config, group)[name] if name else config.module
    argument = find_strength_argument(component.arguments)
    if argument and not component.target.startswith(STOCK_PACKAGES):
        bounds = [
            float(f"{component.arguments[argument] * x:.3g}") for x in CUSTOM_STRENGTH_FACTORS
        ]
        yield Range(f"{switch}.{argument}", (), Span(min(bounds), max(bounds), log=bounds[0] > 0))


def exclude_disabled_value(range_: Range, config: Config) -> Range:
    """Return `range_` without the value that turns its regulariser off.

    For a component's argument, that is 0 if the argument is continuous.
    """
    disabled = get_disabled_value(range_.option)
    is_argument = range_.option.partition(".")[0] in DISABLED_CHOICES
    default = flatten_config(config.to_dict()).get(range_.option)
    if not disabled and is_argument and (range_.span or isinstance(default, float)):
        disabled = "0"
    if not disabled:
        return range_
    choices = tuple(
        x for x in range_.choices if x.lower().removesuffix(".0") not in (disabled, "0")
    )
    span = range_.span and replace(range_.span, excludes_low=range_.span.low == 0)
    return Range(range_.key, choices, span)
