"""int8 layers stay close to float32, and treat each image separately."""

import pytest
import torch
import transformers
from torch import nn

from tests import tiny_models
from tests.backbones.test_towers import IMAGES
from trident.backbones import towers
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.quantization import Int8Linear

pytestmark = pytest.mark.skipif(
    not any(map(torch.cpu.get_capabilities().get, ["avx512_vnni", "avx_vnni"])), reason="needs VNNI"
)


def compute_relative_error(actual, expected):
    return (actual.float() - expected.float()).norm() / expected.float().norm()


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_outliers_do_not_dominate_error(seed):
    torch.manual_seed(seed)
    linear, tokens = nn.Linear(384, 416), torch.randn(3, 17, 384)
    linear.weight[:, :2] = 0  # so that the outliers contribute only their rounding error
    tokens[..., 0] += 1000
    tokens[..., 1] *= 40
    assert compute_relative_error(Int8Linear(linear)(tokens), linear(tokens)) < 0.15


@torch.no_grad()
def test_constant_tokens_and_zero_weights_are_exact():
    linear, tokens = nn.Linear(384, 384), torch.ones(1, 4, 384)
    linear.weight[0] = 0
    torch.testing.assert_close(Int8Linear(linear)(tokens), linear(tokens))


@torch.no_grad()
def test_largest_products_do_not_saturate():
    """One channel per group rotates to a constant, so every input and weight is at its maximum."""
    linear = nn.Linear(384, 384, bias=False)
    linear.weight.zero_()[:, ::32] = 1
    tokens = torch.stack([linear.weight[0], -linear.weight[0]])[None]
    torch.testing.assert_close(Int8Linear(linear)(tokens), linear(tokens))


def test_features_are_close_to_float32_and_independent_of_batch(tmp_path, monkeypatch):
    config = transformers.Dinov2Config(**tiny_models.VISION_CONFIG | {"hidden_size": 384})
    processor = transformers.BitImageProcessorPil(**tiny_models.CROP_OPTIONS)
    tiny_models.save_random_model(tmp_path, transformers.Dinov2Model, config, processor)
    backbone = describe_backbone(pin_model(str(tmp_path)), image_size=56)
    monkeypatch.setattr(towers, "get_default_device", lambda: torch.device("cpu"))

    def encode_patches(images, use_int8):
        monkeypatch.setattr(towers, "should_use_int8", lambda _: use_int8)
        [batch] = towers.ImageEncoder(backbone).encode_images(images, ["patches-3"])
        return batch["patches-3"]

    actual = encode_patches(IMAGES, use_int8=True)
    assert 0 < compute_relative_error(actual, encode_patches(IMAGES, use_int8=False)) < 0.03
    assert torch.equal(encode_patches(IMAGES[1:2], use_int8=True), actual[1:2])
    assert torch.equal(encode_patches(IMAGES[:0:-1], use_int8=True), actual[1:].flip(0))
