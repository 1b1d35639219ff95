"""Searched plugin families for `fake_sweep.FakeTrainer`."""

from dataclasses import dataclass, replace

from trident.config.options import option
from trident.config.run import GradientConfig
from trident.families.base import GradientFamily
from trident.families.registry import load_families
from trident.presets.resolve import resolve_config
from trident.sweep.manifest import SweepManifest


def create_family_classes():
    """Return the classes by name. They are local, so the registry executes no file."""

    @dataclass(frozen=True, kw_only=True)
    class FakeConfig(GradientConfig):
        smoothing: float = option(0.1, "sets the score", low=-0.5, high=0.5)
        local_features: int = option(1, "selects a scenario", low=1, high=20)

    class Plain(GradientFamily):
        name, config_class, model_class = "plain", FakeConfig, None
        search_space = {"smoothing": {"low": 0.0, "high": 0.3}}
        ablations = {"no-smoothing": {"smoothing": -0.1}}

    class Cited(Plain):
        name = "cited"
        references = {"first": {"smoothing": -0.1}, "second": {"smoothing": -0.2}}
        ablations = {"no-decay": {"weight_decay": 0.0}, "low-lr": {"lr": 1e-5}}

    class Unseeded(Plain):
        name, is_seeded = "unseeded", False

    class Small(Plain):
        name, search_space, ablations = "small", {"smoothing": [0.1, 0.2]}, {}

    class Flat(Plain):
        name, search_space = "flat", {"lr": {"low": 1e-4, "high": 1e-2}}  # the trainer ignores lr

    return {family.name: family for family in (Plain, Cited, Unseeded, Small, Flat)}


FAMILY_CLASSES = create_family_classes()


def make_multi_family_manifest(family_names, **flags):
    """Return a manifest that searches `family_names`, without the baseline family."""
    load_families([FAMILY_CLASSES[name] for name in family_names])
    defaults = {"dataset": "fake", "epochs": 8, "confirm_top": 1, "confirm_seeds": 1}
    config = resolve_config(defaults | flags | {"family": family_names})
    default_configs = {name: config.default_configs[name] for name in family_names}
    return SweepManifest(replace(config, default_configs=default_configs))
