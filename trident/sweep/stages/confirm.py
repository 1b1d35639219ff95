"""The confirmation: each family's best trials on new seeds, with sequential elimination."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from statistics import fmean

from trident.config.run import RunSpec
from trident.config.space import get_params
from trident.config.sweep import SweepConfig
from trident.families.registry import get_family
from trident.families.requirements import BackboneSpecs
from trident.records import RunRecord
from trident.sweep.manifest import SweepManifest
from trident.sweep.run_store import get_run_spec
from trident.sweep.stages import Schedule, interleave_schedules, list_new_seeds, wait_for_runs
from trident.sweep.stages.search import schedule_baselines, schedule_search
from trident.sweep.state import RunGroups, SweepState
from trident.sweep.study import filter_candidates


def schedule_candidates(
    manifest: SweepManifest, backbones: BackboneSpecs, state: SweepState
) -> Schedule:
    """Chain the baselines, the search and the confirmation, so that workers stay busy."""
    config = manifest.config
    yield from schedule_baselines(config, backbones, state)
    # The references' seeds depend on no other result, so they fill any slot that would be idle.
    spare_runs = (run for _, runs in iter_reference_groups(config, state) for run in runs)
    for run in chain(schedule_search(manifest, state), schedule_confirmation(config, state)):
        yield run or next(spare_runs, None)


def schedule_confirmation(config: SweepConfig, state: SweepState) -> Schedule:
    yield from wait_for_runs(
        run for run in state.runs.values() if run.stage in ("screen", "search")
    )
    candidates = {family: _select_candidates(config, state, family) for family in config.searches}
    groups = dict(iter_reference_groups(config, state))
    groups |= {group: state.get_confirmation_runs(group) for group in chain(*candidates.values())}
    groups |= {group: state.get_runs(names) for group, names in state.sweep.screen.items()}
    eliminations = (
        _schedule_elimination(config, state, family, specs, groups)
        for family, specs in candidates.items()
    )
    yield from interleave_schedules(eliminations)
    state.set_candidates(groups)
    yield from wait_for_runs(chain(*groups.values()))


def iter_reference_groups(
    config: SweepConfig, state: SweepState
) -> Iterator[tuple[str, list[RunRecord]]]:
    """Create and yield each reference's runs. Its trial counts as a seed: it was not selected."""
    for family, search in config.searches.items():
        record, trials = state.sweep.searches[family], state.trials[family]
        for number, (name, reference) in enumerate(
            search.trial_references.items() if trials else ()
        ):
            assert record.backbone
            group, spec = record.prefix + name, RunSpec(family, record.backbone, reference)
            trial = next((run for run in trials if run.number == number), None)
            # A run on the search's seed replaces a trial that the budget has not reached.
            seeds = [reference.seed, *list_new_seeds(reference, _count_seeds(config, family))]
            seeds = seeds[1:] if trial and not trial.keeps_model else seeds[:-1]
            runs = {trial.settings["seed"]: trial} if trial and trial.keeps_model else {}
            for seed in seeds:
                if seed not in runs:
                    _create_run(config, state, group, spec.replace_settings(seed=seed))
            runs |= {run.settings["seed"]: run for run in state.get_confirmation_runs(group)}
            yield group, list(runs.values())


def schedule_deferred_references(config: SweepConfig, state: SweepState) -> Schedule:
    """Train each deferred reference on one seed. Call it once the winner is exported."""
    groups = {}
    for family, search in config.searches.items():
        record = state.sweep.searches[family]
        for name, reference in search.references.items() if search.defers_references else ():
            assert record.backbone
            # A confirmation seed, so that the run is paired with one of each candidate's.
            [seed] = list_new_seeds(reference, 1)
            group, spec = record.prefix + name, RunSpec(family, record.backbone, reference)
            _create_run(config, state, group, spec.replace_settings(seed=seed))
            groups[group] = state.get_confirmation_runs(group)
    state.set_deferred_references(groups)
    yield from chain(*groups.values())


def compute_mean_scores(groups: RunGroups) -> dict[str, float]:
    """Return each group's mean validation score, omitting groups with an incomplete run."""
    return {
        group: fmean(run.value or 0 for run in runs)
        for group, runs in groups.items()
        if runs and all(run.state == "COMPLETE" for run in runs)
    }


def _schedule_elimination(
    config: SweepConfig,
    state: SweepState,
    family: str,
    specs: Mapping[str, RunSpec],
    groups: dict[str, list[RunRecord]],
) -> Schedule:
    """Add one seed at a time to the family's candidates that can still win. Updates `groups`."""
    seeds = list_new_seeds(config.shared_config, _count_seeds(config, family))
    default_group = state.sweep.searches[family].default_group
    trial_scores = {run.group: run.value or 0 for run in state.trials[family]}

    def schedule_rounds(candidates: Sequence[str]) -> Schedule:
        remaining = candidates
        if config.options.prune:  # the search's own seed is the first round
            leaders = filter_candidates({group: trial_scores[group] for group in candidates})
            remaining = [group for group in candidates if group in (*leaders, default_group)]
        for seed_count in range(1, len(seeds) + 1):
            for group in remaining:
                # Results are compared with the default config, so it is never eliminated.
                runs_all = group == default_group or not config.options.prune or len(remaining) == 1
                for seed in seeds if runs_all else seeds[:seed_count]:
                    _create_run(config, state, group, specs[group].replace_settings(seed=seed))
                groups[group] = state.get_confirmation_runs(group)
            state.set_candidates(groups)
            # An eliminated candidate returns if an earlier launch gave it this many seeds.
            compared = {
                g: groups[g][:seed_count] for g in candidates if len(groups[g]) >= seed_count
            }
            yield from chain(*compared.values(), *groups.values())
            yield from wait_for_runs(chain(*compared.values()))
            remaining = filter_candidates(compute_mean_scores(compared), seed_count)
        yield from wait_for_runs(chain(*(groups[group] for group in specs)))

    # Repeat if a candidate failed, because it may have eliminated others while it led.
    previous, viable = None, [g for g in specs if all(run.state != "FAIL" for run in groups[g])]
    while viable != previous:
        yield from schedule_rounds(viable)
        previous, viable = viable, [g for g in viable if all(r.state != "FAIL" for r in groups[g])]


def _select_candidates(config: SweepConfig, state: SweepState, family: str) -> dict[str, RunSpec]:
    """Return the best trials, the default config's trial, and those confirmed before."""
    sweep, search = state.sweep, state.sweep.searches[family]
    trials = [
        r for r in state.trials[family] if r.value is not None and not search.is_reference_trial(r)
    ]
    trials.sort(key=lambda run: -(run.value or 0))
    selected = {search.default_group, *sweep.confirmation}
    selected |= {run.group for run in trials[: config.options.confirm_top]}
    if not sweep.winner:  # release 0.1 dropped candidates on an extension, but kept their runs
        selected |= {run.group for run in state.get_stage_runs("confirm")}
    return {run.group: get_run_spec(run) for run in trials if run.group in selected}


def _count_seeds(config: SweepConfig, family: str) -> int:
    return config.options.confirm_seeds if get_family(family).is_seeded else 1


def _create_run(config: SweepConfig, state: SweepState, group: str, spec: RunSpec) -> None:
    params = get_params(spec.config, config.searches[spec.family].space)
    state.get_or_create_run(f"{group}-seed-{spec.config.seed}", "confirm", group, spec, params)
