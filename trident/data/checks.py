"""Validation of a dataset's rows, whichever reader produced them."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import median

from trident.data.dataset import SPLIT_NAMES, Pair, PairLists, Row
from trident.data.diagnostics import MAX_LABEL_CHARACTERS, MAX_VOCABULARY_SIZE, ValidationReport
from trident.data.labels import format_pair
from trident.errors import InputError

_INVALID_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MIN_PLACEHOLDER_LABELS = 4
# With fewer labels, a placeholder needs this many rows, and this multiple of the median picture's.
_MIN_PLACEHOLDER_ROWS, _MIN_PLACEHOLDER_ROW_RATIO = 8, 4
_MULTI_LABEL_FRACTION = 0.1  # of the pictures; above it, having several labels is normal


def check_vocabulary_size(pairs: Collection[Pair], source: Path) -> None:
    attributes, objects = get_vocabulary(pairs)
    if len(attributes) + len(objects) > MAX_VOCABULARY_SIZE:
        raise InputError(
            f"{source}: {len(attributes):,} attributes and {len(objects):,} objects are over the "
            f"limit of {MAX_VOCABULARY_SIZE:,} in total. Check that the labels are in the right "
            "columns."
        )


def check_labels(rows: Sequence[Row], report: ValidationReport) -> None:
    first_locations = {label: row.location for row in reversed(rows) for label in row.pair}
    for label, location in first_locations.items():
        if len(label) > MAX_LABEL_CHARACTERS:
            cause = f"is over the limit of {MAX_LABEL_CHARACTERS} characters"
        elif _INVALID_CHARACTER.search(label):
            cause = "holds a control character, or bytes that are not UTF-8"
        else:
            continue
        report.add_error("bad labels", location, f"the label {label[:40]!r} {cause}. Retype it.")


def drop_repeated_rows(rows: Sequence[Row], report: ValidationReport) -> list[Row]:
    """Return `rows` without those that repeat an earlier row's image, pair and split."""
    first_rows: dict[tuple[str, Pair, str | None], Row] = {}
    repeated = [
        row.location.rpartition("/")[2]
        for row in rows
        if first_rows.setdefault((os.path.normpath(row.image), row.pair, row.split), row) is not row
    ]
    report.add_summary_warning("Rows left out because they repeat an earlier one", repeated)
    return list(first_rows.values())


def drop_placeholders(
    rows: Sequence[Row],
    digests: Mapping[Path, str],
    clusters: Mapping[str, str],
    report: ValidationReport,
) -> list[Row]:
    """Return `rows` without placeholders, such as a "no photo" picture under many labels."""
    placeholders, multi_label = _find_placeholders(
        rows, [clusters[digests[row.image]] for row in rows]
    )
    if 2 * sum(map(len, placeholders)) > len(rows):
        # Most of the data looks alike, so only identical files are evidence of a placeholder.
        placeholders, multi_label = _find_placeholders(rows, [digests[row.image] for row in rows])
    for description, pictures in (
        (
            "Placeholder images left out, because one picture has many labels or copies",
            placeholders,
        ),
        ("Pictures that have several labels, kept with all of them", multi_label),
    ):
        report.add_summary_warning(
            description,
            [
                f"{matches[0].image}, in {len(matches):,} rows "
                f"with {len({row.pair for row in matches}):,} labels"
                for matches in pictures
            ],
        )
    dropped = {row for matches in placeholders for row in matches}
    return [row for row in rows if row not in dropped]


def _find_placeholders(
    rows: Sequence[Row], picture_ids: Sequence[str]
) -> tuple[list[list[Row]], list[list[Row]]]:
    """Return the rows of each placeholder, and of each other picture that has several labels.

    A placeholder has several labels, and far more labels or rows than is normal in the dataset.
    """
    rows_by_picture = defaultdict(list)
    for row, picture_id in zip(rows, picture_ids, strict=True):
        rows_by_picture[picture_id].append(row)
    pictures = list(rows_by_picture.values())
    label_counts = [len({row.pair for row in matches}) for matches in pictures]
    min_label_count = _MIN_PLACEHOLDER_LABELS
    median_row_count = median([len(matches) for matches in pictures] or [0])
    min_row_count = max(_MIN_PLACEHOLDER_ROWS, _MIN_PLACEHOLDER_ROW_RATIO * median_row_count)
    if sum(count > 1 for count in label_counts) > max(2, _MULTI_LABEL_FRACTION * len(pictures)):
        min_label_count = max(2 * min_label_count, len({row.pair for row in rows}) // 2)
        min_row_count = math.inf
    placeholders: list[list[Row]] = []
    multi_label: list[list[Row]] = []
    for matches, count in zip(pictures, label_counts, strict=True):
        if count > 1:
            is_placeholder = count >= min_label_count or len(matches) >= min_row_count
            (placeholders if is_placeholder else multi_label).append(matches)
    return placeholders, multi_label


def check_pairs(
    rows: Sequence[Row], pair_lists: PairLists, report: ValidationReport, *, is_benchmark: bool
) -> None:
    """Check that each row's pair is a candidate in its split, and that listed pairs are known."""
    for row in rows:
        if row.pair not in pair_lists["train"] and row.pair not in pair_lists[str(row.split)]:
            message = (
                f"unknown pair for {row.split}: {format_pair(row.pair)} is listed only for another "
                f"split. Add it to {row.split}_pairs.txt, or change the row's split."
            )
            report.add_error("unknown pairs", row.location, message)

    attributes, objects = get_vocabulary({row.pair for row in rows})
    for name in SPLIT_NAMES:
        pairs_with_images = {row.pair for row in rows if row.split == name}
        empty_pairs = [pair for pair in pair_lists[name] if pair not in pairs_with_images]
        report.add_summary_warning(
            f"Pairs listed for {name} with no image there", list(map(format_pair, empty_pairs))
        )
        for pair in () if is_benchmark else empty_pairs:
            if pair[0] not in attributes and pair[1] not in objects:
                message = (
                    f"unknown pair {format_pair(pair)}: no image has that attribute or that "
                    "object. If the line is a title or a header, remove it."
                )
                report.add_error("unknown pairs", pair_lists[name][pair], message)

    if train_pairs := {row.pair for row in rows if row.split == "train"}:
        train_attributes, train_objects = get_vocabulary(train_pairs)
        untrained = sorted(attributes - train_attributes) + sorted(objects - train_objects)
        report.add_summary_warning("Words that no training image has", list(map(repr, untrained)))


def check_splits(
    rows: Sequence[Row],
    seen_pairs: Collection[Pair],
    source: Path,
    report: ValidationReport,
    *,
    remedy: str | None,
) -> None:
    """Check that no split is empty, and that validation and test have seen and unseen pairs.

    For a generated split, `remedy` replaces the advice to move images.
    """
    test_is_seen = {row.pair in seen_pairs for row in rows if row.split == "test"}
    for name in SPLIT_NAMES:
        is_seen = {row.pair in seen_pairs for row in rows if row.split == name}
        if not is_seen and name == "val" and test_is_seen == {True}:
            continue  # val is generated once test has an unseen pair, which is reported below.
        if not is_seen and name == "test":
            missing, fix = "images", "Add some, or rename val to test to generate val from train"
        elif not is_seen:
            missing, fix = "images", "Assign some images to it, or give no split at all"
        elif name != "train" and all(is_seen):
            missing, fix = "image of an unseen pair", "Move every image of some pair out of train"
        elif name != "train" and not any(is_seen):
            missing, fix = "image of a seen pair", "Move some images to it from train"
        else:
            continue
        report.add_error("bad splits", source, f"the {name} set has no {missing}. {remedy or fix}.")


def check_shared_images(shared_digests: Collection[str], source: Path) -> None:
    if not shared_digests:
        raise InputError(
            f"{source} has none of the earlier model's images. An update takes the whole dataset, "
            "with its old and its new rows. For unrelated data, run a new sweep."
        )


def check_identical_images(
    rows: Sequence[Row],
    digests: Mapping[Path, str],
    report: ValidationReport,
    *,
    is_benchmark: bool,
) -> None:
    """Check that no file is in two splits. Published results include a benchmark's duplicates."""
    first_rows: dict[object, Row] = {}
    tolerated = []
    for row in rows:
        first = first_rows.setdefault(digests.get(row.image, row.image), row)
        if first.split == row.split:
            continue
        if is_benchmark and (first.image, first.pair) != (row.image, row.pair):
            tolerated.append(
                f"{row.image.name} in {row.split} is {first.image.name} in {first.split}"
            )
        else:
            message = (
                f"an image in two sets: {row.image} in {row.split} is identical to {first.image} "
                f"in {first.split} ({first.location}). Keep it in one."
            )
            report.add_error("images in two sets", row.location, message)
    report.add_summary_warning(
        "Images identical to one in another split, kept as published", tolerated
    )


def get_vocabulary(pairs: Collection[Pair]) -> tuple[set[str], set[str]]:
    """Return the attributes and the objects of `pairs`."""
    return {attribute for attribute, _ in pairs}, {object_ for _, object_ in pairs}
