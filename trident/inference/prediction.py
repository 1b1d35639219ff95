"""The inputs and the output of `trident predict`.

An ONNX export's predict.py includes this module, so it may need only numpy and pillow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trident.data.images import filter_readable, list_directory_images
from trident.errors import InputError

DEFAULT_TOP_K = 5
_OUT_OF_DISTRIBUTION_NOTE = "  (unlike the training images, so the result is unreliable)"


@dataclass(frozen=True)
class Prediction:
    attribute: str
    object: str
    score: float  # plus the bias if the pair is unseen, and minus the penalty if it is unlisted
    seen: bool  # in training
    # Both are None for a model of release 0.1.
    probability: float | None = None  # given that the image shows one of the ranked pairs
    familiar: bool | None = None  # whether the image is in distribution


def check_top_k(top_k: int) -> None:
    if top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}.")


def expand_directories(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Return the images to predict, and the unreadable files that directories contained."""
    images: list[Path] = []
    skipped: list[Path] = []
    for path in paths:
        files = list_directory_images(path) if path.is_dir() else [path]
        readable = filter_readable(files) if path.is_dir() else files
        images += readable
        skipped += sorted({*files} - {*readable})
    if not images:
        raise InputError("None of these images can be read.")
    return images, skipped


def report_predictions(
    images: Sequence[Path], predictions: Iterable[list[Prediction]], skipped: list[Path]
) -> dict[str, Any]:
    """Print each image's pairs, and return the object that --json prints."""
    entries = []
    for image, pairs in zip(images, predictions, strict=True):
        print(f"{image}{_OUT_OF_DISTRIBUTION_NOTE if pairs[0].familiar is False else ''}")
        for pair in pairs:
            note = "" if pair.seen else "  (unseen in training)"
            value = f"{pair.score:6.3f}" if pair.probability is None else f"{pair.probability:6.1%}"
            print(f"  {value}  {pair.attribute} {pair.object}{note}")
        entries.append(
            {"image": image, "familiar": pairs[0].familiar, "pairs": [*map(asdict, pairs)]}
        )
    return {"predictions": entries, "skipped": skipped}
