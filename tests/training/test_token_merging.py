import random

import pytest
import torch

from trident.training.token_merging import merge_patches


@pytest.mark.parametrize("seed", range(30))
def test_outputs_are_means_of_groups_that_partition_the_patches(seed):
    generator = random.Random(seed)
    input_count = generator.randint(1, 60)
    output_count = generator.randint(1, input_count)
    torch.manual_seed(seed)
    values = torch.randn(3, input_count, 8, dtype=torch.float64)
    # The appended identity matrix reveals each output's weights.
    patches = torch.cat([values, torch.eye(input_count).expand(3, -1, -1)], 2)
    merged, indices = merge_patches(patches, output_count)
    is_member = merged[..., 8:] > 0
    assert is_member.shape == (3, output_count, input_count)
    assert (is_member.sum(1) == 1).all()
    assert is_member.gather(2, indices[..., None]).all()
    torch.testing.assert_close(merged, is_member.double() @ patches / is_member.sum(2, True))


@pytest.mark.parametrize("seed", range(10))
def test_distinct_patches_survive_a_uniform_background(seed):
    torch.manual_seed(seed)
    patches = 10 + torch.randn(64) + 0.01 * torch.randn(1, 196, 64)
    distinct_indices = torch.randperm(196)[:6]
    patches[0, distinct_indices] = 10 + 3 * torch.randn(6, 64)
    merged, _ = merge_patches(patches, 49)
    distances = (patches[0, distinct_indices, None] - merged[0]).norm(dim=2)
    assert distances.amin(1).max() < 1e-4


def test_images_are_merged_independently():
    torch.manual_seed(0)
    patches = torch.randn(4, 49, 16, dtype=torch.float64)
    separate = [merge_patches(image, 12) for image in patches.split(1)]
    expected = tuple(map(torch.cat, zip(*separate, strict=True)))
    torch.testing.assert_close(merge_patches(patches, 12), expected)


def test_identical_patches_are_unchanged_in_mixed_precision():
    with torch.autocast("cpu", torch.bfloat16):
        merged, _ = merge_patches(torch.full((2, 576, 8), 3.0), 144)
    torch.testing.assert_close(merged, torch.full((2, 144, 8), 3.0), atol=0.05, rtol=0)
