"""Image features equal transformers' own outputs, on tiny random checkpoints."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

from tests import tiny_models
from tests.features.helpers import (
    DEFAULT_FEATURES,
    get_training_data,
    prepare_inputs,
    read_feature,
    run_command,
    update_json,
)
from tests.tiny_models import save_tiny_clip, save_tiny_siglip
from trident.backbones.backbone import Backbone, describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.spec import CLS, EMBEDDING
from trident.backbones.towers import ImageEncoder, TextEncoder, resize_to_square
from trident.files import compute_content_key

SAVE_MODEL = {
    "dinov2": tiny_models.save_tiny_dinov2,
    "dinov2_with_registers": tiny_models.save_tiny_dinov2_with_registers,
    "dinov3": tiny_models.save_tiny_dinov3,
    "clip": tiny_models.save_tiny_clip,
    "siglip": tiny_models.save_tiny_siglip,
}
NOISE = np.random.default_rng(0).integers(0, 256, (99, 99, 3), np.uint8)
IMAGES = [Image.fromarray(NOISE[:h, :w]) for w, h in [(28, 28), (53, 31), (30, 99), (9, 14)]]
WITHOUT_TORCHVISION = """
import pathlib, pickle, sys
sys.modules.update(torchvision=None, timm=None, open_clip=None)
import torch, transformers
from trident import device
from trident.backbones import backbone, hub, towers

assert not transformers.utils.is_torchvision_available()
device.get_compute_dtype = towers.get_compute_dtype = lambda _: torch.float32
results = []
for directory in sys.argv[2:]:
    description = backbone.describe_backbone(hub.pin_model(directory))
    encoder = towers.ImageEncoder(description)
    [batch] = encoder.encode_images([pathlib.Path(sys.argv[1])], ["embedding"])
    results.append((description, batch["embedding"].cpu()))
pickle.dump(results, sys.stdout.buffer)
"""


def preprocess_with_padding(paths, directory, size):
    """Pad and resize the images at `paths` with transformers' LLaVA processor."""
    original = transformers.AutoImageProcessor.from_pretrained(directory)
    processor = transformers.LlavaImageProcessorPil(
        do_pad=True,
        size={"shortest_edge": size},
        do_center_crop=False,
        image_mean=original.image_mean,
        image_std=original.image_std,
        resample=original.resample,
    )
    return processor([Image.open(path) for path in paths], return_tensors="pt").pixel_values


def preprocess_images(directory):
    processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
    return processor(IMAGES, return_tensors="pt").pixel_values.float()


def encode_embeddings(backbone):
    [batch] = ImageEncoder(backbone).encode_images(IMAGES, [EMBEDDING])
    assert batch[EMBEDDING].shape[1:] == backbone.spec.get_feature_shape(EMBEDDING)
    return batch[EMBEDDING].cpu()


def assert_close_in_bfloat16(actual, expected):
    torch.testing.assert_close(actual.float(), expected, rtol=2**-8, atol=2e-5)


@pytest.mark.parametrize("size", [28, 56])
@pytest.mark.parametrize("model_type", SAVE_MODEL)
@torch.no_grad()
def test_hidden_states_match_transformers(model_type, size, make_request, tmp_path):
    directory = SAVE_MODEL[model_type](tmp_path / model_type)
    request = make_request(backbone=str(directory), image_size=size, resize="pad")
    prepared = prepare_inputs(request, [CLS, "patches-0", "patches-1", "patches-2"], connector=True)

    network = transformers.AutoModel.from_pretrained(directory)
    options = {} if "dino" in model_type else {"interpolate_pos_encoding": True}
    pixels = preprocess_with_padding(prepared.dataset.test.images, directory, size)
    tower = getattr(network, "vision_model", network)
    states = tower(pixels, output_hidden_states=True, **options).hidden_states
    has_cls = model_type != "siglip"
    expected_cls = states[-2][:, 0] if has_cls else states[-2].mean(1)
    assert_close_in_bfloat16(read_feature(prepared, CLS), expected_cls)
    [backbone] = prepared.backbones.values()
    for depth, index in {0.0: 0, 0.5: 1, 1.0: -2}.items():
        patches = read_feature(prepared, backbone.spec.get_patch_feature_name(depth))
        assert_close_in_bfloat16(patches, states[index][:, backbone.spec.prefix_token_count :])
    assert get_training_data(prepared).connector is None


@pytest.mark.parametrize(
    ("model_type", "processor_options"),
    [
        ("clip", {}),
        ("siglip", {}),
        ("clip", {"do_normalize": False}),
        ("siglip", {"do_normalize": False, "image_mean": None, "image_std": None}),
        ("clip", {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 57]}),
        ("siglip", {"do_rescale": False, "do_normalize": False}),
        ("siglip", {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0}),
        ("clip", {"size": {"shortest_edge": 33}}),
        ("clip", {"size": {"height": 32, "width": 32}}),
        ("clip", {"size": {"height": 28, "width": 28}, "do_center_crop": False}),
    ],
    ids=str,
)
@torch.no_grad()
def test_embedding_follows_image_processor(model_type, processor_options, tmp_path):
    directory = SAVE_MODEL[model_type](tmp_path / "model")
    update_json(directory / "preprocessor_config.json", **processor_options)
    network = transformers.AutoModel.from_pretrained(directory)
    expected = network.get_image_features(preprocess_images(directory)).pooler_output

    backbone = describe_backbone(pin_model(str(directory)))
    assert_close_in_bfloat16(encode_embeddings(backbone), expected)
    old_resize = {"clip": "crop", "siglip": "stretch"}[model_type]
    old_key = compute_content_key(backbone.model.revision, 28, old_resize)
    assert (backbone.key == old_key) == (not processor_options)


@pytest.mark.parametrize(
    ("model_type", "class_name", "keeps_key"),
    [
        ("clip", "CLIPVisionModelWithProjection", False),
        ("clip", "CLIPVisionModel", True),
        ("clip", "CLIPForImageClassification", False),
        ("siglip", "SiglipVisionModel", True),
        ("siglip", "SiglipForImageClassification", False),
        ("dinov2", "Dinov2ForImageClassification", True),
    ],
)
@torch.no_grad()
def test_image_only_checkpoint_matches_transformers(
    model_type, class_name, keeps_key, photos, tmp_path, capsys
):
    directory = SAVE_MODEL[model_type](tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(directory)
    if "VisionModel" in class_name:
        config = config.vision_config
        config.projection_dim = 24
    model_class = getattr(transformers, class_name)
    tiny_models.save_random_model(directory, model_class, config)
    network = model_class.from_pretrained(directory)
    if class_name.endswith("WithProjection"):
        expected = network(preprocess_images(directory)).image_embeds
    else:
        tower = getattr(network, "vision_model", getattr(network, "dinov2", network))
        expected = tower(preprocess_images(directory)).pooler_output

    resize = "stretch" if model_type == "siglip" else "crop"  # as the processor does
    backbone = describe_backbone(pin_model(str(directory)), resize=resize)
    assert_close_in_bfloat16(encode_embeddings(backbone), expected)
    assert (backbone.key == compute_content_key(backbone.model.revision, 28, resize)) == keeps_key
    assert run_command("prepare", dataset=photos, backbone=directory, family="prototypes") == 2
    assert "text tower" in capsys.readouterr().err
    assert run_command("prepare", dataset=photos, backbone=directory, family="linear") == 0


@torch.no_grad()
def test_stored_description_without_new_fields_keeps_its_features_and_key(siglip, tmp_path):
    """Releases 0.1 and 0.2 always normalised, so the models that they exported expect it."""
    directory = shutil.copytree(siglip, tmp_path / "model")
    update_json(directory / "preprocessor_config.json", do_normalize=False)
    current = describe_backbone(pin_model(str(directory)))
    stored = dict(list(json.loads(json.dumps(asdict(current))).items())[:13])
    assert list(stored)[-1] == "shared_width"

    backbone = Backbone.from_dict(stored)
    network = transformers.AutoModel.from_pretrained(directory)
    expected = network.get_image_features(preprocess_images(siglip)).pooler_output
    assert_close_in_bfloat16(encode_embeddings(backbone), expected)
    assert backbone.key == compute_content_key(backbone.model.revision, 28, "stretch")
    assert str(backbone) == f"folder@{backbone.model.revision}, 28 px, stretch" != str(current)


@pytest.mark.parametrize("model_type", ["dinov2", "dinov2_with_registers", "dinov3"])
@torch.no_grad()
def test_dino_embedding_is_pooled_output(model_type, make_request, tmp_path):
    directory = SAVE_MODEL[model_type](tmp_path / "model")
    prepared = prepare_inputs(make_request(backbone=str(directory), resize="pad"), [EMBEDDING])
    pixels = preprocess_with_padding(prepared.dataset.test.images, directory, 28)
    network = transformers.AutoModel.from_pretrained(directory)
    assert_close_in_bfloat16(read_feature(prepared, EMBEDDING), network(pixels).pooler_output)


def test_dinov3_pixels_follow_image_processor(tmp_path):
    """Its processor resizes in floating point, whereas Pillow rounds after each of two passes."""
    directory = tiny_models.save_tiny_dinov3(tmp_path)
    backbone = describe_backbone(pin_model(str(directory)))
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    expected = processor(IMAGES, do_normalize=False, return_tensors="pt").pixel_values * 255
    actual = torch.from_numpy(np.stack([resize_to_square(image, backbone) for image in IMAGES]))
    torch.testing.assert_close(actual.permute(0, 3, 1, 2).float(), expected, rtol=0, atol=1.01)
    assert (backbone.mean, backbone.std) == (
        tuple(processor.image_mean),
        tuple(processor.image_std),
    )


@pytest.mark.slow
def test_features_do_not_depend_on_torchvision(tmp_path):
    directories = [str(save_model(tmp_path / name)) for name, save_model in SAVE_MODEL.items()]
    directories.append(str(tiny_models.save_tiny_llava(tmp_path / "llava")))
    IMAGES[1].save(image_path := tmp_path / "image.png")
    command = [sys.executable, "-c", WITHOUT_TORCHVISION, image_path, *directories]
    environment = os.environ | {"TRIDENT_HOME": str(tmp_path / "other-cache")}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    for directory, (backbone, embedding) in zip(directories, pickle.loads(output), strict=True):
        assert backbone == describe_backbone(pin_model(directory))
        [batch] = ImageEncoder(backbone).encode_images([image_path], [EMBEDDING])
        assert torch.equal(embedding, batch[EMBEDDING].cpu())


@pytest.mark.parametrize("model_type", SAVE_MODEL)
def test_bfloat16_is_close_to_float32(model_type, photos, set_compute_dtype, tmp_path):
    backbone = describe_backbone(pin_model(str(SAVE_MODEL[model_type](tmp_path))))
    images = sorted(photos.glob("images/*"))[:4]
    names = [*DEFAULT_FEATURES, EMBEDDING, "patches-1-grid-1"]
    [expected] = ImageEncoder(backbone).encode_images(images, names)
    set_compute_dtype(torch.bfloat16)
    [actual] = ImageEncoder(backbone).encode_images(images, names)
    for name in names:
        error = (actual[name].float() - expected[name]).norm() / expected[name].float().norm()
        assert 0 < error < 0.02, name


@pytest.mark.parametrize(
    ("layout", "feature_layer"),
    [("published", -2), ("current", -2), (None, 2), (None, -1), (None, 3), (None, -3)],
)
@torch.no_grad()
def test_llava_connector_input_matches_transformers(layout, feature_layer, make_request, tmp_path):
    source = tiny_models.save_tiny_llava(tmp_path / "llava", vision_feature_layer=feature_layer)
    directory = tiny_models.reshard_llava(source, tmp_path / "shards", layout) if layout else source
    backbone = describe_backbone(pin_model(str(directory)))
    name = backbone.spec.get_patch_feature_name(1.0)
    prepared = prepare_inputs(make_request(backbone=str(directory)), [CLS, name], connector=True)

    network = transformers.LlavaForConditionalGeneration.from_pretrained(source)
    pixels = preprocess_with_padding(prepared.dataset.test.images, source, 28)
    states = network.model.vision_tower(pixels, output_hidden_states=True).hidden_states
    cls, patches = states[feature_layer][:, 0], states[feature_layer][:, 1:]
    assert_close_in_bfloat16(read_feature(prepared, CLS), cls)
    assert_close_in_bfloat16(read_feature(prepared, name), patches)
    old_key = compute_content_key(backbone.model.revision, 28)
    assert (backbone.key == old_key) == (feature_layer in (-2, 2))

    connector = get_training_data(prepared).connector
    weights = load_file(connector.path)
    hidden = functional.linear(patches, weights["fc1.weight"], weights["fc1.bias"])
    hidden = getattr(functional, connector.activation)(hidden)
    torch.testing.assert_close(
        functional.linear(hidden, weights["fc2.weight"], weights["fc2.bias"]),
        torch.stack(list(network.get_image_features(pixels).pooler_output)),
    )


@pytest.mark.parametrize(
    ("names", "expected_blocks"), [([CLS, "patches-1"], [0, 1]), (["patches-1"], [0])]
)
def test_blocks_after_last_required_state_are_skipped(names, expected_blocks, models):
    encoder, called_blocks = ImageEncoder(describe_backbone(pin_model(models["backbone"]))), []
    for index, block in enumerate(encoder.tower.blocks):
        block.register_forward_hook(lambda *_, index=index: called_blocks.append(index))
    list(encoder.encode_images(IMAGES, names))
    assert called_blocks == expected_blocks


@pytest.mark.parametrize(("resize", "corner"), [("pad", (122, 116, 104)), ("crop", (255, 0, 0))])
def test_panorama_is_resized_without_large_intermediate(resize, corner, models, monkeypatch):
    panorama, original_resize = Image.new("RGB", (200_000, 2), "red"), Image.Image.resize

    def resize_with_limit(image, size, *args, **kwargs):
        assert max(size) <= 4096
        return original_resize(image, size, *args, **kwargs)

    monkeypatch.setattr(Image.Image, "resize", resize_with_limit)
    backbone = describe_backbone(pin_model(models["backbone"]), resize=resize)
    pixels = resize_to_square(panorama, backbone)
    assert pixels.shape == (28, 28, 3)
    assert tuple(pixels[0, 0]) == corner


@pytest.mark.parametrize(
    ("save_model", "max_length"), [(save_tiny_clip, 77), (save_tiny_siglip, 64)]
)
@torch.no_grad()
def test_text_embeddings_match_transformers(save_model, max_length, tmp_path):
    directory = save_model(tmp_path / "model")
    texts = ["a red shoe", "a far longer phrase than that", "truncated " * 20]
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    tokens = tokenizer(texts, padding="max_length", max_length=max_length, truncation=True)
    network = transformers.AutoModel.from_pretrained(directory)
    expected = network(torch.tensor(tokens.input_ids), torch.zeros(1, 3, 28, 28)).text_embeds
    actual = TextEncoder(pin_model(str(directory))).embed_texts([text.upper() for text in texts])
    torch.testing.assert_close(actual.cpu(), expected)
