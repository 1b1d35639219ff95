"""The time and peak memory of each baseline family and of ensemble selection, on random features.

    python benchmarks/families.py [--shape S] [--family NAME ...] [--views pooled|grid] [--json]

A family's time includes selecting its settings on validation. Peak memory is the GPU's if there
is one. Otherwise it is the process's, including memory-mapped features, which needs Linux. The
linear probe's time is approximate, since random features converge at another rate than real ones.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from shapes import SHAPES, DatasetShape, create_random_data
from timing import create_parser, measure_seconds, print_result

from trident.families.registry import get_builtin_families, get_family
from trident.features.training_data import TrainingData
from trident.training.ensemble import cross_validate_gain, select_weights
from trident.training.scorer import Scorer, build_candidates, iter_score_chunks

BASELINES = tuple(name for name, family in get_builtin_families().items() if not family.is_searched)


def measure_cost(name: str, function: Callable[[], object]) -> dict[str, float]:
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        seconds, peak_bytes = measure_seconds(function), torch.cuda.max_memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        seconds = measure_seconds(function)
        status = Path("/proc/self/status").read_text()
        peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return {f"{name}_seconds": seconds, f"{name}_peak_gb": peak_bytes / 1e9}


def select_ensemble(data: TrainingData, scorers: Sequence[Scorer], top_k: int) -> None:
    candidates = build_candidates(data.vocabulary, data.train.pairs, data.val, open_world=False)
    scores = []
    for scorer in scorers:
        embeddings = scorer.embed_split(data.val, data.backbone_spec)
        scores.append(torch.cat([*iter_score_chunks(scorer, embeddings, candidates.pairs)]))
    select_weights(scores, [1] * len(scores), candidates, top_k)
    cross_validate_gain(scores, [1] * len(scores), [0], candidates, top_k)


def measure_baseline_families(
    shape: DatasetShape, family_names: Sequence[str] = BASELINES, views: str = "pooled"
) -> dict[str, float]:
    top_k, result, scorers = shape.config.top_k, {}, []
    configs = {
        family: family.config_class.from_dict({"views": views, "top_k": top_k})
        for family in map(get_family, family_names)
    }
    feature_names = {
        name
        for family, config in configs.items()
        for name in family.get_requirements(config, shape.backbone).image_features
    }
    with TemporaryDirectory(dir=Path.home()) as directory:  # /tmp may be a tmpfs
        image_counts = shape.train_image_count, shape.val_image_count
        data = create_random_data(Path(directory), shape, *image_counts, feature_names)
        for family, config in configs.items():
            trainer = family.create_trainer(data, config)
            result |= measure_cost(family.name, partial(list, trainer.iter_epochs()))
            scorers.append(trainer.get_best_scorer())
        if len(scorers) > 1:
            result |= measure_cost("ensemble", partial(select_ensemble, data, scorers, top_k))
    return result


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="fashion")
    parser.add_argument("--family", nargs="+", choices=BASELINES, default=BASELINES)
    parser.add_argument("--views", choices=("embedding", "pooled", "grid"), default="pooled")
    args = parser.parse_args()
    result = measure_baseline_families(SHAPES[args.shape], args.family, args.views)
    print_result({"shape": args.shape, **result}, args.json)


if __name__ == "__main__":
    main()
