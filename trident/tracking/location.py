"""Where a sweep is tracked: the store's URI, and the sweep's ids in it. MLflow is not imported."""

import os
import re
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trident.errors import InputError
from trident.files import read_versioned_json, write_versioned_json
from trident.records import has_sweep, read_sweep

FORMAT = 2
LOCATION_FILE, DATABASE_FILE, ARTIFACT_DIRECTORY = "mlflow.json", "mlflow.db", "mlartifacts"
MODEL_NAME = "model"

SQLITE_PREFIX = "sqlite:///"
# Relative to the sweep directory, whose name may contain characters that are special in a URI.
EMBEDDED_URI = SQLITE_PREFIX + DATABASE_FILE

_URI_VARIABLE = "MLFLOW_TRACKING_URI"
_SERVER_SCHEMES = ("http", "https")
_DATABASE_SCHEMES = ("postgresql", "mysql", "mssql", "sqlite")
_URI_HINT = "Pass a URI such as http://HOST:5000, postgresql://HOST/NAME or sqlite:///FILE.db"
_DIRECTORY_ERROR = "names a directory, which MLflow no longer supports as a store"
_LOCATION_HEADER = b'{\n "format": 0,\n "experiment_id"'  # with each digit replaced by 0


@dataclass(frozen=True)
class Location:
    experiment_id: str
    run_id: str  # of the parent run
    model_uri: str  # of the logged winner; `format_latest_model_uri` until there is one
    tracking_uri: str | None = None  # without credentials; None for mlflow.db in the directory


def format_latest_model_uri(run_id: str) -> str:
    """Return the URI that MLflow resolves to the model last logged for `run_id`."""
    return f"runs:/{run_id}/{MODEL_NAME}"


def write_location(directory: Path, location: Location) -> None:
    path = directory / LOCATION_FILE
    header = path.read_bytes()[: len(_LOCATION_HEADER)] if path.exists() else b""
    if not _LOCATION_HEADER.startswith(re.sub(rb"\d", b"0", header)):  # accepts a truncated file
        raise InputError(f"{path} was not written by TRIDENT Sweep. Move or rename it.")
    write_versioned_json(path, asdict(location), FORMAT)


def read_location(directory: Path) -> Location | None:
    if not (path := directory / LOCATION_FILE).is_file():
        return None
    return Location(**read_versioned_json(path, FORMAT, {1: _migrate_location_v1}))


def _migrate_location_v1(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"model_uri": format_latest_model_uri(stored["run_id"])}


def resolve_tracking_uri(explicit_uri: str | None, directory: Path) -> str | None:
    """Return `explicit_uri`, else the stored sweep's URI, else MLFLOW_TRACKING_URI.

    None stands for mlflow.db in `directory`.
    """
    if explicit_uri:
        return validate_tracking_uri(explicit_uri)
    environment_uri = os.environ.get(_URI_VARIABLE, "")
    if has_sweep(directory):
        stored_uri = read_sweep(directory).tracking_uri
        # The stored URI has no credentials, so prefer the variable if it names the same store.
        return environment_uri if strip_credentials(environment_uri) == stored_uri else stored_uri
    if not environment_uri or _is_directory_uri(environment_uri):
        return None
    return validate_tracking_uri(environment_uri, _URI_VARIABLE)


def describe_tracking_store(directory: Path, uri: str | None) -> str:
    """Return a line that names the sweep's store, and says why MLFLOW_TRACKING_URI is ignored."""
    line = f"MLflow runs go to {strip_credentials(uri) if uri else directory / DATABASE_FILE}."
    environment_uri = os.environ.get(_URI_VARIABLE, "")
    if uri or not environment_uri:
        return line
    if _is_directory_uri(environment_uri):
        return f"{line} {_URI_VARIABLE} {_DIRECTORY_ERROR}."
    return f"{line} An existing sweep ignores {_URI_VARIABLE}; pass --tracking-uri to change it."


def validate_tracking_uri(uri: str, source: str = "--tracking-uri") -> str:
    """Return `uri` with any SQLite path made absolute.

    An error names `source` and never quotes `uri`, which may contain a password.
    """
    uri = uri.strip()
    if error := _find_uri_error(uri):
        raise InputError(f"{source} {error}.")
    if uri.startswith(SQLITE_PREFIX) and not uri.startswith(f"{SQLITE_PREFIX}/"):
        return f"{format_sqlite_uri(Path.cwd())}/{uri.removeprefix(SQLITE_PREFIX)}"
    return uri


def format_sqlite_uri(path: Path) -> str:
    return SQLITE_PREFIX + str(path.absolute()).replace("%", "%25").replace("?", "%3F")


def strip_credentials(uri: str) -> str:
    """Return `uri` without its user, password and query."""
    if uri.startswith(SQLITE_PREFIX):
        return uri
    scheme = match[0] if (match := re.match(r"[\w+.-]+://", uri)) else ""
    return scheme + uri.removeprefix(scheme).rpartition("@")[2].partition("?")[0]


def is_server_uri(uri: str) -> bool:
    return uri.partition("://")[0].lower() in _SERVER_SCHEMES


def is_database_uri(uri: str) -> bool:
    return bool(re.match(rf"({'|'.join(_DATABASE_SCHEMES)})(\+\w+)?://", uri))


def _is_plugin_uri(uri: str) -> bool:
    scheme = uri.partition(":")[0]
    return scheme == "databricks" or scheme in _list_plugin_schemes()


@cache
def _list_plugin_schemes() -> set[str]:
    return entry_points(group="mlflow.tracking_store").names


def _is_directory_uri(uri: str) -> bool:
    return uri.startswith(("file:", "/", ".", "~")) or uri == "mlruns"


def _find_uri_error(uri: str) -> str | None:
    if uri.startswith("sqlite:"):
        path = uri.removeprefix(SQLITE_PREFIX)
        return "names no file. Write sqlite:///FILE.db" if path in (uri, "", ":memory:") else None
    if _is_directory_uri(uri):
        return f"{_DIRECTORY_ERROR}. {_URI_HINT}"
    if not (is_server_uri(uri) or is_database_uri(uri) or _is_plugin_uri(uri)):
        return f"does not start with a scheme that MLflow supports. {_URI_HINT}"
    parse_error = (
        "does not parse as SCHEME://USER:PASSWORD@HOST:PORT/PATH. In a user or a password, "
        "write a space as %20, @ as %40, / as %2F, ? as %3F and # as %23"
    )
    try:
        parts = urlsplit(uri)
        host, _ = parts.hostname or "", parts.port  # reading the port validates it
    except ValueError:
        return parse_error
    has_extra_at = uri.count("@") > (1 if is_database_uri(uri) else parts.netloc.count("@"))
    if has_extra_at or "@" in parts.path + parts.query or re.search(r"[\s#]", uri):
        return parse_error
    has_valid_host = re.fullmatch(r"[\w.:%-]+" if is_server_uri(uri) else r"[\w.:%-]*", host)
    return None if has_valid_host and ";" not in parts.path else parse_error
