"""A sweep's results as JSON types, for `--json` and the Python API. Only records are read."""

from pathlib import Path
from typing import Any

from trident.records import (
    Metrics,
    RunRecord,
    RunTable,
    SweepRecord,
    get_trials,
    is_running,
    read_runs,
    read_sweep,
)
from trident.reporting.summary import get_notes
from trident.results.comparisons import (
    Row,
    Runs,
    build_candidate_rows,
    build_rows,
    get_best_groups,
    get_stored_difference,
    list_comparisons,
)
from trident.results.leaderboard import build_leaderboard
from trident.results.sensitivity import build_setting_curves
from trident.results.worlds import WORLD_LABELS, get_world_scores


def read_state(directory: Path) -> tuple[SweepRecord, Runs, bool]:
    """Return the sweep, its runs and whether a driver is running it."""
    sweep, runs, running = read_sweep(directory), read_runs(directory), is_running(directory)
    for run in runs.values():
        if run.state == "RUNNING" and not running:  # the driver was killed
            run.state = "WAITING"
    return sweep, runs, running


def read_summary(directory: Path) -> dict[str, Any]:
    """Return the `--json` object of the sweep in `directory`."""
    sweep, runs, running = read_state(directory)
    val, test = build_candidate_rows(sweep, runs, "val"), build_candidate_rows(sweep, runs, "test")
    scored_runs = {group: row.runs[0] for group, row in val.items() if row.runs}
    searches = {
        family: {
            "trials": [_serialize_trial(run) for run in get_trials(runs, family)],
            "backbone": search.backbone,
            "best": _serialize_candidate(sweep, runs, sweep.families.get(family), "params"),
            "importance": search.importance,
            "ablation": _serialize_table(search.ablation, runs, search.prefix),
            "sensitivity": _serialize_sensitivity(sweep, runs, family),
            "unsearched": search.unsearched,
        }
        for family, search in sweep.searches.items()
    }
    default_search: dict[str, Any] = next(
        (searches[family] for family, search in sweep.searches.items() if not search.prefix), {}
    )
    if winner := _serialize_candidate(sweep, runs, sweep.winner, "backbone", "family", "params"):
        winner["model"] = str((directory / "model").absolute())
        winner["config"] = str((directory / "winner.yaml").absolute())
    return {
        "folder": str(directory.absolute()),
        "running": running,
        "phase": sweep.phase,
        "seconds_left": sweep.seconds_left,
        "trials": default_search.get("trials", []),
        "searches": searches,
        "winner": winner,
        "provisional": sweep.provisional,
        "families": {
            role: {"name": group, "backbone": scored_runs[group].backbone}
            | _serialize_scores(val[group], test[group])
            for role, group in get_best_groups(sweep).items()
            if group in scored_runs
        },
        "baseline": sweep.baseline,
        "screen": _serialize_table(sweep.screen, runs),
        "confirmation": _serialize_table(sweep.confirmation, runs),
        "ablation": default_search.get("ablation", {}),
        "splits": {
            group: {"test": row.means or None, "each": {str(r.split): r.test for r in row.runs}}
            for group, row in build_rows(sweep.splits, runs, "test").items()
        },
        "worlds": {group: _serialize_worlds(sweep, row) for group, row in test.items() if row.runs},
        "verdicts": [
            comparison.subject | difference.to_dict()
            for comparison in list_comparisons(sweep, runs)
            if (difference := get_stored_difference(sweep, comparison))
        ],
        "notes": get_notes(sweep, runs),
        "calibration": sweep.calibration,
        "earlier_winners": sweep.earlier_winners,
        "devices": {name: run.device for name, run in runs.items() if run.device},
    }


def read_trial_rows(directory: Path) -> list[dict[str, Any]]:
    """Return a row for each trial of each searched family, for a DataFrame.

    The searched settings follow the fixed columns. One that has the name of a fixed column, such
    as `epochs`, gets the prefix `params_`.
    """
    sweep, runs, _ = read_state(directory)
    rows = []
    for family in sweep.searches:
        for run in get_trials(runs, family):
            row = {
                "family": family,
                "number": run.number,
                "name": run.name,
                "state": run.state,
                "value": run.value,
                "epochs": len(run.history),
            }
            rows.append(row | {f"params_{k}" if k in row else k: v for k, v in run.params.items()})
    return rows


def read_result_rows(directory: Path) -> list[dict[str, Any]]:
    """Return a row for each tested model, winner first, for a DataFrame. Scores are fractions."""
    sweep, runs, _ = read_state(directory)
    leaderboard, rows = build_leaderboard(sweep, runs), []
    for entry in leaderboard.entries if leaderboard else []:
        difference = entry.test.difference
        low, high = (difference and difference.interval) or (None, None)
        verdict = difference.verdict if difference else None
        rows.append(
            {
                "model": entry.label,
                "family": entry.test.runs[0].family,
                "backbone": entry.backbone,
                "group": entry.group,
                "seeds": len(entry.test.runs) if entry.test.seeded else 0,
                **{f"val_{name}": value for name, value in entry.val.means.items()},
                **{f"test_{name}": value for name, value in entry.test.means.items()},
                "difference": difference.mean if difference else None,
                "difference_low": low,
                "difference_high": high,
                "verdict": "winner" if entry.group == sweep.winner else verdict,
                "caveat": difference.caveat if difference else None,
            }
        )
    return rows


def _serialize_trial(run: RunRecord) -> dict[str, Any]:
    return {
        "number": run.number,
        "state": run.state,
        "backbone": run.backbone,
        "params": run.params,
        "value": run.value,
        "epochs": len(run.history),
        "error": run.error,
        "device": run.device,
    }


def _serialize_candidate(
    sweep: SweepRecord, runs: Runs, group: str | None, *run_fields: str
) -> dict[str, Any] | None:
    """Return the name, scores and `run_fields` of `group`, or None if it has no result."""
    if group is None or group not in sweep.confirmation:
        return None
    # A table of one group, so that a winner of an earlier training version is still listed.
    table = {group: sweep.confirmation[group]}
    val, test = build_rows(table, runs, "val")[group], build_rows(table, runs, "test")[group]
    if not val.runs:
        return None
    fields = {name: getattr(val.runs[0], name) for name in run_fields}
    return {"name": group, **fields, **_serialize_scores(val, test)}


def _serialize_table(table: RunTable, runs: Runs, prefix: str = "") -> dict[str, Any]:
    val, test = build_rows(table, runs, "val"), build_rows(table, runs, "test")
    return {g.removeprefix(prefix): _serialize_scores(val[g], test[g]) for g in table}


def _serialize_sensitivity(sweep: SweepRecord, runs: Runs, family: str) -> dict[str, Any]:
    return {
        curve.setting: [
            {"value": point.value, "selected": point.is_center, "val": point.row.means or None}
            | {"differences": {name: gap.to_dict() for name, gap in point.differences.items()}}
            for point in curve.points
        ]
        for curve in build_setting_curves(sweep, runs, family)
    }


def _serialize_worlds(sweep: SweepRecord, row: Row) -> dict[str, dict[str, Metrics]]:
    return {
        world: {
            str(top_k): {name: score.mean for name, score in scores.items()}
            for top_k in sweep.top_ks
            if (scores := get_world_scores(sweep, row, world, top_k))
        }
        for world in WORLD_LABELS
    }


def _serialize_scores(val: Row, test: Row) -> dict[str, Metrics | None]:
    return {"val": val.means or None, "test": test.means or None}
