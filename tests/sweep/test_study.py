"""The sampler, the pruner and the importance of settings."""

from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trident.config.space import Choices, Range, filter_params
from trident.families.trident.config import TridentConfig
from trident.records import EpochResult, RunRecord
from trident.sweep.run_store import merge_epochs
from trident.sweep.study import Pruner, Sampler, compute_importance

BASE = TridentConfig()
SPACE = {
    "lr": Range(1.2345e-4, 1e-2, log=True),
    "local_features": Range(2, 16),
    "standardize_words": Choices((False, True)),
}


def make_epoch(number, score, ended_at=0.0):
    return EpochResult(number, {}, {"auc": score}, 1.0, ended_at)


def make_trial(curve, params=(), state="COMPLETE"):
    params = dict(params)
    run = RunRecord(
        "trial", "search", "trial", state, vars(BASE) | params, params, planned_epochs=50
    )
    merge_epochs(run, [make_epoch(number, score) for number, score in enumerate(curve, 1)], "auc")
    return run


def sample_trials(compute_score, count, seed=0):
    """Return `count` trials. `compute_score` returns None for params that diverge."""
    trials = []
    for _ in range(count):
        params = Sampler().propose_params(replace(BASE, seed=seed), SPACE, trials)
        value = compute_score(params)
        trials.append(
            make_trial([], params, "FAIL") if value is None else make_trial([value], params)
        )
        trials[-1].settings["seed"] = seed
    return trials


def test_sampler_converges_and_importance_ranks_decisive_setting_first():
    trials = sample_trials(lambda params: params["local_features"] / 16, 24)
    assert all(filter_params(run.params, SPACE) == run.params for run in trials)
    assert fmean(run.params["local_features"] for run in trials[12:]) > 12
    shares = compute_importance(trials, SPACE)
    assert max(shares, key=shares.get) == "local_features"


def test_importance_detects_decisive_categorical_setting():
    trials = sample_trials(lambda params: 0.4 * params["standardize_words"] + params["lr"], 24)
    assert compute_importance(trials, SPACE)["standardize_words"] > 0.9
    assert sum(
        compute_importance(sample_trials(lambda params: 0.5, 8), SPACE).values()
    ) == pytest.approx(1)


def test_sampler_counts_pruned_trials_by_their_scores():
    trials = sample_trials(lambda params: params["local_features"] / 16, 12)
    expected = Sampler().propose_params(BASE, SPACE, trials)
    worst = min(trials, key=lambda run: run.value)
    for run in trials:
        run.state = "COMPLETE" if run is worst else "PRUNED"
    assert Sampler().propose_params(BASE, SPACE, trials) == expected


def test_sampler_avoids_diverging_params():
    def compute_score(params):
        return None if params["lr"] > 1.1e-3 else 0.5  # half of the space

    late_trials = [run for seed in range(3) for run in sample_trials(compute_score, 20, seed)[10:]]
    assert sum(run.state == "FAIL" for run in late_trials) < len(late_trials) / 4


def test_concurrent_trials_get_distinct_params():
    trials = sample_trials(lambda params: params["lr"], 8)
    for _ in range(8):
        trials.append(make_trial([], Sampler().propose_params(BASE, SPACE, trials), "RUNNING"))
    assert len({str(run.params) for run in trials}) == 16


@given(st.integers(1, 10_000))
@settings(derandomize=True, max_examples=50, database=None)
def test_rungs_exclude_first_and_last_epoch(epochs):
    assert all(1 < rung < epochs for rung in Pruner().get_rung_epochs(epochs))


def test_pruner_compares_best_score_up_to_rung():
    other_trials = [make_trial([0.3, 0.3, 0.3, 0.3, 0.9]) for _ in range(4)]
    fluctuating, trailing = make_trial([0.1, 0.1, 0.4, 0.0]), make_trial([0.1, 0.1, 0.2, 0.2])
    assert not Pruner().should_prune(fluctuating, [*other_trials, fluctuating], "auc")
    assert Pruner().should_prune(trailing, [*other_trials, trailing], "auc")
    assert not Pruner().should_prune(trailing, [make_trial([0.9] * 4, state="FAIL")] * 4, "auc")
    assert not Pruner().should_prune(trailing, [other_trials[0], trailing], "auc")


def test_trust_region_limits_first_proposals():
    trials = [make_trial([0.5], {"lr": 1e-3, "local_features": 4, "standardize_words": False})]
    for _ in range(5):
        trials.append(
            make_trial([0.4], Sampler(use_trust_region=True).propose_params(BASE, SPACE, trials))
        )
    assert len({str(run.params) for run in trials}) == 6
    assert all(3e-4 < run.params["lr"] < 3.2e-3 for run in trials)
    assert all(run.params["local_features"] <= 10 for run in trials)


def test_first_rung_stops_only_exploratory_trials_and_those_far_behind():
    other_trials = [make_trial([0.1, 0.5, 0.9]) for _ in range(4)]
    close, far_behind = make_trial([0.1, 0.45]), make_trial([0.1, 0.3])
    assert not Pruner().should_prune(close, [*other_trials, close], "auc")
    assert Pruner().should_prune(far_behind, [*other_trials, far_behind], "auc")
    exploratory = replace(make_trial([0.9, 0.9]), is_exploratory=True)
    assert Pruner().should_prune(exploratory, [exploratory], "auc")


def test_pruner_counts_early_stopped_trials():
    other_trials, trailing = (
        [make_trial([0.9] * 5), make_trial([0.8] * 6)],
        make_trial([0.1] * 8, state="RUNNING"),
    )
    assert Pruner().should_prune(trailing, [*other_trials, trailing], "auc")
