import pytest
import torch

from tests.features.conftest import (  # noqa: F401
    cache_directory,
    llava,
    make_request,
    models,
    photos,
    siglip,
)
from trident import device
from trident.backbones import language_model, towers


@pytest.fixture
def set_compute_dtype(monkeypatch):
    def set_dtype(dtype):
        for module in (device, towers, language_model):
            monkeypatch.setattr(module, "get_compute_dtype", lambda _: dtype)

    return set_dtype


@pytest.fixture(autouse=True)
def float32_compute(set_compute_dtype):
    """Match the precision of transformers' reference outputs, even on a CPU with bfloat16."""
    set_compute_dtype(torch.float32)
