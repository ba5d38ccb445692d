"""Common file variants parse to the same values as a clean CSV, or raise a specific error."""

import csv
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reglab import Refusal, table
from reglab.data.schema import Notation
from reglab.data.splits import split_source
from reglab.data.tables.cells import Cells
from reglab.data.tables.external import read_table_inputs


def format_csv(frame, **options):
    return frame.to_csv(index=False, lineterminator="\n", **options)


def make_date_writer(date_format):
    return lambda frame: format_csv(
        frame.assign(joined=pd.to_datetime(frame.joined).dt.strftime(date_format))
    )


def make_income_writer(pattern, separators="", **options):
    def write(frame):
        cells = frame.income.map(pattern.format, na_action="ignore")
        cells = cells.str.translate(str.maketrans(",.", separators or ",."))
        return format_csv(frame.assign(income=cells), **options)

    return write


EUROPEAN = {"sep": ";", "decimal": ","}
WRITERS = {
    "semicolons": lambda frame: format_csv(frame, sep=";"),
    "tabs": lambda frame: format_csv(frame, sep="\t"),
    "bars": lambda frame: format_csv(frame, sep="|"),
    "all quoted": lambda frame: format_csv(frame, quoting=csv.QUOTE_ALL),
    "decimal commas": lambda frame: format_csv(frame, **EUROPEAN),
    "thousands commas": make_income_writer("{:,.2f}"),
    "thousands points": make_income_writer("{:,.2f}", ".,", **EUROPEAN),
    "thousands spaces": make_income_writer("{:,.2f}", "\u00a0,", **EUROPEAN),
    "dollars": make_income_writer("${:,.2f}"),
    "exponents": make_income_writer("{:.8e}"),
    "whole numbers with a point": lambda frame: format_csv(frame.astype({"age": float})),
    "a title": lambda frame: "Customers\n\nExported: today\n" + format_csv(frame),
    "a padded title": lambda frame: "Customers,,,,,,,\n,,,,,,,\n" + format_csv(frame),
    "groups above the header": lambda frame: "Who,,,What,,,,\n" + format_csv(frame),
    "a hint for Excel": lambda frame: "sep=;\n" + format_csv(frame, sep=";"),
    "empty rows": lambda frame: (
        format_csv(frame).replace("\nC00", "\n\n  \n,,,,,,,\nC00") + "\n,,,\n"
    ),
    "a total": lambda frame: format_csv(frame) + "Total,,,19000,1e7,,3e5,\n",
    "a note below": lambda frame: format_csv(frame) + "\nSource: our records\n",
    "trailing separators": lambda frame: format_csv(frame).replace("\n", ",\n"),
    "spaces": lambda frame: format_csv(frame).replace(",", " , "),
    "capitals": lambda frame: format_csv(frame).upper(),
    "yes and no": lambda frame: format_csv(frame.replace({"true": "Yes", "false": "No"})),
    "separate accents": lambda frame: unicodedata.normalize("NFD", format_csv(frame)),
    "Windows": lambda frame: format_csv(frame).replace("\n", "\r\n").encode("cp1252"),
    "old Mac line ends": lambda frame: format_csv(frame).replace("\n", "\r"),
    "a byte-order mark": lambda frame: format_csv(frame).encode("utf-8-sig"),
    "UTF-16": lambda frame: format_csv(frame, sep="\t").encode("utf-16"),
    "an index": lambda frame: frame.to_csv(),
    "other order": lambda frame: format_csv(frame.iloc[:, ::-1]),
    **{
        f"missing as {token}": lambda frame, token=token: format_csv(frame, na_rep=token)
        for token in ("NA", "?", "null", "#N/A")
    },
    **{
        f"dates as {date_format}": make_date_writer(date_format)
        for date_format in (
            "%d/%m/%Y",
            "%m/%d/%Y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d %b %Y",
            "%m/%d/%y",
            "%d-%b-%y",
            "%B %d, %Y",
        )
    },
}


def write_file(directory, content, name="table.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def compute_network_inputs(source):
    import torch

    from reglab.data.preprocessing import Normalize

    splits = split_source(source, 0, normalize="robust")
    return Normalize.from_encoder(splits.encoder)(
        torch.from_numpy(splits.train.x)
    ).numpy(), splits.train.y


def assert_same_inputs(file, clean_csv, target="churn"):
    source, reference = table(file, target), table(clean_csv, "churn")
    for actual, expected in zip(
        compute_network_inputs(source), compute_network_inputs(reference), strict=True
    ):
        assert np.array_equal(actual, expected)


@pytest.mark.filterwarnings("ignore:ignored in")
@pytest.mark.parametrize("variant", WRITERS)
def test_csv_variant_matches_clean_csv(customers, clean_csv, tmp_path, variant):
    file, schema = (
        write_file(tmp_path, WRITERS[variant](customers)),
        table(clean_csv, "churn").schema,
    )
    assert_same_inputs(file, clean_csv)
    (x, ids, _), (expected, *_) = (
        read_table_inputs(schema, file),
        read_table_inputs(schema, clean_csv),
    )
    assert np.array_equal(x, expected, equal_nan=True)
    assert list(ids.values()) == [list(customers.customer)]


def test_spreadsheet_parquet_and_headerless_files_match_clean_csv(customers, clean_csv, tmp_path):
    typed = customers.assign(
        joined=pd.to_datetime(customers.joined), member=customers.member == "true"
    )
    with pd.ExcelWriter(tmp_path / "book.XLSX", engine="openpyxl") as workbook:
        pd.DataFrame({"About": ["these are our customers"]}).to_excel(workbook, sheet_name="notes")
        typed.to_excel(workbook, sheet_name="data", index=False, startrow=2, startcol=1)
    typed.astype({"city": "category", "age": "Int64"}).to_parquet(tmp_path / "table.parquet")
    assert_same_inputs(tmp_path / "book.XLSX", clean_csv)
    assert_same_inputs(tmp_path / "table.parquet", clean_csv)
    assert_same_inputs(
        headerless := write_file(tmp_path, format_csv(customers, header=False)),
        clean_csv,
        target=-1,
    )
    assert_same_inputs(clean_csv, clean_csv, target=-1)

    schema = table(headerless, -1).schema
    unlabeled = write_file(tmp_path, format_csv(customers.iloc[:1, :-1], header=False), "new.csv")
    assert np.array_equal(
        read_table_inputs(schema, unlabeled)[0], read_table_inputs(schema, headerless)[0][:1]
    )


def test_parsed_values_equal_written_values(customers, clean_csv):
    source = table(clean_csv, "spend", drop=["churn"])
    features = {(f.column, f.part): index for index, f in enumerate(source.schema.features)}
    x, joined = source.train.x, pd.to_datetime(customers.joined)

    def decode_categories(*name):
        categories = source.schema.features[features[name]].categories
        return [categories[int(code)] for code in x[:, features[name]]]

    assert np.array_equal(x[:, features["income", ""]], customers.income, equal_nan=True)
    assert np.array_equal(x[:, features["member", ""]], customers.member == "true")
    assert np.array_equal(x[:, features["joined", ""]], (joined - pd.Timestamp(0)).dt.days)
    assert decode_categories("city", "") == list(customers.city.fillna(""))
    assert decode_categories("joined", "day_of_week") == list(joined.dt.day_of_week.astype(str))
    assert np.array_equal(source.train.y[:, 0], customers.spend)


@given(st.floats(-1e9, 1e9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_round_trip_with_any_separators(number, separators):
    text = f"{number:,.3f}".translate(str.maketrans(",.", separators))
    assert Cells(pd.Series([text])).parse_as("number", Notation(decimal=separators[1]))[0] == float(
        f"{number:.3f}"
    )


def test_unusable_columns_rows_and_cells_are_excluded_and_reported(customers, tmp_path):
    generator, n = np.random.default_rng(0), len(customers)
    frame = customers.assign(
        row=np.arange(n),
        order_id=generator.permutation(10**6)[:n],
        store_id=generator.integers(5, size=n),
        country="CH",
        empty=None,
        remark=[f"called on day {day} and asked about it" for day in range(n)],
        children=generator.choice(["0", "1", "2", "3+"], n, p=[0.5, 0.25, 0.2, 0.05]),
        age=["about 40", *customers.age[1:]],
        churn=["", "?", *customers.churn[2:]],
    ).astype({"age": object})
    frame.loc[9, "age"] = "forty"
    file = write_file(tmp_path, format_csv(frame))
    source = table(file, "churn")
    assert source.left_out == (
        "customer, order_id (an ID)",
        "row (a row counter)",
        "country (constant)",
        "empty (empty)",
        "remark (free text)",
        "2 rows without a target (if '?' is a class, set 'data.columns={churn:category}')",
        "1 cell of age with no number, such as 'forty'",
    )
    kinds = {feature.column: feature.kind for feature in source.schema.features if not feature.part}
    assert (kinds["store_id"], kinds["children"], kinds["age"]) == (
        "number",
        "category",
        "number",
    )

    overridden = table(file, "churn", drop="City", categorical=[3], numeric=["row"]).schema.features
    kinds = {feature.column: feature.kind for feature in overridden}
    assert ("city" in kinds, kinds["age"], kinds["row"]) == (False, "category", "number")


def test_class_named_none_is_not_missing(customers, tmp_path):
    file = write_file(tmp_path, format_csv(customers.replace({"no": "None"})))
    assert (table(file, "churn").classes, len(table(file, "churn").train.y)) == (
        ("None", "yes"),
        400,
    )


def test_categorical_override_is_case_sensitive(customers, tmp_path):
    file = write_file(tmp_path, format_csv(customers.assign(city=["AA", "Aa", "aa", "AA"] * 100)))
    assert table(file, "churn", categorical="city").schema.features[0].categories == [
        "AA",
        "Aa",
        "aa",
    ]


def test_ambiguous_notation_requires_an_option_that_the_schema_stores(customers, tmp_path):
    ambiguous = customers.assign(
        joined=["01/02/2024", "03/04/2024"] * 200, income=["1,250", "2,500"] * 200
    )
    file = write_file(tmp_path, format_csv(ambiguous.drop(columns="spend")))
    with pytest.raises(Refusal, match=r"'03/04/2024' in the column joined.*data\.day_first"):
        table(file, "churn", decimal="point")
    with pytest.raises(Refusal, match=r"'2,500' in the column income.*data\.decimal"):
        table(file, "churn", day_first=True)
    source = table(file, "churn", day_first=True, decimal="comma")
    x = read_table_inputs(source.schema, file)[0]
    names = [feature.column for feature in source.schema.features]
    assert x[0, names.index("income")] == 1.25
    assert x[0, names.index("joined")] == np.datetime64("2024-02-01").astype(int)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,churn\n", {}, "no rows of data"),
        (None, {"target": None}, "needs data.target=COLUMN, from customer, city, joined"),
        (None, {"target": "chrun"}, r"did you mean churn\?\). Its columns are customer, city"),
        (None, {"target": 8}, "no column 8"),
        (None, {"target": "joined"}, "has dates in joined"),
        (None, {"target": "customer"}, "400 different values"),
        (None, {"drop": ["ages"]}, "no column 'ages' for data.drop"),
        (None, {"task": "regression", "target": "city"}, "must contain numbers"),
        ("a,b,churn\n1,2,x\n1,2,3,y\n4,5,x\n6,7,y\n", {}, "more than 3 cells in row 3"),
        ("a,churn\n1,x\n1,y\n", {}, r"no feature column. Excluded: a \(constant\)"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4, {}, "is not text"),
        (",".join(map(str, range(5001))) + "\n", {"header": False}, "5,001 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_table_or_option_is_rejected(clean_csv, tmp_path, content, options, message):
    file = clean_csv if content is None else write_file(tmp_path, content)
    with pytest.raises(Refusal, match=message):
        table(file, **{"target": "churn"} | options)


def test_encoder_is_independent_of_held_out_rows(customers, clean_csv, tmp_path):
    before = split_source(table(clean_csv, "churn"), 0, normalize="robust")
    held_out_rows = np.r_[before.val_origin.rows, before.test_origin.rows]
    changed = customers.copy()
    changed.loc[held_out_rows, ["city", "income"]] = ["Atlantis", 1e9]
    changed.loc[held_out_rows[:5], "age"] = np.nan
    after = split_source(
        table(write_file(tmp_path, format_csv(changed)), "churn"), 0, normalize="robust"
    )
    descriptive = {"table": {"columns": {"__all__": {"evidence", "missing_fraction"}}}}
    assert after.encoder.model_dump(exclude=descriptive) == before.encoder.model_dump(
        exclude=descriptive
    )
    assert np.array_equal(after.train.x, before.train.x, equal_nan=True)


def test_test_set_follows_test_file_group_and_time_options(customers, clean_csv, tmp_path):
    test_frame = customers[300:].assign(churn=customers.churn[300:].str.upper() + ".").iloc[:, ::-1]
    train_file, test_file = (
        write_file(tmp_path, format_csv(customers[:300])),
        write_file(tmp_path, format_csv(test_frame), "b.csv"),
    )
    assert np.array_equal(
        table(train_file, "churn", test=test_file).test.y, customers.churn[300:] == "yes"
    )

    by_age = split_source(table(clean_csv, "churn", group="age"), 0)
    assert "age" not in [feature.column for feature in by_age.encoder.table.features]
    ages = [set(customers.age[origin.rows]) for origin in (by_age.val_origin, by_age.test_origin)]
    assert ages[0].isdisjoint(ages[1])
    latest = split_source(table(clean_csv, "churn", time="joined"), 0).test_origin.rows
    assert customers.joined[latest].min() > customers.joined.drop(latest).max()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["($8.50)", "$1,200.00"], [-8.5, 1200]),
        (["1:30", "13:00:36"], [1.5, 13.01]),
        (["5%"], [0.05]),
    ],
)
def test_spreadsheet_number_formats_are_parsed(cells, values):
    assert Cells(pd.Series(cells)).parse_as("number", Notation(clock="h:mm")) == pytest.approx(
        values
    )


def test_numeric_columns_are_not_rescaled_or_typed_as_ids(tmp_path):
    n = np.arange(60)
    frame = pd.DataFrame(
        {
            "year": 1900 + n,
            "pain_index": n % 50,
            "weight": 1 + (2 * n + 101) / 1000,
            "tags": np.where(n % 2, "1,2", "2,3"),
            "zip": np.where(n % 2, "02134", "60601"),
            "y": np.array(["1", "1,000", "NA"])[n % 3],
        }
    ).round(3)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    for file, decimal in (
        (tmp_path / "a.xlsx", None),
        (write_file(tmp_path, format_csv(frame)), "point"),
    ):
        source = table(file, "y", drop="tags", categorical="y", decimal=decimal)
        assert sorted(source.classes) == ["1", "1,000", "NA"]
        assert source.train.x[:, :3] == pytest.approx(frame.iloc[:, :3].to_numpy())
    assert not np.isnan(
        read_table_inputs(source.schema, pd.read_csv(file).set_index("year"))[0]
    ).any()


def test_single_column_file_is_not_split_on_spaces(customers, tmp_path):
    schema = table(write_file(tmp_path, format_csv(customers[["city", "churn"]])), "churn").schema
    x, *_ = read_table_inputs(schema, write_file(tmp_path, "city\nNew York\nSão Paulo\n"))
    assert [schema.features[0].categories[int(code)] for code in x[:, 0]] == [
        "New York",
        "São Paulo",
    ]


def test_minus_is_a_class_if_plus_occurs(customers, tmp_path):
    signs = np.resize(["+", "-", "-", "?"], len(customers))
    source = table(write_file(tmp_path, format_csv(customers.assign(churn=signs))), "churn")
    assert source.classes == ("+", "-")
    assert [source.classes[y] for y in source.train.y] == list(signs[signs != "?"])


def test_n_and_f_are_categories_and_parenthesized_percentages_are_negative(tmp_path):
    rows = "".join(
        f"{'NF'[n % 2]},{['(5%)', '7%', '2%'][n % 3]},{'ab'[n > 9]}\n" for n in range(30)
    )
    source = table(write_file(tmp_path, f"range,growth,y\n{rows}"), "y")
    assert source.train.x[:3].tolist() == [[0, -0.05], [1, 0.07], [0, 0.02]]
