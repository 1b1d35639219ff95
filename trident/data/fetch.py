"""Installing a benchmark in the cache, from its official URLs, a mirror, archives or a copy."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from trident.data.archives import CorruptArchiveError, Download, extract_archive
from trident.data.build import read_dataset
from trident.data.catalog import BENCHMARKS, VAW_URL, Archive, expand_user_path
from trident.data.readers.standard_layout import METADATA_FILE, PAIRS_DIRECTORY, has_layout
from trident.errors import InputError
from trident.files import get_cache_directory

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_MAX_SEARCH_DEPTH = 4
_VAW_INSTRUCTIONS = f"""VAW-CZSL is on Google Drive, and must be downloaded manually:
  1. Download the files in {VAW_URL}
  2. Extract them, so that one directory contains images/, {PAIRS_DIRECTORY}/ and {METADATA_FILE}
  3. Run: trident data fetch vaw-czsl --from THAT_DIRECTORY"""

_Origin = str | Path  # a URL or a local path
_ArchiveSource = Download | Path


def fetch_benchmark(name: str, origins: Sequence[str] = ()) -> Path:
    """Install the benchmark `name` if necessary, and return its directory.

    Each of `origins` is a `--from` value: an archive, a mirror or an extracted copy.
    """
    directory = _get_benchmark_directory(name)
    if origins or not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        # All benchmarks use one lock, because MIT-States and UT-Zappos share a download.
        with FileLock(directory.parent / ".lock"):
            for stale_directory in directory.parent.glob(f".{name}.*"):
                shutil.rmtree(stale_directory, ignore_errors=True)
            _install_benchmark(name, [_parse_origin(origin) for origin in origins], directory)
    return directory.resolve()


def estimate_download_bytes(name: str) -> int:
    """Return roughly how many bytes `fetch_benchmark(name)` would download."""
    directory = _get_benchmark_directory(name)
    if directory.exists() or directory.is_symlink():
        return 0
    return sum(
        max(1, archive.size_bytes - download.downloaded_bytes)
        for archive in BENCHMARKS[name].archives
        if not (download := Download(archive.url)).path.exists()
    )


def _get_benchmark_directory(name: str) -> Path:
    return get_cache_directory() / "datasets" / name


def _parse_origin(text: str) -> _Origin:
    if text.lower().startswith(("http://", "https://")):
        return text
    if not (path := expand_user_path(text)).exists():
        raise InputError(f"--from {text}: no such file or directory, and not an http(s) URL.")
    return path.resolve()


def _install_benchmark(name: str, origins: Sequence[_Origin], directory: Path) -> None:
    """Make `directory` a symlink to an extracted copy, or fill it from archives."""
    copies = [origin for origin in origins if isinstance(origin, Path) and has_layout(origin)]
    if directory.exists() and not (origins and directory.is_symlink()):
        if origins:
            message = f"note: {name} is already in {directory}, so --from is ignored."
            print(message, "Delete that directory to replace it.", file=sys.stderr)
    elif copies:
        read_dataset(copies[0], name)  # validate first, so that a corrupt copy replaces nothing
        directory.unlink(missing_ok=True)
        directory.symlink_to(copies[0])
    elif directory.is_symlink() and not origins:
        raise InputError(
            f"{name} was in {directory.readlink()}, which no longer exists. Pass its new path to "
            f"`trident data fetch {name} --from`, or delete {directory} to download it."
        )
    else:
        with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=directory.parent) as temporary:
            dataset_directory, sources = _extract_benchmark(name, origins, Path(temporary))
            directory.unlink(missing_ok=True)
            dataset_directory.rename(directory)
        for source in sources:
            if isinstance(source, Download):
                source.delete_files()


def _extract_benchmark(
    name: str, origins: Sequence[_Origin], staging_directory: Path
) -> tuple[Path, list[_ArchiveSource]]:
    """Extract the archives among `origins`, then download whatever they lack.

    Archives are identified by content, not by file name. Returns the dataset's directory inside
    `staging_directory`, and the archives used.
    """
    archives = BENCHMARKS[name].archives
    sources = [_make_source(origin) for origin in origins if _is_archive(origin)]
    mirror = next((origin for origin in origins if not _is_archive(origin)), None)
    for index, source in enumerate(sources):
        _extract_source(source, target := staging_directory / str(index))
        if not any(_find_content(name, archive, target) for archive in (None, *archives)):
            raise InputError(
                f"{_describe_source(source)} contains neither the images nor the labels of {name}."
            )
    for archive in archives:
        if not _find_content(name, archive, staging_directory):
            origin = f"{str(mirror).rstrip('/')}/{archive.name}" if mirror else archive.url
            sources.append(source := _make_source(origin))
            _extract_source(source, staging_directory / archive.name)
            if not _find_content(name, archive, staging_directory):
                raise InputError(
                    f"{_describe_source(source)} lacks the expected contents of {archive.name}."
                )

    if not (dataset_directory := _find_content(name, None, staging_directory)):
        raise InputError(_VAW_INSTRUCTIONS)
    for archive in archives:
        if archive.image_directory and (images := _find_content(name, archive, staging_directory)):
            images.rename(dataset_directory / "images")
    return dataset_directory, sources


def _find_content(name: str, archive: Archive | None, root: Path) -> Path | None:
    """Return the directory under `root` with `archive`'s content; for None, with the labels."""
    if archive and archive.image_directory:
        matches = _find_shallowest(archive.image_directory, root) or _find_shallowest(
            "images", root
        )
        return next((directory for directory in matches if any(directory.iterdir())), None)
    directories = [path.parent for path in _find_shallowest(METADATA_FILE, root)]
    if len(directories) > 1:  # the splits archive contains both mit-states/ and ut-zap50k/
        directories = [path for path in directories if path.name.startswith(name[:6])]
    return directories[0] if directories else None


def _find_shallowest(name: str, root: Path) -> list[Path]:
    """Return the entries called `name` at the smallest depth under `root` that has any."""
    matches = (sorted(root.glob("*/" * depth + name)) for depth in range(_MAX_SEARCH_DEPTH))
    return next(filter(None, matches), [])


def _is_archive(origin: _Origin) -> bool:
    if isinstance(origin, Path):
        return not origin.is_dir()
    return origin.partition("?")[0].lower().endswith(_ARCHIVE_SUFFIXES)


def _make_source(origin: _Origin) -> _ArchiveSource:
    if isinstance(origin, str) and "://" in origin:
        return Download(origin)
    if not (path := Path(origin)).exists():
        raise InputError(
            f"{path.parent} contains neither {path.name} nor an extracted copy with "
            f"{METADATA_FILE}. Pass --from a directory that does."
        )
    return path


def _describe_source(source: _ArchiveSource) -> str:
    return source.url if isinstance(source, Download) else str(source)


def _extract_source(source: _ArchiveSource, directory: Path) -> None:
    if isinstance(source, Path):
        extract_archive(source, directory)
        return
    try:
        extract_archive(source.fetch_file(), directory)
    except CorruptArchiveError:
        source.delete_files()
        raise InputError(
            f"{source.url} did not return a valid zip or tar file. Run the command again, or pass "
            "another source to `trident data fetch NAME --from`."
        ) from None
