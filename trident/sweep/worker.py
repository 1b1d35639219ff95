"""A Ray actor that trains one job after another, and keeps its features on the GPU."""

import math
import os
import pickle
import re
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ray import tune

from trident.config.sweep import RUN_THREADS
from trident.errors import InputError, RunError
from trident.families.registry import get_family, install_plugins
from trident.records import EpochResult
from trident.sweep.jobs import (
    MEMORY_ADVICE,
    OUT_OF_MEMORY,
    Failure,
    Job,
    JobReport,
    JobTrainer,
    WorkerSetup,
)

_REPORT_SECONDS = 1.0  # faster epochs share a report, because each report waits for the driver
_MIN_CHECKPOINT_SECONDS = 30.0
_MAX_CHECKPOINT_OVERHEAD = 0.03  # as a fraction of a run's time
_MIN_AVAILABLE_FRACTION = 0.5  # of a run's GPU memory quota; with less, the GPU counts as occupied


class DeviceError(RunError):
    """The GPU is faulty, and would fail any run."""


class _StorageError(Exception):
    """The cause is in the files or the machine, and not in the run's config."""


def create_trainer(data: Any, job: Job) -> JobTrainer:
    import torch

    from trident.device import check_gpus, get_default_device

    torch.set_num_threads(RUN_THREADS)
    if get_default_device().type == "cpu" and (errors := check_gpus()):  # Ray assigned it a GPU
        raise DeviceError(errors[0])
    family = get_family(job.family)
    return family.create_trainer(data, family.config_class.from_dict(job.settings))


def save_best_model(trainer: Any, job: Job, path: Path) -> None:
    from trident.families.scorer_file import save_scorer

    scorer = trainer.get_best_scorer()
    with _classify_as_storage_error():
        save_scorer(job.family, scorer, path)


def call_with_plugins[T](plugins: bytes, function: Callable[..., T], *arguments: Any) -> T:
    _load_plugins(plugins)
    return function(*arguments)


def _load_plugins(serialized: bytes) -> None:
    """Load what the driver's `serialize_plugins` returned."""
    if serialized:
        install_plugins(pickle.loads(serialized))


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any], setup: WorkerSetup) -> None:  # type: ignore[override]
        if not setup.gpu_fraction:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif setup.gpu_fraction < 1:
            import torch

            if torch.cuda.is_available():  # otherwise one run's features could fill the shared GPU
                torch.cuda.set_per_process_memory_fraction(setup.gpu_fraction)
        self._setup, self._has_faulty_gpu = setup, False
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._attempt: JobAttempt | None = JobAttempt(new_config["job"], self._setup)
        return True

    def step(self) -> dict[str, Any]:
        if self._has_faulty_gpu:  # it idles, so that Ray assigns that GPU to no other worker
            time.sleep(_REPORT_SECONDS)
            return {"report": None}
        if self._attempt is None:
            raise RunError("Replacing this worker: an error may have left its device unusable.")
        report = self._attempt.train_until_report()
        if report.failure and not self._attempt.is_process_reusable:
            self._attempt, self._has_faulty_gpu = None, report.failure.category == "device"
            return {"report": report}
        return {"report": report, "done": report.is_complete or report.failure is not None}

    def cleanup(self) -> None:
        if self._attempt:
            with suppress(Exception):  # the previous checkpoint is still valid
                self._attempt.save_checkpoint()


class JobAttempt:
    """One worker's part of one run, starting from its last checkpoint."""

    def __init__(self, job: Job, setup: WorkerSetup) -> None:
        self._job, self._setup = job, setup
        self._trainer: JobTrainer | None = None
        self._epochs: Iterator[EpochResult] = iter(())
        self._reported_epoch_count = 0
        self._next_checkpoint_time = math.inf
        self.is_process_reusable = True

    def train_until_report(self) -> JobReport:
        is_complete, failure = False, None
        try:
            is_complete = self._train_epochs()
        except Exception as error:
            failure = self._classify_error(error)
        trainer = self._trainer
        epochs = trainer.history[self._reported_epoch_count :] if trainer else []
        self._reported_epoch_count += len(epochs)
        # A complete run keeps its trainer for `save_checkpoint`: a stopping driver drops reports.
        if failure:
            self._trainer, self._epochs = None, iter(())
        device = trainer.device_name if trainer and not failure else None
        return JobReport(epochs, socket.gethostname(), device, is_complete, failure)

    def save_checkpoint(self) -> None:
        start = time.monotonic()
        if self._trainer and (checkpoint := self._trainer.serialize_checkpoint()) is not None:
            with _classify_as_storage_error():
                self._setup.files.write(self._job.checkpoint_key, checkpoint)
        self._schedule_checkpoint(cost_seconds=time.monotonic() - start)

    def _classify_error(self, error: Exception) -> Failure:
        trace = traceback.format_exc()
        if isinstance(error, _StorageError | OSError):
            cause = error.__cause__ if isinstance(error, _StorageError) else error
            return Failure("storage", _describe_error(cause), trace)
        if isinstance(error, RunError | InputError) and not isinstance(error, DeviceError):
            return Failure("run", _describe_error(error), trace)
        self.is_process_reusable, fraction = False, self._setup.gpu_fraction
        gpu_error = (
            str(error) if isinstance(error, DeviceError) else fraction and diagnose_gpu(fraction)
        )
        if not gpu_error:
            return Failure("run", _describe_error(error), trace)
        return Failure(
            "device", f"GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}: {gpu_error}", trace
        )

    def _train_epochs(self) -> bool:
        """Train until a report is due, and return whether the run is complete."""
        trainer, job = self._trainer or self._start_trainer(), self._job
        report_time = time.monotonic() + _REPORT_SECONDS
        while time.monotonic() < report_time:
            if time.monotonic() >= self._next_checkpoint_time and trainer.history:
                self.save_checkpoint()
            if (result := next(self._epochs, None)) is None:
                if job.model_key:
                    with self._setup.files.open_write_path(job.model_key) as path:
                        self._setup.save_model(trainer, job, path)
                return True
            if result.epoch in job.rung_epochs:
                break
        return False

    def _start_trainer(self) -> JobTrainer:
        job, setup = self._job, self._setup
        _load_plugins(setup.plugins)
        with _classify_as_storage_error():
            data = setup.datasets[job.data_key].load_value()
        trainer = setup.create_trainer(data, job)
        with _classify_as_storage_error(), setup.files.open_read_path(job.checkpoint_key) as path:
            is_valid = path is None or _try_load_checkpoint(trainer, path)
        self._trainer = trainer if is_valid else setup.create_trainer(data, job)
        self._epochs = self._trainer.iter_epochs()
        self._schedule_checkpoint(cost_seconds=0)
        return self._trainer

    def _schedule_checkpoint(self, cost_seconds: float) -> None:
        if (interval := self._setup.checkpoint_seconds) is None:
            interval = max(_MIN_CHECKPOINT_SECONDS, cost_seconds / _MAX_CHECKPOINT_OVERHEAD)
        self._next_checkpoint_time = time.monotonic() + interval


def diagnose_gpu(gpu_fraction: float) -> str | None:
    """After a run fails on a GPU, return what is wrong with the GPU itself, if anything."""
    import torch

    from trident.device import check_gpus

    with suppress(RuntimeError, AssertionError):  # a CUDA error corrupts this process's context
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        available_bytes = free_bytes + torch.cuda.memory_reserved()
        if available_bytes < _MIN_AVAILABLE_FRACTION * gpu_fraction * total_bytes:
            available_gb, total_gb = available_bytes / 1e9, total_bytes / 1e9
            return f"Other programs leave only {available_gb:.1f} of its {total_gb:.1f} GB."
    return next(iter(check_gpus()), None)


@contextmanager
def _classify_as_storage_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # on a full disk, torch and safetensors raise their own types
        raise _StorageError from error


def _describe_error(error: BaseException | None) -> str:
    if isinstance(error, RunError | InputError):
        return str(error)
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        return f"{OUT_OF_MEMORY}. {MEMORY_ADVICE} ({text})"
    return text


def _try_load_checkpoint(trainer: JobTrainer, path: Path) -> bool:
    """Return False if the checkpoint is corrupt, in which case the run restarts."""
    try:
        trainer.load_checkpoint(path)
    except Exception:  # safetensors, json and torch each raise their own types
        return False
    return True
