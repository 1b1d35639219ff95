"""`trident train` and `trident refit`."""

import argparse
from typing import Any

from trident.cli.evaluate import print_metrics
from trident.cli.flags import add_config_flags, get_explicit_flags
from trident.cli.predict import add_plugin_argument
from trident.config.sweep import Sources, TrainOptions
from trident.data.catalog import expand_user_path
from trident.families.registry import load_families
from trident.inference.update_file import has_update
from trident.presets.resolve import resolve_config
from trident.records import read_sweep
from trident.results.scores import format_percent


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser, {"sources": Sources, "train": TrainOptions})
    parser.add_argument(
        "--out",
        type=expand_user_path,
        metavar="DIR",
        help="default: runs/NAME-train-ID, by its settings",
    )


def run_train(args: argparse.Namespace) -> dict[str, Any]:
    config = resolve_config(get_explicit_flags(args), args.config, command="train")

    from trident.inference.training import train_model

    result = train_model(config, args.out)
    summary = result.summary
    epoch = f", epoch {summary['best_epoch']}" if result.has_epochs else ""
    print(f"{summary['family']} on {summary['backbone']}")
    print_metrics({f"val{epoch}": summary["val"], "test": summary["test"]})
    print(f"Expected calibration error on test: {format_percent(summary['calibration']['error'])}%")
    for warning in result.warnings:
        print(warning)
    print(f"The model is in {result.model_directory}")
    return summary | {"model": result.model_directory.absolute()}


def add_refit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", type=expand_user_path, help="a finished sweep, or an update")
    parser.add_argument("--out", type=expand_user_path, metavar="DIR", help="default: SWEEP/refit")
    add_plugin_argument(parser)


def run_refit(args: argparse.Namespace) -> dict[str, Any]:
    sweep_directory, output_directory = args.sweep, args.out or args.sweep / "refit"
    if not has_update(sweep_directory):
        read_sweep(sweep_directory)  # Reject a wrong directory before the slow imports.

    from trident.inference.refit import refit_model
    from trident.sweep.manifest import read_manifest

    load_families(args.family)
    manifest = read_manifest(sweep_directory)
    metadata = refit_model(sweep_directory, output_directory, manifest.config, manifest.auxiliary)
    image_count, pair_count = len(metadata.training_images.split()), len(metadata.seen_pairs)
    test_metrics = metadata.refit and metadata.refit.test
    print(f"Trained on all {image_count:,} labelled images, of {pair_count:,} pairs.")
    print("A refit has no test split. These metrics are those of the model before it:")
    print_metrics({"val": metadata.val} | ({"test": test_metrics} if test_metrics else {}))
    print(f"The model is in {output_directory}")
    return {
        "model": output_directory.absolute(),
        "images": image_count,
        "pairs": pair_count,
        "sweep": {"folder": sweep_directory.absolute(), "val": metadata.val, "test": test_metrics},
    }
