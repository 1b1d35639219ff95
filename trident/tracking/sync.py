"""Read the changes in a sweep directory, and send MLflow what it lacks."""

import getpass
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from trident.errors import InputError
from trident.files import FileSignature, read_file_signatures
from trident.records import RunRecord, list_run_paths, read_run, read_sweep
from trident.reporting.report import REPORT_FILE, read_described_sweep, write_report
from trident.reporting.summary import (
    describe_sensitivity,
    describe_sweep,
    find_unranked_runs,
    format_loading_snippet,
    list_notes,
)
from trident.reporting.tables import build_result_tables
from trident.results.comparisons import get_table_runs
from trident.tracking.entries import (
    KEY_TAG,
    PARENT_KEY,
    STATUSES,
    SWEEP_TAG,
    VERSION_TAG,
    RunEntry,
    build_parent_entry,
    build_row_entries,
    build_run_entry,
    get_epoch_metrics,
    get_model_params,
)
from trident.tracking.location import (
    DATABASE_FILE,
    Location,
    format_latest_model_uri,
    format_sqlite_uri,
    strip_credentials,
    write_location,
)
from trident.tracking.store import ArtifactSync, open_experiment
from trident.tracking.views import (
    build_artifact_links,
    build_links,
    build_paragraphs,
    build_view_tags,
    build_views,
    merge_description,
    select_key_columns,
)

_MAX_BATCH_SIZE = 1000  # the client splits a larger batch into several requests
_COLOR_TAG = "mlflow.trident.colour"
# Table rows that release 0.2 labelled differently. Their runs are reused, to keep users' notes.
_RENAMED_KEYS = {
    "results: Blend": "results: Ensemble",
    "results: TRIDENT, recipe": "results: TRIDENT, defaults",
    "results: TRIDENT, paper's settings": "results: TRIDENT, paper config",
}


class RunSync:
    """Updates one MLflow run by sending only what it lacks."""

    def __init__(self, client: MlflowClient, run: Run) -> None:
        self.id = run.info.run_id
        self._client, self._status = client, run.info.status
        self._params, self._tags = dict(run.data.params), dict(run.data.tags)
        self._metrics = dict(run.data.metrics)
        self._steps: dict[str, set[int]] = {}

    def matches_entry(self, entry: RunEntry) -> bool:
        """Return False if the run was retrained under its name: logged values cannot be changed."""
        version = entry.tags.get(VERSION_TAG)
        has_same_settings = not self._params or entry.settings.items() <= self._params.items()
        return has_same_settings and self._tags.get(VERSION_TAG, version) == version

    def update_run(self, entry: RunEntry) -> None:
        expected_tags = entry.tags | {KEY_TAG: entry.key, "state": entry.state}
        expected_tags |= self._get_appearance_updates(entry)
        tags = {k: text for k, text in expected_tags.items() if text != self._tags.get(k, "")}
        params = {name: text for name, text in entry.params.items() if name not in self._params}
        metrics = {name: v for name, v in entry.metrics.items() if v != self._metrics.get(name)}
        for name in entry.cleared_metrics:  # MLflow cannot delete a metric
            if not math.isnan(self._metrics.get(name, math.nan)):
                metrics[name] = math.nan
        # A finished run's `epochs` tag is written after its metrics, so it implies that they exist.
        has_all_epochs = expected_tags.get("epochs") and "epochs" not in tags
        points = [] if has_all_epochs else self._find_missing_points(entry)
        points += [
            Metric(name, value, _to_milliseconds(None), 0) for name, value in metrics.items()
        ]

        new_params = [Param(name, text) for name, text in params.items()]
        new_tags = [RunTag(name, text) for name, text in tags.items() if text]
        if len(points) + len(new_params) + len(new_tags) > _MAX_BATCH_SIZE:
            self._client.log_batch(self.id, points, new_params, synchronous=True)
            points, new_params = [], []
        if points or new_params or new_tags:  # within a request, MLflow stores the tags last
            self._client.log_batch(self.id, points, new_params, new_tags, synchronous=True)
        for name in (name for name, text in tags.items() if not text):
            self._client.delete_tag(self.id, name)
        self._set_status(STATUSES[entry.state], entry.ended_at)
        self._params |= params
        self._tags |= tags
        self._metrics |= metrics

    def _get_appearance_updates(self, entry: RunEntry) -> dict[str, str]:
        """Return the new name and color tags, except any that a user has changed."""
        old_marks, old_color = self._tags.get("marks", ""), self._tags.get(_COLOR_TAG, "")
        old_key = self._tags.get(KEY_TAG, "")
        old_name = old_key.partition(": ")[2] if old_key in _RENAMED_KEYS else entry.name
        old_tags = _build_appearance_tags(old_name, old_marks, old_color)
        new_tags = _build_appearance_tags(entry.name, entry.marks, entry.color)
        if old_tags == new_tags:
            return {}
        self._tags = dict(self._client.get_run(self.id).data.tags)
        return {k: v for k, v in new_tags.items() if self._tags.get(k, "") in (old_tags[k], v)}

    def _find_missing_points(self, entry: RunEntry) -> list[Metric]:
        """Compare by step alone, because an epoch repeated after a crash has a new timestamp."""
        points = []
        for epoch in entry.history:
            timestamp = _to_milliseconds(epoch.ended_at)
            for name, value in get_epoch_metrics(epoch).items():
                if epoch.epoch not in (steps := self._get_logged_steps(name)):
                    points.append(Metric(name, value, timestamp, epoch.epoch))
                    steps.add(epoch.epoch)
        return points

    def _get_logged_steps(self, name: str) -> set[int]:
        if name not in self._steps:
            points = self._client.get_metric_history(self.id, name) if name in self._metrics else []
            self._steps[name] = {point.step for point in points}
        return self._steps[name]

    def _set_status(self, status: str, ended_at: float | None) -> None:
        if status == self._status:
            return
        if status in ("SCHEDULED", "RUNNING"):
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status, _to_milliseconds(ended_at))
        self._status = status


class SweepSync:
    """Syncs one sweep. It loads its state from MLflow, so it can be killed at any time."""

    def __init__(self, directory: Path, tracking_uri: str | None) -> None:
        sweep = read_sweep(directory)
        self._directory, self._sweep_id = directory, sweep.id
        uri = tracking_uri or sweep.tracking_uri
        self._client, self._experiment_id = open_experiment(directory, uri, sweep.dataset_name)
        self._uri = strip_credentials(uri) if uri else None
        self._runs: dict[str, RunSync] = {}
        for run in list(self._iter_logged_runs()):
            key = _get_run_key(run)
            if key in self._runs:  # a duplicate, created by a request that had timed out
                self._client.delete_run(run.info.run_id)
            elif key:
                self._runs[key] = RunSync(self._client, run)
        self._records: dict[Path, tuple[FileSignature, RunRecord]] = {}
        self._view_tags: dict[str, str] = {}
        self._paragraphs: list[str] = []
        self._location: Location | None = None
        self._artifacts: ArtifactSync | None = None

    def push_changes(self, running: bool) -> str | None:
        """Make one pass. Returns an error message if a run record is corrupt."""
        directory, sweep = self._directory, read_described_sweep(self._directory)
        runs, read_errors = self._read_runs()
        tables = build_result_tables(sweep, runs)
        parent_entry = build_parent_entry(directory.name, sweep, runs, running)
        parent = self._get_or_create_run(parent_entry)
        if self._artifacts is None:
            self._artifacts = ArtifactSync(self._client, self._client.get_run(parent.id), directory)
        winners = get_table_runs({"": sweep.confirmation.get(sweep.winner or "", [])}, runs)
        model_params = get_model_params(sweep, winners[0].backbone if winners else "")
        model_uri = self._artifacts.upload_model(sweep, model_params)
        latest_uri = format_latest_model_uri(parent.id)
        location = Location(self._experiment_id, parent.id, model_uri or latest_uri, self._uri)
        views = build_views(sweep, runs, tables)
        self._save_views(build_view_tags(location, directory.name, sweep, views))
        if location != self._location:
            write_location(directory, location)
            self._location = location

        outdated = set[str]().union(*find_unranked_runs(sweep, runs))
        children = [build_run_entry(sweep, r, running, r.name in outdated) for r in runs.values()]
        children += [entry for table in tables for entry in build_row_entries(sweep, table)]
        self._sync_children(parent.id, children, preserved_keys=read_errors)
        if model_uri and not running and not read_errors:
            _add_model_to_report(directory, (model_uri, latest_uri))
        self._artifacts.upload_files(sweep)

        tracking_uri = self._uri or format_sqlite_uri(directory / DATABASE_FILE)
        paragraphs = build_paragraphs(
            describe_sweep(sweep, runs, running)
            + [s for family in sweep.searches for s in describe_sensitivity(sweep, runs, family)]
            + list_notes(sweep, runs),
            format_loading_snippet(tracking_uri, model_uri) if model_uri else [],
            build_artifact_links(directory, location, sweep) + build_links(location, views),
            [select_key_columns(table, sweep.metric) for table in tables],
        )
        self._update_description(parent.id, paragraphs)
        parent.update_run(parent_entry)
        return next(iter(read_errors.values()), None)

    def _iter_logged_runs(self) -> Iterator[Run]:
        query, token = f"tags.{SWEEP_TAG} = '{self._sweep_id}'", None
        while True:
            page = self._client.search_runs([self._experiment_id], query, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _read_runs(self) -> tuple[dict[str, RunRecord], dict[str, str]]:
        """Return the valid records and an error message for each corrupt one, by run name."""
        cached, self._records, errors = self._records, {}, {}
        for path, signature in read_file_signatures(list_run_paths(self._directory)).items():
            try:
                is_cached = path in cached and cached[path][0] == signature
                self._records[path] = cached[path] if is_cached else (signature, read_run(path))
            except InputError:
                errors[path.stem] = f"{path} is corrupt"
        return {run.name: run for _, run in self._records.values()}, errors

    def _get_or_create_run(self, entry: RunEntry, parent_id: str | None = None) -> RunSync:
        if entry.key in self._runs and not self._runs[entry.key].matches_entry(entry):
            self._client.delete_run(self._runs.pop(entry.key).id)
        if entry.key not in self._runs:
            # The identifying tags are written in the same transaction as the run.
            tags = entry.provenance | _build_appearance_tags(entry.name, entry.marks, entry.color)
            tags |= {SWEEP_TAG: self._sweep_id, KEY_TAG: entry.key}
            tags |= {"mlflow.parentRunId": parent_id or ""}
            with suppress(KeyError, OSError):  # a container's user may have no name
                tags["mlflow.user"] = getpass.getuser()
            tags = {name: text for name, text in tags.items() if text}
            started_at = _to_milliseconds(entry.started_at)
            run = self._client.create_run(self._experiment_id, started_at, tags)
            self._runs[entry.key] = RunSync(self._client, run)
        return self._runs[entry.key]

    def _save_views(self, view_tags: dict[str, str]) -> None:
        for tag, view in view_tags.items() - self._view_tags.items():
            self._client.set_experiment_tag(self._experiment_id, tag, view)
            self._view_tags[tag] = view

    def _sync_children(
        self, parent_id: str, entries: list[RunEntry], preserved_keys: Iterable[str]
    ) -> None:
        """Update the child runs, and delete those in neither `entries` nor `preserved_keys`."""
        for entry in entries:
            # A run is created when it starts, so that its duration excludes the time in the queue.
            if entry.state != "WAITING" or entry.key in self._runs:
                self._get_or_create_run(entry, parent_id).update_run(entry)
        for key in self._runs.keys() - {PARENT_KEY, *preserved_keys, *(e.key for e in entries)}:
            self._client.delete_run(self._runs.pop(key).id)

    def _update_description(self, run_id: str, paragraphs: list[str]) -> None:
        if paragraphs != self._paragraphs:
            old_tags = self._client.get_run(run_id).data.tags  # reloaded, to keep new user notes
            new_tags = merge_description(old_tags, paragraphs)
            if changed := [RunTag(*tag) for tag in new_tags.items() - old_tags.items()]:
                self._client.log_batch(run_id, tags=changed, synchronous=True)
            self._paragraphs = paragraphs


def _add_model_to_report(directory: Path, model_uris: Iterable[str]) -> None:
    """Rewrite the report if it was written before the winner had any of `model_uris`."""
    page = directory / REPORT_FILE
    if page.is_file() and not any(uri.encode() in page.read_bytes() for uri in model_uris):
        write_report(directory)


def _build_appearance_tags(name: str, marks: str, color: str) -> dict[str, str]:
    """Return the two tags that the UI shows and users may edit, and our record of their values."""
    run_name = f"{name} ({marks})" if marks else name
    return {"mlflow.runName": run_name, "mlflow.runColor": color, "marks": marks, _COLOR_TAG: color}


def _get_run_key(run: Run) -> str:
    """Release 0.1 used the tag `sweep_run`, with a digest after a child's name."""
    tags = run.data.tags
    key: str = tags.get(KEY_TAG) or tags.get("sweep_run", "").rsplit("-", 1)[0]
    return _RENAMED_KEYS.get(key, key)


def _to_milliseconds(unix_time: float | None) -> int:
    """Return `unix_time`, or the current time if it is None, in milliseconds."""
    return int(1000 * (unix_time or time.time()))
