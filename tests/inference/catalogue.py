"""A small table of generated images, which tests edit as a user would."""

import csv

import numpy as np
from PIL import Image

COLOURS = {"red": (230, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 230), "grey": (99,) * 3}
PATTERNS = ("rows", "columns", "plain", "dots")


class Catalogue:
    """A table of generated images. `rows` has each one's name, attribute, object and any split."""

    def __init__(self, directory):
        self.directory, self.rows, self._rng = directory, [], np.random.default_rng(0)
        self.path, self._image_count = directory / "labels.csv", 0
        directory.mkdir()

    def add_images(self, attribute, object_, count, *split):
        rows = []
        for _ in range(count):
            pixels = np.tile(np.array(COLOURS.get(attribute, (230, 230, 30)), float), (32, 32, 1))
            is_dark = np.arange(32) % 8 < 4
            masks = {"rows": is_dark[:, None], "columns": is_dark, "dots": np.outer(*[is_dark] * 2)}
            pixels[np.broadcast_to(masks.get(object_, False), (32, 32))] = 0
            pixels += self._rng.normal(0, 30, (8, 8, 1)).repeat(4, 0).repeat(4, 1)
            name, self._image_count = f"{self._image_count}.png", self._image_count + 1
            Image.fromarray(pixels.clip(0, 255).astype("u1")).save(self.directory / name)
            rows.append([name, attribute, object_, *split])
        self.rows += rows
        return rows

    def add_copy(self, row, *cells):
        """Add a near-duplicate of `row`, whose cells after the name are replaced by any `cells`."""
        name = f"copy-{row[0]}.bmp"
        Image.open(self.directory / row[0]).save(self.directory / name)
        self.rows.append([name, *(cells or row[1:])])
        return name

    def write_table(self, name="labels.csv"):
        header = ["image", "attribute", "object", "set"][: len(self.rows[0])]
        with (self.directory / name).open("w", newline="") as file:
            csv.writer(file).writerows([header, *self.rows])
        return self.directory / name

    def find_rows(self, splits, split_name):
        return [row for row in self.rows if splits.get(row[0]) == split_name]


def create_catalogue(directory):
    """Return 7 images of each of 4 × 4 pairs."""
    catalogue = Catalogue(directory)
    for attribute in COLOURS:
        for object_ in PATTERNS:
            catalogue.add_images(attribute, object_, 7)
    return catalogue
