"""From pair scores to the seen-unseen curve and the metrics that papers report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trident.errors import InputError
from trident.evaluation.outcomes import (
    compute_harmonic_mean,
    compute_seen_accuracy,
    compute_unseen_accuracy,
    maximize_harmonic_mean,
)
from trident.records import Metrics

_GRID_POINT_COUNT = 20
_GRID_MARGIN = 1e-4
_SCORES_PER_CHUNK = {"cpu": 2**20, "cuda": 2**25}


@dataclass(frozen=True)
class Candidates:
    """The pairs that are ranked, and each image's target among them."""

    pairs: Tensor  # (candidates, 2): attribute id, object id
    seen: Tensor  # (candidates,): whether the pair is seen in training
    targets: Tensor  # (images,): the index of the target pair


class TopScores(NamedTuple):
    """Each image's k + 1 highest seen and unseen scores, in descending order, and their columns."""

    target_scores: Tensor  # (images, 1); −∞ if the target is not ranked
    seen_scores: Tensor  # (images, k + 1), like the others
    seen_columns: Tensor
    unseen_scores: Tensor
    unseen_columns: Tensor


class BiasThresholds(NamedTuple):
    """All that the metrics need of the scores. Each tensor has one entry per image."""

    seen: Tensor  # whether the target pair is seen
    bias: Tensor  # the image is correct below this bias if `seen`, and above it otherwise
    grid_bias: Tensor  # the k-th highest seen score minus the target's score
    attribute_correct: Tensor  # at bias 0
    object_correct: Tensor


class Curve(NamedTuple):
    """Seen and unseen accuracy on the published grid of biases."""

    biases: list[float]  # the last exceeds every threshold, and represents infinity
    seen: list[float]
    unseen: list[float]


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    curve: Curve
    best_bias: float  # maximises the harmonic mean on the exact curve
    thresholds: BiasThresholds
    candidates: Candidates
    top_k: int


def get_chunk_size(pair_count: int, device: torch.device) -> int:
    """Return the number of images to score at a time against `pair_count` pairs."""
    return max(_SCORES_PER_CHUNK[device.type] // pair_count, 32)


def evaluate_scores(
    score_chunks: Iterable[Tensor], candidates: Candidates, top_k: int
) -> Evaluation:
    """Evaluate consecutive `score_chunks` of shape (images, candidates) in one pass."""
    is_seen = candidates.seen[candidates.targets]
    if is_seen.all() or not is_seen.any():
        missing = "an unseen" if is_seen.all() else "a seen"
        raise InputError(
            f"AUC and HM need images of both seen and unseen pairs, but no image has {missing} "
            "pair."
        )
    # Keeping k + 1 scores shows whether a tie pushes the target out of the top k.
    masks = candidates.seen, ~candidates.seen
    top_scores = TopScores(*reduce_scores(score_chunks, candidates.targets, masks, top_k + 1))
    return evaluate_top_scores(top_scores, candidates, top_k)


def evaluate_top_scores(top_scores: TopScores, candidates: Candidates, top_k: int) -> Evaluation:
    thresholds = _compute_bias_thresholds(top_scores, candidates, top_k)
    is_seen = thresholds.seen
    seen_thresholds, unseen_thresholds = (thresholds.bias[m].numpy() for m in (is_seen, ~is_seen))
    biases = _build_published_grid(thresholds).numpy()
    seen_accuracy = compute_seen_accuracy(seen_thresholds, biases)
    unseen_accuracy = compute_unseen_accuracy(unseen_thresholds, biases)
    metrics = {
        "auc": (np.diff(unseen_accuracy) * (seen_accuracy[:-1] + seen_accuracy[1:]) / 2).sum(),
        "best_hm": compute_harmonic_mean(seen_accuracy, unseen_accuracy).max(),
        "best_seen": seen_accuracy.max(),
        "best_unseen": unseen_accuracy.max(),
        "exact_auc": compute_seen_accuracy(seen_thresholds, unseen_thresholds).mean(),
        "attr_accuracy": thresholds.attribute_correct.double().mean(),
        "obj_accuracy": thresholds.object_correct.double().mean(),
    }
    return Evaluation(
        metrics={name: float(value) for name, value in metrics.items()},
        curve=Curve(biases.tolist(), seen_accuracy.tolist(), unseen_accuracy.tolist()),
        best_bias=maximize_harmonic_mean(seen_thresholds, unseen_thresholds)[0],
        thresholds=thresholds,
        candidates=candidates,
        top_k=top_k,
    )


def _compute_bias_thresholds(
    top_scores: TopScores, candidates: Candidates, top_k: int
) -> BiasThresholds:
    target_scores, seen_scores, seen_columns, unseen_scores, unseen_columns = top_scores
    is_seen = candidates.seen[candidates.targets]
    same_group = torch.where(is_seen[:, None], seen_scores, unseen_scores)
    other_group = torch.where(is_seen[:, None], unseen_scores, seen_scores)
    # The target's rank within its own group. A tie counts against the target.
    rank = (same_group >= target_scores).sum(1, keepdim=True) - 1
    competitor_scores = other_group.gather(1, (top_k - 1 - rank).clamp(0, top_k))
    margins = target_scores.double() - competitor_scores.double()
    margins = torch.where(rank < top_k, margins, -torch.inf)[:, 0]

    top = torch.cat([seen_scores, unseen_scores], 1).topk(top_k)
    predicted_columns = torch.cat([seen_columns, unseen_columns], 1).gather(1, top.indices)
    matches = candidates.pairs[predicted_columns] == candidates.pairs[candidates.targets, None]
    correct = (matches & (top.values > -torch.inf)[..., None]).any(1)
    return BiasThresholds(
        seen=is_seen,
        bias=torch.where(is_seen, margins, -margins),
        grid_bias=seen_scores[:, top_k - 1].double() - target_scores[:, 0].double(),
        attribute_correct=correct[:, 0],
        object_correct=correct[:, 1],
    )


def reduce_scores(
    score_chunks: Iterable[Tensor], targets: Tensor, group_masks: Iterable[Tensor], count: int
) -> list[Tensor]:
    """Reduce consecutive `score_chunks` in one pass, without holding the whole matrix.

    Returns CPU tensors: the scores of `targets`, of shape (images, 1), and then, for each mask of
    columns in `group_masks`, its `count` highest scores and their columns, padded with −∞.
    """
    groups = [mask.nonzero()[:, 0] for mask in group_masks]
    order, sizes = torch.cat(groups), [len(columns) for columns in groups]
    outputs: list[Tensor] = []
    end = 0
    for scores in score_chunks:
        if not end:
            targets, order, *groups = (t.to(scores.device) for t in (targets, order, *groups))
        rows = slice(end, end := end + len(scores))
        parts = [scores.gather(1, targets[rows, None])]
        # One gather for all groups, because each gather reads the whole chunk from memory.
        grouped_scores = scores.index_select(1, order).split(sizes, 1)
        for columns, group_scores in zip(groups, grouped_scores, strict=True):
            top_scores, indices = group_scores.topk(min(count, len(columns)))
            padding = (0, count - top_scores.shape[1])
            parts.append(functional.pad(top_scores, padding, value=-torch.inf))
            parts.append(functional.pad(columns[indices], padding))
        # Preallocate: small tensors that outlive the large chunks would fragment the heap.
        outputs = outputs or [part.new_empty(len(targets), part.shape[1]) for part in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[rows] = part
    assert end == len(targets)
    return [output.detach().cpu() for output in outputs]


def _build_published_grid(thresholds: BiasThresholds) -> Tensor:
    """Return the roughly 20 biases at which papers sample the curve."""
    attainable = ~thresholds.seen & (thresholds.bias < torch.inf)
    biases = (thresholds.grid_bias[attainable] - _GRID_MARGIN).sort().values
    biases = biases[:: max(len(biases) // _GRID_POINT_COUNT, 1)]
    bound = 2 * torch.cat([thresholds.bias, biases]).nan_to_num(0, 0, 0).abs().max() + 1
    return torch.cat([biases.clamp_min(-bound), bound[None]])
