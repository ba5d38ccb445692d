"""Parsing a `reglab tune` command into one search per condition and method, before any trial."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from reglab.analysis.baseline import DISABLED_CHOICES, is_regularizer
from reglab.analysis.conditions import is_condition_option, require_known_conditions
from reglab.analysis.method_groups import BASELINE
from reglab.config import field_types
from reglab.config.overrides import MAX_JOBS, to_hydra
from reglab.config.schema import COMMAND_OPTIONS, Config, format_validation_error
from reglab.errors import Refusal
from reglab.search.tuning import methods
from reglab.search.tuning.composer import Composer, get_option
from reglab.search.tuning.ranges import Range, to_overrides
from reglab.search.tuning.request import SearchRequest, TuneOptions
from reglab.storage.directories import read_first_format
from reglab.storage.options import SPLIT_PRESERVING_OPTIONS, flatten_config, format_value

UNSEARCHABLE_OPTIONS = (*COMMAND_OPTIONS, "logger", "experiment", "debug", "hydra")
# Version 0.2.0 searched these like any other option, so a search that it created still does.
FORMAT_2_SEARCHABLE_OPTIONS = {f"data.{name}" for name in SPLIT_PRESERVING_OPTIONS}


class TuningPlan:
    """A validated command.

    Args:
        arguments: The overrides on the command line, each a fixed value or a range.

    Attributes:
        fixed_overrides: The arguments that are not ranges.
        config: The config that the fixed overrides give.
        tune: The options of the search itself.
        ranges: The ranges to search, from `arguments` and from `tune.space`.
        is_plain: The command has no conditions and no methods, and so is one search.
        searches: The searches, by condition and then by method, with the baseline first.
        baseline_overrides: Those of the setting that a plain search is compared with.
        baseline_config: The config that they give.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self.composer = Composer()
        parsed = {line: self.composer.parse_range(line) for line in arguments}
        typed_ranges = [range_ for range_ in parsed.values() if range_]
        for range_ in typed_ranges:
            self.composer.register_choices(range_)
        self.fixed_overrides = [line for line, range_ in parsed.items() if not range_]
        self.config = self.composer.build_config(self.fixed_overrides)
        self.tune = _read_tune_options(self.config)

        self._given_options = list(map(get_option, arguments))
        ranges = {
            r.option: r for r in self._read_config_ranges() if r.option not in self._given_options
        }
        self._given_options += ranges
        ranges |= {range_.option: range_ for range_ in typed_ranges}
        axes = [range_ for range_ in ranges.values() if self._is_condition(range_)]
        self.ranges = [range_ for range_ in ranges.values() if range_ not in axes]
        self.is_plain = not (axes or self.tune.methods)
        conditions = self._expand_conditions(axes)
        self.searches = [s for condition in conditions for s in self._plan_searches(condition)]
        self._validate_searches()

        baseline = {key: to_hydra(value) for key, value in (self.config.baseline or {}).items()}
        self.baseline_overrides = [*self.fixed_overrides, *to_overrides(baseline)]
        self.baseline_config = self.composer.build_config(self.baseline_overrides)

    @property
    def test_seeds(self) -> range:
        """The seeds of the final comparison. They follow `seed`, under which every trial runs."""
        return range(self.config.seed + 1, self.config.seed + 1 + self.tune.seeds)

    @property
    def resumes_format_2(self) -> bool:
        """Whether version 0.2.0 or an earlier one created `out`."""
        return self.config.out is not None and read_first_format(Path(str(self.config.out))) <= 2

    def _read_config_ranges(self) -> Iterator[Range]:
        """Parse `tune.space`. A list in it holds the choices of a range."""
        for key, value in field_types.flatten_keys(self.tune.space).items():
            choices = value if isinstance(value, list) else [value]
            line = f"{key}={','.join(map(format_value, choices))}"
            if not (range_ := self.composer.parse_range(line)):
                raise Refusal(f"tune.space: {line} is not a range; set a fixed option outside it")
            self.composer.register_choices(range_)
            yield range_

    def _is_condition(self, range_: Range) -> bool:
        """Return whether `range_` lists conditions. Raise `Refusal` if it cannot be searched."""
        group = range_.option.partition(".")[0]
        if group == "seed":
            raise Refusal(f"{range_}: seed cannot be searched; use tune.seeds to test the winner")
        if group in ("monitor", "metrics"):
            raise Refusal(f"{range_}: validation scores would not compare; search under each value")
        if group.partition("/")[0] in UNSEARCHABLE_OPTIONS:
            raise Refusal(f"{range_}: {group} applies to the whole command, and cannot be searched")
        if range_.option in FORMAT_2_SEARCHABLE_OPTIONS and self.resumes_format_2:
            return False
        is_condition = is_condition_option(range_.option, self.config.conditions)
        if is_condition and range_.span:
            example = f"{range_.key}={','.join(range_.get_points(2))}"
            raise Refusal(
                f"{range_}: {range_.option} defines the problem, so its scores would not compare; "
                f"list its values, as in {example}, for a search under each"
            )
        return is_condition

    def _expand_conditions(self, axes: Sequence[Range]) -> list[list[str]]:
        """Return the overrides of each distinct condition."""
        if (count := math.prod(len(axis.choices) for axis in axes)) > MAX_JOBS:
            raise Refusal(f"this command has {count:,} conditions; the limit is {MAX_JOBS:,}")
        lines = ([f"{axis.key}={choice}" for choice in axis.choices] for axis in axes)
        conditions = []
        for product in itertools.product(*lines):
            applicable = self.composer.filter_overrides([*self.fixed_overrides, *product])
            conditions.append(tuple(line for line in product if line in applicable))
        return list(map(list, dict.fromkeys(conditions)))

    def _plan_searches(self, condition: list[str]) -> Iterator[SearchRequest]:
        """Yield the searches of one condition.

        The shared ranges come first, so that every method draws the same random values for them.
        """
        overrides = [*self.fixed_overrides, *condition]
        if self.is_plain:
            yield SearchRequest(self.composer, self.tune, overrides, self.ranges)
            return
        shared = [range_ for range_ in self.ranges if not is_regularizer(range_.option)]
        ranges = [range_ for range_ in self.ranges if range_ not in shared]
        plan_methods = self._plan_methods if self.tune.methods else self._plan_combination
        for method, method_overrides, own in plan_methods(overrides, ranges):
            space = [*shared, *own]
            yield SearchRequest(
                self.composer, self.tune, method_overrides, space, condition, method
            )

    def _plan_combination(
        self, overrides: list[str], ranges: list[Range]
    ) -> Iterator[tuple[str, list[str], list[Range]]]:
        """Yield the name, overrides and own ranges of the baseline, and of `ranges` together."""
        yield BASELINE, methods.disable_searched_regularizers(self.composer, overrides, ranges), []
        config = self.composer.build_config(overrides)
        if len(ranges) == 1:
            ranges = [methods.exclude_disabled_value(ranges[0], config)]
        if ranges:
            names = methods.list_regularizer_names(ranges, config)
            yield "+".join(names) or ranges[0].option, overrides, ranges

    def _plan_methods(
        self, overrides: list[str], ranges: list[Range]
    ) -> Iterator[tuple[str, list[str], list[Range]]]:
        """Yield the name, overrides and own ranges of the baseline, and of each method."""
        composer, names = self.composer, self.tune.methods
        config = composer.build_config(overrides)
        if names == ["each"]:
            if not (names := methods.list_regularizer_names(ranges, config)):
                raise Refusal("tune.methods=each needs a regulariser's range, such as l2=0..0.01")
            ranges = [range_ for range_ in ranges if range_.option not in DISABLED_CHOICES]
        by_method = {BASELINE: list[methods.Regularizer]()} | {
            name: [methods.find_regularizer(part, config) for part in name.split("+")]
            for name in names
            if name != BASELINE
        }
        regularizers = list(dict.fromkeys(itertools.chain(*by_method.values())))
        for range_ in ranges:
            is_owned = any(regularizer.owns_option(range_.option) for regularizer in regularizers)
            if not is_owned or range_.option in DISABLED_CHOICES:
                raise Refusal(
                    f"{range_} belongs to none of tune.methods={format_value(names)}: "
                    "name its regulariser there, or give it one value"
                )
        modules = tuple(x.name for x in regularizers if x.switch == "module")
        composer.register_choices(Range("module", modules))

        for method, enabled in by_method.items():
            lines = overrides
            for regularizer in enabled:
                lines = methods.enable_regularizer(composer, lines, regularizer)
            switches = {regularizer.switch for regularizer in enabled}
            for switch in dict.fromkeys(r.switch for r in regularizers if r.switch not in switches):
                lines = methods.disable_regularizer(composer, lines, switch)
            config = composer.build_config(lines)
            own = [r for r in ranges if any(x.owns_option(r.option) for x in enabled)]
            for regularizer in enabled:
                own += methods.build_default_range(regularizer, config, self._given_options)
            yield method, lines, [methods.exclude_disabled_value(r, config) for r in own]

    def _validate_searches(self) -> None:
        if not any(search.space for search in self.searches):
            raise Refusal("nothing to search: give a range, such as dropout=0..0.5 lr=1e-3..1:log")
        if self.config.baseline and not self.is_plain:
            raise Refusal(
                f"baseline={to_hydra(self.config.baseline)}: with conditions or tune.methods, "
                "the baseline has the searched regularisers off, and its own search"
            )
        settings = [flatten_config(search.config.to_dict()) for search in self.searches]
        require_known_conditions(self.config.conditions, settings)
        baselines = [search.config for search in self.searches if search.method == BASELINE]
        for search in self.searches:
            if search.config.data.folds:
                raise Refusal(
                    "data.folds: the final test would use the samples that chose the winner"
                )
            has_strength = any(is_regularizer(range_.option) for range_ in search.space)
            if search.method != BASELINE and not has_strength and search.config in baselines:
                raise Refusal(
                    f"tune.methods: {search.method} is off; give it a range or a strength"
                )


def _read_tune_options(config: Config) -> TuneOptions:
    if config.num_nodes > 1:
        raise Refusal(f"num_nodes={config.num_nodes}: a search runs on one machine")
    try:
        return TuneOptions.model_validate(config.tune)
    except ValidationError as error:
        raise Refusal(format_validation_error(error, "tune")) from None
