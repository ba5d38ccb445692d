"""Whole commands to run next, derived from the command that produced the runs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reglab.analysis.records import CollectedRuns, RunRecord
from reglab.processes import join_command, split_command
from reglab.report.recommendations import Recommendation
from reglab.report.verdict import Verdict
from reglab.storage.formats import TABLE_TARGET

PROGRAM_LENGTH = 2  # `reglab train` or `python train.py`


@dataclass(frozen=True)
class Suggestion:
    """A `command` that runs as it is, quoted for the shell, and its `purpose` in a few words."""

    purpose: str
    command: str


@dataclass(frozen=True)
class Answer:
    """What leads the page and ends the terminal output: a verdict, and the commands to run next."""

    verdict: Verdict
    suggestions: list[Suggestion]


def replace_overrides(arguments: Sequence[str], overrides: Mapping[str, str | None]) -> list[str]:
    """Return `arguments` with each of `overrides` replaced or appended. None removes an option."""
    edited, remaining = [], dict(overrides)
    for argument in arguments:
        key = argument.partition("=")[0]
        if (option := key.lstrip("+")) not in overrides:
            edited.append(argument)
        elif (value := remaining.pop(option, None)) is not None:
            edited.append(f"{key}={value}")
    return edited + [f"{key}={value}" for key, value in remaining.items() if value is not None]


def suggest_resuming(collected: CollectedRuns) -> Iterator[Suggestion]:
    """Yield each command that resumes the pending, interrupted or failed runs."""
    outcomes = {run.outcome for run in collected.runs}
    if not (collected.pending_count or outcomes & {"unfinished", "failed"}):
        return
    purpose = "Once the error is fixed, resume" if "failed" in outcomes else "Resume"
    commands = [
        join_command(replace_overrides(arguments, {"out": str(directory.absolute())}))
        for directory, commands in collected.commands_by_directory.items()
        for arguments in filter(None, map(split_command, commands))
    ]
    yield from (Suggestion(f"{purpose}, keeping finished runs", c) for c in dict.fromkeys(commands))


def suggest_sweeps(
    collected: CollectedRuns, recommendations: Sequence[Recommendation]
) -> Iterator[Suggestion]:
    """Yield the training commands with each recommendation applied, if a shell can run them.

    More seeds take every command that added settings. Any other change takes the latest.
    """
    (directory, stored), *other_directories = collected.commands_by_directory.items()
    commands = [] if other_directories else list(filter(None, map(_to_sweep, stored)))
    if not (commands and _to_sweep(stored[-1])):
        return
    if any(uses_python_objects(run, commands[-1]) for run in collected.runs):
        return
    for item in recommendations:
        out = None if item.is_new_study else str(directory.absolute())
        sources = commands if item.seed_count else commands[-1:]
        edited = [replace_overrides(words, {**item.overrides, "out": out}) for words in sources]
        needed = _drop_included_commands(edited)
        for number, command in enumerate(needed, start=1):
            suffix = f" ({number} of {len(needed)})" if len(needed) > 1 else ""
            yield Suggestion(item.purpose + suffix, join_command(command))


def _to_sweep(command: str) -> list[str]:
    """Return the words of a training `command` with `-m`, or none for any other command."""
    words = split_command(command)
    program, arguments = words[:PROGRAM_LENGTH], words[PROGRAM_LENGTH:]
    if program != ["reglab", "train"] and not "".join(program).endswith(".py"):
        return []
    return [*program, "-m", *(word for word in arguments if word not in ("-m", "--multirun"))]


def _drop_included_commands(commands: Sequence[list[str]]) -> list[list[str]]:
    """Drop each command if a later one has its options, each with at least the same values."""

    def parse_values(words: Sequence[str]) -> dict[str, set[str]]:
        triples = (word.partition("=") for word in words[PROGRAM_LENGTH:])
        return {key: {text} if "[" in text else set(text.split(",")) for key, _, text in triples}

    def is_included(index: int) -> bool:
        values, *later = map(parse_values, commands[index:])
        later = [other for other in later if other.keys() == values.keys()]
        return any(all(values[key] <= other[key] for key in values) for other in later)

    return [command for index, command in enumerate(commands) if not is_included(index)]


def qualify_program(suggestion: Suggestion, collected: CollectedRuns) -> Suggestion:
    """Give `reglab` its directory if training was started with a Python that is not on PATH."""
    words, training = split_command(suggestion.command), _to_sweep("".join(collected.commands[-1:]))
    if words[:1] != ["reglab"] or not training:
        return suggestion
    return replace(
        suggestion, command=join_command([str(Path(training[0]).parent / "reglab"), *words[1:]])
    )


def uses_python_objects(run: RunRecord, arguments: Sequence[str]) -> bool:
    """Return whether `run` got data, classes or callbacks from a script instead of `arguments`."""
    names_callback = any(a.lstrip("+").startswith(("callback", "experiment=")) for a in arguments)
    if run.result.config.get("callback") and not names_callback:
        return True
    return run.options.get("data") == "object" or '"__main__.' in json.dumps(run.result.config)


def suggest_using(run: RunRecord) -> Suggestion:
    """Return a command that predicts on the run's own data files, or else scores its test set."""
    data, path = run.result.config["data"], str(run.directory.path.absolute())
    flags, root = [], str(data.get("root") or "")
    if data.get("_target_") == TABLE_TARGET:
        flags = [f"--{key}={data[key]}" for key in ("sheet", "encoding") if data.get(key)]
    elif data.get("name") == "image_folder":
        root = "" if data.get("labels") else root
    elif not (data.get("name") == "arrays" and root.endswith(".npz")):
        root = ""  # only the source's code can read it
    if root and Path(root).exists():
        command = join_command(["reglab", "predict", path, *flags, root])
        return Suggestion("Predict; replace the last argument with new data", command)
    purpose = "Score the model in detail; reglab predict applies it to new files"
    return Suggestion(purpose, join_command(["reglab", "evaluate", path]))
