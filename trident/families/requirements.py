"""Which backbones a command's runs use, and which frozen inputs they read from each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import or_

from trident.backbones.spec import BackboneSpec
from trident.config.options import format_flag
from trident.config.run import RunConfig, RunSpec
from trident.config.space import Choices
from trident.config.sweep import SweepConfig
from trident.errors import DiskSpaceError, InputError
from trident.families.registry import BASELINE_FAMILY, get_builtin_families, get_family
from trident.features.requirements import FeatureRequirements

BackboneSpecs = Mapping[str, BackboneSpec]  # by backbone name

_WORD_FLAGS = {"word_model", "word_vectors", "ablation_vectors"}
_AUXILIARY_FLAGS = {"aux_file", "aux_model", "aux_url", "aux_concurrency"}


def format_setting(family_name: str, name: str) -> str:
    """Return how a user passes a setting: a built-in family's flag, or a plugin's dotted key."""
    return format_flag(name) if family_name in get_builtin_families() else f"{family_name}.{name}"


def list_supported_backbones(family_name: str, backbones: BackboneSpecs) -> list[str]:
    """Return those of `backbones` that the family supports. It is an error if there is none."""
    family = get_family(family_name)
    if supported := [name for name, spec in backbones.items() if family.supports_backbone(spec)]:
        return supported
    raise InputError(
        f"The family {family_name} does not support the backbone {' or '.join(backbones)}. "
        f"It needs {family.backbone_requirement}. Pass another --backbone or --family."
    )


def list_baseline_runs(config: SweepConfig, backbones: BackboneSpecs) -> list[RunSpec]:
    """Return a run of each family that is not searched, on each backbone that it supports."""
    runs = [
        RunSpec(family_name, backbone, run_config)
        for family_name, run_config in config.default_configs.items()
        for backbone, spec in backbones.items()
        if family_name not in config.searches and get_family(family_name).supports_backbone(spec)
    ]
    # An unsupported family is skipped, unless it is all that the user asked for or has a flag.
    skipped = set(config.families) - {run.family for run in runs} - config.searches.keys()
    flagged = {name.partition(".")[0] for name in config.flag_names}
    for family_name in skipped:
        if family_name in flagged or skipped >= set(config.families) - {BASELINE_FAMILY}:
            list_supported_backbones(family_name, backbones)  # raises
    return runs


def list_search_backbones(
    config: SweepConfig, backbones: BackboneSpecs
) -> dict[str, list[list[str]]]:
    """Return each family's one or two groups of backbones. It is searched on the best of each.

    A family without a preference uses those of the first one, so that they compare fairly.
    """
    options: dict[str, list[list[str]]] = {}
    for family_name, search in config.searches.items():
        supported = list_supported_backbones(family_name, backbones)
        prefers_backbone = get_family(family_name).prefers_backbone
        if preferred := [name for name in supported if prefers_backbone(backbones[name])]:
            others = [name for name in supported if name not in preferred]
            groups = [preferred, others] if search.compares_backbones else [preferred]
        else:
            first_groups = next(iter(options.values()), [])
            groups = [[name for name in group if name in supported] for group in first_groups]
        options[family_name] = [group for group in groups if group] or [supported]
    return options


def get_sweep_requirements(
    config: SweepConfig, backbones: BackboneSpecs
) -> dict[str, FeatureRequirements]:
    searched_runs = [
        RunSpec(family_name, backbone, run_config)
        for family_name, groups in list_search_backbones(config, backbones).items()
        for backbone in chain(*groups)
        for run_config in _list_config_variants(config, family_name, backbones[backbone])
    ]
    runs = [*list_baseline_runs(config, backbones), *searched_runs]
    return get_run_requirements(runs, backbones, config.flag_names)


def prepare_within_disk_space[T](
    config: SweepConfig, prepare: Callable[[SweepConfig], T]
) -> tuple[T, SweepConfig, str | None]:
    """Call `prepare`. If the disk is too small, retry without searching over cached features.

    Returns its result, the config that it got, and a note if that config was narrowed.
    """
    try:
        return prepare(config), config, None
    except DiskSpaceError:
        names = {
            family: [
                name
                for name, dimension in search.space.items()
                if isinstance(dimension, Choices) and dimension.selects_features
            ]
            for family, search in config.searches.items()
            if f"{family}.space" not in config.explicit_options
        }
        if not any(names.values()):
            raise
    searches = {family: config.searches[family].drop_settings(names[family]) for family in names}
    config = replace(config, searches={**config.searches, **searches})
    settings = ", ".join(f"{family}.{name}" for family in names for name in names[family])
    note = f"Not searched, because the disk cannot hold the features of every value: {settings}."
    return prepare(config), config, note


def get_run_requirements(
    runs: Iterable[RunSpec], backbones: BackboneSpecs, flag_names: frozenset[str] = frozenset()
) -> dict[str, FeatureRequirements]:
    """Return the union of the runs' requirements, for each backbone that a run uses.

    Raises if `flag_names` configures an input that no run reads.
    """
    runs = list(runs)
    _check_feature_flags(runs, backbones, flag_names)
    by_backbone: dict[str, FeatureRequirements] = {}
    for run in runs:
        required = _get_requirements(run, backbones)
        by_backbone[run.backbone] = by_backbone.get(run.backbone, required) | required
    overall = reduce(or_, by_backbone.values())
    for is_read, names, inputs in (
        (overall.word_vectors, _WORD_FLAGS, "word vectors"),
        (overall.auxiliary_attributes, _AUXILIARY_FLAGS, "auxiliary attributes"),
    ):
        if not is_read and (unused := sorted(flag_names & names)):
            flags = ", ".join(map(format_flag, unused))
            raise InputError(f"{flags} would have no effect: no run reads {inputs}. Remove that.")
    return {name: by_backbone[name] for name in backbones if name in by_backbone}


def _get_requirements(run: RunSpec, backbones: BackboneSpecs) -> FeatureRequirements:
    return get_family(run.family).get_requirements(run.config, backbones[run.backbone])


def _check_feature_flags(
    runs: Sequence[RunSpec], backbones: BackboneSpecs, flag_names: frozenset[str]
) -> None:
    """Reject a flag that enables an input that no backbone has, such as --text-prior on DINOv2."""
    for key in sorted(flag_names):
        family_name, _, name = key.partition(".")
        enabled_runs = [
            run
            for run in runs
            if run.family == family_name
            and getattr(run.config, name, None) is True
            and run.config.get_specs()[name].search == "list"
            and run.config.accepts_overrides(**{name: False})
        ]
        if enabled_runs and all(
            _get_requirements(run, backbones)
            == _get_requirements(run.replace_settings(**{name: False}), backbones)
            for run in enabled_runs
        ):
            raise InputError(
                f"{format_setting(family_name, name)} would have no effect on the backbone "
                f"{enabled_runs[0].backbone}. Remove it, or pass another --backbone."
            )


def _list_config_variants(
    config: SweepConfig, family_name: str, backbone: BackboneSpec
) -> list[RunConfig]:
    """Return configs that together read every input that a trial or an ablation can."""
    family, search = get_family(family_name), config.searches[family_name]
    variants = [config.default_configs[family_name]]
    for name, dimension in search.space.items():
        if isinstance(dimension, Choices):
            choices, values = dimension, dimension.values
        else:
            choices, values = None, (dimension.low, dimension.high)
        changed = _apply_overrides(variants, [{name: value} for value in values])
        known = {family.get_requirements(variant, backbone) for variant in variants}
        reads_more = any(family.get_requirements(v, backbone) not in known for v in changed)
        if reads_more and not choices:
            raise InputError(
                f"{family_name}.{name} selects cached features, so its space must be a list."
            )
        if reads_more or (choices and choices.selects_features):
            variants = list(dict.fromkeys(variants + changed))
    variants += search.references.values()
    return variants + _apply_overrides(variants, list(family.ablations.values()))


def _apply_overrides(
    configs: list[RunConfig], alternatives: list[Mapping[str, object]]
) -> list[RunConfig]:
    return [
        config.replace(**overrides)
        for config in configs
        for overrides in alternatives
        if config.accepts_overrides(**overrides)
    ]
