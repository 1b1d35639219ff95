"""The cache of image features. It is indexed by image content, so no image is extracted twice.

A segment holds the features of a list of images, with one file per feature and one row per image.
A dataset's splits are its first segments, and images added later form new ones. A segment is
written in shards, so that an interrupted extraction resumes.

An image's key is its SHA-256 digest. If the decoding rules for its type have changed, the key
has the suffix `-vN`, so that features computed from the old pixels are not reused.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from trident.backbones.backbone import Backbone
from trident.backbones.spec import format_patch_feature_name, parse_patch_feature_name
from trident.backbones.towers import pool_patches
from trident.data.dataset import Split
from trident.data.inspection import read_decoder_versions
from trident.errors import InputError
from trident.features.batches import iter_feature_batches
from trident.features.cache import RestoreFile, lock_cache_entry, skip_restore
from trident.features.jobs import Arrays, Job, JobRunner, ShardJob
from trident.features.training_data import FeatureLocation
from trident.files import (
    compute_content_key,
    get_cache_directory,
    read_text,
    read_versioned_json,
    write_text,
    write_versioned_json,
)

INDEX_FORMAT = 1
MAX_SHARD_IMAGES = 256
_MAX_SHARD_BYTES = 2**28  # of one unpooled patch feature


@dataclass(frozen=True)
class FeatureFile:
    """Written as NAME.partial. Meanwhile NAME.done lists the first row of each written shard."""

    path: Path
    shape: tuple[int, ...]

    @property
    def _partial_path(self) -> Path:
        return self.path.with_suffix(".partial")

    @property
    def _progress_path(self) -> Path:
        return self.path.with_suffix(".done")

    def is_complete(self) -> bool:
        return self._has_expected_shape(self.path)

    def get_required_bytes(self) -> int:
        """Return the disk space that the unwritten rows need."""
        if self.is_complete():
            return 0
        partial = self._partial_path
        allocated_bytes = partial.stat().st_blocks * 512 if partial.exists() else 0
        return max(2 * math.prod(self.shape) - allocated_bytes, 0)

    def start_writing(self) -> set[int]:
        """Create or resume the partial file, and return the first row of each written shard."""
        if not (self._has_expected_shape(self._partial_path) and self._progress_path.exists()):
            write_text(self._progress_path, "[]")
            np.lib.format.open_memmap(self._partial_path, "w+", np.int16, self.shape)
        return set(json.loads(read_text(self._progress_path)))

    def write_shard(self, start_row: int, rows: np.ndarray) -> None:
        # A write through a memory map would raise SIGBUS on a full disk.
        with self._partial_path.open("r+b") as file:
            file.seek(-(self.shape[0] - start_row) * rows[0].nbytes, os.SEEK_END)
            file.write(np.ascontiguousarray(rows).data)
            file.flush()
            os.fsync(file.fileno())
        start_rows = json.loads(read_text(self._progress_path))
        write_text(self._progress_path, json.dumps([*start_rows, start_row]))

    def finish_writing(self) -> None:
        self._partial_path.replace(self.path)
        self._progress_path.unlink()

    def _has_expected_shape(self, path: Path) -> bool:
        try:
            return bool(np.load(path, mmap_mode="r").shape == self.shape)
        except (FileNotFoundError, EOFError, ValueError):
            return False


class Segment:
    """The feature files of a list of images. `images` is required only to build them."""

    def __init__(
        self,
        backbone: Backbone,
        image_keys: Sequence[str],
        feature_names: Collection[str],
        images: Sequence[Path] = (),
    ) -> None:
        self.backbone, self.image_keys, self.images = backbone, tuple(image_keys), tuple(images)
        key = compute_content_key(backbone.key, self.image_keys)
        self.directory = get_cache_directory() / "tokens" / key
        self.files = {
            name: FeatureFile(
                self.directory / f"{name}.npy",
                (len(image_keys), *backbone.spec.get_feature_shape(name)),
            )
            for name in sorted(feature_names)
        }

    def get_incomplete_files(self) -> dict[str, FeatureFile]:
        return {name: file for name, file in self.files.items() if not file.is_complete()}

    def create_jobs(self) -> dict[int, ShardJob]:
        """Start writing the incomplete files, and return a job per unwritten shard by first row."""
        written = {name: file.start_writing() for name, file in self.get_incomplete_files().items()}
        spec = self.backbone.spec
        image_bytes = 2 * spec.grid_size**2 * spec.hidden_size
        shard_size = max(min(MAX_SHARD_IMAGES, _MAX_SHARD_BYTES // image_bytes), 1)
        digests = tuple(key.partition("-v")[0] for key in self.image_keys)
        jobs = {}
        for start in range(0, len(digests), shard_size):
            if names := tuple(name for name in written if start not in written[name]):
                rows = slice(start, start + shard_size)
                jobs[start] = ShardJob(self.backbone, self.images[rows], digests[rows], names)
        return jobs


class FeatureStore:
    """One backbone's segments. An index file for each segment lists its image keys."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self._index_directory = get_cache_directory() / "stores" / backbone.key
        self._keys_by_segment: dict[str, Sequence[str]] = {}
        self._versioned_keys: dict[str, str] = {}  # by digest; set by `find_missing_segments`

    def find_missing_segments(
        self,
        splits: Sequence[Split],
        feature_names: Collection[str],
        restore_file: RestoreFile = skip_restore,
    ) -> list[Segment]:
        """Return the segments to build so that every image of `splits` has `feature_names`."""
        segments = []
        for split in splits:
            versions = zip(split.digests, read_decoder_versions(split.images), strict=True)
            self._versioned_keys |= {d: f"{d}-v{version}" for d, version in versions if version > 1}
            image_keys = self._get_image_keys(split.digests)
            # A segment with unversioned keys is still valid for the split's other images.
            for keys in dict.fromkeys([image_keys, tuple(split.digests)]):
                segment = Segment(self.backbone, keys, feature_names)
                for file in segment.files.values():
                    restore_file(file.path)
                if segment.directory.exists():  # restored and release 0.1 segments have no index
                    self._add_to_index(segment)
            for names, rows in self._group_missing_rows(split.digests, feature_names).items():
                images = [split.images[row] for row in rows]
                missing_keys = [image_keys[row] for row in rows]
                segments.append(Segment(self.backbone, missing_keys, names, images))
        return segments

    def build_segments(self, segments: Sequence[Segment], run_jobs: JobRunner) -> None:
        """Extract the features of `segments`, which come from `find_missing_segments`."""

        def pool_or_run_jobs(jobs: Sequence[Job]) -> Iterator[tuple[Job, Arrays]]:
            remaining_jobs = []
            for job in jobs:
                if isinstance(job, ShardJob) and (arrays := self._pool_cached_patches(job)):
                    yield job, arrays
                else:
                    remaining_jobs.append(job)
            yield from run_jobs(remaining_jobs) if remaining_jobs else ()

        for segment in segments:
            self._add_to_index(segment)
        incomplete = {s.directory: s for s in segments if s.get_incomplete_files()}
        with ExitStack() as locks:
            for directory in sorted(incomplete):  # a fixed order prevents deadlock
                locks.enter_context(lock_cache_entry(directory))
            _write_shards(incomplete.values(), pool_or_run_jobs)
            for segment in incomplete.values():
                for file in segment.get_incomplete_files().values():
                    file.finish_writing()

    def locate_feature(self, digests: Sequence[str], feature_name: str) -> FeatureLocation:
        """Return where the images' feature is stored. An uncached image has row index -1."""
        image_keys = self._get_image_keys(digests)
        file = Segment(self.backbone, image_keys, [feature_name]).files[feature_name]
        if file.is_complete():
            return FeatureLocation((file.path,), torch.arange(len(digests)))
        paths: list[Path] = []
        rows: dict[str, int] = {}
        remaining, offset = set(image_keys), 0
        # Try the largest overlap first, so that a split spans as few files as possible.
        for keys in sorted(self._read_index(), key=lambda keys: -len(remaining.intersection(keys))):
            if not remaining.isdisjoint(keys):
                file = Segment(self.backbone, keys, [feature_name]).files[feature_name]
                if file.is_complete():
                    rows |= {key: row for row, key in enumerate(keys, offset) if key in remaining}
                    remaining.difference_update(keys)
                    paths.append(file.path)
                    offset += len(keys)
        return FeatureLocation(tuple(paths), torch.tensor([rows.get(k, -1) for k in image_keys]))

    def _group_missing_rows(
        self, digests: Sequence[str], feature_names: Collection[str]
    ) -> dict[tuple[str, ...], list[int]]:
        """Group the rows by the features that they lack, so that each image is encoded once."""
        missing_names, groups = defaultdict(list), defaultdict(list)
        for name in sorted(feature_names):
            for row in np.flatnonzero(self.locate_feature(digests, name).row_indices < 0).tolist():
                missing_names[row].append(name)
        for row, names in missing_names.items():
            groups[tuple(names)].append(row)
        return groups

    def _get_image_keys(self, digests: Sequence[str]) -> tuple[str, ...]:
        return tuple(self._versioned_keys.get(digest, digest) for digest in digests)

    def _pool_cached_patches(self, job: ShardJob) -> Arrays | None:
        """Return the result of `job` if all its features can be pooled from cached patches."""
        sources = {}
        for name in job.feature_names:
            hidden_state_index, grid_size = parse_patch_feature_name(name) or (0, 0)
            if not grid_size:
                return None
            location = self.locate_feature(
                job.digests, format_patch_feature_name(hidden_state_index)
            )
            if location.row_indices.min() < 0:
                return None
            sources[name] = location, grid_size
        batch_indices, arrays = [torch.arange(len(job.digests))], {}
        for name, (location, grid_size) in sources.items():
            [patches] = iter_feature_batches(location, batch_indices, torch.device("cpu"))
            arrays[name] = pool_patches(patches, grid_size).view(torch.int16).numpy()
        return arrays

    def _add_to_index(self, segment: Segment) -> None:
        path = self._index_directory / f"{segment.directory.name}.json"
        if not self._read_index_file(path):
            write_versioned_json(path, {"digests": segment.image_keys}, INDEX_FORMAT)

    def _read_index(self) -> Iterator[Sequence[str]]:
        return map(self._read_index_file, sorted(self._index_directory.glob("[!.]*.json")))

    def _read_index_file(self, path: Path) -> Sequence[str]:
        """Return the image keys of one segment, or none if `path` is missing or corrupt."""
        if path.stem not in self._keys_by_segment:
            with suppress(InputError, KeyError):
                content = read_versioned_json(path, INDEX_FORMAT)
                self._keys_by_segment[path.stem] = content["digests"]
        return self._keys_by_segment.get(path.stem, ())


def _write_shards(segments: Iterable[Segment], run_jobs: JobRunner) -> None:
    jobs: dict[str, ShardJob] = {}
    destinations: dict[str, list[tuple[Segment, int]]] = defaultdict(list)  # by job key
    for segment in segments:
        for start_row, shard_job in segment.create_jobs().items():
            jobs[shard_job.key] = shard_job
            destinations[shard_job.key].append((segment, start_row))
    if not jobs:
        return

    def write_result(job_key: str, arrays: Arrays) -> None:
        for segment, start_row in destinations.pop(job_key):
            for name, rows in arrays.items():
                segment.files[name].write_shard(start_row, rows)

    image_count = sum(len(job.images) for job in jobs.values())
    pending_write: Future[None] | None = None
    with (
        tqdm(total=image_count, desc="Image features", unit=" images", mininterval=1) as progress,
        ThreadPoolExecutor(1) as writer,  # writes one shard while the next is computed
    ):
        for job, arrays in run_jobs(list(jobs.values())):
            if pending_write:
                pending_write.result()
            pending_write = writer.submit(write_result, job.key, arrays)
            progress.update(len(jobs[job.key].images))
        if pending_write:
            pending_write.result()
    assert not destinations, "run_jobs returned no result for some shards"
