"""Measure how the time to load a dataset scales, from C-GQA's row count to ten times that.

Each row has its own tiny image, so the time excludes the decoding of photographs.
"""

import argparse
import io
import json
import os
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path
from random import Random

from PIL import Image

from trident.data.catalog import BENCHMARKS
from trident.data.dataset import Pair
from trident.data.load import load_dataset
from trident.data.readers.standard_layout import write_layout

CGQA = BENCHMARKS["cgqa"]
ROW_COUNT = sum(images for _, _, images in CGQA.counts.values())
PAIR_COUNT = CGQA.counts["train"][0] + sum(unseen for _, unseen, _ in CGQA.counts.values())


def write_dataset(directory: Path, scale: float) -> int:
    """Write the standard layout and a table with no split, and return the row count."""
    random, png = Random(0), io.BytesIO()
    Image.new("RGB", (8, 8)).save(png, "PNG")
    grid = random.sample(range(CGQA.attributes * CGQA.objects), round(PAIR_COUNT * scale))
    pairs = [(f"a{cell % CGQA.attributes}", f"o{cell // CGQA.attributes}") for cell in grid]
    rows: list[tuple[str, Pair, str]] = []
    (directory / "images").mkdir(parents=True)
    for number in range(round(ROW_COUNT * scale)):
        cycle_index, pair_index = divmod(number, len(pairs))
        seen_split = ("train", "train", "val", "test")[cycle_index % 4]
        name = {0: "val", 1: "test"}.get(pair_index % 8, seen_split)
        rows.append((f"{number}.png", pairs[pair_index], name))
        (directory / "images" / f"{number}.png").write_bytes(png.getvalue() + b"%d" % number)
    write_layout(directory, rows)
    lines = (f"images/{image},{attribute},{object_}\n" for image, (attribute, object_), _ in rows)
    (directory / "labels.csv").write_text("image,attribute,object\n" + "".join(lines))
    return len(rows)


def measure_load_seconds(source: Path) -> float:
    start = time.process_time()
    with redirect_stderr(io.StringIO()):
        load_dataset(str(source))
    return time.process_time() - start


def measure_scale(scale: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["TRIDENT_HOME"] = f"{temporary_directory}/cache"
        directory = Path(temporary_directory, "set")
        result: dict[str, float] = {"rows": write_dataset(directory, scale)}
        for layout, source in (("layout", directory), ("table", directory / "labels.csv")):
            result |= {
                f"{layout}_{load}": measure_load_seconds(source) for load in ("first", "again")
            }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=10, help="the larger size, as a multiple of C-GQA"
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    small, large = measure_scale(args.scale / 10), measure_scale(args.scale)
    growth = {name: large[name] / small[name] for name in small}
    if args.json:
        print(json.dumps({"small": small, "large": large, "growth": growth}))
        return
    print(f"{'CPU-seconds':14}{small['rows']:>10,} rows{large['rows']:>10,} rows{'growth':>10}")
    for name in list(small)[1:]:
        print(f"{name:14}{small[name]:15.1f}{large[name]:15.1f}{growth[name]:9.1f}×")


if __name__ == "__main__":
    main()
