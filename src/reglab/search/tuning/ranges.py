"""The range of values that a search may give an option, such as `l2=0,1e-6..1e-2:log`."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from hydra.core.override_parser.types import IntervalSweep

from reglab.config.overrides import OverrideParser, expand_sweep
from reglab.errors import Refusal
from reglab.storage.options import format_value

NUMBER_PATTERN = r"-?\d*\.?\d+(?:[eE][-+]?\d+)?"
# Hydra escapes the colon in a choice.
SPAN_PATTERN = re.compile(rf"({NUMBER_PATTERN})\.\.({NUMBER_PATTERN})(\\?:log)?")
SPAN_LIKE_PATTERN = re.compile(r"-?[\d.]*\d[-\w]*\.\.[^/]*")  # also malformed spans, but no paths
SIGNIFICANT_DIGITS = 3
BOUNDARY_FRACTION = 0.05  # of a span, at each end

Values = dict[str, str]  # by `Range.key`, in command-line syntax


@dataclass(frozen=True)
class Span:
    """The interval from `low` to `high`, on a logarithmic scale if `log` is set.

    It is closed, unless `excludes_low` is set.
    """

    low: float
    high: float
    log: bool = False
    is_integer: bool = False
    excludes_low: bool = False

    def __str__(self) -> str:
        return f"{format_value(self.low)}..{format_value(self.high)}{':log' if self.log else ''}"

    def format_value(self, value: float) -> str:
        """Round `value` to a number within the span that is short enough to type."""
        scale = min(self.high - self.low, value if self.log else math.inf)
        decimals = 0 if self.is_integer else SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(scale))
        low = self.low + 10**-decimals if self.excludes_low else self.low
        return format_value(min(max(round(value, decimals), low), self.high))

    def get_points(self, count: int) -> list[str]:
        """Return `count` evenly spaced values from `low` to `high`, without duplicates."""
        count += self.excludes_low
        fractions = (step / (count - 1) for step in range(1, count - 1))
        if self.log:
            inner = [self.low * (self.high / self.low) ** fraction for fraction in fractions]
        else:
            inner = [self.low + (self.high - self.low) * fraction for fraction in fractions]
        points = [format_value(self.low), *map(self.format_value, inner), format_value(self.high)]
        return list(dict.fromkeys(points[self.excludes_low :]))

    def is_near_boundary(self, value: float) -> bool:
        """Return whether better values may lie just outside the span. None lie below 0."""
        low, point, high = map(math.log if self.log else float, (self.low, value, self.high))
        fraction = (point - low) / (high - low)
        return fraction > 1 - BOUNDARY_FRACTION or (fraction < BOUNDARY_FRACTION and self.low != 0)

    def iterate_extensions(self, value: float) -> Iterator[Self]:
        """Yield spans that extend past the boundary that `value` is near, if any, widest first."""
        if not self.is_near_boundary(value):
            return
        low, high, step = self.low, self.high, (self.high - self.low) / 2

        def round_bound(bound: float) -> float:
            return round(bound) if self.is_integer else float(f"{bound:.{SIGNIFICANT_DIGITS}g}")

        if value > (math.sqrt(low * high) if self.log else low + step):
            bounds = [10 * high if self.log else high + step, (high + 1) / 2]  # a rate is below 1
            yield from (replace(self, high=x) for x in map(round_bound, bounds) if x > high)
        else:
            bounds = [low / 10 if self.log else low - step, low / 2]
            yield from (
                replace(self, low=x) for x in map(round_bound, bounds) if x < low and x * low > 0
            )


@dataclass(frozen=True)
class Range:
    """The values to search for one option: choices, a span, or both.

    Attributes:
        key: The option as typed, including a leading `+`.
        choices: Discrete values. Beside a span, `0` or `null` lets the search disable the option.
        span: An interval of numbers.
    """

    key: str
    choices: tuple[str, ...]
    span: Span | None = None

    def __str__(self) -> str:
        return f"{self.key}={self.text}"

    @property
    def text(self) -> str:
        """The choices and the span, in command-line syntax."""
        return ",".join(map(str, filter(None, [*self.choices, self.span])))

    @property
    def option(self) -> str:
        return self.key.lstrip("+")

    @property
    def is_ordered(self) -> bool:
        """Whether the range consists of numeric choices only."""
        return not self.span and all(re.fullmatch(NUMBER_PATTERN, text) for text in self.choices)

    @property
    def extremes(self) -> list[str]:
        """The values to validate: an option that accepts them accepts the whole range."""
        return [self.choices[0], self.choices[-1]] if self.is_ordered else self.get_points(2)

    def get_points(self, count: int) -> list[str]:
        """Return the choices, followed by up to `count` points of the span."""
        span_points = self.span.get_points(count) if self.span else []
        return list(dict.fromkeys([*self.choices, *span_points]))

    def infer_type(self, validate: Callable[[str], object]) -> Self:
        """Return a copy whose span is of integers if both its bounds validate as integers.

        A component's argument has no schema, so the spelling of the bounds decides, except that
        `0..1` is always real.

        Args:
            validate: Converts a typed value to the value that the option has in the config.
        """
        if not self.span or (self.span.low, self.span.high) == (0, 1):
            return self
        bounds = [validate(str(bound)) for bound in (self.span.low, self.span.high)]
        is_integer = all(isinstance(x[0] if isinstance(x, list) else x, int) for x in bounds)
        return replace(self, span=replace(self.span, is_integer=is_integer))


def parse_range(parse: OverrideParser, line: str) -> Range | None:
    """Parse the override `line` as a range. Return None if it sets a single value."""
    override = parse(line)
    key, value = override.get_key_element(), override.value()
    if isinstance(value, IntervalSweep):
        span = Span(value.start or 0, value.end or 0, log="log" in value.tags)
        return Range(key, (), _validate_span(line, span))

    texts = [job.partition("=")[2] for (job,) in expand_sweep(parse, [line], {}, {})]
    spans = [_parse_span(line, text) for text in texts if SPAN_LIKE_PATTERN.fullmatch(text)]
    choices = tuple(dict.fromkeys(text for text in texts if not SPAN_LIKE_PATTERN.fullmatch(text)))
    if len(spans) > 1:
        raise Refusal(f"{line}: a range has one LOW..HIGH at most")
    if spans:
        return Range(key, choices, spans[0])
    if not override.is_sweep_override():
        return None
    if len(choices) == 1:
        raise Refusal(f"{line} has one value only: write {key}={choices[0]} to fix it")
    range_ = Range(key, choices)
    return Range(key, tuple(sorted(choices, key=float))) if range_.is_ordered else range_


def to_overrides(values: Values) -> list[str]:
    """Return `KEY=VALUE` for each entry of `values`."""
    return [f"{key}={value}" for key, value in values.items()]


def parse_number(text: str) -> float:
    """Parse `text` as an int if it is an integer of up to 18 digits, and as a float otherwise."""
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else float(text)


def _parse_span(line: str, text: str) -> Span:
    if not (match := SPAN_PATTERN.fullmatch(text)):
        raise Refusal(f"cannot parse {line} as a range: write LOW..HIGH, or LOW..HIGH:log")
    span = Span(parse_number(match[1]), parse_number(match[2]), log=bool(match[3]))
    return _validate_span(line, span)


def _validate_span(line: str, span: Span) -> Span:
    if not math.isfinite(span.high - span.low):
        raise Refusal(f"{line}: the bounds of a range must be finite")
    if span.low >= span.high:
        raise Refusal(f"{line}: the lower bound of a range must be less than its upper bound")
    if span.log and span.low <= 0:
        raise Refusal(f"{line}: a log range must start above 0; 0,LOW..HIGH:log tries 0 as well")
    return span
