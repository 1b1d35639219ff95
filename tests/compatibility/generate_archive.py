"""Write release-VERSION.tar.xz by running the commands of that release.

    tests/isolated.sh python tests/compatibility/generate_archive.py 0.1 CHECKOUT_OF_ed519c6
    tests/isolated.sh python tests/compatibility/generate_archive.py 0.2 CHECKOUT_OF_64c9dd7

The archive holds the release's files byte for byte, and its outputs in expected.json. The commands
run in /tmp/trident-release-VERSION, a prefix that releases.py replaces after extraction. If a
command fails, run the script again to resume.
Every `trident` and `tests` import here resolves to the checkout, so it uses that release's names.
"""

import argparse
import io
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from random import Random

import torch
import yaml
from safetensors import safe_open

ATTRIBUTES = ("red", "yellow", "green", "blue")
OBJECTS = ("circle", "triangle", "cross", "crescent")
PAIRS = list(product(ATTRIBUTES, OBJECTS))
LISTED_PAIRS = PAIRS[:-1]  # so that the open world and the closed world differ
ATTEMPT_COUNT = 8
INTERRUPTED_EPOCH_COUNT = 12
INTERRUPTED_RUN = "trial-001"
# These hold paths of the generating machine, or are rebuilt on demand. Relative to the root.
EXCLUDED_PATTERNS = ("*/ray.log", "cache/file-digests/*", "cache/checked/*", "cache/mlflow/*")


def write_tiny_models(root, version):
    """Write random models of width 16 under `root`, and return the backbones' directories."""
    from tests import tiny_models

    tiny_models.VIT.update(hidden_size=16)
    tiny_models.TEXT.update(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    tiny_models.tiny_language_model(root / "tiny-language-model")
    backbones = [tiny_models.tiny_dinov2(root / "tiny-dinov2")]
    if version != "0.1":
        backbones.append(tiny_models.tiny_clip(root / "tiny-clip"))
    return backbones


def write_dataset(root, name, images_per_pair):
    """Write demo images to `root`/`name`, and return the path of a label table without a split."""
    from trident.data.drawing import draw_picture

    (root / name).mkdir(exist_ok=True)
    lines = ["image,attribute,object"]
    for (attribute, shape), index in product(LISTED_PAIRS, range(images_per_pair)):
        path = f"{name}/{attribute}-{shape}-{index}.jpg"
        image = draw_picture(attribute, shape, Random(path))
        image.resize((32, 28)).save(root / path, quality=80)
        lines.append(f"{path},{attribute},{shape}")
    (root / f"{name}.csv").write_text("\n".join(lines) + "\n")
    return root / f"{name}.csv"


def write_auxiliary_file(path):
    lines = [
        json.dumps({f"{attribute} {shape}": [f"{attribute}ish", f"{shape}like", "flat"]})
        for attribute, shape in LISTED_PAIRS
    ]
    path.write_text("\n".join(lines) + "\n")
    return path


def run_command(*arguments):
    """Run a command in this process, and return its JSON output."""
    from trident.cli.main import main

    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments), "--json"]) == 0, arguments
    return json.loads(output.getvalue())


def start_command(*arguments):
    command = [sys.executable, "-m", "trident", *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def run_subprocess(*arguments):
    """Run a command that starts Ray, and return its JSON output.

    Ray's startup has a fixed timeout of 30 seconds, so on a busy machine this needs retries.
    """
    for _ in range(ATTEMPT_COUNT):
        process = start_command(*arguments)
        output, _ = process.communicate()
        if process.returncode == 0:
            return json.loads(output)
    raise SystemExit(f"{arguments} failed {ATTEMPT_COUNT} times.")


def write_finished_sweep(directory, arguments):
    arguments = [*map(str, arguments), "--out", str(directory)]
    output = run_subprocess(*arguments)
    return {"arguments": arguments, "output": output, "status": run_command("status", directory)}


def write_interrupted_sweep(directory, arguments):
    """Send SIGINT during `INTERRUPTED_RUN`, then resume a copy to record what the run reaches."""
    arguments = [*map(str, arguments), "--out", str(directory)]
    pattern = f"checkpoints/{INTERRUPTED_RUN}*.pt"
    if not any(directory.glob(pattern)):
        process = start_command(*arguments)
        while not any(directory.glob(pattern)):
            assert process.poll() is None, "The sweep ended before it wrote a checkpoint."
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        process.communicate()
    [checkpoint_path] = directory.glob(pattern)
    with safe_open(checkpoint_path, "pt") as checkpoint:
        checkpoint_history = json.loads(checkpoint.metadata()["history"])
    assert len(checkpoint_history) < INTERRUPTED_EPOCH_COUNT, (
        f"SIGINT was late: delete {directory}."
    )

    copy_directory = directory.with_name("resumed")
    shutil.rmtree(copy_directory, ignore_errors=True)
    shutil.copytree(directory, copy_directory)
    run_subprocess(*arguments[:-1], copy_directory)
    resumed_run = json.loads((copy_directory / f"runs/{INTERRUPTED_RUN}.json").read_text())
    shutil.rmtree(copy_directory)
    return {
        "arguments": arguments,
        "status": run_command("status", directory),
        "run": INTERRUPTED_RUN,
        "checkpoint_history": checkpoint_history,
        "resumed_history": resumed_run["history"],
    }


def train_other_families(root, backbones):
    """Train each baseline family and an ensemble, and return the JSON outputs by directory name."""
    dinov2, clip = map(str, backbones)
    members = [
        {"family": "trident", "backbone": dinov2, "weight": 1.0, "epochs": 2, "no_smoothing": True},
        {"family": "gaussian", "backbone": clip, "weight": 0.5},
    ]
    config = {"word_model": str(root / "tiny-language-model"), "blend": members}
    config |= {"family": ["trident", "gaussian"], "backbone": [dinov2, clip]}
    (root / "blend.yaml").write_text(yaml.safe_dump(config))
    flags_by_directory = {
        "train-prototypes": ["--family", "prototypes", "--backbone", clip],
        "train-gaussian": ["--family", "gaussian", "--backbone", dinov2],
        "train-linear": ["--family", "linear", "--backbone", dinov2],
        "train-blend": ["--config", root / "blend.yaml"],
    }
    return {
        name: run_command("train", "--dataset", root / "labels.csv", *flags, "--out", root / name)
        for name, flags in flags_by_directory.items()
    }


def write_release_files(root, version):
    """Run the release's commands under `root`, and return the contents of expected.json."""
    backbones = write_tiny_models(root, version)
    flags = ["--dataset", write_dataset(root, "labels", 7), "--batch-size", 16]
    flags += ["--word-model", root / "tiny-language-model"]
    flags += ["--aux-file", write_auxiliary_file(root / "auxiliary.jsonl")]
    new_table = write_dataset(root, "new", 1)
    single_flags = [*flags, "--backbone", backbones[0]]

    trained = {
        "train-trident": run_command(
            "train", *single_flags, "--epochs", 3, "--out", root / "train-trident"
        )
    }
    finished = ["sweep", *flags, "--backbone", *backbones, "--epochs", 4, "--parallel", 1]
    finished += ["--trials", 3, "--confirm-top", 1, "--confirm-seeds", 2]
    interrupted = ["sweep", *single_flags, "--epochs", INTERRUPTED_EPOCH_COUNT, "--parallel", 1]
    interrupted += ["--trials", 2, "--confirm-top", 1, "--confirm-seeds", 1]
    interrupted += ["--no-prune", "--checkpoint-seconds", 0]
    ablation = ["ablate", *single_flags, "--epochs", 2, "--ablation-seeds", 1, "--parallel", 1]
    if version != "0.1":
        trained |= train_other_families(root, backbones)
        finished += ["--ablate", "--ablation-seeds", 1, "--splits", 1]
        interrupted += ["--family", "trident"]

    expected = {
        "bfloat16": bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        "train": trained,
        "interrupted": write_interrupted_sweep(root / "interrupted", interrupted),
        "finished": write_finished_sweep(root / "finished", finished),
        "ablation": write_finished_sweep(root / "ablation", ablation),
    }
    models = ["finished/model", *(f"{name}/model" for name in trained)]
    expected["evaluate"] = {model: run_command("evaluate", root / model) for model in models}
    if version != "0.1":
        expected["refit"] = run_command("refit", root / "finished")
        expected["evaluate_refit"] = run_command(
            "evaluate", root / "finished/refit", "--dataset", new_table
        )
        expected["compare"] = run_command("compare", root / "finished", root / "train-trident")
        models.append("finished/refit")
    predict_arguments = [*sorted(root.glob("new/*"))[::5], "--top-k", len(PAIRS)]
    for world_flag in ("--open-world", "--no-open-world"):
        expected[f"predict {world_flag}"] = {
            model: run_command("predict", root / model, *predict_arguments, world_flag)
            for model in models
        }
    return expected


def write_archive(root, archive_path, machine_paths):
    """Archive the files under `root`. Fail if one contains any of `machine_paths`."""
    excluded = {path for pattern in EXCLUDED_PATTERNS for path in root.glob(pattern)}
    paths = [path for path in root.rglob("*") if path.is_file() and path not in excluded]
    with tarfile.open(archive_path, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for path in sorted(paths):
            content = path.read_bytes()
            for machine_path in machine_paths:
                assert os.fsencode(machine_path) not in content, f"{path} names {machine_path}"
            member = tarfile.TarInfo(str(path.relative_to(root)))  # no owner and no timestamp
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=("0.1", "0.2"))
    parser.add_argument("checkout", type=Path)
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()
    archive_path = Path(__file__).resolve().with_name(f"release-{arguments.version}.tar.xz")
    root = Path(f"/tmp/trident-release-{arguments.version}")
    root.mkdir(exist_ok=True)

    os.chdir(root)
    sys.path.insert(0, str(checkout))
    os.environ.update(
        PYTHONPATH=str(checkout), TRIDENT_HOME=str(root / "cache"), OMP_NUM_THREADS="1"
    )
    os.environ.update(RAY_worker_niceness="0")  # at the default of 15, workers starve under load
    torch.set_num_threads(1)
    expected = write_release_files(root, arguments.version)
    (root / "expected.json").write_text(json.dumps(expected, indent=1))
    write_archive(root, archive_path, (checkout, sys.prefix, f"{Path.home()}/"))
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
