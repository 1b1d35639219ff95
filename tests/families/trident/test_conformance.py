"""TRIDENT against the expected values in tests/fixtures/conformance."""

import pytest
import torch
from torch.nn import functional

from tests.conformance import STEP_FILES, get_fixture_key, load_step_fixture
from trident.device import get_default_device
from trident.training.gradient import run_training_step
from trident.training.scorer import select_prefix

pytestmark = pytest.mark.parametrize("path", STEP_FILES, ids=lambda path: path.stem)
DEVICE = get_default_device()


def assert_within(actual, expected, tolerance):
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=0, atol=tolerance)


def test_losses_and_gradients_match_fixture(path):
    model, batch, expected = load_step_fixture(path, device=DEVICE)
    losses = model.compute_loss(batch)
    losses["total"].backward()
    assert losses.keys() == select_prefix("loss.", expected).keys()
    for name, loss in losses.items():
        assert_within(loss, expected[f"loss.{name}"], 1e-9)
    gradients = {get_fixture_key(n): p.grad for n, p in model.named_parameters() if p.requires_grad}
    assert gradients.keys() == select_prefix("grad.", expected).keys()
    for name, gradient in gradients.items():
        assert_within(gradient, expected[f"grad.{name}"], 1e-9)


@pytest.mark.parametrize(
    ("dtype", "loss_tolerance", "score_tolerance"),
    [(torch.float64, 1e-9, 1e-9), (torch.float32, 1e-4, 2e-3)],
)
def test_ten_adam_steps_match_fixture(path, dtype, loss_tolerance, score_tolerance):
    model, batch, expected = load_step_fixture(path, dtype, DEVICE)
    optimizer = model.build_optimizer()
    totals = torch.stack([run_training_step(model, optimizer, batch)["total"] for _ in range(10)])
    assert_within(totals, expected["after.losses"], loss_tolerance)

    image_count, attribute_count, object_count = expected["after.scores"].shape
    pairs = torch.cartesian_prod(torch.arange(attribute_count), torch.arange(object_count)).to(
        DEVICE
    )
    model.eval()
    embedding = model.visual(batch.cls[:image_count], batch.patches[:image_count]).embedding
    scores = model.build_pair_table().compute_cosines(
        functional.normalize(embedding, dim=-1), pairs
    )
    assert_within(scores, expected["after.scores"].flatten(1), score_tolerance)


def test_bfloat16_gradients_align_with_fixture(path):
    model, batch, expected = load_step_fixture(path, torch.float32, DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        total = model.compute_loss(batch)["total"]
    total.backward()
    assert total.item() == pytest.approx(expected["loss.total"].item(), rel=0.02)
    for name, parameter in model.named_parameters():
        expected_gradient = expected.get(f"grad.{get_fixture_key(name)}")
        if expected_gradient is not None and expected_gradient.norm() > 1e-6:
            gradient = parameter.grad.double().cpu().flatten()
            assert (
                functional.cosine_similarity(gradient, expected_gradient.flatten(), dim=0) > 0.97
            ), name
