"""One launch of a sweep from start to finish: the order of its stages."""

import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from trident.cluster.connect import Cluster
from trident.config.options import format_flag
from trident.config.sweep import SearchConfig, SensitivityRequest, SweepConfig
from trident.data.load import save_generated_split
from trident.errors import InputError
from trident.evaluation.significance import run_significance_tests
from trident.families.registry import get_family
from trident.families.requirements import (
    BackboneSpecs,
    get_sweep_requirements,
    prepare_within_disk_space,
)
from trident.features.pipeline import prepare_dataset
from trident.features.prepared import PreparedDataset
from trident.records import RunRecord, get_exported_run, has_sweep, read_sweep
from trident.sweep.directory import MODEL_DIRECTORY
from trident.sweep.eta import describe_omitted_families
from trident.sweep.executor import Executor, ProgressCallback, get_run_resources
from trident.sweep.jobs import DataKey, WorkerSetup, serialize_plugins
from trident.sweep.manifest import SweepManifest, write_manifest
from trident.sweep.models import ModelStore
from trident.sweep.resume import open_dataset, open_record
from trident.sweep.stages import Schedule
from trident.sweep.stages.analysis import schedule_ablation, schedule_splits, score_splits
from trident.sweep.stages.confirm import schedule_candidates, schedule_deferred_references
from trident.sweep.stages.search import schedule_baselines
from trident.sweep.stages.select import (
    export_provisional_model,
    find_missing_exports,
    score_baseline,
    select_and_export_model,
)
from trident.sweep.stages.sensitivity import (
    create_sensitivity_runs,
    plan_sensitivity,
    schedule_sensitivity,
)
from trident.sweep.stages.worlds import load_feasibility, score_worlds
from trident.sweep.state import SweepState
from trident.sweep.study import silence_optuna
from trident.sweep.worker import create_trainer, save_best_model

_SEARCH_FLAGS = {
    *("trials", "hours", "prune", "start_from", "confirm_top", "confirm_seeds"),
    "checkpoint_seconds",
}


@silence_optuna()
def run_stages(
    directory: Path,
    manifest: SweepManifest,
    cluster: Cluster,
    on_progress: ProgressCallback,
    tracking_uri: str | None,
    *,
    is_search: bool,
    sensitivity: SensitivityRequest | None = None,
) -> None:
    """The caller holds the directory's lock. Unless `is_search`, the launch only analyses."""
    if cluster.nodes.joined:
        cluster.check_schedulable(get_run_resources(manifest.config, cluster))
    prepare = partial(_prepare_data, directory, manifest, cluster, is_search=is_search)
    config, disk_note = manifest.config, None
    if is_new := not has_sweep(directory):
        (prepared, static_prepared), config, disk_note = prepare_within_disk_space(config, prepare)
    else:  # its spaces are fixed
        prepared, static_prepared = prepare(config)
    for split in range(1, manifest.config.options.splits + 1):
        prepared.select_split(split)  # raises if the data is too small; better now than at the end
    sweep = open_record(directory, manifest.config, prepared)
    feasibility = load_feasibility(prepared, config.options.feasibility_vectors)
    save_generated_split(prepared.dataset)
    manifest = replace(manifest, config=config, auxiliary=prepared.auxiliary)
    write_manifest(directory, stored_manifest := manifest)
    if not prepared.auxiliary.words:
        manifest = replace(manifest, config=_disable_auxiliary(manifest.config))
    config, options = manifest.config, manifest.config.options

    state = SweepState(
        directory,
        sweep,
        config,
        is_search=is_search,
        restarted_families=manifest.restarted_families,
    )
    if is_new and is_search:
        state.set_note("disk", disk_note)
        state.set_note("omitted", describe_omitted_families(config, prepared))
    state.set_descriptions(stored_manifest)
    state.set_counts(prepared.dataset.count_by_split())
    state.set_note("leaks", prepared.dataset.leak_warning)
    state.set_note("smoothing", prepared.auxiliary.note)
    state.set_locations(prepared.dataset_spec, prepared.provenance["data"], tracking_uri)
    plan = plan_sensitivity(config, sweep, state.runs, sensitivity, prepared) if sensitivity else {}
    backbones = {name: backbone.spec for name, backbone in prepared.backbones.items()}
    create_setup = partial(_create_worker_setup, config, cluster, prepared, static_prepared)
    with Executor(config, state, cluster, create_setup, on_progress) as executor:
        models = ModelStore(state, prepared, cluster, executor.call_on_worker)

        def train_stage(
            create_schedule: Callable[[], Schedule],
            list_scored_runs: Callable[[], Iterable[RunRecord]],
        ) -> None:
            """Train a stage, and retrain any run that will be scored but has lost its model."""
            torch.cuda.empty_cache()  # releases the frozen models' memory to the workers
            executor.run_schedule(_retrain_outdated_runs(create_schedule, state))
            while missing := models.find_missing_models(list_scored_runs()):
                state.reset_runs(missing)
                executor.run_schedule(_retrain_outdated_runs(create_schedule, state))

        if is_search:
            state.reset_mixed_versions(("search", "confirm"))
            # The driver scores the provisional model, because the search occupies every worker.
            local_models = ModelStore(state, prepared, cluster, operator.call)
            train_stage(
                partial(_schedule_sweep, manifest, backbones, state, local_models),
                partial(_list_unexported_runs, state),
            )
            select_and_export_model(config, state, models)
        if sweep.winner and sweep.deferred_groups:
            _print_winner_notice(state)
            train_stage(
                partial(schedule_deferred_references, config, state),
                partial(_list_untested_references, state),
            )
            if references := _list_untested_references(state):
                models.save_outcomes(references, "val")
                models.score_test_split(references)
        if sweep.winner:
            score_worlds(state, models, feasibility)
        if options.ablate:
            state.reset_mixed_versions(["ablation"])
            vectors_id = static_prepared.word_source_id if static_prepared else None
            train_stage(
                partial(_schedule_ablation_stage, config, backbones, state, vectors_id),
                partial(_list_untested_ablation_runs, state),
            )
            models.score_test_split(_list_untested_ablation_runs(state))
            score_baseline(state, models)
        if options.splits:
            train_stage(
                partial(schedule_splits, config, state),
                lambda: state.get_runs(chain(*sweep.splits.values())),
            )
            score_splits(config, state, models)
        if sensitivity:
            create_sensitivity_runs(config, state, plan, sensitivity.seed_count)
        if has_sensitivity := any(sweep.sensitivity_run_names):  # any launch resumes it
            train_stage(partial(schedule_sensitivity, state), list)
            models.save_missing_val_outcomes(state.get_runs(sweep.sensitivity_run_names))
        has_references = sweep.winner and sweep.deferred_groups
        if options.ablate or options.splits or has_sensitivity or has_references:
            models.rebuild_outcomes()
            state.set_verdicts(run_significance_tests(directory, sweep, state.runs))
        state.finish_launch()
        executor.discard_unused_files()


def validate_launch(directory: Path, config: SweepConfig, *, is_search: bool) -> None:
    """Reject flags that would have no effect, and an ablation of an unfinished sweep."""
    options, flags = config.options, config.flag_names
    if not config.searches and (unused := sorted(flags & _SEARCH_FLAGS)):
        raise InputError(
            f"{', '.join(map(format_flag, unused))} would have no effect: none of the families "
            f"{', '.join(config.families)} is searched. Remove that, or add a searched family."
        )
    if not options.ablate and (unused := sorted(flags & {"ablation_seeds", "ablation_vectors"})):
        raise InputError(
            f"{format_flag(unused[0])} has no effect without --ablate. Add that, or remove it."
        )
    has_variants = options.ablation_vectors or any(get_family(f).ablations for f in config.searches)
    if options.ablate and not (config.searches and has_variants):
        raise InputError(
            f"--ablate has nothing to ablate: none of the families {', '.join(config.families)} "
            "is searched and declares ablations."
        )
    if not is_search and has_sweep(directory):
        sweep = read_sweep(directory)
        if sweep.kind == "sweep" and not sweep.winner:
            raise InputError(
                f"The sweep in {directory} has no winner yet. Resume it with --ablate."
            )


def _prepare_data(
    directory: Path,
    manifest: SweepManifest,
    cluster: Cluster,
    config: SweepConfig,
    *,
    is_search: bool,
) -> tuple[PreparedDataset, PreparedDataset | None]:
    """Return the frozen inputs, and the same with static word vectors if those are ablated."""
    trained = config
    if not (is_search or (has_sweep(directory) and read_sweep(directory).kind == "sweep")):
        trained = replace(config, searches=dict.fromkeys(config.searches, SearchConfig({}, {})))
    get_requirements = partial(get_sweep_requirements, trained)
    dataset = open_dataset(directory, manifest)
    prepared = cluster.prepare_features(
        partial(
            prepare_dataset, config, get_requirements, dataset=dataset, auxiliary=manifest.auxiliary
        )
    )
    dataset = dataset or open_dataset(directory, manifest)  # checks data that was just downloaded
    if not (config.options.ablate and (vectors := config.options.ablation_vectors)):
        return prepared, None
    static = replace(config, sources=replace(config.sources, word_vectors=vectors))
    return prepared, cluster.prepare_features(
        partial(
            prepare_dataset, static, get_requirements, dataset=dataset, auxiliary=prepared.auxiliary
        )
    )


def _disable_auxiliary(config: SweepConfig) -> SweepConfig:
    """Make every run train without auxiliary attributes, and stop searching their settings."""
    default_configs, searches = dict(config.default_configs), dict(config.searches)
    for name, default_config in config.default_configs.items():
        overrides = get_family(name).no_auxiliary_overrides
        default_configs[name] = default_config.replace(**overrides)
        if search := searches.get(name):
            inactive = {*overrides, *default_configs[name].get_inactive_settings()}
            inactive -= default_config.get_inactive_settings()
            references = {key: ref.replace(**overrides) for key, ref in search.references.items()}
            searches[name] = replace(search.drop_settings(inactive), references=references)
    return replace(config, default_configs=default_configs, searches=searches)


def _create_worker_setup(
    config: SweepConfig,
    cluster: Cluster,
    prepared: PreparedDataset,
    static_prepared: PreparedDataset | None,
) -> WorkerSetup:
    variants = {(n, False): prepared.select_split(n) for n in range(config.options.splits + 1)}
    variants |= {(0, True): static_prepared} if static_prepared else {}
    datasets = {
        DataKey(backbone, *key): cluster.share_value(
            variant.get_training_data(backbone, requirements)
        )
        for key, variant in variants.items()
        for backbone, requirements in variant.requirements.items()
    }
    plugins, interval = serialize_plugins(config.families), config.options.checkpoint_seconds
    return WorkerSetup(create_trainer, save_best_model, datasets, cluster.files, plugins, interval)


def _retrain_outdated_runs(create_schedule: Callable[[], Schedule], state: SweepState) -> Schedule:
    """Restart the schedule when a new run would be compared with runs of an older trainer."""
    checked: set[tuple[str, str]] = set()
    for run in create_schedule():
        if run and not run.finished and (run.family, run.stage) not in checked:
            checked.add((run.family, run.stage))
            if state.reset_outdated_runs(run):
                yield from _retrain_outdated_runs(create_schedule, state)
                return
        yield run


def _schedule_sweep(
    manifest: SweepManifest, backbones: BackboneSpecs, state: SweepState, models: ModelStore
) -> Schedule:
    """Schedule the candidates, and export a provisional model once the baselines are fitted."""
    has_model = state.sweep.winner or (state.directory / MODEL_DIRECTORY).exists()
    is_due = manifest.config.searches and not has_model
    for run in schedule_candidates(manifest, backbones, state):
        if is_due and all(baseline.finished for baseline in state.get_stage_runs("screen")):
            export_provisional_model(state, models, manifest.config.families)
            is_due = False
        yield run


def _schedule_ablation_stage(
    config: SweepConfig, backbones: BackboneSpecs, state: SweepState, vectors_id: str | None
) -> Schedule:
    yield from schedule_baselines(config, backbones, state)  # an ablation may have had no sweep
    yield from schedule_ablation(config, backbones, state, vectors_id)


def _list_unexported_runs(state: SweepState) -> list[RunRecord]:
    if not state.sweep.winner:
        return state.get_candidate_runs(*state.candidate_groups)
    return [get_exported_run(state.sweep, state.runs)] if find_missing_exports(state) else []


def _list_untested_references(state: SweepState) -> list[RunRecord]:
    runs = state.get_candidate_runs(*state.sweep.deferred_groups)
    return [run for run in runs if run.state == "COMPLETE" and run.test is None]


def _print_winner_notice(state: SweepState) -> None:
    """Say that the winner can be used, if the references will keep the sweep running."""
    groups = state.sweep.deferred_groups
    if not all(any(run.finished for run in state.get_confirmation_runs(g)) for g in groups):
        print(
            f"The winner, {state.sweep.winner}, is ready in {state.directory / MODEL_DIRECTORY}. "
            f"Training the reference configs for comparison: {', '.join(groups)}.",
            file=sys.stderr,
        )


def _list_untested_ablation_runs(state: SweepState) -> list[RunRecord]:
    return [run for run in state.get_runs(state.sweep.ablation_run_names) if run.test is None]
