"""plan.json: the configuration that a sweep began with, which outlives the presets behind it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from trident.config.space import parse_space, serialize_space
from trident.config.sweep import MAX_TRIALS, SearchConfig, Sources, SweepConfig, SweepOptions
from trident.data.dataset import Auxiliary
from trident.errors import InputError
from trident.families.registry import (
    BASELINE_FAMILY,
    PluginInfo,
    get_family,
    get_plugins,
    restore_sweep_plugins,
    save_plugin_code,
)
from trident.files import read_versioned_json, write_versioned_json
from trident.presets.config_file import OPTION_SPECS
from trident.records import FORMAT, LEGACY_FAMILY, read_runs, read_sweep
from trident.sweep.directory import MANIFEST_FILE

# A later launch may change these options. One that omits them keeps the stored values.
PERSISTENT_OPTIONS = (
    *("trials", "prune", "confirm_top", "confirm_seeds"),
    *("splits", "ablate", "ablation_seeds", "ablation_vectors"),
    *("report_top_k", "feasibility_vectors"),
)


@dataclass(frozen=True)
class SweepManifest:
    config: SweepConfig  # with absolute paths
    # By family: the best params of the sweep that --start-from names.
    warm_starts: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict)
    auxiliary: Auxiliary | None = None  # stored, so that a later LLM answer cannot change the sweep
    restarted_families: frozenset[str] = frozenset()  # not stored: see `read_manifest`


def write_manifest(directory: Path, manifest: SweepManifest) -> None:
    config, auxiliary = manifest.config, manifest.auxiliary
    plugins = save_plugin_code(config.families, directory)
    content = {
        "dataset": config.dataset,
        "sources": vars(config.sources),
        "families": config.families,
        "plugins": {name: vars(info) for name, info in plugins.items()},
        "settings": {name: vars(run_config) for name, run_config in config.default_configs.items()},
        "searches": {
            name: vars(search)
            | {
                "space": serialize_space(search.space),
                "references": {key: vars(value) for key, value in search.references.items()},
            }
            for name, search in config.searches.items()
        },
        "options": {name: getattr(config.options, name) for name in PERSISTENT_OPTIONS},
        "given": sorted(config.explicit_options),
        "warm_starts": manifest.warm_starts,
        "auxiliary": None,
    }
    if auxiliary:
        lines = ["\t".join(pair + words) for pair, words in auxiliary.words.items()]
        content["auxiliary"] = vars(auxiliary) | {"words": lines}
    write_versioned_json(directory / MANIFEST_FILE, content, FORMAT)


def read_manifest(directory: Path, requested: SweepConfig | None = None) -> SweepManifest:
    """Read the manifest, and load the plugins that it names. Their code must be unchanged.

    The exception is a plugin of `requested` that has not trained one epoch, as after a bug fix.
    It restarts with the configuration in `requested`.
    """
    if not (path := directory / MANIFEST_FILE).is_file():
        raise InputError(f"{path} is missing. Restore it, or pass another --out.")
    migrations = {1: partial(_migrate_v1, directory), 2: partial(_migrate_v2, directory)}
    stored = read_versioned_json(path, FORMAT, migrations)
    plugins = {name: PluginInfo(**info) for name, info in stored["plugins"].items()}
    restarted = _find_restartable_families(directory, plugins, requested)
    restore_sweep_plugins({k: v for k, v in plugins.items() if k not in restarted}, directory)

    default_configs, searches = {}, dict[str, SearchConfig]()
    for name, settings in stored["settings"].items():
        config_class, search = get_family(name).config_class, stored["searches"].get(name)
        if requested and name in restarted:
            default_configs[name] = requested.default_configs[name]
            searches |= {name: requested.searches[name]} if name in requested.searches else {}
            continue
        default_configs[name] = config_class.from_dict(settings)
        if search:
            references = {k: config_class.from_dict(v) for k, v in search["references"].items()}
            space = parse_space(search["space"], config_class)
            portfolio = tuple(search.get("portfolio", ()))
            searches[name] = SearchConfig(
                **search | {"space": space, "references": references, "portfolio": portfolio}
            )
    config = SweepConfig(
        stored["dataset"],
        Sources.from_dict(stored["sources"]),
        tuple(stored["families"]),
        default_configs,
        searches,
        SweepOptions.from_dict(stored["options"]),
        frozenset(stored["given"]),
    )
    auxiliary = None
    if answers := stored["auxiliary"]:
        rows = (line.split("\t") for line in answers["words"])
        words = {(attribute, obj): tuple(adjectives) for attribute, obj, *adjectives in rows}
        auxiliary = Auxiliary(**answers | {"words": words})
    return SweepManifest(config, stored["warm_starts"], auxiliary, restarted)


def _find_restartable_families(
    directory: Path, stored: Mapping[str, PluginInfo], requested: SweepConfig | None
) -> frozenset[str]:
    loaded = get_plugins(requested.families if requested else ())
    changed = {
        name for name in stored.keys() & loaded if loaded[name].info.digest != stored[name].digest
    }
    if changed:
        changed -= {run.family for run in read_runs(directory).values() if run.history}
    return frozenset(changed)


def _migrate_v1(directory: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 had one family and one backbone, padded images, and had no run for its probe."""
    sweep, settings = read_sweep(directory), {LEGACY_FAMILY: stored["settings"]}
    if sweep.baseline is None:
        depths = {stored[key]["patch_depth"] for key in ("settings", "paper")}
        depths.update(stored["space"].get("patch_depth", ()))
        probe_depth = depths.pop() if len(depths) == 1 else None
        settings[BASELINE_FAMILY] = stored["settings"] | {"probe_depth": probe_depth}
    options = stored["options"]
    if options["trials"] == MAX_TRIALS:  # only that launch's --hours limited it
        options = options | {"trials": sweep.searches[LEGACY_FAMILY].trial_count or 1}
    paths = {
        key: sweep.sources[key] for key in ("backbone", "word_model", "word_vectors", "aux_file")
    }
    added = {
        "dataset": sweep.dataset,
        "sources": stored["sources"] | paths | {"resize": "pad"},
        "families": [LEGACY_FAMILY],
        "settings": settings,
        "options": options,
        "auxiliary": None,
    }
    return _migrate_v2(directory, stored | added)


def _migrate_v2(directory: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had one search and one namespace of settings, and fewer persistent options."""
    sweep = read_sweep(directory)
    owners = {"space": LEGACY_FAMILY} | {
        key: name
        for name in stored["settings"]
        for key in get_family(name).config_class.get_specs()
        if key not in OPTION_SPECS
    }
    options = stored["options"] | {"splits": max(map(len, sweep.splits.values()), default=0)}
    if (search := sweep.searches.get(LEGACY_FAMILY)) and search.ablation:
        options["ablation_seeds"] = max(map(len, search.ablation.values()))
        runs = read_runs(directory).values()
        is_mixed = len({run.training_version for run in runs if run.stage == "ablation"}) > 1
        # The path of the static word vectors was not stored, so only the user can resume those.
        options["ablate"] = is_mixed or (sweep.phase == "ablation" and not sweep.ablation_vectors)
    legacy_search = {"space": stored["space"], "references": {"paper": stored["paper"]}}
    return stored | {
        "plugins": {},
        "searches": {LEGACY_FAMILY: legacy_search},
        "options": options,
        "given": [f"{owners[key]}.{key}" if key in owners else key for key in stored["given"]],
        "warm_starts": {LEGACY_FAMILY: stored["hints"]},
    }
