"""Training, exporting and testing one model without a sweep: the logic of `trident train`.

An output directory is overwritten only by a run with the same settings on the same data.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from trident.config.run import RunSpec
from trident.config.sweep import Sources, SweepConfig
from trident.data.catalog import list_output_directory_names
from trident.data.dataset import Dataset
from trident.data.load import save_generated_split
from trident.errors import InputError
from trident.families.registry import (
    get_builtin_families,
    get_family,
    get_plugins,
    require_model_plugins,
)
from trident.families.requirements import (
    BackboneSpecs,
    get_run_requirements,
    list_supported_backbones,
)
from trident.features.pipeline import prepare_dataset, resolve_dataset_spec, resolve_sources
from trident.features.prepared import PreparedDataset, load_stored_dataset, matches_fingerprint
from trident.files import read_text, read_versioned_json, write_text, write_versioned_json
from trident.inference.analysis import measure_calibration
from trident.inference.calibration import build_label_candidates
from trident.inference.export import embed_prepared_split, export_model, format_model_config
from trident.inference.metadata import (
    METADATA_FILE_NAME,
    MODEL_DIRECTORY_NAME,
    ModelMetadata,
    check_writable,
    read_metadata,
)
from trident.presets.config_file import normalize_key, read_config_file
from trident.presets.resolve import resolve_config
from trident.results.scores import format_percent
from trident.training.ensemble import Ensemble, EnsembleMember
from trident.training.scorer import evaluate_model
from trident.training.trainer import Trainer

RESULT_FORMAT_VERSION = 1
SETTINGS_FILE_NAME, RESULT_FILE_NAME = "settings.yaml", "result.json"
_SWEEP_FILE_NAME = "sweep.json"
_WORD_SOURCE_OPTIONS = ("word_model", "word_vectors", "aux_file", "aux_model")

type _WeightedRuns = Sequence[tuple[RunSpec, float]]


@dataclass(frozen=True)
class TrainingResult:
    model_directory: Path
    summary: dict[str, Any]  # the keys that result.json and `trident train --json` share
    has_epochs: bool  # False for a closed-form fit or an ensemble
    warnings: list[str]


def train_model(config: SweepConfig, output_directory: Path | None = None) -> TrainingResult:
    """Train the model that `config` describes, export it and test it once.

    The default `output_directory` is under runs/, named by a hash of the data and the settings.
    """
    check_writable(output_directory or Path("runs"))
    assign_backbones = partial(_assign_backbones, _resolve_runs(config))
    prepared = prepare_dataset(
        config,
        lambda specs: get_run_requirements(
            (run for run, _ in assign_backbones(specs)), specs, config.flag_names
        ),
        dataset=_check_output_directory(output_directory, config) if output_directory else None,
    )
    backbone_specs = {name: backbone.spec for name, backbone in prepared.backbones.items()}
    runs = [
        (_disable_unavailable_auxiliary(run, prepared), weight)
        for run, weight in assign_backbones(backbone_specs)
    ]
    config_text = format_model_config(runs, prepared, config.threads)
    digests = [plugin.info.digest for plugin in get_plugins(config.families).values()]
    run_id = zlib.crc32(f"{config_text}{prepared.provenance}{''.join(digests)}".encode())
    default_directory = Path(
        "runs", f"{list_output_directory_names(config.dataset)[0]}-train-{run_id:08x}"
    )
    directory = output_directory or default_directory
    _check_same_run(directory, runs, prepared, config.threads)
    save_generated_split(prepared.dataset)

    torch.set_num_threads(config.threads or torch.get_num_threads())
    trainers = [_train_run(run, prepared) for run, _ in runs]
    if not (directory / SETTINGS_FILE_NAME).exists():  # An equivalent file may be the user's own.
        write_text(directory / SETTINGS_FILE_NAME, config_text)
    return _write_result(directory, runs, trainers, prepared)


def _resolve_runs(config: SweepConfig) -> _WeightedRuns:
    """Return the ensemble's members, or else a single run on the first backbone."""
    family = config.families[0]
    single_run = RunSpec(family, config.sources.backbone[0], config.default_configs[family])
    return [
        (
            replace(run, backbone=resolve_sources(Sources(backbone=(run.backbone,))).backbone[0]),
            weight,
        )
        for run, weight in config.ensemble or [(single_run, 1.0)]
    ]


def _assign_backbones(runs: _WeightedRuns, backbone_specs: BackboneSpecs) -> _WeightedRuns:
    """Check each run's backbone. A single run takes the first one that its family supports."""
    assigned = []
    for run, weight in runs:
        choices = backbone_specs if len(runs) == 1 else {run.backbone: backbone_specs[run.backbone]}
        backbone = list_supported_backbones(run.family, choices)[0]
        assigned.append((replace(run, backbone=backbone), weight))
    return assigned


def _disable_unavailable_auxiliary(run: RunSpec, prepared: PreparedDataset) -> RunSpec:
    family = get_family(run.family)
    requirements = family.get_requirements(run.config, prepared.backbones[run.backbone].spec)
    if requirements.auxiliary_attributes and not prepared.auxiliary.words:
        return run.replace_settings(**family.no_auxiliary_overrides)
    return run


def _train_run(run: RunSpec, prepared: PreparedDataset) -> Trainer[Any]:
    model_family, settings = get_family(run.family), run.config
    requirements = model_family.get_requirements(settings, prepared.backbones[run.backbone].spec)
    trainer = model_family.create_trainer(
        prepared.get_training_data(run.backbone, requirements), settings
    )
    with tqdm(total=settings.max_epochs, desc=run.family, unit="epoch", leave=False) as progress:
        for result in trainer.iter_epochs():
            score = format_percent(result.val[settings.metric])
            progress.set_postfix_str(f"val {settings.objective.upper()} {score}", refresh=False)
            progress.update()
    return trainer


def export_and_test(
    model_directory: Path, model: Ensemble, prepared: PreparedDataset
) -> tuple[ModelMetadata, dict[str, Any], Tensor]:
    """Return the exported model's metadata, its results by JSON key, and its test embeddings."""
    dataset, settings = prepared.dataset, model.config
    val_embeddings = embed_prepared_split(model, prepared, dataset.val)
    metadata = export_model(model_directory, model, prepared, val_embeddings)
    test = dataset.test
    test_embeddings = embed_prepared_split(model, prepared, test)
    candidates = build_label_candidates(
        metadata.vocabulary, metadata.seen_pairs, test.pairs, settings.open_world, test.labels
    )
    summary = {
        "family": model.family,
        "backbone": " + ".join(dict.fromkeys(member.backbone for member in model.members)),
        "val": metadata.val,
        "test": evaluate_model(model, test_embeddings, candidates, settings.top_k).metrics,
        "calibration": measure_calibration(model, prepared, test_embeddings, metadata),
        "leaks": dataset.leak_count,
    }
    return metadata, summary, test_embeddings


def _write_result(
    directory: Path, runs: _WeightedRuns, trainers: list[Trainer[Any]], prepared: PreparedDataset
) -> TrainingResult:
    model = Ensemble(
        tuple(
            EnsembleMember(run.family, run.backbone, trainer.get_best_scorer(), weight)
            for (run, weight), trainer in zip(runs, trainers, strict=True)
        )
    )
    metadata, summary, _ = export_and_test(directory / MODEL_DIRECTORY_NAME, model, prepared)
    histories = [
        {
            "best_epoch": trainer.best_epoch and trainer.best_epoch.epoch,
            "history": [*map(asdict, trainer.history)],
        }
        for trainer in trainers
    ]
    details = histories[0] if len(histories) == 1 else {"best_epoch": None, "members": histories}
    summary["best_epoch"] = details["best_epoch"]
    content = summary | {"provenance": metadata.provenance} | details
    write_versioned_json(directory / RESULT_FILE_NAME, content, RESULT_FORMAT_VERSION)
    warnings = [*filter(None, (prepared.auxiliary.note, prepared.dataset.leak_warning))]
    return TrainingResult(
        directory / MODEL_DIRECTORY_NAME, summary, model.config.max_epochs > 1, warnings
    )


def _check_output_directory(directory: Path, config: SweepConfig) -> Dataset | None:
    """Reject `directory` before feature extraction if no run of `config` may overwrite it.

    Returns the dataset if the check had to load it.
    """
    if not _list_existing_outputs(directory):
        return None
    model_directory = directory / MODEL_DIRECTORY_NAME
    if not (
        (directory / SETTINGS_FILE_NAME).is_file()
        and not (directory / _SWEEP_FILE_NAME).exists()
        and _is_replaceable_result(directory / RESULT_FILE_NAME)
        and (model_directory / METADATA_FILE_NAME).exists() == model_directory.exists()
    ):
        raise _build_conflict_error(directory)
    if not model_directory.exists():
        return None
    fingerprint = read_metadata(model_directory, verify_files=False).provenance["data"]
    dataset = load_stored_dataset(config.dataset, config.sources.columns, fingerprint)
    if not matches_fingerprint(fingerprint, dataset):
        raise InputError(f"{model_directory} was trained on other data. Pass another --out.")
    return dataset


def _check_same_run(
    directory: Path, runs: _WeightedRuns, prepared: PreparedDataset, threads: int | None
) -> None:
    if not _list_existing_outputs(directory):
        return
    with suppress(InputError):
        if _has_plugin_family(directory / SETTINGS_FILE_NAME):
            if _is_same_plugin_run(directory, format_model_config(runs, prepared, threads)):
                return
        elif _is_same_run(directory, runs, prepared):
            return
    raise _build_conflict_error(directory)


def _has_plugin_family(config_path: Path) -> bool:
    """Return whether the file may name a plugin: any family that is not a built-in one's name."""
    values = {entry.key: entry.value for entry in read_config_file(config_path)}
    members = values["blend"] if isinstance(values.get("blend"), list) else []
    families = [
        value
        for section in (values, *members)
        if isinstance(section, dict)
        for key, value in section.items()
        if normalize_key(key) == "family"
    ]
    names = chain.from_iterable(value if isinstance(value, list) else [value] for value in families)
    return any(str(name) not in get_builtin_families() for name in names)


def _is_same_plugin_run(directory: Path, config_text: str) -> bool:
    """Compare text, because resolving the stored file would execute the plugin that it names."""
    if read_text(directory / SETTINGS_FILE_NAME) != config_text:
        return False
    if (model_directory := directory / MODEL_DIRECTORY_NAME).exists():
        require_model_plugins(read_metadata(model_directory, verify_files=False).plugins, directory)
    return True


def _is_same_run(directory: Path, runs: _WeightedRuns, prepared: PreparedDataset) -> bool:
    """Compare resolved settings rather than text, because each release writes different keys."""
    previous_config = resolve_config({}, directory / SETTINGS_FILE_NAME, command="train")
    previous_sources = resolve_sources(previous_config.sources)
    previous_runs = _resolve_runs(previous_config)
    if (model_directory := directory / MODEL_DIRECTORY_NAME).exists():
        # The metadata identifies backbones by content, so they may have moved.
        members = read_metadata(model_directory, verify_files=False).members
        keys = [prepared.backbones[run.backbone].key for run, _ in runs]
        has_same_inputs = keys == [member.backbone.key for member in members]
    else:
        has_same_dataset = resolve_dataset_spec(previous_config.dataset) == prepared.dataset_spec
        has_same_inputs = has_same_dataset and previous_runs == runs
    return (
        has_same_inputs
        and all(
            getattr(previous_sources, option) == getattr(prepared.sources, option)
            for option in _WORD_SOURCE_OPTIONS
        )
        and [(run.config, weight) for run, weight in previous_runs]
        == [(run.config, weight) for run, weight in runs]
    )


def _is_replaceable_result(path: Path) -> bool:
    with suppress(InputError):
        return not path.exists() or "provenance" in read_versioned_json(path, RESULT_FORMAT_VERSION)
    return False


def _list_existing_outputs(directory: Path) -> list[str]:
    names = MODEL_DIRECTORY_NAME, RESULT_FILE_NAME, SETTINGS_FILE_NAME, _SWEEP_FILE_NAME
    return [name for name in names if (directory / name).exists()]


def _build_conflict_error(directory: Path) -> InputError:
    name = _list_existing_outputs(directory)[0]
    return InputError(f"{directory} contains another run's {name}. Pass another --out.")
