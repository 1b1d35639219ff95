"""The closed world, the open world and feasibility calibration, from one pass over the scores.

Each of these ranks every seen pair and a subset of the unseen pairs. The subsets are unions of a
few disjoint groups, so the top scores of each group are enough to evaluate them all.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trident.evaluation.metrics import Candidates, TopScores, evaluate_top_scores, reduce_scores
from trident.records import Metrics, World

THRESHOLD_COUNT = 50


class GroupedScores:
    """Each image's top scores among the seen pairs, and within each group of unseen pairs."""

    def __init__(
        self, score_chunks: Iterable[Tensor], candidates: Candidates, groups: Tensor, max_k: int
    ) -> None:
        """`groups` has an integer for each candidate. Those of seen pairs are ignored."""
        self._candidates, self._groups = candidates, groups
        self._group_ids = groups[~candidates.seen].unique()
        masks = (~candidates.seen & (groups == group_id) for group_id in self._group_ids)
        self._target_scores, self._seen_scores, self._seen_columns, *unseen = reduce_scores(
            score_chunks, candidates.targets, [candidates.seen, *masks], max_k + 1
        )
        # (images, groups, max_k + 1)
        self._scores, self._columns = torch.stack(unseen[::2], 1), torch.stack(unseen[1::2], 1)

    def evaluate_subset(self, is_ranked: Tensor, top_k: int) -> Metrics:
        """Rank the seen pairs and those in the mask `is_ranked`, which is a union of groups."""
        candidates, count = self._candidates, top_k + 1
        is_included = torch.isin(self._group_ids, self._groups[is_ranked & ~candidates.seen])
        top = self._scores.where(is_included[:, None], -torch.inf).flatten(1).topk(count)
        has_target = (is_ranked | candidates.seen)[candidates.targets, None]
        top_scores = TopScores(
            self._target_scores.where(has_target, -torch.inf),
            self._seen_scores[:, :count],
            self._seen_columns[:, :count],
            top.values,
            self._columns.flatten(1).gather(1, top.indices),
        )
        return evaluate_top_scores(top_scores, candidates, top_k).metrics


def compute_feasibility(
    attribute_vectors: Tensor, object_vectors: Tensor, seen_pairs: Tensor
) -> Tensor:
    """Return the feasibility of each pair (a, o), in the order of the open world's candidates.

    It is the mean of two cosines: of o with the nearest object seen with a, and of a with the
    nearest attribute seen with o. A word that is in no seen pair contributes −1.
    """

    def find_nearest(vectors: Tensor, word_ids: Tensor, partner_ids: Tensor, count: int) -> Tensor:
        unit_vectors = functional.normalize(vectors.double(), dim=1)
        cosines = (unit_vectors @ unit_vectors.T)[word_ids]  # (seen pairs, words)
        nearest = cosines.new_full((count, len(vectors)), -1)
        return nearest.scatter_reduce_(0, partner_ids[:, None].expand_as(cosines), cosines, "amax")

    attribute_ids, object_ids = seen_pairs.T
    by_object = find_nearest(object_vectors, object_ids, attribute_ids, len(attribute_vectors))
    by_attribute = find_nearest(attribute_vectors, attribute_ids, object_ids, len(object_vectors))
    return ((by_object + by_attribute.T) / 2).flatten()


def select_threshold(
    val_score_chunks: Iterable[Tensor], candidates: Candidates, feasibility: Tensor, top_k: int
) -> float:
    """Return the threshold with the best open-world AUC. A tie goes to the lowest.

    The thresholds are evenly spaced over the unseen pairs' feasibility, so the first keeps all.
    """
    low, high = feasibility[~candidates.seen].aminmax()
    thresholds = low + (high - low) * torch.linspace(0, 1, THRESHOLD_COUNT, dtype=low.dtype)
    thresholds = thresholds.clamp_max(high)
    passed_counts = torch.bucketize(feasibility, thresholds, right=True)
    scores = GroupedScores(val_score_chunks, candidates, passed_counts, top_k)
    # A higher threshold keeps other pairs only if some pair fails it after passing the previous.
    indices = [0, *passed_counts[~candidates.seen].unique()[:-1].tolist()]
    aucs = [scores.evaluate_subset(passed_counts > index, top_k)["auc"] for index in indices]
    return float(thresholds[indices[aucs.index(max(aucs))]])


def evaluate_worlds(
    score_chunks: Iterable[Tensor],
    candidates: Candidates,
    is_closed: Tensor,
    is_feasible: Tensor | None,
    top_ks: Sequence[int],
) -> dict[World, dict[str, Metrics]]:
    """Return each world's metrics by str(k). `candidates` and both masks span the open world."""
    masks: dict[World, Tensor] = {"closed": is_closed, "open": torch.ones_like(is_closed)}
    groups = is_closed.long()
    if is_feasible is not None:
        masks["calibrated"], groups = is_feasible, groups + 2 * is_feasible
    scores = GroupedScores(score_chunks, candidates, groups, max(top_ks))
    return {
        world: {str(top_k): scores.evaluate_subset(mask, top_k) for top_k in top_ks}
        for world, mask in masks.items()
    }
