"""Each one-pass result is compared with a separate evaluation of the pairs that remain."""

from itertools import product

import pytest
import torch
from torch.nn import functional

from trident.evaluation.metrics import Candidates, evaluate_scores
from trident.evaluation.worlds import compute_feasibility, evaluate_worlds, select_threshold

ATTRIBUTE_COUNT, OBJECT_COUNT, IMAGE_COUNT = 6, 9, 150


def make_problem(seed):
    """Return scores with many ties, the open world, the closed world's mask and feasibility."""
    generator = torch.Generator().manual_seed(seed)
    pairs = torch.cartesian_prod(torch.arange(ATTRIBUTE_COUNT), torch.arange(OBJECT_COUNT))
    ranks = torch.randperm(len(pairs), generator=generator)
    is_closed = ranks < 25
    targets = is_closed.nonzero()[torch.randint(25, (IMAGE_COUNT,), generator=generator), 0]
    scores = torch.randn(IMAGE_COUNT, len(pairs), generator=generator).round(decimals=1)
    scores[torch.arange(IMAGE_COUNT), targets] += 2
    feasibility = torch.rand(len(pairs), generator=generator).double() + 0.4 * is_closed
    return scores, Candidates(pairs, ranks < 15, targets), is_closed, feasibility


def evaluate_with_removal(scores, candidates, is_ranked, top_k):
    """Return the four metrics. An image whose pair is removed is never correct."""
    scores = scores.masked_fill(~(is_ranked | candidates.seen), -torch.inf)
    metrics = evaluate_scores([scores], candidates, top_k).metrics
    return {name: metrics[name] for name in ("auc", "best_hm", "best_seen", "best_unseen")}


@pytest.mark.parametrize("seed", range(4))
def test_worlds_match_separate_evaluations(seed):
    scores, candidates, is_closed, feasibility = make_problem(seed)
    is_feasible = feasibility > 0.7
    assert not (is_feasible | candidates.seen)[candidates.targets].all()
    worlds = evaluate_worlds(iter(scores.split(40)), candidates, is_closed, is_feasible, [1, 3])

    columns = (is_closed.cumsum(0) - 1)[candidates.targets]
    closed = Candidates(candidates.pairs[is_closed], candidates.seen[is_closed], columns)
    for top_k in (1, 3):
        expected = {
            "closed": evaluate_scores([scores[:, is_closed]], closed, top_k).metrics,
            "open": evaluate_scores([scores], candidates, top_k).metrics,
            "calibrated": evaluate_with_removal(scores, candidates, is_feasible, top_k),
        }
        for world, name in product(expected, expected["calibrated"]):
            assert worlds[world][str(top_k)][name] == pytest.approx(expected[world][name])
        assert expected["open"]["auc"] < expected["closed"]["auc"]


@pytest.mark.parametrize(("seed", "top_k"), [(0, 1), (1, 1), (2, 3), (3, 2)])
def test_threshold_is_best_of_fifty(seed, top_k):
    scores, candidates, _, feasibility = make_problem(seed)
    thresholds = torch.linspace(*feasibility[~candidates.seen].aminmax(), 50, dtype=torch.float64)
    aucs = [
        evaluate_with_removal(scores, candidates, feasibility >= threshold, top_k)["auc"]
        for threshold in thresholds
    ]
    selected = select_threshold(iter(scores.split(40)), candidates, feasibility, top_k)
    assert selected == pytest.approx(thresholds[aucs.index(max(aucs))].item())
    assert max(aucs) > aucs[0]


def test_equally_feasible_pairs_are_all_kept():
    scores, candidates, _, feasibility = make_problem(0)
    assert select_threshold([scores], candidates, torch.full_like(feasibility, 0.3), 1) == 0.3


def test_feasibility_follows_its_definition():
    generator = torch.Generator().manual_seed(0)
    attributes, objects = (torch.randn(count, 5, generator=generator) for count in (3, 4))
    seen_pairs = [(0, 0), (0, 1), (1, 1), (2, 2)]  # object 3 is never seen

    def find_nearest(vectors, index, others):
        cosines = (functional.cosine_similarity(vectors[index], vectors[i], 0) for i in others)
        return float(max(cosines, default=-1))

    expected = [
        find_nearest(objects, obj, [o for a, o in seen_pairs if a == attribute]) / 2
        + find_nearest(attributes, attribute, [a for a, o in seen_pairs if o == obj]) / 2
        for attribute, obj in product(range(3), range(4))
    ]
    feasibility = compute_feasibility(attributes, objects, torch.tensor(seen_pairs))
    assert feasibility.tolist() == pytest.approx(expected, abs=1e-6)
