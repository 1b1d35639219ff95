import pytest
import torch

from trident.config.run import GradientConfig
from trident.training.gradient import ExponentialMovingAverage, get_lr_factor


def list_lr_factors(scores, patience):
    """Return the factor of each epoch that runs, given each epoch's validation score."""
    config = GradientConfig(epochs=50, patience=patience)
    factors = [get_lr_factor(scores[:count], config) for count in range(len(scores) + 1)]
    return factors[: factors.index(None)]


def test_lr_drops_after_epochs_30_and_40_of_50():
    expected = [1] * 30 + [0.1] * 10 + [0.01] * 10
    assert list_lr_factors([0.5] * 60, patience=0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.5] * 9, [1, 1, 1, 0.1, 0.1]),
        ([0.5, 0.5001, 0.5002, 0.5003, 0.5004], [1, 1, 1, 0.1, 0.1]),
        ([0.5, 0.4, 0.6, 0.4, 0.4, 0.7, 0.7, 0.7], [1] * 5 + [0.1] * 3),
        ([0] * 4 + [0.5] * 5, [1] * 7 + [0.1] * 2),
    ],
    ids=["constant", "below threshold", "improvement resets count", "initially zero"],
)
def test_first_plateau_lowers_lr_and_second_stops_run(scores, expected):
    assert list_lr_factors(scores, patience=2) == pytest.approx(expected)


def test_improving_run_follows_fixed_schedule():
    scores = [1.01**epoch / 2 for epoch in range(50)]
    assert list_lr_factors(scores, patience=1) == list_lr_factors(scores, patience=0)


def test_moving_average_follows_rebound_data_and_self_updated_state():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).requires_grad_(False))
    model[0].register_buffer("running_count", torch.tensor(0))
    average = ExponentialMovingAverage(model, span_steps=1)
    for layer in model:
        layer.weight.data = torch.ones(2, 2)
    model[0].running_count += 3
    average.update(1)
    average.copy_other_state()
    torch.testing.assert_close(average.model.state_dict(), model.state_dict())
