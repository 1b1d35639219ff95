"""The CPU seconds of `trident update` with 10% more images, against those of its sweep.

    python benchmarks/update.py (--dataset D [--stride N] | --images N) --work DIR -- SWEEP_FLAGS

The sweep starts with an empty cache, on a table of ten elevenths of the images, with no split. The
update gets the whole table. Both include their extraction and all their processes. `--images`
generates noisy images of 10 × 10 pairs, and also times `trident data audit` on the warm cache.
It uses DINOv2-small at 14 px, so that the commands' own work dominates.
"""

import csv
import json
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from commands import measure_cpu_seconds
from PIL import Image
from timing import create_parser, print_result

from trident.data.load import load_without_generated_split

GENERATED_IMAGE_FLAGS = ["--backbone", "facebook/dinov2-small", "--image-size", "14"]


def generate_rows(directory: Path, image_count: int) -> list[tuple[Path, str, str]]:
    """The attribute is a colour, and the object is a pattern of 7 × 7 blocks."""
    directory.mkdir()
    rng, rows = np.random.default_rng(0), []
    colours, patterns = rng.uniform(60, 255, (10, 3)), rng.random((10, 7, 7, 1)) > 0.5
    for index in range(image_count):
        attribute, object_ = rng.integers(10, size=2)
        blocks = patterns[object_] * colours[attribute] + rng.normal(0, 50, (7, 7, 3))
        pixels = blocks.repeat(4, 0).repeat(4, 1).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(path := directory / f"{index}.png")
        rows.append((path, f"colour{attribute}", f"pattern{object_}"))
    return rows


def write_table(path: Path, rows: Sequence[tuple[Path, str, str]]) -> str:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "attribute", "object"), *rows])
    return str(path)


def main() -> None:
    parser = create_parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--dataset")
    source.add_argument("--images", type=int, metavar="N")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth image of --dataset")
    parser.add_argument("--work", type=Path, required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    (work_directory := args.work.resolve()).mkdir(parents=True)
    if args.dataset:
        split = load_without_generated_split(args.dataset).merge_splits().train
        rows = [(image, *label) for image, label in zip(split.images, split.labels, strict=True)]
        rows = rows[:: args.stride]
    else:
        rows = generate_rows(work_directory / "images", args.images)
        args.flags += GENERATED_IMAGE_FLAGS
    random.Random(0).shuffle(rows)
    old_table = write_table(work_directory / "old.csv", rows[: len(rows) * 10 // 11])
    new_table = write_table(work_directory / "new.csv", rows)
    sweep, cache = work_directory / "sweep", work_directory / "cache"
    commands = {
        "sweep": ["sweep", "--dataset", old_table, *args.flags, "--out", str(sweep)],
        "update": ["update", str(sweep), "--dataset", new_table],
        "update, unchanged": ["update", str(sweep)],
    }
    if args.images:
        output = str(work_directory / "audit")
        commands["audit"] = ["data", "audit", new_table, *GENERATED_IMAGE_FLAGS, "--out", output]
    seconds = {name: measure_cpu_seconds(c, cache, args.core) for name, c in commands.items()}
    members = json.loads((sweep / "updates/latest/update.json").read_text())["members"]
    result = {"images": len(rows), **seconds, "ratio": seconds["update"] / seconds["sweep"]}
    print_result(result | {"winner": members}, args.json)


if __name__ == "__main__":
    main()
