import pytest
import torch

from tests.synthetic import create_training_data, score_val_images
from trident.device import get_default_device
from trident.evaluation.metrics import Candidates, evaluate_scores
from trident.families.registry import get_family
from trident.training.ensemble import Ensemble, EnsembleMember, cross_validate_gain, select_weights

PAIRS = torch.cartesian_prod(torch.arange(5), torch.arange(4))
CANDIDATES = Candidates(PAIRS, torch.arange(20) < 12, torch.arange(20).repeat(30))


def sample_scores(seed, *signal_levels):
    """Return a score matrix for each signal level. Their errors are independent."""
    generator = torch.Generator().manual_seed(seed)
    targets = torch.eye(20)[CANDIDATES.targets]
    return [
        (signal * targets + torch.randn(600, 20, generator=generator)).to(get_default_device())
        for signal in signal_levels
    ]


def compute_auc(scores):
    return evaluate_scores([scores], CANDIDATES, 1).metrics["exact_auc"]


@pytest.mark.parametrize("seed", range(3))
def test_equal_models_get_equal_weight_at_any_scale(seed):
    first, second, noise = sample_scores(seed, 2, 2, 0)
    scores = [first, 1000 * second, noise]
    weights = select_weights(scores, [1, 1, 1], CANDIDATES, 1)
    assert 0.5 < 1000 * weights[1] / weights[0] < 2 and weights[2] == 0
    total = sum(weight * matrix for weight, matrix in zip(weights, scores, strict=True))
    assert compute_auc(total) > compute_auc(first) + 0.1
    assert cross_validate_gain(scores, [1, 1, 1], [0], CANDIDATES, 1) > 0.1


def test_random_members_give_no_cross_validated_gain():
    gains = [
        cross_validate_gain(sample_scores(seed, 2, 0, 0), [1, 1, 1], [0], CANDIDATES, 1)
        for seed in range(4)
    ]
    assert sum(gains) <= 0 and max(gains) < 0.01


def test_duplicate_and_constant_members_give_no_gain():
    [original] = sample_scores(0, 2)
    scores = [original, original.clone(), torch.zeros_like(original)]
    assert select_weights(scores, [1, 1, 1], CANDIDATES, 1)[2] == 0
    assert cross_validate_gain(scores, [1, 1, 1], [0], CANDIDATES, 1) == pytest.approx(0)
    assert select_weights(scores[2:] * 2, [1, 1], CANDIDATES, 1) == [0, 0]


def test_weight_falls_with_auc_and_scales_with_prior():
    best, weaker = sample_scores(0, 2.5, 2.3)
    best_weight, weaker_weight = select_weights([best, weaker], [1, 1], CANDIDATES, 1)
    assert 0 < weaker_weight < 0.7 * best_weight
    weights = select_weights([best, best, weaker], [0.5, 0.5, 1], CANDIDATES, 1)
    assert weights == pytest.approx([best_weight / 2, best_weight / 2, weaker_weight])


def test_weight_ignores_low_scoring_outliers():
    [scores] = sample_scores(0, 2)
    long_tailed = torch.where(scores < -1, 100 * scores, scores)
    weight, long_tailed_weight = select_weights([scores, long_tailed], [1, 1], CANDIDATES, 1)
    assert long_tailed_weight == pytest.approx(weight, rel=0.05)


@pytest.mark.parametrize(("unseen_image_count", "has_gain"), [(1, False), (2, True)])
def test_each_fold_needs_seen_and_unseen_images(unseen_image_count, has_gain):
    targets = torch.tensor([0, 1, 2, 3] + [19] * unseen_image_count)
    scores = [matrix[: len(targets)] for matrix in sample_scores(0, 2, 2)]
    gain = cross_validate_gain(scores, [1, 1], [0], Candidates(PAIRS, CANDIDATES.seen, targets), 1)
    assert (gain is not None) == has_gain


def test_ensemble_score_is_weighted_sum_of_members(tmp_path):
    data, members = create_training_data(tmp_path), []
    for name, weight in {"gaussian": 0.25, "prototypes": 7}.items():
        family = get_family(name)
        trainer = family.create_trainer(data, family.config_class(seed=3))
        next(trainer.iter_epochs())
        members.append(EnsembleMember(name, "vit", trainer.get_best_scorer(), weight))
    ensemble, pairs = Ensemble(tuple(members)), data.val.pairs
    embeddings = torch.cat([m.scorer.embed_split(data.val, data.backbone_spec) for m in members], 1)
    expected = sum(m.weight * score_val_images(m.scorer, data, pairs) for m in members)
    actual = ensemble.score_pairs(embeddings, pairs.to(embeddings.device)).cpu()
    torch.testing.assert_close(actual, expected)
    assert (ensemble.family, ensemble.config.seed) == ("blend", 3)
    assert Ensemble(ensemble.members[:1]).family == "gaussian"
