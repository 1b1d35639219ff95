"""All GPU measurements, on random features of the real sizes. It needs neither Ray nor MLflow.

    PYTHONPATH=. python benchmarks/gpu.py [--shape cgqa] [--epochs 50] [--json]

It checks the conformance fixtures, and times TRIDENT's step, a whole trial, streaming, each
baseline family and their ensemble. It writes a temporary 40 GB cache under the home directory.
The targets on an H100 are a step in 15 ms, a trial in 180 s, and a streamed step in 1.2 times a
resident one under a 24 GB memory limit.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from families import measure_baseline_families
from shapes import SHAPES, DatasetShape, create_random_data
from step import measure_step
from streaming import evict_features, measure_streaming
from timing import create_parser, measure_seconds, print_result

from tests.conformance import STEP_FILES, load_step_fixture
from trident.device import get_default_device
from trident.families.trident.trainer import TridentTrainer
from trident.training.gradient import run_training_step

_MEMORY_LIMIT_BYTES = 23e9  # a 24 GB GPU, less its CUDA context


def compute_conformance_error() -> float:
    """Return the largest absolute error in the losses of ten float64 steps."""
    errors = []
    for path in STEP_FILES:
        model, batch, expected = load_step_fixture(path, device=get_default_device())
        optimizer = model.build_optimizer()
        totals = torch.stack(
            [run_training_step(model, optimizer, batch)["total"] for _ in range(10)]
        )
        errors.append((totals.cpu() - expected["after.losses"]).abs().max().item())
    return max(errors)


def measure_trial(shape: DatasetShape, epochs: int) -> dict[str, float]:
    device, config = get_default_device(), shape.config.replace(epochs=epochs)
    with TemporaryDirectory(dir=Path.home()) as directory:
        image_counts = shape.train_image_count, shape.val_image_count
        data = create_random_data(Path(directory), shape, *image_counts)
        result = {
            "upload_seconds": measure_seconds(lambda: TridentTrainer(data, config)),
            "trial_seconds": measure_seconds(
                lambda: list(TridentTrainer(data, config).iter_epochs())
            ),
        }
        if device.type == "cuda":
            evict_features(device)
            total_bytes = torch.cuda.mem_get_info(device)[1]
            torch.cuda.set_per_process_memory_fraction(min(_MEMORY_LIMIT_BYTES / total_bytes, 1.0))
            torch.cuda.reset_peak_memory_stats()
        result |= measure_streaming(TridentTrainer(data, config))
    return result | {"capped_peak_gb": torch.cuda.max_memory_reserved() / 1e9}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="cgqa")
    parser.add_argument("--epochs", type=int, default=50)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    result = {"conformance_error": compute_conformance_error(), **measure_step(shape)}
    result |= measure_baseline_families(shape)
    print_result(result | measure_trial(shape, args.epochs), args.json)


if __name__ == "__main__":
    main()
