import errno
import fcntl
import json
import shutil
from dataclasses import replace

import pytest

from tests.data.archives import (
    SPLITS_ARCHIVE,
    make_cgqa_archive,
    make_mit_and_zappos_archives,
    make_zip,
    serve_files,
)
from tests.data.samples import ROWS, get_load_error, load_path, read_mtimes, write_standard_dataset
from trident.cli.main import main
from trident.data.archives import Download
from trident.data.catalog import BENCHMARKS
from trident.data.fetch import fetch_benchmark
from trident.data.load import get_download_bytes
from trident.data.readers.standard_layout import PAIRS_DIRECTORY
from trident.errors import InputError, RunError

ENTRIES = [(*pair, name) for _, pair, name in ROWS]
ZAPPOS = [(f"Faux.{a}", f"Boots.Mid-{o}", name) for a, o, name in ENTRIES]
FILES = {"cgqa.zip": make_cgqa_archive(ENTRIES), **make_mit_and_zappos_archives(ENTRIES, ZAPPOS)}


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Point every benchmark at a local server, and expect the small dataset's counts."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("trident.data.archives.RETRY_DELAYS_SECONDS", (0, 0))
    counts = {"train": (2, 0, 2), "val": (1, 1, 2), "test": (1, 1, 2)}
    with serve_files(FILES) as server:
        for name, benchmark in BENCHMARKS.items():
            archives = tuple(replace(a, url=f"{server.url}/{a.name}") for a in benchmark.archives)
            small = replace(benchmark, archives=archives, attributes=2, objects=2, counts=counts)
            monkeypatch.setitem(BENCHMARKS, name, small)
        yield server


@pytest.mark.parametrize(
    ("name", "attribute"), [("cgqa", "red"), ("mit-states", "red"), ("ut-zappos", "Faux.red")]
)
def test_benchmark_is_downloaded_once_by_name(name, attribute, server, empty_cache):
    assert get_download_bytes(name) > 0
    dataset = load_path(name)
    assert (dataset.name, dataset.benchmark, dataset.attributes[1]) == (name, name, attribute)
    assert get_download_bytes(name) == 0
    assert load_path(name) == dataset
    assert len(server.requests) == len(BENCHMARKS[name].archives)
    assert not list((empty_cache / "downloads").iterdir())


def test_fetch_uses_mirror(server, capsys):
    with serve_files(FILES) as mirror:
        assert main(["data", "fetch", "mit-states", "--from", f"{mirror.url}/", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["benchmark"] == "mit-states"
    assert server.requests == []


def test_fetch_from_directory_leaves_archives_unchanged(server, tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    before = read_mtimes(tmp_path)
    fetch_benchmark("ut-zappos", [str(tmp_path)])
    assert load_path("ut-zappos").benchmark == "ut-zappos"
    assert server.requests == []
    assert read_mtimes(tmp_path) == before


def test_fetch_identifies_archive_by_content_and_downloads_the_rest(server, tmp_path):
    (tmp_path / "photos (1).zip").write_bytes(FILES["release_dataset.zip"])
    fetch_benchmark("mit-states", [str(tmp_path / "photos (1).zip")])
    assert load_path("mit-states").benchmark == "mit-states"
    assert server.requests == [(SPLITS_ARCHIVE, 0)]


def test_fetch_accepts_archive_without_top_level_directory(server):
    server.files["old.zip"] = make_cgqa_archive(ENTRIES, prefix="")
    fetch_benchmark("cgqa", [f"{server.url}/old.zip"])
    assert load_path("cgqa").benchmark == "cgqa"


def test_fetch_rejects_wrong_archive_before_downloading(server, tmp_path):
    (tmp_path / "a.zip").write_bytes(make_zip({"readme": b""}))
    with pytest.raises(InputError, match="neither the images nor the labels"):
        fetch_benchmark("mit-states", [str(tmp_path / "a.zip")])
    assert server.requests == []


def test_fetch_links_existing_copy(server, tmp_path):
    copy = write_standard_dataset(tmp_path / "copy")
    before = read_mtimes(copy)
    fetch_benchmark("vaw-czsl", [str(copy)])
    assert load_path("vaw-czsl").train.images[0].is_relative_to(copy)
    assert read_mtimes(copy) == before

    corrupt_copy = write_standard_dataset(tmp_path / "broken")
    shutil.rmtree(corrupt_copy / "images")
    with pytest.raises(InputError, match="is missing"):
        fetch_benchmark("vaw-czsl", [str(corrupt_copy)])
    assert fetch_benchmark("vaw-czsl") == copy

    copy.rename(tmp_path / "moved")
    assert "no longer exists" in get_load_error("vaw-czsl")
    assert fetch_benchmark("vaw-czsl", [str(tmp_path / "moved")]) == tmp_path / "moved"


def test_vaw_error_lists_manual_steps():
    assert "trident data fetch vaw-czsl --from" in get_load_error("vaw-czsl")


def test_benchmark_keeps_published_duplicates(tmp_path):
    copy = write_standard_dataset(tmp_path / "any name")
    shutil.copy(copy / "images/red_shoe/0.png", copy / "images/red_shoe/1.png")
    dataset = load_path(copy)
    assert len(dataset.val.images) == 2
    assert "kept as published: 1 (1.png in val is 0.png in train)" in dataset.warnings[0]


def test_first_cgqa_release_is_reported(tmp_path):
    copy = write_standard_dataset(tmp_path / "cgqa")
    with (copy / PAIRS_DIRECTORY / "train_pairs.txt").open("a") as pairs:
        pairs.writelines(f"red thing{n}\n" for n in range(133))
    dataset = load_path(copy)
    assert dataset.benchmark is None
    assert "135 objects, not 2" in dataset.warnings[-1]
    assert "C-GQA's first release" in dataset.warnings[-1]


def test_download_resumes_after_dropped_connection(server):
    server.byte_limits = [100, "busy", 100, 100, 100]
    assert load_path("cgqa").benchmark == "cgqa"
    assert [start for _, start in server.requests] == [0, 100, 100, 200, 300, 400]


@pytest.mark.parametrize(
    ("server_change", "expected_offsets"),
    [("nothing", [1000]), ("no ranges", [1000]), ("changed", [1000, 0]), ("shrunk", [1000, 0])],
)
def test_fetch_resumes_partial_download(server, server_change, expected_offsets):
    total_bytes, server.byte_limits = get_download_bytes("cgqa"), [1000, "busy", "busy"]
    with pytest.raises(RunError, match="resume from 1,000 bytes"):
        fetch_benchmark("cgqa")
    assert get_download_bytes("cgqa") == total_bytes - 1000

    server.requests, server.supports_ranges = [], server_change != "no ranges"
    replacements = {"changed": FILES["cgqa.zip"][::-1], "shrunk": b"short"}
    server.files["cgqa.zip"] = replacements.get(server_change, FILES["cgqa.zip"])
    path = Download(f"{server.url}/cgqa.zip").fetch_file()
    assert path.read_bytes() == server.files["cgqa.zip"]
    assert [start for _, start in server.requests] == expected_offsets


def test_download_does_not_retry_404(server):
    del server.files["cgqa.zip"]
    assert "404 Not Found. If it has moved" in get_load_error("cgqa")
    assert len(server.requests) == 1


def test_html_response_is_not_cached(server):
    server.files["cgqa.zip"] = b"<html>Please sign in</html>"
    assert "did not return a valid zip" in get_load_error("cgqa")
    server.files = FILES
    assert load_path("cgqa").benchmark == "cgqa"


def test_download_rejects_oversized_content_length(server):
    server.content_length = 10**12
    assert "over the limit of 100 GB" in get_load_error("cgqa")


@pytest.mark.filterwarnings("ignore:flock")
def test_fetch_works_on_file_system_without_flock(monkeypatch, capsys):
    calls = []

    def raise_enosys(*arguments):
        calls.append(arguments)
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    for name in ("cgqa", "mit-states"):  # the second fetch needs the lock to have been released
        assert main(["data", "fetch", name, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["benchmark"] == name
    assert calls
