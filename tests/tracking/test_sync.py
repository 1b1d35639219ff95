"""One sync pass to MLflow, against a real database."""

import itertools
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow.artifacts import download_artifacts
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from tests import factories
from tests.tracking.logged import assert_mirrored, create_client, get_logged_runs
from trident.errors import InputError
from trident.records import get_run_path, read_runs, read_sweep, write_run, write_sweep
from trident.reporting.report import write_report
from trident.reporting.table_formats import format_cell
from trident.reporting.tables import build_result_tables
from trident.tracking.location import read_location
from trident.tracking.sync import SweepSync
from trident.tracking.views import read_links

DESCRIPTION_TAG = "mlflow.note.content"
WRITES = (
    "create_run",
    "_log_params",
    "_log_metrics",
    "_set_tags",
    "update_run_info",
    "set_tag",
    "delete_tag",
)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a database that the user names keeps its files under here
    return tmp_path / "sweep"


@pytest.fixture
def writes(monkeypatch):
    """Calls `writes.callback(name)` after each of MLflow's write transactions."""

    def wrap_write(name, write):
        def call_write(*arguments, **options):
            result = write(*arguments, **options)
            wrap_write.callback(name)
            return result

        return call_write

    wrap_write.callback = lambda name: None
    for name in WRITES:
        monkeypatch.setattr(SqlAlchemyStore, name, wrap_write(name, getattr(SqlAlchemyStore, name)))
    return wrap_write


def test_finished_sweep_is_mirrored(directory, store):
    write_report(factories.write_finished_sweep(directory))
    (directory / "figures" / "private.png").write_text("the user's own")
    SweepSync(directory, store).push_changes(running=False)
    assert_mirrored(directory, store)
    parent, runs = get_logged_runs(directory, store)

    trial = runs["trial-002"].data
    expected_params = {"seed": "0", "top_k": "1", "candidates": "closed world", "image_size": "56"}
    assert trial.params.items() >= expected_params.items()
    assert trial.tags.items() >= {"data": "3f9a0c", "code": "0.1.0", "winner": "true"}.items()
    sections = {name.partition("/")[0] for name in trial.metrics}
    assert sections == {"loss", "val", "best_val", "best_epoch", "val AUC", "val HM"}
    assert "NaN" in runs["trial-005"].data.tags["error"]
    assert runs["no-faa-seed-101"].data.tags["variant"] == "no-faa"

    assert parent.info.status == "FINISHED"
    scores = {"test": 0.54, "paper_settings_test": 0.38, "linear_probe_test": 0.51}
    assert {name: parent.data.metrics[f"{name}/auc"] for name in scores} == pytest.approx(scores)
    assert re.search(r"no-faa +49.7 ± 1.5  +−4.3 ", parent.data.tags[DESCRIPTION_TAG])
    row = get_logged_runs(directory, store, rows=True)[1]["ablation: no-faa"].data
    assert (row.tags["AUC"], row.metrics["Δ AUC"]) == ("49.7 ± 1.5", -4.3)
    assert row.tags["test AUC"] == row.tags["AUC"]
    assert row.tags["Δ test AUC from the full model"].startswith("−4.3 [")
    names = [runs[f"trial-00{number}"].info.run_name for number in (0, 2, 3, 4)]
    assert names == ["trial-000 (paper)", "trial-002 (winner)", "trial-003", "trial-004 (pruned)"]
    list_artifacts = create_client(directory, store).list_artifacts
    assert len(list_artifacts(parent.info.run_id, "figures")) == 2 * 8
    assert "tables/ablation.tex" in {
        artifact.path for artifact in list_artifacts(parent.info.run_id, "tables")
    }


def test_kill_after_any_write_leaves_no_duplicates(directory, store, writes):
    class Killed(BaseException):
        pass

    for write_count in itertools.count():
        trial = factories.make_run("trial-000", epochs=2)
        factories.write_records(directory, factories.make_sweep(), [trial])
        counter = itertools.count()

        def raise_killed(name, counter=counter, write_count=write_count):
            if next(counter) == write_count:
                raise Killed

        writes.callback = raise_killed
        try:
            SweepSync(directory, store).push_changes(running=True)
            break
        except Killed:
            # The trial then repeated its epochs, which have new timestamps.
            repeated = [replace(epoch, ended_at=epoch.ended_at + 99) for epoch in trial.history]
            write_run(directory, replace(trial, history=repeated))
            SweepSync(directory, store).push_changes(running=False)
            assert_mirrored(directory, store)
    assert write_count > 8


def test_run_state_follows_stop_failure_and_retry(directory, store):
    trial = factories.make_run("trial-000")
    factories.write_records(directory, factories.make_sweep(), [])
    sync = SweepSync(directory, store)

    def sync_state(state, epochs, running=True, error=None):
        write_run(
            directory, replace(trial, state=state, history=trial.history[:epochs], error=error)
        )
        sync.push_changes(running)
        run = get_logged_runs(directory, store)[1].get("trial-000")
        return run and (run.info.status, run.data.tags["state"], run.data.tags.get("error"))

    assert sync_state("WAITING", 0) is None
    assert sync_state("RUNNING", 3) == ("RUNNING", "RUNNING", None)
    assert sync_state("RUNNING", 3, running=False) == ("KILLED", "INTERRUPTED", None)
    assert sync_state("WAITING", 1) == ("SCHEDULED", "WAITING", None)  # back at its checkpoint
    assert sync_state("FAIL", 2, error="no memory") == ("FAILED", "FAIL", "no memory")
    assert sync_state("FAIL", 4, error="no disk") == ("FAILED", "FAIL", "no disk")
    assert sync_state("COMPLETE", 6, running=False) == ("FINISHED", "COMPLETE", None)
    assert_mirrored(directory, store)


def test_unchanged_sweep_causes_no_writes(directory, store, writes):
    factories.write_records(directory, factories.make_sweep(), [factories.make_run("trial-000")])
    (directory / "report.html").write_text("<p>")
    sync, sent = SweepSync(directory, store), []
    sync.push_changes(running=False)
    writes.callback = sent.append
    sync.push_changes(running=False)
    SweepSync(directory, store).push_changes(running=False)
    assert sent == []


def test_removed_and_retrained_runs_are_deleted(directory, store):
    factories.write_records(
        directory,
        factories.make_sweep(),
        [factories.make_run("trial-000"), factories.make_run("trial-001")],
    )
    SweepSync(directory, store).push_changes(running=False)
    get_run_path(directory, "trial-000").unlink()
    write_run(directory, factories.make_run("trial-001", 0.3, lr=0.5))
    SweepSync(directory, store).push_changes(running=False)
    assert_mirrored(directory, store)
    assert get_logged_runs(directory, store)[1]["trial-001"].data.params["lr"] == "0.5"


def test_extension_removes_winner_and_its_tables(directory, store):
    sweep, runs = factories.make_finished_sweep({"importance": {}})
    first_seed = [run for run in runs if run.name.endswith("-101")]
    write_report(factories.write_records(directory, sweep, first_seed))
    sync = SweepSync(directory, store)
    sync.push_changes(running=False)
    sweep.searches["trident"].ablation = {}
    write_sweep(directory, replace(sweep, phase="search", winner=None))
    write_report(directory)
    sync.push_changes(running=True)

    parent, children = get_logged_runs(directory, store)
    assert parent.info.status == "RUNNING"
    assert not any("winner" in run.data.tags for run in (parent, *children.values()))
    tables = create_client(directory, store).list_artifacts(parent.info.run_id, "tables")
    assert {artifact.path.partition(".")[0] for artifact in tables} == {"tables/confirmation"}


def test_baseline_runs_appear_in_confirmation_view(directory, store):
    def make_baseline(name, family, history, **fields):
        fields |= {"family": family, "backbone": "org/b", "device": "cpu", "history": history}
        return replace(factories.make_run(name, stage="screen"), settings={"seed": 0}, **fields)

    closed_form = replace(factories.make_epoch(1, 0.5), losses={})
    runs = [
        make_baseline("gaussian-b", "gaussian", [closed_form], best_epoch=1),
        make_baseline("prototypes-b", "prototypes", [replace(closed_form, epoch=0)], best_epoch=0),
        replace(make_baseline("blend", "blend", [], best_epoch=None), stage="blend"),
        replace(make_baseline("split-1", "gaussian", [closed_form]), stage="splits", split=1),
    ]
    groups = {run.name: [run.name] for run in runs[:2]}
    sweep = factories.make_sweep(
        {"trial_count": 0}, screen=groups, confirmation=groups | {"blend": ["blend"]}
    )
    SweepSync(factories.write_records(directory, sweep, runs), store).push_changes(running=False)
    assert_mirrored(directory, store)

    parent, logged = get_logged_runs(directory, store)
    assert parent.info.run_name == "sweep sweep"
    logged_data = logged["split-1"].data
    assert (
        logged_data.params.items()
        >= {"family": "gaussian", "backbone": "org/b", "split": "1"}.items()
    )
    assert logged_data.tags["device"] == "cpu"
    assert logged["prototypes-b"].data.metrics["best_epoch"] == 0
    names = search_view(create_client(directory, store), parent, "confirmation-runs")
    assert names == {"gaussian-b", "prototypes-b", "blend"}


def search_view(client, parent, key):
    """Return the names of the runs in the saved view `key`."""
    experiment = client.get_experiment(parent.info.experiment_id)
    view = experiment.tags[f"mlflow.sharedViewState.{parent.info.run_id}-{key}"]
    query = json.loads(json.loads(view)["state"])["searchFilter"]
    return {run.info.run_name for run in client.search_runs([experiment.experiment_id], query)}


def assert_families_are_separate(directory, store):
    client, (parent, runs) = create_client(directory, store), get_logged_runs(directory, store)
    description = parent.data.tags[DESCRIPTION_TAG].split("\n\n")
    assert description[2].startswith(r"After 4 trials of My\*Net and 6 trials of TRIDENT")
    assert "### Results, on test" in description
    assert parent.data.tags["searched_families"] == "trident compcos"
    assert parent.data.tags["compcos_verdict"] == "better"
    assert (
        parent.data.metrics["compcos_best_test/auc"] > parent.data.metrics["trident_best_test/auc"]
    )

    assert len(search_view(client, parent, "search")) == 6
    plugin_trials = {"compcos-trial-000 (recipe)", *(f"compcos-trial-00{n}" for n in (1, 2, 3))}
    assert search_view(client, parent, "compcos-search") == plugin_trials
    assert search_view(client, parent, "compcos-ablation") == {"full", "no-mlp"}
    assert len(search_view(client, parent, "ablation-runs")) == 9
    assert len(search_view(client, parent, "compcos-ablation-runs")) == 6
    trial = runs["compcos-trial-001"].data
    assert (trial.tags["widths"], trial.tags["state"]) == ("[64, 64]", "COMPLETE")
    names = {link.name for link in read_links(directory)}
    assert names == {"results", "confirmation", "other splits", "screen", "all runs", "summary"} | {
        prefix + name for prefix in ("", "compcos-") for name in ("trials", "curves", "ablation")
    }


def test_run_and_model_name_only_their_own_backbone(directory, store):
    backbone_ids = [f"{factories.SIGLIP}@a1, 64 px", f"{factories.DINO}@b2, 70 px, crop"]
    sweep = factories.make_sweep(
        sources={"backbone": f"{factories.SIGLIP}, {factories.DINO}", "image_size": 64},
        provenance={"backbone": "; ".join(backbone_ids)},
        confirmation={"trial-000": ["trial-000"]},
        winner="trial-000",
    )
    factories.write_records(directory, sweep, [factories.make_run("trial-000", epochs=1)])
    (directory / "model").mkdir()
    (directory / "model" / "model.json").write_text("{}")
    SweepSync(directory, store).push_changes(running=False)
    (parent, runs), client = get_logged_runs(directory, store), create_client(directory, store)
    model = client.get_logged_model(read_location(directory).model_uri.removeprefix("models:/"))
    for params in (runs["trial-000"].data.params, model.params):
        assert (params["backbone"], params["image_size"]) == (factories.DINO, "70")
    assert runs["trial-000"].data.tags["backbone"] == backbone_ids[1]
    assert parent.data.params["image_size"] == "64, 70"


def test_outdated_trial_is_unranked_and_replaced_when_retrained(directory, store):
    old_trial = replace(factories.make_run("trial-001", 0.9, epochs=2), training_version=1)
    trials = [factories.make_run("trial-002", epochs=2), old_trial]
    sync = SweepSync(factories.write_records(directory, factories.make_sweep(), trials), store)
    sync.push_changes(running=False)
    parent, runs = get_logged_runs(directory, store)
    assert runs["trial-001"].info.run_name == "trial-001 (outdated)"
    assert search_view(create_client(directory, store), parent, "search") == {"trial-002"}
    write_run(directory, factories.make_run("trial-001", 0.3, epochs=2))
    sync.push_changes(running=False)
    assert_mirrored(directory, store)


def test_each_table_row_is_a_run(directory, store):
    sync = SweepSync(factories.write_compared_sweep(directory, plugin_label="My*Net"), store)
    sync.push_changes(running=False)
    sweep, rows = read_sweep(directory), get_logged_runs(directory, store, rows=True)[1]
    tables = build_result_tables(sweep, read_runs(directory))
    assert len(tables) == 6 and len(rows) == sum(len(table.rows) for table in tables)
    for table in tables:
        logged_data = [
            run.data.tags for run in rows.values() if run.data.tags["table"] == table.name
        ]
        logged_data.sort(key=lambda tags: tags["position"])
        for tags, cells in zip(logged_data, table.rows, strict=True):
            assert [tags.get(t, "") for t in table.header[1:]] == list(map(format_cell, cells[1:]))
    assert rows["results: Text prototypes"].info.run_name == "Text prototypes (winner)"
    assert_families_are_separate(directory, store)

    write_sweep(directory, replace(sweep, winner="blend"))
    sync.push_changes(running=False)
    assert rows["results: Ensemble"].data.metrics["Δ AUC"] < 0
    assert math.isnan(
        get_logged_runs(directory, store, True)[1]["results: Ensemble"].data.metrics["Δ AUC"]
    )


def test_user_edits_survive_later_syncs(directory, store):
    trials = [factories.make_run("trial-001", 0.4), factories.make_run("trial-002", 0.5)]
    sync = SweepSync(factories.write_records(directory, factories.make_sweep(), trials), store)
    sync.push_changes(running=True)
    client, (parent, runs) = create_client(directory, store), get_logged_runs(directory, store)
    client.set_tag(
        parent.info.run_id, DESCRIPTION_TAG, parent.data.tags[DESCRIPTION_TAG] + "\n\nAsk Ada."
    )
    client.update_run(runs["trial-001"].info.run_id, name="Ada's pick")
    client.set_tag(runs["trial-002"].info.run_id, "mlflow.runColor", "#123456")

    write_run(directory, replace(trials[0], state="PRUNED"))
    write_sweep(directory, replace(read_sweep(directory), winner="trial-002"))
    sync.push_changes(running=False)
    SweepSync(directory, store).push_changes(running=False)
    parent, runs = get_logged_runs(directory, store)
    assert parent.data.tags[DESCRIPTION_TAG].startswith("Ask Ada.\n\n")
    assert "still running" not in parent.data.tags[DESCRIPTION_TAG]
    assert runs["trial-001"].info.run_name == "Ada's pick"
    assert runs["trial-002"].info.run_name == "trial-002 (winner)"
    assert runs["trial-002"].data.tags["mlflow.runColor"] == "#123456"


def test_release_1_runs_are_reused(directory, store):
    sweep = factories.make_sweep()
    factories.write_records(directory, sweep, [factories.make_run("trial-000")])
    client = create_client(directory, store)
    experiment, sweep_tags = client.create_experiment("trident/shoes"), {"sweep_id": sweep.id}
    tags = sweep_tags | {
        "sweep_run": "sweep",
        DESCRIPTION_TAG: "There is no winner yet.\n\nAsk Ada.",
    }
    parent = client.create_run(experiment, None, tags, "sweep sweep").info.run_id
    tags = sweep_tags | {
        "sweep_run": "trial-000-0badcafe",
        "mlflow.parentRunId": parent,
        DESCRIPTION_TAG: "Slow.",
    }
    child = client.create_run(experiment, None, tags, "trial-000").info.run_id
    stored = {"format": 1, "experiment_id": experiment, "run_id": parent}
    (directory / "mlflow.json").write_text(json.dumps(stored, indent=1))
    assert read_location(directory).model_uri == f"runs:/{parent}/model"

    SweepSync(directory, store).push_changes(running=False)
    assert_mirrored(directory, store)
    logged_parent, runs = get_logged_runs(directory, store)
    assert (logged_parent.info.run_id, runs["trial-000"].info.run_id) == (parent, child)
    assert runs["trial-000"].data.tags[DESCRIPTION_TAG] == "Slow."
    assert logged_parent.data.tags[DESCRIPTION_TAG].startswith("Ask Ada.\n\n")


def test_corrupt_record_is_reported_and_its_run_kept(directory, store):
    factories.write_records(directory, factories.make_sweep(), [factories.make_run("trial-000")])
    SweepSync(directory, store).push_changes(running=False)
    (directory / "runs" / "._trial-000.json").write_bytes(b"\0\5\x16\7\xff")
    write_run(directory, factories.make_run("trial-001"))
    for content in ('{"format": 2, "na', '{"format": 2}'):
        get_run_path(directory, "trial-000").write_text(content)
        assert "runs/trial-000.json is corrupt" in SweepSync(directory, store).push_changes(
            running=False
        )
        assert get_logged_runs(directory, store)[1].keys() == {"trial-000", "trial-001"}


def test_user_files_with_reserved_names_are_preserved(directory):
    factories.write_records(directory, factories.make_sweep(), [])
    user_content = {
        "mlflow.json": '{"host": "x"}',
        "mlflow.db": "notes" * 50,
        "mlflow.db.damaged": "old",
    }
    for name, text in user_content.items():
        (directory / name).write_text(text)
    with pytest.raises(InputError, match=r"mlflow\.json was not written by"):
        SweepSync(directory, None).push_changes(running=False)
    contents = {path.read_bytes() for path in directory.glob("mlflow.*")}
    assert contents > {text.encode() for text in user_content.values()}

    (directory / "mlflow.json").write_text('{\n "format": 2,\n "exp')  # generated, but truncated
    SweepSync(directory, None).push_changes(running=False)
    assert read_location(directory).run_id == get_logged_runs(directory)[0].info.run_id


def test_each_winner_is_logged_once(directory, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    (factories.write_records(directory, factories.make_sweep(winner="paper"), []) / "model").mkdir()
    uris = []
    for weights in ("first", "first", "second"):
        shutil.rmtree(directory / "model")
        (directory / "model").mkdir()
        (directory / "model" / "model.json").write_text("{}")
        (directory / "model" / "weights").write_text(weights)
        SweepSync(directory, store).push_changes(running=False)
        uris.append((location := read_location(directory)).model_uri)
    assert uris[0] == uris[1] != uris[2]
    assert uris[2] in get_logged_runs(directory, store)[0].data.tags[DESCRIPTION_TAG]
    for uri, weights in {uris[0]: "first", f"runs:/{location.run_id}/model": "second"}.items():
        assert Path(download_artifacts(uri), "data/model/weights").read_text() == weights


def test_sweeps_share_experiment_and_survive_its_deletion(directory, store):
    first, second = (
        factories.write_records(
            directory / name, factories.make_sweep(), [factories.make_run("trial-000")]
        )
        for name in "ab"
    )
    for path in (first, second):
        SweepSync(path, store).push_changes(running=False)
    (shared,) = {get_logged_runs(path, store)[0].info.experiment_id for path in (first, second)}
    create_client(first, store).delete_experiment(shared)
    SweepSync(first, store).push_changes(running=False)
    assert_mirrored(first, store)
