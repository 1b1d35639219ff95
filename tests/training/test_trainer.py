import pytest

from trident.training.trainer import count_steps


@pytest.mark.parametrize("batch_size", [2, 3, 16, 128, 4096])
def test_count_steps_avoids_short_batches_and_short_epochs(batch_size):
    for image_count in range(2, 3000):
        step_count = count_steps(image_count, batch_size)
        smallest, largest = image_count // step_count, -(-image_count // step_count)
        assert largest <= max(batch_size, 3)
        assert smallest >= max(min(image_count, batch_size // 2, 8), 2)
        assert step_count >= 10 or image_count < 80


def test_count_steps_matches_paper_on_cgqa():
    assert count_steps(26_920, 128) == 211
