"""The probability that each label is wrong, from out-of-fold predictions on frozen features.

Each group of images is a fold of its own. Ridge regression gives all folds' predictions in closed
form, and linear discriminant analysis turns those into word probabilities. A label is modelled as
correct, or else replaced by a random word at a rate that is estimated from the data.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

REGULARIZATION = 0.5  # for each feature, which has unit norm after standardisation
_SHRINKAGE = 0.1  # of the discriminant's covariance
_TEMPERATURES = [2 ** (exponent / 3) for exponent in range(-3, 13)]
_NOISE_RATES = (0.003, 0.01, 0.02, 0.04, 0.07, 0.12, 0.2)
_CHUNK_ROWS = 4096


class WordEstimate(NamedTuple):
    """The estimate for one column of labels: the attributes or the objects."""

    log_probabilities: Tensor  # (images, words), out of fold
    error_log_odds: Tensor  # (images,): that the given word is wrong


def estimate_label_errors(
    features: Sequence[Tensor], labels: Tensor, groups: Sequence[Hashable]
) -> list[WordEstimate]:
    """Return an estimate for each column of `labels`. Each feature is (images, dim)."""
    word_counts = (labels.amax(0) + 1).tolist()
    targets = torch.cat(
        [torch.eye(n)[ids] for ids, n in zip(labels.T, word_counts, strict=True)], 1
    )
    predictions = predict_out_of_fold(features, targets, groups).split(word_counts, 1)
    return [_estimate_word_errors(*column) for column in zip(predictions, labels.T, strict=True)]


def predict_out_of_fold(
    features: Sequence[Tensor], targets: Tensor, groups: Sequence[Hashable]
) -> Tensor:
    """Return each row's prediction by a ridge regression that is fitted without the row's group.

    With the hat matrix H = Z Zᵀ, a group's held-out residuals are (I − H_group)⁻¹ times its
    training residuals.
    """
    basis = _compute_hat_basis(features)
    residuals = targets - basis @ (basis.T @ targets)
    rows_by_group = defaultdict(list)
    for row, group in enumerate(groups):
        rows_by_group[group].append(row)
    held_out = residuals / (1 - torch.linalg.vector_norm(basis, dim=1, keepdim=True).square())
    for rows in rows_by_group.values():
        if len(rows) > basis.shape[1]:  # The Woodbury identity keeps the system small.
            block = basis[rows]
            system = torch.eye(block.shape[1]) - block.T @ block
            solution = torch.linalg.solve(system, block.T @ residuals[rows])
            held_out[rows] = residuals[rows] + block @ solution
        elif len(rows) > 1:
            system = torch.eye(len(rows)) - basis[rows] @ basis[rows].T
            held_out[rows] = torch.linalg.solve(system, residuals[rows])
    return targets - held_out


def standardize_features(features: Sequence[Tensor]) -> Tensor:
    """Return the centred features side by side, and a last column for the intercept."""
    widths = [feature.shape[1] for feature in features]
    inputs = torch.ones(len(features[0]), sum(widths) + 1)
    for columns, feature in zip(inputs[:, :-1].split(widths, 1), features, strict=True):
        std, mean = torch.std_mean(columns.copy_(feature), 0)
        columns.sub_(mean).div_(std.clamp_min(1e-6) * math.sqrt(feature.shape[1]))
    return inputs


def _compute_hat_basis(features: Sequence[Tensor]) -> Tensor:
    inputs = standardize_features(features)
    gram = inputs.T @ inputs
    gram.diagonal()[:-1] += REGULARIZATION * len(features)
    factor = torch.linalg.cholesky(gram, upper=True)
    for chunk in inputs.split(_CHUNK_ROWS):
        chunk.copy_(torch.linalg.solve_triangular(factor, chunk, upper=True, left=False))
    return inputs


def _estimate_word_errors(predictions: Tensor, words: Tensor) -> WordEstimate:
    """Fit the temperature and the noise rate by maximum likelihood, and apply Bayes' rule."""
    counts, alternative_count = words.bincount(), predictions.shape[1] - 1
    if not alternative_count:
        return WordEstimate(torch.zeros_like(predictions), torch.full((len(words),), -math.inf))
    log_likelihoods, log_priors = _compute_discriminants(predictions, words), counts.log()
    rates = torch.tensor(_NOISE_RATES)

    def compute_log_probabilities(temperature: float) -> Tensor:
        return (log_likelihoods / temperature + log_priors).log_softmax(1)

    def compute_joint(temperature: float) -> tuple[Tensor, Tensor]:
        """Return log P(label, wrong) and log P(label, correct), each of shape (images, rates)."""
        given = compute_log_probabilities(temperature).gather(1, words[:, None])
        others = (-given.expm1()).clamp_min(1e-12).log()
        return others + (rates / alternative_count).log(), given + (1 - rates).log()

    fits = torch.stack([torch.logaddexp(*compute_joint(t)).sum(0) for t in _TEMPERATURES])
    temperature_index, rate_index = divmod(int(fits.argmax()), len(rates))
    wrong, correct = compute_joint(temperature := _TEMPERATURES[temperature_index])
    return WordEstimate(compute_log_probabilities(temperature), (wrong - correct)[:, rate_index])


def _compute_discriminants(predictions: Tensor, words: Tensor) -> Tensor:
    """Return log-likelihoods, up to a constant, under Gaussians that share one covariance."""
    word_count = predictions.shape[1]
    means = torch.zeros(word_count, word_count).index_add_(0, words, predictions)
    means /= words.bincount()[:, None].clamp_min(1)
    residuals = predictions - means[words]
    covariance = residuals.T @ residuals * ((1 - _SHRINKAGE) / len(words))
    covariance.diagonal().add_(_SHRINKAGE * residuals.square().mean() + 1e-9)
    weights = torch.linalg.solve(covariance, means.T)
    return predictions @ weights - (means * weights.T).sum(1) / 2


def compute_row_scores(estimates: Sequence[WordEstimate]) -> Tensor:
    """Return −log P(every word is correct), which unlike a probability does not saturate."""
    return functional.softplus(torch.stack([e.error_log_odds for e in estimates]).double()).sum(0)
