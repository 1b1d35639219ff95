"""A search space maps each searched setting to a range or to a list of choices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trident.config.run import RunConfig
from trident.errors import InputError, format_suggestion


@dataclass(frozen=True)
class Range:
    low: float  # both bounds are ints if the setting is an int
    high: float
    log: bool = False

    def __contains__(self, value: Any) -> bool:
        return value is not None and self.low <= value <= self.high


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]
    selects_features: bool = False  # whether only these values have their features extracted

    def __contains__(self, value: Any) -> bool:
        return value in self.values


SearchSpace = dict[str, Range | Choices]


def parse_space(definition: object, config_class: type[RunConfig]) -> SearchSpace:
    """Parse `{setting: [value, ...] or {"low": ..., "high": ..., "log": ...}}`."""
    if not isinstance(definition, Mapping):
        raise InputError("space must map settings to a list or to {low, high, log}.")
    return {name: _parse_dimension(name, value, config_class) for name, value in definition.items()}


def serialize_space(space: SearchSpace) -> dict[str, Any]:
    """Return the definition that `parse_space` reads."""
    return {
        name: list(dimension.values) if isinstance(dimension, Choices) else vars(dimension)
        for name, dimension in space.items()
    }


def get_params(config: RunConfig, space: SearchSpace) -> dict[str, Any]:
    """Return the values in `config` of the settings that `space` searches."""
    return {name: getattr(config, name) for name in space}


def filter_params(params: Mapping[str, Any], space: SearchSpace) -> dict[str, Any]:
    """Return the items of `params` whose values lie inside `space`."""
    return {name: value for name, value in params.items() if value in space.get(name, ())}


def _parse_dimension(name: str, definition: Any, config_class: type[RunConfig]) -> Range | Choices:
    specs = config_class.get_specs()
    if name not in specs:
        raise InputError(f"space: {name!r} is not a setting.{format_suggestion(name, specs)}")
    spec = specs[name]
    if name in RunConfig.get_specs() or spec.search == "never":
        raise InputError(f"space: {name} cannot be searched, because all trials must share it.")
    if isinstance(definition, list | tuple) and definition:
        values = tuple(dict.fromkeys(map(spec.parse_value, definition)))
        return Choices(values, selects_features=spec.search == "list")
    if spec.value_type not in (int, float) or spec.search == "list":
        raise InputError(f"space: {name} takes a list of values.")
    if not isinstance(definition, Mapping) or set(definition) - {"log"} != {"low", "high"}:
        raise InputError(f"space: {name} takes a list, or low, high and optionally log.")
    low, high = spec.parse_value(definition["low"]), spec.parse_value(definition["high"])
    log = definition.get("log", False)
    if not isinstance(log, bool):
        raise InputError(f"space: {name}: log must be true or false, not {log!r}.")
    if None in (low, high) or low >= high or (log and low <= 0):
        raise InputError(f"space: {name} needs low below high, and above 0 on a log scale.")
    return Range(low, high, log)
