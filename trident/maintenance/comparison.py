"""An updated model against the earlier one, although their words and their seen pairs differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trident.data.dataset import Pair, Split
from trident.data.labels import create_word_translator
from trident.evaluation.metrics import Candidates
from trident.evaluation.outcomes import Array, build_outcomes
from trident.evaluation.significance import Influence, compare_outcomes, estimate_difference
from trident.families.registry import get_family
from trident.inference.calibration import predict_pairs
from trident.inference.metadata import ModelMetadata
from trident.results.scores import ONE_SEED, Difference
from trident.training.ensemble import Ensemble
from trident.training.scorer import evaluate_model

# The categories of a pair, which are JSON keys. The two models agree on whether an unchanged pair
# is seen.
UNCHANGED, NOW_SEEN, NOW_UNSEEN, NEW_WORD = "unchanged", "now_seen", "now_unseen", "new_word"
ALL_IMAGES = "all"


class EmbeddedModel(NamedTuple):
    ensemble: Ensemble
    metadata: ModelMetadata
    embeddings: Tensor  # of the compared images


@dataclass(frozen=True)
class ScoreChange:
    image_count: int
    earlier: float
    updated: float
    difference: Difference  # updated − earlier

    def to_dict(self) -> dict[str, Any]:
        scores = {"images": self.image_count, "earlier": self.earlier, "updated": self.updated}
        return scores | self.difference.to_dict()


@dataclass(frozen=True)
class ModelComparison:
    metric: str
    curve: ScoreChange | None  # None unless unchanged pairs of both kinds have images
    accuracy: Mapping[str, ScoreChange]  # of `predict`, by category; an empty one is omitted

    def to_dict(self) -> dict[str, Any]:
        return {
            "curve": self.curve and {"metric": self.metric} | self.curve.to_dict(),
            "accuracy": {name: change.to_dict() for name, change in self.accuracy.items()},
        }


def translate_pairs(pairs: Iterable[Pair], metadata: ModelMetadata) -> dict[Pair, Pair]:
    """Map each pair to its spelling in `metadata`. Omit those with a word that it lacks."""
    translators = [*map(create_word_translator, (metadata.attributes, metadata.objects))]
    translations = {}
    for pair in pairs:
        if (attribute := translators[0](pair[0])) and (object_ := translators[1](pair[1])):
            translations[pair] = attribute, object_
    return translations


def compare_models(earlier: EmbeddedModel, updated: EmbeddedModel, split: Split) -> ModelComparison:
    """Compare two models on `split`, which has the updated spelling and no image of training."""
    metadata = updated.metadata
    pairs = sorted({*metadata.seen_pairs, *split.pairs})
    if metadata.settings.open_world:
        pairs = list(product(metadata.attributes, metadata.objects))
    translations = translate_pairs(pairs, earlier.metadata)
    seen_before, seen_now = set(earlier.metadata.seen_pairs), set(metadata.seen_pairs)

    def categorize_pair(pair: Pair) -> str:
        if pair not in translations:
            return NEW_WORD
        if (translations[pair] in seen_before) == (pair in seen_now):
            return UNCHANGED
        return NOW_SEEN if pair in seen_now else NOW_UNSEEN

    is_seeded = any(get_family(member.family).is_seeded for member in metadata.members)

    def add_caveat(change: ScoreChange) -> ScoreChange:
        if not (is_seeded and change.difference.interval):
            return change
        return replace(change, difference=replace(change.difference, caveat=ONE_SEED))

    categories = np.array([categorize_pair(label) for label in split.labels])
    masks = {ALL_IMAGES: np.ones(len(categories), bool)} | {
        name: categories == name for name in (UNCHANGED, NOW_SEEN, NOW_UNSEEN, NEW_WORD)
    }
    was_correct = _find_correct(earlier, [translations.get(label) for label in split.labels])
    is_correct = _find_correct(updated, split.labels)
    pair_ids = np.unique(np.array(split.labels), axis=0, return_inverse=True)[1]
    accuracy = {
        name: add_caveat(_compare_accuracies(was_correct[mask], is_correct[mask], pair_ids[mask]))
        for name, mask in masks.items()
        if mask.any()
    }
    shared = {pair: old for pair, old in translations.items() if categorize_pair(pair) == UNCHANGED}
    curve = _compare_curves(earlier, updated, split, shared)
    return ModelComparison(metadata.settings.metric, curve and add_caveat(curve), accuracy)


def _find_correct(model: EmbeddedModel, labels: Sequence[Pair | None]) -> Array:
    """Return whether each label is among the predictions. None is a pair that `model` lacks."""
    ensemble, metadata, embeddings = model
    rankings = predict_pairs(ensemble, metadata, embeddings, None, metadata.settings.top_k)
    return np.array(
        [
            label in [(metadata.attributes[a], metadata.objects[o]) for a, o in predictions]
            for label, predictions in zip(labels, rankings.pairs.tolist(), strict=True)
        ]
    )


def _compare_accuracies(was_correct: Array, is_correct: Array, pair_ids: Array) -> ScoreChange:
    """As for the curve, the independent samples are the pairs, and not the images."""
    pairs, pair_indices, counts = np.unique(pair_ids, return_inverse=True, return_counts=True)
    image_count = len(pair_ids)
    fractions = counts / image_count
    leverage_correction = np.sqrt(np.where(fractions < 1, 1 - fractions, 1))
    earlier, updated = (
        Influence(
            float(correct.mean()),
            pairs,
            np.ones(len(pairs), bool),
            fractions,
            np.bincount(pair_indices, correct - correct.mean()) / image_count / leverage_correction,
            np.full(len(pairs), 1 / image_count),
        )
        for correct in (was_correct, is_correct)
    )
    difference = estimate_difference([updated], [earlier], paired=False)
    return ScoreChange(image_count, earlier.score, updated.score, difference)


def _compare_curves(
    earlier: EmbeddedModel, updated: EmbeddedModel, split: Split, shared_pairs: Mapping[Pair, Pair]
) -> ScoreChange | None:
    """Rank only `shared_pairs`, which maps each unchanged pair to its earlier spelling."""
    mask = [label in shared_pairs for label in split.labels]
    split, seen_pairs = split.select_rows(mask), set(updated.metadata.seen_pairs)
    if len({label in seen_pairs for label in split.labels}) < 2:
        return None
    columns = {pair: index for index, pair in enumerate(shared_pairs)}
    is_seen = torch.tensor([pair in seen_pairs for pair in shared_pairs])
    targets = torch.tensor([columns[label] for label in split.labels])
    settings, outcomes = updated.metadata.settings, []
    for model, pairs in ((updated, shared_pairs.keys()), (earlier, shared_pairs.values())):
        candidates = Candidates(model.metadata.vocabulary.encode_pairs([*pairs]), is_seen, targets)
        embeddings = model.embeddings[torch.tensor(mask)]
        evaluation = evaluate_model(model.ensemble, embeddings, candidates, settings.top_k)
        outcomes.append(build_outcomes(evaluation, split.digests, split.labels))
    result = compare_outcomes(outcomes[:1], outcomes[1:], settings.metric)
    return ScoreChange(len(split.images), result.theirs, result.ours, result.difference)
