"""A model write that is killed at any step leaves the previous model or the new one."""

import multiprocessing
import os
import shutil
import signal
import sys
from dataclasses import replace
from itertools import count

import pytest
import torch

from tests.inference.conftest import write_finished_sweep
from trident.cli.main import main
from trident.families.blend import Blend
from trident.inference.export import export_model
from trident.inference.loading import LoadedModel

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


def run_until_killed(write_model, root, step):
    """Call `write_model` in a child, which gets SIGKILL before its `step`-th change under `root`.

    Returns whether it was killed. Only renames and deletions of real files change what is visible.
    """
    counter = count()

    def kill_at_step(event, arguments):
        is_change = event in ("os.rename", "os.remove") and os.path.lexists(arguments[0])
        if is_change and str(arguments[0]).startswith(str(root)) and next(counter) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def run_child():
        sys.addaudithook(kill_at_step)
        write_model()

    child = multiprocessing.get_context("fork").Process(target=run_child)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def assert_only_model_files(directory):
    names = {file.file for file in LoadedModel(directory).metadata.tensor_files}
    assert {path.name for path in directory.iterdir()} == {"model.json", *names}
    assert not list(directory.parent.glob(f".{directory.name}*"))


@pytest.mark.parametrize("command", ["refit", "refit into an empty directory", "train"])
def test_killed_first_write_can_be_repeated(command, gaussian_model, tmp_path):
    output_directory = model_directory = tmp_path / "output" / "run"
    if command == "train":
        arguments = ["train", "--dataset", gaussian_model.photos, "--family", "gaussian"]
        arguments += ["--views", "pooled", "--backbone", *gaussian_model.prepared.backbones]
        model_directory /= "model"
    else:
        arguments = ["refit", write_finished_sweep(gaussian_model, tmp_path / "sweep")]
    precreate = "empty" in command

    def write_model():
        assert main([*map(str, arguments), "--out", str(output_directory)]) == 0

    for step in count():
        shutil.rmtree(output_directory, ignore_errors=True)
        if precreate:
            output_directory.mkdir(parents=True)
        if not run_until_killed(write_model, output_directory.parent, step):
            break
        if model_directory.exists() and not precreate:
            LoadedModel(model_directory)
        write_model()
        assert_only_model_files(model_directory)
    assert step > 3


def test_killed_replacement_leaves_previous_or_new_model(ensemble_model, gaussian_model, tmp_path):
    directory, models = tmp_path / "model", []

    def write_model():
        model = Blend((replace(gaussian_model.model.members[0], weight=7.0),))
        export_model(directory, model, gaussian_model.prepared, gaussian_model.embeddings["val"])

    for step in count():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(ensemble_model.directory, directory)
        was_killed = run_until_killed(write_model, directory, step)
        metadata = LoadedModel(directory).metadata
        models.append(
            "previous" if metadata == ensemble_model.metadata else metadata.members[0].weight
        )
        write_model()
        assert_only_model_files(directory)
        if not was_killed:
            break
    assert models[0] == "previous" and set(models) == {"previous", 7.0}


def test_replacement_keeps_user_files(ensemble_model, gaussian_model, tmp_path):
    directory = shutil.copytree(ensemble_model.directory, tmp_path / "model")
    (user_file := directory / "scorer-9.safetensors").write_text("user content")
    exported = gaussian_model
    export_model(directory, exported.model, exported.prepared, exported.embeddings["val"])
    assert user_file.read_text() == "user content"
    user_file.unlink()
    assert_only_model_files(directory)
