"""An option is a field of a frozen dataclass. Flags, YAML keys and validation derive from it."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from trident.errors import InputError

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}

SearchMode = Literal["any", "list", "never"]


def option(
    default: Any,
    help: str,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    choices: tuple[str, ...] = (),
    search: SearchMode = "any",
    shared: bool = False,
) -> Any:
    """Declare a dataclass field with its help text and its valid values.

    `search` is "list" if each value needs its own cached features, so that a search space must
    list the values, and "never" if all trials must have the same value. The flag of a `shared`
    option sets it in every family that has it.
    """
    limits = {"low": low, "high": high, "choices": choices}
    metadata = {"help": help, "search": search, "shared": shared, **limits}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class OptionSpec:
    name: str
    value_type: type  # bool, int, float or str
    default: Any
    is_optional: bool  # whether None is valid
    is_multiple: bool  # whether it takes a tuple of values
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    choices: tuple[str, ...] = ()
    search: SearchMode = "any"
    shared: bool = False

    def parse_value(self, value: object) -> Any:
        """Convert `value`, which may be a string, to this option's type, and check its range."""
        if value is None and self.is_optional:
            return None
        if not self.is_multiple:
            return self._parse_scalar(value)
        values = value if isinstance(value, list | tuple) else [value]
        if not values:
            raise InputError(f"{self.name} needs at least one value.")
        return tuple(dict.fromkeys(map(self._parse_scalar, values)))

    def _parse_scalar(self, value: object) -> Any:
        try:
            parsed = _convert_scalar(value, self.value_type)
        except (KeyError, ValueError, OverflowError):
            expected = _TYPE_NAMES[self.value_type]
            raise InputError(f"{self.name} must be {expected}, not {value!r}.") from None
        if self.choices:
            for choice in self.choices:
                if str(choice).lower() == str(parsed).lower():
                    return choice
            expected = " or ".join(map(str, self.choices))
            raise InputError(f"{self.name} must be {expected}, not {value!r}.")
        if self.value_type in (int, float) and not self.low <= parsed <= self.high:
            raise InputError(
                f"{self.name} must be from {self.low:g} to {self.high:g}, not {value}."
            )
        return parsed


def format_flag(option_name: str) -> str:
    return "--" + option_name.replace("_", "-")


def _convert_scalar(value: object, value_type: type) -> Any:
    if value is None or isinstance(value, list | tuple | dict):
        raise ValueError
    text = str(value).strip()
    if value_type is str:
        return text
    if value_type is bool:
        return _BOOLEANS[text.lower()]
    number = float(text)  # YAML 1.1 reads 2e-4 as a string
    if not math.isfinite(number) or (value_type is int and not number.is_integer()):
        raise ValueError
    return value_type(number)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options. Construction converts and validates every field."""

    def __post_init__(self) -> None:
        for name, spec in self.get_specs().items():
            object.__setattr__(self, name, spec.parse_value(getattr(self, name)))

    @classmethod
    def get_specs(cls) -> Mapping[str, OptionSpec]:
        return _build_specs(cls)  # type: ignore[arg-type]  # classes are hashable

    @classmethod
    def filter_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the items of `values` that are options of this group."""
        return {name: value for name, value in values.items() if name in cls.get_specs()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Construct from `values`, ignoring keys that are not options of this group."""
        return cls(**cls.filter_values(values))


@cache
def _build_specs(options_class: type[Options]) -> dict[str, OptionSpec]:
    if inspect.get_annotations(options_class) and "__dataclass_fields__" not in vars(options_class):
        raise InputError(
            f"{options_class.__name__} declares fields, so it needs the decorator "
            "@dataclass(frozen=True, kw_only=True)."
        )
    for name in vars(options_class).keys() & options_class.__dataclass_fields__.keys():
        if name not in inspect.get_annotations(options_class):  # dataclasses would ignore it
            raise InputError(
                f"{options_class.__name__}.{name} needs a type, as in `lr: float = 1e-5`."
            )
    specs, annotations = {}, get_type_hints(options_class)
    for declared in fields(options_class):
        name, annotation = declared.name, annotations[declared.name]
        is_multiple = get_origin(annotation) is tuple
        is_composite = is_multiple or get_origin(annotation) in (Union, UnionType)
        types = get_args(annotation) if is_composite else (annotation,)
        value_types = [member for member in types if member not in (NoneType, ...)]
        if len(value_types) > 1 or value_types[0] not in _TYPE_NAMES or declared.default is MISSING:
            raise InputError(
                f"{options_class.__name__}.{name} must have a default, and the type bool, int, "
                f"float or str, not {annotation}."
            )
        metadata = _find_metadata(options_class, name)
        specs[name] = OptionSpec(
            name, value_types[0], declared.default, NoneType in types, is_multiple, **metadata
        )
    return specs


def _find_metadata(options_class: type, name: str) -> Mapping[str, Any]:
    """A subclass that only overrides a default, as in `lr: float = 1e-5`, inherits the limits."""
    for base in options_class.__mro__:
        declared = getattr(base, "__dataclass_fields__", {}).get(name)
        if declared and declared.metadata:
            return declared.metadata
    return {}
