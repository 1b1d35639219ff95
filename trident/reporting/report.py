"""Write a sweep's HTML report, figures and tables, without overwriting the user's files."""

import base64
import hashlib
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from trident.data.catalog import BENCHMARKS
from trident.errors import InputError, RunError
from trident.evaluation.analysis_file import read_analysis
from trident.evaluation.outcomes import read_outcomes
from trident.files import read_versioned_json, write_atomically, write_versioned_json
from trident.records import (
    ENSEMBLE,
    FORMAT,
    REPORT_MANIFEST,
    SweepRecord,
    get_outcomes_path,
    has_sweep,
    is_running,
    read_runs,
    read_sweep,
)
from trident.reporting import summary, tables
from trident.reporting.paper_tables import NamedSweep, build_combined_tables, build_worlds_table
from trident.reporting.table_formats import (
    find_text_columns,
    format_cell,
    list_group_spans,
    list_sections,
    to_csv,
    to_latex,
    to_markdown,
)
from trident.results.comparisons import SPLIT_NAMES, Runs
from trident.results.leaderboard import Leaderboard, LeaderboardEntry, build_leaderboard
from trident.results.scores import METRIC_LABELS, format_count, format_percent
from trident.sweep.descriptions import add_descriptions
from trident.sweep.directory import MANIFEST_FILE
from trident.sweep.manifest import read_manifest as read_sweep_manifest

REPORT_FILE = "report.html"
MANIFEST_FORMAT = 1

_TABLE_WRITERS = {"md": to_markdown, "csv": to_csv, "tex": to_latex}
# A sweep directory may come from anyone, so its records must not name a path outside this pattern.
_GENERATED_PATH = re.compile(rf"{re.escape(REPORT_FILE)}|(tables|figures)/[\w.-]+\.\w+")
_SECTION_HEADING = re.compile(r'<section id="([^"]*)">\s*<h2>(.*?)</h2>')
_RELEASE_1_TITLE = " · TRIDENT Sweep</title>".encode()
_RELEASE_1_FILES = [
    REPORT_FILE,
    *(
        f"tables/{name}.{suffix}"
        for name in ("confirmation", "ablation", "trials", "worst-pairs", "confusions")
        for suffix in _TABLE_WRITERS
    ),
    *(f"figures/{name}.svg" for name in ("seen-unseen", "search-history", "learning-curves")),
    *(f"figures/{name}.svg" for name in ("importance", "parallel-coordinates", "ablation")),
]


def write_report(directory: Path) -> Path:
    """Write report.html, figures/ and tables/ in `directory`, and return the path of the page."""
    sweep, runs = read_described_sweep(directory), read_runs(directory)
    leaderboard = build_leaderboard(sweep, runs)
    # Without a leaderboard, a stored analysis describes the winner before an extension.
    analysis = read_analysis(directory) if leaderboard else None
    all_tables = [
        *tables.build_result_tables(sweep, runs),
        *(tables.build_trials_table(sweep, runs, family) for family in sweep.searches),
        *(tables.build_error_tables(analysis) if analysis else ()),
        leaderboard and build_worlds_table(sweep, leaderboard),
        leaderboard and tables.build_ensemble_table(sweep, runs),
    ]
    has_scores = analysis or any(run.value is not None for run in runs.values())
    return _write_page(
        directory,
        "report.jinja",
        [table for table in all_tables if table and table.rows],
        _draw_figures("draw_figures", sweep, runs, analysis) if has_scores else {},
        sweep=sweep,
        runs=runs,
        leaderboard=leaderboard,
        analysis=analysis,
        headline=summary.describe_sweep(sweep, runs, is_running(directory)),
        cards=_select_cards(sweep, leaderboard) if leaderboard else [],
        snippet=_read_loading_snippet(directory, sweep) if leaderboard else None,
        provenance=_collect_provenance(directory, sweep, runs),
    )


def write_combined_report(directories: Sequence[Path], output_directory: Path) -> Path:
    """Write the same files for the sweeps in `directories` side by side. It only reads those."""
    if has_sweep(output_directory) or output_directory.is_file():
        problem = "is a file" if output_directory.is_file() else "is a sweep, with its own report"
        raise InputError(f"--out={output_directory} {problem}. Pass another directory.")
    records = {path.resolve(): read_described_sweep(path) for path in directories}
    sweeps, analyses = dict[str, NamedSweep](), {}
    for (directory, sweep), name in zip(records.items(), _name_sweeps(records), strict=True):
        runs = read_runs(directory)
        if (leaderboard := build_leaderboard(sweep, runs)) is None:
            raise InputError(
                f"The sweep in {directory} has no tested winner. Finish it, or omit it."
            )
        prefix = re.sub(r"[^a-z0-9]+", "-", name.lower())[:60].strip("-") + "-"
        prefix = f"{len(sweeps) + 1}-{prefix}" if prefix in (*sweeps, "-") else prefix
        sweeps[prefix] = NamedSweep(name, sweep, runs, leaderboard)
        if analysis := read_analysis(directory):
            analyses[prefix] = analysis
    return _write_page(
        output_directory,
        "combined.jinja",
        build_combined_tables(list(sweeps.values())),
        _draw_figures("draw_combined_figures", sweeps, analyses),
        sweeps=sweeps,
    )


def read_described_sweep(directory: Path) -> SweepRecord:
    """Read the sweep's record, and add the descriptions that an earlier release did not store."""
    sweep = read_sweep(directory)
    if sweep.counts:
        return sweep
    with suppress(InputError):
        manifest = read_versioned_json(directory / MANIFEST_FILE, FORMAT, {1: dict, 2: dict})
        if not manifest.get("plugins"):  # a report never executes a plugin
            add_descriptions(sweep, read_sweep_manifest(directory))
    for split_name in SPLIT_NAMES:
        for name in sweep.confirmation.get(sweep.winner or "", [])[:1]:
            with suppress(InputError):
                outcomes = read_outcomes(get_outcomes_path(directory, name, split_name))
                sweep.counts[split_name] = {
                    "images": len(outcomes.seen),
                    "seen_pairs": len(set(outcomes.truth[outcomes.seen])),
                    "unseen_pairs": len(set(outcomes.truth[~outcomes.seen])),
                }
    return sweep


def _name_sweeps(sweeps: Mapping[Path, SweepRecord]) -> list[str]:
    """Return each sweep's dataset, with as much of its directory as makes the names distinct."""
    titles = {
        # A generic file name follows its directory's, as in "playing-cards/labels".
        path: getattr(BENCHMARKS.get(s.provenance.get("benchmark", "")), "title", None)
        or s.dataset_name.partition("/")[0]
        for path, s in sweeps.items()
    }
    names = []
    for path, title in titles.items():
        others = [other.name for other in titles if other != path and titles[other] == title]
        names.append(f"{title} ({path if path.name in others else path.name})" if others else title)
    return names


def _write_page(
    directory: Path,
    template_name: str,
    all_tables: Sequence[tables.Table],
    figures: Mapping[str, Any],
    **context: Any,
) -> Path:
    tables_by_name = {table.name: table for table in all_tables}
    page = load_template(template_name).render(tables=tables_by_name, figures=figures, **context)
    contents = {
        f"figures/{name}.{suffix}": plot[suffix]
        for name, plot in figures.items()
        for suffix in ("svg", "pdf")
    } | {
        f"tables/{table.name}.{suffix}": format_table(table)
        for table in all_tables
        for suffix, format_table in _TABLE_WRITERS.items()
    }
    if skipped := write_generated_files(directory, contents | {REPORT_FILE: page}):
        print(
            f"Note: these files in {directory} were not overwritten, because you added or edited "
            f"them: {', '.join(skipped)}. To regenerate one, move it and run `trident report`.",
            file=sys.stderr,
        )
    return directory / REPORT_FILE


def _draw_figures(function_name: str, *arguments: Any) -> dict[str, Any]:
    """Return the result of that function of `figures`, computed in a child process."""
    process = subprocess.run(
        [sys.executable, "-P", "-m", "trident.reporting.figures"],
        input=pickle.dumps((function_name, arguments)),
        # An inherited MPLBACKEND that is invalid here would make `import matplotlib` raise.
        env=os.environ
        | {"MPLBACKEND": "svg", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        capture_output=True,
    )
    if process.returncode:
        error = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"Drawing the figures failed with exit code {process.returncode}. {error}")
    return pickle.loads(process.stdout)


def _select_cards(sweep: SweepRecord, leaderboard: Leaderboard) -> list[LeaderboardEntry]:
    """Return the winner, each searched family's best, the reference configs and the baseline."""
    return [leaderboard.winner] + [
        entry
        for entry in leaderboard.others
        if entry is leaderboard.best_by_family.get(entry.role)
        or entry.source == "reference"
        or entry.role == sweep.baseline_family
        or entry.role != entry.test.runs[0].family  # a baseline family's reference config
    ]


def _read_loading_snippet(directory: Path, sweep: SweepRecord) -> str | None:
    """Return Python that loads the winner from MLflow, or None before the first sync."""
    with suppress(InputError):
        location = read_versioned_json(directory / "mlflow.json", 2, {1: dict})
        database = str(directory.resolve() / "mlflow.db").replace("%", "%25").replace("?", "%3F")
        tracking_uri = location.get("tracking_uri") or sweep.tracking_uri or f"sqlite:///{database}"
        model_uri = location.get("model_uri") or f"runs:/{location['run_id']}/model"
        return "\n".join(summary.format_loading_snippet(tracking_uri, model_uri))
    return None


def _collect_provenance(directory: Path, sweep: SweepRecord, runs: Runs) -> dict[str, str]:
    epochs = [epoch for run in runs.values() for epoch in run.history]
    minutes = sum(epoch.seconds for epoch in epochs) / 60
    started_at = datetime.fromtimestamp(sweep.started_at).astimezone()
    counts = f"{format_count(len(runs), 'run')}, {format_count(len(epochs), 'epoch')}"
    return {
        "directory": directory.resolve().name,
        "started": f"{started_at:%Y-%m-%d %H:%M %Z}",
        "training": f"{counts}, {minutes:,.1f} minutes in total",
        "devices": summary.format_device_counts(runs) or "not recorded",
        **sweep.provenance,
    }


def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trident.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "cell": format_cell,
        "setting": lambda value: format_cell(tables.to_cell(value)),
        "percent": format_percent,
        "count_of": format_count,
        "find_headings": _SECTION_HEADING.findall,
        "base64": lambda text: base64.b64encode(text.encode()).decode(),
    }
    environment.globals |= {
        "summary": summary,
        "build_config_diff_table": tables.build_config_diff_table,
        "build_runs_table": tables.build_runs_table,
        "select_best_trials": tables.select_best_trials,
        "find_text_columns": find_text_columns,
        "list_group_spans": list_group_spans,
        "list_sections": list_sections,
        "ENSEMBLE": ENSEMBLE,
        "METRIC_LABELS": METRIC_LABELS,
    }
    return environment.get_template(name)


def write_generated_files(directory: Path, contents: Mapping[str, str | bytes]) -> list[str]:
    """Write `contents` by relative path, and delete generated files that are no longer in it.

    Files that the user added or edited are left unchanged. Returns the paths skipped for that.
    """
    if invalid := [name for name in contents if not _GENERATED_PATH.fullmatch(name)]:
        raise InputError(f"The sweep in {directory} has a family prefix that gives {invalid[0]!r}.")
    has_manifest = (directory / REPORT_MANIFEST).exists()
    recorded = read_manifest(directory) if has_manifest else _infer_release_1_manifest(directory)
    encoded = {name: c.encode() if isinstance(c, str) else c for name, c in contents.items()}
    expected = {name: _hash_bytes(content) for name, content in encoded.items()}
    actual = {name: _hash_file(directory / name) for name in (*expected, *recorded)}
    replaceable = [n for n in actual if actual[n] in (None, expected.get(n), *recorded.get(n, ()))]
    # Unchanged files are not rewritten, so that they are not uploaded to MLflow again.
    changed = [name for name in replaceable if actual[name] != expected.get(name)]
    if changed or not has_manifest:
        # Write the manifest first, with each file's old and new digest. Otherwise a crash makes
        # generated files look user-edited.
        digests = {n: [d for d in (actual[n], expected.get(n)) if d] for n in replaceable}
        write_versioned_json(directory / REPORT_MANIFEST, {"digests": digests}, MANIFEST_FORMAT)
    for name in changed:
        if name in contents:
            with write_atomically(directory / name) as temporary_path:
                temporary_path.write_bytes(encoded[name])
        else:
            (directory / name).unlink()
    return [name for name in contents if name not in replaceable]


def read_manifest(directory: Path) -> dict[str, list[str]]:
    """Return the possible digests of each generated file, or {} without a valid manifest."""
    try:
        digests = read_versioned_json(directory / REPORT_MANIFEST, MANIFEST_FORMAT)["digests"]
    except InputError:
        return {}
    return {name: digests[name] for name in digests if _GENERATED_PATH.fullmatch(name)}


def _infer_release_1_manifest(directory: Path) -> dict[str, list[str]]:
    """Release 0.1 stored no manifest and wrote the page last, so any newer file is user-edited."""
    page = directory / REPORT_FILE
    if not page.is_file() or _RELEASE_1_TITLE not in page.read_bytes():
        return {}
    return {
        name: [_hash_bytes(path.read_bytes())]
        for name in _RELEASE_1_FILES
        if (path := directory / name).is_file() and path.stat().st_mtime <= page.stat().st_mtime
    }


def _hash_file(path: Path) -> str | None:
    """Return the digest of `path`, None if it can be created, or else a value that is no digest."""
    if path.is_symlink() or path.is_dir() or path.parent.is_file():
        return "not a regular file"
    return _hash_bytes(path.read_bytes()) if path.exists() else None


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
