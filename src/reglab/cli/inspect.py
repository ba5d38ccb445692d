"""`reglab inspect`: how the data is read and split. It trains nothing, and writes no run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from reglab.config.compose import compose_configs
from reglab.config.overrides import normalize_override
from reglab.errors import Refusal

if TYPE_CHECKING:
    from reglab.data.splits import Splits

HELP = """\
Show each column of a table as reglab reads it, and the splits of any data. Nothing is trained.

  reglab inspect data=table data.root=churn.csv data.target=Churn

It takes the options of `reglab train`. data.columns={NAME:TYPE} overrides a type."""
MAX_CLASS_ROWS = 20


def main(arguments: list[str]) -> int:
    """Print the schema and the splits for the overrides `arguments`. Return the exit status."""
    if {"-h", "--help"} & set(arguments):
        print(HELP)
        return 0
    if flags := [word for word in arguments if word.startswith("-") or "=" not in word]:
        raise Refusal(f"reglab inspect takes no {flags[0]}: give options, such as data.root=FILE")
    (config,) = compose_configs([list(map(normalize_override, arguments))])

    from reglab.inference.formatting import format_table
    from reglab.sweeps.planning import Planner

    with TemporaryDirectory() as directory:
        (job,) = Planner(Path(str(config.out or directory))).plan_jobs([config])
    source = job.data_store.get_source(job.config).source
    splits = job.data_store.get_splits(job.config)
    print(f"Data: {splits.format_summary()}\n")
    if source.schema:
        examples = {column: ", ".join(values) for column, values in source.examples.items()}
        print(format_table([r | {"examples": examples[r["column"]]} for r in job.data_columns]))
    print(format_table(_tabulate_splits(splits)), end="")
    return 0


def _tabulate_splits(splits: "Splits") -> list[dict[str, Any]]:
    """One column per split, with its size and its class counts or target mean and std."""
    task, parts = splits.task, {"train": splits.train, "val": splits.val, "test": splits.test}
    targets = {name: part.y for name, part in parts.items() if len(part.y)}
    rows: list[dict[str, Any]] = [{"": "samples"} | {k: len(y) for k, y in targets.items()}]
    if task.classes:
        for i, label in enumerate(task.classes[:MAX_CLASS_ROWS]):
            masks = {k: y == i if task.single_label else y[:, i] for k, y in targets.items()}
            rows.append({"": f"class {label}"} | {k: int(mask.sum()) for k, mask in masks.items()})
    else:
        rows.append({"": "target mean"} | {k: float(y.mean()) for k, y in targets.items()})
        rows.append({"": "target std"} | {k: float(y.std()) for k, y in targets.items()})
    return rows
