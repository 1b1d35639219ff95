"""The standard layout of the CZSL benchmarks: images/, three pair lists and a .t7 metadata file."""

import pickle
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from trident.data.dataset import SPLIT_NAMES, Pair, PairLists, Row, parse_split_name
from trident.data.diagnostics import ValidationReport, check_label_file_size
from trident.data.images import find_existing_path
from trident.data.labels import format_pair, get_label_key, normalize_label
from trident.errors import InputError
from trident.files import read_text, write_text

PAIRS_DIRECTORY = "compositional-split-natural"
METADATA_FILE = "metadata_compositional-split-natural.t7"

_METADATA_KEYS = ("image", "attr", "obj", "set")
_EXCLUDED = "NA"  # as the attribute or the split of a row that is not part of the benchmark
_PAIR_SEPARATORS = ("\t", "+", ",", ";", " ")  # space is last, because labels may contain spaces


def has_layout(directory: Path) -> bool:
    return (directory / METADATA_FILE).exists() or (directory / PAIRS_DIRECTORY).exists()


def read_layout(directory: Path, report: ValidationReport) -> tuple[list[Row], PairLists]:
    """Return the benchmark's rows, and those of its pair lists that are readable."""
    pair_lists = {}
    for split_name in SPLIT_NAMES:
        with report.collect_errors():
            pair_lists[split_name] = _read_pair_list(_get_pairs_path(directory, split_name), report)
    rows: list[Row] = []
    with report.collect_errors():
        rows = list(_iter_rows(directory, report))
    if len(pair_lists) == len(SPLIT_NAMES):
        rows = _filter_listed_rows(rows, pair_lists, report)
    return rows, pair_lists


def write_layout(directory: Path, entries: Iterable[tuple[str, Pair, str]]) -> None:
    """Write the pair lists and metadata for `entries` of (path under images/, pair, split name)."""
    import torch

    entries = list(entries)
    for split_name in SPLIT_NAMES:
        pairs = sorted({pair for _, pair, split in entries if split == split_name})
        separator = "+" if any(" " in label for pair in pairs for label in pair) else " "
        text = "".join(separator.join(pair) + "\n" for pair in pairs)
        write_text(_get_pairs_path(directory, split_name), text)
    records = [
        dict(zip(_METADATA_KEYS, (image, *pair, split), strict=True))
        for image, pair, split in entries
    ]
    torch.save(records, directory / METADATA_FILE)


def _get_pairs_path(directory: Path, split_name: str) -> Path:
    return directory / PAIRS_DIRECTORY / f"{split_name}_pairs.txt"


def _read_pair_list(path: Path, report: ValidationReport) -> dict[Pair, str]:
    """Map each pair to its "file:line". The separator is the one that parses the most lines."""
    check_label_file_size(path)
    text = read_text(path)
    lines = {
        line_number: line
        for line_number, line in enumerate(text.split("\n"), 1)
        if normalize_label(line).strip(",; ")
    }
    separator = max(
        (candidate for candidate in _PAIR_SEPARATORS if candidate in text),
        key=lambda candidate: sum(
            len(_split_line(line, candidate)) == 2 for line in lines.values()
        ),
        default=" ",
    )
    locations: dict[Pair, str] = {}
    for line_number, line in lines.items():
        match _split_line(line, separator if separator in line else " "):
            case [attribute, object_]:
                locations.setdefault((attribute, object_), f"{path}:{line_number}")
            case _:
                report.add_error(
                    "invalid pair lines",
                    f"{path}:{line_number}",
                    f"{line.strip()[:80]!r} is not an attribute and an object separated by "
                    f"{separator!r}. If labels have spaces, write attribute+object on every line.",
                )
    return locations


def _split_line(line: str, separator: str) -> list[str]:
    fields = line.split() if separator == " " else line.split(separator)
    return [label for field in fields if (label := normalize_label(field).strip('"'))]


class _PlainDataUnpickler(pickle.Unpickler):
    """Loads only lists, dicts, strings and numbers. It imports nothing, so it can run no code."""

    def find_class(self, module_name: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module_name}.{name} is not plain data")


def _load_torch_file(path: Path) -> object:
    """Load a file that torch.save wrote, without running any code in it."""
    if zipfile.is_zipfile(path):
        import torch  # takes seconds to import, and the other readers do not need it

        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, weights_only=True, map_location="cpu")
    # torch.load(weights_only=True) rejects the format from before torch 1.6, which older
    # benchmarks use. It is a series of pickles: magic number, version, system information, data.
    with path.open("rb") as file:
        return [_PlainDataUnpickler(file, encoding="utf-8").load() for _ in range(4)][-1]


def _read_metadata(path: Path) -> list[Any]:
    check_label_file_size(path)
    try:
        records = _load_torch_file(path)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise InputError(
            f"{path}: this is not a pickle of plain data, and may contain code. Nothing in it was "
            "executed. Save a list of dicts of strings with torch.save."
        ) from None
    except Exception as error:  # torch raises many exception types for a corrupt file
        cause = f"corrupt, or not written by torch.save ({type(error).__name__})"
        raise InputError(f"{path}: {cause}. Copy it again.") from None
    if not isinstance(records, list | tuple):
        raise InputError(f"{path}: expected a list of dicts with {', '.join(_METADATA_KEYS)}.")
    return list(records)


def _iter_rows(directory: Path, report: ValidationReport) -> Iterator[Row]:
    path, locator, excluded_rows = directory / METADATA_FILE, _ImageLocator(directory), []
    for row_number, record in enumerate(_read_metadata(path), 1):
        location = f"{path}:row {row_number}"
        fields: Any = [
            record.get(key) if isinstance(record, dict) else None for key in _METADATA_KEYS
        ]
        image, attribute, object_, split_text = fields
        if _EXCLUDED in (attribute, split_text):
            excluded_rows.append(f"row {row_number}")
        elif not all(isinstance(field, str) and field.strip() for field in fields):
            message = f"expected a string for each of {', '.join(_METADATA_KEYS)}."
            report.add_error("invalid rows", location, message)
        elif split_name := parse_split_name(split_text):
            pair = normalize_label(attribute), normalize_label(object_)
            yield Row(location, locator.locate_image(image, record), pair, split_name)
        else:
            message = f"the split is {split_text!r}. It must be train, val, test or NA."
            report.add_error("invalid rows", location, message)
    report.add_summary_warning("Rows skipped because their attribute or split is NA", excluded_rows)


def _filter_listed_rows(
    rows: list[Row], pair_lists: PairLists, report: ValidationReport
) -> list[Row]:
    """Drop rows whose pair is in no list. Report an error if a list only spells it differently."""
    locations = {pair: line for pairs in pair_lists.values() for pair, line in pairs.items()}
    row_pairs = {row.pair for row in rows}
    row_pair_by_key = {tuple(map(get_label_key, pair)): pair for pair in row_pairs}
    for pair, location in locations.items():
        row_pair = row_pair_by_key.get(tuple(map(get_label_key, pair)))
        if row_pair and pair not in row_pairs:
            message = (
                f"{format_pair(pair)} is spelled {format_pair(row_pair)} in {METADATA_FILE}. "
                "Use one spelling."
            )
            report.add_error("inconsistently spelled pairs", location, message)
    report.add_summary_warning(
        "Rows skipped because their pair is in no list",
        [f"{row.image.name}, {format_pair(row.pair)}" for row in rows if row.pair not in locations],
    )
    return [row for row in rows if row.pair in locations]


class _ImageLocator:
    """Finds a row's file, whether the copy's directory names use spaces or underscores."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._resolve_directory_cached = cache(self._resolve_directory)
        self._list_children_cached = cache(self._list_children)

    def locate_image(self, image: str, record: Mapping[str, Any]) -> Path:
        path = self._resolve_file(f"images/{image}")
        # In UT-Zappos, "_image" is the file's path in the original archive.
        if isinstance(archive_path := record.get("_image"), str) and not path.exists():
            for directory_name in ("images", "_images", "ut-zap50k-images"):
                if (candidate := self._resolve_file(f"{directory_name}/{archive_path}")).exists():
                    return candidate
        return path

    def _resolve_file(self, relative_path: str) -> Path:
        parent, _, name = relative_path.replace("\\", "/").rpartition("/")
        directory = self._resolve_directory_cached(parent)
        return directory / name if name.isascii() else find_existing_path((directory, name))

    def _resolve_directory(self, relative_path: str) -> Path:
        directory = self._root
        for name in relative_path.split("/"):
            child = directory / name
            if not child.is_dir():
                child = self._list_children_cached(directory).get(_replace_spaces(name), child)
            directory = child
        return directory

    @staticmethod
    def _list_children(directory: Path) -> dict[str, Path]:
        return {_replace_spaces(child.name): child for child in directory.glob("*")}


def _replace_spaces(name: str) -> str:
    return normalize_label(name).replace(" ", "_")
