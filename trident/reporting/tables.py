"""The contents of a sweep's tables, independent of the output format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from trident.evaluation.analysis_file import Analysis
from trident.records import (
    ENSEMBLE,
    FULL_MODEL,
    WORD_VECTORS,
    RunRecord,
    Stage,
    SweepRecord,
    get_trials,
)
from trident.reporting.published import describe_sources, list_published_results
from trident.reporting.summary import (
    SPLIT_LABELS,
    STATE_LABELS,
    count_trained_epochs,
    describe_split_size,
    format_protocol,
    format_title,
    list_searched_settings,
    shorten_backbone,
)
from trident.results.comparisons import (
    SENSITIVITY_METRICS,
    Row,
    Runs,
    SplitName,
    build_rows,
    find_outdated_runs,
    get_confirmation_reference,
    get_confirmation_rows,
    get_split_rows,
    select_ablation_rows,
    sort_rows,
)
from trident.results.leaderboard import Leaderboard, build_leaderboard, get_label
from trident.results.scores import (
    METRIC_LABELS,
    ONE_SEED,
    SEEDS_ONLY,
    Difference,
    MeanAndStd,
    format_count,
    has_inexact_auc,
)
from trident.results.sensitivity import build_setting_curves
from trident.results.worlds import get_own_world

# Every fraction is a MeanAndStd or a Difference, shown in percent. A float is a setting's value.
Cell = str | int | float | MeanAndStd | Difference | None

METRIC_DEFINITIONS = (
    "AUC is the area under the curve of seen against unseen accuracy, at the 20 or so biases that "
    "papers use, and HM is the best harmonic mean on it."
)
_VARIANT_DESCRIPTIONS = {
    FULL_MODEL: "every component",
    WORD_VECTORS: "static word vectors instead of the language model's",
}
_BEST_TRIAL_COUNT = 7


@dataclass(frozen=True)
class Table:
    name: str  # the stem of its files
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    split: SplitName | None = None  # of its scores
    highlighted: Cell = None  # the first cell of the row to highlight
    reference: str = ""  # what each Δ is the difference from
    descriptions: dict[str, str] = field(default_factory=dict)  # by a row's first cell
    column_groups: Sequence[str] = ()  # for each column, the title above its own, or ""
    has_sections: bool = False  # whether the first column is a heading that adjacent rows share
    csv_columns: dict[str, list[Cell]] = field(default_factory=dict)  # that only the CSV has

    @property
    def full_header(self) -> list[str]:
        """The header with each column's group, for a format that has one header row."""
        groups = self.column_groups or [""] * len(self.header)
        return [
            f"{g}: {title}" if g else title for g, title in zip(groups, self.header, strict=True)
        ]

    def qualify_title(self, title: str) -> str:
        """Return a column's title with its split and its reference, to be read with no caption."""
        if not self.split or (metric := title.removeprefix("Δ ")) not in METRIC_LABELS.values():
            return title
        label = f"{SPLIT_LABELS[self.split]} {metric}"
        return label if title == metric else f"Δ {label} from {self.reference}"


def to_cell(value: object) -> Cell:
    """Return a setting's value as a cell. Booleans, lists and dicts are written as JSON."""
    if isinstance(value, str | int | float | None) and not isinstance(value, bool):
        return value
    return json.dumps(value, ensure_ascii=False)


def build_result_tables(sweep: SweepRecord, runs: Runs) -> list[Table]:
    """Return the tables that compare groups of runs, omitting those with no results yet."""
    tables = [
        _build_leaderboard_table(sweep, runs),
        _build_confirmation_table(sweep, runs),
        *(_build_ablation_table(sweep, runs, family) for family in sweep.searches),
        *(build_sensitivity_table(sweep, runs, family) for family in sweep.searches),
        _build_splits_table(sweep, runs),
        _build_baseline_table(sweep, runs),
    ]
    return [table for table in tables if table]


def _build_leaderboard_table(sweep: SweepRecord, runs: Runs) -> Table | None:
    if (leaderboard := build_leaderboard(sweep, runs)) is None:
        return None
    entries = leaderboard.entries
    published = list_published_results(sweep, get_own_world(sweep), sweep.top_k)
    rows = [replace(entry.test, group=entry.label) for entry in entries]
    subject = "The winner, selected on validation, and the best of each family"
    table = _build_comparison_table(sweep, "Model", subject, rows, "test", "the winner")
    caption = table.caption + describe_sources(published, sweep.open_world)
    caption += "".join(f" {e.label}: {e.training_caveat}." for e in entries if e.training_caveat)
    header, cells = table.header, table.rows
    cells[0][header.index("Verdict")] = "winner"
    header.insert(1, "Backbone")
    for row_cells, entry in zip(cells, entries, strict=True):
        row_cells.insert(1, shorten_backbone(entry.backbone))
    for result in published:
        scores = {METRIC_LABELS[name]: MeanAndStd(value) for name, value in result.metrics.items()}
        cells.append([result.label, result.backbone, *map(scores.get, header[2:])])
    label = leaderboard.winner.label
    return replace(table, name="results", title="Results", caption=caption, highlighted=label)


def _build_confirmation_table(sweep: SweepRecord, runs: Runs) -> Table | None:
    rows = sort_rows(get_confirmation_rows(sweep, runs), sweep.metric)
    if not any(row.runs for row in rows):
        return None
    group = get_confirmation_reference(sweep)
    reference = "the winner" if group in (sweep.winner, None) else f"the {group} config"
    table = _build_comparison_table(sweep, "Settings", "The candidates", rows, "val", reference)
    caption = table.caption
    caption += " This table selects the winner, so the winner's score is optimistically biased."
    if ENSEMBLE in sweep.families:
        caption += f" So is that of the ensemble, “{ENSEMBLE}”, which was fitted on these images."
    return replace(
        table,
        name="confirmation",
        title="Confirmation",
        caption=caption,
        highlighted=sweep.winner,
        descriptions=_describe_candidates(sweep, rows),
    )


def _build_ablation_table(sweep: SweepRecord, runs: Runs, family: str) -> Table | None:
    search, subject = sweep.searches[family], get_label(sweep, family)
    split, rows = select_ablation_rows(sweep, runs, family)
    if not any(row.runs for row in rows):
        return None
    seeded = any(row.seeded for row in rows)
    if search.ablated_group:
        subject = f"the best {subject} ({search.ablated_group})"
    subject = f"Variants of {subject}{' on common seeds' * seeded}"
    table = _build_comparison_table(sweep, "Variant", subject, rows, split, "the full model")
    caption = table.caption
    if len(rows) > 2 and any(row.difference for row in rows):
        caption += f" The intervals have a Bonferroni correction for {len(rows) - 1} variants."
    if search.ablated_group and seeded:
        caption += " The seeds are new, so the full model's score differs from the other tables."
    return replace(
        table,
        name=f"{search.prefix}ablation",
        title=format_title(sweep, family, "ablation"),
        caption=caption,
        highlighted=FULL_MODEL,
        descriptions=_VARIANT_DESCRIPTIONS | search.variant_descriptions,
    )


def build_sensitivity_table(sweep: SweepRecord, runs: Runs, family: str) -> Table | None:
    if not (curves := build_setting_curves(sweep, runs, family)):
        return None
    search, rows, reference = sweep.searches[family], [], "the selected value"
    labels = [METRIC_LABELS[name] for name in SENSITIVITY_METRICS]
    cells: list[list[Cell]] = []
    for curve in curves:
        for point in curve.points:
            rows.append(row := replace(point.row, difference=point.differences.get(sweep.metric)))
            cells.append(
                [
                    curve.setting,
                    "none" if point.value is None else to_cell(point.value),
                    *map(row.metrics.get, SENSITIVITY_METRICS),
                    *map(point.differences.get, SENSITIVITY_METRICS),
                    "selected" if point.is_center else _format_verdict(row),
                    _format_seeds(row),
                ]
            )
    caption = (
        f"One setting at a time around the best {get_label(sweep, family)} "
        f"({search.sensitivity_center}), on new common seeds: {_format_scope(sweep, 'val')}."
        f"{_explain_columns(sweep, rows, 'val', reference)} The intervals have a Bonferroni "
        f"correction for each setting's values. The verdict is on {METRIC_LABELS[sweep.metric]}. "
        "The same images selected that config, which slightly favours it."
    )
    return Table(
        f"{search.prefix}sensitivity",
        format_title(sweep, family, "sensitivity"),
        caption,
        ["setting", "value", *labels, *(f"Δ {label}" for label in labels), "Verdict", "Seeds"],
        cells,
        "val",
        reference=reference,
        descriptions=search.setting_descriptions,
    )


def _build_splits_table(sweep: SweepRecord, runs: Runs) -> Table | None:
    rows = get_split_rows(sweep, runs)
    if not (numbers := sorted({run.split for row in rows for run in row.runs})):
        return None
    objective = METRIC_LABELS[sweep.metric]
    caption = (
        f"The candidates on {format_count(len(numbers), 'other split')}, with different held-out "
        f"pairs and one run on each: {_format_scope(sweep, 'test')}."
        + _explain_columns(sweep, rows, "test", "the winner", "splits")
    )
    header = ["Settings", objective, *(f"Split {n}" for n in numbers), f"Δ {objective}", "Verdict"]
    cells: list[list[Cell]] = []
    for row in rows:
        by_split = {run.split: MeanAndStd(run.test[sweep.metric]) for run in row.runs if run.test}
        scores = row.metrics.get(sweep.metric), *map(by_split.get, numbers)
        cells.append([row.group, *scores, row.difference, _format_verdict(row)])
    descriptions = _describe_candidates(sweep, rows)
    return Table(
        "splits",
        "Other splits",
        caption,
        header,
        cells,
        "test",
        sweep.winner,
        "the winner",
        descriptions,
    )


def _build_baseline_table(sweep: SweepRecord, runs: Runs) -> Table | None:
    rows = [row for row in build_rows(sweep.screen, runs, "val").values() if row.runs]
    if not rows:
        return None
    cells: list[list[Cell]] = []
    for row in (rows := sort_rows(rows, sweep.metric)):
        label, backbone = _get_run_label(sweep, row.runs[0]), shorten_backbone(row.runs[0].backbone)
        cells.append([label, backbone, *map(row.metrics.get, METRIC_LABELS)])
    caption = f"One run of each baseline on each backbone: {_format_scope(sweep, 'val')}."
    caption += f" Percent. {METRIC_DEFINITIONS}"
    header, exact_aucs = ["Model", "Backbone", *METRIC_LABELS.values()], _list_exact_aucs(rows)
    return Table("screen", "Baselines", caption, header, cells, "val", csv_columns=exact_aucs)


def build_trials_table(sweep: SweepRecord, runs: Runs, family: str) -> Table:
    """Return the trials of `family`, best first. Outdated trials come last, with no score."""
    trials = get_trials(runs, family)
    setting_names, outdated = list_searched_settings(trials), find_outdated_runs(trials)
    cells: list[list[Cell]] = [
        [
            run.name,
            "outdated" if run.name in outdated else STATE_LABELS[run.state],
            None if run.value is None or run.name in outdated else MeanAndStd(run.value),
            run.best_epoch,
            count_trained_epochs(run),
            *(to_cell(run.params.get(name, run.settings.get(name))) for name in setting_names),
        ]
        for run in sorted(trials, key=lambda run: (run.name in outdated, -(run.value or 0)))
    ]
    seed = ", on one shared seed" * any(run.seeded for run in trials)
    return Table(
        f"{sweep.searches[family].prefix}trials",
        format_title(sweep, family, "trials"),
        f"Each {get_label(sweep, family)} trial at its best epoch{seed}: "
        f"{_format_scope(sweep, 'val')}.",
        ["Trial", "State", METRIC_LABELS[sweep.metric], "Best epoch", "Epochs", *setting_names],
        cells,
        "val",
        sweep.families.get(family),
    )


def select_best_trials(trials: Table) -> Table:
    """Return the first rows of a table from `build_trials_table`, without the settings."""
    return replace(
        trials,
        name=f"best-{trials.name}",
        caption="The best trials, from one run each.",
        header=trials.header[:4],
        rows=[row[:4] for row in trials.rows[:_BEST_TRIAL_COUNT]],
    )


def build_config_diff_table(
    sweep: SweepRecord, leaderboard: Leaderboard, family: str
) -> Table | None:
    """Return the settings in which the best of `family` differs from its reference or defaults."""
    best = leaderboard.best_by_family.get(family)
    defaults = [e for e in leaderboard.entries if e.role == family and e.source == "default"]
    untuned = next(iter(leaderboard.list_references(family) + defaults), None)
    if best is None or untuned is None:
        return None
    original = untuned.test.runs[0].settings
    cells: list[list[Cell]] = [
        [name, to_cell(value), to_cell(original.get(name))]
        for name, value in best.test.runs[0].settings.items()
        if name != "seed" and value != original.get(name)
    ]
    caption = f"Where the best {best.role_label} differs from its {untuned.config_name}."
    header = ["Setting", best.group, untuned.config_name]
    descriptions = sweep.searches[family].setting_descriptions
    table = Table(f"{family}-changes", "Changes", caption, header, cells, descriptions=descriptions)
    return table if cells else None


def build_ensemble_table(sweep: SweepRecord, runs: Runs) -> Table | None:
    if ENSEMBLE not in sweep.families or ENSEMBLE not in runs:
        return None
    cells: list[list[Cell]] = [
        [
            name,
            _get_run_label(sweep, run),
            shorten_backbone(run.backbone),
            None if run.value is None else MeanAndStd(run.value),
            weight,
        ]
        for name, weight in runs[ENSEMBLE].params.items()
        if (run := runs.get(name))
    ]
    caption = (
        "The ensemble adds its members' scores with these weights. A weight also corrects for the "
        "scale of a model's scores, so a larger one does not mean more influence."
    )
    header = ["Member", "Model", "Backbone", METRIC_LABELS[sweep.metric], "Weight"]
    return Table("ensemble", "Ensemble", caption, header, cells, "val")


def build_runs_table(runs: Runs) -> Table:
    cells: list[list[Cell]] = [
        [run.name, STATE_LABELS[run.state], count_trained_epochs(run), run.device, run.host]
        for run in sorted(runs.values(), key=lambda run: get_args(Stage).index(run.stage))
    ]
    header = ["Run", "State", "Epochs", "Device", "Host"]
    return Table("runs", "Runs", "Where each run last trained.", header, cells)


def build_error_tables(analysis: Analysis) -> list[Table]:
    worst_pairs = Table(
        "worst-pairs",
        "Worst pairs",
        "The test pairs with the lowest accuracy, in percent.",
        ["Pair", "Pair type", "Test images", "Accuracy"],
        [
            [p.pair, "seen" if p.seen else "unseen", p.images, MeanAndStd(p.right / p.images)]
            for p in analysis.worst_pairs
        ],
    )
    confusions = Table(
        "confusions",
        "Most frequent confusions",
        "Incorrect predictions on the test split, and their percentage of the true pair's images.",
        ["True pair", "Prediction", "Errors", "Share"],
        [[c.truth, c.answer, c.images, MeanAndStd(c.images / c.of)] for c in analysis.confusions],
    )
    return [worst_pairs, confusions]


def _build_comparison_table(
    sweep: SweepRecord,
    first_column: str,
    subject: str,
    rows: Sequence[Row],
    split: SplitName,
    reference: str,
) -> Table:
    """Return an unnamed table of scores, differences from `reference` and verdicts."""
    objective = METRIC_LABELS[sweep.metric]
    header = [first_column, *METRIC_LABELS.values(), f"Δ {objective}", "Verdict", "Seeds"]
    cells: list[list[Cell]] = []
    for row in rows:
        scores = map(row.metrics.get, METRIC_LABELS)
        cells.append([row.group, *scores, row.difference, _format_verdict(row), _format_seeds(row)])
    caption = f"{subject}: {_format_scope(sweep, split)}."
    caption += _explain_columns(sweep, rows, split, reference)
    exact_aucs = _list_exact_aucs(rows)
    return Table("", "", caption, header, cells, split, reference=reference, csv_columns=exact_aucs)


def _list_exact_aucs(rows: Sequence[Row]) -> dict[str, list[Cell]]:
    if not any(has_inexact_auc(row.means) for row in rows):
        return {}
    return {"Exact AUC": [row.metrics.get("exact_auc") for row in rows]}


def _get_run_label(sweep: SweepRecord, run: RunRecord) -> str:
    # A baseline's group is "ROLE-BACKBONE", where the role may differ from the run's family.
    roles = [r for r in sweep.labels if run.group in sweep.screen and run.group.startswith(f"{r}-")]
    return get_label(sweep, max(roles, key=len, default=run.family))


def _describe_candidates(sweep: SweepRecord, rows: Sequence[Row]) -> dict[str, str]:
    descriptions = {row.group: _get_run_label(sweep, row.runs[0]) for row in rows if row.runs}
    for search in sweep.searches.values():
        configs = {search.prefix + name: f"{name} config" for name in search.reference_epochs}
        for group, config in (configs | {search.default_group or "": "defaults"}).items():
            if group in descriptions:
                descriptions[group] += f", {config}"
    return descriptions


def _format_verdict(row: Row) -> str | None:
    if row.difference:
        return row.difference.qualified_verdict
    return None if row.runs else "no result"


def _format_seeds(row: Row) -> int | str:
    if row.runs and not row.seeded:
        return "none"
    count = len(row.runs)
    return count if count == row.planned_count else f"{count} of {row.planned_count}"


def _explain_columns(
    sweep: SweepRecord, rows: Sequence[Row], split: SplitName, reference: str, sample: str = "seeds"
) -> str:
    """Return the caption's sentences on units and intervals. Means are taken over `sample`."""
    varies = sample != "seeds" or any(row.seeded for row in rows)
    text = f" Percent, mean ± standard deviation over {sample}." if varies else " Percent."
    text += f" {METRIC_DEFINITIONS}"
    if not (caveats := {row.difference.caveat for row in rows if row.difference}):
        return text
    text += (
        f" Δ is a row's score minus that of {reference}, before rounding. Its 95% interval covers "
    )
    if caveats == {SEEDS_ONLY}:
        return (
            text + "seeds only, because per-image outcomes were not stored, and so is too narrow."
        )
    text += f"{f'{sample}, ' * varies}images and pairs."
    if ONE_SEED in caveats:
        text += f" Where it says “{ONE_SEED}”, one side ran once, so it omits that side's seeds."
    size = describe_split_size(sweep, split) if sample == "seeds" else None
    return f"{text} {size}" if size else text


def _format_scope(sweep: SweepRecord, split: SplitName) -> str:
    return f"{sweep.dataset_name}, {SPLIT_LABELS[split]} split, {format_protocol(sweep)}"
