"""`trident evaluate`, `trident score` and `trident compare`."""

import argparse
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trident.cli.predict import add_model_arguments, add_plugin_argument
from trident.config.run import RunConfig
from trident.config.sweep import Sources
from trident.data.catalog import expand_user_path
from trident.errors import InputError
from trident.families.registry import load_families
from trident.records import Metrics
from trident.results.scores import METRIC_LABELS, format_percent, has_inexact_auc

_COLUMN_TITLES = {
    "auc": "AUC",
    "exact_auc": "Exact AUC",
    "best_hm": "HM",
    "best_seen": "Seen",
    "best_unseen": "Unseen",
    "accuracy": "Accuracy",
    "seen_accuracy": "Seen",
    "unseen_accuracy": "Unseen",
    "attr_accuracy": "Attribute",
    "obj_accuracy": "Object",
}
_CHANGED_DATA_ADVICE = (
    "The models were trained on different data. If it is one dataset before and after a change, "
    "`trident update SWEEP` retrains the winner and compares it with the earlier model."
)


def print_metrics(rows: Mapping[str, Metrics]) -> None:
    """Print a table of percentages, with one line for each label in `rows`."""
    names = [name for name in _COLUMN_TITLES if any(name in metrics for metrics in rows.values())]
    if not any(map(has_inexact_auc, rows.values())):
        names = [name for name in names if name != "exact_auc"]
    width = max(map(len, rows))
    print(" " * width, *(f"{_COLUMN_TITLES[name]:>9}" for name in names))
    for label, metrics in rows.items():
        cells = (format_percent(metrics[name]) if name in metrics else "" for name in names)
        print(label.ljust(width), *(f"{cell:>9}" for cell in cells))


def _add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", help="default: the one that the model was trained on")
    parser.add_argument("--columns", metavar="TEXT", help=Sources.get_specs()["columns"].help)
    parser.add_argument("--top-k", type=int, metavar="K", help="default: as the model was tuned")
    parser.add_argument(
        "--open-world",
        action=argparse.BooleanOptionalAction,
        help="rank every attribute with every object (default: as the model was tuned)",
    )


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    _add_scoring_arguments(parser)
    parser.add_argument("--split", choices=("val", "test"), default="test", help="default: test")
    parser.add_argument(
        "--save-scores",
        type=expand_user_path,
        metavar="FILE",
        help="write the scores for `trident score`",
    )


def run_evaluate(args: argparse.Namespace) -> Metrics:
    from trident.device import disable_malloc_trim
    from trident.inference.loading import LoadedModel
    from trident.inference.metadata import resolve_model_directory
    from trident.inference.scoring import evaluate_on_dataset

    load_families(args.family)
    disable_malloc_trim()  # Otherwise each large chunk of scores causes fresh page faults.
    report = evaluate_on_dataset(
        LoadedModel(resolve_model_directory(args.model), args.backbone or ()),
        args.dataset,
        args.split,
        top_k=args.top_k,
        open_world=args.open_world,
        scores_path=args.save_scores,
        columns=args.columns,
    )
    count = f"{report.image_count:,}"
    images = f"{count} {report.split_name}" if report.split_name else f"all {count}"
    print(f"Scored {images} images, top-{report.settings.top_k}.")
    if report.curve_metrics:
        world = "open" if report.settings.open_world else "closed"
        print_metrics({f"{world}-world curve": report.curve_metrics})
    else:
        print("AUC and HM are omitted: they need images of both seen and unseen pairs.")
    flag = {None: "", True: " --open-world", False: " --no-open-world"}[args.open_world]
    print_metrics({f"trident predict{flag}": report.prediction_metrics})
    return report.metrics


def add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="safetensors: scores, pairs, seen, candidate, truth"
    )
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="default: 1")
    parser.add_argument("--open-world", action="store_true", help="rank all of the file's pairs")


def run_score(args: argparse.Namespace) -> Metrics:
    if not 1 <= args.top_k <= 100:
        raise InputError(f"--top-k must be from 1 to 100, not {args.top_k}.")

    from trident.evaluation.score_file import evaluate_score_file

    metrics = evaluate_score_file(args.file, args.top_k, args.open_world).metrics
    print_metrics({f"top-{args.top_k}": metrics})
    return metrics


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", type=expand_user_path, metavar="A", help="a sweep, a model or a score file"
    )
    parser.add_argument(
        "b", type=expand_user_path, metavar="B", help="another; the difference is A − B"
    )
    parser.add_argument("--objective", choices=("auc", "hm"), help="default: as A was tuned")
    add_plugin_argument(parser)
    _add_scoring_arguments(parser)


def run_compare(args: argparse.Namespace) -> dict[str, Any]:
    from trident.evaluation.significance import compare_outcomes
    from trident.inference.scoring import (
        load_test_outcomes,
        override_settings,
        read_scoring_settings,
    )

    load_families(args.family)
    paths = args.a, args.b
    first_settings, second_settings = map(read_scoring_settings, paths)
    settings = override_settings(
        first_settings or second_settings or RunConfig(),
        objective=args.objective,
        top_k=args.top_k,
        open_world=args.open_world,
    )
    try:
        sides = [load_test_outcomes(path, settings, args.dataset, args.columns) for path in paths]
        result = compare_outcomes(sides[0], sides[1], settings.metric)
    except InputError as error:
        if _have_different_data(paths):
            raise InputError(f"{error}\n{_CHANGED_DATA_ADVICE}") from None
        raise

    label, image_count = METRIC_LABELS[settings.metric], len(sides[0][0].bias)
    print(f"Exact {label} on {image_count:,} test images, top-{settings.top_k}:")
    scores = result.ours, result.theirs
    for name, path, runs, score in zip("AB", paths, sides, scores, strict=True):
        seeds = f", the mean of {len(runs)} seeds" if len(runs) > 1 else ""
        print(f"  {name}  {format_percent(score):>5}  {path}{seeds}")
    print(result.difference.format_sentence("A", "B"))
    if result.moved:
        print(f"The pairs whose accuracy differs most:\n{'A':>7}{'B':>7}{'Images':>8}  Pair")
    for change in result.moved:
        cells = (
            f"{format_percent(change.ours):>7}{format_percent(change.theirs):>7}{change.images:>8,}"
        )
        print(f"{cells}  {change.pair}{'' if change.seen else ' (unseen)'}")
    return result.to_dict() | {"images": image_count}


def _have_different_data(paths: Iterable[Path]) -> bool:
    from trident.inference.metadata import read_metadata, resolve_model_directory

    fingerprints = set()
    for path in paths:
        with suppress(InputError):  # A score file has no model.
            metadata = read_metadata(resolve_model_directory(path), verify_files=False)
            fingerprints.add(metadata.provenance["data"])
    return len(fingerprints) > 1
