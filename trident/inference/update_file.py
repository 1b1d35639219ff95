"""update.json, which marks an update's directory. This module does not import torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trident.errors import InputError
from trident.files import read_versioned_json, write_versioned_json

UPDATE_FILE_NAME, FORMAT_VERSION = "update.json", 1


def has_update(directory: Path) -> bool:
    return (directory / UPDATE_FILE_NAME).is_file()


def read_update(directory: Path) -> dict[str, Any]:
    """Return the content of the update.json in `directory`."""
    content = read_versioned_json(directory / UPDATE_FILE_NAME, FORMAT_VERSION)
    if missing := {"id", "members", "test", "labels"} - content.keys():
        raise InputError(f"{directory / UPDATE_FILE_NAME} has no {min(missing)!r}. Restore it.")
    return content


def write_update(directory: Path, content: Mapping[str, Any]) -> None:
    write_versioned_json(directory / UPDATE_FILE_NAME, content, FORMAT_VERSION)
