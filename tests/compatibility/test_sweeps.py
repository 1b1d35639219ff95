"""Sweep directories of earlier releases open, resume and extend."""

from types import SimpleNamespace

import pytest

from tests.compatibility.releases import (
    assert_contains,
    extract_release,
    read_json,
    read_runs,
    run_command,
    run_subprocess,
    select_version,
    stat_cached_features,
)

RESULT_KEYS = ("state", "history", "best_epoch", "value", "val", "test")


def read_results(sweep_directory):
    return {
        name: {key: run[key] for key in RESULT_KEYS}
        for name, run in read_runs(sweep_directory).items()
    }


@pytest.mark.parametrize("name", ["finished", "interrupted", "ablation"])
def test_status_keeps_keys_and_values(release, name):
    assert_contains(run_command("status", release.root / name), release.expected[name]["status"])


@pytest.mark.parametrize("name", ["finished", "ablation"])
def test_rerunning_command_changes_no_result(release, name):
    directory, expected = release.root / name, release.expected[name]
    results, features = read_results(directory), stat_cached_features(release)
    model_files = {path: path.read_bytes() for path in directory.glob("model/*.safetensors")}

    assert_contains(run_command(*expected["arguments"]), expected["output"])

    assert read_results(directory) == results
    assert {path: path.read_bytes() for path in model_files} == model_files
    assert stat_cached_features(release) == features


@pytest.fixture(scope="module")
def extension(version, tmp_path_factory):
    """The finished sweep after one more trial and seed, and its state before the launch."""
    release = extract_release(version, tmp_path_factory.mktemp("extended"))
    directory = release.root / "finished"
    runs_before, features_before = read_runs(directory), stat_cached_features(release)
    flags = ["--trials", 4, "--confirm-seeds", 3, "--parallel", 1]
    output = run_subprocess(release, "sweep", "--out", directory, *flags)
    return SimpleNamespace(
        release=release,
        directory=directory,
        output=output,
        runs_before=runs_before,
        features_before=features_before,
    )


def test_extension_adds_trial_and_selects_winner(extension):
    output = extension.output
    assert output["phase"] == "done" and output["winner"]["test"]
    assert len(output["trials"]) == 4
    assert {trial["state"] for trial in output["trials"]} <= {"COMPLETE", "PRUNED"}


def test_extension_reuses_cached_features(extension):
    assert stat_cached_features(extension.release) == extension.features_before


@select_version("0.2")
def test_extension_keeps_trained_runs(extension):
    runs = read_runs(extension.directory)
    for name, run in extension.runs_before.items():
        if run["family"] != "blend":  # its weights are chosen again
            assert_contains(runs[name]["history"], run["history"], location=name)


@select_version("0.1")
def test_extension_compares_one_training_version(extension):
    runs = read_runs(extension.directory)
    confirmation = read_json(extension.directory / "sweep.json")["confirmation"]
    versions = {runs[name]["training_version"] for names in confirmation.values() for name in names}
    assert len(versions) == 1 and versions != {1}


@pytest.mark.parametrize(
    "version", [pytest.param("0.1", marks=pytest.mark.slow), "0.2"], indirect=True
)
def test_interrupted_sweep_resumes(release):
    directory, expected = release.root / "interrupted", release.expected["interrupted"]
    features = stat_cached_features(release)

    output = run_subprocess(release, *expected["arguments"])

    assert output["phase"] == "done" and output["winner"]["test"] and output["baseline"]["test"]
    assert [trial["state"] for trial in output["trials"]] == ["COMPLETE"] * 2
    assert stat_cached_features(release) == features
    history = read_runs(directory)[expected["run"]]["history"]
    resumed_history = expected["resumed_history"]
    assert [epoch["epoch"] for epoch in history] == [epoch["epoch"] for epoch in resumed_history]
    if release.version == "0.1":
        return  # its trainer differs, so the run need not continue from the checkpoint
    # The timestamps in these epochs show that the run did not restart.
    checkpoint_history = expected["checkpoint_history"]
    assert_contains(history[: len(checkpoint_history)], checkpoint_history)
    if release.has_same_precision:
        for epoch, resumed_epoch in zip(history, resumed_history, strict=True):
            assert_contains(epoch, {key: resumed_epoch[key] for key in ("losses", "val")}, 1e-3)
