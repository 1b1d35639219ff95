"""The `trident` command: dispatch, `--json`, signals and exit codes.

The command NAME is `add_NAME_arguments(parser)` and `run_NAME(args)` in its module. The second
prints for people, and returns the object that `--json` prints.
"""

import argparse
import json
import platform
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from io import TextIOWrapper
from typing import Any

from trident import __version__
from trident.errors import InputError, RunError
from trident.interrupts import interrupt_on_signals

# Each command's module and summary. Only the module of the command that runs is imported.
COMMANDS = {
    "sweep": ("sweep", "find the best model, test it and report; run it again to resume or extend"),
    "train": ("train", "train one model, without Ray"),
    "ablate": ("sweep", "ablate a sweep's best configs, or the default ones"),
    "sensitivity": ("sensitivity", "vary one setting at a time around a sweep's best config"),
    "status": ("review", "show a sweep's state and remaining time"),
    "report": ("review", "write a sweep's report, or one table for several sweeps"),
    "ui": ("review", "open MLflow's UI on a sweep"),
    "refit": ("train", "train a sweep's winner on every labelled image"),
    "update": ("update", "retrain a sweep's winner on a changed dataset, and compare the two"),
    "export": ("export", "write a model as an ONNX graph, with a script that runs it"),
    "predict": ("predict", "predict the attribute-object pairs in images"),
    "retrieve": ("predict", "rank a directory's images for a phrase"),
    "evaluate": ("evaluate", "score an exported model on a split"),
    "score": ("evaluate", "compute the metrics of any model's scores"),
    "compare": ("evaluate", "test whether one sweep, model or score file beats another"),
    "data": ("data", "fetch, check or audit a dataset"),
    "prepare": ("sweep", "build a dataset's feature cache"),
}
_WINDOWS_ERROR = "TRIDENT Sweep needs Linux or macOS. On Windows, run it in WSL (`wsl --install`)."


def main(arguments: Sequence[str] | None = None) -> int:
    if platform.system() == "Windows":
        print(f"error: {_WINDOWS_ERROR}", file=sys.stderr)
        return 2
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, TextIOWrapper):  # the terminal's encoding may lack a label, or ±
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with interrupt_on_signals():
            args = _build_parser(arguments).parse_args(arguments)
            with redirect_stdout(sys.stderr if args.json else sys.stdout):
                result = _import_function(args.command, f"run_{args.command}")(args)
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    if args.json:
        print(json.dumps(result, default=str, allow_nan=False))
    return 0


def _build_parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trident", description="Tune and use TRIDENT.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if [name] == list(arguments[:1]):
            command.add_argument("--json", action="store_true", help="print one JSON object")
            _import_function(name, f"add_{name}_arguments")(command)
    return parser


def _import_function(command: str, function_name: str) -> Any:
    return getattr(import_module(f"trident.cli.{COMMANDS[command][0]}"), function_name)
