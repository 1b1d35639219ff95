"""An exported model in memory, and how it turns input images into embeddings."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load
from torch import Tensor
from tqdm import tqdm

from trident.backbones.backbone import Backbone
from trident.backbones.hub import PinnedModel, pin_model
from trident.backbones.towers import ImageEncoder
from trident.data.catalog import expand_user_path
from trident.data.dataset import Split
from trident.data.diagnostics import ValidationReport
from trident.data.images import decode_image, read_image
from trident.errors import InputError
from trident.families.registry import require_model_plugins
from trident.families.scorer_file import load_scorer
from trident.features.checks import check_disk_space, raise_problems
from trident.features.jobs import run_jobs_locally
from trident.features.prepared import locate_split_features
from trident.features.store import FeatureStore
from trident.inference.calibration import compute_similarity, normalize_feature
from trident.inference.metadata import read_metadata
from trident.training.ensemble import Ensemble, EnsembleMember

AnyImage = str | Path | bytes | bytearray | np.ndarray | Tensor | Image.Image

_DECODE_BATCH_SIZE = 32  # bounds the memory of in-memory images, which are decoded up front
_BATCHES_PER_CHUNK = 16  # only a chunk's first batch waits for its images to be decoded
_MAX_CHUNK_SIZE = 4096


class BackboneFeature(NamedTuple):
    backbone: str  # its key
    name: str


class ImageEmbeddings(NamedTuple):
    """CPU tensors with one row per image."""

    embeddings: Tensor  # the members' embeddings, concatenated along dimension 1
    in_distribution: Tensor  # all True for a model without reference embeddings
    unit_features: Tensor  # the requested backbone feature; no columns if none was requested


class LoadedModel:
    def __init__(self, directory: Path, backbone_directories: Sequence[str | Path] = ()) -> None:
        """Load the scorers. `backbone_directories` locate local backbones that have moved.

        Backbones are loaded on first use, except for the blocks that a member tuned.
        """
        self.directory, self.metadata = directory, read_metadata(directory)
        require_model_plugins(self.metadata.plugins, directory)
        members = self.metadata.members
        self.backbones = _locate_backbones(
            {member.backbone.key: member.backbone for member in members}, backbone_directories
        )
        self.ensemble = Ensemble(
            tuple(
                EnsembleMember(
                    member.family,
                    member.backbone.key,
                    load_scorer(
                        member.family, directory / member.file, self.backbones[member.backbone.key]
                    ),
                    member.weight,
                )
                for member in members
            )
        )
        if familiarity := self.metadata.familiarity:
            self.references = load((directory / familiarity.file).read_bytes())["anchors"]
        self.get_encoder = cache(ImageEncoder)

    def embed_images(
        self, images: Sequence[Any], feature: BackboneFeature | None = None
    ) -> ImageEmbeddings:
        """Embed `images`, from `list_images`, and also return their unit-length `feature`."""
        paths = [image for image in images if isinstance(image, Path)]
        batch_size = len(images) if len(paths) == len(images) else _DECODE_BATCH_SIZE
        try:
            with create_progress_bar(len(images), leave=False, disable=None, delay=2) as progress:
                batches = [
                    self._embed_batch(
                        [_decode_input(image, index) for index, image in batch],
                        progress.update,
                        feature,
                    )
                    for batch in batched(enumerate(images), batch_size)
                ]
        except InputError:
            check_readable(paths)
            raise
        return ImageEmbeddings(*(torch.cat(tensors) for tensors in zip(*batches, strict=True)))

    def iter_file_embeddings(
        self, paths: Iterable[Path], update_progress: Callable[[float], object]
    ) -> Iterator[tuple[Sequence[Path], ImageEmbeddings, dict[Path, str]]]:
        """Yield chunks of `paths`, their embeddings, and the errors of the unreadable ones."""
        batch_size = max(self.get_encoder(b).batch_size for b in self.backbones.values())
        for chunk in batched(paths, min(_BATCHES_PER_CHUNK * batch_size, _MAX_CHUNK_SIZE)):
            errors: dict[Path, str] = {}
            yield chunk, self._embed_batch(chunk, update_progress, errors=errors), errors

    def embed_split(self, split: Split) -> Tensor:
        """Embed `split` through the feature cache, extracting any features that it lacks."""
        stores = {key: FeatureStore(backbone) for key, backbone in self.backbones.items()}
        names = {key: self._get_feature_names(key) for key in stores}
        missing = {
            key: store.find_missing_segments([split], names[key]) for key, store in stores.items()
        }
        files = [f for segments in missing.values() for s in segments for f in s.files.values()]
        raise_problems(check_disk_space({file.path: file.get_required_bytes() for file in files}))
        features = {}
        for key, store in stores.items():
            store.build_segments(missing[key], run_jobs_locally)
            features[key] = locate_split_features(
                store, split, names[key], self.metadata.vocabulary
            )
        embeddings = [
            member.scorer.embed_split(
                features[member.backbone], self.backbones[member.backbone].spec
            )
            for member in self.ensemble.members
        ]
        return torch.cat(embeddings, 1)

    @torch.no_grad()
    def embed_features(
        self,
        encode: Callable[[ImageEncoder, set[str]], Iterable[Mapping[str, Tensor]]],
        feature: BackboneFeature | None = None,
    ) -> ImageEmbeddings:
        """Embed the batches that `encode(encoder, feature_names)` yields for each backbone."""
        members, familiarity = self.ensemble.members, self.metadata.familiarity
        outputs: list[list[Tensor]] = [[] for _ in members]
        in_distribution, unit_features = [], []
        for key, backbone in self.backbones.items():
            extra_names = {feature.name} if feature and feature.backbone == key else set()
            names = self._get_feature_names(key) | extra_names
            if familiarity and key == members[0].backbone:
                names.add(familiarity.feature)
            for batch in encode(self.get_encoder(backbone), names):
                for member, member_outputs in zip(members, outputs, strict=True):
                    if member.backbone == key:
                        inputs = (
                            batch[name] for name in member.scorer.get_feature_names(backbone.spec)
                        )
                        member_outputs.append(member.scorer.embed_images(*inputs).cpu())
                if familiarity and key == members[0].backbone:
                    vectors = normalize_feature(batch[familiarity.feature])
                    similarities = compute_similarity(vectors, self.references)
                    in_distribution.append(similarities >= familiarity.threshold)
                unit_features += [normalize_feature(batch[name]) for name in extra_names]
        embeddings = torch.cat([*map(torch.cat, outputs)], 1)
        return ImageEmbeddings(
            embeddings,
            torch.cat(in_distribution or [torch.ones(embeddings.shape[0], dtype=torch.bool)]),
            torch.cat(unit_features or [torch.empty(embeddings.shape[0], 0)]),
        )

    def _embed_batch(
        self,
        images: Sequence[Path | Image.Image],
        update_progress: Callable[[float], object],
        feature: BackboneFeature | None = None,
        errors: dict[Path, str] | None = None,
    ) -> ImageEmbeddings:
        def encode_images(encoder: ImageEncoder, names: set[str]) -> Iterator[dict[str, Tensor]]:
            for batch in encoder.encode_images(images, names, errors):
                yield batch
                update_progress(len(next(iter(batch.values()))) / len(self.backbones))

        return self.embed_features(encode_images, feature)

    def _get_feature_names(self, backbone_key: str) -> set[str]:
        backbone_spec = self.backbones[backbone_key].spec
        members = (member for member in self.ensemble.members if member.backbone == backbone_key)
        return {
            name for member in members for name in member.scorer.get_feature_names(backbone_spec)
        }


def create_progress_bar(image_count: int, **options: Any) -> "tqdm[Any]":
    """Return a bar that accepts fractions, because each of an image's backbones counts as one."""
    bar_format = "{l_bar}{bar}| {n:,.0f}/{total:,} [{elapsed}<{remaining}, {rate_fmt}]"
    return tqdm(total=image_count, unit=" images", bar_format=bar_format, **options)


def _locate_backbones(
    backbones: Mapping[str, Backbone], directories: Sequence[str | Path]
) -> dict[str, Backbone]:
    """Verify each local backbone's content, in one of `directories` or at its stored path."""
    models = [backbone.model for backbone in backbones.values()]
    local_models = {model.revision: model for model in models if model.is_local}
    if directories and not local_models:
        raise InputError(
            "This model loads its backbone from the hub, so remove --backbone. To work offline, "
            f"first run: hf download {models[0].name} --revision {models[0].revision}"
        )
    moved_models = (_pin_local_backbone(directory, local_models) for directory in directories)
    located = {model.revision: model for model in moved_models}
    for revision, model in local_models.items():
        if revision not in located:
            located[revision] = _pin_local_backbone(model.name, [revision])
    return {
        key: replace(backbone, model=located.get(backbone.model.revision, backbone.model))
        for key, backbone in backbones.items()
    }


def _pin_local_backbone(path: str | Path, expected_revisions: Collection[str]) -> PinnedModel:
    directory = expand_user_path(str(path)).absolute()
    if (
        not directory.is_dir()
        or (model := pin_model(str(directory))).revision not in expected_revisions
    ):
        raise InputError(
            f"{directory} does not contain the backbone that this model was trained on. "
            "Pass an unmodified copy of that directory as --backbone."
        )
    return model


def list_images(images: AnyImage | Iterable[AnyImage]) -> list[Any]:
    """Return one or several `images` as a list, in which each path is an existing file's `Path`."""
    if isinstance(images, np.ndarray | Tensor):
        is_collection = images.ndim in (1, 4)
    else:
        is_collection = isinstance(images, Iterable) and not isinstance(images, AnyImage)
    items: Any = images if is_collection else [images]
    inputs = [Path(item) if isinstance(item, str) else item for item in items]
    if missing := [str(item) for item in inputs if isinstance(item, Path) and not item.is_file()]:
        raise InputError(f"No such image file: {', '.join(missing)}.")
    return inputs


def check_readable(paths: Iterable[Path]) -> None:
    """Raise one InputError that names every unreadable file."""
    report = ValidationReport()
    for path in paths:
        with report.collect_errors():
            read_image(path, min_side=1)
    report.raise_errors()


def _decode_input(image: object, index: int) -> Path | Image.Image:
    """Convert the input at `index` to a type that the encoder accepts."""
    if isinstance(image, Path):
        return image
    if isinstance(image, bytes | bytearray):
        return decode_image(bytes(image), f"at index {index}")
    if isinstance(image, np.ndarray | Tensor):
        return _convert_array(
            image.numpy(force=True) if isinstance(image, Tensor) else image, index
        )
    if not isinstance(image, Image.Image):
        raise InputError(
            f"The image at index {index} has type {type(image).__name__}. "
            "Pass a path, a file's bytes, an array or a PIL image."
        )
    try:
        image.load()
    except Exception as error:  # Pillow's decoders raise many exception types.
        raise InputError(f"The image at index {index} is corrupt ({error}).") from None
    return image


def _convert_array(pixels: np.ndarray, index: int) -> Image.Image:
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    limit = {"f": 1, "i": 255, "u": 255}.get(pixels.dtype.kind)
    if not (
        has_image_shape and pixels.size and limit and 0 <= pixels.min() <= pixels.max() <= limit
    ):
        raise InputError(
            f"The image at index {index} is an array of {pixels.dtype} with shape {pixels.shape}. "
            "Pass height × width × RGB, as integers from 0 to 255 or floats from 0 to 1."
        )
    levels = (pixels * 255).round() if limit == 1 else pixels
    is_greyscale = pixels.shape[2:] == (1,)
    return Image.fromarray((levels[..., 0] if is_greyscale else levels).astype(np.uint8))
