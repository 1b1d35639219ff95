"""Shortening a ViT's sequence by averaging its most similar patches."""

import torch
from torch import Tensor
from torch.nn import functional

_MAX_MERGED_FRACTION = 0.4  # in one round; below 1/2, so that a distinct source can remain


def merge_patches(patches: Tensor, patch_count: int) -> tuple[Tensor, Tensor]:
    """Reduce (images, patches, width) to (images, patch_count, width) by bipartite matching.

    Each output is the mean of a group of one image's patches. The second result,
    (images, patch_count), is the input index of one member of each group.
    The method is from Bolya et al., "Token Merging: Your ViT But Faster" (ICLR 2023).
    """
    sizes = patches.new_ones(patches.shape[:2])
    indices = torch.arange(patches.shape[1], device=patches.device).expand_as(sizes)
    while (count := patches.shape[1]) > patch_count:
        merged_count = min(count - patch_count, max(int(_MAX_MERGED_FRACTION * count), 1))
        kept, destinations = _match_patches(patches.detach(), merged_count)
        weights = (kept[..., None] == destinations[:, None]) * sizes[:, None]
        sizes, indices = weights.sum(2), indices.gather(1, kept)
        # Unlike scatter_add, a matrix product is deterministic on a GPU.
        patches = (weights / sizes[..., None] @ patches).to(patches.dtype)
    return patches, indices


def _match_patches(patches: Tensor, merged_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the patches that remain, and of the one that each patch joins.

    Even patches are sources and odd ones targets. The sources nearest to a target join it.
    """
    # Centred, because a component that all patches share would dominate the cosines.
    keys = functional.normalize(patches - patches.mean(1, keepdim=True), dim=2)
    similarities, nearest = (keys[:, ::2] @ keys[:, 1::2].mT).max(2)
    merged, unmerged = similarities.argsort(descending=True).tensor_split([merged_count], 1)
    indices = torch.arange(patches.shape[1], device=patches.device).expand(patches.shape[:2])
    destinations = indices.scatter(1, 2 * merged, 2 * nearest.gather(1, merged) + 1)
    return torch.cat([2 * unmerged, indices[:, 1::2]], 1), destinations
