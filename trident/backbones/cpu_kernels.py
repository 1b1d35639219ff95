"""Substitutes for two operators of a ViT block that are slow in bfloat16 on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MAX_UNFUSED_TOKEN_COUNT = 600  # unfused attention saves tokens² values for each head


def substitute_slow_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that has an effect only under autocast on a CPU."""
    is_affected = device.type == "cpu" and torch.is_autocast_enabled("cpu")
    return _KernelSubstitution() if is_affected else nullcontext()


class _KernelSubstitution(TorchFunctionMode):
    """Intercepts the functions, because each library wraps them in modules of its own."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.gelu:
            # Only the exact GELU uses oneDNN. The tanh approximation is within 5e-4 of it.
            return func(args[0])
        if func is functional.scaled_dot_product_attention and _is_plain_training(args, kwargs):
            query, key, value = args
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            return ((query * scale) @ key.mT).softmax(-1) @ value
        return func(*args, **kwargs)


def _is_plain_training(args: Sequence[Tensor], kwargs: dict[str, Any]) -> bool:
    """The fused kernel is the faster one in a forward pass alone."""
    return (
        len(args) == 3
        and args[0].requires_grad
        and args[0].shape[-2] <= _MAX_UNFUSED_TOKEN_COUNT
        and kwargs.get("attn_mask") is None
        and not any(map(kwargs.get, ("dropout_p", "is_causal", "enable_gqa")))
    )
