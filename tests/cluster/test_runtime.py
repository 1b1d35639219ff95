"""A local Ray must not import the user's files, or change the calling process's state."""

import os
import subprocess
import sys

import pytest

from tests.deployment.cluster_files import REPOSITORY
from trident.cli.main import main

SHADOWED_MODULES = ("statistics", "argparse", "json", "numpy")
DRIVER_SCRIPT = """
import logging, multiprocessing, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray, ray.tune
from ray._private.runtime_env.uv_runtime_env_hook import _get_uv_run_cmdline
from ray.air._internal.filelock import TempFileLock
from trident.cluster.connect import connect_cluster
from trident.cluster.runtime import redirect_logs, start_local_ray
from trident.config.sweep import ClusterOptions

def get_handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

def get_process_state():
    names = ("", "ray", "ray.tune", "ray.train", "ray.tune.analysis", "trident.sweep")
    loggers = [(list(x.handlers), x.level, x.propagate) for x in map(logging.getLogger, names)]
    return dict(os.environ), get_handlers(), loggers, logging.raiseExceptions

def describe_worker():
    import statistics, trident
    multiprocessing.RLock()  # starts the resource tracker, as tqdm does
    return statistics.mean([1, 3]), trident.__file__, os.getcwd()

def run_session():
    directory = Path(sys.argv[1])
    with connect_cluster(ClusterOptions(), directory), redirect_logs(directory / "ray.log"):
        with start_local_ray(), TempFileLock("Tune takes this lock for each trial"):
            assert get_handlers() == expected_state[1]
            multiprocessing.RLock()
            description = ray.get(ray.remote(describe_worker).remote())
            print(*description, ray.get_runtime_context().get_temp_dir())
    assert get_process_state() == expected_state
    assert not ray.is_initialized()

assert _get_uv_run_cmdline()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
expected_state = get_process_state()
run_session()
with ThreadPoolExecutor() as pool:
    pool.submit(run_session).result()
"""


@pytest.fixture
def working_directory(tmp_path):
    """A directory of modules that shadow real ones. The test fails if one is executed."""
    directory = tmp_path / "project/subdirectory"
    directory.mkdir(parents=True)
    for name in SHADOWED_MODULES:
        (directory / f"{name}.py").write_text(f"open('{name}.ran', 'w'); raise SystemExit(7)")
    yield directory
    assert list(directory.glob("*.ran")) == []


def run_command(command, directory, **variables):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)} | variables
    environment.pop("PYTHONSAFEPATH", None)
    result = subprocess.run(command, cwd=directory, env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_local_ray_starts_twice_under_uv_and_restores_process_state(working_directory, tmp_path):
    (tmp_path / "project/pyproject.toml").write_text("[project]\nname = 'mine'\nversion = '1'")
    long_tmpdir = tmp_path / ("t" * 50)
    long_tmpdir.mkdir()
    for name in ("ray", "_ray_lockfiles"):  # unusable like another user's directories, even as root
        (long_tmpdir / name).touch()
    (script := tmp_path / "driver.py").write_text(DRIVER_SCRIPT)
    # Ray detects uv from the command line of a parent process.
    (working_directory / "run").write_text('"$@"; exit $?')
    command = ["bash", "-c", 'exec -a uv bash run "$@"', "-", sys.executable, script, tmp_path]

    lines = run_command(command, working_directory, TMPDIR=str(long_tmpdir)).splitlines()
    assert len(lines) == 2
    for mean, package_file, worker_directory, ray_directory in map(str.split, lines):
        assert (mean, worker_directory) == ("2", str(working_directory))
        assert package_file == str(REPOSITORY / "trident/__init__.py")
        assert ray_directory.startswith("/tmp/ray-")
        assert not os.path.lexists(ray_directory)


def test_sweep_script_ignores_working_directory(working_directory):
    command = [sys.executable, REPOSITORY / "tune/sweep.py", "--help"]
    assert "usage: trident" in run_command(command, working_directory)


def test_command_and_its_helper_processes_ignore_working_directory(working_directory, tmp_path):
    # The command's progress bar starts multiprocessing's resource tracker, which imports json.
    command = [sys.executable, "-m", "trident", "data", "check", "demo"]
    assert run_command(command, working_directory, TRIDENT_HOME=str(tmp_path / "cache"))


def test_windows_error_suggests_wsl(monkeypatch, capsys):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    assert main(["sweep", "--dataset", "demo"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "WSL" in line
