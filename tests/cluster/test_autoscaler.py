"""Scaling from zero under the autoscaler that AWS uses, with Ray's fake cloud."""

import os
import secrets
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer
from types import SimpleNamespace

import psutil
import pytest
import ray
import yaml
from ray._private import ray_constants
from ray._private.authentication_test_utils import reset_auth_token_state
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2

from tests.cluster.fake_provider import QUOTA_ERROR
from tests.deployment.cluster_files import REPOSITORY, load_cluster_file
from tests.deployment.virtual_network import wait_until
from tests.tiny_models import save_tiny_llava
from trident.backbones.hub import pin_model
from trident.cluster import autoscaler
from trident.cluster.connect import connect_cluster
from trident.config.sweep import ClusterOptions
from trident.errors import RunError
from trident.features.auxiliary.replies import ChatJob
from trident.interrupts import defer_interrupts

pytestmark = [pytest.mark.isolated, pytest.mark.slow]

ONE_GPU = {"CPU": 1.0, "GPU": 1.0}
OBJECT_STORE_BYTES = 100_000_000
DRIVER_SCRIPT = """
import os, pathlib, signal, sys
from trident.cluster.connect import connect_cluster
from trident.config.sweep import ClusterOptions
with connect_cluster(ClusterOptions(address=sys.argv[1]), pathlib.Path(sys.argv[2])) as cluster:
    cluster.request_workers({"CPU": 1, "GPU": 1}, 2)
    print("requested", flush=True)
    signal.pause()
"""


def build_config(address, quota):
    worker = {"CPU": 1, "GPU": 1, "object_store_memory": OBJECT_STORE_BYTES}
    return prepare_config(load_cluster_file("cluster.yaml", {})) | {
        "max_workers": 2,
        "idle_timeout_minutes": 0.4,
        "provider": {
            "type": "external",
            "module": "tests.cluster.fake_provider.QuotaLimitedProvider",
            "gcs_address": address,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": worker, "node_config": {"quota": str(quota)}, "max_workers": 2},
        },
        "file_mounts": {},
    }


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    home = tmp_path_factory.mktemp("head")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    address, config = f"127.0.0.1:{port}", home / "ray_bootstrap_config.yaml"
    config.write_text(yaml.safe_dump(build_config(address, home / "quota")))
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory(dir="/tmp") as ray_directory:
        patch.setenv("RAY_TMPDIR", ray_directory)
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        reset_auth_token_state()
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        patch.setenv("PYTHONPATH", str(REPOSITORY))
        head_environment = {
            "RAY_enable_autoscaler_v2": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            "RAY_USAGE_STATS_REPORT_URL": f"http://{address}",
            "AUTOSCALER_UPDATE_INTERVAL_S": "2",
        }
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
        command += [f"--port={port}", "--num-cpus=0", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        command += ["--include-dashboard=false", "--disable-usage-stats"]
        command += [f"--autoscaling-config={config}"]
        log = home / "start.log"
        with log.open("w") as output:
            head = psutil.Popen(command, env=os.environ | head_environment, stdout=output)
        try:
            wait_until(lambda: head.poll() or "--block" in log.read_text(), "the head's start")
            assert head.poll() is None
            yield SimpleNamespace(address=address, quota=home / "quota")
        finally:
            processes = [*head.children(recursive=True), head]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=10)
    reset_auth_token_state()


@pytest.fixture
def cluster(cloud, tmp_path):
    options = ClusterOptions(address=cloud.address, storage=str(tmp_path / "shared"))
    with connect_cluster(options, tmp_path / "sweep") as cluster:
        yield cluster


def count_requested_bundles(cloud):
    constraints = get_cluster_status(cloud.address).resource_demands.cluster_constraint_demand
    return sum(bundle.count for demand in constraints for bundle in demand.bundles_by_count)


def test_timeout_reports_quota_error_and_fix(cloud, cluster, monkeypatch, caplog):
    assert is_autoscaler_v2()
    assert (cluster.count_slots(ONE_GPU), cluster.count_max_slots(ONE_GPU)) == (0, 2)
    cluster.check_schedulable(ONE_GPU)
    assert cluster.prepare_features(lambda extract, restore: list(extract([]))) == []
    assert count_requested_bundles(cloud) == 0

    monkeypatch.setattr(autoscaler, "JOIN_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(autoscaler, "REPORT_SECONDS", 10)
    with pytest.raises(RunError, match=r"joined in 0\.5 minutes") as error_info:
        cluster.check_nodes(ONE_GPU)
    assert "Waiting up to 0.5 minutes" in caplog.text
    assert "The autoscaler reports" in caplog.text
    for part in (
        "gpu: LaunchFailed",
        QUOTA_ERROR,
        "All G and VT Spot Instance Requests",
        "ray down",
    ):
        assert part in str(error_info.value)
    assert count_requested_bundles(cloud) == 0


def test_ctrl_c_ends_wait_for_worker(cluster):
    with pytest.raises(KeyboardInterrupt), defer_interrupts():
        Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        cluster.wait_for_worker(ONE_GPU)
    assert cluster.count_slots(ONE_GPU) == 0


def test_killed_driver_request_is_cancelled(cloud, cluster, tmp_path):
    command = [sys.executable, "-c", DRIVER_SCRIPT, cloud.address, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as driver:
        assert b"requested\n" in driver.stdout
        assert count_requested_bundles(cloud) == 2
        os.killpg(driver.pid, signal.SIGKILL)
    wait_until(lambda: count_requested_bundles(cloud) == 0, "the request's cancellation", 120)


def test_workers_scale_up_and_down(cloud, cluster, tmp_path):
    cloud.quota.touch()
    job = ChatJob(pin_model(str(save_tiny_llava(tmp_path / "llava"))), (("red", "shoe"),))
    [(_, result)] = cluster.prepare_features(lambda extract, restore: list(extract([job])))
    assert result["replies"].tolist() == job.run()["replies"].tolist()

    cluster.request_workers(ONE_GPU, 5)  # exceeds max_workers
    wait_until(lambda: cluster.count_slots(ONE_GPU) == 2, "a second worker")
    wait_until(lambda: ray.available_resources().get("GPU") == 2, "both GPUs being free")
    cluster.request_workers(ONE_GPU, 0)
    wait_until(lambda: cluster.count_slots(ONE_GPU) == 0, "the workers' termination")
