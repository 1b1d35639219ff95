"""Failures that a command shows as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix. Exit code 2."""


class CorruptFileError(InputError):
    """A file that this package wrote cannot be parsed."""


class DiskSpaceError(InputError):
    """The inputs to download or extract do not fit on the disk."""


class RunError(RuntimeError):
    """The work failed for a reason that the message explains. Exit code 1."""


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known`, or an empty string."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
