import os

import pytest
import torch

from trident import device
from trident.device import check_gpus, get_compute_dtype, get_device_name, should_use_int8
from trident.gpu_health_check import check_device

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def fake_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def set_output(line):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return set_output


requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")


@requires_no_gpu
def test_unusable_gpu_is_reported_unless_hidden(fake_nvidia_smi, monkeypatch):
    fake_nvidia_smi("No devices were found")
    assert check_gpus() == []
    assert "cannot use this machine's GPU" in check_gpus(expected=True)[0]

    monkeypatch.setattr(
        device, "_run_health_check", lambda: ["no device"]
    )  # avoids importing torch
    fake_nvidia_smi("NVIDIA A100, 535.183.01")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "This build has no CUDA" in check_gpus()[0]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    [error] = check_gpus()
    assert "NVIDIA A100" in error
    assert "needs NVIDIA's driver 580 or later, and this one is 535" in error

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check_gpus() == []


@pytest.mark.parametrize(
    ("script_source", "expected"),
    [
        ("print('GPU 0: CUDA error: no kernel image is available')", "V100 or an older GPU"),
        ("print('GPU 1: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH')", "torch>=2.14"),
        ("import os; os.write(2, b'Cannot load symbol cudnnCreate'); os._exit(134)", "torch>=2.14"),
        ("pass", None),
    ],
)
def test_known_failure_suggests_fix(
    script_source, expected, fake_nvidia_smi, tmp_path, monkeypatch
):
    fake_nvidia_smi("Tesla V100, 580.65.06")
    (script := tmp_path / "health_check.py").write_text(script_source)
    monkeypatch.setattr(device, "_HEALTH_CHECK_SCRIPT", script)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert [expected in error for error in check_gpus()] == ([True] if expected else [])


def test_health_check_detects_incorrect_result(monkeypatch):
    check_device(CPU)
    monkeypatch.setattr(torch, "conv2d", lambda *_, **__: torch.zeros(2, 8, 2, 2))
    with pytest.raises(RuntimeError, match="incorrect result"):
        check_device(CPU)


@pytest.mark.parametrize("is_native", [True, False])
def test_compute_dtype_follows_hardware_support(is_native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: is_native)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    expected = (torch.bfloat16,) * 2 if is_native else (torch.float16, torch.float32)
    assert (get_compute_dtype(GPU), get_compute_dtype(CPU)) == expected
    with device.enable_mixed_precision(CPU):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == expected[1]
    assert get_device_name(CPU) == "CPU"


@pytest.mark.parametrize(
    ("instruction_sets", "expected"),
    [
        ("avx2", False),
        ("avx2 avx_vnni", True),
        ("avx2 avx512_f avx512_vnni", True),
        ("avx2 avx512_f avx512_vnni avx512_bf16", False),
        ("avx2 avx512_f", False),
        ("neon", False),
    ],
)
def test_int8_follows_instruction_sets(instruction_sets, expected, monkeypatch):
    capabilities = dict.fromkeys(instruction_sets.split(), True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.delenv("TRIDENT_INT8", raising=False)
    assert (should_use_int8(CPU), should_use_int8(GPU)) == (expected, False)
    monkeypatch.setenv("TRIDENT_INT8", "0")
    assert not should_use_int8(CPU)
