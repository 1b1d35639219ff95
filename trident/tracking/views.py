"""What MLflow's UI shows first: the parent run's description, and saved views of the runs."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from trident.errors import RunError
from trident.records import SweepRecord, get_trials, read_runs, read_sweep
from trident.reporting.report import REPORT_FILE, read_manifest
from trident.reporting.summary import SPLIT_LABELS, format_title, list_searched_settings
from trident.reporting.table_formats import escape_markdown, find_text_columns, format_cell
from trident.reporting.tables import Table, build_result_tables
from trident.results.comparisons import Runs, find_outdated_runs
from trident.results.scores import METRIC_LABELS, format_count
from trident.tracking.entries import (
    DESCRIPTION_COLUMN,
    MAX_TAG_LENGTH,
    RESERVED_TAGS,
    SWEEP_TAG,
    VERSION_TAG,
    build_row_entries,
    sanitize_key,
)
from trident.tracking.location import Location, read_location

DESCRIPTION_TAG = "mlflow.note.content"
_CHECKSUMS_TAG = "mlflow.trident.lines"  # of the recently generated lines; the UI hides it
_MAX_CHECKSUMS = 400
_TABLE_LEGEND = (
    "Tables are in percent, as mean ± standard deviation over seeds. Δ has its 95% interval. "
    "report.html, under Artifacts, defines each column."
)
_OVERFLOW_NOTICE = (
    "MLflow limits a description's length, so this one omits {}. See report.html, under Artifacts."
)

_NUMBER = r"[-−+\d.]+"
# Release 0.1 stored no checksums, so its generated lines are recognised by their wording.
_RELEASE_1_LINE = re.compile(
    r"(?: ?(?:"
    rf"(?:\S+|The paper's settings) won, with a test \w+ of [\d. ±]+ over \d+ fresh seeds?"
    rf"|It is {_NUMBER} points \w+ the (?:paper's settings|linear probe)(?:, but one seed cannot "
    rf"tell that from noise| \(95% interval {_NUMBER} to {_NUMBER}\), which is \w+ seed noise)"
    r"|The paper's settings have no test result on those seeds to compare with"
    r"|The test split was also scored before the sweep was extended, for [\w-]+(?:, [\w-]+)*"
    r"|An ablation of fixed settings|There is no winner(?: yet)?"
    r"|(?:\w+ than the full model, beyond seed noise|Within seed noise of the full model"
    rf"|Not known, from one seed):(?:,? \S+ \({_NUMBER}\))+"
    rf"|\S+ leads with a validation \w+ of {_NUMBER}, on one seed and unconfirmed"
    r"|The \w+ (?:is still running|was stopped; the same command resumes it)"
    r")\.)+"
    r"|### (?:Confirmation|Ablation)"
    r"|\| \w+ \| AUC \| HM \| Seen \| Unseen \| Δ \w+ \| Verdict \| Seeds \|"
    r"|\| \S+ \|(?:[-−+\d.,±: \[\]]+\|){5} (?:better|worse|within noise|one seed only|no result|-*)"
    r" \|[-:\d of]+\|"
    r"|(?:Finalists retrained|Variants of .*) on (?:fresh )?common seeds: .* number of rows\."
    r"(?: The winner was chosen by this table, which therefore flatters it\.)?"
)

_MAX_SETTING_COLUMNS = 16
_MAX_STATE_LENGTH = MAX_TAG_LENGTH - 500  # the rest of a view's tag holds its name
_MAX_NAME_LENGTH = 42
_NAME_COLUMN, _DATE_COLUMN = "attributes.`Run Name`", "runDateAndNestInfo"  # always displayed
_CLASSIC_UI = "workflowType=machine_learning"  # as opposed to the GenAI pages

Charts = dict[str, list[dict[str, Any]]]  # by section title


def build_paragraphs(
    sentences: Sequence[str], snippet: list[str], links: Sequence["Link"], tables: Sequence[Table]
) -> list[str]:
    """Return the generated Markdown paragraphs, most important first."""
    paragraphs = [escape_markdown(sentence) for sentence in sentences]
    paragraphs.insert(1, " · ".join(f"[{escape_markdown(t)}]({url})" for _, t, url in links))
    if snippet:
        paragraphs.append(f"To load the winner:\n\n{_format_code_block(snippet)}")
    paragraphs += [_TABLE_LEGEND] if tables else []
    for table in tables:
        title = f"{table.title}, on {SPLIT_LABELS[table.split]}" if table.split else table.title
        block = _format_code_block(_format_plain_table(table))
        paragraphs.append(f"### {escape_markdown(title)}\n\n{block}")
    return paragraphs


def merge_description(tags: Mapping[str, str], paragraphs: Sequence[str]) -> dict[str, str]:
    """Return the tags that replace the generated lines by `paragraphs` and keep all other lines.

    `tags` are the run's current tags. A last line names any paragraphs that do not fit in a tag.
    """
    old_checksums = tags.get(_CHECKSUMS_TAG, "").split()
    user_lines, follows_generated = [], False
    for line in tags.get(DESCRIPTION_TAG, "").splitlines():
        if not line.strip():
            is_generated, follows_generated = follows_generated, False
        elif old_checksums:
            is_generated = follows_generated = _compute_checksum(line) in old_checksums
        else:
            is_generated = follows_generated = bool(_RELEASE_1_LINE.fullmatch(line))
        if not is_generated:
            user_lines.append(line)

    user_text = "\n".join(user_lines).strip("\n")
    generated = _fit_paragraphs(paragraphs, MAX_TAG_LENGTH - len(f"{user_text}\n\n".encode()))
    text = "\n\n".join(filter(None, (user_text, generated)))
    new_checksums = [_compute_checksum(line) for line in generated.splitlines() if line]
    # Old checksums are kept, because a user may save a description opened before it changed.
    checksums = list(dict.fromkeys([*new_checksums, *old_checksums]))[:_MAX_CHECKSUMS]
    return {DESCRIPTION_TAG: text, _CHECKSUMS_TAG: " ".join(checksums)}


def _fit_paragraphs(paragraphs: Sequence[str], max_bytes: int) -> str:
    """Return the most leading `paragraphs` that fit in `max_bytes` with a notice of the others."""
    for count in range(len(paragraphs), -1, -1):
        kept, omitted = list(paragraphs[:count]), paragraphs[count:]
        names = [
            f"“{p.splitlines()[0].removeprefix('### ')}”" for p in omitted if p.startswith("### ")
        ]
        if text_count := len(omitted) - len(names):
            names = [format_count(text_count, "paragraph"), *["the tables"] * bool(names)]
        text = "\n\n".join(kept + [_OVERFLOW_NOTICE.format(" and ".join(names))] * bool(omitted))
        if len(text.encode()) <= max_bytes:
            return text
    return ""


def _format_plain_table(table: Table) -> list[str]:
    """Return aligned lines of text, because the UI renders Markdown tables without padding."""
    header = [f"Δ from {table.reference}" if t.startswith("Δ ") else t for t in table.header]
    rows = [header, *([format_cell(cell) for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if is_text else str.rjust for is_text in find_text_columns(table)]
    return [
        "  ".join(pad(text, width) for pad, text, width in zip(pads, row, widths, strict=True))
        for row in rows
    ]


def _format_code_block(lines: list[str]) -> str:
    return "\n".join(f"    {line}".rstrip() for line in lines)


def _compute_checksum(line: str) -> str:
    return f"{zlib.crc32(line.rstrip().encode()):08x}"


@dataclass(frozen=True)
class View:
    key: str  # part of its URL
    name: str  # in MLflow's menu and in `trident ui --json`
    title: str | None  # of its printed link; None if it is only in the menu
    run_filter: str
    order_by: str
    columns: dict[str, int]  # the number of characters that each must display
    charts: Charts
    name_length: int = _MAX_NAME_LENGTH
    chart_link: tuple[str, str] | None = None  # the name and title of a link to its charts


class Link(NamedTuple):
    name: str
    title: str
    fragment: str  # follows the server's URL


def build_views(sweep: SweepRecord, runs: Runs, tables: Sequence[Table]) -> list[View]:
    families = [family for family, search in sweep.searches.items() if search.trial_count]
    return [
        *(_build_trials_view(sweep, runs, family) for family in families),
        *(_build_table_view(sweep, table) for table in tables),
        *_build_run_views(sweep),
    ]


def build_links(location: Location, views: Sequence[View]) -> list[Link]:
    links, runs_page = [], f"#/experiments/{location.experiment_id}/runs?{_CLASSIC_UI}"
    for view in views:
        fragment = f"{runs_page}&viewStateShareKey={location.run_id}-{view.key}"
        if view.title:
            links.append(Link(view.name, view.title, fragment))
        if view.chart_link:
            links.append(Link(*view.chart_link, f"{fragment}&compareRunsMode=CHART"))
    return links


def build_artifact_links(directory: Path, location: Location, sweep: SweepRecord) -> list[Link]:
    """Return links to the report and to our own figures, which need no saved view."""
    files = {"report": ("Report", REPORT_FILE)}
    for (family, search), name in product(sweep.searches.items(), ("ablation", "sensitivity")):
        title, stem = format_title(sweep, family, f"{name} figure"), search.prefix + name
        files[f"{stem} figure"] = title, f"figures/{stem}.svg"
    artifacts = f"#/experiments/{location.experiment_id}/runs/{location.run_id}/artifacts"
    generated = read_manifest(directory)
    return [
        Link(name, title, f"{artifacts}/{path}?{_CLASSIC_UI}")
        for name, (title, path) in files.items()
        if path in generated
    ]


def read_links(directory: Path) -> list[Link]:
    """Return the links to the views of the sweep in `directory`, and to its parent run."""
    if (location := read_location(directory)) is None:
        raise RunError("The running sweep has not been synced to MLflow yet. Try again shortly.")
    sweep, runs = read_sweep(directory), read_runs(directory)
    links = build_links(location, build_views(sweep, runs, build_result_tables(sweep, runs)))
    parent_page = f"#/experiments/{location.experiment_id}/runs/{location.run_id}?{_CLASSIC_UI}"
    links += build_artifact_links(directory, location, sweep)
    return [*links, Link("summary", "Summary", parent_page)]


def build_view_tags(
    location: Location, directory_name: str, sweep: SweepRecord, views: Sequence[View]
) -> dict[str, str]:
    """Return the experiment tags in which the UI stores `views`."""
    return {
        f"mlflow.sharedViewState.{location.run_id}-{view.key}": _to_compact_json(
            {
                "name": f"{directory_name}: {view.name}",
                "createdAt": int(1000 * sweep.started_at),
                "state": _serialize_view(view, sweep),
            }
        )
        for view in views
    }


def select_key_columns(table: Table, metric: str) -> Table:
    """Return `table` with only its name, objective and verdict columns, which fit on a screen."""
    objective = METRIC_LABELS[metric]
    titles = [table.header[0], "value", objective, f"Δ {objective}"]
    titles.append("Verdict" if "Verdict" in table.header else "Backbone")
    indices = [table.header.index(title) for title in titles if title in table.header]
    rows = [[row[index] for index in indices] for row in table.rows]
    return replace(table, header=[table.header[index] for index in indices], rows=rows)


def _build_trials_view(sweep: SweepRecord, runs: Runs, family: str) -> View:
    prefix, trials = sweep.searches[family].prefix, get_trials(runs, family)
    run_filter = f"tags.stage = 'search' and params.`family` = '{family}'"
    if find_outdated_runs(trials):
        run_filter += f" and tags.{VERSION_TAG} = '{max(r.training_version for r in trials)}'"
    names = list(map(sanitize_key, list_searched_settings(trials)))[:_MAX_SETTING_COLUMNS]
    while True:
        columns = _get_score_columns("val") | {"tags.`state`": 10, "metrics.`best_epoch`": 3}
        for name in names:
            is_reserved = name in RESERVED_TAGS or name in sweep.provenance
            columns[f"{'params' if is_reserved else 'tags'}.`{name}`"] = 8
        charts = _build_curve_charts()
        if names:
            axes = {"selectedParams": names, "selectedMetrics": [f"best_val/{sweep.metric}"]}
            charts["Settings"] = [{"type": "PARALLEL", "showAllRuns": True} | axes]
        view = View(
            f"{prefix}search",
            f"{prefix}trials",
            format_title(sweep, family, "trials"),
            run_filter,
            _get_objective_column(sweep),
            columns | {"tags.`device`": 10},
            charts,
            name_length=22 + len(prefix),
            chart_link=(f"{prefix}curves", format_title(sweep, family, "curves")),
        )
        if not names or len(json.dumps(_serialize_view(view, sweep))) <= _MAX_STATE_LENGTH:
            return view
        names.pop()


def _build_table_view(sweep: SweepRecord, table: Table) -> View:
    """It defines no charts, since MLflow's bars have neither names nor intervals."""
    entries = build_row_entries(sweep, table)
    key_titles = select_key_columns(table, sweep.metric).header[1:]
    titles = [title for title in key_titles + table.header[1:] if title != "value"]
    titles.insert(len(key_titles) - ("value" in key_titles), DESCRIPTION_COLUMN)
    keys = (sanitize_key(table.qualify_title(title)) for title in titles)
    lengths = {key: max(len(entry.tags[key]) for entry in entries) for key in keys}
    return View(
        table.name,
        "other splits" if table.name == "splits" else table.name,
        table.title,
        f"tags.`table` = '{table.name}'",
        "tags.`position`",
        {f"tags.`{key}`": length for key, length in lengths.items() if length},
        {},
        min(_MAX_NAME_LENGTH, max(len(entry.name + entry.marks) + 3 for entry in entries)),
    )


def _build_run_views(sweep: SweepRecord) -> Iterator[View]:
    """Yield the views of the individual runs behind the tables, and of all runs."""
    filters = {"confirmation": "tags.part_of LIKE '%confirmation%'"} if sweep.confirmation else {}
    filters |= {
        f"{search.prefix}ablation": f"tags.part_of LIKE '%ablation%' and params.`family` = '{name}'"
        for name, search in sweep.searches.items()
        if search.ablation
    }
    if any(sweep.sensitivity_run_names):
        filters["sensitivity"] = "tags.stage = 'sensitivity'"
    order_by, charts = _get_objective_column(sweep), _build_curve_charts()
    columns = _get_score_columns("val") | _get_score_columns("test")
    columns |= {"tags.`state`": 10, "params.`family`": 10, "tags.`device`": 10}
    for name, run_filter in filters.items():
        yield View(
            f"{name}-runs", f"runs of the {name}", None, run_filter, order_by, columns, charts
        )

    columns = _get_score_columns("val") | {"tags.`state`": 10, "tags.`stage`": 8}
    columns |= {"params.`family`": 10, "params.`backbone`": 32, "params.`split`": 1}
    columns |= {"tags.`device`": 10}
    run_filter = "tags.stage != 'table' and tags.stage != 'sweep'"
    yield View("all", "all runs", "All runs", run_filter, order_by, columns, charts)


def _serialize_view(view: View, sweep: SweepRecord) -> str:
    widths = {name: _compute_column_width(name, length) for name, length in view.columns.items()}
    state = {
        "searchFilter": f"tags.{SWEEP_TAG} = '{sweep.id}' and {view.run_filter}",
        "orderByKey": view.order_by,
        "orderByAsc": view.order_by.startswith("tags"),
        "runsHiddenMode": "SHOW_ALL",  # or the charts show only 10 runs
        "selectedColumns": list(view.columns),
        "columnOrder": [_NAME_COLUMN, _DATE_COLUMN, *view.columns],
        "columnWidths": widths | {_NAME_COLUMN: 60 + 7 * view.name_length},
        "compareRunCharts": [
            chart | {"uuid": f"{title} {index}", "metricSectionId": title}
            for title, charts in view.charts.items()
            for index, chart in enumerate(charts)
        ],
        "compareRunSections": [
            {"uuid": title, "name": title, "display": True, "columns": 1} for title in view.charts
        ],
        "isAccordionReordered": True,
    }
    return _to_compact_json(state)


def _build_curve_charts() -> Charts:
    line = {"type": "LINE", "xAxisKey": "step", "lineSmoothness": 0}  # the default smooths
    return {"Validation": [line | {"metricKey": f"val/{name}"} for name in METRIC_LABELS]}


def _get_score_columns(split: str) -> dict[str, int]:
    return {f"metrics.`{split} AUC`": 5, f"metrics.`{split} HM`": 5}


def _get_objective_column(sweep: SweepRecord) -> str:
    return f"metrics.`best_val/{sweep.metric}`"


def _compute_column_width(column: str, character_count: int) -> int:
    """Return the width in pixels that fits both the header and `character_count` characters."""
    return 36 + 7 * max(character_count, len(column.partition("`")[2]))


def _to_compact_json(content: dict[str, Any]) -> str:
    return json.dumps(content, separators=(",", ":"))
