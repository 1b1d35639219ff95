"""The cached inputs other than image features: word vectors, prompt embeddings, the connector."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from statistics import mode

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from trident.backbones.backbone import Backbone
from trident.backbones.hub import PinnedModel, pin_model
from trident.backbones.language_model import get_language_model_prefix
from trident.backbones.towers import format_caption
from trident.config.sweep import Sources
from trident.data.dataset import Pair
from trident.data.labels import format_prompt_text
from trident.errors import InputError
from trident.features.cache import RestoreFile, build_array_file, skip_restore
from trident.features.jobs import ConnectorJob, JobRunner, PromptEmbeddingsJob, WordVectorsJob
from trident.features.pair_table import fit_pair_table
from trident.features.training_data import ConnectorFile, Vocabulary
from trident.files import compute_content_key, compute_file_digest, get_cache_directory

# With more combinations than this, prompt embeddings are approximated as attribute + object.
MAX_EXACT_PAIRS = 2000
_MAX_REPORTED_WORDS = 100


@dataclass(frozen=True)
class WordSource:
    """A language model, or a file of static word vectors."""

    origin: PinnedModel | Path
    revision: str

    @classmethod
    def from_sources(cls, sources: Sources) -> "WordSource":
        if not sources.word_vectors:
            model = pin_model(sources.word_model)
            return cls(model, model.revision)
        path = Path(sources.word_vectors)
        if not path.is_file():
            raise InputError(f"--word-vectors: {path} is not a file.")
        return cls(path, compute_content_key(compute_file_digest(path)))

    def __str__(self) -> str:
        """Return the identifier stored in provenance."""
        return f"file@{self.revision}" if isinstance(self.origin, Path) else str(self.origin)

    def get_cache_path(self, words: Sequence[str]) -> Path:
        key = compute_content_key(
            self.revision, [(word, format_prompt_text(word)) for word in words]
        )
        return get_cache_directory() / "words" / f"{key}.npy"

    def get_pending_downloads(self) -> dict[Path, int]:
        if isinstance(self.origin, Path) or self.origin.is_local:
            return {}
        return self.origin.get_pending_downloads(get_language_model_prefix(self.origin))

    def build_vectors(self, words: Sequence[str], run_jobs: JobRunner) -> Path:
        """Cache the vectors of `words` as float32, (len(words), dim), and return the path."""

        def serialize_vectors() -> bytes:
            if isinstance(self.origin, Path):
                vectors = read_static_vectors(self.origin, words)
            else:
                job = WordVectorsJob(self.origin, tuple(map(format_prompt_text, words)))
                [(_, arrays)] = run_jobs([job])
                vectors = arrays["vectors"]
            np.save(buffer := io.BytesIO(), vectors)
            return buffer.getvalue()

        return build_array_file(self.get_cache_path(words), serialize_vectors)


def read_static_vectors(path: Path, words: Sequence[str]) -> np.ndarray:
    """Read the vectors of `words`, (len(words), dim), from a file in GloVe's text format.

    A label that the file lacks gets the mean vector of its component words.
    """
    components = {word: format_prompt_text(word).replace("-", " ").split() for word in words}
    spellings = {*words, *(part for parts in components.values() for part in parts)}
    table = _parse_vector_file(path, spellings | {spelling.lower() for spelling in spellings})

    def find_vector(spelling: str) -> np.ndarray | None:
        return table.get(spelling, table.get(spelling.lower()))

    vectors, missing_words = [], []
    for word in words:
        parts = [word] if find_vector(word) is not None else components[word] or [word]
        part_vectors = [vector for part in parts if (vector := find_vector(part)) is not None]
        if len(part_vectors) == len(parts):
            vectors.append(np.mean(part_vectors, axis=0))
        else:
            missing_words.append(word)
    if missing_words:
        omitted_count = len(missing_words) - _MAX_REPORTED_WORDS
        raise InputError(
            f"{path} has no vector for {len(missing_words)} words: "
            + ", ".join(map(repr, missing_words[:_MAX_REPORTED_WORDS]))
            + (f" and {omitted_count} more" if omitted_count > 0 else "")
            + ". Add a line for each, or omit --word-vectors."
        )
    return np.stack(vectors)


def _parse_vector_file(path: Path, words: Collection[str]) -> dict[str, np.ndarray]:
    """Stream the file, which may be gigabytes, and parse only lines that may match `words`."""
    first_tokens = {word.split()[0] for word in words}
    vectors: dict[str, np.ndarray] = {}
    dim = 0
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            if not (head := line.split(maxsplit=1)[:1]) or (dim and head[0] not in first_tokens):
                continue
            fields = line.split()
            if not dim:
                if len(fields) == 2 and "".join(fields).isdigit():
                    continue  # word2vec's header
                dim = sum(map(_is_finite_float32, fields[1:]))
            word, values = " ".join(fields[:-dim]), fields[-dim:]  # a word may contain spaces
            if not (dim and word and all(map(_is_finite_float32, values))):
                raise InputError(
                    f"{path}:{line_number}: expected a word and {dim or 'its'} numbers, "
                    "separated by spaces, in UTF-8 text."
                )
            if word in words:
                vectors.setdefault(word, np.array(values, dtype=np.float32))
    return vectors


def _is_finite_float32(text: str) -> bool:
    try:
        return abs(float(text)) < 1e38
    except ValueError:
        return False


def build_prompt_embeddings(
    backbone: Backbone,
    vocabulary: Vocabulary,
    seen_pairs: Sequence[Pair],
    run_jobs: JobRunner,
    restore_file: RestoreFile = skip_restore,
) -> Path:
    """Cache the text tower's embeddings of all pairs as a `PairTable`, and return the path."""
    pairs = _select_pairs_to_embed(vocabulary, seen_pairs)
    pair_ids = vocabulary.encode_pairs(pairs)
    captions = tuple(format_caption(" ".join(map(format_prompt_text, pair))) for pair in pairs)
    job = PromptEmbeddingsJob(backbone.model, captions)

    def serialize_table() -> bytes:
        [(_, arrays)] = run_jobs([job])
        vectors = torch.tensor(arrays["vectors"])
        attribute_count, object_count = len(vocabulary.attributes), len(vocabulary.objects)
        table = fit_pair_table(pair_ids, vectors, attribute_count, object_count)
        if len(vectors) == attribute_count * object_count:
            sums = table.attributes[:, None] + table.objects
            table = table._replace(remainder=vectors.view_as(sums) - sums)
        return safetensors.torch.save({k: v.contiguous() for k, v in table.state_dict().items()})

    key = compute_content_key(job.key, pair_ids.tolist())
    restore_file(path := get_cache_directory() / "prompts" / f"{key}.safetensors")
    return build_array_file(path, serialize_table)


def _select_pairs_to_embed(vocabulary: Vocabulary, seen_pairs: Sequence[Pair]) -> list[Pair]:
    attributes, objects = vocabulary.attributes, vocabulary.objects
    if len(attributes) * len(objects) <= MAX_EXACT_PAIRS:
        return list(product(attributes, objects))
    # Seen pairs are natural phrases. Each word also gets one pair with a frequent word, because
    # the least-squares fit cannot separate two words that occur only with each other.
    top_attribute, top_object = (mode(words) for words in zip(*seen_pairs, strict=True))
    extra_pairs = [*zip(attributes, cycle(o for a, o in seen_pairs if a == top_attribute))]
    extra_pairs += zip(cycle(a for a, o in seen_pairs if o == top_object), objects)
    return sorted({*seen_pairs, *extra_pairs})


def get_connector_file(backbone: Backbone) -> ConnectorFile | None:
    """Return the cache entry for the connector of `backbone`, or None if it has none."""
    if not backbone.spec.has_connector:
        return None
    path = get_cache_directory() / "connectors" / f"{ConnectorJob(backbone.model).key}.safetensors"
    return ConnectorFile(path, backbone.connector_activation)


def build_connector(backbone: Backbone, run_jobs: JobRunner, restore_file: RestoreFile) -> None:
    """Copy the connector, if any, into the cache, so that training needs no checkpoint."""

    def serialize_weights() -> bytes:
        [(_, arrays)] = run_jobs([ConnectorJob(backbone.model)])
        return safetensors.numpy.save(arrays)

    if connector := get_connector_file(backbone):
        restore_file(connector.path)
        build_array_file(connector.path, serialize_weights)
