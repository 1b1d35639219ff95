"""A dataset whose inputs are all cached, from which each run gets its `TrainingData`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from trident.backbones.backbone import Backbone
from trident.config.sweep import Sources
from trident.data.dataset import AUXILIARY_PER_PAIR, Auxiliary, Dataset, Split
from trident.data.labels import get_label_key
from trident.data.load import load_dataset
from trident.data.splits.alternatives import build_alternative_split
from trident.data.splits.storage import SavedSplit, compute_fingerprint
from trident.errors import RunError
from trident.features.embeddings import get_connector_file
from trident.features.requirements import FeatureRequirements
from trident.features.store import FeatureStore
from trident.features.training_data import SplitFeatures, TrainingData, Vocabulary
from trident.files import compute_content_key, get_cache_directory


@dataclass(frozen=True)
class PreparedDataset:
    """The result of `pipeline.prepare_dataset`. Every mapping is keyed by backbone name."""

    dataset_spec: str  # the dataset's name, or its absolute path
    dataset: Dataset  # sorted by `sort_by_digest`
    sources: Sources  # with absolute paths
    stores: Mapping[str, FeatureStore]
    requirements: Mapping[str, FeatureRequirements]  # the inputs that are cached
    vocabulary: Vocabulary
    word_source_id: str | None  # the model or file that produced the word vectors, and its revision
    word_vectors_path: Path | None
    auxiliary: Auxiliary
    prompt_embeddings_paths: Mapping[str, Path]

    @property
    def backbones(self) -> dict[str, Backbone]:
        return {name: store.backbone for name, store in self.stores.items()}

    @property
    def provenance(self) -> dict[str, str]:
        """Identifiers of the data and the pretrained models, stored with every result."""
        auxiliary_words = list(self.auxiliary.words.items())
        identifiers = {
            "data": compute_fingerprint(self.dataset),
            "backbone": "; ".join(map(str, self.backbones.values())),
            "words": self.word_source_id,
            "auxiliary": compute_content_key(auxiliary_words) if auxiliary_words else None,
            "auxiliary_model": self.auxiliary.model,
            "benchmark": self.dataset.benchmark,
        }
        return {name: value for name, value in identifiers.items() if value}

    def select_split(self, split_index: int) -> "PreparedDataset":
        """Return the same images with other pairs held out. Index 0 is the original split."""
        if not split_index:
            return self
        return replace(
            self, dataset=sort_by_digest(build_alternative_split(self.dataset, split_index))
        )

    def get_split_features(
        self, split: Split, backbone_name: str, feature_names: Collection[str]
    ) -> SplitFeatures:
        store = self.stores[backbone_name]
        return locate_split_features(store, split, feature_names, self.vocabulary)

    def get_training_data(
        self, backbone_name: str, requirements: FeatureRequirements
    ) -> TrainingData:
        """Return only the inputs in `requirements`, because cluster nodes copy every named file."""
        backbone, names = self.backbones[backbone_name], requirements.image_features
        train, val = self.dataset.train, self.dataset.val
        return TrainingData(
            self.vocabulary,
            backbone.spec,
            self.get_split_features(train, backbone_name, names),
            self.get_split_features(val, backbone_name, names) if val.images else None,
            self.word_vectors_path if requirements.word_vectors else None,
            self._get_auxiliary_word_indices() if requirements.auxiliary_attributes else None,
            get_connector_file(backbone) if requirements.connector else None,
            self.prompt_embeddings_paths[backbone_name] if requirements.prompt_embeddings else None,
            backbone if requirements.image_tower else None,
        )

    def _get_auxiliary_word_indices(self) -> Tensor | None:
        """A pair without auxiliary attributes repeats its own attribute, so it is not smoothed."""
        if not (words_by_pair := self.auxiliary.words):
            return None
        vocabulary = self.vocabulary
        labels = vocabulary.auxiliary + vocabulary.objects + vocabulary.attributes
        canonical_words = {get_label_key(word): word for word in labels}
        words = [
            canonical_words[get_label_key(word)] if pair in words_by_pair else word
            for pair in self.dataset.train.pairs
            for word in words_by_pair.get(pair, pair[:1] * AUXILIARY_PER_PAIR)
        ]
        return vocabulary.get_word_indices(words).view(-1, AUXILIARY_PER_PAIR)


def locate_split_features(
    store: FeatureStore, split: Split, feature_names: Collection[str], vocabulary: Vocabulary
) -> SplitFeatures:
    """Look up the features of `split` in `store`. Raises `RunError` if any is not cached."""
    features = {name: store.locate_feature(split.digests, name) for name in sorted(feature_names)}
    for name, location in features.items():
        if (location.row_indices < 0).any():
            raise RunError(
                f"Some images' {name} features are no longer in {get_cache_directory()}. "
                "Run the command again to extract them."
            )
    labels, pairs = vocabulary.encode_pairs(split.labels), vocabulary.encode_pairs(split.pairs)
    return SplitFeatures(features, labels, pairs)


def sort_by_digest(dataset: Dataset) -> Dataset:
    """Sort each split by image digest, so that row order and file names affect no result."""

    def sort_split(split: Split) -> Split:
        if not split.images:
            return split
        rows = sorted(zip(split.digests, split.labels, split.images, split.groups, strict=True))
        digests, labels, images, groups = zip(*rows, strict=True)
        return Split(images, digests, labels, split.pairs, groups)

    train, val, test = map(sort_split, dataset.splits.values())
    return replace(dataset, train=train, val=val, test=test)


def load_stored_dataset(
    spec: str, columns: str | None, stored_fingerprint: str, saved_split: SavedSplit | None = None
) -> Dataset:
    """Load the dataset of a sweep or a model, as the release that stored it would have.

    `saved_split` is that of an update, which has its own split file.
    """
    is_expected = partial(matches_fingerprint, stored_fingerprint)
    return load_dataset(spec, columns, is_expected, saved_split)


def matches_fingerprint(stored_fingerprint: str, dataset: Dataset) -> bool:
    """Return whether `stored_fingerprint` identifies `dataset`.

    `dataset` must be unsorted, because fingerprints stored by release 0.1 depend on row order.
    """
    rows = [(split.digests, split.labels, split.pairs) for split in dataset.splits.values()]
    return stored_fingerprint in (compute_fingerprint(dataset), compute_content_key(rows))
