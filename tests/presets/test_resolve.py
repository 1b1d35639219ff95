"""Presets, and the precedence of presets, a config file and flags."""

from pathlib import Path

import pytest

from trident.config.space import Choices, Range, filter_params
from trident.families.trident.config import TridentConfig
from trident.presets.resolve import resolve_config

EXAMPLE_FILES = sorted(Path(__file__).parents[2].glob("tune/*.yaml"))


def resolve_trident(flags, config_file=None, command="sweep"):
    """Return TRIDENT's default config, its paper config and its search space."""
    config = resolve_config(flags, config_file, command=command)
    search = config.searches["trident"]
    return config.default_configs["trident"], search.references["paper"], search.space


@pytest.mark.parametrize(
    ("dataset", "q", "p", "alpha", "k"),
    [("mit-states", 6, 12, 0.09, 1), ("cgqa", 2, 4, 0.03, 1), ("vaw-czsl", 4, 8, 0.03, 3)],
)
def test_benchmark_reference_has_published_settings(dataset, q, p, alpha, k):
    _, paper, space = resolve_trident({"dataset": dataset})
    assert paper == TridentConfig(global_features=q, local_features=p, smoothing=alpha, top_k=k)
    assert space == resolve_trident({"dataset": "photos"})[2]
    sources = resolve_config({"dataset": dataset}).sources
    assert sources.backbone[0] == sources.word_model == "llava-hf/llava-1.5-7b-hf"


@pytest.mark.parametrize("command", ["train", "ablate"])
def test_benchmark_without_search_defaults_to_paper(command):
    default, paper, _ = resolve_trident({"dataset": "cgqa"}, command=command)
    assert default == paper


def test_directory_with_benchmark_name_has_its_settings_and_default_models():
    flags = {"dataset": "/data/VAW-CZSL/"}
    assert resolve_trident(flags) == resolve_trident({"dataset": "vaw-czsl"})
    assert resolve_config(flags).sources == resolve_config({"dataset": "photos"}).sources


def test_custom_dataset_defaults_extend_paper_reference():
    default, paper, space = resolve_trident({"dataset": "photos"})
    assert paper.replace(patch_grid=0) == TridentConfig()
    changed = {name for name, value in vars(default).items() if value != getattr(paper, name)}
    assert {"whiten_words", "normalize_features", "patch_depth"} <= changed & space.keys()


def test_flag_overrides_file_and_both_fix_searched_settings(write_config):
    path = write_config("lr: 0.1\nsmoothing: 0.2")
    default, paper, space = resolve_trident({"dataset": "demo", "lr": "0.01"}, path)
    assert (default.lr, paper.lr, default.smoothing) == (0.01, 0.01, 0.2)
    assert space.keys().isdisjoint({"lr", "smoothing"}) and "weight_pri" in space


def test_file_space_replaces_preset_space(write_config):
    path = write_config("space:\n  lr: {low: 1e-4, high: 1e-2, log: true}\n  no_faa: [no, yes]")
    *_, space = resolve_trident({"dataset": "demo"}, path)
    assert space == {"lr": Range(1e-4, 1e-2, True), "no_faa": Choices((False, True))}


def test_file_value_of_searched_setting_changes_only_default_config(write_config):
    path = write_config("lr: 0.003\nseed: 4\nspace: {lr: [0.1, 0.2]}")
    default, paper, space = resolve_trident({"dataset": "demo"}, path)
    assert (default.lr, paper.lr, paper.seed) == (0.003, 2e-4, 4)
    assert "lr" in space


def test_inactive_settings_are_not_searched():
    *_, space = resolve_trident({"dataset": "demo", "no_patches": True, "no_smoothing": True})
    removed = resolve_trident({"dataset": "demo"})[2].keys() - space.keys()
    assert removed == {"local_features", "patch_depth", "smoothing"}


def test_setting_is_active_if_a_searched_choice_enables_it(write_config):
    path = write_config("no_faa: yes\nspace: {no_faa: [no, yes], local_features: [2, 4]}")
    assert "local_features" in resolve_trident({"dataset": "demo"}, path)[2]


def test_file_may_contain_settings_without_effect(write_config):
    path = write_config("lr: 0.1\nno_faa: yes\nlocal_features: 3\nviews: pooled\ntrials: 9")
    config = resolve_config({"dataset": "demo", "family": "gaussian"}, path, command="train")
    assert config.default_configs["gaussian"].views == "pooled"
    assert resolve_trident({"dataset": "demo"}, path, "train")[0].no_faa


@pytest.mark.parametrize("path", EXAMPLE_FILES, ids=lambda path: path.name)
def test_example_file_changes_sweep_options(path):
    flags = {"dataset": "demo"}
    assert resolve_config(flags, path).options != resolve_config(flags).options


@pytest.mark.parametrize("dataset", ["photos", "demo", "cgqa", "mit-states"])
def test_first_trials_vary_the_papers_hyperparameters(dataset):
    config = resolve_config({"dataset": dataset})
    search, default = config.searches["trident"], config.default_configs["trident"]
    configs = [default, *(default.replace(**params) for params in search.portfolio)]
    assert all(filter_params(params, search.space) == params for params in search.portfolio)
    weights = ("weight_comp", "weight_pri", "weight_ortho")
    for name in ("smoothing", "local_features", "global_features", *weights):
        values = {getattr(trial_config, name) for trial_config in configs}
        assert len(values) >= 3 and max(values) >= 2 * min(values), name


def test_benchmark_search_starts_from_tuned_defaults_and_keeps_reference_trial():
    benchmark, custom = (resolve_config({"dataset": name}) for name in ("cgqa", "photos"))
    default = benchmark.default_configs["trident"]
    assert default.replace(patch_grid=8) == custom.default_configs["trident"]
    assert list(benchmark.searches["trident"].trial_references) == ["paper"]
    assert not custom.searches["trident"].trial_references


def test_own_space_has_no_portfolio(tmp_path):
    (path := tmp_path / "grid.yaml").write_text("space: {smoothing: {low: 0, high: 0.3}}")
    assert resolve_config({"dataset": "photos"}, path).searches["trident"].portfolio == ()


@pytest.mark.parametrize(
    ("flags", "has_gpu", "expected"),
    [
        ({"dataset": "photos"}, False, False),
        ({"dataset": "photos"}, True, True),
        ({"dataset": "cgqa"}, True, True),
        ({"dataset": "photos", "gpus_per_trial": "0"}, True, False),
        ({"dataset": "photos", "family": "trident"}, True, False),
        ({"dataset": "photos", "family": "lora"}, False, True),
    ],
)
def test_lora_is_a_default_family_only_with_gpu(flags, has_gpu, expected):
    assert ("lora" in resolve_config(flags, has_gpu=has_gpu).families) == expected
