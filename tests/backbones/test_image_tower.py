"""The interface through which a family tunes the upper blocks, for every type of backbone."""

import pytest
import torch
from torch import nn

from tests.backbones.checkpoints import OPEN_CLIP_VARIANTS, TIMM_VARIANTS
from tests.backbones.test_towers import SAVE_MODEL
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.image_tower import ImageTower

VARIANTS = SAVE_MODEL | OPEN_CLIP_VARIANTS
VARIANTS |= {f"timm_{name}": save_model for name, save_model in TIMM_VARIANTS.items()}


@pytest.fixture(params=VARIANTS)
def tower(request, tmp_path):
    directory = VARIANTS[request.param](tmp_path / "model")
    return ImageTower(describe_backbone(pin_model(str(directory)), image_size=42))


def run_upper_blocks(tower, hidden, patch_indices=None):
    for index in range(1, len(tower.blocks)):
        hidden = tower.run_block(index, hidden, patch_indices)
    return tower.pool_tokens(hidden)


def test_upper_blocks_run_on_selected_patches_with_gradients(tower):
    spec, generator = tower.backbone.spec, torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (2, 42, 42, 3), generator=generator, dtype=torch.uint8)
    hidden = tower.run_block(0, tower.embed_pixels(pixels))
    assert hidden.shape[1:] == spec.get_feature_shape(spec.get_token_feature_name(1))
    prefix, patches = hidden.tensor_split([spec.prefix_token_count], 1)

    def select_patches(indices):
        return torch.cat([prefix, patches.take_along_dim(indices[..., None], 1)], 1)

    # Reordering each image's patches changes nothing, if their positions are reordered too.
    order = torch.rand(patches.shape[:2], generator=generator).argsort()
    expected = run_upper_blocks(tower, hidden)
    actual = run_upper_blocks(tower, select_patches(order), order)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)

    layers = [module for module in tower.blocks[1].modules() if isinstance(module, nn.Linear)]
    called_layers = set()
    for layer in layers:
        layer.requires_grad_().register_forward_hook(lambda layer, *_: called_layers.add(layer))
    with torch.autocast("cpu", torch.bfloat16):  # as in training, from the cache's dtype
        embedding = run_upper_blocks(tower, select_patches(order[:, :4]).bfloat16(), order[:, :4])
    assert embedding.shape == (2, spec.embedding_dim)
    embedding[:, 0].sum().backward()
    assert called_layers == set(layers)  # an adapter takes effect only if its layer is called
    assert all(0 < layer.weight.grad.norm() < torch.inf for layer in layers)
