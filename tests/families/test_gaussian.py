"""The closed-form solutions, compared with explicit refits in float64."""

from dataclasses import replace

import pytest
import torch

from tests.synthetic import write_rows
from trident.device import get_default_device
from trident.families.gaussian import GaussianConfig, model
from trident.features.pair_table import fit_pair_table
from trident.features.training_data import SplitFeatures

IMAGE_COUNT = 40


def fit_ridge(x, y, alpha):
    """Return the weights and the unregularised intercept."""
    centred = x - x.mean(0)
    weights = torch.linalg.solve(centred.T @ centred + alpha * torch.eye(x.shape[1]), centred.T @ y)
    return weights, y.mean(0) - x.mean(0) @ weights


def predict_leave_one_out(x, y, alpha):
    fits = (fit_ridge(x[mask], y[mask], alpha) for mask in ~torch.eye(len(x), dtype=torch.bool))
    return torch.stack([row @ weights + bias for row, (weights, bias) in zip(x, fits, strict=True)])


@pytest.mark.parametrize(
    ("max_matrix_size", "widths"),
    [(40, (6, 9)), (40, (30, 50)), (39, (6, 9)), (12, (30, 50))],
    ids=["dual", "dual with wide features", "primal", "count sketch"],
)
def test_ridge_matches_explicit_refits(max_matrix_size, widths, monkeypatch, tmp_path):
    monkeypatch.setattr(model, "MAX_MATRIX_SIZE", max_matrix_size)
    monkeypatch.setattr(model, "_CHUNK_ROWS", 16)
    torch.manual_seed(0)
    targets = torch.randn(IMAGE_COUNT, 3)
    targets -= targets.mean(0)
    views = [
        (targets @ torch.randn(3, width) + 2 * torch.randn(IMAGE_COUNT, width) + 9).bfloat16()
        for width in widths
    ]
    locations = {str(i): write_rows(tmp_path / f"{i}.npy", view) for i, view in enumerate(views)}
    split = SplitFeatures(locations, torch.zeros(IMAGE_COUNT, 2), torch.zeros(1, 2))
    ridge = model.RidgeRegression(targets.to(get_default_device()))
    for name in locations:
        ridge.add_view(model.FeatureView(split, name))
    fit = ridge.fit()

    centred = [view.double() - view.double().mean(0) for view in views]
    x = torch.cat([view / view.std(0, correction=0) / view.shape[1] ** 0.5 for view in centred], 1)
    if max_matrix_size < min(IMAGE_COUNT, sum(widths)):
        columns, signs = (tensor.cpu() for tensor in ridge._build_count_sketch())
        x = x @ (torch.eye(max_matrix_size)[columns] * signs[:, None]).double()
    y, alphas = targets.double(), [len(views) * alpha for alpha in model.ALPHAS]
    predictions = {alpha: predict_leave_one_out(x, y, alpha) for alpha in alphas}
    best_alpha = min(alphas, key=lambda alpha: (predictions[alpha] - y).square().sum())
    actual = fit.held_out_predictions.cpu().double()
    torch.testing.assert_close(actual, predictions[best_alpha], atol=1e-3, rtol=0)
    fitted = torch.cat(centred, 1) @ torch.cat(fit.weights).cpu().double()
    torch.testing.assert_close(fitted, x @ fit_ridge(x, y, best_alpha)[0], atol=1e-3, rtol=0)


def test_scores_equal_log_likelihoods_up_to_constant():
    torch.manual_seed(0)
    pairs = torch.cartesian_prod(torch.arange(2), torch.arange(3))
    labels, x = pairs.repeat(20, 1), torch.randn(7, 9)
    weights = [torch.randn(4, 5)], [torch.randn(4, 5), torch.randn(5, 5)]
    fits = [
        model.RidgeFit(view_weights, torch.randn(120, 5) + labels @ torch.randn(2, 5).long())
        for view_weights in weights
    ]
    head = model._fit_gaussians(fits, labels, (2, 3), 0.1)
    scorer = model.GaussianScorer(GaussianConfig(), torch.zeros(9), *head)
    actual = scorer.score_pairs(scorer.embed_images(x), pairs)

    predictions = torch.cat([fit.held_out_predictions for fit in fits], 1)
    attribute_means, object_means, _ = fit_pair_table(labels, predictions, 2, 3)
    errors = predictions - attribute_means[labels[:, 0]] - object_means[labels[:, 1]]
    covariance = 0.9 * errors.T @ errors / 120 + 0.1 * errors.square().mean() * torch.eye(10)
    means = attribute_means[pairs[:, 0]] + object_means[pairs[:, 1]]
    inputs = torch.cat([x[:, :4] @ weights[0][0], x @ torch.cat(weights[1])], 1)
    expected = torch.distributions.MultivariateNormal(means, covariance).log_prob(inputs[:, None])
    torch.testing.assert_close(actual.diff(dim=1), expected.diff(dim=1), atol=1e-3, rtol=0)


def test_level_above_weight_limit_is_skipped(data, monkeypatch):
    monkeypatch.setattr(model, "_MAX_WEIGHT_COUNT", 4 * 16 * 11)
    [epoch] = model.GaussianTrainer(replace(data, val=None), GaussianConfig()).train()
    assert {validated.scorer.config.views for validated in epoch.scorers} == {"embedding", "pooled"}
