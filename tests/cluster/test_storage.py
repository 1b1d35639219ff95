import pickle

import pytest

from trident.cluster.storage import open_storage
from trident.errors import InputError


def test_write_list_read_and_remove(storage, tmp_path):
    (storage / "checkpoints").write("trial 1+é.pt", b"weights")
    storage.write("empty", b"")
    assert storage.list_keys() == ["checkpoints/trial 1+é.pt", "empty"]
    assert (storage / "checkpoints").list_keys() == ["trial 1+é.pt"]
    assert storage.read("empty") == b""
    assert pickle.loads(pickle.dumps(storage)).download_file(
        "checkpoints/trial 1+é.pt", tmp_path / "copy"
    )
    assert (tmp_path / "copy").read_bytes() == b"weights"
    storage.remove("checkpoints/trial 1+é.pt")
    assert storage.list_keys() == ["empty"]


def test_missing_key_is_not_an_error(storage, tmp_path):
    storage.remove("none")
    assert storage.read("none") is None
    assert not storage.download_file("none", tmp_path / "copy")
    assert (storage / "none").list_keys() == []


def test_interrupted_write_keeps_old_file(storage):
    storage.write("checkpoint", b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_write_path("checkpoint") as path:
        path.write_bytes(b"half")
        raise KeyboardInterrupt
    assert storage.read("checkpoint") == b"old"
    assert storage.list_keys() == ["checkpoint"]


@pytest.mark.parametrize("location", ["gs://bucket", "s3://", "s3://key:hunter2@bucket/x"])
def test_invalid_location_error_omits_credentials(location):
    with pytest.raises(InputError, match="--storage") as error_info:
        open_storage(location)
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize("method", ["read", "remove", "list_keys"])
def test_directory_errors_are_not_reported_as_missing_files(tmp_path, method):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    arguments = [] if method == "list_keys" else ["key"]
    with pytest.raises(OSError, match="symbolic links"):
        getattr(open_storage(str(tmp_path / "loop")), method)(*arguments)
