"""Score files: any model's (images, pairs) score matrix in safetensors format."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trident.errors import InputError
from trident.evaluation.metrics import Candidates, Evaluation, evaluate_scores, get_chunk_size
from trident.evaluation.outcomes import Outcomes, build_outcomes
from trident.files import check_format, read_tensors, write_atomically

FORMAT_VERSION = 1
_VERSION_KEY = "trident_format"  # Only files written by `write_score_file` have it.
_DIGEST_PATTERN = re.compile("[0-9a-f]{12,}")
_TENSOR_NAMES = ("scores", "pairs", "seen", "candidate", "truth")
_DTYPE_NAMES = {torch.int64: "I64", torch.bool: "BOOL"}


def evaluate_score_file(path: Path, top_k: int, open_world: bool = False) -> Evaluation:
    """Evaluate the pairs that the file marks as candidates, or all its pairs if `open_world`."""
    return _evaluate_tensors(path, _read_score_file(path)[0], top_k, open_world)


def read_score_file_outcomes(path: Path, top_k: int, open_world: bool = False) -> Outcomes:
    """Return the file's outcomes, with image digests and labels if its metadata has them."""
    tensors, metadata = _read_score_file(path)
    evaluation = _evaluate_tensors(path, tensors, top_k, open_world)
    target_pairs = evaluation.candidates.pairs[evaluation.candidates.targets]
    digests, attributes, objects = (
        _parse_string_list(path, metadata, key) for key in ("images", "attributes", "objects")
    )
    if digests is not None and not (
        len(digests) == len(target_pairs) and all(map(_DIGEST_PATTERN.fullmatch, digests))
    ):
        raise InputError(
            f"{path}: the metadata entry 'images' must hold the SHA-256 of each of the "
            f"{len(target_pairs):,} image files, as 12 or more lower-case hex digits."
        )
    labels = None
    if attributes and objects:
        sizes = torch.tensor([len(attributes), len(objects)])
        if (target_pairs < 0).any() or (target_pairs >= sizes).any():
            raise InputError(
                f"{path}: 'pairs' has ids out of range for the {len(attributes)} attributes and "
                f"{len(objects)} objects in the metadata."
            )
        labels = [(attributes[a], objects[o]) for a, o in target_pairs.tolist()]
    return build_outcomes(evaluation, digests, labels)


def check_score_file_replaceable(path: Path) -> None:
    """Raise InputError unless `path` is absent or was written by `write_score_file`."""
    if path.is_dir():
        raise InputError(f"--save-scores={path} is a directory. Pass a file path.")
    if os.path.lexists(path):
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            if _VERSION_KEY in (file.metadata() or {}):
                return
        raise InputError(
            f"--save-scores={path} exists and is not a score file from `trident evaluate`. "
            "Pass another path."
        )


def write_score_file(
    path: Path,
    score_chunks: Iterable[Tensor],
    candidates: Candidates,
    metadata: Mapping[str, Sequence[str]],
) -> None:
    """Stream float32 `score_chunks` to `path`. Each list in `metadata` is stored as JSON.

    The header is written here because safetensors needs the whole matrix, which may be gigabytes.
    """
    tensors = {"pairs": candidates.pairs, "truth": candidates.targets, "seen": candidates.seen}
    tensors["candidate"] = torch.ones_like(candidates.seen)
    layout = [(name, _DTYPE_NAMES[t.dtype], [*t.shape], t.nbytes) for name, t in tensors.items()]
    image_count, pair_count = len(candidates.targets), len(candidates.pairs)
    # Order the tensors by decreasing element size, so that each is aligned.
    layout.insert(2, ("scores", "F32", [image_count, pair_count], 4 * image_count * pair_count))
    entries = {key: json.dumps(strings) for key, strings in metadata.items()}
    header: dict[str, object] = {"__metadata__": {_VERSION_KEY: str(FORMAT_VERSION), **entries}}
    end = 0
    for name, dtype, shape, size in layout:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for name, *_ in layout:
            for tensor in score_chunks if name == "scores" else [tensors[name]]:
                file.write(tensor.cpu().contiguous().numpy().data)


def _parse_string_list(path: Path, metadata: dict[str, str], key: str) -> list[str] | None:
    if key not in metadata:
        return None
    with suppress(json.JSONDecodeError):
        strings = json.loads(metadata[key])
        if isinstance(strings, list) and all(isinstance(string, str) for string in strings):
            return strings
    raise InputError(f"{path}: the metadata entry {key!r} must be a JSON list of strings.")


def _evaluate_tensors(
    path: Path, tensors: list[Tensor], top_k: int, open_world: bool
) -> Evaluation:
    scores, pairs, is_seen, is_candidate, targets = tensors
    if open_world:
        if len(pairs) != len(pairs[:, 0].unique()) * len(pairs[:, 1].unique()):
            raise InputError(f"{path}: --open-world needs every attribute with every object.")
        is_candidate = torch.ones_like(is_candidate)
    if not is_candidate[targets].all():
        image_index = int((~is_candidate[targets]).nonzero()[0])
        raise InputError(f"{path}: the target pair of image {image_index} is not a candidate.")
    columns = is_candidate.nonzero()[:, 0]

    def iter_chunks() -> Iterator[Tensor]:
        for chunk in scores.split(get_chunk_size(len(pairs), scores.device)):
            if len(columns) < len(pairs):
                chunk = chunk.index_select(1, columns)
            if not chunk.amax() < torch.inf:
                raise InputError(f"{path}: 'scores' contains NaN or +inf.")
            if chunk.amin() == -torch.inf:
                chunk = chunk.clamp_min(torch.finfo(chunk.dtype).min)
            yield chunk

    candidates = Candidates(pairs[columns], is_seen[columns], (is_candidate.cumsum(0) - 1)[targets])
    return evaluate_scores(iter_chunks(), candidates, top_k)


def _read_score_file(path: Path) -> tuple[list[Tensor], dict[str, str]]:
    """Return the validated tensors, in the order of `_TENSOR_NAMES`, and the metadata."""
    try:
        tensors, metadata = read_tensors(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}") from None
    check_format(path, metadata.get(_VERSION_KEY, FORMAT_VERSION), FORMAT_VERSION)
    if missing := [name for name in _TENSOR_NAMES if name not in tensors]:
        raise InputError(f"{path} lacks {', '.join(missing)}. It needs {', '.join(_TENSOR_NAMES)}.")
    scores, pairs, is_seen, is_candidate, targets = (tensors[name] for name in _TENSOR_NAMES)
    if scores.ndim != 2 or not scores.numel() or not scores.is_floating_point():
        raise InputError(
            f"{path}: 'scores' must be a non-empty floating-point matrix of images × pairs, "
            f"not {scores.dtype} of shape {tuple(scores.shape)}."
        )
    image_count, pair_count = scores.shape
    expected_shapes = {
        "pairs": (pair_count, 2),
        "seen": (pair_count,),
        "candidate": (pair_count,),
        "truth": (image_count,),
    }
    for name, shape in expected_shapes.items():
        if tensors[name].shape != shape or tensors[name].is_floating_point():
            raise InputError(
                f"{path}: {name!r} must be integers or booleans of shape {shape}, "
                f"not {tensors[name].dtype} of shape {tuple(tensors[name].shape)}."
            )
    targets = targets.long()
    if targets.min() < 0 or targets.max() >= pair_count:
        raise InputError(f"{path}: 'truth' must hold column indices from 0 to {pair_count - 1}.")
    return [scores, pairs.long(), is_seen.bool(), is_candidate.bool(), targets], metadata
