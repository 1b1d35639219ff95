"""The validation scores behind TRIDENT's default config.

    python benchmarks/defaults.py revert --dataset D [--seeds N] [--config YAML] [--json]
    python benchmarks/defaults.py pooling --dataset D [--grid N] [--trials N] [--epochs N] ...

`revert` sets each default back to the paper's value in turn, and gives the change in the score.
`pooling` trains random configs of the search space on a grid of N patches a side and on a grid of
N / 2, and gives the rank correlation of their scores.
"""

from collections.abc import Sequence
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr
from timing import create_parser, print_result

from trident.config.run import RunSpec
from trident.config.sweep import SweepConfig
from trident.families.registry import get_family
from trident.families.requirements import get_run_requirements
from trident.features.pipeline import prepare_dataset, resolve_sources
from trident.presets.resolve import resolve_config
from trident.results.scores import compute_mean_and_std, estimate_difference
from trident.sweep.study import iter_random_params, silence_optuna

FAMILY = "trident"


def score_variants(config: SweepConfig, variants: Sequence[dict[str, Any]]) -> list[float]:
    """Train the default config with each of `variants`, and return its best validation score."""
    backbone = resolve_sources(config.sources).backbone[0]
    default_run = RunSpec(FAMILY, backbone, config.default_configs[FAMILY])
    runs = [default_run.replace_settings(**overrides) for overrides in variants]
    prepared = prepare_dataset(config, partial(get_run_requirements, runs))
    data = prepared.get_training_data(backbone, prepared.requirements[backbone])
    trainers = (get_family(FAMILY).create_trainer(data, run.config) for run in runs)
    return [
        max(result.val[trainer.config.metric] for result in trainer.iter_epochs())
        for trainer in trainers
    ]


def measure_reverts(config: SweepConfig, seed_count: int) -> dict[str, str]:
    default_settings = vars(config.default_configs[FAMILY])
    reverts = {
        f"{name} = {value}": {name: value}
        for name, value in vars(config.searches[FAMILY].references["paper"]).items()
        if value != default_settings[name]
    }
    variants = [
        overrides | {"seed": seed}
        for overrides in ({}, *reverts.values())
        for seed in range(seed_count)
    ]
    default_scores, *reverted_scores = batched(score_variants(config, variants), seed_count)
    return {"default": str(compute_mean_and_std(default_scores))} | {
        label: str(estimate_difference(np.subtract(scores, default_scores).tolist()))
        for label, scores in zip(reverts, reverted_scores, strict=True)
    }


def measure_pooling(
    config: SweepConfig, grid: int, trial_count: int, epochs: int
) -> dict[str, Any]:
    trials = list(islice(iter_random_params(config.searches[FAMILY].space, seed=0), trial_count))
    variants = [
        {**params, "epochs": epochs, "patch_grid": size}
        for size in (grid, grid // 2)
        for params in trials
    ]
    fine, coarse = batched(score_variants(config, variants), trial_count)
    return {
        "rank_correlation": float(spearmanr(fine, coarse).statistic),
        "regret_of_coarse_selection": max(fine) - fine[coarse.index(max(coarse))],
        "fine": [round(score, 3) for score in fine],
        "coarse": [round(score, 3) for score in coarse],
    }


@silence_optuna()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("experiment", choices=("revert", "pooling"))
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--config", type=Path, help="a config file of `trident sweep`")
    parser.add_argument("--seeds", type=int, default=3, help="for revert")
    parser.add_argument("--grid", type=int, default=8, help="for pooling")
    parser.add_argument("--trials", type=int, default=10, help="for pooling")
    parser.add_argument("--epochs", type=int, default=4, help="for pooling")
    args = parser.parse_args()
    config = resolve_config({"dataset": args.dataset, "family": FAMILY}, args.config)
    if args.experiment == "revert":
        print_result(measure_reverts(config, args.seeds), args.json)
    else:
        print_result(measure_pooling(config, args.grid, args.trials, args.epochs), args.json)


if __name__ == "__main__":
    main()
