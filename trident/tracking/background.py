"""Sync a sweep directory to MLflow from a child process, so that training never waits for MLflow.

The child runs this module. A byte on its stdin requests a final pass, after which it writes any
error to stdout as JSON. It exits at once when stdin closes, so it cannot outlive a killed driver.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from filelock import FileLock

from trident.errors import InputError
from trident.records import has_sweep, is_running, read_sweep
from trident.tracking.location import strip_credentials

SYNC_INTERVAL_SECONDS = 2
FINAL_SYNC_TIMEOUT_SECONDS = 120
INTERRUPTED_SYNC_TIMEOUT_SECONDS = 15
SYNC_LOCK_FILE = "mlflow.lock"

# For every process that imports MLflow.
MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MPLBACKEND": "svg",  # an inherited value that is invalid makes `import matplotlib` raise
}
_CHILD_ENVIRONMENT = MLFLOW_ENVIRONMENT | {
    # By default an unreachable server blocks each call for minutes, and a retry may repeat a write.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_UV_AUTO_DETECT": "false",  # or MLflow uploads the working directory's project files
    "OMP_NUM_THREADS": "1",
}
# The URI may contain a password, and other users can read a command line.
_URI_VARIABLE = "TRIDENT_SYNC_URI"


@dataclass
class SyncResult:
    problem: str | None = None  # a warning, set when the block exits if MLflow is out of date


@contextmanager
def sync_in_background(directory: Path, tracking_uri: str | None = None) -> Iterator[SyncResult]:
    """Sync `directory` to MLflow while the block runs, and once more after it.

    `tracking_uri` defaults to the URI in sweep.json, and then to mlflow.db in `directory`.
    """
    result, timeout = SyncResult(), INTERRUPTED_SYNC_TIMEOUT_SECONDS
    process = _SyncProcess(directory, tracking_uri)
    try:
        yield result
        timeout = FINAL_SYNC_TIMEOUT_SECONDS
    finally:
        # A crash is detected by the missing reply, because `poll` misses a process that is exiting.
        error = process.finish_sync(timeout)
        if process.crashed:
            error = _SyncProcess(directory, tracking_uri).finish_sync(timeout)
        result.problem = _format_warning(directory, error)


def sync_once(directory: Path, tracking_uri: str | None = None) -> str | None:
    """Sync `directory` to MLflow, unless a running sweep does so. Returns a warning on failure."""
    if not is_running(directory):
        return _format_warning(directory, _SyncProcess(directory, tracking_uri).finish_sync(None))
    if tracking_uri and strip_credentials(tracking_uri) != read_sweep(directory).tracking_uri:
        return "The sweep is running. Sync it to another store after it has ended."
    return None


class _SyncProcess:
    def __init__(self, directory: Path, tracking_uri: str | None) -> None:
        self.crashed = False
        self._stderr = TemporaryFile()  # noqa: SIM115 (an unread pipe would fill and block)
        import_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *sys.path]))
        variables = {_URI_VARIABLE: tracking_uri or "", "PYTHONPATH": import_path}
        self._process = subprocess.Popen(
            # -P keeps the working directory, and any statistics.py in it, off the import path.
            [sys.executable, "-P", "-m", __name__, directory.resolve()],
            env=os.environ | _CHILD_ENVIRONMENT | variables,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,  # it must survive Ctrl-C, to record that the sweep stopped
        )

    def finish_sync(self, timeout_seconds: float | None) -> str | None:
        """Request a final pass and wait for it. Returns the error, if it failed."""
        with self._stderr, self._process as process:
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(b"\n")
                process.wait(timeout_seconds)
                return json.loads(process.stdout.read())
            except subprocess.TimeoutExpired as error:
                return f"the sync timed out after {error.timeout:g} s"
            except json.JSONDecodeError:
                self.crashed = True
                return f"the sync process {self._describe_crash()}"
            finally:
                process.kill()

    def _describe_crash(self) -> str:
        if (exit_code := self._process.returncode) < 0:
            return f"was terminated by signal {-exit_code}"
        self._stderr.seek(0)
        output = self._stderr.read().decode(errors="replace").strip()
        traceback = output.rpartition("Traceback (most recent call last):\n")[2]
        message = re.sub(r"\A( .*\n)+", "", traceback)  # skip the indented frames
        files = re.findall(r'^  File "([^<].*)", line', traceback, re.MULTILINE)
        location = f", in {files[-1]}" if files else ""
        return f"failed with {_sanitize_error(message) or exit_code}{location}"


def _format_warning(directory: Path, error: str | None) -> str | None:
    return error and (
        f"MLflow is behind the sweep: {error.rstrip('.')}. No result is lost; run "
        f"`trident report {directory}` to sync the rest."
    )


def _sanitize_error(message: str) -> str:
    """Return the first line of `message`, without the credentials of any URI in it."""
    line = message.strip().partition("\n")[0]
    return re.sub(r"\w+://[^\s'\"]+", lambda match: strip_credentials(match[0]), line)[:300]


def _run_sync_loop(directory: Path, tracking_uri: str | None) -> NoReturn:
    final_pass = threading.Event()
    threading.Thread(target=_watch_stdin, args=(directory, final_pass), daemon=True).start()
    from trident.tracking.sync import SweepSync  # takes seconds, so stdin is watched first

    while not has_sweep(directory):
        time.sleep(0.2)
    sync = None
    with FileLock(directory / SYNC_LOCK_FILE):
        while True:
            is_final, is_new_connection, message = final_pass.is_set(), sync is None, None
            try:
                sync = sync or SweepSync(directory, tracking_uri)
                message = sync.push_changes(running=not is_final)
            except Exception as error:
                # A failed call may still have taken effect, so reload MLflow's state.
                sync, message = None, _describe_root_cause(error)
                if not is_new_connection:
                    continue
            if is_final:
                _exit_with_reply(message)
            final_pass.wait(SYNC_INTERVAL_SECONDS)


def _watch_stdin(directory: Path, final_pass: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        if not has_sweep(directory):
            _exit_with_reply(None)
        final_pass.set()
    os._exit(1)


def _describe_root_cause(error: BaseException) -> str:
    while not isinstance(error, InputError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return _sanitize_error(str(error)) or type(error).__name__


def _exit_with_reply(error: str | None) -> NoReturn:
    try:
        os.write(1, json.dumps(error).encode())
    finally:
        os._exit(0)


if __name__ == "__main__":
    sys.stdout = sys.stderr  # MLflow prints links, and stdout carries the reply
    _run_sync_loop(Path(sys.argv[1]), os.environ.pop(_URI_VARIABLE) or None)
