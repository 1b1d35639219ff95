"""Loading the dataset that `--dataset` names. Only `save_generated_split` writes beside it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trident.data.build import DatasetWithGeneratedSplit, read_dataset
from trident.data.catalog import (
    BENCHMARKS,
    get_dataset_title,
    require_dataset_path,
    resolve_dataset_path,
)
from trident.data.dataset import Dataset
from trident.data.demo import ensure_demo_directory
from trident.data.fetch import estimate_download_bytes, fetch_benchmark
from trident.data.splits.storage import SavedSplit
from trident.errors import InputError


def load_dataset(
    spec: str,
    columns: str | None = None,
    is_expected: Callable[[Dataset], bool] | None = None,
    previous_split: SavedSplit | None = None,
) -> Dataset:
    """Return the dataset for training, with its given, saved or newly generated split.

    `spec` is a dataset's name or path, and `columns` is the value of `--columns`. Warnings go to
    standard error. `is_expected` recognises the dataset of a stored sweep or model: if only the
    dataset as release 0.2 built it is recognised, that one is returned. An update passes its
    `previous_split`, which then replaces the split file.
    """
    source, name = locate_dataset(spec), get_dataset_title(spec)
    dataset = read_dataset(source, name, columns, previous_split=previous_split)
    if is_expected and not previous_split and not is_expected(dataset):
        with suppress(InputError):
            legacy_dataset = read_dataset(source, name, columns, as_release_2=True)
            dataset = legacy_dataset if is_expected(legacy_dataset) else dataset
    _print_warnings(dataset)
    return dataset


def load_without_generated_split(spec: str, columns: str | None = None) -> Dataset:
    """Return the dataset with only the split that the user gave, or with all images in test."""
    dataset = read_dataset(locate_dataset(spec), get_dataset_title(spec), columns, training=False)
    _print_warnings(dataset)
    return dataset


def save_generated_split(dataset: Dataset) -> None:
    """Store the split of `dataset` if it was generated. Call it once training is accepted."""
    if isinstance(dataset, DatasetWithGeneratedSplit):
        dataset.split_file.save(dataset)


def get_download_bytes(spec: str) -> int:
    """Return approximately how many bytes `load_dataset` would download."""
    name = spec.lower()
    return estimate_download_bytes(name) if name in BENCHMARKS else 0


def locate_dataset(spec: str) -> Path:
    """Return the dataset's directory or table, after generating or downloading it if necessary."""
    if spec.lower() == "demo":
        return ensure_demo_directory()
    if spec.lower() in BENCHMARKS:
        return fetch_benchmark(spec.lower())
    return resolve_dataset_path(require_dataset_path(spec))


def _print_warnings(dataset: Dataset) -> None:
    for warning in filter(None, (*dataset.warnings, dataset.leak_warning)):
        print(f"note: {warning}", file=sys.stderr)
