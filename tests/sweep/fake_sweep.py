"""The real driver, Ray and workers, with a fake trainer.

`python -m tests.sweep.fake_sweep DIRECTORY FLAGS` runs a search and its confirmation, with the
CLI's exit codes. A run's `local_features` selects a scenario, and its `smoothing` sets its score.
"""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from trident.backbones.spec import BackboneSpec
from trident.config.space import Range
from trident.config.sweep import SearchConfig, Sources, SweepConfig, SweepOptions
from trident.errors import RunError
from trident.families.trident.config import TridentConfig
from trident.interrupts import interrupt_on_signals
from trident.records import EpochResult, SweepRecord, has_sweep, read_sweep
from trident.sweep.jobs import DataKey, WorkerSetup
from trident.sweep.manifest import SweepManifest
from trident.sweep.stages.confirm import schedule_candidates
from trident.sweep.state import SweepState
from trident.sweep.worker import DeviceError

DIVERGES, COLLAPSES, RAISES, KILLED_ONCE, OUT_OF_MEMORY, ALWAYS_KILLED, LOW_SCORE = range(11, 18)
FAILURE_EPOCH = 3
BACKBONE = Sources().backbone[0]
BACKBONES = {BACKBONE: BackboneSpec(hidden_size=8, layer_count=2, grid_size=2, embedding_dim=8)}
SPACE = {"smoothing": Range(0.0, 0.3), "local_features": Range(1, 8)}


class FakeTrainer:
    """`data` is from `make_fake_data`. Each epoch that starts appends a line to epochs.log."""

    device_name = "CPU"

    def __init__(self, data, job):
        self.data, self.job, self.history = data, job, []
        self.log_directory = Path(data["log_directory"])
        if os.environ.get("CUDA_VISIBLE_DEVICES") in data["faulty_gpus"]:
            with (self.log_directory / "faulty-gpu.log").open("a") as log:
                log.write(f"{job.name}\n")
            raise DeviceError("Uncorrectable ECC error.")

    def iter_epochs(self):
        settings, seconds = self.job.settings, self.data["epoch_seconds"]
        scenario = settings["local_features"]
        for epoch in range(len(self.history) + 1, settings["epochs"] + 1):
            with (self.log_directory / "epochs.log").open("a") as log:
                log.write(f"{self.job.name} {epoch} {os.getpid()}\n")
            if epoch == FAILURE_EPOCH:
                self._inject_failure(scenario)
            time.sleep(seconds)
            score = (0.5 + settings["smoothing"]) * epoch / (epoch + 1)
            if scenario == LOW_SCORE or (scenario == COLLAPSES and epoch > FAILURE_EPOCH):
                score = 0.01
            val = dict.fromkeys(("auc", "best_hm", "best_seen", "best_unseen"), score)
            self.history.append(EpochResult(epoch, {"total": 1 / epoch}, val, seconds, time.time()))
            yield self.history[-1]

    def _inject_failure(self, scenario):
        killed_marker = self.log_directory / "killed"
        if scenario == DIVERGES:
            raise RunError("The loss is not finite in epoch 3.")
        if scenario == RAISES or (self.log_directory / "broken").exists():
            raise ZeroDivisionError(f"a bug in process {os.getpid()}")
        if scenario == OUT_OF_MEMORY:
            bytearray(2**62)
        if scenario == ALWAYS_KILLED or (scenario == KILLED_ONCE and not killed_marker.exists()):
            killed_marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def serialize_checkpoint(self):
        history = json.dumps([vars(result) for result in self.history])
        return (history + " " * self.data["checkpoint_bytes"]).encode()

    def load_checkpoint(self, path):
        self.history = [EpochResult(**result) for result in json.loads(path.read_text())]


def save_fake_model(trainer, job, path):
    path.write_text("best")


def make_fake_data(log_directory, epoch_seconds=0.0, checkpoint_bytes=0, faulty_gpus=()):
    return {
        "log_directory": str(log_directory),
        "epoch_seconds": epoch_seconds,
        "checkpoint_bytes": checkpoint_bytes,
        "faulty_gpus": faulty_gpus,
    }


def read_epoch_log(log_directory):
    """Return the run name, the epoch and the process id of each epoch that a worker started."""
    rows = map(str.split, (log_directory / "epochs.log").read_text().splitlines())
    return [(name, int(epoch), int(pid)) for name, epoch, pid in rows]


def read_trained_epochs(log_directory, run):
    """Return every epoch that a worker started for `run`, including repeats."""
    return [epoch for name, epoch, _ in read_epoch_log(log_directory) if name == run.name]


def make_manifest(scenarios=(), space=SPACE, epochs=8, defaults=None, **options):
    """Return a search of TRIDENT, whose trials after the default config have `scenarios`."""
    reference = TridentConfig(epochs=epochs)
    config = SweepConfig(
        "fake",
        Sources(),
        ("trident",),
        {"trident": reference.replace(**defaults or {})},
        {"trident": SearchConfig(space, {"paper": reference})},
        SweepOptions(**{"confirm_top": 1, "confirm_seeds": 1} | options),
        frozenset(["trident.space"]),
    )
    warm_starts = [{"local_features": scenario} for scenario in scenarios]
    return SweepManifest(config, {"trident": warm_starts})


def replace_options(manifest, **options):
    return replace(manifest, config=manifest.config.replace_options(**options))


def replace_search(manifest, **fields):
    searches = {"trident": replace(manifest.config.searches["trident"], **fields)}
    return replace(manifest, config=replace(manifest.config, searches=searches))


def open_state(directory, manifest, **state_options):
    if has_sweep(directory):
        sweep = read_sweep(directory)
    else:
        dataset = manifest.config.dataset
        sweep = SweepRecord(
            "id", dataset, "fake", {}, {"data": "fake"}, "auc", 1, False, time.time()
        )
    directory.mkdir(exist_ok=True)
    return SweepState(directory, sweep, manifest.config, **state_options)


def main(directory, epoch_seconds=0.0, checkpoint_bytes=0, gpu_count=0, faulty_gpus=(), **flags):
    from tests.sweep import fake_sweep  # so that workers import the trainer, as in a real sweep
    from trident.cluster.connect import connect_cluster
    from trident.config.sweep import ClusterOptions
    from trident.sweep.directory import lock_sweep_directory
    from trident.sweep.executor import Executor
    from trident.sweep.study import silence_optuna

    if gpu_count:
        os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": gpu_count, "GPU": gpu_count})
    manifest = make_manifest(**flags)
    config = manifest.config
    data = make_fake_data(directory.parent, epoch_seconds, checkpoint_bytes, faulty_gpus)
    with (
        silence_optuna(),
        lock_sweep_directory(directory),
        connect_cluster(ClusterOptions(), directory) as cluster,
    ):
        state = open_state(directory, manifest)
        setup = WorkerSetup(
            fake_sweep.FakeTrainer,
            fake_sweep.save_fake_model,
            {DataKey(BACKBONE): cluster.share_value(data)},
            cluster.files,
            checkpoint_seconds=config.options.checkpoint_seconds,
        )
        with Executor(config, state, cluster, lambda: setup, lambda state: None) as executor:
            executor.run_schedule(schedule_candidates(manifest, BACKBONES, state))
            executor.discard_unused_files()


if __name__ == "__main__":
    try:
        with interrupt_on_signals():
            main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
    except KeyboardInterrupt:
        sys.exit(130)
    except RunError as error:
        sys.exit(f"error: {error}")
