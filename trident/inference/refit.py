"""Retraining a sweep's best model, or an update, on every labelled image, for deployment."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file

from trident.config.sweep import SweepConfig
from trident.data.build import UpdatedDataset
from trident.data.dataset import Auxiliary, Dataset, concatenate_splits
from trident.errors import InputError
from trident.features.prepared import load_stored_dataset, matches_fingerprint
from trident.inference.calibration import extend_references, load_unit_features
from trident.inference.export import References, ValidationResult, save_model
from trident.inference.metadata import (
    ModelMetadata,
    RefitSource,
    check_writable,
    is_generated,
    read_metadata,
)
from trident.inference.retraining import (
    ModelSource,
    prepare_retraining,
    read_model_source,
    retrain_model,
)


def refit_model(
    source_directory: Path, output_directory: Path, config: SweepConfig, auxiliary: Auxiliary | None
) -> ModelMetadata:
    """Retrain the model of the sweep or the update that has this `config` and `auxiliary`.

    No validation split remains, so everything that validation chose comes from that model.
    """
    source = read_model_source(source_directory)
    _check_output_directory(output_directory, source)
    model_directory, metadata = source.model_directory, source.metadata
    prepared = prepare_retraining(source, config, _load_dataset(source, config), auxiliary)
    prepared = replace(prepared, dataset=prepared.dataset.merge_splits())
    model = retrain_model(source, config, prepared)
    references = None
    if familiarity := metadata.familiarity:
        vectors = load_unit_features(
            prepared, prepared.dataset.train, model.members[0].backbone, familiarity.feature
        )
        embeddings = load_file(model_directory / familiarity.file)["anchors"]
        embeddings = extend_references(embeddings, vectors, familiarity.threshold)
        references = References(familiarity.feature, familiarity.threshold, embeddings)
    calibrations = {world: metadata.get_calibration(world) for world in (None, False, True)}
    validation = ValidationResult(metadata.val, calibrations, references)
    refit_source = RefitSource(source.id, source.test_metrics)
    return save_model(output_directory, model, prepared, validation, refit_source)


def _load_dataset(source: ModelSource, config: SweepConfig) -> Dataset:
    fingerprint = source.metadata.provenance["data"]
    dataset = load_stored_dataset(
        config.dataset, config.sources.columns, fingerprint, source.saved_split
    )
    if not matches_fingerprint(fingerprint, dataset):
        kind, path = "update" if source.saved_split else "sweep", shlex.quote(str(source.directory))
        raise InputError(
            f"{config.dataset} has changed since the {kind}, so its calibration may not apply. "
            f"Restore the data, or run `trident update {path}` and refit the update's directory."
        )
    if isinstance(dataset, UpdatedDataset):  # Without a test split, no image can leak.
        return replace(dataset, test=concatenate_splits(dataset.test, dataset.leaked))
    return dataset


def _check_output_directory(directory: Path, source: ModelSource) -> None:
    """Accept a new or empty directory, an interrupted write, or a refit of the same sweep."""
    check_writable(directory)
    if not directory.exists() or all(map(is_generated, directory.iterdir())):
        return
    with suppress(InputError):
        refit = read_metadata(directory, verify_files=False).refit
        if refit and refit.sweep == source.id:
            return
    raise InputError(
        f"{directory} is not empty and is not a refit of this sweep. Pass another --out."
    )
