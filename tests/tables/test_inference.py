"""Types and notations are inferred correctly, or the error names the option to set."""

import csv
import shlex
import uuid
from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reglab import Refusal, table
from reglab.config.compose import compose_configs
from reglab.config.overrides import normalize_override
from reglab.data.loading import load_source
from reglab.data.schema import Notation
from reglab.data.tables.cells import Cells
from reglab.data.tables.external import read_table_inputs

from harness import run_cli

ROW_COUNT = 300
GENERATOR = np.random.default_rng(0)
A, B = GENERATOR.normal(size=(2, ROW_COUNT)).round(4)
SITE = GENERATOR.choice(["north", "south", "east"], ROW_COUNT)
BASE = pd.DataFrame({"a": A, "b": B, "site": SITE, "label": np.where(A > 0, "high", "low")})
AMOUNT = np.exp(A).round(2)
SECONDS = (3600 + 300 * A).round().astype(int)
DATES = pd.Series(pd.Timestamp("1975-01-01") + pd.to_timedelta((2500 * A).round(), "D"))
DAYS = (DATES - pd.Timestamp(0)).dt.days
LEVEL = np.digitize(A, [-0.5, 0.5])


@pytest.fixture
def write_table(tmp_path):
    def write_table(frame, name="table.csv", **options):
        if isinstance(frame, str):
            (tmp_path / name).write_text(frame, "utf-8")
        else:
            frame.to_csv(tmp_path / name, **{"index": False} | options)
        return tmp_path / name

    return write_table


def load_with_overrides(file, target, *overrides):
    """Load a table through the config, with `overrides` as given on the command line."""
    arguments = ["data=table", f"data.root={file}", f"data.target={target}", *overrides]
    (config,) = compose_configs([list(map(normalize_override, arguments))])
    return load_source(config.to_dict()["data"] | {"compatibility": None}, 0)


def get_suggested_option(refusal, prefix):
    words = shlex.split(str(refusal.value).rpartition("set ")[2].replace(";", " "))
    return next(word for word in words if word.startswith(prefix))


def assert_equals_base(source):
    assert source.classes == ("high", "low")
    np.testing.assert_allclose(source.train.x[:, :2], np.c_[A, B], rtol=1e-7)
    assert np.array_equal(source.train.y, A <= 0)
    assert [len(feature.categories) for feature in source.schema.features] == [0, 0, 3]


def format_stopwatch(seconds):
    hours, remainder = divmod(seconds, 3600)
    return (
        f"{hours}:{remainder // 60:02}:{remainder % 60:02}"
        if hours
        else f"{remainder // 60}:{remainder % 60:02}"
    )


QUANTITIES = {
    "bounds": (np.where(AMOUNT < 0.5, "<0.5", AMOUNT), AMOUNT.clip(min=0.5)),
    "top-coded": (np.where(AMOUNT > 2, "2+", AMOUNT), AMOUNT.clip(max=2)),
    "a word": (np.where(AMOUNT < 0.7, "ND", AMOUNT), np.where(AMOUNT < 0.7, np.nan, AMOUNT)),
    "a unit": ([f"{x} kg" for x in AMOUNT], AMOUNT),
    "square metres": ([f"{x}m²" for x in AMOUNT], AMOUNT),
    "a currency code": ([f"CHF {x}" for x in AMOUNT], AMOUNT),
    "trailing minus": ([f"{abs(x)}{'-' * (x < 0)}" for x in A.tolist()], A),
    "lakhs": ([f"{x // 100},{x % 100:02},456" for x in SECONDS], 1000 * SECONDS + 456),
    "laps": ([f"{x // 600}:{x % 600 / 10:04.1f}" for x in SECONDS], SECONDS / 36_000),
    "races": (list(map(format_stopwatch, SECONDS)), SECONDS / 3600),
    "timedeltas": ([str(pd.Timedelta(seconds=30 * x)) for x in SECONDS], SECONDS / 120),
    "Stata dates": (DATES.dt.strftime("%d%b%Y").str.lower(), DAYS),
    "two-digit years": (DATES.dt.strftime("%d/%m/%y"), DAYS),
}


@pytest.mark.parametrize("name", QUANTITIES)
def test_formatted_quantity_is_read_in_training_and_prediction(write_table, name):
    cells, expected = QUANTITIES[name]
    frame = BASE.assign(a=cells)
    source = table(write_table(frame), "label")
    np.testing.assert_allclose(source.train.x[:, 0], expected)
    for row in np.argsort(A)[[0, ROW_COUNT // 2, -1]]:
        new = write_table(frame.iloc[[row]], "new.csv")
        np.testing.assert_allclose(read_table_inputs(source.schema, new).x[0, 0], expected[row])


@given(st.integers(0, 10**9), st.sampled_from(["{} kg", "{}%", "${}", "{} €", "({})", "{}-"]))
def test_affixes_keep_the_magnitude(cents, pattern):
    cells = Cells(pd.Series([pattern.format(f"{cents / 100:,.2f}")]))
    factor = {"{}%": 0.01, "({})": -1, "{}-": -1}.get(pattern, 1)
    assert cells.quantities.magnitudes["."][0] == pytest.approx(factor * cents / 100)
    assert np.isnan(cells.parse_as("number", Notation())[0]) == ("kg" in pattern)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{x} kg" if x > 1 else f"{x * 1000:.0f} g" for x in AMOUNT], "a single unit"),
        ([f"{x}k" if x > 1 else f"{x * 1000:.0f}" for x in AMOUNT], "a single unit"),
        ([f"{x // 60} min {x % 60} s" for x in SECONDS], "a single unit"),
        (np.where(A > 0, "1:05:00", [f"{x % 20}:30" for x in SECONDS]), "a:duration"),
        ([f"{x * 700:,.0f} €".replace(",", ".") for x in AMOUNT], "data.decimal"),
        ([f"15/03/{n % 100:02}" for n in range(ROW_COUNT)], "data.last_year"),
        (A.argsort().argsort(), "a:id"),
    ],
    ids=["units", "multiplier", "minutes", "clock", "thousands", "century", "rank"],
)
def test_ambiguous_feature_error_names_its_override(write_table, cells, message):
    with pytest.raises(Refusal, match=f"has '.+' in the column a.*{message}"):
        table(write_table(BASE.assign(a=cells)[["a", "site", "label"]]), "label")


def test_changed_unit_or_clock_format_is_rejected_in_prediction(write_table):
    for cells, new in (
        (QUANTITIES["a unit"][0], "5 lb"),
        ([f"{x % 9}:30" for x in SECONDS], "1:02:10"),
    ):
        schema = table(write_table(BASE.assign(a=cells)), "label").schema
        with pytest.raises(Refusal, match=f"has '{new}' in the column a"):
            read_table_inputs(schema, write_table(BASE[:1].assign(a=new), "new.csv"))


@pytest.mark.parametrize("name", ["NO", "number", "yearID"])
def test_column_name_alone_does_not_change_the_type(write_table, name):
    values = (A * 25 + 100).round().astype(int)
    source = table(write_table(pd.DataFrame({name: values, "b": B, "y": values / 2 + B})), "y")
    assert np.array_equal(source.train.x[:, 0], values)
    assert source.groups is None


def test_named_integers_with_unrelated_targets_are_codes(write_table):
    stores = GENERATOR.integers(8, size=ROW_COUNT)
    frame = pd.DataFrame({"store_id": stores, "y": np.array([5, 0, 7, 1, 1, 8, 0, 4])[stores] + B})
    assert table(write_table(frame), "y").schema.features[0].kind == "category"


@pytest.mark.parametrize("header", ["", "Unnamed: 0", "rownames"])
def test_row_names_are_not_a_feature(write_table, header):
    names = np.where(A > 0, 0, 5000) + GENERATOR.permutation(5000)[:ROW_COUNT]
    assert_equals_base(
        table(write_table(BASE.set_axis(names), index=True, index_label=header), "label")
    )


def test_spelling_variants_merge_for_words_but_not_for_codes(write_table):
    codes, words = ["aa", "Aa", "AA"], ["London", "LONDON", "Paris"]
    frame = BASE.assign(a=np.array(codes)[LEVEL], b=np.array(words)[LEVEL])
    source = table(write_table(frame), "label")
    genotype, city, _ = source.schema.features
    assert (sorted(genotype.categories), len(city.categories)) == (sorted(codes), 2)
    assert "are one value of b" in source.notes[0]
    labels = np.array(["Yes", "yes", "no"])[LEVEL]
    assert len(table(write_table(BASE.assign(label=labels)), "label").classes) == 2


@pytest.mark.parametrize(
    "labels",
    [
        ["m", "M", "W"],
        ["038", "38", "V58"],
        ["250.0", "250.00", "V58"],
        ["None", "1", "2"],
        ["NA", "EU", "APAC"],
    ],
    ids=str,
)
def test_ambiguous_classes_are_rejected_and_suggested_option_preserves_them(write_table, labels):
    file = write_table(
        BASE.assign(label=np.array(labels)[LEVEL]).rename(columns={"label": "my (class)"})
    )
    with pytest.raises(Refusal, match=r"in .*the target my") as refusal:
        table(file, "my (class)")
    source = load_with_overrides(file, "my (class)", get_suggested_option(refusal, "data.columns"))
    assert (len(source.classes), len(source.train.y)) == (3, ROW_COUNT)
    assert len(set(zip(LEVEL, source.train.y, strict=True))) == 3


def test_data_missing_adds_missing_value_tokens(write_table):
    frame = BASE.assign(label=np.array(["NA", "EU", "APAC"])[LEVEL], b=np.where(B > 1, -999, B))
    source = load_with_overrides(write_table(frame), "label", "data.missing=[NA,-999]")
    assert source.classes == ("APAC", "EU")
    assert np.array_equal(np.isnan(source.train.x[:, 1]), (B > 1)[LEVEL > 0])
    assert np.array_equal(source.row_numbers, np.flatnonzero(LEVEL > 0))


def test_unused_column_does_not_change_the_notation(write_table):
    schema = table(write_table(BASE, sep=";", decimal=","), "label").schema
    new = write_table("a;b;site;version\n1,234;5;east;2.1\n", "new.csv")
    assert read_table_inputs(schema, new).x[0, 0] == 1.234


def test_prediction_warns_of_empty_column_and_preserves_row_numbers(write_table):
    schema = table(write_table(BASE), "label").schema
    with pytest.warns(UserWarning, match="has no value in the column a$"):
        inputs = read_table_inputs(
            schema, write_table("a,b,site\n,1,east\n,,\n\n,2,east\n", "new.csv")
        )
    assert inputs.row_numbers == [0, 3]


HEADER, _, ROWS = BASE.to_csv(index=False, lineterminator="\n").partition("\n")
ARFF = "% comment\n@relation r\n@attribute a real\n@ATTRIBUTE 'b' real\n@attribute site{x}\n"
FILES = {
    "survey.csv": f'{HEADER}\nQ1,Q2,Q3,Q4\n"{{""Id"":1}}",x2,x3,x4\n{ROWS}',
    "units.csv": f"{HEADER}\nkg,m/s,,\n{ROWS}",
    "no_units.csv": f"{HEADER}\n-,-,,-\n{ROWS}",
    "one_unit.csv": f"{HEADER}\nkg,,,\n{ROWS}",
    "repeated.csv": "".join(BASE[n : n + 100].to_csv(index=False) for n in (0, 100, 200)),
    "escaped.csv": BASE.replace("north", 'pipe 3", steel').to_csv(
        index=False, doublequote=False, escapechar="\\", quoting=csv.QUOTE_NONNUMERIC
    ),
    "single_quotes.csv": BASE.replace("north", "north, upper").to_csv(index=False, quotechar="'"),
    "apostrophes.csv": BASE.replace({"north": "'t Zand", "east": "O'Hare"}).to_csv(index=False),
    "row_names.txt": BASE.rename(str).to_csv(
        sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC
    ),
    "weka.arff": ARFF + "@attribute label {a}\n\n@data\n" + ROWS.replace("east", "'far, east'"),
}


@pytest.mark.parametrize("name", FILES)
def test_text_file_variant_matches_base_table(write_table, name):
    assert_equals_base(table(write_table(FILES[name], name), "label"))


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_file_matches_base_table(write_table, suffix):
    assert_equals_base(table(write_table(BASE, f"table.csv.{suffix}"), "label"))


def test_parquet_directory_with_arrow_and_binary_types(tmp_path):
    keys = [uuid.uuid5(uuid.NAMESPACE_OID, str(row)).bytes for row in range(ROW_COUNT)]
    frame = BASE.assign(day=DATES).convert_dtypes(dtype_backend="pyarrow").assign(key=keys)
    (parts := tmp_path / "parts.parquet").mkdir()
    (parts / "_SUCCESS").touch()
    for start in (0, 150):
        frame[start : start + 150].to_parquet(parts / f"part-{start}.parquet", index=False)
    assert_equals_base(table(parts, "label", drop="day"))
    assert np.array_equal(table(parts, "label").train.x[:, 3], DAYS)


def test_row_containing_target_name_as_a_value_is_not_the_header(write_table):
    file = write_table(BASE.assign(label=["ham"] * 40 + ["spam", "ham"] * 130))
    with pytest.raises(Refusal, match=r"no column 'spam'.* a, b, site, label"):
        table(file, "spam")


@pytest.mark.parametrize(
    ("encoding", "word"), [("gbk", "合格"), ("cp1251", "да"), ("cp932", "東京")]
)
def test_unknown_encoding_requires_an_option_that_the_schema_stores(write_table, encoding, word):
    file = write_table(BASE.replace("high", word), encoding=encoding)
    with pytest.raises(Refusal, match=r"data\.encoding"):
        table(file, "label")
    source = table(file, "label", encoding=encoding)
    assert word in source.classes
    assert np.array_equal(read_table_inputs(source.schema, file).x, source.train.x)


def test_invalid_utf_8_error_gives_the_line_number(write_table):
    file = write_table(BASE.replace("high", "Köln"))
    file.write_bytes(file.read_bytes() + b"0.1,0.2,s\xfcd,low\n")
    with pytest.raises(Refusal, match=rf"line {ROW_COUNT + 2}.*data\.encoding"):
        table(file, "label")


def test_workbook_merged_cells_and_durations_are_parsed(tmp_path):
    frame = BASE.sort_values("site")
    frame.set_index(["site", "a"]).to_excel(tmp_path / "merged.xlsx")
    source = table(tmp_path / "merged.xlsx", "label")
    sites = np.array(source.schema.features[0].categories)[source.train.x[:, 0].astype(int)]
    assert list(sites) == list(frame.site)

    workbook = openpyxl.Workbook()
    workbook.active.append(["time", "label"])
    for minutes, label in zip(SECONDS.tolist(), BASE.label, strict=True):
        workbook.active.append([timedelta(minutes=minutes), label])
    workbook.save(tmp_path / "durations.xlsx")
    assert table(tmp_path / "durations.xlsx", "label").train.x[:, 0] == pytest.approx(SECONDS / 60)


def test_hidden_sheet_is_skipped_and_several_sheets_require_an_option(tmp_path):
    def write_workbook(sheets, hidden=None):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, index=False)
            if hidden:
                writer.book[hidden].sheet_state, writer.book.active = "hidden", 1
        return tmp_path / "book.xlsx"

    sheets = {"2023": BASE[:60], "2024": BASE}
    source = table(write_workbook(sheets, hidden="2023"), "label")
    assert_equals_base(source)
    assert "'2024'" in source.notes[0]
    with pytest.raises(Refusal, match=r"sheets 2023, 2024.*data\.sheet"):
        table(file := write_workbook(sheets), "label")
    assert_equals_base(load_with_overrides(file, "label", "data.sheet=2024"))

    file = write_workbook({"new": BASE[:5].drop(columns="label"), "history": BASE})
    with pytest.warns(UserWarning, match="the sheets after 'new': history"):
        assert len(read_table_inputs(source.schema, file).x) == 5
    assert len(read_table_inputs(source.schema, file, sheet="history").x) == ROW_COUNT


def test_inspect_prints_the_schema_and_the_report_repeats_it(write_table, tmp_path):
    frame = BASE.assign(
        a=QUANTITIES["a unit"][0],
        b=BASE.b.mask(BASE.index < 30),
        name=[f"N{n}" for n in BASE.index],
    )
    options = ["data=table", f"data.root={write_table(frame)}", "data.target=label"]
    options.append("data.columns={site:drop}")
    process = run_cli("inspect", *options, cwd=tmp_path)
    lines = {line.split()[0]: line.split() for line in process.stdout.splitlines() if line}
    assert lines["a"][1:5] == ["number", "feature", "in", "kg"]
    assert (lines["b"][3], lines["site"][1], lines["name"][-1]) == ("10.0%", "drop", "N2")
    assert lines["samples"][1:] == ["210", "45", "45"]
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]

    assert run_cli("train", *options, "epochs=2", "out=out", cwd=tmp_path).returncode == 0
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert ("<td>in kg</td>" in page, "N2," in page) == (True, False)


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y%m%d",
        "%Y%m%dT%H%M%S",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %I:%M %p",
        "%m/%Y",
        "%m/%d/%Y",
        "%d/%m/%Y",
    ],
)
def test_monthly_dates_are_parsed_in_each_format(write_table, date_format):
    months = pd.Series(pd.date_range("1990-01-01", periods=ROW_COUNT, freq="MS"))
    source = table(write_table(BASE.assign(a=months.dt.strftime(date_format))), "label", drop="b")
    assert np.array_equal(source.train.x[:, 0], (months - pd.Timestamp(0)).dt.days)


def test_names_that_differ_in_case_are_distinct_columns(write_table):
    source = table(
        write_table(pd.DataFrame({"x": A, "X": B, "y": A + 1, "Y": B + 1})), "Y", drop="y"
    )
    assert source.train.y[:, 0] == pytest.approx(B + 1)
    assert read_table_inputs(source.schema, write_table("X,x\n100,1\n", "new.csv")).x.tolist() == [
        [1, 100]
    ]


def test_stray_quote_is_rejected_and_multiline_cell_is_parsed(write_table):
    sites = BASE.site.mask(BASE.index == 60, '"Heroes').mask(BASE.index == 90, '12"')
    with pytest.raises(Refusal, match=r"unclosed quote before 'Heroes.*merge 31 rows"):
        table(write_table(BASE.assign(site=sites), sep="\t", quoting=csv.QUOTE_NONE), "label")
    assert_equals_base(table(write_table(BASE.replace("north", "far,\nnorth")), "label"))


@pytest.mark.parametrize(
    "target",
    [
        np.where(A > 1, "Free", AMOUNT),
        np.array(["1.1", "1.10", "1.2"])[LEVEL],
        np.where(A > 0, "54%", "59"),
    ],
    ids=["a word", "versions", "percentages"],
)
def test_ambiguous_numeric_target_is_rejected(write_table, target):
    with pytest.raises(Refusal, match=r"data\.columns=\{label:number\}"):
        table(write_table(BASE.assign(label=target)), "label")


def test_boolean_target_has_two_classes_in_any_spelling(write_table):
    labels = np.where(A > 0, np.resize(["Y", "Yes"], ROW_COUNT), np.resize(["N", "No"], ROW_COUNT))
    source = table(write_table(BASE.assign(label=labels)), "label")
    assert np.array_equal(source.train.y, A > 0)


def test_ambiguous_number_is_rejected_if_the_delimiter_changes(write_table):
    schema = table(write_table(BASE, sep=";", decimal=","), "label").schema
    with pytest.raises(Refusal, match=r"'1\.125' in the column a"):
        read_table_inputs(schema, write_table("a,b,site\n1.125,3,east\n", "new.csv"))


@pytest.mark.parametrize("target", [-1, 2003])
def test_consecutive_years_are_detected_as_a_header(write_table, target):
    frame = pd.DataFrame({2000: A, 2001: B, 2002: A * B, 2003: A + B})
    assert len(table(write_table(frame), target).train.y) == ROW_COUNT


def test_empty_first_column_keeps_its_index_without_a_header(write_table):
    schema = table(write_table(BASE[["a", "b", "label"]], header=False), -1).schema
    with pytest.warns(UserWarning, match="no value in the column"):
        x = read_table_inputs(schema, write_table(",2\n", "new.csv")).x
    assert np.array_equal(x, [[np.nan, 2]], equal_nan=True)
