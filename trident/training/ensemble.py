"""A weighted sum of scorers, and the selection of its weights on validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from trident.config.run import RunConfig
from trident.evaluation.metrics import Candidates, evaluate_scores, get_chunk_size
from trident.records import ENSEMBLE
from trident.training.scorer import Scorer

# A model's deficit is 1 − its AUC / the best AUC.
_DEFICIT_SCALE = 0.1  # the deficit at which its weight has fallen to 1/e
_MAX_DEFICIT = 0.25  # the deficit at which it is excluded
_MIN_PAIRS_TO_SPLIT = 4  # with fewer seen or unseen pairs, their images are split instead


@dataclass(frozen=True)
class EnsembleMember:
    family: str
    backbone: str
    scorer: Scorer
    weight: float = 1.0


@dataclass(frozen=True)
class Ensemble:
    """Members may use different backbones. A single model is an ensemble of one."""

    members: tuple[EnsembleMember, ...]

    @property
    def family(self) -> str:
        return self.members[0].family if len(self.members) == 1 else ENSEMBLE

    @property
    def config(self) -> RunConfig:
        """A single member's config, or the settings that all members share."""
        config = self.members[0].scorer.config
        return config if len(self.members) == 1 else RunConfig.from_dict(vars(config))

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        """`embeddings` is the concatenation of the members' embeddings."""
        parts = embeddings.split([member.scorer.embedding_dim for member in self.members], 1)
        first, *others = (
            member.weight * member.scorer.score_pairs(part, pairs)
            for member, part in zip(self.members, parts, strict=True)
        )
        return sum(others, first)


def select_weights(
    scores: Sequence[Tensor], priors: Sequence[float], candidates: Candidates, top_k: int
) -> list[float]:
    """Return a weight for each model: its prior, reduced by its validation AUC's deficit.

    Weights fitted to the ensemble's own score overfit validation. Each weight also divides by the
    model's mean margin between its top two scores, which puts all models on one scale.
    """
    aucs = [_compute_auc(model_scores, candidates, top_k) for model_scores in scores]
    margins = [-model_scores.topk(2).values.diff().mean().item() for model_scores in scores]
    deficits = [1 - auc / max(aucs) if auc else 1 for auc in aucs]
    return [
        prior * math.exp(-deficit / _DEFICIT_SCALE) / margin
        if margin and deficit < _MAX_DEFICIT
        else 0
        for prior, deficit, margin in zip(priors, deficits, margins, strict=True)
    ]


def cross_validate_gain(
    scores: Sequence[Tensor],
    priors: Sequence[float],
    baseline_indices: Sequence[int],
    candidates: Candidates,
    top_k: int,
) -> float | None:
    """Return the ensemble's AUC minus the mean AUC of the models `baseline_indices`.

    Each half of validation selects the weights for the other. None if it is too small to halve.
    """
    in_first_fold = _assign_folds(candidates)
    folds = in_first_fold.nonzero()[:, 0], (~in_first_fold).nonzero()[:, 0]
    if any(len(candidates.seen[candidates.targets[rows]].unique()) < 2 for rows in folds):
        return None

    def select_rows(rows: Tensor) -> tuple[list[Tensor], Candidates]:
        fold_scores = [model_scores[rows.to(model_scores.device)] for model_scores in scores]
        return fold_scores, replace(candidates, targets=candidates.targets[rows])

    def compute_gain(fit_rows: Tensor, held_out_rows: Tensor) -> float:
        fold_scores, fold = select_rows(fit_rows)
        weights = select_weights(fold_scores, priors, fold, top_k)
        del fold_scores  # each model's scores may take half a gigabyte
        fold_scores, fold = select_rows(held_out_rows)
        total = torch.zeros_like(fold_scores[0])
        for weight, model_scores in zip(weights, fold_scores, strict=True):
            total.add_(model_scores, alpha=weight)
        baseline = fmean(_compute_auc(fold_scores[i], fold, top_k) for i in baseline_indices)
        return _compute_auc(total, fold, top_k) - baseline

    return fmean([compute_gain(*folds), compute_gain(*reversed(folds))])


def _assign_folds(candidates: Candidates) -> Tensor:
    """Mark the images of every second seen and unseen pair, so the folds share no pair."""
    in_first_fold = torch.zeros_like(candidates.targets, dtype=torch.bool)
    is_seen = candidates.seen[candidates.targets]
    for mask in (is_seen, ~is_seen):
        pairs, ranks = candidates.targets[mask].unique(return_inverse=True)
        if len(pairs) < _MIN_PAIRS_TO_SPLIT:
            ranks = ranks.argsort(stable=True).argsort()
        in_first_fold[mask] = ranks % 2 == 0
    return in_first_fold


def _compute_auc(scores: Tensor, candidates: Candidates, top_k: int) -> float:
    chunks = scores.split(get_chunk_size(scores.shape[1], scores.device))
    return evaluate_scores(chunks, candidates, top_k).metrics["exact_auc"]
