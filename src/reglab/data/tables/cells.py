"""Parsing one column's cells as numbers, durations, dates, booleans or categories."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types
from pandas.tseries.api import guess_datetime_format

from reglab.data.schema import Column, Notation
from reglab.data.tables.messages import format_examples

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

MISSING_TOKENS = {
    *("", "?", "-", "--", "–", "—", "na", "n/a", "n.a", "nan", "nat", "<na>", "null", "\\n"),
    *("#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"),
}
# Missing only among numbers, dates and booleans, because "None" is often a real category.
NULL_TOKENS = MISSING_TOKENS | {"none", "missing", "unknown"}
NULL_TOKENS |= {"inf", "-inf", "infinity", "-infinity"}
BOOLEANS = dict.fromkeys(["true", "yes", "y", "t"], 1.0)
BOOLEANS |= dict.fromkeys(["false", "no", "n", "f"], 0.0)
BOOLEANS_AND_DIGITS = BOOLEANS | {"1": 1.0, "0": 0.0}
INTEGER_PATTERN = re.compile(r"^\+?(-?)0*(\d+)([.,](?!000$)0+)?$")  # 007 and 7.0, but not 7,000
CURRENCY_PATTERN = "[A-Z]{0,2}[$€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN"
UNIT_PATTERN = r"[ck]?m[23]|[^\d\s.,:+\-/()'\"][^\d]{0,11}"
BOUND_PATTERN = r"^[<>≤≥]=? ?|\+$"
CLOCK_PATTERN = r"(\d+ days?,? )?\d{1,4}:[0-5]\d(:[0-5]\d)?([.,]\d+)?"
DATE_PATTERN = (
    r".*(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|^\d{4}-\d\d$|\d.*[a-z]{3}.*\d\d|[a-z]{3}.*\d{4}).*"
)
SHORT_DATE_PATTERN = r"^(\d\d?[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ])(\d\d)( .*)?$"
DATE_REWRITES = {  # regex substitutions for date formats that pandas cannot parse
    r"^(\d\d?)([A-Za-z]{3})(\d{2,4})\b": r"\1 \2 \3",  # Stata's 01jan2010
    r"^((?:19|20)\d\d)(\d\d)(\d\d)$": r"\1-\2-\3",
    r"^((?:19|20)\d\d)(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)": r"\1-\2-\3T\4:\5:\6",
    r"^(\d\d?)[-/]((?:19|20)\d\d)$": r"\2-\1-01",
    r"^(\d{4}-.*) UTC$": r"\1",
    **{rf"^(\d{{4}})[- ]?[Qq]{n + 1}$": rf"\1-{3 * n + 1:02}-01" for n in range(4)},
}
AM_PM_FORMATS = [  # pandas fails to guess these if the hour is 12
    f"{date} %I:%M{seconds} %p"
    for date in ("%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y")
    for seconds in ("", ":%S")
]
MAX_FLOAT32 = float(np.finfo(np.float32).max)


def normalize_text(text: str) -> str:
    """Apply Unicode NFKC normalisation, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def fold_text(text: str) -> str:
    """Return a comparison key that ignores case, spacing, a final period and integer notation."""
    folded = normalize_text(str(text)).casefold().removesuffix(".")
    return INTEGER_PATTERN.sub(r"\1\2", folded)


def _normalize_category(text: str) -> str:
    """Normalise a category's spelling, removing the `.0` of an integer stored as a float."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", normalize_text(text))


def is_symbol(unit: str) -> bool:
    """Return whether `unit` is a currency or %, which spreadsheets may add or omit on export."""
    return bool(re.fullmatch(f"%|{CURRENCY_PATTERN}", unit, re.IGNORECASE))


class Quantities(NamedTuple):
    """The numeric interpretation of each distinct value of a column.

    Attributes:
        magnitudes: By decimal mark, the parsed numbers, with NaN where a value does not parse.
        units: The unit or currency of each value, or `""`.
        is_bound: Mask of the values that are bounds, such as `<0.5` and `90+`.
    """

    magnitudes: dict[str, Floats]
    units: pd.Index
    is_bound: Mask


class Cells:
    """One column, factorised so that each distinct value is parsed once.

    Arrays and masks have one entry per distinct value. `to_rows` expands them to one per row.

    Attributes:
        name: The column's name.
        values: The distinct values, in order of appearance.
        codes: Each row's index in `values`.
        counts: The number of rows with each value.
        is_number: Whether the column's dtype is numeric; likewise `is_date` and `is_category`.
    """

    def __init__(self, column: pd.Series) -> None:
        self.name = str(column.name)
        self.is_category = isinstance(column.dtype, pd.CategoricalDtype)
        if self.is_category:
            column = column.astype(object)
        if types.is_timedelta64_dtype(column):
            column = column.dt.total_seconds() / 3600  # in hours, like the text 1:30
        try:
            self.codes, self.values = pd.factorize(column, use_na_sentinel=False)
        except TypeError:  # unhashable cells, such as lists
            self.codes, self.values = pd.factorize(column.astype(str), use_na_sentinel=False)
        self.counts = np.bincount(self.codes)
        self.is_date = types.is_datetime64_any_dtype(column)
        self.is_number = types.is_any_real_numeric_dtype(column)
        self._parsed: dict[tuple[Any, ...], Floats] = {}

    def to_rows(self, per_value: Any) -> NDArray[Any]:
        """Expand an array with one entry per distinct value to one entry per row."""
        return np.asarray(np.asarray(per_value)[self.codes])

    @cached_property
    def texts(self) -> pd.Index:
        """The values as stripped strings, with `""` for a null."""
        texts = self.values.astype(str).where(~self.values.isna(), "")
        return pd.Index(texts, dtype=str).str.strip()

    @cached_property
    def keys(self) -> list[str]:
        """The folded texts, with `""` for a missing value. If `+` occurs, `-` is not missing."""
        missing = MISSING_TOKENS - {"-", "--"} if "+" in self.texts else MISSING_TOKENS
        return ["" if (key := fold_text(text)) in missing else key for text in self.texts]

    @cached_property
    def has_value(self) -> Mask:
        """Mask of the values that are not missing, if the column is not categorical."""
        if self.is_number or self.is_date:
            infinities = [np.inf, -np.inf] if self.is_number else []
            return np.asarray(self.values.notna() & ~self.values.isin(infinities))
        return np.asarray(~self.texts.str.lower().str.removesuffix(".").isin(NULL_TOKENS))

    @property
    def distinct_count(self) -> int:
        """The number of distinct non-missing values."""
        return int(np.count_nonzero(self.has_value))

    @property
    def value_count(self) -> int:
        """The number of rows with a non-missing value."""
        return int(self.counts[self.has_value].sum())

    @property
    def is_empty(self) -> bool:
        """Whether every value is missing, even if the column is categorical."""
        return not (self.value_count or any(self.keys))

    def get_fraction(self, mask: Any) -> float:
        """Return the fraction of the non-missing rows whose value is in `mask`."""
        return float(self.counts[np.asarray(mask) & self.has_value].sum()) / (self.value_count or 1)

    def get_parsed_fraction(self, parsed: Floats) -> float:
        """Return the fraction of the non-missing rows for which `parsed` is not NaN."""
        return self.get_fraction(~np.isnan(parsed))

    def list_examples(self, mask: Any = True, count: int = 3) -> list[str]:
        """Return the first `count` non-empty values in `mask`, truncated for display."""
        values = self.values[np.asarray(mask) & np.asarray(self.values.notna())][: count + 1]
        return [text[:40] for value in values if (text := str(value).strip())][:count]

    def quote_values(self, mask: Any = True) -> str:
        """Format a few of the values in `mask` for a message."""
        return format_examples(self.list_examples(mask))

    def list_categories(self, column: Column) -> list[str]:
        """Return the first spelling of each category, in order of appearance. `""` is missing."""
        is_exact = column.notation.is_exact
        spellings: dict[str, str] = {}
        for text, key in zip(self.texts, self.keys, strict=True):
            spelling = _normalize_category(text) if key or is_exact else ""
            key = str(BOOLEANS_AND_DIGITS.get(key, key)) if column.type == "boolean" else key
            spellings.setdefault(spelling if is_exact else key, spelling)
        return list(spellings.values())

    def read_codes(self, categories: Sequence[str]) -> Floats:
        """Return each row's index in `categories`, or NaN if its value matches none.

        A value matches the category with the same spelling, or else the only one with the same
        folded key. If the categories are a boolean pair, any spelling of true and false matches.
        """
        exact = {category: code for code, category in enumerate(categories)}
        folded: dict[str, float] = {}
        for category, code in exact.items():
            key = fold_text(category)
            folded[key] = np.nan if key in folded else code
        if sorted(BOOLEANS_AND_DIGITS.get(key, 2) for key in folded) == [0, 1]:
            codes = {BOOLEANS_AND_DIGITS[key]: code for key, code in folded.items()}
            folded = {word: codes[value] for word, value in BOOLEANS_AND_DIGITS.items()}
        pairs = zip(map(_normalize_category, self.texts), self.keys, strict=True)
        return self.to_rows([exact.get(text, folded.get(key, np.nan)) for text, key in pairs])

    def is_parsable_as(self, column_type: str) -> bool:
        """Return whether every non-missing value parses as `column_type` by default."""
        return self.get_parsed_fraction(self.parse_as(column_type, Notation())) == 1

    def parse_as(self, column_type: str, notation: Notation) -> Floats:
        """Parse each value as a number, a boolean (0 or 1) or a date (days since 1970), or NaN."""
        if (key := (column_type, *vars(notation).values())) not in self._parsed:
            self._parsed[key] = self._parse_uncached(column_type, notation)
        return self._parsed[key]

    def _parse_uncached(self, column_type: str, notation: Notation) -> Floats:
        if column_type == "date":
            return self._parse_dates(bool(notation.day_first), notation.last_year)
        if column_type == "boolean":
            return np.array([BOOLEANS_AND_DIGITS.get(key, np.nan) for key in self.keys])
        magnitudes, units, is_bound = self.quantities
        symbols = [] if notation.unit else filter(is_symbol, units.unique())
        is_valid = units.isin(["", notation.unit, *symbols]) & (notation.has_bounds | ~is_bound)
        numbers = np.where(is_valid, magnitudes[notation.decimal or "."], np.nan)
        return np.fmax(numbers, self._parse_hours(notation.clock)) if notation.clock else numbers

    @cached_property
    def quantities(self) -> Quantities:
        """The values split into magnitude, unit and bound."""
        count = len(self.values)
        units, is_bound = pd.Index([""], dtype=str).repeat(count), np.zeros(count, bool)
        if self.is_date or self.is_number:
            numbers = np.full(count, np.nan)
            if self.is_number:
                numbers = _clip_to_float32(self.values.to_numpy(np.float64, na_value=np.nan))
            return Quantities(dict.fromkeys(".,", numbers), units, is_bound)
        texts = self.texts.where(self.has_value, "")
        if texts.str.contains(r"[^-+0-9.,e]|[-+]$").any():
            texts = texts.str.normalize("NFKC").str.replace("−", "-")
            is_bound = np.asarray(texts.str.contains(BOUND_PATTERN))
            texts, units = _split_units(texts.str.replace(BOUND_PATTERN, "", regex=True))
        scale = np.where(units == "%", 100, 1)  # 5% is 0.05, as in a spreadsheet
        magnitudes = {decimal: _parse_numbers(texts, decimal) / scale for decimal in ".,"}
        return Quantities(magnitudes, units, is_bound)

    @cached_property
    def clock_fields(self) -> Floats:
        """The fields of `a:b` or `a:b:c`, of shape (values, 3), or NaN. Days are added to `a`."""
        fields = np.full((len(self.values), 3), np.nan)
        if not self.is_number and (is_clock := self.texts.str.fullmatch(CLOCK_PATTERN)).any():
            texts = pd.Series(self.texts[is_clock]).str.replace(r"(\d),", r"\1.", regex=True)
            parts = texts.str.extract(r"(?:(\d+) d\D+)?(\d+):([\d.]+):?(.+)?").astype(float)
            fields[is_clock] = parts[[1, 2, 3]]
            fields[is_clock, 0] += 24 * parts[0].fillna(0)
        return fields

    def _parse_hours(self, clock: str) -> Floats:
        first, second, third = self.clock_fields.T
        seconds = 3600 * first + 60 * second + np.nan_to_num(third)
        return np.asarray(seconds / np.where(np.isnan(third) & (clock == "m:ss"), 60, 1) / 3600)

    @cached_property
    def date_texts(self) -> pd.Index:
        """The texts after `DATE_REWRITES`, with `""` for a value that cannot be a date."""
        texts = self.texts
        if self.needs_date_rewrite.any():
            for pattern, replacement in DATE_REWRITES.items():
                texts = texts.str.replace(pattern, replacement, regex=True)
            texts = texts.where(~self.needs_date_rewrite, texts.str.title())
        return texts.where(self.has_value & texts.str.lower().str.fullmatch(DATE_PATTERN), "")

    @cached_property
    def needs_date_rewrite(self) -> Mask:
        """Mask of the values that match a pattern of `DATE_REWRITES`."""
        return np.asarray(self.texts.str.match("|".join(DATE_REWRITES)))

    @cached_property
    def two_digit_years(self) -> Floats:
        """The year, from 0 to 99, of each date such as 31/12/99, and NaN for other values."""
        years = np.full(len(self.values), np.nan)
        if not self.is_date and (is_short := self.date_texts.str.match(SHORT_DATE_PATTERN)).any():
            digits = self.date_texts[is_short].str.replace(SHORT_DATE_PATTERN, r"\2", regex=True)
            years[is_short] = digits.astype(float)
        return years

    def _parse_dates(self, day_first: bool, last_year: int) -> Floats:
        if self.is_date:
            return _to_days(self.values)
        texts = self.date_texts
        if (texts == "").all():
            return np.full(len(texts), np.nan)
        for century in {last_year // 100, last_year // 100 - 1}:
            age = last_year - 100 * century - self.two_digit_years
            if (is_in_century := (age >= 0) & (age < 100)).any():
                prefixes = texts.str.replace(SHORT_DATE_PATTERN, r"\1", regex=True)
                suffixes = texts.str.replace(SHORT_DATE_PATTERN, r"\2\3", regex=True)
                texts = texts.where(~is_in_century, prefixes + str(century) + suffixes)
        is_iso = texts.str.match(r"\d{4}\D") & ~texts.str.contains(r"(?i)[ap]m$")
        iso = _parse_date_format(texts.where(is_iso, "").str.replace("/", "-"), "ISO8601")
        return np.fmax(iso, _parse_non_iso_dates(texts.where(~is_iso, ""), day_first))


def _split_units(texts: pd.Index) -> tuple[pd.Index, pd.Index]:
    """Split texts into signed numbers and units. The accounting forms (8.5) and 8.5- mean -8.5."""
    texts = texts.str.replace(rf"^({CURRENCY_PATTERN})? ?\((.*)\)$", r"-\1\2", regex=True)
    texts = texts.str.replace(r"^([^-].*)-$", r"-\1", regex=True)
    units = pd.Index([""], dtype=str).repeat(len(texts))
    for pattern in (
        rf"^([-+]?)({CURRENCY_PATTERN}) ?([-+.,\d].*)$",
        rf"^([-+.,' \d]*\d) ?({UNIT_PATTERN})()$",
    ):
        if (has_unit := texts.str.match(pattern)).any():
            units = units.where(~has_unit, texts.str.replace(pattern, r"\2", regex=True))
            texts = texts.str.replace(pattern, r"\1\3", regex=True)
    singular = units.str.lower().str.replace(r"^(...+)s$", r"\1", regex=True)
    return texts, units.where(units.str.len() < 2, singular)  # m differs from M, but KG is kg


def _parse_numbers(texts: pd.Index, decimal_mark: str) -> Floats:
    """Parse numbers with optional thousands separators, including Indian grouping (12,34,567)."""
    point = re.escape(decimal_mark)
    separator = "[, '’]" if decimal_mark == "." else "[. '’]"
    indian = r"|[1-9]\d?(,\d\d)+,\d\d\d" if decimal_mark == "." else ""
    grouped = rf"[1-9]\d{{0,2}}({separator}\d\d\d)+{indian}"
    pattern = rf"[-+]?((\d+|{grouped})({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"
    numbers = np.full(len(texts), np.nan)
    if (is_match := np.asarray(texts.str.fullmatch(pattern))).any():
        ungrouped = texts[is_match].str.replace(separator, "", regex=True)
        numbers[is_match] = ungrouped.str.replace(",", ".").astype(float)
    return _clip_to_float32(numbers)


def _clip_to_float32(numbers: Floats) -> Floats:
    return np.where(np.isinf(numbers), np.nan, numbers.clip(-MAX_FLOAT32, MAX_FLOAT32))


def _parse_non_iso_dates(texts: pd.Index, day_first: bool) -> Floats:
    """Try every format that pandas guesses from a sample, because "May" fits both %b and %B."""
    dates = texts[texts != ""]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(x, day_first) for x in dates[:: len(dates) // 30 + 1]}
    days = np.full(len(texts), np.nan)
    for date_format in sorted(filter(None, guesses)) + (AM_PM_FORMATS if None in guesses else []):
        is_unambiguous = "%m" not in date_format or date_format.startswith("%Y-%m")
        is_day_first = date_format.find("%d") < date_format.find("%m")
        if is_unambiguous or (not date_format.startswith("%Y") and is_day_first == day_first):
            days = np.where(np.isnan(days), _parse_date_format(texts, date_format), days)
    return days


def _parse_date_format(texts: pd.Index, date_format: str) -> Floats:
    return _to_days(pd.to_datetime(texts, format=date_format, errors="coerce", utc=True))


def _to_days(timestamps: pd.DatetimeIndex) -> Floats:
    in_utc = timestamps.tz_convert(None) if timestamps.tz else timestamps
    elapsed = in_utc.to_numpy("datetime64[s]") - np.datetime64(0, "s")
    return np.asarray(elapsed / np.timedelta64(1, "D"))


def get_calendar_part(days: Floats, part: str) -> Floats:
    """Return the `DatetimeIndex` attribute `part`, such as `month`, of `days` since 1970."""
    timestamps = pd.DatetimeIndex((days * 86_400).round().astype("datetime64[s]"))
    return np.asarray(getattr(timestamps, part), np.float64)
