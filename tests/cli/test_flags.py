import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.features.photos import write_photos
from tests.tiny_models import save_tiny_sources
from trident.cli.main import main

COMPCOS = str(Path(__file__).parents[2] / "examples" / "compcos.py")


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    """A config file that names a small dataset and tiny pretrained models."""
    directory = tmp_path_factory.mktemp("flags")
    options = {"dataset": str(write_photos(directory / "photos")), **save_tiny_sources(directory)}
    (path := directory / "sources.yaml").write_text(yaml.safe_dump(options))
    return path


@pytest.fixture
def run_command(config_file, tmp_path, monkeypatch):
    """A function that runs a command line in an empty directory and returns its exit code."""
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        arguments = [COMPCOS if word == "COMPCOS" else word for word in line.split()]
        return main([*arguments, "--config", str(config_file)])

    return run_line


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("train --family gaussian --lr 99", "--lr"),
        ("train --family gaussian --epochs 3", "--epochs"),
        ("train --family gaussian --aux-file missing.jsonl", "--aux-file"),
        ("train --family gaussian --word-vectors missing.txt", "--word-vectors"),
        ("train --no-smoothing --aux-file missing.jsonl", "--aux-file"),
        ("train --no-disentangling --aux-model gpt", "--aux-model"),
        ("train --family COMPCOS --aux-file missing.jsonl", "--aux-file"),
        ("train --family COMPCOS --smoothing 0.1", "--smoothing"),
        ("train --views pooled", "--views"),
        ("train --probe-depth 0.5", "--probe-depth"),
        ("train --no-faa --local-features 3", "--local-features"),
        ("train --no-masks --global-features 3", "--global-features"),
        ("train --no-smoothing --smoothing 0.1", "--smoothing"),
        ("train --no-ortho --set trident.weight_ortho=1", "--weight-ortho"),
        ("train --no-patches --patch-positions", "--patch-positions"),
        ("train --no-cls --pooled-cls", "--pooled-cls"),
        ("train --text-prior", "--text-prior"),
        ("train --family prototypes --residual-epochs 0 --residual-lr 1", "--residual-lr"),
        ("prepare --no-smoothing --aux-file missing.jsonl", "--aux-file"),
        ("sweep --family=trident --views pooled", "--views"),
        ("sweep --family trident --set gaussian.views=pooled", "gaussian.views"),
        ("sweep --no-faa --local-features 3", "--local-features"),
        ("sweep --no-prune --patience 3", "--patience"),
        ("sweep --family gaussian --trials 50", "--trials"),
        ("sweep --ablation-seeds 2", "--ablation-seeds"),
    ],
)
def test_flag_without_effect_is_rejected_by_name(line, flag, run_command, capsys):
    assert run_command(line) == 2
    error = capsys.readouterr().err
    assert flag in error and "no effect" in error


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("trident.lr", "FAMILY.SETTING=VALUE"),
        ("trident.lr=fast", "lr must be a number"),
        ("trident.smothing=0", "Did you mean 'smoothing'"),
        ("trident.seed=1", "all families share seed"),
        ("compcos.lr=0.1", "Add it to --family"),
        ("trials=3", "Use --trials"),
        ("trident.lr=0.1 trident.lr=0.2", "set twice"),
    ],
)
def test_invalid_assignment_is_rejected(assignment, message, run_command, capsys):
    assert run_command(f"train --set {assignment}") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--views embedding", "--set gaussian.views=embedding"])
def test_flag_reaches_trained_model(flags, run_command, tmp_path):
    assert run_command(f"train --family gaussian {flags} --out run") == 0
    assert yaml.safe_load((tmp_path / "run" / "settings.yaml").read_text())["views"] == "embedding"


def test_prepare_accepts_flag_of_baseline_family(run_command, capsys):
    byte_counts = []
    for views in ("pooled", "grid"):
        assert run_command(f"prepare --family gaussian --views {views} --json") == 0
        byte_counts.append(json.loads(capsys.readouterr().out)["bytes"])
    assert byte_counts[0] < byte_counts[1]


@pytest.mark.parametrize("line", ["--help", "sweep --help", "train --help"])
def test_help_does_not_import_torch(line):
    command = [sys.executable, "-X", "importtime", "-m", "trident", *line.split()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {row.rpartition("|")[2].strip() for row in process.stderr.splitlines()}
    assert "usage: trident" in process.stdout and "argparse" in modules
    assert modules.isdisjoint({"torch", "ray", "mlflow"})
