"""Formatting column names, cell values and options for messages about a table."""

from collections.abc import Collection, Iterable

from reglab.processes import join_command


def format_names(names: Collection[str], limit: int = 8) -> str:
    """Join up to `limit` names, escaping unprintable ones, and count the remainder."""
    text = ", ".join(name if name.isprintable() else ascii(name) for name in list(names)[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text


def format_examples(examples: Iterable[str]) -> str:
    """Quote and join cell values."""
    return ", ".join(map(repr, examples))


def format_type_option(name: str, *column_types: str) -> str:
    """Return the shell-quoted option that gives column `name` each type, joined by "or"."""
    return " or ".join(join_command([f"data.columns={{{name}:{t}}}"]) for t in column_types)
