"""Run feature extraction jobs on the cluster's workers, retrying the job of a lost worker."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from trident.cluster.autoscaler import Autoscaler
from trident.cluster.nodes import Nodes, Resources, run_probe
from trident.errors import InputError, RunError
from trident.features.jobs import Arrays, Job, ShardJob

MAX_CONSECUTIVE_LOSSES_PER_WORKER = 3


class _Extractor:
    """A Ray actor, so that the model stays loaded on one GPU and is freed when extraction ends."""

    def signal_ready(self) -> None:
        pass

    def run_job(self, job: Job, images: Sequence[bytes]) -> Arrays:
        if not isinstance(job, ShardJob):
            return job.run()
        with TemporaryDirectory(prefix="trident-") as directory:
            local_paths = tuple(
                Path(directory, f"{index}-{path.name[-99:]}")
                for index, path in enumerate(job.images)
            )
            for path, content in zip(local_paths, images, strict=True):
                path.write_bytes(content)
            return replace(job, images=local_paths).run()


def extract_on_cluster(
    nodes: Nodes, autoscaler: Autoscaler, required: Resources, jobs: Sequence[Job]
) -> Iterator[tuple[Job, Arrays]]:
    """Yield each of `jobs` with its result, in completion order.

    The image bytes are sent with each job, so only the driver needs the dataset.
    """
    _check_model_directories(nodes, required, jobs)
    make_remote = ray.remote(num_cpus=required.get("CPU", 0), num_gpus=required.get("GPU", 0))
    extractor_class: Any = make_remote(_Extractor)
    queue = deque(jobs)
    # The actor and job of each pending call. An actor gets its first job only once it has started,
    # so that no job waits for a node that never joins.
    calls: dict[Any, tuple[Any, Job | None]] = {}
    loss_count = max_worker_count = 0
    try:
        while remaining_count := len(queue) + sum(job is not None for _, job in calls.values()):
            autoscaler.wait_for_worker(required)
            while len(calls) < min(max(nodes.count_max_slots(required), 1), remaining_count):
                actor = extractor_class.remote()
                calls[actor.signal_ready.remote()] = actor, None
            max_worker_count = max(max_worker_count, len(calls))
            for future in ray.wait(list(calls), timeout=2, fetch_local=False)[0]:
                actor, job = calls.pop(future)
                try:
                    arrays = _get_result(future)
                except (RayActorError, ObjectLostError, OutOfMemoryError) as error:
                    ray.kill(actor)
                    queue.extendleft([job] if job else [])
                    loss_count += 1
                    if loss_count > MAX_CONSECUTIVE_LOSSES_PER_WORKER * max_worker_count:
                        raise RunError(
                            f"Extraction lost {loss_count} workers in a row: {error}"
                        ) from None
                    continue
                if queue:
                    next_job = queue.popleft()
                    calls[actor.run_job.remote(next_job, _read_images(next_job))] = actor, next_job
                else:
                    ray.kill(actor)
                if job:
                    loss_count = 0
                    yield job, arrays
    finally:
        for actor, _ in calls.values():
            ray.kill(actor)


def _get_result(future: Any) -> Any:
    try:
        return ray.get(future)
    except RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        raise RunError(f"Extraction failed on a node: {error}") from None


def _read_images(job: Job) -> list[bytes]:
    return [path.read_bytes() for path in job.images] if isinstance(job, ShardJob) else []


def _check_model_directories(nodes: Nodes, required: Resources, jobs: Sequence[Any]) -> None:
    models = {job.backbone.model if isinstance(job, ShardJob) else job.model for job in jobs}
    if directories := sorted(model.name for model in models if model.is_local):
        run_probe(
            nodes.list_eligible(required),
            lambda: [f"has no directory {name}" for name in directories if not Path(name).is_dir()],
            "Copy the model to the same path on every node, or pass its name on the model hub.",
        )
