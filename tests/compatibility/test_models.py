"""Models, settings files, caches and generated splits of earlier releases keep their meaning."""

import shutil

import pytest
import yaml

from tests.compatibility.releases import (
    assert_contains,
    assert_same_ranking,
    read_json,
    run_command,
    select_version,
    stat_cached_features,
)
from tests.inference.test_onnx import assert_same_predictions
from trident import InputError, Recognizer
from trident.cli.main import main


def assert_same_metrics(release, actual, expected, location):
    """In another dtype, near ties change order, and one validation or test image is worth 0.1."""
    assert_contains(actual, expected, 1e-3 if release.has_same_precision else 0.2, location)


@pytest.mark.parametrize("world_flag", ["--open-world", "--no-open-world"])
def test_predict_matches_release(release, world_flag):
    for model, expected in release.expected[f"predict {world_flag}"].items():
        images = [prediction["image"] for prediction in expected["predictions"]]
        output = run_command("predict", release.root / model, *images, "--top-k", 16, world_flag)
        assert output["skipped"] == []
        for actual, prediction in zip(output["predictions"], expected["predictions"], strict=True):
            assert_same_ranking(release, actual["pairs"], prediction.pop("pairs"), model)
            assert_contains(actual, prediction, location=model)


def test_default_predict_ranks_pairs(release):
    for model, expected in release.expected["predict --open-world"].items():
        output = run_command("predict", release.root / model, expected["predictions"][0]["image"])
        assert len(output["predictions"][0]["pairs"]) == 5, model


def test_csv_has_words_and_precision_asks_to_retrain(release):
    recognizer, path = Recognizer(release.root / "finished"), release.root / "tags.csv"
    [tag] = recognizer.tag(image := min(release.root.glob("new/*")))
    assert tag.object and (tag.object_probability is None) == (release.version == "0.1")
    assert recognizer.write_tags(image, path)["images"] == 1
    with pytest.raises(InputError, match="earlier release"):
        recognizer.write_tags(image, path, precision=0.9)


@pytest.mark.slow
def test_onnx_export_matches_predict(release):
    run_command("export", release.root / "finished", "--out", release.root / "onnx")
    images = sorted(release.root.glob("new/*"))
    assert_same_predictions(release.root / "onnx", release.root / "finished", images)


def test_recognizer_needs_only_model_and_backbones(release):
    model_directory = (release.root / "finished/model").rename(release.root / "moved")
    for name in ("finished", "cache", "labels", "tiny-language-model"):
        shutil.rmtree(release.root / name)
    expected = release.expected["predict --open-world"]["finished/model"]["predictions"][0]

    [pairs] = Recognizer(model_directory).predict([expected["image"]], top_k=16, open_world=True)

    fields = [{key: getattr(pair, key) for key in expected["pairs"][0]} for pair in pairs]
    assert_same_ranking(release, fields, expected["pairs"], "Recognizer")


def test_evaluate_matches_release_from_stored_cache_and_split(release):
    split_path = release.root / "labels.csv.trident-split.json"
    split, features = split_path.read_bytes(), stat_cached_features(release)
    for model, expected in release.expected["evaluate"].items():
        assert_same_metrics(release, run_command("evaluate", release.root / model), expected, model)
    assert features and stat_cached_features(release) == features
    assert split_path.read_bytes() == split


@select_version("0.2")
def test_stored_refit_evaluates_as_in_release(release):
    flags = ["--dataset", release.root / "new.csv"]
    output = run_command("evaluate", release.root / "finished/refit", *flags)
    assert_same_metrics(release, output, release.expected["evaluate_refit"], "refit")


def test_refit_trains_on_every_image(release):
    sweep_directory, output_directory = release.root / "finished", release.root / "refit"
    output = run_command("refit", sweep_directory, "--out", output_directory)
    assert output["images"] == len([*release.root.glob("labels/*")])
    if release.version != "0.1":
        assert_contains(output, release.expected["refit"] | {"model": str(output_directory)})
    [pairs] = Recognizer(output_directory).predict([min(release.root.glob("new/*"))], top_k=3)
    assert len(pairs) == 3
    is_uncalibrated = release.version == "0.1"
    assert (pairs[0].probability is None) == (pairs[0].familiar is None) == is_uncalibrated


def test_update_keeps_training_images_and_calibrates(release):
    sweep_directory, table = release.root / "finished", release.root / "labels.csv"
    assert not run_command("update", sweep_directory)["updated"]
    _, *new_rows = (release.root / "new.csv").read_text().splitlines()
    table.write_text("\n".join([*table.read_text().splitlines(), *new_rows]))

    output = run_command("update", sweep_directory)

    changes = output["changes"]
    assert (changes["added"], changes["removed"], changes["moved"]) == (len(new_rows), 0, 0)
    assert output["excluded_images"] == 0 and output["comparison"]["curve"]["interval"]
    earlier, updated = Recognizer(sweep_directory), Recognizer(output["model"])
    assert set(earlier.card.training_images.split()) < set(updated.card.training_images.split())
    [[best]] = updated.predict([min(release.root.glob("new/*"))], top_k=1)
    assert 0 < best.probability <= 1


def test_compare_finds_no_difference_between_model_and_copy(release):
    model_directory = release.root / "finished/model"
    copy_directory = shutil.copytree(model_directory, release.root / "copy")
    assert run_command("compare", model_directory, copy_directory)["difference"] == 0


def test_compare_reads_sweep_and_train_directory(release):
    output = run_command("compare", release.root / "finished", release.root / "train-trident")
    assert output["difference"] != 0
    if release.version != "0.1" and release.has_same_precision:
        assert_contains(output, release.expected["compare"], 1e-3)


def test_winner_config_keeps_meaning(release):
    config_path, features = release.root / "finished/winner.yaml", stat_cached_features(release)

    output = run_command("train", "--config", config_path, "--out", release.root / "again")

    assert stat_cached_features(release) == features
    if release.version == "0.1":
        settings = yaml.safe_load((release.root / "again/settings.yaml").read_text())
        implied = {"family": "trident", "resize": "pad", "patch_grid": 0, "patience": 0}
        assert_contains(settings, yaml.safe_load(config_path.read_text()) | implied)
    else:
        expected = release.expected["evaluate"]["finished/model"]
        assert_same_metrics(release, output["test"], expected, "test")


def test_train_repeats_run_in_stored_directory(release):
    for name, expected in release.expected["train"].items():
        directory = release.root / name
        output = run_command("train", "--config", directory / "settings.yaml", "--out", directory)
        assert read_json(directory / "result.json")["test"] == output["test"]
        assert not (directory / "model/scorer.safetensors").exists()
        if release.version != "0.1" and release.has_same_precision:
            # The new model is calibrated for today's default candidates, so these values differ.
            assert output["calibration"].keys() >= expected.pop("calibration").keys()
            assert_contains(output, expected, 1e-3, name)
        else:
            assert output.keys() >= expected.keys() and output["model"] == expected["model"]


def test_train_rejects_stored_directory_of_other_settings(release):
    directory = release.root / "train-trident"
    weights = (directory / "model/scorer.safetensors").read_bytes()
    flags = ["--config", str(directory / "settings.yaml"), "--out", str(directory)]
    assert main(["train", *flags, "--seed", "1"]) == 2
    assert (directory / "model/scorer.safetensors").read_bytes() == weights
