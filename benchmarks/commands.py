"""Each command's CPU seconds on one core, on the demo dataset or on one of C-GQA's size.

    python benchmarks/commands.py --size demo|cgqa --work DIR [--core N] [--json]

The large dataset has C-GQA's numbers of images, words and pairs, and its images are noise. The
image size is 28 pixels and TRIDENT trains for one epoch, so that the commands' overhead dominates.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from reading import write_dataset
from sweep import poll_cpu_seconds
from timing import create_parser, print_result

from trident.data.demo import generate_demo
from trident.data.load import load_dataset

SOURCE_FLAGS = ["--backbone", "facebook/dinov2-small", "--image-size", "28", "--no-smoothing"]
SWEEP_FLAGS = ["--epochs", "1", "--trials", "2", "--confirm-seeds", "1", "--views", "pooled"]


def write_noise_dataset(directory: Path) -> None:
    write_dataset(directory, scale=1)
    rng = np.random.default_rng(0)
    for path in sorted((directory / "images").iterdir()):
        Image.fromarray(rng.integers(0, 256, (28, 28, 3), np.uint8)).save(path)


def list_commands(dataset: Path, work_directory: Path) -> dict[str, list[str]]:
    sweep, model, trained = (str(work_directory / n) for n in ("sweep", "sweep/model", "trained"))
    dataset_flags, images = ["--dataset", str(dataset), *SOURCE_FLAGS], dataset / "images"
    image = str(next(path for path in images.rglob("*") if path.is_file()))
    phrase = " ".join(load_dataset(str(dataset)).train.pairs[0])
    return {
        "data check": ["data", "check", str(dataset)],
        "prepare": ["prepare", *dataset_flags],
        "train": ["train", *dataset_flags, "--epochs", "1", "--out", trained],
        "sweep": ["sweep", *dataset_flags, *SWEEP_FLAGS, "--out", sweep],
        "sweep, finished": ["sweep", "--out", sweep],
        "status": ["status", sweep],
        "report": ["report", sweep],
        "compare": ["compare", sweep, trained],
        "evaluate": ["evaluate", model],
        "predict": ["predict", model, image],
        "retrieve": ["retrieve", model, phrase, str(images)],
        "retrieve, cached": ["retrieve", model, phrase, str(images)],
        "refit": ["refit", sweep],
    }


def measure_cpu_seconds(arguments: list[str], cache_directory: Path, core: int) -> float:
    """Return the CPU seconds of a command and its descendants."""
    command = ["taskset", "-c", str(core), sys.executable, "-m", "trident", *arguments]
    environment, seconds_by_pid = os.environ | {"TRIDENT_HOME": str(cache_directory)}, {}
    with psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            poll_cpu_seconds(driver, seconds_by_pid)
            time.sleep(0.25)
    if driver.returncode:
        raise SystemExit(driver.returncode)
    return sum(seconds_by_pid.values())


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--size", choices=("demo", "cgqa"), required=True)
    parser.add_argument("--work", type=Path, required=True, metavar="DIR", help="a new directory")
    parser.add_argument("--core", type=int, default=0)
    args = parser.parse_args()
    (work_directory := args.work.resolve()).mkdir(parents=True)
    dataset = work_directory / "data"
    {"demo": generate_demo, "cgqa": write_noise_dataset}[args.size](dataset)
    seconds = {
        name: measure_cpu_seconds(arguments, work_directory / "cache", args.core)
        for name, arguments in list_commands(dataset, work_directory).items()
    }
    print_result(seconds, args.json)


if __name__ == "__main__":
    main()
