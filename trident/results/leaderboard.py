"""The tested models of a sweep, ranked and compared with the winner."""

from dataclasses import dataclass, replace
from typing import Literal

from trident.records import ENSEMBLE, SweepRecord
from trident.results.comparisons import (
    Row,
    Runs,
    build_candidate_rows,
    create_comparison,
    get_best_groups,
    get_difference,
    list_untuned_groups,
)
from trident.results.scores import Difference, normalize_whitespace

# How a searched family's config was obtained. Other families have none.
ConfigSource = Literal["tuned", "default", "reference"]


def get_label(sweep: SweepRecord, role: str) -> str:
    """Return the display name of a family or of another role."""
    return normalize_whitespace(sweep.labels.get(role, "Ensemble" if role == ENSEMBLE else role))


@dataclass(frozen=True)
class LeaderboardEntry:
    """A candidate that was scored on the test split."""

    role: str  # a key of `SweepRecord.families`
    role_label: str
    val: Row
    test: Row  # its `difference` is from the winner
    source: ConfigSource | None = None
    reference_name: str = ""  # if `source` is "reference"
    declared_epochs: int = 0  # of a reference config

    @property
    def group(self) -> str:
        return self.test.group

    @property
    def backbone(self) -> str:
        return self.test.runs[0].backbone

    @property
    def config_name(self) -> str:
        names = {"tuned": "tuned", "default": "defaults"}
        return names.get(self.source or "", f"{self.reference_name} config")

    @property
    def label(self) -> str:
        """Its name in a table."""
        return f"{self.role_label}, {self.config_name}" if self.source else self.role_label

    @property
    def phrase(self) -> str:
        """Its name inside a sentence."""
        if self.source == "tuned":
            return f"tuned {self.role_label}"
        return f"{self.role_label} with its {self.config_name}" if self.source else self.role_label

    @property
    def training_caveat(self) -> str | None:
        """Why longer training might raise its score."""
        runs, reasons = self.test.runs, []
        if (epochs := runs[0].planned_epochs) < self.declared_epochs:
            reasons.append(f"limited to {epochs} of {self.declared_epochs} epochs")
        improving_count = sum(run.best_epoch == run.planned_epochs > 1 for run in runs)
        if 2 * improving_count > len(runs):
            reasons.append("still improving at the last epoch")
        return " and ".join(reasons) or None


@dataclass(frozen=True)
class Leaderboard:
    winner: LeaderboardEntry
    others: list[LeaderboardEntry]  # by descending validation score
    # Each searched family's best on validation, which may be its default or a reference config.
    best_by_family: dict[str, LeaderboardEntry]
    # The test score of a family's best minus that of an untuned group, by the untuned group.
    tuning_gains: dict[str, Difference]
    # The test score of a family's best minus that of the first searched family's, by family.
    family_differences: dict[str, Difference]

    @property
    def entries(self) -> list[LeaderboardEntry]:
        return [self.winner, *self.others]

    def list_references(self, family: str) -> list[LeaderboardEntry]:
        return [e for e in self.entries if e.role == family and e.source == "reference"]


def build_leaderboard(sweep: SweepRecord, runs: Runs) -> Leaderboard | None:
    """Return the leaderboard, or None until a winner has been selected and tested."""
    val, test = build_candidate_rows(sweep, runs, "val"), build_candidate_rows(sweep, runs, "test")
    if sweep.winner is None or sweep.winner not in test or not test[sweep.winner].runs:
        return None

    def compare_groups(group: str | None, reference: str | None) -> Difference | None:
        comparison = create_comparison("results", "test", test, group, reference)
        return get_difference(sweep, comparison) if comparison else None

    roles = {sweep.winner: test[sweep.winner].runs[0].family}
    roles |= {group: role for role, group in get_best_groups(sweep).items()}
    untuned = {g: f for f, search in sweep.searches.items() for g in list_untuned_groups(search)}
    entries = {}
    for group, role in (roles | untuned).items():
        if group in test and test[group].runs:
            lead = compare_groups(sweep.winner, group)
            test_row = replace(test[group], difference=-lead if lead else None)
            entries[group] = _create_entry(sweep, role, val[group], test_row)

    best_groups = {family: sweep.families.get(family, "") for family in sweep.searches}
    first_best = next(iter(best_groups.values()), None)
    gains = {group: compare_groups(best_groups[f], group) for group, f in untuned.items()}
    gaps = {family: compare_groups(group, first_best) for family, group in best_groups.items()}
    others = [entry for group, entry in entries.items() if group != sweep.winner]
    return Leaderboard(
        entries[sweep.winner],
        sorted(others, key=lambda entry: -entry.val.means[sweep.metric]),
        {family: entries[group] for family, group in best_groups.items() if group in entries},
        {group: gain for group, gain in gains.items() if gain},
        {family: gap for family, gap in gaps.items() if gap},
    )


def _create_entry(sweep: SweepRecord, role: str, val: Row, test: Row) -> LeaderboardEntry:
    entry = LeaderboardEntry(role, get_label(sweep, role), val, test)
    if (search := sweep.searches.get(role)) is None:
        return entry
    if test.group in search.reference_groups:
        name = test.group.removeprefix(search.prefix)
        epochs = search.reference_epochs[name]
        return replace(entry, source="reference", reference_name=name, declared_epochs=epochs)
    return replace(entry, source="default" if test.group == search.default_group else "tuned")
