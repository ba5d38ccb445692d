"""Grouping runs into conditions: the problems within which settings are ranked.

Scores from two conditions, such as two data sets or two training sizes, are never ranked against
each other.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from reglab.analysis.baseline import get_magnitude_key
from reglab.analysis.comparison import Comparison
from reglab.analysis.records import (
    RunRecord,
    Setting,
    find_varying_keys,
    format_options,
    group_runs,
)
from reglab.errors import Refusal, suggest_name
from reglab.storage.options import SPLIT_PRESERVING_OPTIONS, Options

SAME_TEST_SET_OPTIONS = {f"data.{key}" for key in (*SPLIT_PRESERVING_OPTIONS, "val_size")}
# A custom source's other arguments may or may not change the test set, so its checksum decides.
TEST_SET_OPTIONS = {"data", "data.task", "data.test_size", "data.folds", "data.group", "data.time"}
# These keep the test set, but change the samples that train or validate.
SAMPLE_OPTIONS = ("data.train_size", "data.val_size", "data.label_noise", "data.noise")

Group = tuple[Options, list[RunRecord]]  # the distinguishing options, and the runs that have them


def is_condition_option(key: str, named: Collection[str] = ()) -> bool:
    """Return whether the option `key` defines the problem, given the user's `named` conditions.

    A named config group, such as `model`, includes its arguments.
    """
    changes_test_set = key.partition(".")[0] == "data" and key not in SAME_TEST_SET_OPTIONS
    return changes_test_set or _is_within(key, [*SAMPLE_OPTIONS, *named])


def _is_within(key: str, names: Collection[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{name}." for name in names))


def require_known_conditions(named: Collection[str], settings: Sequence[Options]) -> None:
    """Raise `Refusal` if one of the `named` conditions is no option of `settings`."""
    keys = {key for options in settings for key in options} - {"seed"}
    for name in named:
        if name == "seed":
            raise Refusal("seed cannot be a condition: differences are paired over seeds")
        if not any(_is_within(key, [name]) for key in keys):
            raise Refusal(f"conditions: unknown option {name}; {suggest_name(name, keys)}")


def build_comparisons(
    runs: Sequence[RunRecord],
    baseline: Mapping[str, Any],
    named: Collection[str] = (),
    is_search: bool = False,
) -> list[Comparison]:
    """Build one `Comparison` per condition, ordered by data set and then by the other options.

    Args:
        runs: All runs.
        baseline: As in `Comparison`. An option that it names is compared, so is no condition.
        named: The option `conditions`.
        is_search: As in `Comparison`.
    """
    keys = [key for key in find_varying_keys(runs) if _is_within(key, [*SAMPLE_OPTIONS, *named])]
    keys = [key for key in keys if key not in baseline or key in named]
    return [
        Comparison(group, baseline, test_set | condition, is_search)
        for test_set, test_set_runs in _group_by_test_set(runs)
        for condition, group in _group_by_options(test_set_runs, keys)
    ]


class PooledComparison(Comparison):
    """The settings of all conditions on one test set. None of them is a baseline for the others."""

    def is_baseline(self, setting: Setting) -> bool:
        return False


def compare_by_test_set(runs: Sequence[RunRecord]) -> list[PooledComparison]:
    """Pool the conditions of each test set, to choose a model to use or to draw them together."""
    return [PooledComparison(group, {}, options) for options, group in _group_by_test_set(runs)]


def _group_by_options(runs: Sequence[RunRecord], keys: Sequence[str]) -> list[Group]:
    """Group `runs` by their values of `keys`, in ascending order."""

    def get_sort_key(group: list[RunRecord]) -> list[tuple[bool, float, str]]:
        values = {key: group[0].options.get(key) for key in keys}  # a size of null means all
        return [(x is None and "_size" in k, *get_magnitude_key(x)) for k, x in values.items()]

    groups = group_runs(runs, lambda run: format_options(run.options, keys)).values()
    return [(_select_options(group[0], keys), group) for group in sorted(groups, key=get_sort_key)]


def _select_options(run: RunRecord, keys: Sequence[str]) -> Options:
    return {key: run.options[key] for key in keys if key in run.options}


def _group_by_test_set(runs: Sequence[RunRecord]) -> list[Group]:
    keys = [key for key in find_varying_keys(runs) if key.partition(".")[0] == "data"]
    if all(map(_has_custom_source, runs)):
        keys = [key for key in keys if key in TEST_SET_OPTIONS]
    keys = [key for key in keys if key not in SAME_TEST_SET_OPTIONS]
    return [
        (options | more_options, part)
        for options, group in _group_by_options(runs, keys)
        for more_options, part in _group_by_checksum(group)
    ]


def _has_custom_source(run: RunRecord) -> bool:
    """Whether the user's code gives the data, and the run has a checksum of its test set."""
    target = str(run.result.config["data"].get("_target_"))
    return bool(run.result.data_content) and not target.startswith("reglab.")


def _group_by_checksum(runs: list[RunRecord]) -> list[Group]:
    """Split runs whose options imply one test set by its checksum.

    Images that are loaded at different sizes are one test set. Runs of format 1 have no checksum,
    and join the first group.
    """
    keys = [key for key in find_varying_keys(runs) if key.startswith("data.")]
    is_rescaled = not {"data.size", "data.channels"}.isdisjoint(keys)
    checksums = {
        run.setting: content.test_targets + ("" if is_rescaled else content.test_inputs)
        for run in runs
        if (content := run.result.data_content)
    }
    default_checksum = next(iter(checksums.values()), "")
    by_checksum = group_runs(runs, lambda run: checksums.get(run.setting, default_checksum))
    if len(by_checksum) == 1:
        return [({}, runs)]
    groups = []
    for checksum, group in by_checksum.items():
        constant_keys = [key for key in keys if key not in find_varying_keys(group)]
        groups.append((_select_options(group[0], constant_keys) or {"test_set": checksum}, group))
    return sorted(groups, key=lambda group: list(map(get_magnitude_key, group[0].values())))
