"""Select the compute device and precision, and check that the GPUs work."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_HEALTH_CHECK_SCRIPT = Path(__file__).with_name("gpu_health_check.py")
_HEALTH_CHECK_TIMEOUT_SECONDS = 150
_MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # for each major version of CUDA
_INSTALL_ADVICE = "install a compatible build of PyTorch (pytorch.org/get-started/locally)"

_is_cpu_float32_forced = ContextVar("is_cpu_float32_forced", default=False)


@contextmanager
def force_cpu_float32() -> Iterator[None]:
    """Load and run models on the CPU in float32, whatever the hardware supports."""
    token = _is_cpu_float32_forced.set(True)
    try:
        yield
    finally:
        _is_cpu_float32_forced.reset(token)


def get_default_device() -> torch.device:
    if torch.cuda.is_available() and not _is_cpu_float32_forced.get():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def get_device_name(device: torch.device) -> str:
    """Return the name of `device`, such as "NVIDIA L40S" or "CPU"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively; emulation is slower than float32."""
    if _is_cpu_float32_forced.get():
        return torch.float32
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def should_use_int8(device: torch.device) -> bool:
    """Return whether frozen backbones run in int8 on `device`. TRIDENT_INT8=0 disables it."""
    is_disabled = os.environ.get("TRIDENT_INT8") == "0" or _is_cpu_float32_forced.get()
    if is_disabled or get_compute_dtype(device) != torch.float32:
        return False
    # Without VNNI, oneDNN sums pairs of products in an int16, which saturates.
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_vnni", "avx_vnni"))


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return an autocast context for `device`. Training in float16 also needs loss scaling."""
    if (dtype := get_compute_dtype(device)) == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def get_matmul_dtype(weight: torch.Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with `weight` under the current autocast state."""
    device_type = weight.device.type
    return (
        torch.get_autocast_dtype(device_type)
        if torch.is_autocast_enabled(device_type)
        else weight.dtype
    )


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed tensors to the kernel, to avoid page faults at each step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def check_gpus(expected: bool = False) -> list[str]:
    """Return an error message for each GPU that PyTorch cannot use.

    A machine with no visible GPU passes, unless one is `expected`. No CUDA context is created in
    this process.
    """
    if not expected and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return []
    name, driver_version = _query_nvidia_smi()
    if not (expected or name or torch.cuda.device_count()):
        return []
    return [
        f"PyTorch {torch.__version__} cannot use this machine's {name or 'GPU'} ({failure}). "
        f"{_suggest_fix(failure, driver_version)} "
        "CUDA_VISIBLE_DEVICES selects the GPUs; set it to an empty string to use the CPU."
        for failure in _run_health_check()
    ]


def _query_nvidia_smi() -> tuple[str, int]:
    """Return the first GPU's name and the driver's major version, or ("", 0) without a GPU."""
    if not shutil.which("nvidia-smi"):
        return "", 0
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True)
    name, _, version = result.stdout.partition("\n")[0].rpartition(", ")
    major = version.partition(".")[0]
    return (name, int(major)) if major.isdecimal() else ("", 0)


def _run_health_check() -> list[str]:
    command = [sys.executable, "-P", str(_HEALTH_CHECK_SCRIPT)]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_HEALTH_CHECK_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [f"a small convolution did not finish in {_HEALTH_CHECK_TIMEOUT_SECONDS} s"]
    last_stderr_line = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
    return result.stdout.splitlines() + ([last_stderr_line] if result.returncode else [])


def _suggest_fix(failure: str, driver_version: int) -> str:
    if not (cuda := torch.version.cuda):
        return f"This build has no CUDA: {_INSTALL_ADVICE}."
    if 0 < driver_version < (min_version := _MIN_DRIVER_VERSIONS.get(cuda.partition(".")[0], 0)):
        return (
            f"This build is for CUDA {cuda}, which needs NVIDIA's driver {min_version} or later, "
            f"and this one is {driver_version}. Update the driver, or {_INSTALL_ADVICE}."
        )
    if "no kernel image" in failure or "unable to find an engine" in failure:
        return (
            f"This build, for CUDA {cuda}, has no code for that GPU: {_INSTALL_ADVICE}. "
            "A V100 or an older GPU needs the build for CUDA 12.6."
        )
    if "cudnn" in failure.lower():
        return (
            "Its cuDNN may conflict with the system's: run `pip install 'torch>=2.14'`, "
            "or remove the system's cuDNN from LD_LIBRARY_PATH."
        )
    return "Check the GPU and its driver with nvidia-smi."
