"""The stages' decisions for one searched family, with the real scheduler and worker logic."""

from dataclasses import replace
from itertools import chain

import pytest

from tests.sweep.fake_sweep import (
    BACKBONE,
    BACKBONES,
    DIVERGES,
    OUT_OF_MEMORY,
    make_manifest,
    open_state,
    read_trained_epochs,
    replace_options,
    replace_search,
)
from tests.sweep.in_process import finalize_winner, get_candidate_seeds, run_schedule
from trident.config.space import Choices, Range
from trident.errors import InputError, RunError
from trident.families.trident.config import ABLATION_FLAGS
from trident.records import get_run_path, read_runs
from trident.sweep.stages.analysis import schedule_ablation
from trident.sweep.stages.confirm import schedule_deferred_references
from trident.sweep.stages.search import MAX_STALE_TRIALS, read_warm_starts
from trident.sweep.stages.select import select_best_groups
from trident.sweep.study import EXPLORATORY_TRIAL_COUNT

DEFAULTS = {"standardize_words": True}


def add_warm_starts(manifest, *smoothing_values):
    warm_starts = [{"smoothing": value} for value in smoothing_values]
    return replace(manifest, warm_starts={"trident": warm_starts})


def test_reference_and_default_config_are_first_trials(run_search):
    manifest = make_manifest(space={"smoothing": Range(0.1, 0.3)}, trials=8, defaults=DEFAULTS)
    state = run_search(manifest)
    paper, first, *rest = state.trials["trident"]
    assert (
        paper.settings == vars(manifest.config.searches["trident"].references["paper"])
        and paper.state == "COMPLETE"
    )
    assert first.settings == paper.settings | DEFAULTS
    assert state.sweep.searches["trident"].default_group == first.group
    for run in rest:
        assert run.settings == first.settings | run.params
        assert 0.1 <= run.params["smoothing"] <= 0.3


def test_portfolio_follows_default_config_within_space(run_search):
    portfolio = ({"smoothing": 0.2, "lr": 0.5}, {"smoothing": 0.1, "local_features": 7})
    manifest = replace_search(make_manifest(trials=5, defaults=DEFAULTS), portfolio=portfolio)
    _, default, first, second, _ = run_search(manifest).trials["trident"]
    assert first.settings == default.settings | {"smoothing": 0.2}  # lr is not searched
    assert second.settings == default.settings | portfolio[1]


def test_search_without_budget_samples_beyond_long_portfolio(run_search):
    portfolio = tuple({"lr": 1e-4 * factor} for factor in range(3, 13))
    manifest = make_manifest(space={"lr": Range(1e-4, 1e-2)}, defaults=DEFAULTS)
    state = run_search(replace_search(manifest, portfolio=portfolio))
    assert len(state.trials["trident"]) > 2 + len(portfolio)


def test_search_continues_on_the_better_of_two_backbones(run_search, tmp_path):
    manifest = replace_search(
        make_manifest(trials=5, defaults=DEFAULTS), portfolio=({"smoothing": 0.2},)
    )
    open_state(tmp_path / "sweep", manifest).set_search_backbone("trident", BACKBONE, "other")
    state = run_search(manifest)
    trials = state.trials["trident"]
    assert [run.backbone for run in trials] == [BACKBONE, BACKBONE, "other", BACKBONE, "other"]
    assert [run.params["smoothing"] for run in trials] == [0.03, 0.03, 0.03, 0.2, 0.2]
    trials[-1].value = 0.99
    state.set_run_state(trials[-1], "COMPLETE")
    extended = run_search(replace_options(manifest, trials=7))
    assert [run.backbone for run in extended.trials["trident"][5:]] == ["other", "other"]


def test_deferred_reference_runs_one_seed_after_winner(run_search):
    manifest = make_manifest(trials=3, confirm_seeds=3, defaults=DEFAULTS)
    manifest = replace_search(manifest, defers_references=True)
    state = run_search(manifest)
    assert all(run.settings["standardize_words"] for run in state.runs.values())
    assert state.sweep.searches["trident"].default_group == "trial-000"
    winner = finalize_winner(manifest, state)

    run_schedule(state, schedule_deferred_references(manifest.config, state), max_reports=0)
    assert state.sweep.phase == "reference"
    state = run_search(manifest)  # a resume keeps the winner
    assert state.sweep.winner == winner and not state.runs["paper-seed-1"].finished
    run_schedule(state, schedule_deferred_references(manifest.config, state))
    assert get_candidate_seeds(state)["paper"] == [1]
    assert len(state.runs["paper-seed-1"].history) == 8
    assert (state.sweep.winner, state.sweep.earlier_winners) == (winner, [])

    extended = run_search(manifest := replace_options(manifest, trials=4))
    extended.runs["paper-seed-1"].value = 0.99
    assert finalize_winner(manifest, extended) != "paper"
    run_schedule(extended, schedule_deferred_references(manifest.config, extended))
    assert read_trained_epochs(state.directory.parent, state.runs["paper-seed-1"]) == [*range(1, 9)]
    assert get_candidate_seeds(extended)["paper"] == [1]


def test_search_without_budget_ends_after_stale_trials(run_search):
    manifest = make_manifest(
        space={"lr": Range(1e-4, 1e-2)}, defaults=DEFAULTS
    )  # the trainer ignores lr
    state = run_search(manifest)
    assert (
        len(state.trials["trident"])
        == state.sweep.searches["trident"].trial_count
        == 2 + 2 * EXPLORATORY_TRIAL_COUNT
    )
    assert "did not improve" in state.sweep.notes["search"]
    assert run_search(manifest).runs == state.runs
    extended = run_search(replace_options(manifest, trials=16))
    assert len(extended.trials["trident"]) == 16 and "search" not in extended.sweep.notes


def test_search_without_budget_continues_after_improvement(run_search):
    assert (
        len(run_search(make_manifest(defaults=DEFAULTS)).trials["trident"]) > 2 + MAX_STALE_TRIALS
    )


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ({"trials": 14}, EXPLORATORY_TRIAL_COUNT),
        ({"trials": 9}, 0),  # too few trials would follow
        ({"trials": 14, "prune": False}, 0),
        ({"trials": 14, "space": {"local_features": Range(1, 8)}}, 0),  # no trial could repeat one
    ],
)
def test_cold_start_stops_its_first_sampled_trials_early(run_search, options, expected_count):
    trials = run_search(make_manifest(defaults=DEFAULTS, **options)).trials["trident"]
    exploratory = [run for run in trials if run.is_exploratory]
    assert exploratory == trials[2 : 2 + expected_count]
    assert all((run.state, len(run.history)) == ("PRUNED", 2) for run in exploratory)


def test_no_prune_disables_early_stopping(run_search):
    state = run_search(make_manifest(trials=4, prune=False, defaults={"patience": 2, "lr": 0.1}))
    assert {run.settings["patience"] for run in state.runs.values()} == {0}


def test_resumed_search_equals_uninterrupted_search(run_search):
    uninterrupted = run_search(make_manifest(trials=12), "uninterrupted")
    run_search(make_manifest(trials=5), max_jobs=3)
    run_search(make_manifest(trials=5))
    resumed = run_search(make_manifest(trials=12))
    assert [(r.params, r.state, r.value) for r in resumed.trials["trident"]] == [
        (r.params, r.state, r.value) for r in uninterrupted.trials["trident"]
    ]


@pytest.mark.parametrize(
    ("space", "count"),
    [
        ({}, 1),
        ({"smoothing": Choices((0.03, 0.1)), "local_features": Range(3, 5)}, 6),
        ({"no_cls": Choices((False, True)), "no_patches": Choices((False, True))}, 3),
    ],
)
def test_small_space_is_exhausted_without_duplicates(run_search, space, count):
    state = run_search(make_manifest(space=space, trials=20))
    assert (
        len({str(run.settings) for run in state.trials["trident"]})
        == len(state.trials["trident"])
        == count
    )
    assert state.sweep.searches["trident"].trial_count == count


def test_confirmation_uses_new_seeds_and_counts_reference_trial(run_search):
    state = run_search(make_manifest(trials=8, confirm_top=3, confirm_seeds=3, prune=False))
    best = sorted(state.trials["trident"][1:], key=lambda run: -run.value)[:3]
    assert get_candidate_seeds(state) == {"paper": [0, 1, 2]} | {
        run.name: [1, 2, 3] for run in best
    }
    assert {run.settings["seed"] for run in state.trials["trident"]} == {0}


def test_only_default_config_and_trials_that_can_win_are_confirmed(run_search):
    manifest = make_manifest(trials=5, confirm_top=3, confirm_seeds=3, epochs=3, defaults=DEFAULTS)
    manifest = add_warm_starts(manifest, 0.3, 0.295, 0.1)
    assert get_candidate_seeds(run_search(manifest)) == {
        "paper": [0, 1, 2],
        "trial-001": [1, 2, 3],
        "trial-002": [1, 2, 3],
        "trial-003": [1, 2, 3],
    }


def test_selection_uses_mean_score_and_excludes_failed_candidates(run_search):
    manifest = make_manifest(trials=8, confirm_top=2, confirm_seeds=2, prune=False)
    state = run_search(manifest)
    _, unstable, stable = state.sweep.confirmation
    for group, values in {unstable: (0.99, 0.5), stable: (0.8, 0.8)}.items():
        for run, value in zip(state.get_candidate_runs(group), values, strict=True):
            run.value = value
    assert select_best_groups(manifest.config, state) == {"trident": stable}
    state.set_run_state(run, "FAIL", "diverged")
    assert select_best_groups(manifest.config, state) == {"trident": unstable}


def test_extension_withdraws_winner_and_reuses_runs(run_search, tmp_path):
    first = run_search(manifest := make_manifest(trials=3))
    winner = finalize_winner(manifest, first)
    assert run_search(make_manifest(trials=2)).sweep.winner == winner

    extended = run_search(make_manifest(trials=6))
    assert (extended.sweep.winner, extended.sweep.earlier_winners) == (None, [winner])
    assert extended.sweep.searches["trident"].trial_count == 6
    for run in first.runs.values():
        assert extended.runs[run.name] == run
        assert len(read_trained_epochs(tmp_path, run)) == len(run.history)


def test_earlier_winner_remains_candidate_after_extension(run_search):
    manifest = add_warm_starts(make_manifest(trials=2, epochs=3), 0.1, 0.2)
    first = run_search(manifest)
    [confirmed] = first.get_candidate_runs("trial-001")
    confirmed.value = 0.9  # above the later trial's score on the new seeds
    first.set_run_state(confirmed, "COMPLETE")
    assert finalize_winner(manifest, first) == "trial-001"
    extended = run_search(manifest := replace_options(manifest, trials=3))
    assert [*extended.sweep.confirmation] == ["paper", "trial-002", "trial-001"]
    assert finalize_winner(manifest, extended) == "trial-001"


def test_earlier_winner_gets_new_seeds_despite_low_first_seed(run_search):
    manifest = make_manifest(trials=2, epochs=3, confirm_seeds=3)
    first = run_search(manifest := add_warm_starts(manifest, 0.1, 0.2))
    for run, value in zip(first.get_candidate_runs("trial-001"), (0.4, 0.9, 0.9), strict=True):
        run.value = value
        first.set_run_state(run, "COMPLETE")
    extended = run_search(manifest := replace_options(manifest, trials=3, confirm_seeds=5))
    assert get_candidate_seeds(extended)["trial-001"] == [1, 2, 3, 4, 5]
    assert finalize_winner(manifest, extended) == "trial-001"


def test_runner_up_is_confirmed_if_leader_fails(run_search):
    manifest = make_manifest(trials=3, epochs=3, confirm_top=2, confirm_seeds=3)
    first = run_search(manifest := add_warm_starts(manifest, 0.1, 0.3))
    assert "trial-001" not in get_candidate_seeds(first)
    first.set_run_state(first.get_candidate_runs("trial-002")[2], "FAIL", "diverged")
    assert finalize_winner(manifest, run_search(manifest)) == "trial-001"


def test_time_budget_continues_after_untimed_failure(run_search):
    state = run_search(manifest := make_manifest(hours=100 / 3600), max_jobs=1)
    state.reset_runs(state.trials["trident"][:1])
    state.set_run_state(state.trials["trident"][0], "FAIL", "diverged")
    assert len(run_search(manifest).trials["trident"]) > 4


def test_ablation_does_not_retry_out_of_memory_candidate(run_search):
    state = run_search(manifest := make_manifest([OUT_OF_MEMORY], trials=3))
    finalize_winner(manifest, state)
    state.set_run_state(state.trials["trident"][0], "FAIL", state.trials["trident"][1].error)
    open_state(state.directory, manifest, is_search=False).finish_launch()
    assert read_runs(state.directory)["trial-000"] == state.trials["trident"][0]


def test_unpruned_ablation_does_not_reuse_early_stopped_runs(tmp_path):
    state = open_state(tmp_path, manifest := make_manifest(defaults={"patience": 2}))
    state.set_search_backbone("trident", BACKBONE)
    assert {
        run.settings["patience"]
        for run in schedule_ablation(manifest.config, BACKBONES, state, None)
    } == {2}
    unpruned = schedule_ablation(
        manifest.config.replace_options(prune=False), BACKBONES, state, None
    )
    assert {run.settings["patience"] for run in unpruned} == {0}


@pytest.mark.parametrize(
    "deleted_name", ["trial-000", "trial-002", "paper-seed-1", "trial-002-seed-1"]
)
def test_run_with_deleted_record_is_repeated(run_search, deleted_name):
    manifest = make_manifest(trials=3, confirm_top=2, confirm_seeds=2, prune=False)
    finalize_winner(manifest, first := run_search(manifest))
    get_run_path(first.directory, deleted_name).unlink()
    resumed = run_search(manifest)
    assert resumed.runs.keys() == first.runs.keys()
    assert resumed.runs[deleted_name].settings == first.runs[deleted_name].settings
    assert resumed.runs[deleted_name].state == "COMPLETE"


def test_out_of_memory_seed_is_retried_by_next_launch(run_search):
    state = run_search(manifest := make_manifest([OUT_OF_MEMORY], trials=3))
    trial, [seed] = state.trials["trident"][1], state.get_candidate_runs("trial-002")
    state.set_run_state(seed, "FAIL", trial.error)
    resumed = run_search(manifest)
    assert (resumed.runs[seed.name].state, resumed.runs[trial.name].state) == ("COMPLETE", "FAIL")


def test_identical_first_failures_stop_sweep_and_are_retried(run_search, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(
        RunError, match="first 3 runs of trident all failed alike: ZeroDivisionError"
    ):
        run_search(make_manifest(trials=9))
    assert [run.state for run in read_runs(tmp_path / "sweep").values()] == ["FAIL"] * 3
    (tmp_path / "broken").unlink()
    assert "FAIL" not in {run.state for run in run_search(make_manifest(trials=9)).runs.values()}


def test_failed_trial_is_not_retried(run_search, tmp_path):
    run_search(make_manifest([DIVERGES], trials=3))
    failed = run_search(make_manifest([DIVERGES], trials=4)).trials["trident"][1]
    assert failed.state == "FAIL" and read_trained_epochs(tmp_path, failed) == [1, 2, 3]


def test_time_budget_covers_confirmation_and_all_launches(run_search):
    manifest = make_manifest(trials=1000, hours=100 / 3600, confirm_top=2, confirm_seeds=2)
    state = run_search(manifest)
    assert 85 < state.sweep.seconds_spent < 105
    assert state.sweep.searches["trident"].trial_count == len(state.trials["trident"]) > 4
    assert run_search(manifest).runs == state.runs
    assert len(run_search(replace_options(manifest, hours=200 / 3600)).trials["trident"]) > len(
        state.trials["trident"]
    )


def test_warm_starts_are_best_trials_of_earlier_sweep(run_search, tmp_path):
    earlier = run_search(make_manifest(trials=8), "earlier")
    best = sorted(earlier.trials["trident"], key=lambda run: -run.value)[:3]
    manifest = make_manifest(trials=5)
    later = run_search(
        replace(manifest, warm_starts=read_warm_starts(earlier.directory, manifest.config))
    )
    assert [run.params for run in later.trials["trident"][1:4]] == [run.params for run in best]
    with pytest.raises(InputError, match="not a sweep directory"):
        read_warm_starts(tmp_path, manifest.config)


def test_each_ablation_variant_changes_one_setting(run_search):
    manifest = make_manifest(trials=3, ablation_seeds=2)
    state = run_search(manifest)
    finalize_winner(manifest, state)
    run_schedule(state, schedule_ablation(manifest.config, BACKBONES, state, "file@abc"))
    table = {
        group: state.get_runs(names)
        for group, names in state.sweep.searches["trident"].ablation.items()
    }
    assert [*table] == [
        "full",
        *(flag.replace("_", "-") for flag in ABLATION_FLAGS),
        "word-vectors",
    ]
    assert {run.state for run in chain(*table.values())} == {"COMPLETE"}
    winner = state.runs[state.sweep.winner].settings
    for group, runs in table.items():
        flag = {group.replace("-", "_"): True} if group.startswith("no-") else {}
        assert [run.settings for run in runs] == [winner | flag | {"seed": s} for s in (101, 102)]


def test_invalid_and_redundant_variants_are_skipped(tmp_path):
    manifest = make_manifest(defaults={"no_cls": True})
    state = open_state(tmp_path, manifest)
    state.set_search_backbone("trident", BACKBONE)
    assert {"no-cls", "no-patches"}.isdisjoint(
        r.group for r in schedule_ablation(manifest.config, BACKBONES, state, None)
    )
    assert len(state.sweep.searches["trident"].ablation) == len(ABLATION_FLAGS) - 1
