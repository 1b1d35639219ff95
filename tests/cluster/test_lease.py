import json
import threading
from contextlib import suppress

import pytest

from tests.deployment.virtual_network import wait_until
from trident.cluster.connect import connect_cluster
from trident.cluster.lease import LEASE_KEY, Lease, hold_lease
from trident.cluster.storage import open_storage
from trident.config.sweep import ClusterOptions
from trident.errors import InputError, RunError
from trident.files import write_text


def test_second_driver_is_rejected(storage, tmp_path):
    with hold_lease(Lease(storage, tmp_path / "first")) as first:
        with pytest.raises(InputError, match=r"first is running"):
            Lease(storage, tmp_path / "second").acquire()
        assert first.is_held()


@pytest.mark.parametrize(("successor", "expect_wait"), [("dead", False), ("other", True)])
def test_expired_lease_is_taken_over(directory_storage, tmp_path, caplog, successor, expect_wait):
    Lease(directory_storage, tmp_path / "dead").acquire()
    with hold_lease(Lease(directory_storage, tmp_path / successor)) as lease:
        assert lease.is_held()
    assert ("Waiting" in caplog.text) == expect_wait


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "hol', b"{}\0\0", b"[]", b"\xff"])
def test_corrupt_lease_is_replaced(directory_storage, tmp_path, caplog, content):
    directory_storage.write(LEASE_KEY, content)
    lease = Lease(directory_storage, tmp_path / "head")
    lease.acquire()
    directory_storage.write(LEASE_KEY, content)
    lease.renew()
    assert lease.is_held()
    assert "driver.json is corrupt" in caplog.text


@pytest.mark.parametrize("successor_finished", [False, True])
def test_takeover_stops_driver_without_signal(tmp_path, successor_finished):
    options = ClusterOptions(storage=str(tmp_path / "shared"))
    with (
        pytest.raises(RunError, match="took over"),
        connect_cluster(options, tmp_path / "sweep") as cluster,
    ):
        cluster.files.write("state.zip", b"successor's records")

        def take_over():
            cluster.files.write(LEASE_KEY, b'{"format": 2, "holder": "new", "token": "new"}')
            if successor_finished:
                cluster.files.remove(LEASE_KEY)
            cluster.wait_for_worker({"CPU": 1})

        cluster.nodes.count_slots = lambda required: 1  # Ray is not running
        try:
            wait_until(take_over, "the takeover error", 30)
        finally:
            write_text(tmp_path / "sweep/sweep.json", "must not be saved")
    assert cluster.files.read("state.zip") == b"successor's records"


@pytest.mark.parametrize("failure", ["unmounted", "not_a_directory", "symlink_loop"])
def test_storage_outage_is_not_a_takeover(tmp_path, caplog, failure):
    mount, volume = tmp_path / "mount", tmp_path / "volume"
    for directory in (volume, tmp_path / "unmounted"):
        directory.mkdir()
    (tmp_path / "not_a_directory").touch()
    (tmp_path / "symlink_loop").symlink_to(tmp_path / "symlink_loop")

    def mount_path(target):
        (tmp_path / "link").symlink_to(target)
        (tmp_path / "link").replace(mount)

    mount_path(volume)
    with connect_cluster(ClusterOptions(storage=str(mount)), tmp_path / "sweep") as cluster:
        mount_path(tmp_path / failure)
        write_text(tmp_path / "sweep/sweep.json", "1")
        wait_until(lambda: "is behind" in caplog.text, "the outage warning", 30)
        mount_path(volume)
        wait_until(lambda: cluster.files.read("state.zip"), "a save after the outage", 30)


def test_s3_read_is_consistent_during_rewrites(bucket):
    storage, stop_event = open_storage(bucket), threading.Event()
    versions = [json.dumps({"token": "x" * size}).encode() for size in (1, 50, 999)]
    storage.write(LEASE_KEY, versions[0])
    write_count = 0

    def rewrite_lease():
        nonlocal write_count
        while not stop_event.wait(0.02):
            storage.write(LEASE_KEY, versions[(write_count := write_count + 1) % 3])

    writer = threading.Thread(target=rewrite_lease)
    writer.start()
    contents = set()
    try:
        while write_count < 30 and writer.is_alive():
            with suppress(OSError):  # the retries ran out, which callers treat as an outage
                contents.add(storage.read(LEASE_KEY))
    finally:
        stop_event.set()
        writer.join()
    assert contents | {storage.read(LEASE_KEY)} <= set(versions)
