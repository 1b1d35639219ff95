"""128-bit perceptual hashes, which identify a re-saved copy of an image without depicting it.

Exported models store these instead of signatures, which are thumbnails. Each bit is the sign of a
fixed random projection of the band-pass filtered luma plane (SimHash), so a change to the filter
or the projection needs a new model format version.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from trident.data.duplicates import (
    ORIENTATION_COUNT,
    Mask,
    Signatures,
    orient_planes,
    resample_luma,
)

type Hashes = NDArray[np.uint8]  # (image_count, 16)

_BIT_COUNT = 128
_GRID = np.linspace(-0.85, 0.85, 24, dtype=np.float32)
# Unlike NumPy's generators, SHAKE gives the same bits in every version.
_RANDOM_BYTES = hashlib.shake_128().digest(len(_GRID) ** 2 * _BIT_COUNT // 8)
_PROJECTION = np.unpackbits(np.frombuffer(_RANDOM_BYTES, np.uint8)) * np.float32(2) - 1
# Hamming distances, chosen on validation splits with benchmarks/near_duplicates.py.
_MAX_COPY_DISTANCE, _MIN_OTHER_LABEL_DISTANCE = 3, 10


def compute_hashes(signatures: Signatures, orientation: int = 0) -> Hashes:
    """Return the hash of each image in `orientation`. A blank image's hash is all zeros."""
    detail = resample_luma(signatures, _GRID, 0.04) - resample_luma(signatures, _GRID, 0.08)
    features = orient_planes(detail, orientation).reshape(-1, len(_GRID) ** 2)
    return np.packbits(features @ _PROJECTION.reshape(-1, _BIT_COUNT) > 0.01, axis=1)


def match_hashes(
    signatures: Signatures,
    reference_hashes: Hashes,
    labels: Sequence[Hashable],
    reference_labels: Sequence[Hashable],
) -> Mask:
    """Return whether each image is a copy, in any orientation, of a reference with its label."""
    hashes = np.stack([compute_hashes(signatures, index) for index in range(ORIENTATION_COUNT)], 1)
    indices_by_label = defaultdict(list)
    for index, label in enumerate(reference_labels):
        indices_by_label[label].append(index)

    def is_copy(oriented_hashes: Hashes, label: Hashable) -> bool:
        indices = indices_by_label[label]
        distance = _find_min_distance(oriented_hashes, reference_hashes[indices])
        if distance > _MAX_COPY_DISTANCE or not oriented_hashes.any():
            return False
        # A hash that is also near another label's describes a shared background, not the object.
        other_hashes = np.delete(reference_hashes, indices, axis=0)
        return _find_min_distance(oriented_hashes, other_hashes) >= _MIN_OTHER_LABEL_DISTANCE

    return np.fromiter(map(is_copy, hashes, labels), bool)


def count_unusable_hashes(hashes: Hashes, labels: Sequence[Hashable]) -> int:
    """Return how many `hashes` are blank or too near another label's for `match_hashes` to use.

    This is a lower bound, because a stored hash has only one orientation.
    """
    label_ids = {label: index for index, label in enumerate(labels)}
    ids = np.array([label_ids[label] for label in labels])
    first, second = hashes.view(np.uint64).T.copy()
    is_unusable = ~hashes.any(1)
    for index, label_id in enumerate(ids):
        distances = np.bitwise_count(first ^ first[index]) + np.bitwise_count(
            second ^ second[index]
        )
        is_unusable[index] |= (ids[distances < _MIN_OTHER_LABEL_DISTANCE] != label_id).any()
    return int(is_unusable.sum())


def _find_min_distance(first: Hashes, second: Hashes) -> int:
    differences = first.view(np.uint64)[:, None] ^ second.view(np.uint64)
    return int(np.bitwise_count(differences).sum(2).min(initial=_BIT_COUNT))
