"""Creating a sweep in a directory, or checking that a launch continues the one that is there."""

import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trident import __version__
from trident.config.options import format_flag
from trident.config.space import serialize_space
from trident.config.sweep import Sources, SweepConfig, SweepOptions
from trident.data.catalog import NAMED_DATASETS, expand_user_path
from trident.data.dataset import Dataset
from trident.data.load import get_download_bytes, load_dataset
from trident.data.splits.storage import compute_fingerprint
from trident.errors import InputError
from trident.features.pipeline import resolve_dataset_spec, resolve_sources
from trident.features.prepared import PreparedDataset, load_stored_dataset, matches_fingerprint
from trident.records import SweepRecord, has_sweep, read_sweep
from trident.sweep.manifest import PERSISTENT_OPTIONS, SweepManifest, read_manifest
from trident.sweep.stages.search import read_warm_starts

# These options affect how the data and the frozen inputs are fetched, and not what they are.
_ACCESS_OPTIONS = ("columns", "aux_url", "aux_concurrency", "allow_slow")


def open_manifest(
    directory: Path, requested: SweepConfig, display_name: str | None = None
) -> SweepManifest:
    """Return the manifest to launch with, and write nothing. Errors use `display_name`."""
    requested = replace(
        requested,
        dataset=resolve_dataset_spec(requested.dataset),
        sources=resolve_sources(requested.sources),
    )
    for name in ("ablation_vectors", "feasibility_vectors"):
        if path := getattr(requested.options, name):
            requested = requested.replace_options(**{name: str(expand_user_path(path).absolute())})
    if not has_sweep(directory):
        if requested.searches and (start_from := requested.options.start_from):
            return SweepManifest(
                requested, read_warm_starts(expand_user_path(start_from), requested)
            )
        return SweepManifest(requested)
    manifest = read_manifest(directory, requested)
    stored = manifest.config
    reject_differences(display_name or directory, _pair_options(stored, requested))
    access_options = {
        name: value
        for name in _ACCESS_OPTIONS
        if (value := getattr(requested.sources, name)) != getattr(Sources(), name)
        or name in requested.explicit_options
    }
    config = replace(
        stored,
        dataset=requested.dataset,
        sources=replace(stored.sources, **access_options),
        options=_merge_options(stored.options, requested, read_sweep(directory)),
        flag_names=requested.flag_names,
    )
    return replace(manifest, config=config)


def open_dataset(
    directory: Path, manifest: SweepManifest, display_name: str | None = None
) -> Dataset | None:
    """Return the manifest's data, or None if it needs a download. It must be the sweep's data."""
    spec = manifest.config.dataset
    if get_download_bytes(spec):
        return None
    if not has_sweep(directory):
        return load_dataset(spec, manifest.config.sources.columns)
    sweep = read_sweep(directory)
    dataset = load_stored_dataset(spec, manifest.config.sources.columns, sweep.provenance["data"])
    if not matches_fingerprint(sweep.provenance["data"], dataset):
        stored = f"{sweep.dataset} (fingerprint {sweep.provenance['data']})"
        requested = f"{spec} (fingerprint {compute_fingerprint(dataset)})"
        reject_differences(display_name or directory, {"data": (stored, requested)})
    return dataset


def open_record(directory: Path, config: SweepConfig, prepared: PreparedDataset) -> SweepRecord:
    """Return the directory's record, whose frozen inputs must be unchanged, or a new record."""
    provenance, shared_config = prepared.provenance, config.shared_config
    if has_sweep(directory):
        sweep = read_sweep(directory)
        names = provenance.keys() & sweep.provenance.keys() - {"data"}  # `open_dataset` checks that
        reject_differences(directory, {n: (sweep.provenance[n], provenance[n]) for n in names})
        return sweep
    return SweepRecord(
        id=uuid.uuid4().hex,
        dataset=prepared.dataset_spec,
        dataset_name=prepared.dataset.name,
        sources=vars(prepared.sources) | {"backbone": ", ".join(prepared.backbones)},
        provenance=provenance | {"code": get_code_version()},
        metric=shared_config.metric,
        top_k=shared_config.top_k,
        open_world=shared_config.open_world,
        started_at=time.time(),
        kind="ablation",  # until a launch that searches
        phase="screen",
    )


def reject_differences(directory: Path | str, values: Mapping[str, tuple[object, object]]) -> None:
    """`values` maps each name to its stored and its requested value."""
    lines = [f"  {name}: was {old}, now {new}" for name, (old, new) in values.items() if old != new]
    if lines:
        raise InputError(
            f"{directory} contains a sweep that differs from this one:\n"
            + "\n".join(sorted(lines))
            + "\nRepeat its data and options to resume it, or pass another --out for a new sweep."
            + " To retrain its winner on changed data, run `trident update`." * ("data" in values)
        )


def get_code_version() -> str:
    """Return the release, with the commit if this is a checkout."""
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists() and (git := shutil.which("git")):
        command = [git, "-C", str(checkout), "rev-parse", "--short", "HEAD"]
        if commit := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return f"{__version__}+{commit}"
    return __version__


def _pair_options(stored: SweepConfig, requested: SweepConfig) -> dict[str, tuple[object, object]]:
    """Return the stored and requested values of the options that must not change."""
    names = requested.explicit_options - {"dataset"}
    if "dataset" in requested.explicit_options:  # a complete command: an omission is a change too
        names |= stored.explicit_options - {"dataset"}
    else:  # the settings that the sweep fixed stay out of its spaces
        searches = {}
        for family, search in requested.searches.items():
            stored_space = stored.searches[family].space if family in stored.searches else {}
            space = {
                name: dimension
                for name, dimension in search.space.items()
                if name in stored_space or f"{family}.{name}" not in stored.explicit_options
            }
            searches[family] = replace(search, space=space)
        requested = replace(requested, searches=searches)
    old, new = _flatten_config(stored), _flatten_config(requested)
    pairs = {
        name: (old[name], new[name])
        for name in names & old.keys() & new.keys() - {*_ACCESS_OPTIONS}
    }
    if stored.dataset in NAMED_DATASETS and requested.dataset in NAMED_DATASETS:
        pairs["dataset"] = stored.dataset, requested.dataset  # paths are compared by content
    return pairs


def _flatten_config(config: SweepConfig) -> dict[str, object]:
    values: dict[str, object] = vars(config.sources) | vars(config.shared_config)
    values["backbone"] = ", ".join(config.sources.backbone)
    values["family"] = ", ".join(sorted(config.families))
    for family, run_config in config.default_configs.items():
        values |= {f"{family}.{name}": value for name, value in vars(run_config).items()}
    for family, search in config.searches.items():
        values |= {f"{family}.{name}": "searched" for name in search.space}
        values[f"{family}.space"] = serialize_space(search.space)
    return values


def _merge_options(
    stored: SweepOptions, requested: SweepConfig, sweep: SweepRecord
) -> SweepOptions:
    omitted = set(PERSISTENT_OPTIONS) - requested.explicit_options
    if "hours" in requested.explicit_options:
        omitted.discard("trials")
    options = replace(requested.options, **{name: getattr(stored, name) for name in omitted})
    # Dropping results that have been seen would allow picking the favourable ones.
    has_ablation = stored.ablate or any(sweep.ablation_run_names)
    for name in ("splits", "ablation_seeds") if has_ablation else ("splits",):
        if getattr(options, name) < (count := getattr(stored, name)):
            print(f"note: the sweep keeps its {format_flag(name)} {count}.", file=sys.stderr)
            options = replace(options, **{name: count})
    return options
