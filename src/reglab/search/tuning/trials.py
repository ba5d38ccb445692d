"""The storage of a search: its trials in an Optuna study, and its settings in `search.json`."""

import os
import re
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState
from pydantic import BaseModel, Field, model_validator

from reglab.errors import Refusal, format_error
from reglab.files import to_csv, write_text
from reglab.search.tuning.ranges import NUMBER_PATTERN, Range, Span, Values, parse_number
from reglab.storage.directories import CodeDigests, has_code_changed
from reglab.storage.formats import StoredStudy
from reglab.storage.options import format_value

optuna.logging.set_verbosity(optuna.logging.WARNING)

OPTUNA_STATES = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
}


class Trial(BaseModel):
    """One trial, as it is stored. The field names are part of the file format.

    Attributes:
        number: Its position in the search, from 1.
        values: Its value for each range.
        status: `invalid` means that the values are incompatible, or the score is undefined.
        score: The monitored validation metric.
        epochs: The planned number of epochs.
        epochs_run: The number of epochs that it completed.
        seconds: The duration of its run.
        message: The reason for a status other than `finished`.
        folder: Its run directory, relative to the output directory.
        leaders: The numbers of the top trials against which it is pruned.
    """

    number: int
    values: Values
    status: Literal["running", "finished", "pruned", "diverged", "invalid", "failed"] = "running"
    score: float | None = None
    epochs: int = 0
    epochs_run: int = 0
    seconds: float = 0
    message: str = ""
    folder: str = ""
    leaders: list[int] = []


def rank_trials(trials: Iterable[Trial], sign: int) -> list[Trial]:
    """Return the finished trials by descending `sign` × score. The earlier trial wins a tie."""
    finished = [trial for trial in trials if trial.status == "finished"]
    return sorted(finished, key=lambda trial: (-sign * (trial.score or 0), trial.number))


class SearchFile(StoredStudy):
    """The contents of `search.json`.

    Attributes:
        settings: Everything that must stay the same for the trials' scores to be comparable.
        maximize: A higher monitored score is better.
        threads: The thread count of every trial, which affects floating-point rounding.
        code: The code digests with each range at each of its extremes.
        trials: Read from format 1 only. Later formats store the trials in `optuna.jsonl`.
    """

    settings: dict[str, Any]
    maximize: bool = False
    threads: int | None = None
    code: list[CodeDigests] = []
    trials: list[Trial] = Field(default=[], exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, content: dict[str, Any]) -> dict[str, Any]:
        if settings := content.get("premises"):
            return {"settings": settings, "maximize": settings["monitor"] == "val/acc"} | content
        return content


class TrialStorage:
    """Stores each trial before it starts, so that a killed search neither loses nor repeats it.

    Args:
        out: The directory of the search, within an output directory that the caller has locked.
        space: The ranges of the search.
        settings: See `SearchFile`. `Refusal` is raised if they differ from the stored ones.
    """

    def __init__(self, out: Path, space: Sequence[Range], settings: dict[str, Any]) -> None:
        self.out, self.space, self.metric = out, space, settings["monitor"]
        path, self._journal_path = out / "search.json", out / "optuna.jsonl"
        self.file = SearchFile.read_json(path) if path.exists() else SearchFile(settings=settings)
        for name in settings | self.file.settings:
            stored, current = self.file.settings.get(name), settings.get(name)
            if stored != current and (stored or current):  # a newer option may be present but off
                change = f"{name}: {format_value(stored)}, not {format_value(current)}"
                raise Refusal(f"the search in {out} has other {change}. Choose a new out")

        self._running_ids: dict[int, int] = {}  # Optuna's trial id, by `Trial.number`
        self.trials = self._read_trials() if self._journal_path.exists() else []
        for trial in self.file.trials[len(self.trials) :]:
            self.trials.append(trial)
            self.save_trial(trial)
        if self.trials:
            self.save_settings()
            self._write_table()  # a kill may have left `trials.csv` out of date

    def require_same_code(self, code: list[CodeDigests]) -> None:
        """Record `code`, or raise `Refusal` if one of its entries matches no stored entry."""
        stored = self.file.code
        if stored and any(all(has_code_changed(old, new) for old in stored) for new in code):
            raise Refusal(
                f"the code has been edited since the search in {self.out} started, "
                "so new trials would not be comparable with the stored ones. Choose a new out"
            )
        self.file.code = code
        if self.trials:  # they may be from a version whose digests are not comparable
            self.save_settings()

    def save_settings(self) -> None:
        """Write `search.json`."""
        self.out.mkdir(parents=True, exist_ok=True)
        self.file.write_json(self.out / "search.json")

    def save_trial(self, trial: Trial) -> None:
        """Record the start or the end of `trial`, and rewrite `trials.csv`.

        Optuna cannot reopen a trial, so the retry of a failed trial is a new Optuna trial.
        """
        journal, study_id = self._study
        state = OPTUNA_STATES.get(trial.status, TrialState.FAIL)
        score = None if state == TrialState.FAIL else trial.score
        if trial.number not in self._running_ids:
            entry = _to_running_optuna_trial(self.space, trial)
            self._running_ids[trial.number] = journal.create_new_trial(study_id, entry)
        if state.is_finished():
            trial_id = self._running_ids.pop(trial.number)
            journal.set_trial_user_attr(trial_id, "reglab", trial.model_dump())
            journal.set_trial_state_values(trial_id, state, None if score is None else [score])
        self._write_table()

    @cached_property
    def _study(self) -> tuple[JournalStorage, int]:
        """The journal and the study's id.

        `out` is already locked, so a thread lock replaces Optuna's lock file, which would outlive a
        kill and then block for 30 s.
        """
        path = self._journal_path
        if path.exists():  # Optuna would append to a line that a kill has truncated
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
        journal = JournalStorage(JournalFileBackend(str(path), cast(Any, threading.Lock())))
        direction = StudyDirection.MAXIMIZE if self.file.maximize else StudyDirection.MINIMIZE
        optuna.create_study(
            storage=journal, study_name="search", direction=direction, load_if_exists=True
        )
        return journal, journal.get_study_id_from_name("search")

    def _read_trials(self) -> list[Trial]:
        trials = {}
        try:
            journal, study_id = self._study
            for entry in journal.get_all_trials(study_id, deepcopy=False):
                trial = Trial.model_validate(entry.user_attrs["reglab"])
                trials[trial.number] = trial
                if not entry.state.is_finished():
                    trial.status = "running"
                    id_ = journal.get_trial_id_from_study_id_trial_number(study_id, entry.number)
                    self._running_ids[trial.number] = id_
        except (KeyError, TypeError, ValueError) as error:
            message = f"Cannot parse {self._journal_path} as a journal of reglab's trials"
            raise Refusal(f"{message}: {format_error(error)}") from error
        return list(trials.values())

    def _write_table(self) -> None:
        write_text(self.out / "trials.csv", to_csv(self.tabulate_trials()))

    def tabulate_trials(self) -> list[dict[str, Any]]:
        """Return the rows of `trials.csv`."""
        rows = []
        for trial in self.trials:
            values = {key.lstrip("+"): value for key, value in sorted(trial.values.items())}
            outcome = {"status": trial.status, self.metric: trial.score}
            details = trial.model_dump(include={"epochs_run", "seconds", "message", "folder"})
            rows.append({"trial": trial.number, **values, **outcome, **details})
        return rows


def read_first_root(out: Path) -> dict[str, str]:
    """Return the `data.root` with which the search in `out` started, by data fingerprint."""
    path = out / "search.json"
    settings = SearchFile.read_json(path).settings if path.exists() else {}
    return {settings["samples"]: settings["data.root"]} if settings.get("data.root") else {}


def to_distribution(span: Span) -> BaseDistribution:
    """Convert `span` to an Optuna distribution."""
    if span.is_integer:
        return optuna.distributions.IntDistribution(int(span.low), int(span.high), span.log)
    return optuna.distributions.FloatDistribution(span.low, span.high, span.log)


def _to_running_optuna_trial(space: Sequence[Range], trial: Trial) -> optuna.trial.FrozenTrial:
    """Convert `trial` for the stored study, in which an option has only one distribution.

    So a span is widened to include its range's numeric choices, and the option is omitted from a
    trial with any other choice, such as `null`.
    """
    params, distributions = {}, dict[str, BaseDistribution]()
    for range_ in space:
        texts = [trial.values[range_.key], *range_.choices]
        value, *choices = (parse_number(x) if re.fullmatch(NUMBER_PATTERN, x) else x for x in texts)
        if not (span := range_.span):
            distributions[range_.option] = CategoricalDistribution(choices)
        elif isinstance(value, str):
            continue
        else:
            numbers = [span.low, span.high, *(x for x in choices if not isinstance(x, str))]
            is_integer = span.is_integer and all(isinstance(number, int) for number in numbers)
            widened = Span(min(numbers), max(numbers), span.log and min(numbers) > 0, is_integer)
            distributions[range_.option] = to_distribution(widened)
        params[range_.option] = value
    attributes = {"reglab": trial.model_dump()}
    return optuna.trial.create_trial(
        state=TrialState.RUNNING, params=params, distributions=distributions, user_attrs=attributes
    )
