import json
import os
import shutil

import pytest
import torch

from tests.data.samples import (
    ROWS,
    append_records,
    get_contents,
    get_load_error,
    load_path,
    make_record,
    read_mtimes,
    write_image,
    write_standard_dataset,
)
from trident.cli.main import main
from trident.data import checks, diagnostics, inspection
from trident.data.readers.standard_layout import METADATA_FILE, PAIRS_DIRECTORY


@pytest.fixture
def directory(tmp_path):
    return write_standard_dataset(tmp_path / "set")


def test_row_split_is_read_from_metadata(directory):
    before = read_mtimes(directory)
    dataset = load_path(directory)
    assert (dataset.attributes, dataset.objects) == (("blue", "red"), ("hat", "shoe"))
    assert [image.name for image in dataset.train.images] == ["0.png", "2.png"]
    assert dataset.val.labels == (("red", "shoe"), ("red", "hat"))
    assert dataset.warnings == ()
    assert read_mtimes(directory) == before


@pytest.mark.parametrize("arguments", [["check", "{}", "--json"], ["--json", "check", "{}"]])
def test_check_prints_counts(directory, capsys, arguments):
    assert main(["data", *(argument.format(directory) for argument in arguments)]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["attributes"], result["objects"]) == (2, 2)
    assert result["train"] == {"images": 2, "seen_pairs": 2, "unseen_pairs": 0}
    assert result["val"] == result["test"] == {"images": 2, "seen_pairs": 1, "unseen_pairs": 1}


def test_mistyped_name_gets_suggestion(capsys):
    assert main(["data", "check", "mitstates"]) == 2
    assert "Did you mean 'mit-states'?" in capsys.readouterr().err


def test_excluded_rows_are_counted_and_need_no_image(directory, capsys):
    expected_contents = get_contents(load_path(directory))
    append_records(
        directory, make_record("a", "NA", "hat", "val"), make_record("b", "red", "hat", "NA")
    )
    append_records(directory, make_record("c", "wet", "hat", "train"))
    assert get_contents(load_path(directory)) == expected_contents
    message = capsys.readouterr().err
    assert "attribute or split is NA: 2 (row 7; row 8)" in message
    assert "pair is in no list: 1 (c, 'wet hat')" in message


def test_all_errors_are_reported_with_locations(directory):
    images = directory / "images"
    (images / "red_shoe/0.png").unlink()
    (images / "blue_hat/3.png").write_bytes(b"not an image")
    shutil.copy(images / "blue_hat/2.png", images / "copy.png")
    write_image(images / "leak.png")
    append_records(
        directory,
        make_record("copy.png", "blue", "hat", "test"),
        make_record("leak.png", "red", "hat", "train"),
    )
    append_records(directory, make_record("x.png", "red", "shoe", "holdout"), {"image": 3})
    (directory / PAIRS_DIRECTORY / "test_pairs.txt").write_text("blue hat\nblue shoe\nblue\n")
    (directory / "aux_label.jsonl").write_text('\n{"red shoe": ["one"]}\n')
    message = get_load_error(directory)
    assert message.startswith("8 errors:")
    for expected in (
        f"{METADATA_FILE}:row 1: the image {images}/red_shoe/0.png is missing",
        f"{METADATA_FILE}:row 4: Cannot read the image {images}/blue_hat/3.png",
        f"{METADATA_FILE}:row 7: an image in two sets",
        f"{METADATA_FILE}:row 8: unknown pair for train: 'red hat'",
        f"{METADATA_FILE}:row 9: the split is 'holdout'",
        f"{METADATA_FILE}:row 10: expected a string",
        "test_pairs.txt:3: 'blue' is not an attribute and an object",
        "aux_label.jsonl:2: 'red shoe' has 1 of the 3 words",
    ):
        assert expected in message


def test_frequent_error_does_not_hide_others(directory):
    append_records(
        directory, *(make_record(f"{n}.png", "red", "shoe", "train") for n in range(100))
    )
    append_records(directory, make_record("red_shoe/0.png", "red", "shoe", "val"))
    message = get_load_error(directory)
    assert "75 more missing images" in message
    assert "an image in two sets" in message


def test_missing_pair_list_does_not_hide_missing_image(directory):
    (directory / PAIRS_DIRECTORY / "val_pairs.txt").unlink()
    (directory / "images/red_hat/4.png").unlink()
    message = get_load_error(directory)
    assert "val_pairs.txt: No such file" in message
    assert "4.png is missing" in message


@pytest.mark.parametrize(
    ("without", "expected"),
    [
        ({4}, "val set has no image of an unseen pair"),
        ({3}, "test set has no image of a seen pair"),
        ({3, 5}, "test set has no images"),
    ],
)
def test_split_without_seen_and_unseen_pairs_is_rejected(tmp_path, without, expected):
    rows = [entry for n, entry in enumerate(ROWS) if n not in without]
    assert expected in get_load_error(write_standard_dataset(tmp_path, rows))


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_code_is_not_executed(directory, is_zip):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(directory / "ran"),)

    torch.save([Code()], directory / METADATA_FILE, _use_new_zipfile_serialization=is_zip)
    assert "may contain code" in get_load_error(directory)
    assert not (directory / "ran").exists()


def test_legacy_metadata_loads_and_corrupt_metadata_is_reported(directory):
    expected_contents, rows = (
        get_contents(load_path(directory)),
        torch.load(directory / METADATA_FILE, weights_only=True),
    )
    torch.save(rows, directory / METADATA_FILE, _use_new_zipfile_serialization=False)
    assert get_contents(load_path(directory)) == expected_contents
    (directory / METADATA_FILE).write_bytes((directory / METADATA_FILE).read_bytes()[:200])
    assert get_load_error(directory).startswith(f"{directory / METADATA_FILE}: ")


@pytest.mark.parametrize(("listed", "on_disk"), [("_", " "), (" ", "_")])
def test_directory_names_may_use_spaces_or_underscores(tmp_path, listed, on_disk):
    write_standard_dataset(tmp_path, [(image.replace("_", listed), *rest) for image, *rest in ROWS])
    expected_contents = get_contents(load_path(tmp_path))
    for path in list((tmp_path / "images").iterdir()):
        path.rename(path.with_name(path.name.replace(listed, on_disk)))
    assert get_contents(load_path(tmp_path)) == expected_contents


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffred shoe\r\nblue hat",
        "red shoe\rblue hat\r",
        "\n red   shoe \n\nblue\u00a0hat\nred shoe\n",
        "red\tshoe\t\n\t\nblue hat\n",
        "red\tshoe\t\n\t\nblue\that\n",
        '"red", "shoe"\n,\n"blue", "hat"\n',
        "red;shoe\nblue;hat\n",
        "red+shoe\nblue+hat\n",
    ],
)
def test_pair_list_formats_are_equivalent(directory, text):
    expected_contents = get_contents(load_path(directory))
    (directory / PAIRS_DIRECTORY / "train_pairs.txt").write_bytes(text.encode())
    assert get_contents(load_path(directory)) == expected_contents


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"attr obj\nred shoe\nblue hat\n", ":1: unknown pair 'attr obj'"),
        (b"red shoe\nBlue Hat\n", ":2: 'Blue Hat' is spelled 'blue hat'"),
        ("red shoe\nblue hat\n".encode("utf-16"), ":1: this is not UTF-8"),
    ],
)
def test_invalid_pair_list_is_rejected(directory, content, expected):
    (directory / PAIRS_DIRECTORY / "train_pairs.txt").write_bytes(content)
    assert f"train_pairs.txt{expected}" in get_load_error(directory)


def test_labels_may_have_spaces_accents_and_other_scripts(tmp_path):
    spelled = {"red": "très usé", "blue": "青い", "hat": "parking lot", "shoe": "حذاء"}
    write_standard_dataset(tmp_path, [(i, (spelled[a], spelled[o]), s) for i, (a, o), s in ROWS])
    assert load_path(tmp_path).train.pairs == (("très usé", "حذاء"), ("青い", "parking lot"))


def test_only_changed_images_are_decoded_again(directory, monkeypatch, empty_cache):
    first, decoded = load_path(directory), []
    compute_signature = inspection.compute_signature

    def record_decoding(content, path):
        decoded.append(path.name)
        return compute_signature(content, path)

    monkeypatch.setattr(inspection, "compute_signature", record_decoding)
    assert load_path(directory) == first
    assert decoded == []

    image = directory / "images/red_shoe/0.png"
    before = image.stat()
    image.write_bytes(image.read_bytes()[:-1] + b"!")
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_path(directory).train.digests[0] != first.train.digests[0]
    assert decoded == ["0.png"]

    cache_files = [path for path in empty_cache.rglob("*") if path.is_file()]
    assert cache_files
    for path in cache_files:
        path.write_text("{")
    assert load_path(directory).val == first.val


def test_limits_are_checked_before_images(directory, monkeypatch):
    shutil.rmtree(directory / "images")
    monkeypatch.setattr(checks, "MAX_VOCABULARY_SIZE", 3)
    assert "over the limit of 3" in get_load_error(directory).splitlines()[0]
    os.truncate(directory / METADATA_FILE, diagnostics.MAX_LABEL_FILE_BYTES + 1)
    monkeypatch.setattr(checks, "MAX_VOCABULARY_SIZE", 4)
    assert "over the limit of 500,000,000 bytes" in get_load_error(directory)
