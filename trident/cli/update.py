"""`trident update`."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trident.cli.evaluate import print_metrics
from trident.cli.predict import add_plugin_argument
from trident.data.catalog import expand_user_path
from trident.families.registry import load_families
from trident.maintenance.update_directory import UpdateDirectories
from trident.results.scores import METRIC_LABELS, format_count, format_percent

if TYPE_CHECKING:
    from trident.maintenance.comparison import ModelComparison

_CATEGORY_TITLES = {
    "all": "Accuracy of predict",
    "unchanged": "  unchanged pairs",
    "now_seen": "  pairs that are now seen",
    "now_unseen": "  pairs that are now unseen",
    "new_word": "  pairs with a new word",
}
_MAX_LISTED_WORDS = 10


def add_update_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sweep",
        type=expand_user_path,
        help="a finished sweep, to continue from its latest update; or one update's directory",
    )
    parser.add_argument(
        "--dataset", help="all old and new rows; default: the earlier dataset, edited in place"
    )
    parser.add_argument(
        "--columns", metavar="IMAGE,ATTRIBUTE,OBJECT", help="default: the earlier column names"
    )
    parser.add_argument(
        "--out", type=expand_user_path, metavar="DIR", help="default: SWEEP/updates/NUMBER"
    )
    add_plugin_argument(parser)


def run_update(args: argparse.Namespace) -> dict[str, Any]:
    directories = UpdateDirectories.from_arguments(args.sweep, args.out)

    from trident.maintenance.update import update_model

    load_families(args.family)
    result = update_model(directories, args.dataset, args.columns)
    model_directory, summary = result.directory / "model", result.summary
    output = {"updated": bool(summary), "model": model_directory.absolute()}
    if not summary:
        print(f"The images and labels are those of {model_directory}, so nothing was retrained.")
        return output
    _print_changes(summary["images"], summary["changes"])
    print(f"\nThe updated model, {summary['family']} on {summary['backbone']}:")
    print_metrics({"val": summary["val"], "test": summary["test"]})
    print()
    if result.comparison:
        _print_comparison(result.comparison)
    if excluded_count := summary["excluded_images"]:
        print(
            f"Not compared: {format_count(excluded_count, 'test image')}. One of the models was "
            "trained or validated on each, or on a near-duplicate or a member of its group."
        )
    for warning in result.warnings:
        print(warning)
    print(f"\nThe updated model is in {model_directory}")
    print(f"The earlier model stays in {directories.earlier / 'model'}")
    return output | summary


def _print_changes(image_count: int, changes: Mapping[str, Any]) -> None:
    titles = {"added": "added", "removed": "removed", "relabelled": "relabelled"}
    titles |= {"moved": "moved to another split"} if changes["moved"] else {}
    counts = (f"{changes[k]:,} {title}" for k, title in titles.items() if changes[k] is not None)
    print(", ".join([format_count(image_count, "image"), *counts]) + ".")
    if unknown := [name for name in titles if changes[name] is None]:
        print(f"The sweep stored too little to count these images: {', '.join(unknown)}.")
    for name in ("new_attributes", "new_objects", "removed_attributes", "removed_objects"):
        if words := changes[name]:
            omitted_count = len(words) - _MAX_LISTED_WORDS
            suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
            title = name.replace("_", " ").capitalize()
            print(f"{title}: {', '.join(words[:_MAX_LISTED_WORDS])}{suffix}")


def _print_comparison(comparison: "ModelComparison") -> None:
    rows = {_CATEGORY_TITLES[name]: change for name, change in comparison.accuracy.items()}
    if len(rows) == 2 and "unchanged" in comparison.accuracy:
        rows.popitem()  # It equals the total.
    if comparison.curve:
        rows[f"Exact {METRIC_LABELS[comparison.metric]}, unchanged pairs"] = comparison.curve
    print("On test images that neither model trained on:")
    print(f"{'':28}{'Images':>7}{'Earlier':>9}{'Updated':>9}  Difference, 95% interval")
    for title, change in rows.items():
        scores = f"{format_percent(change.earlier):>9}{format_percent(change.updated):>9}"
        print(f"{title:28}{change.image_count:7,}{scores}  {change.difference}")
    if "new_word" in comparison.accuracy:
        print("The earlier model cannot predict a new word, so those images count as its errors.")
    difference = comparison.accuracy["all"].difference
    print(difference.format_sentence("The updated model's accuracy", "the earlier one's"))
