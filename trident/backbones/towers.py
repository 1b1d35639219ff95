"""Encoding images, and text into their space. The cache and exported models share this code."""

import gc
import hashlib
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from trident.backbones import open_clip_checkpoint
from trident.backbones.architectures import TEXT_ARCHITECTURES
from trident.backbones.backbone import Backbone
from trident.backbones.hub import (
    PinnedModel,
    load_config,
    load_projection,
    load_submodule,
    load_tokenizer,
)
from trident.backbones.image_tower import ImageTower
from trident.backbones.quantization import quantize_linear_layers
from trident.backbones.spec import CLS, EMBEDDING, REFERENCE_DEPTH, parse_patch_feature_name
from trident.data.images import convert_to_srgb, decode_pixels, read_image_bytes, resize_to_square
from trident.device import (
    disable_malloc_trim,
    enable_mixed_precision,
    get_compute_dtype,
    get_default_device,
    should_use_int8,
)
from trident.errors import InputError, RunError

_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32_768}
_MAX_DECODER_THREADS = 16

_BATCH_SIZES = {"cpu": 32, "cuda": 512}


class HashedImageFile(NamedTuple):
    """An image file whose content is verified against `digest`, a SHA-256, when it is decoded."""

    path: Path
    digest: str

    def read_bytes(self) -> bytes:
        content = read_image_bytes(self.path)
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise RunError(
                f"The image {self.path} changed after the dataset was read, so its features were "
                "not cached. Run the command again once nothing is writing to the dataset."
            )
        return content


type ImageSource = Path | HashedImageFile | Image.Image


def pool_patches(patches: Tensor, grid_size: int) -> Tensor:
    """Average-pool (batch, patch_count, dim) to (batch, grid_size², dim), in the same dtype.

    `grid_size=0` returns `patches` unchanged.
    """
    if not grid_size:
        return patches
    side = math.isqrt(patches.shape[1])
    maps = patches.float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    pooled = functional.adaptive_avg_pool2d(maps, grid_size)
    return pooled.flatten(2).mT.to(patches.dtype).contiguous()


class ImageEncoder:
    """A backbone's frozen image tower, on the default device."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.device = backbone, get_default_device()
        if self.device.type == "cpu":
            disable_malloc_trim()
        self.tower = ImageTower(backbone).to(self.device)
        if should_use_int8(self.device):
            quantize_linear_layers(self.tower.blocks)
        # Autocast would cast these weights for every batch. Norms and residuals stay in float32.
        for module in self.tower.blocks.modules():
            if isinstance(module, nn.Linear):
                module.to(get_compute_dtype(self.device))
        self.batch_size = max(_TOKENS_PER_BATCH[self.device.type] // backbone.spec.grid_size**2, 1)

    def encode_images(
        self,
        images: Sequence[ImageSource],
        feature_names: Collection[str],
        errors: dict[Path, str] | None = None,
    ) -> Iterator[dict[str, Tensor]]:
        """Yield `{feature_name: tensor}` for each batch of `images`, in bfloat16, on the device.

        With `errors`, an unreadable path adds its message there, and is encoded as a black image.
        """
        batch_size, load_pixels = self.batch_size, partial(self._load_pixels, errors=errors)
        # One thread cannot keep a GPU busy, so ignore torch's thread limit, which Ray sets to 1.
        thread_count = torch.get_num_threads() if self.device.type == "cpu" else os.cpu_count() or 1
        with ThreadPoolExecutor(min(thread_count, _MAX_DECODER_THREADS)) as pool:
            arrays = pool.map(load_pixels, images[:batch_size])
            for next_start in range(batch_size, len(images) + batch_size, batch_size):
                pixels = torch.from_numpy(np.stack(list(arrays)))
                # The pool decodes the next batch during this forward pass.
                arrays = pool.map(load_pixels, images[next_start : next_start + batch_size])
                yield self.compute_features(pixels, {*feature_names})

    def _load_pixels(self, source: ImageSource, errors: dict[Path, str] | None) -> np.ndarray:
        if isinstance(source, Image.Image):
            return resize_to_square(convert_to_srgb(source), self.backbone)
        if isinstance(source, HashedImageFile):
            return decode_pixels(source.read_bytes(), source.path, self.backbone)
        try:
            return decode_pixels(read_image_bytes(source), source, self.backbone)
        except InputError as error:
            if errors is None:
                raise
            errors[source] = str(error)
            return np.zeros((self.backbone.image_size, self.backbone.image_size, 3), np.uint8)

    @torch.no_grad()
    def compute_features(
        self, pixels: Tensor, feature_names: set[str], dtype: torch.dtype = torch.bfloat16
    ) -> dict[str, Tensor]:
        """`pixels` is uint8, (batch, image_size, image_size, 3). Features have the type `dtype`."""
        spec, features = self.backbone.spec, {}
        patch_features = {
            name: parsed for name in feature_names if (parsed := parse_patch_feature_name(name))
        }
        with enable_mixed_precision(self.device):
            for index, hidden in enumerate(self._iter_hidden_states(pixels.to(self.device))):
                if (name := spec.get_token_feature_name(index)) in feature_names:
                    features[name] = hidden.to(dtype)
                patches = hidden[:, -(spec.grid_size**2) :]
                for name, (hidden_state_index, grid_size) in patch_features.items():
                    if hidden_state_index == index:
                        features[name] = pool_patches(patches.to(dtype), grid_size)
                if CLS in feature_names and index == spec.get_hidden_state_index(REFERENCE_DEPTH):
                    cls = hidden[:, 0] if self.tower.architecture.has_cls else patches.mean(1)
                    features[CLS] = cls.to(dtype)
                if len(features) == len(feature_names):
                    return features  # skips the remaining blocks
            embedding = self.tower.pool_tokens(hidden)
        return features | {EMBEDDING: embedding.to(dtype)}

    def _iter_hidden_states(self, pixels: Tensor) -> Iterator[Tensor]:
        hidden = self.tower.embed_pixels(pixels)
        yield hidden
        for index in range(self.backbone.layers):
            hidden = self.tower.run_block(index, hidden)
            yield hidden


get_image_encoder = lru_cache(maxsize=1)(ImageEncoder)  # loaded once for all shards in a process


def release_model_memory() -> None:
    """Drop the cached encoder, and return unused GPU memory to the driver."""
    get_image_encoder.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


def format_caption(phrase: str) -> str:
    return f"a photo of a {phrase}."


class TextEncoder:
    """A backbone's frozen text tower, on the default device."""

    def __init__(self, model: PinnedModel) -> None:
        self._device = get_default_device()
        is_open_clip = model.detect_library() == "open_clip"
        load_tower = _load_open_clip_text_tower if is_open_clip else _load_transformers_text_tower
        self._run_tower = load_tower(model, self._device)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return L2-normalised embeddings, (len(texts), embedding_dim), on the device."""
        texts = [text.lower() for text in texts]  # these models were trained on lower-case text
        batch_size = _BATCH_SIZES[self._device.type]
        batches = [texts[start : start + batch_size] for start in range(0, len(texts), batch_size)]
        progress = tqdm(batches, "Prompts", unit=" batches", delay=2, leave=False)
        return functional.normalize(torch.cat(list(map(self._run_tower, progress))), dim=-1)


type _TextTower = Callable[[list[str]], Tensor]  # to float32 (len(texts), embedding_dim)


def _load_transformers_text_tower(model: PinnedModel, device: torch.device) -> _TextTower:
    config = load_config(model)
    architecture = TEXT_ARCHITECTURES[config.model_type]
    tokenizer = load_tokenizer(model, architecture.tokenizer_class)
    network = load_submodule(
        model, "text_model.", config.text_config, torch.float32, architecture.model_class
    ).to(device)
    projection = None
    if architecture.has_projections:
        projection = load_projection(model, "text_projection.").to(device)

    def run_tower(texts: list[str]) -> Tensor:
        tokens = tokenizer(
            texts,
            padding="max_length" if architecture.pad_to_max_length else True,
            max_length=config.text_config.max_position_embeddings,
            truncation=True,
            return_attention_mask=not architecture.pad_to_max_length,
            return_token_type_ids=False,
            return_tensors="pt",
        )
        with enable_mixed_precision(device):
            pooled = network(**tokens.to(device)).pooler_output.float()
        return pooled if projection is None else functional.linear(pooled, projection)

    return run_tower


def _load_open_clip_text_tower(model: PinnedModel, device: torch.device) -> _TextTower:
    tokenize, network = open_clip_checkpoint.load_text_tower(model)
    network.to(device)

    def run_tower(texts: list[str]) -> Tensor:
        with enable_mixed_precision(device):
            return network(tokenize(texts).to(device)).float()

    return run_tower
