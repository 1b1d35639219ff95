"""A script that runs a small computation on each GPU, and prints a line for each failure.

It runs in a subprocess, because a broken cuDNN aborts the process and a CUDA context uses memory.
"""

import torch

# These errors mean that another process occupies the GPU, not that the GPU is broken.
_BUSY_MESSAGES = ("out of memory", "busy or unavailable", "ALLOC_FAILED")


def check_device(device: torch.device) -> None:
    """Raise RuntimeError if a convolution or a matrix product on `device` fails or is incorrect."""
    pixels = torch.ones(2, 3, 28, 28, device=device)
    patches = torch.conv2d(pixels, torch.ones(8, 3, 14, 14, device=device), stride=14)
    rows = patches.flatten(1) / (3 * 14 * 14)
    if abs((rows @ rows.T).mean().item() - rows.shape[1]) > 0.1:
        raise RuntimeError("a convolution and a matrix product gave an incorrect result")


if __name__ == "__main__":
    torch.cuda.init()
    for index in range(torch.cuda.device_count()):
        try:
            check_device(torch.device("cuda", index))
        except RuntimeError as error:
            if not any(message in str(error) for message in _BUSY_MESSAGES):
                print(f"GPU {index}: {str(error).strip().splitlines()[0]}")
