"""`trident data check`, `trident data fetch` and `trident data audit`."""

import argparse
from pathlib import Path
from typing import Any

from trident.config.sweep import Sources
from trident.data.catalog import BENCHMARKS, expand_user_path, list_output_directory_names
from trident.data.dataset import Dataset
from trident.data.diagnostics import format_examples
from trident.data.labels import format_pair
from trident.errors import InputError
from trident.results.scores import format_count

_PRINTED_SUSPECT_COUNT = 5


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    check = actions.add_parser("check", help="validate a dataset, and count its images and pairs")
    audit = actions.add_parser("audit", help="rank the labels that are most likely to be wrong")
    for action in (check, audit):
        action.add_argument(
            "dataset", help=f"demo, {', '.join(BENCHMARKS)}, a directory or a table"
        )
        action.add_argument(
            "--columns", metavar="IMAGE,ATTRIBUTE,OBJECT", help="the names of these three columns"
        )
    _add_audit_arguments(audit)
    check.add_argument(
        "--save-split",
        type=expand_user_path,
        metavar="FILE",
        help="write the split as a new CSV file with the columns image, attribute, object and set",
    )
    fetch = actions.add_parser("fetch", help="download a benchmark, or register a local copy")
    fetch.add_argument("dataset", type=str.lower, choices=["demo", *BENCHMARKS])
    fetch.add_argument(
        "--from",
        dest="origins",
        action="append",
        metavar="SOURCE",
        help="an archive, a mirror's URL, or a directory to use in place; may be repeated",
    )
    fetch.set_defaults(columns=None, save_split=None)
    for action in (check, fetch, audit):
        action.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
        )


def _add_audit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=expand_user_path, metavar="DIR", help="default: runs/NAME-audit"
    )
    parser.add_argument(
        "--thumbnails", type=int, default=300, metavar="N", help="the most on the page [300]"
    )
    specs = Sources.get_specs()
    parser.add_argument(
        "--backbone", help=f"a model hub name or a directory [{specs['backbone'].default[0]}]"
    )
    parser.add_argument("--image-size", metavar="N", help=specs["image_size"].help)
    parser.add_argument("--resize", choices=specs["resize"].choices, help=specs["resize"].help)
    parser.add_argument(
        "--allow-slow", action="store_true", default=None, help=specs["allow_slow"].help
    )


def run_data(args: argparse.Namespace) -> dict[str, Any]:
    return _run_audit(args) if args.action == "audit" else _run_check(args)


def _run_audit(args: argparse.Namespace) -> dict[str, Any]:
    from trident.data.load import locate_dataset
    from trident.families.registry import BASELINE_FAMILY
    from trident.presets.resolve import resolve_config

    if args.thumbnails < 1:
        raise InputError(f"--thumbnails must be at least 1, not {args.thumbnails}.")
    names = "dataset", "columns", "backbone", "image_size", "resize", "allow_slow"
    flags = {name: value for name in names if (value := getattr(args, name)) is not None}
    config = resolve_config(flags | {"family": [BASELINE_FAMILY]}, command="train")
    source = locate_dataset(config.dataset)
    directory = args.out or Path("runs", f"{list_output_directory_names(config.dataset)[0]}-audit")

    from trident.maintenance.audit import audit_dataset
    from trident.maintenance.audit_report import TABLE_FILE, check_output_directory, write_audit
    from trident.reporting.report import REPORT_FILE

    check_output_directory(directory)
    audit = audit_dataset(config)
    write_audit(directory, audit, source, args.thumbnails)
    suspects = format_count(audit.suspect_count, "suspect")
    print(f"{suspects} among {format_count(len(audit.labels), 'label')}.")
    for row in [row for row in audit.labels if row.is_suspect][:_PRINTED_SUSPECT_COUNT]:
        print(f"  {row.image}: {format_pair(row.label)} may be {format_pair(row.suggestion)}")
    if words := [*map(repr, audit.single_group_words)]:
        print(f"Words that only one image or group has: {len(words):,} ({format_examples(words)}).")
    print(f"Review them in {directory / REPORT_FILE}")
    print(f"Every row is ranked in {directory / TABLE_FILE}")
    return {
        "rows": len(audit.labels),
        "suspects": audit.suspect_count,
        "single_group_words": audit.single_group_words,
        "backbone": audit.backbone,
        "csv": (directory / TABLE_FILE).absolute(),
        "page": (directory / REPORT_FILE).absolute(),
    }


def _run_check(args: argparse.Namespace) -> dict[str, Any]:
    from trident.data.fetch import fetch_benchmark
    from trident.data.load import load_dataset, locate_dataset
    from trident.data.splits.storage import write_split_table

    if args.action == "fetch" and args.origins:
        if args.dataset not in BENCHMARKS:
            raise InputError("The demo dataset is generated locally, not downloaded. Omit --from.")
        fetch_benchmark(args.dataset, args.origins)
    dataset, path = load_dataset(args.dataset, args.columns), locate_dataset(args.dataset)
    if args.save_split:
        write_split_table(dataset, args.save_split)
    _print_summary(dataset, path)
    if args.save_split:
        _print_split_table_limits(dataset, args.save_split)
    return {
        "attributes": len(dataset.attributes),
        "objects": len(dataset.objects),
        **dataset.count_by_split(),
        "auxiliary_pairs": len(dataset.auxiliary),
        "leaks": dataset.leak_count,
        "benchmark": dataset.benchmark,
        "path": path,
        "notes": dataset.warnings,
    }


def _print_summary(dataset: Dataset, path: Path) -> None:
    print(f"{dataset.name}, in {path}")
    print(f"{len(dataset.attributes):,} attributes, {len(dataset.objects):,} objects")
    print(f"{'':6}{'images':>10}{'seen pairs':>14}{'unseen pairs':>14}")
    for name, row in dataset.count_by_split().items():
        print(f"{name:6}{row['images']:10,}{row['seen_pairs']:14,}{row['unseen_pairs']:14,}")
    print(f"Seen pairs with auxiliary attributes: {len(dataset.auxiliary):,}")
    print(
        "Validation and test images with a near-duplicate or a member of their group in another "
        f"split: {dataset.leak_count:,}"
    )
    if dataset.benchmark:
        benchmark = BENCHMARKS[dataset.benchmark]
        compared = "counts" if benchmark.counts else "numbers of attributes and objects"
        print(f"The {compared} are those published for {benchmark.title}.")


def _print_split_table_limits(dataset: Dataset, table_path: Path) -> None:
    print(f"The split is in {table_path}.")
    splits = dataset.splits.values()
    if empty_pair_count := sum(len(set(split.pairs) - set(split.labels)) for split in splits):
        print(f"The table omits {empty_pair_count:,} listed pairs that have no image.")
    if dataset.auxiliary:
        print("The table omits auxiliary attributes. They are read from aux_label.jsonl beside it.")
