"""int8 linear layers for a frozen ViT, on x86 CPUs that have VNNI and no bfloat16.

A ViT's activations have a few channels that are far larger than the rest, so rounding them directly
changes SigLIP 2's embedding by over a third. Two exact transformations come first, and need no
calibration data: the image's mean token is subtracted and multiplied in float32, and a Hadamard
rotation spreads each remaining outlier over a group of channels.
"""

from functools import reduce

import torch
from torch import Tensor, nn

_GROUP_SIZE = 32
_MIN_FEATURE_COUNT = 384  # a smaller layer gains too little to pay for quantizing its input
_MAX_MAGNITUDE = 127
# Inputs are uint8 because, for int8 inputs, oneDNN may select its very slow reference kernel.
_ZERO_POINT = 128

_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5) / _GROUP_SIZE**0.5


class Int8Linear(nn.Module):
    """Approximates a frozen `nn.Linear` on (batch, tokens, in_features), each image separately."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        rotated = _rotate_channels(linear.weight.detach())
        self._weight_scales = _compute_scales(rotated).flatten()
        self._weight_zero_points = torch.zeros(len(rotated), dtype=torch.int64)
        quantized = rotated.div_(self._weight_scales[:, None]).round_().to(torch.int8)
        self._packed_weight = torch.ops.onednn.qlinear_prepack(quantized, None)

    def forward(self, tokens: Tensor) -> Tensor:
        mean = tokens.mean(1, keepdim=True)
        rotated = _rotate_channels(tokens - mean)
        scales = _compute_scales(rotated)
        # The cast truncates, so adding 0.5 rounds.
        quantized = rotated.div_(scales).add_(_ZERO_POINT + 0.5).to(torch.uint8)
        output = torch.ops.onednn.qlinear_pointwise(
            *(quantized, 1.0, _ZERO_POINT),
            *(self._packed_weight, self._weight_scales, self._weight_zero_points),
            *(None, 1.0, 0, torch.float32, "none", [], ""),  # no bias, requantization or activation
        )
        # A single row would select another kernel, whose rounding the next layer would amplify.
        mean_output = _apply_linear(torch.cat([mean, mean[:1]]), self.weight, self.bias)[:-1]
        return output.mul_(scales).add_(mean_output)


def quantize_linear_layers(module: nn.Module) -> None:
    """Replace the large linear layers under `module`, which must be frozen and on the CPU."""
    for name, layer in list(module.named_modules()):
        if (
            isinstance(layer, nn.Linear)
            and min(layer.weight.shape) >= _MIN_FEATURE_COUNT
            and layer.in_features % _GROUP_SIZE == 0
        ):
            module.set_submodule(name, Int8Linear(layer))


def _rotate_channels(rows: Tensor) -> Tensor:
    """The rotation is orthogonal, so applying it to inputs and weights preserves their product."""
    return _apply_linear(rows.reshape(-1, _GROUP_SIZE), _HADAMARD).view(rows.shape)


def _apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Use oneDNN, because MKL is slow on these shapes and its rounding depends on the row count."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _compute_scales(rows: Tensor) -> Tensor:
    magnitudes = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    return (magnitudes / _MAX_MAGNITUDE).clamp_(min=torch.finfo(rows.dtype).tiny)
