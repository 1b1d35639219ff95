"""Resource checks that run before a long download or extraction starts.

Each `check_*` function that returns a list returns one error message per problem.
"""

import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from trident.backbones.backbone import Backbone
from trident.backbones.language_model import fits_in_gpu_memory
from trident.config.sweep import Sources
from trident.data.catalog import BENCHMARKS
from trident.data.dataset import Dataset
from trident.device import check_gpus, get_default_device
from trident.errors import DiskSpaceError, InputError
from trident.features.auxiliary import check_auxiliary_source
from trident.features.cache import RestoreFile
from trident.features.embeddings import WordSource
from trident.features.requirements import FeatureRequirements
from trident.features.store import Segment
from trident.files import find_existing_ancestor, get_cache_directory

MAX_CPU_HOURS = 12
_NO_DISK_SPACE = "Not enough disk space"
_FLOPS_PER_CORE = 50e9  # a recent core, on large float32 matrix products


@dataclass(frozen=True)
class ExtractionPlan:
    """The inputs to build. The mappings are keyed by backbone name."""

    sources: Sources
    backbones: Mapping[str, Backbone]
    requirements: Mapping[str, FeatureRequirements]
    word_source: WordSource | None
    runs_locally: bool  # False if the models run on cluster nodes
    cpu_requested: bool  # whether trials are configured to use no GPU
    trial_epochs: int  # the maximum of any searched family; 0 if there is none

    def get_feature_sizes(self, backbone_name: str) -> list[int]:
        """Return the size in bytes of each required feature, for one image."""
        spec = self.backbones[backbone_name].spec
        names = self.requirements[backbone_name].image_features
        return [2 * math.prod(spec.get_feature_shape(name)) for name in names]

    def get_max_feature_size(self, backbone_name: str) -> int:
        return max(self.get_feature_sizes(backbone_name), default=0)


def raise_problems(problems: list[str]) -> None:
    """Raise one InputError that lists all `problems`, if there are any."""
    if problems:
        lacks_disk_space = any(problem.startswith(_NO_DISK_SPACE) for problem in problems)
        raise (DiskSpaceError if lacks_disk_space else InputError)("\n\n".join(problems))


def check_before_download(
    plan: ExtractionPlan, benchmark_name: str, download_bytes: int, restore_file: RestoreFile
) -> None:
    """Check a benchmark that is not downloaded yet, using its published image counts."""
    problems = []
    if any(requirements.auxiliary_attributes for requirements in plan.requirements.values()):
        problems += check_auxiliary_source(plan.sources, benchmark_name, restore_file)
    counts = {split: count for split, (*_, count) in BENCHMARKS[benchmark_name].counts.items()}
    image_count = sum(counts.values())
    feature_bytes = image_count * sum(sum(plan.get_feature_sizes(name)) for name in plan.backbones)
    # The archive and its extracted images each take about `download_bytes`.
    required_bytes = {get_cache_directory(): 2 * download_bytes + feature_bytes}
    image_counts = dict.fromkeys(plan.backbones, image_count)
    raise_problems(problems + _check_resources(plan, required_bytes, image_counts, counts["train"]))
    _warn_if_features_exceed_memory(plan, counts["train"] + counts["val"])


def check_before_extraction(
    plan: ExtractionPlan, dataset: Dataset, missing_segments: Mapping[str, Sequence[Segment]]
) -> None:
    """Check that `missing_segments`, keyed by backbone name, can be built."""
    train_image_count = len(dataset.train.images)
    if any(missing_segments.values()):
        required_bytes = {
            file.path: file.get_required_bytes()
            for segments in missing_segments.values()
            for segment in segments
            for file in segment.files.values()
        }
        image_counts = {
            name: sum(len(segment.images) for segment in segments)
            for name, segments in missing_segments.items()
            if segments
        }
        raise_problems(_check_resources(plan, required_bytes, image_counts, train_image_count))
    _warn_if_features_exceed_memory(plan, train_image_count + len(dataset.val.images))


def _check_resources(
    plan: ExtractionPlan,
    required_bytes: Mapping[Path, int],
    image_counts: Mapping[str, int],
    train_image_count: int,
) -> list[str]:
    if not plan.runs_locally:
        return check_disk_space(required_bytes)
    word_model_files = plan.word_source.get_pending_downloads() if plan.word_source else {}
    downloads, flops = dict(word_model_files), 0.0
    for name, image_count in image_counts.items():
        backbone = plan.backbones[name]
        downloads |= backbone.model.get_pending_downloads(backbone.tower)
        token_count = plan.get_max_feature_size(name) // (2 * backbone.width)
        example_count = train_image_count * plan.trial_epochs
        flops += estimate_flops(backbone, image_count, example_count, token_count)
    uses_cpu = plan.cpu_requested and get_default_device().type == "cpu"
    gpu_problems = [] if uses_cpu else check_gpus()
    return [
        *check_disk_space({**required_bytes, **downloads}),
        *_check_word_model_memory(sum(word_model_files.values())),
        *(gpu_problems or ([] if plan.sources.allow_slow else check_cpu_time(flops))),
    ]


def estimate_flops(
    backbone: Backbone, image_count: int, example_count: int, token_count: int
) -> float:
    """Estimate the cost of extracting `image_count` images and of one training run.

    The run is assumed to apply a small MLP, or the connector, to `token_count` tokens of each of
    `example_count` examples.
    """
    patch_count, dim = backbone.spec.grid_size**2, backbone.width
    extraction_flops = backbone.layers * (24 * patch_count * dim**2 + 4 * patch_count**2 * dim)
    training_flops = 6 * token_count * dim * (3 * backbone.connector_width or 2 * dim)
    return image_count * extraction_flops + example_count * training_flops


def check_cpu_time(flops: float) -> list[str]:
    if get_default_device().type != "cpu":
        return []
    core_count = torch.get_num_threads()
    hours = flops / (core_count * _FLOPS_PER_CORE * 3600)
    if hours <= MAX_CPU_HOURS:
        return []
    return [
        f"There is no GPU, and on {core_count} CPU cores feature extraction and one training run "
        f"would take roughly {hours:,.0f} hours. Use a machine with a CUDA GPU, or a smaller "
        "--backbone and --image-size (facebook/dinov2-small at 112), or pass --allow-slow."
    ]


def check_disk_space(required_bytes: Mapping[Path, int]) -> list[str]:
    """Check the bytes to be written at each path. Paths on one file system are summed."""
    totals_by_device: dict[int, tuple[Path, int]] = {}
    for path, byte_count in required_bytes.items():
        ancestor = find_existing_ancestor(path)
        device_id = ancestor.stat().st_dev
        first_path, total = totals_by_device.get(device_id, (ancestor, 0))
        totals_by_device[device_id] = first_path, total + byte_count
    return [
        f"{_NO_DISK_SPACE}: this needs {_format_bytes(total)} more on the disk of {path}, "
        f"which has {_format_bytes(free_bytes)} free. Free some space, move the cache with "
        "TRIDENT_HOME and the models with HF_HOME, or choose a smaller --image-size."
        for path, total in totals_by_device.values()
        if total > (free_bytes := shutil.disk_usage(path).free)
    ]


def _check_word_model_memory(weight_bytes: int) -> list[str]:
    memory_bytes = _get_memory_bytes()
    if weight_bytes < memory_bytes or fits_in_gpu_memory(weight_bytes):
        return []
    return [
        f"The word model takes {_format_bytes(weight_bytes)}, which fits neither on a GPU nor in "
        f"{_format_bytes(memory_bytes)} of RAM. Choose a smaller --word-model, or --word-vectors."
    ]


def _warn_if_features_exceed_memory(plan: ExtractionPlan, image_count: int) -> None:
    feature_bytes = image_count * max(map(plan.get_max_feature_size, plan.backbones))
    memory_bytes = _get_memory_bytes()
    if plan.runs_locally and feature_bytes > memory_bytes and not fits_in_gpu_memory(feature_bytes):
        print(
            f"note: a run reads {_format_bytes(feature_bytes)} of features, more than this "
            f"machine's {_format_bytes(memory_bytes)} of RAM, so each epoch reads them from disk, "
            "up to three times. More RAM, or a smaller --patch-grid, would be much faster.",
            file=sys.stderr,
        )


def _get_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
