"""Whether `predict --precision` achieves its precision, and at what coverage.

    python benchmarks/tagging.py MODEL [MODEL ...]

On validation, each of 40 repeats calibrates and chooses thresholds on half of the pairs, and tags
the images of the other half. On test, the model's stored thresholds apply.
"""

import argparse
from itertools import product
from statistics import fmean

import torch
from torch import Tensor

from trident.features.batches import iter_batches
from trident.features.prepared import locate_split_features
from trident.features.store import FeatureStore
from trident.inference.calibration import (
    Rankings,
    build_pair_set,
    compute_calibration_error,
    compute_similarity,
    fit_prior,
    fit_temperature,
    normalize_feature,
    predict_pairs,
    rank_pairs,
)
from trident.inference.loading import LoadedModel
from trident.inference.metadata import resolve_model_directory
from trident.inference.scoring import load_evaluation_split
from trident.inference.tagging import WORD_TYPES, fit_precision_bounds, select_thresholds

PRECISIONS = (0.8, 0.9, 0.95)
REPEAT_COUNT = 40


def embed_cached_split(model: LoadedModel, split_name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the embeddings, the labels and the in-distribution mask."""
    metadata, split = model.metadata, load_evaluation_split(model, None, split_name, None)[0]
    embeddings, name = model.embed_split(split), metadata.familiarity.feature
    store = FeatureStore(metadata.members[0].backbone)
    features = locate_split_features(store, split, [name], metadata.vocabulary)
    batches = iter_batches(features, [name], torch.device("cpu"))
    vectors = torch.cat([normalize_feature(batch[name]) for batch in batches])
    similarities = compute_similarity(vectors, model.references)
    return embeddings, features.labels, similarities >= metadata.familiarity.threshold


def select_tags(rankings: Rankings, labels: Tensor, index: int, threshold: float) -> Tensor:
    """Return whether each word that reaches `threshold` is correct."""
    correct = rankings.pairs[:, 0, index] == labels[:, index]
    return correct[rankings.word_probabilities[:, index] >= threshold].float()


def print_validation_halves(model: LoadedModel) -> None:
    metadata, scorer = model.metadata, model.ensemble
    embeddings, labels, in_distribution = embed_cached_split(model, "val")
    pair_set = build_pair_set(metadata.vocabulary, metadata.seen_pairs, metadata.unseen_pairs, None)
    targets = labels @ torch.tensor([len(metadata.objects), 1])
    is_seen, shortfalls = pair_set.seen[targets], []
    for seed in range(REPEAT_COUNT):
        torch.manual_seed(seed)
        groups = targets[is_seen].unique(), targets[~is_seen].unique()
        halves = [pairs[torch.randperm(len(pairs))[: len(pairs) // 2]] for pairs in groups]
        fit_rows = torch.isin(targets, torch.cat(halves))
        fit_data = scorer, embeddings[fit_rows], labels[fit_rows], pair_set
        calibration = fit_temperature(*fit_data, fit_prior(*fit_data))
        test_rows = ~fit_rows & in_distribution
        fit_rankings, test_rankings = (
            rank_pairs(scorer, embeddings[rows], pair_set, calibration, 1)
            for rows in (fit_rows, test_rows)
        )
        bounds = fit_precision_bounds(fit_rankings, labels[fit_rows], in_distribution[fit_rows])
        for (index, rows), precision in product(enumerate(bounds.values()), PRECISIONS):
            if thresholds := [row["threshold"] for row in rows if row["precision"] >= precision]:
                correct = select_tags(test_rankings, labels[test_rows], index, min(thresholds))
                standard_error = (precision * (1 - precision) / len(correct)) ** 0.5
                shortfalls.append((precision - correct.mean().item()) / standard_error)
    below, far_below = (fmean(value > limit for value in shortfalls) for limit in (0, 2))
    print(
        f"  validation halves: of {len(shortfalls)} thresholds, {below:.1%} fall short, "
        f"and {far_below:.1%} by over two standard errors"
    )


def print_test_precision(model: LoadedModel) -> None:
    embeddings, labels, in_distribution = embed_cached_split(model, "test")
    rankings = predict_pairs(
        model.ensemble, model.metadata, embeddings[in_distribution], None, top_k=1
    )
    for index, word_type in enumerate(WORD_TYPES):
        correct = select_tags(rankings, labels[in_distribution], index, 0)
        error = compute_calibration_error(rankings.word_probabilities[:, index], correct)
        cells = [f"accuracy {correct.mean():.1%}", f"calibration error {error:.1%}"]
        for precision in PRECISIONS:
            if (threshold := select_thresholds(model.metadata, precision)[word_type]) is None:
                cells.append(f"{precision}: none")
                continue
            correct = select_tags(rankings, labels[in_distribution], index, threshold)
            cells.append(f"{precision}: {correct.mean():.1%} of {len(correct) / len(labels):.0%}")
        print(f"  test {word_type}", *cells, sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=resolve_model_directory, nargs="+")
    for directory in parser.parse_args().models:
        print(directory)
        loaded_model = LoadedModel(directory)
        print_validation_halves(loaded_model)
        print_test_precision(loaded_model)
