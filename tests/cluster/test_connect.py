"""A real Ray cluster: a head with no CPUs, and two workers with one fake GPU each."""

import os
import socket
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest
import ray
from ray._private import ray_constants
from ray.cluster_utils import Cluster

from tests.tiny_models import save_tiny_dinov2
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.spec import CLS
from trident.cluster import autoscaler, extraction, nodes
from trident.cluster.connect import connect_cluster
from trident.cluster.nodes import check_storage_access
from trident.cluster.runtime import join_cluster, start_local_ray
from trident.cluster.storage import DirectoryStorage
from trident.config.sweep import ClusterOptions
from trident.data.demo import generate_demo
from trident.data.load import load_dataset
from trident.errors import InputError, RunError
from trident.features.jobs import ShardJob
from trident.files import get_cache_directory, write_atomically

pytestmark = pytest.mark.isolated

ONE_GPU = {"CPU": 1, "GPU": 1}


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # skips the cloud metadata query
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("TRIDENT_HOME", str(home / "workers"))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        ray_cluster = Cluster(shutdown_at_exit=False)
        try:
            ray_cluster.add_node(num_cpus=0, include_dashboard=False)
            for _ in range(2):
                ray_cluster.add_node(num_cpus=1, num_gpus=1)
            yield ray_cluster
        finally:
            ray_cluster.shutdown()


@pytest.fixture(scope="module")
def cluster(ray_cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("joined")
    options = ClusterOptions(address=ray_cluster.address, storage=str(directory / "shared"))
    with ExitStack() as stack:
        with chdir(directory):
            cluster = stack.enter_context(connect_cluster(options, directory / "sweep"))
        yield cluster


def test_check_nodes_counts_gpus_and_removes_probe_files(cluster):
    cluster.check_nodes(ONE_GPU)
    assert cluster.has_gpus()
    assert cluster.count_slots(ONE_GPU) == 2
    assert list(Path(str(cluster.files)).glob(".probe*")) == []


@pytest.mark.slow
def test_error_names_each_node_with_unusable_gpu(cluster, monkeypatch):
    def probe_real_gpus(probe=nodes._probe_gpus, variable=nodes.FAKE_GPUS_VARIABLE):
        del os.environ[variable]
        return probe()

    monkeypatch.setattr(nodes, "_probe_gpus", probe_real_gpus)
    with pytest.raises(InputError) as error_info:
        cluster.check_nodes({"CPU": 1, "GPU": 0.5})
    assert str(error_info.value).count("cannot use this machine's GPU") == 2


def test_unusable_slots_do_not_end_wait(cluster, monkeypatch):
    monkeypatch.setattr(autoscaler, "JOIN_TIMEOUT_SECONDS", 1)
    cluster.wait_for_worker(ONE_GPU, unusable_slots=1)
    with pytest.raises(RunError, match="joined in"):
        cluster.wait_for_worker(ONE_GPU, unusable_slots=2)


def test_unschedulable_trial_is_rejected(cluster):
    with pytest.raises(InputError, match=r"needs 2 CPU and 1 GPU.*1 CPU and 1 GPU"):
        cluster.check_nodes({"CPU": 2, "GPU": 1})


def test_error_names_each_node_without_storage_access(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    driver_only_storage = DirectoryStorage("/proc/self/cwd/private")
    with pytest.raises(InputError) as error_info:
        check_storage_access(
            cluster.nodes.list_eligible(ONE_GPU), [driver_only_storage], "Mount it."
        )
    lines = str(error_info.value).splitlines()
    assert sum(socket.gethostname() in line and "does not see" in line for line in lines) == 2


def test_workers_import_shipped_package(cluster):
    def get_import_state():
        import trident

        return trident.__file__, sys.path

    package, path = ray.get(ray.remote(get_import_state).remote())
    assert "py_modules_files" in package
    assert str(Path(str(cluster.files)).parents[2]) not in path  # the driver's working directory


def test_initialized_ray_is_reused_and_left_running(cluster, tmp_path):
    job_id, environment = ray.get_runtime_context().get_job_id(), dict(os.environ)
    with connect_cluster(ClusterOptions(), tmp_path) as inner_cluster, start_local_ray():
        assert inner_cluster.nodes.joined
        assert inner_cluster.count_slots(ONE_GPU) == 2
    assert ray.is_initialized()
    assert (ray.get_runtime_context().get_job_id(), dict(os.environ)) == (job_id, environment)


def test_initialized_ray_needs_same_package_version(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("trident.__version__", "99")
    with (
        pytest.raises(InputError, match=r"(?s)has trident \S+, not 99.*py_modules"),
        connect_cluster(ClusterOptions(), tmp_path),
    ):
        pass
    assert ray.is_initialized()


def test_initialized_ray_rejects_another_address(cluster, tmp_path):
    options = ClusterOptions(address="127.0.0.1:1")
    with pytest.raises(InputError, match=r"ray\.shutdown"), connect_cluster(options, tmp_path):
        pass


@pytest.mark.slow
def test_extraction_survives_node_loss_and_is_cached(ray_cluster, cluster, tmp_path, monkeypatch):
    generate_demo(tmp_path / "shapes", images_per_pair=1)
    train = load_dataset(str(tmp_path / "shapes")).train
    backbone = describe_backbone(pin_model(str(save_tiny_dinov2(tmp_path / "model"))))
    shards = [slice(start, start + 2) for start in range(0, 16, 2)]
    jobs = [
        ShardJob(backbone, train.images[shard], train.digests[shard], (CLS,)) for shard in shards
    ]

    def build_features(extract, restore):
        restore(path := get_cache_directory() / "tokens/cls.npy")
        if not path.exists():
            results = dict(extract(jobs))
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(b"".join(results[job][CLS].tobytes() for job in jobs))
        return path.read_bytes()

    sent_keys, read_images = [], extraction._read_images

    def remove_node_at_fourth_job(job):
        sent_keys.append(job.key)
        if len(sent_keys) == 4:
            ray_cluster.remove_node(next(iter(ray_cluster.worker_nodes)), allow_graceful=True)
        return read_images(job)

    monkeypatch.setattr(extraction, "_read_images", remove_node_at_fourth_job)
    monkeypatch.setenv("TRIDENT_HOME", str(tmp_path / "head"))
    expected = b"".join(job.run()[CLS].tobytes() for job in jobs)
    assert cluster.prepare_features(build_features) == expected
    assert len(sent_keys) - len(jobs) in (0, 1)

    sent_keys.clear()
    monkeypatch.setenv("TRIDENT_HOME", str(tmp_path / "new-head"))
    assert cluster.prepare_features(build_features) == expected
    assert sent_keys == []


@pytest.mark.parametrize("address", ["127.0.0.1", "ray://127.0.0.1:10001", "closed"])
def test_invalid_address_is_rejected(address):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = address.replace("closed", "{}:{}".format(*closed_socket.getsockname()))
        with (
            pytest.raises(InputError, match="--address"),
            join_cluster(address),
        ):
            pass
