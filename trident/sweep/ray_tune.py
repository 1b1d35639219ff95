"""Executes a `Scheduler`'s jobs as Ray Tune trials. Tune holds no state that a resume needs."""

import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from trident.cluster.runtime import override_environment
from trident.interrupts import defer_interrupts, is_interrupt_deferred
from trident.sweep.jobs import Job, WorkerSetup
from trident.sweep.scheduler import Scheduler
from trident.sweep.worker import Worker

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # Tune's own snapshots are never read
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # `JobSearcher` enforces the limit, which can change
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def run_jobs(
    scheduler: Scheduler,
    setup: WorkerSetup,
    resources: Mapping[str, float],
    get_slot_count: Callable[[], int],
    on_event: Callable[[], None],
) -> None:
    """Train until `scheduler` has no more jobs, with at most `get_slot_count()` at once."""
    with (
        override_environment(_TUNE_ENVIRONMENT),
        _preserve_sigusr1_handler(),
        defer_interrupts(),
        tempfile.TemporaryDirectory() as storage_path,
    ):
        callback = JobCallback(scheduler, get_slot_count, on_event)
        tune.run(
            tune.with_parameters(Worker, setup=setup),
            name="trident",
            storage_path=storage_path,
            resources_per_trial=tune.PlacementGroupFactory([dict(resources)]),
            num_samples=-1,
            search_alg=JobSearcher(callback),
            scheduler=JobTrialScheduler(callback),
            callbacks=[callback],
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
        callback.raise_deferred_error()


@contextmanager
def _preserve_sigusr1_handler() -> Iterator[None]:
    """In the main thread, `tune.run` installs its own handler and never removes it."""
    handler = signal.getsignal(signal.SIGUSR1)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGUSR1) is not handler:
            signal.signal(signal.SIGUSR1, handler)


class JobCallback(tune.Callback):
    """Forwards Tune's events to the scheduler."""

    def __init__(
        self, scheduler: Scheduler, get_slot_count: Callable[[], int], on_event: Callable[[], None]
    ) -> None:
        self._scheduler, self._get_slot_count, self._on_event = scheduler, get_slot_count, on_event
        self._jobs: dict[str, Job] = {}  # the active ones, by Tune's trial id
        self._idle_trial_ids: set[str] = set()  # of the workers that occupy a faulty GPU
        self._deferred_error: Exception | None = None

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        """Tune would convert an error that is raised inside an event to a traceback string."""
        try:
            yield
        except Exception as error:
            self._deferred_error = self._deferred_error or error

    def raise_deferred_error(self) -> None:
        if self._deferred_error:
            raise self._deferred_error
        if is_interrupt_deferred():
            raise InterruptedError  # an Exception, so that Tune lets the workers checkpoint

    def suggest_job(self, trial_id: str) -> Any:
        scheduler = self._scheduler
        if scheduler.active_jobs and len(scheduler.active_jobs) >= self._get_slot_count():
            return None
        if not scheduler.has_ready_job():
            return None if scheduler.active_jobs else Searcher.FINISHED
        self._jobs[trial_id] = scheduler.pop_job()
        return {"job": self._jobs[trial_id]}

    def handle_result(self, trial: Trial, result: dict[str, Any]) -> str:
        """Return Tune's decision for `trial`."""
        if trial.trial_id in self._idle_trial_ids:
            is_busy = self._scheduler.active_jobs or self._scheduler.has_ready_job()
            return FIFOScheduler.CONTINUE if is_busy else FIFOScheduler.STOP
        job, report = self._jobs[trial.trial_id], result["report"]
        with self._defer_errors():
            self._scheduler.handle_report(job, report)
        if job.name in self._scheduler.active_jobs:
            return FIFOScheduler.CONTINUE
        del self._jobs[trial.trial_id]
        if report.failure and report.failure.category == "device":
            self._idle_trial_ids.add(trial.trial_id)
        # After a failure, the worker itself signals whether it is done or must be replaced.
        return FIFOScheduler.CONTINUE if report.failure else FIFOScheduler.STOP

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._scheduler.handle_start(self._jobs[trial.trial_id])

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        if result["done"] and trial.trial_id in self._jobs:  # Tune skips its scheduler for these
            self.handle_result(trial, result)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if trial.trial_id in self._idle_trial_ids:  # its node is gone, or its GPU can be retried
            self._scheduler.gpu_errors.pop()
        # SIGTERM to the process group kills the workers too, which must not count against a run.
        if (job := self._jobs.pop(trial.trial_id, None)) and not is_interrupt_deferred():
            with self._defer_errors():
                self._scheduler.handle_worker_death(job)

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        self.raise_deferred_error()
        self._on_event()


class JobSearcher(Searcher):
    def __init__(self, callback: JobCallback) -> None:
        super().__init__()
        self._callback = callback

    def suggest(self, trial_id: str) -> Any:
        return self._callback.suggest_job(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}


class JobTrialScheduler(FIFOScheduler):
    def __init__(self, callback: JobCallback) -> None:
        super().__init__()
        self._callback = callback

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        return self._callback.handle_result(trial, result)

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Tune starts pending trials itself. The base method scans every trial at every event."""
