"""Per-image outcomes of a model, and the exact seen-unseen curve that they define.

Each image has a *bias threshold*. An image of a seen pair is classified correctly at any bias
below it, and an image of an unseen pair at any bias above it. This module does not import torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.typing import NDArray

from trident.data.dataset import DIGEST_PREFIX_LENGTH
from trident.errors import InputError
from trident.files import check_format, write_atomically

if TYPE_CHECKING:
    from trident.evaluation.metrics import Evaluation

FORMAT_VERSION = 1

type Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One model's results on one split. Arrays have one entry per image. Fields are stored keys."""

    images: Array  # digest prefixes; empty strings if a score file has no digests
    pairs: Array  # the name of the target pair
    truth: Array  # the index of the target pair among the candidates
    seen: Array  # whether the target pair is seen
    bias: Array  # the bias threshold
    top_k: int
    candidates: int  # the number of ranked pairs
    named: bool  # whether `pairs` holds labels rather than a score file's ids


def shorten_digest(digest: str) -> str:
    """Return the prefix of a SHA-256 hex `digest` that identifies an image in stored files."""
    return digest[:DIGEST_PREFIX_LENGTH]


def build_outcomes(
    evaluation: "Evaluation",
    digests: Sequence[str] | None,
    labels: Sequence[tuple[str, str]] | None,
) -> Outcomes:
    """Combine `evaluation` with the images' `digests` and `labels`, given in score order.

    Either may be None for a score file that does not store it.
    """
    thresholds, candidates = evaluation.thresholds, evaluation.candidates
    if labels is None:
        target_pairs = candidates.pairs[candidates.targets].tolist()
        pairs = [f"attribute {attribute}, object {object_}" for attribute, object_ in target_pairs]
    else:
        pairs = [" ".join(label) for label in labels]
    images = [""] * len(pairs) if digests is None else [*map(shorten_digest, digests)]
    assert len(images) == len(pairs) == len(thresholds.bias)
    return Outcomes(
        images=np.array(images),
        pairs=np.array(pairs),
        truth=candidates.targets.numpy(),
        seen=thresholds.seen.numpy(),
        bias=thresholds.bias.numpy(),
        top_k=evaluation.top_k,
        candidates=len(candidates.pairs),
        named=labels is not None,
    )


def write_outcomes(path: Path, outcomes: Outcomes) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, format=FORMAT_VERSION, **vars(outcomes))


def read_outcomes(path: Path) -> Outcomes:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            version = archive["format"].item()
            arrays = {name: archive[name] for name in archive.files}
    except (OSError, ValueError, EOFError, KeyError, BadZipFile, ZlibError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it, or delete it.") from None
    check_format(path, version, FORMAT_VERSION)
    values = (arrays[field.name] for field in fields(Outcomes))
    return Outcomes(*(value if value.ndim else value.item() for value in values))


def compute_seen_accuracy(seen_thresholds: Array, biases: Array) -> Array:
    """Return the accuracy on images of seen pairs at each of `biases`."""
    error_counts = np.searchsorted(np.sort(seen_thresholds), biases, side="right")
    return 1 - error_counts / len(seen_thresholds)


def compute_unseen_accuracy(unseen_thresholds: Array, biases: Array) -> Array:
    """Return the accuracy on images of unseen pairs at each of `biases`."""
    return np.searchsorted(np.sort(unseen_thresholds), biases) / len(unseen_thresholds)


def compute_harmonic_mean(seen_accuracy: Array, unseen_accuracy: Array) -> Array:
    total = np.maximum(seen_accuracy + unseen_accuracy, 1e-300)
    return 2 * seen_accuracy * unseen_accuracy / total


def maximize_harmonic_mean(seen_thresholds: Array, unseen_thresholds: Array) -> tuple[float, float]:
    """Return the bias with the highest harmonic mean of the two accuracies, and that mean.

    The bias is the midpoint of two adjacent thresholds. Of tied biases, it is the median.
    """
    thresholds = np.unique(np.concatenate([seen_thresholds, unseen_thresholds]))
    thresholds = thresholds[np.isfinite(thresholds)]
    biases = np.zeros(1)
    if len(thresholds):
        margin = np.ptp(thresholds) / len(thresholds) or 1.0
        midpoints = thresholds[:-1] / 2 + thresholds[1:] / 2
        biases = np.r_[thresholds[0] - margin, midpoints, thresholds[-1] + margin]
    means = compute_harmonic_mean(
        compute_seen_accuracy(seen_thresholds, biases),
        compute_unseen_accuracy(unseen_thresholds, biases),
    )
    best_biases = biases[means >= means.max() - 1e-12]
    return float(best_biases[len(best_biases) // 2]), float(means.max())
