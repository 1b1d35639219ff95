"""The child process that syncs to MLflow."""

import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from filelock import FileLock
from sqlalchemy.exc import OperationalError

from tests import factories
from tests.tracking.logged import assert_mirrored, create_client, get_logged_runs
from trident.cli.main import main
from trident.records import write_run
from trident.tracking import background
from trident.tracking.background import sync_in_background, sync_once
from trident.tracking.location import strip_credentials
from trident.tracking.store import open_experiment

DRIVER = """
import sys
from pathlib import Path
from trident.tracking.background import sync_in_background

with sync_in_background(Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def find_sync_process(pid):
    children = (child for child in psutil.Process(pid).children() if not has_ended(child))
    (process,) = (child for child in children if "trident.tracking.background" in child.cmdline())
    return process


def write_small_sweep(directory, **changes):
    return factories.write_records(
        directory, factories.make_sweep(**changes), [factories.make_run("trial-000")]
    )


@pytest.mark.parametrize("kill_count", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_killed_driver_leaves_no_process_or_corruption(tmp_path, kill_count):
    rng, trials = random.Random(0), iter(range(1000))
    write_small_sweep(tmp_path)
    for _ in range(kill_count):
        for number in (next(trials) for _ in range(8)):
            write_run(tmp_path, factories.make_run(f"trial-{number:03}", epochs=20))
        (tmp_path / "mlflow.json").unlink(missing_ok=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path], **pipes) as driver:
            driver.stdout.readline()
            wait_until((tmp_path / "mlflow.json").exists)  # the sync has started
            process = find_sync_process(driver.pid)
            time.sleep(rng.uniform(0, 0.4))
            driver.kill()
            wait_until(lambda process=process: has_ended(process))
    assert sync_once(tmp_path) is None
    assert_mirrored(tmp_path)


def test_crashed_process_is_replaced_and_interrupt_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "INTERRUPTED_SYNC_TIMEOUT_SECONDS", 120)  # for a busy machine
    write_small_sweep(tmp_path)
    with pytest.raises(KeyboardInterrupt), sync_in_background(tmp_path):
        write_run(tmp_path, factories.make_run("trial-001", state="RUNNING"))
        wait_until((tmp_path / "mlflow.lock").exists)
        find_sync_process(os.getpid()).kill()  # it may still be exiting when the block ends
        raise KeyboardInterrupt
    assert_mirrored(tmp_path)


def test_second_process_times_out_without_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "FINAL_SYNC_TIMEOUT_SECONDS", 5)
    with (
        FileLock(write_small_sweep(tmp_path) / "mlflow.lock"),
        sync_in_background(tmp_path) as result,
    ):
        pass
    assert "timed out after 5 s" in result.problem
    assert not (tmp_path / "mlflow.db").exists()


def test_sweep_that_never_started_leaves_no_files(tmp_path):
    with sync_in_background(tmp_path) as result:
        pass
    assert result.problem is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_unreachable_server_warns_and_syncs_later(tmp_path, ui, capsys):
    with socket.socket() as reserved:  # bound but not listening, so it refuses connections
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        secret = f"http://ada:hunter2@127.0.0.1:{port}"
        directory = write_small_sweep(tmp_path / "sweep", tracking_uri=strip_credentials(secret))
        with sync_in_background(directory, secret) as result:
            write_run(directory, factories.make_run("trial-001"))
    assert "Connection refused" in result.problem

    with ui(write_small_sweep(tmp_path / "server"), "--port", port):
        assert main(["ui", str(directory), "--tracking-uri", secret]) == 0
        assert_mirrored(directory, f"http://127.0.0.1:{port}")
    printed = capsys.readouterr().out
    assert urlsplit(printed.split()[1]).netloc == f"127.0.0.1:{port}"
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(
        b"hunter2" in content for content in [*stored, (result.problem + printed).encode()]
    )


@pytest.mark.slow
def test_moved_directory_keeps_artifacts_and_corrupt_database_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "not-a-backend")  # neither child process may inherit it
    write_small_sweep(tmp_path / "first 50%25?#é")
    assert main(["report", "first 50%25?#é"]) == 0
    moved = Path("first 50%25?#é").rename(tmp_path / "moved")
    assert sync_once(moved) is None
    parent, _ = get_logged_runs(moved)
    fetched = create_client(moved).download_artifacts(parent.info.run_id, "report.html")
    assert Path(fetched).read_bytes() == (moved / "report.html").read_bytes()
    assert list(tmp_path.iterdir()) == [moved]

    restored = moved.rename(tmp_path / "restored")
    os.truncate(restored / "mlflow.db", 20_000)
    assert sync_once(restored) is None
    assert_mirrored(restored)
    assert (restored / "mlflow.db.damaged").exists()


def test_process_ignores_working_directory_and_reports_crash(tmp_path, monkeypatch):
    directory = write_small_sweep(tmp_path / "sweep")
    (tmp_path / "statistics.py").write_text("raise RuntimeError('no http://ada:hunter2@lab')")
    monkeypatch.chdir(tmp_path)
    assert sync_once(directory) is None

    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert f"RuntimeError: no http://lab, in {tmp_path / 'statistics.py'}" in sync_once(directory)


def test_unreachable_database_fails_without_retries(tmp_path):
    (tmp_path / "taken.db").mkdir()
    uri = f"sqlite:///{tmp_path / 'taken.db'}"
    with pytest.raises(OperationalError, match="unable to open") as raised:
        open_experiment(tmp_path, uri, "shoes")
    assert not any("mlflow/store" in str(frame.path) for frame in raised.traceback)  # it retries
