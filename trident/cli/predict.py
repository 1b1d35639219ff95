"""`trident predict` and `trident retrieve`."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trident.errors import InputError


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="the directory of an exported model or its sweep")
    parser.add_argument(
        "--backbone",
        type=Path,
        action="append",
        metavar="DIR",
        help="the new directory of a local backbone that has moved; repeat it for an ensemble",
    )
    add_plugin_argument(parser)


def add_plugin_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--family",
        action="append",
        default=[],
        metavar="FILE",
        help="the .py file of a plugin that the model uses, to execute; repeat it for several",
    )


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "images", type=Path, nargs="+", metavar="image", help="files or directories"
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--top-k", type=int, metavar="K", help="pairs to show [5]")
    output.add_argument(
        "--csv",
        type=Path,
        metavar="FILE",
        help="write one row for each image: its attribute, its object and their probabilities",
    )
    parser.add_argument(
        "--precision",
        type=float,
        metavar="P",
        help="with --csv, leave uncertain words empty, so that at least this fraction of the "
        "others is correct, such as 0.95",
    )
    add_world_argument(parser)


def add_world_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--open-world",
        action=argparse.BooleanOptionalAction,
        help="by default all pairs are ranked, with a penalty on those that the dataset does not "
        "list; --open-world removes the penalty, and --no-open-world ranks only listed pairs",
    )


def run_predict(args: argparse.Namespace) -> dict[str, Any]:
    if args.precision is not None and not args.csv:
        raise InputError("--precision applies to the rows of --csv. Pass --csv FILE too.")
    from trident.inference.prediction import DEFAULT_TOP_K, expand_directories, report_predictions
    from trident.inference.recognizer import Recognizer

    recognizer = Recognizer(args.model, args.backbone, args.family)
    if args.csv:
        summary = recognizer.write_tags(args.images, args.csv, args.precision, args.open_world)
        _print_tag_summary(summary)
        return summary
    images, skipped = expand_directories(args.images)
    top_k = DEFAULT_TOP_K if args.top_k is None else args.top_k
    return report_predictions(images, recognizer.predict(images, top_k, args.open_world), skipped)


def _print_tag_summary(summary: dict[str, Any]) -> None:
    print(f"Rows in {summary['csv']}: {summary['images']:,}")
    for word_type, result in summary["words"].items():
        coverage = f"{result['tagged']:,} ({result['tagged'] / summary['images']:.0%})"
        threshold = result["threshold"]
        condition = "" if threshold is None else f", at a probability of {threshold:.4f} or more"
        print(f"  with an {word_type}: {coverage}{condition}")
    if summary["unfamiliar"]:
        outcome = "so their words are " + ("empty" if summary["precision"] else "unreliable")
        print(f"  unlike the training images, {outcome}: {summary['unfamiliar']:,}")
    if summary["skipped"]:
        print(f"Unreadable files, which have no row: {len(summary['skipped']):,}")


def add_retrieve_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "phrase", help='"red shoe", "red", or any text if the backbone has a text tower'
    )
    parser.add_argument("directory", type=Path, help="searched recursively")
    parser.add_argument("--top-k", type=int, default=10, metavar="K", help="images to show [10]")


def run_retrieve(args: argparse.Namespace) -> dict[str, Any]:
    from trident.inference.recognizer import Recognizer

    recognizer = Recognizer(args.model, args.backbone, args.family)
    matches = recognizer.retrieve(args.phrase, args.directory, args.top_k)
    for match in matches:
        note = "  (unlike the training images)" if match.familiar is False else ""
        print(f"{match.score:6.3f}  {match.image}{note}")
    return {"phrase": args.phrase, "matches": [asdict(match) for match in matches]}
