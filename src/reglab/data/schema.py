"""A table's columns, features and input layout, as models that are stored in checkpoints."""

from collections import Counter
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from reglab.data.limits import MAX_CATEGORIES, MAX_INPUTS
from reglab.errors import Refusal

FeatureKind = Literal["number", "boolean", "date", "category"]
ColumnType = FeatureKind | Literal["id", "text", "empty", "constant", "drop"]
FEATURE_TYPES = get_args(FeatureKind)
MIN_CATEGORY_COUNT = 3  # a category with fewer training samples is treated as unseen
MIN_BINS, MAX_BINS = 8, 48  # per numeric feature
TOTAL_BINS = 2048  # divided among the numeric features of a wide table


class Feature(BaseModel):
    """One column of the feature matrix.

    Attributes:
        column: Name of the table column that it is read from.
        kind: How its values are encoded; see `TableReader.build_matrix`.
        part: For a calendar feature of a date column: `month`, `day_of_week` or `hour`.
        categories: The levels of a categorical feature. `""` is the level of missing values.
    """

    column: str
    kind: FeatureKind
    part: str = ""
    categories: list[str] = []


class Notation(BaseModel):
    """How the values of a column are written.

    Attributes:
        decimal: The decimal mark, or None if neither the values nor an option determine it.
        unit: The unit or currency that numbers may carry.
        has_bounds: Whether a bound such as `<0.5` is parsed as its value.
        missing_word: The single non-numeric word that marks a missing number, such as `ND`.
        clock: The format of durations and times, which are converted to hours. `a:bb` is parsed
            as `h:mm`, although no value confirms that interpretation.
        day_first: Whether the day precedes the month in a date, or None if undetermined.
        last_year: The latest year that a two-digit year can denote.
        is_exact: Whether categories are case-sensitive, with `NA` as an ordinary level.
    """

    decimal: str | None = None
    unit: str = ""
    has_bounds: bool = False
    missing_word: str = ""
    clock: Literal["h:mm", "m:ss", "h:mm:ss", "a:bb"] | None = None
    day_first: bool | None = None
    last_year: int = 2068
    is_exact: bool = False


class Column(BaseModel):
    """One column of the training table. `evidence` tells the user why it has its `type`."""

    name: str
    type: ColumnType
    role: Literal["feature", "target", "group", "time", "unused"] = "unused"
    notation: Notation = Notation()
    evidence: str = ""
    missing_fraction: float = 0

    def describe_notation(self) -> str:
        """Describe the non-default parts of the notation, as `reglab inspect` shows them."""
        notation = self.notation
        is_applicable: dict[str, object] = {}
        if self.type == "number":
            is_applicable = {
                "decimal comma": notation.decimal == ",",
                f"in {notation.unit}": notation.unit,
                f"{notation.clock}, in hours": notation.clock,
                "bounds such as <5 as their value": notation.has_bounds,
                f"{notation.missing_word!r} is missing": notation.missing_word,
            }
        elif self.type == "date":
            last_year = notation.last_year
            is_applicable = {
                "day first": notation.day_first,
                "month first": notation.day_first is False,
                f"two-digit years up to {last_year}": last_year != Notation().last_year,
            }
        is_applicable["exact spelling"] = notation.is_exact
        return "; ".join(phrase for phrase, condition in is_applicable.items() if condition)


class Schema(BaseModel):
    """The structure inferred from the training table, which later tables are read with.

    Attributes:
        columns: Every column of the file, in file order.
        features: The columns of the feature matrix, in order.
        targets: Names of the target columns.
        ids: Names of the columns that `reglab predict` copies to its output.
        has_header: Whether the file has a header row. Otherwise columns are matched by index.
        missing: Additional tokens that denote a missing value (`data.missing`).
        encoding: The value of `data.encoding`, if it was set.
        delimiter: The delimiter of a text file.
    """

    columns: list[Column]
    features: list[Feature]
    targets: list[str]
    ids: list[str]
    has_header: bool
    missing: list[str] = []
    encoding: str | None = None
    delimiter: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_2(cls, content: Any) -> Any:
        """Convert a format 2 schema, which stored column names and one notation for all columns."""
        if "notation" not in content:
            return content
        used: dict[str, dict[str, str]] = {}
        for feature in content["features"]:
            column_type = "date" if feature["part"] else feature["kind"]
            used[feature["column"]] = {"type": column_type, "role": "feature"}
        used |= {name: {"type": "number", "role": "target"} for name in content["targets"]}
        defaults = {"type": "drop", "notation": content["notation"] | {"clock": "h:mm"}}
        columns = [defaults | {"name": name} | used.get(name, {}) for name in content["columns"]]
        return content | {"columns": columns}

    def find_role_column(self, role: str) -> str | None:
        """Return the name of the first column with `role`, or None."""
        return next((column.name for column in self.columns if column.role == role), None)

    def tabulate_columns(self) -> list[dict[str, str]]:
        """Return one row of display text per column, for `reglab inspect` and the report."""
        return [
            {
                "column": column.name,
                "type": column.type,
                "role": column.role,
                "missing": f"{column.missing_fraction:.1%}" if column.missing_fraction else "",
                "notation": column.describe_notation(),
                "evidence": column.evidence,
            }
            for column in self.columns
        ]

    def fit_categories(self, x: NDArray[Any]) -> Self:
        """Return a copy with only the categories that are frequent in `x`, most frequent first."""
        features = []
        for feature, values in zip(self.features, x.T, strict=True):
            if feature.kind == "category":
                values = values[~np.isnan(values)]
                codes, first_rows, counts = np.unique(values, return_index=True, return_counts=True)
                order = np.lexsort([first_rows, -counts])[:MAX_CATEGORIES]
                min_count = min(MIN_CATEGORY_COUNT, int(counts.max(initial=0)))
                frequent_codes = codes[order][counts[order] >= min_count]
                categories = [feature.categories[int(code)] for code in frequent_codes]
                feature = feature.model_copy(update={"categories": categories})
            features.append(feature)
        return self.model_copy(update={"features": features})

    def recode_categories(self, x: NDArray[Any], source: "Schema") -> None:
        """Convert the category codes in `x`, in place, from those of `source` to this schema's."""
        for index, (new, old) in enumerate(zip(self.features, source.features, strict=True)):
            if new.kind == "category":
                codes = {category: code for code, category in enumerate(new.categories)}
                lookup = np.array([*(codes.get(name, np.nan) for name in old.categories), np.nan])
                x[:, index] = lookup[np.nan_to_num(x[:, index], nan=-1).astype(np.intp)]

    def describe_features(self) -> str:
        """Count the features by kind, as in `3 numbers, 2 categories`."""
        counts = Counter(feature.kind for feature in self.features if not feature.part)
        phrases = []
        for kind, count in sorted(counts.items(), reverse=True):
            plural = "categories" if kind == "category" else f"{kind}s"
            phrases.append(f"{count} {kind if count == 1 else plural}")
        return ", ".join(phrases)


class Layout(BaseModel):
    """The feature indices that a network's inputs are built from, in the order of these fields.

    Each list is ordered by the features' values, so the order of a file's columns has no effect.

    Attributes:
        numbers: Numeric features with more than two distinct values.
        switches: Numeric features with exactly two.
        flagged: Numeric features that get a missing-value indicator.
        categorical: One-hot features. A rare or unseen category is all zeros.
        sizes: The one-hot width of each feature in `categorical`.
        edges: The bin edges of each feature in `numbers`, after scaling.
    """

    numbers: list[int]
    switches: list[int]
    flagged: list[int]
    categorical: list[int]
    sizes: list[int]
    edges: list[list[float]] = []

    @classmethod
    def fit(cls, x: NDArray[Any], schema: Schema | None) -> Self:
        """Classify the columns of the training matrix `x`. Without `schema`, all are numeric."""
        layout = cls(numbers=[], switches=[], flagged=[], categorical=[], sizes=[])
        for index in np.lexsort(np.nan_to_num(x[:100], nan=-np.inf)).tolist():
            if schema and schema.features[index].kind == "category":
                if size := len(schema.features[index].categories):
                    layout.categorical.append(index)
                    layout.sizes.append(size)
                continue
            values = x[:, index][~np.isnan(x[:, index])]
            if 0 < len(values) < len(x):
                layout.flagged.append(index)
            if len(values) and values.min() < values.max():
                is_binary = not ((values > values.min()) & (values < values.max())).any()
                (layout.switches if is_binary else layout.numbers).append(index)
        if not layout.width:
            raise Refusal("no feature varies among the training samples")
        if layout.width > MAX_INPUTS:
            raise Refusal(
                f"the columns encode to {layout.width:,} inputs, with one per category, and the "
                f"limit is {MAX_INPUTS:,}: remove columns with data.drop"
            )
        return layout

    @property
    def width(self) -> int:
        """The number of network inputs."""
        return len(self.numbers) + len(self.switches) + len(self.flagged) + sum(self.sizes)


def compute_bin_edges(values: NDArray[Any], numeric_count: int) -> list[float]:
    """Return weighted quantiles of one feature, as the edges of its piecewise-linear bins.

    Each distinct value is weighted by the square root of its count, so a spike at 0 uses few bins.

    Args:
        values: The feature's training values. NaN is ignored.
        numeric_count: The number of numeric features, which share `TOTAL_BINS`.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    bin_count = min(max(TOTAL_BINS // numeric_count, MIN_BINS), MAX_BINS)
    weights = np.sqrt(counts).cumsum()
    indices = np.searchsorted(weights, np.linspace(0, weights[-1], bin_count + 1))
    return list(distinct[indices.clip(max=len(weights) - 1)].tolist())
