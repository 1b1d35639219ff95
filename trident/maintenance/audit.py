"""Ranking a dataset's labels by suspicion: the logic of `trident data audit`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from trident.backbones.spec import BackboneSpec
from trident.config.sweep import SweepConfig
from trident.data.dataset import Pair, Split
from trident.data.load import load_without_generated_split
from trident.errors import InputError
from trident.families.registry import BASELINE_FAMILY, get_family
from trident.features.batches import iter_batches
from trident.features.pipeline import prepare_dataset
from trident.features.prepared import PreparedDataset
from trident.features.requirements import FeatureRequirements
from trident.features.training_data import Vocabulary
from trident.maintenance.label_errors import WordEstimate, compute_row_scores, estimate_label_errors

MIN_GROUP_COUNT = 20
SUSPECT_PROBABILITY = 0.5
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class AuditedLabel:
    image: Path
    label: Pair
    suggestion: Pair  # equal to `label` if the predictions agree with it
    error_probability: float  # that the attribute or the object is wrong

    @property
    def is_suspect(self) -> bool:
        return self.error_probability >= SUSPECT_PROBABILITY and self.suggestion != self.label


@dataclass(frozen=True)
class Audit:
    dataset_name: str
    backbone: str
    labels: list[AuditedLabel]  # every row, the most suspect first
    single_group_words: list[str]  # No other fold has them, so they cannot be verified.

    @property
    def suspect_count(self) -> int:
        return sum(label.is_suspect for label in self.labels)


def audit_dataset(config: SweepConfig) -> Audit:
    """Audit every split of `config.dataset`, on the features of the last of its backbones."""
    prepared = prepare_audit(config)
    split = prepared.dataset.merge_splits().train
    labels = rank_labels(prepared.vocabulary, split, estimate_split_errors(prepared, split))
    [backbone] = prepared.backbones
    return Audit(prepared.dataset.name, backbone, labels, _list_single_group_words(split))


def prepare_audit(config: SweepConfig) -> PreparedDataset:
    """Cache the features of the baseline family, which every sweep extracts too."""
    dataset = load_without_generated_split(config.dataset, config.sources.columns)
    if (group_count := len(set(dataset.merge_splits().train.groups))) < MIN_GROUP_COUNT:
        raise InputError(
            f"{dataset.name} has {group_count} distinct images or groups, and out-of-fold "
            f"predictions need at least {MIN_GROUP_COUNT}. Add images, or use smaller groups."
        )

    def get_requirements(specs: Mapping[str, BackboneSpec]) -> dict[str, FeatureRequirements]:
        # A benchmark's preset lists LLaVA first, which is far larger.
        (name, spec), family = [*specs.items()][-1], get_family(BASELINE_FAMILY)
        return {name: family.get_requirements(family.config_class(), spec)}

    return prepare_dataset(config, get_requirements, dataset=dataset)


def estimate_split_errors(prepared: PreparedDataset, split: Split) -> list[WordEstimate]:
    [(backbone, requirements)] = prepared.requirements.items()
    names = sorted(requirements.image_features)
    cached = prepared.get_split_features(split, backbone, names)
    features = [
        torch.cat([batch[name].flatten(1) for batch in iter_batches(cached, [name], _CPU)])
        for name in names
    ]
    return estimate_label_errors(features, cached.labels, split.groups)


def rank_labels(
    vocabulary: Vocabulary, split: Split, estimates: Sequence[WordEstimate]
) -> list[AuditedLabel]:
    scores = compute_row_scores(estimates)
    log_odds = torch.stack([estimate.error_log_odds for estimate in estimates], 1)
    predictions = torch.stack([estimate.log_probabilities.argmax(1) for estimate in estimates], 1)
    # Replace each word that is probably wrong, and in any case the more doubtful one.
    is_replaced = (log_odds > 0) | (log_odds == log_odds.amax(1, keepdim=True))
    suggestions = predictions.where(is_replaced, vocabulary.encode_pairs(split.labels))
    labels = [
        AuditedLabel(image, label, (vocabulary.attributes[a], vocabulary.objects[o]), probability)
        for image, label, (a, o), probability in zip(
            split.images,
            split.labels,
            suggestions.tolist(),
            (-(-scores).expm1()).tolist(),
            strict=True,
        )
    ]
    return [labels[index] for index in scores.argsort(descending=True, stable=True).tolist()]


def _list_single_group_words(split: Split) -> list[str]:
    occurrences = {
        (word, group)
        for label, group in zip(split.labels, split.groups, strict=True)
        for word in enumerate(label)
    }
    group_counts = Counter(word for word, _ in occurrences)
    return [word for (_, word), count in sorted(group_counts.items()) if count == 1]
