"""`trident train`."""

import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

import trident
from tests.features.photos import write_photos
from tests.inference.conftest import write_distinct_photos
from tests.tiny_models import save_tiny_sources
from trident.cli.main import COMMANDS, main
from trident.inference.export import format_model_config
from trident.records import ENSEMBLE


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_tiny_sources(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def base_command(models, tmp_path_factory):
    photos = write_photos(tmp_path_factory.mktemp("photos"))
    return ["train", "--dataset", str(photos), "--backbone", models["backbone"]]


@pytest.fixture
def train_command(base_command, models):
    return [*base_command, "--epochs", "3", "--word-model", models["word_model"]]


def test_settings_file_reproduces_run(train_command, tmp_path, run_json):
    result = run_json(*train_command, "--out", tmp_path)
    assert 1 <= result["best_epoch"] <= 3
    assert run_json("evaluate", result["model"])["auc"] == pytest.approx(result["test"]["auc"])
    repeated = run_json("train", "--config", tmp_path / "settings.yaml", "--out", tmp_path)
    assert repeated == result


def test_run_does_not_replace_another(train_command, tmp_path, run_json, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (run_json(*train_command, "--seed", seed)["model"] for seed in (1, 2))
    assert first != second
    assert main([*train_command, "--out", first.removesuffix("/model")]) == 2
    assert "contains another run's model" in capsys.readouterr().err


@pytest.fixture
def linear_command(base_command):
    return [*base_command, "--family", "linear", "--inverse-penalty", "1", "--probe-depth", "1"]


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_model_of_other_data_at_same_path_is_preserved(
    linear_command, tmp_path, run_json, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    command = [*linear_command, "--dataset", str(write_photos(tmp_path / "photos"))]
    first = run_json(*command)
    assert (first["family"], run_json(*command)) == ("linear", first)
    before = read_tree(tmp_path / "runs")
    shutil.rmtree("photos")
    write_photos(tmp_path / "photos", per_pair=2)
    assert main([*command, "--out", first["model"].removesuffix("/model")]) == 2
    assert "trained on other data" in capsys.readouterr().err
    assert run_json(*command)["model"] != first["model"]
    assert read_tree(tmp_path / "runs").items() > before.items()


@pytest.mark.parametrize("name", ["settings.yaml", "result.json", "model/scorer.safetensors"])
def test_user_file_is_not_replaced(name, linear_command, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user content")
    assert main([*linear_command, "--out", str(tmp_path)]) == 2
    assert "Pass another --out" in capsys.readouterr().err
    assert read_tree(tmp_path) == {tmp_path / name: b"user content"}


def test_user_settings_file_may_be_in_output_directory(train_command, tmp_path, run_json):
    text = f"# user comment\ndataset: {train_command[2]}\nbackbone: {train_command[4]}\n"
    text += "family: gaussian\nviews: pooled\n"
    (tmp_path / "settings.yaml").write_text(text)
    command = ["train", "--config", tmp_path / "settings.yaml", "--out", tmp_path]
    assert run_json(*command) == run_json(*command)
    assert (tmp_path / "settings.yaml").read_text() == text


def test_smoothing_is_disabled_without_auxiliary_attributes(train_command, tmp_path, capsys):
    photos = write_photos(tmp_path / "photos", auxiliary=False)
    assert main([*train_command, "--dataset", str(photos), "--out", str(tmp_path)]) == 0
    assert "smooth" in capsys.readouterr().out
    assert "no_smoothing: true" in (tmp_path / "settings.yaml").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--family", "linear", "gaussian"], "takes one family"),
        (["--backbone", "one", "another"], "takes one backbone"),
        (["--family", "prototypes"], "text tower"),
    ],
)
def test_rejects_invalid_family_or_backbone(flags, cause, base_command, tmp_path, capsys):
    assert main([*base_command, *flags, "--out", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_heavy_module(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "trident", command, "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "usage" in process.stdout and imported.isdisjoint({"torch", "ray", "mlflow", "numpy"})


def test_rejects_unwritable_directory_before_training(train_command, capsys):
    assert main([*train_command, "--out", f"{__file__}/output"]) == 2
    assert "not a writable directory" in capsys.readouterr().err


def test_leak_count_is_stored(linear_command, run_json, tmp_path):
    photos = write_distinct_photos(tmp_path / "photos")
    source, destination = (min(photos.glob(f"images/{name}-*")) for name in ("train", "val"))
    Image.open(source).save(destination, compress_level=0)
    result = run_json(*linear_command, "--dataset", photos, "--out", tmp_path)
    assert result["leaks"] == json.loads((tmp_path / "result.json").read_text())["leaks"] == 1


def test_ensemble_settings_file_reproduces_model(run_json, run_rejected, ensemble_model, tmp_path):
    config = format_model_config(ensemble_model.runs, ensemble_model.prepared, 1)
    (tmp_path / "winner.yaml").write_text(config)
    command = ["train", "--config", tmp_path / "winner.yaml", "--out", tmp_path]
    result = run_json(*command)
    assert (result["family"], result["val"]) == (ENSEMBLE, ensemble_model.metadata.val)
    repeated, original = map(trident.Recognizer, (tmp_path, ensemble_model.directory))
    images = ensemble_model.prepared.dataset.test.images[:3]
    assert repeated.predict(images) == original.predict(images)
    assert "contains another run's" in run_rejected(*command, "--seed", 5)
    assert "Remove --family" in run_rejected(*command, "--family", "linear")
