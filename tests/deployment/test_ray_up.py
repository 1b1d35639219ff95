"""Sweeps through a real `ray up`: a lost worker, a late worker, a lost head, and a plugin."""

import json
import os
import re
import shutil
import signal
import sys
import time
from collections import Counter
from dataclasses import replace

import pytest
import yaml

from tests.deployment.cluster_files import REPOSITORY, load_cluster_file
from tests.deployment.virtual_network import HOME, NETWORK, VirtualNetwork, wait_until
from tests.tiny_models import save_tiny_sources
from trident.data.demo import generate_demo
from trident.records import read_runs, read_sweep

pytestmark = pytest.mark.cluster

S3 = f"http://{NETWORK}.1:9000"
SECRET = "not-a-real-secret-key"
EPOCHS = 120
SWEEP_COMMAND = (
    f"trident-detached sweep --dataset shapes --epochs {EPOCHS} --no-prune --checkpoint-seconds 1 "
    f"--backbone {HOME}/tiny-dinov2 --word-model {HOME}/tiny-language-model "
    "--confirm-top 1 --confirm-seeds 1 --family trident gaussian linear"
)


class Deployment:
    def __init__(self, network, directory):
        self.network, self.laptop, self.started_at = network, network.laptop, time.monotonic()
        self.home_files = directory / "home-files"
        save_tiny_sources(self.home_files)
        (self.home_files / ".aws").mkdir()
        (self.home_files / ".aws/credentials").write_text(
            f"[default]\naws_access_key_id = lab\naws_secret_access_key = {SECRET}\n"
        )
        generate_demo(self.laptop.home / "shapes", images_per_pair=4)
        for name in load_cluster_file("cluster/on-premises.yaml", {})["file_mounts"].values():
            copy = shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy
            copy(REPOSITORY / name, self.laptop.home / name)
        self.laptop.start(f"moto_server -H {self.laptop.address} -p 9000", "s3.log")
        self.laptop.run(f"curl -fsS --retry 60 --retry-connrefused --retry-delay 1 -XPUT {S3}/lab")

    def log_event(self, event):
        print(f"{time.monotonic() - self.started_at:5.0f} s  {event}", flush=True)

    def boot(self, name, number):
        return self.network.boot(name, number, self.home_files)

    def run_ray_up(self, head, worker_numbers):
        settings = f"s3://lab/team AWS_ENDPOINT_URL={S3} VENV={sys.prefix} TRIDENT_PRETEND_GPUS=1"
        workers = ", ".join(f"{NETWORK}.{number}" for number in worker_numbers)
        config = load_cluster_file(
            "cluster/on-premises.yaml",
            {
                "HEAD_ADDRESS": head.address,
                "WORKER_ADDRESS, ANOTHER_WORKER_ADDRESS": workers,
                "USER": "root",
                "/shared/trident": settings,
            },
        )
        # As on AWS, the head has no resources. Each worker has one fake GPU.
        store_option = " --object-store-memory=200000000"
        config["head_start_ray_commands"][-1] += f" --num-cpus=0 --num-gpus=0{store_option}"
        config["worker_start_ray_commands"][-1] += f" --num-cpus=1 --num-gpus=1{store_option}"
        (self.laptop.home / "lab.yaml").write_text(yaml.safe_dump(config))
        self.laptop.run("ray up --yes lab.yaml && ray rsync-up lab.yaml shapes/ shapes/")
        self.head = head
        self.log_event(f"ray up on {head.name}")

    def list_runs(self):
        log_directory = self.head.home / "trident-logs"
        for path in log_directory.glob("[0-9]*/exit"):
            assert path.read_text().strip() == "0", path.with_name("log").read_text()
        return read_runs(self.head.home / "runs/shapes").values()

    def list_trials(self):
        return [run for run in self.list_runs() if run.stage == "search"]

    def find_running_trial(self, machine, epochs=range(1, EPOCHS)):
        running = (r for r in self.list_trials() if r.state == "RUNNING" and r.host == machine.name)
        return next((run for run in running if len(run.history) in epochs), None)

    def count_requests(self, method, machine):
        """Return the number of successful `method` requests from `machine` for each S3 key."""
        line = rf'^{re.escape(machine.address)} .*?{method} /lab/team/([^ ?]+)\S* HTTP.*" 20\d '
        return Counter(re.findall(line, (self.laptop.disk / "s3.log").read_text(), re.MULTILINE))

    def has_requested_checkpoint(self, method, machine, run):
        return any(
            f"checkpoints/{run.name}-" in key for key in self.count_requests(method, machine)
        )


@pytest.fixture
def deployment(tmp_path):
    network = VirtualNetwork(tmp_path)
    try:
        yield Deployment(network, tmp_path)
    finally:
        network.close()


def test_sweep_survives_loss_of_client_worker_and_head(deployment):
    head, first, second = (
        deployment.boot("head", 10),
        deployment.boot("first", 11),
        deployment.boot("second", 12),
    )
    deployment.run_ray_up(head, [11, 12, 13])  # the third is switched off for now
    assert_dashboard_is_private(deployment, head)

    watcher = deployment.laptop.start(
        f"ray exec lab.yaml '{SWEEP_COMMAND} --trials 1000'", "watch.log"
    )
    wait_until(lambda: "Started" in (deployment.laptop.disk / "watch.log").read_text(), "a start")
    os.killpg(watcher.pid, signal.SIGKILL)
    wait_until(
        lambda: deployment.find_running_trial(first) and deployment.find_running_trial(second),
        "trials on both",
    )
    deployment.log_event("the client has disconnected, and trials run on both workers")

    kill_worker_and_assert_recovery(deployment, first, second)
    late = deployment.boot("late", 13)
    wait_until(lambda: deployment.find_running_trial(late), "a trial on the late worker")
    deployment.log_event("a late worker has joined and is used")
    assert_cache_downloaded_once(deployment, [first, second, late])

    finished, trial_count = kill_head_after_backup(deployment)
    deployment.run_ray_up(deployment.boot("new-head", 20), [12, 13])
    output = deployment.laptop.run(f"ray exec lab.yaml '{SWEEP_COMMAND} --trials {trial_count}'")
    deployment.log_event("a new cluster has finished the sweep")
    assert "Restoring" in output
    assert "Image features" in next(head.home.glob("trident-logs/[0-9]*/log")).read_text()
    assert "Image features" not in output

    deployment.laptop.run("mkdir runs && ray rsync-down lab.yaml runs/shapes runs/")
    assert_results(deployment, finished, trial_count)
    deployment.laptop.run("ray down --yes lab.yaml")
    for machine in (deployment.head, second, late):
        wait_until(lambda m=machine: "raylet" not in m.run("ps -eo comm"), "the end of Ray")
    deployment.log_event("ray down")


def test_plugin_file_on_the_head_trains_on_a_worker(deployment):
    head, worker = deployment.boot("head", 10), deployment.boot("worker", 11)
    deployment.run_ray_up(head, [11])
    shutil.copy(REPOSITORY / "examples/compcos.py", head.home)
    command = SWEEP_COMMAND.replace(f"--epochs {EPOCHS}", "--epochs 2")
    deployment.laptop.run(f"ray exec lab.yaml '{command} --trials 2 --family compcos.py'")
    runs = [run for run in deployment.list_runs() if run.family == "compcos"]
    assert {(run.state, run.host) for run in runs} == {("COMPLETE", worker.name)}
    assert read_sweep(head.home / "runs/shapes").winner.startswith("compcos-")


def assert_dashboard_is_private(deployment, head):
    request_command = "curl -s -o /dev/null -w '%{{http_code}}' http://{}:8265/api/jobs/"
    assert head.run(request_command.format("127.0.0.1")) == "401"
    deployment.laptop.run(request_command.format(head.address), expected_code=7)  # refused


def kill_worker_and_assert_recovery(deployment, lost, other):
    def find_checkpointed_run():
        run = deployment.find_running_trial(lost, range(1, EPOCHS // 2))
        return (
            run
            and deployment.has_requested_checkpoint("POST", lost, run)
            | deployment.has_requested_checkpoint("PUT", lost, run)
            and run
        )

    run = wait_until(find_checkpointed_run, "a checkpoint early in a trial")
    time.sleep(0.5)  # let the upload end
    lost.power_off()
    deployment.log_event(
        f"{lost.name} is switched off in {run.name}, after epoch {len(run.history)}"
    )

    def find_finished_run():
        return next((r for r in deployment.list_runs() if r.name == run.name and r.finished), None)

    done = wait_until(find_finished_run, "the end of its trial")
    assert (done.state, done.host) == ("COMPLETE", other.name)
    assert deployment.has_requested_checkpoint("GET", other, run)
    deployment.log_event(f"{other.name} has finished it from its checkpoint")


def assert_cache_downloaded_once(deployment, workers):
    def list_feature_files(machine):
        files = machine.home.glob(".cache/trident/tokens/**/*.npy")
        return {path.relative_to(machine.home) for path in files}

    for worker in workers:
        parts = [
            count
            for key, count in deployment.count_requests("GET", worker).items()
            if "-of-" in key
        ]
        assert set(parts) == {1}
        assert set() < list_feature_files(worker) <= list_feature_files(deployment.head)
        assert not (worker.home / "shapes").exists()


def kill_head_after_backup(deployment):
    finished = [run for run in deployment.list_runs() if run.finished]
    trial_count = len(deployment.list_trials())

    def count_saves():
        stored = "sweeps/shapes/state.zip"
        return sum(
            deployment.count_requests(method, deployment.head)[stored] for method in ("PUT", "POST")
        )

    before = count_saves()
    wait_until(lambda: count_saves() > before + 3, "a backup of the finished runs")
    deployment.head.power_off()
    deployment.log_event(f"the head is switched off, with {len(finished)} runs finished")
    return finished, max(trial_count, len(deployment.list_trials()))


def assert_results(deployment, finished_before, trials):
    directory = deployment.laptop.home / "runs/shapes"
    runs = read_runs(directory)
    assert [replace(runs[run.name], test=None) for run in finished_before] == finished_before
    assert {run.state for run in runs.values()} == {"COMPLETE"}
    assert read_sweep(directory).families.keys() >= {"trident", "gaussian", "linear"}
    for run in (run for run in runs.values() if run.family == "trident"):
        assert [result.epoch for result in run.history] == list(range(1, EPOCHS + 1))
    assert read_sweep(directory).phase == "done"
    assert (directory / "report.html").exists()

    status = json.loads(deployment.laptop.run("trident status runs/shapes --json 2>/dev/null"))
    assert len(status["trials"]) == trials
    assert status["winner"]["test"]["auc"] > 0
    assert (deployment.laptop.home / status["winner"]["model"].removeprefix(f"{HOME}/")).exists()
    deployment.head.run(
        f"grep -rlF {SECRET} /tmp/ray runs trident-logs trident-sweep *.yaml", expected_code=1
    )
