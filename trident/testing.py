"""A conformance check for plugin families, on synthetic features. It needs no Ray or download."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from trident.backbones.backbone import Backbone
from trident.backbones.hub import PinnedModel, use_transformers
from trident.backbones.spec import BackboneSpec
from trident.config.run import GradientConfig, RunConfig
from trident.config.space import Choices, parse_space
from trident.device import get_default_device
from trident.families.base import Family
from trident.families.registry import FamilySpec, get_family, load_families
from trident.families.scorer_file import load_scorer, save_scorer
from trident.features.batches import iter_batches
from trident.features.pair_table import PairTable
from trident.features.requirements import FeatureRequirements
from trident.features.training_data import (
    FeatureLocation,
    SplitFeatures,
    TrainingData,
    Vocabulary,
)
from trident.training.gradient import seed_initialization
from trident.training.scorer import Scorer
from trident.training.trainer import Trainer

_BACKBONE = BackboneSpec(24, 5, 2, 24, has_text_tower=True)
_ATTRIBUTE_COUNT, _OBJECT_COUNT, _AUXILIARY_COUNT, _WORD_VECTOR_SIZE = 5, 6, 4, 16
_IMAGES_PER_PAIR = 2
_EPOCHS = 3


def check_family(family: FamilySpec) -> None:
    """Raise AssertionError if `family`, a class or a file, would give a sweep wrong results.

    It checks that a seed repeats, that a checkpoint resumes exactly, that a saved model scores the
    same, that a score is independent of the other images and pairs, that every reference, ablation
    and bound of the search space trains, and that every ablation changes the model.
    """
    for name in load_families(family):
        with TemporaryDirectory() as directory, torch.random.fork_rng():
            _FamilyChecker(get_family(name), Path(directory)).run_checks()


class _FamilyChecker:
    def __init__(self, family: Family, directory: Path) -> None:
        self._family, self._directory = family, directory
        self._preset = family.get_preset(None, True)
        self._config = self._build_config(self._preset.defaults)
        self._pairs = torch.cartesian_prod(
            torch.arange(_ATTRIBUTE_COUNT), torch.arange(_OBJECT_COUNT)
        )
        self._pairs = self._pairs.to(get_default_device())

    def run_checks(self) -> None:
        trainer = self._train_model(self._config)
        scorer, data = trainer.get_best_scorer(), trainer.data
        scores = self._compute_scores(scorer, data)
        self._require(bool(scores.isfinite().all()), "its scores are not all finite")
        self._check_independence(scorer, data, scores)

        repeat = self._train_model(self._config)
        message = "the same seed gave another model. Use torch's generator for all randomness"
        self._require_close(self._compute_scores(repeat.get_best_scorer(), data), scores, message)
        self._check_checkpoint(trainer)

        save_scorer(self._family.name, scorer, path := self._directory / "model.safetensors")
        loaded_scores = self._compute_scores(load_scorer(self._family.name, path), data)
        message = "the saved model scores differently. Keep all state in parameters or buffers"
        self._require_close(loaded_scores, scores, message)

        self._check_variants()

    def _check_variants(self) -> None:
        def train_first_epochs(config: RunConfig) -> Tensor:
            trainer = self._create_trainer(config)
            list(
                islice(trainer.iter_epochs(), 1 if isinstance(config, GradientConfig) else _EPOCHS)
            )
            return self._compute_scores(trainer.get_best_scorer(), trainer.data)

        default_scores = train_first_epochs(self._config)
        for description, config in self._iter_variants():
            try:
                scores = train_first_epochs(config)
            except Exception as error:
                message = f"{self._family.name}: {description} fails: {error!r}"
                raise AssertionError(message) from error
            if description.startswith("the ablation") and config != self._config:
                self._require(
                    not torch.equal(scores, default_scores), f"{description} has no effect"
                )

    def _check_independence(self, scorer: Scorer, data: TrainingData, scores: Tensor) -> None:
        assert data.val
        names, device = scorer.get_feature_names(_BACKBONE), get_default_device()
        [batch] = iter_batches(data.val, list(dict.fromkeys(names)), device, [torch.arange(1)])
        embedding = scorer.embed_images(*(batch[name] for name in names))
        self._require(embedding.shape == (1, scorer.embedding_dim), "embedding_dim is wrong")
        message = "an image's scores depend on the other images in its batch"
        self._require_close(scorer.score_pairs(embedding, self._pairs), scores[:1], message, 0.02)
        some_scores = scorer.score_pairs(scorer.embed_split(data.val, _BACKBONE), self._pairs[1::4])
        message = "a pair's score depends on the other pairs, as after a softmax over them"
        self._require_close(some_scores, scores[:, 1::4], message)

    def _check_checkpoint(self, uninterrupted: Trainer[Any]) -> None:
        interrupted = self._create_trainer(self._config)
        list(islice(interrupted.iter_epochs(), 1))
        if (checkpoint := interrupted.serialize_checkpoint()) is None:
            return
        (path := self._directory / "checkpoint").write_bytes(checkpoint)
        resumed = self._create_trainer(self._config)
        resumed.load_checkpoint(path)
        list(resumed.iter_epochs())
        actual, expected = (
            torch.tensor([[*result.losses.values()] for result in trainer.history])
            for trainer in (resumed, uninterrupted)
        )
        message = "a resumed run differs. Keep all state in parameters or buffers"
        self._require_close(actual, expected, message)

    def _iter_variants(self) -> Iterator[tuple[str, RunConfig]]:
        for name, overrides in self._preset.references.items():
            yield f"the reference {name}", self._build_config(overrides)
        for name, overrides in self._family.ablations.items():
            if self._config.accepts_overrides(**overrides):
                yield f"the ablation {name}", self._config.replace(**overrides)
        for name, dimension in parse_space(self._preset.search_space, type(self._config)).items():
            values = (
                dimension.values
                if isinstance(dimension, Choices)
                else (dimension.low, dimension.high)
            )
            for value in values:
                if self._config.accepts_overrides(**{name: value}):
                    yield f"the trial with {name}={value}", self._config.replace(**{name: value})

    def _build_config(self, overrides: Any) -> RunConfig:
        config = self._family.config_class(**overrides)
        return config.replace(epochs=_EPOCHS) if isinstance(config, GradientConfig) else config

    def _create_trainer(self, config: RunConfig) -> Trainer[Any]:
        requirements = self._family.get_requirements(config, _BACKBONE)
        return self._family.create_trainer(_create_data(self._directory, requirements), config)

    def _train_model(self, config: RunConfig) -> Trainer[Any]:
        trainer = self._create_trainer(config)
        self._require(bool(list(trainer.iter_epochs())), "its trainer yields no epoch")
        return trainer

    @torch.no_grad()
    def _compute_scores(self, scorer: Scorer, data: TrainingData) -> Tensor:
        assert data.val
        return scorer.score_pairs(scorer.embed_split(data.val, _BACKBONE), self._pairs)

    def _require(self, condition: bool, message: str) -> None:
        if not condition:
            raise AssertionError(f"{self._family.name}: {message}.")

    def _require_close(
        self, actual: Tensor, expected: Tensor, message: str, tolerance: float = 1e-4
    ) -> None:
        """`tolerance` is relative to the largest magnitude in `expected`."""
        limit = tolerance * expected.abs().max().item() if expected.numel() else 0
        self._require(
            actual.shape == expected.shape and torch.allclose(actual, expected, 0, limit), message
        )


def _create_data(directory: Path, requirements: FeatureRequirements) -> TrainingData:
    """Return learnable data that has the inputs in `requirements` and no others."""

    def sample_normal(seed: int, *shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    vocabulary = Vocabulary(
        tuple(f"attribute{index}" for index in range(_ATTRIBUTE_COUNT)),
        tuple(f"object{index}" for index in range(_OBJECT_COUNT)),
        tuple(f"auxiliary{index}" for index in range(_AUXILIARY_COUNT)),
    )
    counts = [_ATTRIBUTE_COUNT, _OBJECT_COUNT]
    means = PairTable(*sample_normal(0, sum(counts), _BACKBONE.hidden_size).split(counts))
    pairs = torch.cartesian_prod(*map(torch.arange, counts))
    seen_pairs = pairs[pairs.sum(1) % 4 > 0]

    def create_split(seed: int, split_pairs: Tensor) -> SplitFeatures:
        labels, locations = split_pairs.repeat_interleave(_IMAGES_PER_PAIR, 0), {}
        signal = means.attributes[labels[:, 0]] + means.objects[labels[:, 1]]
        for name in requirements.image_features:
            noise = sample_normal(seed, len(labels), *_BACKBONE.get_feature_shape(name))
            features = noise + (signal[:, None] if noise.ndim == 3 else signal)
            if not (path := directory / f"{seed}-{name}.npy").exists():
                np.save(path, features.bfloat16().view(torch.int16).numpy())
            locations[name] = FeatureLocation((path,), torch.arange(len(labels)))
        return SplitFeatures(locations, labels, split_pairs)

    words_path, prompts_path = directory / "words.npy", directory / "prompts.safetensors"
    if not words_path.exists():
        np.save(words_path, sample_normal(1, len(vocabulary.words), _WORD_VECTOR_SIZE).numpy())
        save_file(
            {name: vectors.clone() for name, vectors in means.state_dict().items()}, prompts_path
        )
    auxiliary_indices = sum(counts) + (seen_pairs[:, :1] + torch.arange(3)) % _AUXILIARY_COUNT
    return TrainingData(
        vocabulary,
        _BACKBONE,
        create_split(2, seen_pairs),
        create_split(3, pairs),
        word_vectors_path=words_path if requirements.word_vectors else None,
        auxiliary_word_indices=auxiliary_indices if requirements.auxiliary_attributes else None,
        prompt_embeddings_path=prompts_path if requirements.prompt_embeddings else None,
        image_tower=create_random_tower(directory / "tower", _BACKBONE)
        if requirements.image_tower
        else None,
    )


def create_random_tower(directory: Path, spec: BackboneSpec) -> Backbone:
    """Return a SigLIP image tower with the sizes of `spec`, saved in `directory` if that is new."""
    model = PinnedModel(str(directory.absolute()), "random")
    if not directory.exists():
        with use_transformers(model) as transformers, seed_initialization(0):
            config = transformers.SiglipVisionConfig(
                hidden_size=spec.hidden_size,
                intermediate_size=spec.hidden_size,
                num_hidden_layers=spec.layer_count,
                num_attention_heads=2,
                image_size=spec.grid_size,
                patch_size=1,
            )
            transformers.SiglipVisionModel(config).save_pretrained(directory)
    sizes = spec.hidden_size, spec.layer_count, 1, spec.grid_size
    return Backbone(model, "", *sizes, mean=(0.5,) * 3, std=(0.5,) * 3, resample=2)
