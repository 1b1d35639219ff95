import peft
import pytest
import torch

from tests import tiny_models
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.image_tower import ImageTower
from trident.device import enable_mixed_precision
from trident.families.lora.model import FusedLoraLinear, add_adapters
from trident.training.token_merging import merge_patches
from trident.training.upper_tower import UpperTower


@pytest.fixture(scope="module", params=["clip", "siglip", "llava", "dinov3", "timm", "open_clip"])
def backbone(request, tmp_path_factory):
    save_model = getattr(tiny_models, f"save_tiny_{request.param}")
    directory = save_model(tmp_path_factory.mktemp("backbone") / "model")
    return describe_backbone(pin_model(str(directory)))


def test_output_equals_the_whole_towers_embedding(backbone):
    tower, generator = ImageTower(backbone), torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (4, 28, 28, 3), dtype=torch.uint8, generator=generator)
    states = [tower.embed_pixels(pixels)]
    for index in range(backbone.layers):
        states.append(tower.run_block(index, states[-1]))
    expected = tower.pool_tokens(states[-1])
    for first_block in (0, 2):
        actual = UpperTower(backbone, first_block)(states[first_block])
        torch.testing.assert_close(actual, expected, atol=0.03 * expected.abs().max(), rtol=0)


def test_token_fraction_merges_only_the_patches_of_the_top_third(backbone, monkeypatch):
    upper, spec, calls = UpperTower(backbone, 1), backbone.spec, []
    monkeypatch.setattr(upper.tower, "run_block", lambda *call: calls.append(call) or call[1])
    hidden = torch.randn(32, spec.token_count, spec.hidden_size)
    upper(hidden, token_fraction=0.5)
    [(_, lower, _), (_, actual, patch_indices)], prefix_count = calls, spec.prefix_token_count
    assert lower is hidden
    with enable_mixed_precision(hidden.device):
        expected, expected_indices = merge_patches(hidden[:, prefix_count:], 2)
    assert torch.equal(actual, torch.cat([hidden[:, :prefix_count], expected], 1))
    assert torch.equal(patch_indices, expected_indices)


def test_state_dict_holds_only_unfrozen_parameters(backbone):
    source, target = UpperTower(backbone, 2), UpperTower(backbone, 2)
    assert source.state_dict() == {}
    for upper in (source, target):
        upper.tower.blocks[2].requires_grad_()
    with torch.no_grad():
        next(source.tower.blocks[2].parameters()).add_(1)
    state = source.state_dict()
    assert len(state) == len([*source.tower.blocks[2].parameters()])
    target.load_state_dict(state)
    assert all(map(torch.equal, source.parameters(), target.parameters()))
    with pytest.raises(RuntimeError, match="Missing key"):
        target.load_state_dict({})


def test_every_adapter_gets_a_gradient_from_half_of_the_patches(backbone):
    upper, spec = UpperTower(backbone, 1), backbone.spec
    add_adapters(upper, rank=2)
    upper.cast_frozen_layers()
    hidden = torch.randn(8, spec.token_count, spec.hidden_size)
    upper(hidden, token_fraction=0.5)[:, 0].sum().backward()
    updates = [tensor for name, tensor in upper.named_parameters() if "lora_B" in name]
    assert len(updates) >= 4
    assert all(update.grad is not None and update.grad.any() for update in updates)


@pytest.mark.parametrize("shape", [(5, 8), (2, 3, 8)])
def test_fused_adapter_matches_pefts_layer(shape):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(8, 6))
    add_adapters(module, rank=2)
    [layer], inputs = module, torch.randn(shape, requires_grad=True)
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    variables = [inputs, *(p for p in layer.parameters() if p.requires_grad)]
    actual, expected = (
        (outputs, torch.autograd.grad(outputs.square().sum(), variables))
        for outputs in (layer(inputs), peft.tuners.lora.Linear.forward(layer, inputs))
    )
    assert type(layer) is FusedLoraLinear
    torch.testing.assert_close(actual, expected)
