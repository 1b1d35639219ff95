"""Resolving a table's image cells to files.

A cell contains one or more references. A reference is a path, a file name, an id or a URL.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote

from trident.data.diagnostics import ValidationReport, format_examples
from trident.data.images import IMAGE_SUFFIXES, find_existing_path, find_images, is_image
from trident.data.labels import normalize_label
from trident.data.readers.table_formats import Table, parse_container
from trident.errors import InputError

MASK_NAME = re.compile(r"(mask|segmentation|trimap|annotation|depth)s?", re.IGNORECASE)

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to uploaded files
_NUMBER = re.compile(r"0*(\d+?)(\.0+)?")  # spreadsheets drop leading zeros, and pandas appends .0
_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})(?![a-z0-9])"
_SEPARATOR = r"[\s,;|~^+#]"
# Paths and URLs can contain separators, so a list is cut only before a URL or after a file name.
_BEFORE_URL = re.compile(rf"(?<!{_SEPARATOR}){_SEPARATOR}++(?=[a-z][a-z0-9]*://)", re.IGNORECASE)
_AFTER_FILE_NAME = re.compile(
    rf"({_SUFFIX}(?:\?[^\s,;|]*+)?)(?:{_SEPARATOR}|:|&(?!\w+=))++(?=.*?{_SUFFIX})",
    re.IGNORECASE | re.DOTALL,
)
_ID_SEPARATOR = re.compile(r"\s*[,;|\n]\s*")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")

_Key = tuple[str, ...]


class _Match(NamedTuple):
    path: Path
    depth: int  # how many of the file's parent directories the reference also names


def split_image_cell(cell: str) -> list[str]:
    """Return the references in `cell`: the items of a JSON list, or delimited paths and URLs."""
    with suppress(ValueError):  # an unparsable cell is reported later, as a missing file
        if items := [item for item in parse_container(cell) or () if item]:
            return items
    return [
        reference
        for part in _BEFORE_URL.split(cell.strip(",;|"))
        for reference in _AFTER_FILE_NAME.sub("\\1\0", part).split("\0")
    ]


def resolve_image_cells(
    table: Table, lines: Mapping[str, int], report: ValidationReport
) -> dict[str, list[Path]]:
    """Map each cell in `lines` (cell -> first line) to its files.

    A reference that matches no file keeps its literal path, which is later reported as missing.
    """
    if table.image_root is None:
        return {cell: list(map(Path, parse_container(cell) or [cell])) for cell in lines}
    index = _ImageIndex(table.image_root)
    references = {cell: index.split_cell(cell) for cell in lines}
    reference_lines: dict[str, int] = {}
    for cell, line in lines.items():
        for reference in references[cell]:
            reference_lines.setdefault(reference, line)
    paths = _resolve_references(table.name, index, reference_lines, report)
    return {cell: [paths[item] for item in items] for cell, items in references.items()}


def _resolve_references(
    table_name: str, index: "_ImageIndex", lines: Mapping[str, int], report: ValidationReport
) -> dict[str, Path]:
    literal_paths = {reference: index.get_literal_path(reference) for reference in lines}
    existing = {reference: path for reference, path in literal_paths.items() if index.is_file(path)}
    if len(existing) == len(lines):
        return existing

    candidates = _find_candidates(index, [item for item in lines if item not in existing], existing)
    ambiguities = [
        f"line {lines[reference]}, {reference!r}, may be {matches[0].path} or {matches[1].path}"
        for reference, matches in candidates.items()
        if len(matches) > 1
    ]
    if ambiguities:
        raise InputError(
            f"{table_name}: {len(ambiguities):,} of its images match several files "
            f"({format_examples(ambiguities)}). Write each image's path relative to {index.root}, "
            "or move the other files away."
        )

    matches = {reference: matches[0] for reference, matches in candidates.items() if matches}
    paths = _reject_substitutes(index, matches, existing)
    missing = [
        f"line {lines[reference]}, {reference[:200]!r}"
        for reference in candidates
        if reference not in paths
    ]
    if len(missing) > max(3, len(lines) / 2):
        raise InputError(
            f"{table_name}: {len(missing):,} of its {len(lines):,} images match no file under "
            f"{index.root} by path, name or id ({format_examples(missing)}). URLs are not "
            "downloaded, and directories such as masks/ are not searched. Put the images in that "
            "directory and write their relative paths, or name the right column with --columns."
        )
    report.add_summary_warning(
        "Images found by name or id",
        [f"{reference!r} is {path}" for reference, path in paths.items()],
    )
    return literal_paths | paths


def _find_candidates(
    index: "_ImageIndex", references: list[str], existing: Mapping[str, Path]
) -> dict[str, list[_Match]]:
    """Return the best matches of each of `references`, none of which is a literal path.

    If similar references in `existing` are literal paths, the file is probably missing, so only
    a difference in letter case is accepted.
    """
    directories = {_get_pattern(reference): path.parent for reference, path in existing.items()}
    path_styles = set(map(_get_path_style, existing)) - {None}
    candidates = {}
    for reference in references:
        if directory := directories.get(_get_pattern(reference)):
            candidates[reference] = index.find_in_directory(directory, reference)
            continue
        candidates[reference] = index.find_best_matches(reference)
        if _get_path_style(reference) in path_styles:
            full_depth = len(_split_reference(reference)) - 1
            candidates[reference] = [
                match for match in candidates[reference] if match.depth == full_depth
            ]
    return candidates


def _reject_substitutes(
    index: "_ImageIndex", matches: Mapping[str, _Match], existing: Mapping[str, Path]
) -> dict[str, Path]:
    """Drop the matches that stand in for a missing image, such as its mask or its thumbnail.

    The evidence is how the table's other references were resolved. A match is dropped if:
    - it is under a directory such as masks/ that the reference does not name;
    - its directory also has unused files named like images that were found elsewhere;
    - it needs another suffix, while other references with its suffix match as written; or
    - a different reference resolves to the same file.
    """
    paths = {**existing, **{reference: match.path for reference, match in matches.items()}}
    suffixes = {reference: Path(_split_reference(reference)[-1]).suffix for reference in paths}
    exact_suffixes = {
        suffix
        for reference, suffix in suffixes.items()
        if suffix == paths[reference].suffix.lower()
    }
    variant_roots = index.find_variant_roots(paths)
    distinct_uses = {(path, _split_reference(reference)) for reference, path in paths.items()}
    use_counts = Counter(path for path, _ in distinct_uses)
    return {
        reference: path
        for reference, (path, depth) in matches.items()
        if (path.parents[depth], depth) not in variant_roots
        and (
            suffixes[reference] == path.suffix.lower() or suffixes[reference] not in exact_suffixes
        )
        and use_counts[path] == 1
        and index.get_mask_directories(path).issubset(_split_reference(reference))
    }


def _get_pattern(reference: str) -> tuple[str, bool]:
    """Return the directory part of `reference`, and whether it has an image suffix."""
    parent, _, name = reference.replace("\\", "/").rpartition("/")
    return parent, is_image(Path(name))


def _get_path_style(reference: str) -> str | None:
    """Return the path's anchor ("" if it is relative), or None for a URL or a bare name."""
    path = PureWindowsPath(reference)
    return path.anchor if len(path.parts) > 1 and "://" not in reference else None


def _split_reference(reference: str) -> tuple[str, ...]:
    """Return the case-folded path components. A URL may have the path in a query parameter."""
    path, _, query = reference.replace("\\", "/").partition("?")
    values = (unquote(parameter.partition("=")[2]) for parameter in query.split("&"))
    path = next((value for value in values if is_image(Path(value))), unquote(path))
    return PurePosixPath(_fold_case(path)).parts or ("",)


def _fold_case(text: str) -> str:
    return normalize_label(text).casefold()


def _iter_name_keys(name: str) -> Iterator[_Key]:
    """Yield the index keys of a file name, from the strictest to the loosest."""
    stem = name.rpartition(".")[0] if is_image(Path(name)) else name
    yield "name", name
    yield "stem", stem
    if number := _NUMBER.fullmatch(stem):
        yield "number", number[1]


class _ImageIndex:
    """The images under `root`. The directory tree is scanned only if a lookup needs it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.get_literal_path = cache(self._get_literal_path)
        self.is_file = cache(os.path.isfile)  # Path.is_file raises on long names
        self._files_by_directory: dict[Path, dict[str, Path]] = {}

    def split_cell(self, cell: str) -> list[str]:
        """Like `split_image_cell`, but keep a literal path whole, and also split lists of ids."""
        if self.is_file(self.get_literal_path(cell)):
            return [cell]
        references = split_image_cell(cell)
        ids = _ID_SEPARATOR.split(cell)
        is_id_list = (
            references == [cell]
            and len(ids) > 1
            and not _THOUSANDS.fullmatch(cell)
            and (any("/" in item for item in ids[:-1]) or not self.find_best_matches(cell))
            and all(map(self.find_best_matches, ids))
        )
        return ids if is_id_list else references

    def find_in_directory(self, directory: Path, reference: str) -> list[_Match]:
        """Return the file in `directory` whose name differs from `reference` only in case."""
        if directory not in self._files_by_directory:
            files = {_fold_case(path.name): path for path in directory.glob("*")}
            self._files_by_directory[directory] = files
        path = self._files_by_directory[directory].get(_split_reference(reference)[-1])
        return [_Match(path, 0)] if path else []

    def find_best_matches(self, reference: str) -> list[_Match]:
        """Return the files that match by the strictest key, and then by the most directories.

        Among equal matches, those directly in `root` or `root/images` are preferred.
        """
        *parents, name = _split_reference(reference)
        original_name = _UPLOAD_PREFIX.sub("", name)
        for key in (*_iter_name_keys(name), *_iter_name_keys(original_name), ("uploaded", name)):
            for start in range(len(parents) + 1):
                if paths := self._files_by_key.get((*key, *parents[start:])):
                    default_directories = (self.root, self.root / "images")
                    paths = [path for path in paths if path.parent in default_directories] or paths
                    return [_Match(path, len(parents) - start) for path in paths[:2]]
        return []

    def find_variant_roots(self, paths: Mapping[str, Path]) -> set[tuple[Path, int]]:
        """Return the directories, such as masks/, that mirror the files in `paths`.

        `(directory, depth)` is returned if, `depth` levels below it, there is an unused file with
        the same stem and the same `depth` parent directories as a used one.
        """
        used_roots: dict[_Key, set[Path]] = defaultdict(set)
        used_paths = set(paths.values())
        for path in used_paths:
            if path.is_relative_to(self.root):
                *parents, name = self._split_path(path)
                *_, key = _iter_name_keys(name)
                for depth in range(len(parents) + 1):
                    used_roots[*key, *parents[len(parents) - depth :]].add(path.parents[depth])
        return {
            (root, depth)
            for key, roots in used_roots.items()
            for path in self._files_by_key.get(key, ())
            if path not in used_paths and (root := path.parents[depth := len(key) - 2]) not in roots
        }

    def get_mask_directories(self, path: Path) -> set[str]:
        """Return the case-folded names such as "masks" between `root` and the file at `path`.

        Those above an `images` directory, as in segmentation/images/, name a task instead.
        """
        parents = reversed(self._split_path(path)[:-1])
        return set(filter(MASK_NAME.fullmatch, takewhile(lambda name: name != "images", parents)))

    def _get_literal_path(self, reference: str) -> Path:
        """Return `reference` relative to `root`, or to `root/images` if it exists only there."""
        path = reference.replace("\\", "/")
        return find_existing_path((self.root, path), (self.root / "images", path))

    def _split_path(self, path: Path) -> list[str]:
        return list(map(_fold_case, path.parts[len(self.root.parts) :]))

    @cached_property
    def _files_by_key(self) -> dict[_Key, list[Path]]:
        """Files by name key plus each suffix of their parents, so a lookup takes constant time."""
        files = defaultdict(list)
        for path in find_images(self.root):
            *parents, name = self._split_path(path)
            for key in (*_iter_name_keys(name), ("uploaded", _UPLOAD_PREFIX.sub("", name))):
                for start in range(len(parents) + 1):
                    files[*key, *parents[start:]].append(path)
        return files
