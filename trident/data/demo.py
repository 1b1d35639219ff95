"""The synthetic demo dataset: 8 colours and textures × 8 shapes, identical on every machine.

Any change to the order of the random draws changes the images, and requires a new DEMO_VERSION.
"""

import colorsys
import math
import tempfile
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from trident.data.auxiliary_file import AUXILIARY_FILE, write_auxiliary
from trident.data.readers.standard_layout import write_layout
from trident.files import get_cache_directory

DEMO_VERSION = 1

_Color = tuple[int, int, int]
_Polygon = list[complex]  # vertices near or inside the unit circle; the imaginary axis points down

_SUPERSAMPLING = 2  # images are drawn larger and then reduced, for anti-aliasing
_CANVAS_SIZE = 96 * _SUPERSAMPLING
_HUES = {"red": 0.0, "yellow": 0.15, "green": 0.33, "blue": 0.61, "purple": 0.78}

# Model-labelled. A pair's auxiliary attributes are two for its attribute and one for its shape.
_AUXILIARY_BY_ATTRIBUTE = {
    "red": ("crimson", "warm"),
    "yellow": ("golden", "warm"),
    "green": ("emerald", "cool"),
    "blue": ("azure", "cool"),
    "purple": ("violet", "rich"),
    "striped": ("banded", "patterned"),
    "dotted": ("spotted", "patterned"),
    "checkered": ("tiled", "patterned"),
}
_AUXILIARY_BY_SHAPE = {
    "circle": "round",
    "square": "boxy",
    "triangle": "pointed",
    "star": "spiky",
    "cross": "angular",
    "ring": "hollow",
    "heart": "rounded",
    "crescent": "curved",
}
# Two diagonals of the attribute × shape grid are unseen, so each label is in one unseen pair of
# the validation split and one of the test split.
_UNSEEN_SPLIT_BY_DIAGONAL = {0: "val", 3: "test"}


def ensure_demo_directory() -> Path:
    """Return the demo dataset's directory in the cache, generating it on first use."""
    directory = get_cache_directory() / "datasets" / f"demo-{DEMO_VERSION}"
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".demo.", dir=directory.parent) as temporary:
            generate_demo(staging_directory := Path(temporary, "demo"))
            try:
                staging_directory.rename(directory)
            except OSError:
                # Another process may have generated the same dataset in the meantime.
                if not directory.exists():
                    raise
    return directory


def generate_demo(directory: Path, images_per_pair: int = 21) -> None:
    """Write the standard layout, with `images_per_pair` training images for each seen pair."""
    held_out_count = max(1, images_per_pair * 2 // 7)
    entries, auxiliary = [], {}
    for row, (attribute, attribute_words) in enumerate(_AUXILIARY_BY_ATTRIBUTE.items()):
        for column, (shape, shape_word) in enumerate(_AUXILIARY_BY_SHAPE.items()):
            if unseen_split := _UNSEEN_SPLIT_BY_DIAGONAL.get((column - row) % len(_SHAPES)):
                # There are 6 seen pairs per unseen pair, so this balances the image counts.
                counts = {unseen_split: 6 * held_out_count}
            else:
                counts = {"train": images_per_pair, "val": held_out_count, "test": held_out_count}
                auxiliary[attribute, shape] = (*attribute_words, shape_word)
            (directory / "images" / f"{attribute}_{shape}").mkdir(parents=True, exist_ok=True)
            for split_name, count in counts.items():
                for index in range(count):
                    relative_path = f"{attribute}_{shape}/{split_name}-{index}.jpg"
                    image = _draw_image(attribute, shape, Random(relative_path))
                    image.save(directory / "images" / relative_path, quality=90)
                    entries.append((relative_path, (attribute, shape), split_name))
    write_layout(directory, entries)
    write_auxiliary(directory / AUXILIARY_FILE, auxiliary)


def _make_unit_vector(turns: float) -> complex:
    """Return the unit vector at an angle of `turns`, where 1 is a full circle."""
    return complex(math.cos(turns * math.tau), math.sin(turns * math.tau))


def _make_arc(radius: float, start: float = 0, end: float = 1, center: complex = 0) -> _Polygon:
    """Return the vertices of an arc from angle `start` to angle `end`, both in turns."""
    angles = (start + (end - start) * step / 32 for step in range(33))
    return [center + radius * _make_unit_vector(angle) for angle in angles]


_SHAPES: dict[str, _Polygon] = {
    "circle": _make_arc(0.85),
    "square": [_make_unit_vector(corner / 4 + 1 / 8) for corner in range(4)],
    "triangle": [1.1 * _make_unit_vector(corner / 3 - 1 / 4) + 0.15j for corner in range(3)],
    "star": [
        (0.5 if corner % 2 else 1.1) * _make_unit_vector(corner / 10 - 1 / 4)
        for corner in range(10)
    ],
    "cross": [
        vertex * 1j**arm for arm in range(4) for vertex in (1 - 0.33j, 1 + 0.33j, 0.33 + 0.33j)
    ],
    "ring": _make_arc(0.95) + _make_arc(0.45, 1, 0),
    "heart": [
        *_make_arc(0.5, 3 / 8, 7 / 8, -0.4 - 0.3j),
        *_make_arc(0.5, 5 / 8, 9 / 8, 0.4 - 0.3j),
        0.9j,
    ],
    "crescent": _make_arc(1, 1 / 7, 6 / 7) + _make_arc(0.8, 0.78, 0.22, 0.48),
}


def _draw_image(attribute: str, shape: str, rng: Random) -> Image.Image:
    """Draw one coloured or textured shape on a cluttered background."""
    image = _draw_background(rng)
    radius = rng.uniform(0.27, 0.42) * _CANVAS_SIZE
    center = complex(*(rng.uniform(radius, _CANVAS_SIZE - radius) for _ in range(2)))
    stretch, rotation = rng.uniform(0.87, 1.15), _make_unit_vector(rng.uniform(-0.08, 0.08))
    polygon = [
        complex(vertex.real * stretch, vertex.imag / stretch) * rotation
        for vertex in _SHAPES[shape]
    ]
    mask = Image.new("L", image.size)
    _fill_polygon(mask, polygon, center, radius, 255)

    if attribute in _HUES:
        hue = _HUES[attribute] + rng.uniform(-0.03, 0.03)
        image.paste(_sample_color(rng, hue, (0.55, 1), (0.65, 1)), mask=mask)
    else:
        # A texture gets a random hue, so that colour alone does not determine the attribute.
        hue = rng.random()
        image.paste(_sample_color(rng, hue, (0, 0.6), (0.8, 1)), mask=mask)
        texture_mask = Image.fromarray(np.asarray(mask) * _make_texture(attribute, rng))
        image.paste(_sample_color(rng, hue, (0.2, 1), (0.1, 0.5)), mask=texture_mask)

    for _ in range(2):
        endpoints = [rng.uniform(0, _CANVAS_SIZE) for _ in range(4)]
        color = _sample_color(rng, rng.random(), (0, 0.7), (0.2, 0.9))
        ImageDraw.Draw(image).line(endpoints, color, width=3)
    return image.reduce(_SUPERSAMPLING)


def _draw_background(rng: Random) -> Image.Image:
    """Draw four large, desaturated distractor shapes and six small, saturated ones."""
    background_color = _sample_color(rng, rng.random(), (0, 0.3), (0.3, 0.8))
    image = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), background_color)
    distractors = [((0.2, 0.5), (0, 0.3))] * 4 + [((0.04, 0.1), (0.2, 0.9))] * 6
    for radius_range, saturation_range in distractors:
        rotation = _make_unit_vector(rng.random())
        polygon = [vertex * rotation for vertex in rng.choice(list(_SHAPES.values()))]
        center = complex(rng.random(), rng.random()) * _CANVAS_SIZE
        color = _sample_color(rng, rng.random(), saturation_range, (0.35, 0.75))
        _fill_polygon(image, polygon, center, rng.uniform(*radius_range) * _CANVAS_SIZE, color)
    return image


def _make_texture(texture: str, rng: Random) -> np.ndarray:
    """Return a Boolean mask of `texture`, with a random direction and period."""
    wave = _make_unit_vector(rng.random()) * math.tau / (rng.uniform(0.11, 0.17) * _CANVAS_SIZE)
    x = np.arange(_CANVAS_SIZE, dtype=np.float32)
    y = x[:, None]
    along, across = np.sin(x * wave.real + y * wave.imag), np.sin(y * wave.real - x * wave.imag)
    if texture == "striped":
        return along > 0
    return along + across > 0.7 if texture == "dotted" else along * across > 0


def _fill_polygon(
    image: Image.Image, polygon: _Polygon, center: complex, radius: float, fill: _Color | int
) -> None:
    points = [center + radius * vertex for vertex in polygon]
    ImageDraw.Draw(image).polygon([(point.real, point.imag) for point in points], fill)


def _sample_color(
    rng: Random, hue: float, saturation_range: tuple[float, float], value_range: tuple[float, float]
) -> _Color:
    levels = colorsys.hsv_to_rgb(hue % 1, rng.uniform(*saturation_range), rng.uniform(*value_range))
    red, green, blue = (round(255 * level) for level in levels)
    return red, green, blue
