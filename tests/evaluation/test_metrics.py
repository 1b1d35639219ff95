import json
from statistics import harmonic_mean

import pytest
import torch

from tests.conformance import METRIC_FILES, read_metadata
from trident.cli.evaluate import print_metrics
from trident.errors import InputError
from trident.evaluation.metrics import Candidates, evaluate_scores
from trident.evaluation.score_file import evaluate_score_file


@pytest.mark.parametrize("top_k", [1, 2, 3, 5])
@pytest.mark.parametrize("path", METRIC_FILES, ids=lambda path: path.stem)
def test_metrics_match_conformance_fixtures(path, top_k):
    expected = json.loads(read_metadata(path)["expected"])[str(top_k)]
    assert evaluate_score_file(path, top_k).metrics == pytest.approx(expected, abs=1e-6)


def generate_case(seed):
    torch.manual_seed(seed)
    word_count = int(torch.randint(2, 25, ()))
    pairs = torch.cartesian_prod(torch.arange(word_count), torch.arange(word_count))
    seen = torch.rand(len(pairs)) < torch.rand(())
    seen[:2] = torch.tensor([True, False])
    targets = torch.cat([torch.arange(2), torch.randint(len(pairs), (60,))])
    scores = torch.randn(len(targets), len(pairs), dtype=torch.float64)
    scores[torch.arange(len(targets)), targets] += 2
    return scores, Candidates(pairs, seen, targets)


@pytest.mark.parametrize("seed", range(40))
def test_curve_equals_ranking_at_each_bias(seed):
    scores, candidates = generate_case(seed)
    top_k = 1 + seed % 4
    curve = evaluate_scores(scores.split(7), candidates, top_k).curve
    for bias, seen, unseen in zip(*curve, strict=True):
        assert (seen, unseen) == pytest.approx(compute_accuracies(bias, scores, candidates, top_k))


def test_constant_scores_give_zero():
    scores, candidates = generate_case(3)
    metrics = evaluate_scores([torch.zeros_like(scores)], candidates, 1).metrics
    assert metrics["auc"] == metrics["best_hm"] == 0


def test_rejects_split_without_unseen_images():
    scores, candidates = generate_case(0)
    only_seen = Candidates(candidates.pairs, candidates.seen, torch.zeros_like(candidates.targets))
    with pytest.raises(InputError, match="unseen"):
        evaluate_scores([scores], only_seen, 1)


def compute_accuracies(bias, scores, candidates, top_k):
    """Return the seen and the unseen accuracy at `bias`, by brute force."""
    top = (scores + bias * (~candidates.seen).double()).topk(top_k).indices
    correct = (top == candidates.targets[:, None]).any(1).double()
    is_seen = candidates.seen[candidates.targets]
    return correct[is_seen].mean().item(), correct[~is_seen].mean().item()


@pytest.mark.parametrize("seed", range(12))
def test_best_bias_maximizes_harmonic_mean(seed):
    scores, candidates = generate_case(seed)
    top_k = 1 + seed % 3
    best_bias = evaluate_scores([scores], candidates, top_k).best_bias
    biases = [best_bias, *torch.linspace(-5, 5, 101).tolist()]
    means = [harmonic_mean(compute_accuracies(bias, scores, candidates, top_k)) for bias in biases]
    assert means[0] == pytest.approx(max(means))


def test_perfect_model_has_exact_auc_100_and_centred_bias(capsys):
    torch.manual_seed(0)
    pairs = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    candidates = Candidates(pairs, torch.arange(16) % 2 == 0, torch.arange(160) % 16)
    scores = torch.rand(160, 16) + 5 * torch.eye(16)[candidates.targets]
    evaluation = evaluate_scores([scores], candidates, 1)
    assert evaluation.metrics["exact_auc"] == 1
    assert abs(evaluation.best_bias) < 0.5
    print_metrics({"perfect": evaluation.metrics})
    titles, values = capsys.readouterr().out.splitlines()
    assert "Exact AUC" in titles
    assert values.split()[2] == "100.0"
