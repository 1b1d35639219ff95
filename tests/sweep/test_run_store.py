from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sweep.test_study import make_epoch, make_trial
from trident.sweep.run_store import merge_epochs


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), max_size=8))
@settings(derandomize=True, max_examples=50, database=None)
def test_replayed_epochs_are_merged_once_with_first_timestamp(resumptions):
    run, first_times = make_trial([]), {}
    for time, (checkpoint, epoch_count) in enumerate(resumptions):
        numbers = range(1, min(checkpoint, len(run.history)) + epoch_count + 1)
        merge_epochs(run, [make_epoch(n, n / 100, time) for n in numbers], "auc")
        first_times = dict.fromkeys(numbers, time) | first_times
    assert [(result.epoch, result.ended_at) for result in run.history] == sorted(
        first_times.items()
    )


def test_replay_with_different_scores_truncates_history():
    """On a GPU a replay gives other scores, and the stored model is the replay's."""
    run = make_trial([0.1, 0.2, 0.9])
    merge_epochs(run, [make_epoch(1, 0.1), make_epoch(2, 0.25)], "auc")
    assert (len(run.history), run.best_epoch, run.value) == (2, 2, 0.25)
