"""Turns a schedule's runs into jobs, and decides whether each continues, is retried or ends."""

import logging
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from trident.errors import RunError
from trident.records import WORD_VECTORS, RunRecord, RunState
from trident.sweep.jobs import (
    MEMORY_ADVICE,
    WORKER_DIED,
    DataKey,
    Failure,
    Job,
    JobReport,
    get_checkpoint_key,
    get_model_key,
)
from trident.sweep.stages import Schedule
from trident.sweep.state import SweepState
from trident.sweep.study import Pruner

MAX_WORKER_DEATHS = 4  # for one run, without a new epoch in between
MAX_STORAGE_FAILURES = 3
FAIL_FAST_RUN_COUNT = 3  # if a family's first runs in a stage fail alike, so would the rest

logger = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        state: SweepState,
        schedule: Schedule,
        pruner: Pruner | None,
        discard_file: Callable[[str], None],
    ) -> None:
        self._state, self._schedule, self._pruner = state, schedule, pruner
        self._discard_file = discard_file
        self._queue: deque[RunRecord] = deque()
        self._worker_deaths: Counter[str] = Counter()
        self._storage_failures: Counter[str] = Counter()
        # Both by family and stage. Once a run has completed, failures are due to their configs.
        self._first_runs: dict[tuple[str, str], list[RunRecord]] = defaultdict(list)
        self._has_completed = {
            (run.family, run.stage) for run in state.runs.values() if run.state == "COMPLETE"
        }
        self.active_jobs: dict[str, Job] = {}
        self.gpu_errors: list[str] = []  # one for each faulty GPU

    def has_ready_job(self) -> bool:
        if not self._queue:
            for run in self._schedule:
                if run is None:
                    break
                if not run.finished and run.name not in self.active_jobs:
                    self._queue.append(run)
                    break
        return bool(self._queue)

    def pop_job(self) -> Job:
        run = self._queue.popleft()
        search = self._state.sweep.searches.get(run.family)
        is_prunable = search and run.stage == "search" and not search.is_reference_trial(run)
        has_static_vectors = search is not None and run.group == search.prefix + WORD_VECTORS
        job = self.active_jobs[run.name] = Job(
            run.name,
            run.family,
            run.settings,
            DataKey(run.backbone, run.split, has_static_vectors),
            self._pruner.get_rung_epochs(run.planned_epochs)
            if self._pruner and is_prunable
            else (),
            get_checkpoint_key(run),
            get_model_key(run) if run.keeps_model else None,
        )
        if (
            run.stage in ("search", "ablation")
            and (run.family, run.stage) not in self._has_completed
        ):
            first_runs = self._first_runs[run.family, run.stage]
            if len(first_runs) < FAIL_FAST_RUN_COUNT and run not in first_runs:
                first_runs.append(run)
        return job

    def handle_start(self, job: Job) -> None:
        self._state.set_run_state(self._state.runs[job.name], "RUNNING")

    def handle_report(self, job: Job, report: JobReport) -> None:
        """Afterwards, `job` is in `active_jobs` only if it should continue."""
        state, run = self._state, self._state.runs[job.name]
        epoch_count = len(run.history)
        state.add_epochs(run, report.epochs, report.host, report.device)
        if has_progressed := len(run.history) > epoch_count:
            del self._worker_deaths[run.name]
        if report.failure:
            self._handle_failure(run, report.failure)
        elif report.is_complete:
            self._finish_run(run, "COMPLETE")
        elif (
            self._pruner
            and has_progressed
            and len(run.history) in job.rung_epochs
            and self._pruner.should_prune(run, state.trials[run.family], state.sweep.metric)
        ):
            self._finish_run(run, "PRUNED")

    def handle_worker_death(self, job: Job) -> None:
        run = self._state.runs[job.name]
        self._worker_deaths[run.name] += 1
        if self._worker_deaths[run.name] < MAX_WORKER_DEATHS:
            self._retry_run(run)
        else:
            message = f"{WORKER_DIED} {MAX_WORKER_DEATHS} times without progress"
            self._fail_run(run, f"{message}, perhaps from lack of memory. {MEMORY_ADVICE}")

    def _handle_failure(self, run: RunRecord, failure: Failure) -> None:
        logger.error("%s on %s: %s", run.name, run.host, failure.traceback)
        if failure.category == "run":
            self._fail_run(run, failure.message)
            return
        self._retry_run(run)
        if failure.category == "device":
            self.gpu_errors.append(f"{run.host}, {failure.message}")
            self._state.set_note("gpus", f"Runs were moved off {'; '.join(self.gpu_errors)}")
            return
        self._storage_failures[run.name] += 1
        if self._storage_failures[run.name] >= MAX_STORAGE_FAILURES:
            raise RunError(
                f"{run.name} cannot read or write its files on {run.host}: {failure.message}\n"
                "If a disk is full, free some space. Then run the same command to resume."
            )

    def _retry_run(self, run: RunRecord) -> None:
        del self.active_jobs[run.name]
        self._state.set_run_state(run, "WAITING")
        self._queue.appendleft(run)

    def _finish_run(self, run: RunRecord, state: RunState, error: str | None = None) -> None:
        self._state.set_run_state(run, state, error)
        self._discard_file(self.active_jobs.pop(run.name).checkpoint_key)

    def _fail_run(self, run: RunRecord, error: str) -> None:
        self._finish_run(run, "FAIL", error)
        first_runs = self._first_runs[run.family, run.stage]
        errors = [re.sub(r"[\d.]+", "", first.error) for first in first_runs if first.error]
        if len(errors) == FAIL_FAST_RUN_COUNT and len(set(errors)) == 1 and run in first_runs:
            raise self._state.record_fatal_error(
                f"The first {FAIL_FAST_RUN_COUNT} runs of {run.family} all failed alike: {error}"
            )
