"""Hashing, decoding and grouping a dataset's images. Results are cached until a file changes."""

import hashlib
import json
import os
import stat
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from trident.data.dataset import Pair, Row
from trident.data.diagnostics import ValidationReport
from trident.data.duplicates import (
    SIGNATURE_BYTES,
    SIGNATURE_VERSION,
    Signatures,
    cluster_near_duplicates,
    compute_signature,
    merge_clusters,
)
from trident.data.images import get_decoder_version, read_image_bytes
from trident.errors import InputError
from trident.files import (
    get_cache_directory,
    read_versioned_json,
    write_atomically,
    write_versioned_json,
)

# Each image directory has one cache file, which is a sequence of fixed-width records. A record
# starts with a hash of the file's name and a hash of its status.
_HASH_BYTES, _DIGEST_BYTES = 16, 32
_RECORD_BYTES = 2 * _HASH_BYTES + _DIGEST_BYTES + 1 + SIGNATURE_BYTES
_BATCH_SIZE = 32  # images per task, to amortise the thread pool's overhead
_MAX_THREADS = 16


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """The properties of an image file that decodes without error."""

    digest: str  # SHA-256 of the file's bytes
    decoder_version: int
    signature: bytes


def inspect_images(rows: Sequence[Row], report: ValidationReport) -> dict[Path, ImageInfo]:
    """Return the valid images of `rows`, and add an error to `report` for each other row."""
    infos, errors = _inspect_files([row.image for row in rows])
    for row in rows:
        if row.image in errors:
            report.add_error("unreadable images", row.location, errors[row.image])
        elif row.image not in infos:
            message = f"the image {row.image} is missing. Restore it, or remove the row."
            report.add_error("missing images", row.location, message)
    return infos


def read_signatures(images: Sequence[Path]) -> Signatures:
    """Return the near-duplicate signature of each file in `images`."""
    return _stack_signatures([info.signature for info in _require_infos(images)])


def read_decoder_versions(images: Sequence[Path]) -> list[int]:
    """Return the `get_decoder_version` of each file in `images`."""
    return [info.decoder_version for info in _require_infos(images)]


def get_labels_by_digest(rows: Sequence[Row], digests: Mapping[Path, str]) -> dict[str, set[Pair]]:
    labels: dict[str, set[Pair]] = defaultdict(set)
    for row in rows:
        labels[digests[row.image]].add(row.pair)
    return dict(labels)


def cluster_images(
    labels: Mapping[str, set[Pair]], infos: Mapping[Path, ImageInfo], source: Path
) -> dict[str, str]:
    """Map each digest in `labels` to the least digest among itself and its near-duplicates."""
    digests = sorted(labels)
    first_labels = [min(labels[digest]) for digest in digests]
    key = hashlib.sha256(json.dumps([digests, first_labels]).encode()).hexdigest()
    cache_path = get_cache_path(source, "near-duplicates")
    with suppress(InputError, KeyError):  # A missing, outdated or corrupt entry is recomputed.
        cached = read_versioned_json(cache_path, SIGNATURE_VERSION)[key]
        return {digest: cached.get(digest, digest) for digest in digests}

    signatures = {info.digest: info.signature for info in infos.values()}
    cluster_ids = cluster_near_duplicates(
        _stack_signatures([signatures[digest] for digest in digests]), first_labels
    )
    clusters = {digest: digests[index] for digest, index in zip(digests, cluster_ids, strict=True)}
    duplicates = {digest: cluster for digest, cluster in clusters.items() if digest != cluster}
    with suppress(OSError):
        write_versioned_json(cache_path, {key: duplicates}, SIGNATURE_VERSION)
    return clusters


def merge_row_groups(
    rows: Sequence[Row], digests: Mapping[Path, str], clusters: Mapping[str, str]
) -> dict[str, str]:
    """Join the near-duplicate `clusters` that share a `Row.group`. Return each digest's group."""
    ordered = sorted(clusters)
    indices = {digest: index for index, digest in enumerate(ordered)}
    links = [(indices[digest], indices[cluster]) for digest, cluster in clusters.items()]
    first_indices: dict[str, int] = {}
    for row in rows:
        if row.group:
            index = indices[digests[row.image]]
            links.append((index, first_indices.setdefault(row.group, index)))
    group_ids = merge_clusters(np.arange(len(ordered)), links)
    return {digest: ordered[index] for digest, index in zip(ordered, group_ids, strict=True)}


def get_cache_path(source: Path, category: str, suffix: str = ".json") -> Path:
    """Return the cache file of one `category` for the table or directory `source`."""
    key = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    return get_cache_directory() / category / f"{key}{suffix}"


def _stack_signatures(signatures: Sequence[bytes]) -> Signatures:
    return np.frombuffer(bytearray().join(signatures), np.uint8).reshape(-1, SIGNATURE_BYTES)


def _require_infos(images: Sequence[Path]) -> list[ImageInfo]:
    infos, errors = _inspect_files(images)
    if invalid := next((image for image in images if image not in infos), None):
        raise InputError(errors.get(invalid, f"The image {invalid} is missing. Restore it."))
    return [infos[image] for image in images]


def _inspect_files(images: Sequence[Path]) -> tuple[dict[Path, ImageInfo], dict[Path, str]]:
    """Return the valid files, and an error message for each corrupt one. Omit missing files."""
    keys = {image: key for image in dict.fromkeys(images) if (key := _compute_file_key(image))}
    records = {directory: _read_records(directory) for directory in {path.parent for path in keys}}
    errors: dict[Path, str] = {}
    changed_directories = set()

    def get_record(image: Path) -> bytes:
        return records[image.parent].get(keys[image][:_HASH_BYTES], b"")

    def inspect_batch(batch: Sequence[Path]) -> int:
        for image in batch:
            try:
                record = keys[image] + _inspect_file(image)
            except InputError as error:
                errors[image] = str(error)
            else:
                records[image.parent][record[:_HASH_BYTES]] = record
                changed_directories.add(image.parent)
        return len(batch)

    if uncached := [image for image, key in keys.items() if not get_record(image).startswith(key)]:
        pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
        try:
            with tqdm(
                desc="Checking images", total=len(uncached), delay=1, leave=False, disable=None
            ) as progress:
                for count in pool.map(inspect_batch, batched(uncached, _BATCH_SIZE)):
                    progress.update(count)
        finally:  # Save partial results, so that an interrupted check resumes.
            pool.shutdown(cancel_futures=True)
            for directory in changed_directories:
                with suppress(OSError), write_atomically(_get_records_path(directory)) as path:
                    path.write_bytes(b"".join(records[directory].values()))
    return {
        image: _parse_record(get_record(image)) for image in keys if image not in errors
    }, errors


def _compute_file_key(image: Path) -> bytes | None:
    """Return the hashes of a regular file's name and status, or None if there is no such file."""
    try:
        status = image.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    # Unlike mtime, ctime cannot be restored after an edit.
    fields = image.name, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return b"".join(hashlib.sha256(os.fsencode(field)).digest()[:_HASH_BYTES] for field in fields)


def _inspect_file(image: Path) -> bytes:
    content = read_image_bytes(image)
    signature = compute_signature(content, image)
    decoder_version = get_decoder_version(content, image)
    return hashlib.sha256(content).digest() + bytes([decoder_version]) + signature


def _parse_record(record: bytes) -> ImageInfo:
    payload = record[2 * _HASH_BYTES :]
    return ImageInfo(
        payload[:_DIGEST_BYTES].hex(), payload[_DIGEST_BYTES], payload[_DIGEST_BYTES + 1 :]
    )


def _get_records_path(directory: Path) -> Path:
    return get_cache_path(directory, "checked", f".v{SIGNATURE_VERSION}")


def _read_records(directory: Path) -> dict[bytes, bytes]:
    """Return the cached records of the images in `directory`, by the hash of the file's name."""
    with suppress(OSError):
        content = _get_records_path(directory).read_bytes()
        if len(content) % _RECORD_BYTES == 0:
            return {
                content[start : start + _HASH_BYTES]: content[start : start + _RECORD_BYTES]
                for start in range(0, len(content), _RECORD_BYTES)
            }
    return {}
