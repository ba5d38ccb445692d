"""The advice from a final comparison whose scores are known."""

from types import SimpleNamespace

import pytest

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import RunRecord
from reglab.search.advising.candidates import Candidate, SearchSpace
from reglab.search.advising.findings import Findings
from reglab.storage.directories import Result, RunDirectory

BASELINE = Candidate(0.1, 4)
COMBINATION = BASELINE.add_option("l2", "0.01").add_option("mixup", "0.3")


@pytest.mark.parametrize(
    ("test_scores", "expected"),
    [
        (
            [0.9, 0.901, 0.902],
            "Use l2=0.01 mixup=0.3. Its gain against the baseline is +10.10",
        ),
        ([0.7, 0.83, 0.9], "Best guess: l2=0.01 mixup=0.3. Its gain against the baseline, +1.00"),
        ([0.7, 0.701, 0.702], "does not confirm it"),
    ],
)
def test_advice_is_chosen_on_validation_whatever_the_test_shows(tmp_path, test_scores, expected):
    space = SearchSpace([])
    candidates = [BASELINE, COMBINATION, *map(COMBINATION.drop_option, ("l2", "mixup"))]
    runs = {}
    for candidate in candidates:
        for seed, score in enumerate(test_scores):
            scores = (0.9, score) if candidate == COMBINATION else (0.8, 0.8)
            config = space.build_config(candidate, seed).to_dict() | {"monitor": "val/acc"}
            metrics = dict(zip(("val/acc", "test/acc"), scores, strict=True))
            result = Result(status="finished", config=config, metrics=metrics)
            runs[candidate, seed] = RunRecord.from_result(RunDirectory(tmp_path), result)
    comparison = Comparison(list(runs.values()), {}, is_search=True)
    settings = {c: s for c in candidates for s in comparison.ranked if s.runs[0] is runs[c, 0]}
    advisor = SimpleNamespace(
        evaluator=SimpleNamespace(space=space),
        baseline=BASELINE,
        shortlist={"l2": "0.01", "ema": "0.9"},
        screened=["l2", "ema", "l1"],
        unscreened=["sam"],
        errors={},
    )
    findings = Findings(advisor, comparison, settings, COMBINATION)

    assert findings.advice == COMBINATION
    assert expected in findings.format_headline()
    assert [row[:2] for row in findings.tabulate_methods()] == [
        ("l2=0.01", "advised"),
        ("mixup=0.3", "advised"),
        ("ema=0.9", "promising alone"),
        ("l1", "no gain alone, or less than others"),
        ("sam", "no time to try it"),
    ]
