"""Copy feature cache files from the driver to the storage, and from there to each node's disk."""

import io
import json
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from trident.cluster.storage import Storage, is_regular_file, remove_partial_files
from trident.errors import RunError
from trident.files import check_format, get_cache_directory, write_atomically

FORMAT = 1
PART_BYTES = 64 << 20  # a token file can exceed 80 GB, and one S3 stream carries under 100 MB/s
STREAM_COUNT = 8


@dataclass(frozen=True)
class RemoteCache:
    """The cache in `storage`. Each file is stored as parts, and an index that is written last."""

    storage: Storage

    def upload_file(self, path: Path) -> None:
        """Copy `path`, a file in the local cache, to the storage unless it is already there."""
        entry = self._get_entry(path)
        size, index = path.stat().st_size, _read_index(entry)
        if index and index["bytes"] >= size:  # only the file of LLM responses grows
            return
        offsets = range(0, size, PART_BYTES)
        with path.open("rb") as source, ThreadPoolExecutor(STREAM_COUNT) as pool:

            def upload_part(offset: int) -> None:
                entry.write(f"{offset}-of-{size}", os.pread(source.fileno(), PART_BYTES, offset))

            list(pool.map(upload_part, offsets))
        index = {"format": FORMAT, "bytes": size, "parts": list(offsets)}
        entry.write("index.json", json.dumps(index).encode())

    def download_file(self, path: Path) -> bool:
        """Copy `path` from the storage if it is missing locally, and return whether it exists."""
        if path.exists():
            return True
        entry = self._get_entry(path)
        if not (index := _read_index(entry)):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.copying")):  # a node's trials start together
            if not path.exists():
                _download_parts(entry, index, path)
        return True

    @contextmanager
    def sync_files(self) -> Iterator[Callable[[Path], None]]:
        """Yield a function that downloads a cache file. Upload those that the block creates."""
        requested_paths: list[Path] = []

        def upload_new_files() -> None:
            for path in filter(is_regular_file, requested_paths):
                self.upload_file(path)

        def restore_file(path: Path) -> None:
            upload_new_files()  # LLM responses cost money, so store them before a long extraction
            requested_paths.append(path)
            self.download_file(path)

        try:
            yield restore_file
        finally:
            upload_new_files()

    def _get_entry(self, path: Path) -> Storage:
        return self.storage / _get_cache_key(path)


def _get_cache_key(path: Path) -> str:
    return path.relative_to(get_cache_directory()).as_posix()


def _read_index(entry: Storage) -> dict[str, Any]:
    index: dict[str, Any] = json.loads(entry.read("index.json") or "{}")
    if index:
        check_format(Path(str(entry)), index["format"], FORMAT)
    return index


def _download_parts(entry: Storage, index: dict[str, Any], path: Path) -> None:
    remove_partial_files(path)
    size, free_bytes = index["bytes"], shutil.disk_usage(path.parent).free
    if free_bytes < size:
        raise RunError(
            f"{os.uname().nodename} has {free_bytes / 1e9:.1f} GB free in {get_cache_directory()}, "
            f"and {path.name} needs {size / 1e9:.1f} GB. Set TRIDENT_HOME to a larger disk."
        )
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as target,
        ThreadPoolExecutor(STREAM_COUNT) as pool,
    ):

        def download_part(offset: int) -> int:
            return os.pwrite(target.fileno(), entry.read(f"{offset}-of-{size}") or b"", offset)

        if sum(pool.map(download_part, index["parts"])) != size:
            raise RunError(f"{entry} is missing a part. Delete it, and run the command again.")


@dataclass(frozen=True)
class SharedValue[T]:
    """A pickled value whose Path objects refer to cache files. A node downloads only those."""

    pickled: bytes
    cache: RemoteCache | None

    def load_value(self) -> T:
        """Return the value with this node's paths, downloading the files on first use."""
        return _DownloadingUnpickler(self.pickled, self.cache).load()


def share_value[T](value: T, cache: RemoteCache | None) -> SharedValue[T]:
    """Pickle `value` for workers, and upload the files that it refers to if there is a `cache`."""
    if cache is None:
        return SharedValue(pickle.dumps(value), None)
    buffer = io.BytesIO()
    _UploadingPickler(buffer, cache).dump(value)
    return SharedValue(buffer.getvalue(), cache)


class _UploadingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, cache: RemoteCache) -> None:
        super().__init__(file)
        self._cache = cache

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, Path):
            return None
        self._cache.upload_file(value)
        return _get_cache_key(value)


class _DownloadingUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, cache: RemoteCache | None) -> None:
        super().__init__(io.BytesIO(pickled))
        self._cache = cache

    def persistent_load(self, key: str) -> Path:
        assert self._cache
        path = get_cache_directory() / key
        if not self._cache.download_file(path):
            raise RunError(f"{key} is missing from {self._cache.storage}. Run the command again.")
        return path
