"""The stored analysis and calibration agree with the exported model's predictions."""

import base64
import io
from collections import Counter
from copy import copy
from dataclasses import replace

import pytest
import torch
from PIL import Image

import trident
from trident.inference.analysis import analyze_errors, measure_calibration
from trident.inference.calibration import compute_calibration_error
from trident.training.ensemble import Ensemble


@pytest.mark.parametrize("open_world", [False, True])
def test_analysis_counts_errors_of_exported_model(trident_model, open_world):
    [member], test = trident_model.model.members, trident_model.prepared.dataset.test
    scorer = copy(member.scorer)
    scorer.config = scorer.config.replace(open_world=open_world)
    model = Ensemble((replace(member, scorer=scorer),))
    analysis = analyze_errors(
        model, trident_model.prepared, trident_model.embeddings["test"], trident_model.metadata
    )
    candidates = {*trident_model.metadata.seen_pairs, *test.pairs}
    predictions = [
        next(
            f"{p.attribute} {p.object}"
            for p in pairs
            if open_world or (p.attribute, p.object) in candidates
        )
        for pairs in trident.Recognizer(trident_model.directory).predict(test.images, 9, open_world)
    ]
    targets = [" ".join(pair) for pair in test.labels]
    outcomes = Counter(zip(targets, predictions, strict=True))
    error_counts = sorted(
        (n for (target, prediction), n in outcomes.items() if target != prediction), reverse=True
    )

    assert error_counts
    assert [entry.images for entry in analysis.confusions] == error_counts[:10]
    assert all(outcomes[entry.truth, entry.answer] == entry.images for entry in analysis.confusions)
    accuracies = sorted(outcomes[target, target] / targets.count(target) for target in set(targets))
    assert [entry.right / entry.images for entry in analysis.worst_pairs] == [
        accuracy for accuracy in accuracies[:10] if accuracy < 1
    ]
    assert all(entry.right == (entry.answers[0] == entry.truth) for entry in analysis.image_to_text)
    for entry in analysis.image_to_text + analysis.worst_pairs:
        assert Image.open(io.BytesIO(base64.b64decode(entry.thumbnail))).format == "JPEG"
    hit_counts = [entry.truths.count(entry.query) for entry in analysis.text_to_image]
    assert hit_counts and hit_counts == sorted(hit_counts, reverse=True)


def test_reported_calibration_matches_predict(ensemble_model):
    test, arguments = (
        ensemble_model.prepared.dataset.test,
        (ensemble_model.prepared, ensemble_model.embeddings["test"], ensemble_model.metadata),
    )
    predictions = [
        best for [best] in trident.Recognizer(ensemble_model.directory).predict(test.images, 1)
    ]
    correct = [
        (p.attribute, p.object) == pair for p, pair in zip(predictions, test.labels, strict=True)
    ]
    error = compute_calibration_error(
        torch.tensor([p.probability for p in predictions]), torch.tensor(correct)
    )
    expected = {"error": error, "familiar": sum(p.familiar for p in predictions) / len(predictions)}
    assert measure_calibration(ensemble_model.model, *arguments) == pytest.approx(
        expected, abs=0.03
    )
    assert analyze_errors(ensemble_model.model, *arguments).seed is None
