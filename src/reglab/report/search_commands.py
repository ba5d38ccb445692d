"""The commands to run after `reglab tune` or `reglab advise`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from reglab.processes import join_command, split_command
from reglab.report.suggestions import Suggestion, replace_overrides
from reglab.storage.searches import Finalist, SearchSummary

DEFAULT_TEST_SEED_COUNT = 5


def edit_search_command(command: str, overrides: Mapping[str, str | None]) -> str:
    """Return `command` with `overrides` applied as in `replace_overrides`."""
    return join_command(replace_overrides(split_command(command), overrides))


def suggest_training(finalist: Finalist, out: Path, subject: str = "it") -> Iterator[Suggestion]:
    """Yield the commands that train `finalist`: from its options, and from its file in `out`."""
    if finalist.arguments is not None:
        yield Suggestion(f"Train {subject}", join_command(["reglab", "train", *finalist.arguments]))
    if finalist.file and (file := out / finalist.file).is_file():
        seeds = ", on the test's seeds" if finalist.digests else ""
        subject = subject if finalist.arguments is None else "it"
        purpose = f"Train {subject} from the experiment file {file.name}{seeds}"
        yield Suggestion(
            purpose, join_command(["reglab", "train", f"experiment={file.as_posix()}"])
        )


def suggest_test_seeds(
    command: str, out: Path, seed_count: int = DEFAULT_TEST_SEED_COUNT
) -> Suggestion:
    """Return the `reglab tune` command that keeps its trials and tests on `seed_count` seeds."""
    edited = edit_search_command(command, {"tune.seeds": str(seed_count), "out": str(out)})
    return Suggestion(f"Test on {seed_count} seeds, keeping finished runs", edited)


def suggest_wider_search(summary: SearchSummary) -> Iterator[Suggestion]:
    """Yield a new search, if a winner is at the edge of a range."""
    if summary.wider_ranges:
        # An option may also have a fixed value, for the baseline, which must stay.
        arguments = replace_overrides(split_command(summary.command), {"out": None})
        indices = {
            x.partition("=")[0].lstrip("+"): i for i, x in enumerate(arguments) if _is_range(x)
        }
        for option, text in summary.wider_ranges.items():
            index = indices.get(option, len(arguments))
            edited = replace_overrides(arguments[index : index + 1], {option: text})
            arguments[index : index + 1] = edited
        yield Suggestion("Search wider ranges, in a new directory", join_command(arguments))


def _is_range(argument: str) -> bool:
    return ".." in argument or "interval(" in argument


def describe_edges(summary: SearchSummary) -> Iterator[str]:
    """Yield a warning for each option whose winning value is at an edge of its range."""
    for option in summary.wider_ranges:
        searched = [s for s in summary.searches if any(r.option == option for r in s.ranges)]
        first, *others = [search for search in searched if option in search.edge_options]
        text = next(range_.text for range_ in first.ranges if range_.option == option)
        subject, scope = f"The best {option}", f" in {1 + len(others)} of {len(searched)} searches"
        if not others and first.best_trial:
            subject = f"{option}={first.best_trial.values[option]}"
            scope = f" for {first.label}" if first.label else ""
        yield f"{subject} is at the edge of {text}{scope}: a better value may lie outside it."
