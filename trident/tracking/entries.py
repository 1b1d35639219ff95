"""The expected MLflow run for a sweep, for each of its runs and for each row of its tables."""

import colorsys
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trident.records import WORD_VECTORS, EpochResult, Metrics, RunRecord, SweepRecord
from trident.reporting.published import get_published_metrics
from trident.reporting.table_formats import format_cell
from trident.reporting.tables import Table, to_cell
from trident.results.comparisons import Runs, get_baseline_group
from trident.results.leaderboard import build_leaderboard
from trident.results.scores import METRIC_LABELS, Difference, MeanAndStd

SWEEP_TAG, KEY_TAG, VERSION_TAG = "sweep_id", "run", "training_version"
PARENT_KEY, ROW_STAGE = "sweep", "table"
DESCRIPTION_COLUMN = "Meaning"  # the tag that describes a table row's name
MAX_TAG_LENGTH = 5000  # accepted by every MLflow store
# A searched setting with one of these names is a parameter only, and not also a tag.
RESERVED_TAGS = {SWEEP_TAG, KEY_TAG, VERSION_TAG, "stage", "state", "group", "variant", "table"}
RESERVED_TAGS |= {
    "part_of",
    "winner",
    "marks",
    "device",
    "epochs",
    "error",
    "sweep_run",
    "backbone",
}

# MLflow has no status for a pruned or an interrupted run. The `state` tag tells them apart.
STATUSES = {
    "WAITING": "SCHEDULED",
    "RUNNING": "RUNNING",
    "COMPLETE": "FINISHED",
    "PRUNED": "KILLED",
    "INTERRUPTED": "KILLED",
    "FAIL": "FAILED",
}
_STATE_MARKS = {"PRUNED": "pruned", "INTERRUPTED": "stopped", "FAIL": "failed"}
_DEFAULT_CONFIG_MARK = "recipe"  # a documented value of the `marks` tag
_WINNER_COLOR, _REFERENCE_COLOR, _DEFAULT_CONFIG_COLOR = "#009e73", "#d55e00", "#0072b2"
_TRIAL_COLOR, _PRUNED_COLOR = "#8a939e", "#d0d4d9"


@dataclass(frozen=True)
class RunEntry:
    """The expected content of one MLflow run."""

    key: str  # unique in the sweep
    name: str
    state: str
    tags: dict[str, str]  # an empty value deletes the tag
    metrics: Metrics  # those that have one value, as opposed to one for each epoch
    started_at: float | None = None
    ended_at: float | None = None  # of its last epoch
    params: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # the params that identify the run
    provenance: dict[str, str] = field(default_factory=dict)  # tags that are set only at creation
    cleared_metrics: list[str] = field(default_factory=list)  # those that no longer have a value
    marks: str = ""  # shown in parentheses after the name
    color: str = ""
    history: list[EpochResult] = field(default_factory=list)


def sanitize_key(name: str) -> str:
    """Return `name` with only the characters that MLflow accepts in a tag or metric key."""
    return " ".join(re.sub(r"[^\w .-]", " ", name).strip(". ").split())


def get_epoch_metrics(epoch: EpochResult) -> Metrics:
    losses = {f"loss/{sanitize_key(term) or '_'}": loss for term, loss in epoch.losses.items()}
    return losses | _prefix_metrics("val", epoch.val)


def build_run_entry(sweep: SweepRecord, run: RunRecord, running: bool, outdated: bool) -> RunEntry:
    """Return the entry of `run`. `running` is whether a driver is running the sweep."""
    state = run.state if run.finished or running else "INTERRUPTED"
    search = sweep.searches.get(run.family)
    params, provenance = get_model_params(sweep, run.backbone), sweep.provenance
    if search and run.group == search.prefix + WORD_VECTORS and sweep.ablation_vectors:
        params.pop("word_model", None)
        params["word_vectors"] = sweep.ablation_vectors
        provenance = provenance | {"words": sweep.ablation_vectors}
    # The views filter on `family`, so it takes precedence over a setting of the same name.
    settings = _format_params({k: v for k, v in run.settings.items() if k != "family"})
    params |= _format_params({"family": run.family, "split": run.split})

    metrics = _prefix_metrics("best_val", run.val) | _prefix_metrics("test", run.test)
    metrics |= {"best_epoch": run.best_epoch} if run.val and run.best_epoch is not None else {}
    for split, scores in (("val", run.val or {}), ("test", run.test or {})):
        names = (name for name in ("auc", "best_hm") if name in scores)
        metrics |= {f"{split} {METRIC_LABELS[n]}": _round_percent(scores[n]) for n in names}

    groups = {group for group, names in sweep.confirmation.items() if run.name in names}
    if run.stage not in ("ablation", "splits", "sensitivity"):
        groups.add(run.group)
    if search and search.is_reference_trial(run):
        groups.add(search.reference_groups[run.number or 0])
    marks = _get_role_marks(sweep, groups)
    if state in _STATE_MARKS:
        marks[_STATE_MARKS[state]] = _PRUNED_COLOR if state == "PRUNED" else ""
    if outdated:
        marks["outdated"] = _PRUNED_COLOR

    tables = {"screen": sweep.screen, "confirmation": sweep.confirmation}
    tables |= {"ablation": search.ablation if search else {}, "splits": sweep.splits}
    tables["sensitivity"] = search.sensitivity if search else {}
    table_names = [n for n, table in tables.items() if any(run.name in r for r in table.values())]
    # The UI truncates a long parameter and hides its exponent, so the views show rounded tags.
    setting_tags = {
        sanitize_key(name): format_cell(to_cell(value))[:MAX_TAG_LENGTH]
        for name, value in run.params.items()
        if run.stage == "search" and name not in RESERVED_TAGS | provenance.keys()
    }
    return RunEntry(
        key=run.name,
        name=run.name,
        state=state,
        started_at=run.history[0].ended_at - run.history[0].seconds if run.history else None,
        ended_at=run.history[-1].ended_at if run.history else None,
        params=params | settings,
        settings=settings,
        provenance=provenance,
        marks=", ".join(marks),
        color=next(iter(marks.values()), "") or (_TRIAL_COLOR if run.stage == "search" else ""),
        tags=setting_tags
        | {
            "stage": run.stage,
            "variant" if run.stage == "ablation" else "group": run.group,
            "part_of": " ".join(table_names),
            "winner": "true" if sweep.winner in groups else "",
            "backbone": "; ".join(_get_backbone_ids(sweep, run.backbone)),
            "device": run.device or "",
            "epochs": str(len(run.history)) if run.finished else "",
            "error": (run.error or "")[-MAX_TAG_LENGTH:],
            VERSION_TAG: str(run.training_version),
        },
        metrics=metrics,
        history=run.history,
    )


def build_row_entries(sweep: SweepRecord, table: Table) -> list[RunEntry]:
    """Return an entry for each row of `table`, because MLflow can list and chart only runs."""
    entries = []
    for position, (first_cell, *other_cells) in enumerate(table.rows, 1):
        name = format_cell(first_cell)
        # Each score is logged under its column's title, and under the title that the views show.
        cells = {
            sanitize_key(key): cell
            for title, cell in zip(table.header[1:], other_cells, strict=True)
            for key in (title, table.qualify_title(title))
        } | {DESCRIPTION_COLUMN: table.descriptions.get(name, "")}
        if "value" in cells:  # a setting has one row for each value
            name += f" = {cells['value']}"
        if table.name == "screen":  # a family has one row for each backbone
            name += f", {cells['Backbone']}"
        marks = _get_role_marks(sweep, {name}) if table.name in ("confirmation", "splits") else {}
        if cells.get("Verdict") == "winner":
            marks["winner"] = _WINNER_COLOR
        entries.append(
            RunEntry(
                key=f"{table.name}: {name}",
                name=name,
                state="COMPLETE",
                marks=", ".join(mark for mark in marks if mark != name),
                color=next(iter(marks.values()), "") or _get_row_color(table, position),
                tags={title: format_cell(cell) for title, cell in cells.items()}
                | {"stage": ROW_STAGE, "table": table.name, "position": f"{position:03}"},
                metrics={
                    title: _round_percent(cell.mean)
                    for title, cell in cells.items()
                    if isinstance(cell, MeanAndStd | Difference)
                },
                cleared_metrics=[title for title, cell in cells.items() if cell is None],
            )
        )
    return entries


def build_parent_entry(name: str, sweep: SweepRecord, runs: Runs, running: bool) -> RunEntry:
    """Return the entry of the sweep itself. `name` is the name of its directory."""
    sections: dict[str, Metrics | None] = {"published_test": get_published_metrics(sweep)}
    verdicts = dict.fromkeys(list(sweep.searches)[1:], "")
    if leaderboard := build_leaderboard(sweep, runs):
        sections["best_val"] = leaderboard.winner.val.means
        sections["test"] = leaderboard.winner.test.means
        for entry in leaderboard.entries:
            if entry.source == "reference":
                sections[f"{entry.group}_settings_test"] = entry.test.means
        for family, entry in leaderboard.best_by_family.items():
            sections[f"{family}_best_test"] = entry.test.means
        verdicts |= {f: gap.verdict for f, gap in leaderboard.family_differences.items()}
    for split, scores in (sweep.baseline or {}).items():
        sections[f"{get_baseline_group(sweep).replace('-', '_')}_{split}"] = scores
    metrics: Metrics = {}
    for section, section_scores in sections.items():
        metrics |= _prefix_metrics(sanitize_key(section), section_scores)
    stopped_state = "FAIL" if sweep.error else "INTERRUPTED"
    return RunEntry(
        key=PARENT_KEY,
        name=f"{sweep.kind} {name}",
        state="COMPLETE" if sweep.phase == "done" else "RUNNING" if running else stopped_state,
        started_at=sweep.started_at,
        ended_at=max((r.history[-1].ended_at for r in runs.values() if r.history), default=None),
        params=get_model_params(sweep, ""),
        provenance=sweep.provenance,
        tags={"stage": PARENT_KEY, "winner": sweep.winner or ""}
        | {"searched_families": " ".join(sweep.searches)}
        | {sanitize_key(f"{family}_verdict"): verdict for family, verdict in verdicts.items()},
        metrics=metrics,
    )


def get_model_params(sweep: SweepRecord, backbone: str) -> dict[str, str]:
    """Return the data and frozen models of a run on `backbone`, or the sweep's if that is empty."""
    word_source = "word_vectors" if sweep.sources.get("word_vectors") else "word_model"
    # A backbone rounds the requested size to a multiple of its patch size.
    sizes = re.findall(r", (\d+) px", "; ".join(_get_backbone_ids(sweep, backbone)))
    sources = {
        "backbone": backbone or sweep.sources.get("backbone"),
        "image_size": ", ".join(dict.fromkeys(sizes)) or sweep.sources.get("image_size"),
        word_source: sweep.sources.get(word_source),
    }
    return _format_params(sources) | {
        "dataset": sweep.dataset_name,
        "top_k": str(sweep.top_k),
        "candidates": "open world" if sweep.open_world else "closed world",
    }


def _get_role_marks(sweep: SweepRecord, groups: set[str]) -> dict[str, str]:
    """Return the marks of a run that belongs to `groups`, each with its color, by priority."""
    marks = {"winner": _WINNER_COLOR} if sweep.winner in groups else {}
    for search in sweep.searches.values():
        for name in search.reference_epochs:
            if search.prefix + name in groups:
                marks[name] = _REFERENCE_COLOR
        if search.default_group in groups:
            marks[_DEFAULT_CONFIG_MARK] = _DEFAULT_CONFIG_COLOR
    return marks


def _get_row_color(table: Table, position: int) -> str:
    """Return evenly spaced hues, because the colors that MLflow assigns repeat."""
    red, green, blue = colorsys.hls_to_rgb(position / len(table.rows), 0.4 + position % 2 / 4, 0.5)
    return "#" + bytes(round(255 * channel) for channel in (red, green, blue)).hex()


def _get_backbone_ids(sweep: SweepRecord, backbone: str) -> list[str]:
    """Return the provenance of each backbone in a run's `backbone`, or of all if that is empty."""
    ids = [text for text in sweep.provenance.get("backbone", "").split("; ") if text]
    names = str(sweep.sources.get("backbone")).split(", ")
    ids_by_name = dict(zip(names, ids, strict=False))
    return [ids_by_name[name] for name in backbone.split(" + ") if name in ids_by_name] or ids


def _format_params(values: Mapping[str, Any]) -> dict[str, str]:
    return {sanitize_key(k): str(v)[:MAX_TAG_LENGTH] for k, v in values.items() if v is not None}


def _round_percent(fraction: float) -> float:
    return round(100 * fraction, 1)


def _prefix_metrics(section: str, metrics: Metrics | None) -> Metrics:
    return {f"{section}/{name}": v for name, v in (metrics or {}).items() if name in METRIC_LABELS}
