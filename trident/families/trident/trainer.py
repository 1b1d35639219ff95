"""TRIDENT on the shared training loop: its initial model, and its batches of triplets."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

from trident.errors import InputError
from trident.families.trident.config import TridentConfig
from trident.families.trident.model import (
    ROLE_COUNT,
    TridentModel,
    TridentScorer,
    TripletBatch,
    WordEmbeddingTable,
)
from trident.families.trident.visual import Connector
from trident.families.trident.words import standardize_words, whiten_words
from trident.features.batches import iter_batches
from trident.features.training_data import TrainingData
from trident.training.gradient import GradientTrainer, seed_initialization
from trident.training.trainer import load_prompt_embeddings

Indices = NDArray[np.int64]


class TridentTrainer(GradientTrainer[TridentConfig, TridentModel]):
    images_per_example = ROLE_COUNT

    def __init__(
        self,
        data: TrainingData,
        config: TridentConfig,
        model_class: type[TridentModel] = TridentModel,
    ) -> None:
        model = build_model(data, config, model_class)
        self._inputs = config.get_feature_names(data.backbone_spec, bool(model.prompts))
        super().__init__(data, config, model, list(dict.fromkeys(self._inputs.values())))
        self._sampler = TripletSampler(data.train.labels)
        self._pair_indices = data.train.get_pair_indices()

    def iter_batches(self, epoch: int) -> Iterator[TripletBatch]:
        triplets, steps = self._sampler.sample_epoch(self.config.seed, epoch), self.steps_per_epoch
        pairs = self._pair_indices[triplets].to(self.device).tensor_split(steps, dim=1)
        partner_masks = (triplets[1:] != triplets[0]).to(self.device).tensor_split(steps, dim=1)
        image_indices = [batch.flatten() for batch in triplets.tensor_split(steps, dim=1)]
        batches = iter_batches(self.data.train, self.feature_names, self.device, image_indices)
        for features, pair, has_partner in zip(batches, pairs, partner_masks, strict=True):
            inputs = {field: features[name] for field, name in self._inputs.items()}
            yield TripletBatch(
                inputs.get("cls"), inputs.get("patches"), pair, has_partner, inputs.get("embedding")
            )

    def create_scorer(self, model: TridentModel) -> TridentScorer:
        return TridentScorer(self.config, model.visual, model.build_pair_table(), model.prompts)

    def load_scorer(self, state: dict[str, Tensor], metadata: Mapping[str, str]) -> TridentScorer:
        return TridentScorer.from_state_dict(self.config, state, metadata)

    def is_constant(self, tensor_name: str) -> bool:
        return ".connector." in tensor_name or tensor_name.startswith("prompts.")


def build_model(
    data: TrainingData, config: TridentConfig, model_class: type[TridentModel] = TridentModel
) -> TridentModel:
    backbone, connector, position_count = data.backbone_spec, None, 0
    if data.connector and not config.no_patches:
        connector = Connector(load_file(data.connector.path), data.connector.activation)
    if config.patch_positions:
        patch_name = backbone.get_patch_feature_name(config.patch_depth, config.patch_grid)
        position_count = backbone.get_feature_shape(patch_name)[0]
    table = build_word_table(data, config)
    with seed_initialization(config.seed):  # for any layers that a subclass adds
        model = model_class(backbone.hidden_size, connector, table, config, position_count)
    model.initialize_weights()
    return model


def build_word_table(data: TrainingData, config: TridentConfig) -> WordEmbeddingTable:
    vocabulary = data.vocabulary
    word_count, auxiliary_rows = len(vocabulary.words), data.auxiliary_word_indices
    if not config.uses_auxiliary:
        word_count = len({*vocabulary.attributes, *vocabulary.objects})
        auxiliary_rows = data.train.pairs[:, :0]
    if auxiliary_rows is None:
        raise InputError("Smoothing needs auxiliary attributes. Pass --aux-file or --no-smoothing.")
    has_text_prior = config.text_prior and data.prompt_embeddings_path
    return WordEmbeddingTable(
        _load_word_vectors(
            data.word_vectors_path, word_count, config.standardize_words, config.whiten_words
        ),
        vocabulary.get_word_indices(vocabulary.attributes),
        vocabulary.get_word_indices(vocabulary.objects),
        data.train.pairs,
        auxiliary_rows,
        load_prompt_embeddings(data) if has_text_prior else None,
    )


@lru_cache(maxsize=8)  # a worker's trials share the result, and a cache file never changes
def _load_word_vectors(path: Path, word_count: int, standardize: bool, whiten: bool) -> Tensor:
    vectors = torch.from_numpy(np.load(path))[:word_count]
    vectors = standardize_words(vectors) if standardize else vectors
    return whiten_words(vectors) if whiten else vectors


class TripletSampler:
    """Samples two partners for each image: one shares only its attribute, one only its object."""

    def __init__(self, labels: Tensor) -> None:
        attributes, objects = labels.numpy().T
        self._samplers = PartnerSampler(attributes, objects), PartnerSampler(objects, attributes)

    def sample_epoch(self, seed: int, epoch: int) -> Tensor:
        """Return 3 × images indices. Row 0 is a permutation, and rows 1 and 2 are its partners."""
        rng = np.random.default_rng([seed, epoch])
        main = rng.permutation(len(self._samplers[0].partner_counts))
        partners = (sampler.sample_partners(rng)[main] for sampler in self._samplers)
        return torch.from_numpy(np.stack([main, *partners]))


class PartnerSampler:
    """An image's partners have the same `shared` label and another `differing` label."""

    def __init__(self, shared: Indices, differing: Indices) -> None:
        # Sorted by pair, the partners are the shared label's range minus the image's pair's range.
        pairs = shared * (differing.max() + 1) + differing
        self._order = pairs.argsort(kind="stable")
        self._label_start, label_size = _find_ranges(shared[self._order], shared)
        self._pair_start, self._pair_size = _find_ranges(pairs[self._order], pairs)
        self.partner_counts = label_size - self._pair_size

    def sample_partners(self, rng: np.random.Generator) -> Indices:
        """Return a uniformly sampled partner for each image, or the image itself if it has none."""
        index = self._label_start + rng.integers(np.maximum(self.partner_counts, 1))
        index += self._pair_size * (index >= self._pair_start)
        partners = self._order.take(index, mode="clip")
        return np.where(self.partner_counts > 0, partners, np.arange(len(index)))


def _find_ranges(sorted_values: Indices, values: Indices) -> tuple[Indices, Indices]:
    """Return the start and the length of each of `values`' ranges in `sorted_values`."""
    start = np.searchsorted(sorted_values, values)
    return start, np.searchsorted(sorted_values, values, side="right") - start
