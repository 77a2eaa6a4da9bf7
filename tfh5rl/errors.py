"""`DataError`, and functions that format error messages."""

import difflib
from collections.abc import Iterable

SKIP_HINT = "Repair the file, or leave this out with on_error='skip'."


class DataError(Exception):
    """An error in the data. The message states the location, the problem and the remedy.

    Attributes:
        problem: The problem and its remedy, without the location.
        file: The name of the affected file, if it is known.
        episode: The name of the affected episode, if there is one.
        key: The affected key, if there is one.
    """

    def __init__(self, problem: str, file: str | None = None, episode: str | None = None, key: str | None = None):
        super().__init__(problem, file, episode, key)
        self.problem, self.file, self.episode, self.key = problem, file, episode, key

    def __str__(self) -> str:
        parts = {"file": self.file, "episode": self.episode, "key": self.key}
        location = ", ".join(f"{part} '{name}'" for part, name in parts.items() if name is not None)
        return escape_control_characters(f"{location}: {self.problem}" if location else self.problem)

    def with_location(self, file: str | None = None, episode: str | None = None, key: str | None = None) -> DataError:
        """Return a copy with `file` and `episode` filled in where they are unset, and with `key` if it is passed."""
        return DataError(self.problem, self.file or file, self.episode or episode, key or self.key)


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, so that it injects no escape sequence or line break."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def format_names(names: Iterable[str], max_count: int = 30) -> str:
    """Return the first `max_count` of `names`, quoted and comma-separated, and a count of the others."""
    quoted = [repr(name) for name in names]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix if quoted else "none"


def format_suggestion(query: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests those of `names` that resemble `query`, or else lists them all."""
    names = list(names)
    matches = difflib.get_close_matches(query, names) or [name for name in names if query.lower() in name.lower()]
    return f"Did you mean {format_names(matches)}?" if matches else f"The choices are: {format_names(names)}."
