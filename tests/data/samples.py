"""Factories for small datasets on disk, and helpers that load them."""

import csv
import hashlib
import io
import json
from itertools import product

import pytest
import torch
from PIL import Image

from trident.cli.main import main
from trident.data.load import load_dataset
from trident.data.readers.standard_layout import METADATA_FILE, write_layout
from trident.errors import InputError

ROWS = [
    ("red_shoe/0.png", ("red", "shoe"), "train"),
    ("red_shoe/1.png", ("red", "shoe"), "val"),
    ("blue_hat/2.png", ("blue", "hat"), "train"),
    ("blue_hat/3.png", ("blue", "hat"), "test"),
    ("red_hat/4.png", ("red", "hat"), "val"),
    ("blue_shoe/5.png", ("blue", "shoe"), "test"),
]


def make_image_bytes(key):
    """Return a 4 × 4 PNG whose pixels depend on `key`."""
    file = io.BytesIO()
    Image.frombytes("RGB", (4, 4), hashlib.sha384(key.encode()).digest()).save(file, "PNG")
    return file.getvalue()


def write_image(path, key=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(make_image_bytes(key or f"{path.parent.name}/{path.name}"))


def write_standard_dataset(directory, rows=ROWS):
    for image, _, _ in rows:
        write_image(directory / "images" / image, image)
    write_layout(directory, rows)
    return directory


def append_records(directory, *rows):
    torch.save(
        [*torch.load(directory / METADATA_FILE, weights_only=True), *rows],
        directory / METADATA_FILE,
    )


def make_record(image, attribute, object_, split_name):
    return {"image": image, "attr": attribute, "obj": object_, "set": split_name}


def get_contents(dataset):
    """Return each split's pairs, digests and labels, which do not depend on file paths."""
    splits = dataset.train, dataset.val, dataset.test
    return [
        (split.pairs, sorted(zip(split.digests, split.labels, strict=True))) for split in splits
    ]


def load_path(path):
    return load_dataset(str(path))


def get_load_error(path):
    with pytest.raises(InputError) as error:
        load_path(path)
    return str(error.value)


def read_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def run_data_check(capsys, *arguments):
    """Return the output of `trident data check --json`."""
    capsys.readouterr()
    assert main(["data", "check", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def get_splits_by_image(dataset):
    return {image: name for name, split in dataset.splits.items() for image in split.images}


def get_split_sizes(result):
    return [result[name]["images"] for name in ("train", "val", "test")]


def write_table(path, rows, header="image,attribute,object"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def make_catalog():
    """Return (id, attribute, object, split) for 28 train, 11 val and 11 test images."""
    unseen_splits = {("red", "hat"): ["val"] * 4, ("blue", "cup"): ["test"] * 4}
    pairs = product(("red", "blue", "green"), ("hat", "cup", "shoe"))
    seen_splits = ["train"] * 4 + ["val", "test"]
    rows = [(*pair, name) for pair in pairs for name in unseen_splits.get(pair, seen_splits)]
    return [(number, *row) for number, row in enumerate(rows, 100)]


def write_catalog_images(directory):
    """Write `directory/ID.png` for each row of `make_catalog`."""
    for image_id, *_ in make_catalog():
        write_image(directory / f"{image_id}.png", str(image_id))


def get_counts(result):
    """Return the numbers of attributes, objects and images in a `run_data_check` result."""
    return result["attributes"], result["objects"], sum(get_split_sizes(result))


def get_check_error(capsys, *arguments):
    """Return the error message of a `trident data check` that must exit with code 2."""
    capsys.readouterr()
    assert main(["data", "check", *map(str, arguments)]) == 2
    return capsys.readouterr().err
