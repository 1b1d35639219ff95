"""Visual feature extraction: the connector, FAA modules, condition masks and the image embedder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trident.device import get_matmul_dtype
from trident.families.trident.config import TridentConfig

_IN_PLACE_ACTIVATIONS = {"gelu": torch.ops.aten.gelu_, "relu": torch.ops.aten.relu_}


class Connector(nn.Module):
    """LLaVA's frozen cross-modal connector, fc2(activation(fc1(x)))."""

    def __init__(self, weights: Mapping[str, Tensor], activation: str) -> None:
        super().__init__()
        self.activation = activation
        (hidden, inputs), (outputs, _) = weights["fc1.weight"].shape, weights["fc2.weight"].shape
        self.fc1 = nn.Linear(inputs, hidden, device="meta")
        self.fc2 = nn.Linear(hidden, outputs, device="meta")
        self.load_state_dict(
            {name: weight.float() for name, weight in weights.items()}, assign=True
        )
        self.requires_grad_(False)

    def compute_hidden(self, patches: Tensor) -> Tensor:
        return _IN_PLACE_ACTIVATIONS[self.activation](self.fc1(patches))

    def fold_linear(self, following: nn.Linear) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of `following(fc2(·))`, so that fc2 never runs on tokens."""
        bias = functional.linear(self.fc2.bias, following.weight, following.bias)
        return following.weight @ self.fc2.weight, bias


def multiply_batches(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b. On a GPU, torch sends an outer product to Triton, which needs a C compiler."""
    return a * b if a.shape[-1] == 1 else a @ b


class GatedSum(torch.autograd.Function):
    """gateᵀ Z, where Z = ReLU(normed) and gate = sigmoid(Z weightᵀ + bias). Overwrites `normed`.

    Z is by far a step's largest tensor. This backward pass allocates one tensor of its size, where
    autograd would allocate four.
    """

    @staticmethod
    def forward(ctx: Any, normed: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        z = normed.relu_()  # images × n × d
        gate = torch.baddbmm(bias[:, None], weight, z.mT).sigmoid_()  # images × p × n
        ctx.save_for_backward(z, gate, weight)
        return multiply_batches(gate, z)

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z, gate, weight = ctx.saved_tensors
        d_logit = torch.ops.aten.sigmoid_backward(d_sum @ z.mT, gate)
        d_z = torch.cat([gate, d_logit], 1).mT @ torch.cat([d_sum, weight], 1)
        torch.ops.aten.threshold_backward(d_z, z, 0, grad_input=d_z)
        return d_z, multiply_batches(d_logit, z), d_logit.sum((0, 2))


class ImageFeatures(NamedTuple):
    groups: list[Tensor]  # local (images × p × d), then global (images × q × d)
    embedding: Tensor  # f: images × d


class LocalFeatures(nn.Module):
    """Feature adaptive aggregation (FAA): p gated means of the patches."""

    def __init__(
        self, width: int, connector: Connector | None, config: TridentConfig, position_count: int
    ) -> None:
        super().__init__()
        self.positions = (
            nn.Parameter(torch.randn(position_count, width)) if position_count else None
        )
        self.channel_dropout = config.channel_dropout
        self.connector = connector
        self.patch_linear = nn.Linear(connector.fc2.out_features if connector else width, width)
        self.patch_norm = nn.BatchNorm1d(width)
        self.faa = None if config.no_faa else nn.Linear(width, config.local_features)

    def forward(self, patches: Tensor, role_count: int) -> Tensor:
        weight: Tensor = self.patch_linear.weight
        bias: Tensor = self.patch_linear.bias
        if self.connector:
            weight, bias = self.connector.fold_linear(self.patch_linear)
        # The transposed layout makes the weight gradient faster.
        weight = weight.T.to(get_matmul_dtype(weight)).contiguous()
        # Each role has its own batch statistics.
        roles = patches.chunk(role_count) if role_count > 1 else [patches]  # any size, when traced
        return torch.cat(
            [self._aggregate_patches(self._project_patches(role, weight, bias)) for role in roles]
        )

    def _project_patches(self, patches: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return Z before its ReLU and channel dropout: images × n × d."""
        tokens = patches.flatten(0, 1).to(weight.dtype)
        if self.connector:
            tokens = self.connector.compute_hidden(tokens)
        # The norm cancels the bias, so it only shifts the running mean and is not added to tokens.
        norm = self.patch_norm
        assert norm.running_mean is not None
        mean = norm.running_mean - bias.detach()
        shift = norm.bias + 0 * bias  # gives `bias` a zero gradient, so weight decay still applies
        normed = functional.batch_norm(
            tokens @ weight, mean, norm.running_var, norm.weight, shift, self.training
        )
        if self.training:
            norm.running_mean.copy_(mean + bias.detach())
        return normed.unflatten(0, patches.shape[:2])

    def _aggregate_patches(self, normed: Tensor) -> Tensor:
        images, n, width = normed.shape
        if self.positions is not None:  # in place on a view, autograd would copy Z four times
            normed = normed + self.positions.to(normed.dtype)
        # Channel dropout is applied to the FAA weights and the result, which avoids a pass over Z.
        keep_mask = self.patch_norm.weight.new_ones(images, 1, width)
        if self.training:  # equal to functional.dropout, and three times as fast on a CPU
            keep_mask.uniform_().ge_(self.channel_dropout).div_(1 - self.channel_dropout)
        if self.faa is None:
            return normed.relu().mean(1, keepdim=True) * keep_mask
        weight, bias = (
            (self.faa.weight * keep_mask).to(normed.dtype),
            self.faa.bias.to(normed.dtype),
        )
        return GatedSum.apply(normed, weight, bias) * (keep_mask / n)


class GlobalFeatures(nn.Module):
    """Condition masks: q views of `cls`."""

    def __init__(self, width: int, config: TridentConfig) -> None:
        super().__init__()
        self.masks = (
            None if config.no_masks else nn.Parameter(torch.randn(config.global_features, width))
        )

    def forward(self, cls: Tensor) -> Tensor:
        return cls[:, None] if self.masks is None else cls[:, None] * self.masks.relu()


class VisualFeatures(nn.Module):
    def __init__(
        self,
        width: int,
        connector: Connector | None,
        config: TridentConfig,
        position_count: int = 0,
    ) -> None:
        super().__init__()
        local = width, connector, config, position_count
        self.local = None if config.no_patches else LocalFeatures(*local)
        self.global_ = None if config.no_cls else GlobalFeatures(width, config)
        group_count = 1 if config.no_patches or config.no_cls else 2
        # Unnormalised, cls dominates the local features, and the mean dominates the variance.
        self.feature_norm = (
            nn.BatchNorm1d(group_count * width, affine=False)
            if config.normalize_features
            else nn.Identity()
        )
        self.image_embedder = nn.Linear(group_count * width, width)

    def forward(
        self, cls: Tensor | None, patches: Tensor | None, role_count: int = 1
    ) -> ImageFeatures:
        groups = []
        if self.local:
            groups.append(self.local(patches, role_count))
        if self.global_:
            assert cls is not None
            # CLIP's pooled embedding is narrower than its tokens.
            cls = functional.pad(cls, (0, self.image_embedder.out_features - cls.shape[1]))
            groups.append(self.global_(cls.to(self.image_embedder.weight.dtype)))
        means = torch.cat([group.mean(1) for group in groups], 1)
        return ImageFeatures(groups, self.image_embedder(self.feature_norm(means)))
