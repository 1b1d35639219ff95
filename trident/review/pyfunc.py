"""The loader module that MLflow models of release 0.1 name. It must stay at this path."""

from trident.tracking.pyfunc import _load_pyfunc

__all__ = ["_load_pyfunc"]
