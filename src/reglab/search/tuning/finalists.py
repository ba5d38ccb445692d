"""The settings that `reglab tune` trains on new seeds after its trials."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reglab.analysis.baseline import get_disabled_value, is_regularizer
from reglab.analysis.method_groups import BASELINE
from reglab.config.schema import Config
from reglab.errors import Refusal
from reglab.execution.runner import JobRunner
from reglab.search.final_comparison import identify_baseline
from reglab.search.tuning.composer import get_option
from reglab.search.tuning.methods import disable_searched_regularizers
from reglab.search.tuning.plan import TuningPlan
from reglab.search.tuning.ranges import to_overrides
from reglab.search.tuning.search import Search
from reglab.storage.options import flatten_config, format_value
from reglab.storage.searches import Role


@dataclass(frozen=True)
class FinalSetting:
    """A setting of the final comparison.

    Attributes:
        role: As in `Finalist`.
        search: The search that it comes from.
        overrides: All its overrides.
        label: The overrides that distinguish it.
        config: The config of `overrides`, with every `auto` resolved.
    """

    role: Role
    search: Search
    overrides: list[str]
    label: list[str]
    config: Config


def build_final_settings(plan: TuningPlan, searches: Sequence[Search]) -> list[FinalSetting]:
    """Return the winner of each search. A plain search also gets its baseline and its control.

    A condition whose baseline has no winner is omitted, as a method would take its place.
    """
    planner, settings = searches[0].planner, []
    baselines = [search for search in searches if search.request.method == BASELINE]
    omitted = [search.request.condition for search in baselines if search.winner is None]

    def add_setting(role: Role, search: Search, overrides: list[str], label: list[str]) -> None:
        overrides = plan.composer.filter_overrides(overrides)
        config = plan.composer.build_config(overrides)
        settings.append(FinalSetting(role, search, overrides, label, config))

    for search in searches:
        if (values := search.winner) is None or search.request.condition in omitted:
            continue
        request, overrides = search.request, search.request.get_overrides(values)
        if plan.is_plain:
            options = flatten_config(search.planner.resolve_config(plan.baseline_config).to_dict())
            keys = [range_.option for range_ in request.space if range_.option in options]
            label = [f"{key}={format_value(options[key])}" for key in keys]
            add_setting("baseline", search, plan.baseline_overrides, label)
        add_setting("winner", search, overrides, _label_winner(plan, search))
        if plan.is_plain and (control := _find_control(plan, search, overrides)):
            label = [line for line in to_overrides(values) if not is_regularizer(get_option(line))]
            label += [line for line in control if line not in overrides]
            add_setting("control", search, control, label or control[-1:])
    configs = planner.resolve_configs([setting.config for setting in settings])
    return [replace(s, config=config) for s, config in zip(settings, configs, strict=True)]


def _label_winner(plan: TuningPlan, search: Search) -> list[str]:
    """Return the searched values, and the overrides that enable the method if those do not."""
    request, values = search.request, to_overrides(search.winner or {})
    if any(is_regularizer(get_option(line)) for line in values):
        return values
    baseline = next(other for other in plan.searches if other.condition == request.condition)
    return [*(x for x in request.fixed_overrides if x not in baseline.fixed_overrides), *values]


def _find_control(plan: TuningPlan, search: Search, winner: list[str]) -> list[str] | None:
    """Return the overrides `winner` with the searched regularisers off, if that can run.

    It may not: a custom module, for example, can be the only one that trains a custom model.
    """
    ranges = [range_ for range_ in search.request.space if is_regularizer(range_.option)]
    if plan.resumes_format_2:  # a finished search stays finished
        ranges = [range_ for range_ in ranges if get_disabled_value(range_.option)]
    if not (ranges and plan.test_seeds):
        return None
    try:
        control = disable_searched_regularizers(plan.composer, winner, ranges)
        config = plan.composer.build_config([*control, f"seed={plan.test_seeds[0]}"])
        (job,) = search.planner.plan_jobs([config], checks_shifts=False)
        if not job.is_done():
            with JobRunner() as runner:
                runner.check_jobs([job])
    except Refusal as refusal:
        print(f"! The winner cannot run without the searched regularisers: {refusal}")
        return None
    return control


def iterate_final_configs(settings: Sequence[FinalSetting], seeds: range) -> Iterator[Config]:
    """Yield each setting under each seed. Ordering by condition loads each data set once."""
    for _, group in itertools.groupby(settings, lambda setting: setting.search.request.condition):
        for seed, setting in itertools.product(seeds, group):
            yield setting.config.model_copy(update={"seed": seed})


def identify_final_baseline(plan: TuningPlan, settings: Sequence[FinalSetting]) -> dict[str, Any]:
    """Return the value of the option `baseline` for the final comparison of `settings`.

    A tuned baseline differs by condition, so only the regularisers that it has off identify it.
    """
    if plan.is_plain:
        searched = [range_.option for range_ in plan.searches[0].space]
        return identify_baseline([setting.config for setting in settings], searched)
    by_condition: dict[tuple[str, ...], list[Config]] = {}
    for search in plan.searches:  # each condition's baseline is first
        probes = [search.config, *map(search.build_config, search.extremes)]
        by_condition.setdefault(tuple(search.condition), []).extend(probes)
    keys = [key for configs in by_condition.values() for key in identify_baseline(configs)]
    first, *others = (flatten_config(configs[0].to_dict()) for configs in by_condition.values())
    keys = [key for key in keys if is_regularizer(key) and key in first]
    return {key: first[key] for key in keys if all(x.get(key) == first[key] for x in others)}
