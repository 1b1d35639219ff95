"""`trident retrieve`."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import trident
from trident.backbones.towers import ImageEncoder
from trident.inference.retrieval import parse_phrase

BFLOAT16_TOLERANCE = 0.02


@pytest.fixture
def images_on_disk(trident_model, tmp_path):
    return [Path(shutil.copy(i, tmp_path)) for i in trident_model.prepared.dataset.test.images]


def test_pair_query_ranks_by_pair_score(run_json, any_model, images_on_disk, tmp_path):
    matches = run_json("retrieve", any_model.directory, "Dark Blue rows", tmp_path, "--top-k", 99)[
        "matches"
    ]
    scores = [
        next(p.score for p in pairs if (p.attribute, p.object) == ("dark_blue", "rows"))
        for pairs in trident.Recognizer(any_model.directory).predict(images_on_disk, 100)
    ]
    assert {Path(m["image"]): m["score"] for m in matches} == pytest.approx(
        dict(zip(images_on_disk, scores, strict=True)),
        abs=BFLOAT16_TOLERANCE,
        rel=BFLOAT16_TOLERANCE,
    )
    assert matches == sorted(matches, key=lambda match: (not match["familiar"], -match["score"]))


def test_single_word_query_finds_its_images(trident_model, images_on_disk, tmp_path):
    labels = dict(zip(images_on_disk, trident_model.prepared.dataset.test.labels, strict=True))
    matches = trident.Recognizer(trident_model.directory).retrieve("red", tmp_path, 3)
    assert [labels[match.image][0] for match in matches] == ["red"] * 3


def test_only_new_and_modified_files_are_encoded(
    trident_model, images_on_disk, tmp_path, monkeypatch, capsys
):
    def retrieve_scores():
        matches = trident.Recognizer(trident_model.directory).retrieve("red rows", tmp_path)
        return {match.image: match.score for match in matches}

    first, encoded, batches = retrieve_scores(), [], ImageEncoder.encode_images
    monkeypatch.setattr(
        ImageEncoder, "encode_images", lambda e, i, *a: encoded.extend(i) or batches(e, i, *a)
    )
    best, worst = max(first, key=first.get), min(first, key=first.get)
    deleted = next(image for image in images_on_disk if image not in (best, worst))
    deleted.unlink()
    worst.write_bytes(best.read_bytes())
    new = Path(shutil.copy(best, tmp_path / "new.png"))
    (tmp_path / "truncated.png").write_bytes(best.read_bytes()[:300])
    (tmp_path / "link.png").symlink_to("nowhere")

    expected = {i: s for i, s in first.items() if i != deleted} | {
        worst: first[best],
        new: first[best],
    }
    assert retrieve_scores() == pytest.approx(expected, abs=BFLOAT16_TOLERANCE)
    assert retrieve_scores() == pytest.approx(expected, abs=BFLOAT16_TOLERANCE)
    assert sorted(encoded) == sorted([new, worst])
    stderr = capsys.readouterr().err
    assert stderr.count("truncated.png") == stderr.count("link.png") == 2


@pytest.mark.slow
def test_cached_query_does_not_import_transformers(
    run_json, ensemble_model, images_on_disk, tmp_path
):
    run_json("retrieve", ensemble_model.directory, "red rows", tmp_path)
    command = [
        "-X",
        "importtime",
        "-m",
        "trident",
        "retrieve",
        ensemble_model.directory,
        "green",
        tmp_path,
    ]
    process = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert process.stdout.count(".png") == 10 and "transformers" not in process.stderr


def test_free_text_query_matches_clip_similarity(
    run_json, run_rejected, ensemble_model, images_on_disk, tmp_path
):
    for image in images_on_disk:  # Square, so that all resize modes agree.
        Image.open(image).resize((28, 28)).save(image)
    matches = run_json("retrieve", ensemble_model.directory, "Stormy sea", tmp_path)["matches"]
    assert "text tower" in run_json.stderr

    _, clip = ensemble_model.prepared.backbones
    images = [Image.open(match["image"]) for match in matches]
    pixels = transformers.AutoImageProcessor.from_pretrained(clip)(images, return_tensors="pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(clip)
    text = tokenizer(["a photo of a stormy sea."], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        output = transformers.CLIPModel.from_pretrained(clip)(text, **pixels)
    expected = (output.image_embeds @ output.text_embeds[0]).tolist()
    assert [match["score"] for match in matches] == pytest.approx(expected, abs=BFLOAT16_TOLERANCE)
    assert "is not one of the model's" in run_rejected(
        "retrieve", ensemble_model.directory, " ", tmp_path
    )


@pytest.mark.parametrize(
    ("phrase", "pairs"),
    [
        ("orange orange", [("orange", "orange")]),
        ("  FULL grain leather  boots mid-calf", [("Full.grain.leather", "Boots.Mid-Calf")]),
        ("Orange Boots.Mid-Calf", [("Orange", "Boots.Mid-Calf")]),
        ("full grain leather", [("Full.grain.leather", o) for o in ("Boots.Mid-Calf", "orange")]),
        ("orange boots", []),
    ],
)
def test_parse_phrase(phrase, pairs):
    attributes, objects = ("Full.grain.leather", "Orange", "orange"), ("Boots.Mid-Calf", "orange")
    assert parse_phrase(phrase, attributes, objects) == pairs


def test_out_of_distribution_images_rank_last(ensemble_model, images_on_disk, tmp_path):
    for index, colour in enumerate([(255, 0, 255), (255, 10, 250)]):
        Image.fromarray(np.full((24, 32, 3), colour, "u1")).save(tmp_path / f"solid-{index}.png")
    recognizer = trident.Recognizer(ensemble_model.directory)
    rankings = [recognizer.retrieve(word, tmp_path) for word in recognizer.card.attributes]
    for matches in rankings:
        flags = [match.familiar for match in matches]
        assert flags == sorted(flags, reverse=True)
        assert not any(match.familiar for match in matches if "solid" in match.image.name)
