"""The driver's interface to where a sweep runs: this machine, or a Ray cluster and its storage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from trident.cluster.autoscaler import Autoscaler
from trident.cluster.backup import BACKUP_MARKER, SweepValidator, run_backup
from trident.cluster.cache import RemoteCache, SharedValue, share_value
from trident.cluster.nodes import (
    Nodes,
    Resources,
    check_node_gpus,
    check_package_version,
    check_schedulable,
    check_storage_access,
)
from trident.cluster.runtime import join_cluster, override_environment
from trident.cluster.storage import DirectoryStorage, Storage, is_regular_file, open_storage
from trident.config.sweep import ClusterOptions
from trident.errors import InputError
from trident.files import get_cache_directory

if TYPE_CHECKING:
    from trident.features.jobs import Arrays, Job, JobRunner

MOUNT_TABLE = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "afs", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.s3fs", "fuse.gcsfuse", "fuse.rclone", "fuse.juicefs"),
)


@dataclass(frozen=True)
class Cluster:
    """In the methods, `required` is the resources of one run, and a slot is room for one run."""

    files: Storage  # the only storage that workers write to
    discard: Callable[[str], None]  # deletes a key of `files` once no stored record needs it
    cache: RemoteCache | None
    nodes: Nodes
    autoscaler: Autoscaler
    _checked_resources: list[Resources] = field(default_factory=list)

    def has_gpus(self) -> bool:
        if self.nodes.joined or ray.is_initialized():
            return self.nodes.has_gpus()
        import torch

        return torch.cuda.is_available()  # the private Ray starts only with the first run

    def count_slots(self, required: Resources) -> int:
        """Return the number of slots on the alive nodes. The node list is cached."""
        return self.nodes.count_slots(required)

    def count_max_slots(self, required: Resources) -> int:
        """Return the number of slots if the autoscaler started every node that it may."""
        return self.nodes.count_max_slots(required)

    def request_workers(self, required: Resources, run_count: int) -> None:
        """Request workers for `run_count` concurrent runs, including running ones. 0 cancels."""
        self.autoscaler.request_workers(required, run_count)

    def wait_for_worker(self, required: Resources, unusable_slots: int = 0) -> None:
        """Block until there is a usable slot, busy or not, or a deferred Ctrl-C arrives.

        Raises RunError if another driver has taken over the sweep, so call it regularly.
        """
        self.autoscaler.wait_for_worker(required, unusable_slots)

    def check_schedulable(self, required: Resources) -> None:
        """Raise InputError if no node could provide `required`. This starts no worker."""
        check_schedulable(self.nodes, required)

    def check_nodes(self, required: Resources) -> None:
        """Check each node's libraries, storage access and GPUs, starting a worker if needed."""
        if required in self._checked_resources:
            return
        self.check_schedulable(required)
        with self.autoscaler.reserve_worker(required):
            if self.nodes.joined:
                self.wait_for_worker(required)
                self._check_storage_access(required)
            if required.get("GPU"):
                check_node_gpus(self.nodes, required)
        self._checked_resources.append(required)

    def prepare_features[T](self, build: Callable[["JobRunner", Callable[[Path], object]], T]) -> T:
        """Return `build(extract, restore_file)`.

        `extract` runs extraction jobs on the cluster, and `restore_file` downloads a cache file
        if the storage has it.
        """
        from trident.features.jobs import run_jobs_locally

        extract = self._extract_features if self.nodes.joined else run_jobs_locally
        if self.cache is None:
            return build(extract, lambda path: None)
        with self.cache.sync_files() as restore_file:
            return build(extract, restore_file)

    def share_value[T](self, value: T) -> SharedValue[T]:
        """Make `value`, and the cache files that it refers to, available to every node."""
        return share_value(value, self.cache)

    def _check_storage_access(self, required: Resources) -> None:
        storages = [self.files]
        if self.cache:
            advice = "Every node needs the libraries, and the storage at the same path or URI."
        else:
            storages.append(DirectoryStorage(str(get_cache_directory())))
            advice = "Nodes that share no disk need --storage: a shared directory or an S3 URI."
        check_storage_access(self.nodes.list_eligible(required), storages, advice)

    def _extract_features(self, jobs: Sequence["Job"]) -> Iterable[tuple["Job", "Arrays"]]:
        from trident.cluster.extraction import extract_on_cluster

        if not jobs:
            return ()
        required = {"CPU": 1.0, "GPU": 1.0} if self.has_gpus() else {"CPU": 1.0}
        self.check_nodes(required)  # fail before hours of extraction
        return extract_on_cluster(self.nodes, self.autoscaler, required, jobs)


@contextmanager
def connect_cluster(
    options: ClusterOptions, sweep_directory: Path, validate: SweepValidator | None = None
) -> Iterator[Cluster]:
    """Yield the cluster for the sweep in `sweep_directory`, which the caller has locked.

    The directory may be restored from the storage, so read it only inside the block. If the storage
    has a sweep of this name, `validate` first receives a temporary directory with its sweep.json
    and plan.json. It may raise to reject that sweep, and nothing is then changed.

    A Ray that the caller has initialised is used as a joined cluster, and is never shut down.
    """
    sweep_directory = sweep_directory.resolve()
    check_local_disk(sweep_directory)
    storage = open_storage(options.storage) if options.storage else None
    _check_storage_location(storage, sweep_directory)
    with ExitStack() as stack:
        # Keep the working directory off the sys.path of helper processes started with `python -c`.
        stack.enter_context(override_environment({"PYTHONSAFEPATH": "1"}))
        nodes = Nodes(joined=ray.is_initialized() or bool(options.address))
        if ray.is_initialized():
            _check_initialized_address(options.address)
            check_package_version(nodes)  # the caller's runtime_env need not ship this package
        elif options.address:
            stack.enter_context(join_cluster(options.address))
        if storage is None:
            files: Storage = DirectoryStorage(str(sweep_directory))
            autoscaler = stack.enter_context(closing(Autoscaler(nodes, lambda: None)))
            yield Cluster(files, files.remove, None, nodes, autoscaler)
            return
        files = storage / "sweeps" / sweep_directory.name
        try:
            backup = stack.enter_context(run_backup(sweep_directory, files, validate))
        except OSError as error:
            raise InputError(
                f"Cannot use --storage={storage}: {error}\n"
                "Check that it exists, and that this machine has read and write access."
            ) from None
        autoscaler = stack.enter_context(closing(Autoscaler(nodes, backup.lease.raise_if_lost)))
        yield Cluster(files, backup.discard_file, RemoteCache(storage / "cache"), nodes, autoscaler)


def check_local_disk(directory: Path) -> None:
    """Raise InputError if `directory` is on a network file system, where SQLite's locks fail."""
    if not MOUNT_TABLE.exists():
        return
    mounts = (line.split() for line in MOUNT_TABLE.read_text(errors="replace").splitlines())
    types_by_path = {Path(mount[1].replace(r"\040", " ")): mount[2] for mount in mounts}
    directory = directory.resolve()
    file_system = next(filter(None, map(types_by_path.get, (directory, *directory.parents))), None)
    if file_system in _NETWORK_FILE_SYSTEMS:
        raise InputError(
            f"--out={directory} is on a network file system ({file_system}), which can corrupt the "
            "sweep's SQLite files. Pass a local directory to --out and the network directory to "
            "--storage; the sweep is then copied there while it runs."
        )


def _check_storage_location(storage: Storage | None, sweep_directory: Path) -> None:
    if storage is None:
        if is_regular_file(marker := sweep_directory / BACKUP_MARKER):
            raise InputError(
                f"The checkpoints and candidate models of {sweep_directory} are in its --storage, "
                f"so pass that option again. To continue without it and retrain them, delete "
                f"{marker}."
            )
        return
    root = Path(storage.root).resolve()
    stored_sweeps = (root / "sweeps").resolve()
    if root.is_relative_to(sweep_directory) or sweep_directory.is_relative_to(stored_sweeps):
        raise InputError(
            f"--out={sweep_directory} and --storage={storage} overlap. Change one of them."
        )


def _check_initialized_address(address: str | None) -> None:
    current_address = ray.get_runtime_context().gcs_address
    if address and address not in ("auto", current_address):
        raise InputError(
            f"address={address!r} cannot be used, because this process is connected to the Ray "
            f"cluster at {current_address}. Omit address, or call ray.shutdown() first."
        )
