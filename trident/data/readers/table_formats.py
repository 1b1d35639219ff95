"""Loading CSV, JSON Lines and Parquet files as tables of strings, and parsing list-valued cells."""

import ast
import csv
import io
import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trident.data.diagnostics import ValidationReport, check_label_file_size
from trident.data.labels import escape_label
from trident.data.readers.columns import REQUIRED_ROLES, find_columns, parse_columns_option
from trident.errors import InputError
from trident.files import read_text

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*CSV_SUFFIXES, ".jsonl", ".parquet")

_CSV_DELIMITERS = ",;\t|"
_MAX_LINES_BEFORE_HEADER = 50
_FORMULA = re.compile(r"'*[=+\-@]")
# The start of a JSON or Python container, of a bracketed list, or of an R vector.
_CONTAINER = re.compile(r"""[\[{]+\s*['"]|\[.*\]$|\{.*\}$|c?\(\s*['"].*\)$""", re.DOTALL)
_QUOTED_ITEM = r"""'([^'\\]*)'|"([^"\\]*)\""""

Record = tuple[int, list[str]]  # the line or row number, and the cells


@dataclass(frozen=True)
class Table:
    """A header and rows of strings, whatever format they were stored in."""

    name: str  # the file's path, for messages
    image_root: Path | None  # where images are looked up; None if all paths are absolute
    header: list[str]
    header_line: int
    records: list[Record]


def read_table(path: Path, columns: str | None, report: ValidationReport) -> Table:
    """Load the file at `path`. The `--columns` value `columns` helps to locate a CSV header."""
    check_label_file_size(path)
    if path.suffix.lower() in CSV_SUFFIXES:
        (header_line, header), *records = _iter_csv_records(path, columns, report)
        return Table(str(path), path.parent, header, header_line, records)
    objects = (
        _read_parquet(path) if path.suffix.lower() == ".parquet" else _read_jsonl(path, report)
    )
    header = list(dict.fromkeys(key for object_ in objects.values() for key in object_))
    records = [
        (number, [format_cell(object_.get(key)) for key in header])
        for number, object_ in objects.items()
    ]
    return Table(str(path), path.parent, header, 1, records)


def format_cell(value: Any) -> str:
    """Return a typed value as a CSV cell: empty for null and NaN, and JSON for a container."""
    if hasattr(value, "tolist"):  # a numpy scalar or array
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas stores ints with nulls as floats
        return str(int(value))
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes):
        return "<bytes>"
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False, skipkeys=True, default=format_cell)
    if isinstance(value, list | tuple | set):
        items = sorted(value, key=str) if isinstance(value, set) else value
        return json.dumps(items, ensure_ascii=False, default=format_cell)
    return str(value).strip()


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would execute `cell` as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def escape_cell(cell: str) -> str:
    """Escape `cell` so that it is read back literally, not as a formula or a missing value."""
    return escape_label(escape_formula(cell))


def parse_container(cell: str) -> list[str] | None:
    """Return the items of a cell such as `["a", "b"]` or `{"choices": ["a"]}`; None if it is text.

    Raises ValueError if the cell is a container whose items cannot be identified.
    """
    if not _CONTAINER.match(cell):
        return None
    content = cell.removeprefix("c")[1:-1]
    # This comes first because Python would concatenate the strings in numpy's ['a' 'b'].
    if cell[-1] in "]})" and not re.sub(rf"{_QUOTED_ITEM}|[\s,]", "", content):
        return [single or double for single, double in re.findall(_QUOTED_ITEM, content)]
    for parse in (json.loads, ast.literal_eval):
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return list(_iter_items(parse(cell)))
    if not re.search(r"""["\[\]{}=]|:(?!//)|(^|,)\s*'""", content):  # [a, b], or PostgreSQL's {a,b}
        return [item.strip() for item in content.split(",")]
    raise ValueError(f"{cell[:60]!r} is neither plain text nor a list of values.")


def _iter_items(value: object) -> Iterator[str]:
    """Yield the scalars in nested lists and single-key objects. Raise TypeError for the rest."""
    if isinstance(value, dict):
        if len(value) != 1 or not isinstance(item := next(iter(value.values())), str | list | dict):
            raise TypeError
        yield from _iter_items(item)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _iter_items(item)
    else:
        yield format_cell(value)


def _read_jsonl(path: Path, report: ValidationReport) -> dict[int, dict[str, Any]]:
    objects = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                objects[line_number] = value
        if line.strip() and line_number not in objects:
            message = "not a JSON object. Write one object per line."
            report.add_error("invalid rows", f"{path}:{line_number}", message)
    if not objects:
        report.raise_errors()
    return objects


def _read_parquet(path: Path) -> dict[int, dict[str, Any]]:
    # Imported here because training must run on hosts without pyarrow.
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as file:
            return dict(enumerate(parquet.ParquetFile(file).read().to_pylist(), 1))
    except (ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _iter_csv_records(
    path: Path, columns: str | None, report: ValidationReport
) -> Iterator[Record]:
    """Yield the header and then each non-empty row, with the line on which it starts."""
    lines = io.StringIO(read_text(path)).readlines()
    header_index, delimiter, header = _find_header(lines, parse_columns_option(columns))
    yield header_index + 1, header
    reader = csv.reader(
        islice(lines, header_index + 1, None), delimiter=delimiter, skipinitialspace=True
    )
    line_number = header_index + 2
    try:
        for cells in reader:
            last_line_number = header_index + 1 + reader.line_num
            # An unclosed quote makes one multi-line cell of the following rows. Strict parsing
            # tells that apart from a legitimate multi-line cell.
            if any("\n" in cell and cell.count(delimiter) >= 2 for cell in cells):
                row_lines = lines[line_number - 1 : last_line_number]
                list(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != header:  # concatenated files repeat the header
                yield line_number, list(map(_unescape_formula, cells))
            line_number = last_line_number + 1
    except csv.Error as error:
        message = f"{error}. Check for an unclosed quote."
        report.add_error("invalid rows", f"{path}:{line_number}", message)


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _find_header(
    lines: Sequence[str], explicit_names: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and cells of the first line with all the required columns.

    If there is none, return the closest line, so that the error can list its columns.
    """
    best_score, best_candidate = (0, 0), (0, ",", list[str]())
    for index, line in enumerate(lines[:_MAX_LINES_BEFORE_HEADER]):
        for delimiter in _CSV_DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip() for cell in cells]
            roles = find_columns(header, explicit_names).keys()
            if roles >= set(REQUIRED_ROLES):
                return index, delimiter, header
            if (score := (len(roles), len(header))) > best_score:
                best_score, best_candidate = score, (index, delimiter, header)
    return best_candidate
