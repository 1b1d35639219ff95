"""From scores to predictions: the bias, the prior, the temperature and the in-distribution test.

A pair is *listed* if any split of the training dataset has it, and *seen* if the training split
does. Everything here is fitted on the validation split.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trident.data.dataset import Pair, Split
from trident.evaluation.metrics import Candidates, reduce_scores
from trident.evaluation.outcomes import maximize_harmonic_mean
from trident.features.batches import iter_batches
from trident.features.prepared import PreparedDataset
from trident.features.training_data import SplitFeatures, Vocabulary
from trident.inference.metadata import Calibration, ModelMetadata
from trident.training.scorer import PairScorer, build_candidates, iter_score_chunks

MAX_RELATIVE_LOSS = 0.03  # of the listed pairs' harmonic mean, from ranking unlisted pairs too
REFERENCE_SAMPLE_SIZE = 1024
MAX_FALSE_ALARM_RATE = 0.02  # the fraction of validation images that may be out of distribution

_TEMPERATURE_FIT_PAIR_COUNT = 1000  # per image; lower-ranked pairs have negligible probability
_BISECTION_STEPS = 30
_CALIBRATION_BIN_COUNT = 10


class PairSet(NamedTuple):
    """The pairs that a prediction chooses among."""

    pairs: Tensor  # (pairs, 2): attribute id, object id
    seen: Tensor  # (pairs,)
    listed: Tensor  # (pairs,)


class Rankings(NamedTuple):
    """Each image's best pairs, in descending order. CPU tensors of shape (images, ranks, ...)."""

    pairs: Tensor  # the last dimension is attribute id, object id
    seen: Tensor
    scores: Tensor  # including the bias and the penalty
    probabilities: Tensor | None
    word_probabilities: Tensor | None  # (images, 2): of the best pair's attribute and its object

    def match_labels(self, labels: Tensor) -> Tensor:
        """Return whether each ranked pair equals its image's row of `labels`: (images, ranks)."""
        return (self.pairs == labels[:, None]).all(2)


def build_label_candidates(
    vocabulary: Vocabulary,
    seen_pairs: Sequence[Pair],
    other_pairs: Sequence[Pair],
    open_world: bool,
    labels: Sequence[Pair] = (),
) -> Candidates:
    """Return the evaluation protocol's candidates for images with these `labels`.

    They are `seen_pairs`, `other_pairs` and `labels`, or all pairs if `open_world`.
    """
    split = SplitFeatures({}, vocabulary.encode_pairs(labels), vocabulary.encode_pairs(other_pairs))
    return build_candidates(vocabulary, vocabulary.encode_pairs(seen_pairs), split, open_world)


def build_pair_set(
    vocabulary: Vocabulary,
    seen_pairs: Sequence[Pair],
    unseen_pairs: Sequence[Pair],
    open_world: bool | None,
) -> PairSet:
    """Return the listed pairs if `open_world` is False, and otherwise all pairs."""
    seen, listed = (
        build_label_candidates(vocabulary, pairs, unseen_pairs, open_world is not False)
        for pairs in (seen_pairs, [*seen_pairs, *unseen_pairs])
    )
    return PairSet(seen.pairs, seen.seen, listed.seen)


def predict_pairs(
    model: PairScorer,
    metadata: ModelMetadata,
    embeddings: Tensor,
    open_world: bool | None,
    top_k: int,
    *,
    with_words: bool = True,
) -> Rankings:
    """Rank pairs as an exported model does. Prediction and its evaluation both call this."""
    pair_set = build_pair_set(
        metadata.vocabulary, metadata.seen_pairs, metadata.unseen_pairs, open_world
    )
    calibration = metadata.get_calibration(open_world)
    return rank_pairs(model, embeddings, pair_set, calibration, top_k, with_words=with_words)


def compute_offsets(pair_set: PairSet, calibration: Calibration) -> Tensor:
    """Return the value that `calibration` adds to each pair's score."""
    return calibration.bias * ~pair_set.seen - calibration.unlisted_penalty * ~pair_set.listed


def rank_pairs(
    model: PairScorer,
    embeddings: Tensor,
    pair_set: PairSet,
    calibration: Calibration,
    top_k: int,
    *,
    with_words: bool = True,
) -> Rankings:
    """`with_words=False` omits `word_probabilities`, which take two more passes over all pairs."""
    offsets = compute_offsets(pair_set, calibration)
    shape = len(embeddings), min(top_k, len(offsets))
    columns = torch.empty(shape, dtype=torch.int64)
    scores, probabilities, end = torch.empty(shape), torch.empty(shape), 0
    word_probabilities = torch.empty(len(embeddings), 2)
    for chunk in iter_score_chunks(model, embeddings, pair_set.pairs):
        rows, chunk = slice(end, end := end + len(chunk)), chunk + offsets.to(chunk)
        top = chunk.topk(shape[1])
        scores[rows], columns[rows] = top.values.cpu(), top.indices.cpu()
        if temperature := calibration.temperature:
            gaps = chunk.sub_(top.values[:, :1])
            probabilities[rows] = (gaps / temperature).softmax(1).gather(1, top.indices).cpu()
            for index in range(2) if with_words else ():
                word_ids = pair_set.pairs[:, index].to(gaps.device).contiguous()
                word_probabilities[rows, index] = _sum_probabilities(
                    gaps,
                    word_ids == word_ids[top.indices[:, :1]],
                    calibration.get_word_temperatures()[index],
                ).cpu()
    return Rankings(
        pair_set.pairs[columns],
        pair_set.seen[columns],
        scores,
        probabilities if calibration.temperature else None,
        word_probabilities if calibration.temperature and with_words else None,
    )


def _sum_probabilities(scores: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """Return each image's total probability of the pairs in `mask`."""
    return (scores / temperature).softmax(1).mul_(mask).sum(1).clamp_max(1)


def fit_prior(
    model: PairScorer, embeddings: Tensor, labels: Tensor, all_pairs: PairSet
) -> Calibration:
    """Return the smallest penalty on unlisted pairs that protects listed ones, and its bias.

    Validation has no image of an unlisted pair, but it measures what ranking those pairs costs.
    At penalty 0, its unseen pairs are treated exactly like unlisted ones, so the bias suits both.
    The penalty is raised only until the top-1 harmonic mean, at its best bias, is within
    `MAX_RELATIVE_LOSS` of the closed world's.
    """
    pairs, is_seen, is_listed = all_pairs
    targets = labels[:, 0] * (pairs[-1, 1] + 1) + labels[:, 1]
    groups = is_seen, is_listed & ~is_seen, ~is_listed
    target_scores, *top_two = reduce_scores(
        iter_score_chunks(model, embeddings, pairs), targets, groups, 2
    )
    # In each group, how far the best pair other than the target trails the target.
    seen_margins, unseen_margins, unlisted_margins = (
        target_scores[:, 0].double() - scores.where(columns != targets[:, None], -math.inf).amax(1)
        for scores, columns in zip(top_two[::2], top_two[1::2], strict=True)
    )
    seen_images = is_seen[targets]

    def fit_bias(penalty: float) -> tuple[float, float]:
        margins = unseen_margins.minimum(unlisted_margins + penalty)
        return maximize_harmonic_mean(
            margins.where(seen_margins > 0, -math.inf)[seen_images].numpy(),
            (-seen_margins).where(margins > 0, math.inf)[~seen_images].numpy(),
        )

    # At this penalty, every unlisted pair trails both the target and the best listed unseen pair.
    excess = unseen_margins.nan_to_num(posinf=0).clamp_min(0) - unlisted_margins
    low, high = 0.0, 2 * excess.max().clamp_min(0).item()
    closed_world_mean = fit_bias(high)[1]
    # The lower bound keeps a single image of a small split from deciding the penalty.
    required_mean = closed_world_mean - max(MAX_RELATIVE_LOSS * closed_world_mean, 2 / len(labels))
    if fit_bias(0)[1] >= required_mean:
        return Calibration(fit_bias(0)[0])
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if fit_bias(middle)[1] >= required_mean else (middle, high)
    return Calibration(fit_bias(high)[0], unlisted_penalty=high)


def fit_temperature(
    model: PairScorer,
    embeddings: Tensor,
    labels: Tensor,
    pair_set: PairSet,
    calibration: Calibration,
) -> Calibration:
    """Return `calibration` with the temperatures at which mean top-1 confidence equals accuracy.

    The pair, its attribute and its object each have their own temperature.
    """
    rankings = rank_pairs(model, embeddings, pair_set, calibration, _TEMPERATURE_FIT_PAIR_COUNT)
    gaps = rankings.scores - rankings.scores[:, :1]
    scale = -gaps.mean().item() or 1.0
    has_best_word, is_word_correct = (
        rankings.pairs == rankings.pairs[:, :1],
        rankings.pairs[:, 0] == labels,
    )

    def bisect_temperature(mask: Tensor, correct: Tensor) -> float:
        # Laplace smoothing, so that a small split cannot yield certainty.
        accuracy = (correct.sum() + 1) / (len(labels) + 2)
        low, high = 1e-6 * scale, 1e3 * scale
        for _ in range(_BISECTION_STEPS):
            middle = (low * high) ** 0.5
            is_overconfident = _sum_probabilities(gaps, mask, middle).mean() > accuracy
            low, high = (middle, high) if is_overconfident else (low, middle)
        return high

    return replace(
        calibration,
        temperature=bisect_temperature(has_best_word.all(2), is_word_correct.all(1)),
        word_temperatures=[*map(bisect_temperature, has_best_word.unbind(2), is_word_correct.T)],
    )


def compute_calibration_error(confidences: Tensor, correct: Tensor) -> float:
    """Return the expected calibration error of top-1 `confidences`, over bins of equal width."""
    bins = (confidences * _CALIBRATION_BIN_COUNT).long().clamp_max(_CALIBRATION_BIN_COUNT - 1)
    gaps = torch.zeros(_CALIBRATION_BIN_COUNT).index_add_(0, bins, confidences - correct.float())
    return gaps.abs().sum().item() / len(correct)


# The in-distribution test compares frozen backbone features with those of training images. Scores
# cannot serve: a trained model ignores whatever does not distinguish its pairs.


def normalize_feature(feature: Tensor) -> Tensor:
    """Return unit vectors of shape (images, dim) on the CPU. Patches are averaged."""
    vectors = feature.float().mean(1) if feature.ndim == 3 else feature.float()
    return functional.normalize(vectors, dim=1).cpu()


def load_unit_features(
    prepared: PreparedDataset, split: Split, backbone: str, feature: str
) -> Tensor:
    """Return `normalize_feature` of the cached `feature` of each image of `split`."""
    features = prepared.get_split_features(split, backbone, [feature])
    batches = iter_batches(features, [feature], torch.device("cpu"))
    return torch.cat([normalize_feature(batch[feature]) for batch in batches])


def compute_similarity(vectors: Tensor, references: Tensor) -> Tensor:
    """Return the cosine similarity of each unit vector to its nearest row of `references`."""
    references = references.float()
    chunks = [vectors] if torch.compiler.is_exporting() else vectors.split(4096)
    return torch.cat([(rows @ references.T).amax(1) for rows in chunks])


def fit_references(train_vectors: Tensor, val_vectors: Tensor) -> tuple[Tensor, float]:
    """Return a sample of `train_vectors`, and the similarity threshold that validation sets."""
    # Images are sorted by digest, so a strided sample is a random one.
    references = train_vectors[:: math.ceil(len(train_vectors) / REFERENCE_SAMPLE_SIZE)].half()
    similarities = compute_similarity(val_vectors, references).sort().values
    # The offset keeps rounding from rejecting the image that set the threshold.
    return references, similarities[int(MAX_FALSE_ALARM_RATE * len(similarities))].item() - 1e-4


def extend_references(references: Tensor, train_vectors: Tensor, threshold: float) -> Tensor:
    """Append training vectors to `references` until every training image is in distribution."""
    required = threshold + 0.1 * (1 - threshold)  # with a margin for rounding in another batch
    for rows in train_vectors.split(256):
        uncovered = rows[compute_similarity(rows, references) < required]
        references = torch.cat([references, uncovered.half()])
    return references
