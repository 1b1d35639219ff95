"""Tiny random checkpoints of the real model classes, saved as directories."""

import json
import shutil

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

HIDDEN_SIZE = 32
VISION_CONFIG = {"hidden_size": HIDDEN_SIZE, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION_CONFIG |= {"patch_size": 14, "image_size": 28}
TIMM_ARGUMENTS = {"embed_dim": HIDDEN_SIZE, "depth": 3, "num_heads": 2}
TIMM_ARGUMENTS |= {"patch_size": 14, "img_size": 28}
CROP_OPTIONS = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
TEXT_CONFIG = {
    "vocab_size": 258,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
}
TEXT_CONFIG |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 1}


def save_tiny_sources(directory):
    """Save two tiny models, and return them as the `backbone` and `word_model` options."""
    return {
        "backbone": str(save_tiny_dinov2(directory / "tiny-dinov2")),
        "word_model": str(save_tiny_language_model(directory / "tiny-language-model")),
    }


def save_tiny_dinov2(directory, seed=0):
    config = transformers.Dinov2Config(**VISION_CONFIG, initializer_range=0.1)
    processor = transformers.BitImageProcessorPil(**CROP_OPTIONS)
    return save_random_model(directory, transformers.Dinov2Model, config, processor, seed=seed)


def save_tiny_dinov2_with_registers(directory):
    config = transformers.Dinov2WithRegistersConfig(**VISION_CONFIG, initializer_range=0.1)
    processor = transformers.BitImageProcessorPil(**CROP_OPTIONS)
    return save_random_model(directory, transformers.Dinov2WithRegistersModel, config, processor)


def save_tiny_dinov3(directory):
    config = transformers.DINOv3ViTConfig(
        **VISION_CONFIG, intermediate_size=64, num_register_tokens=4, initializer_range=0.1
    )
    processor = transformers.DINOv3ViTImageProcessor(size={"height": 28, "width": 28})
    return save_random_model(directory, transformers.DINOv3ViTModel, config, processor)


def save_tiny_timm(directory, architecture="vit_tiny_patch16_224", data_config=(), **model_args):
    """Save timm's `architecture` at a tiny size. `data_config` overrides its preprocessing."""
    import timm

    model_args = TIMM_ARGUMENTS | model_args
    model = timm.create_model(architecture, **model_args)
    directory.mkdir(parents=True)
    pretrained_cfg = model.pretrained_cfg | {"input_size": (3, 28, 28), "test_input_size": None}
    config = {"architecture": architecture, "model_args": model_args}
    config["pretrained_cfg"] = pretrained_cfg | dict(data_config)
    (directory / "config.json").write_text(json.dumps(config))
    _save_random_weights(model, directory / "model.safetensors")
    return directory


def save_tiny_open_clip(directory, preprocess_cfg=(), **model_cfg):
    """Save both towers. `model_cfg` replaces entries of a config like BioCLIP's."""
    import open_clip

    vision_cfg = {"image_size": 28, "patch_size": 14, "layers": 3}
    vision_cfg |= {"width": HIDDEN_SIZE, "head_width": 16}
    text_cfg = {"context_length": 16, "width": 8, "heads": 2, "layers": 2}
    model_cfg = {"embed_dim": 24, "vision_cfg": vision_cfg, "text_cfg": text_cfg} | model_cfg
    directory.mkdir(parents=True)
    config = {"model_cfg": model_cfg, "preprocess_cfg": dict(preprocess_cfg)}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    model = open_clip.create_model(f"local-dir:{directory}", pretrained_text=False)
    _save_random_weights(model, directory / "open_clip_model.safetensors")
    if "hf_tokenizer_name" in model_cfg["text_cfg"]:
        _create_byte_tokenizer("$A </s>", pad_token="</s>").save_pretrained(directory)
    return directory


def _save_random_weights(model, path):
    """Unlike the default initialisation, these make every layer scale and bias matter."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and not name.endswith("bias")
        parameter.data.normal_(float(is_gain), 0.1, generator=generator)
    save_file(model.state_dict(), path)


def save_tiny_clip(directory):
    """Save both towers and a tokenizer. `projection_dim` differs from both hidden sizes."""
    config = transformers.CLIPConfig(
        vision_config=VISION_CONFIG | {"intermediate_size": 64},
        text_config=TEXT_CONFIG,
        projection_dim=24,
    )
    processor = transformers.CLIPImageProcessorPil(**CROP_OPTIONS)
    tokenizer = _create_byte_tokenizer("<s> $A </s>", pad_token="</s>")
    return save_random_model(directory, transformers.CLIPModel, config, processor, tokenizer)


def save_tiny_siglip(directory):
    """Save both towers and a tokenizer."""
    config = transformers.SiglipConfig(
        vision_config=VISION_CONFIG | {"intermediate_size": 64},
        text_config=TEXT_CONFIG | {"projection_size": HIDDEN_SIZE},
    )
    processor = transformers.SiglipImageProcessorPil(size={"height": 28, "width": 28})
    tokenizer = _create_byte_tokenizer("$A </s>", pad_token="</s>")
    return save_random_model(directory, transformers.SiglipModel, config, processor, tokenizer)


def save_tiny_llava(directory, **config_options):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION_CONFIG, intermediate_size=64),
        text_config=transformers.LlamaConfig(**TEXT_CONFIG),
        image_token_index=257,
        **config_options,
    )
    processor = transformers.LlavaImageProcessorPil(**CROP_OPTIONS, do_pad=True)
    model = transformers.LlavaForConditionalGeneration
    return save_random_model(directory, model, config, processor, _create_byte_tokenizer())


def save_tiny_language_model(directory):
    config = transformers.LlamaConfig(**TEXT_CONFIG)
    return save_random_model(
        directory, transformers.LlamaForCausalLM, config, _create_byte_tokenizer()
    )


def reshard_llava(source, directory, layout):
    """Copy a LLaVA checkpoint as a vision shard and a text shard.

    `layout` is "current" for transformers' tensor names, or "published" for those on the Hub.
    """
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    state_dict = transformers.LlavaForConditionalGeneration.from_pretrained(source).state_dict()
    published_prefixes = {
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
    }
    for old, new in published_prefixes.items() if layout == "published" else ():
        state_dict = {
            new + key.removeprefix(old) if key.startswith(old) else key: tensor
            for key, tensor in state_dict.items()
        }
    weight_map = {
        key: f"{'vision' if 'vision_tower' in key or 'projector' in key else 'text'}.safetensors"
        for key in state_dict
    }
    for shard in set(weight_map.values()):
        save_file(
            {k: v for k, v in state_dict.items() if weight_map[k] == shard}, directory / shard
        )
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def _create_byte_tokenizer(template="<s> $A", **special_tokens):
    """Return a tokenizer with one token per byte. By default it prepends BOS, like LLaVA's."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", **special_tokens
    )


def save_random_model(directory, model_class, config, *components, seed=0):
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(config)
    for component in (model, *components):
        component.save_pretrained(directory)
    return directory
