"""Methods against conditions, checked against pandas and SciPy."""

import re
import shutil
import subprocess
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import reglab
from reglab.analysis.conditions import build_comparisons
from reglab.analysis.methods import MethodComparison
from reglab.analysis.records import collect_runs
from reglab.cli.report import main
from reglab.errors import Refusal
from reglab.report.build import write_report
from reglab.report.method_tables import build_overview_tables
from reglab.report.overview import build_overview_verdict
from reglab.report.report_data import ReportOptions, load_report_data
from reglab.storage.directories import Manifest

from harness import run_cli

STRENGTHS = {"dropout": (0.2, 0.5), "l2": (1e-4, 1e-2), "mixup": (0.3, 1.0)}
SEED_COUNT = 3
LOW, HIGH = [0.70, 0.72, 0.71], [0.801, 0.818, 0.812]


def add_grid(study, rng, data_names=("toy", "birds"), sizes=(100, 1000), strengths=STRENGTHS):
    """Add a baseline and each method alone. Validation and test have independent effects."""
    variants = [{}, *({key: value} for key, values in strengths.items() for value in values)]
    for name in data_names:
        for size in sizes:
            options = {"data": {"name": name, "train_size": size}}
            options["monitor"] = "val/loss" if name == "toy" else "val/acc"
            for variant in variants:
                effects = rng.normal(0.5 + np.log10(size) / 10, 0.02, (2, 1))
                val, test = (effects + rng.normal(0, 0.004, (2, SEED_COUNT))).tolist()
                study.setting(val, test, **options, **variant)


def compute_expected_table(results):
    """Select on validation, and test on paired seeds, from the rows of results.csv."""
    keys = list(STRENGTHS)
    results["method"] = (
        results[keys].gt(0).idxmax(axis=1).where(results[keys].any(axis=1), "baseline")
    )
    results["strength"] = results[keys].sum(axis=1)
    rows = []
    for (name, size), runs in results.groupby(["data", "data.train_size"]):
        measure, sign = ("loss", -1) if name == "toy" else ("acc", 1)
        baseline = runs[runs.method == "baseline"].sort_values("seed")[f"test/{measure}"]
        for method, group in runs.groupby("method"):
            strength = (sign * group.groupby("strength")[f"val/{measure}"].mean()).idxmax()
            scores = group[group.strength == strength].sort_values("seed")[f"test/{measure}"]
            row = {"data": name, "data.train_size": size, "method": method}
            if method != "baseline":
                test = stats.ttest_rel(scores, baseline)
                low, high = test.confidence_interval()
                outcome = "win" if sign * test.statistic > 0 else "loss"
                row |= {"strength": strength, "difference_mean": (low + high) / 2, "p": test.pvalue}
                row["difference_ci95"] = (high - low) / 2
                row["outcome"] = outcome if test.pvalue < 0.05 else "tie"
            rows.append(row | {"error": -sign * scores.mean()})
    expected = pd.DataFrame(rows)
    expected["rank"] = expected.groupby(["data", "data.train_size"]).error.rank()
    return expected.drop(columns="error").set_index(["data", "data.train_size", "method"])


@settings(max_examples=4)
@given(seed=st.integers(0, 2**32 - 1))
def test_table_matches_pandas_and_scipy(new_study, seed):
    study = new_study()
    add_grid(study, np.random.default_rng(seed))
    report = write_report([study.out], study.out)
    expected = compute_expected_table(pd.read_csv(study.out / "results.csv"))
    actual = pd.read_csv(study.out / "comparison.csv").set_index(expected.index.names)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_like=True, rtol=1e-6)

    table = build_overview_tables(report)[0]
    records, ranks = (dict(zip(table.header, row, strict=True)) for row in table.rows[-2:])
    for method, name in {"dropout": "Dropout", "l2": "L2", "mixup": "Mixup"}.items():
        rows = expected.xs(method, level="method")
        counts = [str((rows.outcome == outcome).sum()) for outcome in ("win", "tie", "loss")]
        half_width = stats.t.ppf(0.975, len(rows) - 1) * stats.sem(rows["rank"])
        assert records[name] == "/".join(counts)
        mean = rows["rank"].mean()
        clipped = f"({max(mean - half_width, 1):.3g}–{min(mean + half_width, 4):.3g})"
        assert ranks[name] == f"{mean:.2f} " + (
            clipped if half_width > 1.5 else f"± {half_width or 1 - 0.05**0.25:.2f}"
        )
    smallest = actual.p.idxmin()  # 4 conditions × 6 settings were tried
    assert actual.p_holm[smallest] == pytest.approx(min(24 * expected.p.min(), 1), rel=1e-6)


def test_figure_shows_gain_over_the_baseline_of_each_size(study):
    add_grid(study, np.random.default_rng(0))
    loaded = reglab.load_study(study.out)
    rows = loaded.comparison.set_index(["data", "method"]).sort_index()
    figure = loaded.figures["gain"]
    names = [text.get_text().lower() for text in figure.legends[0].texts[:-1]]
    assert [axes.get_title() for axes in figure.axes] == ["Birds", "Toy"]
    for axes, (data, scale) in zip(figure.axes, [("birds", 100), ("toy", -1)], strict=True):
        assert [label.get_text() for label in axes.get_xticklabels()] == ["100", "1000"]
        for name, (line, _, (bars,)) in zip(names, axes.containers, strict=True):
            expected = rows.loc[data, name]
            assert list(line.get_ydata()) == pytest.approx(list(scale * expected.difference_mean))
            lengths = [np.ptp(segment[:, 1]) for segment in bars.get_segments()]
            assert lengths == pytest.approx(list(2 * abs(scale) * expected.difference_ci95))


def test_sizes_are_never_ranked_against_each_other(study, capsys):
    for size, scores in ((100, HIGH), (1000, LOW), (None, LOW)):
        study.setting(scores, data={"name": "birds", "train_size": size})
    main([str(study.out)])
    text = capsys.readouterr().out
    assert re.findall(r"^(n = \d+|all samples) ", text, re.MULTILINE) == [
        "n = 100",
        "n = 1000",
        "all samples",
    ]
    assert "Scores in 3 conditions." in text
    assert "value tried" not in text
    assert [row["rank"] for row in study.read("summary.csv")] == ["1", "1", "1"]
    assert reglab.load_study(study.out).best.config["data"]["train_size"] == 100


def test_named_option_is_a_condition_and_others_are_tuned_within_each_method(study):
    for lr, baseline, dropout in ((0.1, LOW, [x + 0.05 for x in LOW]), (0.5, HIGH, LOW)):
        study.setting(baseline, lr=lr)
        study.setting(dropout, lr=lr, dropout=0.2)
    write_report([study.out], study.out)
    baseline, dropout = study.read("comparison.csv")
    assert (baseline["setting"], dropout["setting"]) == ("dropout=0 lr=0.5", "dropout=0.2 lr=0.1")
    assert float(dropout["difference_mean"]) == pytest.approx(np.mean(LOW) + 0.05 - np.mean(HIGH))

    Manifest(conditions=["lr"]).to_directory(study.out)
    write_report([study.out], study.out)
    outcomes = [(row["lr"], row["outcome"]) for row in study.read("comparison.csv")]
    assert outcomes == [("0.1", ""), ("0.1", "tie"), ("0.5", ""), ("0.5", "loss")]
    with pytest.raises(Refusal, match="did you mean dropout"):
        write_report([study.out], study.out, ReportOptions(conditions=["dropuot"]))


@pytest.mark.parametrize(
    ("variants", "expected"),
    [
        (
            [{"dropout": 0.2}, {"l2": 0.1}, {"dropout": 0.2, "l2": 0.1}],
            ["dropout", "dropout+l2", "l2"],
        ),
        ([{"penalty": {"decov": {"strength": x}}} for x in (1, 2)], ["decov"]),
        ([{"penalty": {name: {"strength": 1}}} for name in ("a", "b")], ["a", "b"]),
        (
            [{"augment": {"crop": {"padding": 1}}}, {"activation": "elu"}],
            ["crop", "activation=elu"],
        ),
        ([{"l2": 0.1, "lr": 0.03}], ["l2+lr"]),
        ([{"lr": 0.03}, {"l2": 0.1}, {"l2": 0.1, "lr": 0.03}], ["l2"]),
        ([{"l1": 0.1, "l1_proximal": x} for x in (False, True)], ["l1"]),
        (
            [{"lr": 0.1}, *({"activation": "tanh", "lr": x} for x in (0.1, 0.5))],
            ["activation=tanh"],
        ),
    ],
)
def test_method_is_the_set_of_changed_regularizers(study, variants, expected):
    for variant in [{}, *variants]:
        study.run(**variant)
    methods = load_report_data([study.out], study.out).methods
    assert sorted(methods.methods) == sorted(["baseline", *expected])


def build_main_table(study, **options):
    """Return the columns of the main table by heading, and its caption."""
    table = build_overview_tables(
        load_report_data([study.out], study.out, ReportOptions(**options))
    )[0]
    columns = zip(table.header, *table.rows, strict=True)
    return {heading: cells for heading, *cells in columns}, table.caption


def test_option_that_only_the_baseline_tried_is_a_method(study):
    for name in "ab":
        sgd = {"data": {"name": name}, "optimizer": {"name": "sgd"}}
        study.setting(LOW, **sgd)
        study.setting(LOW, **sgd, l2=1e-5)
        study.setting(HIGH, **sgd | {"optimizer": {"name": "muon"}}, lr=0.01)
    columns, caption = build_main_table(study)
    assert (columns["L2"][0][:5], columns["optimizer=muon"][0][:6]) == ("+0.00", "+10.03")
    assert "The baseline has select=best." in caption


def test_methods_tried_alone_are_compared_with_the_default_regularizers(study):
    for size in (10, 20):
        data = {"data": {"name": "birds", "train_size": size}, "select": "last"}
        default = data | {"dropout": [0.2, 0.5]}
        study.setting(LOW, **default, penalty={"decov": {"strength": 0.0}})
        study.setting(HIGH, **default, penalty={"decov": {"strength": 0.1}})
        study.setting([0.9] * 3, **data, dropout=0.1, penalty={"decov": {"strength": 0.0}})
    columns, caption = build_main_table(study)
    assert columns["Decov"][0].startswith("+10.03")
    assert "on Birds" in caption
    assert "The baseline has dropout=[0.2,0.5]." in caption
    assert "Gains are against that" in reglab.load_study(study.out).verdict.notes[0]


def test_disabling_a_regularizer_of_the_baseline_is_named_so(study):
    for name in "ab":
        study.setting(HIGH, data={"name": name})
        study.setting(LOW, data={"name": name}, dropout=0.8)
    columns, _ = build_main_table(study, baseline={"dropout": 0.8})
    assert columns["No dropout"][2:] == ["2/0/0", "1.00 (1–1.78)"]


def test_condition_with_a_diverged_baseline_has_no_gain_or_rank(study):
    for name, baseline in (("a", LOW), ("b", [0.7, 0.7, None])):
        study.setting(baseline, data={"name": name})
        study.setting(HIGH, data={"name": name}, l2=0.1)
    columns, _ = build_main_table(study)
    assert (columns["Baseline"][1], columns["L2"][1:]) == ("diverged", ["–", "1/0/0", "1.00"])


def test_value_that_always_diverged_is_replaced_in_the_next_sweep(study):
    for name, l2 in product("ab", (0.0, 0.1)):
        study.setting(LOW, data={"name": name}, l2=l2, lr=0.05)
        study.setting([None] * 3, data={"name": name}, l2=l2, lr=1e9)
    (recommendation,) = reglab.load_study(study.out).verdict.recommendations
    assert recommendation.overrides == {"lr": "0.05,0.2,0.5,2"}


def test_winners_of_one_search_per_condition_are_one_method(study):
    for name, l2 in (("a", 0.0), ("b", 0.1)):
        study.setting(LOW, data={"name": name}, lr=0.1)
        study.setting(HIGH, data={"name": name}, dropout=0.3, l2=l2)
    Manifest(searched=True).to_directory(study.out)
    assert list(build_main_table(study)[0]) == ["condition", "Baseline", "Dropout + L2"]


def test_extra_test_set_has_its_own_columns_and_selects_nothing(study, capsys):
    for name, (l2, val, noisy) in product("ab", [(0, 0.7, 0.5), (0.1, 0.8, 0.4), (1, 0.75, 0.9)]):
        for seed in range(SEED_COUNT):
            scores = {"val/acc": val, "test/acc": val, "test_noise/acc": noisy + l2 * seed / 100}
            study.run(seed=seed, l2=l2, data={"name": name}, result={"metrics": scores})
    main([str(study.out)])
    assert re.search(r"^L2 +1\.00 \(0/2/0\) +2\.00 \(0/0/2\)$", capsys.readouterr().out, re.M)
    row = pd.read_csv(study.out / "comparison.csv").iloc[1]
    test = stats.ttest_rel([0.4, 0.401, 0.402], [0.5] * SEED_COUNT)
    assert (row.strength, row["test_noise/rank"], row["test_noise/outcome"]) == (0.1, 2, "loss")
    assert row["test_noise/difference_mean"] == pytest.approx(-0.099)
    assert row["test_noise/difference_ci95"] == pytest.approx(
        np.ptp(test.confidence_interval()) / 2
    )

    main([str(study.out), "--where", "data=a", "--out", str(study.out / "a")])
    assert re.search(r"^l2=1 +\+5\.00±0\.00 +\+41\.00±2\.48$", capsys.readouterr().out, re.M)


def test_divergence_is_a_loss_and_missing_methods_limit_the_mean_rank(study):
    for name in ("a", "b", "c"):
        study.setting(LOW, data={"name": name})
        study.setting([0.9, 0.9, None] if name == "a" else HIGH, data={"name": name}, l2=0.1)
        if name != "c":
            study.setting(LOW, data={"name": name}, mixup=0.5)
    report = write_report([study.out], study.out)
    table = build_overview_tables(report)[0]
    column = {heading: cells for heading, *cells in zip(table.header, *table.rows, strict=True)}
    assert (column["L2"][0], column["L2"][3], column["Mixup"][2]) == ("diverged", "2/0/1", "–")
    ranks = {method: report.methods.get_mean_rank(method).mean for method in report.methods.methods}
    assert ranks == {"l2": (3 + 1) / 2, "mixup": (1.5 + 2.5) / 2, "baseline": (1.5 + 2.5) / 2}
    notes = reglab.load_study(study.out).verdict.notes
    assert notes[0] == "Runs diverged in: A."
    assert "only the 2 conditions" in notes[1]


def test_headline_rarely_names_a_method_without_effect(study):
    """Over 12 cells, one interval excludes 0 by chance in about half of all studies."""
    rng = np.random.default_rng(0)
    add_grid(study, rng, data_names=("a", "b"))
    template, claims, wins = collect_runs([study.out]).runs, [], []
    for _ in range(40):
        scores = rng.normal(0.8, 0.01, len(template))  # validation and test agree: the worst case
        runs = [
            replace(run, metrics={"val/acc": score, "test/acc": score})
            for run, score in zip(template, scores, strict=True)
        ]
        methods = MethodComparison(build_comparisons(runs, {}), {})
        claims.append(" beats the baseline" in build_overview_verdict(methods).headline)
        wins.append(any(methods.count_outcomes(method)["win"] for method in methods.methods))
    assert sum(claims) <= 4 < sum(wins)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize(("data_count", "method_count"), [(2, 3), (1, 6), (4, 6)])
def test_latex_compiles_and_fits_page_width(study, capsys, tmp_path, data_count, method_count):
    names = ["toy", "a_long_name_of_a_data_set", "50%&", "b"][:data_count]
    keys = ["dropout", "l2", "mixup", "l1", "max_norm", "input_gradient"][:method_count]
    add_grid(study, np.random.default_rng(0), names, strengths=dict.fromkeys(keys, (0.5,)))
    main([str(study.out), "--format=latex"])
    text = capsys.readouterr().out
    assert re.findall(r"\\label\{(.*)\}", text) == ["tab:comparison", "tab:strengths"]
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{text}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert (process.returncode, "Overfull" in process.stdout) == (0, False), process.stdout


def test_where_writes_one_condition_outside_the_study(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_grid(study, np.random.default_rng(0))
    page = write_report([study.out], study.out).page_path.read_text("utf-8")
    assert page.count("<figure") == 1
    command = re.findall(r">reglab report ([^<]*--where[^<]*)</pre>", page)[-1]
    main(command.split())
    rows = pd.read_csv(tmp_path / "outputs/report/comparison.csv")
    assert set(zip(rows["data"], rows["data.train_size"], strict=True)) == {("toy", 1000)}
    assert (study.out / "report.html").read_text("utf-8") == page
    with pytest.raises(Refusal, match="data takes the values birds, toy"):
        main([str(study.out), "--where", "data=fish"])


def test_real_study_has_intervals_that_match_the_stored_predictions(tmp_path):
    """With d the per-sample difference, the sampling variance is that of d's mean over seeds."""
    options = ["data=digits,breast_cancer", "data.train_size=60", "seed=0,1,2", "epochs=20"]
    options += [
        "dropout=0",
        "input_dropout=0",
        "mixup=0",
        "weight_decay=0",
        "input_noise=1",
        "logger=none",
        "references=false",
    ]
    process = run_cli("train", "experiment=benchmark", *options, f"out={tmp_path}")
    assert process.returncode == 0, process.stderr
    results = pd.read_csv(tmp_path / "results.csv").sort_values("seed")
    for row in pd.read_csv(tmp_path / "comparison.csv").query("method != 'baseline'").itertuples():
        runs = results[results.data == row.data]
        baseline, method = (
            np.array([read_correctness(path) for path in runs[runs.input_noise == x].folder])
            for x in (0, 1)
        )
        differences = method - baseline  # (seeds, samples)
        covariance = np.cov(differences)
        shared = covariance[np.triu_indices(3, 1)].mean() / differences.shape[1]
        seed_term = stats.t.ppf(0.975, 2) * stats.sem(differences.mean(1))
        assert row.difference_mean == pytest.approx(differences.mean(), abs=1e-6)
        assert row.difference_ci95_full == pytest.approx(
            np.sqrt(seed_term**2 + 4 * shared), rel=0.25
        )


def read_correctness(run_directory):
    with np.load(f"{run_directory}/predictions.npz") as stored:
        return (stored["predicted"] == stored["targets"]).astype(float)
