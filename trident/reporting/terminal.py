"""A sweep's summary and live progress in the terminal. User text is never treated as markup."""

import math
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trident.records import ENSEMBLE, RunRecord, RunTable, SweepRecord, get_trials
from trident.reporting.serialization import read_state
from trident.reporting.summary import (
    PHASE_LABELS,
    count_trained_epochs,
    describe_results,
    describe_sensitivity,
    format_device_counts,
    format_title,
    format_value,
    list_notes,
    list_searched_settings,
    shorten_backbone,
)
from trident.reporting.table_formats import format_cell
from trident.reporting.tables import to_cell
from trident.results.comparisons import (
    Row,
    Runs,
    build_rows,
    get_confirmation_rows,
    get_current_trials,
    get_split_rows,
    get_table_runs,
    select_ablation_rows,
    sort_rows,
)
from trident.results.leaderboard import Leaderboard, build_leaderboard
from trident.results.scores import METRIC_LABELS, format_percent
from trident.results.sensitivity import build_setting_curves
from trident.results.worlds import WORLD_LABELS, get_world_scores

_MAX_BEST_TRIALS = 5
_MAX_RUNNING_RUNS = 8
_MAX_FAILED_RUNS = 3

_HEARTBEAT_SECONDS = 60  # the longest interval between two log lines


def print_summary(directory: Path, console: Console | None = None) -> None:
    """Print the state and the results of the sweep in `directory`, by default to `sys.stdout`."""
    sweep, runs, running = read_state(directory)
    # In a notebook, rich would otherwise emit a separate HTML output for each call.
    console = console or Console(highlight=False, force_jupyter=False)
    console.print(render_status_line(sweep, running))
    if sweep.phase != "done":
        console.print(render_progress_bars(sweep, runs))
    for renderable in (*_render_results(sweep, runs), *_render_details(sweep, runs)):
        console.print(renderable)
    if sweep.phase == "done":
        console.print("", _render_next_steps(directory, sweep), sep="\n", soft_wrap=True)
    elif not running:
        console.print("Run the same command again to resume it.")


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_time_left(sweep: SweepRecord) -> str:
    if sweep.seconds_left is None:
        return "time left not known yet"
    return f"about {format_duration(sweep.seconds_left)} left"


def format_device_suffix(run: RunRecord) -> str:
    return f", on {run.device}" if run.device else ""


def render_status_line(sweep: SweepRecord, running: bool) -> Text:
    if sweep.phase == "done":
        state = f"finished in {format_duration(sweep.seconds_spent)}"
    elif running:
        state = f"{PHASE_LABELS[sweep.phase]} running, {format_time_left(sweep)}"
    else:
        state = f"stopped in the {PHASE_LABELS[sweep.phase]}, {format_time_left(sweep)}"
    return Text(f"{sweep.dataset_name}: {state}", style="bold")


def count_stage_runs(sweep: SweepRecord, runs: Runs) -> list[tuple[str, int, int]]:
    """Return the title and the numbers of finished and planned runs of each planned stage."""

    def count_runs(title: str, table: RunTable) -> tuple[str, int, int]:
        finished_count = sum(run.finished for run in get_table_runs(table, runs))
        return title, finished_count, sum(map(len, table.values()))

    counts = [count_runs("Baselines", sweep.screen)]
    for family, search in sweep.searches.items():
        finished_count = sum(run.finished for run in get_trials(runs, family))
        counts.append((format_title(sweep, family, "search"), finished_count, search.trial_count))
    counts.append(count_runs("Confirmation", sweep.confirmation))
    for family, search in sweep.searches.items():
        counts.append(count_runs(format_title(sweep, family, "ablation"), search.ablation))
    counts.append(count_runs("Other splits", sweep.splits))
    for family, search in sweep.searches.items():
        counts.append(count_runs(format_title(sweep, family, "sensitivity"), search.sensitivity))
    return [(title, finished, planned) for title, finished, planned in counts if planned]


def render_progress_bars(sweep: SweepRecord, runs: Runs) -> Table:
    grid = Table.grid(padding=(0, 2))

    def add_bar(label: str, completed: int, total: int, suffix: str) -> None:
        bar = ProgressBar(total, completed, width=20)
        grid.add_row(Text(label), bar, Text(f"{completed}/{total} {suffix}"))

    for title, finished_count, planned_count in count_stage_runs(sweep, runs):
        add_bar(title, finished_count, planned_count, "runs")
    running_runs = [run for run in runs.values() if run.state == "RUNNING"]
    for run in running_runs[:_MAX_RUNNING_RUNS]:
        best = "" if run.value is None else f", best {format_percent(run.value)}"
        suffix = f"epochs{best}{format_device_suffix(run)}"
        add_bar(f"  {run.name}", count_trained_epochs(run), run.planned_epochs, suffix)
    if hidden_runs := running_runs[_MAX_RUNNING_RUNS:]:
        grid.add_row(f"  and {len(hidden_runs)} more")
    return grid


def render_best_trials(
    sweep: SweepRecord, runs: Runs, show_settings: bool = True
) -> Iterator[Table]:
    """Yield a table for each searched family, with its best trials and its first trial.

    Trials are columns, because a search space has more settings than fit on a line.
    """
    for family, search in sweep.searches.items():
        scored = [run for run in get_current_trials(runs, family) if run.value is not None]
        if not scored:
            continue
        best = sorted(scored, key=lambda run: -(run.value or 0))[:_MAX_BEST_TRIALS]
        if scored[0].number == 0 and all(run.number for run in best):
            best[-1] = scored[0]
        suffixes = {run.number: " (defaults)" for run in best if run.group == search.default_group}
        suffixes |= {
            number: f" ({name})" for number, name in enumerate(search.reference_trial_names)
        }
        columns = [f"{run.number}{suffixes.get(run.number, '')}" for run in best]
        table = _create_table(format_title(sweep, family, "best trials"), columns)
        values = (format_percent(run.value or 0) for run in best)
        table.add_row(f"val {METRIC_LABELS[sweep.metric]}", *values, style="bold")
        table.add_row("epochs", *map(_format_epochs, best))
        if search.other_backbone:
            table.add_row("backbone", *(Text(shorten_backbone(run.backbone)) for run in best))
        for name in list_searched_settings(best) if show_settings else []:
            cells = [name, *(to_cell(run.params.get(name)) for run in best)]
            table.add_row(*(Text(format_cell(cell)) for cell in cells), style="dim")
        yield table


def _render_results(sweep: SweepRecord, runs: Runs) -> Iterator[RenderableType]:
    if leaderboard := build_leaderboard(sweep, runs):
        yield _render_leaderboard(leaderboard, sweep.metric)
    bold_count = max(len(sweep.searches), 1)  # the winner, then each other family's comparison
    for index, sentence in enumerate(describe_results(sweep, runs)):
        yield Text(sentence, style="bold" if index < bold_count else "")
    yield from map(Text, list_notes(sweep, runs))
    if leaderboard and any(run.worlds for run in leaderboard.winner.test.runs):
        yield from (_render_worlds(sweep, leaderboard, top_k) for top_k in sweep.top_ks)


def _render_details(sweep: SweepRecord, runs: Runs) -> Iterator[RenderableType]:
    metric = sweep.metric
    baselines = sort_rows(build_rows(sweep.screen, runs, "val").values(), metric)
    yield from _render_scores("Baselines", "val", baselines, metric)
    yield from render_best_trials(sweep, runs)
    candidates = sort_rows(get_confirmation_rows(sweep, runs), metric)
    yield from _render_scores("Confirmation", "val", candidates, metric)
    for family in sweep.searches:
        split, variants = select_ablation_rows(sweep, runs, family)
        title = format_title(sweep, family, "ablation")
        yield from _render_scores(title, split, variants, metric, "full")
    yield from _render_scores("Other splits", "test", get_split_rows(sweep, runs), metric, "winner")
    for family in sweep.searches:
        yield from _render_sensitivity(sweep, runs, family)
    if devices := format_device_counts(runs):
        yield Text(f"Trained on {devices}.")
    failed_runs = [run for run in runs.values() if run.state == "FAIL"]
    for run in failed_runs[:_MAX_FAILED_RUNS]:
        yield Text(f"{run.name} failed: {run.error}", style="yellow")
    if hidden_runs := failed_runs[_MAX_FAILED_RUNS:]:
        yield Text(f"{len(hidden_runs)} more failed.", style="yellow")


def _render_next_steps(directory: Path, sweep: SweepRecord) -> Text:
    def quote_path(name: str = "") -> str:
        return shlex.quote(str(directory / name))

    steps = {"Report": quote_path("report.html"), "MLflow": f"trident ui {quote_path()}"}
    if sweep.winner:
        steps["Predict"] = f"trident predict {quote_path('model')} IMAGE"
        steps["Retrain"] = f"trident train --config {quote_path('winner.yaml')}"
    return Text("\n".join(f"{label:8} {step}" for label, step in steps.items()))


def _render_leaderboard(leaderboard: Leaderboard, metric: str) -> Table:
    label = METRIC_LABELS[metric]
    table = _create_table("Model", [f"val {label}", f"test {label}", "from the winner [95%]"])
    for entry in leaderboard.entries:
        name, is_winner = Text(entry.label), entry is leaderboard.winner
        if entry.role != ENSEMBLE and entry.backbone:
            name.append(f"\n{shorten_backbone(entry.backbone)}", "dim")
        scores = (_format_score(row, metric) for row in (entry.val, entry.test))
        gap = entry.test.difference
        verdict = f"{gap}\n{gap.qualified_verdict}" if gap else "winner" * is_winner
        table.add_row(name, *scores, Text(verdict), style="bold" * is_winner)
    return table


def _render_worlds(sweep: SweepRecord, leaderboard: Leaderboard, top_k: int) -> Table:
    title = f"test {METRIC_LABELS[sweep.metric]}, top-{top_k}"
    table = _create_table(title, (label.replace(", ", ",\n") for label in WORLD_LABELS.values()))
    for entry in leaderboard.entries:
        scores = (get_world_scores(sweep, entry.test, world, top_k) for world in WORLD_LABELS)
        table.add_row(Text(entry.label), *(format_cell(s.get(sweep.metric)) for s in scores))
    return table


def _render_sensitivity(sweep: SweepRecord, runs: Runs, family: str) -> Iterator[RenderableType]:
    rows = [
        replace(
            point.row,
            group=f"{curve.setting} {format_value(point.value)}" + " *" * point.is_center,
            difference=point.differences.get(sweep.metric),
        )
        for curve in build_setting_curves(sweep, runs, family)
        for point in curve.points
    ]
    title = f"{format_title(sweep, family, 'sensitivity')}\n* selected"
    yield from _render_scores(title, "val", rows, sweep.metric, "*")
    yield from map(Text, describe_sensitivity(sweep, runs, family))


def _render_scores(
    title: str, split: str, rows: Sequence[Row], metric: str, reference: str | None = None
) -> Iterator[Table]:
    """Yield a table of `rows` unless it is empty, with differences if `reference` is given."""
    if not any(row.runs for row in rows):
        return
    show_differences = reference and any(row.difference for row in rows)
    columns = [f"{split} {METRIC_LABELS[metric]}"]
    columns += [f"from {reference} [95%]", ""] if show_differences else []
    table = _create_table(title, columns)
    for row in rows:
        gap = row.difference if show_differences else None
        verdict = (str(gap), gap.qualified_verdict) if gap else ()
        table.add_row(*map(Text, (row.group, _format_score(row, metric), *verdict)))
    yield table


def _create_table(title: str, columns: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(Text(title), overflow="fold")
    for column in columns:
        table.add_column(Text(column), justify="right")
    return table


def _format_score(row: Row, metric: str) -> str:
    if not row.runs:
        return ""
    text = str(row.metrics[metric])
    if len(row.runs) < row.planned_count:
        text += f" ({len(row.runs)} of {row.planned_count})"
    return text


def _format_epochs(run: RunRecord) -> str:
    suffix = {"PRUNED": " pruned", "FAIL": " failed", "COMPLETE": ""}.get(run.state, " so far")
    return f"{count_trained_epochs(run)}{suffix}"


class SweepProgress(Protocol):
    @property
    def sweep(self) -> SweepRecord: ...

    @property
    def runs(self) -> Mapping[str, RunRecord]: ...


@contextmanager
def display_progress(console: Console | None = None) -> Iterator[Callable[[SweepProgress], None]]:
    """Yield a callback that shows a sweep's current state, by default on `sys.stdout`."""
    console = console or Console()
    # A Jupyter kernel sets FORCE_COLOR, so rich alone may take its output for a terminal.
    if not (console.is_interactive and console.file.isatty()):
        yield _ProgressLogger(console)
        return
    live = Live(console=console, auto_refresh=False, transient=True)
    with ExitStack() as stack:

        def update_display(state: SweepProgress) -> None:
            if not live.is_started:  # started late, because feature extraction draws its own bars
                stack.enter_context(live)
            sweep, runs = state.sweep, state.runs
            # The settings of several families would push the later ones off the screen.
            tables = render_best_trials(sweep, runs, show_settings=len(sweep.searches) == 1)
            header = render_status_line(sweep, running=True), render_progress_bars(sweep, runs)
            live.update(Group(*header, *tables), refresh=True)

        yield update_display


class _ProgressLogger:
    """Prints a line for each run that finishes, and a heartbeat when none does."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._reported: set[str] | None = None
        self._last_printed_at = -math.inf

    def __call__(self, state: SweepProgress) -> None:
        sweep, runs = state.sweep, state.runs
        finished = {run.name for run in runs.values() if run.finished}
        # The runs that are finished at the first call belong to an earlier launch.
        new_names = [] if self._reported is None else sorted(finished - self._reported)
        self._reported = finished
        if not new_names and time.monotonic() < self._last_printed_at + _HEARTBEAT_SECONDS:
            return
        self._last_printed_at = time.monotonic()
        stages = count_stage_runs(sweep, runs)
        counts = ", ".join(f"{title} {count}/{total}" for title, count, total in stages)
        suffix = "; ".join(filter(None, (counts, format_time_left(sweep))))
        events = [_describe_finished_run(runs[name], sweep.metric) for name in new_names]
        for event in events or [sweep.dataset_name]:
            print(f"{event} ({suffix})", file=self._console.file, flush=True)


def _describe_finished_run(run: RunRecord, metric: str) -> str:
    if run.state == "FAIL":
        return f"{run.name} failed: {run.error}"
    if run.value is None:
        return f"{run.name} ended"
    pruned = f", pruned at epoch {count_trained_epochs(run)}" * (run.state == "PRUNED")
    score = f"val {METRIC_LABELS[metric]} {format_percent(run.value)}"
    return f"{run.name}: {score}{pruned}{format_device_suffix(run)}"
