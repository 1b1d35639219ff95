"""The sweep's search from a cold start, beside Ray Tune's stock searches and random search.

    python benchmarks/search.py CURVES.json ... [--budget EPOCHS] [--seeds N] [--method NAME ...]

Each file is a task that benchmarks/curves.py recorded, and a surrogate replaces training. Every
method starts from the task's first config, runs one trial at a time, and sees the scores with 1%
noise. Its result is the noiseless final score of its best trial so far, as a mean over seeds.
`epochs` is how many it needs to reach the result of "stock" after the whole budget.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import make_dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import optuna
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search.optuna import OptunaSearch
from surrogate import CurveSurrogate

from trident.config.run import RunConfig
from trident.records import EpochResult, RunRecord
from trident.sweep.run_store import merge_epochs
from trident.sweep.study import (
    EXPLORATORY_TRIAL_COUNT,
    Params,
    Pruner,
    Sampler,
    build_distributions,
    silence_optuna,
)

_SCORE_NOISE = 0.01  # relative, as between seeds


class Search(Protocol):
    def start_trial(self) -> Params: ...

    def report_epoch(self, epoch: int, score: float, is_last: bool) -> bool:
        """Return whether the current trial continues."""


class SweepSearch:
    """The sampler and the pruner of `trident sweep`."""

    def __init__(
        self,
        task: CurveSurrogate,
        seed: int,
        exploratory_count: int = EXPLORATORY_TRIAL_COUNT,
        **sampler_options: Any,
    ) -> None:
        fields = [(name, type(value), value) for name, value in task.default_params.items()]
        config_class = make_dataclass(
            "Config", fields, bases=(RunConfig,), frozen=True, kw_only=True
        )
        self._task, self._sampler, self._pruner = task, Sampler(**sampler_options), Pruner()
        self._exploratory_count = exploratory_count
        self._base, self._trials = config_class(seed=seed), list[RunRecord]()

    def start_trial(self) -> Params:
        params = self._task.default_params
        if self._trials:
            params = self._sampler.propose_params(self._base, self._task.space, self._trials)
        name, settings = str(len(self._trials)), vars(self._base.replace(**params))
        run = RunRecord(name, "search", name, "RUNNING", settings, params)
        run.planned_epochs = self._task.max_epochs
        run.is_exploratory = 0 < len(self._trials) <= self._exploratory_count
        self._trials.append(run)
        return params

    def report_epoch(self, epoch: int, score: float, is_last: bool) -> bool:
        run, pruner = self._trials[-1], self._pruner
        merge_epochs(run, [EpochResult(epoch, {}, {"auc": score}, 1, 0)], "auc")
        is_rung = epoch in pruner.get_rung_epochs(self._task.max_epochs)
        if is_last:
            run.state = "COMPLETE"
        elif is_rung and pruner.should_prune(run, self._trials, "auc"):
            run.state = "PRUNED"
        return not run.finished


class TuneSearch:
    """Ray Tune's own searcher and scheduler, called as its controller calls them."""

    def __init__(
        self,
        task: CurveSurrogate,
        seed: int,
        sampler_class: Callable[..., Any] = optuna.samplers.TPESampler,
        **asha_options: Any,
    ) -> None:
        np.random.seed(seed)  # ASHA draws brackets from the global generator
        space, objective = build_distributions(task.space), {"metric": "auc", "mode": "max"}
        self._searcher = OptunaSearch(
            space,
            points_to_evaluate=[task.default_params],
            sampler=sampler_class(seed=seed),
            **objective,
        )
        self._scheduler = ASHAScheduler(max_t=task.max_epochs, **objective, **asha_options)
        self.trial_id = "0"  # this object stands for the current trial

    def start_trial(self) -> Params:
        self.trial_id = str(int(self.trial_id) + 1)
        self._scheduler.on_trial_add(None, self)
        return self._searcher.suggest(self.trial_id)

    def report_epoch(self, epoch: int, score: float, is_last: bool) -> bool:
        result = {"auc": score, "training_iteration": epoch}
        decision = self._scheduler.on_trial_result(None, self, result)
        if is_last or decision == FIFOScheduler.STOP:
            self._searcher.on_trial_complete(self.trial_id, result)
            return False
        self._searcher.on_trial_result(self.trial_id, result)
        return True


_random_search = partial(TuneSearch, sampler_class=optuna.samplers.RandomSampler)
METHODS: dict[str, Callable[[CurveSurrogate, int], Search]] = {
    "stock": TuneSearch,  # OptunaSearch and ASHAScheduler, with their defaults
    "sweep": SweepSearch,
    "sweep, no exploration": partial(SweepSearch, exploratory_count=0),
    "sweep, wider exploration": partial(SweepSearch, startup_trials=13, exploratory_count=12),
    # A prior: proposals stay near the best trial so far, as they do after a portfolio.
    "sweep, trust region": partial(SweepSearch, use_trust_region=True, exploratory_count=0),
    "stock, grace 4": partial(TuneSearch, grace_period=4),
    "stock, GP": partial(TuneSearch, sampler_class=optuna.samplers.GPSampler),
    "stock, Hyperband": partial(TuneSearch, brackets=2),
    "random, ASHA": _random_search,
    "random": lambda task, seed: _random_search(task, seed, grace_period=task.max_epochs),
}


def iter_results(task: CurveSurrogate, search: Search, seed: int) -> Iterator[float]:
    """Yield the search's result after each epoch."""
    random, best_score, result = np.random.default_rng(seed), -1.0, 0.0
    while True:
        curve = task.predict_curve(search.start_trial())
        for epoch, score in enumerate(curve * random.normal(1, _SCORE_NOISE), 1):
            if score > best_score:
                best_score, result = score, curve[-1]
            yield result
            if not search.report_epoch(epoch, float(score), epoch == len(curve)):
                break


def measure_method(task: CurveSurrogate, name: str, budget: int, seed_count: int) -> np.ndarray:
    """Return seeds × epochs results."""
    searches = (iter_results(task, METHODS[name](task, seed), seed) for seed in range(seed_count))
    return np.array([list(islice(results, budget)) for results in searches])


@silence_optuna()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("curves", type=Path, nargs="+")
    parser.add_argument("--budget", type=int, default=120)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--method", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for task in map(CurveSurrogate, args.curves):
        print(f"{task.name}: surrogate rank correlation {task.cross_validate():.2f}")
        target = None
        for name in dict.fromkeys(["stock", *args.method]):
            start = time.process_time()
            results = 100 * measure_method(task, name, args.budget, args.seeds)
            means, error = results.mean(0), results[:, -1].std(ddof=1) / args.seeds**0.5
            target = target or means[-1]
            epochs = next((str(i) for i, mean in enumerate(means, 1) if mean >= target), "never")
            print(
                f"  {name:24} half budget {means[args.budget // 2 - 1]:5.1f}"
                f"  whole {means[-1]:5.1f} ± {error:.1f}  epochs {epochs:>5}"
                f"  ({time.process_time() - start:.0f} CPU s)",
                flush=True,
            )


if __name__ == "__main__":
    main()
