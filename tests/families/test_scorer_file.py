import pytest
import torch
from safetensors.torch import save_file

from trident.errors import InputError
from trident.families.scorer_file import load_scorer


@pytest.mark.parametrize(
    ("family_name", "metadata"),
    [
        ("linear", {"format": "2"}),
        ("forest", {"format": "2", "settings": "{}"}),
        ("linear", {"format": "2", "settings": "{"}),
        ("gaussian", {"format": "2", "settings": "{}"}),
        ("linear", {"format": "99"}),
    ],
    ids=["no settings", "unknown family", "invalid JSON", "missing tensors", "newer format"],
)
def test_invalid_file_error_names_path(family_name, metadata, tmp_path):
    save_file({"other": torch.ones(1)}, tmp_path / "invalid.safetensors", metadata)
    with pytest.raises(InputError, match=r"invalid\.safetensors"):
        load_scorer(family_name, tmp_path / "invalid.safetensors")
