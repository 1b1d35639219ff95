"""The tracking store: opening a server or a database, and uploading artifacts and models to it."""

import hashlib
import shutil
import sqlite3
from contextlib import chdir, closing
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import sqlalchemy
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Run
from mlflow.models import Model
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from trident.files import FileSignature, get_cache_directory, read_file_signatures, write_atomically
from trident.records import SweepRecord
from trident.reporting.report import REPORT_FILE, read_manifest
from trident.tracking.entries import SWEEP_TAG
from trident.tracking.location import (
    ARTIFACT_DIRECTORY,
    DATABASE_FILE,
    EMBEDDED_URI,
    MODEL_NAME,
    SQLITE_PREFIX,
    format_latest_model_uri,
    is_database_uri,
)
from trident.tracking.pyfunc import save_pyfunc

EXPERIMENT_PREFIX = "trident/"
_WINNER_CONFIG = "winner.yaml"
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


def open_experiment(
    directory: Path, uri: str | None, dataset_name: str
) -> tuple[MlflowClient, str]:
    """Return a client and the id of the dataset's experiment, which is created if necessary."""
    artifact_uri = None
    if uri is None:
        artifact_uri = (directory / ARTIFACT_DIRECTORY).as_uri()
        _prepare_database(directory / DATABASE_FILE, artifact_uri)
    elif is_database_uri(uri):
        _check_connection(uri)
    with chdir(Path.cwd() if uri else directory):
        client = MlflowClient(uri or EMBEDDED_URI)

    for attempt in count(1):  # a deleted experiment still reserves its name
        name = EXPERIMENT_PREFIX + dataset_name + (f" ({attempt})" if attempt > 1 else "")
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage == "active":
            break
    if experiment:
        return client, experiment.experiment_id
    tags = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens its GenAI pages
    return client, client.create_experiment(name, artifact_uri, tags)


def get_empty_database() -> Path:
    """Return a cached empty database. MLflow takes seconds to create one, and not atomically."""
    path = get_cache_directory() / "mlflow" / f"empty-{mlflow.__version__}.db"
    if not path.is_file():
        with TemporaryDirectory() as scratch, chdir(scratch), write_atomically(path) as partial:
            MlflowClient("sqlite:///empty.db").search_experiments()
            shutil.copyfile("empty.db", partial)
    return path


def _check_connection(uri: str) -> None:
    """Raise at once if the database is unreachable, which MLflow would retry for minutes."""
    if uri.startswith(SQLITE_PREFIX):
        Path(sqlalchemy.make_url(uri).database or "").parent.mkdir(parents=True, exist_ok=True)
    sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()


def _prepare_database(path: Path, artifact_uri: str) -> None:
    """Create or rebuild the database at `path`, and point its artifact paths at `artifact_uri`."""
    if path.is_file() and not _is_valid_database(path):  # such as a backup made during a write
        backups = (path.with_name(f"{path.name}.damaged{n or ''}") for n in count())
        path.rename(next(backup for backup in backups if not backup.exists()))
    if not path.is_file():
        with write_atomically(path) as partial:
            shutil.copyfile(get_empty_database(), partial)
    # MLflow stores absolute paths, and has no API to update them after a directory is moved.
    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        old_locations = database.execute(
            "SELECT DISTINCT artifact_location FROM experiments "
            "WHERE name LIKE ? AND artifact_location LIKE ? AND artifact_location != ?",
            (f"{EXPERIMENT_PREFIX}%", f"file:%/{ARTIFACT_DIRECTORY}", artifact_uri),
        )
        for (old_uri,), (table, column) in product(old_locations.fetchall(), _PATH_COLUMNS):
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column} || '/', :old || '/') = 1",
                {"old": old_uri, "new": artifact_uri},
            )


def _is_valid_database(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path, timeout=30)) as database:
            status = database.execute("PRAGMA quick_check").fetchone()[0]
    except sqlite3.OperationalError:
        raise  # the file is locked or unreadable, which does not imply that it is corrupt
    except sqlite3.DatabaseError:
        return False
    return status == "ok" and path.stat().st_size > 0


class ArtifactSync:
    """Uploads the parent run's files, and the winner as a logged model, when they change."""

    def __init__(self, client: MlflowClient, run: Run, directory: Path) -> None:
        self._client, self._run, self._directory = client, run.info, directory
        # MlflowClient has no method that deletes an artifact.
        self._repository = get_artifact_repository(run.info.artifact_uri, client.tracking_uri)
        self._signatures: dict[str, dict[Path, FileSignature]] = {}
        self._digests = {
            artifact.path: run.data.tags.get(_format_digest_tag(artifact.path))
            for artifact in self._repository.list_artifacts()
        }
        self._model_uri = format_latest_model_uri(run.info.run_id)

    def upload_files(self, sweep: SweepRecord) -> None:
        """Upload the generated files. Figures and tables that the user added are never sent."""
        names = [*read_manifest(self._directory), *([_WINNER_CONFIG] if sweep.winner else [])]
        generated = {self._directory / name for name in names}
        for name in (REPORT_FILE, "figures", "tables", _WINNER_CONFIG):
            signatures = {p: s for p, s in self._read_signatures(name).items() if p in generated}
            if signatures != self._signatures.get(name, {}):
                digest = _hash_files(list(signatures))
                if digest != self._digests.get(name):
                    self._replace_artifact(self._directory / name, list(signatures))
                    tag = _format_digest_tag(name)
                    self._client.set_tag(self._run.run_id, tag, digest, synchronous=True)
                self._signatures[name], self._digests[name] = signatures, digest

    def upload_model(self, sweep: SweepRecord, params: dict[str, str]) -> str | None:
        """Log the winner and return its URI. Earlier winners stay, as they may be registered."""
        if not (signatures := self._read_signatures(MODEL_NAME) if sweep.winner else {}):
            return None
        if signatures != self._signatures.get(MODEL_NAME):
            digest = _hash_files(list(signatures))
            tags = {SWEEP_TAG: sweep.id, _format_digest_tag(MODEL_NAME): digest}
            model = self._find_latest_model(sweep)
            if model is None or not tags.items() <= model.tags.items():
                params = params | {"winner": str(sweep.winner)}
                model = self._client.create_logged_model(
                    self._run.experiment_id, MODEL_NAME, self._run.run_id, tags, params
                )
            if model.status != LoggedModelStatus.READY:
                self._upload_model_files(model, sweep)
            self._signatures[MODEL_NAME], self._model_uri = signatures, model.model_uri
        return self._model_uri

    def _read_signatures(self, name: str) -> dict[Path, FileSignature]:
        path = self._directory / name
        return read_file_signatures(sorted(path.glob("[!.]*")) if path.is_dir() else [path])

    def _replace_artifact(self, path: Path, files: list[Path]) -> None:
        """Make the artifact for `path`, a file or a directory, consist of exactly `files`."""
        for file in files:
            self._repository.log_artifact(str(file), None if file == path else path.name)
        for artifact in self._repository.list_artifacts(path.name) if path.is_dir() else []:
            if self._directory / artifact.path not in files:
                self._repository.delete_artifacts(artifact.path)

    def _find_latest_model(self, sweep: SweepRecord) -> LoggedModel | None:
        query = f"tags.{SWEEP_TAG} = '{sweep.id}'"
        newest_first = self._client.search_logged_models([self._run.experiment_id], query)
        return next((m for m in newest_first if m.source_run_id == self._run.run_id), None)

    def _upload_model_files(self, model: LoggedModel, sweep: SweepRecord) -> None:
        run_id, model_id = self._run.run_id, model.model_id
        with TemporaryDirectory() as scratch:
            identity = Model(run_id=run_id, model_id=model_id)
            save_pyfunc(self._directory / MODEL_NAME, Path(scratch), identity)
            self._client.log_model_artifacts(model_id, scratch)
            if MODEL_NAME in self._digests:  # release 0.1 stored the model as a run artifact
                self._repository.log_artifacts(scratch, MODEL_NAME)
        outputs = self._client.get_run(run_id).outputs
        if not outputs or model_id not in [output.model_id for output in outputs.model_outputs]:
            self._client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
        self._client.finalize_logged_model(model_id, "READY")


def _format_digest_tag(name: str) -> str:
    return f"mlflow.trident.sha256.{name}"  # the UI hides tags that start with "mlflow."


def _hash_files(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(file.name.encode() + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
