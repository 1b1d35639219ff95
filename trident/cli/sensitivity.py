"""`trident sensitivity`."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from trident import api
from trident.cli.flags import add_list_flag, add_option_flags, get_explicit_flags
from trident.cli.sweep import launch_and_print
from trident.config.sweep import ClusterOptions, ExecutionOptions


def add_sensitivity_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a finished sweep")
    add_list_flag(
        parser,
        "--setting",
        "NAME",
        "a setting to vary, as NAME, FAMILY.NAME or NAME=VALUE,VALUE; for TRIDENT, the "
        "smoothing factor, q, p and the three loss weights if unset",
    )
    parser.add_argument(
        "--seeds",
        metavar="N",
        help="seeds for each value; the last analysis's count, or 3, if unset",
    )
    add_list_flag(
        parser, "--family", "FAMILY", "the sweep's families, if a plugin's file has moved"
    )
    add_option_flags(parser, "launch", ExecutionOptions)
    add_option_flags(parser, "cluster", ClusterOptions)


def run_sensitivity(args: argparse.Namespace) -> dict[str, Any]:
    return launch_and_print(
        partial(api.run_sensitivity, args.directory, **get_explicit_flags(args))
    )
