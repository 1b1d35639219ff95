"""The errors of cluster/install.sh and cluster/setup.sh. A successful install needs a network."""

import shutil
import subprocess
import sys

import pytest

from tests.deployment.cluster_files import REPOSITORY

CURRENT_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.mark.parametrize(
    "arguments",
    [["install.sh"], ["setup.sh", f"PYTHON={sys.executable}"], ["setup.sh", f"VENV={sys.prefix}"]],
    ids=["default", "PYTHON", "VENV"],
)
def test_wrong_python_error_names_both_versions(tmp_path, arguments):
    shutil.copytree(REPOSITORY / "cluster", tmp_path / "cluster")
    (tmp_path / ".python-version").write_text("3.99\n")
    (tmp_path / ".venv").mkdir()
    (tools := tmp_path / "bin").mkdir()  # a PATH without uv, which would download Python
    (tools / "python3").symlink_to(sys.executable)
    for name in ("bash", "cat", "dirname", "uname"):
        (tools / name).symlink_to(shutil.which(name))

    command = ["bash", tmp_path / "cluster" / arguments[0], *arguments[1:]]
    environment = {"PATH": str(tools), "HOME": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert "Python 3.99 is required" in line
    assert CURRENT_VERSION in line
    assert (tmp_path / ".venv").exists()
