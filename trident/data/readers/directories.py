"""Reading a directory of images: Hugging Face's imagefolder, or `attribute_object` directories."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trident.data.dataset import HOLDOUT_NAMES, Pair, Row, parse_split_name
from trident.data.diagnostics import ValidationReport, format_examples
from trident.data.images import find_files, is_image
from trident.data.labels import format_pair, normalize_label, resolve_missing_labels, split_words
from trident.data.readers.columns import REQUIRED_ROLES, find_columns, normalize_column_name
from trident.data.readers.image_lookup import MASK_NAME
from trident.data.readers.table import parse_table
from trident.data.readers.table_formats import read_table
from trident.errors import InputError

_Parents = tuple[str, ...]  # the directory names between the dataset's root and an image

_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
# In order of precedence. The first three are explicit: labels rarely contain them.
_PAIR_SEPARATORS = ("___", "+", "__", "_", " ")
_CONTAINER_WORD = re.compile(
    r"(image|img|photo|photograph|picture|pic|file|data|dataset|set|split|folder|dir|sample|"
    r"batch|archive|export|download|upload|jpe?g|png)s?|batches|\d+"
)
_UNLABELLED_WORD = re.compile(
    r"(un|not?|to)(label|sort|classif|categori[sz]|annotat)(s|l?ed|ied|e|y)?"
)
_MASK_STEM = re.compile(rf"(.+)[-_. ](?:seg|{MASK_NAME.pattern})", re.IGNORECASE)


def read_directory(root: Path, columns: str | None, report: ValidationReport) -> list[Row]:
    """Return the rows of the images under `root`, labelled by metadata files or directory names."""
    files = find_files(root)
    images = [path for path in files if is_image(path)]
    metadata_paths = [path for path in files if path.name in _METADATA_NAMES]
    has_labels = columns is not None or any(map(_has_imagefolder_labels, metadata_paths))
    if not has_labels and (rows := _read_pair_directories(root, images, report)):
        report.add_summary_warning(
            "Files skipped because they are not images",
            [
                "/".join((*parents, path.name))
                for path in files
                if not is_image(path)
                and (parents := _get_parents(root, path))
                and parents[0] != "aux_label"
            ],
        )
    elif metadata_paths:
        rows = _read_imagefolder(root, metadata_paths, images, columns, report)
    elif columns is not None:
        raise InputError(
            f"--columns applies to a table, and {root} has no {' or '.join(_METADATA_NAMES)}. "
            "Omit it, or pass the table as the dataset."
        )
    else:
        csv_files = [str(path) for path in sorted(root.glob("[!~.]*.csv"))]
        hint = f" To use a table, pass its path: {format_examples(csv_files)}" if csv_files else ""
        raise InputError(
            f"{root} is not a dataset. It has no standard layout, no metadata file, and "
            f"no directories named attribute_object, such as red_shoe.{hint}"
        )
    return _check_splits_complete(rows, report)


def _get_parents(root: Path, path: Path) -> _Parents:
    return path.parts[len(root.parts) : -1]


def _check_splits_complete(rows: list[Row], report: ValidationReport) -> list[Row]:
    """Require a split for every row, unless the directories hold out no image from the others."""
    splits = {row.split for row in rows}
    if len(splits) == 1 or splits == {"train", None}:
        return [replace(row, split=None) for row in rows] if any(splits) else rows
    for location in dict.fromkeys(row.location for row in rows if not row.split):
        message = "not in a train, val or test directory, though other images are. Move it to one."
        report.add_error("images with no split", location, message)
    return [row for row in rows if row.split]


def _has_imagefolder_labels(path: Path) -> bool:
    """Return whether the metadata file has file_name and label columns, not only captions, say."""
    try:
        header = read_table(path, None, ValidationReport()).header
    except InputError:  # reported later, unless the directory names provide the labels
        return False
    has_file_name = any(normalize_column_name(name).endswith("filename") for name in header)
    return has_file_name and find_columns(header, {}).keys() >= set(REQUIRED_ROLES)


def _read_imagefolder(
    root: Path,
    table_paths: Sequence[Path],
    images: Sequence[Path],
    columns: str | None,
    report: ValidationReport,
) -> list[Row]:
    """Return the rows of all metadata files. An image's split is that of its directory."""
    rows = []
    for path in table_paths:
        with report.collect_errors():
            rows += parse_table(read_table(path, columns, report), columns, report)
    report.warnings[:] = dict.fromkeys(report.warnings)
    listed_paths = {os.path.normpath(row.image) for row in rows}
    report.add_summary_warning(
        "Images skipped because no metadata row labels them",
        [str(path.relative_to(root)) for path in images if str(path) not in listed_paths],
    )
    parents = {
        row.image: _get_parents(root, row.image) for row in rows if row.image.is_relative_to(root)
    }
    splits = _find_split_directories({name for names in parents.values() for name in names})
    for index, row in enumerate(rows):
        split = _get_split(parents.get(row.image, ()), splits)
        if not row.split:
            rows[index] = replace(row, split=split)
        elif row.split == "train" and split in ("val", "test"):
            message = f"the row is in train, but {row.image} is in a {split} directory. Change one."
            report.add_error("rows with two splits", row.location, message)
    return rows


def _read_pair_directories(
    root: Path, images: Sequence[Path], report: ValidationReport
) -> list[Row]:
    """Return the rows of the images in `attribute_object` directories; empty if there are none."""
    parents_by_image = _drop_masks({path: _get_parents(root, path) for path in images}, report)
    all_parents = set(parents_by_image.values())
    roles = _DirectoryRoles(all_parents)
    names = {parents: roles.find_pair_name(parents) for parents in all_parents}
    locations = {parents: str(root.joinpath(*parents)) for parents in all_parents}
    rows = []
    unlabelled_files: dict[_Parents, list[str]] = defaultdict(list)
    for path, parents in parents_by_image.items():
        if name := names[parents]:
            split = _get_split(parents, roles.splits)
            rows.append(Row(locations[parents], path, roles.pairs[name], split))
        else:
            unlabelled_files[parents].append(path.name)
    if not rows:
        return []

    skipped = []
    for parents, file_names in unlabelled_files.items():
        if parents and (parents[-1] in roles.splits or parents[-1] in roles.containers):
            skipped += ["/".join((*parents, name)) for name in file_names]
        else:
            message = (
                f"these images are not in a directory named attribute_object: "
                f"{format_examples(file_names)}. If a label has several words, join the two "
                "labels with a plus sign, as in 'dark_red+shoe'."
            )
            report.add_error("directories with no label", locations[parents], message)
    pairs = resolve_missing_labels([row.pair for row in rows], root)
    skipped += [str(row.image.relative_to(root)) for row in rows if row.pair not in pairs]
    report.add_summary_warning("Images skipped because their directory has no label", skipped)
    _report_pair_names(root, sorted(set(filter(None, names.values()))), roles, report)
    use_counts = _count_labels(set(pairs.values()))
    report.add_summary_warning(
        "Directories read as pairs, though they share no label with any other",
        [
            format_pair(pair)
            for pair in sorted(pairs.values())
            if _count_shared(pair, use_counts) == 0
        ],
    )
    return [replace(row, pair=pairs[row.pair]) for row in rows if row.pair in pairs]


def _drop_masks(
    parents_by_image: dict[Path, _Parents], report: ValidationReport
) -> dict[Path, _Parents]:
    """Skip masks/ if its files are named after images outside it, and 1_mask.png beside 1.jpg."""
    masks = {
        path for path, parents in parents_by_image.items() if any(map(MASK_NAME.fullmatch, parents))
    }
    stems = {(path.parent, path.stem) for path in parents_by_image.keys() - masks}
    mask_stems = {path.stem.removesuffix("_mask") for path in masks}
    if mask_stems.isdisjoint(stem for _, stem in stems):
        masks = set()
    masks |= {
        path
        for path in parents_by_image
        if (match := _MASK_STEM.fullmatch(path.stem)) and (path.parent, match[1]) in stems
    }
    report.add_summary_warning("Files skipped because they are masks", sorted(map(str, masks)))
    return {path: parents for path, parents in parents_by_image.items() if path not in masks}


def _report_pair_names(
    root: Path, names: Sequence[str], roles: "_DirectoryRoles", report: ValidationReport
) -> None:
    """Report the names that have two readings, and show the order in which `a___b` is read."""
    for name in names:
        if other_pair := roles.alternative_pairs.get(name):
            first, second = ("+".join(pair) for pair in (roles.pairs[name], other_pair))
            message = (
                f"the directory name {name!r} is ambiguous. Separate the attribute from the "
                f"object with a plus sign: {first!r} or {second!r}."
            )
            report.add_error("ambiguous directory names", root, message)
    if name := next((name for name in names if "___" in name), ""):
        attribute, object_ = roles.pairs[name]
        report.warnings.append(
            f"Directories are read as attribute___object: in {name!r}, the attribute is "
            f"{attribute!r} and the object is {object_!r}. If yours put the object first, AUC and "
            "pair accuracy are still valid, but 'attribute' and 'object' are swapped in all output."
        )


class _DirectoryRoles:
    """Classifies directory names as splits, pairs, or containers such as fashion_photos.

    One name alone is not enough, because fashion_photos looks like red_shoe. Pairs are recognised
    by their labels, which recur in other names.
    """

    def __init__(self, all_parents: Collection[_Parents]) -> None:
        names = {name for parents in all_parents for name in parents}
        self.splits = _find_split_directories(names)
        default_pairs = {
            name: pair for name in names - self.splits.keys() if (pair := _parse_pair(name))
        }
        self.containers = _find_containers(names, default_pairs)
        self.pairs, self.alternative_pairs = _resolve_mixed_separators(
            {name: pair for name, pair in default_pairs.items() if name not in self.containers}
        )
        # Pair-like names can be nested. The labels are at the level whose names recur the most.
        pairs_by_level: dict[int, set[Pair]] = defaultdict(set)
        for parents in all_parents:
            for level, name in enumerate(name for name in parents if name in self.pairs):
                pairs_by_level[level].add(self.pairs[name])
        self._level = max(
            sorted(pairs_by_level),
            key=lambda level: (
                len(_filter_grid(pairs_by_level[level])),
                len(pairs_by_level[level]) > 1,
            ),
            default=0,
        )
        self._grid_labels = _count_labels(_filter_grid(pairs_by_level[self._level])).keys()

    def find_pair_name(self, parents: _Parents) -> str | None:
        """Return the name in `parents` that labels the images there, or None."""
        names = [name for name in parents if name in self.pairs]
        if not names:
            return None
        known_counts = [len(self._grid_labels & enumerate(self.pairs[name])) for name in names]
        level = max(
            range(len(names)), key=lambda level: (known_counts[level], -abs(level - self._level))
        )
        is_container = level < self._level and not known_counts[level]
        return None if is_container else names[level]


def _find_separator(name: str) -> str | None:
    """Return the first separator that divides `name` into exactly two labels."""
    for separator in _PAIR_SEPARATORS:
        parts = name.split(separator)
        if len(parts) == 2 and all(map(normalize_label, parts)):
            return separator
    return None


def _parse_pair(name: str) -> Pair | None:
    separator = _find_separator(name)
    return _split_at(name, name.index(separator), len(separator)) if separator else None


def _split_at(name: str, index: int, separator_length: int = 1) -> Pair:
    return normalize_label(name[:index]), normalize_label(name[index + separator_length :])


def _resolve_mixed_separators(pairs: Mapping[str, Pair]) -> tuple[dict[str, Pair], dict[str, Pair]]:
    """Choose the reading of each name that has both an underscore and a space.

    `pairs` splits them at the underscore, which is right for "dark red_shoe" but not for
    "red hand_bag". The other names are the evidence. Returns the chosen pairs, and a second
    reading for each name that the evidence does not settle.
    """
    space_readings = {
        name: [
            pair for space in re.finditer(" ", name) if all(pair := _split_at(name, space.start()))
        ]
        for name in pairs
        if _find_separator(name) == "_"
    }
    space_readings = {name: readings for name, readings in space_readings.items() if readings}
    plain_names = pairs.keys() - space_readings.keys()
    plain_labels = _count_labels({pairs[name] for name in plain_names}).keys()
    plain_separators = set(map(_find_separator, plain_names))
    uses_spaces = " " in plain_separators and "_" not in plain_separators
    counts = _count_labels(
        [pair for name, readings in space_readings.items() for pair in (pairs[name], *readings)]
    )

    def score_reading(pair: Pair) -> tuple[int, int]:
        return len(plain_labels & enumerate(pair)), _count_shared(pair, counts)

    chosen_pairs, alternative_pairs = dict(pairs), {}
    for name, readings in space_readings.items():
        space_pair = max(readings, key=score_reading)
        space_score, underscore_score = score_reading(space_pair), score_reading(pairs[name])
        if uses_spaces and space_score > underscore_score:
            chosen_pairs[name] = space_pair
        elif space_score > underscore_score or (uses_spaces and space_score == underscore_score):
            alternative_pairs[name] = space_pair
    return chosen_pairs, alternative_pairs


def _find_split_directories(names: Collection[str]) -> dict[str, str]:
    """Map names such as Train, val2017 and test_images to their splits.

    A name with another word, such as red_train, is a split only if a sibling like red_test exists.
    """
    splits_by_other_words: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        words = split_words(name)
        splits = {word: split for word in words if (split := parse_split_name(word))}
        if len(set(splits.values())) == 1:
            other_words = (
                word for word in words if word not in splits and not _CONTAINER_WORD.fullmatch(word)
            )
            splits_by_other_words[tuple(other_words)][name] = min(splits.values())
    directories = {
        name: split
        for other_words, splits in splits_by_other_words.items()
        if not other_words or len(set(splits.values())) > 1
        for name, split in splits.items()
    }
    # Beside a test directory, eval/ or holdout/ could mean several things, so it gets no split.
    if "test" not in directories.values():
        directories |= {
            name: "test" for name in names if "".join(split_words(name)) in HOLDOUT_NAMES
        }
    return directories


def _get_split(parents: _Parents, splits: Mapping[str, str]) -> str | None:
    return next((splits[name] for name in reversed(parents) if name in splits), None)


def _find_containers(names: Iterable[str], pairs: Mapping[str, Pair]) -> set[str]:
    """Return the names, such as fashion_photos and unlabelled, that are not labels.

    old_photo remains a pair if "old" is an attribute elsewhere, or both its labels recur.
    """
    candidates = {
        name
        for name in names
        if (words := split_words(name))
        and (
            _CONTAINER_WORD.fullmatch(words[-1])
            or any(map(_UNLABELLED_WORD.fullmatch, ["".join(words), *words]))
        )
    }
    attributes = {pair[0] for name, pair in pairs.items() if name not in candidates}
    confirmed_pairs = _filter_grid(set(pairs.values()))
    confirmed_pairs |= {pair for pair in pairs.values() if pair[0] in attributes}
    objects = {object_ for _, object_ in confirmed_pairs}
    return {name for name in candidates if name not in pairs or pairs[name][1] not in objects}


def _count_labels(pairs: Iterable[Pair]) -> Counter[tuple[int, str]]:
    """Count the labels in `pairs`, keyed by (0, attribute) and (1, object)."""
    return Counter(label for pair in pairs for label in enumerate(pair))


def _count_shared(pair: Pair, counts: Counter[tuple[int, str]]) -> int:
    """Return how many of the two labels in `pair` occur more than once in `counts`."""
    return sum(counts[label] > 1 for label in enumerate(pair))


def _filter_grid(pairs: Collection[Pair]) -> set[Pair]:
    """Return the pairs whose attribute and object both occur in another pair too."""
    counts = _count_labels(pairs)
    return {pair for pair in pairs if _count_shared(pair, counts) == 2}
