"""A very small dataset in the standard layout: noisy coloured stripes."""

import json

import numpy as np
import torch
from PIL import Image

COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "dark_blue": (20, 30, 160)}
PATTERNS = ("rows", "columns", "plain")
PAIRS = [(colour, pattern) for colour in COLOURS for pattern in PATTERNS]
UNSEEN = {"val": [("red", "rows")], "test": [("green", "columns")]}
UNLISTED = ("dark_blue", "plain")
SEEN = [pair for pair in PAIRS if pair not in [*UNSEEN["val"], *UNSEEN["test"], UNLISTED]]


def write_photos(directory, per_pair=3, auxiliary=True):
    random, rows = np.random.default_rng(0), []
    (directory / "images").mkdir(parents=True)
    (directory / "compositional-split-natural").mkdir()
    for split in ("train", "val", "test"):
        pairs = SEEN + UNSEEN.get(split, [])
        lines = "".join(f"{colour} {pattern}\n" for colour, pattern in pairs)
        (directory / "compositional-split-natural" / f"{split}_pairs.txt").write_text(lines)
        for colour, pattern in pairs * per_pair:
            name = f"{split}-{len(rows):03}.png"
            _draw_image(COLOURS[colour], pattern, random).save(directory / "images" / name)
            rows.append({"image": name, "attr": colour, "obj": pattern, "set": split})
    torch.save(rows, directory / "metadata_compositional-split-natural.t7")
    if auxiliary:
        (directory / "aux_label").mkdir()
        lines = [json.dumps({f"{a} {o}": ["vivid", "noisy", f"{o}like"]}) for a, o in SEEN]
        (directory / "aux_label" / "aux_label.jsonl").write_text("\n".join(lines))
    return directory


def _draw_image(colour, pattern, random):
    pixels = np.tile(np.array(colour, float), (24, 32, 1))
    if pattern == "rows":
        pixels[np.arange(24) % 8 < 4] = 255
    if pattern == "columns":
        pixels[:, np.arange(32) % 8 < 4] = 0
    return Image.fromarray((pixels + random.normal(0, 60, pixels.shape)).clip(0, 255).astype("u1"))
