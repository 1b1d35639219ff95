"""The validation scores from which TRIDENT's portfolio is selected, and its greedy selection.

    python benchmarks/portfolio.py SCORES.json [--dataset D [--backbone B] [--image-size N]] ...

With --dataset, it trains each candidate on that task and adds the scores to SCORES.json. It then
starts from the default config, and repeatedly adds the candidate that most reduces the mean regret
over the file's tasks. A task's regret is its best candidate's score minus the best selected one's.
"""

import argparse
import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from curves import load_training_data

from trident.config.sweep import SweepConfig
from trident.families.registry import get_family
from trident.files import write_text
from trident.presets.resolve import resolve_config

FAMILY = "trident"
_SETTINGS = (
    *("patch_depth", "lr", "temperature", "whiten_words", "smoothing"),
    *("local_features", "global_features", "weight_comp", "weight_pri", "weight_ortho"),
)
CANDIDATES: dict[str, dict[str, Any]] = {"default": {}} | {
    name: dict(zip(_SETTINGS, values, strict=True))
    for name, values in {
        "early, fast": (0.25, 2e-3, 0.2, True, 0.1, 6, 1, 0.7, 0.5, 0.03),
        "early, sharp": (0.25, 1e-3, 0.1, True, 0.2, 2, 4, 2.0, 0.1, 0.3),
        "middle, primitive": (0.5, 3e-3, 0.3, True, 0.15, 8, 1, 0.5, 1.0, 0.02),
        "middle, sharp": (0.5, 5e-4, 0.1, True, 0.25, 3, 3, 1.5, 0.6, 0.6),
        "late, fast": (1.0, 2e-3, 0.2, True, 0.08, 8, 1, 0.6, 0.4, 0.3),
        "late, sharp": (1.0, 1e-3, 0.12, True, 0.2, 2, 3, 1.5, 0.1, 0.03),
        "late, unwhitened": (1.0, 1e-3, 0.06, False, 0.0, 3, 4, 1.2, 0.15, 0.05),
    }.items()
}


def score_candidates(config: SweepConfig, stride: int, epoch_limit: int) -> dict[str, list[float]]:
    """Return each candidate's validation AUC after each epoch."""
    data, family, curves = load_training_data(config, stride), get_family(FAMILY), {}
    base = config.default_configs[FAMILY].replace(no_smoothing=data.auxiliary_word_indices is None)
    for name, params in CANDIDATES.items():
        epochs = family.create_trainer(data, base.replace(**params)).iter_epochs()
        curves[name] = [result.val["auc"] for result in islice(epochs, epoch_limit)]
    return curves


def print_selection(curves_by_task: dict[str, dict[str, list[float]]]) -> None:
    scores = {
        name: np.array([100 * max(curves[name]) for curves in curves_by_task.values()])
        for name in CANDIDATES
    }
    print("Tasks:", "; ".join(curves_by_task))
    best_scores, selected_scores, name = np.max([*scores.values()], 0), 0, "default"
    while scores:
        candidate_scores = scores.pop(name)
        selected_scores = np.maximum(selected_scores, candidate_scores)
        regret = np.mean(best_scores - selected_scores)
        print(f"{name:20} {np.round(candidate_scores, 1)}  mean regret {regret:.2f}")
        ranks = {n: (np.maximum(selected_scores, s).mean(), s.mean()) for n, s in scores.items()}
        name = max(ranks, key=ranks.__getitem__, default="")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scores", type=Path)
    parser.add_argument("--dataset")
    parser.add_argument("--backbone")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--stride", type=int, default=1, help="train on every N-th image")
    parser.add_argument("--epoch-limit", type=int, default=8)
    args = parser.parse_args()
    curves_by_task = json.loads(args.scores.read_text()) if args.scores.exists() else {}
    if args.dataset:
        flags = {k: v for k in ("dataset", "backbone", "image_size") if (v := getattr(args, k))}
        config = resolve_config({**flags, "family": FAMILY})
        task = ", ".join(map(str, flags.values()))
        curves_by_task[task] = score_candidates(config, args.stride, args.epoch_limit)
        write_text(args.scores, json.dumps(curves_by_task))
    print_selection(curves_by_task)


if __name__ == "__main__":
    main()
