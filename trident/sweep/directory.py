"""A sweep's directory: its default path, the files that a sweep owns in it, and its lock."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trident.data.catalog import (
    NAMED_DATASETS,
    expand_user_path,
    list_output_directory_names,
    resolve_dataset_path,
)
from trident.errors import InputError
from trident.files import read_versioned_json
from trident.records import FORMAT, LOCK_FILE, has_sweep, read_sweep

MODEL_DIRECTORY, WINNER_CONFIG_FILE, LOG_FILE = "model", "winner.yaml", "ray.log"
MANIFEST_FILE, DRIVER_FILE = "plan.json", ".driver-process"
_OWNED_NAMES = (
    *(MODEL_DIRECTORY, WINNER_CONFIG_FILE, LOG_FILE, LOCK_FILE, MANIFEST_FILE),
    *(
        "runs",
        "checkpoints",
        "flips",
        "study.log",
        "study.log.lock",
        "analysis.json",
        "report.html",
    ),
    *("mlflow.db", "mlflow.db.damaged", "mlflow.json", "mlflow.lock", "mlartifacts"),
)
_LOCK_TIMEOUT_SECONDS = 1.0  # `records.is_running` holds the lock briefly


def get_default_directory(dataset: str, columns: str | None, suffix: str = "") -> Path:
    """Return the directory under runs/ that has this dataset's sweep, or else an unused one."""
    directories = [Path("runs", name + suffix) for name in list_output_directory_names(dataset)]
    if dataset in NAMED_DATASETS:
        return directories[0]
    sweeps = {directory: read_sweep(directory) for directory in directories if has_sweep(directory)}
    for directory, sweep in sweeps.items():
        if resolve_dataset_path(Path(sweep.dataset)) == resolve_dataset_path(
            expand_user_path(dataset)
        ):
            return directory
    if sweeps:  # the same data may have been moved or copied
        from trident.features.prepared import load_stored_dataset, matches_fingerprint

        with suppress(InputError):  # the launch reports invalid data
            for directory, sweep in sweeps.items():
                data = load_stored_dataset(dataset, columns, sweep.provenance["data"])
                if matches_fingerprint(sweep.provenance["data"], data):
                    return directory
    return next(
        (directory for directory in directories if directory not in sweeps), directories[-1]
    )


@contextmanager
def lock_sweep_directory(directory: Path) -> Iterator[None]:
    """Exclude other drivers. A launch that ends before its sweep is created leaves no files."""
    _reject_foreign_files(directory)
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    lock, driver_path = FileLock(directory / LOCK_FILE), directory / DRIVER_FILE
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        driver = driver_path.read_text() if driver_path.exists() else "another process"
        raise InputError(
            f"Another driver ({driver}) is running the sweep in {directory}. "
            "Watch it with `trident status`, stop it, or pass another --out."
        ) from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(
            f"Cannot use --out={directory}: {error.strerror}. Pass another path."
        ) from None
    try:
        driver_path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with suppress(OSError):
            driver_path.unlink()
            if not has_sweep(directory):
                (directory / LOCK_FILE).unlink()
                for path in created:
                    path.rmdir()
        lock.release()


def _reject_foreign_files(directory: Path) -> None:
    from trident.cluster.backup import BACKUP_MARKER

    # A restore from --storage writes its marker first and sweep.json last.
    if has_sweep(directory) or (directory / BACKUP_MARKER).exists():
        return
    paths = (directory / name for name in _OWNED_NAMES if os.path.lexists(directory / name))
    if foreign := [path.name for path in paths if not _is_from_aborted_launch(path)]:
        raise InputError(
            f"{directory} is not a sweep directory, and a sweep would overwrite its "
            f"{' and '.join(foreign)}. Pass another --out."
        )


def _is_from_aborted_launch(path: Path) -> bool:
    """Recognise the lock file and the manifest, which are written before sweep.json."""
    with suppress(InputError, OSError):
        if path.name == LOCK_FILE:
            # It is empty, a soft lock's process id, or an earlier release's driver description.
            content = path.read_bytes()[:8]
            return content in (b"", b"process ") or content[:1].isdigit()
        if path.name == MANIFEST_FILE:
            stored = read_versioned_json(path, FORMAT, {1: dict, 2: dict})
            return {"sources", "settings", "given"} <= stored.keys()
    return False
