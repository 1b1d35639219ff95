"""The sensitivity analysis: one setting at a time, around each family's best config."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

from trident.config.options import OptionSpec
from trident.config.run import RunConfig, RunSpec
from trident.config.space import Choices, Range, parse_space
from trident.config.sweep import MAX_SEEDS, SensitivityRequest, SweepConfig
from trident.errors import InputError, format_suggestion
from trident.families.registry import get_family
from trident.features.prepared import PreparedDataset
from trident.files import compute_content_key
from trident.presets.config_file import normalize_key
from trident.records import UNCHANGED, RunRecord, SweepRecord
from trident.results.scores import format_count
from trident.sweep.run_store import get_run_spec
from trident.sweep.stages import Schedule, list_new_seeds
from trident.sweep.stages.analysis import apply_prune_option
from trident.sweep.state import SweepState

DEFAULT_SEED_COUNT = 3
_GRID_SIZE = 5
_FACTORS = (0.25, 0.5, 2, 4)  # of the best value, for a setting that has no range

# By family, then by setting: the values to train besides the best config's.
SensitivityPlan = dict[str, dict[str, list[Any]]]


def plan_sensitivity(
    config: SweepConfig,
    sweep: SweepRecord,
    runs: Mapping[str, RunRecord],
    request: SensitivityRequest,
    prepared: PreparedDataset,
) -> SensitivityPlan:
    """Resolve the settings and values of `request`, and reject any that cannot be varied."""
    centers = {family: _get_center(sweep, runs, family).config for family in config.searches}
    plan: SensitivityPlan = {}
    for text in request.settings:
        key, has_values, values_text = text.partition("=")
        families, name = _find_setting(list(centers), key)
        for family in families:
            center = centers[family]
            if name in center.get_inactive_settings():
                raise InputError(f"--setting {key}: {_explain_inactive(sweep, family, name)}.")
            values = (
                values_text.split(",") if has_values else _list_values(config, family, center, name)
            )
            if not (values := _parse_values(center, name, values)):
                raise InputError(
                    f"--setting {key} has no value besides the best config's, "
                    f"{getattr(center, name)}. List some, as in --setting {key}=VALUE,VALUE."
                )
            plan.setdefault(family, {}).setdefault(name, []).extend(values)
    for family, center in centers.items() if not request.settings else ():
        for name in get_family(family).sensitivity_settings or config.searches[family].space:
            if name in center.get_inactive_settings():
                print(
                    f"note: {name} is skipped: {_explain_inactive(sweep, family, name)}.",
                    file=sys.stderr,
                )
            elif values := _parse_values(center, name, _list_values(config, family, center, name)):
                plan.setdefault(family, {})[name] = values
    if not plan:
        raise InputError("The sweep has no searched setting to vary. Pass --setting NAME.")
    _check_cached_inputs(plan, sweep, runs, prepared)
    return plan


def _check_cached_inputs(
    plan: SensitivityPlan,
    sweep: SweepRecord,
    runs: Mapping[str, RunRecord],
    prepared: PreparedDataset,
) -> None:
    """Reject a value that reads frozen inputs which the sweep did not extract."""
    for family, values_by_setting in plan.items():
        center = _get_center(sweep, runs, family)
        cached = prepared.requirements[center.backbone]
        spec = prepared.backbones[center.backbone].spec
        for name, values in values_by_setting.items():
            for value in values:
                varied = center.config.replace(**{name: value})
                if cached | get_family(family).get_requirements(varied, spec) != cached:
                    raise InputError(
                        f"--setting {name}={value} needs features that this sweep did not extract. "
                        "List other values, or run a sweep whose space has this one."
                    )


def create_sensitivity_runs(
    config: SweepConfig, state: SweepState, plan: SensitivityPlan, seed_count: int | None
) -> None:
    """Add `plan` to the analysis. Earlier values stay in it if all of their runs have finished."""
    for family, search in state.sweep.searches.items():
        if family not in plan and not search.sensitivity:
            continue
        center = _get_center(state.sweep, state.runs, family)
        center, name_prefix = apply_prune_option(config, center, f"{state.sweep.families[family]}-")
        unchanged = search.prefix + UNCHANGED
        previous_count = len(search.sensitivity.get(unchanged, ()))
        count = (family in plan and seed_count) or previous_count or DEFAULT_SEED_COUNT
        count = count if get_family(family).is_seeded else 1
        # The best config was selected on the confirmation's seeds, so those would favour it.
        seeds = list_new_seeds(config.shared_config, count, offset=MAX_SEEDS)

        groups: dict[str, list[RunRecord]] = {unchanged: []}  # first, so that it trains first
        groups_by_setting: dict[str, list[str]] = {}
        for name, earlier_groups in search.sensitivity_groups.items():
            for group in earlier_groups:
                runs = state.get_runs(search.sensitivity[group])
                if runs and all(run.finished and run.name.startswith(name_prefix) for run in runs):
                    groups[group] = runs
                    groups_by_setting.setdefault(name, []).append(group)
        variants = {UNCHANGED: dict[str, Any]()}
        for name, values in plan.get(family, {}).items():
            stems = {f"{name}-{_format_slug(value)}": {name: value} for value in values}
            names = [*groups_by_setting.get(name, ()), *(search.prefix + stem for stem in stems)]
            groups_by_setting[name], variants = list(dict.fromkeys(names)), variants | stems
        for stem, params in variants.items():
            groups[search.prefix + stem] = [
                state.get_or_create_run(
                    f"{name_prefix}{stem}-seed-{seed}",
                    "sensitivity",
                    search.prefix + stem,
                    center.replace_settings(seed=seed, **params),
                    params,
                )
                for seed in seeds
            ]
        state.set_sensitivity(family, groups, groups_by_setting)
        if pending_count := sum(not run.finished for run in chain(*groups.values())):
            print(
                f"Varying {', '.join(plan.get(family, ()))} around {search.sensitivity_center}: "
                f"{format_count(pending_count, 'run')} to train.",
                file=sys.stderr,
            )


def schedule_sensitivity(state: SweepState) -> Schedule:
    """Go seed by seed, so that an interrupted analysis has every value."""
    tables = (search.sensitivity.values() for search in state.sweep.searches.values())
    yield from state.get_runs(filter(None, chain(*zip_longest(*chain(*tables)))))


def _get_center(sweep: SweepRecord, runs: Mapping[str, RunRecord], family: str) -> RunSpec:
    names = sweep.confirmation.get(sweep.families.get(family, ""), [])
    if (run := next((runs[name] for name in names if name in runs), None)) is None:
        raise InputError(f"The sweep has no best config of {family}. Resume it first.")
    return get_run_spec(run)


def _find_setting(families: Sequence[str], key: str) -> tuple[list[str], str]:
    """Return the families that `key`, which is [FAMILY.]NAME, applies to, and the NAME."""
    prefix, _, name = normalize_key(key).rpartition(".")
    named = [family for family in families if prefix in ("", normalize_key(family))]
    if not named:
        raise InputError(f"--setting {key}: the searched families are {', '.join(families)}.")
    specs = {family: get_family(family).config_class.get_specs() for family in named}
    if name in RunConfig.get_specs():
        raise InputError(f"--setting {key} cannot be varied, because all runs must share it.")
    if not (owners := [family for family in named if name in specs[family]]):
        suggestion = format_suggestion(name, list(chain(*specs.values())))
        raise InputError(f"--setting {key}: {' or '.join(named)} has no such setting.{suggestion}")
    return owners, name


def _explain_inactive(sweep: SweepRecord, family: str, name: str) -> str:
    return sweep.searches[family].unsearched.get(name, "another setting disables its component")


def _list_values(config: SweepConfig, family: str, center: RunConfig, name: str) -> list[Any]:
    """Span the sweep's space, or else the family's own, or else surround the best value."""
    spec, best = center.get_specs()[name], getattr(center, name)
    space = (
        parse_space(get_family(family).search_space, type(center)) | config.searches[family].space
    )
    if isinstance(dimension := space.get(name), Choices):
        return list(dimension.values)
    if dimension:
        return _list_grid_values(dimension, best, spec)
    if spec.value_type is bool:
        return [False, True]
    if spec.choices or spec.value_type is str or not best:
        return list(spec.choices)
    return [min(max(_round_value(factor * best, spec), spec.low), spec.high) for factor in _FACTORS]


def _list_grid_values(dimension: Range, best: float | None, spec: OptionSpec) -> list[float]:
    """Return evenly spaced values. An inner one that is close to `best` gives way to it."""
    scale, unscale = (math.log, math.exp) if dimension.log else (float, float)
    low = scale(dimension.low)
    step = (scale(dimension.high) - low) / (_GRID_SIZE - 1)
    best_index = round((scale(best) - low) / step) if best and best in dimension else None
    inner = (unscale(low + step * i) for i in range(1, _GRID_SIZE - 1) if i != best_index)
    rounded = (_round_value(value, spec) for value in inner)
    return [dimension.low, *(value for value in rounded if value in dimension), dimension.high]


def _round_value(value: float, spec: OptionSpec) -> float:
    return round(value) if spec.value_type is int else float(f"{value:.2g}")


def _parse_values(center: RunConfig, name: str, values: Sequence[Any]) -> list[Any]:
    """Return the distinct `values` other than that of `center`. An invalid one is an error."""
    parsed = dict.fromkeys(getattr(center.replace(**{name: value}), name) for value in values)
    return [value for value in parsed if value != getattr(center, name)]


def _format_slug(value: object) -> str:
    """Return a distinct name for `value` that is valid in a file name."""
    is_valid = re.fullmatch(r"[a-z0-9.-]{1,24}", text := str(value).lower())
    return text if is_valid and not isinstance(value, str) else compute_content_key(value)[:8]
