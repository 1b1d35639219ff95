"""Error analysis and calibration of an exported model on its test split."""

import base64
import io
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from trident.data.images import read_image
from trident.evaluation.analysis_file import (
    Analysis,
    Confusion,
    ImageToText,
    PairScore,
    TextToImage,
)
from trident.evaluation.metrics import Candidates
from trident.families.registry import get_family
from trident.features.prepared import PreparedDataset
from trident.inference.calibration import (
    PairSet,
    build_label_candidates,
    compute_calibration_error,
    compute_similarity,
    load_unit_features,
    predict_pairs,
    rank_pairs,
)
from trident.inference.export import build_references
from trident.inference.metadata import ModelMetadata
from trident.inference.tagging import compute_precision_curves
from trident.records import ENSEMBLE
from trident.training.ensemble import Ensemble
from trident.training.scorer import evaluate_model, iter_score_chunks

TABLE_ROW_COUNT = 10
RESULTS_PER_EXAMPLE = 5  # predictions per image, and images per query
EXAMPLES_PER_CATEGORY = 3
THUMBNAIL_SIZE = 160


def analyze_errors(
    model: Ensemble, prepared: PreparedDataset, test_embeddings: Tensor, metadata: ModelMetadata
) -> Analysis:
    """Analyse the test split, among the evaluation protocol's candidates."""
    settings, split = model.config, prepared.dataset.test
    candidates = build_label_candidates(
        metadata.vocabulary, metadata.seen_pairs, split.pairs, settings.open_world, split.labels
    )
    evaluation = evaluate_model(model, test_embeddings, candidates, settings.top_k)
    rankings = rank_pairs(
        model,
        test_embeddings,
        PairSet(candidates.pairs, candidates.seen, torch.ones_like(candidates.seen)),
        metadata.get_calibration(settings.open_world),
        max(settings.top_k, RESULTS_PER_EXAMPLE),
    )

    def format_pairs(pair_ids: Tensor) -> list[str]:
        return [f"{metadata.attributes[a]} {metadata.objects[o]}" for a, o in pair_ids.tolist()]

    # Each of these lists has one entry per image.
    label_ids = candidates.pairs[candidates.targets]
    targets, predictions = format_pairs(label_ids), [*map(format_pairs, rankings.pairs)]
    is_seen = candidates.seen[candidates.targets].tolist()
    correct = rankings.match_labels(label_ids)[:, : settings.top_k].any(1).tolist()

    curves = compute_precision_curves(
        predict_pairs(model, metadata, test_embeddings, None, 1), label_ids
    )
    errors = [index for index in range(len(targets)) if not correct[index]]
    image_counts, error_counts = Counter(targets), Counter(targets[index] for index in errors)
    confusions = Counter((targets[index], predictions[index][0]) for index in errors)
    error_examples = {targets[index]: index for index in errors}
    worst_pairs = sorted(
        error_counts,
        key=lambda pair: (-error_counts[pair] / image_counts[pair], -image_counts[pair]),
    )
    return Analysis(
        seed=settings.seed
        if model.family != ENSEMBLE and get_family(model.family).is_seeded
        else None,
        images=len(targets),
        metrics=evaluation.metrics,
        seen_curve=evaluation.curve.seen,
        unseen_curve=evaluation.curve.unseen,
        worst_pairs=[
            PairScore(
                pair,
                is_seen[error_examples[pair]],
                image_counts[pair],
                image_counts[pair] - error_counts[pair],
                encode_thumbnail(split.images[error_examples[pair]]),
                predictions[error_examples[pair]][0],
            )
            for pair in worst_pairs[:TABLE_ROW_COUNT]
        ],
        confusions=[
            Confusion(target, prediction, count, image_counts[target])
            for (target, prediction), count in confusions.most_common(TABLE_ROW_COUNT)
        ],
        image_to_text=[
            ImageToText(
                encode_thumbnail(split.images[index]),
                targets[index],
                is_seen[index],
                correct[index],
                predictions[index][:RESULTS_PER_EXAMPLE],
            )
            for index in _sample_examples(correct, is_seen)
        ],
        text_to_image=[
            TextToImage(
                format_pairs(candidates.pairs[[query]])[0],
                [encode_thumbnail(split.images[index]) for index in indices],
                [targets[index] for index in indices],
            )
            for query, indices in _select_retrieval_examples(model, test_embeddings, candidates)
        ],
        precision_curves={word_type: curve._asdict() for word_type, curve in curves.items()},
    )


def measure_calibration(
    model: Ensemble, prepared: PreparedDataset, test_embeddings: Tensor, metadata: ModelMetadata
) -> dict[str, float]:
    """Return the default prediction's calibration error and in-distribution rate on test.

    The result is empty for a model of release 0.1, which has neither.
    """
    split = prepared.dataset.test
    rankings = predict_pairs(model, metadata, test_embeddings, None, 1)
    if rankings.probabilities is None or not metadata.familiarity:
        return {}
    correct = rankings.match_labels(metadata.vocabulary.encode_pairs(split.labels))
    feature, threshold, references = build_references(model, prepared)
    vectors = load_unit_features(prepared, split, model.members[0].backbone, feature)
    return {
        "error": compute_calibration_error(rankings.probabilities[:, 0], correct[:, 0]),
        "familiar": (compute_similarity(vectors, references) >= threshold).double().mean().item(),
    }


def _sample_examples(correct: Sequence[bool], is_seen: Sequence[bool]) -> list[int]:
    """Return random image indices: successes and then failures, of unseen and of seen pairs."""
    generator, indices = random.Random(0), []
    categories = list(zip(correct, is_seen, strict=True))
    for category in ((True, False), (True, True), (False, False), (False, True)):
        population = [index for index, value in enumerate(categories) if value == category]
        indices += generator.sample(population, min(EXAMPLES_PER_CATEGORY, len(population)))
    return indices


def _select_retrieval_examples(
    model: Ensemble, embeddings: Tensor, candidates: Candidates
) -> list[tuple[int, list[int]]]:
    """Return the unseen pairs with the best and the worst precision, with their top images."""
    targets = candidates.targets.tolist()
    image_counts = Counter(targets)
    unseen = [pair for pair in sorted(image_counts) if not candidates.seen[pair]]
    # A pair with too few images has low precision whatever the model does.
    queries = [pair for pair in unseen if image_counts[pair] >= RESULTS_PER_EXAMPLE] or unseen
    scores = torch.cat(list(iter_score_chunks(model, embeddings, candidates.pairs[queries])))
    top_images = scores.topk(min(RESULTS_PER_EXAMPLE, len(embeddings)), dim=0).indices.T.tolist()
    results = sorted(
        zip(queries, top_images, strict=True),
        key=lambda result: -sum(targets[index] == result[0] for index in result[1]),
    )
    count = EXAMPLES_PER_CATEGORY
    return results[:count] + results[count:][-count:]


def encode_thumbnail(path: Path) -> str:
    image, buffer = read_image(path, min_side=THUMBNAIL_SIZE), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
