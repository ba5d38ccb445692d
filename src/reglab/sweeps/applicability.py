"""Restricting a one-regulariser-at-a-time experiment to the regularisers that apply to the data."""

from collections.abc import Sequence

from reglab.config.regularizers import REGULARIZERS
from reglab.config.schema import BUILT_IN_MLP, Config
from reglab.data.canonical import fit_task
from reglab.data.source import Source
from reglab.data.splits import HOLDOUT_FRACTION
from reglab.storage.options import flatten_config
from reglab.sweeps.fine_tuning import is_pretrained
from reglab.sweeps.planning import Planner


def find_inapplicable_options(source: Source, config: Config) -> list[str]:
    """Return the options of the regularisers whose `needs` this data and model do not meet."""
    ndim = source.train.x.ndim
    is_met = {"images": ndim == 4, "features": ndim == 2, "classes": fit_task(source).single_label}
    is_met["pretraining"] = is_pretrained(config)
    return [key for key, spec in REGULARIZERS.items() if not is_met.get(spec.needs or "", True)]


def find_scheduler_conflicts(config: Config) -> list[str]:
    """Return the regularisers that restart the schedule, if the scheduler is one of torch's."""
    is_torch_scheduler = config.scheduler.target.startswith("torch.")
    return [
        key for key, spec in REGULARIZERS.items() if spec.schedule_wrapper and is_torch_scheduler
    ]


def filter_applicable_configs(
    configs: Sequence[Config], planner: Planner
) -> tuple[list[Config], list[str]]:
    """Drop the configs that enable an inapplicable regulariser.

    The others lose their disabled inapplicable augmentations, and `data.train_size` and
    `data.val_size` are reset if the data is too small for them. `planner` loads the data into its
    `data_store`, from which the sweep can reuse it.

    Returns:
        The remaining configs (all of `configs` if none remains), and the skipped options.
    """
    planner.unload_edited_code(configs)
    by_data: dict[str, list[Config]] = {}
    for config in configs:
        by_data.setdefault(config.data.model_dump_json(), []).append(config)
    applicable, skipped = [], []
    for group in by_data.values():
        source = planner.get_source(group[0])
        data, inapplicable = group[0].data, find_inapplicable_options(source, group[0])
        if group[0].model.target == BUILT_IN_MLP and not group[0].dropout:
            inapplicable += [key for key, spec in REGULARIZERS.items() if spec.needs == "dropout"]
        non_test_count = (1 - HOLDOUT_FRACTION) * len(source.train.y)
        if (data.train_size or 0) + (data.val_size or 0) > non_test_count:
            data = data.replace_options({"train_size": None, "val_size": None})
        removed = {key.split(".")[1] for key in inapplicable if key.startswith("augment.")}
        for config in group:
            options = flatten_config(config.to_dict())
            excluded = inapplicable + find_scheduler_conflicts(config)
            if enabled := [key for key in excluded if options.get(key)]:
                skipped += enabled
                continue
            augment = {name: step for name, step in config.augment.items() if name not in removed}
            applicable.append(config.model_copy(update={"data": data, "augment": augment}))
    return applicable or list(configs), list(dict.fromkeys(skipped))
