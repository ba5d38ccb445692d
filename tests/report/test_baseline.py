import pytest

from reglab.analysis.baseline import has_option_values
from reglab.errors import Refusal
from reglab.report.build import write_report
from reglab.report.report_data import ReportOptions
from reglab.storage.directories import Manifest

OPTIONS = {
    "l2": 0.0001,
    "lr": 1000.0,
    "dropout": [0.2, 0.5],
    "hidden": [],
    "patience": None,
    "batch_norm": True,
    "augment": "crop+hflip",
    "penalty": "none",
    "data.label_noise": 0.0,
}


@pytest.mark.parametrize(
    "baseline",
    [
        {},
        {"l2": "1e-4", "lr": "1e+3"},
        {"lr": 1000},
        {"dropout": "[.2, .5]"},
        {"dropout": [0.2, 0.5], "hidden": "[]"},
        {"patience": "~", "batch_norm": "True"},
        {"patience": None, "penalty": "none"},
        {"augment": ["crop", "hflip"], "penalty": []},
        {"augment": "crop+hflip"},
        {"data": {"label_noise": 0}},
    ],
)
def test_equivalent_notations_match(baseline):
    assert has_option_values(OPTIONS, baseline)


@pytest.mark.parametrize(
    "baseline",
    [
        {"l2": 0},
        {"l2": 1e-4, "lr": 1},
        {"dropout": 0.2},
        {"augment": ["hflip", "crop"]},
        {"patience": 0},
        {"l3": None},
        {"data": {"label_noise": 1}},
    ],
)
def test_other_values_do_not_match(baseline):
    assert not has_option_values(OPTIONS, baseline)


@pytest.mark.parametrize(
    ("weakest", "others"),
    [
        ({"l2": 0.0}, [{"l2": 1e-4}]),
        ({"dropout": 0.2}, [{"dropout": 0.5}, {"dropout": [0.2, 0.5]}]),
        ({"max_norm": 0.0}, [{"max_norm": 1.0}, {"max_norm": 4.0}]),
        ({"max_norm": 4.0}, [{"max_norm": 1.0}]),
        ({"patience": None}, [{"patience": 20}]),
        ({"patience": 20}, [{"patience": 2}]),
        ({"select": "last"}, [{"select": "best"}]),
        ({"augment": {}}, [{"augment": {"crop": {"padding": 2}}}]),
        ({"lr": 0.01}, [{"lr": 0.1}]),
        ({"lr": 0.9}, [{"lr": 0.1, "mixup": 0.1}]),
        ({"l1": 0.5}, [{"l2": 0.1, "mixup": 0.1}]),
    ],
)
def test_default_baseline_is_least_regularized(study, weakest, others):
    expected = study.run(0.7, **weakest)
    for options in others:
        study.run(0.8, **options)
    assert study.compare().baseline.runs[0].directory == expected


def test_partial_baseline_selects_least_regularized_match(study):
    for dropout in (0.0, 0.5):
        for l2 in (0.1, 0.01):
            study.run(dropout=dropout, l2=l2)
    comparison = study.compare(dropout=0.5)
    assert comparison.get_label(comparison.baseline) == "dropout=0.5 l2=0.01"


def test_requested_baseline_overrides_manifest(study):
    for l2 in (0.0, 0.1, 0.2):
        study.run(l2=l2)
    Manifest(baseline={"l2": 0.1}).to_directory(study.out)
    assert write_report([study.out], study.out).comparisons[0].baseline.options["l2"] == 0.1
    report = write_report([study.out], study.out, ReportOptions({"l2": 0.2}))
    assert report.comparisons[0].baseline.options["l2"] == 0.2


def test_unmatched_manifest_baseline_warns(study):
    study.run(l2=0.1)
    Manifest(baseline={"l2": 0.2}).to_directory(study.out)
    assert "l2=0.2 matches no run" in write_report([study.out], study.out).warnings[0]


@pytest.mark.parametrize(
    ("baseline", "message"),
    [({"dropuot": 0}, "did you mean dropout"), ({"l2": 3}, "l2 takes the values 0, 0.1")],
)
def test_unmatched_requested_baseline_raises(study, baseline, message):
    study.run(l2=0.0)
    study.run(l2=0.1)
    with pytest.raises(Refusal, match=message):
        write_report([study.out], study.out, ReportOptions(baseline))
