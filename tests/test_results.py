from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests import factories
from trident.reporting.summary import describe_sweep
from trident.results.comparisons import get_ablation_rows, get_confirmation_rows, list_comparisons
from trident.results.leaderboard import build_leaderboard
from trident.results.scores import compute_mean_and_std, estimate_difference


def make_records(**changes):
    sweep, runs = factories.make_finished_sweep(**changes)
    return sweep, factories.index_runs(runs)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-300, 300), min_size=2, max_size=9, unique=True))
def test_interval_matches_t_test(thousandths):
    gaps = [value / 1000 for value in thousandths]
    expected = stats.ttest_1samp(gaps, 0)
    assert estimate_difference(gaps).interval == pytest.approx(
        tuple(expected.confidence_interval(0.95))
    )
    assert estimate_difference(gaps, 0.99).interval == pytest.approx(
        tuple(expected.confidence_interval(0.99))
    )
    assert estimate_difference(gaps).is_significant == (expected.pvalue < 0.05)


def test_one_seed_has_no_std_or_interval():
    assert str(compute_mean_and_std([0.521])) == "52.1"
    assert str(estimate_difference([0.3])) == "+30.0"
    assert not estimate_difference([0.3]).is_significant
    assert "cannot be tested" in estimate_difference([0.3]).format_sentence("It", "the probe")


@pytest.mark.parametrize(
    ("gaps", "verdict", "expected_text"),
    [
        ([0.05, 0.06, 0.055], "better", "5.5 points above it (95% interval +4.3 to +6.7)"),
        ([-0.05, -0.06, -0.055], "worse", "5.5 points below it"),
        ([0.05, -0.01, 0.02], "no difference found", "up to 9.5 points is not ruled out"),
        ([0.004, 0.004, 0.004], "cannot tell", "significance cannot be tested"),
    ],
)
def test_verdict_and_sentence(gaps, verdict, expected_text):
    assert estimate_difference(gaps).verdict == verdict
    assert expected_text in estimate_difference(gaps).format_sentence("It", "it")


def test_runs_are_paired_by_seed_when_one_failed():
    sweep, runs = make_records()
    runs["full-seed-101"].state = "FAIL"
    full, no_faa, _ = get_ablation_rows(sweep, runs, "trident", "test")
    assert (len(full.runs), full.planned_count, full.difference) == (2, 3, None)
    assert no_faa.metrics["auc"].mean == pytest.approx((0.48 + 0.50 + 0.51) / 3)
    assert fmean(no_faa.difference.interval) == pytest.approx(-0.045)
    assert no_faa.difference.mean == pytest.approx(no_faa.means["auc"] - full.means["auc"])


def test_group_without_runs_has_empty_row():
    sweep, runs = make_records()
    sweep.confirmation["trial-001"] = ["trial-001-seed-101"]
    row = get_confirmation_rows(sweep, runs)[-1]
    assert (row.group, row.runs, row.metrics, row.difference) == ("trial-001", (), {}, None)


def test_sweep_without_outcomes_has_seed_only_intervals():
    assert describe_sweep(*make_records(), running=False) == [
        "Tuned TRIDENT (trial-002) won, with a test AUC of 54.0 ± 1.7 over 3 seeds.",
        "The winner is 16.0 points above TRIDENT with its paper config (95% interval +13.5 to "
        "+18.5): significant. The interval covers seeds only.",
        "The winner is 3.0 points above Linear probe (95% interval −1.3 to +7.3): not significant; "
        "a gap of up to 7.3 points is not ruled out. The interval covers seeds only.",
    ]


def test_reference_config_can_win():
    first, second, third = describe_sweep(*make_records(winner="paper"), running=False)
    assert first.startswith("TRIDENT with its paper config won")
    assert "13.0 points below Linear probe" in second
    assert third.startswith("Tuning did not improve TRIDENT: no trial beat its paper config")


def test_default_config_can_win():
    sentences = describe_sweep(*make_records(search={"default_group": "trial-002"}), running=False)
    assert sentences[0].startswith("TRIDENT with its defaults won")
    assert sentences[-1].startswith("Tuning did not improve TRIDENT: no trial beat its defaults")


@pytest.mark.parametrize(
    ("planned", "best", "expected_text"),
    [
        (10, 10, ", limited to 10 of 50 epochs and still improving at the last epoch ("),
        (10, 4, ", limited to 10 of 50 epochs ("),
        (50, 50, ", still improving at the last epoch ("),
        (50, 6, " (95%"),  # early stopping after the best epoch
    ],
)
def test_sentence_mentions_undertrained_reference(planned, best, expected_text):
    sweep, runs = make_records()
    for name in sweep.confirmation["paper"]:
        runs[name].planned_epochs, runs[name].best_epoch = planned, best
    assert f"its paper config{expected_text}" in describe_sweep(sweep, runs, running=False)[1]


def test_untested_comparison_has_no_verdict():
    sweep, runs = make_records(phase="ablation")
    assert [row.difference for row in get_confirmation_rows(sweep, runs)] == [None] * 3


def test_no_leaderboard_before_winner_is_tested():
    assert build_leaderboard(*make_records(winner=None)) is None
    assert build_leaderboard(*make_records(winner="trial-003")) is None


def test_comparisons_keep_keys_and_subjects_stored_by_release_2():
    subjects = {c.key: c.subject for c in list_comparisons(*make_records())}
    assert list(subjects) == [
        "results, test: trial-002 against paper",
        "results, test: trial-002 against linear-probe",
        "ablation, val: no-faa against full",
        "ablation, val: no-ortho against full",
        "ablation, test: no-faa against full",
        "ablation, test: no-ortho against full",
        "confirmation, val: trial-002 against paper",
        "confirmation, val: trial-003 against paper",
    ]
    assert subjects["results, test: trial-002 against linear-probe"] == {
        "table": "results",
        "split": "test",
        "model": "trial-002",
        "against": "linear-probe",
        "level": 0.95,
        "runs": [*(f"trial-002-seed-{seed}" for seed in factories.SEEDS), "linear-probe"],
    }


@pytest.mark.parametrize("winner", ["trial-002", "compcos-trial-002", "blend"])
def test_searched_families_are_compared_once_whichever_wins(winner, tmp_path):
    sweep, runs = factories.make_compared_sweep(tmp_path, "CompCos", winner=winner)
    sentences = describe_sweep(sweep, factories.index_runs(runs), running=False)
    assert sentences[1].startswith(
        "After 4 trials of CompCos and 6 trials of TRIDENT, tuned CompCos"
    )
    assert "points above tuned TRIDENT" in sentences[1]
    repeated = [text for text in sentences if text.startswith("The winner") and " tuned " in text]
    assert winner == "blend" or not repeated
