"""A sweep's run records: in memory, in runs/, and as trials in study.log.

A run's creation and its end are written at once. Its epochs are written at the next `flush`, so
that the driver does not wait for the disk on every report.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from trident.config.run import RunConfig, RunSpec
from trident.config.space import SearchSpace
from trident.families.registry import get_family
from trident.records import (
    ENSEMBLE,
    EpochResult,
    Metrics,
    RunRecord,
    RunState,
    Stage,
    World,
    get_best_epoch,
    get_outcomes_path,
    get_run_path,
    get_trials,
    read_runs,
    write_run,
)
from trident.sweep.study import StudyJournal


class RunStore:
    def __init__(
        self,
        directory: Path,
        metric: str,
        spaces: Mapping[str, SearchSpace],
        restarted_families: Collection[str],
    ) -> None:
        """`spaces` is by searched family. The runs of `restarted_families` are deleted."""
        self.directory, self._metric, self._spaces = directory, metric, spaces
        self.runs = read_runs(directory)
        self._dirty_runs: set[str] = set()
        for partial_file in directory.glob("runs/.*.json.*.partial"):  # left by a kill
            partial_file.unlink()
        self._delete_runs([run for run in self.runs.values() if run.family in restarted_families])
        self.trials = {family: get_trials(self.runs, family) for family in spaces}
        self._journal: StudyJournal | None = None  # until the first `flush`

    def get_stage_runs(self, stage: Stage) -> list[RunRecord]:
        return [run for run in self.runs.values() if run.stage == stage]

    def get_confirmation_runs(self, group: str) -> list[RunRecord]:
        """Return the group's runs in the confirmation stage, by seed."""
        runs = (run for run in self.get_stage_runs("confirm") if run.group == group)
        return sorted(runs, key=lambda run: run.settings["seed"])

    def get_runs(self, names: Iterable[str]) -> list[RunRecord]:
        """Skip any name whose record has been deleted."""
        return [self.runs[name] for name in names if name in self.runs]

    def get_members(self, run: RunRecord) -> list[tuple[RunRecord, float]]:
        """Return an ensemble's runs with their weights. Any other run is its own only member."""
        if run.family != ENSEMBLE:
            return [(run, 1.0)]
        return [(member, run.params[member.name]) for member in self.get_runs(run.params)]

    def get_or_create_run(
        self,
        name: str,
        stage: Stage,
        group: str,
        spec: RunSpec,
        params: Mapping[str, Any] | None = None,
        number: int | None = None,
        *,
        keeps_model: bool = True,
        is_exploratory: bool = False,
    ) -> RunRecord:
        if name not in self.runs:
            family = get_family(spec.family)
            run = RunRecord(
                name,
                stage,
                group,
                "WAITING",
                dict(vars(spec.config)),
                dict(params or {}),
                number,
                family=spec.family,
                backbone=spec.backbone,
                split=spec.split,
                seeded=family.is_seeded,
                keeps_model=keeps_model,
                is_exploratory=is_exploratory,
                planned_epochs=spec.config.max_epochs,
                training_version=family.training_version,
            )
            self._delete_outcomes(name)  # of an earlier run whose record was deleted
            self._add_run(run)
        return self.runs[name]

    def create_ensemble(
        self, name: str, stage: Stage, weights: Mapping[str, float], config: RunConfig
    ) -> RunRecord:
        """Replace any ensemble of this name. `weights` is by run name."""
        members = self.get_runs(weights)
        formula = " + ".join(f"{weight:.3g} × {member}" for member, weight in weights.items())
        run = RunRecord(
            name,
            stage,
            ENSEMBLE,
            "WAITING",
            vars(config) | {"members": formula},
            dict(weights),
            family=ENSEMBLE,
            backbone=" + ".join(dict.fromkeys(member.backbone for member in members)),
            split=members[0].split,
            seeded=False,
        )
        self._add_run(run)
        return run

    def complete_ensemble(self, ensemble: RunRecord, val: Metrics) -> None:
        ensemble.val, ensemble.value = val, val[self._metric]
        self.set_run_state(ensemble, "COMPLETE")

    def add_epochs(
        self, run: RunRecord, epochs: Sequence[EpochResult], host: str, device: str | None
    ) -> None:
        merge_epochs(run, epochs, self._metric)
        run.host, run.device = host, device or run.device
        self._dirty_runs.add(run.name)

    def set_run_state(self, run: RunRecord, state: RunState, error: str | None = None) -> None:
        run.state, run.error = state, error
        if state == "FAIL":
            run.value = None
        self._dirty_runs.add(run.name)
        if run.finished:
            self._save_run(run)

    def set_test_metrics(self, run: RunRecord, metrics: Metrics) -> None:
        run.test = metrics
        self._save_run(run)

    def set_world_metrics(
        self, run: RunRecord, worlds: dict[World, dict[str, Metrics]], feasibility: dict[str, Any]
    ) -> None:
        run.worlds, run.feasibility = worlds, feasibility
        self._save_run(run)

    def reset_runs(self, runs: Sequence[RunRecord]) -> None:
        """Discard the results of `runs`, so that they train again."""
        for run in runs:
            run.history, run.best_epoch, run.value, run.val, run.test = [], None, None, None, None
            run.worlds, run.feasibility = {}, {}
            self._delete_outcomes(run.name)
            self.set_run_state(run, "WAITING")
        if any(run.stage == "search" for run in runs):  # Optuna cannot reopen a finished trial
            self._journal = None

    def flush(self) -> None:
        """Write the runs that have changed, and rebuild study.log if it is out of date."""
        for name in sorted(self._dirty_runs):
            self._save_run(self.runs[name])
        if self._journal is None:
            self._journal = StudyJournal(self.directory, self._spaces)
            for run in chain(*self.trials.values()):
                self._journal.update_trial(run)

    def _add_run(self, run: RunRecord) -> None:
        self._save_run(run)
        self.runs[run.name] = run
        if run.stage == "search":
            self.trials[run.family].append(run)
            self.trials[run.family].sort(key=lambda trial: trial.number or 0)

    def _save_run(self, run: RunRecord) -> None:
        write_run(self.directory, run)
        self._dirty_runs.discard(run.name)
        if run.stage == "search" and self._journal:
            self._journal.update_trial(run)

    def _delete_runs(self, runs: Iterable[RunRecord]) -> None:
        for run in runs:
            get_run_path(self.directory, run.name).unlink(missing_ok=True)
            self._delete_outcomes(run.name)
            self._dirty_runs.discard(run.name)
            del self.runs[run.name]

    def _delete_outcomes(self, run_name: str) -> None:
        for split_name in ("val", "test"):
            get_outcomes_path(self.directory, run_name, split_name).unlink(missing_ok=True)


def get_run_spec(run: RunRecord) -> RunSpec:
    config = get_family(run.family).config_class.from_dict(run.settings)
    return RunSpec(run.family, run.backbone, config, run.split)


def merge_epochs(run: RunRecord, epochs: Sequence[EpochResult], metric: str) -> None:
    """Add `epochs` to the run's history. A resumed run repeats those after its checkpoint."""
    for result in epochs:
        index = result.epoch - (run.history or epochs)[0].epoch
        stored = run.history[index] if index < len(run.history) else None
        if not stored or (stored.losses, stored.val) != (result.losses, result.val):
            run.history[index:] = [result]
    if best := get_best_epoch(run.history, metric):
        run.best_epoch, run.value, run.val = best.epoch, best.val[metric], best.val
