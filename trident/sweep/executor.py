"""Trains a schedule on Ray, and meanwhile updates the ETA, the records and the display."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from trident.cluster.connect import Cluster
from trident.cluster.runtime import redirect_logs, start_local_ray
from trident.config.sweep import SweepConfig
from trident.errors import RunError
from trident.records import RunRecord, get_outcomes_path
from trident.sweep.directory import LOG_FILE
from trident.sweep.eta import count_runnable_runs, estimate_seconds_left
from trident.sweep.jobs import (
    CHECKPOINT_DIRECTORY,
    WorkerSetup,
    get_checkpoint_key,
    get_model_key,
    serialize_plugins,
)
from trident.sweep.scheduler import Scheduler
from trident.sweep.stages import Schedule
from trident.sweep.state import SweepState
from trident.sweep.study import Pruner

ProgressCallback = Callable[[SweepState], None]

_MIN_FLUSH_SECONDS = 1.0
_MAX_FLUSH_OVERHEAD = 0.03  # as a fraction of the driver's time
_RUN_FILE_NAME = re.compile(r"[\w.-]+-[0-9a-f]{8}\.(pt|safetensors)")


def get_run_resources(config: SweepConfig, cluster: Cluster) -> dict[str, float]:
    """Return the Ray resources of one run. Ray must be running."""
    if (gpus := config.options.gpus_per_trial) is None:
        gpus = float(cluster.has_gpus())
    return {"CPU": 1.0, "GPU": gpus} if gpus else {"CPU": 1.0}


class Executor(ExitStack):
    """A context manager. A local Ray starts with the first run, if any, and stops on exit."""

    def __init__(
        self,
        config: SweepConfig,
        state: SweepState,
        cluster: Cluster,
        create_setup: Callable[[], WorkerSetup],
        on_progress: ProgressCallback,
    ) -> None:
        super().__init__()
        self._config, self._state, self._cluster = config, state, cluster
        self._create_setup, self._on_progress = create_setup, on_progress
        self._next_flush_time, self._slot_count = 0.0, 0

    def run_schedule(self, schedule: Schedule) -> None:
        state, pruner = self._state, Pruner() if self._config.options.prune else None
        scheduler = Scheduler(state, schedule, pruner, self._cluster.discard)
        try:
            if scheduler.has_ready_job():
                resources, self._next_flush_time = self._resources, 0.0
                from trident.sweep.ray_tune import run_jobs  # a finished sweep needs no Ray

                setup = replace(self._create_setup(), gpu_fraction=resources.get("GPU", 0))
                on_event = partial(self._update_progress, scheduler)
                on_event()
                try:
                    run_jobs(scheduler, setup, resources, lambda: self._slot_count, on_event)
                finally:
                    self._cluster.request_workers(resources, 0)
        finally:
            state.suspend_runs()
        self._on_progress(state)

    def call_on_worker[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` on a cluster's worker, as its head may have no GPU, or else locally."""
        if not self._cluster.nodes.joined:
            return function(*arguments)
        import ray

        from trident.sweep.worker import call_with_plugins

        self._cluster.wait_for_worker(self._resources)
        remote = ray.remote(num_gpus=self._resources.get("GPU", 0), max_calls=1)(call_with_plugins)
        try:
            return ray.get(
                remote.remote(serialize_plugins(self._config.families), function, *arguments)
            )
        except (
            ray.exceptions.RayTaskError
        ):  # Ray may have assigned a GPU that is known to be faulty
            return function(*arguments)

    def discard_unused_files(self) -> None:
        """Delete the checkpoints that stopped workers left, and the models of scored analyses."""
        runs = self._state.runs.values()
        used_keys = {get_checkpoint_key(run) for run in runs if not run.finished}
        used_keys |= {get_model_key(run) for run in runs if not self._is_model_unused(run)}
        for name in (self._cluster.files / CHECKPOINT_DIRECTORY).list_keys():
            key = f"{CHECKPOINT_DIRECTORY}/{name}"
            if _RUN_FILE_NAME.fullmatch(name) and key not in used_keys:
                self._cluster.discard(key)

    def _is_model_unused(self, run: RunRecord) -> bool:
        if run.stage == "sensitivity":
            return get_outcomes_path(self._state.directory, run.name, "val").exists()
        return run.stage == "ablation" and run.test is not None

    @cached_property
    def _resources(self) -> dict[str, float]:
        self.enter_context(redirect_logs(self._state.directory / LOG_FILE))
        if not self._cluster.nodes.joined:
            self.enter_context(start_local_ray())
        resources = get_run_resources(self._config, self._cluster)
        self._cluster.check_nodes(resources)
        return resources

    def _update_progress(self, scheduler: Scheduler) -> None:
        start, state, sweep = time.monotonic(), self._state, self._state.sweep
        if start < self._next_flush_time:
            return
        self._update_slot_count(scheduler)
        state.set_progress(max(self._slot_count, 1), sweep.seconds_left)
        state.set_progress(sweep.slots, estimate_seconds_left(self._config, sweep, state.runs))
        state.flush()
        self._on_progress(state)
        interval = (time.monotonic() - start) / _MAX_FLUSH_OVERHEAD
        self._next_flush_time = start + max(_MIN_FLUSH_SECONDS, interval)

    def _update_slot_count(self, scheduler: Scheduler) -> None:
        """Count only live nodes, so that runs start in order and the ETA is accurate."""
        cluster, resources, faulty_count = self._cluster, self._resources, len(scheduler.gpu_errors)
        capacity = cluster.count_max_slots(resources) - faulty_count
        if faulty_count and capacity <= 0:
            raise RunError(
                "\n".join(["No GPU can train:", *scheduler.gpu_errors])
                + "\nNo run is marked as failed. Fix that, and run the same command to resume."
            )
        max_parallel = self._config.options.parallel or max(capacity, 1)
        demand = count_runnable_runs(self._config, self._state.sweep, self._state.runs)
        demand = min(max(demand, len(scheduler.active_jobs), 1), max_parallel)
        cluster.request_workers(resources, demand + faulty_count)
        cluster.wait_for_worker(resources, faulty_count)
        self._slot_count = min(cluster.count_slots(resources) - faulty_count, max_parallel)
