"""The nodes that a Ray cluster has or can start, and the checks that run on them before a trial."""

import math
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trident.cluster import logger
from trident.cluster.runtime import PACKAGE_DIRECTORY
from trident.cluster.storage import Storage
from trident.errors import InputError
from trident.files import find_existing_ancestor, get_cache_directory

Resources = Mapping[str, float]

JOIN_TIMEOUT_SECONDS = 1800  # a new node first installs PyTorch
PROBE_TIMEOUT_SECONDS = 180
REFRESH_SECONDS = 2.0
FAKE_GPUS_VARIABLE = "TRIDENT_PRETEND_GPUS"  # set on a node that declares GPUs it does not have
_HEAD_RESOURCE = "node:__internal_head__"
_REQUIRED_MODULES = ("torch", "numpy", "safetensors", "transformers", "PIL")


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: Resources
    is_head: bool


@dataclass(frozen=True)
class ScalingConfig:
    """The workers that the cluster's YAML file allows."""

    worker_types: tuple[tuple[Resources, int], ...] = ()  # each type's resources and maximum count
    max_workers: int = 0
    static_worker_count: int = 0  # on-premises nodes, whose resources are unknown until they join


class Nodes:
    """A cached view of the cluster's nodes. `joined` is false for the sweep's private local Ray."""

    def __init__(self, joined: bool) -> None:
        self.joined = joined
        self._alive_nodes: list[Node] = []
        self._refreshed_at = -math.inf

    @cached_property
    def scaling_config(self) -> ScalingConfig:
        return run_on_head(_read_scaling_config) if self.joined else ScalingConfig()

    def list_alive(self, refresh: bool = False) -> list[Node]:
        if refresh or time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            self._alive_nodes = [_parse_node(entry) for entry in ray.nodes() if entry["Alive"]]
            self._refreshed_at = time.monotonic()
        return self._alive_nodes

    def list_eligible(self, required: Resources) -> list[Node]:
        """Return the alive nodes that can run a trial that needs `required`."""
        alive_nodes = self.list_alive(refresh=True)
        return [node for node in alive_nodes if count_node_slots(required, node.resources)]

    def list_resources(self) -> list[Resources]:
        """Return the resources of each alive node, and of each worker type that can be started."""
        startable = [resources for resources, _ in self.scaling_config.worker_types]
        return [node.resources for node in self.list_alive()] + startable

    def count_slots(self, required: Resources) -> int:
        return sum(count_node_slots(required, node.resources) for node in self.list_alive())

    def count_max_slots(self, required: Resources) -> int:
        config = self.scaling_config
        head_slots = sum(
            count_node_slots(required, node.resources) for node in self.list_alive() if node.is_head
        )
        worker_slots = [
            count_node_slots(required, resources)
            for resources, max_count in config.worker_types
            for _ in range(max_count)
        ]
        largest_workers = sorted(worker_slots, reverse=True)[: config.max_workers]
        return max(self.count_slots(required), head_slots + sum(largest_workers))

    def has_gpus(self) -> bool:
        return self.has_node(lambda resources: resources.get("GPU", 0) > 0)

    def has_node(self, predicate: Callable[[Resources], bool]) -> bool:
        """Return whether the resources of an alive or startable node satisfy `predicate`.

        On-premises nodes are still joining just after `ray up`, so this waits for them.
        """
        for second in range(JOIN_TIMEOUT_SECONDS):
            worker_count = sum(not node.is_head for node in self.list_alive(refresh=True))
            if any(map(predicate, self.list_resources())):
                return True
            if (missing_count := self.scaling_config.static_worker_count - worker_count) <= 0:
                break
            if second % 60 == 0:
                logger.warning("Waiting for %d more of the cluster's nodes to join.", missing_count)
            time.sleep(1)
        return False


def count_node_slots(required: Resources, available: Resources) -> int:
    """Return how many runs that need `required` fit on a node that has `available`."""
    counts = []
    for name, amount in required.items():
        if name == "GPU" and 0 < amount < 1:  # a fractional request cannot span two GPUs
            counts.append(int(available.get(name, 0)) * math.floor(1 / amount + 1e-9))
        elif amount:
            counts.append(math.floor(available.get(name, 0) / amount + 1e-9))
    return min(counts)


def format_resources(resources: Resources) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"


def parse_scaling_config(config: Mapping[str, Any]) -> ScalingConfig:
    """Parse `config`, a cluster YAML file as `ray up` stores it on the head."""
    node_types = config.get("available_node_types", {}).values()
    if config.get("provider", {}).get("type") == "local":
        worker_count = sum(node_type["min_workers"] for node_type in node_types)
        return ScalingConfig(static_worker_count=worker_count)
    worker_types = tuple(
        (node_type["resources"], node_type["max_workers"])
        for node_type in node_types
        if node_type["max_workers"]
    )
    return ScalingConfig(worker_types, config.get("max_workers", 0))


def run_on_head[T](function: Callable[[], T]) -> T:
    make_remote = ray.remote(num_cpus=0, resources={_HEAD_RESOURCE: 0.001})
    return ray.get(make_remote(function).remote())


def _read_scaling_config() -> ScalingConfig:
    path = Path("~/ray_bootstrap_config.yaml").expanduser()
    return parse_scaling_config(yaml.safe_load(path.read_text()) if path.exists() else {})


def _parse_node(entry: Mapping[str, Any]) -> Node:
    name = f"{entry['NodeManagerHostname']} ({entry['NodeManagerAddress']})"
    return Node(entry["NodeID"], name, entry["Resources"], _HEAD_RESOURCE in entry["Resources"])


def run_probe(nodes: Sequence[Node], probe: Callable[[], list[str]], advice: str) -> None:
    """Run `probe` on each of `nodes`. Raise InputError with its errors, followed by `advice`."""
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(lambda: probe())
    strategies = [NodeAffinitySchedulingStrategy(node.id, soft=False) for node in nodes]
    futures = [task.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    ray.wait(futures, num_returns=len(futures), timeout=PROBE_TIMEOUT_SECONDS)
    alive_ids = {entry["NodeID"] for entry in ray.nodes() if entry["Alive"]}
    lines = [
        f"  {node.name}: {error}"
        for node, future in zip(nodes, futures, strict=True)
        if node.id in alive_ids
        for error in _get_probe_errors(future)
    ]
    if lines:
        raise InputError("\n".join(["Some nodes cannot run trials:", *sorted(lines), advice]))


def _get_probe_errors(future: "ray.ObjectRef[list[str]]") -> list[str]:
    try:
        return ray.get(future, timeout=0)
    except TimeoutError:
        return [f"did not respond in {PROBE_TIMEOUT_SECONDS} s"]
    except RayError as error:
        return [str(error).strip().splitlines()[-1]]


def check_schedulable(nodes: Nodes, required: Resources) -> None:
    """Raise InputError if no alive or startable node has the `required` resources."""
    if not nodes.has_node(lambda available: count_node_slots(required, available) > 0):
        descriptions = sorted(set(map(format_resources, nodes.list_resources())))
        raise InputError(
            f"A trial needs {format_resources(required)}, which no running or startable node has. "
            f"The nodes have: {'; '.join(descriptions)}. "
            "Lower --gpus-per-trial, or add a larger node."
        )


def check_package_version(nodes: Nodes) -> None:
    """Raise InputError unless every node's workers import the driver's version of trident."""
    expected = import_module("trident").__version__

    # Ray pickles a nested function by value, so this one runs even where trident is missing.
    def probe() -> list[str]:
        if not find_spec("trident"):
            return ["cannot import trident"]
        version = getattr(import_module("trident"), "__version__", "unknown")
        return [] if version == expected else [f"has trident {version}, not {expected}"]

    run_probe(
        nodes.list_alive(refresh=True),
        probe,
        f"Install trident-czsl {expected} on every node, or pass "
        f'runtime_env={{"py_modules": ["{PACKAGE_DIRECTORY}"]}} to ray.init.',
    )


def check_storage_access(nodes: Sequence[Node], storages: Sequence[Storage], advice: str) -> None:
    """Raise InputError unless each of `nodes` has the libraries and can use all `storages`."""
    key = f".probe-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        for storage in storages:
            storage.write(key, b"driver")
            stack.callback(storage.remove, key)
        run_probe(nodes, partial(_probe_storages, storages, key), advice)


def _probe_storages(storages: Sequence[Storage], driver_key: str) -> list[str]:
    errors = [f"cannot import {name}" for name in _REQUIRED_MODULES if not find_spec(name)]
    node_key = f"{driver_key}-{uuid.uuid4().hex}"
    for storage in storages:
        try:
            if storage.read(driver_key) is None:
                errors.append(f"does not see the driver's files in {storage}")
            else:
                storage.write(node_key, b"node")
                storage.remove(node_key)
        except OSError as error:
            errors.append(f"cannot access {storage}: {error}")
    cache_directory = get_cache_directory()
    if not os.access(find_existing_ancestor(cache_directory), os.W_OK):
        errors.append(f"cannot write its feature cache to TRIDENT_HOME={cache_directory}")
    return errors


def check_node_gpus(nodes: Nodes, required: Resources) -> None:
    """Raise InputError if PyTorch cannot use a node's GPU: its runs would use one CPU thread."""
    if nodes.joined:
        advice = "Fix those nodes, or remove them from the cluster."
        run_probe(nodes.list_eligible(required), _probe_gpus, advice)
    elif errors := _probe_gpus():
        raise InputError("\n\n".join(errors))


def _probe_gpus() -> list[str]:
    if os.environ.get(FAKE_GPUS_VARIABLE):
        return []
    from trident.device import check_gpus

    return check_gpus(expected=True)
