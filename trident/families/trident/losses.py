"""Attribute-object disentanglement, the primitive losses on it, and the orthogonal regulariser."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trident.device import get_matmul_dtype
from trident.families.trident.visual import multiply_batches


class ShareWeights(nn.Module):
    """sigmoid(fc2(ReLU(fc1([F_m, F_x])))): how much of each feature the two images share."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(2 * width, width)
        self.fc2 = nn.Linear(width, 1)

    def forward(self, main: Tensor, partners: Tensor) -> Tensor:
        # fc1 is split by input, so that the main image's half is computed once for both partners.
        main_weights, partner_weights = self.fc1.weight.chunk(2, dim=1)
        hidden = functional.linear(main, main_weights, self.fc1.bias) + functional.linear(
            partners, partner_weights
        )
        return self.fc2(hidden.relu_()).sigmoid()


class Disentangler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.share_main = ShareWeights(width)
        self.share_partner = ShareWeights(width)
        self.merge = nn.Linear(2 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        """Map F (3 roles × batch × h × d) to 5 × 2 partners × batch × d.

        The five are joint, shared_m, shared_x, exclusive_m and exclusive_x.
        """
        main, partners = features.split([1, 2])
        # Cast once, since autocast would repeat it for each module.
        low_precision = features.to(get_matmul_dtype(features)).split([1, 2])
        w_m = self.share_main(*low_precision).to(features.dtype)
        w_x = self.share_partner(*low_precision).to(features.dtype)
        with torch.autocast(features.device.type, enabled=False):
            # One matmul gives the means of w F and (1 − w) F, for both partners.
            main_weights = torch.cat([*w_m, *(1 - w_m)], -1).mT / features.shape[2]  # batch × 4 × h
            partner_weights = torch.cat([w_x, 1 - w_x], -1).mT / features.shape[2]
            shared_m, exclusive_m = multiply_batches(main_weights, main[0]).transpose(0, 1).chunk(2)
            shared_x, exclusive_x = multiply_batches(partner_weights, partners).unbind(2)
        joint = self.merge(torch.cat([shared_m, shared_x], -1))
        return torch.stack([joint, shared_m, shared_x, exclusive_m, exclusive_x])


def compute_orthogonality_loss(features: Tensor) -> Tensor:
    """Return the mean of (G − I)², where G holds the cosines between an image's features."""
    with torch.autocast(features.device.type, enabled=False):
        if features.shape[1] == 1:  # as a matmul, its gradient would be an outer product
            one_sided = (features * features.detach()).sum(-1, keepdim=True)
        else:
            one_sided = features @ features.detach().mT
    products = 2 * one_sided - one_sided.detach()  # by symmetry, one side's gradient is half
    inverse_norms = products.diagonal(dim1=1, dim2=2).clamp_min(1e-24).rsqrt()
    gram = products * inverse_norms[:, :, None] * inverse_norms[:, None, :]
    identity = torch.eye(features.shape[1], dtype=gram.dtype, device=gram.device)
    return (gram - identity).square().mean()


def arrange_primitive_targets(attributes: Tensor, objects: Tensor) -> Tensor:
    """Map each role's labels (3 × batch × …) to the ten loss terms' targets (5 × 2 × batch × …).

    The order is the Disentangler's: joint, shared_m, shared_x, exclusive_m, exclusive_x.
    """
    (attribute_m, attribute_a, attribute_o), (object_m, object_a, object_o) = attributes, objects
    same_attribute = [attribute_m, attribute_m, attribute_a, object_m, object_a]
    same_object = [object_m, object_m, object_o, attribute_m, attribute_o]
    return torch.stack([torch.stack(same_attribute), torch.stack(same_object)], dim=1)


def compute_primitive_loss(
    logits: Tensor, targets: Tensor, smoothing: float, has_partner: Tensor
) -> Tensor:
    """Return the mean of the ten cross-entropies, each over the rows that have its partner.

    `targets` (5 × 2 × batch × (1 + t)) holds the true word, then the words that share α.
    """
    log_p = functional.log_softmax(logits, dim=-1).gather(-1, targets)
    losses = -log_p[..., 0]
    if targets.shape[-1] > 1:
        losses = (1 - smoothing) * losses - smoothing * log_p[..., 1:].mean(-1)
    return ((losses * has_partner).sum(-1) / has_partner.sum(-1).clamp_min(1)).mean()
