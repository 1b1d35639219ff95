"""A command's `SweepConfig`: presets, overridden by a config file, overridden by flags."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from trident.config.options import format_flag
from trident.config.run import RunConfig, RunSpec
from trident.config.space import Choices, SearchSpace, parse_space
from trident.config.sweep import SearchConfig, Sources, SweepConfig, SweepOptions
from trident.data.catalog import NAMED_DATASETS, get_benchmark_name
from trident.errors import InputError
from trident.families.base import Preset
from trident.families.registry import (
    BASELINE_FAMILY,
    DEFAULT_FAMILY,
    get_builtin_families,
    get_family,
    load_families,
)
from trident.families.requirements import format_setting
from trident.presets.config_file import (
    OPTION_SPECS,
    OTHER_KEYS,
    Entry,
    Overrides,
    drop_replaced_plugins,
    normalize_key,
    read_config_file,
)

Command = Literal["sweep", "ablate", "train"]

_DEMO_PRESET = {"backbone": ("facebook/dinov2-small",), "image_size": 56, "epochs": 15, "trials": 5}
# The paper's frozen models, and a large two-tower model for the baselines.
_BENCHMARK_SOURCES = {
    "backbone": ("llava-hf/llava-1.5-7b-hf", "google/siglip2-large-patch16-256"),
    "word_model": "llava-hf/llava-1.5-7b-hf",
}
_BENCHMARK_TOP_K = {"vaw-czsl": 3}
_NON_SETTING_KEYS = {*OPTION_SPECS, *OTHER_KEYS} - RunConfig.get_specs().keys()


def resolve_config(
    flags: Mapping[str, Any],
    config_file: Path | None = None,
    *,
    command: Command = "sweep",
    default_families: Sequence[str] = (),
    has_gpu: bool = False,
) -> SweepConfig:
    """`flags` has only the options that the user passed. This loads any plugins that they name.

    `default_families` are loaded families, such as a stored sweep's, to use if none is named.
    `has_gpu` adds the built-in families that are too slow to be a default on a CPU.
    """
    file_entries = read_config_file(config_file) if config_file else []
    flag_entries = list(_iter_flag_entries(flags))
    raw_values = {entry.key: entry.value for entry in file_entries + flag_entries}
    members = _read_members(raw_values, flags, command)
    if not default_families and command == "sweep":
        uses_gpu = (
            has_gpu
            and OPTION_SPECS["gpus_per_trial"].parse_value(raw_values.get("gpus_per_trial")) != 0
        )
        builtin_families = get_builtin_families().items()
        default_families = [
            n for n, f in builtin_families if uses_gpu or not f.requires_gpu_by_default
        ]
    families = _select_families(raw_values, members, command, default_families)
    configured = (
        families if command == "train" else tuple(dict.fromkeys([*families, BASELINE_FAMILY]))
    )
    if "family" in flags:
        file_entries = drop_replaced_plugins(file_entries, configured)
    from_file = Overrides.from_entries(file_entries, configured, strict=False)
    from_flags = Overrides.from_entries(flag_entries, configured, strict=True)

    explicit = from_file.options | from_flags.options
    if not (dataset := explicit.get("dataset")):
        raise InputError(f"Pass --dataset: a path, or one of {', '.join(NAMED_DATASETS)}.")
    dataset = dataset.lower() if dataset.lower() in NAMED_DATASETS else dataset
    dataset_preset = _get_dataset_preset(dataset)
    if members:
        explicit["backbone"] = tuple(member["backbone"] for member in members)
    values = dataset_preset | explicit
    if values.get("backbone") != dataset_preset.get("backbone"):  # the size suits that backbone
        values["image_size"] = explicit.get("image_size")
    if "hours" in explicit and "trials" not in explicit:
        values["trials"] = None

    default_configs, searches = {}, {}
    for name in sorted(configured, key=lambda name: name != DEFAULT_FAMILY):
        preset = get_family(name).get_preset(get_benchmark_name(dataset), command == "sweep")
        default_configs[name], search = _resolve_family(name, preset, values, from_file, from_flags)
        if get_family(name).is_searched:
            searches[name] = search
    sets_patience = any(settings.get("patience") for settings in from_flags.settings.values())
    if command == "sweep" and sets_patience and values.get("prune") is False:
        raise InputError(
            "--patience would have no effect: --no-prune disables early stopping. Remove one."
        )
    sources = Sources.from_dict(values)
    if command == "train" and not members and len(explicit.get("backbone", ())) > 1:
        raise InputError(_describe_excess("backbone", sources.backbone))
    return SweepConfig(
        dataset,
        sources,
        families,
        default_configs,
        searches,
        SweepOptions.from_dict(values),
        explicit_options=from_file.keys | from_flags.keys,
        flag_names=from_flags.keys,
        threads=values.get("threads"),
        ensemble=tuple(_resolve_member(member, default_configs, from_flags) for member in members),
    )


def _iter_flag_entries(flags: Mapping[str, Any]) -> Iterator[Entry]:
    """`set` is a mapping, or one or more strings of the form FAMILY.SETTING=VALUE."""
    yield from (Entry(normalize_key(key), value) for key, value in flags.items() if key != "set")
    assignments = flags.get("set", ())
    if isinstance(assignments, Mapping):
        pairs = list(assignments.items())
    else:
        texts = [assignments] if isinstance(assignments, str) else assignments
        if invalid := [text for text in texts if "=" not in str(text)]:
            raise InputError(f"--set takes FAMILY.SETTING=VALUE, not {invalid[0]!r}.")
        pairs = [str(text).partition("=")[::2] for text in texts]
    for key, value in pairs:
        if (key := normalize_key(key)) in _NON_SETTING_KEYS:
            raise InputError(f"--set takes a family's settings. Use {format_flag(key)} for {key}.")
        yield Entry(key, value)


def _select_families(
    raw_values: Mapping[str, Any],
    members: Sequence[Mapping[str, Any]],
    command: Command,
    default_families: Sequence[str],
) -> tuple[str, ...]:
    if members:
        return tuple(dict.fromkeys(member["family"] for member in members))
    if "family" not in raw_values:
        return tuple(default_families or [DEFAULT_FAMILY])
    if not (families := load_families(raw_values["family"])):
        raise InputError("family needs at least one value.")
    for name in families:
        if normalize_key(name) in (*OPTION_SPECS, *OTHER_KEYS):
            raise InputError(f"A family cannot be named {name!r}, which is the name of an option.")
    if command == "train" and len(families) > 1:
        raise InputError(_describe_excess("family", families))
    return families


def _describe_excess(option_name: str, values: Sequence[str]) -> str:
    return (
        f"`trident train` takes one {option_name}, not {len(values)}. "
        "`trident sweep` selects among several."
    )


def _get_dataset_preset(dataset: str) -> dict[str, Any]:
    if (benchmark := get_benchmark_name(dataset)) is None:
        return dict(_DEMO_PRESET) if dataset == "demo" else {}
    # A directory that only has a benchmark's name must not start LLaVA's 14 GB download.
    sources = _BENCHMARK_SOURCES if dataset == benchmark else {}
    return sources | {"top_k": _BENCHMARK_TOP_K.get(benchmark, 1)}


def _resolve_family(
    name: str,
    preset: Preset,
    values: Mapping[str, Any],
    from_file: Overrides,
    from_flags: Overrides,
) -> tuple[RunConfig, SearchConfig]:
    """Return the family's default config and its search. `values` has the options of no family."""
    config_class = get_family(name).config_class
    shared = {
        key: values[key]
        for key, spec in config_class.get_specs().items()
        if key in values and spec.shared
    } | vars(RunConfig.from_dict(values))
    file_settings, flag_settings = (
        source.settings.get(name, {}) for source in (from_file, from_flags)
    )
    default_config = config_class(**{**preset.defaults, **shared, **file_settings, **flag_settings})

    # A space overrides the values beside it, so that a winner's file can be searched around.
    fixed: dict[str, Any] = {}
    space = parse_space(preset.search_space, config_class)
    for source in (from_file, from_flags):
        fixed |= source.settings.get(name, {})
        if name in source.spaces:
            space = source.spaces[name]
            fixed = {key: value for key, value in fixed.items() if key not in space}
    space = {key: dimension for key, dimension in space.items() if key not in fixed}

    inactive = _find_inactive_settings(default_config, space)
    if unused := sorted(inactive & flag_settings.keys()):
        raise InputError(
            f"{', '.join(format_setting(name, key) for key in unused)} would have no effect: "
            f"another setting of {name} disables that component. Remove one of them."
        )
    references = {
        reference: config_class(**{**overrides, **shared, **fixed}).disable_early_stopping()
        for reference, overrides in preset.references.items()
    }
    space = {key: dimension for key, dimension in space.items() if key not in inactive}
    has_own_space = name in from_file.spaces or name in from_flags.spaces
    portfolio = () if has_own_space else tuple(preset.portfolio)
    return default_config, SearchConfig(
        space, references, portfolio, preset.defers_references, preset.compares_backbones
    )


def _find_inactive_settings(config: RunConfig, space: SearchSpace) -> set[str]:
    """Return the settings that `config` leaves without effect and no searched choice enables."""
    inactive = config.get_inactive_settings()
    for name, dimension in space.items():
        for value in dimension.values if isinstance(dimension, Choices) else (dimension.high,):
            if inactive and config.accepts_overrides(**{name: value}):
                inactive &= config.replace(**{name: value}).get_inactive_settings()
    return inactive


def _read_members(
    raw_values: Mapping[str, Any], flags: Mapping[str, Any], command: Command
) -> list[dict[str, Any]]:
    """Return the entries under `blend`, an ensemble's members, with their families loaded."""
    if (members := raw_values.get("blend")) is None:
        return []
    if command != "train":
        raise InputError(
            "The config describes an ensemble (blend), which only `trident train` takes."
        )
    for name in {"family", "backbone"} & flags.keys():
        raise InputError(f"Each member of an ensemble names its own {name}. Remove --{name}.")
    if not (members and isinstance(members, list) and all(isinstance(m, dict) for m in members)):
        raise InputError("blend must list members, each with a family, a backbone and a weight.")
    members = [{normalize_key(key): value for key, value in member.items()} for member in members]
    for member in members:
        if missing := {"family", "backbone", "weight"} - member.keys():
            raise InputError(f"blend: a member has no {min(missing)}.")
        weight = member["weight"]
        if type(weight) not in (int, float) or not 0 < weight < math.inf:
            raise InputError(f"blend: a weight must be a number above 0, not {weight!r}.")
        if len(families := load_families(member["family"])) != 1:
            raise InputError(f"blend: a member must have one family, not {member['family']!r}.")
        member["family"] = families[0]
        member["backbone"] = OPTION_SPECS["backbone"].parse_value(member["backbone"])[0]
    return members


def _resolve_member(
    member: Mapping[str, Any], default_configs: Mapping[str, RunConfig], from_flags: Overrides
) -> tuple[RunSpec, float]:
    family = member["family"]
    entries = [Entry(k, v, "blend") for k, v in member.items() if k not in ("backbone", "weight")]
    config = default_configs[family]
    overrides: dict[str, Any] = {}
    for source in (Overrides.from_entries(entries, [family], strict=False), from_flags):
        overrides |= RunConfig.filter_values(source.options) | source.settings.get(family, {})
    return RunSpec(family, member["backbone"], config.replace(**overrides)), float(member["weight"])
