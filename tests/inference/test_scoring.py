"""`trident evaluate`, `trident score` and `trident compare`."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import trident
from tests import factories
from tests.conformance import METRIC_FILES, read_metadata
from tests.inference.conftest import list_rows, write_finished_sweep, write_table
from trident.data.load import load_dataset
from trident.evaluation.outcomes import write_outcomes
from trident.evaluation.score_file import read_score_file_outcomes
from trident.files import read_tensors
from trident.inference.calibration import build_label_candidates
from trident.inference.metadata import add_tensor_file
from trident.records import get_outcomes_path
from trident.training.scorer import evaluate_model


def list_training_flags(exported):
    return ["--family", "gaussian", "--views", "pooled", "--backbone", *exported.prepared.backbones]


@pytest.mark.parametrize(("name", "top_k", "open_world"), [("test", 1, False), ("val", 2, True)])
def test_evaluate_and_saved_scores_match_training_metrics(
    name, top_k, open_world, run_json, any_model, tmp_path
):
    vocabulary, dataset = any_model.metadata.vocabulary, any_model.prepared.dataset
    split = dataset.splits[name]
    candidates = build_label_candidates(
        vocabulary, dataset.train.pairs, split.pairs, open_world, split.labels
    )
    expected = evaluate_model(
        any_model.model, any_model.embeddings[name], candidates, top_k
    ).metrics
    flags = ["--split", name, "--top-k", top_k, "--save-scores", tmp_path / "scores"]
    result = run_json("evaluate", any_model.directory, *flags, *["--open-world"] * open_world)
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert result["images"] == 42
    assert f"42 {name} images" in run_json.stderr and "differs" not in run_json.stderr
    assert run_json("score", tmp_path / "scores", "--top-k", top_k) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("header", "suffix", "flags"),
    [
        ("image,attribute,object", "", []),
        ("image,attribute,object,set", ",test", []),
        ("Shot,Shade,Motif", "", ["--columns", "Shot,Shade,Motif"]),
    ],
)
def test_dataset_without_split_is_scored_entirely(
    header, suffix, flags, run_json, gaussian_model, tmp_path
):
    rows = list_rows(gaussian_model.prepared.dataset.test)
    table = write_table(tmp_path / "new.csv", rows, header, suffix)
    command = ["evaluate", gaussian_model.directory]
    expected = run_json(*command)
    assert run_json(*command, "--dataset", table, *flags) == pytest.approx(expected)
    assert "all 42 images" in run_json.stderr and "differs from the data" in run_json.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]


def test_generated_split_applies_only_to_model_trained_on_it(run_json, gaussian_model, tmp_path):
    dataset = gaussian_model.prepared.dataset
    rows = list_rows(dataset.val, dataset.test)
    table = write_table(tmp_path / "new.csv", rows)
    flags = [*list_training_flags(gaussian_model), "--out", tmp_path / "run"]
    trained = run_json("train", "--dataset", table, *flags)
    assert list(tmp_path.glob("*trident-split.json"))
    assert run_json("evaluate", gaussian_model.directory, "--dataset", table)["images"] == 84
    result = run_json("evaluate", trained["model"])
    assert result["images"] < 42 and result["auc"] == pytest.approx(trained["test"]["auc"])
    write_table(table, rows[8:])
    assert run_json("evaluate", trained["model"])["images"] <= result["images"]


def test_unlisted_pairs_are_predicted_by_default(run_json, gaussian_model, tmp_path):
    # The attribute is the colour of the top half, and the object that of the bottom half.
    colours = {"red": (200, 50, 50), "green": (50, 200, 50), "blue": (50, 50, 200)}
    colours["yellow"] = (200, 200, 50)
    rng, rows, removed_pair = np.random.default_rng(0), [], ("red", "blue")
    for index, pair in enumerate([*product(colours, colours)] * 8):
        blocks = np.repeat([colours[word] for word in pair], 2, 0)[:, None]
        pixels = (blocks + rng.integers(-30, 30, (4, 4, 3))).repeat(7, 0).repeat(7, 1)
        Image.fromarray(pixels.astype("u1")).save(path := tmp_path / f"{index}.png")
        rows.append((path, pair))
    sparse = write_table(tmp_path / "sparse.csv", [row for row in rows if row[1] != removed_pair])
    removed = write_table(tmp_path / "removed.csv", [row for row in rows if row[1] == removed_pair])
    flags = [*list_training_flags(gaussian_model), "--views", "grid", "--out", tmp_path / "run"]
    model = run_json("train", "--dataset", sparse, *flags)["model"]
    default, open_world, closed_world = (
        run_json("evaluate", model, "--dataset", removed, *flag)["accuracy"]
        for flag in ([], ["--open-world"], ["--no-open-world"])
    )
    assert min(default, open_world) >= 0.75 and closed_world == 0


@pytest.mark.parametrize("open_world", [None, False, True])
@pytest.mark.parametrize("groups", [["seen"], ["unseen"], ["seen", "unseen"]], ids="+".join)
def test_evaluate_reports_accuracy_of_predict(groups, open_world, trident_model, tmp_path):
    recognizer, dataset = (
        trident.Recognizer(trident_model.directory),
        trident_model.prepared.dataset,
    )
    rows_by_group = {
        group: [
            row
            for row in list_rows(dataset.test)
            if (row[1] in dataset.train.pairs) == (group == "seen")
        ]
        for group in groups
    }
    rows = [row for group in groups for row in rows_by_group[group]]

    def measure_accuracy(rows):
        predictions = recognizer.predict([image for image, _ in rows], 1, open_world)
        results = zip(predictions, rows, strict=True)
        return sum((p.attribute, p.object) == label for [p], (_, label) in results) / len(rows)

    result = recognizer.evaluate(write_table(tmp_path / "new.csv", rows), open_world=open_world)
    expected = {f"{group}_accuracy": measure_accuracy(rows_by_group[group]) for group in groups}
    assert expected.items() <= result.items() and result["accuracy"] == measure_accuracy(rows)
    assert ("auc" in result) == (len(groups) == 2)


@pytest.mark.parametrize("has_training_data", [True, False])
@pytest.mark.parametrize("suffix", [".png", ".bmp", ".jpg"])
def test_rejects_training_images_and_near_duplicates(
    suffix, has_training_data, run_rejected, gaussian_model, tmp_path
):
    dataset = gaussian_model.prepared.dataset
    original, copy = dataset.train.images[0], tmp_path / f"copy{suffix}"
    if suffix == ".png":
        shutil.copy(original, copy)
    else:
        Image.open(original).save(copy, quality=90)
    rows = [*list_rows(dataset.test), (copy, dataset.train.labels[0])]
    table, model = write_table(tmp_path / "new.csv", rows), gaussian_model.directory
    if not has_training_data:
        model = shutil.copytree(model, tmp_path / "model")
        content = json.loads((model / "model.json").read_text())
        (model / "model.json").write_text(json.dumps(content | {"dataset": "/deleted"}))
    for command in (["evaluate", model], ["compare", model, model]):
        error = run_rejected(*command, "--dataset", table)
        assert "trained on 1 of these images" in error and copy.name in error
        assert ("by their hashes" in error) != has_training_data


def test_model_stores_only_hash_and_label_of_training_images(gaussian_model):
    files = {path.name.split("-")[0]: path for path in gaussian_model.directory.iterdir()}
    assert files.keys() == {"model.json", "scorer", "references", "hashes"}
    tensors = load_file(files["hashes"])
    assert {name: tensor[0].nbytes for name, tensor in tensors.items()} == {
        "hashes": 16,
        "labels": 16,
    }


def test_rejects_unknown_labels(run_rejected, gaussian_model, tmp_path):
    image = gaussian_model.prepared.dataset.test.images[0]
    table = write_table(tmp_path / "new.csv", [(image, ("mauve", "rows"))])
    error = run_rejected("evaluate", gaussian_model.directory, "--dataset", table)
    assert "not trained on, such as 'MAUVE'" in error


def test_save_scores_replaces_only_saved_scores(run_json, run_rejected, gaussian_model, tmp_path):
    command = ["evaluate", gaussian_model.directory, "--save-scores"]
    (tmp_path / "notes.txt").write_text("user content")
    save_file({"scores": torch.ones(2, 2)}, tmp_path / "other.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        assert "is not a score file" in run_rejected(*command, path)
        assert "not a writable directory" in run_rejected(*command, path / "scores")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert run_json(*command, tmp_path / "scores") == run_json(*command, tmp_path / "scores")


def test_score_matches_conformance_fixture(run_json):
    expected = json.loads(read_metadata(METRIC_FILES[0])["expected"])["1"]
    assert run_json("score", METRIC_FILES[0]) == pytest.approx(expected, abs=1e-6)


@pytest.fixture
def auc_by_file(run_json, ensemble_model, tmp_path):
    """The exact AUC of two score files: a model's, and a random one."""
    model_file, random_file = tmp_path / "model-scores", tmp_path / "random-scores"
    run_json("evaluate", ensemble_model.directory, "--save-scores", model_file)
    tensors, entries = read_tensors(model_file)
    noise = torch.rand(tensors["scores"].shape, generator=torch.Generator().manual_seed(0))
    save_file(tensors | {"scores": noise}, random_file, entries)
    return {path: run_json("score", path)["exact_auc"] for path in (model_file, random_file)}


def test_compare_treats_model_score_file_and_sweep_equally(
    run_json, ensemble_model, auc_by_file, tmp_path
):
    model_file, random_file = auc_by_file
    sides = (
        ensemble_model.directory,
        model_file,
        write_finished_sweep(ensemble_model, tmp_path / "s"),
    )
    first, *others = (run_json("compare", side, random_file) for side in sides)
    assert first["difference"] == pytest.approx(auc_by_file[model_file] - auc_by_file[random_file])
    assert first["moved"] and {"interval", "verdict"} < set(first) and others == [first] * 2
    result = run_json("compare", model_file, ensemble_model.directory, "--top-k", 2)
    assert (result["difference"], result["moved"], result["images"]) == (0, [], 42)


def test_compare_uses_every_seed_of_sweep_winner(run_json, auc_by_file, tmp_path):
    runs_by_group = {"best": [path.name for path in auc_by_file]}
    factories.write_records(
        tmp_path, factories.make_sweep(winner="best", confirmation=runs_by_group), []
    )
    for path in auc_by_file:
        write_outcomes(
            get_outcomes_path(tmp_path, path.name, "test"), read_score_file_outcomes(path, 1)
        )
    model_file, random_file = auc_by_file
    expected = (auc_by_file[model_file] - auc_by_file[random_file]) / 2
    assert run_json("compare", tmp_path, random_file)["difference"] == pytest.approx(expected)


def test_compare_rejects_different_test_images(run_json, run_rejected, gaussian_model, tmp_path):
    model = gaussian_model.directory
    run_json("evaluate", model, "--split", "val", "--save-scores", tmp_path / "val")
    assert "their test images differ" in run_rejected("compare", tmp_path / "val", model)


def test_relabelled_training_image_is_left_out(run_json, gaussian_model, tmp_path):
    dataset = gaussian_model.prepared.dataset
    rows = list_rows(dataset.val, dataset.test)
    table = write_table(tmp_path / "new.csv", rows)
    flags = [*list_training_flags(gaussian_model), "--out", tmp_path / "run"]
    model = run_json("train", "--dataset", table, *flags)["model"]
    expected = run_json("evaluate", model)
    generated = load_dataset(str(table))
    moved, unseen_pair = (
        generated.train.images[0],
        min({*generated.test.pairs} - {*generated.train.pairs}),
    )
    write_table(table, [(image, unseen_pair if image == moved else pair) for image, pair in rows])
    assert run_json("evaluate", model) == pytest.approx(expected)
    assert f"when the model was trained: 1 ({moved})" in run_json.stderr


def test_rejection_lists_every_training_image(run_rejected, gaussian_model, tmp_path):
    rows = list_rows(gaussian_model.prepared.dataset.train)[::10]
    table = write_table(tmp_path / "new.csv", rows)
    lines = run_rejected("evaluate", gaussian_model.directory, "--dataset", table).splitlines()
    assert len(rows) > 3 and {str(image) for image, _ in rows} <= set(lines)


def test_note_counts_unusable_hashes(run_json, gaussian_model, tmp_path):
    model = shutil.copytree(gaussian_model.directory, tmp_path / "model")
    # As with a fixed camera, the hashes of different labels are equal.
    tensors = load_file(model / gaussian_model.metadata.image_hashes.file)
    tensors["hashes"][:] = 1
    hashes = add_tensor_file(model, "hashes", lambda path: save_file(tensors, path))
    content = json.loads((model / "model.json").read_text())
    content |= {"dataset": "/deleted", "image_hashes": content["image_hashes"] | vars(hashes)}
    (model / "model.json").write_text(json.dumps(content))
    table = write_table(tmp_path / "new.csv", list_rows(gaussian_model.prepared.dataset.test))
    run_json("evaluate", model, "--dataset", table)
    hash_count = len(tensors["hashes"])
    assert f"At least {hash_count} of the {hash_count} hashes" in run_json.stderr
    assert "crops and relabelled copies are not" in run_json.stderr
