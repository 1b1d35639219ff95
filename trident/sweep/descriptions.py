"""What a family's settings and ablations mean, and why a search omits a setting.

They are stored in the sweep's record, because a report cannot load a plugin.
"""

from trident.families.registry import get_family
from trident.records import SweepRecord
from trident.sweep.manifest import SweepManifest


def add_descriptions(sweep: SweepRecord, manifest: SweepManifest) -> None:
    """`manifest` is as stored, with the settings that need auxiliary attributes in its spaces."""
    for name in sweep.searches.keys() & manifest.config.searches.keys():
        family, search = get_family(name), sweep.searches[name]
        specs = family.config_class.get_specs()
        search.setting_descriptions = {key: spec.help for key, spec in specs.items() if spec.help}
        search.variant_descriptions = family.describe_ablations()
        reasons = {key: _explain_unsearched(manifest, name, key) for key in family.search_space}
        search.unsearched = {key: reason for key, reason in reasons.items() if reason}


def _explain_unsearched(manifest: SweepManifest, family_name: str, setting: str) -> str | None:
    config, family = manifest.config, get_family(family_name)
    default_config = config.default_configs[family_name]
    inactive = default_config.get_inactive_settings()
    if manifest.auxiliary and not manifest.auxiliary.words:
        overrides = family.no_auxiliary_overrides
        if (
            setting
            in {*overrides, *default_config.replace(**overrides).get_inactive_settings()} - inactive
        ):
            return "it needs auxiliary attributes, and the sweep has none"
    if setting in config.searches[family_name].space:
        return None
    if setting in inactive:
        return "another setting disables its component"
    if f"{family_name}.{setting}" in config.explicit_options:
        return f"it was fixed at {getattr(default_config, setting)}"
    if f"{family_name}.space" in config.explicit_options:
        return "the space in the config file omits it"
    return "the sweep's space omits it"
