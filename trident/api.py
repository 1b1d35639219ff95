"""Running and loading sweeps from Python. The CLI calls these functions."""

import errno
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trident.config.options import Options, format_flag
from trident.config.sweep import (
    ClusterOptions,
    ExecutionOptions,
    LaunchOptions,
    SensitivityRequest,
    SweepConfig,
    SweepOptions,
)
from trident.data.catalog import NAMED_DATASETS, expand_user_path, require_dataset_path
from trident.errors import InputError, RunError
from trident.families.registry import FamilySpecs, get_builtin_families
from trident.presets.config_file import read_config_file
from trident.presets.resolve import Command, resolve_config
from trident.records import has_sweep, read_sweep
from trident.reporting.serialization import read_result_rows, read_summary, read_trial_rows
from trident.sweep.directory import get_default_directory, lock_sweep_directory
from trident.sweep.manifest import read_manifest
from trident.tracking.location import (
    describe_tracking_store,
    resolve_tracking_uri,
    strip_credentials,
    validate_tracking_uri,
)

if TYPE_CHECKING:
    from pandas import DataFrame

    from trident.inference.recognizer import Recognizer

PathLike = str | os.PathLike[str]

_DATAFRAME_DIRECTORY = Path("runs", "dataframes")  # for a DataFrame's table, if `out` is unset


@dataclass(frozen=True)
class SweepResult:
    """A view of a sweep's directory. Each access reads the current records."""

    directory: Path
    family: FamilySpecs = ()  # the plugins that `winner` may load

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `trident sweep --json` prints."""
        return read_summary(self.directory)

    @property
    def trials(self) -> "DataFrame":
        """A row for each trial of each searched family, with its score and its params."""
        from pandas import DataFrame

        return DataFrame(read_trial_rows(self.directory))

    @property
    def results(self) -> "DataFrame":
        """A row for each tested model, the winner first. Scores are fractions."""
        from pandas import DataFrame

        return DataFrame(read_result_rows(self.directory))

    @cached_property
    def winner(self) -> "Recognizer":
        """The exported model."""
        from trident.inference.recognizer import Recognizer

        if not read_sweep(self.directory).winner:
            raise InputError(f"The sweep in {self.directory} has no winner yet. Resume it.")
        return Recognizer(self.directory, family=self.family)


def run_sweep(
    dataset: "PathLike | DataFrame | None" = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    **options: Any,
) -> SweepResult:
    """Run, resume or extend a sweep, as `trident sweep` does.

    `options` are that command's flags, with underscores, and None means unset. `family` also takes
    `Family` subclasses. A family's settings are `set={"mine.lr": 1e-5}` or `mine={"lr": 1e-5}`.
    Invalid input raises `InputError`, and a failure raises `RunError`.
    """
    return _run_command("sweep", dataset, out, config, options)


def run_ablation(
    dataset: "PathLike | DataFrame | None" = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    **options: Any,
) -> SweepResult:
    """Ablate the default configs without a search, as `trident ablate --dataset` does."""
    return _run_command("ablate", dataset, out, config, options)


def ablate_sweep(directory: PathLike, **options: Any) -> SweepResult:
    """Ablate the best configs of a finished sweep, as `trident ablate DIR` does."""
    return _analyze_sweep(directory, options, LaunchOptions, None)


def run_sensitivity(
    directory: PathLike,
    setting: str | Sequence[str] = (),
    seeds: int | None = None,
    **options: Any,
) -> SweepResult:
    """Vary one setting at a time around a sweep's best configs, as `trident sensitivity` does.

    Each `setting` is NAME or FAMILY.NAME, optionally with its values, as in "smoothing=0,0.1".
    """
    seed_count = replace(SweepOptions.get_specs()["confirm_seeds"], name="seeds", is_optional=True)
    settings = (setting,) if isinstance(setting, str) else tuple(setting)
    request = SensitivityRequest(settings, seed_count.parse_value(seeds))
    return _analyze_sweep(directory, options, ExecutionOptions, request)


def load_sweep(directory: PathLike, family: FamilySpecs = ()) -> SweepResult:
    """Return the result of the sweep in `directory`, finished or not. It executes no plugin.

    To use the `winner` of a plugin family, pass that plugin's file or class as `family`.
    """
    read_sweep(path := expand_user_path(os.fspath(directory)).absolute())
    return SweepResult(path, family)


def _analyze_sweep(
    directory: PathLike,
    options: Mapping[str, Any],
    options_class: type[Options],
    sensitivity: SensitivityRequest | None,
) -> SweepResult:
    """Run `sensitivity` on a stored sweep, or its ablation if that is None."""
    allowed = {"family", *options_class.get_specs(), *ClusterOptions.get_specs()}
    if rejected := sorted(options.keys() - allowed):
        names = ", ".join(map(format_flag, rejected))
        raise InputError(f"A sweep has its own data, settings and directory. Remove {names}.")
    path, (flags, cluster_options) = expand_user_path(os.fspath(directory)), _split_options(options)
    if not cluster_options.storage:  # otherwise the directory may be restored from there
        read_sweep(path)

    def get_config(stored_directory: Path, has_gpu: bool) -> SweepConfig:
        sweep = read_sweep(stored_directory)
        if sensitivity and not (sweep.winner and sweep.searches):
            raise InputError(
                f"The sweep in {path} has no best config of a searched family to vary. "
                "Run or finish a search with `trident sweep` first."
            )
        added_flags = {} if sensitivity else {"ablate": True}
        return _resolve_stored_config(stored_directory, flags | added_flags, None, "sweep")

    return _launch(path, get_config, cluster_options, is_search=False, sensitivity=sensitivity)


def _run_command(
    command: Command,
    dataset: Any,
    out: PathLike | None,
    config_file: PathLike | None,
    options: Mapping[str, Any],
) -> SweepResult:
    flags, cluster_options = _split_options(options)
    directory = None if out is None else expand_user_path(os.fspath(out))
    config_path = None if config_file is None else expand_user_path(os.fspath(config_file))
    if isinstance(dataset, str | os.PathLike):
        flags["dataset"] = dataset
    elif dataset is not None:
        from trident.data.readers.table import write_dataframe_table

        table_directory = directory or _DATAFRAME_DIRECTORY
        flags["dataset"] = write_dataframe_table(dataset, table_directory, flags.get("columns"))

    keys = {
        *flags,
        *(entry.key for entry in (read_config_file(config_path) if config_path else ())),
    }
    is_stored = directory and has_sweep(directory) and "dataset" not in keys
    if directory and is_stored:
        config = _resolve_stored_config(directory, flags, config_path, command)
    else:  # with a GPU's defaults, to report invalid options before the hardware is known
        config = resolve_config(flags, config_path, command=command, has_gpu=True)
    if config.dataset not in NAMED_DATASETS:
        require_dataset_path(config.dataset)
    if config.options.tracking_uri:
        validate_tracking_uri(config.options.tracking_uri)
    if command == "ablate":
        config = config.replace_options(ablate=True)
        config = replace(config, explicit_options=config.explicit_options | {"ablate"})
    suffix = "-ablation" if command == "ablate" else ""
    directory = directory or get_default_directory(config.dataset, config.sources.columns, suffix)

    def get_config(stored_directory: Path, has_gpu: bool) -> SweepConfig:
        has_default_families = command == "sweep" and not is_stored and "family" not in keys
        return (
            resolve_config(flags, config_path) if has_default_families and not has_gpu else config
        )

    return _launch(directory, get_config, cluster_options, is_search=command == "sweep")


def _split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], ClusterOptions]:
    flags = {name: value for name, value in options.items() if value is not None}
    cluster_values = {name: flags.pop(name) for name in ClusterOptions.filter_values(flags)}
    if "threads" in flags:
        raise InputError("threads is an option of `trident train`. A sweep's runs use one each.")
    return flags, ClusterOptions(**cluster_values)


def _resolve_stored_config(
    directory: Path, flags: Mapping[str, Any], config_path: Path | None, command: Command
) -> SweepConfig:
    """Resolve `flags` with the stored dataset and, by default, the stored families."""
    config = resolve_config(
        {**flags, "dataset": read_sweep(directory).dataset},
        config_path,
        command=command,
        default_families=() if "family" in flags else read_manifest(directory).config.families,
    )
    return replace(config, explicit_options=config.explicit_options - {"dataset"})


def _launch(
    directory: Path,
    get_config: Callable[[Path, bool], SweepConfig],
    cluster_options: ClusterOptions,
    *,
    is_search: bool,
    sensitivity: SensitivityRequest | None = None,
) -> SweepResult:
    """`get_config` takes `has_gpu`, after the directory of any stored sweep or a copy of it."""
    try:
        with lock_sweep_directory(directory):
            _run_locked(directory, get_config, cluster_options, is_search, sensitivity)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(
            f"The disk is full ({error}). No finished run is lost: free some space, "
            "and run the same command to resume."
        ) from None
    return SweepResult(directory.absolute())


def _run_locked(
    directory: Path,
    get_config: Callable[[Path, bool], SweepConfig],
    cluster_options: ClusterOptions,
    is_search: bool,
    sensitivity: SensitivityRequest | None,
) -> None:
    environment = dict(os.environ)  # Ray, torch and MLflow set variables when they are imported

    from trident.cluster.connect import connect_cluster
    from trident.cluster.runtime import restore_environment
    from trident.reporting.report import write_report
    from trident.reporting.terminal import display_progress
    from trident.sweep.resume import open_dataset, open_manifest
    from trident.sweep.runner import run_stages, validate_launch
    from trident.tracking.background import sync_in_background

    def check_stored_sweep(stored_directory: Path) -> None:
        name = f"The storage's sweeps/{directory.resolve().name}"
        config = get_config(stored_directory, _has_gpu_defaults(stored_directory))
        manifest = open_manifest(stored_directory, config, name)
        open_dataset(stored_directory, manifest, name)

    with (
        restore_environment(environment),
        connect_cluster(cluster_options, directory, check_stored_sweep) as cluster,
    ):
        has_gpu = _has_gpu_defaults(directory) if has_sweep(directory) else cluster.has_gpus()
        manifest = open_manifest(directory, get_config(directory, has_gpu))
        validate_launch(directory, manifest.config, is_search=is_search)
        uri = resolve_tracking_uri(manifest.config.options.tracking_uri, directory)
        print(describe_tracking_store(directory, uri), file=sys.stderr)
        with sync_in_background(directory, uri) as sync:
            with display_progress() as on_progress:
                stored_uri = uri and strip_credentials(uri)
                run_stages(
                    directory,
                    manifest,
                    cluster,
                    on_progress,
                    stored_uri,
                    is_search=is_search,
                    sensitivity=sensitivity,
                )
            write_report(directory)
    if sync.problem:
        print(f"warning: {sync.problem}", file=sys.stderr)


def _has_gpu_defaults(directory: Path) -> bool:
    """Return a stored sweep's `has_gpu`, so that it keeps its default families on any hardware."""
    searches, families = read_sweep(directory).searches, get_builtin_families()
    return any(families[name].requires_gpu_by_default for name in searches if name in families)
