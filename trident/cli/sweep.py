"""`trident sweep`, `trident ablate` and `trident prepare`."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trident import api
from trident.cli.flags import add_config_flags, add_option_flags, get_explicit_flags
from trident.config.sweep import ClusterOptions, LaunchOptions, Sources, SweepOptions
from trident.errors import InputError
from trident.families.requirements import get_sweep_requirements, prepare_within_disk_space
from trident.files import get_cache_directory
from trident.presets.resolve import resolve_config
from trident.reporting.terminal import print_summary


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, {"sweep": SweepOptions, "sources": Sources})
    _add_launch_arguments(parser, "runs/NAME")


def run_sweep(args: argparse.Namespace) -> dict[str, Any]:
    flags = get_explicit_flags(args)
    return launch_and_print(partial(api.run_sweep, out=args.out, config=args.config, **flags))


def add_ablate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", nargs="?", type=Path, metavar="DIR", help="a sweep, to ablate its best configs"
    )
    add_config_flags(parser, {"launch": LaunchOptions, "sources": Sources})
    _add_launch_arguments(parser, "runs/NAME-ablation")


def run_ablate(args: argparse.Namespace) -> dict[str, Any]:
    flags = get_explicit_flags(args)
    flags |= {name: path for name in ("config", "out") if (path := getattr(args, name))}
    if "word_vectors" in flags:  # for this command it names a variant
        flags["ablation_vectors"] = flags.pop("word_vectors")
    if args.directory:
        return launch_and_print(partial(api.ablate_sweep, args.directory, **flags))
    if not flags.keys() & {"dataset", "config", "out"}:
        raise InputError("Pass a sweep's directory, or --dataset to ablate the default configs.")
    return launch_and_print(partial(api.run_ablation, **flags))


def add_prepare_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, {"sources": Sources})


def run_prepare(args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from trident.features.pipeline import prepare_dataset

    has_gpu = torch.cuda.is_available()
    config = resolve_config(get_explicit_flags(args), args.config, has_gpu=has_gpu)
    prepared, _, note = prepare_within_disk_space(
        config, lambda config: prepare_dataset(config, partial(get_sweep_requirements, config))
    )
    if note:
        print(f"note: {note}", file=sys.stderr)
    splits = prepared.dataset.splits.values()
    image_count, word_count = (
        sum(len(split.images) for split in splits),
        len(prepared.vocabulary.words),
    )
    paths = {
        path
        for backbone, requirements in prepared.requirements.items()
        for split in splits
        for location in prepared.get_split_features(
            split, backbone, requirements.image_features
        ).features.values()
        for path in location.files
    }
    byte_count = sum(path.stat().st_size for path in paths)
    print(
        f"{prepared.dataset.name} is ready: {image_count:,} images through "
        f"{' and '.join(prepared.backbones)}, and {word_count:,} words; "
        f"{byte_count / 1e6:,.0f} MB in {get_cache_directory()}"
    )
    if prepared.auxiliary.note:
        print(prepared.auxiliary.note)
    return {
        "images": image_count,
        "words": word_count,
        "bytes": byte_count,
        "cache": get_cache_directory(),
        "provenance": prepared.provenance,
    }


def _add_launch_arguments(parser: argparse.ArgumentParser, default_directory: str) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"{default_directory} if unset")
    add_option_flags(parser, "cluster", ClusterOptions)


def launch_and_print(launch: Callable[[], api.SweepResult]) -> dict[str, Any]:
    try:
        result = launch()
    except KeyboardInterrupt:
        print("Run the same command again to resume.")
        raise
    is_inside = result.directory.is_relative_to(Path.cwd())
    print_summary(result.directory.relative_to(Path.cwd()) if is_inside else result.directory)
    return result.to_dict()
