"""Features equal timm's and open_clip's own outputs, on tiny random checkpoints."""

import json
import sys

import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.backbones.checkpoints import HF_TOKENIZER_TEXT_CONFIG, OPEN_CLIP_VARIANTS, TIMM_VARIANTS
from tests.backbones.test_towers import IMAGES, assert_close_in_bfloat16, encode_embeddings
from tests.features.helpers import run_command, update_json
from tests.tiny_models import TEXT_CONFIG, save_tiny_clip, save_tiny_open_clip, save_tiny_timm
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.spec import CLS
from trident.backbones.towers import ImageEncoder, TextEncoder
from trident.cli.main import main
from trident.errors import InputError

TEXTS = ["a photo of a red shoe.", "two", "truncated " * 40]


def describe_directory(directory, image_size=None):
    return describe_backbone(pin_model(str(directory)), image_size)


def assert_text_matches_open_clip(directory):
    name = f"local-dir:{directory}"
    network = open_clip.create_model(name).eval()
    expected = network.encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    actual = TextEncoder(pin_model(str(directory))).embed_texts(TEXTS)
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize("size", [28, 56])
@pytest.mark.parametrize("variant", TIMM_VARIANTS)
@torch.no_grad()
def test_features_match_timm(variant, size, tmp_path):
    directory = TIMM_VARIANTS[variant](tmp_path / "model")
    network = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0).eval()
    data_config = timm.data.resolve_model_data_config(network)
    backbone = describe_directory(directory, size)
    if size != 28:
        network.set_input_size((size, size))
        data_config |= {"input_size": size, "crop_pct": 1 / backbone.crop_ratio - 1e-9}
    pixels = torch.stack(list(map(timm.data.create_transform(**data_config), IMAGES)))

    assert_close_in_bfloat16(encode_embeddings(backbone), network(pixels))
    states = []
    network.blocks[1].register_forward_hook(lambda _, __, output: states.append(output))
    network(pixels)
    patches = states[0][:, network.num_prefix_tokens :]
    expected_cls = patches.mean(1) if network.cls_token is None else states[0][:, 0]
    expected = {CLS: expected_cls, "patches-2": patches, "tokens-2": states[0]}
    [actual] = ImageEncoder(backbone).encode_images(IMAGES, expected)
    for name in expected:
        assert actual[name].shape[1:] == backbone.spec.get_feature_shape(name)
        assert_close_in_bfloat16(actual[name].cpu(), expected[name])


@pytest.mark.parametrize("variant", OPEN_CLIP_VARIANTS)
@torch.no_grad()
def test_both_towers_match_open_clip(variant, tmp_path):
    directory = OPEN_CLIP_VARIANTS[variant](tmp_path / "model")
    for size in (None, 56):
        network, transform = open_clip.create_model_from_pretrained(
            f"local-dir:{directory}", force_image_size=size
        )
        expected = network.eval().encode_image(torch.stack(list(map(transform, IMAGES))))
        backbone = describe_directory(directory, size)
        assert backbone.spec.has_text_tower
        assert_close_in_bfloat16(encode_embeddings(backbone), expected)
    assert_text_matches_open_clip(directory)


@torch.no_grad()
def test_text_tower_from_transformers_matches_open_clip(tmp_path):
    transformers.BertConfig(**TEXT_CONFIG, pad_token_id=1).save_pretrained(tmp_path / "bert")
    text_config = {"hf_model_name": str(tmp_path / "bert"), "hf_proj_type": "mlp"}
    text_config |= {"hf_pooler_type": "mean_pooler", **HF_TOKENIZER_TEXT_CONFIG}
    assert_text_matches_open_clip(save_tiny_open_clip(tmp_path / "model", text_cfg=text_config))


@pytest.mark.parametrize(
    ("save_model", "family"), [(save_tiny_timm, "gaussian"), (save_tiny_open_clip, "prototypes")]
)
def test_trained_model_predicts(save_model, family, photos, tmp_path, capsys):
    options = {"backbone": save_model(tmp_path / "backbone"), "out": tmp_path / "run"}
    assert run_command("train", dataset=photos, family=family, **options) == 0
    model_directory = json.loads(capsys.readouterr().out)["model"]
    image = photos / "images/train-000.png"
    assert main(["predict", model_directory, str(image), "--json"]) == 0
    assert image.name in capsys.readouterr().out


def test_repository_with_both_formats_is_read_by_transformers(tmp_path):
    directory = save_tiny_clip(save_tiny_open_clip(tmp_path / "model"))
    assert describe_directory(directory).library == "transformers"


def test_repository_code_is_not_run(tmp_path, monkeypatch):
    """FashionSigLIP's repository has a config.json that refers to its own code."""
    monkeypatch.setattr("builtins.input", lambda _: "yes")
    directory = OPEN_CLIP_VARIANTS["fashion_siglip"](tmp_path / "model")
    expected = TextEncoder(pin_model(str(directory))).embed_texts(TEXTS)
    marker = tmp_path / "marker"
    (directory / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (directory / "config.json").write_text(json.dumps(config))
    assert describe_directory(directory).library == "open_clip"
    assert torch.equal(TextEncoder(pin_model(str(directory))).embed_texts(TEXTS), expected)
    assert not marker.exists()


def test_pickled_weights_may_hold_only_tensors(tmp_path):
    directory = save_tiny_open_clip(tmp_path / "model")
    expected = encode_embeddings(describe_directory(directory))
    tensors = load_file(directory / "open_clip_model.safetensors")
    torch.save(tensors, directory / "open_clip_pytorch_model.bin")
    (directory / "open_clip_model.safetensors").unlink()
    assert torch.equal(encode_embeddings(describe_directory(directory)), expected)

    torch.save(tensors | {"callback": json.dumps}, directory / "open_clip_pytorch_model.bin")
    with pytest.raises(InputError, match="Weights only load failed"):
        ImageEncoder(describe_directory(directory))


def test_missing_tensor_raises_input_error(tmp_path):
    directory = save_tiny_timm(tmp_path / "model")
    tensors = load_file(directory / "model.safetensors")
    del tensors["norm.bias"]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(InputError, match=r"such as norm\.bias"):
        ImageEncoder(describe_directory(directory))


@pytest.mark.parametrize(
    ("vision_config", "message"),
    [
        ({"layers": [1, 1, 1, 1], "width": 64}, "is a ModifiedResNet"),
        ({"timm_model_name": "convnext_atto", "timm_pool": ""}, "is a ConvNeXt"),
        ({"timm_model_name": "vit_tiny_r_s16_p8_224"}, "convolutional stem"),
        ({"image_size": [32, 64]}, "must be square"),
        ({"unknown_option": 1}, "unknown_option"),
    ],
)
def test_unsupported_image_tower_raises_input_error(vision_config, message, tmp_path):
    (path := tmp_path / "open_clip_config.json").write_text("{}")
    update_json(path, model_cfg={"embed_dim": 8, "vision_cfg": vision_config})
    with pytest.raises(InputError, match=message):
        describe_directory(tmp_path)


@pytest.mark.parametrize("save_model", [save_tiny_timm, save_tiny_open_clip])
def test_missing_extra_raises_input_error(save_model, tmp_path, monkeypatch):
    backbone = describe_directory(save_model(tmp_path / "described"))
    directory = save_model(tmp_path / "undescribed")
    for name in [name for name in sys.modules if name.startswith(("timm", "open_clip"))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=r"pip install -e '\.\[timm\]'"):
        describe_directory(directory)
    with pytest.raises(InputError, match="needs the `timm` extra"):
        ImageEncoder(backbone)
