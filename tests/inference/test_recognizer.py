"""`Recognizer.predict` and `trident predict`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import trident
from tests.features.photos import UNLISTED
from trident.errors import InputError
from trident.inference.calibration import build_label_candidates
from trident.training.scorer import evaluate_model

BFLOAT16_TOLERANCE = 0.02  # Matrix products may round differently in another batch.


@pytest.fixture(scope="module")
def recognizer(trident_model):
    return trident.Recognizer(trident_model.directory)


@pytest.mark.parametrize("open_world", [None, False, True])
def test_predict_scores_are_model_scores_with_calibrated_offsets(
    open_world, any_model, tmp_path, monkeypatch
):
    dataset, metadata = any_model.prepared.dataset, any_model.metadata
    calibration, ranks_all = metadata.get_calibration(open_world), open_world is not False
    if open_world is not None:
        val_candidates = build_label_candidates(
            metadata.vocabulary,
            dataset.train.pairs,
            dataset.val.pairs,
            open_world,
            dataset.val.labels,
        )
        assert (
            calibration.bias
            == evaluate_model(
                any_model.model, any_model.embeddings["val"], val_candidates, 1
            ).best_bias
        )
    candidates = build_label_candidates(
        metadata.vocabulary, dataset.train.pairs, dataset.test.pairs, ranks_all
    )
    scores = any_model.model.score_pairs(
        any_model.embeddings["test"], candidates.pairs.to(any_model.embeddings["test"].device)
    )
    names = [(metadata.attributes[a], metadata.objects[o]) for a, o in candidates.pairs]
    is_unlisted = torch.tensor([name == UNLISTED for name in names])
    expected = scores.cpu() + calibration.bias * ~candidates.seen
    expected -= calibration.unlisted_penalty * is_unlisted

    monkeypatch.setenv("TRIDENT_HOME", str(tmp_path))
    predictions = trident.Recognizer(any_model.directory).predict(
        dataset.test.images, 100, open_world
    )
    by_pair = [{(p.attribute, p.object): p for p in pairs} for pairs in predictions]
    actual = torch.tensor([[pairs[name].score for name in names] for pairs in by_pair])
    torch.testing.assert_close(actual, expected, atol=BFLOAT16_TOLERANCE, rtol=BFLOAT16_TOLERANCE)
    assert [by_pair[0][name].seen for name in names] == candidates.seen.tolist()
    assert (UNLISTED in by_pair[0]) == ranks_all
    assert len(by_pair[0]) == 8 + ranks_all
    for pairs in predictions:
        assert pairs == sorted(pairs, key=lambda p: (-p.probability, -p.score))
        assert sum(p.probability for p in pairs) == pytest.approx(1, abs=1e-5)


def test_predict_accepts_every_input_type(recognizer, trident_model):
    path = trident_model.prepared.dataset.test.images[3]
    [expected], pixels = recognizer.predict(path, 2), np.asarray(Image.open(path))
    inputs = [str(path), path.read_bytes(), Image.open(path).convert("RGBA"), pixels, pixels / 255]
    for image in [*inputs, torch.tensor(pixels), pixels[None], np.array([str(path)])]:
        assert recognizer.predict(image, 2) == [expected]
    for best, *_ in recognizer.predict(inputs * 7):
        assert best.score == pytest.approx(expected[0].score, abs=BFLOAT16_TOLERANCE)
    assert recognizer.predict(pixels[..., 0]) == recognizer.predict(pixels[..., :1])
    assert recognizer.predict([]) == []


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"photo.jpg", "corrupt"),
        (np.zeros((3, 9, 9), "u1"), "height × width × RGB"),
        (np.full((9, 9, 3), 200.0), "floats from 0 to 1"),
        (np.full((9, 9, 3), np.nan), "floats from 0 to 1"),
        (np.zeros((0, 9, 3), "u1"), "height × width"),
        (7, "has type int"),
        (None, "has type NoneType"),
    ],
)
def test_predict_rejects_invalid_input(image, cause, recognizer):
    with pytest.raises(InputError, match=f"image at index 0.*{cause}"):
        recognizer.predict(image)


def test_out_of_distribution_image_is_unfamiliar(ensemble_model):
    recognizer = trident.Recognizer(ensemble_model.directory)
    assert all(
        best.familiar
        for [best] in recognizer.predict(ensemble_model.prepared.dataset.val.images, 1)
    )
    solid_colours = [
        np.full((24, 32, 3), colour, "u1") for colour in [(255, 0, 255), (255, 10, 250)]
    ]
    assert [best.familiar for [best] in recognizer.predict(solid_colours, 1)] == [False, False]


def test_predict_command_accepts_sweep_files_and_directories(run_json, trident_model, tmp_path):
    valid_paths = [
        shutil.copy(image, tmp_path) for image in trident_model.prepared.dataset.test.images[:2]
    ]
    (tmp_path / "broken.png").write_text("not an image")
    result = run_json(
        "predict", trident_model.directory.parent, valid_paths[1], tmp_path, "--top-k", 2
    )
    assert [entry["image"] for entry in result["predictions"]] == [
        valid_paths[1],
        *sorted(valid_paths),
    ]
    assert result["skipped"] == [str(tmp_path / "broken.png")] and "broken.png" in run_json.stderr
    fields = {"attribute", "object", "score", "seen", "probability", "familiar"}
    assert [set(pair) for pair in result["predictions"][0]["pairs"]] == [fields] * 2


def test_local_backbone_may_move_but_not_change(run_json, run_rejected, ensemble_model, tmp_path):
    image, (dino, clip) = (
        ensemble_model.photos / "images/train-000.png",
        ensemble_model.prepared.backbones,
    )
    command = ["predict", ensemble_model.directory, image]
    expected, copy = run_json(*command), shutil.copytree(dino, tmp_path / "dino")
    try:
        moved = shutil.move(clip, tmp_path / "clip")
        assert f"{clip} does not contain" in run_rejected(*command, "--backbone", copy)
        assert run_json(*command, "--backbone", moved) == expected
        assert run_json(*command, "--backbone", moved, "--backbone", copy) == expected
    finally:
        shutil.move(moved, clip)
    (copy / "model.safetensors").write_bytes(b"other weights")
    assert f"{copy} does not contain the backbone" in run_rejected(*command, "--backbone", copy)


def test_invalid_arguments_exit_with_cause(run_rejected, trident_model, tmp_path):
    model, images = trident_model.directory, trident_model.photos / "images"
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.png").write_text("not an image")
    for arguments, cause in [
        (["predict", tmp_path, images], "not an exported model"),
        (["predict", model, "absent.png", "gone.png"], "absent.png, gone.png"),
        (["predict", model, images, tmp_path / "broken.png"], "broken.png"),
        (["predict", model, tmp_path], "None of these images can be read"),
        (["predict", model, images, "--top-k", 0], "at least 1"),
        (["retrieve", model, "gren rows", images], "Did you mean 'green'?"),
        (["retrieve", model, "red rows", tmp_path / "empty"], "contains no images"),
        (["retrieve", model, "red rows", tmp_path], "no readable image"),
        (["evaluate", model, "--top-k", 0], "top_k must be from 1"),
        (["evaluate", model, "--save-scores", tmp_path], "is a directory"),
        (["compare", model, tmp_path / "absent"], "does not exist"),
        (["refit", model], "not a sweep"),
    ]:
        assert cause in run_rejected(*arguments)


def test_predict_names_every_unreadable_image(recognizer, tmp_path):
    for name in ("a.heic", "b.jpg"):
        (tmp_path / name).write_text("not an image")
    with pytest.raises(InputError, match=r"a\.heic.*corrupt.*\n.*b\.jpg.*corrupt"):
        recognizer.predict([tmp_path / "a.heic", tmp_path / "b.jpg"])
