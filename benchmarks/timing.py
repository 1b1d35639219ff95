"""GPU-synchronised timing, and the command-line helpers that the benchmarks share."""

import argparse
import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trident.device import get_compute_dtype, get_default_device


def measure_seconds(function: Callable[[], object]) -> float:
    _synchronize_device()
    start = time.perf_counter()
    function()
    _synchronize_device()
    return time.perf_counter() - start


def measure_medians(
    functions: Mapping[str, Callable[[], object]], repeat_count: int
) -> dict[str, float]:
    """Return each function's median seconds. Calls interleave, so load affects all alike."""
    samples = [
        {name: measure_seconds(function) for name, function in functions.items()}
        for _ in range(repeat_count)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in functions}


def _synchronize_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    device = get_default_device()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    machine = f"{name}, {torch.get_num_threads()} threads, {get_compute_dtype(device)}"
    result = {**result, "machine": machine}
    if as_json:
        print(json.dumps(result))
        return
    for key, value in result.items():
        print(f"{key:28}", f"{value:.4g}" if isinstance(value, float) else value)
