"""A sweep's stages. Each creates only the runs that the records lack, so every launch resumes."""

from collections.abc import Iterable, Iterator

from trident.config.run import RunConfig
from trident.records import RunRecord

# A stage yields the runs to train, and None while it waits for the results of active runs.
Schedule = Iterator[RunRecord | None]


def wait_for_runs(runs: Iterable[RunRecord]) -> Schedule:
    runs = list(runs)
    yield from runs
    while not all(run.finished for run in runs):
        yield None


def interleave_schedules(schedules: Iterable[Schedule]) -> Schedule:
    """Take runs from `schedules` in turn, and wait only when all of them do."""
    active = list(schedules)
    while active:
        is_waiting = True
        for schedule in list(active):
            try:
                run = next(schedule)
            except StopIteration:
                active.remove(schedule)
                continue
            if run:
                is_waiting = False
                yield run
        if is_waiting and active:
            yield None


def list_new_seeds(config: RunConfig, count: int, offset: int = 0) -> list[int]:
    """Return seeds that differ from the search's. Each stage uses its own `offset`."""
    return [(config.seed + offset + index) % 2**31 for index in range(1, count + 1)]
