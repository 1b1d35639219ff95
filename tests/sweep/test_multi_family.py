"""The stages' decisions for several searched families."""

import random
from collections import Counter

import pytest

from tests.sweep.fake_families import make_multi_family_manifest
from tests.sweep.fake_sweep import BACKBONES, read_epoch_log, replace_options
from tests.sweep.in_process import get_candidate_seeds, run_schedule
from tests.sweep.processes import assert_consistent, get_learning_curves, load_study_trials
from trident.errors import RunError
from trident.sweep.stages.analysis import schedule_ablation
from trident.sweep.stages.select import select_best_groups
from trident.sweep.study import EXPLORATORY_TRIAL_COUNT

FAMILIES = ["plain", "cited", "unseeded", "small"]


def count_trials(state):
    trial_counts = {family: len(trials) for family, trials in state.trials.items()}
    assert trial_counts == {name: s.trial_count for name, s in state.sweep.searches.items()}
    return trial_counts


def test_each_family_has_its_own_study_and_the_same_trial_count(run_search):
    state = run_search(make_multi_family_manifest(FAMILIES, trials=5, seed=7))
    assert count_trials(state) == {"plain": 5, "cited": 5, "unseeded": 5, "small": 2}
    assert_consistent(state.directory)
    for family, trials in state.trials.items():
        assert {run.settings["seed"] for run in trials} == {7}
        assert [run.name for run in trials] == [
            f"{family}-trial-{n:03}" for n in range(len(trials))
        ]
        assert load_study_trials(state.directory, family)[-1].params == trials[-1].params
    assert [run.settings["smoothing"] for run in state.trials["cited"][:3]] == [-0.1, -0.2, 0.1]


def test_search_does_not_depend_on_other_families(run_search):
    """The other family scores far higher, so a shared pruning pool would prune every trial."""

    def search_plain(name, family_names, **flags):
        state = run_search(make_multi_family_manifest(family_names, trials=8, **flags), name)
        return [(run.params, run.state, run.value) for run in state.trials["plain"]]

    alone = search_plain("alone", ["plain"])
    assert search_plain("together", ["flat", "plain"], flat={"smoothing": 0.5}) == alone
    assert {state for _, state, _ in alone[2:]} == {"COMPLETE", "PRUNED"}


def test_time_budget_is_shared_equally_and_ignores_exhausted_family(run_search):
    manifest = make_multi_family_manifest(
        ["small", "plain", "cited"], hours=300 / 3600, prune=False
    )
    state = run_search(manifest)
    trial_counts = count_trials(state)
    assert trial_counts["plain"] == trial_counts["cited"] > trial_counts["small"] == 2
    # One round of trials takes 16 s. The ETA omits the three default configs' confirmations.
    assert 300 - 16 <= state.sweep.seconds_spent <= 300 + 3 * 8
    assert run_search(manifest).runs == state.runs


def test_search_without_budget_continues_while_any_family_improves(run_search):
    stale = run_search(make_multi_family_manifest(["flat", "small"]), "stale")
    assert count_trials(stale) == {"flat": 1 + 2 * EXPLORATORY_TRIAL_COUNT, "small": 2}
    manifest = make_multi_family_manifest(["flat", "cited", "small"])
    trial_counts = count_trials(state := run_search(manifest))
    assert trial_counts["flat"] == trial_counts["cited"] > 1 + 2 * EXPLORATORY_TRIAL_COUNT
    assert run_search(manifest).runs == state.runs


def test_lower_trial_count_completes_interrupted_round(run_search):
    manifest = make_multi_family_manifest(["plain", "cited"], trials=9)
    run_search(manifest, max_jobs=7)
    assert count_trials(run_search(replace_options(manifest, trials=2))) == {"plain": 4, "cited": 4}


def test_each_family_is_confirmed_and_ablated_on_the_same_seeds(run_search):
    manifest = make_multi_family_manifest(
        FAMILIES, trials=5, confirm_seeds=3, ablation_seeds=2, prune=False
    )
    state = run_search(manifest)
    best_groups = select_best_groups(manifest.config, state)
    assert best_groups == {
        family: max(trials, key=lambda run: run.value).group
        for family, trials in state.trials.items()
    }
    expected_seeds = {"cited-first": [0, 1, 2], "cited-second": [0, 1, 2]}
    for family, search in state.sweep.searches.items():
        seeds = [1] if family == "unseeded" else [1, 2, 3]
        expected_seeds |= dict.fromkeys([best_groups[family], search.default_group], seeds)
    assert get_candidate_seeds(state) == expected_seeds

    state.record_selection(best_groups["plain"], best_groups, {})
    run_schedule(state, schedule_ablation(manifest.config, BACKBONES, state, None))
    ablation_seeds = {
        group: [run.settings["seed"] for run in state.get_runs(names) if run.state == "COMPLETE"]
        for search in state.sweep.searches.values()
        for group, names in search.ablation.items()
    }
    assert ablation_seeds == {
        **{group: [101, 102] for group in ("plain-full", "plain-no-smoothing")},
        **{group: [101, 102] for group in ("cited-full", "cited-no-decay", "cited-low-lr")},
        **{group: [101] for group in ("unseeded-full", "unseeded-no-smoothing")},
    }
    for family in ("plain", "cited", "unseeded"):
        full = state.runs[state.sweep.searches[family].ablation[f"{family}-full"][0]]
        assert full.settings == state.runs[best_groups[family]].settings | {"seed": 101}


def test_reference_has_the_same_seeds_before_and_after_its_trial(run_search):
    manifest = make_multi_family_manifest(["cited"], trials=1, confirm_seeds=2)
    expected_seeds = {"cited-first": [0, 1], "cited-second": [0, 1]}
    assert get_candidate_seeds(run_search(manifest)) == expected_seeds
    assert get_candidate_seeds(run_search(replace_options(manifest, trials=2))) == expected_seeds


def test_failing_family_is_named_although_others_work(run_search):
    manifest = make_multi_family_manifest(["plain", "flat"], trials=9, flat={"local_features": 11})
    with pytest.raises(RunError, match="first 3 runs of flat all failed alike"):
        run_search(manifest)


@pytest.mark.parametrize(
    ("seed", "budget"), list(enumerate([{"trials": 5}, {"hours": 250 / 3600}, {}]))
)
def test_resume_at_random_points_repeats_nothing_and_changes_no_result(
    run_search, tmp_path, seed, budget
):
    rng = random.Random(seed)
    manifest = make_multi_family_manifest(
        rng.sample(FAMILIES, 3), seed=seed, confirm_top=2, confirm_seeds=2, **budget
    )
    expected = run_search(manifest, "uninterrupted")
    (tmp_path / "epochs.log").unlink()
    for _ in range(12):
        limit_name = rng.choice(["max_jobs", "max_reports"])
        run_search(manifest, **{limit_name: rng.randint(1, len(expected.runs) // 5)})
    resumed = run_search(manifest)

    assert get_learning_curves(assert_consistent(resumed.directory)) == get_learning_curves(
        expected.runs
    )
    assert resumed.sweep.confirmation == expected.sweep.confirmation
    assert resumed.sweep.searches == expected.sweep.searches
    epoch_counts = Counter((name, epoch) for name, epoch, _ in read_epoch_log(tmp_path))
    assert set(epoch_counts.values()) == {1}
