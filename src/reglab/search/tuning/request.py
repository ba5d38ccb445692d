"""One search of a `reglab tune` command: its fixed options, its ranges and its budget."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from reglab.config.field_types import Boolean, Count, NonNegativeInteger, UnitInterval, describe_as
from reglab.config.overrides import MAX_JOBS
from reglab.config.schema import Config
from reglab.errors import Refusal
from reglab.search.tuning.composer import Composer
from reglab.search.tuning.ranges import Range, Span, Values, to_overrides
from reglab.storage import options
from reglab.storage.options import flatten_config

MAX_NAME_LENGTH = 48


class TuneOptions(BaseModel):
    """The schema of the `tune` group. `conf/tune/tpe.yaml` has the defaults and their meanings."""

    model_config = ConfigDict(extra="forbid")

    method: Literal["tpe", "random", "grid", "coordinate"]
    trials: Annotated[Count | None, describe_as("an integer of at least 1")]
    seeds: Annotated[NonNegativeInteger, Field(le=1000), describe_as("an integer from 0 to 1000")]
    startup: Count
    prune: Boolean
    warmup: UnitInterval
    points: Annotated[
        NonNegativeInteger, Field(ge=2, le=1000), describe_as("an integer from 2 to 1000")
    ]
    space: dict[str, Any]
    methods: Annotated[
        list[str],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        describe_as("each, or a list of regularisers, such as [dropout,l2]"),
    ] = []


class SearchRequest:
    """A validated search for one method in one condition.

    Args:
        composer: Composes the configs.
        tune: The options of the search itself.
        overrides: The fixed options, including those of the condition.
        ranges: The ranges. One with a single choice is a fixed option.
        condition: The overrides that distinguish its condition from the command's others.
        method: The method's name, or "" if this is the command's only search.

    Attributes:
        config: The config that the fixed options give.
        space: The ranges that apply to `config`. If it is empty, there is nothing to search.
        extremes: One assignment per extreme of each range.
        budget: The maximum number of trials.
    """

    def __init__(
        self,
        composer: Composer,
        tune: TuneOptions,
        overrides: Sequence[str],
        ranges: Sequence[Range],
        condition: Sequence[str] = (),
        method: str = "",
    ) -> None:
        self.composer, self.tune, self.condition, self.method = composer, tune, condition, method
        constants = [range_ for range_ in ranges if not range_.span and len(range_.choices) == 1]
        self.fixed_overrides = [*overrides, *map(str, constants)]
        self.config = self.build_config({})
        ranges = [range_ for range_ in ranges if range_ not in constants]
        selections = {range_.key: self._find_selection(range_, ranges) for range_ in ranges}
        self._selections = {key: x for key, x in selections.items() if x is not None}
        self.space = [self._validate_range(r) for r in ranges if r.key in self._selections]
        self.extremes = [self._assign_value(r, value) for r in self.space for value in r.extremes]
        self.budget = self._compute_budget() if self.space else 0

    @property
    def label(self) -> str:
        """The condition and the method, such as `data=toy dropout`."""
        return " ".join([*self.condition, self.method]).strip()

    @property
    def name(self) -> str:
        """`label` as a unique directory name, or "" for the command's only search."""
        words = [*(line.partition("=")[2] for line in self.condition), self.method]
        text = re.sub(r"[^A-Za-z0-9_.]+", "-", "_".join(words))[-MAX_NAME_LENGTH:].strip("-._")
        key = repr([*sorted(self.condition), self.method])
        return self.label and f"{text}_{sha256(key.encode()).hexdigest()[:6]}"

    def require_one_loss(self) -> None:
        """Raise `Refusal` if a range changes the loss function."""
        for range_ in self.space:
            if range_.option.partition(".")[0] in options.LOSS_OPTIONS:
                raise Refusal(
                    f"{range_}: different losses do not compare; "
                    "search for a metric, as with monitor=val/rmse or monitor=val/balanced_acc"
                )

    def get_overrides(self, values: Values) -> list[str]:
        """Return the fixed overrides, followed by those for `values`, as far as they apply."""
        return self.composer.filter_overrides([*self.fixed_overrides, *to_overrides(values)])

    def filter_values(self, values: Values) -> Values:
        """Return `values` without the arguments that their choice of a config group lacks."""
        overrides = self.get_overrides(values)
        return {key: value for key, value in values.items() if f"{key}={value}" in overrides}

    def build_config(self, values: Values) -> Config:
        """Compose the config of a trial with `values`."""
        return self.composer.build_config([*self.fixed_overrides, *to_overrides(values)])

    def find_wider_span(self, range_: Range, values: Values) -> Span | None:
        """Return a valid wider span if `values` are at an edge of the span of `range_`."""
        if range_.span and (value := values[range_.key]) not in range_.choices:
            for span in range_.span.iterate_extensions(float(value)):
                with suppress(Refusal):
                    return self._validate_range(replace(range_, span=span)).span
        return None

    def _find_selection(self, range_: Range, ranges: Sequence[Range]) -> Values | None:
        """Return the choice of a config group under which `range_` applies, or None if none."""
        group = range_.key.partition(".")[0]
        choices = [{group: choice} for r in ranges if r.key == group for choice in r.choices]
        probe = {range_.key: range_.extremes[0]}
        return next(
            (x for x in [{}, *choices] if range_.key in self.filter_values(x | probe)), None
        )

    def _assign_value(self, range_: Range, value: str) -> Values:
        return self._selections[range_.key] | {range_.key: value}

    def _validate_range(self, range_: Range) -> Range:
        for value in range_.extremes:
            self._validate_value(range_, value)
        return range_.infer_type(partial(self._validate_value, range_))

    def _validate_value(self, range_: Range, value: str) -> object:
        config = self.build_config(self._assign_value(range_, value))
        return flatten_config(config.to_dict()).get(range_.option)

    def _compute_budget(self) -> int:
        if self.tune.method != "grid":
            if self.tune.trials is None:
                raise Refusal(f"tune.trials=null: tune={self.tune.method} needs a number")
            return self.tune.trials
        size = math.prod(len(range_.get_points(self.tune.points)) for range_ in self.space)
        if size > MAX_JOBS:
            raise Refusal(f"the grid has {size:,} points; the limit is {MAX_JOBS:,}: use tune=tpe")
        return min(size, self.tune.trials or size)
