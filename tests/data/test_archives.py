import shutil
import stat
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from tests.data.archives import make_tar, make_zip
from trident.data.archives import CorruptArchiveError, extract_archive
from trident.errors import InputError


@pytest.fixture
def extract_bytes(tmp_path):
    def write_and_extract(content):
        (tmp_path / "archive").write_bytes(content)
        extract_archive(tmp_path / "archive", tmp_path / "out")
        return tmp_path / "out"

    return write_and_extract


def list_file_names(directory):
    return [path.name for path in directory.rglob("*") if not path.is_dir()]


@pytest.mark.parametrize("pack", [make_zip, make_tar])
@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "..\\out.txt", "{}/out.txt"])
def test_extract_rejects_path_outside_directory(extract_bytes, tmp_path, pack, name):
    with pytest.raises(InputError, match="outside the target directory"):
        extract_bytes(pack({"first.txt": b"1", name.format(tmp_path): b"2"}))
    assert list_file_names(tmp_path) == ["archive"]


def test_extract_rejects_links(extract_bytes):
    in_tar, in_zip = tarfile.TarInfo("link"), zipfile.ZipInfo("link")
    in_tar.type, in_tar.linkname = tarfile.SYMTYPE, ".."
    in_zip.external_attr = stat.S_IFLNK << 16
    for content in (make_tar({in_tar: b""}), make_zip({in_zip: b".."})):
        with pytest.raises(InputError, match="'link' is a link"):
            extract_bytes(content)


def test_extract_rejects_oversized_member(extract_bytes):
    member = tarfile.TarInfo("huge")
    member.size = 10**12
    with pytest.raises(InputError, match="over the limit of 100 GB"):
        extract_bytes(member.tobuf() + bytes(1024))


def test_extract_checks_file_count_and_disk_space(extract_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("trident.data.archives.MAX_ARCHIVE_FILES", 1)
    with pytest.raises(InputError, match="limit of 1 files"):
        extract_bytes(make_zip({"a": b"", "b": b""}))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5))
    with pytest.raises(InputError, match="TRIDENT_HOME"):
        extract_bytes(make_zip({"a": bytes(6)}))
    assert list_file_names(tmp_path) == ["archive"]


def test_extract_detects_corruption(extract_bytes):
    files = {"a": b"content" * 9}
    bad_checksum = make_tar(files)[:-8] + bytes(8)
    for content in (
        b"",
        make_zip(files).replace(b"content", b"CONTENT"),
        bad_checksum,
        bad_checksum[:60],
    ):
        with pytest.raises(CorruptArchiveError):
            extract_bytes(content)


def test_tar_ending_with_zip_is_read_as_tar(extract_bytes):
    assert list_file_names(extract_bytes(make_tar({"rows.t7": make_zip({"inner": b""})}, "w"))) == [
        "rows.t7"
    ]


def test_extract_keeps_undeclared_utf8_names(extract_bytes):
    assert list_file_names(
        extract_bytes(make_zip({"cafXX": b""}).replace(b"XX", "é".encode()))
    ) == ["café"]
