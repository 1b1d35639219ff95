"""The GPU utilisation that one driver achieves. The target is 95% of 64 GPUs, with 3 s epochs.

    python benchmarks/scheduling.py [--gpus N] [--trials N] [--epoch-seconds X]

The driver, sampler, pruner, Ray actors and backup are real. The GPUs are logical Ray resources,
and an epoch is a sleep. Utilisation is measured from the last worker's first epoch to the last
trial's, which excludes start-up and the final drain. 64 workers need about 12 GB of memory.
"""

import argparse
import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from trident.cluster.connect import connect_cluster
from trident.config.sweep import ClusterOptions
from trident.presets.resolve import resolve_config
from trident.records import EpochResult, RunRecord, SweepRecord
from trident.sweep.executor import Executor
from trident.sweep.jobs import DataKey, Job, WorkerSetup
from trident.sweep.manifest import SweepManifest
from trident.sweep.stages.search import schedule_search
from trident.sweep.state import SweepState
from trident.sweep.study import silence_optuna

METRICS = ("auc", "best_hm", "best_seen", "best_unseen", "attr_accuracy", "obj_accuracy")


class SleepingTrainer:
    """Its score rises to a random asymptote, so that trials are pruned at the usual rate."""

    device_name = "none"

    def __init__(self, epoch_seconds: float, job: Job) -> None:
        self._epoch_seconds, self._max_epochs = epoch_seconds, job.settings["epochs"]
        self._asymptote = random.Random(repr(job.settings)).random()
        self.history: list[EpochResult] = []

    def iter_epochs(self) -> Iterator[EpochResult]:
        for epoch in range(len(self.history) + 1, self._max_epochs + 1):
            time.sleep(self._epoch_seconds)
            val = dict.fromkeys(METRICS, self._asymptote * epoch / (epoch + 3))
            losses = {"total": 1 / epoch, "worker": os.getpid()}
            self.history.append(EpochResult(epoch, losses, val, self._epoch_seconds, time.time()))
            yield self.history[-1]

    def serialize_checkpoint(self) -> bytes:
        return json.dumps([vars(result) for result in self.history]).encode()

    def load_checkpoint(self, path: Path) -> None:
        self.history = [EpochResult(**result) for result in json.loads(path.read_text())]


def run_search(
    directory: Path, gpu_count: int, trial_count: int, epoch_seconds: float
) -> list[RunRecord]:
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": gpu_count, "GPU": gpu_count})
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["TRIDENT_PRETEND_GPUS"] = "1"
    config = resolve_config({"dataset": "cgqa", "trials": trial_count})
    record = SweepRecord("id", "sleep", "sleep", {}, {}, "auc", 1, False, time.time())
    (sweep_directory := directory / "sweep").mkdir()
    cluster_options = ClusterOptions(storage=str(directory / "storage"))
    with connect_cluster(cluster_options, sweep_directory) as cluster:
        state = SweepState(sweep_directory, record, config)
        state.set_search_backbone("trident", "sleep")
        datasets = {DataKey("sleep"): cluster.share_value(epoch_seconds)}
        setup = WorkerSetup(
            SleepingTrainer, lambda trainer, job, path: path.touch(), datasets, cluster.files
        )
        with Executor(config, state, cluster, lambda: setup, lambda state: None) as executor:
            executor.run_schedule(schedule_search(SweepManifest(config), state))
    return state.trials["trident"]


def compute_utilization(trials: Sequence[RunRecord], gpu_count: int) -> dict[str, float]:
    epochs = sorted(
        (result.ended_at - result.seconds, result.ended_at, result.losses["worker"])
        for trial in trials
        for result in trial.history
    )
    worker_start_times: dict[float, float] = {}
    for start, _, worker in epochs:
        worker_start_times.setdefault(worker, start)
    window_start = list(worker_start_times.values())[:gpu_count][-1]
    window_end = max(trial.history[0].ended_at - trial.history[0].seconds for trial in trials)
    if len(worker_start_times) < gpu_count or window_end <= window_start:
        raise SystemExit("The search ended before every worker had started. Raise --trials.")
    busy_seconds = sum(
        max(min(end, window_end) - max(start, window_start), 0) for start, end, _ in epochs
    )
    return {
        "utilization": busy_seconds / (gpu_count * (window_end - window_start)),
        "window_seconds": window_end - window_start,
        "trials_ended_in_window": sum(
            window_start < trial.history[-1].ended_at < window_end for trial in trials
        ),
        "pruned": sum(trial.state == "PRUNED" for trial in trials),
        "workers_started": len(worker_start_times),
        "startup_seconds": window_start - epochs[0][0],
    }


@silence_optuna()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=64)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--epoch-seconds", type=float, default=3.0)
    args = parser.parse_args()
    machine = {"cores": os.cpu_count(), "load_before": os.getloadavg()[0]}
    with TemporaryDirectory() as directory:
        trials = run_search(Path(directory), args.gpus, args.trials, args.epoch_seconds)
    machine["load_after"] = os.getloadavg()[0]
    print(json.dumps(vars(args) | compute_utilization(trials, args.gpus) | machine, indent=1))


if __name__ == "__main__":
    main()
