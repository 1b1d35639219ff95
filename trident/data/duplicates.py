"""Finding near-duplicate images by their signatures, which are small thumbnails.

Coordinates run from -1 to 1 across an image. A warp has shape (pair_count, 2, 2): for the y and x
axes, an offset and a change of scale. Differences are in 8-bit levels.

Two images with the same label match if one is a flip, quarter turn, small crop or brightness change
of the other. Images with different labels match only if one is a re-encoded or resized copy,
because they may be one product in two colours, or two cards of one deck.

Only nearest neighbours within the leaves of a few random projection trees are compared.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from trident.data.images import decode_thumbnail

type Signatures = NDArray[np.uint8]  # (image_count, SIGNATURE_BYTES)
type Floats = NDArray[np.float32]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]

_SIDE, _CHROMA_SIDE = 48, 12
SIGNATURE_VERSION = 2
# The luma plane, two chroma planes, and the image's shorter side up to 255.
SIGNATURE_BYTES = _SIDE**2 + 2 * _CHROMA_SIDE**2 + 1
ORIENTATION_COUNT = 8

_PIXEL = 2 / _SIDE
_IDENTITY_WARP = np.zeros((1, 2, 2), np.float32)
_DESCRIPTOR_GRID = np.linspace(-0.8, 0.8, 8, dtype=np.float32)
_ALIGNMENT_GRID = np.linspace(-0.8, 0.8, 14, dtype=np.float32)
_PIXEL_GRID = np.linspace(-1 + 1.5 * _PIXEL, 1 - 1.5 * _PIXEL, _SIDE - 2, dtype=np.float32)
_ALIGNMENT_SIGMA, _ALIGNMENT_STEP_COUNT = 0.09, 3

# These thresholds were tuned with benchmarks/near_duplicates.py.
_MAX_WARP, _MAX_GAIN = 0.15, 1.6
_MAX_UNEXPLAINED_VARIANCE = 0.015  # of the blurred image, after alignment
_MAX_RESIDUAL, _MAX_LOSSY_RESIDUAL = 0.21, 0.45  # relative to the image's fine detail
_MIN_DETAIL_PIXELS = 120  # With less detail, a warp can fit one small object onto another.

_ZOOMS = (1, 0.94, 1, 0.88)  # One search each. A zoomed query is closer to a crop of itself.
_LEAF_SIZE, _NEIGHBOUR_COUNT, _BATCH_SIZE = 256, 3, 128
_MAX_ALIGNED_DISTANCE = 0.25  # fraction of a descriptor's variance
_MAX_PIXELWISE_DISTANCE = 2  # root mean square difference of descriptors, in 8-bit levels


def compute_signature(content: bytes, name: object) -> bytes:
    """Return the signature of an image file's `content`. Raise InputError if it is corrupt."""
    thumbnail, shorter_side = decode_thumbnail(content, name, _SIDE)
    luma, *chromas = thumbnail.convert("YCbCr").split()
    planes = [luma, *(chroma.reduce(_SIDE // _CHROMA_SIDE) for chroma in chromas)]
    return b"".join(plane.tobytes() for plane in planes) + bytes([min(shorter_side, 255)])


def compute_descriptors(signatures: Signatures, zoom: float = 1) -> Floats:
    """Return the central fraction `zoom` of each luma plane, blurred to 8 × 8."""
    return resample_luma(signatures, _DESCRIPTOR_GRID * zoom, sigma=0.16 * zoom)


def resample_luma(signatures: Signatures, grid: Floats, sigma: float) -> Floats:
    """Sample each luma plane on `grid` × `grid`, with a Gaussian kernel of width `sigma`."""
    batches = np.array_split(signatures, len(signatures) // _BATCH_SIZE + 1)
    return np.concatenate([_resample(_get_luma(batch), grid, sigma) for batch in batches])


def orient_planes[T: np.generic](planes: NDArray[T], orientation: int) -> NDArray[T]:
    """Return a view of `planes` under one of the eight flips and quarter turns of a square."""
    planes = planes.swapaxes(-1, -2) if orientation & 4 else planes
    return planes[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]


def build_basis(planes: Floats) -> Floats:
    """Return (plane_count, 7, pixel_count) images that span small warps and tone changes.

    They are the derivatives by the four warp parameters, then the powers 0 to 2 of the plane.
    """
    ramp = np.linspace(-1, 1, planes.shape[-1], dtype=np.float32)
    dy, dx = np.gradient(planes, float(ramp[1] - ramp[0]), axis=(1, 2))
    centred = planes - planes.mean((1, 2), keepdims=True)
    images = [dy, dy * ramp[:, None], dx, dx * ramp, np.ones_like(planes), centred, centred**2 / 64]
    return np.stack(images, axis=1).reshape(len(planes), len(images), -1)


def match_pixelwise(first: Signatures, second: Signatures, orientations: Indices) -> Mask:
    """Return whether each `second`, in its orientation, is a re-encoded or resized `first`."""
    second = _orient_signatures(second, orientations)
    difference = np.abs(first[:, :-1].astype(np.int16) - second[:, :-1]).max(1)
    # A thumbnail pixel averages out less of the encoding noise of a small image.
    tolerance = 3 * 255 / np.minimum(first[:, -1], second[:, -1]).clip(min=64)
    contrast = np.ptp(_get_luma(first), axis=(1, 2))
    return np.asarray(difference <= np.minimum(tolerance, contrast / 8))


def match_aligned(first: Signatures, second: Signatures, orientations: Indices) -> Mask:
    """Return whether each `second`, in its orientation, is `first` up to a crop and tone change."""
    second = _orient_signatures(second, orientations)
    target, source = _get_luma(first).astype(np.float32), _get_luma(second).astype(np.float32)
    warp, _ = _refine_warp(target, source, np.zeros((len(first), 2, 2), np.float32))
    gain, offset = _fit_tone(target, source, warp)
    # Brightening saturates highlights, so clip the darker image at the corresponding level.
    clip_levels = np.stack([(255 - offset) / gain, 255 * gain + offset]).clip(160, 255)
    target, source = np.minimum([target, source], clip_levels[..., None, None])
    warp, unexplained_variance = _refine_warp(target, source, warp)

    matches = (unexplained_variance < _MAX_UNEXPLAINED_VARIANCE) & (
        np.maximum(gain, 1 / gain) < _MAX_GAIN
    )
    matches &= _match_chroma(first, second, warp, gain)
    if matches.any():
        shorter_sides = np.stack([first[:, -1], second[:, -1]], axis=1).astype(np.float32)
        is_brightened = (clip_levels.min(0) < 245) & (np.abs(offset) < 12)
        matches[matches] = _match_detail(
            target[matches],
            source[matches],
            warp[matches],
            is_brightened[matches],
            shorter_sides[matches],
        )
    return matches


def _get_luma(signatures: Signatures) -> NDArray[np.uint8]:
    return signatures[:, : _SIDE**2].reshape(-1, _SIDE, _SIDE)


def _get_chroma(signatures: Signatures) -> NDArray[np.uint8]:
    return signatures[:, _SIDE**2 : -1].reshape(-1, 2, _CHROMA_SIDE, _CHROMA_SIDE)


def _orient_signatures(signatures: Signatures, orientations: Indices) -> Signatures:
    oriented = signatures.copy()
    for orientation in set(orientations.tolist()) - {0}:
        selected = orientations == orientation
        for planes in (_get_luma(oriented), _get_chroma(oriented)):
            planes[selected] = orient_planes(planes[selected], orientation)
    return oriented


def _warp_grid(grid: Floats, warp: Floats) -> Floats:
    return grid + warp[..., :1] + warp[..., 1:] * grid


def _resample(
    planes: Floats | NDArray[np.uint8],
    grid: Floats,
    sigma: float | Floats,
    warp: Floats = _IDENTITY_WARP,
) -> Floats:
    """Sample `planes` on the warped `grid` × `grid`, with a Gaussian kernel of width `sigma`."""
    side = planes.shape[-1]
    centres = np.arange(1 - side, side, 2, dtype=np.float32) / side
    distances = (_warp_grid(grid, warp)[..., None] - centres) / sigma
    weights = np.exp(np.minimum(distances**2, 40) / -2)  # The limit avoids slow denormal numbers.
    weights /= weights.sum(-1, keepdims=True)
    return np.asarray(weights[:, 0] @ np.asarray(planes, np.float32) @ weights[:, 1].mT)


def _invert_basis(basis: Floats) -> Floats:
    """Return the matrices that map an image to its least-squares coefficients in `basis`."""
    gram = (basis @ basis.mT).astype(np.float64)
    gram += np.eye(gram.shape[1]) * (1e-5 * gram + 1e-3)
    return np.asarray(np.linalg.inv(gram).astype(np.float32) @ basis)


def _refine_warp(target: Floats, source: Floats, warp: Floats) -> tuple[Floats, Floats]:
    """Return `warp` after a few Gauss-Newton steps, and the fraction of variance unexplained."""
    basis = build_basis(_resample(target, _ALIGNMENT_GRID, _ALIGNMENT_SIGMA))
    inverse = _invert_basis(basis)
    for _ in range(_ALIGNMENT_STEP_COUNT):
        warped = _resample(source, _ALIGNMENT_GRID, _ALIGNMENT_SIGMA, warp).reshape(len(warp), -1)
        coefficients = inverse @ warped[..., None]
        step = (coefficients[:, :4] / coefficients[:, 5:6].clip(0.5, 2)).reshape(-1, 2, 2)
        step[..., 0] *= _ALIGNMENT_GRID[-1]  # The basis measures offsets in units of the grid.
        warp = (warp - step).clip(-_MAX_WARP, _MAX_WARP)
    residual = warped - (coefficients * basis).sum(1)
    return warp, residual.var(1) / (warped.var(1) + 1e-3)


def _fit_tone(target: Floats, source: Floats, warp: Floats) -> tuple[Floats, Floats]:
    """Return the gain and offset from `target` to `source`, fitted on unsaturated pixels."""
    planes = [
        _resample(target, _ALIGNMENT_GRID, _PIXEL),
        _resample(source, _ALIGNMENT_GRID, _PIXEL, warp),
    ]
    levels = np.reshape(planes, (2, len(warp), -1))
    weights = (250 - levels.max(0)).clip(1e-3, 60)
    weights /= weights.sum(1, keepdims=True)
    means = (weights * levels).sum(2)
    deviations = np.sqrt((weights * (levels - means[..., None]) ** 2).sum(2) + 1)
    gain = deviations[1] / deviations[0]
    return gain, means[1] - gain * means[0]


def _match_chroma(first: Signatures, second: Signatures, warp: Floats, gain: Floats) -> Mask:
    """Return whether the aligned chroma planes agree, allowing for a saturated channel."""
    target, source = (
        np.stack([_resample(plane, _DESCRIPTOR_GRID, 0.12, plane_warp) for plane in planes]) - 128
        for planes, plane_warp in (
            (_get_chroma(first).swapaxes(0, 1), _IDENTITY_WARP),
            (_get_chroma(second).swapaxes(0, 1), warp),
        )
    )
    difference = np.abs(source - target * gain[:, None, None]).max((0, 2, 3))
    return np.asarray(difference < 4 + 0.35 * np.abs(target).max((0, 2, 3)))


def _match_detail(
    target: Floats, source: Floats, warp: Floats, is_brightened: Mask, shorter_sides: Floats
) -> Mask:
    """Return whether the aligned luma planes agree at full resolution."""
    pair_count, shorter_side = len(warp), shorter_sides.min(1)
    sigma = np.maximum(0.65 * _PIXEL, 2.2 / shorter_side)[:, None, None, None]
    is_inside = np.abs(_warp_grid(_PIXEL_GRID, warp)) < 1 - _PIXEL
    overlap = (is_inside[:, 0, :, None] & is_inside[:, 1, None, :]).reshape(pair_count, -1)
    smoothed = _resample(target, _PIXEL_GRID, sigma)
    detail = (smoothed - _resample(target, _PIXEL_GRID, 2 * sigma)).reshape(pair_count, -1)
    detail = detail * overlap
    # With the detail in the basis, the fit also absorbs a difference in sharpness.
    basis = np.concatenate([build_basis(smoothed) * overlap[:, None], detail[:, None]], axis=1)
    warped = _resample(source, _PIXEL_GRID, sigma, warp).reshape(pair_count, -1) * overlap
    residual = np.abs(warped - (_invert_basis(basis) @ warped[..., None] * basis).sum(1))

    # Downscaling aliases and brightening saturates, but neither moves the image.
    shift = np.abs(warp).sum(2).max(1) / _PIXEL
    is_downscaled = shorter_side < 0.85 * shorter_sides.max(1)
    is_lossy = (shift < 1.2) & (is_downscaled | is_brightened)
    energy = detail**2
    max_residual = np.where(is_lossy, _MAX_LOSSY_RESIDUAL, _MAX_RESIDUAL)
    is_small = (residual**2).sum(1) < max_residual**2 * energy.sum(1)

    # Encoding noise is spread over the image, and resampling adds an error at edges. A residual
    # that peaks above both is another object in front of the same background.
    noise = np.quantile(residual, 0.9, axis=1)
    edge_error = 0.4 * shift.clip(max=1) + (1 + 3 * is_downscaled) * 10 * (
        1 / shorter_side - 1 / 255
    )
    tolerance = 4 * noise + edge_error * np.abs(detail).max(1)
    detail_pixels = energy.sum(1) ** 2 / ((energy**2).sum(1) + 1e-6)
    tolerance *= (detail_pixels / _MIN_DETAIL_PIXELS).clip(max=1)
    return np.asarray(is_small & (residual.max(1) < tolerance))


def cluster_near_duplicates(signatures: Signatures, labels: Sequence[Hashable]) -> Indices:
    """Return, for each signature, the least index among itself and its near-duplicates."""
    cluster_ids = np.arange(len(signatures))
    for matches in _iter_matches(signatures, labels, cluster_ids):
        cluster_ids[:] = merge_clusters(cluster_ids, matches.tolist())
    return cluster_ids


def find_near_duplicates(
    signatures: Signatures,
    reference_signatures: Signatures,
    labels: Sequence[Hashable] | None = None,
    reference_labels: Sequence[Hashable] | None = None,
) -> Indices:
    """Return, for each of `signatures`, the index of a near-duplicate reference, or -1.

    Without `labels` and `reference_labels`, all images count as having the same label.
    """
    combined = np.concatenate([reference_signatures, signatures])
    combined_labels: list[Hashable] = [None] * len(combined)
    if labels is not None and reference_labels is not None:
        combined_labels = [*reference_labels, *labels]
    is_query = (np.arange(len(combined)) >= len(reference_signatures)).astype(np.intp)
    reference_indices = np.full(len(combined), -1)
    for matches in _iter_matches(combined, combined_labels, is_query):
        reference_indices[matches.max(1)] = matches.min(1)
    return reference_indices[len(reference_signatures) :]


def merge_clusters(cluster_ids: Indices, links: Iterable[Sequence[int]]) -> Indices:
    """Join the clusters of each linked pair of indices. A cluster's ID is its least index."""
    parents: list[int] = cluster_ids.tolist()

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for link in links:
        root, other_root = sorted(map(find_root, link))
        parents[other_root] = root
    return np.array([find_root(index) for index in range(len(parents))], np.intp)


def _iter_matches(
    signatures: Signatures, labels: Sequence[Hashable], cluster_ids: Indices
) -> Iterator[Indices]:
    """Yield the matching index pairs of each search, with shape (match_count, 2).

    Images with equal `cluster_ids` are not compared. The caller may update them between searches.
    """
    if len(signatures) < 2:
        return
    descriptors = compute_descriptors(signatures)
    non_blank = np.flatnonzero(np.ptp(descriptors, axis=(1, 2)) > 0.1)
    indices_by_label = defaultdict(list)
    for index in non_blank.tolist():
        indices_by_label[labels[index]].append(index)
    points = descriptors.reshape(len(descriptors), -1)
    normalized = _normalize_descriptors(descriptors)
    invariants = _compute_invariants(normalized)
    random = np.random.default_rng(0)
    compared: set[tuple[bool, int, int]] = set()

    def verify_candidates(candidates: list[Indices], align: bool) -> Iterator[Indices]:
        new_rows = []
        for first, second, orientation in (row for rows in candidates for row in rows.tolist()):
            if (key := (align, min(first, second), max(first, second))) not in compared:
                compared.add(key)
                new_rows.append((first, second, orientation))
        for start in range(0, len(new_rows), _BATCH_SIZE):
            batch = np.array(new_rows[start : start + _BATCH_SIZE])
            arguments = signatures[batch[:, 0]], signatures[batch[:, 1]], batch[:, 2]
            is_match = match_pixelwise(*arguments)
            yield batch[is_match | match_aligned(*arguments) if align else is_match, :2]

    for zoom in _ZOOMS:
        queries = descriptors if zoom == 1 else compute_descriptors(signatures, zoom)
        any_label = [
            _find_pixelwise_candidates(leaf, points[leaf], cluster_ids[leaf])
            for leaf in iter_leaves(points, non_blank, _LEAF_SIZE, random)
        ]
        same_label = [
            _find_aligned_candidates(leaf, queries[leaf], normalized[leaf], cluster_ids[leaf])
            for indices in indices_by_label.values()
            for leaf in iter_leaves(invariants, np.array(indices), _LEAF_SIZE, random)
            if np.ptp(cluster_ids[leaf])
        ]
        matches = [*verify_candidates(any_label, False), *verify_candidates(same_label, True)]
        if matches:
            yield np.concatenate(matches)


def _normalize_descriptors(descriptors: Floats) -> Floats:
    centred = descriptors - descriptors.mean((1, 2), keepdims=True)
    return np.asarray(centred / (np.linalg.norm(centred, axis=(1, 2), keepdims=True) + 1e-6))


def _compute_invariants(normalized: Floats) -> Floats:
    """Return each pixel's mean and deviation over all orientations, which no flip changes."""
    quadrants = np.stack(
        [orient_planes(normalized, index)[:, :4, :4] for index in range(ORIENTATION_COUNT)]
    )
    return np.concatenate([quadrants.mean(0), quadrants.std(0)], 1).reshape(len(normalized), -1)


def iter_leaves(
    points: Floats, indices: Indices, leaf_size: int, random: np.random.Generator
) -> Iterator[Indices]:
    """Recursively halve `indices` along the line between two random `points`."""
    if len(indices) > leaf_size:
        first, second = points[random.choice(indices, 2, replace=False)]
        for half in np.array_split(indices[np.argsort(points[indices] @ (first - second))], 2):
            yield from iter_leaves(points, half, leaf_size, random)
    elif len(indices) > 1:
        yield indices


def _find_pixelwise_candidates(leaf: Indices, points: Floats, cluster_ids: Indices) -> Indices:
    """Return (index, index, 0) rows for the nearest neighbours by Euclidean distance."""
    centred = points - points.mean(0)
    squares = (centred**2).sum(1)
    distances = (squares[:, None] + squares - 2 * centred @ centred.T) / points.shape[1]
    rows, columns = _select_neighbours(distances, cluster_ids, _MAX_PIXELWISE_DISTANCE**2)
    return np.stack([leaf[rows], leaf[columns], np.zeros_like(rows)], axis=1)


def _find_aligned_candidates(
    leaf: Indices, queries: Floats, normalized: Floats, cluster_ids: Indices
) -> Indices:
    """Return (index, index, orientation) rows for the nearest neighbours by tangent distance.

    That is the distance from an oriented descriptor to the span of a query's small warps.
    """
    tangents = np.linalg.qr(build_basis(queries)[:, :6].mT).Q.mT
    oriented = np.stack([orient_planes(normalized, index) for index in range(ORIENTATION_COUNT)])
    size = tangents.shape[-1]
    products = tangents.reshape(-1, size) @ oriented.reshape(-1, size).T
    projections = products.reshape(len(leaf), -1, ORIENTATION_COUNT, len(leaf))
    distances = 1 - np.einsum("qtoc,qtoc->qoc", projections, projections)
    rows, columns = _select_neighbours(distances.min(1), cluster_ids, _MAX_ALIGNED_DISTANCE)
    return np.stack([leaf[rows], leaf[columns], distances[rows, :, columns].argmin(1)], axis=1)


def _select_neighbours(
    distances: Floats, cluster_ids: Indices, max_distance: float
) -> tuple[Indices, Indices]:
    """Return the positions of each row's least `distances`, outside the row's own cluster."""
    distances[cluster_ids[:, None] == cluster_ids] = np.inf
    count = min(_NEIGHBOUR_COUNT, len(distances))
    nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
    rows, ranks = np.nonzero(np.take_along_axis(distances, nearest, 1) < max_distance)
    return rows, nearest[rows, ranks]
