"""Resource problems are reported before a download or an extraction starts."""

import shutil
from dataclasses import replace

import pytest
import torch

from tests.features.helpers import prepare_inputs
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.spec import CLS
from trident.errors import InputError
from trident.features import checks, pipeline
from trident.features.embeddings import WordSource


@pytest.fixture
def set_free_bytes(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda free: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=free)
    )


@pytest.fixture(autouse=True)
def two_cpu_cores(monkeypatch):
    monkeypatch.setattr(checks, "get_default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.fixture
def get_cgqa_error(models, make_request, monkeypatch):
    """Return the error from preparing C-GQA with a backbone of LLaVA's dimensions."""
    dimensions = {"width": 1024, "layers": 24, "image_size": 336, "connector_width": 4096}
    backbone = replace(describe_backbone(pin_model(models["backbone"])), **dimensions)
    monkeypatch.setattr(pipeline, "describe_backbone", lambda *_, exact: backbone)
    monkeypatch.setattr(pipeline, "load_dataset", lambda *_: pytest.fail("the download started"))

    def get_error(*callbacks, **options):
        request = make_request(dataset="cgqa", **options)
        with pytest.raises(InputError) as raised:
            prepare_inputs(request, [CLS, "patches-23"], *callbacks, word_vectors=True)
        return str(raised.value)

    return get_error


def test_disk_error_reports_required_size(make_request, set_free_bytes, cache_directory):
    request = make_request(image_size=280)  # 60 images × 401 tokens × 32 × 2 bytes
    set_free_bytes(1_000_000)
    with pytest.raises(InputError, match=r"needs 1\.5 MB more .* has 1\.0 MB free"):
        prepare_inputs(request)
    assert not (cache_directory / "tokens").exists()

    set_free_bytes(1_600_000)
    prepare_inputs(request)
    set_free_bytes(0)
    prepare_inputs(request)  # a warm cache needs no space


def test_benchmark_problems_are_reported_together_before_download(get_cgqa_error, set_free_bytes):
    set_free_bytes(20 * 10**9)
    message = get_cgqa_error()
    assert "needs 50.4 GB" in message  # 46.4 GB of features, plus the archive and its images
    assert "no GPU" in message
    assert "no GPU" not in get_cgqa_error(allow_slow=True)


def test_cluster_driver_needs_no_gpu(get_cgqa_error, set_free_bytes):
    set_free_bytes(0)
    assert "no GPU" not in get_cgqa_error(lambda jobs: [])


def test_small_backbone_needs_no_gpu(models):
    backbone = describe_backbone(pin_model(models["backbone"]))
    dinov2_small = replace(backbone, width=384, layers=12, image_size=224)
    flops = checks.estimate_flops(dinov2_small, 40_000, example_count=50 * 27_000, token_count=256)
    assert not checks.check_cpu_time(flops)


@pytest.mark.parametrize(("memory_bytes", "warns"), [(9984, False), (9983, True)])
def test_warns_if_features_exceed_memory(memory_bytes, warns, make_request, monkeypatch, capsys):
    """A run reads 39 images × 4 patches × 32 × 2 bytes."""
    monkeypatch.setattr(checks, "_get_memory_bytes", lambda: memory_bytes)
    monkeypatch.setattr(checks, "fits_in_gpu_memory", lambda _: False)
    prepare_inputs(make_request())
    assert ("each epoch reads them from disk" in capsys.readouterr().err) == warns


def test_word_model_larger_than_memory_is_rejected(get_cgqa_error, monkeypatch, tmp_path):
    monkeypatch.setattr(WordSource, "get_pending_downloads", lambda _: {tmp_path / "file": 10**14})
    assert "The word model takes 100,000.0 GB" in get_cgqa_error()
