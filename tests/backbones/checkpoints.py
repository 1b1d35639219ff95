"""Tiny checkpoints that cover the variants of timm's and open_clip's ViTs."""

from functools import partial

from tests.tiny_models import HIDDEN_SIZE, TIMM_ARGUMENTS, save_tiny_open_clip, save_tiny_timm

HF_TOKENIZER_TEXT_CONFIG = {"hf_tokenizer_name": "example/tokenizer", "vocab_size": 258}
HF_TOKENIZER_TEXT_CONFIG |= {"context_length": 32, "width": 16, "heads": 2, "layers": 2}


def _create_vision_config(architecture, **options):
    config = {"timm_model_name": architecture, "timm_model_kwargs": TIMM_ARGUMENTS}
    return config | {"image_size": 28} | options


TIMM_VARIANTS = {
    "vit": save_tiny_timm,
    "deit": partial(save_tiny_timm, architecture="deit_tiny_distilled_patch16_224"),
    "registers_without_cls": partial(
        save_tiny_timm,
        architecture="vit_wee_patch16_reg1_gap_256",
        data_config={"crop_mode": "squash", "crop_pct": 0.8, "interpolation": "bilinear"},
    ),
    "dinov3": partial(save_tiny_timm, architecture="vit_small_patch16_dinov3_qkvb"),
    "eva02": partial(save_tiny_timm, architecture="eva02_tiny_patch14_224"),
    "mixed_rotary": partial(save_tiny_timm, architecture="vit_small_patch16_rope_mixed_224"),
    "eva_without_rotary": partial(save_tiny_timm, architecture="eva_giant_patch14_224"),
}
OPEN_CLIP_VARIANTS = {
    "bioclip": save_tiny_open_clip,
    "quick_gelu": partial(
        save_tiny_open_clip, preprocess_cfg={"interpolation": "bilinear"}, quick_gelu=True
    ),
    "fashion_siglip": partial(
        save_tiny_open_clip,
        preprocess_cfg={"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"},
        embed_dim=HIDDEN_SIZE,
        custom_text=True,
        vision_cfg=_create_vision_config(
            "vit_base_patch16_siglip_224", timm_pool="map", timm_proj="none"
        ),
        text_cfg=HF_TOKENIZER_TEXT_CONFIG
        | {"tokenizer_kwargs": {"clean": "canonicalize"}, "no_causal_mask": True}
        | {"proj_bias": True, "pool_type": "last"},
    ),
    "perception_encoder": partial(
        save_tiny_open_clip,
        custom_text=True,
        vision_cfg=_create_vision_config(
            "vit_pe_core_tiny_patch16_384", timm_pool="map", timm_proj=None
        ),
    ),
    "linear_head": partial(
        save_tiny_open_clip,
        vision_cfg=_create_vision_config("vit_tiny_patch16_224", timm_pool="", timm_proj="linear"),
    ),
}
