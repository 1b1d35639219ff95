"""Building a validated dataset from a table or a directory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trident.data import checks
from trident.data.auxiliary_file import AUXILIARY_FILE, collect_auxiliary
from trident.data.catalog import describe_benchmark_mismatch, identify_benchmark
from trident.data.dataset import SPLIT_NAMES, Dataset, Pair, PairLists, Row, Split
from trident.data.diagnostics import ValidationReport
from trident.data.inspection import (
    cluster_images,
    get_labels_by_digest,
    inspect_images,
    merge_row_groups,
)
from trident.data.labels import format_pair
from trident.data.readers import read_rows
from trident.data.splits.generation import extend_split, generate_validation_split
from trident.data.splits.legacy import cluster_as_release_2
from trident.data.splits.storage import SavedSplit, SplitFile


@dataclass(frozen=True)
class DatasetWithGeneratedSplit(Dataset):
    """A dataset whose split was not given by the user, and belongs in `split_file`."""

    split_file: SplitFile = field(kw_only=True)


@dataclass(frozen=True)
class UpdatedDataset(Dataset):
    """A dataset in which the images of an earlier version have kept their split."""

    leaked: Split = field(kw_only=True)  # left out of generated validation and test splits


def read_dataset(
    source: Path,
    name: str,
    columns: str | None = None,
    *,
    training: bool = True,
    as_release_2: bool = False,
    previous_split: SavedSplit | None = None,
) -> Dataset:
    """Read and validate `source`, without writing beside it. One InputError lists all errors.

    Without `training`, no split is generated or applied, any split may be empty, and images
    without a split are in test. `as_release_2` selects and groups the images as that release did.
    `previous_split` replaces the split file: whatever split the data does not give extends it.
    """
    report = ValidationReport()
    rows, pair_lists = read_rows(source, columns, report)
    if not rows and not report.has_errors:
        report.add_error("bad splits", source, "no row is part of the dataset.")
    pairs = _collect_pairs(rows, pair_lists)
    checks.check_vocabulary_size(pairs, source)
    checks.check_labels(rows, report)
    benchmark = None
    if pair_lists is not None:
        benchmark = identify_benchmark(name, pairs, len(pair_lists.get("train", ())))
    rows, digests, groups = _inspect_rows(rows, source, report, bool(benchmark), as_release_2)
    digests = {row.image: digests[row.image] for row in rows if row.image in digests}
    pairs = _collect_pairs(rows, pair_lists)
    auxiliary = _read_auxiliary(source, pairs, report) if training else None

    split_file, split_remedy, leaked_rows = None, None, list[Row]()
    if pair_lists is None:
        given_splits = {row.split for row in rows}
        if given_splits in ({None}, {"train"}) and not training:
            rows = [replace(row, split="test") for row in rows]
        elif given_splits in ({None}, {"train"}) and previous_split:
            report.raise_errors()
            rows = _extend_previous_split(rows, previous_split, source, digests, groups, report)
            rows, leaked_rows = _separate_leaks(rows, ("val", "test"), digests, groups, report)
            split_remedy = "Restore its images, or run a new sweep"
        elif given_splits in ({None}, {"train"}):
            report.raise_errors()
            split_file = SplitFile.from_source(source, columns)
            split_remedy = "Delete this file to generate a new split"
            labels = get_labels_by_digest(rows, digests)
            splits = split_file.assign_splits(
                digests, labels, groups, report, follow_labels=not as_release_2
            )
            rows = [replace(row, split=splits[digests[row.image]]) for row in rows]
        elif given_splits == {"train", "test"} and training:
            report.raise_errors()
            saved = previous_split.match_images(source, digests, groups) if previous_split else {}
            rows = _add_validation_split(rows, saved, digests, groups, report)
            if previous_split:
                rows, leaked_rows = _separate_leaks(rows, ("val",), digests, groups, report)
        pair_lists = {
            split: {row.pair: row.location for row in rows if row.split == split}
            for split in SPLIT_NAMES
        }
    if rows and len(pair_lists) == len(SPLIT_NAMES):
        checks.check_pairs(rows, pair_lists, report, is_benchmark=bool(benchmark))
        if training:
            path = split_file.path if split_file else source
            checks.check_splits(rows, pair_lists["train"], path, report, remedy=split_remedy)
    if training:
        checks.check_identical_images(rows, digests, report, is_benchmark=bool(benchmark))
    report.raise_errors()

    attributes, objects = (tuple(sorted(words)) for words in checks.get_vocabulary(pairs))
    train, val, test = (
        _build_split([row for row in rows if row.split == n], pair_lists[n], digests, groups)
        for n in SPLIT_NAMES
    )
    dataset = Dataset(
        name,
        attributes,
        objects,
        train,
        val,
        test,
        auxiliary=_select_auxiliary(auxiliary, train.pairs, report),
        has_group_column=any(row.group for row in rows),
    )
    if benchmark and (mismatch := describe_benchmark_mismatch(benchmark, dataset)):
        report.warnings.append(mismatch)
        benchmark = None
    if split_file:
        dataset = DatasetWithGeneratedSplit(**vars(dataset), split_file=split_file)
        if dataset.leak_count:
            report.warnings.append(f"For a new split with no leak, delete {split_file.path}.")
    if previous_split:
        leaked = _build_split(leaked_rows, {row.pair for row in leaked_rows}, digests, groups)
        dataset = UpdatedDataset(**vars(dataset), leaked=leaked)
    return replace(dataset, benchmark=benchmark, warnings=tuple(report.warnings))


def _collect_pairs(rows: Sequence[Row], pair_lists: PairLists | None) -> set[Pair]:
    return {row.pair for row in rows}.union(*(pair_lists or {}).values())


def _inspect_rows(
    rows: list[Row], source: Path, report: ValidationReport, is_benchmark: bool, as_release_2: bool
) -> tuple[list[Row], dict[Path, str], dict[str, str]]:
    """Return the rows to keep, each valid image's digest, and each digest's group."""
    infos = inspect_images(rows, report)
    digests = {image: info.digest for image, info in infos.items()}
    if report.has_errors:  # The dataset will be rejected, so skip the near-duplicate search.
        return rows, digests, {}
    labels = get_labels_by_digest(rows, digests)
    if as_release_2:
        clusters = cluster_as_release_2(labels, digests)
    else:
        clusters = cluster_images(labels, infos, source)
    # A benchmark's published results count every row.
    if not (is_benchmark or as_release_2):
        rows = checks.drop_placeholders(rows, digests, clusters, report)
    groups = merge_row_groups(rows, digests, clusters)
    return rows if is_benchmark else checks.drop_repeated_rows(rows, report), digests, groups


def _extend_previous_split(
    rows: list[Row],
    previous_split: SavedSplit,
    source: Path,
    digests: Mapping[Path, str],
    groups: Mapping[str, str],
    report: ValidationReport,
) -> list[Row]:
    labels = get_labels_by_digest(rows, digests)
    splits = previous_split.match_images(source, digests, groups)
    checks.check_shared_images(splits, source)
    splits = previous_split.follow_labels(splits, labels, groups, report)
    splits = extend_split(splits, labels, groups)
    return [replace(row, split=splits[digests[row.image]]) for row in rows]


def _separate_leaks(
    rows: list[Row],
    generated_splits: Collection[str],
    digests: Mapping[Path, str],
    groups: Mapping[str, str],
    report: ValidationReport,
) -> tuple[list[Row], list[Row]]:
    """Return the rows to keep, and those of `generated_splits` that would leak.

    A group that an extended split divides stays only in train, or else only in test.
    """
    group_splits = {
        groups[digests[row.image]]: name
        for name in ("val", "test", "train")
        for row in rows
        if row.split == name
    }
    kept_rows, leaked_rows = list[Row](), list[Row]()
    for row in rows:
        is_divided = row.split != group_splits[groups[digests[row.image]]]
        (leaked_rows if is_divided and row.split in generated_splits else kept_rows).append(row)
    report.add_summary_warning(
        "Validation and test images left out, because a near-duplicate or a member of their group "
        "is in another split",
        [str(row.image) for row in leaked_rows],
    )
    return kept_rows, leaked_rows


def _add_validation_split(
    rows: list[Row],
    saved_splits: Mapping[str, str],
    digests: Mapping[Path, str],
    groups: Mapping[str, str],
    report: ValidationReport,
) -> list[Row]:
    """Return `rows` with some training rows moved to val, or unchanged if that is impossible.

    If `saved_splits`, by digest, has a validation split, that one is extended.
    """
    train_rows = [row for row in rows if row.split == "train"]
    test_pairs = {row.pair for row in rows if row.split == "test"}
    labels = get_labels_by_digest(train_rows, digests)
    saved = {key: name for key, name in saved_splits.items() if key in labels and name != "test"}
    splits = (
        extend_split(saved, labels, groups)  # What it assigns to test stays in train.
        if "val" in saved.values()
        else generate_validation_split(labels, groups, test_pairs)
    )
    if not splits:
        return rows
    val_rows = {row for row in train_rows if splits[digests[row.image]] == "val"}
    report.warnings.append(
        f"No validation set was given, so {len(val_rows):,} training images are set aside as one."
    )
    seen_pairs = {row.pair for row in train_rows if row not in val_rows}
    report.add_summary_warning(
        "Pairs held out for validation, and so unseen in test too",
        sorted(map(format_pair, test_pairs & {row.pair for row in val_rows} - seen_pairs)),
    )
    return [replace(row, split="val") if row in val_rows else row for row in rows]


def _read_auxiliary(
    source: Path, pairs: set[Pair], report: ValidationReport
) -> dict[Pair, tuple[str, ...]] | None:
    """Return the auxiliary attributes stored beside `source`, or None if there is no file."""
    directory = source if source.is_dir() else source.parent
    for path in (directory / AUXILIARY_FILE, directory / AUXILIARY_FILE.name):
        if path.exists():
            return collect_auxiliary(path, pairs, report)
    return None


def _select_auxiliary(
    auxiliary: Mapping[Pair, tuple[str, ...]] | None,
    seen_pairs: Sequence[Pair],
    report: ValidationReport,
) -> dict[Pair, tuple[str, ...]]:
    if auxiliary is None:
        return {}
    missing = [format_pair(pair) for pair in seen_pairs if pair not in auxiliary]
    report.add_summary_warning(f"Seen pairs that {AUXILIARY_FILE.name} lacks", missing)
    return {pair: auxiliary[pair] for pair in seen_pairs if pair in auxiliary}


def _build_split(
    rows: Sequence[Row],
    pairs: Collection[Pair],
    digests: Mapping[Path, str],
    groups: Mapping[str, str],
) -> Split:
    return Split(
        images=tuple(row.image for row in rows),
        digests=tuple(digests[row.image] for row in rows),
        labels=tuple(row.pair for row in rows),
        pairs=tuple(sorted(pairs)),
        groups=tuple(groups[digests[row.image]] for row in rows),
    )
