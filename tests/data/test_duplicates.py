import io
import json
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from tests.data.samples import (
    get_load_error,
    get_split_sizes,
    get_splits_by_image,
    load_path,
    make_catalog,
    run_data_check,
    write_image,
    write_table,
)
from trident.data import duplicates
from trident.data.duplicates import (
    SIGNATURE_BYTES,
    cluster_near_duplicates,
    compute_signature,
    find_near_duplicates,
)
from trident.data.load import load_dataset, save_generated_split
from trident.data.splits.storage import compute_fingerprint

TRANSFORMS = {
    "reencoded": lambda image: image,
    "small": lambda image: image.resize((45, 60)),
    "large": lambda image: image.resize((301, 403)),
    "cropped": lambda image: ImageOps.crop(image, 1),
    "off-centre": lambda image: image.crop((4, 0, 89, 115)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
    "combined": lambda image: ImageOps.mirror(ImageOps.crop(image, 2)).resize((120, 160)),
    **{method.name: lambda image, m=method: image.transpose(m) for method in Image.Transpose},
}


def draw_product(seed, colour=(170, 40, 40)):
    """Return a few discs on white, like a catalogue photograph."""
    random, image = Random(seed), Image.new("RGB", (90, 120), "white")
    for _ in range(4):
        x, y = random.randrange(60), random.randrange(90)
        ImageDraw.Draw(image).ellipse((x, y, x + 30, y + 30), colour)
    return image


def compute_signatures(images):
    signatures = []
    for image in images:
        image.save(buffer := io.BytesIO(), "JPEG", quality=90)
        signatures.append(np.frombuffer(compute_signature(buffer.getvalue(), "image"), np.uint8))
    return np.stack(signatures)


@pytest.fixture
def products(tmp_path):
    for number, attribute, object_, _ in make_catalog():
        (directory := tmp_path / f"{attribute}_{object_}").mkdir(exist_ok=True)
        draw_product(number).save(directory / f"{number}.png")
    return tmp_path


def write_augmented_copies(directory):
    """Write one transformed copy of each image, and return each copy's original."""
    originals, names = {}, list(TRANSFORMS)
    for index, path in enumerate(sorted(directory.glob("*/*.png"))):
        name = names[index % len(names)]
        copy = path.with_name(f"{path.stem} {name}.jpg")
        TRANSFORMS[name](Image.open(path)).save(copy, quality=90)
        originals[copy] = path
    return originals


def count_groups(dataset):
    return len({group for split in dataset.splits.values() for group in split.groups})


@pytest.mark.parametrize("is_split_saved", [False, True])
def test_augmented_copy_is_in_split_of_original(products, capsys, is_split_saved):
    if is_split_saved:
        save_generated_split(load_path(products))
    originals = write_augmented_copies(products)
    assert run_data_check(capsys, products)["leaks"] == 0
    splits = get_splits_by_image(dataset := load_path(products))
    assert all(splits[copy] == splits[original] for copy, original in originals.items())
    assert count_groups(dataset) == 50


@pytest.mark.parametrize("name", TRANSFORMS)
def test_find_near_duplicates_returns_reference_index(name):
    references = compute_signatures(map(draw_product, range(20)))
    queries = compute_signatures(TRANSFORMS[name](draw_product(seed)) for seed in (7, 3, 99))
    assert find_near_duplicates(queries, references).tolist() == [7, 3, -1]


def test_find_near_duplicates_accepts_empty_input():
    one, empty = compute_signatures([draw_product(0)]), np.zeros((0, SIGNATURE_BYTES), np.uint8)
    assert find_near_duplicates(one, empty).tolist() == [-1]
    assert find_near_duplicates(empty, one).tolist() == []


@pytest.mark.parametrize(("object_side", "noise"), [(30, 0), (40, 5), (120, 5)])
def test_objects_on_fixed_background_are_distinct(tmp_path, capsys, object_side, noise):
    random, (y, x) = np.random.default_rng(0), np.mgrid[:320, :320]
    background = Image.fromarray((128 + 70 * np.sin(x / 45) * np.cos(y / 35)).astype(np.uint8))
    for number, attribute, object_, _ in make_catalog():
        scene = background.convert("RGB")
        scene.paste(draw_product(number).resize((object_side, object_side)), (150, 150))
        pixels = np.asarray(scene) + random.normal(0, noise, (320, 320, 1))
        (directory := tmp_path / f"{attribute}_{object_}").mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{number}.jpg")
    assert sum(get_split_sizes(run_data_check(capsys, tmp_path))) == 50
    assert count_groups(load_path(tmp_path)) == 50


def test_other_colours_and_blank_images_are_distinct():
    equal_luma_colours = [(170, 40, 40), (40, 106, 40), (70, 70, 150), (79, 79, 79)]
    images = [draw_product(0, colour) for colour in equal_luma_colours]
    images += [Image.new("L", (9, 9), level) for level in (100, 101)]
    assert cluster_near_duplicates(compute_signatures(images), [0] * 6).tolist() == [*range(6)]


def test_other_label_matches_only_reencoded_copy():
    image = draw_product(0)
    images = [image, image.resize((180, 240)), TRANSFORMS["darker"](image)]
    assert cluster_near_duplicates(compute_signatures(images), "abc").tolist() == [0, 0, 2]


def test_comparison_count_is_linear(monkeypatch):
    random, batch_sizes, match = np.random.default_rng(0), [], duplicates.match_pixelwise
    monkeypatch.setattr(
        duplicates,
        "match_pixelwise",
        lambda *args: batch_sizes.append(len(args[0])) or match(*args),
    )
    originals = random.integers(0, 250, (400, SIGNATURE_BYTES), np.uint8)
    copies = originals + random.integers(0, 2, originals.shape, np.uint8)
    cluster_ids = cluster_near_duplicates(np.concatenate([originals, copies]), [0] * 800)
    assert cluster_ids.tolist() == [*range(400)] * 2
    assert sum(batch_sizes) < 12 * 800


@pytest.mark.parametrize("is_resaved", [False, True])
def test_placeholder_is_named_and_left_out(products, capsys, is_resaved):
    for index, directory in enumerate(sorted(products.glob("*_*"))):
        quality = 80 + index * is_resaved
        draw_product(0).resize((300, 400)).save(directory / "no-photo.jpg", quality=quality)
    result = run_data_check(capsys, products)
    assert sum(get_split_sizes(result)) == 50
    assert "no-photo.jpg, in 9 rows with 9 labels" in result["notes"][0]


@pytest.mark.parametrize(
    ("label_count", "copy_count", "image_count", "expected"),
    [(3, 5, 50, "Placeholder"), (2, 4, 50, "Placeholder"), (2, 1, 52, "several labels, kept")],
)
def test_picture_with_few_labels_is_named(
    products, capsys, label_count, copy_count, image_count, expected
):
    for directory in sorted(products.glob("*_*"))[:label_count]:
        for index in range(copy_count):
            draw_product(0).save(directory / f"no-photo-{index}.jpg")
    result = run_data_check(capsys, products)
    assert sum(get_split_sizes(result)) == image_count
    assert expected in result["notes"][0] and "no-photo-0.jpg" in result["notes"][0]


def test_multi_label_images_are_not_placeholders(products, capsys):
    catalog = make_catalog()
    rows = [(f"{a}_{o}/{number}.png", a, o, split) for number, a, o, split in catalog]
    train_rows = [row for row in rows if row[3] == "train"]
    rows += [(row[0], a, "shoe", "train") for row in train_rows[:10] for a in "wxyz"]
    table = write_table(products / "labels.csv", rows, "image,attribute,object,set")
    assert sum(get_split_sizes(run_data_check(capsys, table))) == 90


def test_given_split_is_kept_and_leaks_are_counted(products, capsys):
    rows = [(f"{a}_{o}/{number}.png", a, o, split) for number, a, o, split in make_catalog()]
    image, attribute, object_, _ = next(row for row in rows if row[3] == "train")
    ImageOps.mirror(Image.open(products / image)).save(copy := products / "copy.jpg")
    rows.append((copy, attribute, object_, "test"))
    table = write_table(products / "labels.csv", rows, "image,attribute,object,set")
    assert run_data_check(capsys, table)["leaks"] == 1
    assert get_splits_by_image(load_path(table))[copy] == "test"
    assert "1 of the 23 validation and test images has a near-duplicate" in capsys.readouterr().err


def test_saved_split_is_kept_and_leaks_are_counted(products, capsys):
    originals = write_augmented_copies(products)
    save_generated_split(before := load_path(products))
    leaked = next(copy for copy in originals if copy in before.train.images)
    saved = json.loads((path := products / "trident-split.json").read_text())
    saved["images"] = [
        entry.replace("train", "test", entry.endswith(leaked.name)) for entry in saved["images"]
    ]
    path.write_text(json.dumps(saved))
    result = run_data_check(capsys, products)
    assert result["leaks"] == 1
    assert f"delete {path}" in result["notes"][0]
    expected = get_splits_by_image(before) | {leaked: "test"}
    assert get_splits_by_image(load_path(products)) == expected


def test_validation_split_of_release_2_is_reproduced(products):
    rows = []
    for number, attribute, object_, split in make_catalog():
        labels = attribute, object_, "test" if split == "test" else "train"
        image = draw_product(number)
        for suffix, variant in (("a", image), ("b", image), ("c", ImageOps.mirror(image))):
            variant.save(products / f"{number}{suffix}.{'bmp' if suffix == 'b' else 'ppm'}")
        rows += [(f"{number}{name}", *labels) for name in ("a.ppm", "b.bmp", "c.ppm")]
    table = str(write_table(products / "labels.csv", rows, "image,attribute,object,set"))
    expected = "954a06dc5f1ccd5e"  # as release 0.2 computes it
    assert compute_fingerprint(load_dataset(table)) != expected
    dataset = load_dataset(table, is_expected=lambda data: compute_fingerprint(data) == expected)
    assert compute_fingerprint(dataset) == expected


def test_rows_of_group_are_in_one_split(tmp_path, capsys):
    rows = [(f"{n}.png", a, o, f"shoot {n // 3}" if n % 7 else "") for n, a, o, _ in make_catalog()]
    for image, *_ in rows:
        write_image(tmp_path / image)
    table = write_table(tmp_path / "labels.csv", rows, "image,attribute,object,Group")
    run_data_check(capsys, table, "--save-split", tmp_path / "split.csv")
    splits = get_splits_by_image(dataset := load_path(table))
    group_splits = {(group, splits[tmp_path / image]) for image, _, _, group in rows if group}
    assert len(group_splits) == len(dict(group_splits))
    assert load_path(tmp_path / "split.csv").splits == dataset.splits

    rows = [(*row[:3], row[2]) for row in rows]
    table = write_table(tmp_path / "wide.csv", rows, "image,attribute,object,group")
    assert "join the 50 images into 3 groups" in get_load_error(table)
