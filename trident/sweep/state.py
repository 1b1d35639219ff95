"""The state of a running sweep: its record, and the transitions between its stages."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from trident.config.sweep import SweepConfig
from trident.errors import RunError
from trident.families.registry import BASELINE_FAMILY, DEFAULT_FAMILY, get_family
from trident.records import (
    ENSEMBLE,
    Phase,
    RunRecord,
    RunTable,
    SearchRecord,
    Stage,
    SweepRecord,
    write_sweep,
)
from trident.sweep.descriptions import add_descriptions
from trident.sweep.directory import LOG_FILE
from trident.sweep.jobs import OUT_OF_MEMORY, WORKER_DIED
from trident.sweep.manifest import SweepManifest
from trident.sweep.run_store import RunStore, get_run_spec

RunGroups = Mapping[str, Sequence[RunRecord]]


class SweepState(RunStore):
    """Only this class changes or writes a sweep's records."""

    def __init__(
        self,
        directory: Path,
        sweep: SweepRecord,
        config: SweepConfig,
        *,
        is_search: bool = True,
        restarted_families: frozenset[str] = frozenset(),
    ) -> None:
        """`is_search` is False for a launch that only ablates, or varies settings."""
        spaces = {family: search.space for family, search in config.searches.items()}
        super().__init__(directory, sweep.metric, spaces, restarted_families)
        self.sweep, self._last_flush = sweep, time.monotonic()
        self._declare_families(config, restarted_families)
        self._requeue_stopped_runs(only_analyses=not is_search and sweep.kind == "sweep")
        sweep.report_top_k = list(config.options.report_top_k)
        sweep.kind = "sweep" if is_search else sweep.kind
        write_sweep(directory, sweep)  # first, so that the directory is recognised after a kill
        self.flush()

    def get_candidate_runs(self, *groups: str) -> list[RunRecord]:
        return self.get_runs(chain(*(self.sweep.confirmation.get(group, ()) for group in groups)))

    @property
    def candidate_groups(self) -> list[str]:
        """The candidates for the winner, without the ensemble and the deferred references."""
        excluded = {ENSEMBLE, *self.sweep.deferred_groups}
        return [group for group in self.sweep.confirmation if group not in excluded]

    def reset_outdated_runs(self, current: RunRecord) -> bool:
        """Reset the runs of an older training version that are compared with `current`.

        Call it for a run that is about to train. Returns whether there were any.
        """
        version, pool = get_family(current.family).training_version, _get_pool(current)
        outdated = [
            run
            for run in self.runs.values()
            if run.training_version < version and _get_pool(run) == pool
        ]
        if not outdated:
            return False
        if current.stage in ("screen", "search", "confirm") and self.sweep.kind == "sweep":
            self._reopen_selection()
        for run in outdated:
            run.settings, run.training_version = dict(vars(get_run_spec(run).config)), version
        self.reset_runs(outdated)
        self.set_note(
            "training_version",
            f"Runs of {current.family} from an earlier release were retrained, because its "
            "training has changed and their scores were not comparable with new ones.",
        )
        self.flush()
        return True

    def reset_mixed_versions(self, stages: Collection[Stage]) -> None:
        """Reset the older runs of `stages` where release 0.2 pooled them with its own."""
        pools: dict[tuple[str, Stage], dict[int, RunRecord]] = defaultdict(dict)
        for run in self.runs.values():
            if run.stage in stages:
                pools[_get_pool(run)][run.training_version] = run
        for runs_by_version in pools.values():
            if len(runs_by_version) > 1:
                self.reset_outdated_runs(runs_by_version[max(runs_by_version)])

    def set_locations(self, dataset: str, fingerprint: str, tracking_uri: str | None) -> None:
        """The data and the MLflow server may have moved since the last launch."""
        sweep = self.sweep
        sweep.dataset, sweep.provenance["data"] = dataset, fingerprint
        sweep.tracking_uri = tracking_uri or sweep.tracking_uri
        self.flush()

    def set_counts(self, counts: dict[str, dict[str, int]]) -> None:
        self.sweep.counts = counts

    def set_descriptions(self, manifest: SweepManifest) -> None:
        add_descriptions(self.sweep, manifest)

    def set_baseline_runs(self, runs: Sequence[RunRecord], labels: Mapping[str, str]) -> None:
        self.sweep.screen = {run.group: [run.name] for run in runs}
        self.sweep.labels |= labels

    def set_search_backbone(
        self, family: str, backbone: str, other_backbone: str | None = None
    ) -> None:
        search = self.sweep.searches[family]
        search.backbone, search.other_backbone = backbone, other_backbone
        self.flush()

    def set_trial_count(self, family: str, count: int) -> None:
        self.sweep.searches[family].trial_count = count

    def reopen_search(self, family: str, default_group: str | None) -> None:
        self.sweep.searches[family].default_group = default_group
        self._reopen_selection()

    def set_candidates(self, groups: RunGroups) -> None:
        """Withdraw the winner if any candidate has a new or an unfinished run."""
        sweep, table = self.sweep, _to_table({g: runs for g, runs in groups.items() if runs})
        previous = {group: set(sweep.confirmation[group]) for group in self.candidate_groups}
        is_unchanged = previous == {group: set(names) for group, names in table.items()}
        is_unchanged &= all(run.finished for run in chain(*groups.values()))
        run_names = chain(*previous.values(), sweep.confirmation.get(ENSEMBLE, ()))
        has_all_records = all(name in self.runs for name in run_names)
        if sweep.winner and is_unchanged and has_all_records:
            return
        if not (is_unchanged and sweep.phase == "test"):
            self._withdraw_winner()
        sweep.confirmation = table
        self._enter_phase("test" if sweep.chosen else "confirm")

    def add_ensemble_candidate(self, ensemble: RunRecord) -> None:
        self.sweep.confirmation[ENSEMBLE] = [ensemble.name]

    def delete_ensemble(self) -> None:
        self.sweep.confirmation.pop(ENSEMBLE, None)
        self.set_note(ENSEMBLE, None)
        self._delete_runs(self.get_runs([ENSEMBLE]))

    def record_selection(
        self,
        winner: str,
        best_groups: Mapping[str, str],
        importance: Mapping[str, dict[str, float]],
    ) -> None:
        """`best_groups` is by role, and `importance` by searched family."""
        sweep = self.sweep
        sweep.chosen, sweep.families, sweep.splits = winner, dict(best_groups), {}
        for family, search in sweep.searches.items():
            search.importance = importance.get(family, {})
            if search.ablated_group != best_groups.get(family):  # it varied another config
                search.ablation, search.ablated_group = {}, None
            if search.sensitivity_center != best_groups.get(family):
                search.sensitivity, search.sensitivity_groups = {}, {}
                search.sensitivity_center = None
        self._enter_phase("test")

    def set_baseline(self, run: RunRecord) -> None:
        assert run.val and run.test
        self.sweep.baseline = {"val": run.val, "test": run.test}

    def set_calibration(self, calibration: Mapping[str, float]) -> None:
        self.sweep.calibration = dict(calibration)

    def set_provisional_model(self, run: RunRecord, note: str) -> None:
        self.sweep.provisional = run.name
        self.set_note("provisional", note)
        self.flush()

    def finalize_best_model(self) -> None:
        """Call it once the selected candidate is tested and exported."""
        self.sweep.winner, self.sweep.provisional = self.sweep.chosen, None
        self.set_note("provisional", None)
        self.flush()

    def set_deferred_references(self, groups: RunGroups) -> None:
        self.sweep.confirmation |= _to_table(groups)
        if not all(run.finished for run in chain(*groups.values())):
            self._enter_phase("reference")

    def set_ablation(
        self, family: str, groups: RunGroups, ablated_group: str | None, vectors_id: str | None
    ) -> None:
        search = self.sweep.searches[family]
        search.ablation, search.ablated_group = _to_table(groups), ablated_group
        self.sweep.ablation_vectors = vectors_id
        self._enter_phase("ablation")

    def set_sensitivity(
        self, family: str, groups: RunGroups, groups_by_setting: dict[str, list[str]]
    ) -> None:
        search = self.sweep.searches[family]
        search.sensitivity, search.sensitivity_groups = _to_table(groups), groups_by_setting
        search.sensitivity_center = self.sweep.families[family]
        self._enter_phase("sensitivity")

    def set_splits(self, groups: RunGroups) -> None:
        self.sweep.splits = _to_table(groups)
        self._enter_phase("splits")

    def set_verdicts(self, verdicts: dict[str, Any]) -> None:
        self.sweep.verdicts = verdicts
        self.flush()

    def set_note(self, topic: str, sentence: str | None) -> None:
        self.sweep.notes.pop(topic, None)
        if sentence:
            self.sweep.notes[topic] = sentence

    def set_progress(self, slots: int, seconds_left: float | None) -> None:
        self.sweep.slots, self.sweep.seconds_left = slots, seconds_left

    def suspend_runs(self) -> None:
        """Record that nothing is training."""
        for run in self.runs.values():
            if run.state == "RUNNING":
                self.set_run_state(run, "WAITING")
        self.flush()

    def record_fatal_error(self, message: str) -> RunError:
        """Return the error to raise when failed runs leave the sweep unable to continue."""
        self.sweep.error = message
        self.flush()
        return RunError(
            f"{message}\nThe traceback is in {self.directory / LOG_FILE}. "
            "After you fix the cause, the same command retries the failed runs."
        )

    def finish_launch(self) -> None:
        sweep = self.sweep
        listed = {*sweep.ablation_run_names, *sweep.sensitivity_run_names}
        listed.update(*sweep.splits.values())
        # An earlier launch created these for candidates that have since been displaced.
        self._delete_runs(
            [r for r in self.runs.values() if not r.finished and r.name not in listed]
        )
        pending = {
            run.stage
            for run in self.get_runs(listed)
            if not run.finished
            or (run.state == "COMPLETE" and run.test is None and run.stage != "sensitivity")
        }
        sweep.seconds_left = None if pending else 0
        phases: tuple[Phase, ...] = ("ablation", "splits", "sensitivity")
        self._enter_phase(next((phase for phase in phases if phase in pending), "done"))

    def flush(self) -> None:
        super().flush()
        now = time.monotonic()
        self.sweep.seconds_spent += now - self._last_flush
        self._last_flush = now
        write_sweep(self.directory, self.sweep)

    def _declare_families(self, config: SweepConfig, restarted_families: frozenset[str]) -> None:
        sweep, searches = self.sweep, {}
        sweep.baseline_family = BASELINE_FAMILY
        sweep.labels |= {name: get_family(name).label for name in config.default_configs}
        for name, search in config.searches.items():
            if name in sweep.searches and name not in restarted_families:
                searches[name] = sweep.searches[name]
                continue
            family = get_family(name)
            declared_epochs = {
                reference: family.config_class(**family.references.get(reference, {})).max_epochs
                for reference in search.references
            }
            prefix = "" if name == DEFAULT_FAMILY else f"{name}-"
            searches[name] = SearchRecord(
                prefix, reference_epochs=declared_epochs, defers_references=search.defers_references
            )
        sweep.searches = searches
        if restarted_families:  # their deleted runs must be repeated, so the search is open again
            self._withdraw_winner()
            sweep.confirmation, sweep.phase = {}, "search"

    def _enter_phase(self, phase: Phase) -> None:
        self.sweep.phase = phase
        self.flush()

    def _reopen_selection(self) -> None:
        if self.sweep.phase != "search":
            self._withdraw_winner()
            self._enter_phase("search")

    def _withdraw_winner(self) -> None:
        sweep = self.sweep
        if sweep.chosen:
            sweep.earlier_winners.append(sweep.chosen)
        sweep.chosen = sweep.winner = None
        sweep.families, sweep.verdicts, sweep.calibration = {}, {}, {}

    def _requeue_stopped_runs(self, *, only_analyses: bool) -> None:
        sweep = self.sweep
        working = {
            family
            for family, trials in self.trials.items()
            if any(run.state in ("COMPLETE", "PRUNED") for run in trials)
        }
        for run in self.runs.values():
            # Failures that stopped the sweep had a common cause, which may be fixed now.
            was_fatal = sweep.error and (run.family not in working or run.stage == sweep.phase)
            # So may a lack of memory. An ordinary trial is not retried: the search has moved on.
            lacked_memory = run.keeps_model and (run.error or "").startswith(
                (OUT_OF_MEMORY, WORKER_DIED)
            )
            is_retried = (was_fatal or lacked_memory) and (
                run.stage in ("ablation", "sensitivity") or not only_analyses
            )
            if run.state == "RUNNING" or (run.state == "FAIL" and is_retried):
                self.set_run_state(run, "WAITING")
        sweep.error = None


def _get_pool(run: RunRecord) -> tuple[str, Stage]:
    """Runs of one pool are ranked or averaged together."""
    return run.family, "search" if run.stage == "confirm" else run.stage


def _to_table(groups: RunGroups) -> RunTable:
    return {group: [run.name for run in runs] for group, runs in groups.items()}
