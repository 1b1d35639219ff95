"""Tagging images with an attribute and an object, and streaming the tags to a CSV file."""

import csv
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from trident.data.images import iter_images
from trident.data.readers.table_formats import escape_formula
from trident.errors import InputError
from trident.files import compute_content_key, get_cache_directory, write_atomically, write_text
from trident.inference.calibration import build_pair_set, rank_pairs
from trident.inference.loading import (
    ImageEmbeddings,
    LoadedModel,
    check_readable,
    create_progress_bar,
)
from trident.inference.metadata import check_writable, hash_file
from trident.inference.tagging import WORD_TYPES, select_thresholds

_PROBABILITY_DIGITS = 6
_LOG_INTERVAL_SECONDS = 10  # between progress updates, when standard error is not a terminal


@dataclass(frozen=True)
class Tag:
    """The field names are the CSV file's columns, after `image`."""

    # None if a precision was requested and validation does not support it for this word.
    attribute: str | None
    object: str | None
    # These three are None for a model of release 0.1.
    attribute_probability: float | None
    object_probability: float | None
    familiar: bool | None  # whether the image is in distribution


class Tagger:
    def __init__(
        self, model: LoadedModel, precision: float | None, open_world: bool | None
    ) -> None:
        """Print a note for each word type that has no threshold for `precision`."""
        metadata = model.metadata
        self._model, self._precision = model, precision
        self._calibration = metadata.get_calibration(open_world)
        self._pair_set = build_pair_set(
            metadata.vocabulary, metadata.seen_pairs, metadata.unseen_pairs, open_world
        )
        self._thresholds: dict[str, float] = {}
        if precision is None:
            return
        for word_type, threshold in select_thresholds(metadata, precision, open_world).items():
            if threshold is not None:
                self._thresholds[word_type] = threshold
                continue
            print(
                f"note: Validation supports no threshold for an {word_type} precision of "
                f"{precision:g}, so every {word_type} is left empty. The highest precision that "
                f"it supports is {self._get_max_precision(word_type):g}.",
                file=sys.stderr,
            )

    def build_tags(self, embedded: ImageEmbeddings) -> list[Tag]:
        metadata = self._model.metadata
        rankings = rank_pairs(
            self._model.ensemble, embedded.embeddings, self._pair_set, self._calibration, 1
        )
        probabilities = rankings.word_probabilities
        word_ids = rankings.pairs[:, 0].tolist()
        probability_rows: list[Any] = (
            [(None, None)] * len(word_ids) if probabilities is None else probabilities.tolist()
        )
        rows = zip(word_ids, probability_rows, embedded.in_distribution.tolist(), strict=True)
        tags = []
        for (attribute_id, object_id), word_probabilities, familiar in rows:
            has_attribute, has_object = (
                self._precision is None
                or (familiar and probability >= self._thresholds.get(word_type, math.inf))
                for word_type, probability in zip(WORD_TYPES, word_probabilities, strict=True)
            )
            tags.append(
                Tag(
                    attribute=metadata.attributes[attribute_id] if has_attribute else None,
                    object=metadata.objects[object_id] if has_object else None,
                    attribute_probability=word_probabilities[0],
                    object_probability=word_probabilities[1],
                    familiar=familiar if metadata.familiarity else None,
                )
            )
        return tags

    def write_csv(self, paths: Sequence[Path], csv_path: Path) -> dict[str, Any]:
        """Tag the files and directories in `paths`. `csv_path` changes only once all are done."""
        _check_replaceable(csv_path)
        image_count = _count_images(paths)
        counts: Counter[str] = Counter()
        skipped: list[Path] = []
        with write_atomically(csv_path.resolve()) as temporary_path:
            # A file name may have bytes that are not UTF-8.
            with temporary_path.open(
                "w", encoding="utf-8", errors="backslashreplace", newline=""
            ) as file:
                csv.writer(file).writerow(["image", *(field.name for field in fields(Tag))])
                # Quoted, so that a spreadsheet that also splits at ";" finds no formula in a cell.
                writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
                for path, tag in self._iter_tags(paths, image_count, skipped):
                    writer.writerow(_format_row(path, tag))
                    counts.update(key for key in WORD_TYPES if getattr(tag, key) is not None)
                    counts.update(images=1, unfamiliar=tag.familiar is False)
            if not counts["images"]:
                raise InputError("None of these images can be read.")
            _check_replaceable(csv_path)  # It may have been edited during the run.
            with suppress(OSError):  # A read-only cache only makes the next run reject the file.
                write_text(_get_marker_path(temporary_path), "")
        return {
            "csv": csv_path,
            "images": counts["images"],
            "unfamiliar": counts["unfamiliar"],
            "skipped": skipped,
            "precision": self._precision,
            "words": {
                word_type: {
                    "tagged": counts[word_type],
                    "threshold": self._thresholds.get(word_type),
                    "max_precision": self._get_max_precision(word_type),
                }
                for word_type in WORD_TYPES
            },
        }

    def _iter_tags(
        self, paths: Sequence[Path], image_count: int, skipped: list[Path]
    ) -> Iterator[tuple[Path, Tag]]:
        """Yield each readable file's tag. Report the others, and append them to `skipped`."""
        files = (file for path in paths for file in _iter_image_files(path))
        interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
        with create_progress_bar(image_count, desc="Tagging", mininterval=interval) as progress:
            for chunk, embedded, errors in self._model.iter_file_embeddings(files, progress.update):
                for path, tag in zip(chunk, self.build_tags(embedded), strict=True):
                    if path in errors:
                        progress.write(f"skipped: {errors[path]}", sys.stderr)
                        skipped.append(path)
                    else:
                        yield path, tag

    def _get_max_precision(self, word_type: str) -> float | None:
        """Rounded down, so that requesting it succeeds."""
        bounds = self._calibration.precision_bounds.get(word_type, ())
        return max((math.floor(1000 * row["precision"]) / 1000 for row in bounds), default=None)


def _iter_image_files(path: Path) -> Iterator[Path]:
    return iter_images(path) if path.is_dir() else iter([path])


def _count_images(paths: Sequence[Path]) -> int:
    """Also raise InputError for a directory with no images and for an unreadable named file."""
    check_readable(path for path in paths if not path.is_dir())
    counts = [sum(1 for _ in _iter_image_files(path)) for path in paths]
    if 0 in counts:
        raise InputError(f"{paths[counts.index(0)]} contains no images.")
    return sum(counts)


def _format_row(path: Path, tag: Tag) -> list[object]:
    name = str(path)
    words = tag.attribute, tag.object
    probabilities = tag.attribute_probability, tag.object_probability
    return [
        name if escape_formula(name.lstrip()) == name else f"./{name}",  # still a valid path
        *(word and escape_formula(word) for word in words),
        *(value and round(value, _PROBABILITY_DIGITS) for value in probabilities),
        tag.familiar,
    ]


def _check_replaceable(csv_path: Path) -> None:
    """Accept a new or empty file, or an earlier output that nobody has edited."""
    if csv_path.exists() and not csv_path.is_file():
        raise InputError(f"{csv_path} is not a regular file. Pass a file's path as --csv.")
    check_writable(csv_path.resolve().parent, "--csv")
    if csv_path.exists() and csv_path.stat().st_size and not _get_marker_path(csv_path).exists():
        raise InputError(
            f"{csv_path} exists, and is not an unedited output of `trident predict`. "
            "Delete it, or pass another --csv."
        )


def _get_marker_path(csv_path: Path) -> Path:
    """Return the cache entry that exists if this package wrote the content of `csv_path`."""
    return get_cache_directory() / "tag-files" / compute_content_key(hash_file(csv_path))
