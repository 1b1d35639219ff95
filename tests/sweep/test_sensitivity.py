"""The sensitivity stage on the real scheduler, with a trainer whose score rises with smoothing."""

from types import SimpleNamespace

import pytest

from tests.sweep.fake_sweep import BACKBONE, BACKBONES, make_manifest, open_state, read_epoch_log
from tests.sweep.in_process import finalize_winner, run_schedule
from trident.config.sweep import SensitivityRequest
from trident.data.dataset import Auxiliary
from trident.errors import InputError
from trident.families.registry import get_family
from trident.presets.resolve import resolve_config
from trident.results.sensitivity import build_setting_curves
from trident.sweep.manifest import SweepManifest
from trident.sweep.stages.sensitivity import (
    create_sensitivity_runs,
    plan_sensitivity,
    schedule_sensitivity,
)

MANIFEST = make_manifest(trials=1, epochs=2)


@pytest.fixture
def state(run_search):
    finalize_winner(MANIFEST, state := run_search(MANIFEST))
    return state


def make_plan(state, *settings):
    requirements = get_family("trident").get_requirements(
        MANIFEST.config.default_configs["trident"], BACKBONES[BACKBONE]
    )
    prepared = SimpleNamespace(
        requirements={BACKBONE: requirements},
        backbones={BACKBONE: SimpleNamespace(spec=BACKBONES[BACKBONE])},
    )
    request = SensitivityRequest(settings)
    return plan_sensitivity(MANIFEST.config, state.sweep, state.runs, request, prepared)


def launch_sensitivity(state, *settings, seed_count=None, **limits):
    state = open_state(state.directory, MANIFEST, is_search=False)
    create_sensitivity_runs(MANIFEST.config, state, make_plan(state, *settings), seed_count)
    run_schedule(state, schedule_sensitivity(state), **limits).finish_launch()
    return state


def get_curve_values(state):
    curves = build_setting_curves(state.sweep, state.runs, "trident")
    return {curve.setting: [point.value for point in curve.points] for curve in curves}


def test_default_plan_spans_the_six_settings_of_the_paper(state):
    assert make_plan(state)["trident"] == {
        "smoothing": [0.0, 0.075, 0.15, 0.22, 0.3],
        "global_features": [1, 4, 6, 8],  # 3 gives way to the selected value, 2
        "local_features": [1, 3, 6, 8],  # the sweep's own range
        "weight_comp": [0.25, 0.42, 0.71, 2.0],
        "weight_ortho": [0.01, 0.032, 0.32, 1.0],
        "weight_pri": [0.05, 0.13, 0.8, 2.0],
    }


def test_settings_without_a_range_get_values(state):
    plan = make_plan(state, "trident.channel-dropout", "patch_positions", "lr=1e-3,2e-4")
    assert plan["trident"] == {
        "channel_dropout": [0.075, 0.15, 0.6, 0.9],
        "patch_positions": [True],
        "lr": [1e-3],
    }


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("smothing", "Did you mean 'smoothing'"),
        ("lora.lr", "the searched families are trident"),
        ("seed", "all runs must share it"),
        ("smoothing=2", "smoothing must be from 0 to 1"),
        ("smoothing=0.03", "no value besides"),
        ("average_epochs", "average_epochs=VALUE,VALUE"),
        ("patch_depth=0.5", "did not extract"),
    ],
)
def test_invalid_setting_is_rejected(state, setting, message):
    with pytest.raises(InputError, match=message):
        make_plan(state, setting)


def test_inactive_setting_is_skipped_by_default_and_rejected_by_name(state, capsys):
    state.get_candidate_runs(state.sweep.winner)[0].settings["no_smoothing"] = True
    assert "smoothing" not in make_plan(state)["trident"]
    assert "smoothing is skipped" in capsys.readouterr().err
    with pytest.raises(InputError, match="disables its component"):
        make_plan(state, "smoothing")


def test_runs_vary_one_setting_on_common_new_seeds(state):
    center = state.get_candidate_runs(state.sweep.winner)[0].settings
    state = launch_sensitivity(state, "smoothing=0,0.2", "local_features=2", seed_count=2)
    runs = state.get_stage_runs("sensitivity")
    assert len(runs) == 8 and {run.settings["seed"] for run in runs} == {101, 102}
    assert all(run.settings | {"seed": 0} == center | run.params | {"seed": 0} for run in runs)
    assert all(len(run.params) <= 1 and run.test is None for run in runs)
    assert get_curve_values(state) == {"smoothing": [0, 0.03, 0.2], "local_features": [2, 4]}
    smoothing, local_features = build_setting_curves(state.sweep, state.runs, "trident")
    assert smoothing.compute_spread("auc") == pytest.approx(0.2 * 2 / 3)
    assert local_features.compute_spread("auc") == 0


def test_analysis_resumes_and_extends_without_repeating_an_epoch(state, tmp_path):
    state = launch_sensitivity(state, "smoothing=0,0.2", seed_count=2, max_jobs=4)
    assert state.sweep.phase == "sensitivity"
    assert get_curve_values(state) == {"smoothing": [0, 0.03, 0.2]}  # from the first seed
    assert launch_sensitivity(state, "smoothing=0,0.2").sweep.phase == "done"
    state = launch_sensitivity(state, "smoothing=0.1", "lr=0.01")
    assert get_curve_values(state) == {"smoothing": [0, 0.03, 0.1, 0.2], "lr": [2e-4, 0.01]}
    epochs = [(name, epoch) for name, epoch, _ in read_epoch_log(tmp_path)]
    assert len(epochs) == len(set(epochs)) and len(state.get_stage_runs("sensitivity")) == 10


def test_other_request_drops_unfinished_values(state):
    state = launch_sensitivity(launch_sensitivity(state, max_jobs=2), "lr=0.01", seed_count=1)
    assert (state.sweep.phase, get_curve_values(state)) == ("done", {"lr": [2e-4, 0.01]})


def test_new_best_config_clears_the_analysis(state):
    state = launch_sensitivity(state, "lr=0.01", seed_count=1)
    state.record_selection("paper", {"trident": "paper"}, {})
    assert get_curve_values(state)
    state.record_selection("trial-001", {"trident": "trial-001"}, {})
    assert not get_curve_values(state)


@pytest.mark.parametrize(
    ("flags", "words", "expected"),
    [
        ({}, {("red", "shoe"): ("a", "b", "c")}, {}),
        ({}, {}, {"smoothing": "it needs auxiliary attributes, and the sweep has none"}),
        ({"lr": 0.01}, None, {"lr": "it was fixed at 0.01"}),
        ({"no_ortho": True}, None, {"weight_ortho": "another setting disables its component"}),
    ],
)
def test_unsearched_settings_have_reasons(tmp_path, flags, words, expected):
    auxiliary = None if words is None else Auxiliary(words, None, None)
    manifest = SweepManifest(resolve_config({"dataset": "demo"} | flags), auxiliary=auxiliary)
    state = open_state(tmp_path / "sweep", manifest)
    state.set_descriptions(manifest)
    assert state.sweep.searches["trident"].unsearched == expected
