from dataclasses import replace
from itertools import product

import pytest

from trident.backbones.spec import BackboneSpec
from trident.config.run import RunSpec
from trident.config.space import Choices
from trident.errors import DiskSpaceError, InputError
from trident.families.requirements import (
    get_run_requirements,
    get_sweep_requirements,
    list_baseline_runs,
    list_search_backbones,
    prepare_within_disk_space,
)
from trident.presets.resolve import resolve_config

DINO = BackboneSpec(384, 12, 16, 384)
SIGLIP, LLAVA = replace(DINO, has_text_tower=True), replace(DINO, has_connector=True)


@pytest.mark.parametrize("dataset", ["photos", "demo", "cgqa"])
@pytest.mark.parametrize("backbone", [SIGLIP, LLAVA], ids=["siglip", "llava"])
def test_sweep_requirements_cover_every_possible_trial(dataset, backbone):
    config, backbones = resolve_config({"dataset": dataset}), {"vit": backbone}
    search = config.searches["trident"]
    choices = {name: dim.values for name, dim in search.space.items() if isinstance(dim, Choices)}
    default_run = RunSpec("trident", "vit", config.default_configs["trident"])
    runs = [
        default_run.replace_settings(**dict(zip(choices, values, strict=True)))
        for values in product(*choices.values())
    ]
    runs += [default_run, replace(default_run, config=search.references["paper"])]
    runs += list_baseline_runs(config, backbones)
    assert get_sweep_requirements(config, backbones) == get_run_requirements(runs, backbones)


def test_benchmark_searches_both_backbones_and_depths_on_pooled_grid():
    llava = replace(LLAVA, grid_size=24)
    config, backbones = resolve_config({"dataset": "cgqa"}), {"llava": llava, "siglip": SIGLIP}
    assert list_search_backbones(config, backbones) == {"trident": [["llava"], ["siglip"]]}
    requirements = get_sweep_requirements(config, backbones)
    assert requirements["siglip"].prompt_embeddings and requirements["siglip"].word_vectors
    patch_counts = [llava.get_feature_shape(n)[0] for n in requirements["llava"].image_features]
    assert (patch_counts.count(576), patch_counts.count(144)) == (1, 3)


def test_depth_is_not_searched_if_its_features_exceed_the_disk():
    def prepare_features(config):
        if "patch_depth" in config.searches["trident"].space:
            raise DiskSpaceError("Not enough disk space")
        return "prepared"

    result, config, note = prepare_within_disk_space(
        resolve_config({"dataset": "cgqa"}), prepare_features
    )
    assert result == "prepared" and "trident.patch_depth" in note
    assert "smoothing" in config.searches["trident"].space
    with pytest.raises(DiskSpaceError):
        own_space = replace(resolve_config({"dataset": "cgqa"}), explicit_options={"trident.space"})
        prepare_within_disk_space(own_space, prepare_features)


def list_baseline_families(**flags):
    config = resolve_config({"dataset": "demo", **flags})
    return {run.family for run in list_baseline_runs(config, {"vit": DINO})}


@pytest.mark.parametrize("flags", [{}, {"family": ["prototypes", "gaussian"]}], ids=str)
def test_unsupported_family_is_skipped(flags):
    assert list_baseline_families(**flags) == {"gaussian", "linear"}


@pytest.mark.parametrize("flags", [{"family": "prototypes"}, {"residual_lr": 0.1}], ids=str)
def test_unsupported_family_is_rejected_if_alone_or_configured(flags):
    with pytest.raises(InputError, match="text tower"):
        list_baseline_families(**flags)


def test_text_prior_flag_needs_one_backbone_with_text_tower():
    config = resolve_config({"dataset": "demo", "family": "trident", "text_prior": True})
    requirements = get_sweep_requirements(config, {"dino": DINO, "siglip": SIGLIP})
    assert requirements["siglip"].prompt_embeddings
    with pytest.raises(InputError, match="--text-prior would have no effect on the backbone dino"):
        get_sweep_requirements(config, {"dino": DINO})
