import shutil
import time
from threading import Event, Thread
from zipfile import ZipFile

import pytest

from tests.deployment.virtual_network import wait_until
from trident.cluster import backup, connect
from trident.cluster.backup import RecordReader, run_backup
from trident.cluster.connect import connect_cluster
from trident.cluster.storage import DirectoryStorage
from trident.config.sweep import ClusterOptions
from trident.errors import InputError
from trident.files import write_text


def write_records(directory, step):
    """Write a run's record and then the sweep's record, in the driver's order."""
    write_text(directory / "runs" / "trial-000.json", str(step))
    write_text(directory / "sweep.json", str(step))


def test_new_head_restores_records_and_artifacts(storage, tmp_path):
    old_head, new_head = tmp_path / "old_head", tmp_path / "new_head"
    with run_backup(old_head, storage):
        write_records(old_head, 1)
        for name in ("model/weights", "report.html", "mlflow.db", "ray.log", ".lock"):
            write_text(old_head / name, name)
    with run_backup(new_head, storage):
        restored = DirectoryStorage(str(new_head)).list_keys()
    assert restored == ["model/weights", "report.html", "runs/trial-000.json", "sweep.json"]
    assert (new_head / "runs/trial-000.json").read_text() == "1"
    assert (new_head / "model/weights").read_text() == "model/weights"


def test_snapshot_is_consistent_during_writes(tmp_path):
    stop_event, reader = Event(), RecordReader(tmp_path)

    def write_steps():
        step = 0
        while not stop_event.wait(0.002):
            write_records(tmp_path, step := step + 1)

    write_records(tmp_path, 0)
    driver = Thread(target=write_steps)
    driver.start()
    seen_steps = set()
    try:
        while len(seen_steps) < 40:
            state = reader.read_snapshot()
            step = int(state["runs/trial-000.json"])
            assert step - int(state["sweep.json"]) in (0, 1)
            seen_steps.add(step)
    finally:
        stop_event.set()
        driver.join()


def test_outdated_directory_cannot_overwrite_storage(directory_storage, tmp_path):
    head, fetched = tmp_path / "head", tmp_path / "fetched"
    with run_backup(head, directory_storage):
        write_records(head, 1)
    shutil.copytree(head, fetched)
    with run_backup(head, directory_storage):
        write_records(head, 2)
    stored = directory_storage.read("state.zip")
    with (
        pytest.raises(InputError, match="move the directory away"),
        run_backup(fetched, directory_storage),
    ):
        pass
    assert directory_storage.read("state.zip") == stored


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def connect_user(tmp_path):
    """Connect a user's directory, always named labels. User "first" has a stored sweep."""

    def connect_user(user, validate=None):
        (directory := tmp_path / user / "labels").mkdir(parents=True, exist_ok=True)
        return connect_cluster(
            ClusterOptions(storage=str(tmp_path / "shared")), directory, validate
        )

    with connect_user("first", lambda _: pytest.fail("nothing is stored yet")):
        write_records(tmp_path / "first/labels", 1)
        for name in ("plan.json", "model/weights"):
            write_text(tmp_path / "first/labels" / name, name)
    write_text(tmp_path / "second/labels/notes.txt", "mine")
    return connect_user


def test_rejection_by_validator_changes_nothing(connect_user, tmp_path):
    def reject_sweep(stored_directory):
        assert {p.name: p.read_text() for p in stored_directory.iterdir()} == {
            "sweep.json": "1",
            "plan.json": "plan.json",
        }
        raise InputError("other data")

    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="other data"), connect_user("second", reject_sweep):
        pass
    assert read_tree(tmp_path) == before
    with (
        connect_user("first"),
        pytest.raises(InputError, match="other data"),
        connect_user("second", reject_sweep),
    ):
        pass


def test_rejection_after_restore_changes_nothing(connect_user, tmp_path):
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="other data"), connect_user("second"):
        assert (tmp_path / "second/labels/model/weights").exists()
        time.sleep(3 * backup.SAVE_SECONDS)
        raise InputError("other data")
    assert read_tree(tmp_path) == before


def test_launch_without_new_runs_keeps_owner_directory_valid(connect_user, tmp_path):
    with connect_user("second"):
        write_text(tmp_path / "second/labels/report.html", "again")
    with connect_user("first"):
        write_records(tmp_path / "first/labels", 2)
    with connect_user("third"):
        assert (tmp_path / "third/labels/sweep.json").read_text() == "2"


def test_restore_does_not_overwrite_user_files(connect_user, tmp_path):
    write_text(tmp_path / "second/labels/plan.json", "my holiday")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match=r"would overwrite .*plan\.json"), connect_user("second"):
        pass
    assert read_tree(tmp_path) == before


def test_checkpoint_is_deleted_only_after_save(directory_storage, tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "SAVE_SECONDS", 1000)
    directory_storage.write("checkpoints/trial-000", b"weights")
    with run_backup(tmp_path / "head", directory_storage) as sweep_backup:
        write_records(tmp_path / "head", 1)
        sweep_backup.discard_file("checkpoints/trial-000")
        assert directory_storage.read("checkpoints/trial-000")
    assert directory_storage.list_keys() == ["state.zip"]


def test_local_checkpoints_are_uploaded(directory_storage, tmp_path):
    write_text(tmp_path / "head/checkpoints/trial-000", "weights")
    with run_backup(tmp_path / "head", directory_storage):
        assert directory_storage.read("checkpoints/trial-000") == b"weights"


def test_outage_is_logged_once_and_backup_recovers(directory_storage, tmp_path, caplog):
    head, obstacle = tmp_path / "head", tmp_path / "shared/state.zip"
    with run_backup(head, directory_storage):
        obstacle.mkdir()
        write_records(head, 1)
        wait_until(lambda: "is behind" in caplog.text, "the outage warning", 30)
        time.sleep(0.3)
        obstacle.rmdir()
        wait_until(obstacle.is_file, "a save after the outage", 30)
    assert caplog.text.count("is behind") == 1


@pytest.mark.parametrize("name", [None, "../escaped"])
def test_corrupt_archive_is_rejected(directory_storage, tmp_path, name):
    with directory_storage.open_write_path("state.zip") as path, ZipFile(path, "w") as archive:
        if name:
            archive.writestr(backup.MANIFEST_NAME, '{"format": 1, "id": "a", "files": []}')
            archive.writestr(name, "")
    with (
        pytest.raises(InputError, match=r"state\.zip"),
        run_backup(tmp_path / "head", directory_storage),
    ):
        pass
    assert not (tmp_path / "escaped").exists()


def test_network_file_system_is_rejected(tmp_path, monkeypatch):
    nas = rf"{tmp_path}/our\040nas"
    table = f"sda / ext4 rw\nnas:/x {nas} nfs4 rw\nsdb {nas}/ssd xfs rw"
    write_text(tmp_path / "mounts", table)
    monkeypatch.setattr(connect, "MOUNT_TABLE", tmp_path / "mounts")
    connect.check_local_disk(tmp_path / "our nas/ssd/sweep")
    with (
        pytest.raises(InputError, match="nfs4"),
        connect_cluster(ClusterOptions(), tmp_path / "our nas/a"),
    ):
        pass


def test_missing_bucket_is_input_error(s3_server, tmp_path):
    options = ClusterOptions(storage="s3://no-such-bucket/team")
    with (
        pytest.raises(InputError, match="Cannot use --storage"),
        connect_cluster(options, tmp_path),
    ):
        pass


def test_local_sweep_writes_only_to_its_directory(tmp_path):
    with connect_cluster(ClusterOptions(), tmp_path) as cluster:
        cluster.files.write("checkpoints/a", b"weights")
        assert cluster.share_value(tmp_path / "tokens.npy").load_value() == tmp_path / "tokens.npy"
        assert (tmp_path / "checkpoints/a").exists()
        cluster.discard("checkpoints/a")
    assert [path.name for path in tmp_path.rglob("*")] == ["checkpoints"]


def test_backed_up_directory_requires_storage_option(tmp_path):
    (tmp_path / backup.BACKUP_MARKER).touch()
    with pytest.raises(InputError, match="--storage"), connect_cluster(ClusterOptions(), tmp_path):
        pass


@pytest.mark.parametrize("error", [ValueError("bad JSON"), InputError("newer format")])
def test_backup_thread_logs_any_error_and_continues(storage, tmp_path, monkeypatch, caplog, error):
    def raise_error():
        raise error

    with run_backup(tmp_path / "head", storage) as sweep_backup:
        with monkeypatch.context() as patch:
            patch.setattr(sweep_backup.lease, "is_held", raise_error)
            write_records(tmp_path / "head", 1)
            message = f"is behind {tmp_path / 'head'}: {error}"
            wait_until(lambda: message in caplog.text, "the warning", 30)
        wait_until(lambda: storage.read("state.zip"), "a save after the error", 30)
