"""The coverage and the running time of the 95% confidence intervals.

python benchmarks/calibration.py                  # coverage, in simulated studies
python benchmarks/calibration.py --time           # at C-GQA's size
python benchmarks/calibration.py --features FILE  # false positives, with shuffled labels
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from studies import SCENARIOS, Scenario, measure_coverage, simulate_study
from torch import Tensor

from trident.evaluation.metrics import Candidates, evaluate_scores
from trident.evaluation.outcomes import Outcomes, build_outcomes, write_outcomes
from trident.evaluation.significance import compare_outcomes, run_significance_tests
from trident.records import RunRecord, SearchRecord, SweepRecord, get_outcomes_path

UNSEEN_PAIR_COUNTS = (8, 25, 100, 400)
CASES = (
    ("typical", "3 shared seeds", "auc"),
    ("typical", "3 and 4 other seeds", "auc"),
    ("typical", "3 seeds and none", "auc"),
    ("typical", "no seeds", "auc"),
    ("typical", "3 splits", "auc"),
    ("identical pairs", "no seeds", "auc"),
    ("imbalanced pairs", "3 shared seeds", "auc"),
    ("noisy seeds", "3 seeds and none", "auc"),
    ("typical", "no seeds", "best_hm"),
    ("imbalanced pairs", "3 shared seeds", "best_hm"),
)


def print_coverage(study_count: int) -> None:
    print("scenario | design | metric", *(f"{n} pairs" for n in UNSEEN_PAIR_COUNTS), sep=" | ")
    for scenario, design, metric in CASES:
        cells = (
            f"{100 * measure_coverage(SCENARIOS[scenario], count, design, metric, study_count):.1f}"
            for count in UNSEEN_PAIR_COUNTS
        )
        print(scenario, design, metric, *cells, sep=" | ", flush=True)


def print_timings() -> None:
    """Time one comparison, and a sweep of 9 candidates, 10 ablations and 5 × 3 extra splits."""
    rng, scenario = np.random.default_rng(0), Scenario(median_images_per_pair=2.2)
    first, second = simulate_study(rng, scenario, 923, [(1, 2, 3)] * 2)
    start = time.process_time()
    compare_outcomes(first, second, paired=True)
    print(f"compare, {len(first[0].bias):,} images: {time.process_time() - start:.2f} s of CPU")

    search = SearchRecord(reference_epochs={"paper": 50}, default_group="2")
    sweep = SweepRecord("", "", "", {}, {}, "auc", 1, False, 0, winner="1")
    sweep.searches["trident"] = search
    sweep.families, runs, metrics = {"trident": "1"}, {}, {"auc": 0.5}
    stages = {
        "confirm": (sweep.confirmation, ["paper", *"12345678"]),
        "ablation": (search.ablation, ["full", *"abcdefghi"]),
        "splits": (sweep.splits, ["paper", *"1234"]),
    }
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for stage, (runs_by_group, groups) in stages.items():
            for group, model in zip(groups, [first, second] * 5, strict=False):
                for seed, outcomes in enumerate(model, 1):
                    name = f"{stage}-{group}-{seed}"
                    run = runs[name] = RunRecord(name, stage, group, "COMPLETE", {"seed": seed})
                    run.family = "trident"
                    run.val, run.test, run.split = metrics, metrics, seed * (stage == "splits")
                    runs_by_group.setdefault(group, []).append(name)
                    for split in ("val", "test"):
                        write_outcomes(get_outcomes_path(directory, name, split), outcomes)
        start = time.process_time()
        verdicts = run_significance_tests(directory, sweep, runs)
        seconds = time.process_time() - start
    print(f"{len(verdicts)} verdicts on {len(runs)} runs: {seconds:.2f} s of CPU")


def print_false_positives(path: Path, shuffle_count: int) -> None:
    """Compare two heads fitted on shuffled labels. Any significant result is a false positive."""
    data = torch.load(path, mmap=True, weights_only=True)
    train, val = (data[name]["embedding"].float() for name in ("train", "val"))
    train, val = ((features - train.mean(0)) / train.std(0) for features in (train, val))
    labels = torch.cat([data["train"]["labels"], data["val"]["labels"]])
    pairs, pair_ids = labels.unique(dim=0, return_inverse=True)
    is_seen = torch.isin(torch.arange(len(pairs)), pair_ids[: len(train)])
    ridge = torch.linalg.solve(train.T @ train + 100 * torch.eye(train.shape[1]), train.T)
    heads: list[Callable[[Tensor], Tensor]] = [
        lambda one_hot: val @ (ridge @ one_hot),
        lambda one_hot: val @ (train.T @ one_hot / one_hot.sum(0).clamp_min(1)),  # class means
    ]

    def evaluate_head(
        head: Callable[[Tensor], Tensor], train_targets: Tensor, val_targets: Tensor
    ) -> Outcomes:
        scores = sum(
            head(torch.eye(int(words.max()) + 1)[words[train_targets]])[:, words]
            for words in pairs.T
        )
        evaluation = evaluate_scores([scores], Candidates(pairs, is_seen, val_targets), 1)
        return build_outcomes(evaluation, None, None)

    torch.manual_seed(0)
    for shuffled in ("training labels", "training and validation labels"):
        false_positives = 0
        for _ in range(shuffle_count):
            train_targets, val_targets = (
                pair_ids[torch.randperm(len(train))],
                pair_ids[len(train) :],
            )
            if "validation" in shuffled:
                val_targets = val_targets[torch.randperm(len(val_targets))]
            first, second = ([evaluate_head(head, train_targets, val_targets)] for head in heads)
            false_positives += compare_outcomes(first, second).difference.is_significant
        print(f"{path.name}, shuffled {shuffled}: {false_positives} of {shuffle_count} significant")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--studies", type=int, default=500, help="per case; default: 500")
    parser.add_argument("--time", action="store_true")
    parser.add_argument(
        "--features",
        type=Path,
        metavar="FILE",
        help='torch.save of {"train": …, "val": …}, each {"embedding": images × dim, '
        '"labels": images × 2 (attribute id, object id)}',
    )
    args = parser.parse_args()
    if args.time:
        print_timings()
    elif args.features:
        print_false_positives(args.features, args.studies)
    else:
        print_coverage(args.studies)
