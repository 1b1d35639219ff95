import sys

import pytest

from trident.families import plugin_code, registry


@pytest.fixture(autouse=True)
def unload_plugins(monkeypatch):
    """Each test starts as a new process does, with no plugin loaded."""
    monkeypatch.setattr(registry, "_plugins", {})
    monkeypatch.setattr(plugin_code, "_finder", plugin_code._LocalModuleFinder())
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in ("layers", "lab", "lab.layers", "my_package", "method"):
        sys.modules.pop(name, None)
