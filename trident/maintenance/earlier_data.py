"""The images, splits and labels behind an earlier model, whose table may since have been edited."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from trident.config.sweep import SweepConfig
from trident.data.catalog import resolve_dataset_path
from trident.data.dataset import Dataset
from trident.data.labels import get_label_key
from trident.data.splits.storage import SavedSplit, SplitEntry, SplitFile, read_split_file
from trident.evaluation.outcomes import read_outcomes, shorten_digest
from trident.inference.retraining import ModelSource
from trident.inference.update_file import read_update
from trident.records import get_outcomes_path

# By digest prefix: each label as "attribute object". The list is empty if it was not stored.
type ImageLabels = Mapping[str, list[str]]


@dataclass(frozen=True)
class EarlierData:
    split: SavedSplit
    labels: ImageLabels
    has_every_image: bool = True  # Release 0.1 did not record given validation and test images.

    def count_changes(self, labels: ImageLabels) -> dict[str, int | None]:
        """Count the images that differ in `labels`. A count that cannot be known is None."""
        shared = labels.keys() & self.labels.keys()
        relabelled = sum(
            {*map(get_label_key, labels[key])} != {*map(get_label_key, self.labels[key])}
            for key in shared
        )
        return {
            "added": len(labels) - len(shared) if self.has_every_image else None,
            "removed": len(self.labels) - len(shared) if self.has_every_image else None,
            "relabelled": relabelled if all(self.labels.values()) else None,
        }


def collect_image_labels(dataset: Dataset) -> ImageLabels:
    labels = defaultdict(list)
    for split in dataset.splits.values():
        for digest, pair in zip(split.digests, split.labels, strict=True):
            labels[shorten_digest(digest)].append(" ".join(pair))
    return dict(labels)


def read_earlier_data(source: ModelSource, configs: Iterable[SweepConfig]) -> EarlierData:
    """Read an update's records, or reconstruct a sweep's from its model and its outcomes.

    Those are authoritative, because a split file can be deleted or regenerated. The first one
    beside a dataset of `configs` adds the images' names, and whatever the sweep did not record.
    """
    if source.saved_split:
        return EarlierData(source.saved_split, read_update(source.directory)["labels"])
    metadata, file_entries = source.metadata, _read_split_entries(configs)
    training_digests = metadata.training_images.split()
    splits = dict.fromkeys(training_digests, "train")
    labels: dict[str, list[str]] = defaultdict(list)
    if metadata.image_hashes:
        pair_ids = load_file(source.model_directory / metadata.image_hashes.file)["labels"]
        for digest, (a, o) in zip(training_digests, pair_ids, strict=True):
            labels[digest].append(f"{metadata.attributes[a]} {metadata.objects[o]}")

    unseen_pairs = {" ".join(pair): pair for pair in metadata.unseen_pairs}
    unseen_digests, has_outcomes = defaultdict(set), []
    for split_name in ("val", "test"):
        path = get_outcomes_path(source.directory, source.sweep_run_name or "", split_name)
        has_outcomes.append(path.exists())
        if not path.exists():
            splits = {
                digest: name for name, digest, _ in file_entries if name == split_name
            } | splits
            continue
        outcomes = read_outcomes(path)
        for digest, label in zip(outcomes.images.tolist(), outcomes.pairs.tolist(), strict=True):
            splits.setdefault(digest, split_name)
            labels[digest].append(label)
            if label in unseen_pairs:
                unseen_digests[unseen_pairs[label]].add(digest)

    names = defaultdict(list)
    for entry in file_entries:
        names[entry.digest].append(entry.name)
    entries = frozenset(
        SplitEntry(split_name, digest, name)
        for digest, split_name in splits.items()
        for name in names[digest] or [""]
    )
    return EarlierData(
        SavedSplit(entries, dict(unseen_digests) if all(has_outcomes) else {}),
        {digest: labels[digest] for digest in splits},
        has_every_image=all(has_outcomes) or bool(file_entries),
    )


def _read_split_entries(configs: Iterable[SweepConfig]) -> list[SplitEntry]:
    """Return the entries of the first dataset's split file that exists, with digest prefixes."""
    for config in configs:
        if (path := Path(config.dataset)).is_absolute():  # A named dataset has its own split.
            split_file = SplitFile.from_source(resolve_dataset_path(path), config.sources.columns)
            if saved := read_split_file(split_file.path, "Restore it, or delete it."):
                return [e._replace(digest=shorten_digest(e.digest)) for e in saved.entries]
    return []
