"""Resumable HTTP downloads, and safe extraction of zip and tar archives."""

import gzip
import hashlib
import lzma
import os
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPException, HTTPResponse, InvalidURL
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tqdm import tqdm

from trident.errors import InputError, RunError
from trident.files import get_cache_directory, read_versioned_json, write_versioned_json

MAX_ARCHIVE_BYTES = 100_000_000_000  # applies to both the compressed and the extracted size
MAX_ARCHIVE_FILES = 2_000_000
RETRY_DELAYS_SECONDS = (0, 1, 3, 9)  # the sequence restarts whenever an attempt makes progress

_DOWNLOAD_RECORD_FORMAT = 1
_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 20
_OTHER_SOURCE_HINT = "pass a mirror, an archive or a copy to `trident data fetch NAME --from`"
_ZIP_UTF8_FLAG = 0x800
_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError),
    RuntimeError,  # from zipfile, for encryption or an unknown compression method
)


class CorruptArchiveError(InputError):
    """The archive cannot be read. Downloading it again may help."""


class Download:
    """A download of `url` into the cache directory, which resumes after an interruption."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.name = url.partition("?")[0].rpartition("/")[2]
        key = hashlib.sha256(url.encode()).hexdigest()[:12]
        self.path = get_cache_directory() / "downloads" / f"{key}-{self.name}"
        self._partial_path = Path(f"{self.path}.partial")
        # Holds the remote size and ETag, to detect a file that changed between two attempts.
        self._record_path = Path(f"{self.path}.json")

    @property
    def downloaded_bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.path, self._partial_path) if path.exists())

    def fetch_file(self) -> Path:
        """Download the remaining bytes, with retries, and return the complete file's path."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        max_downloaded_bytes, failure_count = self.downloaded_bytes, 0
        while not self.path.exists():
            try:
                self._try_download()
            except (OSError, HTTPException) as error:
                if self.downloaded_bytes > max_downloaded_bytes:
                    max_downloaded_bytes, failure_count = self.downloaded_bytes, 0
                if failure_count == len(RETRY_DELAYS_SECONDS):
                    raise RunError(
                        f"Cannot download {self.url}: {getattr(error, 'reason', error)}. Run the "
                        f"command again to resume from {self.downloaded_bytes:,} bytes, or "
                        f"{_OTHER_SOURCE_HINT}."
                    ) from None
                time.sleep(RETRY_DELAYS_SECONDS[failure_count])
                failure_count += 1
        return self.path

    def delete_files(self) -> None:
        for path in (self.path, self._partial_path, self._record_path):
            path.unlink(missing_ok=True)

    def _try_download(self) -> None:
        offset = self.downloaded_bytes
        with self._send_request(offset) as response:
            if response.status == 206:
                size_header = response.headers.get("Content-Range", "").rpartition("/")[2]
            else:  # the response is the entire file, not a range
                offset, size_header = 0, response.headers.get("Content-Length", "")
            version = [size_header, response.headers["ETag"] or response.headers["Last-Modified"]]
            if offset and version != self._read_recorded_version():
                self.delete_files()
                raise HTTPException("the file changed on the server")
            size = int(size_header) if size_header.isdecimal() else None
            _check_disk_space(self.url, (size or offset) - offset, self.path.parent)
            self._save_response(response, offset, size, version)
        if size is not None and self.downloaded_bytes != size:
            raise HTTPException("the connection closed early")
        self._partial_path.rename(self.path)

    def _send_request(self, offset: int) -> HTTPResponse:
        headers = {"User-Agent": "trident-czsl"} | ({"Range": f"bytes={offset}-"} if offset else {})
        try:
            return urlopen(Request(self.url, headers=headers), timeout=_TIMEOUT_SECONDS)
        except (InvalidURL, UnicodeError) as error:
            raise InputError(f"{self.url} is not a valid URL: {error}.") from None
        except HTTPError as error:
            if error.code == 416:  # the remote file is now shorter than the partial download
                self.delete_files()
            elif error.code < 500 and error.code not in (408, 429):
                raise InputError(
                    f"Cannot download {self.url}: {error.code} {error.reason}. "
                    f"If it has moved, {_OTHER_SOURCE_HINT}."
                ) from None
            raise

    def _save_response(
        self, response: HTTPResponse, offset: int, size: int | None, version: object
    ) -> None:
        with (
            self._partial_path.open("ab" if offset else "wb") as file,
            tqdm(
                desc=self.name, total=size, initial=offset, unit="B", unit_scale=True, disable=None
            ) as progress_bar,
        ):
            write_versioned_json(self._record_path, {"version": version}, _DOWNLOAD_RECORD_FORMAT)
            while chunk := response.read1(_CHUNK_BYTES):
                progress_bar.update(file.write(chunk))
                if file.tell() > MAX_ARCHIVE_BYTES:  # Content-Length is optional
                    self.delete_files()
                    _check_disk_space(self.url, file.tell(), self.path.parent)

    def _read_recorded_version(self) -> object:
        with suppress(InputError):
            return read_versioned_json(self._record_path, _DOWNLOAD_RECORD_FORMAT).get("version")
        return None


class _Member(NamedTuple):
    name: str
    size: int
    is_regular_file: bool
    open: Callable[[], Any]


def extract_archive(archive: Path, directory: Path) -> None:
    """Extract `archive` into `directory`. Nothing is written unless every member is valid."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with _open_members(archive) as unchecked_members:
            members = _validate_members(archive, unchecked_members, directory)
            for member in tqdm(members, "Extracting", delay=1, leave=False, disable=None):
                target = directory / member.name.replace("\\", "/")
                target.parent.mkdir(parents=True, exist_ok=True)
                with member.open() as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file)
    except _CORRUPTION_ERRORS as error:
        message = f"{archive} is not a valid zip or tar file ({error}). Download it again."
        raise CorruptArchiveError(message) from None


def _validate_members(archive: Path, members: Iterator[_Member], directory: Path) -> list[_Member]:
    """Return the members to extract. Raise InputError for an unsafe member or too large a total."""
    valid_members, total_bytes = [], 0
    for member in members:
        # A Windows path is the stricter parse: it recognises both slashes and drive letters.
        path = PureWindowsPath(member.name)
        if not member.is_regular_file or path.anchor or ".." in path.parts:
            raise InputError(
                f"Cannot extract {archive}: {member.name!r} is a link, a device or a path outside "
                "the target directory. Use an archive of regular files."
            )
        valid_members.append(member)
        total_bytes += member.size
        if len(valid_members) > MAX_ARCHIVE_FILES:
            raise InputError(f"{archive} is over the limit of {MAX_ARCHIVE_FILES:,} files.")
        if total_bytes > MAX_ARCHIVE_BYTES:
            break
    _check_disk_space(f"{archive}, once extracted,", total_bytes, directory)
    return [
        member for member in valid_members if "__MACOSX" not in PurePosixPath(member.name).parts
    ]


@contextmanager
def _open_members(archive: Path) -> Iterator[Iterator[_Member]]:
    # Test for tar first. A .t7 file is a zip, so a tar that ends with one also looks like a zip.
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar_file:
            yield (
                _Member(info.name, info.size, info.isfile(), partial(tar_file.extractfile, info))
                for info in tar_file
                if not info.isdir()
            )
            while tar_file.fileobj.read(_CHUNK_BYTES):  # gzip verifies its checksum only at EOF
                pass
    else:
        with zipfile.ZipFile(archive) as zip_file:
            yield (
                _make_zip_member(zip_file, info)
                for info in zip_file.infolist()
                if not info.is_dir()
            )


def _make_zip_member(zip_file: zipfile.ZipFile, info: zipfile.ZipInfo) -> _Member:
    name = info.orig_filename
    if not info.flag_bits & _ZIP_UTF8_FLAG:  # keep the name's raw bytes, as unzip does
        name = os.fsdecode(name.encode("cp437"))
    is_regular_file = not stat.S_ISLNK(info.external_attr >> 16) and "\0" not in name
    return _Member(name, info.file_size, is_regular_file, partial(zip_file.open, info))


def _check_disk_space(description: object, size_bytes: int, directory: Path) -> None:
    """Raise InputError if `size_bytes` exceeds the archive limit or `directory`'s free space."""
    if size_bytes > MAX_ARCHIVE_BYTES:
        raise InputError(
            f"{description} is over the limit of {MAX_ARCHIVE_BYTES // 10**9} GB for an archive. "
            "If it is the right file, extract it yourself and pass the directory to --from."
        )
    if size_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"{description} needs {size_bytes / 1e9:.2f} GB, and {directory} has "
            f"{free_bytes / 1e9:.2f} GB free. Free some space, or set TRIDENT_HOME to a directory "
            "on a larger disk."
        )
