"""Config files and flags: reading and validating their keys, and writing a model's file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from trident.config.options import OptionSpec, format_flag
from trident.config.run import RunConfig
from trident.config.space import SearchSpace, parse_space
from trident.config.sweep import Sources, SweepOptions, TrainOptions
from trident.errors import InputError, format_suggestion
from trident.families.registry import DEFAULT_FAMILY, get_builtin_families, get_family
from trident.files import read_text
from trident.records import LEGACY_FAMILY

MAX_FILE_BYTES = 1_000_000

OPTION_SPECS = {
    name: spec
    for group in (Sources, SweepOptions, TrainOptions, RunConfig)
    for name, spec in group.get_specs().items()
}
OTHER_KEYS = ("dataset", "family", "space", "blend")


class Entry(NamedTuple):
    """One unvalidated key and value."""

    key: str
    value: Any
    location: str = ""  # "FILE:LINE", or empty for a flag


def read_config_file(path: Path) -> list[Entry]:
    entries = _parse_yaml(path)
    keys = {entry.key for entry in entries}
    if "family" in keys or not {"aux_concurrency", "threads", "objective"} <= keys:
        return entries
    # Release 0.1 wrote every option that it had, and no family. Add the values that it implied.
    implied = vars(get_family(LEGACY_FAMILY).config_class()) | {
        "family": LEGACY_FAMILY,
        "resize": "pad",
    }
    return entries + [Entry(k, v, str(path)) for k, v in implied.items() if k not in keys]


def drop_replaced_plugins(entries: Sequence[Entry], families: Sequence[str]) -> list[Entry]:
    """Return a file's `entries` without the settings of its plugins that are not in `families`.

    For when --family replaces the file's `family`. Those plugins are not loaded, so their names
    are unknown, and any section or prefix that names no known family is dropped.
    """
    specs: Any = next((entry.value for entry in entries if entry.key == "family"), [])
    specs = specs if isinstance(specs, list) else [specs]
    known = {normalize_key(name) for name in (*families, *get_builtin_families())}
    if known.issuperset(map(normalize_key, specs)):
        return list(entries)
    return [
        entry
        for entry in entries
        if entry.key.partition(".")[0] in (*known, "space")
        or not ("." in entry.key or isinstance(entry.value, Mapping))
    ]


def format_config_file(*sections: Mapping[str, Any]) -> str:
    """Return the YAML text of the merged `sections`."""
    values = {key: _convert_tuple(value) for section in sections for key, value in section.items()}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def nest_settings(family_name: str, config: RunConfig) -> dict[str, Any]:
    """Return `config` as a config file's keys: flat for a built-in family, nested for a plugin."""
    if family_name in get_builtin_families():
        return dict(vars(config))
    shared = RunConfig.filter_values(vars(config))
    return shared | {family_name: {k: v for k, v in vars(config).items() if k not in shared}}


def normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _convert_tuple(value: Any) -> Any:
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else list(value)
    return value


def _parse_yaml(path: Path) -> list[Entry]:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds {MAX_FILE_BYTES:,} bytes, the limit for a config file.")
    try:
        loader = _Loader(read_text(path))
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must contain lines of the form `key: value`.")
        return [
            Entry(
                normalize_key(key.value),
                loader.construct_object(value, deep=True),
                f"{path}:{key.start_mark.line + 1}",
            )
            for key, value in root.value
        ]
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject a repeated nested key, of which PyYAML would silently keep the last value."""
        keys = [normalize_key(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise ValueError(f"a key is repeated in the section at line {node.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


# No option is a date, so a value that looks like one stays a string.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@dataclass
class Overrides:
    """The validated values of one source: a config file, or the flags.

    A setting's key is FAMILY.SETTING, a section named FAMILY, or a short form such as `lr`.
    """

    families: Sequence[str]  # those that the command runs
    is_strict: bool  # whether a setting of any other family is an error, or is ignored
    options: dict[str, Any] = field(default_factory=dict)  # those that belong to no family
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by family
    spaces: dict[str, SearchSpace] = field(default_factory=dict)  # by family

    @classmethod
    def from_entries(
        cls, entries: Iterable[Entry], families: Sequence[str], *, strict: bool
    ) -> Self:
        """Raise one error that lists every invalid entry."""
        overrides, errors, keys = cls(families, strict), [], set()
        for key, value, location in entries:
            try:
                if key in keys:
                    raise InputError(f"{key} is set twice.")
                keys.add(key)
                overrides._add_entry(key, value)
            except InputError as error:
                errors.append(f"{location}: {error}" if location else str(error))
        if errors:
            raise InputError("\n".join(errors))
        return overrides

    @property
    def keys(self) -> frozenset[str]:
        settings = (f"{family}.{name}" for family, names in self.settings.items() for name in names)
        return frozenset([*self.options, *settings, *(f"{family}.space" for family in self.spaces)])

    def _add_entry(self, key: str, value: Any) -> None:
        prefix, _, setting = key.rpartition(".")
        if family := self._find_family(prefix):
            self._add_setting(family, setting, value)
        elif key in OPTION_SPECS:
            self.options[key] = OPTION_SPECS[key].parse_value(value)
        elif key == "dataset":
            if not isinstance(value, str | os.PathLike):
                raise InputError(f"dataset must be a name or a path, not {value!r}.")
            self.options[key] = str(value).strip()
        elif key in ("family", "blend"):  # validated when the families are loaded
            self.options[key] = value
        elif key == "space":
            self._add_spaces(value)
        elif family := self._find_family(key):
            if not isinstance(value, Mapping):
                raise InputError(f"{family} must map that family's settings to values.")
            for name, setting_value in value.items():
                self._add_setting(family, normalize_key(name), setting_value)
        elif prefix:
            raise InputError(
                f"{key} names the family {prefix!r}, which is not among {', '.join(self.families)}."
                f"{format_suggestion(prefix, self.families)} Add it to --family."
            )
        else:
            for family in self._find_short_form_families(key):
                self._add_setting(family, key, value, is_short_form=True)

    def _add_setting(self, family: str, key: str, value: Any, is_short_form: bool = False) -> None:
        if key == "space":
            self._add_space(family, value)
            return
        if (spec := find_setting(family, key)) is None:
            suggestion = format_suggestion(key, get_family(family).config_class.get_specs())
            raise InputError(f"the family {family} has no setting {key!r}.{suggestion}")
        if key in RunConfig.get_specs():
            raise InputError(f"all families share {key}, so set it without the prefix {family}.")
        parsed = spec.parse_value(value)
        if self._check_selected(family, key):
            settings = self.settings.setdefault(family, {})
            if not (is_short_form and spec.name in settings):  # FAMILY.SETTING takes precedence
                settings[spec.name] = parsed

    def _add_spaces(self, definition: Any) -> None:
        """Dimensions without a family are the default family's, or the only searched family's."""
        if not isinstance(definition, Mapping) or not definition:
            raise InputError("space must map settings to a list or to {low, high, log}.")
        searched = [name for name in self.families if get_family(name).is_searched]
        for key, dimension in definition.items():
            prefix, _, setting = normalize_key(key).rpartition(".")
            if family := self._find_family(prefix):
                self._add_space(family, {setting: dimension})
            elif family := self._find_family(normalize_key(key)):
                self._add_space(family, dimension)
            else:
                self._add_space(
                    searched[0] if len(searched) == 1 else DEFAULT_FAMILY, {key: dimension}
                )

    def _add_space(self, family: str, definition: Any) -> None:
        if not get_family(family).is_searched:
            raise InputError(f"the family {family} is a baseline, so it has no search space.")
        if not isinstance(definition, Mapping) or not definition:
            raise InputError("space must map settings to a list or to {low, high, log}.")
        dimensions = {}
        for key, dimension in definition.items():
            spec = find_setting(family, normalize_key(key))
            if isinstance(dimension, Mapping):
                dimension = {normalize_key(name): value for name, value in dimension.items()}
            dimensions[spec.name if spec else normalize_key(key)] = dimension
        space = parse_space(dimensions, get_family(family).config_class)
        if self._check_selected(family, "space"):
            self.spaces.setdefault(family, {}).update(space)

    def _check_selected(self, family: str, key: str) -> bool:
        if self.is_strict and family not in self.families:
            raise InputError(
                f"{format_flag(key)} would have no effect: it sets {family}.{key}, and {family} is "
                "not among the families that run. Remove it, or use --set FAMILY.SETTING=VALUE."
            )
        return family in self.families

    def _find_family(self, key: str) -> str | None:
        names = [*self.families, *get_builtin_families()]
        return next((name for name in names if normalize_key(name) == key), None)

    def _find_short_form_families(self, key: str) -> list[str]:
        """Return the families that a setting without a family's name applies to."""
        selected = {name: spec for name in self.families if (spec := find_setting(name, key))}
        builtins = [name for name in get_builtin_families() if find_setting(name, key)]
        if shared := [name for name, spec in selected.items() if spec.shared]:
            return shared
        if builtins and (builtins[0] in selected or not selected):
            return builtins[:1]
        if len(selected) == 1:
            return list(selected)
        if selected:
            qualified = " or ".join(f"{name}.{key}" for name in selected)
            raise InputError(f"{key} is ambiguous. Set {qualified}.")
        known = [*OPTION_SPECS, *OTHER_KEYS]
        for name in [*self.families, *get_builtin_families()]:
            known += [name, *get_family(name).config_class.get_specs()]
        raise InputError(f"unknown key {key!r}.{format_suggestion(key, known)}")


def find_setting(family: str, key: str) -> OptionSpec | None:
    specs = get_family(family).config_class.get_specs()
    return specs.get(key) or next((s for s in specs.values() if normalize_key(s.name) == key), None)
