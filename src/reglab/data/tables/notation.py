"""Inferring how a column's values are written: numbers, durations, dates and category spellings.

If the values allow two interpretations that would give different models, the table is rejected
with a message that names the option to set.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from reglab.data.schema import Column, Notation
from reglab.data.tables.cells import BOOLEANS, Cells, get_calendar_part, is_symbol, normalize_text
from reglab.data.tables.messages import format_examples, format_type_option
from reglab.data.tables.reader import AMBIGUITIES, MIN_PARSED_FRACTION, TableReader
from reglab.errors import Refusal

LOW_CARDINALITY = 20  # a column with up to this many distinct values may be categorical
UNUSED_TYPES = ("id", "text", "drop")
MULTIPLIERS = ("k", "K", "M", "B", "mn", "bn")
MIN_YEAR_GAP = 10  # the shortest gap between two-digit years that determines their centuries
MIN_MIDDLE_YEAR = 1940  # the midpoint of two-digit years is assumed to lie in 1940 to 2039


class NotationInference:
    """Infers the `Notation` of columns. `ColumnInference` extends it with their types.

    Args:
        reader: The training table.
        overrides: The types that the user has set, as keys of `TYPE_OVERRIDES` by column name.
        options: The notation fields that the user has set.
    """

    def __init__(self, reader: TableReader, overrides: Mapping[str, str], options: Notation):
        self.reader, self.overrides, self.options = reader, overrides, options

    def _get_parsed_fraction(self, column: Column) -> float:
        """Return the fraction of the values that parse, under the better of the two notations."""
        cells = self.reader.get_cells(column.name)
        return max(map(cells.get_parsed_fraction, self.reader.parse_alternatives(column).values()))

    def _infer_number_notation(self, cells: Cells) -> Notation:
        """Infer every numeric field but the decimal mark, which `resolve_notation` sets."""
        if cells.is_number or cells.is_date:
            return Notation()
        magnitudes, units, is_bound = cells.quantities
        magnitude = np.fmax(*magnitudes.values())
        is_number, has_unit = ~np.isnan(magnitude), units != ""
        if is_number[cells.has_value].all() and not (is_bound.any() or has_unit.any()):
            return Notation()
        is_continuous = cells.distinct_count > min(LOW_CARDINALITY, 0.6 * cells.value_count)
        notation = Notation(has_bounds=is_continuous and bool((is_bound & is_number).any()))

        if (is_quantity := is_number & has_unit).any():
            unit_counts = pd.Series(cells.counts)[is_quantity].groupby(units[is_quantity]).sum()
            unit = str(unit_counts.idxmax())
            is_unitless = is_number & ~has_unit
            exceeds_1 = is_unitless & (abs(magnitude) > 1)
            if unit == "%" and exceeds_1.any() and cells.name not in self.overrides:
                examples = cells.list_examples(units == "%", 1) + cells.list_examples(exceeds_1, 2)
                raise Refusal(
                    f"has {format_examples(examples)} in the column {cells.name}: write all with "
                    f"%, or set {format_type_option(cells.name, 'number')} if 1 means 100%"
                )
            tolerance = 0 if unit in MULTIPLIERS else 1 - MIN_PARSED_FRACTION
            if is_symbol(unit) or cells.get_fraction(is_unitless & (magnitude != 0)) <= tolerance:
                notation.unit = unit

        is_clock = ~np.isnan(cells.clock_fields[:, 0])
        if cells.get_fraction(is_clock) > 0.5:
            notation.clock = self._infer_clock(cells)
        words = cells.texts[cells.has_value & ~is_number & ~is_clock & (cells.counts > 2)]
        if np.count_nonzero(is_number) > LOW_CARDINALITY and words.str.casefold().nunique() == 1:
            notation.missing_word = "" if re.search(r"\d", words[0]) else words[0]
        return notation

    def _infer_clock(self, cells: Cells) -> Any:
        """Return the `Notation.clock` format, which decides what a value such as 12:30 means.

        In a column that mixes two and three fields, either is possible: stopwatches omit zero
        hours, and spreadsheets omit zero seconds.
        """
        first, second, third = cells.clock_fields.T
        is_short, is_long = ~np.isnan(first) & np.isnan(third), ~np.isnan(third)
        if not is_short.any():
            return "h:mm:ss"
        max_short = first[is_short].max()
        may_be_minutes = not is_long.any() or (max_short < 60 and first[is_long].min() >= 1)
        if (second % 1 > 0).any() or (may_be_minutes and 24 < max_short < 60):
            return "m:ss"
        if not is_long.any():
            return "a:bb"
        if not may_be_minutes or first[is_long].max() > 9:
            return "h:mm"
        if cells.name in self.overrides:
            return "m:ss"
        examples = cells.list_examples(is_short, 2) + cells.list_examples(is_long, 1)
        raise Refusal(
            f"has {format_examples(examples)} in the column {cells.name}, where two fields could "
            f"be m:ss or h:mm: set {format_type_option(cells.name, 'duration', 'time')}"
        )

    def _infer_date_notation(self, cells: Cells) -> Notation:
        """Infer `last_year`: two-digit years form one interval, which ends at their largest gap."""
        years = np.unique(cells.two_digit_years[~np.isnan(cells.two_digit_years)]).astype(int)
        if "last_year" in self.options.model_fields_set or not len(years):
            return Notation(last_year=self.options.last_year)
        gaps = np.diff(years, append=years[0] + 100)
        latest, gap = int(years[gaps.argmax()]), int(gaps.max())
        half_span = (100 - gap) // 2
        middle = (latest - half_span - MIN_MIDDLE_YEAR) % 100 + MIN_MIDDLE_YEAR
        notation = Notation(last_year=middle + half_span + gap // 2)
        column = Column(name=cells.name, type="date", notation=notation)
        if gap < MIN_YEAR_GAP and self._get_parsed_fraction(column) >= MIN_PARSED_FRACTION:
            examples = cells.quote_values(cells.two_digit_years >= 0)
            raise Refusal(
                f"has {examples} in the column {cells.name}, whose two-digit years have an "
                "ambiguous century: set data.last_year to the latest year that can occur"
            )
        return notation

    def resolve_notation(self, column: Column) -> Column:
        """Return `column` with its decimal mark, its day-month order or its spelling rule set.

        The column's own values take precedence, then the user's option, then the other columns.
        """
        if column.type == "category" and not column.notation.is_exact:
            return self._resolve_spellings(column)
        if column.type not in AMBIGUITIES:
            return column
        field = AMBIGUITIES[column.type].field
        choice = self.reader.find_required_choice(column)
        if choice is None:
            choice = getattr(self.options, field)
        if choice is None:
            choice = self._choose_from_file(column, field)
        notation = column.notation.model_copy(update={field: choice})
        return column.model_copy(update={"notation": notation})

    @cached_property
    def _file_notation(self) -> dict[str, Any]:
        """The value of each ambiguous field on which all columns that determine it agree."""
        votes: dict[str, set[Any]] = {"decimal": set(), "day_first": set()}
        for name in self.reader.frame.columns:
            cells = self.reader.get_cells(name)
            if cells.is_number or cells.is_date or self.overrides.get(name) in UNUSED_TYPES:
                continue
            number, date = Column(name=name, type="number"), Column(name=name, type="date")
            votes["decimal"] |= {self.reader.find_required_choice(number)} - {None}
            if self._get_parsed_fraction(number) < 1:
                votes["day_first"] |= {self.reader.find_required_choice(date)} - {None}
        return {field: choices.pop() for field, choices in votes.items() if len(choices) == 1}

    def _choose_from_file(self, column: Column, field: str) -> Any:
        """Return the value of `field` that the rest of the file implies, or None."""
        choice, cells = self._file_notation.get(field), self.reader.get_cells(column.name)
        is_ambiguous = self.reader.find_ambiguous_values(column)
        if field == "day_first" and choice is None and cells.distinct_count > 3:
            for day_first, days in self.reader.parse_alternatives(column).items():
                if set(get_calendar_part(days[~np.isnan(days)], "day")) == {1}:  # monthly data
                    return day_first
        if field != "decimal" or choice == "," or not is_ambiguous.any():
            return choice
        is_european = self.reader.frame.attrs.get("delimiter") == ";"
        if cells.texts[is_ambiguous].str.contains(",").any():
            is_undetermined = choice is None or is_european
        else:  # 1.440 probably means 1440 if it is money, or if the column also has 960
            is_money = is_symbol(column.notation.unit) and column.notation.unit != "%"
            has_hundreds = (abs(cells.quantities.magnitudes["."][~is_ambiguous]) >= 100).any()
            is_undetermined = is_money or has_hundreds or (is_european and choice is None)
        if is_undetermined:
            raise self.reader.build_ambiguity_error(column)
        return "."

    def find_spelling_variants(self, name: str) -> tuple[list[list[str]], list[list[str]]]:
        """Group the spellings in a column that `fold_text` maps to the same key.

        Returns:
            The groups that spell one word, and the groups that may be distinct codes.
        """
        cells = self.reader.get_cells(name)
        by_key = defaultdict[str, dict[str, None]](dict)  # the values are ordered sets
        if len(set(cells.keys)) < len(cells.keys):
            for text, key in zip(cells.texts, cells.keys, strict=True):
                by_key[key][normalize_text(text)] = None
        words, codes = list[list[str]](), list[list[str]]()
        for key, spellings in by_key.items():
            if key and len(spellings) > 1:
                (words if _is_one_word(key, list(spellings)) else codes).append(list(spellings))
        return words, codes

    def _resolve_spellings(self, column: Column) -> Column:
        """Set `is_exact` if any spelling variants may be codes. Otherwise note that they merge."""
        words, codes = self.find_spelling_variants(column.name)
        if codes:
            evidence = f"{column.evidence}; {' and '.join(codes[0][:3])} are distinct"
            notation = Notation(is_exact=True)
            return column.model_copy(update={"notation": notation, "evidence": evidence})
        if words:
            spellings = " and ".join(map(repr, words[0][:3]))
            self.reader.notes.append(f"{spellings} are one value of {column.name}")
        return column


def _is_one_word(key: str, spellings: list[str]) -> bool:
    """Return True for London/LONDON and Yes/yes, and False for m/M, AaBb/aaBB and 038/38."""
    stems = {spelling.removesuffix(".") for spelling in spellings}
    if len(stems) == 1 or key in BOOLEANS or stems <= {key, f"{key}.0"}:
        return True
    standard_cases = {key, key.upper(), key.title(), key.capitalize()}
    return sum(map(str.isalpha, key)) > 2 and len(stems - standard_cases) <= 1 < len(set(key))
