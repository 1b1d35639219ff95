"""Start or join Ray, and restore the process-wide state that Ray changes."""

import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, utils
from ray.exceptions import AuthenticationError
from ray.job_config import JobConfig

from trident.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_OBJECT_STORE_BYTES = 256 << 20  # features are memory-mapped, and never pass through the store
_MAX_TEMPORARY_PATH_BYTES = 22  # a socket path has at most 103 bytes, and 81 are appended to this
_CONNECT_TIMEOUT_SECONDS = 10
_REDIRECTED_LOGGERS = ("ray", "ray.tune", "ray.train", "trident.sweep")


@contextmanager
def start_local_ray() -> Iterator[None]:
    """Run a private Ray instance that listens on loopback and makes no outside connection.

    If the caller has already initialised Ray, that instance is used and left running.
    """
    if ray.is_initialized():
        yield
        return
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with ExitStack() as stack:
        variables["RAY_TMPDIR"] = stack.enter_context(_create_temporary_directory())
        stack.enter_context(override_environment(variables))
        # Ray read the loopback variable into this constant when it was imported.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Ray has no option to skip these processes. The API server queries cloud metadata addresses
        # even with the dashboard off. The two monitors have no work here, but each imports Ray.
        with (
            patch.object(node.Node, "start_api_server"),
            patch.object(node.Node, "start_log_monitor"),
            patch.object(node.Node, "start_monitor"),
        ):
            session = _initialize_ray(
                "local",
                num_cpus=_count_usable_cpus(),
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _system_config={"enable_metrics_collection": False},
            )
            stack.enter_context(session)
        yield


@contextmanager
def join_cluster(address: str) -> Iterator[None]:
    """Connect to the running Ray cluster at `address`, which is "auto" or HOST:PORT."""
    with ExitStack() as stack:
        try:
            if address != "auto":
                _check_connection(address)
            # Always ship the package: a node that joins later may lack it or have another version.
            runtime_env = {"py_modules": [str(PACKAGE_DIRECTORY)]}
            stack.enter_context(_initialize_ray(address, runtime_env=runtime_env))
        except AuthenticationError:
            raise InputError(
                f"The Ray cluster at --address={address} rejected this machine's token. Put the "
                "cluster's token in ~/.ray/auth_token or RAY_AUTH_TOKEN, and set RAY_AUTH_MODE to "
                "the cluster's value."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot connect to a Ray cluster at --address={address} ({error}). Run the "
                "command on one of the cluster's nodes, or omit --address to use only this machine."
            ) from None
        except RuntimeError as error:
            if not str(error).startswith("Version mismatch"):
                raise
            raise InputError(
                f"Cannot join --address={address}. {error}"
                "Install the same Python and Ray versions on the driver and on every node."
            ) from None
        yield


@contextmanager
def redirect_logs(path: Path) -> Iterator[None]:
    """Send Ray's log messages and the tracebacks of failed runs to `path`, not the terminal."""
    import ray.tune  # noqa: F401 (the import installs the handlers that are replaced below)

    handler = _BestEffortFileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    with closing(handler), ExitStack() as stack:
        for name in _REDIRECTED_LOGGERS:
            logger = stack.enter_context(_preserve_logger(name))
            logger.handlers, logger.propagate = [handler], False
        # This logger warns that Tune's own result files are missing; the sweep does not write them.
        stack.enter_context(_preserve_logger("ray.tune.analysis")).setLevel(logging.ERROR)
        yield


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` in `os.environ`, and restore their previous values on exit."""
    previous = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            _restore_variable(name, previous)


def _restore_variable(name: str, previous: Mapping[str, str]) -> None:
    if name in previous:
        os.environ[name] = previous[name]
    else:
        os.environ.pop(name, None)


@contextmanager
def _initialize_ray(address: str, **options: Any) -> Iterator[None]:
    """Call `ray.init(address, **options)`, and `ray.shutdown()` on exit."""
    # The workers of a local Ray import from the driver's sys.path, and from nowhere else.
    import_paths = [
        str(Path(path).absolute()) for path in (*sys.path, str(PACKAGE_DIRECTORY.parent))
    ]
    try:
        with (
            restore_environment(dict(os.environ)),
            _preserve_sigterm_handler(),
            _preserve_logger("ray") as ray_logger,
            # Under `uv run`, Ray would upload the working directory and build a venv from it.
            patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ):
            os.environ["PYTHONPATH"] = os.pathsep.join(import_paths)
            ray_logger.setLevel(logging.ERROR)
            ray.init(
                address,
                job_config=_JobConfigWithoutWorkingDirectory(),
                configure_logging=False,
                log_to_driver=False,
                **options,
            )
        yield
    finally:
        ray.shutdown()


class _JobConfigWithoutWorkingDirectory(JobConfig):
    """Ray has no option to keep the driver's working directory off the workers' sys.path."""

    def _serialize(self) -> Any:
        self._py_driver_sys_path.clear()
        return super()._serialize()


class _BestEffortFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop `record`. The default prints a traceback for each message when the disk is full."""


@contextmanager
def restore_environment(previous: Mapping[str, str]) -> Iterator[None]:
    """Make `os.environ` equal to `previous` on exit."""
    try:
        yield
    finally:
        for name, _ in previous.items() ^ dict(os.environ).items():
            _restore_variable(name, previous)


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        # Only the main thread can set a handler. None is a handler installed outside Python.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _preserve_logger(name: str) -> Iterator[logging.Logger]:
    logger = logging.getLogger(name)
    handlers, level, propagate = list(logger.handlers), logger.level, logger.propagate
    try:
        yield logger
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


@contextmanager
def _create_temporary_directory() -> Iterator[str]:
    """Yield a private directory for Ray's sockets and logs, which is kept after an error.

    Ray's default directory has one name for all users, and may be too long for a socket path.
    """
    parent = Path(os.environ.get("RAY_TMPDIR") or gettempdir()).absolute()
    is_usable = len(bytes(parent)) <= _MAX_TEMPORARY_PATH_BYTES and os.access(parent, os.W_OK)
    directory = mkdtemp(prefix="ray-", dir=parent if is_usable else "/tmp")
    keep_logs = False
    try:
        yield directory
    except Exception:
        keep_logs = True
        raise
    finally:
        if not keep_logs:
            shutil.rmtree(directory, ignore_errors=True)


def _count_usable_cpus() -> int:
    """Ray respects a container's CPU quota, but not the affinity that taskset or Slurm sets."""
    cpu_count = int(utils.get_num_cpus())
    return min(cpu_count, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cpu_count


def _check_connection(address: str) -> None:
    """Fail immediately if nothing listens at `address`; Ray would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(
            f"--address must be auto or the head node's HOST:PORT (usually port 6379), "
            f"not {address!r}."
        )
    socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
