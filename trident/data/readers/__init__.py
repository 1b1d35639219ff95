"""Readers that turn a table or a directory into rows, without opening any image."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from trident.data.dataset import PairLists, Row
from trident.data.diagnostics import ValidationReport
from trident.data.labels import get_label_key
from trident.data.readers.directories import read_directory
from trident.data.readers.standard_layout import has_layout, read_layout
from trident.data.readers.table import parse_table
from trident.data.readers.table_formats import TABLE_SUFFIXES, read_table
from trident.errors import InputError


def read_rows(
    source: Path, columns: str | None, report: ValidationReport
) -> tuple[list[Row], PairLists | None]:
    """Return the rows of `source`, and its pair lists if it has the standard layout.

    `columns` is the value of `--columns`.
    """
    if has_layout(source):
        if columns is not None:
            raise InputError(f"--columns applies to a table, and {source} has none. Omit it.")
        return read_layout(source, report)
    if source.is_dir():
        rows = read_directory(source, columns, report)
    elif source.suffix.lower() in TABLE_SUFFIXES:
        rows = parse_table(read_table(source, columns, report), columns, report)
    else:
        raise InputError(
            f"{source} is neither a directory nor a CSV, JSON Lines or Parquet file. Extract an "
            "archive first, and save a spreadsheet as CSV UTF-8."
        )
    attributes = _unify_spellings([row.pair[0] for row in rows], report)
    objects = _unify_spellings([row.pair[1] for row in rows], report)
    return [
        replace(row, pair=(attributes[row.pair[0]], objects[row.pair[1]])) for row in rows
    ], None


def _unify_spellings(labels: list[str], report: ValidationReport) -> dict[str, str]:
    """Map each label to its most frequent spelling, such as "Red" to "red"."""
    counts = Counter(labels)
    by_frequency = sorted(counts, key=lambda label: (counts[label], label))
    spelling_by_key = {get_label_key(label): label for label in by_frequency}
    spellings = {label: spelling_by_key[get_label_key(label)] for label in counts}
    report.add_summary_warning(
        "Labels read in their most frequent spelling",
        [
            f"{label!r} as {spelling!r}"
            for label, spelling in spellings.items()
            if label != spelling
        ],
    )
    return spellings
