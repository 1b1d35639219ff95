"""Failures and interruptions, with a real driver, Ray and workers."""

import shlex
import signal
from functools import partial

import pytest

from tests.sweep import fake_sweep
from tests.sweep.fake_sweep import read_epoch_log, read_trained_epochs
from tests.sweep.processes import (
    assert_consistent,
    build_fake_sweep_command,
    kill_driver,
    load_study_trials,
    signal_group,
    start_process,
    wait_for_exit,
    wait_until,
)
from trident.records import is_running, read_runs, read_sweep
from trident.sweep.scheduler import MAX_WORKER_DEATHS

SCENARIOS = (
    fake_sweep.COLLAPSES,
    fake_sweep.DIVERGES,
    fake_sweep.KILLED_ONCE,
    fake_sweep.RAISES,
    fake_sweep.OUT_OF_MEMORY,
    fake_sweep.ALWAYS_KILLED,
    fake_sweep.LOW_SCORE,
)


@pytest.fixture(scope="module")
def failure_sweep(tmp_path_factory):
    """One sweep with a trial for each of `SCENARIOS`."""
    directory = tmp_path_factory.mktemp("failure_sweep") / "sweep"
    command = build_fake_sweep_command(
        directory, trials=10, scenarios=SCENARIOS, checkpoint_seconds=0, parallel=1
    )
    completed = wait_for_exit(start_process(command))
    assert completed.returncode == 0, completed.stderr
    assert "Traceback" not in completed.stderr
    runs = assert_consistent(directory)
    return directory, {scenario: runs[f"trial-{n:03}"] for n, scenario in enumerate(SCENARIOS, 1)}


def test_low_scoring_trial_is_pruned(failure_sweep):
    directory, runs = failure_sweep
    run = runs[fake_sweep.LOW_SCORE]
    assert load_study_trials(directory)[run.number].state.name == "PRUNED"
    assert read_trained_epochs(directory.parent, run) == [1, 2]


def test_trial_is_scored_by_best_epoch(failure_sweep):
    run = failure_sweep[1][fake_sweep.COLLAPSES]
    assert (run.state, run.best_epoch, run.value) == ("COMPLETE", 3, run.history[2].val["auc"])
    assert run.history[-1].val["auc"] < run.value


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (fake_sweep.DIVERGES, "not finite"),
        (fake_sweep.RAISES, "ZeroDivisionError"),
        (fake_sweep.OUT_OF_MEMORY, "A lower batch size needs a new --out"),
    ],
)
def test_deterministic_error_fails_trial_without_retry(failure_sweep, scenario, message):
    directory, runs = failure_sweep
    run = runs[scenario]
    assert (run.state, run.value, len(run.history)) == ("FAIL", None, 2)
    assert message in run.error
    assert read_trained_epochs(directory.parent, run) == [1, 2, 3]
    assert run.name in (directory / "ray.log").read_text()


def test_killed_worker_repeats_only_current_epoch(failure_sweep):
    directory, runs = failure_sweep
    run = runs[fake_sweep.KILLED_ONCE]
    assert run.state == "COMPLETE"
    assert read_trained_epochs(directory.parent, run) == [1, 2, 3, 3, 4, 5, 6, 7, 8]


def test_trial_fails_after_max_worker_deaths(failure_sweep):
    directory, runs = failure_sweep
    run = runs[fake_sweep.ALWAYS_KILLED]
    assert run.state == "FAIL" and "worker died" in run.error
    assert read_trained_epochs(directory.parent, run).count(3) == MAX_WORKER_DEATHS


def test_actor_is_replaced_only_after_unexpected_error(failure_sweep):
    directory, runs = failure_sweep
    last_pids = {name: pid for name, _, pid in read_epoch_log(directory.parent)}

    def get_pid(scenario):
        return last_pids[runs[scenario].name]

    assert get_pid(fake_sweep.COLLAPSES) == get_pid(fake_sweep.DIVERGES)
    assert get_pid(fake_sweep.RAISES) != get_pid(fake_sweep.OUT_OF_MEMORY)


@pytest.mark.slow
def test_sigint_sigterm_and_sigkill_lose_and_repeat_no_trial(tmp_path):
    directory = tmp_path / "sweep"
    flags = {"trials": 4, "epochs": 12, "epoch_seconds": 0.25, "prune": False, "parallel": 1}

    def is_training(name):
        run = read_runs(directory).get(name)
        return run and run.state == "RUNNING" and run.history

    for name, signal_number in (("trial-000", signal.SIGINT), ("trial-001", signal.SIGTERM)):
        driver = start_process(build_fake_sweep_command(directory, **flags))
        wait_until(partial(is_training, name), driver)
        signal_group(
            driver, signal_number
        ) if signal_number == signal.SIGINT else driver.send_signal(signal_number)
        completed = wait_for_exit(driver)
        assert completed.returncode == 130 and "Traceback" not in completed.stderr
        assert "RUNNING" not in {run.state for run in read_runs(directory).values()}
        assert "RUNNING" not in {trial.state.name for trial in load_study_trials(directory)}

    driver = start_process(build_fake_sweep_command(directory, **flags))
    wait_until(partial(is_training, "trial-002"), driver)
    assert is_running(directory)
    kill_driver(driver)
    assert not is_running(directory)

    assert (
        wait_for_exit(
            start_process(build_fake_sweep_command(directory, **flags | {"epoch_seconds": 0}))
        ).returncode
        == 0
    )
    runs = assert_consistent(directory)
    assert {run.state for run in runs.values()} == {"COMPLETE"}
    # A signal leaves time for a checkpoint, so no epoch is trained twice.
    for name in ("trial-000", "trial-001", "trial-003"):
        assert read_trained_epochs(tmp_path, runs[name]) == list(range(1, 13))


@pytest.mark.slow
def test_full_disk_stops_sweep_without_failing_trials(tmp_path):
    directory = tmp_path / "sweep"
    directory.mkdir()
    flags = {"trials": 3, "checkpoint_seconds": 0, "checkpoint_bytes": 400_000, "parallel": 1}
    sweep, disk = (
        shlex.join(map(str, build_fake_sweep_command(directory, **flags))),
        shlex.quote(str(directory)),
    )
    script = f"""
        mount -t tmpfs -o size=600k tmpfs {disk} || exit 99
        {sweep}; echo first $?
        grep -l FAIL {disk}/runs/*
        mount -o remount,size=8m {disk}
        {sweep}; echo second $?
        cp -r {disk} {disk}-copy
    """
    completed = wait_for_exit(
        start_process(["unshare", "--map-root-user", "--mount", "sh", "-c", script])
    )
    assert completed.stdout.split() == ["first", "1", "second", "0"], completed.stderr
    assert "No space left on device" in completed.stderr and "Traceback" not in completed.stderr
    runs = assert_consistent(tmp_path / "sweep-copy")
    assert "FAIL" not in {run.state for run in runs.values()}


@pytest.mark.slow
def test_run_moves_off_faulty_gpu_which_gets_no_more_runs(tmp_path):
    directory = tmp_path / "sweep"
    completed = wait_for_exit(
        start_process(
            build_fake_sweep_command(
                directory, trials=6, epoch_seconds=0.1, gpu_count=2, faulty_gpus=["0"]
            )
        )
    )
    assert completed.returncode == 0, completed.stderr
    assert "FAIL" not in {run.state for run in assert_consistent(directory).values()}
    assert len((tmp_path / "faulty-gpu.log").read_text().splitlines()) == 1
    assert "GPU 0: Uncorrectable ECC error" in read_sweep(directory).notes["gpus"]


@pytest.mark.slow
def test_sweep_stops_without_failing_runs_if_all_gpus_are_faulty(tmp_path):
    completed = wait_for_exit(
        start_process(
            build_fake_sweep_command(tmp_path / "sweep", trials=6, gpu_count=1, faulty_gpus=["0"])
        )
    )
    assert completed.returncode == 1 and "No GPU can train" in completed.stderr
    assert {run.state for run in read_runs(tmp_path / "sweep").values()} == {"WAITING"}
