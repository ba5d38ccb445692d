"""Comparison of settings in one condition: ranked on validation, then tested against a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from reglab.analysis import records, statistics
from reglab.analysis.baseline import (
    get_regularization_key,
    get_strength,
    has_option_values,
    is_regularizer,
)
from reglab.analysis.records import RunRecord, Setting, find_varying_keys, format_options
from reglab.analysis.statistics import ALPHA, Difference, Estimate
from reglab.storage import options
from reglab.storage.options import Options


class Comparison:
    """The ranking of the settings that share a condition, and their differences from a baseline.

    A *measure* is a metric without its split: `acc` is the measure of `val/acc`.

    Args:
        runs: The runs of one condition, which implies one test set.
        baseline: Option values that the baseline must have. Of the settings that match, or of all
            if none does, the least regularised one is chosen.
        condition: The options that distinguish this condition from the others in a report.
        is_search: The settings are the finalists of a search, so they form no grid.

    Attributes:
        title: `condition` as overrides.
        varying_keys: The options that differ between the settings.
        baseline: The overall baseline. `get_baseline` returns that of a given setting.
        monitors: The distinct values of the `monitor` option.
        losses_differ: The runs have different loss functions, whose values are not comparable.
        measure: The measure that ranks and tests, as `val_metric` and `test_metric`.
        sign: 1 if a higher value of `measure` is better, otherwise -1.
        epoch_selection_differs: The settings select their best epoch from different numbers of
            epochs, which biases `val_metric` in favour of those with more.
        ranking_metric: `val_metric`, or its cross-fitted version if it has that bias.
        ranked: All settings, best first.
        best: The first of `ranked`.
        references: The reference models on the splits of `best`, by name.
    """

    def __init__(
        self,
        runs: Sequence[RunRecord],
        baseline: Mapping[str, Any],
        condition: Options | None = None,
        is_search: bool = False,
    ) -> None:
        self.runs, self.condition, self.is_search = runs, condition or {}, is_search
        self.title = format_options(self.condition, self.condition)
        settings = records.group_by_setting(runs)
        keys = self.varying_keys = find_varying_keys(settings)
        settings.sort(key=lambda setting: get_regularization_key(setting.options, keys))
        candidates = [s for s in settings if has_option_values(s.options, baseline)] or settings
        candidates = candidates if baseline else _put_center_first(candidates, keys)
        self.baseline = candidates[0]
        self._baselines = self._match_baselines(settings, candidates, baseline)

        self.monitors = {run.options.get("monitor") for run in runs}
        self.losses_differ = any(key.partition(".")[0] in options.LOSS_OPTIONS for key in keys)
        self.measure = self._select_measure()
        self.val_metric, self.test_metric = f"val/{self.measure}", f"test/{self.measure}"
        directions = {k: v for run in runs for k, v in run.result.higher_is_better.items()}
        self.sign = 1 if directions.get(self.measure) else -1

        epoch_options_vary = not options.EPOCH_SELECTION_OPTIONS.isdisjoint(keys)
        selects_best = any(setting.options.get("select") == "best" for setting in settings)
        self.epoch_selection_differs = epoch_options_vary and selects_best
        self.ranking_metric = self._select_ranking_metric()
        self.ranked = self._rank_settings(settings)
        self.best = self.ranked[0]
        self.references = records.build_reference_settings(self.best.runs)
        self._differences: dict[tuple[Setting, Setting, str], Difference | None] = {}

    def _match_baselines(
        self, settings: list[Setting], candidates: list[Setting], baseline: Mapping[str, Any]
    ) -> dict[Setting, Setting]:
        """Map each setting to the first of `candidates` that differs from it only in regularisers.

        The options that `baseline` names may differ too. A candidate that matches only itself is
        omitted, so that it is compared with the overall baseline.
        """
        prefixes = tuple(f"{key}." for key in baseline)
        keys = [key for key in self.varying_keys if not is_regularizer(key)]
        keys = [key for key in keys if not f"{key}.".startswith(prefixes)]
        first = {format_options(s.options, keys): s for s in reversed(candidates)}
        matches = {s: first.get(format_options(s.options, keys), self.baseline) for s in settings}
        used = {match for setting, match in matches.items() if match is not setting}
        return {setting: match for setting, match in matches.items() if match in used}

    def _select_measure(self) -> str:
        """Return the monitored measure, or else one that is comparable across all runs."""
        monitored = sorted(str(monitor).removeprefix("val/") for monitor in self.monitors)
        if len(monitored) == 1 and not (monitored == ["loss"] and self.losses_differ):
            return monitored[0]
        finished = [run.metrics for run in self.runs if run.metrics]
        candidates = ["acc", "rmse" if self.losses_differ else "loss"]
        return next((m for m in candidates if all(f"val/{m}" in run for run in finished)), "loss")

    def _select_ranking_metric(self) -> str:
        crossfit = options.get_crossfit_name(self.val_metric)
        is_recorded = all(crossfit in r.metrics for r in self.runs if self.val_metric in r.metrics)
        return crossfit if self.epoch_selection_differs and is_recorded else self.val_metric

    def _rank_settings(self, settings: list[Setting]) -> list[Setting]:
        scores = [setting.get_scores(self.ranking_metric) for setting in settings]
        signed = [{seed: self.sign * s.value for seed, s in by_seed.items()} for by_seed in scores]
        diverged_counts = [setting.count_runs("diverged") for setting in settings]
        return [settings[index] for index in statistics.rank_on_validation(signed, diverged_counts)]

    def get_baseline(self, setting: Setting) -> Setting:
        """Return the baseline that shares the other options of `setting`, or else the overall one.

        A reference model has the baseline of the best setting.
        """
        is_reference = setting in self.references.values()
        return self._baselines.get(self.best if is_reference else setting, self.baseline)

    def is_baseline(self, setting: Setting) -> bool:
        """Return whether `setting` is its own baseline."""
        return self.get_baseline(setting) is setting

    @cached_property
    def baselines(self) -> list[Setting]:
        """All baselines, best first."""
        return list(filter(self.is_baseline, self.ranked))

    @property
    def best_run(self) -> RunRecord | None:
        """The run of the best setting with the best validation score."""
        return self.find_best_run(self.best)

    def find_best_run(self, setting: Setting) -> RunRecord | None:
        """Return the run of `setting` with the best validation score."""
        runs = [run for run in setting.finished if self.val_metric in run.metrics]
        return max(runs, key=lambda run: self.sign * run.metrics[self.val_metric], default=None)

    @cached_property
    def measures(self) -> list[str]:
        """All validation and test measures: `measure`, then accuracy and loss, then the rest."""
        metrics = [metric.partition("/") for run in self.runs for metric in run.metrics]
        measures = {measure for split, _, measure in metrics if split in ("val", "test")}
        return sorted(measures, key=lambda m: (m != self.measure, m not in ("acc", "loss"), m))

    @property
    def requested_measures(self) -> list[str]:
        """The measures that the options `metrics` and `monitor` name."""
        requested = {name for run in self.runs for name in run.result.config["metrics"]}
        return [name for name in self.measures if name in requested]

    @cached_property
    def extra_tests(self) -> list[str]:
        """The splits that `shift` and `data.extra_tests` add, such as `test_noise`."""
        metrics = (metric.partition("/") for run in self.runs for metric in run.metrics)
        splits = (split for split, _, measure in metrics if measure == self.measure)
        return [split for split in dict.fromkeys(splits) if split.startswith("test_")]

    def get_difference(
        self, setting: Setting, other: Setting | None = None, split: str = "test"
    ) -> Difference | None:
        """Return the score of `setting` on `split` minus that of `other`, by default its baseline.

        The result is None if they are the same setting, or share no seed.
        """
        other, metric = other or self.get_baseline(setting), f"{split}/{self.measure}"
        if (setting, other, split) not in self._differences and setting is not other:
            scores = setting.get_scores(metric), other.get_scores(metric)
            self._differences[setting, other, split] = statistics.compute_paired_difference(*scores)
        return self._differences.get((setting, other, split))

    def to_gain(self, difference: Estimate) -> Estimate:
        """Return `difference` with the sign that makes an improvement positive."""
        return replace(difference, mean=self.sign * difference.mean)

    def compute_gap(self, setting: Setting) -> Estimate | None:
        """Return the generalisation gap: how much worse the test score is than the training one."""
        train, test = (setting.get_scores(f"{split}/{self.measure}") for split in ("train", "test"))
        gaps = statistics.subtract_scores(*((train, test) if self.sign > 0 else (test, train)))
        scores = [replace(gap, influence=test[seed].influence) for seed, gap in gaps.items()]
        return statistics.compute_estimate(scores)

    @cached_property
    def sampling_unit(self) -> str:
        """The jackknife's unit: `sample`, `group` or `period`. Empty if any run lacks one."""
        runs = [run for run in self.runs if self.test_metric in run.metrics]
        has_influence = all(run.get_score(self.test_metric).influence for run in runs)
        return runs[0].jackknife.unit if runs and runs[0].jackknife and has_influence else ""

    @cached_property
    def data_changed(self) -> bool:
        """Whether runs with the same seed and data options have different data fingerprints."""
        keys = [key for key in self.varying_keys if key.startswith("data.")]
        runs = [run for run in self.runs if run.metrics and run.result.data_fingerprint]
        groups = records.group_runs(runs, lambda r: f"{r.seed} {format_options(r.options, keys)}")
        return any(len({r.result.data_fingerprint for r in group}) > 1 for group in groups.values())

    @cached_property
    def p_holm(self) -> dict[Setting, float]:
        """The Holm-corrected p value of each setting's difference from its baseline, best first.

        The correction covers all settings, not only the best, because a run's validation and test
        errors are correlated. A setting with a diverged run is not tested, as its other runs are
        a biased sample. No setting is tested if `data_changed`.
        """
        p_values = {}
        for setting in [] if self.data_changed else self.ranked:
            difference = self.get_difference(setting)
            if difference and difference.p is not None and not setting.count_runs("diverged"):
                p_values[setting] = difference.p
        corrected = statistics.apply_holm_correction(list(p_values.values()))
        return dict(zip(p_values, corrected, strict=True))

    def classify_effect(self, setting: Setting) -> str:
        """Return `better` or `worse` if the difference from the baseline is significant, or ""."""
        difference = self.get_difference(setting)
        if not difference or self.p_holm.get(setting, 1) >= ALPHA:
            return ""
        return "better" if self.sign * difference.mean > 0 else "worse"

    @property
    def winner(self) -> Setting | None:
        """The best setting, if it is significantly better than its baseline on test."""
        return self.best if self.classify_effect(self.best) == "better" else None

    @property
    def top_unbeaten_setting(self) -> Setting | None:
        """The highest-ranked setting that the best one does not beat significantly on test.

        Any of the other settings could have ranked first, so the level is Bonferroni-corrected.
        """
        others = [setting for setting in self.ranked[1:] if setting.is_stable]
        for other in others:
            lead = self.get_difference(self.best, other)
            if not lead or lead.p is None:
                return other
            if self.sign * lead.mean <= 0 or lead.p * len(others) >= ALPHA:
                return other
        return None

    @cached_property
    def by_option(self) -> dict[str, list[Setting]]:
        """The ranked settings of each option in a leaderboard; empty for any other sweep.

        A leaderboard varies three or more options, one at a time. Choosing a component, such as a
        penalty, and setting one of its arguments counts as one change.
        """
        groups: dict[str, list[Setting]] = {}
        for setting in self.ranked:
            keys = drop_implied_keys(setting.find_differing_keys(self.baseline, self.varying_keys))
            if len(keys) > 1:
                return {}
            if keys:
                groups.setdefault(keys[0], []).append(setting)
        return groups if len(groups) >= 3 else {}

    @property
    def table_settings(self) -> list[Setting]:
        """The rows of the main table: all settings, or in a leaderboard each option's best."""
        selected = {*self.baselines, *(settings[0] for settings in self.by_option.values())}
        return [setting for setting in self.ranked if setting in selected or not self.by_option]

    def get_top_settings(self, max_count: int) -> list[Setting]:
        """Return the first `max_count` of `table_settings`, including the best one's baseline."""
        top, baseline = self.table_settings[:max_count], self.get_baseline(self.best)
        return top if baseline in top else [*top[:-1], baseline]

    @property
    def has_relative_labels(self) -> bool:
        """Whether a label has only the options that differ from the baseline's, as many vary."""
        return bool(self.by_option) or (self.is_search and len(self.varying_keys) > 3)

    def get_label(self, setting: Setting) -> str:
        """Return the options that identify `setting`, such as `dropout=0.2`."""
        if setting in self.references.values():
            return f"{setting.options['model']} (reference)"
        keys = self.varying_keys
        if self.has_relative_labels:
            keys = setting.find_differing_keys(self.baseline, keys)
        fallback = "baseline" if setting is self.baseline else "defaults"
        return format_options(setting.options, keys) or fallback


def _put_center_first(settings: list[Setting], keys: Sequence[str]) -> list[Setting]:
    """If none of the sorted `settings` is unregularised, prefer the one that all others vary.

    Methods that are tried one at a time differ in one regulariser from a common setting. That is
    their baseline, even if it has a default such as dropout, and one of the others has less.
    """
    keys = list(filter(is_regularizer, keys))
    if not any(get_strength(key, settings[0].options.get(key)) for key in keys):
        return settings

    def is_center(center: Setting) -> bool:
        changes = (setting.find_differing_keys(center, keys) for setting in settings)
        return all(len(drop_implied_keys(changed)) <= 1 for changed in changes)

    if not (center := next(filter(is_center, settings), None)):
        return settings
    return sorted(settings, key=lambda setting: bool(setting.find_differing_keys(center, keys)))


def drop_implied_keys(keys: Sequence[str]) -> list[str]:
    """Drop a config group whose argument is among `keys`: the two are one change."""
    return [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
