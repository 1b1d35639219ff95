"""Word probabilities, thresholds for a precision, and `trident predict --csv`."""

import csv
import json
import os
import re
import shutil
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import trident
from tests.inference.conftest import write_finished_sweep
from trident.device import force_cpu_float32
from trident.inference.calibration import Rankings, predict_pairs
from trident.inference.metadata import Calibration
from trident.inference.tagger import Tagger
from trident.inference.tagging import (
    compute_precision_curves,
    fit_precision_bounds,
    select_thresholds,
)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def copy_model(exported, directory, **changes):
    """Copy the model into `directory`, with `changes` to its model.json."""
    path = shutil.copytree(exported.directory, directory / "model") / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path.parent


def make_rankings(probabilities, correct):
    """Return rankings whose words are correct where `correct`, for labels that are all 0."""
    pairs = (~torch.as_tensor(correct)).long()[:, None, None].expand(-1, 1, 2)
    word_probabilities = torch.as_tensor(probabilities)[:, None].expand(-1, 2)
    return Rankings(pairs, None, None, None, word_probabilities)


def test_word_probability_sums_the_pairs_with_that_word(gaussian_model):
    calibration = Calibration(bias=0.5, temperature=50)  # one temperature for pairs and words
    metadata = replace(gaussian_model.metadata, default_world=calibration)
    rankings = predict_pairs(
        gaussian_model.model, metadata, gaussian_model.embeddings["test"], None, 100
    )
    has_best_word = rankings.pairs == rankings.pairs[:, :1]
    expected = (rankings.probabilities[..., None] * has_best_word).sum(1)
    torch.testing.assert_close(rankings.word_probabilities, expected)


def test_mean_word_probability_on_validation_is_its_accuracy(trident_model):
    metadata, split = trident_model.metadata, trident_model.prepared.dataset.val
    rankings = predict_pairs(
        trident_model.model, metadata, trident_model.embeddings["val"], None, 1
    )
    correct = rankings.pairs[:, 0] == metadata.vocabulary.encode_pairs(split.labels)
    smoothed_accuracies = (correct.sum(0) + 1) / (len(correct) + 2)
    torch.testing.assert_close(
        rankings.word_probabilities.mean(0), smoothed_accuracies, atol=1e-3, rtol=0
    )


def test_precision_curve_keeps_tied_images_together():
    rankings = make_rankings([0.75, 1.0, 0.75, 0.25], [True, True, False, False])
    curves = compute_precision_curves(rankings, torch.zeros(4, 2))
    assert list(curves) == ["attribute", "object"]
    assert curves["object"].thresholds == [1.0, 0.75, 0.25]
    assert curves["object"].coverages == [0.25, 0.75, 1.0]
    assert curves["object"].precisions == pytest.approx([1, 2 / 3, 0.5])


def test_bounds_hold_at_once_when_errors_concentrate_in_pairs():
    """Each pair has its own accuracy, with a mean of 0.9 at every threshold."""
    rng, failure_count, trial_count = np.random.default_rng(0), 0, 200
    labels = torch.arange(20).repeat_interleave(40)[:, None].expand(-1, 2)
    for _ in range(trial_count):
        correct = rng.random(800) < rng.beta(4.5, 0.5, 20).repeat(40)
        rankings = make_rankings(rng.random(800), correct)
        rankings = rankings._replace(pairs=rankings.pairs + labels[:, None])
        bounds = fit_precision_bounds(rankings, labels, torch.ones(800, dtype=torch.bool))
        best_bound = max(row["precision"] for row in bounds["object"])
        assert best_bound > 0.5
        failure_count += best_bound > 0.9
    assert failure_count <= 0.05 * trial_count


@pytest.mark.parametrize(("pair_count", "expected"), [(200, 0.005 ** (1 / 200)), (1, 0)])
def test_bound_without_errors_is_exact_binomial_for_independent_images(pair_count, expected):
    labels = (torch.arange(250) % pair_count)[:, None].expand(-1, 2)
    rankings = Rankings(labels[:, None], None, None, None, torch.ones(250, 2))
    [row] = fit_precision_bounds(rankings, labels, torch.arange(250) < 200)["attribute"]
    assert row == pytest.approx({"threshold": 1, "precision": expected, "coverage": 0.8})


def test_select_thresholds_takes_the_lowest_supported(gaussian_model):
    rows = [{"threshold": t, "precision": p} for t, p in [(0.9, 0.8), (0.7, 0.96), (0.5, 0.95)]]
    calibration = Calibration(0, precision_bounds={"attribute": rows, "object": rows[:1]})
    metadata = replace(gaussian_model.metadata, default_world=calibration)
    assert select_thresholds(metadata, 0.95) == {"attribute": 0.5, "object": None}


@force_cpu_float32()  # In bfloat16, another batch may round a near tie differently.
def test_csv_has_the_best_pair_of_each_readable_image(run_json, ensemble_model, tmp_path):
    directory = shutil.copytree(ensemble_model.photos / "images", tmp_path / "photos")
    (directory / "test-001.png").write_text("not an image")
    predictions = run_json("predict", ensemble_model.directory, directory)["predictions"]
    summary = run_json("predict", ensemble_model.directory, directory, "--csv", tmp_path / "t.csv")
    rows = read_rows(tmp_path / "t.csv")
    assert summary["skipped"] == [str(directory / "test-001.png")]
    assert summary["images"] == summary["words"]["object"]["tagged"] == len(rows)
    assert "test-001.png" in run_json.stderr and "100%" in run_json.stderr
    for row, prediction in zip(rows, predictions, strict=True):
        best = prediction["pairs"][0]
        assert row["image"] == prediction["image"]
        assert row["familiar"] == str(prediction["familiar"])
        assert (row["attribute"], row["object"]) == (best["attribute"], best["object"])
        assert 0 < float(row["attribute_probability"]) <= 1


def test_precision_empties_uncertain_and_out_of_distribution_words(
    gaussian_model, tmp_path, capsys
):
    images = [*gaussian_model.prepared.dataset.test.images]
    images.append(np.full((24, 32, 3), (255, 0, 255), "u1"))
    tags = trident.Recognizer(gaussian_model.directory).tag(images)
    assert not tags[-1].familiar and all(tag.attribute and tag.object for tag in tags)
    median = statistics.median(tag.attribute_probability for tag in tags)
    bounds = {
        "attribute": [
            {"threshold": median, "precision": 0.96},
            {"threshold": 0, "precision": 0.91},
        ],
        "object": [{"threshold": 0.5, "precision": 0.8769}],
    }
    calibration = asdict(gaussian_model.metadata.default_world) | {"precision_bounds": bounds}
    recognizer = trident.Recognizer(copy_model(gaussian_model, tmp_path, default_world=calibration))
    for precision, threshold in [(0.95, median), (0.9, 0)]:
        assert recognizer.tag(images, precision) == [
            replace(tag, object=None)
            if tag.familiar and tag.attribute_probability >= threshold
            else replace(tag, attribute=None, object=None)
            for tag in tags
        ]
        assert re.search(f"object precision of {precision}.* is 0.876", capsys.readouterr().err)


def test_stored_coverage_is_that_of_tagging_validation(gaussian_model, tmp_path):
    recognizer = trident.Recognizer(gaussian_model.directory)
    last_row = recognizer.card.default_world.precision_bounds["object"][-1]
    images = gaussian_model.prepared.dataset.val.images
    summary = recognizer.write_tags(images, tmp_path / "tags.csv", last_row["precision"])
    assert summary["words"]["object"]["threshold"] == last_row["threshold"]
    expected_count = last_row["coverage"] * len(images)
    assert summary["words"]["object"]["tagged"] == pytest.approx(expected_count, abs=2)


def test_csv_cells_are_never_formulas(gaussian_model, tmp_path, monkeypatch):
    model = gaussian_model.metadata
    renamed = {
        key: [f"={word}" for word in getattr(model, key)] for key in ("attributes", "objects")
    } | {
        key: [[f"={word}" for word in pair] for pair in getattr(model, key)]
        for key in ("seen_pairs", "unseen_pairs")
    }
    recognizer = trident.Recognizer(copy_model(gaussian_model, tmp_path, **renamed))
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", " @a.png", 'a;=b,"é\n.png', os.fsdecode(b"latin-\xe9.png")]
    for name in names:
        shutil.copy(gaussian_model.prepared.dataset.test.images[0], name)
    recognizer.write_tags(names, "tags.csv")
    rows = read_rows(Path("tags.csv"))
    expected = ["./=1+1.png", "./ @a.png", names[2], r"latin-\udce9.png"]
    assert [row["image"] for row in rows] == expected
    assert rows[0]["attribute"].startswith("'=") and rows[0]["object"].startswith("'=")


def test_csv_survives_an_interrupt_and_keeps_edits(gaussian_model, tmp_path, monkeypatch):
    recognizer, path = trident.Recognizer(gaussian_model.directory), tmp_path / "tags.csv"
    images = gaussian_model.prepared.dataset.test.images
    recognizer.write_tags(images[:2], path)
    recognizer.write_tags(images[0], path)
    content = path.read_bytes()
    assert len(read_rows(path)) == 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tagger, "build_tags", Mock(side_effect=KeyboardInterrupt))
        recognizer.write_tags(images, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
    path.write_bytes(edited := content + b"photo.png,red,rows\n")
    with pytest.raises(trident.InputError, match="not an unedited output"):
        recognizer.write_tags(images, path)
    assert path.read_bytes() == edited


def test_invalid_arguments_write_nothing(run_rejected, gaussian_model, tmp_path):
    model, images = gaussian_model.directory, gaussian_model.photos / "images"
    (empty := tmp_path / "empty").mkdir()
    (broken := tmp_path / "broken.png").write_text("not an image")
    output = "--csv", tmp_path / "tags.csv"
    for arguments, cause in [
        ([images, "--precision", 0.9], "Pass --csv"),
        *(([images, *output, "--precision", p], "between 0 and 1") for p in (0, 1, 95, "nan")),
        ([images, "--csv", empty], "not a regular file"),
        ([images, "--csv", broken], "not an unedited output"),
        ([images, "--csv", broken / "tags.csv"], "not a writable directory"),
        ([images, empty, *output], "contains no images"),
        ([images, "absent", *output], "absent: No such file"),
        ([images, broken, *output], "broken.png"),
        ([tmp_path, *output], "None of these images can be read"),
    ]:
        assert cause in run_rejected("predict", model, *arguments)
    assert sorted(tmp_path.iterdir()) == [broken, empty]


def test_refit_tags_but_supports_no_precision(run_json, run_rejected, gaussian_model, tmp_path):
    refit = run_json("refit", write_finished_sweep(gaussian_model, tmp_path / "sweep"))["model"]
    command = "predict", refit, gaussian_model.photos, "--csv", tmp_path / "tags.csv"
    assert "Pass the model of its sweep" in run_rejected(*command, "--precision", 0.9)
    assert run_json(*command)["words"]["object"]["max_precision"] is None
