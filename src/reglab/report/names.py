"""Readable names of methods and conditions, as a paper would print them."""

from collections.abc import Sequence
from pathlib import PurePath

from reglab.analysis.comparison import Comparison
from reglab.analysis.methods import MethodComparison
from reglab.analysis.records import format_options
from reglab.report.formatting import capitalize_first
from reglab.storage.options import SINGLE_GROUPS, Options, format_compact

# Any other name is capitalised, with spaces for its underscores.
NAMES = {
    **{name: name.upper() for name in ("l1", "l2", "ema", "swa", "sam", "fgsm", "mnist", "kmnist")},
    **{"l2_sp": "L2-SP", "r_drop": "R-Drop", "dropconnect": "DropConnect", "cutmix": "CutMix"},
    **{"hflip": "Horizontal flip", "vflip": "Vertical flip", "randaugment": "RandAugment"},
    **{"select": "Best epoch", "patience": "Early stopping", "skip": "Skip connections"},
    **{"lr": "Learning rate", "hidden": "Layer widths"},
    **{"fashion_mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"},
}
FILE_SOURCES = ("table", "arrays", "image_folder")  # named after their `data.root`
SIZE_OPTION = "data.train_size"


def format_name(name: str) -> str:
    """Format an identifier, such as `Weight decay` for `weight_decay`. An override is unchanged."""
    if name.startswith("no "):
        return f"No {NAMES.get(name[3:], name[3:].replace('_', ' '))}"
    return name if "=" in name else NAMES.get(name, capitalize_first(name.replace("_", " ")))


def name_methods(methods: MethodComparison) -> dict[str, str]:
    """Return the name of each method. A penalty is spelled as its class is, if they match."""
    configs = [setting.runs[0].result.config for c in methods.conditions for setting in c.ranked]
    class_names = {
        name: class_name
        for config in configs
        for name, penalty in config.get("penalty", {}).items()
        if (class_name := str(penalty.get("_target_")).rpartition(".")[2]).lower() == name
    }
    return {
        method: " + ".join(format_name(class_names.get(part, part)) for part in method.split("+"))
        for method in methods.methods
    }


def name_conditions(conditions: Sequence[Comparison], omitted_key: str = "") -> list[str]:
    """Return a short name for each condition, such as `Fashion-MNIST, n = 100`.

    The arguments of a data source are included only if the names would otherwise be ambiguous.

    Args:
        conditions: The conditions of one report.
        omitted_key: An option that the names need not distinguish.
    """
    values = [{k: v for k, v in c.condition.items() if k != omitted_key} for c in conditions]
    titles = [format_options(options, options) for options in values]
    data_names = [name_data(condition.baseline.options) for condition in conditions]
    if len(set(data_names)) == 1 and all(values):
        data_names = [""] * len(conditions)
    for with_arguments in (False, True):
        names = [
            ", ".join(filter(None, [data_name, *_list_parts(options, with_arguments)]))
            for data_name, options in zip(data_names, values, strict=True)
        ]
        if len(set(names)) == len(set(titles)) and all(names):
            return names
    return titles


def name_data(options: Options) -> str:
    """Return the name of the data set, or of the file, of a setting with `options`."""
    if options.get("data") in FILE_SOURCES and options.get("data.root"):
        return PurePath(options["data.root"]).stem
    return format_name(str(options.get("data")))


def _list_parts(condition: Options, with_arguments: bool) -> list[str]:
    parts = []
    for key, value in condition.items():
        text, name = format_compact(value), key.rpartition(".")[2].replace("_", " ")
        if key == SIZE_OPTION:
            parts.append("all samples" if value is None else f"n = {text}")
        elif key in ("data", "data.root"):
            continue
        elif key in SINGLE_GROUPS:
            parts.append(text)
        elif with_arguments or not key.startswith("data.") or key == "data.label_noise":
            parts.append(f"{name} = {text}")
    return parts
