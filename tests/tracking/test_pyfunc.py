"""Loading, registering and serving a trained model through MLflow."""

import base64
import json
import os
import shutil
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import requests

from tests import factories
from tests.inference.conftest import gaussian_model  # noqa: F401
from tests.tracking.servers import run_mlflow_server
from trident.inference.recognizer import Recognizer
from trident.reporting.summary import format_loading_snippet
from trident.tracking.background import sync_once
from trident.tracking.location import read_location
from trident.tracking.pyfunc import save_pyfunc


@pytest.fixture
def model(request):
    return request.getfixturevalue("gaussian_model")


@pytest.fixture
def sweep_directory(model, tmp_path, monkeypatch):
    """A sweep that was moved after it was logged, and whose model/ directory was deleted."""
    original = factories.write_records(tmp_path / "first", factories.make_sweep(winner="paper"), [])
    shutil.copytree(model.directory, original / "model")
    assert sync_once(original) is None
    sweep_directory = original.rename(tmp_path / "moved")
    assert sync_once(sweep_directory) is None
    shutil.rmtree(sweep_directory / "model")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{sweep_directory / 'mlflow.db'}")
    return sweep_directory


def list_predictions(table):
    return list(zip(table["image"], table["attribute"], table["object"], strict=True))


def test_loading_snippet_runs_verbatim(model, sweep_directory, tmp_path, monkeypatch):
    photo = shutil.copy(model.prepared.dataset.test.images[0], tmp_path / "photo.jpg")
    store = os.environ["MLFLOW_TRACKING_URI"]
    monkeypatch.chdir(tmp_path)
    *setup, last = format_loading_snippet(store, read_location(sweep_directory).model_uri)
    try:
        exec("\n".join([*setup, f"table = {last}"]), names := {})
    finally:
        mlflow.set_tracking_uri(None)
    [predictions] = Recognizer(model.directory).predict([photo], 3)
    assert list_predictions(names["table"]) == [
        (0, pair.attribute, pair.object) for pair in predictions
    ]


def test_logged_model_loads_registers_and_serves(model, sweep_directory):
    paths, location = model.prepared.dataset.test.images[::9], read_location(sweep_directory)
    contents = [Path(path).read_bytes() for path in paths]
    params, predictions = {"top_k": 9}, Recognizer(model.directory).predict(paths, 9)
    expected = [
        (i, pair.attribute, pair.object) for i, pairs in enumerate(predictions) for pair in pairs
    ]
    assert len(expected) == 9 * len(paths)  # The unlisted pair is ranked by default.

    loaded = mlflow.pyfunc.load_model(f"runs:/{location.run_id}/model")
    for inputs in (contents, pd.DataFrame({"image": contents})):
        assert list_predictions(table := loaded.predict(inputs, params)) == expected
    assert set(table) <= set(loaded.metadata.get_output_schema().input_names())
    assert len(loaded.predict(contents[:1], params | {"open_world": False})) == 8
    assert list(loaded.predict(contents[0])["rank"]) == [1]
    for path in (paths[0], str(paths[0])):
        with pytest.raises(mlflow.MlflowException, match="opens no paths"):
            loaded.predict([path])

    (logged_model,) = mlflow.search_logged_models([location.experiment_id], output_format="list")
    assert (logged_model.model_uri, logged_model.status) == (location.model_uri, "READY")
    mlflow.register_model(location.model_uri, "shoes")
    encodings = [
        lambda content: base64.b64encode(content).decode(),
        lambda content: base64.encodebytes(content).decode(),
        lambda content: base64.encodebytes(content).decode().replace("\n", "\r\n"),
        lambda content: "data:image/png;base64," + base64.b64encode(content).decode(),
        lambda content: base64.urlsafe_b64encode(content).decode().rstrip("="),
    ]
    encoded = [encode(content) for encode, content in zip(encodings, contents, strict=True)]
    with run_mlflow_server("models serve --env-manager local -m models:/shoes/1") as server:
        url = f"{server}/invocations"
        for request in (
            {"inputs": encoded},
            {"instances": encoded},
            {"dataframe_records": [{"image": text} for text in encoded]},
            {"dataframe_split": {"columns": ["image"], "data": [[text] for text in encoded]}},
        ):
            response = requests.post(url, json=request | {"params": params})
            assert list_predictions(pd.DataFrame(response.json()["predictions"])) == expected
        for invalid in (str(paths[0]), f"file://{paths[0]}", encoded[0][:200], 7):
            assert requests.post(url, json={"inputs": [invalid]}).status_code == 400


@pytest.mark.parametrize(
    ("library", "expected"),
    [("transformers", set()), ("timm", {"timm"}), ("open_clip", {"timm", "open_clip_torch"})],
)
def test_requirements_include_backbone_library(model, tmp_path, library, expected):
    directory = shutil.copytree(model.directory, tmp_path / "model")
    content = json.loads((directory / "model.json").read_text())
    content["members"][0]["backbone"]["library"] = library
    (directory / "model.json").write_text(json.dumps(content))
    save_pyfunc(directory, tmp_path / "logged", mlflow.models.Model())
    lines = (tmp_path / "logged/requirements.txt").read_text().splitlines()
    names = {line.partition("==")[0] for line in lines}
    assert "peft" in names and names & {"timm", "open_clip_torch"} == expected
