"""The prior on unlisted pairs, the temperature and the reference embeddings."""

from dataclasses import replace
from statistics import harmonic_mean
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from trident.inference.calibration import (
    MAX_RELATIVE_LOSS,
    PairSet,
    compute_calibration_error,
    compute_similarity,
    extend_references,
    fit_prior,
    fit_references,
    fit_temperature,
    rank_pairs,
)
from trident.inference.metadata import Calibration

IDENTITY_MODEL = SimpleNamespace(score_pairs=lambda embeddings, pairs: embeddings)


def simulate_validation(seed, word_count, listed_count, signal):
    """Return scores, labels and all pairs. A quarter of the listed pairs is unseen."""
    torch.manual_seed(seed)
    pairs = torch.cartesian_prod(torch.arange(word_count), torch.arange(word_count))
    order = torch.randperm(len(pairs))
    ranks = order.argsort()
    all_pairs = PairSet(pairs, ranks < 0.75 * listed_count, ranks < listed_count)
    labels = pairs[order[torch.randint(listed_count, (600,))]]
    attribute_scores, object_scores = (
        torch.randn(600, word_count) + signal * functional.one_hot(ids, word_count)
        for ids in labels.T
    )
    scores = (attribute_scores[:, :, None] + object_scores[:, None]).flatten(1) + all_pairs.seen
    return scores, labels, all_pairs


def measure_harmonic_mean(scores, labels, all_pairs, calibration):
    rankings = rank_pairs(IDENTITY_MODEL, scores, all_pairs, calibration, 1)
    correct = rankings.match_labels(labels)[:, 0].double()
    is_seen = (labels[:, None] == all_pairs.pairs[all_pairs.seen]).all(2).any(1)
    return harmonic_mean([correct[mask].mean().item() for mask in (is_seen, ~is_seen)])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("word_count", "listed_count"), [(6, 20), (30, 40)])
def test_prior_bounds_loss_on_listed_pairs_with_smallest_penalty(seed, word_count, listed_count):
    data = simulate_validation(seed, word_count, listed_count, signal=2.0)

    def find_best_mean(penalty):
        calibrations = (Calibration(bias / 10, None, penalty) for bias in range(20))
        return max(measure_harmonic_mean(*data, calibration) for calibration in calibrations)

    prior = fit_prior(IDENTITY_MODEL, *data)
    required = (1 - MAX_RELATIVE_LOSS) * find_best_mean(1e4)
    assert measure_harmonic_mean(*data, prior) > required - 0.01
    assert find_best_mean(prior.unlisted_penalty / 2) < required


@pytest.mark.parametrize(("listed_count", "signal"), [(20, 9.0), (36, 2.0)])
def test_prior_has_no_penalty_if_unlisted_pairs_cost_nothing(listed_count, signal):
    data = simulate_validation(0, 6, listed_count, signal)
    assert fit_prior(IDENTITY_MODEL, *data).unlisted_penalty == 0


@pytest.mark.parametrize("temperature", [0.02, 1.0, 300.0])
def test_fit_temperature_recovers_generating_temperature(temperature):
    generator = torch.Generator().manual_seed(0)
    logits, is_seen = 2 * torch.randn(4000, 12, generator=generator), torch.arange(12) < 8
    pairs = torch.cartesian_prod(torch.arange(3), torch.arange(4))
    labels = pairs[torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]]
    pair_set = PairSet(pairs, is_seen, torch.arange(12) < 10)
    scores = temperature * (logits - 3 * ~is_seen + ~pair_set.listed)
    offsets = Calibration(3 * temperature, unlisted_penalty=temperature)
    fitted = fit_temperature(IDENTITY_MODEL, scores, labels, pair_set, offsets)
    assert fitted.temperature == pytest.approx(temperature, rel=0.1)

    def measure_error(calibration):
        rankings = rank_pairs(IDENTITY_MODEL, scores, pair_set, calibration, 1)
        correct = rankings.match_labels(labels)[:, 0]
        return compute_calibration_error(rankings.probabilities[:, 0], correct)

    assert measure_error(fitted) < 0.03
    assert measure_error(replace(fitted, temperature=temperature / 4)) > 0.2


def test_calibration_error_weights_bins_by_image_count():
    confidences = torch.tensor([1.0, 0.9, 0.25, 0.25])
    correct = torch.tensor([True, False, True, False])
    assert compute_calibration_error(confidences, correct) == pytest.approx((0.9 + 0.5) / 4)


def test_references_cover_training_images_beyond_the_sample():
    torch.manual_seed(0)
    train, val = functional.normalize(torch.randn(5000, 16)).split([4000, 1000])
    sample, threshold = fit_references(train, val)
    references = extend_references(sample, train, threshold)
    assert compute_similarity(train, sample).min() < threshold
    assert compute_similarity(train, references).min() > threshold
    assert len(references) < len(train) / 2
