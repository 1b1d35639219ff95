"""Flags that are derived from the option dataclasses."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trident.config.options import Options, format_flag
from trident.config.run import RunConfig
from trident.data.catalog import NAMED_DATASETS
from trident.families.registry import get_builtin_families

_METAVARS = {int: "N", float: "X", str: "TEXT"}
_NON_OPTION_ARGUMENTS = ("command", "json", "config", "out", "directory")


def add_config_flags(parser: argparse.ArgumentParser, groups: dict[str, type[Options]]) -> None:
    """Add the flags of a command that trains. `groups` has its own options, by section title."""
    families = get_builtin_families()
    parser.epilog = "A dataset's preset may change the defaults in brackets: see docs/method.md."
    parser.add_argument(
        "--dataset",
        default=argparse.SUPPRESS,
        help=f"{', '.join(NAMED_DATASETS)}, a directory or a table",
    )
    parser.add_argument("--config", type=Path, metavar="YAML", help="a file of these options")
    add_list_flag(
        parser,
        "--family",
        "FAMILY",
        f"the methods to train: {', '.join(families)}, a plugin's .py file or installed name",
    )
    add_list_flag(
        parser,
        "--set",
        "FAMILY.SETTING=VALUE",
        "any family's setting; the flags below are short forms for the built-in families",
    )
    sections = groups | {"all families": RunConfig}
    sections |= {name: family.config_class for name, family in families.items()}
    added: set[str] = set()
    for title, options_class in sections.items():
        add_option_flags(parser, title, options_class, skipped=added)
        added |= options_class.get_specs().keys()


def add_list_flag(parser: argparse.ArgumentParser, flag: str, metavar: str, help_text: str) -> None:
    """The flag takes several values and may be repeated. If omitted, it is absent."""
    parser.add_argument(
        flag, nargs="+", action="extend", default=argparse.SUPPRESS, metavar=metavar, help=help_text
    )


def add_option_flags(
    parser: argparse.ArgumentParser,
    title: str,
    options_class: type[Options],
    skipped: Collection[str] = (),
) -> None:
    """An omitted flag is absent from the parsed arguments, so that a preset can set it."""
    section = parser.add_argument_group(title)
    for name, spec in options_class.get_specs().items():
        if name in skipped:
            continue
        flag, help_text = format_flag(name), spec.help.replace("%", "%%")
        if spec.value_type is bool:
            action = "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction
            section.add_argument(flag, action=action, default=argparse.SUPPRESS, help=help_text)
            continue
        default = " ".join(map(str, spec.default)) if spec.is_multiple else spec.default
        section.add_argument(
            flag,
            metavar="|".join(spec.choices) or _METAVARS[spec.value_type],
            nargs="+" if spec.is_multiple else None,
            default=argparse.SUPPRESS,
            help=help_text + ("" if default is None else f" [{default}]"),
        )


def get_explicit_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name not in _NON_OPTION_ARGUMENTS}
