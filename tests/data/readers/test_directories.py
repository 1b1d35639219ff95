import json

import pandas as pd
import pytest

from tests.data.samples import (
    get_check_error,
    get_counts,
    get_load_error,
    get_split_sizes,
    get_splits_by_image,
    load_path,
    make_catalog,
    read_mtimes,
    run_data_check,
    write_image,
)


def write_directories(root, template, names=("train", "val", "test")):
    directory_names = dict(zip(("train", "val", "test"), names, strict=True))
    for n, a, o, name in make_catalog():
        directory = template.format(pair=f"{a}_{o}", set=directory_names[name], half="ab"[n % 2])
        write_image(root / directory / f"{n}.png", str(n))
    return root


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("{pair}/{set}", ("train", "val", "test")),
        ("{set}/{pair}", ("Training", "Validation", "Testing")),
        ("{set}/{pair}", ("train_set", "valid_set", "test_images")),
        ("{set}/images/{pair}", ("train2017", "val2017", "test2017")),
        ("{set}/{pair}", ("shop_train", "shop_dev", "shop_test")),
        ("fashion_photos/spring_range/{set}/{pair}", ("TrainData", "ValData", "TestData")),
        ("test_data/{pair}/{set}/side_view", ("trainset", "valset", "testset")),
    ],
)
def test_split_directories_are_kept(tmp_path, capsys, template, names):
    result = run_data_check(capsys, write_directories(tmp_path, template, names))
    assert (result["attributes"], result["objects"], *get_split_sizes(result)) == (3, 3, 28, 11, 11)
    assert not (tmp_path / "trident-split.json").exists()


@pytest.mark.parametrize(
    "template",
    ["fashion_photos/{pair}", "shop_{half}/{pair}", "{pair}/shoot_{half}", "train/{pair}"],
)
def test_containers_and_subdirectories_are_not_labels(tmp_path, template):
    dataset = load_path(write_directories(tmp_path, template))
    assert dataset.attributes + dataset.objects == ("blue", "green", "red", "cup", "hat", "shoe")
    assert len(get_splits_by_image(dataset)) == 50


def test_container_beside_pair_directories_is_not_a_label(tmp_path):
    write_image(write_directories(tmp_path, "{pair}") / "late_arrivals/red_shoe/1.png")
    assert load_path(tmp_path).attributes == ("blue", "green", "red")


@pytest.mark.parametrize(
    "name", ["test_images", "test", "to_sort", "Unlabeled", "new photos", "nan_hat", "red_NA"]
)
def test_unlabelled_images_are_skipped_with_warning(tmp_path, capsys, name):
    write_image(write_directories(tmp_path, "{pair}") / name / "1.png")
    result = run_data_check(capsys, tmp_path)
    assert (result["attributes"], result["objects"], sum(get_split_sizes(result))) == (3, 3, 50)
    assert f"{name}/1.png" in result["notes"][0]


def test_train_and_photo_may_be_objects(tmp_path):
    write_directories(tmp_path, "{pair}")
    for name in ("red_train", "red_photo", "faded_photo", "training_shoe"):
        write_image(tmp_path / name / "1.png")
    pairs = {pair for split in load_path(tmp_path).splits.values() for pair in split.labels}
    assert pairs > {("red", "train"), ("red", "photo"), ("faded", "photo"), ("training", "shoe")}


def test_validation_is_taken_from_train_if_absent(tmp_path):
    dataset = load_path(write_directories(tmp_path, "{set}/{pair}", ("train", "train", "test")))
    assert set(dataset.test.images) == set(tmp_path.glob("test/*/*"))
    assert set(dataset.val.pairs) - set(dataset.train.pairs) == {("red", "hat")}
    assert "No validation set was given" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("train", "val", "val"), "rename val to test"), (("", "val", "test"), "not in a train, val")],
)
def test_incomplete_split_is_rejected(tmp_path, names, expected):
    assert expected in get_load_error(write_directories(tmp_path, "{pair}/{set}", names))


def test_eval_directory_is_the_test_split(tmp_path):
    dataset = load_path(write_directories(tmp_path, "{set}/{pair}", ("train", "train", "eval")))
    assert set(dataset.test.images) == set(tmp_path.glob("eval/*/*"))


def write_pair_directories(root, template, labels=None):
    """Write the catalog's images in directories named by `template`, renaming `labels`."""
    for image_id, *pair, _ in make_catalog():
        name = template.format(*((labels or {}).get(label, label) for label in pair))
        write_image(root / name / f"{image_id}.png", str(image_id))
    return root


@pytest.mark.parametrize(
    ("template", "labels"),
    [
        ("{} {}", {"cup": "tea_cup"}),
        ("{} {}", {"red": "dark_red"}),
        ("{}_{}", {"cup": "tea cup"}),
        ("{}_{}", {"red": "dark red"}),
        ("{}_{}", {"red": "dark red", "blue": "dark blue", "green": "light green"}),
        ("{}+{}", {"red": "dark_red", "cup": "tea cup"}),
        ("{}__{}", {"cup": "tea_cup"}),
        ("{}___{}", {}),
        ("{}___{}", {"red": "Pepper,_bell", "cup": "Spider_mites Two-spotted", "hat": "a+b__c"}),
    ],
)
def test_separator_between_labels_is_identified(tmp_path, capsys, template, labels):
    result = run_data_check(capsys, write_pair_directories(tmp_path, template, labels))
    assert get_counts(result) == (3, 3, 50)
    dataset = load_path(tmp_path)
    assert {*dataset.attributes, *dataset.objects} >= set(labels.values())


@pytest.mark.parametrize(("template", "name"), [("{}_{}", "red tea_pot"), ("{} {}", "big tea_pot")])
def test_ambiguous_directory_name_is_rejected(tmp_path, capsys, template, name):
    write_image(write_pair_directories(tmp_path, template) / name / "1.png")
    message = get_check_error(capsys, tmp_path)
    assert f"{name!r} is ambiguous" in message
    assert name.replace(" ", "+") in message


def test_triple_underscore_order_is_reported(tmp_path, capsys):
    result = run_data_check(capsys, write_pair_directories(tmp_path, "{1}___{0}"))
    assert "in 'cup___blue', the attribute is 'cup' and the object is 'blue'" in result["notes"][0]


@pytest.mark.parametrize("template", ["masks/{}_{}", "{}_{}/Segmentation"])
def test_mask_directories_are_skipped(tmp_path, capsys, template):
    write_pair_directories(tmp_path, "{}_{}")
    for image_id, attribute, object_, _ in make_catalog():
        write_image(tmp_path / template.format(attribute, object_) / f"{image_id}.png")
    assert get_counts(run_data_check(capsys, tmp_path)) == (3, 3, 50)


def write_imagefolder(root, suffix, image_directory, metadata_directory, attribute="attribute"):
    """Write an imagefolder. Both directories are templates, and the second contains the first."""
    records = {}
    for image_id, *pair, split in make_catalog():
        split = split.replace("val", "validation")
        image = root / image_directory.format(split) / f"{image_id}.png"
        directory = root / metadata_directory.format(split)
        write_image(image, str(image_id))
        record = {"file_name": str(image.relative_to(directory)), "id": image_id + 1}
        records.setdefault(directory, []).append(record | {attribute: pair[0], "object": pair[1]})
    for directory, rows in records.items():
        path = directory / f"metadata.{suffix}"
        if suffix == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        else:
            getattr(pd.DataFrame(rows), f"to_{suffix}")(path, index=False)
    return root


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("directories", [("{}", "{}"), ("data/{}/a_b", "data/{}"), ("{}", "")])
def test_imagefolder_keeps_split_directories(tmp_path, capsys, suffix, directories):
    result = run_data_check(capsys, write_imagefolder(tmp_path, suffix, *directories))
    assert (*get_counts(result), *get_split_sizes(result)) == (3, 3, 50, 28, 11, 11)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("directories", [("", ""), ("train", "train")])
def test_imagefolder_without_splits_gets_generated_split(tmp_path, capsys, suffix, directories):
    result = run_data_check(capsys, write_imagefolder(tmp_path, suffix, *directories))
    assert get_counts(result) == (3, 3, 50)
    assert all(get_split_sizes(result))


def test_imagefolder_accepts_columns_and_reports_unlisted_images(tmp_path, capsys):
    write_image(write_imagefolder(tmp_path, "jsonl", "{}", "{}", "colour") / "test/extra.png")
    before = read_mtimes(tmp_path)
    assert "no column is named attribute" in get_check_error(capsys, tmp_path)
    result = run_data_check(capsys, tmp_path, "--columns", "file_name,colour,object")
    assert get_split_sizes(result) == [28, 11, 11]
    assert "no metadata row labels them: 1 (test/extra.png)" in " ".join(result["notes"])
    assert read_mtimes(tmp_path) == before


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_corrupt_imagefolder_metadata_is_reported(tmp_path, capsys, suffix):
    write_imagefolder(tmp_path, suffix, "{}", "{}")
    (tmp_path / f"test/metadata.{suffix}").write_text("{")
    assert f"test/metadata.{suffix}" in get_check_error(capsys, tmp_path)


@pytest.mark.parametrize("content", [b"file_name,caption\na.png,a red hat\n", b"caf\xe9"])
def test_metadata_without_labels_leaves_directory_names_in_use(tmp_path, capsys, content):
    (write_pair_directories(tmp_path, "{}_{}") / "metadata.csv").write_bytes(content)
    assert get_counts(run_data_check(capsys, tmp_path)) == (3, 3, 50)


def test_heic_suffixes_are_listed_as_images(tmp_path, capsys):
    write_pair_directories(tmp_path, "{}_{}")
    for name in ("1.HEIC", "2.heif"):
        write_image(tmp_path / "red_shoe" / name)
    assert get_counts(run_data_check(capsys, tmp_path)) == (3, 3, 52)


def test_mask_beside_its_image_is_skipped(tmp_path, capsys):
    write_directories(tmp_path, "{pair}")
    for name in ("100_mask.png", "101-Seg.png", "face_mask.png"):
        write_image(tmp_path / "red_hat" / name)
    result = run_data_check(capsys, tmp_path)
    assert get_counts(result) == (3, 3, 51) and "they are masks: 2" in result["notes"][0]
