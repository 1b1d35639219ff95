"""The accuracy and calibration of `predict` in each world, and its in-distribution test.

    python benchmarks/prediction.py runs/shoes runs/cards   # models of two different datasets
    python benchmarks/prediction.py --simulate              # synthetic scores at C-GQA's size

Accuracy is measured on validation only. Each of 10 repeats removes half of validation's unseen
pairs from the listed pairs, calibrates on half of the remaining images, and scores the others.
"""

import argparse
import resource
import time
from collections import defaultdict
from types import SimpleNamespace

import torch
from torch import Tensor

from trident.device import disable_malloc_trim
from trident.evaluation.metrics import Candidates
from trident.inference.calibration import (
    PairSet,
    build_pair_set,
    compute_calibration_error,
    fit_prior,
    fit_temperature,
    predict_pairs,
    rank_pairs,
)
from trident.inference.loading import LoadedModel
from trident.inference.metadata import Calibration, resolve_model_directory
from trident.inference.scoring import load_evaluation_split
from trident.training.scorer import PairScorer, evaluate_model

WORLDS = {"closed": False, "default": None, "open": True}


def measure_worlds(
    model: PairScorer, embeddings: Tensor, targets: Tensor, all_pairs: PairSet, seed: int
) -> dict[str, list[float]]:
    """Return each world's listed accuracy, removed accuracy, calibration error and ms per image."""
    generator = torch.Generator().manual_seed(seed)
    pairs, is_seen, is_listed = all_pairs
    unseen = targets[~is_seen[targets]].unique()
    removed = unseen[torch.randperm(len(unseen), generator=generator)[: len(unseen) // 2]]
    is_listed = is_listed.index_fill(0, removed, False)
    fit_rows = is_listed[targets] & (torch.rand(len(targets), generator=generator) < 0.5)
    fit_data = model, embeddings[fit_rows], pairs[targets[fit_rows]]
    test_targets = targets[~fit_rows]
    is_removed = ~is_listed[test_targets]
    results = {}
    for name, open_world in WORLDS.items():
        mask = is_listed | (open_world is not False)
        pair_set = PairSet(pairs[mask], is_seen[mask], is_listed[mask])
        if open_world is None:
            calibration = fit_prior(*fit_data, pair_set)
        else:
            mask = is_seen.index_fill(0, targets[fit_rows], True) | open_world
            columns = (mask.cumsum(0) - 1)[targets[fit_rows]]
            candidates = Candidates(pairs[mask], is_seen[mask], columns)
            calibration = Calibration(evaluate_model(*fit_data[:2], candidates, 1).best_bias)
        calibration = fit_temperature(*fit_data, pair_set, calibration)
        start = time.process_time()
        rankings = rank_pairs(
            model, embeddings[~fit_rows], pair_set, calibration, 1, with_words=False
        )
        milliseconds = 1000 * (time.process_time() - start) / len(test_targets)
        assert rankings.probabilities is not None
        correct = rankings.match_labels(pairs[test_targets])[:, 0].float()
        results[name] = [
            100 * correct[~is_removed].mean().item(),
            100 * correct[is_removed].mean().item(),
            100
            * compute_calibration_error(
                rankings.probabilities[~is_removed, 0], correct[~is_removed]
            ),
            milliseconds,
        ]
    return results


def print_worlds(
    model: PairScorer, embeddings: Tensor, targets: Tensor, all_pairs: PairSet, repeat_count: int
) -> None:
    rows = defaultdict(list)
    for seed in range(repeat_count):
        for name, values in measure_worlds(model, embeddings, targets, all_pairs, seed).items():
            rows[name].append(values)
    print("  world | listed accuracy | removed accuracy | calibration error | ms per image")
    for name, repeats in rows.items():
        print(f"  {name}", *(f"{value:.1f}" for value in torch.tensor(repeats).mean(0)), sep=" | ")


def simulate_cgqa(image_count: int = 4000) -> None:
    """Scores are noisy evidence for the attribute and the object, plus a bonus for seen pairs."""
    torch.manual_seed(0)
    sizes, seen_count, val_unseen_count, listed_count = (413, 674), 5592, 1040, 7555
    pairs = torch.cartesian_prod(*map(torch.arange, sizes))
    listed = torch.multinomial((pairs + 1).prod(1) ** -0.8, listed_count)  # Zipf-distributed words
    listed = listed[torch.randperm(listed_count)]
    is_seen, is_listed = (
        torch.isin(torch.arange(len(pairs)), indices) for indices in (listed[:seen_count], listed)
    )
    seen_rows = torch.randint(seen_count, (image_count // 2,))
    unseen_rows = seen_count + torch.randint(val_unseen_count, (image_count // 2,))
    targets = listed[torch.cat([seen_rows, unseen_rows])]
    evidence = [
        signal * (torch.randn(image_count, size) + signal * torch.eye(size)[ids])
        for signal, size, ids in zip((1.8, 3.0), sizes, pairs[targets].T, strict=True)
    ]

    def score_pairs(embeddings: Tensor, pair_ids: Tensor) -> Tensor:
        attributes, objects = pair_ids.T.contiguous()
        scores = (
            embeddings.index_select(1, attributes) + 1.5 * is_seen.view(sizes)[attributes, objects]
        )
        return scores.add_(embeddings.index_select(1, sizes[0] + objects))

    model, all_pairs = SimpleNamespace(score_pairs=score_pairs), PairSet(pairs, is_seen, is_listed)
    print_worlds(model, torch.cat(evidence, 1), targets, all_pairs, 1)
    print(
        f"  peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB"
    )


def measure_models(models: list[LoadedModel]) -> None:
    test_splits = [load_evaluation_split(model, None, "test", None)[0] for model in models]
    for model, test, other_test in zip(models, test_splits, test_splits[::-1], strict=True):
        print(model.directory)
        metadata, vocabulary = model.metadata, model.metadata.vocabulary
        val, _ = load_evaluation_split(model, None, "val", None)
        targets = vocabulary.encode_pairs(val.labels) @ torch.tensor([len(metadata.objects), 1])
        all_pairs = build_pair_set(vocabulary, metadata.seen_pairs, metadata.unseen_pairs, None)
        print_worlds(model.ensemble, model.embed_split(val), targets, all_pairs, 10)
        embedded = model.embed_images(test.images)
        for name, open_world in WORLDS.items():
            rankings = predict_pairs(model.ensemble, metadata, embedded.embeddings, open_world, 1)
            assert rankings.probabilities is not None
            correct = rankings.match_labels(vocabulary.encode_pairs(test.labels))
            error = compute_calibration_error(rankings.probabilities[:, 0], correct[:, 0])
            print(f"  test calibration error, {name}: {error:.1%}")
        for name, result in (("own", embedded), ("other", model.embed_images(other_test.images))):
            fraction = result.in_distribution.float().mean()
            print(f"  in-distribution, {name} test images: {fraction:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=resolve_model_directory, nargs="*")
    parser.add_argument("--simulate", action="store_true")
    args = parser.parse_args()
    disable_malloc_trim()
    if args.simulate:
        simulate_cgqa()
    elif len(args.models) == 2:
        measure_models([LoadedModel(directory) for directory in args.models])
    else:
        parser.error("pass two models, or --simulate")
