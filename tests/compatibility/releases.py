"""Extracting a release's archive, running commands on it and comparing their outputs.

These tests use only commands, `trident.Recognizer`, MLflow and the documented stored files, so
that they hold whatever the package's internal names are.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from trident.cli.main import main

VERSIONS = ("0.1", "0.2")
TIMEOUT_SECONDS = 600
FEATURE_CACHE_DIRECTORIES = ("tokens", "words", "prompts")
PROSE_KEYS = ("notes", "caveat")  # their sentences may be reworded


@dataclass(frozen=True)
class Release:
    version: str
    root: Path
    expected: dict  # the release's own outputs

    @property
    def cache_directory(self):
        return self.root / "cache"

    @property
    def has_same_precision(self):
        """Whether this CPU computes in the same dtype as the one that wrote the archive."""
        return self.expected["bfloat16"] == bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def extract_release(version, root):
    """Extract the archive of `version` into `root`, and point its JSON and YAML files there.

    mlflow.db keeps its stored paths, which the commands have to correct.
    """
    with tarfile.open(Path(__file__).with_name(f"release-{version}.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    stored_root = f"/tmp/trident-release-{version}"
    for path in [*root.rglob("*.json"), *root.rglob("*.yaml")]:
        if stored_root in (text := path.read_text()):
            path.write_text(text.replace(stored_root, str(root)))
    return Release(version, root, read_json(root / "expected.json"))


def select_version(version):
    """Return a decorator that runs a test on `version` only."""
    return pytest.mark.parametrize("version", [version], indirect=True)


def read_json(path):
    return json.loads(path.read_text())


def read_runs(sweep_directory):
    return {path.stem: read_json(path) for path in sweep_directory.glob("runs/*.json")}


def stat_cached_features(release):
    """Return the inode and modification time of each cached feature file, by path.

    Pooled patches are omitted for release 0.1, which had none: the linear probe has to add them.
    """
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for name in FEATURE_CACHE_DIRECTORIES
        for path in (release.cache_directory / name).rglob("*")
        if path.suffix in (".npy", ".safetensors")
        and not (release.version == "0.1" and "-grid-" in path.name)
    }


def run_command(*arguments):
    """Run a command in this process, and return its JSON output."""
    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(output.getvalue())


def run_subprocess(release, *arguments):
    """Run a command that starts Ray, on the cache of `release`, and return its JSON output."""
    process = subprocess.run(
        [sys.executable, "-m", "trident", *map(str, arguments), "--json"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRIDENT_HOME": str(release.cache_directory)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    return json.loads(process.stdout)


def assert_contains(actual, expected, tolerance=1e-9, location="output"):
    """Assert that `actual` has every key and value of `expected`, at any depth, except prose.

    New keys are allowed. Floats may differ by `tolerance`, absolute or relative.
    """
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{location} is {actual!r}, not an object"
        for key, value in expected.items():
            assert key in actual, f"{location} has no key {key!r}"
            if key not in PROSE_KEYS:
                assert_contains(actual[key], value, tolerance, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{location} has {len(actual)} items"
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), location
    else:
        assert actual == expected, location


def assert_same_ranking(release, pairs, expected_pairs, location):
    """Assert that `pairs` are sorted by score and have the fields of `expected_pairs`.

    Pairs are matched by name, because rounding can swap two with nearly equal scores.
    """
    scores = [pair["score"] for pair in pairs]
    assert scores == sorted(scores, reverse=True), location
    actual, expected = (
        {f"{pair['attribute']} {pair['object']}": pair for pair in ranking}
        for ranking in (pairs, expected_pairs)
    )
    assert actual.keys() == expected.keys(), location
    assert_contains(actual, expected, 0.01 if release.has_same_precision else 0.2, location)
