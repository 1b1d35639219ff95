"""The stages that explore: the baseline families on each backbone, then each family's search.

All searched families get the same number of trials, which they take in turn.
"""

import math
import re
from bisect import bisect
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path

from trident.config.run import RunConfig, RunSpec
from trident.config.space import Choices, Range, SearchSpace, filter_params, get_params
from trident.config.sweep import DEFAULT_MAX_TRIALS, MAX_TRIALS, SweepConfig
from trident.errors import InputError
from trident.families.registry import get_builtin_families, get_family
from trident.families.requirements import BackboneSpecs, list_baseline_runs, list_search_backbones
from trident.records import RunRecord, get_trials, read_runs, read_sweep
from trident.sweep.eta import estimate_seconds_left
from trident.sweep.manifest import SweepManifest
from trident.sweep.run_store import get_run_spec
from trident.sweep.stages import Schedule, wait_for_runs
from trident.sweep.state import SweepState
from trident.sweep.study import EXPLORATORY_TRIAL_COUNT, Params, Sampler

WARM_START_COUNT = 3
MAX_STALE_TRIALS = 6  # a search without a budget ends after this many without improvement
_MIN_SAMPLED_TRIALS = 3
_MIN_IMPROVEMENT = 1.015  # a smaller factor is within seed noise


def schedule_baselines(
    config: SweepConfig, backbones: BackboneSpecs, state: SweepState
) -> Schedule:
    slugs, runs, labels = _create_slugs(backbones), [], dict[str, str]()
    for spec in list_baseline_runs(config, backbones):
        references = _get_reference_roles(spec.family)
        labels |= {role: role.capitalize() for role in references}
        for role, overrides in {**references, spec.family: {}}.items():
            name = f"{role}-{slugs[spec.backbone]}"
            runs.append(
                state.get_or_create_run(name, "screen", name, spec.replace_settings(**overrides))
            )
    state.set_baseline_runs(runs, labels)

    undecided = {
        family: groups
        for family, groups in list_search_backbones(config, backbones).items()
        if state.sweep.searches[family].backbone is None
    }
    has_choice = any(len(group) > 1 for group in chain(*undecided.values()))
    yield from wait_for_runs(runs) if has_choice else runs

    def get_best_score(backbone: str) -> float:
        return max((run.value or 0 for run in runs if run.backbone == backbone), default=0)

    for family, groups in undecided.items():
        state.set_search_backbone(family, *(max(group, key=get_best_score) for group in groups))


def get_role(run: RunRecord) -> str:
    """Return the run's family, or the baseline reference that it trains, such as "zero-shot"."""
    roles = _get_reference_roles(run.family) if run.stage == "screen" else {}
    return next((role for role in roles if run.group.startswith(f"{role}-")), run.family)


def _get_reference_roles(family_name: str) -> dict[str, dict[str, object]]:
    """Return each reference's overrides by role. A plugin's roles start with its name."""
    prefix = "" if family_name in get_builtin_families() else f"{family_name}-"
    references = get_family(family_name).references
    return {prefix + name: dict(overrides) for name, overrides in references.items()}


def _create_slugs(backbones: Iterable[str]) -> dict[str, str]:
    """Return a distinct name for each backbone that is valid in a file name."""
    slugs: dict[str, str] = {}
    for number, backbone in enumerate(backbones, 1):
        slug = re.sub(r"[^a-z0-9]+", "-", Path(backbone).name.lower()).strip("-")[:60] or "backbone"
        slugs[backbone] = f"{slug}-{number}" if slug in slugs.values() else slug
    return slugs


def schedule_search(manifest: SweepManifest, state: SweepState) -> Schedule:
    config, families = manifest.config, list(manifest.config.searches)  # those with untried params
    if unfinished := [run for run in chain(*state.trials.values()) if not run.finished]:
        _set_trial_counts(state, families, _get_trial_limit(manifest, state, families))
    yield from unfinished
    while families:
        limit = _get_trial_limit(manifest, state, families)
        family = min(families, key=lambda name: len(state.trials[name]))
        if len(state.trials[family]) >= limit:
            if all(run.finished for run in chain(*state.trials.values())):
                break
            yield None  # an active trial may raise the limit, by its score or by its speed
        elif trial := _create_trial(manifest, state, family):
            _set_trial_counts(state, families, limit)
            yield trial
        else:
            families.remove(family)
            state.set_trial_count(family, len(state.trials[family]))
    _set_trial_counts(state, list(config.searches), 0)

    trial_count = max(map(len, state.trials.values()), default=0)
    if config.options.trials is not None or config.options.hours is not None:
        state.set_note("search", None)
    elif (
        families and MAX_STALE_TRIALS < trial_count < DEFAULT_MAX_TRIALS and not state.sweep.winner
    ):
        state.set_note(
            "search",
            f"The search ended after {trial_count} trials, because the last ones did not improve "
            "the score. Pass --trials for more.",
        )


def read_warm_starts(directory: Path, config: SweepConfig) -> dict[str, list[Params]]:
    """Return each family's best params in the sweep in `directory`, within `config`'s spaces."""
    sweep, runs, warm_starts = read_sweep(directory), read_runs(directory), {}
    for family, search in config.searches.items():
        best_group = sweep.families.get(family)
        trials = [run for run in get_trials(runs, family) if run.value is not None]
        trials.sort(key=lambda run: (run.group == best_group, run.value), reverse=True)
        warm_starts[family] = [
            _select_params(run, search.space) for run in trials[:WARM_START_COUNT]
        ]
    if not any(warm_starts.values()):
        raise InputError(
            f"--start-from={directory} has no scored trial of {' or '.join(warm_starts)}."
        )
    return warm_starts


def _select_params(run: RunRecord, space: SearchSpace) -> Params:
    def is_usable(name: str, value: object) -> bool:
        dimension = space.get(name)
        if isinstance(dimension, Choices) and dimension.selects_features:
            return value in dimension
        return dimension is not None

    return {name: value for name, value in run.settings.items() if is_usable(name, value)}


def _set_trial_counts(state: SweepState, families: list[str], limit: int) -> None:
    for family in families:
        state.set_trial_count(family, max(limit, len(state.trials[family])))


def _create_trial(manifest: SweepManifest, state: SweepState, family: str) -> RunRecord | None:
    """Create the family's next trial, or return None if its space is exhausted."""
    config, trials = manifest.config, state.trials[family]
    search, record = config.searches[family], state.sweep.searches[family]
    default_config = _get_default_config(config, family)
    enqueued = _list_enqueued_runs(manifest, state, family)
    used_numbers = {run.number for run in trials}
    number = next(number for number in count() if number not in used_numbers)
    name = f"{record.prefix}trial-{number:03}"

    if repeats := state.get_confirmation_runs(name):  # the trial's own record was deleted
        spec = get_run_spec(repeats[0]).replace_settings(seed=default_config.seed)
    elif number < len(enqueued):
        spec = enqueued[number]
    else:
        backbone = max(trials, key=lambda run: run.value or 0).backbone
        sampler = Sampler(use_trust_region=bool(search.portfolio))
        comparable = [run for run in trials if run.backbone == backbone]
        if (params := sampler.propose_params(default_config, search.space, comparable)) is None:
            return None
        spec = RunSpec(family, backbone, default_config.replace(**params))

    reference_count = len(search.trial_references)
    has_default_trial = default_config not in search.trial_references.values()
    default_group = f"{record.prefix}trial-{reference_count:03}" if has_default_trial else None
    state.reopen_search(family, default_group)
    params = get_params(spec.config, search.space)
    return state.get_or_create_run(
        name,
        "search",
        name,
        spec,
        params,
        number,
        keeps_model=number < reference_count,
        is_exploratory=0 <= number - len(enqueued) < _count_exploratory_trials(config, family),
    )


def _count_exploratory_trials(config: SweepConfig, family: str) -> int:
    """Return how many sampled trials are stopped early whatever their scores.

    They pay off only from a cold start, and if later trials can sample near the best of them.
    """
    search, options = config.searches[family], config.options
    is_continuous = any(
        isinstance(d, Range) and isinstance(d.low, float) for d in search.space.values()
    )
    has_budget = (
        options.hours is None and (options.trials or MAX_TRIALS) > 2 * EXPLORATORY_TRIAL_COUNT
    )
    is_useful = options.prune and is_continuous and has_budget and not search.portfolio
    return EXPLORATORY_TRIAL_COUNT if is_useful else 0


def _get_default_config(config: SweepConfig, family: str) -> RunConfig:
    default_config = config.default_configs[family]
    return default_config if config.options.prune else default_config.disable_early_stopping()


def _list_enqueued_runs(manifest: SweepManifest, state: SweepState, family: str) -> list[RunSpec]:
    """Return the first trials: references, the default config, warm starts and the portfolio."""
    search, record = manifest.config.searches[family], state.sweep.searches[family]
    default_config = _get_default_config(manifest.config, family)
    portfolio = (filter_params(params, search.space) for params in search.portfolio)
    configs = [
        default_config.replace(**params)
        for params in ({}, *manifest.warm_starts.get(family, ()), *portfolio)
        if default_config.accepts_overrides(**params)
    ]
    assert record.backbone
    references = [RunSpec(family, record.backbone, c) for c in search.trial_references.values()]
    others = dict.fromkeys(
        RunSpec(family, backbone, run_config)
        for run_config in configs
        for backbone in (record.backbone, record.other_backbone)
        if backbone
    )
    return references + [spec for spec in others if spec not in references]


def _get_trial_limit(manifest: SweepManifest, state: SweepState, families: list[str]) -> int:
    """Return the trial count for `families`: as requested, as time allows, or while scores improve.

    It is never below a family's current count, so that an interrupted round is completed.
    """
    config, options, sweep = manifest.config, manifest.config.options, state.sweep
    started_count = max(map(len, state.trials.values()))
    slots_per_family = math.ceil(sweep.slots / len(families))
    if options.hours is not None:
        max_count, trials = options.trials or MAX_TRIALS, list(chain(*state.trials.values()))
        if not any(run.history for run in trials):  # no epoch has been timed
            failed_count = sum(run.finished for run in trials) // len(state.trials)
            return max(started_count, min(max_count, failed_count + slots_per_family))
        budget_seconds = options.hours * 3600 - sweep.seconds_spent

        def exceeds_budget(trial_count: int) -> bool:
            trial_counts = dict.fromkeys(families, trial_count)
            seconds_left = estimate_seconds_left(config, sweep, state.runs, trial_counts)
            return (seconds_left or 0) >= budget_seconds

        counts = range(started_count + 1, max_count + 1)
        return started_count + bisect(counts, False, key=exceeds_budget)
    if options.trials is not None:
        return max(options.trials, started_count)
    if sweep.confirmation:  # the search has ended
        return max(search.trial_count for search in sweep.searches.values())
    last_improvement = max(map(_find_last_improvement, state.trials.values()))
    limit = last_improvement + 1 + max(MAX_STALE_TRIALS, slots_per_family)
    for family in families:
        exploratory_count = _count_exploratory_trials(config, family)
        sampled_count = 2 * exploratory_count or _MIN_SAMPLED_TRIALS
        limit = max(limit, len(_list_enqueued_runs(manifest, state, family)) + sampled_count)
    return max(min(limit, DEFAULT_MAX_TRIALS), started_count)


def _find_last_improvement(trials: list[RunRecord]) -> int:
    """Return the number, at least 1, of the last trial that beat all before it beyond noise."""
    best_score, number = 0.0, 1
    for run in trials:
        if run.finished and (run.value or 0) > best_score * _MIN_IMPROVEMENT:
            best_score, number = run.value or 0, max(run.number or 0, 1)
    return number
