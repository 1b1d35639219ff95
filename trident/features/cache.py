"""Locking, validating and building entries of the cache directory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from trident.files import write_atomically

# Downloads the cache file at a path from shared storage, if another machine has built it.
type RestoreFile = Callable[[Path], object]


def skip_restore(path: Path) -> None:
    """The `RestoreFile` of a machine without shared storage."""


def is_valid_array_file(path: Path) -> bool:
    """Return whether the .npy or safetensors file at `path` exists and is not truncated."""
    try:
        if path.suffix == ".npy":
            np.load(path, mmap_mode="r")
        else:
            with safe_open(path, "np"):
                pass
    except (OSError, EOFError, ValueError, SafetensorError):
        return False
    return True


@contextmanager
def lock_cache_entry(path: Path) -> Iterator[None]:
    """Hold the exclusive lock on `path`. Its previous holder may have built the entry."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f"{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process to release {lock.lock_file}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def build_array_file(path: Path, serialize: Callable[[], bytes]) -> Path:
    """Write `serialize()` to `path`, unless it holds a valid array file. Return `path`."""
    if not is_valid_array_file(path):
        with lock_cache_entry(path):
            if not is_valid_array_file(path):
                content = serialize()
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
    return path
