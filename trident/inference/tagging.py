"""The precision of each word against its coverage, and the thresholds that validation supports."""

from typing import NamedTuple

import torch
from torch import Tensor

from trident.errors import InputError
from trident.inference.calibration import Rankings
from trident.inference.metadata import ModelMetadata, PrecisionBound

WORD_TYPES = ("attribute", "object")
CONFIDENCE_LEVEL = 0.95  # that all of one word type's bounds hold at once
_THRESHOLD_COUNT = 10
_CURVE_POINT_COUNT = 100


class PrecisionCurve(NamedTuple):
    """Parallel lists, by descending threshold. The last point tags every image."""

    thresholds: list[float]  # the minimum word probability
    coverages: list[float]  # the fraction of images that reach the threshold
    precisions: list[float]  # the fraction of those images whose word is correct


def compute_precision_curves(rankings: Rankings, labels: Tensor) -> dict[str, PrecisionCurve]:
    """Return the precision-coverage curves of "attribute" and "object", of up to 100 points each.

    `rankings` is from `predict_pairs`, and `labels` is (images, 2): attribute id and object id.
    The result is empty for a model of release 0.1, which has no probabilities.
    """
    if rankings.word_probabilities is None:
        return {}
    correct = rankings.pairs[:, 0] == labels
    curves = map(_compute_precision_curve, rankings.word_probabilities.T, correct.T)
    return dict(zip(WORD_TYPES, curves, strict=True))


def _compute_precision_curve(probabilities: Tensor, correct: Tensor) -> PrecisionCurve:
    thresholds = _list_thresholds(probabilities, _CURVE_POINT_COUNT)
    is_tagged = probabilities >= thresholds[:, None]
    counts = is_tagged.sum(1).double()
    precisions = (is_tagged & correct).sum(1) / counts
    return PrecisionCurve(
        thresholds.tolist(), (counts / len(correct)).tolist(), precisions.tolist()
    )


def fit_precision_bounds(
    rankings: Rankings, labels: Tensor, in_distribution: Tensor
) -> dict[str, list[PrecisionBound]]:
    """Return each word type's candidate thresholds, with a lower bound of the precision at each.

    Thresholds do not depend on `labels`, and a Bonferroni correction makes their bounds hold at
    once. It is therefore valid to choose among them afterwards, for any precision.
    """
    assert rankings.word_probabilities is not None
    pair_ids = labels.unique(dim=0, return_inverse=True)[1]
    correct = rankings.pairs[:, 0] == labels
    bounds: dict[str, list[PrecisionBound]] = {word_type: [] for word_type in WORD_TYPES}
    for index, word_type in enumerate(WORD_TYPES):
        probabilities = rankings.word_probabilities[:, index]
        for threshold in _list_thresholds(probabilities[in_distribution], _THRESHOLD_COUNT):
            is_tagged = in_distribution & (probabilities >= threshold)
            bounds[word_type].append(
                PrecisionBound(
                    threshold=threshold.item(),
                    precision=_compute_lower_bound(correct[is_tagged, index], pair_ids[is_tagged]),
                    coverage=is_tagged.double().mean().item(),
                )
            )
    return bounds


def _compute_lower_bound(correct: Tensor, cluster_ids: Tensor) -> float:
    """Return the Korn-Graubard lower bound of the mean of `correct`.

    It is the Clopper-Pearson bound at an effective sample size, which is smaller when the errors
    concentrate in some clusters, and when there are few clusters to estimate that from.
    """
    from scipy.special import betaincinv, stdtrit  # Imported on demand, to keep `predict` fast.

    alpha = (1 - CONFIDENCE_LEVEL) / _THRESHOLD_COUNT
    count, cluster_count = len(correct), len(cluster_ids.unique())
    if cluster_count < 2 or not (mean := correct.double().mean().item()):
        return 0.0
    residuals = cluster_ids.bincount(correct.double() - mean)
    variance = residuals.square().sum().item() / count**2 * cluster_count / (cluster_count - 1)
    size = min(count, mean * (1 - mean) / variance) if variance else count
    size *= (stdtrit(count - 1, alpha) / stdtrit(cluster_count - 1, alpha)) ** 2
    return float(betaincinv(size * mean, size * (1 - mean) + 1, alpha))


def select_thresholds(
    metadata: ModelMetadata, precision: float, open_world: bool | None = None
) -> dict[str, float | None]:
    """Return each word type's lowest threshold whose bound reaches `precision`, if any does."""
    if not 0 < precision < 1:
        raise InputError(f"precision must be between 0 and 1, such as 0.95, not {precision:g}.")
    if metadata.refit:
        raise InputError(
            "A refit trained on the validation images, so nothing supports a threshold for "
            "--precision. Pass the model of its sweep."
        )
    if not (bounds := metadata.get_calibration(open_world).precision_bounds):
        raise InputError(
            "This model is from an earlier release, which stored no thresholds for --precision. "
            "Retrain it with `trident train --config FILE --out DIR`, where FILE is its sweep's "
            "winner.yaml or its run's settings.yaml."
        )
    return {
        word_type: min((r["threshold"] for r in rows if r["precision"] >= precision), default=None)
        for word_type, rows in bounds.items()
    }


def _list_thresholds(probabilities: Tensor, max_count: int) -> Tensor:
    """Return distinct descending thresholds, at evenly spaced coverages that end at 1."""
    ranks = (torch.arange(1, max_count + 1) * len(probabilities) - 1) // max_count
    return probabilities.sort(descending=True).values[ranks].unique_consecutive()
