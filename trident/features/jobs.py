"""Picklable jobs that run the pretrained models, locally or on cluster nodes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from trident.backbones.backbone import Backbone
from trident.backbones.hub import PinnedModel, load_state_dict
from trident.backbones.language_model import embed_words
from trident.backbones.towers import (
    HashedImageFile,
    TextEncoder,
    get_image_encoder,
    release_model_memory,
)
from trident.errors import InputError
from trident.files import compute_content_key

Arrays = dict[str, np.ndarray]


class Job(Protocol):
    """A unit of work. Jobs with equal keys return equal results."""

    @property
    def key(self) -> str: ...

    def run(self) -> Arrays: ...


JobRunner = Callable[[Sequence[Job]], Iterable[tuple[Job, Arrays]]]  # yields results in any order


def run_jobs_locally(jobs: Sequence[Job]) -> Iterator[tuple[Job, Arrays]]:
    """The `JobRunner` that uses the current process."""
    try:
        for job in jobs:
            yield job, job.run()
    finally:
        release_model_memory()


@dataclass(frozen=True)
class ShardJob:
    """Extracts features from a shard of images. Fails if an image no longer has its digest."""

    backbone: Backbone
    images: tuple[Path, ...]
    digests: tuple[str, ...]
    feature_names: tuple[str, ...]

    @property
    def key(self) -> str:
        return compute_content_key("tokens", self.backbone.key, self.digests, self.feature_names)

    def run(self) -> Arrays:
        """Return each feature as int16 that holds bfloat16 bits, (image_count, *feature_shape)."""
        encoder, spec = get_image_encoder(self.backbone), self.backbone.spec
        uses_gpu, start = encoder.device.type == "cuda", 0
        outputs = {
            name: torch.empty(
                (len(self.images), *spec.get_feature_shape(name)),
                dtype=torch.bfloat16,
                pin_memory=uses_gpu,
            )
            for name in self.feature_names
        }
        files = [HashedImageFile(*file) for file in zip(self.images, self.digests, strict=True)]
        for batch in encoder.encode_images(files, self.feature_names):
            for name, features in batch.items():
                outputs[name][start : start + len(features)].copy_(features, non_blocking=True)
            start += encoder.batch_size
        if uses_gpu:
            torch.cuda.synchronize()
        return {name: features.view(torch.int16).numpy() for name, features in outputs.items()}


@dataclass(frozen=True)
class WordVectorsJob:
    """Embeds `words` with a language model."""

    model: PinnedModel
    words: tuple[str, ...]

    @property
    def key(self) -> str:
        return compute_content_key("words", self.model.revision, self.words)

    def run(self) -> Arrays:
        vectors = embed_words(self.model, self.words)
        release_model_memory()
        return {"vectors": vectors}


@dataclass(frozen=True)
class PromptEmbeddingsJob:
    """Embeds `prompts` with a backbone's text tower."""

    model: PinnedModel
    prompts: tuple[str, ...]

    @property
    def key(self) -> str:
        return compute_content_key("prompts", self.model.revision, self.prompts)

    def run(self) -> Arrays:
        vectors = TextEncoder(self.model).embed_texts(self.prompts).cpu().numpy()
        release_model_memory()
        return {"vectors": vectors}


@dataclass(frozen=True)
class ConnectorJob:
    """Reads LLaVA's projector, and returns it with the tensor names of `ConnectorFile`."""

    model: PinnedModel

    @property
    def key(self) -> str:
        return compute_content_key("connector", self.model.revision)

    def run(self) -> Arrays:
        state_dict = load_state_dict(self.model, "multi_modal_projector.")
        arrays = {}
        for layer in (1, 2):
            if (weight := state_dict.get(f"linear_{layer}.weight")) is None:
                raise InputError(
                    f"{self.model.name} has no projector in transformers' layout. "
                    "Use a converted checkpoint, such as llava-hf/llava-1.5-7b-hf."
                )
            bias = state_dict.get(f"linear_{layer}.bias", torch.zeros(len(weight)))
            arrays[f"fc{layer}.weight"] = weight.float().numpy()
            arrays[f"fc{layer}.bias"] = bias.float().numpy()
        return arrays
