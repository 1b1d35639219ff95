"""Starting, polling and killing a sweep's processes, and checking the files that they leave."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import optuna
import psutil
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from trident.records import get_trials, read_runs, read_sweep

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 600  # only a hang may reach it, even on a busy machine


def start_process(command, **options):
    return subprocess.Popen(
        [str(argument) for argument in command],
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        **options,
    )


def wait_for_exit(process):
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def build_fake_sweep_command(directory, **flags):
    """`flags` are the parameters of `fake_sweep.main`. Its logs go to `directory.parent`."""
    return [sys.executable, "-m", "tests.sweep.fake_sweep", directory, json.dumps(flags)]


def wait_until(condition, process=None):
    """Return the first true result of `condition()`. Fail if `process` exits before that."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert process is None or process.poll() is None, wait_for_exit(process)
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def list_workers(process):
    return find_descendants(process, "ray::_Inner", "ray::Worker")


def find_descendants(process, *title_prefixes):
    matches = []
    for child in list_descendants(process):
        with suppress(psutil.Error):
            if "".join(child.cmdline()).startswith(title_prefixes):
                matches.append(child)
    return matches


def kill_driver(process, whole_group=False):
    """Send SIGKILL, and check that Ray and the MLflow sync process exit too."""
    children = list_descendants(process)
    # Ray's two idle agents would spend a minute reconnecting to the dead head node.
    agents = find_descendants(process, "ray::DashboardAgent", "ray::RuntimeEnvAgent")
    signal_group(process, signal.SIGKILL) if whole_group else process.kill()
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    wait_for_exit(process)

    def has_exited(child):
        try:
            return not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, children)))


def signal_group(process, signal_number):
    """Signal the process group, as a terminal or a batch system does."""
    os.killpg(process.pid, signal_number)


def load_study_trials(directory, family="trident"):
    storage = JournalStorage(JournalFileBackend(str(directory / "study.log")))
    return optuna.load_study(study_name=family, storage=storage).trials


def get_learning_curves(runs):
    return {
        name: [(result.epoch, result.losses, result.val) for result in run.history]
        for name, run in runs.items()
    }


def assert_consistent(directory):
    """Check that every run has finished with each epoch once, and that study.log agrees."""
    runs = read_runs(directory)
    for run in runs.values():
        assert run.finished
        first_epoch = int(run.family != "prototypes")
        epochs = [result.epoch - first_epoch for result in run.history]
        assert epochs == list(range(len(run.history)))
    for family in read_sweep(directory).searches:
        trials = get_trials(runs, family)
        assert [
            (t.number, t.state.name, t.value) for t in load_study_trials(directory, family)
        ] == [(run.number, run.state, run.value) for run in trials]
        assert len({str(run.settings) for run in trials}) == len(trials)
    assert not [*directory.glob("checkpoints/*.pt"), *directory.glob("checkpoints/.*")]
    return runs
