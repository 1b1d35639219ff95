import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from trident.cluster import cache
from trident.cluster.cache import RemoteCache, share_value
from trident.cluster.storage import DirectoryStorage
from trident.errors import RunError


@pytest.fixture
def switch_node(tmp_path, monkeypatch):
    """A function that sets TRIDENT_HOME to a node's cache directory, and returns it."""
    monkeypatch.setattr(cache, "PART_BYTES", 100)

    def switch_node(node_name):
        monkeypatch.setenv("TRIDENT_HOME", str(tmp_path / node_name))
        (tmp_path / node_name).mkdir(exist_ok=True)
        return tmp_path / node_name

    return switch_node


def write_random_file(path, size):
    path.write_bytes(random.Random(size).randbytes(size))
    return path


def test_files_of_any_size_are_copied_intact(storage, switch_node):
    head = switch_node("head")
    sizes = [0, 1, 99, 100, 101, 200, *random.Random(0).sample(range(500), 3)]
    files = {size: write_random_file(head / f"{size}.npy", size) for size in sizes}
    shared = share_value(files, RemoteCache(storage))
    worker = switch_node("worker")
    local_files = shared.load_value()
    assert local_files == {size: worker / f"{size}.npy" for size in sizes}
    assert all(local_files[size].read_bytes() == files[size].read_bytes() for size in sizes)


def test_concurrent_trials_download_only_their_files_once(tmp_path, switch_node, monkeypatch):
    head, remote_cache = (
        switch_node("head"),
        RemoteCache(DirectoryStorage(str(tmp_path / "shared"))),
    )
    shared = share_value([write_random_file(head / "train.npy", 950)], remote_cache)
    remote_cache.upload_file(write_random_file(head / "test.npy", 50))
    worker, downloads, download = switch_node("worker"), [], cache._download_parts
    monkeypatch.setattr(cache, "_download_parts", lambda *args: downloads.append(download(*args)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: shared.load_value(), range(8)))
    assert len(downloads) == 1
    assert [path.name for path in worker.glob("*.npy")] == ["train.npy"]


def test_missing_part_raises_and_leaves_no_file(storage, switch_node):
    shared = share_value(
        write_random_file(switch_node("head") / "tokens.npy", 250), RemoteCache(storage)
    )
    storage.remove("tokens.npy/100-of-250")
    worker = switch_node("worker")
    with pytest.raises(RunError, match=r"tokens\.npy is missing a part"):
        shared.load_value()
    assert not (worker / "tokens.npy").exists()


def test_insufficient_disk_space_raises(tmp_path, switch_node, monkeypatch):
    remote_cache = RemoteCache(DirectoryStorage(str(tmp_path / "shared")))
    shared = share_value(write_random_file(switch_node("head") / "tokens.npy", 250), remote_cache)
    usage = shutil.disk_usage(switch_node("worker"))._replace(free=249)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(RunError, match="TRIDENT_HOME"):
        shared.load_value()


def test_grown_file_is_uploaded_again(storage, switch_node):
    remote_cache, responses = RemoteCache(storage), switch_node("head") / "responses.jsonl"
    for size in (50, 150):
        with remote_cache.sync_files() as restore:
            restore(responses)
            write_random_file(responses, size)
    restored = switch_node("new-head") / "responses.jsonl"
    assert remote_cache.download_file(restored)
    assert restored.read_bytes() == responses.read_bytes()
