"""Runs schedules through the real scheduler and worker logic, in this process and without Ray."""

from dataclasses import replace

from tests.sweep.fake_sweep import FakeTrainer, make_fake_data, save_fake_model
from trident.cluster.cache import share_value
from trident.cluster.storage import DirectoryStorage
from trident.sweep.jobs import WorkerSetup
from trident.sweep.scheduler import Scheduler
from trident.sweep.stages.select import select_best_groups
from trident.sweep.study import Pruner
from trident.sweep.worker import JobAttempt


class OneSecondTrainer(FakeTrainer):
    """Reports a duration of one second for each epoch."""

    def iter_epochs(self):
        for result in super().iter_epochs():
            self.history[-1] = replace(result, seconds=1.0)
            yield self.history[-1]


def run_schedule(state, schedule, max_jobs=1000, max_reports=10_000, prune=True):
    """Train one job at a time. At `max_reports`, the active job saves a checkpoint and stops."""
    files = DirectoryStorage(str(state.directory))
    data = share_value(make_fake_data(state.directory.parent), None)
    scheduler = Scheduler(state, schedule, Pruner() if prune else None, files.remove)
    try:
        while (max_jobs := max_jobs - 1) >= 0 and scheduler.has_ready_job():
            job = scheduler.pop_job()
            setup = WorkerSetup(OneSecondTrainer, save_fake_model, {job.data_key: data}, files)
            attempt = JobAttempt(job, setup)
            scheduler.handle_start(job)
            while scheduler.active_jobs:
                if (max_reports := max_reports - 1) < 0:
                    attempt.save_checkpoint()
                    return state
                report = attempt.train_until_report()
                state.sweep.seconds_spent += len(report.epochs)
                scheduler.handle_report(job, report)
    finally:
        state.suspend_runs()
    return state


def finalize_winner(manifest, state):
    """Record TRIDENT's best candidate as the winner, without a test or an export."""
    best_groups = select_best_groups(manifest.config, state)
    state.record_selection(best_groups["trident"], best_groups, {})
    state.finalize_best_model()
    state.finish_launch()
    return state.sweep.winner


def get_candidate_seeds(state):
    return {
        group: [run.settings["seed"] for run in state.get_candidate_runs(group)]
        for group in state.sweep.confirmation
    }
