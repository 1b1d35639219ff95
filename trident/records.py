"""A sweep's results, stored as JSON in its directory. Only the driver writes them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from trident.errors import CorruptFileError, InputError
from trident.files import Migration, read_versioned_json, write_versioned_json

FORMAT = 3
SWEEP_FILE, LOCK_FILE = "sweep.json", "driver.lock"
REPORT_MANIFEST = ".report-files.json"  # the digest of each file that the report generated

ENSEMBLE = "blend"  # the stored family, stage and group name of an ensemble
FULL_MODEL = "full"  # the ablation variant that the others are compared with
UNCHANGED = "unchanged"  # the config that a sensitivity analysis varies
WORD_VECTORS = "word-vectors"  # the ablation variant that changes the data and not the config

Metrics = dict[str, float]
RunTable = dict[str, list[str]]  # run names by group
# "screen" is the stored name of the baseline stage.
Stage = Literal["screen", "search", "confirm", "blend", "ablation", "splits", "sensitivity"]
Phase = Literal[
    "screen", "search", "confirm", "test", "reference", "ablation", "splits", "sensitivity", "done"
]
# The pairs that are ranked. "calibrated" is the open world without its infeasible pairs.
World = Literal["closed", "open", "calibrated"]
RunState = Literal["WAITING", "RUNNING", "COMPLETE", "PRUNED", "FAIL"]


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # from 1, or from 0 if the family has a model before any training
    losses: dict[str, float]  # by term; empty for a closed-form fit
    val: Metrics
    seconds: float
    ended_at: float  # Unix time


@dataclass
class RunRecord:
    name: str  # unique in the sweep, and a valid file name: "trial-003", "paper-seed-1"
    stage: Stage
    group: str  # shared by runs that differ only in seed: "trial-003", "paper", "no-faa"
    state: RunState
    settings: dict[str, Any]  # the family's whole config
    params: dict[str, Any] = field(default_factory=dict)  # searched settings, or ensemble weights
    number: int | None = None  # of a trial, within its family's search
    history: list[EpochResult] = field(default_factory=list)
    best_epoch: int | None = None
    value: float | None = None  # the objective at the best epoch
    val: Metrics | None = None  # at the best epoch
    test: Metrics | None = None
    error: str | None = None
    host: str | None = None  # where it last trained
    device: str | None = None  # "CPU", or a GPU's name
    family: str = ""
    backbone: str = ""  # as in `SweepRecord.sources`; an ensemble's are joined by " + "
    split: int = 0  # 0 is the dataset's own split; the others hold out other pairs
    seeded: bool = True  # whether another seed gives another model
    keeps_model: bool = False  # whether its model is stored, to be tested or exported
    is_exploratory: bool = False  # a trial that informs the sampler, and stops at the first rung
    planned_epochs: int = 1  # the maximum
    training_version: int = 2  # a family's runs are comparable only within one version
    worlds: dict[World, dict[str, Metrics]] = field(default_factory=dict)  # on test, by str(k)
    # Of the "calibrated" world: "vectors", "threshold", "pair_count" and "open_pair_count".
    feasibility: dict[str, Any] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.state not in ("WAITING", "RUNNING")


@dataclass
class SearchRecord:
    """The search, the ablation and the sensitivity analysis of one searched family."""

    prefix: str = ""  # starts each of its group and run names; empty for the default family
    backbone: str | None = None  # None until the baseline stage has selected one
    other_backbone: str | None = None  # searched too, without the references
    trial_count: int = 0  # the expected total
    # The declared epoch count of each reference config, by name. Its runs on all seeds form the
    # group `prefix + name` of `SweepRecord.confirmation`.
    reference_epochs: dict[str, int] = field(default_factory=dict)
    # If False, reference i is trial i. If True, the references run after the export and cannot win.
    defers_references: bool = False
    default_group: str | None = None  # the trial of the default config, unless it is a reference
    importance: dict[str, float] = field(default_factory=dict)  # by searched setting
    ablation: RunTable = field(default_factory=dict)  # groups are `prefix + variant`
    variant_descriptions: dict[str, str] = field(default_factory=dict)  # by variant, no prefix
    ablated_group: str | None = None  # the candidate that `ablation` varies; None for the defaults
    # The groups are `prefix + UNCHANGED`, and one for each other value of each setting.
    sensitivity: RunTable = field(default_factory=dict)
    sensitivity_groups: dict[str, list[str]] = field(default_factory=dict)  # by setting
    sensitivity_center: str | None = None  # the candidate that `sensitivity` varies
    setting_descriptions: dict[str, str] = field(default_factory=dict)  # by setting
    # The settings of the family's own space that this search omits, each with the reason.
    unsearched: dict[str, str] = field(default_factory=dict)

    @property
    def reference_groups(self) -> list[str]:
        return [self.prefix + name for name in self.reference_epochs]

    @property
    def reference_trial_names(self) -> list[str]:
        """The names of the references that are trials, by trial number."""
        return [] if self.defers_references else list(self.reference_epochs)

    def is_reference_trial(self, run: RunRecord) -> bool:
        return run.number is not None and run.number < len(self.reference_trial_names)


@dataclass
class SweepRecord:
    id: str  # random
    dataset: str  # a name or an absolute path
    dataset_name: str
    sources: dict[str, Any]
    provenance: dict[str, str]  # data fingerprint, model revisions, code version
    metric: str  # "auc" or "best_hm"
    top_k: int
    open_world: bool
    started_at: float
    kind: Literal["sweep", "ablation"] = "sweep"  # "ablation" has no trials and no winner
    phase: Phase = "search"
    seconds_left: float | None = None
    counts: dict[str, dict[str, int]] = field(default_factory=dict)  # `Dataset.count_by_split`
    report_top_k: list[int] = field(default_factory=list)  # besides `top_k`
    tracking_uri: str | None = None  # without credentials; None for mlflow.db in the directory
    # Display names by role, stored so that reporting imports no family. A role is a family's
    # name, or the name of a baseline family's reference config, such as "zero-shot".
    labels: dict[str, str] = field(default_factory=dict)
    searches: dict[str, SearchRecord] = field(default_factory=dict)  # default family first
    baseline_family: str = ""  # fitted in every sweep
    baseline: dict[str, Metrics] | None = None  # its "val" and "test"
    # A table may list a run of an earlier stage.
    screen: RunTable = field(default_factory=dict)  # each baseline family on each backbone
    confirmation: RunTable = field(default_factory=dict)  # every candidate for the winner
    splits: RunTable = field(default_factory=dict)  # one run for each additional split
    families: dict[str, str] = field(default_factory=dict)  # the best candidate, by role
    notes: dict[str, str] = field(default_factory=dict)  # sentences for the user, by topic
    verdicts: dict[str, Any] = field(default_factory=dict)  # significance tests, by comparison
    calibration: dict[str, float] = field(default_factory=dict)  # of the exported model, on test
    ablation_vectors: str | None = None  # provenance of the WORD_VECTORS variant's vectors
    provisional: str | None = None  # the baseline run in model/, until the first winner replaces it
    chosen: str | None = None  # the selected candidate, stored before the test split is read
    winner: str | None = None  # `chosen`, once it is tested and exported to model/
    earlier_winners: list[str] = field(default_factory=list)  # tested before an extension
    seconds_spent: float = 0.0  # over all launches
    slots: int = 1  # the number of concurrent runs, when last known
    error: str | None = None  # what stopped the last launch

    @property
    def deferred_groups(self) -> list[str]:
        """The groups of `confirmation` that run after the export, and so are not candidates."""
        searches = (search for search in self.searches.values() if search.defers_references)
        return [group for search in searches for group in search.reference_groups]

    @property
    def ablation_run_names(self) -> Iterator[str]:
        for search in self.searches.values():
            for names in search.ablation.values():
                yield from names

    @property
    def sensitivity_run_names(self) -> Iterator[str]:
        for search in self.searches.values():
            for names in search.sensitivity.values():
                yield from names

    @property
    def top_ks(self) -> list[int]:
        """Every k that the tables give, the sweep's own first."""
        return list(dict.fromkeys([self.top_k, *sorted(self.report_top_k)]))


def get_best_epoch(history: Sequence[EpochResult], metric: str) -> EpochResult | None:
    """Return the first epoch with the highest validation `metric`."""
    return max(history, key=lambda result: result.val[metric], default=None)


def get_trials(runs: Mapping[str, RunRecord], family: str) -> list[RunRecord]:
    """Return the trials of `family`'s search, by number."""
    trials = (run for run in runs.values() if run.stage == "search" and run.family == family)
    return sorted(trials, key=lambda run: run.number or 0)


def get_exported_run(sweep: SweepRecord, runs: Mapping[str, RunRecord]) -> RunRecord:
    """Return the selected candidate's seed with the best validation score."""
    names = sweep.confirmation[sweep.chosen or sweep.winner or ""]
    return max((runs[name] for name in names), key=lambda run: run.value or 0)


def has_sweep(directory: Path) -> bool:
    return (directory / SWEEP_FILE).is_file()


def is_running(directory: Path) -> bool:
    """Return whether a driver holds the directory's lock, which ends with its process."""
    if not (directory / LOCK_FILE).exists():
        return False
    try:
        # The short timeout outlasts another reader's probe.
        with FileLock(directory / LOCK_FILE, timeout=0.1, poll_interval=0.02):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only directory, such as an archived sweep
        return False


def write_sweep(directory: Path, sweep: SweepRecord) -> None:
    write_versioned_json(directory / SWEEP_FILE, asdict(sweep), FORMAT)


def read_sweep(directory: Path) -> SweepRecord:
    if not has_sweep(directory):
        raise InputError(f"{directory} is not a sweep directory: it has no {SWEEP_FILE}.")
    migrations = {1: _migrate_sweep_v1, 2: _migrate_sweep_v2}
    stored = read_versioned_json(directory / SWEEP_FILE, FORMAT, migrations)
    stored["searches"] = {
        name: SearchRecord(**search) for name, search in stored["searches"].items()
    }
    return SweepRecord(**stored)


def get_run_path(directory: Path, name: str) -> Path:
    return directory / "runs" / f"{name}.json"


def list_run_paths(directory: Path) -> list[Path]:
    # The pattern skips the "._" files that macOS adds to a copied directory.
    return sorted((directory / "runs").glob("[!.]*.json"))


def write_run(directory: Path, run: RunRecord) -> None:
    write_versioned_json(get_run_path(directory, run.name), asdict(run), FORMAT)


def read_run(path: Path) -> RunRecord:
    remedy = "Delete it and resume the sweep, which repeats that run."
    migrations: dict[int, Migration] = {
        1: partial(_migrate_run_v1, path.parents[1]),
        2: _migrate_run_v2,
    }
    try:
        stored = read_versioned_json(path, FORMAT, migrations)
        stored["history"] = [EpochResult(**epoch) for epoch in stored["history"]]
        return RunRecord(**stored)
    except CorruptFileError as error:
        raise CorruptFileError(f"{error} {remedy}") from None
    except (KeyError, TypeError):
        raise CorruptFileError(f"{path} is not a run record. {remedy}") from None


def read_runs(directory: Path) -> dict[str, RunRecord]:
    return {path.stem: read_run(path) for path in list_run_paths(directory)}


def get_outcomes_path(directory: Path, run_name: str, split_name: str) -> Path:
    """Return the file of a run's per-image bias thresholds on "val" or "test"."""
    return directory / "flips" / f"{run_name}.{split_name}.npz"


# Formats 1 and 2 had a fixed set of families, of which this one was searched.
LEGACY_FAMILY = "trident"
_LEGACY_LABELS = {
    LEGACY_FAMILY: "TRIDENT",
    "prototypes": "Text prototypes",
    "gaussian": "Gaussian head",
    "linear": "Linear probe",
    "zero-shot": "Zero-shot",
}


def _migrate_sweep_v1(stored: dict[str, Any]) -> dict[str, Any]:
    winner = stored["winner"]
    ablated_group = winner or next(reversed(stored["earlier_winners"]), None)
    added = {
        "kind": "sweep" if stored["trials"] else "ablation",
        "families": {LEGACY_FAMILY: winner} if winner else {},
        "ablated": ablated_group if stored["ablation"] else None,
        "searched_backbone": stored["sources"].get("backbone"),
        "recipe": None,
    }
    return _migrate_sweep_v2(stored | added)


def _migrate_sweep_v2(stored: dict[str, Any]) -> dict[str, Any]:
    search = {
        "backbone": stored.pop("searched_backbone"),
        "trial_count": stored.pop("trials"),
        "reference_epochs": {"paper": 50},
        "default_group": stored.pop("recipe"),
        "importance": stored.pop("importance"),
        "ablation": stored.pop("ablation"),
        "ablated_group": stored.pop("ablated"),
    }
    searches = {LEGACY_FAMILY: search} if search["backbone"] else {}
    return stored | {
        "searches": searches,
        "labels": {**_LEGACY_LABELS},
        "baseline_family": "linear",
    }


def _migrate_run_v1(directory: Path, stored: dict[str, Any]) -> dict[str, Any]:
    added = {
        "family": LEGACY_FAMILY,
        "backbone": read_sweep(directory).searches[LEGACY_FAMILY].backbone,
        "keeps_model": stored["stage"] != "search",
        "planned_epochs": stored["settings"]["epochs"],
    }
    return _migrate_run_v2(stored | added)


def _migrate_run_v2(stored: dict[str, Any]) -> dict[str, Any]:
    # Release 0.2 rewrote some of 0.1's runs in format 2, but left their settings unchanged.
    is_release_1 = stored["family"] == LEGACY_FAMILY and "patience" not in stored["settings"]
    return stored | {"training_version": 1 if is_release_1 else 2}
