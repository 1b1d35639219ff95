from dataclasses import replace

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from tests.synthetic import run_to_completion, write_rows
from trident.families.linear import LinearConfig, model, solver
from trident.families.linear.model import C_VALUES, LinearTrainer
from trident.families.linear.solver import fit_logistic_path
from trident.training.trainer import ValidatedScorer


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def compute_dtype(request, monkeypatch):
    monkeypatch.setattr(solver, "get_compute_dtype", lambda device: request.param)


def compute_logits(features, head):
    return features @ head[:-1] + head[-1]


@pytest.mark.usefixtures("compute_dtype")
def test_logistic_path_matches_scikit_learn():
    generator, class_counts = torch.Generator().manual_seed(0), [4, 3]
    labels = torch.stack([torch.randint(n, (200,), generator=generator) for n in class_counts], 1)
    features = torch.randn(200, 7, generator=generator)
    features += torch.eye(7)[labels[:, 0]] + torch.eye(7)[4 + labels[:, 1]]
    features = (features - features.mean(0)) @ (torch.eye(7) + 0.3)  # correlates the columns
    path = fit_logistic_path(features, labels, class_counts, C_VALUES, tolerance=1e-5)
    for c, heads in zip(C_VALUES, path, strict=True):
        for head, targets in zip(heads, labels.T, strict=True):
            reference = LogisticRegression(alpha=1 / c, tol=1e-8).fit(features, targets)
            expected = torch.tensor(reference.predict_proba(features)).float()
            actual = compute_logits(features, head).softmax(1)
            torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@pytest.mark.usefixtures("compute_dtype")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tolerance", [model._TOLERANCE, model._LARGE_PROBLEM_TOLERANCE])
def test_loss_on_long_tailed_classes_is_near_minimum(seed, tolerance):
    torch.manual_seed(seed)
    class_count, dim, c_values = 30, 24, C_VALUES[:6]
    sampled = (1 / torch.arange(1.0, class_count + 1)).multinomial(500, replacement=True)
    targets = torch.cat([torch.arange(class_count), sampled])
    features = torch.randn(class_count, dim)[targets] + 1.5 * torch.randn(len(targets), dim)
    features = (features - features.mean(0)) / torch.arange(1.0, dim + 1).sqrt()

    def compute_loss(head, c):
        loss = functional.cross_entropy(compute_logits(features, head), targets, reduction="sum")
        return loss + head[:-1].square().sum() / (2 * c)

    path = fit_logistic_path(features, targets[:, None], [class_count], c_values, tolerance)
    for c, (head,) in zip(c_values, path, strict=True):
        reference = LogisticRegression(alpha=1 / c, tol=1e-8, max_iter=1000).fit(features, targets)
        optimum = torch.cat(
            [torch.tensor(reference.coef_).T, torch.tensor(reference.intercept_)[None]]
        )
        assert compute_loss(head, c) <= (1 + 2 * tolerance) * compute_loss(optimum.float(), c)


@pytest.mark.usefixtures("compute_dtype")
@pytest.mark.parametrize("last_c", [10.0, 1e9])
def test_degenerate_inputs_give_finite_heads(last_c):
    """Separable classes, a class without images, a head of one class, and a constant feature."""
    torch.manual_seed(0)
    targets = torch.arange(12) % 3
    features = functional.pad(torch.randn(12, 40), (0, 1))
    features -= features.mean(0)
    labels = torch.stack([targets, torch.zeros_like(targets)], 1)
    *_, heads = fit_logistic_path(features, labels, [4, 1], [1e-9, 1.0, last_c], tolerance=1e-3)
    assert all(head.isfinite().all() for head in heads)
    assert compute_logits(features, heads[0]).argmax(1).equal(targets)


def test_validation_selects_informative_depth(data, tmp_path):
    def randomize_other_features(split, split_name):
        backbone, locations = data.backbone_spec, dict(split.features)
        for name in sorted(locations.keys() - {backbone.get_patch_feature_name(0.5, 1)}):
            noise = torch.randn(len(split), *backbone.get_feature_shape(name))
            locations[name] = write_rows(tmp_path / f"{split_name}-{name}.npy", noise)
        return replace(split, features=locations)

    torch.manual_seed(0)
    train = randomize_other_features(data.train, "train")
    val = randomize_other_features(data.val, "val")
    trainer = LinearTrainer(replace(data, train=train, val=val), LinearConfig())
    [result] = trainer.iter_epochs()
    assert trainer.get_best_scorer().config.probe_depth == 0.5 and result.val["auc"] > 0.7


@pytest.mark.parametrize(
    ("is_large", "expected_fit_count", "expected_index"), [(False, 7, 5), (True, 4, 2)]
)
def test_only_large_problem_stops_when_score_decreases(
    is_large, expected_fit_count, expected_index, data, monkeypatch
):
    scores = [0.0, 0.0, 0.5, 0.4, 0.3, 0.6, 0.2]

    def pop_score(self, scorer):
        score = scores.pop(0)
        return ValidatedScorer(scorer, {"auc": score}, score)

    monkeypatch.setattr(LinearTrainer, "validate_scorer", pop_score)
    if is_large:
        monkeypatch.setattr(model, "_LARGE_PROBLEM_SIZE", 0)
    trainer = run_to_completion(LinearTrainer(data, LinearConfig(probe_depth=0.5)))
    assert trainer.get_best_scorer().config.inverse_penalty == C_VALUES[expected_index]
    assert len(C_VALUES) - len(scores) == expected_fit_count


@pytest.mark.usefixtures("compute_dtype")
@pytest.mark.parametrize("is_large", [False, True])
def test_fixed_settings_repeat_every_fit_exactly(is_large, data, monkeypatch):
    if is_large:
        monkeypatch.setattr(model, "_LARGE_PROBLEM_SIZE", 0)
    [epoch] = LinearTrainer(data, LinearConfig()).train()
    scorers = [validated.scorer for validated in epoch.scorers]
    assert len(scorers) >= 6
    for expected in scorers:
        actual = run_to_completion(LinearTrainer(data, expected.config)).get_best_scorer()
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
