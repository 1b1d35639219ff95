import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks import studies
from tests import factories
from trident.errors import InputError
from trident.evaluation.outcomes import read_outcomes, write_outcomes
from trident.evaluation.score_file import evaluate_score_file, read_score_file_outcomes
from trident.evaluation.significance import (
    compare_outcomes,
    compute_influence,
    estimate_difference,
    run_significance_tests,
)
from trident.records import get_outcomes_path
from trident.results.comparisons import get_ablation_rows
from trident.results.leaderboard import build_leaderboard


def simulate_study(seed=0, pair_count=8, seeds=((None,), (None,)), **scenario):
    return studies.simulate_study(
        np.random.default_rng(seed), studies.Scenario(**scenario), pair_count, seeds
    )


def make_perfect(outcomes, errors=()):
    correct = np.ones(len(outcomes.bias), bool)
    correct[list(errors)] = False
    return replace(outcomes, bias=np.where(correct, 1, -np.inf) * np.where(outcomes.seen, 1, -1))


@pytest.mark.parametrize(
    ("scenario", "pair_count", "design", "metric"),
    [
        ("typical", 8, "no seeds", "auc"),
        ("identical pairs", 8, "no seeds", "best_hm"),
        ("noisy seeds", 12, "3 seeds and none", "auc"),
        ("typical", 8, "3 splits", "auc"),
    ],
)
def test_interval_has_95_percent_coverage(scenario, pair_count, design, metric):
    coverage = studies.measure_coverage(
        studies.SCENARIOS[scenario], pair_count, design, metric, 500
    )
    assert 0.92 <= coverage <= 0.98


@pytest.mark.parametrize("metric", ["auc", "best_hm"])
def test_one_changed_image_is_not_significant(metric):
    (outcomes,), _ = simulate_study()
    result = compare_outcomes(
        [make_perfect(outcomes)] * 3, [make_perfect(outcomes, [-1])] * 3, metric, paired=True
    )
    assert result.ours == 1
    assert result.difference.mean > 0
    assert result.difference.verdict == "no difference found"


@pytest.mark.parametrize("metric", ["auc", "best_hm"])
@pytest.mark.parametrize("errors", [0, 1], ids=["all correct", "all incorrect"])
def test_identical_models_have_interval_of_positive_width(metric, errors):
    (outcomes,), _ = simulate_study()
    runs = [make_perfect(outcomes, range(errors * len(outcomes.bias)))]
    result = compare_outcomes(runs, runs, metric)
    assert (result.difference.mean, result.moved) == (0, [])
    assert 0 < result.difference.max_plausible_gap < 0.05


def test_single_unseen_pair_gives_no_interval():
    first, second = simulate_study(pair_count=1)
    difference = compare_outcomes(first, second).difference
    assert (difference.interval, difference.qualified_verdict) == (None, "cannot tell (one pair)")


@pytest.mark.parametrize("seed", range(5))
def test_swapping_models_negates_interval(seed):
    first, second = simulate_study(seed, seeds=studies.DESIGNS["3 and 4 other seeds"])
    forward, backward = (
        compare_outcomes(first, second).difference,
        -compare_outcomes(second, first).difference,
    )
    assert forward.interval == pytest.approx(backward.interval)


def test_repeated_pairs_do_not_narrow_interval():
    first, second = ([compute_influence(runs[0], "auc")] for runs in simulate_study())
    once, thrice = (
        estimate_difference(first, second, True),
        estimate_difference(first * 3, second * 3, True),
    )
    assert thrice.interval == pytest.approx(once.interval)


@pytest.fixture
def tested_sweep(tmp_path):
    sweep, runs = factories.make_compared_sweep(tmp_path)
    return sweep, {run.name: run for run in runs}


def compare_stored_runs(directory, first, second, paired):
    sides = (
        [read_outcomes(get_outcomes_path(directory, n, "test")) for n in names]
        for names in (first, second)
    )
    return compare_outcomes(*sides, paired=paired).difference


def test_seeds_are_paired_only_if_both_sides_share_them(tested_sweep, tmp_path):
    sweep, runs = tested_sweep
    sweep.verdicts = json.loads(json.dumps(sweep.verdicts, allow_nan=False))
    groups, gains = sweep.confirmation, build_leaderboard(sweep, runs).tuning_gains
    assert gains == {
        "trial-001": compare_stored_runs(tmp_path, groups["trial-002"], groups["trial-001"], True),
        "paper": compare_stored_runs(tmp_path, groups["trial-002"], groups["paper"], False),
    }
    assert all(
        other.test.difference.caveat is None for other in build_leaderboard(sweep, runs).others
    )


def test_ablation_intervals_are_bonferroni_corrected(tested_sweep, tmp_path):
    sweep, runs = tested_sweep
    _, no_faa, no_ortho = get_ablation_rows(sweep, runs, "trident", "test")
    assert (no_faa.difference.verdict, no_ortho.difference.verdict) == (
        "worse",
        "no difference found",
    )
    uncorrected = compare_stored_runs(
        tmp_path,
        sweep.searches["trident"].ablation["no-faa"],
        sweep.searches["trident"].ablation["full"],
        True,
    )
    widths = [
        difference.interval[1] - difference.mean for difference in (no_faa.difference, uncorrected)
    ]
    assert 1.14 < widths[0] / widths[1] < 1.3  # z at 97.5% over z at 95% is 1.14


def test_verdict_expires_when_runs_change_and_notes_single_seed(tested_sweep, tmp_path):
    sweep, runs = tested_sweep
    for name in sweep.searches["trident"].ablation["no-faa"][1:]:
        runs[name].state = "FAIL"
    _, no_faa, no_ortho = get_ablation_rows(sweep, runs, "trident", "test")
    assert (no_faa.difference, bool(no_ortho.difference)) == (None, True)
    sweep.verdicts = run_significance_tests(tmp_path, sweep, runs)
    assert (
        get_ablation_rows(sweep, runs, "trident", "test")[1].difference.qualified_verdict
        == "worse (one seed)"
    )


def test_missing_outcomes_fall_back_to_seeds_only(tested_sweep, tmp_path):
    sweep, runs = tested_sweep
    get_outcomes_path(tmp_path, "no-faa-seed-102", "test").unlink()
    sweep.verdicts = {}
    sweep.verdicts = run_significance_tests(tmp_path, sweep, runs)
    _, no_faa, no_ortho = get_ablation_rows(sweep, runs, "trident", "test")
    assert (no_faa.difference.caveat, no_ortho.difference.caveat) == ("seeds only", None)


TARGETS = torch.arange(360) % 36
DIGESTS = [f"{number // 2:012x}" + "0" * 52 for number in range(360)]  # two labels per image
WORDS = {"attributes": list("abcdef"), "objects": list("uvwxyz")}


@pytest.fixture
def simulate_run(tmp_path):
    """Return a function that writes a score file and reads back its outcomes."""

    def simulate_outcomes(
        signal, order=None, targets=TARGETS, suppressed_pair=None, top_k=1, **metadata
    ):
        order = torch.arange(360) if order is None else order
        scores = torch.randn(360, 36, generator=torch.Generator().manual_seed(signal))
        scores += signal * torch.eye(36)[targets]
        if suppressed_pair is not None:
            scores[:, suppressed_pair] = -9
        tensors = {
            "scores": scores[order],
            "pairs": torch.cartesian_prod(torch.arange(6), torch.arange(6)),
            "seen": torch.arange(36) % 3 > 0,
            "candidate": torch.ones(36, dtype=torch.bool),
            "truth": targets[order],
        }
        entries = {name: json.dumps(value) for name, value in metadata.items()}
        save_file(tensors, tmp_path / "scores.safetensors", entries)
        return [read_score_file_outcomes(tmp_path / "scores.safetensors", top_k)]

    return simulate_outcomes


def test_difference_uses_exact_curves(simulate_run, tmp_path):
    exact_aucs = []
    sides = []
    for signal in (4, 2):
        sides.append(simulate_run(signal))
        exact_aucs.append(
            evaluate_score_file(tmp_path / "scores.safetensors", 1).metrics["exact_auc"]
        )
    result = json.loads(json.dumps(compare_outcomes(*sides).to_dict()))
    assert result["difference"] == pytest.approx(exact_aucs[0] - exact_aucs[1])
    assert result["interval"][0] < result["difference"] < result["interval"][1]
    assert result["verdict"] == "better"


def test_changed_pair_is_named_by_side_with_labels(simulate_run):
    (change,) = compare_outcomes(simulate_run(9, suppressed_pair=7), simulate_run(9, **WORDS)).moved
    assert (change.pair, change.images, change.ours, change.theirs) == ("b v", 10, 0, 1)


@pytest.mark.parametrize("words", [WORDS, {}])
def test_images_are_matched_by_digest_in_any_order(words, simulate_run):
    order = torch.randperm(360, generator=torch.Generator().manual_seed(0))
    first = simulate_run(3, images=DIGESTS, **WORDS)
    shuffled = simulate_run(2, order, images=[DIGESTS[row] for row in order], **words)
    expected = compare_outcomes(first, simulate_run(2, images=DIGESTS, **WORDS))
    assert compare_outcomes(first, shuffled).difference.interval == pytest.approx(
        expected.difference.interval
    )
    assert compare_outcomes(first, shuffled).moved == expected.moved


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"order": torch.arange(300)}, "360 test images and the other 300"),
        ({"order": torch.arange(360).flip(0)}, "different order"),
        ({"images": ["f" * 64, *DIGESTS[1:]]}, "test images differ"),
        ({"images": DIGESTS, "targets": TARGETS.roll(2)}, "labels differ"),
        ({"top_k": 2}, "top-2"),
        ({"images": DIGESTS[1:]}, "SHA-256 of each of the 360"),
        ({"images": ["photo.jpg"] * 360}, "SHA-256"),
        ({"images": 3}, "JSON list"),
        ({"attributes": ["a"], "objects": ["u"]}, "ids out of range"),
    ],
)
def test_rejects_different_test_sets_and_invalid_metadata(overrides, cause, simulate_run):
    with pytest.raises(InputError, match=cause):
        compare_outcomes(simulate_run(3, images=DIGESTS), simulate_run(2, **overrides))


def test_rejects_different_seen_pairs_or_candidates(simulate_run):
    (first,) = simulate_run(3)
    with pytest.raises(InputError, match=r"unseen for the other.*evaluate.*`accuracy`"):
        compare_outcomes([first], [replace(first, seen=~first.seen)])
    with pytest.raises(InputError, match="closed world"):
        compare_outcomes([first], [replace(first, candidates=99)])


def test_outcomes_round_trip_and_truncation_is_reported(simulate_run, tmp_path):
    (written,), path = simulate_run(3, images=DIGESTS, **WORDS), tmp_path / "flips" / "run.test.npz"
    write_outcomes(path, written)
    np.testing.assert_equal(vars(read_outcomes(path)), vars(written))
    content = path.read_bytes()
    for size in (0, 3, len(content) // 2):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"run\.test\.npz"):
            read_outcomes(path)
