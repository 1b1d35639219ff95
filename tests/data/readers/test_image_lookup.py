import json

import pytest

from tests.data.samples import (
    get_check_error,
    get_counts,
    load_path,
    make_catalog,
    run_data_check,
    write_image,
    write_table,
)


def write_images(root, template):
    for image_id, attribute, *_ in make_catalog():
        write_image(root / template.format(image_id, attribute=attribute))


def write_references(root, template, extra_rows=()):
    rows = [
        (template.format(image_id, attribute=attribute), attribute, *cells)
        for image_id, attribute, *cells in make_catalog()
    ]
    return write_table(root / "labels.csv", [*rows, *extra_rows], "image,attribute,object,set")


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "{}.0",
        "0{}.PNG",
        "0{}.jpg",
        "SHOTS/0{}.png",
        "/data/upload/3/8f2a1c3b-0{}.png",
        "/data/local-files/?d=my%20shots%2F0{}.png",
        "https://tool.example/media/0{}.png?token=a/b",
        "https://cdn.example/w_100,h_100/0{}.png?crop=1,2",
        "C:\\Users\\me\\shots\\0{}.png",
    ],
)
def test_image_is_found_by_name_or_id(tmp_path, template):
    write_images(tmp_path, "shots/0{}.png")
    expected = load_path(write_references(tmp_path, "shots/0{}.png"))
    assert load_path(write_references(tmp_path, template)).splits == expected.splits


def test_equal_names_are_resolved_by_directory_or_rejected(tmp_path, capsys):
    for template in ("shots/{}.png", "masks/{}.png"):
        write_images(tmp_path, template)
    message = get_check_error(capsys, write_references(tmp_path, "{}"))
    assert message.count("50 of its images match several files") == 1
    images = load_path(write_references(tmp_path, "s3://bucket/shots/{}.png")).train.images
    assert {image.parent.name for image in images} == {"shots"}


@pytest.mark.parametrize(
    ("reference", "image", "variant"),
    [
        ("{}", "images/{}.jpg", "masks/{}.png"),
        ("{}", "{}.jpg", "small/{attribute}/0{}.jpg"),
        ("{}.jpg", "images/{}.jpg", "small/{}.jpg"),
        ("{}.jpg", "shots/{attribute}/{}.jpg", "masks/{attribute}/{}.png"),
        ("https://a.example/{}.jpg", "images/{}.jpg", "images/{}.png"),
        ("https://a.example/{}.jpg", "images/{}.jpg", "small/{}.jpg"),
        ("s3://b/shots/{attribute}/{}", "shots/{attribute}/{}.jpg", "masks/{attribute}/{}.jpg"),
        ("shots/{}/a.jpg", "shots/{}/a.jpg", "masks/{}/a.jpg"),
    ],
)
def test_missing_image_is_not_replaced_by_variant(tmp_path, capsys, reference, image, variant):
    for template in (image, variant):
        write_images(tmp_path, template)
    table = write_references(tmp_path, reference)
    assert get_counts(run_data_check(capsys, table)) == (3, 3, 50)
    (tmp_path / image.format(100, attribute="red")).unlink()
    message = get_check_error(capsys, table)
    assert "labels.csv:2: " in message and "is missing" in message


@pytest.mark.parametrize("reference", ["shots/1.png", "lost/1.png", "lost/100.png", "100.jpg"])
def test_missing_image_is_not_replaced_by_file_of_same_name(tmp_path, capsys, reference):
    write_images(tmp_path, "shots/{}.png")
    write_image(tmp_path / "other/1.png")
    table = write_references(tmp_path, "shots/{}.png", [(reference, "red", "cup", "train")])
    assert f"{reference} is missing" in get_check_error(capsys, table)


def test_ids_may_be_spread_over_directories(tmp_path, capsys):
    write_images(tmp_path, "{attribute}/{}.png")
    (tmp_path / "red/100.png").rename(tmp_path / "100.jpg")
    assert get_counts(run_data_check(capsys, write_references(tmp_path, "{}"))) == (3, 3, 50)


def test_mostly_missing_images_are_one_error(tmp_path, capsys):
    message = get_check_error(capsys, write_references(tmp_path, "x{}"))
    assert "50 of its 50 images match no file" in message and message.count("labels.csv") == 1


@pytest.mark.parametrize(
    "template",
    [
        *(f"shots/{{0}}a.png{separator}shots/{{0}}b.png" for separator in ",;| \n:&#"),
        "https://a.example/{0}a.png, https://a.example/{0}b.png",
        "https://a.example/w,h/{0}a.png?crop=1,2,https://a.example/{0}b.png?v=1",
        "https://a.example/{0}a https://a.example/{0}b",
        json.dumps(["shots/{0}a.png", "shots/{0}b.png"]),
        "['{0}a.png' '{0}b.png']",
        "[https://a.example/{0}a.png, https://a.example/{0}b.png]",
        "{0}a.png; {0}b.png;",
        "{0}a, {0}b",
        "shots/{0}a|shots/{0}b",
    ],
)
def test_images_in_one_cell_form_a_group(tmp_path, capsys, template):
    for name in ("shots/{}a.png", "shots/{}b.png"):
        write_images(tmp_path, name)
    rows = [(template.format(image_id), *pair) for image_id, *pair, _ in make_catalog()]
    table = write_table(tmp_path / "labels.csv", rows)
    assert get_counts(run_data_check(capsys, table)) == (3, 3, 100)
    for split in load_path(table).splits.values():
        assert split.groups[::2] == split.groups[1::2]


@pytest.mark.parametrize("template", ["{}, front.png", "{}.jpg copy.png"])
def test_literal_path_is_not_split(tmp_path, capsys, template):
    write_images(tmp_path, template)
    assert get_counts(run_data_check(capsys, write_references(tmp_path, template))) == (3, 3, 50)


@pytest.mark.parametrize("reference", ["{}", "{}.jpg", "{}.png"])
def test_mask_directory_is_used_only_if_cell_names_it(tmp_path, capsys, reference):
    write_images(tmp_path, "Masks/{}.png")
    assert "match no file" in get_check_error(capsys, write_references(tmp_path, reference))
    table = write_references(tmp_path, f"s3://bucket/masks/{reference}")
    assert get_counts(run_data_check(capsys, table)) == (3, 3, 50)


def test_images_directory_under_task_directory_is_searched(tmp_path, capsys):
    write_images(tmp_path, "segmentation/images/{}.png")
    assert get_counts(run_data_check(capsys, write_references(tmp_path, "{}"))) == (3, 3, 50)
