"""The near-duplicate detector of release 0.2, which reproduces the splits of its sweeps.

That release did not store a validation split that it generated from train, and the split depends on
which images were grouped. Do not change this module's results.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trident.data.duplicates import Floats, Indices, iter_leaves
from trident.data.images import decode_thumbnail, read_image_bytes
from trident.data.splits.generation import Labels

_SIDE = 16
_LUMA_BYTES = _SIDE**2
# Root mean square luma difference, maximum luma difference and maximum chroma difference.
_SAME_LABEL_TOLERANCE = np.array([3.75, 20, 8])
_OTHER_LABEL_TOLERANCE = np.array([2, 8, 4])
_FULL_CONTRAST, _SHARP_SIDE = 30, 72
_TREE_COUNT, _LEAF_SIZE = 4, 128


def cluster_as_release_2(labels: Labels, digests: Mapping[Path, str]) -> dict[str, str]:
    """Map each digest in `labels` to a representative of its re-encoded and resized copies."""
    ordered, paths = sorted(labels), {digest: path for path, digest in digests.items()}
    content = b"".join(_compute_signature(paths[digest]) for digest in ordered)
    signatures = np.frombuffer(content, np.uint8).reshape(len(ordered), -1)
    label_ids = np.unique([repr(min(labels[key])) for key in ordered], return_inverse=True)[1]
    roots = np.arange(len(ordered))
    members: dict[int, list[int]] = {}

    def measure_pairs(first: Indices, second: Indices) -> NDArray[np.float64]:
        is_same_label = label_ids[first] == label_ids[second]
        return _compute_distances(signatures[first], signatures[second], is_same_label)

    for first, second in _iter_candidates(signatures):
        is_separate = roots[first] != roots[second]
        first, second = first[is_separate], second[is_separate]
        distances = measure_pairs(first, second)
        for index in np.argsort(distances, kind="stable")[: np.count_nonzero(distances < 1)]:
            pair = roots[[first[index], second[index]]]
            if pair[0] != pair[1] and measure_pairs(pair[:1], pair[1:])[0] < 2:
                smaller, larger = sorted(pair, key=lambda root: len(members.get(root, ())))
                merged = members.pop(smaller, [smaller])
                members.setdefault(larger, [larger]).extend(merged)
                roots[merged] = larger
    return {digest: ordered[root] for digest, root in zip(ordered, roots, strict=True)}


def _compute_signature(path: Path) -> bytes:
    thumbnail, shorter_side = decode_thumbnail(read_image_bytes(path), path, _SIDE)
    luma, *chromas = thumbnail.convert("YCbCr").split()
    planes = [luma, *(chroma.reduce(2) for chroma in chromas)]
    return b"".join(plane.tobytes() for plane in planes) + bytes([min(shorter_side, 255)])


def _compute_distances(
    first: NDArray[np.uint8], second: NDArray[np.uint8], is_same_label: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Return a distance that is below 1 for near-duplicates."""
    difference = np.abs(first.astype(np.float32) - second)
    luma, chroma = difference[:, :_LUMA_BYTES], difference[:, _LUMA_BYTES:-1]
    errors = np.stack([np.sqrt((luma**2).mean(1)), luma.max(1), chroma.max(1)], axis=1)
    contrast = np.maximum(first[:, :_LUMA_BYTES].std(1), second[:, :_LUMA_BYTES].std(1))
    sides = np.sort([first[:, -1], second[:, -1]], axis=0).clip(_SHARP_SIDE / 2, _SHARP_SIDE)
    blur = np.where(sides[0] < sides[1], _SHARP_SIDE / sides[0], 1)
    tolerance = np.where(
        is_same_label[:, None], _SAME_LABEL_TOLERANCE * blur[:, None], _OTHER_LABEL_TOLERANCE
    )
    tolerance[:, :2] *= np.sqrt(np.clip(contrast, 1, _FULL_CONTRAST) / _FULL_CONTRAST)[:, None]
    return np.asarray(np.where(contrast >= 1, (errors / tolerance).max(1), np.inf))


def _iter_candidates(signatures: NDArray[np.uint8]) -> Iterator[tuple[Indices, Indices]]:
    luma = signatures[:, :_LUMA_BYTES].reshape(-1, _SIDE, _SIDE)
    phases = (luma[:, y::2, x::2].astype(np.float32) for y in (0, 1) for x in (0, 1))
    points: Floats = np.reshape(sum(phases), (len(luma), -1)) / np.float32(4) - np.float32(128)
    squares = np.einsum("ij,ij->i", points, points)
    max_distance = points.shape[1] * _SAME_LABEL_TOLERANCE[0] ** 2
    non_blank = np.flatnonzero(np.ptp(luma, axis=(1, 2)) > 1)
    random = np.random.default_rng(0)
    for _ in range(_TREE_COUNT):
        for leaf in iter_leaves(points, non_blank, _LEAF_SIZE, random):
            distances = squares[leaf, None] + squares[leaf] - 2 * points[leaf] @ points[leaf].T
            first, second = np.nonzero(np.triu(distances < max_distance, 1))
            if len(first):
                yield leaf[first], leaf[second]
