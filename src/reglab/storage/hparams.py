"""The columns of TensorBoard's HParams tab: the options that vary, followed by the metrics.

Each run logs all its options. Which options vary depends on the whole output directory, and changes
as runs are added, so the columns are declared in a separate event file. TensorBoard lists every
directory that has an event file as a run, so that file is in the directory of one of the runs.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter

from reglab.errors import Refusal
from reglab.files import open_atomic
from reglab.storage.formats import VersionedModel
from reglab.storage.options import Options, find_varying_options, format_compact

TEXT_SUFFIX = "="  # marks an option's text version, used for columns that are not all numeric
COLUMNS_FILE = ".columns.json"
# TensorBoard reads a directory's files in alphabetical order, and follows only the last one. So
# this name sorts before a run's `events.out.tfevents.*`. The pattern also matches 0.2.0's name.
EVENT_FILE, EVENT_FILE_PATTERN = "all.tfevents.columns", "*.tfevents*.columns"


class HParamColumns(VersionedModel):
    """`.columns.json`: the columns that one output directory needs.

    Attributes:
        example: The options of one of its runs.
        are_numbers: For each option that varies, whether all its values are numeric.
        scores: The metric names.
        run_directory: The directory of the event file, relative to the output directory.
        has_trials: Whether some runs are the trials of a search, which have no test scores.
    """

    example: Options
    are_numbers: dict[str, bool]
    scores: list[str]
    run_directory: str = ""
    has_trials: bool = False


def to_hparams(options: Options) -> dict[str, float | str]:
    """Return each of a run's options as text, and each numeric option as a number too."""
    texts = {name + TEXT_SUFFIX: format_compact(value) for name, value in options.items()}
    return texts | {name: value for name, value in options.items() if _is_number(value)}


def build_hparams_summary(tag: str, **content: Any) -> Any:
    """Return a `Summary` message under `tag`, with `content` as its `HParamsPluginData` fields."""
    summary_metadata = metadata.create_summary_metadata(HParamsPluginData(**content))
    return Summary(value=[Summary.Value(tag=tag, metadata=summary_metadata)])


def write_columns(
    out: Path, runs: Sequence[Options], scores: Sequence[str], run_directory: str, has_trials: bool
) -> None:
    """Declare the columns in `out`, and in its sibling directories if it is in `outputs/`.

    With `--logdir outputs`, TensorBoard takes the columns from an arbitrary one of the directories,
    so each must declare the columns of all.

    Args:
        out: The output directory.
        runs: The options of every run in `out`.
        scores: The metric names, with the monitored one first.
        run_directory: The directory of a run that is about to start, relative to `out`.
        has_trials: Whether some of `runs` are the trials of a search.
    """
    are_numbers = _find_varying_columns(runs)
    columns = HParamColumns(
        example=runs[0],
        are_numbers=are_numbers,
        scores=list(scores),
        run_directory=run_directory,
        has_trials=has_trials,
    )
    columns.write_json(out / COLUMNS_FILE)
    studies = {out: columns}
    for path in out.parent.glob(f"*/{COLUMNS_FILE}") if out.parent.name == "outputs" else ():
        with suppress(OSError, Refusal):
            studies.setdefault(path.parent, HParamColumns.read_json(path))
    record = _merge_columns(list(studies.values()))
    for path in list(out.rglob(EVENT_FILE_PATTERN)):  # of earlier commands, archived runs included
        if next(p for p in path.parents if (p / COLUMNS_FILE).exists()) == out:  # not nested
            path.unlink(missing_ok=True)
    (out / run_directory).mkdir(parents=True, exist_ok=True)
    paths = [out / run_directory / EVENT_FILE]
    for directory, study in studies.items():
        paths += (directory / study.run_directory).glob(EVENT_FILE_PATTERN)
    for path in paths:
        with suppress(OSError):
            if not path.exists() or record not in path.read_bytes():
                with open_atomic(path) as file:
                    RecordWriter(file).write(record)


def _merge_columns(studies: Sequence[HParamColumns]) -> bytes:
    """Return the serialised event that declares the columns of all `studies`."""
    examples = [study.example for study in studies]
    within_studies = [study.are_numbers for study in studies]
    are_numbers = {
        name: all(_is_number(example.get(name)) for example in examples)
        and all(columns.get(name, True) for columns in within_studies)
        for varying in (*within_studies, _find_varying_columns(examples))
        for name in varying
    }
    return _serialize_experiment(are_numbers, {"seed"}.union(*within_studies), _order_tags(studies))


def _find_varying_columns(runs: Sequence[Options]) -> dict[str, bool]:
    """Return whether each varying option is numeric, apart from the seed and the loggers."""
    varying = find_varying_options(runs)
    names = [name for name in varying if name != "seed" and not name.startswith("logger")]
    return {name: all(_is_number(run.get(name)) for run in runs) for name in names}


def _order_tags(studies: Sequence[HParamColumns]) -> list[str]:
    """Return the tags of the metric columns, starting with five that every finished run has.

    Five are visible by default, and the parallel-coordinates view omits a run that lacks any.
    """
    names = dict.fromkeys(name for study in studies for name in study.scores)
    common_names = [name for name in names if all(name in study.scores for study in studies)]
    splits = ("val", "test", "train")
    has_trials = any(study.has_trials for study in studies)
    common_splits = [split for split in splits if not (has_trials and split == "test")]
    tags = [f"final/{split}/{name}" for name in common_names for split in common_splits]
    tags.insert(len(common_splits), "final/weights/norm")
    tags += ["final/weights/zero_fraction", "val/loss"]
    tags += [f"final/{split}/{name}" for name in names for split in splits]
    return list(dict.fromkeys(tags))


def _format_column_name(tag: str) -> str:
    return tag.removeprefix("final/") if tag.startswith("final/") else f"{tag} (last epoch)"


def _serialize_experiment(
    are_numbers: Mapping[str, bool], prioritized: set[str], tags: Sequence[str]
) -> bytes:
    columns = [
        api_pb2.HParamInfo(
            name=name if is_number else name + TEXT_SUFFIX,
            display_name=name,
            differs=name in prioritized,  # five are visible: these first, then alphabetically
            type=api_pb2.DATA_TYPE_FLOAT64 if is_number else api_pb2.DATA_TYPE_STRING,
        )
        for name, is_number in {**are_numbers, "seed": True}.items()
    ]
    metrics = [
        api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag), display_name=_format_column_name(tag))
        for tag in tags
    ]
    experiment = api_pb2.Experiment(hparam_infos=columns, metric_infos=metrics)
    event = Event(summary=build_hparams_summary(metadata.EXPERIMENT_TAG, experiment=experiment))
    return bytes(event.SerializeToString())


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
