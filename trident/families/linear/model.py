"""Fitting and scoring the linear probe. A pair's score is the sum of two log-probabilities."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from trident.backbones.spec import BackboneSpec
from trident.families.linear import LinearConfig, get_feature_names
from trident.families.linear.solver import fit_logistic_path
from trident.features.batches import iter_batches
from trident.training.scorer import Scorer
from trident.training.trainer import Epoch, Trainer, ValidatedScorer

# Values of scikit-learn's C, from the strongest regularisation, so each fit warm-starts the next.
C_VALUES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
# Above this many images × classes, fits use the looser tolerance. The path also stops when the
# validation score first decreases, because the largest values of C take longest.
_LARGE_PROBLEM_SIZE = 2**21
_TOLERANCE, _LARGE_PROBLEM_TOLERANCE = 1e-3, 1e-2


@dataclass
class LinearScorer(Scorer):
    config: LinearConfig
    mean: Tensor
    deviation: Tensor
    attributes: Tensor  # (features + 1) × classes; the last row is the bias
    objects: Tensor

    @property
    def embedding_dim(self) -> int:
        return self.attributes.shape[1] + self.objects.shape[1]

    def get_feature_names(self, backbone: BackboneSpec) -> list[str]:
        return get_feature_names(backbone, self.config.depths[0])

    def embed_images(self, *features: Tensor) -> Tensor:
        standardized = (_concatenate_features(*features) - self.mean) / self.deviation
        heads = self.attributes, self.objects
        return torch.cat([_compute_logits(standardized, head).log_softmax(1) for head in heads], 1)

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        attribute_ids, object_ids = pairs.T.contiguous()
        object_scores = embeddings.index_select(1, self.attributes.shape[1] + object_ids)
        return embeddings.index_select(1, attribute_ids) + object_scores

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


class LinearTrainer(Trainer[LinearConfig]):
    def train(self) -> Iterator[Epoch]:
        yield Epoch(1, {}, chain.from_iterable(map(self._iter_fits, self.config.depths)))

    def _iter_fits(self, depth: float) -> Iterator[ValidatedScorer]:
        data, fixed_c = self.data, self.config.inverse_penalty
        batches = iter_batches(
            data.train, get_feature_names(data.backbone_spec, depth), self.device
        )
        features = torch.cat([_concatenate_features(*batch.values()) for batch in batches])
        mean, deviation = features.mean(0), features.std(0).clamp_min(1e-6)
        features = (features - mean) / deviation
        class_counts = [len(data.vocabulary.attributes), len(data.vocabulary.objects)]
        # A fixed C is reached by the same warm starts, so that a selected fit repeats exactly.
        c_values = [*(c for c in C_VALUES if c < fixed_c), fixed_c] if fixed_c else C_VALUES
        is_large = len(features) * sum(class_counts) > _LARGE_PROBLEM_SIZE
        tolerance = _LARGE_PROBLEM_TOLERANCE if is_large else _TOLERANCE
        labels, previous_score = data.train.labels.to(self.device), -math.inf
        path = fit_logistic_path(features, labels, class_counts, c_values, tolerance)
        for c, heads in zip(c_values, path, strict=True):
            if fixed_c in (None, c):
                config = self.config.replace(probe_depth=depth, inverse_penalty=c)
                scorer = LinearScorer(config, mean, deviation, *heads)
                yield (validated := self.validate_scorer(scorer))
                if is_large and validated.score < previous_score:
                    return
                previous_score = validated.score


def _concatenate_features(global_feature: Tensor, mean_patch: Tensor) -> Tensor:
    return torch.cat([global_feature, mean_patch.flatten(1)], 1).float()


def _compute_logits(features: Tensor, head: Tensor) -> Tensor:
    return torch.addmm(head[-1], features, head[:-1])
