"""Groups of runs as table rows, the pairs of rows that are compared, and their stored verdicts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from trident.records import (
    FULL_MODEL,
    UNCHANGED,
    Metrics,
    RunRecord,
    RunTable,
    SearchRecord,
    SweepRecord,
    get_trials,
)
from trident.results.scores import (
    CONFIDENCE_LEVEL,
    Difference,
    MeanAndStd,
    estimate_difference,
    summarize_metrics,
)

SplitName = Literal["val", "test"]
TableName = Literal["results", "confirmation", "ablation", "splits", "sensitivity"]
Runs = Mapping[str, RunRecord]

SPLIT_NAMES: tuple[SplitName, ...] = ("val", "test")
SENSITIVITY_METRICS = ("auc", "best_hm")


@dataclass(frozen=True)
class Row:
    """The scores of one group of runs on one split."""

    group: str
    runs: tuple[RunRecord, ...]  # those that are complete, scored on the split and not outdated
    planned_count: int
    metrics: dict[str, MeanAndStd]  # empty if `runs` is
    difference: Difference | None = None  # in the objective, from the table's reference row

    @property
    def means(self) -> Metrics:
        return {name: score.mean for name, score in self.metrics.items()}

    @property
    def seeded(self) -> bool:
        return any(run.seeded for run in self.runs)


@dataclass(frozen=True)
class Comparison:
    """The score of `model` minus the score of `reference`."""

    table: TableName
    split: SplitName
    model: Row
    reference: Row
    level: float = CONFIDENCE_LEVEL
    metric: str | None = None  # None for the sweep's objective

    @property
    def key(self) -> str:
        """Its key in `SweepRecord.verdicts`."""
        scope = ", ".join(filter(None, (self.table, self.split, self.metric)))
        return f"{scope}: {self.model.group} against {self.reference.group}"

    @property
    def subject(self) -> dict[str, Any]:
        """The fields stored with a verdict. A change to any of them invalidates the verdict."""
        return {
            "table": self.table,
            "split": self.split,
            "model": self.model.group,
            "against": self.reference.group,
            "level": self.level,
            "runs": [run.name for run in self.model.runs + self.reference.runs],
        } | ({"metric": self.metric} if self.metric else {})

    def pair_runs(self) -> list[tuple[RunRecord, RunRecord]]:
        """Return the pairs that share a split and a seed. An unseeded run matches every seed."""
        ignore_seed = self.table == "splits" or not (self.model.seeded and self.reference.seeded)
        return [
            (run, other)
            for run in self.model.runs
            for other in self.reference.runs
            if run.split == other.split
            and (ignore_seed or run.settings["seed"] == other.settings["seed"])
        ]


def find_outdated_runs(runs: Iterable[RunRecord]) -> set[str]:
    """Return the names of the `runs` whose family has a newer training version among `runs`."""
    by_version = sorted(runs, key=lambda run: run.training_version)
    newest = {run.family: run.training_version for run in by_version}
    return {run.name for run in by_version if run.training_version < newest[run.family]}


def get_table_runs(table: RunTable, runs: Runs) -> list[RunRecord]:
    return [runs[name] for names in table.values() for name in names if name in runs]


def get_current_trials(runs: Runs, family: str) -> list[RunRecord]:
    """Return the trials of `family` that have its newest training version, by number."""
    trials = get_trials(runs, family)
    outdated = find_outdated_runs(trials)
    return [run for run in trials if run.name not in outdated]


def build_rows(table: RunTable, runs: Runs, split: SplitName) -> dict[str, Row]:
    """Return a row for each group of `table`, counting only each family's newest version."""
    rows, outdated = {}, find_outdated_runs(get_table_runs(table, runs))
    for group, names in table.items():
        current = (runs[name] for name in names if name in runs and name not in outdated)
        scored = tuple(run for run in current if run.state == "COMPLETE" and getattr(run, split))
        metrics = summarize_metrics([getattr(run, split) for run in scored])
        rows[group] = Row(group, scored, len(names), metrics)
    return rows


def sort_rows(rows: Iterable[Row], metric: str) -> list[Row]:
    """Return `rows` by descending `metric`, with the empty rows last."""
    return sorted(rows, key=lambda row: -row.means.get(metric, -1))


def get_baseline_group(sweep: SweepRecord) -> str:
    """Return the name of `sweep.baseline` in stored verdicts, when no candidate represents it."""
    return f"{sweep.baseline_family}-probe"


def get_best_groups(sweep: SweepRecord) -> dict[str, str]:
    """Return the best candidate of each role, including the baseline."""
    if sweep.baseline and sweep.baseline_family not in sweep.families:
        return sweep.families | {sweep.baseline_family: get_baseline_group(sweep)}
    return sweep.families


def build_candidate_rows(sweep: SweepRecord, runs: Runs, split: SplitName) -> dict[str, Row]:
    """Return the confirmation's rows, plus the baseline's if it is not a candidate."""
    table = dict(sweep.confirmation)
    if sweep.baseline and sweep.baseline_family not in sweep.families:
        name = get_baseline_group(sweep)
        baseline = RunRecord(name, "screen", name, "COMPLETE", {}, seeded=False)
        baseline.val, baseline.test = sweep.baseline["val"], sweep.baseline.get("test")
        baseline.family = sweep.baseline_family
        baseline.backbone = next((search.backbone or "" for search in sweep.searches.values()), "")
        table[name], runs = [name], {**runs, name: baseline}
    return build_rows(table, runs, split)


def list_untuned_groups(search: SearchRecord) -> list[str]:
    """Return the groups of the reference configs and of the default config."""
    return search.reference_groups + ([search.default_group] if search.default_group else [])


def list_comparisons(sweep: SweepRecord, runs: Runs) -> list[Comparison]:
    """Return every comparison of the sweep that has results on both sides."""
    rows = build_candidate_rows(sweep, runs, "test")
    pairs: list[tuple[str | None, str | None]] = [(sweep.winner or sweep.chosen, g) for g in rows]
    first_best = sweep.families.get(next(iter(sweep.searches), ""))
    for family, search in sweep.searches.items():
        pairs += [
            (sweep.families.get(family), g) for g in (first_best, *list_untuned_groups(search))
        ]
    comparisons = [
        comparison
        for group, reference in dict.fromkeys(pairs)
        if (comparison := create_comparison("results", "test", rows, group, reference))
    ]
    for search in sweep.searches.values():
        for split in SPLIT_NAMES:
            comparisons += _compare_ablation(search, runs, split)[1]
        comparisons += compare_sensitivity(search, runs)[1]
    return comparisons + _compare_confirmation(sweep, runs)[1] + _compare_splits(sweep, runs)[1]


def create_comparison(
    table: TableName,
    split: SplitName,
    rows: Mapping[str, Row],
    group: str | None,
    reference: str | None,
    level: float = CONFIDENCE_LEVEL,
) -> Comparison | None:
    """Return `group` against `reference`, or None if they are equal or either has no result."""
    row, reference_row = rows.get(group or ""), rows.get(reference or "")
    if group != reference and row and row.runs and reference_row and reference_row.runs:
        return Comparison(table, split, row, reference_row, level)
    return None


def get_difference(sweep: SweepRecord, comparison: Comparison) -> Difference | None:
    """Return the gap between the two scores that a table prints, with its stored interval.

    A significance test estimates the same gap on the exact curve, which no table prints.
    """
    if (stored := get_stored_difference(sweep, comparison)) is None:
        return None
    metric = comparison.metric or sweep.metric
    if comparison.table == "splits":  # a split that only one side has would bias the gap
        return stored.replace_mean((compare_over_seeds(comparison, metric) or stored).mean)
    return stored.replace_mean(comparison.model.means[metric] - comparison.reference.means[metric])


def get_stored_difference(sweep: SweepRecord, comparison: Comparison) -> Difference | None:
    """Return the stored result of `comparison`, or None if it is missing or out of date."""
    if not sweep.verdicts:  # release 0.1 stored neither verdicts nor per-image outcomes
        metric = comparison.metric or sweep.metric
        return compare_over_seeds(comparison, metric) if sweep.phase == "done" else None
    stored = sweep.verdicts.get(comparison.key, {})
    return Difference.from_dict(stored) if comparison.subject.items() <= stored.items() else None


def compare_over_seeds(comparison: Comparison, metric: str) -> Difference | None:
    """Return the difference in `metric` from run records alone, or None if no seed is shared."""
    gaps = [
        getattr(run, comparison.split)[metric] - getattr(other, comparison.split)[metric]
        for run, other in comparison.pair_runs()
    ]
    return estimate_difference(gaps, comparison.level) if gaps else None


def get_confirmation_reference(sweep: SweepRecord) -> str | None:
    """Return the first searched family's first reference config, or else the winner."""
    first_search = next(iter(sweep.searches.values()), SearchRecord())
    confirmed = (group for group in first_search.reference_groups if group in sweep.confirmation)
    return next(confirmed, sweep.winner or sweep.chosen)


def get_confirmation_rows(sweep: SweepRecord, runs: Runs) -> list[Row]:
    """Return the candidates on validation, each against `get_confirmation_reference`."""
    return _attach_differences(sweep, *_compare_confirmation(sweep, runs))


def get_ablation_rows(sweep: SweepRecord, runs: Runs, family: str, split: SplitName) -> list[Row]:
    """Return the variants of `family`, each against its full model and named without the prefix."""
    search = sweep.searches[family]
    rows = _attach_differences(sweep, *_compare_ablation(search, runs, split))
    return [replace(row, group=row.group.removeprefix(search.prefix)) for row in rows]


def select_ablation_rows(
    sweep: SweepRecord, runs: Runs, family: str
) -> tuple[SplitName, list[Row]]:
    """Return the test rows if every finished run has been tested, and else the validation rows."""
    val, test = (get_ablation_rows(sweep, runs, family, split) for split in SPLIT_NAMES)
    is_tested = [row.runs for row in val] == [row.runs for row in test]
    return ("test", test) if is_tested else ("val", val)


def get_split_rows(sweep: SweepRecord, runs: Runs) -> list[Row]:
    """Return the candidates over the additional splits, each against the winner."""
    return _attach_differences(sweep, *_compare_splits(sweep, runs))


_ComparedRows = tuple[dict[str, Row], list[Comparison]]


def compare_sensitivity(search: SearchRecord, runs: Runs) -> _ComparedRows:
    """Return the rows on validation, and each one's comparisons with the unchanged config."""
    rows, comparisons = build_rows(search.sensitivity, runs, "val"), []
    for groups in search.sensitivity_groups.values():
        level = 1 - (1 - CONFIDENCE_LEVEL) / len(groups)  # Bonferroni, over one setting's values
        for group in groups:
            unchanged = search.prefix + UNCHANGED
            if comparison := create_comparison("sensitivity", "val", rows, group, unchanged, level):
                comparisons += [replace(comparison, metric=name) for name in SENSITIVITY_METRICS]
    return rows, comparisons


def _compare_confirmation(sweep: SweepRecord, runs: Runs) -> _ComparedRows:
    reference = get_confirmation_reference(sweep)
    return _compare_rows("confirmation", "val", sweep.confirmation, runs, reference)


def _compare_ablation(search: SearchRecord, runs: Runs, split: SplitName) -> _ComparedRows:
    # Bonferroni correction, so that all intervals of one family's ablation hold simultaneously.
    level = 1 - (1 - CONFIDENCE_LEVEL) / max(len(search.ablation) - 1, 1)
    reference = search.prefix + FULL_MODEL
    return _compare_rows("ablation", split, search.ablation, runs, reference, level)


def _compare_splits(sweep: SweepRecord, runs: Runs) -> _ComparedRows:
    return _compare_rows("splits", "test", sweep.splits, runs, sweep.winner or sweep.chosen)


def _compare_rows(
    name: TableName,
    split: SplitName,
    table: RunTable,
    runs: Runs,
    reference: str | None,
    level: float = CONFIDENCE_LEVEL,
) -> _ComparedRows:
    rows = build_rows(table, runs, split)
    comparisons = (create_comparison(name, split, rows, group, reference, level) for group in rows)
    return rows, [comparison for comparison in comparisons if comparison]


def _attach_differences(
    sweep: SweepRecord, rows: Mapping[str, Row], comparisons: Sequence[Comparison]
) -> list[Row]:
    differences = {c.model.group: get_difference(sweep, c) for c in comparisons}
    return [replace(row, difference=differences.get(group)) for group, row in rows.items()]
