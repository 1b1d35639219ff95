import numpy as np
import pytest
import torch

from trident.device import get_default_device
from trident.features.batches import iter_batches, preload_features
from trident.features.training_data import FeatureLocation, SplitFeatures


@pytest.mark.parametrize("file_lengths", [[40], [25, 1, 14]], ids=["one file", "three files"])
@pytest.mark.parametrize("reserved_bytes", [0, 2**50], ids=["preloaded on a GPU", "streamed"])
def test_batches_contain_requested_rows(reserved_bytes, file_lengths, tmp_path):
    generator, device = torch.Generator().manual_seed(0), get_default_device()
    tensors = {
        "cls": torch.randn(40, 8, generator=generator).bfloat16(),
        "patches-0": torch.randn(40, 4, 8, generator=generator).bfloat16(),
    }
    row_indices, locations = torch.randperm(40, generator=generator)[:30], {}
    for name, tensor in tensors.items():
        paths = tuple(tmp_path / f"{name}-{index}.npy" for index in range(len(file_lengths)))
        for path, rows in zip(paths, tensor.split(file_lengths), strict=True):
            np.save(path, rows.view(torch.int16).numpy())
        locations[name] = FeatureLocation(paths, row_indices)
    split = SplitFeatures(locations, torch.zeros(30, 2), torch.zeros(1, 2))
    preload_features(list(locations.values()), device, reserved_bytes)
    batch_indices = torch.randint(30, (100,), generator=generator).split(7)
    batches = list(iter_batches(split, list(tensors), device, batch_indices))
    for indices, batch in zip(batch_indices, batches, strict=True):
        for name, tensor in tensors.items():
            assert torch.equal(batch[name].cpu(), tensor[row_indices[indices]])
