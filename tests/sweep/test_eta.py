import re
from types import SimpleNamespace

import pytest

from tests.sweep.fake_families import make_multi_family_manifest
from tests.sweep.fake_sweep import BACKBONES, make_manifest, open_state, replace_search
from tests.sweep.in_process import run_schedule
from trident.backbones.spec import BackboneSpec
from trident.presets.resolve import resolve_config
from trident.sweep.eta import count_runnable_runs, describe_omitted_families, estimate_seconds_left
from trident.sweep.stages.confirm import schedule_candidates, schedule_deferred_references


def test_eta_counts_future_runs(run_search):
    manifest = make_manifest(trials=5, confirm_top=2, confirm_seeds=2, prune=False)
    state = run_search(manifest, max_jobs=1)
    assert estimate_seconds_left(manifest.config, state.sweep, state.runs) == (4 + 4 + 1) * 8
    state.sweep.slots = 2
    assert estimate_seconds_left(manifest.config, state.sweep, state.runs) == (4 + 4 + 1) * 8 / 2


def test_eta_uses_observed_run_length(run_search):
    manifest = make_manifest(trials=5, confirm_top=2, confirm_seeds=1, epochs=50, prune=False)
    state = run_search(manifest, max_jobs=2)
    del state.trials["trident"][1].history[10:]
    assert estimate_seconds_left(manifest.config, state.sweep, state.runs) == (3 + 2) * 10


@pytest.mark.parametrize("trials", [None, 20])
@pytest.mark.parametrize("portfolio", [(), ({"smoothing": 0.2}, {"smoothing": 0.1})], ids=len)
def test_eta_is_within_factor_after_a_fifth_of_the_work(run_search, trials, portfolio):
    manifest = make_manifest(
        trials=trials, epochs=20, confirm_top=3, confirm_seeds=3, defaults={"lr": 0.1}
    )
    manifest = replace_search(manifest, portfolio=portfolio, defers_references=True)
    state, estimates = open_state(run_search(manifest, max_jobs=0).directory, manifest), []

    def record_estimates(schedule):
        for run in schedule:
            eta = estimate_seconds_left(manifest.config, state.sweep, state.runs)
            estimates.append((state.sweep.seconds_spent, eta))
            yield run

    run_schedule(state, record_estimates(schedule_candidates(manifest, BACKBONES, state)))
    run_schedule(state, record_estimates(schedule_deferred_references(manifest.config, state)))
    total = state.sweep.seconds_spent
    ratios = [eta / (total - spent) for spent, eta in estimates if total / 5 <= spent < total]
    assert 1 / 1.5 <= min(ratios) <= max(ratios) <= 1.5


def test_eta_covers_every_family(run_search):
    families = ["plain", "cited", "unseeded", "small"]
    manifest = make_multi_family_manifest(families, trials=4, confirm_seeds=2, prune=False)
    state = run_search(manifest, max_jobs=12)  # until the space of "small" is exhausted
    eta_seconds = estimate_seconds_left(manifest.config, state.sweep, state.runs)
    epoch_count = sum(len(run.history) for run in state.runs.values())
    runnable_count = count_runnable_runs(manifest.config, state.sweep, state.runs)
    assert runnable_count == 2 + 2  # two trials, and the second seed of two references

    finished = run_search(manifest)
    # Whether an unfinished search's default config is among its best trials is not yet known.
    seconds_left = sum(len(run.history) for run in finished.runs.values()) - epoch_count
    assert seconds_left - 2 * 8 <= eta_seconds <= seconds_left


def test_cpu_sweep_says_what_lora_would_cost():
    def describe_cost(image_count, has_gpu=False, **flags):
        split = SimpleNamespace(images=range(image_count))
        prepared = SimpleNamespace(
            dataset=SimpleNamespace(train=split, val=split),
            backbones={"vit": SimpleNamespace(spec=BackboneSpec(768, 12, 14, 768))},
        )
        config = resolve_config({"dataset": "photos", **flags}, has_gpu=has_gpu)
        return describe_omitted_families(config, prepared)

    assert re.search(r"LoRA was left out.* 19 runs of 1 min.*trident.* lora", describe_cost(1))
    assert " runs of 1 min" not in describe_cost(10**6)
    assert describe_cost(1, has_gpu=True) is None and describe_cost(1, family="trident") is None
