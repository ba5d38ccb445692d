"""Composing the configs of a search from lists of overrides, and editing those lists."""

from collections.abc import Sequence
from functools import cache

from reglab.config.compose import ConfigCache, compose_config, remove_inapplicable_arguments
from reglab.config.hydra_errors import translate_hydra_errors
from reglab.config.overrides import create_parser
from reglab.config.schema import Config
from reglab.search.tuning.ranges import Range, parse_range
from reglab.storage.options import SINGLE_GROUPS


class Composer:
    """Parses and composes overrides. All searches of a command share its caches."""

    def __init__(self) -> None:
        self.parse = create_parser()
        self._configs = ConfigCache(self.parse, compose_config)
        self._compose_selection = cache(compose_config)
        self._choices: list[str] = []  # such as `optimizer=adam`

    def parse_range(self, line: str) -> Range | None:
        """Parse the override `line` as a range. Return None if it sets a single value."""
        with translate_hydra_errors([], compose_config):
            return parse_range(self.parse, line)

    def register_choices(self, range_: Range) -> None:
        """Record the choices of a config group, for `filter_overrides`. Ignore any other range."""
        if range_.key in SINGLE_GROUPS:
            self._choices += [f"{range_.key}={choice}" for choice in range_.choices]

    def filter_overrides(self, overrides: Sequence[str]) -> list[str]:
        """Remove the arguments, such as `module.alpha=2`, that only another choice has."""
        jobs = [overrides, *([*overrides, choice] for choice in self._choices)]
        with translate_hydra_errors([], compose_config):
            kept = remove_inapplicable_arguments(jobs, lambda x: self._compose_selection(tuple(x)))
        return list(kept[0])

    def build_config(self, overrides: Sequence[str]) -> Config:
        """Return the validated config for the applicable ones of `overrides`."""
        overrides = self.filter_overrides(overrides)
        with translate_hydra_errors(overrides, compose_config):
            return self._configs.get_config(overrides)


def get_option(override: str) -> str:
    """Return the option that `override` sets, adds or deletes."""
    return override.partition("=")[0].lstrip("+~")


def remove_options(overrides: Sequence[str], *options: str) -> list[str]:
    """Return `overrides` without those of `options` and of their arguments."""
    prefixes = tuple(f"{option}." for option in options)
    return [line for line in overrides if not f"{get_option(line)}.".startswith(prefixes)]
