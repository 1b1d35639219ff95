"""The commands that review a stored sweep: `status`, `report` and `ui`.

The report's modules are imported on first use, so that `status` is fast.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from trident.errors import InputError, RunError
from trident.records import SWEEP_FILE, read_sweep
from trident.reporting.serialization import read_summary
from trident.reporting.terminal import print_summary
from trident.tracking.background import sync_once
from trident.tracking.location import is_server_uri, resolve_tracking_uri, strip_credentials
from trident.tracking.server import open_listener, serve_ui


def add_status_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a sweep directory")


def run_status(args: argparse.Namespace) -> dict[str, Any]:
    return show_status(args.directory)


def show_status(directory: Path) -> dict[str, Any]:
    """Print the terminal summary, and return the `--json` object."""
    print_summary(directory)
    return read_summary(directory)


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories", type=Path, nargs="+", metavar="DIR", help="one or more sweep directories"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where to write the sweeps' tables side by side"
    )
    _add_tracking_argument(parser)


def run_report(args: argparse.Namespace) -> dict[str, Any]:
    from trident.reporting.report import write_combined_report, write_report

    directory, *others = args.directories
    if args.out:
        if args.tracking_uri:
            raise InputError("--tracking-uri has no effect with --out. Remove one of them.")
        return _print_report_files(write_combined_report(args.directories, args.out))
    if others:
        raise InputError("Pass --out DIR, for the report that compares these sweeps.")
    uri = resolve_tracking_uri(args.tracking_uri, directory)
    result = _print_report_files(write_report(directory))
    if warning := sync_once(directory, uri):
        print(f"warning: {warning}", file=sys.stderr)
    return result | {"mlflow_problem": warning}


def _print_report_files(page: Path) -> dict[str, Any]:
    tables, figures = page.with_name("tables"), page.with_name("figures")
    print(f"Report: {page}\nTables as Markdown, CSV and LaTeX: {tables}")
    print(f"Figures as SVG and PDF: {figures}", flush=True)
    files = {path.name: sorted(path.glob("*")) for path in (tables, figures)}
    return {"report": page, **files, "mlflow_problem": None}


def add_ui_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, nargs="?", metavar="DIR", help="the latest sweep in runs/ if unset"
    )
    parser.add_argument("--port", type=int, metavar="N", help="5000 if it is free, else any")
    _add_tracking_argument(parser)


def run_ui(args: argparse.Namespace) -> dict[str, Any]:
    directory = (args.directory or _find_latest_sweep()).resolve()
    read_sweep(directory)  # reject an invalid directory before opening a port
    uri = resolve_tracking_uri(args.tracking_uri, directory)
    if uri and is_server_uri(uri):
        _update_mlflow(directory, uri)
        return _print_links(directory, uri.rstrip("/"))
    with open_listener(args.port) as listener:
        _update_mlflow(directory, uri)
        serve_ui(directory, uri, listener, partial(_announce_server, directory, args.json))
    raise KeyboardInterrupt  # the server returns only after a signal


def _add_tracking_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tracking-uri", metavar="URI", help="an MLflow server or database; the sweep's if unset"
    )


def _find_latest_sweep() -> Path:
    paths = [*Path().glob(SWEEP_FILE), *Path().glob(f"runs/*/{SWEEP_FILE}")]
    if not paths:
        raise InputError("There is no sweep under runs/. Pass a sweep directory as DIR.")
    return max(paths, key=lambda path: path.stat().st_mtime).parent


def _update_mlflow(directory: Path, uri: str | None) -> None:
    from trident.reporting.report import write_report

    print(f"Syncing {directory} to MLflow", file=sys.stderr)
    write_report(directory)
    if error := sync_once(directory, uri):
        raise RunError(error)


def _print_links(directory: Path, server_url: str) -> dict[str, Any]:
    """Print the URL of each view, and return the URLs by their `--json` key."""
    from trident.tracking.views import read_links

    links, base_url = read_links(directory), strip_credentials(server_url)
    width = max(len(link.title) for link in links)
    for link in links:
        print(f"{link.title:<{width}}  {base_url}/{link.fragment}")
    return {link.name: f"{base_url}/{link.fragment}" for link in links}


def _announce_server(directory: Path, as_json: bool, server_url: str) -> None:
    urls = _print_links(directory, server_url)
    print("Ctrl-C stops the server.", flush=True)
    if as_json:  # printed here, because the command does not return
        print(json.dumps(urls), file=sys.__stdout__, flush=True)
