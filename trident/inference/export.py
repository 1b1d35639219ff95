"""Exporting a trained model, so that it works without its sweep, dataset or feature cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from trident.backbones.spec import CLS, EMBEDDING
from trident.config.run import RunConfig, RunSpec
from trident.data.dataset import Dataset, Pair, Split
from trident.data.inspection import read_signatures
from trident.data.perceptual_hash import compute_hashes
from trident.evaluation.outcomes import shorten_digest
from trident.families.registry import get_family, get_family_spec, save_plugin_code
from trident.families.scorer_file import save_scorer
from trident.features.prepared import PreparedDataset
from trident.files import write_atomically
from trident.inference.calibration import (
    build_label_candidates,
    build_pair_set,
    compute_similarity,
    extend_references,
    fit_prior,
    fit_references,
    fit_temperature,
    load_unit_features,
    rank_pairs,
)
from trident.inference.metadata import (
    Calibration,
    MemberMetadata,
    ModelMetadata,
    ReferenceMetadata,
    RefitSource,
    TensorFile,
    add_tensor_file,
    stage_model_directory,
    write_metadata,
)
from trident.inference.tagging import fit_precision_bounds
from trident.presets.config_file import format_config_file, nest_settings
from trident.records import Metrics
from trident.training.ensemble import Ensemble
from trident.training.scorer import evaluate_model


class References(NamedTuple):
    """The in-distribution test: see `ReferenceMetadata`."""

    feature: str
    threshold: float
    embeddings: Tensor


class ValidationResult(NamedTuple):
    """Everything in an exported model that is fitted on the validation split."""

    metrics: Metrics
    calibrations: dict[bool | None, Calibration]  # by the value of `open_world`
    references: References | None


def embed_prepared_split(model: Ensemble, prepared: PreparedDataset, split: Split) -> Tensor:
    """Return the members' embeddings of `split`, concatenated along dimension 1."""
    embeddings = []
    for member in model.members:
        backbone_spec = prepared.backbones[member.backbone].spec
        names = member.scorer.get_feature_names(backbone_spec)
        features = prepared.get_split_features(split, member.backbone, names)
        embeddings.append(member.scorer.embed_split(features, backbone_spec))
    return torch.cat(embeddings, 1)


def export_model(
    directory: Path, model: Ensemble, prepared: PreparedDataset, val_embeddings: Tensor
) -> ModelMetadata:
    """Calibrate `model` on `val_embeddings`, from `embed_prepared_split`, and save it."""
    dataset, vocabulary = prepared.dataset, prepared.vocabulary
    seen_pairs, unseen_pairs = dataset.train.pairs, _list_unseen_pairs(dataset)
    labels = vocabulary.encode_pairs(dataset.val.labels)
    references = build_references(model, prepared)
    vectors = load_unit_features(
        prepared, dataset.val, model.members[0].backbone, references.feature
    )
    in_distribution = compute_similarity(vectors, references.embeddings) >= references.threshold
    metrics, calibrations = {}, {}
    for open_world in (False, True, None):
        pair_set = build_pair_set(vocabulary, seen_pairs, unseen_pairs, open_world)
        if open_world is None:
            calibration = fit_prior(model, val_embeddings, labels, pair_set)
        else:
            candidates = build_label_candidates(
                vocabulary, seen_pairs, dataset.val.pairs, open_world, dataset.val.labels
            )
            evaluation = evaluate_model(model, val_embeddings, candidates, model.config.top_k)
            metrics[open_world], calibration = evaluation.metrics, Calibration(evaluation.best_bias)
        calibration = fit_temperature(model, val_embeddings, labels, pair_set, calibration)
        rankings = rank_pairs(model, val_embeddings, pair_set, calibration, 1)
        bounds = fit_precision_bounds(rankings, labels, in_distribution)
        calibrations[open_world] = replace(calibration, precision_bounds=bounds)
    validation = ValidationResult(metrics[model.config.open_world], calibrations, references)
    return save_model(directory, model, prepared, validation)


def save_model(
    directory: Path,
    model: Ensemble,
    prepared: PreparedDataset,
    validation: ValidationResult,
    refit: RefitSource | None = None,
) -> ModelMetadata:
    """Write `model` atomically: after a crash, `directory` holds the previous model or this one."""
    dataset, calibrations = prepared.dataset, validation.calibrations
    if refit:  # The bounds hold for the model that validation measured, not for this one.
        calibrations = {key: replace(c, precision_bounds={}) for key, c in calibrations.items()}
    with stage_model_directory(directory) as staging_directory:
        members = []
        for member in model.members:
            file = add_tensor_file(
                staging_directory, "scorer", partial(save_scorer, member.family, member.scorer)
            )
            members.append(
                MemberMetadata(
                    family=member.family,
                    backbone=prepared.backbones[member.backbone],
                    weight=member.weight,
                    settings=dict(vars(member.scorer.config)),
                    **vars(file),
                )
            )
        backbones = "; ".join(dict.fromkeys(str(member.backbone) for member in members))
        references = validation.references
        metadata = ModelMetadata(
            dataset=prepared.dataset_spec,
            columns=prepared.sources.columns,
            provenance=prepared.provenance | {"backbone": backbones},
            val=validation.metrics,
            refit=refit,
            members=tuple(members),
            plugins=save_plugin_code([member.family for member in members], staging_directory),
            default_world=calibrations[None],
            closed_world=calibrations[False],
            open_world=calibrations[True],
            familiarity=references and _save_references(staging_directory, references),
            image_hashes=_save_image_hashes(staging_directory, prepared),
            attributes=dataset.attributes,
            objects=dataset.objects,
            seen_pairs=dataset.train.pairs,
            unseen_pairs=_list_unseen_pairs(dataset),
            training_images=" ".join(map(shorten_digest, dataset.train.digests)),
        )
        write_metadata(staging_directory, metadata)
    return metadata


def format_model_config(
    weighted_runs: Sequence[tuple[RunSpec, float]], prepared: PreparedDataset, threads: int | None
) -> str:
    """Return the settings file from which `trident train --config` reproduces a model."""
    runs = [run for run, _ in weighted_runs]
    sizes = {prepared.backbones[run.backbone].image_size for run in runs}
    sources = {
        "dataset": prepared.dataset_spec,
        "family": tuple(dict.fromkeys(get_family_spec(run.family) for run in runs)),
        **vars(prepared.sources),
        "backbone": tuple(dict.fromkeys(run.backbone for run in runs)),
        "image_size": sizes.pop() if len(sizes) == 1 else prepared.sources.image_size,
    }
    if len(runs) == 1:
        return format_config_file(
            sources, nest_settings(runs[0].family, runs[0].config), {"threads": threads}
        )
    shared = RunConfig.filter_values(vars(runs[0].config))
    del shared["seed"]  # Each member has its own seed.
    members = [
        {"family": get_family_spec(run.family), "backbone": run.backbone, "weight": weight}
        | {
            name: value
            for name, value in nest_settings(run.family, run.config).items()
            if name not in shared
        }
        for run, weight in weighted_runs
    ]
    return format_config_file(sources, shared, {"threads": threads, "blend": members})


def _list_unseen_pairs(dataset: Dataset) -> tuple[Pair, ...]:
    return tuple(sorted({*dataset.val.pairs, *dataset.test.pairs} - {*dataset.train.pairs}))


def build_references(model: Ensemble, prepared: PreparedDataset) -> References:
    """Fit the in-distribution test on the cached features of the first member's backbone."""
    member = model.members[0]
    spec = prepared.backbones[member.backbone].spec
    # Use a feature that is cached anyway. A pooled one separates datasets better than mean tokens.
    cached = get_family(member.family).get_requirements(member.scorer.config, spec).image_features
    preferred = (EMBEDDING, CLS, *member.scorer.get_feature_names(spec))
    feature = next(name for name in preferred if name in cached)
    train_vectors, val_vectors = (
        load_unit_features(prepared, split, member.backbone, feature)
        for split in (prepared.dataset.train, prepared.dataset.val)
    )
    sample, threshold = fit_references(train_vectors, val_vectors)
    return References(feature, threshold, extend_references(sample, train_vectors, threshold))


def _save_references(directory: Path, references: References) -> ReferenceMetadata:
    write = partial(_write_tensors, {"anchors": references.embeddings})
    file = add_tensor_file(directory, "references", write)
    return ReferenceMetadata(
        feature=references.feature, threshold=references.threshold, **vars(file)
    )


def _save_image_hashes(directory: Path, prepared: PreparedDataset) -> TensorFile:
    train = prepared.dataset.train
    tensors = {
        "hashes": torch.tensor(compute_hashes(read_signatures(train.images))),
        "labels": prepared.vocabulary.encode_pairs(train.labels),
    }
    return add_tensor_file(directory, "hashes", partial(_write_tensors, tensors))


def _write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors))
