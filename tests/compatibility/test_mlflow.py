"""MLflow stores and models of earlier releases load, serve and synchronise."""

import base64
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import mlflow
import pytest
import requests

from tests.compatibility.releases import (
    TIMEOUT_SECONDS,
    assert_contains,
    assert_same_ranking,
    read_json,
    read_runs,
    run_command,
    select_version,
)

PARAMS = {"top_k": 16, "open_world": True}


def get_expected_prediction(release):
    """Return an image file's content, and the pairs that the release's winner gave for it."""
    prediction = release.expected["predict --open-world"]["finished/model"]["predictions"][0]
    return Path(prediction["image"]).read_bytes(), prediction["pairs"]


def find_logged_model(release):
    [path] = release.root.glob("finished/mlartifacts/**/MLmodel")
    return path.parent


def assert_model_predicts(release, model_uri):
    image, expected_pairs = get_expected_prediction(release)
    table = mlflow.pyfunc.load_model(model_uri).predict([image], params=PARAMS)
    assert_same_ranking(release, table.to_dict("records"), expected_pairs, model_uri)


@contextmanager
def serve_model(model_directory):
    """Run `mlflow models serve` on a free loopback port, and yield its URL once it responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = ["mlflow", "models", "serve", "--env-manager", "local", "--port", str(port)]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    server = subprocess.Popen(
        [*command, "-m", model_directory], env=os.environ | {"PATH": search_path}, process_group=0
    )
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            assert server.poll() is None and time.monotonic() < deadline
            with suppress(requests.ConnectionError):
                requests.get(f"{url}/health", timeout=TIMEOUT_SECONDS).raise_for_status()
                break
            time.sleep(0.2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.fixture(autouse=True)
def tracking_uri(release, monkeypatch):
    uri = f"sqlite:///{release.root / 'finished/mlflow.db'}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return uri


def test_logged_model_loads_unchanged(release):
    assert_model_predicts(release, str(find_logged_model(release)))


@select_version("0.2")
@pytest.mark.isolated
def test_logged_model_is_served(release):
    image, expected_pairs = get_expected_prediction(release)
    request = {"inputs": [base64.b64encode(image).decode()], "params": PARAMS}
    with serve_model(find_logged_model(release)) as url:
        response = requests.post(f"{url}/invocations", json=request, timeout=TIMEOUT_SECONDS)
    assert response.status_code == 200, response.text
    assert_same_ranking(release, response.json()["predictions"], expected_pairs, url)


def test_report_synchronises_store_without_duplicate_runs(release, tracking_uri):
    directory = release.root / "finished"
    location, client = read_json(directory / "mlflow.json"), mlflow.MlflowClient(tracking_uri)
    runs_before = client.search_runs([location["experiment_id"]])
    tables_before = {path.name for path in directory.glob("tables/*")}
    (directory / "report.html").unlink()

    output = run_command("report", directory)

    assert output["mlflow_problem"] is None
    assert {Path(path).name for path in output["tables"]} >= tables_before
    status = release.expected["finished"]["status"]
    assert status["winner"]["name"] in Path(output["report"]).read_text()
    assert_contains(run_command("status", directory), status)

    runs = {run.info.run_id: run for run in client.search_runs([location["experiment_id"]])}
    for run in runs_before:
        metrics = runs[run.info.run_id].data.metrics
        assert metrics.keys() >= run.data.metrics.keys()
        # Release 0.2 computed Δ on the exact curve. It is now the difference of the logged AUCs.
        assert_contains(metrics, {k: v for k, v in run.data.metrics.items() if k != "Δ AUC"})
    if release.version == "0.2":
        display_names = {run.data.tags["mlflow.runName"] for run in runs.values()}
        assert "Ensemble" in display_names and "Blend" not in display_names
    run_names = [
        run.data.tags["run"]
        for run_id, run in runs.items()
        if run_id != location["run_id"] and run.data.tags.get("stage") != "table"
    ]
    assert sorted(run_names) == sorted(read_runs(directory))
    assert read_json(directory / "mlflow.json")["run_id"] == location["run_id"]
    assert_model_predicts(release, location.get("model_uri", f"runs:/{location['run_id']}/model"))
