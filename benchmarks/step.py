"""The time of a training step, of its matmuls alone, and of the plain float32 implementation.

    python benchmarks/step.py [--shape cgqa|mit-states|vaw-czsl|fashion] [--json]

Every step uses the paper's batch size. The ViT, which the plain implementation would run at every
step without a cache, is timed on a few images and scaled up. On one core, a benchmark dataset's
shape takes six minutes and 15 GB. --quick extrapolates the plain step from two small batches,
which underestimates it, because they fit in the CPU's caches.
"""

from collections.abc import Callable
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from plain import build_plain_model, run_plain_step
from shapes import SHAPES, DatasetShape, create_random_data
from timing import create_parser, measure_medians, measure_seconds, print_result
from torch import nn

from trident.device import get_compute_dtype
from trident.families.trident.model import ROLE_COUNT, TripletBatch
from trident.families.trident.trainer import TridentTrainer

_SMALL_BATCH_SIZES = (2, 10)
_VIT_IMAGE_COUNTS = {"cpu": 2, "cuda": 128}


def create_matmul_step(
    shape: DatasetShape, batch_size: int, device: torch.device
) -> Callable[[], None]:
    """Return a function that computes fc1, the folded layer and its weight gradient in place."""
    row_count, width = batch_size * shape.patch_count, shape.hidden_size
    hidden_width = shape.connector_dim or width

    def sample_matrix(*size: int) -> torch.Tensor:
        return torch.randn(size, dtype=get_compute_dtype(device), device=device)

    tokens, hidden, z = (sample_matrix(row_count, n) for n in (width, hidden_width, width))
    fc1, folded = sample_matrix(hidden_width, width) / 32, sample_matrix(width, hidden_width) / 64
    gradient = torch.empty_like(folded)

    def run_matmuls() -> None:
        for _ in range(ROLE_COUNT):
            if shape.connector_dim:
                torch.mm(tokens, fc1.T, out=hidden)
            torch.mm(hidden, folded.T, out=z)
            torch.mm(z.T, hidden, out=gradient)

    return run_matmuls


def measure_vit_seconds(shape: DatasetShape, device: torch.device) -> float:
    """Return the seconds per image of a random float32 ViT's layers, without gradients."""
    d, image_count = shape.hidden_size, _VIT_IMAGE_COUNTS[device.type]
    layer = nn.TransformerEncoderLayer(d, d // 64, 4 * d, 0, "gelu", 1e-5, True, norm_first=True)
    vit = nn.TransformerEncoder(layer, shape.layer_count, enable_nested_tensor=False)
    vit.to(device).eval()
    tokens = torch.randn(image_count, shape.patch_count + 1, d, device=device)
    with torch.no_grad():
        vit.layers[0](tokens)
        return measure_seconds(lambda: vit(tokens)) / image_count


def measure_plain_seconds(trainer: TridentTrainer, batch_size: int, repeat_count: int) -> float:
    model = build_plain_model(trainer)
    optimizer, batch = model.build_optimizer(), next(trainer.iter_batches(1))

    def run_step(size: int) -> None:
        cls, patches = (
            tokens.unflatten(0, (ROLE_COUNT, -1))[:, :size].flatten(0, 1)
            for tokens in (batch.cls, batch.patches)
        )
        sliced = TripletBatch(cls, patches, batch.pair[:, :size], batch.has_partner[:, :size])
        run_plain_step(model, optimizer, sliced)

    run_step(2)
    return measure_medians({"plain": lambda: run_step(batch_size)}, repeat_count)["plain"]


def measure_step(
    shape: DatasetShape, repeat_count: int | None = None, quick: bool = False
) -> dict[str, float | bool]:
    config = shape.config
    batch_size = config.batch_size
    with TemporaryDirectory() as directory:
        # An epoch has at least 10 steps, so fewer images would give smaller batches.
        data = create_random_data(Path(directory), shape, 10 * batch_size, 2)
        trainer = TridentTrainer(data, config)
        is_slow = trainer.device.type == "cpu" and shape.connector_dim is not None
        batches = chain.from_iterable(map(trainer.iter_batches, count(1)))
        functions = {
            "step": lambda: trainer.run_step(next(batches)),  # includes loading the batch
            "matmuls": create_matmul_step(shape, batch_size, trainer.device),
        }
        measure_medians(functions, 2 if is_slow else 5)  # warm-up: the heap grows for two steps
        seconds = measure_medians(functions, repeat_count or (3 if is_slow else 40))
        functions.clear()  # frees the matrices
        if is_extrapolated := is_slow and quick:
            small, large = _SMALL_BATCH_SIZES
            first, second = (measure_plain_seconds(trainer, size, 1) for size in (small, large))
            cached = first + (second - first) * (batch_size - small) / (large - small)
        else:
            cached = measure_plain_seconds(trainer, batch_size, 1 if is_slow else 10)
    uncached = cached + ROLE_COUNT * batch_size * measure_vit_seconds(shape, trainer.device)
    return {
        "over_products": seconds["step"] / seconds["matmuls"],
        "speedup_uncached": uncached / seconds["step"],
        "speedup_cached": cached / seconds["step"],
        "step_seconds": seconds["step"],
        "products_seconds": seconds["matmuls"],
        "plain_cached_seconds": cached,
        "plain_uncached_seconds": uncached,
        "plain_cached_extrapolated": is_extrapolated,
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="cgqa")
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    result = measure_step(SHAPES[args.shape], args.repeats, args.quick)
    print_result({"shape": args.shape, **result}, args.json)


if __name__ == "__main__":
    main()
