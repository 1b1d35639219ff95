import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from trident.tracking.background import MLFLOW_ENVIRONMENT

os.environ.update(MLFLOW_ENVIRONMENT)  # before any test imports MLflow


@pytest.fixture(scope="session")
def shared_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def use_shared_cache(shared_cache_directory, monkeypatch):
    """A cache directory shared by all tests, so that MLflow's empty database is created once."""
    monkeypatch.setenv("TRIDENT_HOME", str(shared_cache_directory))


@pytest.fixture
def store(tmp_path):
    """The URI of an empty database."""
    from trident.tracking.store import get_empty_database

    return f"sqlite:///{shutil.copy(get_empty_database(), tmp_path / 'store.db')}"


@pytest.fixture
def ui():
    """A context manager that runs `trident ui` and yields the links that it prints."""

    @contextmanager
    def run_ui(*arguments, cwd=None):
        command = [sys.executable, "-m", "trident", "ui", "--json", *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=cwd) as process:
            try:
                yield json.loads(process.stdout.readline())
            finally:
                process.kill()

    return run_ui
