"""TRIDENT Sweep: tune models that recognise attribute-object pairs they never saw together."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trident.api import SweepResult, load_sweep, run_sensitivity, run_sweep
    from trident.errors import InputError, RunError
    from trident.inference.recognizer import Match, Prediction, Recognizer, Tag

__version__ = "0.3.0"
__all__ = [
    "InputError",
    "Match",
    "Prediction",
    "Recognizer",
    "RunError",
    "SweepResult",
    "Tag",
    "load_sweep",
    "run_sensitivity",
    "run_sweep",
]

_MODULES = {
    **dict.fromkeys(["SweepResult", "load_sweep", "run_sensitivity", "run_sweep"], "trident.api"),
    **dict.fromkeys(["InputError", "RunError"], "trident.errors"),
    **dict.fromkeys(["Match", "Prediction", "Recognizer", "Tag"], "trident.inference.recognizer"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, because torch takes seconds and `trident --help` must be fast."""
    if name not in _MODULES:
        raise AttributeError(f"module 'trident' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
