"""Turning a table into rows, and storing a pandas DataFrame as a table."""

import csv
import hashlib
import io
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trident.data.catalog import expand_user_path
from trident.data.dataset import Pair, Row, parse_split_name
from trident.data.diagnostics import ValidationReport
from trident.data.labels import (
    format_pair,
    get_label_key,
    is_missing_value,
    normalize_label,
    resolve_missing_labels,
)
from trident.data.readers.columns import (
    REQUIRED_ROLES,
    SplitFlags,
    find_split_flags,
    parse_columns_option,
    require_columns,
)
from trident.data.readers.image_lookup import resolve_image_cells, split_image_cell
from trident.data.readers.table_formats import (
    Table,
    escape_formula,
    format_cell,
    parse_container,
)
from trident.errors import InputError
from trident.files import write_text

# "/", "+" and "&" are not here, because "black/white" is commonly a label of its own.
_LABEL_SEPARATOR = re.compile(r"[,;|\n]")


@dataclass(frozen=True, slots=True)
class _Entry:
    """The cells of one table row, by role."""

    line: int
    image: str
    pair: Pair
    split: str
    group: str


def parse_table(table: Table, columns: str | None, report: ValidationReport) -> list[Row]:
    """Return one row for each image in `table`. `columns` is the value of `--columns`."""
    indices, flags = _assign_columns(table, columns)
    used_indices = _get_used_indices(indices, flags)
    report.add_summary_warning(
        "Columns not used",
        [
            repr(name)
            for index, name in enumerate(table.header)
            if name and index not in used_indices
        ],
    )
    entries = list(_iter_entries(table, indices, flags, report))
    entries = _drop_unlabelled(table, _parse_labels(table, entries, report), report)
    entries = _drop_without_split(table, entries, report)
    if flags:
        names = ", ".join(repr(table.header[index]) for index in flags.split_by_index)
        test_count = sum(entry.split == "test" for entry in entries)
        report.warnings.append(f"The split is read from {names}: {test_count:,} rows are in test.")

    first_lines = {entry.image: entry.line for entry in entries[::-1]}
    paths = resolve_image_cells(table, dict(reversed(first_lines.items())), report)
    rows = []
    for entry in entries:
        location = f"{table.name}:{entry.line}"
        group = None if is_missing_value(entry.group) else normalize_label(entry.group).casefold()
        if group is None and len(paths[entry.image]) > 1:
            group = f"Cell {location}"  # the capital avoids a clash with a case-folded group name
        split = parse_split_name(entry.split)
        rows += [Row(location, path, entry.pair, split, group) for path in paths[entry.image]]
    return rows


def write_dataframe_table(frame: Any, directory: Path, columns: str | None = None) -> Path:
    """Validate the pandas DataFrame `frame`, store it as a CSV file in `directory`, and return it.

    The file name is a digest of the content, so an equal frame gives the same path. Relative image
    paths are resolved against the working directory. Only the columns that the reader uses are
    stored, under their original names, so the same `columns` value applies to the file.
    """
    if not hasattr(frame, "itertuples"):
        raise InputError(f"dataset must be a pandas DataFrame, not {type(frame).__name__}.")
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    values = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    records = [(position, list(map(format_cell, row))) for position, row in enumerate(values)]
    table = Table("DataFrame", None, [str(name).strip() for name in frame.columns], 0, records)

    report = ValidationReport()
    indices, flags = _assign_columns(table, columns)
    for _, cells in records:
        cells[indices["image"]] = _make_absolute(cells[indices["image"]])
    rows = parse_table(table, columns, report)
    for row in rows:
        if not os.path.isfile(row.image):  # noqa: PTH113 (Path.is_file raises on long names)
            message = f"the image {row.image} is missing. The column must contain file paths."
            report.add_error("missing images", row.location, message)
    report.raise_errors()
    if not rows:
        raise InputError("The DataFrame has no labelled rows.")

    used_indices = sorted(_get_used_indices(indices, flags))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(table.header[index] for index in used_indices)
    writer.writerows(
        [escape_formula(cells[index]) for index in used_indices] for _, cells in records
    )
    try:
        digest = hashlib.sha256(buffer.getvalue().encode()).hexdigest()[:12]
    except UnicodeEncodeError as error:
        excerpt = error.object[max(0, error.start - 20) : error.end + 20]
        raise InputError(f"The DataFrame has text that is not UTF-8, near {excerpt!a}.") from None
    path = directory.absolute() / f"dataframe-{digest}.csv"
    try:
        write_text(path, buffer.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write the DataFrame to {path}: {error.strerror}.") from None
    return path


def _make_absolute(cell: str) -> str:
    """Return the image cell with each of its paths made absolute."""
    if is_missing_value(cell):
        return ""
    references = [cell] if os.path.isfile(cell) else split_image_cell(cell)  # noqa: PTH113
    paths = [str(expand_user_path(reference).absolute()) for reference in references]
    return paths[0] if len(paths) == 1 else format_cell(paths)


def _assign_columns(table: Table, columns: str | None) -> tuple[dict[str, int], SplitFlags | None]:
    """Return each role's column index, and the Boolean split columns if no `set` column is used."""
    location = f"{table.name}:{table.header_line}" if table.header_line else table.name
    indices = require_columns(location, table.header, parse_columns_option(columns))
    rows = [cells for _, cells in table.records]
    if "set" in indices and any(_get_cell(cells, indices["set"]) for cells in rows):
        return indices, None
    required_indices = [indices[role] for role in REQUIRED_ROLES]
    return indices, find_split_flags(location, table.header, rows, required_indices)


def _get_used_indices(indices: Mapping[str, int], flags: SplitFlags | None) -> set[int]:
    return {*indices.values(), *(flags.split_by_index if flags else ())}


def _get_cell(cells: Sequence[str], index: int | None) -> str:
    return cells[index] if index is not None and index < len(cells) else ""


def _iter_entries(
    table: Table, indices: Mapping[str, int], flags: SplitFlags | None, report: ValidationReport
) -> Iterator[_Entry]:
    """Yield the well-formed rows, and report an error for each of the others."""
    last_required_index = max(indices[role] for role in REQUIRED_ROLES)
    for line, cells in table.records:
        image, attribute, object_, split, group = (
            _get_cell(cells, indices.get(role)) for role in (*REQUIRED_ROLES, "set", "group")
        )
        try:
            if any(cells[len(table.header) :]):
                raise ValueError(
                    "more cells than the header. Quote cells that contain the delimiter."
                )
            if len(cells) <= last_required_index or not image:
                empty_roles = [
                    role for role in REQUIRED_ROLES if not _get_cell(cells, indices[role])
                ]
                raise ValueError(f"no {' or '.join(empty_roles)}. Fill it in, or remove the row.")
            if flags:
                split = flags.get_split(cells)
            elif not (parse_split_name(split) or is_missing_value(split)):
                raise ValueError(f"the split is {split!r}. It must be train, val, test or NA.")
        except ValueError as error:
            report.add_error("invalid rows", f"{table.name}:{line}", str(error))
        else:
            yield _Entry(line, image, (attribute, object_), split, group)


def _parse_labels(
    table: Table, entries: Sequence[_Entry], report: ValidationReport
) -> list[_Entry]:
    """Unwrap and normalise the label cells. Skip the entries that have several labels in a cell."""
    attributes, objects = (
        _parse_label_column(entry.pair[side] for entry in entries) for side in (0, 1)
    )
    single_label_entries, multi_label_entries = [], []
    for entry in entries:
        match attributes[entry.pair[0]], objects[entry.pair[1]]:
            case (ValueError() as error, _) | (_, ValueError() as error):
                message = f"{error} Write one label in the cell."
                report.add_error("invalid labels", f"{table.name}:{entry.line}", message)
            case [attribute], [object_]:
                single_label_entries.append(replace(entry, pair=(attribute, object_)))
            case _:
                multi_label_entries.append(entry)
    examples = [f"line {entry.line}, {format_pair(entry.pair)}" for entry in multi_label_entries]
    if len(examples) > len(entries) / 2:
        raise InputError(
            f"{table.name}: {len(examples):,} of {len(entries):,} rows have several labels in one "
            f"cell, such as {examples[0]}. Write one attribute and one object in each row."
        )
    report.add_summary_warning(
        "Rows skipped because a cell has several labels (write one row per label)", examples
    )
    return single_label_entries


def _parse_label_column(cells: Iterable[str]) -> dict[str, list[str] | ValueError]:
    """Map each distinct cell to its labels, or to the error from parsing it."""
    distinct_cells = set(cells)
    cell_keys = set(map(get_label_key, distinct_cells))
    labels: dict[str, list[str] | ValueError] = {}
    for cell in distinct_cells:
        try:
            labels[cell] = _parse_label_cell(cell, cell_keys)
        except ValueError as error:
            labels[cell] = error
    return labels


def _parse_label_cell(cell: str, cell_keys: Collection[str]) -> list[str]:
    """Return the distinct labels in `cell`, or one missing value.

    "red, blue" is two labels only if either is also a cell of its own, and so is in `cell_keys`.
    """
    if is_missing_value(normalize_label(cell)):
        return [normalize_label(cell)]
    items = parse_container(cell)
    if items is None:
        items = [item for item in _LABEL_SEPARATOR.split(cell) if item.strip()]
        if items and not any(get_label_key(item) in cell_keys for item in items):
            items = [cell]
    return list(dict.fromkeys(filter(None, map(normalize_label, items)))) or ["NA"]


def _drop_unlabelled(
    table: Table, entries: Sequence[_Entry], report: ValidationReport
) -> list[_Entry]:
    """Skip the entries whose attribute or object is a missing value."""
    empty_lines = [entry.line for entry in entries if not all(entry.pair)]
    if len(empty_lines) > len(entries) / 2:
        raise InputError(
            f"{table.name}:{empty_lines[0]}: no attribute or no object, here and in most rows. "
            "Fill in every row, also under merged cells, or name the right columns with --columns."
        )
    pairs = resolve_missing_labels([entry.pair for entry in entries], table.name)
    report.add_summary_warning(
        "Rows skipped because their attribute or object is missing",
        [
            f"line {entry.line}, {format_pair(entry.pair)}"
            for entry in entries
            if entry.pair not in pairs
        ],
    )
    return [replace(entry, pair=pairs[entry.pair]) for entry in entries if entry.pair in pairs]


def _drop_without_split(
    table: Table, entries: Sequence[_Entry], report: ValidationReport
) -> list[_Entry]:
    """Skip the entries whose split is NA. An empty split is an error unless all are empty."""
    report.add_summary_warning(
        "Rows skipped because their split is NA",
        [
            f"line {entry.line}"
            for entry in entries
            if entry.split and is_missing_value(entry.split)
        ],
    )
    entries_without_split = [entry for entry in entries if not entry.split]
    if not (entries_with_split := [entry for entry in entries if parse_split_name(entry.split)]):
        return entries_without_split
    for entry in entries_without_split:
        message = "no split, though other rows have one. Give every row a split, or none."
        report.add_error("rows with no split", f"{table.name}:{entry.line}", message)
    return entries_with_split
