"""The run directory and the output directory that contains it: their files and stored models."""

import csv
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception
from typing import Any, Literal, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from reglab.errors import Refusal, format_error
from reglab.files import to_csv, write_text
from reglab.storage.formats import FORMAT_VERSION, StoredStudy, StoredWithConfig, VersionedModel

Status = Literal["running", "finished", "diverged", "failed", "interrupted"]
Row = dict[str, float]  # of history.csv
# Digests of the user's code, and of one version of reglab, which a fork edits. Only digests under
# the same key are comparable: 0.2.0 stored a Python-version-dependent one under "own".
CodeDigests = dict[str, str]
USER_CODE = "user"
# Output files with generic names, each with a byte string that shows that reglab wrote it.
FILE_SIGNATURES = {
    "results.csv": b"epochs_run",
    "summary.csv": b"judged_on",
    "comparison.csv": b"judged_on",
    "references.csv": b"model,",
    "trials.csv": b"epochs_run",
    "report.html": b"<title>reglab",
}


def select_summaries(summaries: Iterable[str]) -> list[str]:
    """Return the first four distinct data summaries.

    Empty ones, as in format 1, are skipped. So are unprintable ones, as stored text is untrusted.
    """
    return [text for text in dict.fromkeys(summaries) if text and text.isprintable()][:4]


def has_code_changed(stored: CodeDigests, current: CodeDigests) -> bool:
    """Return whether a digest differs under a key that `stored` and `current` both have.

    Each version of reglab has its own key, so an upgrade does not retrain every run.
    """
    return any(current.get(key, digest) != digest for key, digest in stored.items())


class DataChecksums(BaseModel):
    """Checksums of the data as split under seed 0, so that all seeds of a setting share them."""

    source: str
    test_inputs: str
    test_targets: str


class Result(StoredWithConfig):
    """`result.json`: the state and the outcome of one run.

    Attributes:
        status: The state of the run.
        message: Why the run diverged or failed, or which metrics are undefined.
        metrics: The scores of the selected weights, under names such as `test/acc`.
        higher_is_better: The direction of each metric, by its name without the split.
        best_epoch: The best epoch on validation, counted from 1.
        epochs_run: The number of completed epochs.
        shrinkage: The factor on the difference between the outputs and a constant prediction.
        seconds: The run's duration.
        data_fingerprint: A checksum of the data source.
        data_summary: A description of the data and of what was inferred from it.
        data_content: Checksums of the source and of the test set.
        extra_tests: The checksum of each test set `NAME` that `metrics` has as `test_NAME`.
        code: Digests of the code that trained the run.
        device: The device that trained the run.
        threads: The number of CPU threads.
        stack: The number of runs in its stack, including itself.
        versions: Package versions, by name.
    """

    status: Status
    message: str = ""
    metrics: dict[str, float] = {}
    higher_is_better: dict[str, bool] = {"loss": False, "acc": True}
    best_epoch: int | None = None
    epochs_run: int = 0
    shrinkage: float = 1
    seconds: float = 0
    data_fingerprint: str = ""
    data_summary: str = ""
    data_content: DataChecksums | None = None
    extra_tests: dict[str, str] = {}
    code: CodeDigests = {}
    device: str = ""
    threads: int = 0
    stack: int = 1
    versions: dict[str, str] = {}

    @property
    def is_final(self) -> bool:
        """Whether the run is never resumed. A diverged run would only diverge again."""
        return self.status in ("finished", "diverged")


class FittedCurve(BaseModel):
    """A network's outputs at the points `x` by epoch, with its one-dimensional training data."""

    train_x: list[float]
    train_y: list[float]
    x: list[float]
    y_by_epoch: dict[int, list[float]]


class Snapshots(VersionedModel):
    """`snapshots.json`: statistics of the network, so that figures can be drawn without torch.

    Attributes:
        initial_norms: The weight norm of each layer before training.
        selected_norms: The weight norm of each layer in the selected weights.
        histogram_edges: The bin edges of the histogram of all selected weights.
        histogram_counts: The number of weights in each bin.
        fit: The learned function, if the input has one dimension.
        classes: The class names, if the task has classes.
    """

    initial_norms: dict[str, float]
    selected_norms: dict[str, float]
    histogram_edges: list[float]
    histogram_counts: list[int]
    fit: FittedCurve | None = None
    classes: list[str] | None = None


class Jackknife(VersionedModel):
    """`jackknife.json`: the test scores with each block of the test set left out in turn.

    Runs on the same test set have the same blocks, so their scores are paired for any metric.

    Attributes:
        test_set: A checksum of the test targets and of the blocks.
        samples: The number of test samples.
        unit: What is never split between blocks: a sample, a group or a period.
        units: The number of such units.
        scores: By metric, the score without each block.
        steps: By count-based metric, the change that one sample can cause.
    """

    test_set: str
    samples: int
    unit: str
    units: int
    scores: dict[str, list[float]]
    steps: dict[str, float] = {}


class ExtraJackknives(VersionedModel):
    """`extra_jackknives.json`: the jackknife of each set of `shift` and `data.extra_tests`."""

    by_name: dict[str, Jackknife]


class Reference(BaseModel):
    """The scores of one reference model. A report adds `extra_jackknives`, by test set."""

    metrics: dict[str, float]
    jackknife: Jackknife
    extra_jackknives: dict[str, Jackknife] = Field(default={}, exclude=True)


class ExtraReferences(BaseModel):
    """The scores of each reference model on the extra test set that has `checksum`."""

    checksum: str
    models: dict[str, Reference] = {}


class References(VersionedModel):
    """`references.json`: simple models fitted on this run's split. One run per split has it.

    Attributes:
        models: The scores of each fitted model.
        left_out: For each skipped model, the reason.
        in_full: No model was skipped because of its cost.
        extra_tests: The scores on each set of `shift` and `data.extra_tests`, by its name.
    """

    models: dict[str, Reference] = {}
    left_out: dict[str, str] = {}
    in_full: bool = False
    extra_tests: dict[str, ExtraReferences] = {}

    def has_extra_test(self, name: str, checksum: str) -> bool:
        """Return whether the models were scored on this version of the test set `name`."""
        return name in self.extra_tests and self.extra_tests[name].checksum == checksum


class _RunFile:
    """An attribute of `RunDirectory` whose value is the path of the file `name` in it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, directory: "RunDirectory", owner: type) -> Path:
        return directory.path / self.name


@dataclass(frozen=True)
class RunDirectory:
    """The directory `path` of one run, with the path of each of its files as an attribute."""

    path: Path

    result = _RunFile("result.json")
    history = _RunFile("history.csv")
    snapshots = _RunFile("snapshots.json")
    features = _RunFile("features.png")
    predictions = _RunFile("predictions.npz")
    jackknife = _RunFile("jackknife.json")
    extra_jackknives = _RunFile("extra_jackknives.json")
    references = _RunFile("references.json")
    best = _RunFile("best.ckpt")
    last = _RunFile("last.ckpt")
    traceback = _RunFile("traceback.txt")

    def remove_stale_files(self) -> None:
        """Remove an earlier attempt's traceback, partial files and, unless it resumes, events."""
        events = [] if self.last.exists() else self.path.glob("events.out.tfevents.*")
        for path in (self.traceback, *self.path.glob(".*.partial"), *events):
            path.unlink(missing_ok=True)

    def read_result(self) -> Result:
        """Return the content of `result.json`."""
        return Result.read_json(self.result)

    def read_history(self) -> list[Row]:
        """Return one row per validation, without the metrics that were undefined in it."""
        if not self.history.exists():
            return []
        try:
            with self.history.open(newline="", encoding="utf-8-sig") as file:
                rows = csv.DictReader(file)
                return [{k: float(cell) for k, cell in row.items() if cell != ""} for row in rows]
        except (TypeError, ValueError, csv.Error) as error:
            raise Refusal(f"Cannot parse {self.history} as CSV: {format_error(error)}") from error

    def write_traceback(self, error: BaseException) -> None:
        """Write `traceback.txt`, except for a refusal or an OS error, whose message suffices."""
        if not isinstance(error, Refusal | OSError):
            write_text(self.traceback, "".join(format_exception(error)))

    def write_history(self, rows: list[Row]) -> None:
        """Write `history.csv`, with an empty cell for each NaN."""
        cells = [{k: None if math.isnan(x) else x for k, x in row.items()} for row in rows]
        write_text(self.history, to_csv(cells).replace("\r\n", "\n"))


def find_runs(directory: Path) -> list[RunDirectory]:
    """Return those of `directory` and its direct subdirectories that have a `result.json`."""
    candidates = [RunDirectory(path) for path in (directory, *sorted(directory.glob("*/")))]
    return [run for run in candidates if run.result.exists()]


def read_first_format(out: Path) -> int:
    """Return the format of the version that created `out`, whose defaults still apply there."""
    files = [file for file in (out / "study.json", out / "search.json") if file.exists()]
    return min((StoredStudy.read_json(file).first_format for file in files), default=FORMAT_VERSION)


def require_no_foreign_files(out: Path) -> None:
    """Raise `Refusal` if a report in `out` would overwrite a file that reglab did not write."""
    for name, signature in FILE_SIGNATURES.items():
        if (path := out / name).is_file():
            with path.open("rb") as file:
                head = file.read(2**16)
            if head and signature not in head:
                message = f"{path} was not written by reglab, and would be overwritten"
                raise Refusal(f"{message}: move it, or choose another out")


@contextmanager
def lock_directory(directory: Path, timeout: float = 0) -> Iterator[None]:
    """Create `directory` and lock it within the block, or until the process ends.

    Raises:
        Refusal: Another process still holds the lock after `timeout` seconds.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout)
    except Timeout:
        raise Refusal(f"{directory} is in use by another process") from None
    with lock:
        yield


class Manifest(StoredStudy):
    """`study.json`: the record of an output directory.

    Attributes:
        commands: Each command that has added runs, as it was typed.
        planned: The names of the run directories, whether started or not.
        baseline: The option `baseline`.
        conditions: The option `conditions`.
        fingerprints: The data fingerprints, by data source and arguments.
        code: By run, the code digests that its result lacks, as first computed.
        columns: The schema of each table as rows, by the table's fingerprint.
        searched: The runs are the final comparison of a search, not all its trials.
        advice: The sentences that `reglab advise` printed.
        threads: The thread count, which later jobs reuse because it affects rounding.
    """

    commands: list[str] = []
    planned: list[str] = []
    baseline: dict[str, Any] | None = None
    conditions: list[str] = []
    fingerprints: dict[str, str] = {}
    code: dict[str, CodeDigests] = {}
    columns: dict[str, list[dict[str, str]]] = {}
    searched: bool = False
    advice: list[str] = []
    threads: int | None = None

    @classmethod
    def from_directory(cls, out: Path) -> Self:
        """Return the manifest of `out`, or an empty one if it has none."""
        path = out / "study.json"
        return cls.read_json(path) if path.exists() else cls()

    def remove_entries(self, run_names: set[str], fingerprints: set[str]) -> None:
        """Remove the entries of the runs `run_names` and of the data with `fingerprints`."""
        self.planned = [name for name in self.planned if name not in run_names]
        self.code = {name: code for name, code in self.code.items() if name not in run_names}
        self.columns = {key: rows for key, rows in self.columns.items() if key not in fingerprints}
        self.fingerprints = {k: v for k, v in self.fingerprints.items() if v not in fingerprints}

    def to_directory(self, out: Path) -> None:
        """Write the manifest to `out`."""
        self.write_json(out / "study.json")
