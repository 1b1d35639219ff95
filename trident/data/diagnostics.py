"""The errors and warnings that reading a dataset collects, and the size limits on input."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trident.errors import InputError

MAX_PIXELS = 250_000_000  # per image; the largest phone cameras produce 200 million
MAX_VOCABULARY_SIZE = 20_000  # attributes plus objects
MAX_LABEL_CHARACTERS = 200
MAX_LABEL_FILE_BYTES = 500_000_000

_MAX_ERRORS_PER_CATEGORY = 25
_MAX_EXAMPLES = 3


class ValidationReport:
    """Collects errors, which are raised together, and warnings, which do not stop a run."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._errors_by_category: dict[str, list[str]] = defaultdict(list)

    @property
    def has_errors(self) -> bool:
        return bool(self._errors_by_category)

    def add_error(self, category: str, location: object, message: str) -> None:
        """Record an error. `category` is a plural noun phrase, such as "missing images"."""
        self._errors_by_category[category].append(f"{location}: {message}")

    def add_summary_warning(self, description: str, items: Sequence[str]) -> None:
        """Record one warning with the count of `items` and a few examples, if there are any."""
        if items:
            self.warnings.append(f"{description}: {len(items):,} ({format_examples(items)}).")

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an InputError raised in the block, so that the next file can still be read."""
        try:
            yield
        except InputError as error:
            self._errors_by_category["unreadable files"].append(str(error))

    def raise_errors(self) -> None:
        """Raise one InputError that lists the recorded errors, if there are any.

        Each category is truncated separately, so that a frequent error does not hide a rare one.
        """
        lines = []
        for category, errors in self._errors_by_category.items():
            lines += errors[:_MAX_ERRORS_PER_CATEGORY]
            if len(errors) > _MAX_ERRORS_PER_CATEGORY:
                lines.append(f"... and {len(errors) - _MAX_ERRORS_PER_CATEGORY:,} more {category}.")
        if len(lines) > 1:
            lines.insert(0, f"{sum(map(len, self._errors_by_category.values())):,} errors:")
        if lines:
            raise InputError("\n".join(lines))


def format_examples(items: Sequence[str]) -> str:
    """Join the first few `items` for a message."""
    return "; ".join(items[:_MAX_EXAMPLES]) + ("; ..." if len(items) > _MAX_EXAMPLES else "")


def check_label_file_size(path: Path) -> None:
    """Raise InputError if the file at `path` is larger than MAX_LABEL_FILE_BYTES."""
    if path.is_file() and path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise InputError(
            f"{path}: over the limit of {MAX_LABEL_FILE_BYTES:,} bytes for a label file. "
            "Check that it is the right file."
        )
