"""Text-to-image retrieval over a directory. Embeddings are cached between queries."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from trident.backbones.spec import EMBEDDING
from trident.backbones.towers import TextEncoder, format_caption
from trident.data.dataset import Pair
from trident.data.images import filter_readable, list_directory_images
from trident.data.labels import format_prompt_text
from trident.errors import InputError, format_suggestion
from trident.files import compute_content_key, get_cache_directory, write_atomically
from trident.inference.loading import BackboneFeature, LoadedModel
from trident.training.scorer import iter_score_chunks

type _Index = dict[str, Tensor]  # "file_ids" and the fields of `ImageEmbeddings`, one row per image

_INDEX_VERSION = 2  # version 1 may hold embeddings of wrongly decoded images


@dataclass(frozen=True)
class Match:
    image: Path
    score: float
    familiar: bool | None = None  # whether the image is in distribution; None from release 0.1


class Retriever:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        keys = (key for key, backbone in model.backbones.items() if backbone.spec.has_text_tower)
        self._text_aligned_feature = next((BackboneFeature(key, EMBEDDING) for key in keys), None)

    def rank_images(self, phrase: str, directory: Path) -> list[Match]:
        """Return the readable images under `directory`, best match for `phrase` first."""
        metadata = self._model.metadata
        if not (pairs := parse_phrase(phrase, metadata.attributes, metadata.objects)):
            message = _describe_unknown_phrase(phrase, metadata.attributes, metadata.objects)
            if not (self._text_aligned_feature and phrase.strip()):
                raise InputError(message)
            print(f"note: {message} Using the backbone's text tower instead.", file=sys.stderr)
        paths, index = self._update_index(directory)
        if pairs:
            pair_ids = metadata.vocabulary.encode_pairs(pairs)
            chunks = iter_score_chunks(self._model.ensemble, index["embeddings"], pair_ids)
            scores = torch.cat([chunk.amax(1) for chunk in chunks])
        else:
            scores = (
                index["unit_features"]
                @ self._text_encoder.embed_texts([format_caption(phrase)])[0].cpu()
            )
        flags = index["in_distribution"].tolist() if metadata.familiarity else [None] * len(paths)
        matches = sorted(map(Match, paths, scores.tolist(), flags), key=lambda match: -match.score)
        if pairs:  # Trained scores are arbitrary out of distribution. The text tower's are not.
            matches.sort(key=lambda match: match.familiar is False)
        return matches

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        assert self._text_aligned_feature
        return TextEncoder(self._model.backbones[self._text_aligned_feature.backbone].model)

    def _update_index(self, directory: Path) -> tuple[list[Path], _Index]:
        """Return the readable images and their rows, embedding only new and modified files."""
        file_ids = {path: _compute_file_id(path) for path in list_directory_images(directory)}
        metadata = self._model.metadata
        checksums = [tensor_file.sha256 for tensor_file in metadata.tensor_files]
        key = compute_content_key(
            checksums, [*self._model.backbones], str(directory.resolve()), _INDEX_VERSION
        )
        index_path = get_cache_directory() / "retrieval" / f"{key}.safetensors"
        index = _read_index(index_path)
        cached_ids = set(index["file_ids"].tolist()) if index else set()
        new_paths = filter_readable(path for path in file_ids if file_ids[path] not in cached_ids)
        if new_paths:
            new_rows = self._model.embed_images(new_paths, self._text_aligned_feature)._asdict()
            new_rows["file_ids"] = torch.tensor([file_ids[path] for path in new_paths])
            index = {name: torch.cat([index[name], new_rows[name]]) for name in index} or new_rows
        paths = sorted([path for path in file_ids if file_ids[path] in cached_ids] + new_paths)
        if not paths:
            raise InputError(f"{directory} contains no readable image.")
        row_by_id = {file_id: row for row, file_id in enumerate(index["file_ids"].tolist())}
        rows = torch.tensor([row_by_id[file_ids[path]] for path in paths])
        index = {name: tensor[rows] for name, tensor in index.items()}
        if new_paths:
            # A read-only cache only makes the next query slower.
            with suppress(OSError), write_atomically(index_path) as temporary_path:
                temporary_path.write_bytes(save(index))
        return paths, index


def _read_index(path: Path) -> _Index:
    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError):  # A missing or corrupt index is rebuilt.
        return {}


def _compute_file_id(path: Path) -> int:
    """Return an int64 that changes when the file does, or −1, which no index has, on an error."""
    try:
        status = path.stat()
    except OSError:
        return -1
    signature = path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return int(compute_content_key(signature)[:15], 16)


def parse_phrase(phrase: str, attributes: Sequence[str], objects: Sequence[str]) -> list[Pair]:
    """Return the one pair that "red shoe" names, or every pair that contains "red" or "shoe"."""
    # Try the exact spelling first, because two labels may have the same normalised form.
    exact_matches = _match_pairs(phrase, attributes, objects, str)
    return exact_matches or _match_pairs(phrase, attributes, objects, _normalize_text)


def _match_pairs(
    phrase: str, attributes: Sequence[str], objects: Sequence[str], normalize: Callable[[str], str]
) -> list[Pair]:
    phrase = normalize(phrase)
    prefixes = [a for a in attributes if phrase.startswith(f"{normalize(a)} ")]
    pairs = [
        (a, o) for a in prefixes for o in objects if phrase == f"{normalize(a)} {normalize(o)}"
    ]
    return pairs or [
        *((a, o) for a in attributes if normalize(a) == phrase for o in objects),
        *((a, o) for o in objects if normalize(o) == phrase for a in attributes),
    ]


def _normalize_text(text: str) -> str:
    return " ".join(format_prompt_text(text).casefold().split())


def _describe_unknown_phrase(phrase: str, attributes: Sequence[str], objects: Sequence[str]) -> str:
    known_words = sorted(set(_normalize_text(" ".join([*attributes, *objects])).split()))
    example = _normalize_text(f"{attributes[0]} {objects[0]}")
    message = (
        f"{phrase!r} is not one of the model's attributes, objects or pairs, such as {example!r}."
    )
    for word in _normalize_text(phrase).split():
        if word not in known_words:
            return f"{message} {word!r} is unknown.{format_suggestion(word, known_words)}"
    return message
