import pytest
import torch
from torch.nn import functional

from trident.backbones.cpu_kernels import substitute_slow_kernels

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("options", "is_substituted"),
    [
        ({}, True),
        ({"attn_mask": None, "scale": 0.7, "dropout_p": 0.0, "is_causal": False}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.eye(5, dtype=torch.bool)}, False),
    ],
)
def test_attention_and_its_gradients_are_within_bfloat16_rounding(options, is_substituted):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, 3, 5, 8, generator=generator, requires_grad=True) for _ in "qkv"]
    expected = functional.scaled_dot_product_attention(*inputs, **options)
    with torch.autocast("cpu", torch.bfloat16), substitute_slow_kernels(CPU):
        actual = functional.scaled_dot_product_attention(*inputs, **options)
    assert ("Attention" not in actual.grad_fn.name()) == is_substituted
    results = [(y.float(), torch.autograd.grad(y.sum(), inputs)) for y in (actual, expected)]
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02)


def test_gelu_is_substituted_only_under_autocast():
    inputs = torch.linspace(-10, 10, 2001)
    expected = functional.gelu(inputs, approximate="tanh")
    with substitute_slow_kernels(CPU):
        assert torch.equal(functional.gelu(inputs, approximate="tanh"), expected)
    with torch.autocast("cpu", torch.bfloat16), substitute_slow_kernels(CPU):
        actual = functional.gelu(inputs, approximate="tanh")
    assert 0 < (actual - expected).abs().max() < 5e-4
