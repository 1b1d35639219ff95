"""Training an exported model's members again on other images, as `refit` and `update` do."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trident.config.run import RunSpec
from trident.config.sweep import SweepConfig
from trident.data.dataset import Auxiliary, Dataset
from trident.data.splits.storage import UPDATE_SPLIT_FILE_NAME, SavedSplit, read_split_file
from trident.errors import InputError
from trident.families.registry import get_family
from trident.families.requirements import get_run_requirements
from trident.features.pipeline import prepare_dataset, resolve_sources
from trident.features.prepared import PreparedDataset
from trident.inference.metadata import MODEL_DIRECTORY_NAME, ModelMetadata, read_metadata
from trident.inference.update_file import has_update, read_update
from trident.records import (
    ENSEMBLE,
    Metrics,
    RunRecord,
    get_exported_run,
    get_run_path,
    read_run,
    read_runs,
    read_sweep,
)
from trident.training.ensemble import Ensemble, EnsembleMember


@dataclass(frozen=True)
class ModelSource:
    """A finished sweep or an update: its exported model, and how that model was trained."""

    directory: Path
    id: str
    metadata: ModelMetadata
    member_records: Sequence[RunRecord]  # the sweep's runs, whose histories fix the schedules
    test_metrics: Metrics | None
    sweep_run_name: str | None = None  # the exported run; None for an update
    saved_split: SavedSplit | None = None  # None for a sweep

    @property
    def model_directory(self) -> Path:
        return self.directory / MODEL_DIRECTORY_NAME


def read_model_source(directory: Path) -> ModelSource:
    return (
        _read_update_source(directory) if has_update(directory) else _read_sweep_source(directory)
    )


def _read_update_source(directory: Path) -> ModelSource:
    update, split_path = read_update(directory), directory / UPDATE_SPLIT_FILE_NAME
    if not (saved_split := read_split_file(split_path)):
        raise InputError(f"{split_path} is missing. Restore it.")
    records = [read_run(get_run_path(directory, name)) for name in update["members"]]
    metadata = read_metadata(directory / MODEL_DIRECTORY_NAME)
    return ModelSource(
        directory, update["id"], metadata, records, update["test"], None, saved_split
    )


def _read_sweep_source(directory: Path) -> ModelSource:
    if not (sweep := read_sweep(directory)).winner:
        raise InputError(f"{directory} has no winner yet. Finish it with `trident sweep`.")
    runs = read_runs(directory)
    try:
        exported = get_exported_run(sweep, runs)
        names = exported.params if exported.family == ENSEMBLE else [exported.name]
        records = [runs[name] for name in names]
    except KeyError as run_name:
        raise InputError(
            f"{directory} has no record of its run {run_name}. Resume the sweep to rerun it."
        ) from None
    metadata = read_metadata(directory / MODEL_DIRECTORY_NAME)
    return ModelSource(directory, sweep.id, metadata, records, exported.test, exported.name)


def prepare_retraining(
    source: ModelSource, config: SweepConfig, dataset: Dataset, auxiliary: Auxiliary | None
) -> PreparedDataset:
    """Cache the inputs that the members of `source` read, for the images of `dataset`."""
    runs = _list_member_runs(source, config)
    prepared = prepare_dataset(
        config, partial(get_run_requirements, runs), dataset=dataset, auxiliary=auxiliary
    )
    for run, member in zip(runs, source.metadata.members, strict=True):
        if (backbone := prepared.backbones[run.backbone]).key != member.backbone.key:
            raise InputError(
                f"The sweep used the backbone {member.backbone}, which is now {backbone}. "
                "Restore it."
            )
    return prepared


def retrain_model(source: ModelSource, config: SweepConfig, prepared: PreparedDataset) -> Ensemble:
    """Train on the training split, with the settings, epochs and weights that the sweep chose."""
    members = []
    for run, record, member in zip(
        _list_member_runs(source, config),
        source.member_records,
        source.metadata.members,
        strict=True,
    ):
        image_count = len(prepared.dataset.train.images)
        print(f"Retraining {record.name} on {image_count:,} images.", file=sys.stderr)
        family = get_family(run.family)
        requirements = family.get_requirements(run.config, prepared.backbones[run.backbone].spec)
        # The history drives the schedule, so validating each epoch would only cost time.
        data = replace(prepared.get_training_data(run.backbone, requirements), val=None)
        scorer = family.create_trainer(data, run.config).replay_history(record.history)
        members.append(EnsembleMember(run.family, run.backbone, scorer, member.weight))
    return Ensemble(tuple(members))


def _list_member_runs(source: ModelSource, config: SweepConfig) -> list[RunSpec]:
    return [
        RunSpec(
            member.family,
            resolve_sources(replace(config.sources, backbone=(record.backbone,))).backbone[0],
            get_family(member.family).config_class(**member.settings),
        )
        for member, record in zip(source.metadata.members, source.member_records, strict=True)
    ]
