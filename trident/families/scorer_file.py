"""The file of a trained scorer: safetensors, with its family and config as metadata."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.torch import save

from trident.device import get_default_device
from trident.errors import InputError
from trident.families.registry import get_family
from trident.files import check_format, read_tensors, write_atomically
from trident.training.scorer import IMAGE_TOWER_KEY, Scorer

if TYPE_CHECKING:
    from trident.backbones.backbone import Backbone

FORMAT = 2  # format 1 lacks only the family's name


def save_scorer(family_name: str, scorer: Scorer, path: Path) -> None:
    metadata = scorer.get_metadata() | {"format": str(FORMAT), "family": family_name}
    metadata["settings"] = json.dumps(vars(scorer.config))
    # Copied, because safetensors rejects tied weights.
    state = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in scorer.state_dict().items()
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(state, metadata))


def load_scorer(family_name: str, path: Path, backbone: "Backbone | None" = None) -> Scorer:
    """`backbone` replaces the stored one of a tuned tower, since its directory may have moved."""
    try:
        tensors, metadata = read_tensors(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read the model's weights in {path}: {error}") from None
    if metadata.get("format") != "1":
        check_format(path, metadata.get("format"), FORMAT)
    if backbone and IMAGE_TOWER_KEY in metadata:
        metadata[IMAGE_TOWER_KEY] = json.dumps(asdict(backbone))
    # Copied, because the tensors map a file that may be replaced or deleted.
    state = {name: tensor.to(get_default_device(), copy=True) for name, tensor in tensors.items()}
    try:
        family = get_family(family_name)
        config = family.config_class(**json.loads(metadata["settings"]))
        return family.load_scorer(config, state, metadata)
    except (KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{path} is not a model that this version of the family {family_name!r} can load "
            f"({error!r}). Upgrade trident-czsl or the plugin, or export the model again."
        ) from None
