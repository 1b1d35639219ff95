"""`trident export`."""

import argparse
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trident.cli.predict import add_model_arguments, add_world_argument
from trident.errors import InputError

_REQUIRED_MODULES = ("onnx", "onnxscript", "onnxruntime")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty directory"
    )
    add_world_argument(parser)


def run_export(args: argparse.Namespace) -> dict[str, Any]:
    if not all(map(find_spec, _REQUIRED_MODULES)):
        raise InputError(
            "trident export needs the onnx extra. In the checkout, run: cluster/install.sh onnx"
        )
    from trident.families.registry import load_families
    from trident.inference.metadata import resolve_model_directory
    from trident.inference.onnx.directory import SCRIPT_FILE_NAME, export_onnx

    load_families(args.family)
    files = export_onnx(
        resolve_model_directory(args.model), args.out, args.backbone or (), args.open_world
    )
    byte_count = sum(path.stat().st_size for path in files)
    print(f"Wrote {byte_count / 1e6:,.1f} MB to {args.out}. To use it, on any machine:")
    print("  pip install onnxruntime numpy pillow")
    print(f"  python {shlex.quote(str(args.out / SCRIPT_FILE_NAME))} IMAGE")
    return {"directory": args.out, "files": [path.name for path in files], "bytes": byte_count}
