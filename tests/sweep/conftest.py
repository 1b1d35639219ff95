from types import SimpleNamespace

import pytest

from tests.sweep.fake_sweep import BACKBONES, open_state
from tests.sweep.in_process import run_schedule
from trident.sweep.stages.confirm import schedule_candidates


@pytest.fixture
def run_search(tmp_path, monkeypatch):
    """A function that runs a manifest's search and confirmation in tmp_path/NAME, without Ray."""
    # Only the fake epochs count towards --hours, so that a busy machine changes no result.
    monkeypatch.setattr("trident.sweep.state.time", SimpleNamespace(monotonic=lambda: 0.0))

    def run_search(manifest, name="sweep", **limits):
        state = open_state(tmp_path / name, manifest)
        schedule = schedule_candidates(manifest, BACKBONES, state)
        return run_schedule(state, schedule, prune=manifest.config.options.prune, **limits)

    return run_search
