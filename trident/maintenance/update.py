"""Retraining a sweep's winner on a changed dataset: the logic of `trident update`.

An update is a directory with all that the next update or a refit needs. It is never modified, and
nothing is written beside the data, so every earlier model stays usable.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from trident.config.sweep import SweepConfig
from trident.data.checks import check_shared_images
from trident.data.dataset import Auxiliary, Dataset
from trident.data.labels import create_word_translator
from trident.data.load import load_dataset, locate_dataset
from trident.data.splits.storage import UPDATE_SPLIT_FILE_NAME
from trident.errors import InputError
from trident.evaluation.outcomes import shorten_digest
from trident.features.pipeline import resolve_dataset_spec
from trident.features.prepared import PreparedDataset, matches_fingerprint
from trident.inference.loading import LoadedModel
from trident.inference.metadata import MODEL_DIRECTORY_NAME, ModelMetadata, check_writable
from trident.inference.retraining import (
    ModelSource,
    prepare_retraining,
    read_model_source,
    retrain_model,
)
from trident.inference.scoring import match_training_images
from trident.inference.training import export_and_test
from trident.inference.update_file import write_update
from trident.maintenance.comparison import (
    EmbeddedModel,
    ModelComparison,
    compare_models,
    translate_pairs,
)
from trident.maintenance.earlier_data import collect_image_labels, read_earlier_data
from trident.maintenance.update_directory import UpdateDirectories
from trident.records import write_run
from trident.sweep.manifest import SweepManifest, read_manifest, write_manifest


@dataclass(frozen=True)
class UpdateResult:
    directory: Path  # of the new update, or of the earlier model if the data is unchanged
    summary: dict[str, Any] | None = None  # the keys that update.json and --json share
    comparison: ModelComparison | None = None
    warnings: tuple[str, ...] = ()


def update_model(
    directories: UpdateDirectories, dataset_spec: str | None = None, columns: str | None = None
) -> UpdateResult:
    """Retrain the model of `directories.earlier`. The other arguments default to that model's."""
    check_writable(directories.parent)
    source = read_model_source(directories.earlier)
    manifest = read_manifest(source.directory)
    config = _replace_dataset(manifest.config, dataset_spec, columns)
    earlier_data = read_earlier_data(source, [manifest.config, config])
    dataset = load_dataset(config.dataset, config.sources.columns, None, earlier_data.split)
    if matches_fingerprint(source.metadata.provenance["data"], dataset):
        directories.link_latest()
        return UpdateResult(source.directory)
    dataset_path, rows = locate_dataset(config.dataset), dataset.merge_splits().train
    earlier_splits = earlier_data.split.match_images(
        dataset_path,
        dict(zip(rows.images, rows.digests, strict=True)),
        dict(zip(rows.digests, rows.groups, strict=True)),
    )
    check_shared_images(earlier_splits, dataset_path)
    earlier_model = LoadedModel(source.model_directory)
    prepared = _prepare_update(source, config, dataset, manifest.auxiliary)
    dataset, model = prepared.dataset, retrain_model(source, config, prepared)

    directories.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", ".", directories.parent) as temporary_directory:
        (staging_directory := Path(temporary_directory, "update")).mkdir()
        metadata, scores, embeddings = export_and_test(
            staging_directory / MODEL_DIRECTORY_NAME, model, prepared
        )
        mask = _find_comparable_images(earlier_model, dataset, earlier_splits)
        updated_model = EmbeddedModel(model, metadata, embeddings[torch.tensor(mask)])
        comparison = _compare_on_test(earlier_model, updated_model, dataset, mask)
        labels = collect_image_labels(dataset)
        summary = {
            "earlier_model": str(source.model_directory.resolve()),
            "images": len(labels),
            "changes": earlier_data.count_changes(labels)
            | {"moved": _count_moved_images(dataset, earlier_splits)}
            | _list_word_changes(source.metadata, metadata),
            **scores,
            "excluded_images": mask.count(False),
            "comparison": comparison and comparison.to_dict(),
        }
        write_manifest(staging_directory, SweepManifest(config, auxiliary=prepared.auxiliary))
        for record in source.member_records:
            write_run(staging_directory, record)
        saved_split = earlier_data.split.merge_dataset(dataset, dataset_path)
        saved_split.write_file(staging_directory / UPDATE_SPLIT_FILE_NAME)
        names = [record.name for record in source.member_records]
        content = {"id": uuid.uuid4().hex, **summary, "members": names, "labels": labels}
        write_update(staging_directory, content)
        directory = directories.commit_update(staging_directory)
    warnings = tuple(filter(None, (prepared.auxiliary.note, dataset.leak_warning)))
    return UpdateResult(directory, summary, comparison, warnings)


def _replace_dataset(config: SweepConfig, spec: str | None, columns: str | None) -> SweepConfig:
    if not spec and (path := Path(config.dataset)).is_absolute() and not path.exists():
        raise InputError(f"The model's dataset is no longer at {path}. Pass --dataset.")
    if columns is not None:
        config = replace(config, sources=replace(config.sources, columns=columns or None))
    return replace(config, dataset=resolve_dataset_spec(spec or config.dataset))


def _prepare_update(
    source: ModelSource, config: SweepConfig, dataset: Dataset, stored: Auxiliary | None
) -> PreparedDataset:
    """Keep the `stored` auxiliary attributes, and collect only those of other seen pairs."""
    stored = stored or Auxiliary({}, None, None)
    words = {pair: stored.words[pair] for pair in dataset.train.pairs if pair in stored.words}
    dataset = replace(dataset, auxiliary={**words, **dataset.auxiliary})
    prepared = prepare_retraining(source, config, dataset, None)
    auxiliary = replace(prepared.auxiliary, model=prepared.auxiliary.model or stored.model)
    return replace(prepared, auxiliary=auxiliary)


def _find_comparable_images(
    earlier_model: LoadedModel, dataset: Dataset, earlier_splits: Mapping[str, str]
) -> list[bool]:
    """Mark the test images whose group neither model was trained or validated on."""
    test, present_digests, used_groups = dataset.test, set(), set()
    for name, split in dataset.splits.items():
        for digest, group in zip(split.digests, split.groups, strict=True):
            present_digests.add(shorten_digest(digest))
            if name != "test" or earlier_splits.get(digest, "test") != "test":
                used_groups.add(group)
    # A training image that was removed is in no group, but a copy of it may have been added.
    if not present_digests.issuperset(earlier_model.metadata.training_images.split()):
        translations = translate_pairs(test.pairs, earlier_model.metadata)
        labels = tuple(translations.get(label, label) for label in test.labels)
        matches = match_training_images(earlier_model, replace(test, labels=labels))
        used_groups |= {test.groups[index] for index in np.flatnonzero(matches)}
    return [group not in used_groups for group in test.groups]


def _compare_on_test(
    earlier_model: LoadedModel, updated_model: EmbeddedModel, dataset: Dataset, mask: list[bool]
) -> ModelComparison | None:
    if not any(mask):
        return None
    split, metadata = dataset.test.select_rows(mask), earlier_model.metadata
    # Embedding reads no label, but it rejects a word that the model lacks.
    unlabelled = replace(split, labels=metadata.seen_pairs[:1] * len(split.labels), pairs=())
    earlier = EmbeddedModel(earlier_model.ensemble, metadata, earlier_model.embed_split(unlabelled))
    return compare_models(earlier, updated_model, split)


def _count_moved_images(dataset: Dataset, earlier_splits: Mapping[str, str]) -> int:
    return sum(
        earlier_splits.get(digest, name) != name
        for name, split in dataset.splits.items()
        for digest in set(split.digests)
    )


def _list_word_changes(earlier: ModelMetadata, updated: ModelMetadata) -> dict[str, list[str]]:
    changes = {}
    for prefix, metadata, other in (("new", updated, earlier), ("removed", earlier, updated)):
        for role in ("attributes", "objects"):
            translate_word = create_word_translator(getattr(other, role))
            words = getattr(metadata, role)
            changes[f"{prefix}_{role}"] = [word for word in words if not translate_word(word)]
    return changes
