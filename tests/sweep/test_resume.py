from dataclasses import replace

import pytest
import yaml

from tests.factories import make_run
from tests.sweep.fake_sweep import open_state
from tests.sweep.processes import ROOT
from trident.api import _resolve_stored_config
from trident.config.space import Range
from trident.config.sweep import SearchConfig
from trident.data.dataset import Auxiliary
from trident.errors import InputError
from trident.presets.resolve import resolve_config
from trident.sweep.directory import lock_sweep_directory
from trident.sweep.manifest import read_manifest, write_manifest
from trident.sweep.resume import open_manifest

INITIAL_FLAGS = {"dataset": "demo", "epochs": 7, "lr": 0.001, "trials": 5, "confirm_seeds": 2}


def reopen_manifest(directory, flags):
    """Return the manifest of a launch with `flags`, without what applies to one launch only."""
    if "dataset" in flags:
        config = resolve_config(flags)
    else:
        config = _resolve_stored_config(directory, flags, None, "sweep")
    manifest = open_manifest(directory, config)
    return replace(manifest, config=replace(manifest.config, flag_names=frozenset()))


def create_sweep(directory, flags):
    manifest = reopen_manifest(directory, flags)
    write_manifest(directory, manifest)
    open_state(directory, manifest)
    return manifest


@pytest.fixture
def stored_manifest(tmp_path):
    return create_sweep(tmp_path, INITIAL_FLAGS)


def test_same_command_and_bare_command_give_stored_manifest(tmp_path, stored_manifest):
    assert (
        reopen_manifest(tmp_path, INITIAL_FLAGS) == reopen_manifest(tmp_path, {}) == stored_manifest
    )


@pytest.mark.parametrize("overrides", [{"epochs": 2}, {"family": "gaussian"}, {"smoothing": 0.03}])
def test_complete_command_that_omits_setting_is_rejected(tmp_path, overrides):
    create_sweep(tmp_path, {"dataset": "demo"} | overrides)
    with pytest.raises(InputError, match=f"{next(iter(overrides))}: was"):
        reopen_manifest(tmp_path, {"dataset": "demo"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 9}, "epochs: was 7, now 9"),
        ({"smoothing": 0.03}, "smoothing: was searched, now 0.03"),
        ({"objective": "hm"}, "objective: was auc, now hm"),
        ({"image_size": 224}, "image_size: was .*, now 224"),
        ({"backbone": ["a/b", "c/d"]}, "backbone: was .*, now a/b, c/d"),
        ({"family": "trident"}, "family: was gaussian, linear, .*, now trident"),
        ({"dataset": "cgqa"}, "dataset: was demo, now cgqa"),
        ({"space": {"smoothing": {"low": 0.0, "high": 0.9}}}, "space: was .* now .*0.9"),
    ],
)
def test_changed_setting_is_rejected_by_name(tmp_path, stored_manifest, change, message):
    with pytest.raises(InputError, match=message):
        reopen_manifest(tmp_path, INITIAL_FLAGS | change)


def test_budget_can_change_and_is_otherwise_stored(tmp_path, stored_manifest):
    config = reopen_manifest(tmp_path, {"trials": 9, "aux_concurrency": 2}).config
    assert (config.options.trials, config.options.confirm_seeds) == (9, 2)
    assert config.sources.aux_concurrency == 2


def test_stored_config_overrides_new_preset(tmp_path, stored_manifest):
    current = resolve_config(INITIAL_FLAGS)
    next_release = replace(
        current,
        default_configs={"trident": current.default_configs["trident"].replace(temperature=0.77)},
        searches={"trident": SearchConfig({"word_dropout": Range(0.0, 0.5)}, {})},
        flag_names=frozenset(),
    )
    assert open_manifest(tmp_path, next_release) == stored_manifest


def test_hours_alone_replace_stored_trial_count(tmp_path, stored_manifest):
    options = reopen_manifest(tmp_path, {"hours": 2}).config.options
    assert (options.trials, options.hours) == (None, 2)


def test_auxiliary_attributes_round_trip(tmp_path, stored_manifest):
    words = {("dark red", "high heel"): ("deep", "wine-like", "très chic")}
    write_manifest(
        tmp_path,
        manifest := replace(stored_manifest, auxiliary=Auxiliary(words, "a/model", "A note.")),
    )
    assert read_manifest(tmp_path) == manifest


def test_launch_killed_before_first_record_does_not_block_next(tmp_path):
    write_manifest(tmp_path, reopen_manifest(tmp_path, INITIAL_FLAGS))
    (tmp_path / "driver.lock").write_text("process 12 on laptop")
    with lock_sweep_directory(tmp_path):
        assert (
            reopen_manifest(tmp_path, INITIAL_FLAGS | {"epochs": 9})
            .config.default_configs["trident"]
            .epochs
            == 9
        )


@pytest.mark.parametrize("path", sorted(ROOT.glob("tune/*.yaml")), ids=lambda path: path.name)
def test_example_config_files_are_valid(path):
    space = resolve_config({"dataset": "demo"}, path).searches["trident"].space
    assert space.keys() >= yaml.safe_load(path.read_text()).get("space", {}).keys()


def test_ablation_seeds_can_shrink_only_before_an_ablation_exists(tmp_path, stored_manifest):
    flags = {"ablate": True, "ablation_seeds": 1}
    assert reopen_manifest(tmp_path, flags).config.options.ablation_seeds == 1
    # As after --no-ablate, or in a sweep of release 0.2: a table exists, and `ablate` is False.
    state = open_state(tmp_path, stored_manifest)
    state.set_ablation("trident", {"full": [make_run("full-seed-101")]}, None, None)
    assert reopen_manifest(tmp_path, flags).config.options.ablation_seeds == 3
