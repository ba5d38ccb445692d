import numpy as np
import pytest

from reglab.analysis.conditions import build_comparisons
from reglab.analysis.records import collect_runs
from reglab.report.verdict import build_verdict

LOW = [0.70, 0.72, 0.71, 0.69]
HIGH = [0.801, 0.818, 0.812, 0.789]
NEARLY_HIGH = [0.81, 0.80, 0.80, 0.80]
TOY = {"data": {"name": "toy"}, "monitor": "val/loss"}


def test_significant_winner_is_reported_with_difference(study):
    study.setting(LOW)
    study.setting(HIGH, dropout=0.2)
    verdict = build_verdict(study.compare())
    assert verdict.headline == "dropout=0.2 beats the baseline."
    assert (
        "baseline, dropout=0, its test accuracy is higher by 10.00 ± 0.29 points" in verdict.detail
    )


def test_lower_loss_is_better(study):
    study.setting(HIGH, **TOY)
    study.setting(LOW, dropout=0.2, **TOY)
    comparison = study.compare()
    assert build_verdict(comparison).headline == "dropout=0.2 beats the baseline."
    assert "test loss is lower by 0.100 ± 0.003." in build_verdict(comparison).detail
    assert comparison.compute_gap(comparison.best).mean == pytest.approx(-0.05)


def test_test_scores_never_change_the_ranking(study):
    study.setting(LOW, HIGH)
    study.setting(HIGH, LOW, dropout=0.2)
    comparison = study.compare()
    assert comparison.best.options["dropout"] == 0.2
    assert build_verdict(comparison).headline == "No winner: validation and test disagree."


def test_insignificant_difference_has_no_winner(study):
    study.setting(NEARLY_HIGH)
    study.setting(HIGH, dropout=0.2)
    assert build_verdict(study.compare()).headline.startswith("No difference shown")


@pytest.mark.parametrize(
    ("runner_up", "claim"),
    [(NEARLY_HIGH, "not shown to beat dropout=0.5"), ([0.75, 0.77, 0.76, 0.74], "also beats")],
)
def test_lead_over_runner_up_requires_significance(study, runner_up, claim):
    study.setting(LOW)
    study.setting(HIGH, dropout=0.2)
    study.setting(runner_up, dropout=0.5)
    assert claim in build_verdict(study.compare()).detail


@pytest.mark.parametrize("seeds", [[(0, 0)], [(0, 2), (1, 3)]], ids=["one seed", "none shared"])
def test_winner_requires_two_paired_seeds(study, seeds):
    for seed, other_seed in seeds:
        study.run(0.1, seed=seed)
        study.run(0.9, seed=other_seed, dropout=0.2)
    verdict = build_verdict(study.compare())
    assert verdict.headline.startswith("No winner")
    assert verdict.recommendations[0].overrides == {"seed": "range(5)"}


def test_baseline_ranked_first_is_reported(study):
    study.setting(HIGH)
    study.setting(LOW, dropout=0.2)
    verdict = build_verdict(study.compare())
    assert verdict.headline == "No setting ranks above the baseline."
    assert "1 did worse" in verdict.detail


def test_tie_selects_less_regularized_setting(study):
    study.setting(HIGH, l2=0.1)
    study.setting(HIGH, l2=0.0)
    assert study.compare().best.options["l2"] == 0


def test_partly_diverged_setting_cannot_win(study):
    study.setting(LOW, lr=0.1)
    study.setting([*HIGH[:3], None], lr=1.0)
    comparison = study.compare()
    assert comparison.best is comparison.baseline
    assert comparison.classify_effect(comparison.ranked[1]) == ""
    assert "its scores omit those seeds" in " ".join(build_verdict(comparison).notes)


def test_no_winner_if_every_setting_has_diverged_run(study):
    study.setting([*LOW[:3], None], lr=0.1)
    study.setting([*HIGH[:3], None], lr=1.0)
    assert build_verdict(study.compare()).headline.startswith(
        "2 of 8 runs diverged. No winner: every setting"
    )


def test_baseline_without_result_is_not_replaced(study):
    study.setting([None, None])
    study.setting(LOW, l2=0.1)
    study.setting(HIGH, l2=0.2)
    assert (
        build_verdict(study.compare()).headline
        == "l2=0 diverged. No winner: the baseline has no finished run."
    )


def test_no_winner_if_data_fingerprints_differ_for_same_seed(study):
    study.setting(LOW)
    study.setting(HIGH, dropout=0.2, result={"data_fingerprint": "edited"})
    assert build_verdict(study.compare()).headline == "No winner: the data changed between runs."


def test_condition_option_that_the_baseline_names_is_compared(study):
    study.setting(LOW, data={"name": "arrays", "train_size": 10}, result={"data_fingerprint": "a"})
    study.setting(HIGH, data={"name": "arrays", "train_size": 99}, result={"data_fingerprint": "b"})
    (comparison,) = build_comparisons(collect_runs([study.out]).runs, {"data.train_size": 10})
    assert build_verdict(comparison).headline == "data.train_size=99 beats the baseline."


def test_each_test_set_gets_its_own_comparison(study):
    for data in ({"data": {"name": "arrays", "root": name}} for name in "ab"):
        study.setting(LOW, **data)
        study.setting(HIGH, l2=0.1, **data)
    study.setting(LOW, **TOY)
    comparisons = build_comparisons(collect_runs([study.out]).runs, {})
    assert [(c.title, c.varying_keys, c.test_metric) for c in comparisons] == [
        ("data=arrays data.root=a", ["l2"], "test/acc"),
        ("data=arrays data.root=b", ["l2"], "test/acc"),
        ("data=toy", [], "test/loss"),
    ]


def test_mixed_monitors_are_ranked_on_one_metric(study):
    study.setting(LOW)
    study.setting(HIGH, monitor="val/loss")
    verdict = build_verdict(study.compare())
    assert verdict.headline == "monitor=val/loss beats the baseline."
    assert "the ranking is on val/acc" in verdict.notes[0]


@pytest.mark.parametrize(
    ("key", "best", "others", "note"),
    [
        ("l2", 0.1, [0.0, 0.01], "l2=0.1 is the largest value tried: try a larger one."),
        ("l2", 0.01, [0.1], "l2=0.01 is the smallest value tried: try a smaller one."),
        ("l2", 0.01, [0.0, 0.1], None),
        ("l2", 0.0, [0.1], None),
        ("mixup", 1.0, [0.5], None),
        ("max_norm", 4.0, [0.0, 1.0], None),
        ("max_norm", 1.0, [0.0, 4.0], "max_norm=1 is the smallest value tried: try a smaller one."),
        ("patience", 9, [None, 3], None),
        ("activation", "tanh", ["relu"], None),
    ],
)
def test_grid_boundary_recommendation(study, key, best, others, note):
    study.run(0.9, select="last", **{key: best})
    for value in others:
        study.run(0.8, select="last", **{key: value})
    assert build_verdict(study.compare()).notes == ([note] if note else [])


def test_learning_rates_of_different_optimizers_form_no_grid(study):
    study.run(0.9, select="last", lr=0.003, optimizer={"name": "muon"})
    study.run(0.8, select="last", lr=0.001, optimizer={"name": "adamw"})
    assert not build_verdict(study.compare()).notes


@pytest.mark.parametrize(
    ("other", "score", "reason"),
    [(1e9, 0.1, "is orders of magnitude away"), (2.0, None, "diverged")],
)
def test_wide_grid_gap_recommends_intermediate_value(study, other, score, reason):
    study.setting([0.8], lr=0.1)
    study.setting([score], lr=other)
    (note,) = build_verdict(study.compare()).notes
    assert note.endswith(f"{reason}: try a value between it and lr=0.1.")


def add_two_by_two_grid(study, dropout_gain_at_high_lr):
    jitter = np.array([0.001, -0.002, 0.002, -0.001])
    study.setting([x - 0.3 for x in LOW], lr=0.001)
    study.setting(list(jitter + LOW - 0.3), lr=0.001, dropout=0.2)
    study.setting(LOW, lr=0.1)
    study.setting(list(jitter[::-1] + LOW + dropout_gain_at_high_lr), lr=0.1, dropout=0.2)


def test_regularizer_effect_excludes_learning_rate_effect(study):
    add_two_by_two_grid(study, 0.0005)
    comparison = study.compare()
    verdict = build_verdict(comparison)
    assert comparison.get_difference(comparison.best).mean == pytest.approx(0.0005)
    assert [s.options["lr"] for s in comparison.baselines] == [0.1, 0.001]
    assert verdict.headline == "No difference shown between the best setting and its baseline."
    assert "dropout=0.2 against dropout=0 changes the test accuracy by +0.05 ±" in verdict.notes[0]
    assert "lr=0.1 against lr=0.001 changes the test accuracy by +30.05 ±" in verdict.notes[1]
    assert verdict.notes[2].startswith("No interaction is shown between dropout and lr")
    assert "takes more" in verdict.notes[3]


def test_significant_interaction_is_reported(study):
    add_two_by_two_grid(study, 0.1)
    verdict = build_verdict(study.compare())
    assert verdict.headline == "dropout=0.2 lr=0.1 beats its baseline."
    assert "interact: the effect of dropout=0.2 differs by +10.00 ±" in verdict.notes[2]


def test_requested_baseline_is_used(study):
    add_two_by_two_grid(study, 0.1)
    complete, partial = study.compare(dropout=0, lr=0.001), study.compare(dropout=0.2)
    assert complete.get_difference(complete.best).mean == pytest.approx(0.4)
    assert "It also differs from the baseline in lr" in " ".join(build_verdict(complete).notes)
    assert [(s.options["dropout"], s.options["lr"]) for s in partial.baselines] == [
        (0.2, 0.1),
        (0.2, 0.001),
    ]


def test_regularized_baseline_adds_gain_over_unregularized_setting(study):
    study.setting([x - 0.1 for x in LOW])
    study.setting(LOW, dropout=0.5)
    study.setting(HIGH, dropout=0.2)
    note = build_verdict(study.compare(dropout=0.5)).notes[0]
    assert note.startswith("Against no regulariser (dropout=0), dropout=0.2 changes")
    assert "+20.00 ±" in note


def test_best_run_is_selected_on_validation(study):
    study.setting([0.7, 0.9], [0.99, 0.99])
    runs = study.setting([0.81, 0.82], [0.9, 0.1], dropout=0.2)
    assert build_verdict(study.compare()).run == runs[1].path


def test_best_epoch_at_end_recommends_more_epochs(study):
    study.run(result={"best_epoch": 10})
    verdict = build_verdict(study.compare())
    assert verdict.notes == ["The best epoch was the last: more epochs may do better."]
    assert verdict.recommendations[0].overrides == {"epochs": "20"}
    study.run(seed=1, result={"best_epoch": 10})
    assert "the last in 2 of 2 runs" in build_verdict(study.compare()).notes[0]


def test_leaderboard_shows_best_value_of_each_option(study):
    study.run(0.80)
    study.run(0.81, 0.99, l2=0.1)
    study.run(0.82, 0.50, l2=0.2)
    study.run(0.79, dropout=0.5)
    study.run(0.84, penalty={"mine": {"strength": 1}})
    study.run(0.83, penalty={"mine": {"strength": 2}})
    comparison = study.compare()
    assert [comparison.get_label(setting) for setting in comparison.table_settings] == [
        "penalty=mine penalty.mine.strength=1",
        "l2=0.2",
        "baseline",
        "dropout=0.5",
    ]

    study.run(0.85, l2=0.1, dropout=0.5)
    assert len(study.compare().table_settings) == 7
