"""Image size selection, and the errors for unsupported checkpoints."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.features.helpers import prepare_inputs, read_feature, run_command, update_json


def test_default_backbone_rounds_image_size(make_request, capsys):
    prepared = prepare_inputs(
        replace(make_request(image_size=50), explicit_options=frozenset(["image_size"]))
    )
    assert prepared.sources.image_size == 56
    assert read_feature(prepared, "patches-2").shape[1] == 16
    assert "runs at 56 px" in capsys.readouterr().err


def test_multiple_backbones_round_image_size(make_request, models, siglip):
    prepared = prepare_inputs(make_request(backbone=[models["backbone"], siglip], image_size=45))
    assert [backbone.image_size for backbone in prepared.backbones.values()] == [42, 42]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 50}, "not 50. Try 56"),
        ({"backbone": "./missing"}, "no config.json"),
        ({"backbone": "not a name"}, "neither a model directory nor"),
        ({"word_vectors": "missing.txt"}, "is not a file"),
    ],
)
def test_prepare_rejects_invalid_source(options, message, models, photos, capsys):
    assert run_command("prepare", dataset=photos, **models | options) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "message"),
    [("word_model", "A backbone must be LLaVA, CLIP"), ("backbone", "cannot embed words")],
)
def test_prepare_rejects_model_of_wrong_modality(model, message, models, photos, capsys):
    assert run_command("prepare", dataset=photos, **dict.fromkeys(models, models[model])) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "config", "message"),
    [
        ("backbone", {"architecture": "resnet18", "pretrained_cfg": {}}, "is a ResNet. A backbone"),
        ("backbone", {"architecture": "unknown", "pretrained_cfg": {}}, "Unknown model (unknown)"),
        ("backbone", {"model_type": "timm_wrapper"}, "'architecture' is missing from its config"),
        (
            "word_model",
            {"architecture": "resnet18", "pretrained_cfg": {}},
            "can only be a --backbone",
        ),
        ("backbone", [], "not a JSON object"),
        ("word_model", [], "not a JSON object"),
    ],
)
def test_prepare_rejects_unsupported_config(
    option, config, message, models, photos, tmp_path, capsys
):
    (directory := tmp_path / "model").mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    assert run_command("prepare", dataset=photos, **models | {option: directory}) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("feature_layer", [[-2, -1], 4, -5])
def test_prepare_rejects_invalid_feature_layer(feature_layer, llava, photos, tmp_path, capsys):
    directory = shutil.copytree(llava, tmp_path / "llava")
    update_json(directory / "config.json", vision_feature_layer=feature_layer)
    assert run_command("prepare", dataset=photos, backbone=directory) == 2
    assert f"vision_feature_layer={feature_layer}" in capsys.readouterr().err
