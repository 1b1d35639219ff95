"""`trident export`, and the predict.py that it writes. Each conversion takes seconds."""

import ast
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import trident
from tests import tiny_models
from tests.backbones.checkpoints import OPEN_CLIP_VARIANTS, TIMM_VARIANTS
from tests.inference.conftest import train_and_export
from tests.plugins.conftest import unload_plugins  # noqa: F401
from tests.plugins.sources import EXAMPLES, write_plugin
from trident.cli.main import main
from trident.device import force_cpu_float32
from trident.inference.onnx import predict
from trident.inference.onnx.directory import build_script, export_onnx

# Runs a script as if onnxruntime, numpy and pillow were the only packages.
ISOLATED_RUNNER = """
import runpy, sys

class ImportBlocker:
    def find_spec(self, name, path=None, target=None):
        if not path and name not in {*sys.stdlib_module_names, "onnxruntime", "numpy", "PIL"}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, ImportBlocker())
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def run_script(directory, *arguments):
    command = [sys.executable, "-I", "-c", ISOLATED_RUNNER, directory / "predict.py", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def assert_same_predictions(directory, model, images, open_world=None):
    """`predict` rounds features to bfloat16, so scores differ by a fraction of their range."""
    with force_cpu_float32():
        expected = trident.Recognizer(model).predict(images, 100, open_world)
    actual = list(predict.OnnxRecognizer(directory).iter_predictions(images, 100))
    for actual_pairs, expected_pairs in zip(actual, expected, strict=True):
        scores = [pair.score for pair in actual_pairs]
        assert scores == sorted(scores, reverse=True)
        assert {(p.attribute, p.object, p.seen): p.score for p in actual_pairs} == pytest.approx(
            {(p.attribute, p.object, p.seen): p.score for p in expected_pairs},
            abs=0.1 * np.ptp(scores),
        )
    best_pairs = [(a[0], e[0]) for a, e in zip(actual, expected, strict=True)]
    assert np.mean([a.familiar == e.familiar for a, e in best_pairs]) >= 0.9
    if expected[0][0].probability is not None:
        assert np.mean([abs(a.probability - e.probability) for a, e in best_pairs]) < 0.03


def assert_export_matches(exported, directory, open_world=None):
    export_onnx(exported.directory, directory, open_world=open_world)
    images = exported.prepared.dataset.test.images[:17]  # two full batches, and a single image
    assert_same_predictions(directory, exported.directory, images, open_world)


@pytest.fixture(scope="module")
def onnx_directory(ensemble_model, tmp_path_factory):
    """Four families on two backbones, moved after the export."""
    root = tmp_path_factory.mktemp("onnx")
    with pytest.MonkeyPatch.context() as patch:  # The graph must not depend on this CPU.
        patch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
        assert main(["export", str(ensemble_model.directory), "--out", str(root / "written")]) == 0
    return (root / "written").rename(root / "moved")


@force_cpu_float32()
def test_ensemble_over_two_backbones_matches_predict(onnx_directory, ensemble_model):
    recognizer = trident.Recognizer(ensemble_model.directory)
    images = ensemble_model.prepared.dataset.test.images[:17]
    assert_same_predictions(onnx_directory, ensemble_model.directory, images)

    outputs = predict.OnnxRecognizer(onnx_directory).run_graph(images)
    assert outputs["probabilities"].sum((1, 2)) == pytest.approx(1)
    for word_type in ("attribute", "object"):
        words, rows = (
            getattr(recognizer.card, f"{word_type}s"),
            outputs[f"{word_type}_probabilities"],
        )
        differences = [
            row[words.index(getattr(tag, word_type))] - getattr(tag, f"{word_type}_probability")
            for row, tag in zip(rows, recognizer.tag(images), strict=True)
        ]
        assert np.abs(differences).mean() < 0.03


def test_files_name_no_local_path(onnx_directory, ensemble_model):
    names = sorted(path.name for path in onnx_directory.iterdir())
    assert names == ["manifest.json", "model.onnx", "model.onnx.data", "predict.py"]
    for name in ("manifest.json", "model.onnx"):
        content = (onnx_directory / name).read_bytes()
        assert b"site-packages" not in content
        assert bytes(ensemble_model.photos.parent) not in content


@force_cpu_float32()
def test_script_needs_three_packages_and_prints_the_json_of_predict(
    run_json, onnx_directory, ensemble_model, tmp_path
):
    image = Image.open(ensemble_model.prepared.dataset.test.images[0])
    image.save(tmp_path / "a.avif", quality=100)
    (exif := Image.Exif())[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    (tmp_path / "c.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    result = run_script(onnx_directory, tmp_path, "--top-k", 1, "--json")
    expected = run_json("predict", ensemble_model.directory, tmp_path, "--top-k", 1)
    assert len(expected["predictions"]) == 2
    for [pair] in (entry["pairs"] for entry in expected["predictions"]):
        pair.update({key: pytest.approx(pair[key], abs=0.1) for key in ("score", "probability")})
    assert json.loads(result.stdout) == expected
    assert "c.heic: HEIC files need the package pillow-heif" in result.stderr


def test_script_rejects_invalid_input(onnx_directory, ensemble_model, tmp_path):
    image = ensemble_model.prepared.dataset.test.images[0]
    truncated = shutil.copytree(onnx_directory, tmp_path / "truncated")
    (truncated / "model.onnx.data").write_bytes(b"")
    for arguments, cause in [
        ([onnx_directory, image, tmp_path / "absent.png"], "absent.png: No such file"),
        ([onnx_directory, image, "--top-k", 0], "at least 1"),
        ([truncated, image], "Copy all of its files again"),
    ]:
        result = run_script(*arguments)
        assert result.returncode == 2 and cause in result.stderr
        assert "Traceback" not in result.stderr


def test_script_defines_each_name_once():
    """Its modules share one namespace."""
    statements = ast.parse(build_script()).body
    names = [node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(node.targets[0]) for node in statements if isinstance(node, ast.Assign)]
    assert len(names) == len(set(names))


@pytest.mark.slow
def test_command_exports_lora_in_the_closed_world(run_json, tmp_path):
    backbone = str(tiny_models.save_tiny_siglip(tmp_path / "siglip"))
    flags = {"family": ["lora"], "tuned_blocks": 1, "epochs": 1, "backbone": backbone}
    exported, directory = train_and_export(tmp_path, flags, [("lora", backbone, 1)]), tmp_path / "o"
    result = run_json("export", exported.directory.parent, "--out", directory, "--no-open-world")
    assert result["bytes"] == sum((directory / name).stat().st_size for name in result["files"])
    images = exported.prepared.dataset.test.images[:9]
    assert_same_predictions(directory, exported.directory, images, False)


def test_invalid_arguments_write_nothing(run_rejected, gaussian_model, tmp_path):
    (script := tmp_path / "predict.py").write_text("the user's own")
    for model, directory, cause in [
        (gaussian_model.directory, tmp_path, "is not empty"),
        (gaussian_model.directory, script, "not a writable directory"),
        (tmp_path, tmp_path / "out", "not an exported model"),
    ]:
        assert cause in run_rejected("export", model, "--out", directory)
    assert list(tmp_path.iterdir()) == [script] and script.read_text() == "the user's own"


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression", ["self.config.scale + 0 * torch.ones(len(x), 1)", "(1 if x.sum() > 0 else 2)"]
)
def test_untraceable_plugin_is_rejected(expression, run_rejected, tmp_path):
    old = "return self.head(features[plugin.EMBEDDING]) * self.config.scale"
    new = f"return self.head(x := features[plugin.EMBEDDING]) * {expression}"
    path = str(write_plugin(tmp_path / "mine.py", (old, new)))
    backbone = str(tiny_models.save_tiny_dinov2(tmp_path / "dino"))
    flags = {"family": [path], "epochs": 1, "backbone": backbone}
    model = train_and_export(tmp_path, flags, [("mine", backbone, 1)]).directory
    error = run_rejected("export", model, "--out", tmp_path / "out", "--family", path)
    assert "Cannot convert this model (mine)" in error and "x.shape[0]" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_example_plugin_matches_predict(tmp_path):
    sources = tiny_models.save_tiny_sources(tmp_path)
    flags = sources | {"family": [str(EXAMPLES / "compcos.py")], "epochs": 2}
    exported = train_and_export(tmp_path, flags, [("compcos", sources["backbone"], 1)])
    assert_export_matches(exported, tmp_path / "onnx", open_world=True)


@pytest.mark.slow
def test_trident_with_a_connector_matches_predict(trident_model, tmp_path):
    assert_export_matches(trident_model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "save_backbone",
    [
        tiny_models.save_tiny_dinov2_with_registers,
        tiny_models.save_tiny_dinov3,
        TIMM_VARIANTS["eva02"],
        OPEN_CLIP_VARIANTS["bioclip"],
        OPEN_CLIP_VARIANTS["perception_encoder"],
    ],
    ids=["registers", "dinov3", "eva02", "bioclip", "perception_encoder"],
)
def test_other_architectures_match_predict(save_backbone, tmp_path):
    backbone = str(save_backbone(tmp_path / "backbone"))
    flags = {"family": ["linear"], "backbone": backbone, "image_size": 70}
    exported = train_and_export(tmp_path, flags, [("linear", backbone, 1)])
    assert_export_matches(exported, tmp_path / "onnx")
