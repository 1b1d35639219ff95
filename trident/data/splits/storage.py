"""Storing a split: the file of a generated split, the `--save-split` table and the fingerprint."""

import csv
import hashlib
import io
import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from trident.data.dataset import DIGEST_PREFIX_LENGTH, SPLIT_NAMES, Dataset, Pair
from trident.data.diagnostics import ValidationReport
from trident.data.inspection import get_cache_path
from trident.data.labels import format_pair
from trident.data.readers.columns import get_columns_suffix
from trident.data.readers.table_formats import CSV_SUFFIXES, escape_cell
from trident.data.splits.generation import (
    Labels,
    describe_split_failure,
    extend_split,
    generate_split,
)
from trident.errors import InputError
from trident.files import read_versioned_json, write_text, write_versioned_json

SPLIT_FILE_FORMAT = 1
UPDATE_SPLIT_FILE_NAME = "update-split.json"  # in an update's directory, beside its model


class SplitEntry(NamedTuple):
    split: str
    digest: str  # or a prefix of it, as a model stores
    name: str  # from `get_image_names`; empty if unknown


@dataclass(frozen=True)
class SavedSplit:
    """Each image's split at an earlier time, and the images of each pair that was unseen."""

    entries: frozenset[SplitEntry] = frozenset()
    unseen_digests: Mapping[Pair, set[str]] = field(default_factory=dict)

    def match_images(
        self, source: Path, digests: Mapping[Path, str], groups: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the saved split of each of `digests` that has one.

        An image is matched by digest, which survives a rename, or else by name, which survives an
        edit. A name does not count if its former image is still present, or if the new image's
        group has a match, because then the name may have been reused.
        """
        present = set(digests.values())
        entries = sorted(self._expand_digests(present).entries)
        splits = {digest: split for split, digest, _ in entries if digest in present}
        matched_groups = {groups[digest] for digest in splits}
        by_name = {
            name: digest
            for name, digest in zip(get_image_names(digests, source), digests.values(), strict=True)
            if groups[digest] not in matched_groups
        }
        edited = (entry for entry in entries if entry.digest not in present)
        return {by_name[name]: split for split, _, name in edited if name in by_name} | splits

    def follow_labels(
        self,
        splits: Mapping[str, str],
        labels: Labels,
        groups: Mapping[str, str],
        report: ValidationReport,
    ) -> dict[str, str]:
        """Return `splits`, in which each image relabelled as an unseen pair joins that pair."""
        unseen_digests = self._expand_digests(labels.keys()).unseen_digests
        unseen_digests = unseen_digests or _infer_unseen_digests(splits, labels, groups)
        return _keep_pairs_unseen(splits, unseen_digests, labels, groups, report)

    def merge_dataset(self, dataset: Dataset, source: Path) -> "SavedSplit":
        """Return the split of `dataset`. Absent images stay listed, in case they are restored."""
        entries, unseen_digests = set(), defaultdict(set)
        seen_pairs = set(dataset.train.pairs)
        for split_name, split in dataset.splits.items():
            names = get_image_names(split.images, source)
            for name, digest, pair in zip(names, split.digests, split.labels, strict=True):
                entries.add(SplitEntry(split_name, digest, name))
                if pair not in seen_pairs:
                    unseen_digests[pair].add(digest)
        present = {entry.digest for entry in entries}
        saved = self._expand_digests(present)
        entries |= {entry for entry in saved.entries if entry.digest not in present}
        for pair, digests in saved.unseen_digests.items():
            if digests - present and pair not in seen_pairs:
                unseen_digests[pair] |= digests - present
        return SavedSplit(frozenset(entries), dict(unseen_digests))

    def write_file(self, path: Path) -> None:
        content = {
            "images": sorted(map(" ".join, self.entries)),
            "unseen_pairs": [
                {"attribute": attribute, "object": object_, "digests": sorted(digests)}
                for (attribute, object_), digests in sorted(self.unseen_digests.items())
            ],
        }
        write_versioned_json(path, content, SPLIT_FILE_FORMAT)

    def _expand_digests(self, digests: Collection[str]) -> "SavedSplit":
        """Replace each stored prefix of one of `digests` with that digest."""
        expansions = {digest[:DIGEST_PREFIX_LENGTH]: digest for digest in digests}
        return SavedSplit(
            frozenset(
                SplitEntry(split, expansions.get(digest, digest), name)
                for split, digest, name in self.entries
            ),
            {
                pair: {expansions.get(prefix, prefix) for prefix in prefixes}
                for pair, prefixes in self.unseen_digests.items()
            },
        )


def read_split_file(path: Path, remedy: str = "Restore it.") -> SavedSplit | None:
    """Return None if there is no such file. `remedy` ends the error for a corrupt one."""
    if not path.exists():
        return None
    content = read_versioned_json(path, SPLIT_FILE_FORMAT)
    try:
        entries = [SplitEntry(*line.split(" ", 2)) for line in content["images"]]
        unseen_digests = {
            (item["attribute"], item["object"]): set(item["digests"])
            for item in content.get("unseen_pairs", [])  # Releases 0.1 and 0.2 omit it.
        }
    except (KeyError, TypeError, AttributeError):
        entries = []
    if not entries or any(entry.split not in SPLIT_NAMES for entry in entries):
        raise InputError(f"{path} is corrupt. {remedy}")
    return SavedSplit(frozenset(entries), unseen_digests)


def get_image_names(images: Iterable[Path], source: Path) -> list[str]:
    """Return each path as text, relative to the directory of the dataset `source` if inside."""
    prefix = f"{source if source.is_dir() else source.parent}/"
    paths = (str(image).removeprefix(prefix) for image in images)
    return [os.fsencode(path).decode(errors="backslashreplace") for path in paths]


@dataclass(frozen=True)
class SplitFile:
    """The file that keeps a generated split stable as images are added, renamed or relabelled."""

    source: Path  # the dataset's table or directory
    local_path: Path  # beside the data, so that it is copied with the data
    cache_path: Path  # for read-only data

    @classmethod
    def from_source(cls, source: Path, columns: str | None) -> Self:
        """Locate the file for `source`. Each value of `--columns` has its own."""
        suffix = get_columns_suffix(columns)
        if source.is_dir():
            local_path = source / f"{suffix}.trident-split.json".lstrip(".")
        else:
            local_path = source.with_name(f"{source.name}{suffix}.trident-split.json")
        return cls(source, local_path, get_cache_path(source, "splits", f"{suffix}.json"))

    @property
    def path(self) -> Path:
        """The file that exists, or else the one that `save` will create."""
        if self.cache_path.exists():
            return self.cache_path
        return self.local_path if self.local_path.exists() or self._is_writable else self.cache_path

    @property
    def _is_writable(self) -> bool:
        # Check the mode too, because os.access lets root write anywhere.
        directory = self.local_path.parent
        return os.access(directory, os.W_OK) and bool(directory.stat().st_mode & 0o222)

    def assign_splits(
        self,
        digests: Mapping[Path, str],
        labels: Labels,
        groups: Mapping[str, str],
        report: ValidationReport,
        *,
        follow_labels: bool,
    ) -> dict[str, str]:
        """Return the split of each digest in `labels`, from the file if it exists.

        With `follow_labels`, an image that was relabelled as an unseen pair joins that pair.
        """
        if not (saved := self._read()):
            if not (splits := generate_split(labels, groups)):
                raise InputError(f"{self.source}: {describe_split_failure(labels, groups)}")
            report.warnings.append(
                f"No split was given, so one was generated. Training saves it as {self.path}."
            )
            return splits

        if not (splits := saved.match_images(self.source, digests, groups)):
            raise InputError(
                f"{self.path} is the split of other images. Delete it to generate a new one."
            )
        if follow_labels:
            splits = saved.follow_labels(splits, labels, groups, report)
        if added_count := len(labels) - len(splits):
            report.warnings.append(
                f"New images added to the split in {self.path}: {added_count:,}."
            )
        return extend_split(splits, labels, groups)

    def save(self, dataset: Dataset) -> None:
        """Write the split of `dataset`, unless the file already has it."""
        saved = self._read() or SavedSplit()
        if (merged := saved.merge_dataset(dataset, self.source)) != saved:
            merged.write_file(self.path if self._is_writable else self.cache_path)

    def _read(self) -> SavedSplit | None:
        return read_split_file(self.path, "Restore it, or delete it to generate a new split.")


def _infer_unseen_digests(
    splits: Mapping[str, str], labels: Labels, groups: Mapping[str, str]
) -> dict[Pair, set[str]]:
    """Return each unseen pair's digests, for a file of release 0.1 or 0.2, which lists none.

    A seen pair trains on most of its groups, so a pair with most in one other split was held out.
    """
    digests_by_pair: dict[Pair, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for digest, split in splits.items():
        for pair in labels[digest]:
            digests_by_pair[pair][split].add(digest)
    unseen_digests = {}
    for pair, digests in digests_by_pair.items():
        train, val, test = (len({groups[key] for key in digests[name]}) for name in SPLIT_NAMES)
        if not train or (max(val, test) > 2 * train and not min(val, test)):
            unseen_digests[pair] = digests["val"] | digests["test"]
    return unseen_digests


def _keep_pairs_unseen(
    splits: Mapping[str, str],
    unseen_digests: Mapping[Pair, set[str]],
    labels: Labels,
    groups: Mapping[str, str],
    report: ValidationReport,
) -> dict[str, str]:
    """Return `splits` with each image that was relabelled as an unseen pair in that pair's split.

    `unseen_digests` holds each unseen pair's images at the time when the split was saved.
    """
    train_counts = Counter(pair for key in splits if splits[key] == "train" for pair in labels[key])
    allowed_splits: dict[Pair, set[str]] = defaultdict(set)
    released_pairs = []
    for saved_pair, digests in unseen_digests.items():
        present = sorted(key for key in digests if splits.get(key, "train") != "train")
        counts = Counter(pair for digest in present for pair in sorted(labels[digest]))
        if not counts:
            continue
        # If no image has the saved label, the pair was renamed, or merged into a seen pair.
        pair = saved_pair if saved_pair in counts else counts.most_common(1)[0][0]
        if pair != saved_pair and counts[pair] <= train_counts[pair]:
            released_pairs.append(f"{format_pair(saved_pair)} is now {format_pair(pair)}")
        else:
            allowed_splits[pair] |= {splits[key] for key in present if pair in labels[key]}

    # A group with unseen pairs of both splits goes to validation, as in a new split.
    misplaced = [
        (max(allowed_splits[pair]), groups[digest], pair)
        for digest, split in splits.items()
        for pair in labels[digest] & allowed_splits.keys()
        if split not in allowed_splits[pair]
    ]
    destinations = {group: split for split, group, _ in sorted(misplaced)}
    updated = {digest: destinations.get(groups[digest], split) for digest, split in splits.items()}
    report.add_summary_warning(
        "Relabelled images moved, so that their new pair stays held out",
        sorted(f"{format_pair(pair)} to {destinations[group]}" for _, group, pair in misplaced),
    )
    report.add_summary_warning("Held-out pairs that were relabelled as seen pairs", released_pairs)
    untrained_pairs = {pair for key in updated for pair in labels[key]} - allowed_splits.keys()
    untrained_pairs -= {pair for key in updated if updated[key] == "train" for pair in labels[key]}
    report.add_summary_warning(
        "Pairs that became unseen, because no training image has them",
        sorted(map(format_pair, untrained_pairs)),
    )
    return updated


def write_split_table(dataset: Dataset, path: Path) -> None:
    """Write a CSV file that reads back as `dataset`. An existing file is never modified."""
    option = f"--save-split={path}"
    if path.suffix.lower() not in CSV_SUFFIXES:
        raise InputError(f"{option} would not be read back as a table. End its name in .csv.")
    text = _format_split_table(dataset, path.parent.resolve())
    try:
        if not os.path.lexists(path):
            write_text(path, text)
        elif path.read_bytes() != text.encode():
            raise InputError(f"{option} exists with other content. Pass another path.")
    except OSError as error:
        raise InputError(
            f"Cannot write {option}: {error.strerror}. Pass a writable path."
        ) from None
    except UnicodeEncodeError as error:
        context = error.object[max(0, error.start - 20) : error.end + 20]
        raise InputError(f"An image's name is not UTF-8, near {context!a}. Rename it.") from None


def _format_split_table(dataset: Dataset, table_directory: Path) -> str:
    @cache
    def make_relative(directory: Path) -> str:
        resolved = directory.resolve() if ".." in directory.parts else directory
        return os.path.relpath(resolved, table_directory)

    text, column_count = io.StringIO(), 5 if dataset.has_group_column else 4
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["image", "attribute", "object", "set", "group"][:column_count])
    for name, split in dataset.splits.items():
        for image, pair, group in zip(split.images, split.labels, split.groups, strict=True):
            cells = str(Path(make_relative(image.parent), image.name)), *pair, name
            writer.writerow(map(escape_cell, (*cells, f"g{group[:16]}")[:column_count]))
    return text.getvalue()


def compute_fingerprint(dataset: Dataset) -> str:
    """Hash each split's digests, labels and pairs. Row order and file names have no effect."""
    content = [
        (sorted(zip(split.digests, split.labels, strict=True)), split.pairs)
        for split in dataset.splits.values()
    ]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
