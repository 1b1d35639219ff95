"""Extraction's throughput, from JPEG files to the cache on disk, relative to the bare backbone.

    python benchmarks/extraction.py [--backbone NAME] [--image-size N] [--images N] [--json]
    python benchmarks/extraction.py --int8 native|avx2-vnni|avx512-vnni --images 20

The bare backbone is transformers' own forward pass on pixels that are already on the device, with
the same layers, batches and precision. Extraction stores the embedding and one whole grid of
patches. Loading the model is timed in neither.

With --int8, extraction in int8 is compared with extraction in float32 instead, by CPU time. Except
for `native`, it emulates a CPU without bfloat16 by limiting the libraries' instruction sets.
ONEDNN_VERBOSE=1 lists the kernels that run. On AMD's CPUs, MKL ignores its limit and runs at about
AVX2's speed, so float32 is also timed with oneDNN's matrix products.
"""

import argparse
import hashlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from timing import create_parser, print_result

from trident.backbones.backbone import Backbone, describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.spec import EMBEDDING, REFERENCE_DEPTH
from trident.backbones.towers import ImageEncoder, get_image_encoder
from trident.config.sweep import Sources
from trident.device import enable_mixed_precision, get_default_device, should_use_int8
from trident.features.store import FeatureStore, Segment

PHOTO_SIZE = (500, 375)
LIMIT_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
INSTRUCTION_LIMITS = {
    "avx2-vnni": ("AVX2_VNNI", "avx2", "AVX2_E1"),
    "avx512-vnni": ("AVX512_CORE_VNNI", "avx512", "AVX512_E1"),
}


def write_photos(directory: Path, count: int) -> tuple[Path, ...]:
    """Write smooth shapes plus noise, which cost about as much to decode as photographs."""
    random = np.random.default_rng(0)
    paths = tuple(directory / f"{index}.jpg" for index in range(count))
    for path in paths:
        shapes = Image.fromarray(random.integers(0, 224, (12, 16, 3), np.uint8)).resize(PHOTO_SIZE)
        noise = random.integers(0, 32, (*PHOTO_SIZE[::-1], 3), np.uint8)
        Image.fromarray(np.asarray(shapes) + noise).save(path, quality=90)
    return paths


def create_bare_forward(encoder: ImageEncoder, image_count: int) -> Callable[[], None]:
    network, side = encoder.tower.network, encoder.backbone.image_size
    options = {} if "dino" in network.config.model_type else {"interpolate_pos_encoding": True}
    pixels = torch.randn(encoder.batch_size, 3, side, side, device=encoder.device)

    @torch.no_grad()
    def run_forward() -> None:
        with enable_mixed_precision(encoder.device):
            for start in range(0, image_count, len(pixels)):
                output = network(pixels[: image_count - start], **options)
        output.last_hidden_state[0, 0, 0].item()  # synchronises with the GPU

    return run_forward


def measure_seconds(function: Callable[[], None]) -> dict[str, float]:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    function()
    return {"wall": time.perf_counter() - wall_start, "cpu": time.process_time() - cpu_start}


def extract_features(backbone: Backbone, photos: tuple[Path, ...]) -> None:
    os.environ["TRIDENT_HOME"] = mkdtemp(dir=photos[0].parent)  # an empty cache for each round
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in photos]
    feature_names = [EMBEDDING, backbone.spec.get_patch_feature_name(REFERENCE_DEPTH)]
    FeatureStore(backbone).build_segments(
        [Segment(backbone, digests, feature_names, photos)],
        lambda jobs: ((job, job.run()) for job in jobs),  # keeps the encoder loaded
    )


def measure_throughput(
    backbone: Backbone, photos: tuple[Path, ...], args: argparse.Namespace
) -> dict[str, float | str]:
    if backbone.library != "transformers":
        sys.exit("The bare backbone is transformers' forward pass, so --backbone needs its format.")
    encoder = get_image_encoder(backbone)
    run_bare = create_bare_forward(encoder, args.images)
    run_extraction = partial(extract_features, backbone, photos)
    create_bare_forward(encoder, encoder.batch_size)()  # warm-up
    rounds = [
        (measure_seconds(run_bare), measure_seconds(run_extraction)) for _ in range(args.rounds)
    ]
    return {
        "bare_images_per_second": args.images / median(bare["wall"] for bare, _ in rounds),
        "images_per_second": args.images / median(full["wall"] for _, full in rounds),
        "of_bare": median(bare["wall"] / full["wall"] for bare, full in rounds),
        # CPU time ignores overlap between threads, but is less sensitive to other processes.
        "of_bare_by_cpu_time": median(bare["cpu"] / full["cpu"] for bare, full in rounds),
    }


def emulate_cpu(name: str) -> None:
    limits = dict(zip(LIMIT_VARIABLES, INSTRUCTION_LIMITS[name], strict=True))
    if not limits.items() <= os.environ.items():  # the libraries read them when they load
        os.execve(sys.executable, sys.orig_argv, os.environ | limits)
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False}
    torch.cpu.get_capabilities = lambda: capabilities


def apply_onednn_linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def measure_int8_speedup(
    backbone: Backbone, photos: tuple[Path, ...], args: argparse.Namespace
) -> dict[str, float | str]:
    if not should_use_int8(get_default_device()):
        sys.exit("This device does not use int8. It needs a CPU with VNNI and without bfloat16.")
    with patch.dict(os.environ, TRIDENT_INT8="0"):
        float32_encoder = ImageEncoder(backbone)
    start = time.process_time()
    int8_encoder = ImageEncoder(backbone)
    load_seconds = time.process_time() - start
    variants = {
        "int8": (int8_encoder, torch.nn.functional.linear),
        "float32": (float32_encoder, torch.nn.functional.linear),
        "onednn_float32": (float32_encoder, apply_onednn_linear),
    }

    def measure_variant(name: str, images: tuple[Path, ...]) -> float:
        encoder, linear = variants[name]
        with (
            patch("trident.features.jobs.get_image_encoder", return_value=encoder),
            patch("torch.nn.functional.linear", linear),
        ):
            return measure_seconds(partial(extract_features, backbone, images))["cpu"] / len(images)

    for name in variants:
        measure_variant(name, photos[:1])  # warm-up
    rounds = [
        {name: measure_variant(name, photos) for name in variants} for _ in range(args.rounds)
    ]
    return {
        "int8_seconds_per_image": median(seconds["int8"] for seconds in rounds),
        "float32_seconds_per_image": median(seconds["float32"] for seconds in rounds),
        **{
            f"speedup_over_{name}": median(seconds[name] / seconds["int8"] for seconds in rounds)
            for name in ("float32", "onednn_float32")
        },
        "int8_load_seconds": load_seconds,
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--backbone", default=Sources().backbone[0])
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--images", type=int, default=256, help="use a few thousand on a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--int8", choices=["native", *INSTRUCTION_LIMITS])
    args = parser.parse_args()
    if args.int8 in INSTRUCTION_LIMITS:
        emulate_cpu(args.int8)
    with TemporaryDirectory() as directory:
        os.environ["TRIDENT_HOME"] = directory
        backbone = describe_backbone(pin_model(args.backbone), args.image_size)
        measure = measure_int8_speedup if args.int8 else measure_throughput
        result = measure(backbone, write_photos(Path(directory), args.images), args)
    print_result(result, args.json)


if __name__ == "__main__":
    main()
