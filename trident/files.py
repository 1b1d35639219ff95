"""Reading files, writing them atomically, and naming cache entries by their content."""

import hashlib
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from trident.errors import CorruptFileError, InputError

if TYPE_CHECKING:
    from torch import Tensor

Migration = Callable[[dict[str, Any]], dict[str, Any]]
# Inode, modification time and size. An atomic write changes the inode even if the clock is coarse.
FileSignature = tuple[int, int, int]

CACHE_FORMAT = 1  # part of every key, so incrementing it invalidates the whole cache


def get_cache_directory() -> Path:
    """Return the directory of downloads, the demo dataset and the feature cache."""
    return Path(os.environ.get("TRIDENT_HOME") or "~/.cache/trident").expanduser().absolute()


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest existing parent."""
    return next(ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists())


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_versioned_json(path: Path, content: Mapping[str, Any], version: int) -> None:
    """Store JSON under a format version."""
    write_text(path, json.dumps({"format": version, **content}, ensure_ascii=False, indent=1))


def read_versioned_json(
    path: Path, version: int, migrations: Mapping[int, Migration] | None = None
) -> dict[str, Any]:
    """Read JSON of format `version`. `migrations` converts each earlier format to it."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CorruptFileError(f"{path}:{error.lineno}: corrupt JSON ({error.msg}).") from None
    if not isinstance(content, dict) or "format" not in content:
        raise CorruptFileError(f"{path} was not written by TRIDENT Sweep.")
    stored_version = content.pop("format")
    if isinstance(stored_version, int) and (migrate := (migrations or {}).get(stored_version)):
        return migrate(content)
    check_format(path, stored_version, version)
    return content


def check_format(path: Path, stored_version: object, version: int) -> None:
    if str(stored_version) != str(version):
        raise InputError(
            f"{path} has format {stored_version}, and this release reads format {version}. "
            "Upgrade trident-czsl."
        )


def read_file_signatures(paths: Iterable[Path]) -> dict[Path, FileSignature]:
    """Return the signature of each regular file in `paths`, to detect changes without reading."""
    signatures = {}
    for path in paths:
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := path.stat()).st_mode):
                signatures[path] = status.st_ino, status.st_mtime_ns, status.st_size
    return signatures


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def compute_content_key(*parts: object) -> str:
    """Return 24 hexadecimal digits that identify the JSON-serialisable `parts`."""
    return hashlib.sha256(json.dumps([CACHE_FORMAT, *parts]).encode()).hexdigest()[:24]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, cached by its path, size and timestamps."""
    status = path.stat()
    signature = str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    cache_path = get_cache_directory() / "file-digests" / compute_content_key(*signature)
    if not cache_path.exists():
        with path.open("rb") as file:
            write_text(cache_path, hashlib.file_digest(file, "sha256").hexdigest())
    return read_text(cache_path)
