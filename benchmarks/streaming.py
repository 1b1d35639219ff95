"""The time of steps that stream their features from the cache, relative to a resident batch.

    python benchmarks/streaming.py [--shape S] [--gigabytes N] [--json]

Set --gigabytes above the machine's memory to measure a cache that does not fit in it.
"""

from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from shapes import SHAPES, create_random_data
from timing import create_parser, measure_seconds, print_result

from trident.families.trident.trainer import TridentTrainer
from trident.features.batches import preload_features

_RESIDENT_STEP_COUNT, _MAX_STREAMED_STEP_COUNT = 20, 200


def evict_features(device: torch.device) -> None:
    preload_features([], device, reserved_bytes=2**62)


def measure_streaming(trainer: TridentTrainer) -> dict[str, float]:
    evict_features(trainer.device)
    batch, losses = next(trainer.iter_batches(1)), []
    trainer.run_step(batch)
    resident_seconds = measure_seconds(
        lambda: [trainer.run_step(batch) for _ in range(_RESIDENT_STEP_COUNT)]
    )
    batches = islice(trainer.iter_batches(2), _MAX_STREAMED_STEP_COUNT)
    streamed_seconds = measure_seconds(lambda: losses.extend(map(trainer.run_step, batches)))
    seconds_per_step = streamed_seconds / len(losses)
    return {
        "streamed_over_resident": seconds_per_step / (resident_seconds / _RESIDENT_STEP_COUNT),
        "streamed_gb_per_second": batch.patches.nbytes / seconds_per_step / 1e9,
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="fashion")
    parser.add_argument("--gigabytes", type=float, default=4)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    image_count = round(args.gigabytes * 1e9 / (2 * shape.patch_count * shape.hidden_size))
    with TemporaryDirectory(dir=Path.home()) as directory:  # /tmp may be a tmpfs
        data = create_random_data(Path(directory), shape, image_count, 2)
        result = measure_streaming(TridentTrainer(data, shape.config))
    print_result({"cache_gb": args.gigabytes, **result}, args.json)


if __name__ == "__main__":
    main()
