"""A sweep against mlflow/server.sh, on a machine of its own."""

import json
import shutil

import pytest

from tests.deployment.cluster_files import REPOSITORY
from tests.deployment.virtual_network import VirtualNetwork
from tests.tiny_models import save_tiny_sources
from trident.data.demo import generate_demo
from trident.records import read_runs

pytestmark = pytest.mark.cluster

URI = "http://127.0.0.1:5000"
# PostgreSQL does not run as root, so the script runs as an ordinary user in a user namespace.
SERVER_COMMAND = "echo $$ >server.pid; exec unshare --map-user=100 --map-group=100 ./server.sh data"
WAIT_COMMAND = f"curl -fsS --retry 180 --retry-connrefused --retry-delay 1 {URI}/health"
LIST_RUNS_SCRIPT = """
import json, mlflow
client = mlflow.MlflowClient()
runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
get_steps = lambda run, key: sorted(m.step for m in client.get_metric_history(run.info.run_id, key))
get_longest = lambda run: max([[], *(get_steps(run, key) for key in run.data.metrics)], key=len)
runs = [run for run in runs if run.data.tags.get("stage") != "table"]
listed = [(run.data.tags.get("run"), run.info.status, get_longest(run)) for run in runs]
open("listed.json", "w").write(json.dumps(listed))
"""


def test_sweep_is_logged_and_survives_server_restart(tmp_path):
    network = VirtualNetwork(tmp_path)
    try:
        home = tmp_path / "home-files"
        save_tiny_sources(home)
        generate_demo(home / "shapes", images_per_pair=2)
        shutil.copy(REPOSITORY / "mlflow/server.sh", home)
        shutil.copytree(REPOSITORY / "trident", home / "trident")
        (home / "list.py").write_text(LIST_RUNS_SCRIPT)
        run_sweep_and_restart_server(machine := network.boot("server", 10, home))
    finally:
        network.close()

    directory = machine.home / "runs/shapes"
    listed = json.loads((machine.home / "listed.json").read_text())
    for name, record in read_runs(directory).items():
        steps = [result.epoch for result in record.history] or [0]  # ensembles have no epochs
        assert [run[1:] for run in listed if run[0] == name] == [["FINISHED", steps]]
    assert list(machine.home.glob("data/artifacts/**/report.html"))
    assert not (directory / "mlflow.db").exists()


def run_sweep_and_restart_server(machine):
    server = machine.start(SERVER_COMMAND, "server.log")
    machine.run(WAIT_COMMAND)
    machine.run(f"curl -s http://{machine.address}:5000/health", expected_code=7)  # loopback only
    machine.run(
        "python -m trident sweep --dataset shapes --trials 2 --epochs 3 --parallel 1 "
        "--backbone ./tiny-dinov2 --word-model ./tiny-language-model "
        f"--confirm-top 1 --confirm-seeds 1 --tracking-uri {URI}"
    )
    machine.run("kill -TERM $(cat server.pid)")
    assert server.wait(120) == 130
    assert not (machine.home / "data/postgres/postmaster.pid").exists()

    machine.start(SERVER_COMMAND, "server-again.log")
    machine.run(WAIT_COMMAND)
    machine.run(f"MLFLOW_DISABLE_TELEMETRY=true MLFLOW_TRACKING_URI={URI} python list.py")
