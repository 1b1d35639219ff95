"""Parsing config files, and the keys that address each family's settings."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from trident.cli.main import main
from trident.config.options import option
from trident.config.run import GradientConfig
from trident.config.space import Choices, Range
from trident.config.sweep import TrainOptions
from trident.errors import InputError
from trident.families.base import GradientFamily
from trident.presets.config_file import format_config_file, nest_settings
from trident.presets.resolve import resolve_config
from trident.training.pair_model import PairModel

COMPCOS = str(Path(__file__).parents[2] / "examples" / "compcos.py")
VALID_TEXT = "lr: 2e-4\nlocal_features: 6\nspace:\n  smoothing: {low: 0, high: 1e-1}\n"


@dataclass(frozen=True, kw_only=True)
class MlpConfig(GradientConfig):
    lr: float = 5e-3
    hidden_size: int = option(8, "the hidden layer's width", low=1)


@pytest.fixture(scope="module")
def mlp_family():
    class MlpFamily(GradientFamily):
        name = "my-mlp"
        config_class = MlpConfig
        model_class = PairModel

    return MlpFamily


def resolve_demo(config_file=None, command="sweep", **flags):
    return resolve_config({"dataset": "demo", **flags}, config_file, command=command)


def get_setting(config, name):
    """Return the default value of the setting `name` in each family that has it."""
    configs = config.default_configs.items()
    return {family: vars(values)[name] for family, values in configs if name in vars(values)}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_TEXT.replace("\n", "\r\n"),
        VALID_TEXT.upper(),
        "# A title\n\n---\n" + VALID_TEXT.replace("\n", "  \n\n").replace("_", "-"),
        VALID_TEXT.replace("2e-4", '"0.0002"').replace("6", "6.0"),
    ],
    ids=["BOM and CRLF", "upper case", "comments and hyphens", "quoted and float"],
)
def test_formatting_variants_parse_equally(text, write_config):
    config = resolve_demo(write_config(text))
    default = config.default_configs["trident"]
    assert (default.lr, default.local_features) == (2e-4, 6)
    assert config.searches["trident"].space == {"smoothing": Range(0, 0.1)}


def test_every_error_is_reported_with_its_line(write_config):
    with pytest.raises(InputError) as raised:
        resolve_demo(write_config("smothing: 0.1\nlr: fast\nepochs: 0\nseed: 1\nseed: 2\n"))
    for expected in (
        ":1: unknown key 'smothing'. Did you mean 'smoothing'?",
        ":2: lr must be a number",
        ":3: epochs must be from 1",
        ":5: seed is set twice",
    ):
        assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 0,001", "must be a number"),
        ("lr: .nan", "must be a number"),
        ("seed: 2027-01-13", ":1: seed must be an integer"),
        ("seed: !!int soon", "not valid YAML"),
        ("blend: [{family: linear, backbone: b}]", "has no weight"),
        ("blend: [{family: linear, backbone: b, weight: 0}]", "above 0"),
        ("blend: [{family: linear, backbone: b, weight: .inf}]", "above 0"),
        ("blend: [{family: [], backbone: b, weight: 1}]", "one family"),
        ("family: [linear, forest]", "not 'forest'"),
        ("space:\n\tlr: [1]", "not valid YAML"),
        ("lr: !!python/object/apply:print [1]", "not valid YAML"),
        ("space: {seed: [1, 2]}", "cannot be searched"),
        ("space: {patch_depth: {low: 0, high: 1}}", "takes a list"),
        ("space: {lr: {low: 0, high: 1, log: true}}", "above 0"),
        ("trident: {lr: 0.1, lr: 0.2}", "repeated"),
        ("trident: 3", "must map"),
        ("trident: {seed: 3}", "all families share seed"),
        ("trident: {views: grid}", "has no setting 'views'"),
        ("tridnet.lr: 0.1", "Did you mean 'trident'"),
        ("gaussian: {space: {views: [grid]}}", "is a baseline"),
        pytest.param("#" * 1_000_001, "exceeds 1,000,000 bytes", id="too large"),
    ],
)
def test_invalid_file_error_names_cause(text, message, write_config):
    with pytest.raises(InputError, match=message):
        resolve_demo(write_config(text), "train")


def test_utf16_file_is_rejected(write_config):
    with pytest.raises(InputError, match="not UTF-8"):
        resolve_demo(write_config(VALID_TEXT, "utf-16"))


def test_invalid_date_gives_type_error_from_command(write_config, capsys):
    path = write_config("seed: 2027-13-01")
    assert main(["prepare", "--dataset", "demo", "--config", str(path)]) == 2
    assert "sweep.yaml:1: seed must be an integer" in capsys.readouterr().err


def test_formatted_config_round_trips(write_config):
    config = resolve_config({"dataset": "données: 50%", "lr": 1e-5, "no_faa": True})
    groups = config.sources, *config.default_configs.values(), TrainOptions(threads=1)
    header = {"dataset": config.dataset, "family": config.families}
    loaded = resolve_config({}, write_config(format_config_file(header, *map(vars, groups))))
    assert (loaded.dataset, loaded.sources) == (config.dataset, config.sources)
    assert loaded.default_configs == config.default_configs


def test_nested_plugin_config_round_trips(mlp_family, write_config):
    config = resolve_demo(family=mlp_family, lr=0.02, hidden_size=3, seed=7)
    path = write_config(
        format_config_file(nest_settings("my-mlp", config.default_configs["my-mlp"]))
    )
    loaded = resolve_demo(path, family=["trident", mlp_family])
    assert loaded.default_configs["my-mlp"] == config.default_configs["my-mlp"]
    assert get_setting(loaded, "lr")["trident"] == 1e-3


@pytest.mark.parametrize(
    ("text", "assignments"),
    [
        ("", ["my-mlp.lr=0.02"]),
        ("", {"my_mlp.lr": 0.02}),
        ("my-mlp.lr: 0.02", []),
        ("my-mlp:\n  lr: 2e-2", []),
        ("my-mlp: {lr: 0.5}", ["my-mlp.lr=0.02"]),
    ],
    ids=["--set", "mapping", "dotted key", "section", "flag overrides section"],
)
def test_qualified_setting_changes_only_its_family(text, assignments, mlp_family, write_config):
    config = resolve_demo(
        write_config(text), family=["trident", COMPCOS, mlp_family], set=assignments
    )
    assert get_setting(config, "lr") == {"trident": 1e-3, "compcos": 1e-3, "my-mlp": 0.02}
    searching_lr = {name for name, search in config.searches.items() if "lr" in search.space}
    assert searching_lr == {"trident", "compcos"}
    assert config.searches["trident"].references["paper"].lr == 2e-4


def test_short_form_sets_builtin_family_if_it_runs(mlp_family):
    config = resolve_demo(family=["trident", mlp_family], lr=0.02, hidden_size=3)
    assert get_setting(config, "lr") == {"trident": 0.02, "my-mlp": 5e-3}
    assert get_setting(config, "hidden_size") == {"my-mlp": 3}
    assert "lr" in config.searches["my-mlp"].space


def test_top_level_space_applies_to_trident_if_it_runs(write_config):
    config = resolve_demo(write_config("space: {lr: [0.1, 0.2]}"), family=[COMPCOS, "trident"])
    assert config.searches["trident"].space == {"lr": Choices((0.1, 0.2))}
    assert config.searches["compcos"].space["lr"] == Range(1e-4, 1e-2, True)


def test_short_forms_set_only_plugin(write_config):
    config = resolve_demo(write_config("space: {width: [4, 8]}"), family=COMPCOS, lr=0.02)
    assert get_setting(config, "lr") == {"compcos": 0.02}
    assert config.searches["compcos"].space == {"width": Choices((4, 8))}


def test_short_form_of_two_plugins_is_ambiguous(mlp_family):
    with pytest.raises(InputError, match=r"lr is ambiguous. Set compcos\.lr or my-mlp\.lr"):
        resolve_demo(family=[COMPCOS, mlp_family], lr=0.02)


@pytest.mark.parametrize("text", ["epochs: 4\ncompcos.epochs: 9", "compcos.epochs: 9\nepochs: 4"])
def test_shared_setting_reaches_every_family_unless_overridden(text, mlp_family, write_config):
    families = ["trident", COMPCOS, mlp_family]
    config = resolve_demo(write_config(text), family=families, patience=5, seed=3)
    assert get_setting(config, "epochs") == {"trident": 4, "compcos": 9, "my-mlp": 4}
    assert get_setting(config, "patience") == {"trident": 5, "compcos": 5, "my-mlp": 5}
    assert get_setting(config, "seed") == {"trident": 3, "compcos": 3, "my-mlp": 3, "linear": 3}


def test_demo_epochs_apply_to_plugins():
    config = resolve_demo(family=["trident", COMPCOS])
    assert get_setting(config, "epochs") == {"trident": 15, "compcos": 15}


@pytest.fixture
def two_family_file(write_config):
    return write_config(
        f"family: [trident, {COMPCOS}]\n"
        "compcos:\n  lr: 3e-4\n  space:\n    temperature: {low: 0.05, high: 0.5, log: true}\n"
        "compcos.width: 64\n"
        "trident:\n  lr: 2e-3\n  space: {smoothing: [0, 0.1]}"
    )


def test_each_family_has_its_own_section_and_space(two_family_file):
    config = resolve_demo(two_family_file)
    assert get_setting(config, "lr") == {"trident": 2e-3, "compcos": 3e-4}
    assert config.searches["compcos"].space == {"temperature": Range(0.05, 0.5, True)}
    assert config.searches["trident"].space == {"smoothing": Choices((0, 0.1))}


@pytest.mark.parametrize(
    ("family", "expected"), [("trident", {"trident": 2e-3}), (COMPCOS, {"compcos": 3e-4})]
)
def test_family_flag_selects_one_family_of_file(family, expected, two_family_file):
    assert get_setting(resolve_demo(two_family_file, "train", family=family), "lr") == expected


def test_misspelt_section_is_rejected_with_family_flag(write_config):
    with pytest.raises(InputError, match="unknown key 'tridnet'"):
        resolve_demo(write_config("family: linear\ntridnet: {lr: 0.1}"), family="trident")
