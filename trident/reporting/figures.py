"""The report's figures, drawn in a child process that `report.py` starts.

Matplotlib's backend and rcParams are global, so drawing in the caller's process would affect, and
be affected by, the plots of a notebook.
"""

import io
import math
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, cycle, product
from statistics import median
from typing import Any, NamedTuple, TypedDict

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, NullLocator

from trident.evaluation.analysis_file import Analysis
from trident.records import RunRecord, SweepRecord
from trident.reporting.paper_tables import NamedSweep
from trident.reporting.summary import (
    SPLIT_LABELS,
    STATE_LABELS,
    format_value,
    list_searched_settings,
)
from trident.results.comparisons import (
    SENSITIVITY_METRICS,
    Row,
    Runs,
    SplitName,
    get_current_trials,
    select_ablation_rows,
)
from trident.results.leaderboard import get_label
from trident.results.scores import METRIC_LABELS, Difference, format_percent
from trident.results.sensitivity import SettingCurve, build_setting_curves

DARK, GREY, LIGHT_GREY = "#26303a", "#8793a0", "#cdd4db"
BEST_COLOR, REFERENCE_COLOR = "#0f6e84", "#c2681c"

_STYLE: Any = {
    "svg.fonttype": "none",  # write text elements, not glyph outlines
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "svg.hashsalt": "report",  # make the output deterministic
    "text.parse_math": False,  # a label may contain "$"
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.4,
    "legend.columnspacing": 1.1,
} | dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), DARK)
_MAX_LABEL_LENGTH = 28
_MAX_PANELS_PER_ROW = 6
_WIDE_INCHES = 9.8
_INTERVAL_NOTE = "Bars are 95% intervals of the difference; one that ends in an arrow is cut short."


class Plot(TypedDict):
    svg: str
    pdf: bytes
    caption: str


class _Series(NamedTuple):
    """The trials that share a legend entry."""

    label: str
    color: str
    trials: list[RunRecord]

    @property
    def is_highlighted(self) -> bool:
        return self.color in (BEST_COLOR, REFERENCE_COLOR)


def draw_figures(sweep: SweepRecord, runs: Runs, analysis: Analysis | None) -> dict[str, Plot]:
    """Return the figures that the sweep has results for, by file stem."""
    plots = {"seen-unseen": _plot_seen_unseen_curve(analysis)} if analysis else {}
    if analysis and analysis.precision_curves:
        plots["precision-coverage"] = _plot_precision_curves(analysis)
    for family, search in sweep.searches.items():
        for name, plot in _draw_family_figures(sweep, runs, family):
            plots[search.prefix + name] = plot
    return plots


def draw_combined_figures(
    sweeps: Mapping[str, NamedSweep], analyses: Mapping[str, Analysis]
) -> dict[str, Plot]:
    """Return the figures of several sweeps, by file stem. Both are keyed by a file name prefix."""
    plots = {}
    if analyses:
        axes = _create_axes("Unseen accuracy (%)", "Seen accuracy (%)")
        for prefix, analysis in analyses.items():
            curve = _to_percent(analysis.unseen_curve), _to_percent(analysis.seen_curve)
            axes.plot(*curve, label=_format_label(sweeps[prefix].name))
        axes.set(xlim=(0, None), ylim=(0, None))
        plots["seen-unseen"] = _render_plot(axes, "Each exported model on its test split.", 2)
    for prefix, (name, sweep, runs, _) in sweeps.items():
        for family, search in sweep.searches.items():
            for stem, plot in _draw_analysis_figures(sweep, runs, family):
                plot["caption"] = f"{name}, {get_label(sweep, family)}. {plot['caption']}"
                plots[prefix + search.prefix + stem] = plot
    return plots


def _draw_family_figures(sweep: SweepRecord, runs: Runs, family: str) -> Iterator[tuple[str, Plot]]:
    trials = [run for run in get_current_trials(runs, family) if run.value is not None]
    series = _group_trials(sweep, family, trials)
    if trials:
        yield "search-history", _plot_search_history(sweep, trials, series)
    if any(len(run.history) > 1 for run in trials):  # a closed-form fit has no curve
        yield "learning-curves", _plot_learning_curves(sweep, series)
    if importance := sweep.searches[family].importance:
        yield "importance", _plot_importance(importance)
    if len(trials) > 1 and list_searched_settings(trials):
        yield "parallel-coordinates", _plot_parallel_coordinates(sweep, trials, series)
        yield "settings", _plot_trials_by_setting(sweep, family, trials, series)
    yield from _draw_analysis_figures(sweep, runs, family)


def _draw_analysis_figures(
    sweep: SweepRecord, runs: Runs, family: str
) -> Iterator[tuple[str, Plot]]:
    if curves := build_setting_curves(sweep, runs, family):
        yield "sensitivity", _plot_sensitivity(sweep, family, curves)
    split, rows = select_ablation_rows(sweep, runs, family)
    if compared_rows := [row for row in rows if row.difference]:
        yield "ablation", _plot_ablation(sweep, split, compared_rows)


def _plot_seen_unseen_curve(analysis: Analysis) -> Plot:
    axes = _create_axes("Unseen accuracy (%)", "Seen accuracy (%)")
    unseen, seen = _to_percent(analysis.unseen_curve), _to_percent(analysis.seen_curve)
    auc, best_hm = (format_percent(analysis.metrics[name]) for name in ("auc", "best_hm"))
    seed = "" if analysis.seed is None else f" (seed {analysis.seed}, the best on validation)"
    axes.plot(unseen, seen, color=BEST_COLOR)
    axes.fill_between(unseen, seen, color=BEST_COLOR, alpha=0.12, lw=0, label=f"test AUC {auc}")
    x, y = max(zip(unseen, seen, strict=True), key=lambda xy: xy[0] * xy[1] / (sum(xy) or 1))
    axes.plot(x, y, "o", color=REFERENCE_COLOR, label=f"best HM {best_hm}")
    axes.set(xlim=(0, None), ylim=(0, None))
    return _render_plot(
        axes,
        f"The exported model{seed} on the test split. Increasing the bias towards unseen pairs "
        "trades seen accuracy for unseen accuracy.",
    )


def _plot_precision_curves(analysis: Analysis) -> Plot:
    axes = _create_axes("Coverage: images that get a tag (%)", "Precision: correct tags (%)")
    colors = cycle((BEST_COLOR, REFERENCE_COLOR))
    for (word_type, curve), color in zip(analysis.precision_curves.items(), colors, strict=False):
        points = _to_percent(curve["coverages"]), _to_percent(curve["precisions"])
        axes.plot(*points, color=color, label=word_type, marker="o", markevery=[-1], ms=4)
    axes.set_xlim(0, 102)
    axes.grid(axis="y", color=LIGHT_GREY, linewidth=0.5)
    return _render_plot(
        axes,
        "The exported model on the test split, if it tags only the images where a word's "
        "probability reaches a threshold. Lowering the threshold moves to the right.",
    )


def _plot_ablation(sweep: SweepRecord, split: SplitName, rows: Sequence[Row]) -> Plot:
    x_label = (
        f"{SPLIT_LABELS[split].capitalize()} {METRIC_LABELS[sweep.metric]} minus the full model's"
    )
    axes = _create_axes(x_label, "", height=1.4 + 0.27 * len(rows))
    axes.axvline(0, color=DARK, linewidth=0.8)
    differences = [row.difference for row in reversed(rows) if row.difference]
    limit = _get_max_margin(differences)
    for y, difference in enumerate(differences):
        _plot_difference(axes, difference, limit, y, None)
    axes.set_ylim(-0.6, len(rows) - 0.4)
    axes.set_yticks(range(len(rows)), [_format_label(row.group) for row in reversed(rows)])
    return _render_plot(axes, f"Each variant minus the full model, in points. {_INTERVAL_NOTE}")


def _plot_sensitivity(sweep: SweepRecord, family: str, curves: Sequence[SettingCurve]) -> Plot:
    descriptions = sweep.searches[family].setting_descriptions
    y_labels = [f"Validation {METRIC_LABELS[metric]}" for metric in SENSITIVITY_METRICS]
    panel_rows = _create_panels(len(curves), y_labels)
    for metric, panels in zip(SENSITIVITY_METRICS, panel_rows, strict=True):
        limit = _get_max_margin(
            [p.differences[metric] for c in curves for p in c.points if metric in p.differences]
        )
        for curve, axes in zip(curves, panels, strict=True):
            points = [point for point in curve.points if point.row.runs]
            values, description = [p.value for p in points], descriptions.get(curve.setting, "")
            positions = _set_setting_axis(axes, curve.setting, description, values)
            means = _to_percent([point.row.means[metric] for point in points])
            center = next(index for index, point in enumerate(points) if point.is_center)
            axes.axhline(means[center], color=DARK, linestyle=":", linewidth=0.8)
            axes.plot(positions, means, color=LIGHT_GREY if _is_numeric(values) else "none")
            for point, x, mean in zip(points, positions, means, strict=True):
                if difference := point.differences.get(metric):
                    _plot_difference(axes, difference, limit, x, means[center])
                elif not point.is_center:
                    axes.plot(x, mean, "o", color=GREY, mfc="white", ms=5, label="not tested yet")
            label = "selected value"
            axes.plot(
                positions[center], means[center], "D", color=REFERENCE_COLOR, ms=5, label=label
            )
    return _render_plot(
        panel_rows[0][0],
        "One setting at a time around the best config, as means over seeds. A value differs "
        f"significantly from the selected one if its bar misses the dotted line. {_INTERVAL_NOTE}",
    )


def _get_max_margin(differences: Sequence[Difference]) -> float:
    """Return the longest half of an interval to draw, so that one cannot flatten the plot."""
    intervals = [d.interval for d in differences if d.interval and not d.is_too_wide]
    typical = median([high - low for low, high in intervals] or [0])
    return max([1.5 * typical, *(abs(difference.mean) for difference in differences)])


def _plot_difference(
    axes: Axes, difference: Difference, max_margin: float, position: float, baseline: float | None
) -> None:
    """Draw a point with its interval: vertically from `baseline`, or horizontally if it is None."""

    def plot_gaps(gaps: Sequence[float], style: str, **options: Any) -> None:
        points = [position] * len(gaps), [(baseline or 0) + 100 * gap for gap in gaps]
        axes.plot(*(points[::-1] if baseline is None else points), style, color=color, **options)

    color, mean = BEST_COLOR if difference.is_significant else GREY, difference.mean
    if not difference.interval or difference.is_too_wide:
        plot_gaps([mean], "o", mfc="white", ms=5, label="too little data")
        return
    ends = [min(max(end, mean - max_margin), mean + max_margin) for end in difference.interval]
    plot_gaps(ends, "-", linewidth=1.2)
    arrows = "<>" if baseline is None else "v^"
    for end, true_end, arrow in zip(ends, difference.interval, arrows, strict=True):
        if end != true_end:
            plot_gaps([end], arrow, ms=4)
    plot_gaps([mean], "o", ms=5, label="not " * (not difference.is_significant) + "significant")


def _plot_search_history(
    sweep: SweepRecord, trials: Sequence[RunRecord], series: Sequence[_Series]
) -> Plot:
    axes = _create_axes("Trial", _format_objective(sweep))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    best_values = list(accumulate(_to_percent([run.value for run in trials]), max))
    axes.step([run.number or 0 for run in trials], best_values, where="post", color=LIGHT_GREY)
    for label, color, members in series:
        points = [run.number or 0 for run in members], _to_percent([run.value for run in members])
        _plot_trial_markers(axes, points, color, label)
    if sweep.baseline:
        label = _format_label(get_label(sweep, sweep.baseline_family))
        value = 100 * sweep.baseline["val"][sweep.metric]
        axes.axhline(value, color=DARK, linestyle=":", linewidth=1, label=label)
    return _render_plot(axes, "Each trial at its best epoch. The step line is the best so far.")


def _plot_trials_by_setting(
    sweep: SweepRecord, family: str, trials: Sequence[RunRecord], series: Sequence[_Series]
) -> Plot:
    settings, descriptions = (
        list_searched_settings(trials),
        sweep.searches[family].setting_descriptions,
    )
    [panels] = _create_panels(len(settings), [_format_objective(sweep)])
    for setting, axes in zip(settings, panels, strict=True):
        values = _list_values(trials, setting)
        positions = _set_setting_axis(axes, setting, descriptions.get(setting, ""), values)
        x = dict(zip((run.name for run in trials), positions, strict=True))
        for label, color, members in series:
            points = [x[run.name] for run in members], _to_percent([run.value for run in members])
            _plot_trial_markers(axes, points, color, label)
    return _render_plot(
        panels[0],
        "Each trial against each searched setting. Trials differ in several settings at once, and "
        "a pruned one stopped early, so a trend is only a hint.",
    )


def _plot_trial_markers(
    axes: Axes, points: Sequence[Sequence[float]], color: str, label: str
) -> None:
    edge, face = (GREY, "white") if color == LIGHT_GREY else (color, color)
    axes.plot(*points, "o", color=edge, mfc=face, ms=5, label=label)


def _plot_learning_curves(sweep: SweepRecord, series: Sequence[_Series]) -> Plot:
    axes = _create_axes("Epoch", _format_objective(sweep))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    for group in series:
        points: list[tuple[float, float]] = []
        for run in group.trials:
            points += [(result.epoch, 100 * result.val[sweep.metric]) for result in run.history]
            points.append((math.nan, math.nan))  # one line with gaps draws faster than many lines
        width = 2 if group.is_highlighted else 0.9
        axes.plot(*zip(*points, strict=True), color=group.color, lw=width, label=group.label)
    return _render_plot(axes, "The validation score of every trial, by epoch.")


def _plot_importance(importance: Mapping[str, float]) -> Plot:
    names = sorted(importance, key=lambda name: importance[name])
    axes = _create_axes("Importance (%)", "", height=1.1 + 0.27 * len(names))
    values = _to_percent([importance[name] for name in names])
    axes.bar_label(
        axes.barh(range(len(names)), values, 0.6, color=BEST_COLOR), fmt="%.0f", padding=3
    )
    axes.set_yticks(range(len(names)), [_format_label(name) for name in names])
    return _render_plot(
        axes,
        "Each setting's share in what sets the best trials apart. It is rough with few trials, "
        "and gives no direction.",
    )


def _plot_parallel_coordinates(
    sweep: SweepRecord, trials: Sequence[RunRecord], series: Sequence[_Series]
) -> Plot:
    columns: dict[str, Sequence[Any]] = {
        name: _list_values(trials, name) for name in list_searched_settings(trials)
    }
    columns[_format_objective(sweep)] = _to_percent([run.value for run in trials])
    axes = _create_axes("", "", width=max(_WIDE_INCHES, 0.85 * len(columns)), height=3.8)
    column_heights = []
    for x, values in enumerate(columns.values()):
        heights, tick_labels = _scale_column(values)
        column_heights.append(heights)
        axes.plot([x, x], [0, 1], color=GREY, linewidth=0.8)
        for y, text in tick_labels.items():
            axes.text(x, y + (0.05 if y else -0.06), text, ha="center", va="center", size=8.5)
    lines = dict(zip((r.name for r in trials), zip(*column_heights, strict=True), strict=True))
    for group in series:
        for index, run in enumerate(group.trials):
            line = lines[run.name]
            width, alpha = (2.2, 1) if group.is_highlighted else (1, 0.5 + 0.5 * line[-1] ** 3)
            label = None if index else group.label
            axes.plot(line, color=group.color, label=label, lw=width, alpha=alpha)
    names = [_format_label(name).replace("_", "\n").replace(" ", "\n") for name in columns]
    axes.set_xticks(range(len(columns)), names, size=8.5)
    axes.set(yticks=[], ylim=(-0.1, 1.1), frame_on=False)
    axes.tick_params(length=0)
    return _render_plot(
        axes, "Each line joins a trial's hyperparameters and score. Wide ranges use a log scale."
    )


def _scale_column(values: Sequence[Any]) -> tuple[list[float], dict[float, str]]:
    """Return the height of each value, in [0, 1], and the axis's tick labels by height."""
    is_numeric, positions = _is_numeric(values), _get_positions(values)
    if _has_wide_range(values):
        positions = [math.log(position) for position in positions]
    low, high = min(positions), max(positions)
    heights = [(position - low) / (high - low) if high > low else 0.5 for position in positions]
    tick_labels = {
        height: _format_label(value)
        for height, position, value in zip(heights, positions, values, strict=True)
        if not is_numeric or position in (low, high)
    }
    return heights, tick_labels


def _list_values(trials: Sequence[RunRecord], setting: str) -> list[Any]:
    return [run.params.get(setting, run.settings.get(setting)) for run in trials]


def _is_numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _has_wide_range(values: Sequence[Any]) -> bool:
    return _is_numeric(values) and max(values) > 10 * min(values) > 0


def _get_positions(values: Sequence[Any]) -> list[float]:
    """Return numbers unchanged, and other values as their indices in sorted order."""
    if _is_numeric(values):
        return list(values)
    texts = [format_value(value) for value in values]
    return [sorted(set(texts)).index(text) for text in texts]


def _set_setting_axis(
    axes: Axes, setting: str, description: str, values: Sequence[Any]
) -> list[float]:
    """Scale and label the x axis for `values` of `setting`, and return their positions on it."""
    positions = _get_positions(values)
    symbol, has_symbol, _ = description.partition(", the ")  # as in "q, the number of masks"
    label = f"{setting} ({symbol})" if has_symbol and len(symbol) == 1 else setting
    axes.set_xlabel(_format_label(label))
    axes.margins(x=0.1 if _is_numeric(values) else 0.4)
    if not _is_numeric(values) or len(set(positions)) == 1:
        labels = dict(zip(positions, map(_format_label, values), strict=True))
        axes.set_xticks(list(labels), list(labels.values()))
    elif _has_wide_range(values):
        axes.set_xscale("log")
        subs = (1,) if max(values) > 20 * min(values) else (1, 3)
        axes.xaxis.set(major_locator=LogLocator(subs=subs), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        is_integer = all(type(value) is int for value in values)
        axes.locator_params("x", nbins=3 + is_integer, integer=is_integer, steps=[1, 2, 5, 10])
    return positions


def _group_trials(sweep: SweepRecord, family: str, trials: Sequence[RunRecord]) -> list[_Series]:
    """Return the non-empty series of `trials`, in drawing order."""
    search, best_group = sweep.searches[family], sweep.families.get(family)
    best_label = "winner" if best_group == sweep.winner else "best"
    reference_labels = [f"{_format_label(name)} config" for name in search.reference_epochs]
    colors = {label: LIGHT_GREY for state, label in STATE_LABELS.items() if state != "COMPLETE"}
    colors |= {"complete": GREY, "defaults": DARK}
    colors |= dict.fromkeys(reference_labels, REFERENCE_COLOR) | {best_label: BEST_COLOR}
    labels = {search.default_group: "defaults"}
    labels |= dict(zip(search.reference_groups, reference_labels, strict=True))
    labels[best_group] = best_label

    series = {label: _Series(label, color, []) for label, color in colors.items()}
    for run in trials:
        is_reference = search.is_reference_trial(run)
        group = search.reference_groups[run.number or 0] if is_reference else run.group
        series[labels.get(group, STATE_LABELS[run.state])].trials.append(run)
    return [group for group in series.values() if group.trials]


def _format_objective(sweep: SweepRecord) -> str:
    return f"Validation {METRIC_LABELS[sweep.metric]}"


def _format_label(value: object) -> str:
    """Return `value` as text that is short enough to leave space for the axes."""
    text = format_value(value)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


def _to_percent(fractions: Sequence[float | None]) -> list[float]:
    return [100 * (fraction or 0) for fraction in fractions]


def _create_axes(x_label: str, y_label: str, width: float = 4.8, height: float = 3.3) -> Axes:
    return Figure((width, height)).add_subplot(xlabel=x_label, ylabel=y_label)


def _create_panels(count: int, y_labels: Sequence[str]) -> list[list[Axes]]:
    """Return `count` panels for each of `y_labels`. Those of one label share their y axis."""
    block_count = math.ceil(count / _MAX_PANELS_PER_ROW)
    column_count, row_count = math.ceil(count / block_count), block_count * len(y_labels)
    size = min(_WIDE_INCHES, 1.6 + 2.4 * column_count), 0.4 + 2.0 * row_count
    grid = Figure(size).add_gridspec(row_count, column_count)
    assert grid.figure
    panels: list[list[Axes]] = [[] for _ in y_labels]
    for index, (offset, y_label) in product(range(count), enumerate(y_labels)):
        block, column = divmod(index, column_count)
        first = next(iter(panels[offset]), None)
        axes = grid.figure.add_subplot(grid[block * len(y_labels) + offset, column], sharey=first)
        axes.set_ylabel("" if column else y_label)
        axes.tick_params(labelleft=not column, labelsize=8.5)
        panels[offset].append(axes)
    return panels


def _render_plot(axes: Axes, caption: str, max_legend_columns: int = 4) -> Plot:
    """Render the figure that has `axes`, with one legend for all of its panels."""
    figure, svg, pdf = axes.get_figure(root=True), io.StringIO(), io.BytesIO()
    assert figure
    entries = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in figure.axes)
    if handles := {label: handle for handle, label in chain(*entries)}:
        fits = len(handles) <= max_legend_columns or figure.get_figwidth() >= _WIDE_INCHES
        column_count = len(handles) if fits else min(max_legend_columns, 3)
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=column_count)
    ConstrainedLayoutEngine().execute(figure)  # once: with an engine set, each save draws twice
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"svg": svg.getvalue(), "pdf": pdf.getvalue(), "caption": caption}


if __name__ == "__main__":
    function_name, arguments = pickle.load(sys.stdin.buffer)
    with matplotlib.style.context(["default", _STYLE]):
        pickle.dump(globals()[function_name](*arguments), sys.stdout.buffer)
