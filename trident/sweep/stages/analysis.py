"""The stages that analyse the selected configs: ablations, and additional splits."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest

from trident.config.run import RunSpec
from trident.config.sweep import MAX_SEEDS, SweepConfig
from trident.families.registry import get_family
from trident.families.requirements import BackboneSpecs
from trident.files import compute_content_key
from trident.records import ENSEMBLE, FULL_MODEL, WORD_VECTORS, RunRecord
from trident.sweep.models import ModelStore
from trident.sweep.run_store import get_run_spec
from trident.sweep.stages import Schedule, list_new_seeds
from trident.sweep.state import SweepState


def schedule_ablation(
    config: SweepConfig, backbones: BackboneSpecs, state: SweepState, vectors_id: str | None
) -> Schedule:
    """`vectors_id` is the provenance of static word vectors, if they are a variant."""
    groups = [_create_runs(config, backbones, state, name, vectors_id) for name in config.searches]
    # Seed by seed, so that an interrupted sweep's table has every variant.
    yield from filter(None, chain(*zip_longest(*chain(*groups))))


def _create_runs(
    config: SweepConfig,
    backbones: BackboneSpecs,
    state: SweepState,
    family_name: str,
    vectors_id: str | None,
) -> list[list[RunRecord]]:
    """Ablate the family's best candidate, or its default config if there was no search."""
    family, search = get_family(family_name), state.sweep.searches[family_name]
    assert search.backbone
    if best_group := state.sweep.families.get(family_name):
        full, name_prefix = get_run_spec(state.get_candidate_runs(best_group)[0]), f"{best_group}-"
    else:
        full = RunSpec(family_name, search.backbone, config.default_configs[family_name])
        name_prefix = search.prefix
    full, name_prefix = apply_prune_option(config, full, name_prefix)

    variants = {
        name: full.replace_settings(**overrides)
        for name, overrides in family.ablations.items()
        if full.config.accepts_overrides(**overrides)
        and full.config.replace(**overrides) != full.config
    }
    if vectors_id and family.get_requirements(full.config, backbones[full.backbone]).word_vectors:
        variants[WORD_VECTORS] = full
    if not variants:
        return []

    # The best config was selected on the confirmation's seeds, so those would favour it.
    seed_count = config.options.ablation_seeds if family.is_seeded else 1
    seeds, groups = list_new_seeds(config.shared_config, seed_count, offset=MAX_SEEDS), {}
    for variant, spec in ({FULL_MODEL: full} | variants).items():
        group, stem = search.prefix + variant, name_prefix + variant
        if variant == WORD_VECTORS:
            stem += f"-{compute_content_key(vectors_id)[:6]}"
        groups[group] = [
            state.get_or_create_run(
                f"{stem}-seed-{seed}", "ablation", group, spec.replace_settings(seed=seed)
            )
            for seed in seeds
        ]
    state.set_ablation(family_name, groups, best_group, vectors_id)
    return list(groups.values())


def apply_prune_option(config: SweepConfig, spec: RunSpec, name_prefix: str) -> tuple[RunSpec, str]:
    """Under --no-prune, disable early stopping, and reuse no run that may have stopped early."""
    if config.options.prune or (unstopped := spec.config.disable_early_stopping()) == spec.config:
        return spec, name_prefix
    return replace(spec, config=unstopped), f"{name_prefix}unpruned-"


def schedule_splits(config: SweepConfig, state: SweepState) -> Schedule:
    """Each split has its own seed, so that the mean over splits covers seed noise too."""
    reference_groups = chain(*(search.reference_groups for search in state.sweep.searches.values()))
    groups = [*state.sweep.families.values(), *reference_groups, *_get_ensemble_weights(state)]
    seeds = list_new_seeds(config.shared_config, config.options.splits, offset=2 * MAX_SEEDS)
    table = {}
    for group in dict.fromkeys(groups):
        if group == ENSEMBLE or not (runs := state.get_candidate_runs(group)):
            continue
        spec = get_run_spec(runs[0])
        table[group] = [
            state.get_or_create_run(
                _format_run_name(group, split),
                "splits",
                group,
                replace(spec.replace_settings(seed=seed) if runs[0].seeded else spec, split=split),
                runs[0].params,
            )
            for split, seed in enumerate(seeds, 1)
        ]
    state.set_splits(table)
    yield from chain(*zip(*table.values(), strict=True))


def score_splits(config: SweepConfig, state: SweepState, models: ModelStore) -> None:
    """Build each split's ensemble, and score all of its runs on its test images."""
    table = {group: state.get_runs(names) for group, names in state.sweep.splits.items()}
    for split in range(1, config.options.splits + 1):
        runs = [run for run in chain(*table.values()) if run.split == split]
        weights = {_format_run_name(g, split): w for g, w in _get_ensemble_weights(state).items()}
        if weights and all(run.state == "COMPLETE" for run in state.get_runs(weights)):
            name = _format_run_name(ENSEMBLE, split)
            runs.append(models.create_ensemble(name, "splits", weights, config.shared_config))
            table.setdefault(ENSEMBLE, []).append(runs[-1])
        models.score_test_split(runs)
    state.set_splits(table)


def _format_run_name(group: str, split: int) -> str:
    return f"{group}-split-{split}"


def _get_ensemble_weights(state: SweepState) -> dict[str, float]:
    """Return weights by group: on another split, one run takes the weight of all its seeds."""
    groups = {name: group for group, names in state.sweep.confirmation.items() for name in names}
    weights: dict[str, float] = defaultdict(float)
    for ensemble in state.get_candidate_runs(ENSEMBLE):
        for member, weight in state.get_members(ensemble):
            weights[groups[member.name]] += weight
    return dict(weights)
