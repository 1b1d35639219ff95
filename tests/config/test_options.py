from dataclasses import dataclass

import pytest

from trident.config.options import Options, option
from trident.config.run import GradientConfig
from trident.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(Options):
    count: int = option(1, "a count", low=1, high=9)
    rate: float | None = option(None, "a rate")
    enabled: bool = option(False, "a switch")
    modes: tuple[str, ...] = option(("pad",), "one or more modes", choices=("pad", "crop"))


def test_strings_are_converted_to_declared_types():
    options = ExampleOptions(count=" 3.0", rate="2e-4", enabled="Yes", modes=["CROP", "crop"])
    assert vars(options) == {"count": 3, "rate": 2e-4, "enabled": True, "modes": ("crop",)}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("count", 1.5),
        ("count", 10),
        ("count", None),
        ("count", True),
        ("rate", "inf"),
        ("rate", [1]),
        ("enabled", 2),
        ("modes", []),
        ("modes", "stretch"),
    ],
)
def test_invalid_value_error_names_option(name, value):
    with pytest.raises(InputError, match=f"^{name} "):
        ExampleOptions(**{name: value})


def test_overridden_default_inherits_limits():
    @dataclass(frozen=True, kw_only=True)
    class Config(GradientConfig):
        batch_size: int = 8

    assert Config().batch_size == 8
    assert not Config().accepts_overrides(batch_size=1)


def test_subclass_without_dataclass_decorator_is_rejected():
    class Config(GradientConfig):
        width: int = option(8, "a width")

    with pytest.raises(InputError, match="@dataclass"):
        Config()
