"""Copy the sweep directory to the storage periodically, so that a new head can resume from it."""

import io
import json
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from trident.cluster import logger
from trident.cluster.lease import ARCHIVE_KEY, Lease, hold_lease, log_errors, run_periodically
from trident.cluster.storage import DirectoryStorage, Storage, is_regular_file
from trident.errors import InputError
from trident.files import (
    FileSignature,
    check_format,
    read_file_signatures,
    read_versioned_json,
    write_atomically,
    write_versioned_json,
)
from trident.records import REPORT_MANIFEST

FORMAT = 1
MANIFEST_NAME = ".manifest.json"  # in the archive: the save's id, and the artifacts beside it
BACKUP_MARKER = ".saved.json"  # in the sweep directory: the ids of the saves that it includes
SAVE_SECONDS = 5.0

# Records must be consistent with one another, so they are stored as one archive. Every other file
# is an artifact, such as the model or the report, and is stored before the records that name it.
_RECORD_PATTERNS = ("sweep.json", "plan.json", "runs/*")
# The Optuna study and the MLflow database are rebuilt from the records. Workers store checkpoints.
_EXCLUDED_PATTERNS = (".*", "*/.*", "*.lock", "*.log", "mlflow*", "mlartifacts/*", "checkpoints/*")
_VALIDATED_RECORDS = ("sweep.json", "plan.json")
_MAX_SNAPSHOT_PASSES = 50

# Receives a directory with the stored sweep.json and plan.json, and raises to reject that sweep.
SweepValidator = Callable[[Path], object]


@dataclass(frozen=True)
class _Archive:
    save_id: str
    records: dict[str, bytes]
    artifact_names: list[str]

    @property
    def file_names(self) -> list[str]:
        return [*self.records, *self.artifact_names]


class RecordReader:
    """Reads consistent snapshots of the records in `directory` while the driver writes them."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._signatures: dict[str, FileSignature] = {}
        self._contents: dict[str, bytes] = {}

    def read_snapshot(self) -> dict[str, bytes]:
        """Return the records by name, rereading changed ones until a pass finds no change."""
        for _ in range(_MAX_SNAPSHOT_PASSES):
            signatures = _scan_directory(self._directory, records=True)
            if signatures == self._signatures:
                break
            with suppress(FileNotFoundError):  # the next pass will not list the deleted file
                for name, _ in signatures.items() - self._signatures.items():
                    self._contents[name] = (self._directory / name).read_bytes()
                self._signatures = signatures
        return {name: self._contents[name] for name in self._signatures}


class Backup:
    """Synchronises `directory` with `storage`, for as long as `lease` is held."""

    def __init__(
        self, directory: Path, storage: Storage, lease: Lease, validate: SweepValidator | None
    ) -> None:
        self.lease = lease
        self._directory, self._storage, self._validate = directory, storage, validate
        self._reader = RecordReader(directory)
        self._save_ids: list[str] = []
        self._stored_records: dict[str, bytes] = {}
        self._stored_artifacts: dict[str, FileSignature | None] = {}
        self._discarded_keys: list[str] = []
        self._is_unmodified_restore = False
        self._validated_save_id = ""

    def load_archive(self) -> _Archive | None:
        """Return the stored archive, if any. Raise InputError if resuming would overwrite work."""
        if (content := self._storage.read(ARCHIVE_KEY)) is None:
            return None
        archive = self._parse_archive(content)
        marker = self._directory / BACKUP_MARKER
        has_marker = is_regular_file(marker)
        if self._has_local_sweep():
            save_ids = read_versioned_json(marker, FORMAT)["saves"] if has_marker else []
            if archive.save_id not in save_ids:
                raise InputError(
                    f"{self._storage} was last saved from a directory other than "
                    f"{self._directory}. To resume from the storage, move the directory away. To "
                    "resume from the directory, rename it and pass the new name to --out."
                )
        elif not has_marker:  # with a marker, existing files are from an interrupted restore
            for name in archive.file_names:
                if (self._directory / name).exists():
                    raise InputError(
                        f"Restoring the sweep in {self._storage} would overwrite "
                        f"{self._directory / name}. Move the directory away, or pass another --out."
                    )
        if self._validate and self._validated_save_id != archive.save_id:
            with TemporaryDirectory(prefix="trident-") as directory:
                for name in archive.records.keys() & _VALIDATED_RECORDS:
                    Path(directory, name).write_bytes(archive.records[name])
                self._validate(Path(directory))
            self._validated_save_id = archive.save_id
        return archive

    def resume(self) -> None:
        """Restore the directory from the storage, unless it already contains the sweep."""
        if (archive := self.load_archive()) is None:
            # The sweep may have started without --storage, with checkpoints on the local disk.
            checkpoints = self._directory / "checkpoints"
            for key in DirectoryStorage(str(checkpoints)).list_keys():
                self._storage.upload_file(f"checkpoints/{key}", checkpoints / key)
            return
        self._save_ids, self._stored_records = [archive.save_id], archive.records
        self._stored_artifacts = dict.fromkeys(archive.artifact_names)
        if not self._has_local_sweep():
            self._restore_directory()

    def commit_restore(self) -> None:
        self._is_unmodified_restore = False

    def undo_restore(self) -> None:
        """Delete the restored files, if the launch was rejected before it changed any record."""
        if not self._is_unmodified_restore or self._reader.read_snapshot() != self._stored_records:
            return
        for name in ["sweep.json", *self._stored_records, *self._stored_artifacts, BACKUP_MARKER]:
            (self._directory / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # not empty
                    (self._directory / parent).rmdir()

    def discard_file(self, key: str) -> None:
        """Delete `key` after the next save, because the stored records may still refer to it."""
        self._discarded_keys.append(key)

    def save(self) -> None:
        """Upload the changed artifacts and records, and then delete the obsolete keys."""
        discarded_keys = list(self._discarded_keys)  # later ones may be needed by this snapshot
        records = self._reader.read_snapshot()
        artifacts = _scan_directory(self._directory, records=False)
        records_changed = records != self._stored_records
        if records_changed:
            self._is_unmodified_restore = False
        if "sweep.json" not in records or self._is_unmodified_restore or not self.lease.is_held():
            return
        for name, _ in artifacts.items() - self._stored_artifacts.items():
            self._storage.upload_file(name, self._directory / name)
        if records_changed or artifacts.keys() != self._stored_artifacts.keys():
            self._upload_archive(records, sorted(artifacts))
        for key in [*discarded_keys, *self._stored_artifacts.keys() - artifacts.keys()]:
            self._storage.remove(key)
        del self._discarded_keys[: len(discarded_keys)]
        self._stored_records, self._stored_artifacts = records, dict(artifacts)

    def _has_local_sweep(self) -> bool:
        return is_regular_file(self._directory / "sweep.json")

    def _write_marker(self) -> None:
        write_versioned_json(self._directory / BACKUP_MARKER, {"saves": self._save_ids}, FORMAT)

    def _upload_archive(self, records: dict[str, bytes], artifact_names: list[str]) -> None:
        # A new id makes every other copy of the directory outdated, so only new records get one.
        reuse_id = records == self._stored_records and len(self._save_ids) == 1
        save_id = self._save_ids[0] if reuse_id else uuid.uuid4().hex
        # Write the marker first, with the earlier ids too. Then it lists the stored archive's id
        # whether or not the process is killed before the upload completes.
        self._save_ids.append(save_id)
        self._write_marker()
        manifest = {"format": FORMAT, "id": save_id, "files": artifact_names}
        with (
            self._storage.open_write_path(ARCHIVE_KEY) as path,
            ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as zip_file,
        ):
            zip_file.writestr(MANIFEST_NAME, json.dumps(manifest))
            for name, content in records.items():
                zip_file.writestr(name, content)
        self._save_ids = [save_id]

    def _parse_archive(self, content: bytes) -> _Archive:
        location = f"{self._storage}/{ARCHIVE_KEY}"
        try:
            with ZipFile(io.BytesIO(content)) as zip_file:
                records = {name: zip_file.read(name) for name in zip_file.namelist()}
            manifest = json.loads(records.pop(MANIFEST_NAME))
            check_format(Path(ARCHIVE_KEY), manifest["format"], FORMAT)
            archive = _Archive(manifest["id"], records, manifest["files"])
        except (BadZipFile, zlib.error, KeyError, json.JSONDecodeError) as error:
            raise InputError(
                f"{location} is corrupt ({error}). Delete it, and run the command on the machine "
                "that has the sweep directory."
            ) from None
        for name in archive.file_names:
            if not (self._directory / name).resolve().is_relative_to(self._directory.resolve()):
                raise InputError(f"{location} lists {name}, which is outside the sweep directory.")
        return archive

    def _restore_directory(self) -> None:
        logger.warning("Restoring %s from %s.", self._directory, self._storage)
        self._write_marker()
        for name in self._stored_artifacts:
            self._storage.download_file(name, self._directory / name)
        for name, signature in _scan_directory(self._directory, records=False).items():
            if name in self._stored_artifacts:
                self._stored_artifacts[name] = signature
        self._is_unmodified_restore = True
        # Write sweep.json last, so that an interrupted restore starts again.
        for name in sorted(self._stored_records, key=lambda name: name == "sweep.json"):
            with write_atomically(self._directory / name) as temporary_path:
                temporary_path.write_bytes(self._stored_records[name])


@contextmanager
def run_backup(
    directory: Path, storage: Storage, validate: SweepValidator | None = None
) -> Iterator[Backup]:
    """Restore `directory` from `storage` if needed, and save it periodically and on exit.

    A failed save is logged and retried, so that training continues during a storage outage.
    """
    backup = Backup(directory, storage, Lease(storage, directory), validate)
    backup.load_archive()  # before the lease, so that a rejected launch cannot disturb the holder
    save = log_errors(backup.save, f"The backup in {storage} is behind {directory}")
    with hold_lease(backup.lease):
        backup.resume()
        try:
            with run_periodically(save, SAVE_SECONDS):
                yield backup
            backup.commit_restore()
        except InputError:
            backup.undo_restore()
            raise
        finally:
            save()


def _scan_directory(directory: Path, *, records: bool) -> dict[str, FileSignature]:
    """Return the signatures of the records in `directory`, or else of its artifacts, by name."""
    keys = DirectoryStorage(str(directory)).list_keys()
    names = [REPORT_MANIFEST, *(key for key in keys if not _matches_any(key, _EXCLUDED_PATTERNS))]
    names_by_path = {
        directory / name: name for name in names if _matches_any(name, _RECORD_PATTERNS) == records
    }
    signatures = read_file_signatures(names_by_path)
    return {names_by_path[path]: signature for path, signature in signatures.items()}


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
