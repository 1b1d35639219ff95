import json
import shutil
from itertools import product

import pytest

from tests.data.samples import (
    get_contents,
    get_load_error,
    get_split_sizes,
    get_splits_by_image,
    load_path,
    read_mtimes,
    run_data_check,
    write_image,
    write_table,
)
from trident.data.load import load_dataset, load_without_generated_split, save_generated_split

PAIRS = list(product(("red", "dark blue", "usé"), ("hat", "shoe", "cup")))


@pytest.fixture
def photos(tmp_path):
    for (attribute, object_), number in product(PAIRS, range(4)):
        write_image(tmp_path / "photos" / f"{attribute}_{object_}" / f"{number}.png")
    return tmp_path / "photos"


def load_and_save(path, columns=None):
    save_generated_split(dataset := load_dataset(str(path), columns))
    return dataset


def list_rows(photos):
    return [(path, *path.parent.name.split("_")) for path in sorted(photos.glob("*/*.png"))]


def get_unseen_pairs(dataset, split_name):
    return set(dataset.splits[split_name].pairs) - set(dataset.train.pairs)


def relabel_image(path, pair):
    return path.rename(path.parent.parent / "_".join(pair) / f"relabelled {path.name}")


def test_check_writes_nothing_and_shows_split_of_training(photos, tmp_path, capsys):
    mtimes = read_mtimes(photos)
    run_data_check(capsys, photos, "--save-split", tmp_path / "split.csv")
    assert read_mtimes(photos) == mtimes
    load_and_save(photos)
    assert get_contents(load_path(photos)) == get_contents(load_path(tmp_path / "split.csv"))


def test_scoring_ignores_generated_split_and_uses_given_split(photos, tmp_path, capsys):
    dataset = load_and_save(photos)
    assert len(load_without_generated_split(str(photos)).test.images) == 36
    run_data_check(capsys, photos, "--save-split", table := tmp_path / "split.csv")
    assert load_without_generated_split(str(table)).test.digests == dataset.test.digests


def test_directory_and_table_get_same_split(photos):
    table = write_table(photos.parent / "labels.csv", list_rows(photos))
    assert get_contents(load_and_save(table)) == get_contents(load_and_save(photos))
    assert (photos / "trident-split.json").exists()
    assert (photos.parent / "labels.csv.trident-split.json").exists()


def test_each_columns_value_has_its_own_split_file(photos):
    rows = [(*row, f"season {index % 4}") for index, row in enumerate(list_rows(photos))]
    table = write_table(photos.parent / "labels.csv", rows, "id,colour,product,season")
    for columns in ("id,colour,product", "id,season,product"):
        load_and_save(table, columns)
    assert len(list(photos.parent.glob("*.trident-split.json"))) == 2


def test_identical_images_are_in_one_split(photos):
    originals = list(photos.glob("*/*.png"))
    copies = [shutil.copy(path, path.with_stem(f"{path.stem} copy")) for path in originals]
    splits = get_splits_by_image(load_path(photos))
    assert [splits[path] for path in copies] == [splits[path] for path in originals]


def test_saved_split_survives_new_renamed_edited_and_absent_images(photos, tmp_path):
    expected = get_splits_by_image(load_and_save(photos))
    edited, renamed = [path for path, name in expected.items() if name == "test"][:2]
    absent = [path for path, name in expected.items() if name == "val"][-1]
    write_image(edited, "retouched")
    expected[renamed.rename(renamed.with_stem("better name"))] = expected.pop(renamed)
    absent.rename(tmp_path / "absent")
    for directory in [*photos.glob("*_*"), photos / "green_cup"]:
        write_image(directory / "new.png")
    assert "New images added to the split" in load_and_save(photos).warnings[0]

    (tmp_path / "absent").rename(absent)
    dataset = load_path(photos)
    assert get_splits_by_image(dataset).items() >= expected.items()
    assert ("green", "cup") in dataset.train.pairs
    assert dataset.warnings == ()


@pytest.mark.parametrize(
    ("old_split", "new_split"), [*product(["train", "val", "test"], ["val", "test"])]
)
def test_relabelled_image_follows_held_out_pair(photos, capsys, old_split, new_split):
    before = load_and_save(photos)
    split, unseen_pair = before.splits[old_split], min(get_unseen_pairs(before, new_split))
    image = next(
        path
        for path, pair in zip(split.images, split.labels, strict=True)
        if pair in before.train.pairs
    )
    relabelled = relabel_image(image, unseen_pair)
    notes = run_data_check(capsys, photos)["notes"]
    assert any("stays held out" in note for note in notes) == (old_split != new_split)

    expected = get_splits_by_image(before) | {relabelled: new_split}
    del expected[image]
    for _ in range(2):
        assert get_splits_by_image(load_and_save(photos)) == expected


def test_renamed_word_keeps_pairs_held_out(photos):
    before = load_and_save(photos)
    attribute, object_ = min(get_unseen_pairs(before, "test"))
    relabel_image(before.train.images[0], (attribute, object_))
    for directory in photos.glob(f"{attribute}_*"):
        directory.rename(directory.with_name(directory.name.replace(attribute, "pink")))
    assert ("pink", object_) in get_unseen_pairs(load_path(photos), "test")


def test_pair_that_loses_its_training_images_is_reported(photos):
    before = load_and_save(photos)
    pair = min(set(before.test.labels) & set(before.train.pairs))
    for image, label in zip(before.train.images, before.train.labels, strict=True):
        if label == pair:
            image.unlink()
    assert "Pairs that became unseen" in load_path(photos).warnings[0]


def test_split_file_of_earlier_release_is_kept_and_upgraded(photos):
    expected = get_contents(load_and_save(photos))
    content = json.loads((path := photos / "trident-split.json").read_text())
    path.write_text(json.dumps({"format": 1, "images": content["images"]}))
    assert get_contents(load_and_save(photos)) == expected
    assert json.loads(path.read_text()) == content


def test_relabelled_image_follows_held_out_pair_of_earlier_release(photos):
    before = load_and_save(photos)
    content = json.loads((path := photos / "trident-split.json").read_text())
    path.write_text(json.dumps({"format": 1, "images": content["images"]}))
    relabelled = relabel_image(before.train.images[0], min(get_unseen_pairs(before, "test")))
    assert relabelled in load_path(photos).test.images


def test_read_only_data_has_split_file_in_cache(photos):
    photos.chmod(0o555)
    mtimes = read_mtimes(photos)
    first = load_and_save(photos)
    assert read_mtimes(photos) == mtimes
    assert str(first.split_file.cache_path) in first.warnings[0]
    photos.chmod(0o755)
    assert get_contents(load_and_save(photos)) == get_contents(first)
    assert not (photos / "trident-split.json").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"format": 1, "images": [3]}', "is corrupt"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "images": ["val 0 other.png"]}', "split of other images"),
    ],
)
def test_unusable_split_file_is_rejected_and_not_replaced(photos, text, expected):
    (photos / "trident-split.json").write_text(text)
    assert expected in get_load_error(photos)
    assert (photos / "trident-split.json").read_text() == text


def test_split_without_unseen_pairs_names_file_to_delete(photos):
    for pair in get_unseen_pairs(load_and_save(photos), "val"):
        shutil.rmtree(photos / "_".join(pair))
    expected = "split.json: the val set has no image of an unseen pair. Delete"
    assert expected in get_load_error(photos)


def test_directory_drops_no_file_silently(photos, capsys):
    (photos / "red_hat/notes.txt").write_text("")
    (photos / "red_hat/.DS_Store").write_text("")
    write_image(photos / "loose.png")
    (photos / "red_hat/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    message = get_load_error(photos)
    assert "loose.png" in message
    assert "phone.HEIC" in message

    (photos / "loose.png").unlink()
    (photos / "red_hat/phone.HEIC").unlink()
    result = run_data_check(capsys, photos)
    assert sum(get_split_sizes(result)) == 36
    assert "not images: 1 (red_hat/notes.txt)" in result["notes"][0]


def test_too_few_pairs_error_names_minimum(tmp_path):
    for name, number in product(("red_hat", "blue_shoe"), range(5)):
        write_image(tmp_path / name / f"{number}.png")
    assert "2 attributes × 2 objects" in get_load_error(tmp_path)


def test_split_names_in_other_column_are_rejected(photos):
    rows = [(*row, ("train", "test")[index % 2]) for index, row in enumerate(list_rows(photos))]
    table = write_table(photos.parent / "labels.csv", rows, "image,attribute,object,fold")
    assert "'fold' has split names" in get_load_error(table)
