"""A key-value store of files, in a directory or on S3, with atomic writes and consistent reads.

A missing key reads as None. Any other failure raises OSError, so that an outage is never mistaken
for a missing file. `Path.is_file`, `Path.exists` and `Path.rglob` hide such errors.
"""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from urllib.parse import urlsplit

from trident.errors import InputError
from trident.files import read_file_signatures, write_atomically

_MAX_READ_ATTEMPTS = 10


@dataclass(frozen=True)
class Storage(ABC):
    """Files under keys such as "checkpoints/trial-003". `storage / name` is a sub-store.

    An instance is pickled for workers and holds no credentials; each node uses its own.
    """

    root: str
    prefix: str = ""

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}/")

    @abstractmethod
    def open_write_path(self, key: str) -> AbstractContextManager[Path]:
        """Yield a path to write to, which is stored under `key` if the block succeeds."""

    @abstractmethod
    def open_read_path(self, key: str) -> AbstractContextManager[Path | None]:
        """Yield a path with the content of `key`, or None if `key` does not exist."""

    @abstractmethod
    def remove(self, key: str) -> None:
        """Delete `key` if it exists."""

    @abstractmethod
    def list_keys(self) -> list[str]:
        """Return the keys at every depth, sorted."""

    def upload_file(self, key: str, source: Path) -> None:
        with self.open_write_path(key) as path:
            shutil.copyfile(source, path)

    def download_file(self, key: str, target: Path) -> bool:
        """Copy `key` to `target`, and return whether `key` exists."""
        with self.open_read_path(key) as path:
            if path:
                with write_atomically(target) as temporary_path:
                    shutil.copyfile(path, temporary_path)
            return path is not None

    def write(self, key: str, content: bytes) -> None:
        with self.open_write_path(key) as path:
            path.write_bytes(content)

    def read(self, key: str) -> bytes | None:
        with self.open_read_path(key) as path:
            return path.read_bytes() if path else None


class DirectoryStorage(Storage):
    def __str__(self) -> str:
        return str(self._directory)

    @property
    def _directory(self) -> Path:
        return Path(self.root, self.prefix)

    def open_write_path(self, key: str) -> AbstractContextManager[Path]:
        return write_atomically(self._directory / key)

    @contextmanager
    def open_read_path(self, key: str) -> Iterator[Path | None]:
        path = self._directory / key
        yield path if is_regular_file(path) else None

    def remove(self, key: str) -> None:
        path = self._directory / key
        path.unlink(missing_ok=True)
        remove_partial_files(path)

    def list_keys(self) -> list[str]:
        paths = (
            Path(directory, name)
            for directory, _, names in os.walk(self._directory, onerror=_raise_unless_missing)
            for name in names
            if not name.startswith(".")
        )
        files = filter(is_regular_file, paths)
        return sorted(path.relative_to(self._directory).as_posix() for path in files)


class S3Storage(Storage):
    def __str__(self) -> str:
        return f"{self.root.partition('?')[0].rstrip('/')}/{self.prefix}".rstrip("/")

    def _resolve_key(self, key: str) -> tuple[Any, str]:
        """Return the pyarrow file system, and the path of `key` in it."""
        filesystem, base_path = _open_filesystem(self.root)
        return filesystem, f"{base_path.rstrip('/')}/{self.prefix}{key}"

    @contextmanager
    def open_write_path(self, key: str) -> Iterator[Path]:
        from pyarrow.fs import copy_files

        filesystem, target = self._resolve_key(key)
        with TemporaryDirectory(prefix="trident-") as directory:
            path = Path(directory, "object")
            yield path
            # Upload in one native call: a stream closed by an exception commits a partial object.
            copy_files(str(path), target, destination_filesystem=filesystem)

    @contextmanager
    def open_read_path(self, key: str) -> Iterator[Path | None]:
        with TemporaryDirectory(prefix="trident-") as directory:
            path = Path(directory, "object")
            yield path if self._download_object(key, path) else None

    def _download_object(self, key: str, target: Path) -> bool:
        """Write one version of `key` to `target`, and return whether `key` exists.

        pyarrow sends a HEAD for the size, and then a GET for that many bytes. An object replaced
        in between comes back truncated or padded with NULs, so retry until its ETag is stable.
        """
        filesystem, source = self._resolve_key(key)
        with suppress(FileNotFoundError):
            for _ in range(_MAX_READ_ATTEMPTS):
                with filesystem.open_input_file(source) as before:
                    etag, content = before.metadata().get("ETag"), before.read_buffer()
                with filesystem.open_input_file(source) as after:
                    if (after.metadata().get("ETag"), after.size()) == (etag, len(content)):
                        target.write_bytes(content)
                        return True
            raise OSError(f"{self}/{key} changed during each of {_MAX_READ_ATTEMPTS} reads")
        return False

    def remove(self, key: str) -> None:
        filesystem, target = self._resolve_key(key)
        with suppress(FileNotFoundError):
            filesystem.delete_file(target)

    def list_keys(self) -> list[str]:
        from pyarrow.fs import FileSelector

        filesystem, base_path = self._resolve_key("")
        selector = FileSelector(base_path.rstrip("/"), recursive=True, allow_not_found=True)
        entries = filesystem.get_file_info(selector)
        return sorted(entry.path.removeprefix(base_path) for entry in entries if entry.is_file)


def open_storage(location: str) -> Storage:
    """Return the storage at `location`, a directory or an s3:// URI."""
    if "://" not in location:
        return DirectoryStorage(str(Path(location).expanduser().absolute()))
    if "@" in location:  # checked first, because the next error message includes `location`
        raise InputError(
            "--storage must not contain credentials, because they would be written to logs. "
            "Give each node an IAM role, AWS_* variables or ~/.aws/credentials."
        )
    parts = urlsplit(location)
    if parts.scheme != "s3" or not parts.netloc:
        raise InputError(f"--storage must be a directory or s3://BUCKET/PREFIX, not {location!r}.")
    return S3Storage(parts.geturl())


def is_regular_file(path: Path) -> bool:
    """Like `Path.is_file`, but raise every OSError other than FileNotFoundError."""
    return bool(read_file_signatures([path]))


def remove_partial_files(path: Path) -> None:
    """Delete the temporary files that killed processes left while writing `path` atomically."""
    for partial_path in path.parent.glob(f".{path.name}.*.partial"):
        partial_path.unlink(missing_ok=True)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


@cache
def _open_filesystem(uri: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    return FileSystem.from_uri(uri)
