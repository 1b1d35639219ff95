"""A sweep's remaining time, from its timed epochs and the lengths of its finished runs."""

import time
import timeit
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

import torch

from trident.config.sweep import SweepConfig, SweepOptions
from trident.device import get_compute_dtype
from trident.families.registry import get_builtin_families, get_family
from trident.features.prepared import PreparedDataset
from trident.records import RunRecord, SearchRecord, SweepRecord
from trident.sweep.study import EXPLORATORY_TRIAL_COUNT, Pruner, filter_candidates

Runs = Mapping[str, RunRecord]

_MATMUL_EFFICIENCY = 0.35  # of a transformer's training step, relative to a bare matrix product
_TYPICAL_TRIAL_COUNT = 1 + 2 * EXPLORATORY_TRIAL_COUNT  # from a cold start
_EXPECTED_EXTRA_TRIALS = 2  # since each improvement extends a search that has no budget
_TIMED_EPOCH_COUNT = 5  # each run's latest, so that the ETA follows a change of load
_CONFIRMED_CANDIDATE_COUNT = 2  # the leader and the default config; the others are soon eliminated


class _FutureRuns(NamedTuple):
    """The counts of one searched family's runs that have no record yet."""

    trials: int
    repeats: int  # confirmations, ablations and additional splits, which may stop early
    references: int  # these train every epoch
    deferred_references: int  # these too, and no other run trains beside them


def estimate_seconds_left(
    config: SweepConfig,
    sweep: SweepRecord,
    runs: Runs,
    trial_counts: Mapping[str, int] | None = None,
) -> float | None:
    """Return the ETA, or None until an epoch is timed.

    `trial_counts` overrides the expected number of trials of the families that it names.
    """
    searched_runs = [run for run in runs.values() if run.family in config.searches]
    if not (fallback_seconds := _get_seconds_per_epoch(searched_runs)):
        return 0.0 if any(run.history for run in searched_runs) else None
    total_seconds, critical_path, deferred_seconds = 0.0, 0.0, list[float]()
    for family, search in sweep.searches.items():
        family_runs = [run for run in searched_runs if run.family == family]
        references = [run for run in family_runs if _is_reference(run, search)]
        others = [run for run in family_runs if not _is_reference(run, search)]
        family_seconds = _get_seconds_per_epoch(family_runs) or fallback_seconds
        reference_seconds = _get_seconds_per_epoch(references) or family_seconds
        epoch_seconds = _get_seconds_per_epoch(others) or family_seconds
        run_epochs, trial_epochs = _estimate_run_lengths(config, family, others)
        reference_configs = config.searches[family].references.values()
        reference_epochs = fmean([reference.max_epochs for reference in reference_configs] or [0])

        pending = [
            reference_seconds * (run.planned_epochs - len(run.history))
            if _is_reference(run, search)
            else epoch_seconds * _estimate_epochs_left(run, run_epochs, trial_epochs)
            for run in family_runs
            if not run.finished
        ]
        count = (trial_counts or {}).get(family, search.trial_count)
        is_open_ended = config.options.trials is None and config.options.hours is None
        count += _EXPECTED_EXTRA_TRIALS * (is_open_ended and sweep.phase == "search")
        future = _count_future_runs(config, sweep, family, family_runs, count)
        total_seconds += sum(pending) + future.references * reference_epochs * reference_seconds
        total_seconds += epoch_seconds * (
            future.trials * trial_epochs + future.repeats * run_epochs
        )
        deferred_seconds += [reference_epochs * reference_seconds] * future.deferred_references
        # Later stages wait for the longest pending run, however many slots there are.
        family_path = max(pending, default=0) + epoch_seconds * run_epochs * bool(future.repeats)
        critical_path = max(critical_path, family_path)
    deferred_stage_seconds = max([sum(deferred_seconds) / sweep.slots, *deferred_seconds])
    return max(total_seconds / sweep.slots, critical_path) + deferred_stage_seconds


def _estimate_epochs_left(run: RunRecord, run_epochs: float, trial_epochs: float) -> float:
    may_be_pruned = run.stage == "search" and len(run.history) < trial_epochs
    return max((trial_epochs if may_be_pruned else run_epochs) - len(run.history), 1)


def _estimate_run_lengths(
    config: SweepConfig, family: str, runs: list[RunRecord]
) -> tuple[float, float]:
    """Return the expected epochs of a run that is never pruned, and of a future trial."""
    default_config, prunes = config.default_configs[family], config.options.prune
    prior = default_config.expected_epochs if prunes else default_config.max_epochs
    run_epochs = fmean([len(run.history) for run in runs if run.state == "COMPLETE"] or [prior])
    pruner = Pruner()
    rung_epochs = pruner.get_rung_epochs(default_config.max_epochs) if prunes else ()
    # The first trials have no others to trail, so their lengths say little about later ones.
    trials = [run for run in runs if run.stage == "search" and run.finished]
    lengths = [len(run.history) for run in trials[pruner.min_other_trials :]]
    pruned_epochs, promoted_fraction = min([run_epochs, *rung_epochs[1:]]), pruner.promoted_fraction
    trial_prior = (1 - promoted_fraction) * pruned_epochs + promoted_fraction * run_epochs
    return run_epochs, fmean([*lengths, trial_prior, trial_prior])  # it counts as two trials


def describe_omitted_families(config: SweepConfig, prepared: PreparedDataset) -> str | None:
    """Return what it would cost to add the families that a default sweep omits on a CPU."""
    if "family" in config.explicit_options:
        return None
    dataset, sentences = prepared.dataset, []
    spec = next(iter(prepared.backbones.values())).spec
    for name, family in get_builtin_families().items():
        if name in config.families or not family.requires_gpu_by_default:
            continue
        image_counts = len(dataset.train.images), len(dataset.val.images)
        if flops := family.estimate_run_flops(family.config_class(), spec, *image_counts):
            minutes = max(flops / _measure_core_flops() / 60, 1)
            trial_count = config.options.trials or _TYPICAL_TRIAL_COUNT
            run_count = trial_count + _CONFIRMED_CANDIDATE_COUNT * config.options.confirm_seeds
            sentences.append(
                f"{family.label} was left out, because this sweep has no GPU. It would add about "
                f"{run_count} runs of {minutes:,.0f} min each on one core, and one more pass of "
                f"extraction. To include it, pass another --out and "
                f"--family {' '.join([*config.families, name])}."
            )
    return " ".join(sentences) or None


def _measure_core_flops() -> float:
    """Return the floating-point operations per second that a run sustains on one core."""
    matrix = torch.ones(768, 768, dtype=get_compute_dtype(torch.device("cpu")))
    # The CPU time of all threads, which other processes do not affect.
    seconds = min(timeit.repeat(lambda: matrix @ matrix, timer=time.process_time, number=4))
    return _MATMUL_EFFICIENCY * 4 * 2 * 768**3 / seconds


def count_runnable_runs(config: SweepConfig, sweep: SweepRecord, runs: Runs) -> int:
    """Return how many workers the sweep could use now."""
    count = sum(not run.finished for run in runs.values())
    for family, search in sweep.searches.items():
        trial_count = 0 if sweep.winner else search.trial_count or config.options.trials or 0
        family_runs = [run for run in runs.values() if run.family == family]
        future = _count_future_runs(config, sweep, family, family_runs, trial_count)
        count += future.trials + future.references
    return count


def _is_reference(run: RunRecord, search: SearchRecord) -> bool:
    return search.is_reference_trial(run) or run.group in search.reference_groups


def _get_seconds_per_epoch(runs: Iterable[RunRecord]) -> float:
    return fmean([e.seconds for run in runs for e in run.history[-_TIMED_EPOCH_COUNT:]] or [0])


def _count_future_runs(
    config: SweepConfig, sweep: SweepRecord, family: str, runs: list[RunRecord], trial_count: int
) -> _FutureRuns:
    options, search = config.options, sweep.searches[family]
    reference_count, is_seeded = len(search.reference_epochs), get_family(family).is_seeded
    confirm_seeds, ablation_seeds = (
        (options.confirm_seeds, options.ablation_seeds) if is_seeded else (1, 1)
    )
    trials = max(trial_count - sum(run.stage == "search" for run in runs), 0)
    repeats = references = deferred_references = 0
    if sweep.kind == "sweep" and (trials or sweep.phase in ("screen", "search", "confirm")):
        trial_reference_count = len(search.reference_trial_names)
        confirmations = [run for run in runs if run.stage == "confirm"]
        confirmed_references = sum(_is_reference(run, search) for run in confirmations)
        references = max(trial_reference_count * (confirm_seeds - 1) - confirmed_references, 0)
        candidate_count = min(options.confirm_top, max(trial_count - trial_reference_count, 0))
        if options.prune:
            candidate_count = min(candidate_count, _CONFIRMED_CANDIDATE_COUNT)
        others = [run for run in runs if not _is_reference(run, search)]
        repeats = _count_missing_confirmations(options, search, others, confirm_seeds)
        if trials or sweep.phase != "confirm":  # an unfinished trial may be a candidate too
            repeats = max(repeats, candidate_count * confirm_seeds)
    if sweep.kind == "sweep" and search.defers_references:
        deferred_references = len({*search.reference_groups} - {run.group for run in runs})
    ablations = get_family(family).ablations
    if options.ablate and ablations and sweep.phase not in ("ablation", "splits", "sensitivity"):
        repeats += (len(ablations) + 1) * ablation_seeds
    if sweep.phase not in ("splits", "sensitivity"):
        repeats += options.splits
        references += reference_count * options.splits
    return _FutureRuns(trials, repeats, references, deferred_references)


def _count_missing_confirmations(
    options: SweepOptions, search: SearchRecord, runs: list[RunRecord], seed_count: int
) -> int:
    """Return the seeds not yet created for the candidates that can win by the current scores."""
    trials = [run for run in runs if run.stage == "search" and run.value is not None]
    best_trials = sorted(trials, key=lambda run: -(run.value or 0))[: options.confirm_top]
    groups = {trial.group for trial in best_trials} | {search.default_group}
    seeds = {g: [run for run in runs if run.stage == "confirm" and run.group == g] for g in groups}
    values = {
        trial.group: [run.value or 0 for run in seeds[trial.group] if run.finished]
        or [trial.value or 0]
        for trial in trials
        if trial.group in groups
    }
    scores = {group: fmean(group_values) for group, group_values in values.items()}
    return sum(
        max(seed_count - len(seeds[group]), 0)
        for group in scores
        if group == search.default_group
        or not options.prune
        or group in filter_candidates(scores, len(values[group]))
    )
