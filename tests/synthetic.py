"""Learnable training data made of random features, and helpers to train and score on it."""

import numpy as np
import torch
from safetensors.torch import save_file

from trident.backbones.spec import CLS, EMBEDDING, BackboneSpec
from trident.backbones.towers import pool_patches
from trident.features.pair_table import PairTable
from trident.features.training_data import (
    ConnectorFile,
    FeatureLocation,
    SplitFeatures,
    TrainingData,
    Vocabulary,
)
from trident.training.scorer import build_candidates, evaluate_model

ATTRIBUTE_COUNT, OBJECT_COUNT, AUXILIARY_COUNT = 5, 6, 4
HIDDEN_SIZE, WORD_DIM, GRID_SIZE = 16, 12, 2
IMAGES_PER_PAIR = 4
ALL_PAIRS = torch.cartesian_prod(torch.arange(ATTRIBUTE_COUNT), torch.arange(OBJECT_COUNT))


def write_rows(path, features):
    """Save `features` as a cache file at `path`, and return their location."""
    np.save(path, features.bfloat16().view(torch.int16).numpy())
    return FeatureLocation((path,), torch.arange(len(features)))


def create_training_data(directory, *, has_connector=False, noise_std=1.0):
    """Return `TrainingData` with every input that a built-in family reads.

    An image's features are its attribute's vector, plus its object's, plus Gaussian noise.
    """
    generator = torch.Generator().manual_seed(0)
    backbone = BackboneSpec(
        HIDDEN_SIZE, 5, GRID_SIZE, HIDDEN_SIZE, has_text_tower=True, has_connector=has_connector
    )

    def sample_normal(*shape):
        return torch.randn(*shape, generator=generator)

    class_vectors = [sample_normal(count, HIDDEN_SIZE) for count in (ATTRIBUTE_COUNT, OBJECT_COUNT)]
    folds = ALL_PAIRS.sum(1) % 5
    seen_pairs = ALL_PAIRS[folds > 1]

    def create_split(split_name, pairs):
        labels = pairs.repeat_interleave(IMAGES_PER_PAIR, 0)
        means = class_vectors[0][labels[:, 0]] + class_vectors[1][labels[:, 1]]
        features = {
            name: means + noise_std * sample_normal(*means.shape) for name in (CLS, EMBEDDING)
        }
        for depth in (0.25, 0.5, 1.0):
            noise = noise_std * sample_normal(len(means), GRID_SIZE**2, HIDDEN_SIZE)
            patches = (means[:, None] + noise).bfloat16()
            for grid in (0, 1):
                features[backbone.get_patch_feature_name(depth, grid)] = pool_patches(patches, grid)
        locations = {
            name: write_rows(directory / f"{split_name}-{name}.npy", tensor)
            for name, tensor in features.items()
        }
        return SplitFeatures(locations, labels, pairs)

    vocabulary = Vocabulary(
        tuple(f"attribute{index}" for index in range(ATTRIBUTE_COUNT)),
        tuple(f"object{index}" for index in range(OBJECT_COUNT)),
        tuple(f"auxiliary{index}" for index in range(AUXILIARY_COUNT)),
    )
    words_path, prompts_path = directory / "words.npy", directory / "prompts.safetensors"
    np.save(words_path, sample_normal(len(vocabulary.words), WORD_DIM).numpy())
    prompts = ((v + sample_normal(*v.shape)) / HIDDEN_SIZE**0.5 for v in class_vectors)
    save_file(PairTable(*prompts).state_dict(), prompts_path)
    auxiliary_ids = (seen_pairs[:, :1] + torch.arange(3)) % AUXILIARY_COUNT
    connector = None
    if has_connector:
        connector = ConnectorFile(directory / "connector.safetensors", "gelu")
        width = 2 * HIDDEN_SIZE
        shapes = {"fc1": (width, HIDDEN_SIZE), "fc2": (width, width)}
        weights = {f"{name}.weight": sample_normal(*shape) / 4 for name, shape in shapes.items()}
        biases = {f"{name}.bias": sample_normal(width) for name in shapes}
        save_file(weights | biases, connector.path)
    return TrainingData(
        vocabulary,
        backbone,
        create_split("train", seen_pairs),
        create_split("val", ALL_PAIRS[folds != 1]),
        words_path,
        ATTRIBUTE_COUNT + OBJECT_COUNT + auxiliary_ids,
        connector,
        prompts_path,
    )


def run_to_completion(trainer):
    """Train every remaining epoch, and return `trainer`."""
    list(trainer.iter_epochs())
    return trainer


def score_val_images(scorer, data, pairs=ALL_PAIRS):
    """Return the validation images' scores for `pairs`, on the CPU."""
    embeddings = scorer.embed_split(data.val, data.backbone_spec)
    return scorer.score_pairs(embeddings, pairs.to(embeddings.device)).cpu()


def compute_val_metrics(scorer, data):
    candidates = build_candidates(data.vocabulary, data.train.pairs, data.val, open_world=False)
    embeddings = scorer.embed_split(data.val, data.backbone_spec)
    return evaluate_model(scorer, embeddings, candidates, top_k=1).metrics
