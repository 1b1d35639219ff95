"""Each search as an Optuna study: sampling, pruning, importance and the journal.

All are rebuilt from the run records, so they depend only on the seed and those records.
"""

import itertools
import math
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import RandomSampler, TPESampler
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from trident.config.run import RunConfig
from trident.config.space import Choices, Range, SearchSpace, filter_params, get_params
from trident.records import RunRecord

JOURNAL_FILE = "study.log"
MIN_TRIALS_FOR_IMPORTANCE = 6

Params = dict[str, Any]

EXPLORATORY_TRIAL_COUNT = 6
_MIN_FIRST_RUNG_EPOCH = 2
_MIN_RUNG_EPOCH = 4  # a high learning rate can trail for three epochs and finish far ahead
# A candidate is eliminated when it trails the leader by this fraction over √seeds. That is about
# two standard errors, since a score's standard deviation over seeds is about 1% of the score.
_ELIMINATION_MARGIN = 0.03
_MAX_RANDOM_SAMPLES = 64
_INITIAL_RADIUS, _FULL_RADIUS_TRIALS = 0.4, 40
_SIGNIFICANT_DIGITS = 3  # finer differences are far below seed noise, and hard to read

# TPE ranks every complete trial above every pruned one, so it would favour the reference trials,
# which always complete. Hence a pruned trial counts by its score, and only a failure as the worst.
_SAMPLER_STATES = {"WAITING": "RUNNING", "PRUNED": "COMPLETE", "FAIL": "PRUNED"}


@contextmanager
def silence_optuna() -> Iterator[None]:
    """Optuna logs each study that is created, and the sampler creates one for every proposal."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def build_distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    return {name: _build_distribution(dimension) for name, dimension in space.items()}


def _build_distribution(dimension: Range | Choices) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(dimension.values)
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def build_trial(run: RunRecord, space: SearchSpace, state: TrialState) -> FrozenTrial:
    """Omit any param outside `space`, as a reference config may have, since Optuna rejects it."""
    params, is_scored = (
        filter_params(run.params, space),
        state.is_finished() and run.value is not None,
    )
    return create_trial(
        state=state,
        params=params,
        distributions=build_distributions({name: space[name] for name in params}),
        value=run.value if is_scored else None,
        intermediate_values={len(run.history): run.value or 0.0} if is_scored else {},
    )


def compute_importance(trials: Sequence[RunRecord], space: SearchSpace) -> dict[str, float]:
    """Return each setting's share of the variance between trials, from a random forest."""
    scored = [run for run in trials if run.value is not None]
    if len(scored) < MIN_TRIALS_FOR_IMPORTANCE:
        return {}
    study = optuna.create_study(direction="maximize")
    # Marked complete, because Optuna ignores pruned trials, which are most of the data.
    study.add_trials(build_trial(run, space, TrialState.COMPLETE) for run in scored)
    # The default evaluator, PED-ANOVA, credits whichever setting the sampler concentrated on.
    evaluator = optuna.importance.MeanDecreaseImpurityImportanceEvaluator(seed=0)
    with warnings.catch_warnings(action="ignore"):
        importance = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in importance.items()}


class StudyJournal:
    """study.log, with a study named after each family, for `optuna.load_study`."""

    def __init__(self, directory: Path, spaces: Mapping[str, SearchSpace]) -> None:
        for name in (JOURNAL_FILE, f"{JOURNAL_FILE}.lock"):  # a kill may have left the lock
            (directory / name).unlink(missing_ok=True)
        self._spaces = spaces
        self._storage = JournalStorage(JournalFileBackend(str(directory / JOURNAL_FILE)))
        self._study_ids = {
            family: self._storage.create_new_study([StudyDirection.MAXIMIZE], family)
            for family in spaces
        }
        self._trials: dict[str, tuple[int, str]] = {}  # Optuna's id and last state, by run name

    def update_trial(self, run: RunRecord) -> None:
        trial_id, state = self._trials.get(run.name, (-1, None))
        if state in (run.state, "COMPLETE", "PRUNED", "FAIL"):  # Optuna cannot reopen a trial
            return
        trial = build_trial(run, self._spaces[run.family], TrialState[run.state])
        if state is None:
            trial_id = self._storage.create_new_trial(self._study_ids[run.family], trial)
        else:
            for epoch, value in trial.intermediate_values.items():
                self._storage.set_trial_intermediate_value(trial_id, epoch, value)
            self._storage.set_trial_state_values(trial_id, trial.state, trial.values)
        self._trials[run.name] = trial_id, run.state


@dataclass(frozen=True)
class Sampler:
    startup_trials: int = 1 + EXPLORATORY_TRIAL_COUNT  # random, after the default config
    use_trust_region: bool = False  # start near the best trial, as most of a wide space is worse

    def propose_params(
        self, base: RunConfig, space: SearchSpace, trials: Sequence[RunRecord]
    ) -> Params | None:
        """Return valid overrides of `base` that no trial has had, or None if none remain."""
        tried = {
            tuple(run.settings.get(name) for name in space)
            for run in _filter_by_fixed_settings(base, space, trials)
        }
        for params in self._iter_proposals(base, space, trials):
            if tuple(params[name] for name in space) not in tried and base.accepts_overrides(
                **params
            ):
                return params
        return None

    def _iter_proposals(
        self, base: RunConfig, space: SearchSpace, trials: Sequence[RunRecord]
    ) -> Iterator[Params]:
        seed = (base.seed * 100_003 + len(trials)) % 2**32
        # A few dozen trials are too few to learn interactions, so each setting is modelled alone.
        sampler = TPESampler(seed=seed, n_startup_trials=self.startup_trials, multivariate=False)
        # A temporary study, because Optuna cannot withdraw a trial that repeats an earlier one.
        study = optuna.create_study(direction="maximize", sampler=sampler)
        observed = filter_trials(base, space, trials)
        study.add_trials(
            build_trial(run, space, TrialState[_SAMPLER_STATES.get(run.state, run.state)])
            for run in observed
        )
        proposal = _sample_params(study, space)
        if self.use_trust_region:
            scored = (run for run in observed if run.finished and run.value is not None)
            best = max(scored, key=lambda run: run.value or 0, default=None)
            best_params = best.params if best else filter_params(get_params(base, space), space)
            radius = _INITIAL_RADIUS + (1 - _INITIAL_RADIUS) * len(trials) / _FULL_RADIUS_TRIALS
            yield _interpolate_params(best_params, proposal, min(radius, 1), space, seed)
        yield proposal
        yield from itertools.islice(iter_random_params(space, seed), _MAX_RANDOM_SAMPLES)
        # Only a small space of integers and choices gets this far.
        for values in itertools.product(*map(_list_grid_values, space.values())):
            yield dict(zip(space, values, strict=True))


@dataclass(frozen=True)
class Pruner:
    """Successive halving on the best validation score so far.

    The first rung is too early to rank strong configs, so it only stops those that are far behind.
    """

    first_rung: float = 0.04  # as a fraction of a run's maximum epochs, like `rungs`
    first_rung_margin: float = 0.15  # a fraction of the best score at that epoch
    rungs: tuple[float, ...] = (0.08, 0.16, 0.4)
    promoted_fraction: float = 1 / 4  # of the trials that reach a rung
    min_other_trials: int = 2  # so that the default config is not compared with a reference alone

    def get_rung_epochs(self, max_epochs: int) -> tuple[int, ...]:
        epochs = {max(_MIN_RUNG_EPOCH, round(rung * max_epochs)) for rung in self.rungs}
        epochs.add(max(_MIN_FIRST_RUNG_EPOCH, round(self.first_rung * max_epochs)))
        return tuple(sorted(epoch for epoch in epochs if epoch < max_epochs))

    def should_prune(self, run: RunRecord, trials: Sequence[RunRecord], metric: str) -> bool:
        """Return whether `run`, which has just reached a rung, should stop there."""
        if run.is_exploratory:
            return True
        rung = len(run.history)

        def get_best_score(trial: RunRecord) -> float:
            return max(result.val[metric] for result in trial.history[:rung])

        other_scores = [
            get_best_score(trial)
            for trial in trials
            if trial is not run
            and trial.state != "FAIL"
            and (len(trial.history) >= rung or trial.state == "COMPLETE")  # it may stop early
        ]
        score = get_best_score(run)
        if rung == self.get_rung_epochs(run.planned_epochs)[0]:
            is_promoted = score >= (1 - self.first_rung_margin) * max(other_scores, default=0)
        else:
            better_count = sum(other_score > score for other_score in other_scores)
            is_promoted = better_count < self.promoted_fraction * (len(other_scores) + 1)
        return len(other_scores) >= self.min_other_trials and not is_promoted


def filter_candidates(scores: Mapping[str, float], seed_count: int = 1) -> list[str]:
    """Return the candidates that can still win, given their mean scores over `seed_count` seeds."""
    min_score = max(scores.values(), default=0) * (1 - _ELIMINATION_MARGIN / math.sqrt(seed_count))
    return [group for group, score in scores.items() if score >= min_score]


def filter_trials(
    base: RunConfig, space: SearchSpace, trials: Sequence[RunRecord]
) -> list[RunRecord]:
    """Return the trials that sampling `space` around `base` could have produced."""
    comparable = _filter_by_fixed_settings(base, space, trials)
    return [run for run in comparable if filter_params(run.params, space) == run.params]


def iter_random_params(space: SearchSpace, seed: int) -> Iterator[Params]:
    study = optuna.create_study(direction="maximize", sampler=RandomSampler(seed))
    while True:
        yield _sample_params(study, space)


def _filter_by_fixed_settings(
    base: RunConfig, space: SearchSpace, trials: Sequence[RunRecord]
) -> list[RunRecord]:
    """Return the trials that equal `base` outside `space`, apart from early stopping."""
    settings, unstopped = vars(base), vars(base.disable_early_stopping())
    allowed = {name: (settings[name], unstopped[name]) for name in settings if name not in space}
    return [
        run
        for run in trials
        if all(run.settings.get(name, values[0]) in values for name, values in allowed.items())
    ]


def _interpolate_params(
    best_params: Params, proposal: Params, radius: float, space: SearchSpace, seed: int
) -> Params:
    """Interpolate from `best_params` to `proposal` by the fraction `radius`, in [0, 1].

    A categorical setting takes the proposed value with probability `radius` / 2.
    """
    rng, params = random.Random(seed), dict(proposal)
    for name, start in best_params.items():
        dimension, end = space[name], proposal[name]
        if isinstance(dimension, Choices):
            params[name] = end if rng.random() < radius / 2 else start
            continue
        value = start * (end / start) ** radius if dimension.log else start + radius * (end - start)
        params[name] = round(value) if isinstance(end, int) else _round_value(value, dimension)
    return params


def _sample_params(study: optuna.Study, space: SearchSpace) -> Params:
    params = study.ask(build_distributions(space)).params
    return {name: _round_value(params[name], dimension) for name, dimension in space.items()}


def _round_value(value: Any, dimension: Range | Choices) -> Any:
    if isinstance(dimension, Choices) or isinstance(value, int):
        return value
    rounded = float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
    return rounded if rounded in dimension else float(value)


def _list_grid_values(dimension: Range | Choices) -> Sequence[Any]:
    if isinstance(dimension, Choices):
        return dimension.values
    if isinstance(dimension.low, int):
        return range(dimension.low, int(dimension.high) + 1)
    return (dimension.low, dimension.high)
