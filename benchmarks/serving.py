"""`trident predict` against the predict.py of `trident export`, each as a new process.

    python benchmarks/serving.py agreement MODEL ONNX_DIR [--images N]   # on the test split
    python benchmarks/serving.py cold-start MODEL ONNX_DIR               # one test image
    python benchmarks/serving.py scale MODEL ONNX_DIR --images N         # generated images

--python is the interpreter of predict.py, such as that of a venv with only its three packages.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

# This process imports neither torch nor numpy: a child's peak memory starts at its parent's.
LIST_TEST_IMAGES = """
import sys
from trident import Recognizer
from trident.inference.scoring import load_evaluation_split
split, _ = load_evaluation_split(Recognizer(sys.argv[1])._model, None, "test", None)
print(*split.images, sep="\\n")
"""
GENERATE_IMAGES = """
import pathlib, sys
from trident.data.demo import generate_demo
generate_demo(pathlib.Path(sys.argv[1]), images_per_pair=4)
"""
COLD_START_REPEAT_COUNT = 3


def run_command(*arguments: object) -> tuple[bytes, float, float]:
    """Return the standard output, the CPU seconds and the peak memory in MB."""
    command = list(map(str, arguments))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(command[:6])}")
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def list_test_images(model: Path, count: int | None) -> list[str]:
    """Return the first `count` images of the test split, or all of them."""
    return (
        run_command(sys.executable, "-c", LIST_TEST_IMAGES, model)[0].decode().splitlines()[:count]
    )


def print_agreement(commands: dict[str, list[object]], images: Sequence[str]) -> None:
    best_pairs = []
    for name, command in commands.items():
        output, seconds, _ = run_command(*command, *images, "--top-k", 1, "--json")
        best_pairs.append([entry["pairs"][0] for entry in json.loads(output)["predictions"]])
        print(f"{name}: {seconds:.1f} CPU seconds")
    rows = list(zip(*best_pairs, strict=True))
    for keys in (("attribute", "object"), ("familiar",)):
        count = sum(all(a[key] == b[key] for key in keys) for a, b in rows)
        print(f"same {' and '.join(keys)}: {count} of {len(rows)}")
    difference = fmean(abs(a["probability"] - b["probability"]) for a, b in rows)
    print(f"mean difference in probability: {difference:.4f}")


def print_cold_start(commands: dict[str, list[object]], image: str) -> None:
    samples = [
        [run_command(*command, image)[1:] for command in commands.values()]
        for _ in range(COLD_START_REPEAT_COUNT)
    ]
    for name, results in zip(commands, zip(*samples, strict=True), strict=True):
        seconds, megabytes = map(median, zip(*results, strict=True))
        print(f"{name}: {seconds:.2f} CPU seconds, {megabytes:,.0f} MB")


def print_scale(commands: dict[str, list[object]], image_count: int) -> None:
    with TemporaryDirectory() as name:
        run_command(sys.executable, "-c", GENERATE_IMAGES, demo := Path(name, "demo"))
        (directory := Path(name, "images")).mkdir()
        sources = sorted(path for path in (demo / "images").rglob("*") if path.is_file())
        for index, source in enumerate(islice(cycle(sources), image_count)):
            (directory / f"{index}{source.suffix}").hardlink_to(source)
        flags = ["--csv", Path(name, "tags.csv"), "--precision", 0.9], ["--json"]
        for (label, command), extra_flags in zip(commands.items(), flags, strict=True):
            _, seconds, megabytes = run_command(*command, directory, *extra_flags)
            print(
                f"{label} {extra_flags[0]}: {seconds:.1f} CPU seconds, {megabytes:,.0f} MB",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=("agreement", "cold-start", "scale"))
    parser.add_argument("model", type=Path)
    parser.add_argument("onnx_directory", type=Path)
    parser.add_argument("--images", type=int)
    parser.add_argument("--python", default=sys.executable)
    args = parser.parse_args()
    commands = {
        "trident predict": [sys.executable, "-m", "trident", "predict", args.model],
        "predict.py": [args.python, "-I", args.onnx_directory / "predict.py"],
    }
    if args.measurement == "agreement":
        print_agreement(commands, list_test_images(args.model, args.images))
    elif args.measurement == "cold-start":
        print_cold_start(commands, *list_test_images(args.model, 1))
    else:
        print_scale(commands, args.images or 300)


if __name__ == "__main__":
    main()
