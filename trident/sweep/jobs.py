"""The messages between the driver and a worker. This module does not import torch."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from trident.cluster.cache import SharedValue
from trident.cluster.storage import Storage
from trident.errors import InputError
from trident.families.registry import get_plugins
from trident.records import EpochResult, RunRecord

CHECKPOINT_DIRECTORY = "checkpoints"
# Stored errors start with these, and a resume matches them.
OUT_OF_MEMORY, WORKER_DIED = "Out of memory", "Its worker died"
MEMORY_ADVICE = (
    "Free some memory, or lower the concurrency with --parallel or --gpus-per-trial, and run the "
    "same command again. A lower batch size needs a new --out."
)


class JobTrainer(Protocol):
    """The part of `training.trainer.Trainer` that a worker uses."""

    @property
    def history(self) -> list[EpochResult]: ...
    @property
    def device_name(self) -> str: ...
    def iter_epochs(self) -> Iterator[EpochResult]: ...
    def serialize_checkpoint(self) -> bytes | None: ...
    def load_checkpoint(self, path: Path) -> None: ...


class DataKey(NamedTuple):
    backbone: str
    split: int = 0
    has_static_word_vectors: bool = False


@dataclass(frozen=True)
class Job:
    name: str
    family: str
    settings: dict[str, Any]  # not a config, whose class a worker may not have loaded yet
    data_key: DataKey
    rung_epochs: tuple[int, ...]  # after which the driver may prune it
    checkpoint_key: str
    model_key: str | None  # None for most trials, whose models are never used


@dataclass(frozen=True)
class WorkerSetup:
    """All that a worker receives besides its jobs. It excludes the test split."""

    create_trainer: Callable[[Any, Job], JobTrainer]  # from a `TrainingData`
    save_model: Callable[[Any, Job, Path], None]  # from that trainer
    datasets: Mapping[DataKey, SharedValue[Any]]
    files: Storage
    plugins: bytes = b""  # from `serialize_plugins`
    checkpoint_seconds: float | None = None
    gpu_fraction: float = 0.0


@dataclass(frozen=True)
class Failure:
    category: Literal["run", "storage", "device"]
    message: str
    traceback: str


@dataclass(frozen=True)
class JobReport:
    epochs: list[EpochResult]  # since the last report; the first includes a checkpoint's
    host: str
    device: str | None = None
    is_complete: bool = False
    failure: Failure | None = None


def serialize_plugins(family_names: Iterable[str]) -> bytes:
    """Pickle the plugins now, so that a worker can report an error in unpickling them."""
    if not (plugins := get_plugins(family_names)):
        return b""
    from ray import cloudpickle

    try:
        return cloudpickle.dumps(list(plugins.values()))
    except Exception as error:  # a user's class may refer to anything
        raise InputError(
            f"Cannot send the family {' or '.join(plugins)} to Ray's workers ({error!r}). "
            "Define it in a .py file, and pass that file as `family`."
        ) from None


def get_checkpoint_key(run: RunRecord) -> str:
    return f"{_get_key_stem(run)}.pt"


def get_model_key(run: RunRecord) -> str:
    return f"{_get_key_stem(run)}.safetensors"


def _get_key_stem(run: RunRecord) -> str:
    # Hashed, because after a restore from a backup a name may belong to a run with other settings.
    identity = json.dumps(run.settings, sort_keys=True)
    if run.training_version > 2:  # the keys of versions 1 and 2 differ by their settings
        identity += str(run.training_version)
    return f"{CHECKPOINT_DIRECTORY}/{run.name}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
