"""The tables of a paper, which have a column group for each world or for each dataset."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

from trident.records import SweepRecord, World
from trident.reporting.published import PublishedResult, describe_sources, list_published_results
from trident.reporting.summary import SPLIT_LABELS, format_protocol, shorten_backbone
from trident.reporting.tables import METRIC_DEFINITIONS, Cell, Table, build_sensitivity_table
from trident.results.comparisons import Row, Runs, select_ablation_rows
from trident.results.leaderboard import Leaderboard, get_label
from trident.results.scores import METRIC_LABELS, MeanAndStd
from trident.results.worlds import WORLD_LABELS, get_world_scores

_METRICS = ("best_seen", "best_unseen", "best_hm", "auc")  # in the order that papers print
_UNITS = "Percent, mean ± standard deviation over seeds; a model without ± has one run."
_WORLD_DEFINITIONS = (
    "The closed world ranks the seen pairs and those of the test split, and the open world every "
    "attribute with every object."
)
_FEASIBILITY_DEFINITION = (
    "Feasibility calibration removes the unseen pairs whose words are unlike those seen together, "
    "below a threshold that each run selects on validation. It lowers a score where it removes "
    "true test pairs."
)

# Scores by section, row label, column group and metric.
_Scores = dict[str, dict[str, dict[str, Mapping[str, MeanAndStd]]]]


class NamedSweep(NamedTuple):
    name: str  # of its dataset; unique among the sweeps of one report
    sweep: SweepRecord
    runs: Runs
    leaderboard: Leaderboard


def build_worlds_table(sweep: SweepRecord, leaderboard: Leaderboard) -> Table | None:
    """Return the tested models in each world, with a section for each k."""
    rows = {entry.label: entry.test for entry in leaderboard.entries}
    if not any(run.worlds for row in rows.values() for run in row.runs):
        return None
    scores, published = _create_scores(), list[PublishedResult]()
    for top_k, (world, title) in product(sweep.top_ks, WORLD_LABELS.items()):
        published += _add_scores(scores[f"Top-{top_k}"], title, sweep, rows, world, top_k)
    caption = (
        f"{sweep.dataset_name}, test split. {_UNITS} {METRIC_DEFINITIONS} {_WORLD_DEFINITIONS}"
    )
    if finding := _describe_feasibility(leaderboard):
        caption += f" {_FEASIBILITY_DEFINITION} {finding}"
    else:
        caption += " Feasibility calibration needs word vectors: pass --feasibility-vectors."
    caption += describe_sources(published, has_open_world=True)
    titles = ["k", "Model"]
    return _build_table("worlds", "Both worlds", caption, titles, scores, WORLD_LABELS.values())


def build_combined_tables(sweeps: Sequence[NamedSweep]) -> list[Table]:
    """Return the tables that put `sweeps` side by side."""
    tables = [
        _build_results_table(sweeps),
        _build_datasets_table(sweeps),
        _build_ablation_table(sweeps),
        _build_sensitivity_table(sweeps),
    ]
    return [table for table in tables if table.rows]


def _build_results_table(sweeps: Sequence[NamedSweep]) -> Table:
    scores, published = _create_scores(), list[PublishedResult]()
    top_ks = sorted({top_k for named in sweeps for top_k in named.sweep.top_ks})
    for top_k, (world, title), named in product(top_ks, WORLD_LABELS.items(), sweeps):
        section, rows = scores[f"{title}, top-{top_k}"], _get_rows_by_method(named.leaderboard)
        published += _add_scores(section, named.name, named.sweep, rows, world, top_k)
    caption = f"Test split. {_UNITS} {METRIC_DEFINITIONS} {_WORLD_DEFINITIONS}"
    if any(_describe_feasibility(named.leaderboard) for named in sweeps):
        caption += f" {_FEASIBILITY_DEFINITION}"
    for name, sweep, _, leaderboard in sweeps:
        backbones = {b: None for e in leaderboard.entries for b in e.backbone.split(" + ")}
        caption += (
            f" On {name}, with {' and '.join(map(shorten_backbone, backbones))}, validation "
            f"({format_protocol(sweep)}) selected {leaderboard.winner.phrase}."
        )
        caveats = (entry for entry in leaderboard.entries if entry.training_caveat)
        caption += "".join(
            f" {e.label}: {e.training_caveat}." for e in caveats if e.declared_epochs
        )
    caption += describe_sources(published, has_open_world=True)
    names = [named.name for named in sweeps]
    return _build_table("results", "Results", caption, ["Protocol", "Model"], scores, names)


def _build_datasets_table(sweeps: Sequence[NamedSweep]) -> Table:
    columns = [("train", "seen_pairs"), ("train", "images")]
    columns += product(SPLIT_LABELS, ("seen_pairs", "unseen_pairs", "images"))
    return Table(
        "datasets",
        "Datasets",
        "The size of each split. A pair is seen if it has training images.",
        ["Dataset", *(key.replace("_", " ").capitalize() for _, key in columns)],
        [
            [named.name, *(named.sweep.counts.get(split, {}).get(key) for split, key in columns)]
            for named in sweeps
            if named.sweep.counts
        ],
        column_groups=["", *(SPLIT_LABELS.get(s, "training").capitalize() for s, _ in columns)],
    )


def _build_ablation_table(sweeps: Sequence[NamedSweep]) -> Table:
    scores, protocols, descriptions = _create_scores(), dict[str, str](), dict[str, str]()
    for name, sweep, runs, _ in sweeps:
        for family, search in sweep.searches.items():
            split, rows = select_ablation_rows(sweep, runs, family)
            for row in rows if split == "test" else ():
                scores[get_label(sweep, family)][row.group][name] = row.metrics
                protocols[name] = f"{name}, {format_protocol(sweep)}"
            descriptions |= search.variant_descriptions
    caption = (
        "Variants of each dataset's best config, on the test split: "
        f"{'; '.join(protocols.values())}. {_UNITS} {METRIC_DEFINITIONS} "
        "Each sweep's own ablation table has the intervals."
    )
    table = _build_table("ablation", "Ablation", caption, ["Model", "Variant"], scores, protocols)
    return replace(table, descriptions=descriptions)


def _build_sensitivity_table(sweeps: Sequence[NamedSweep]) -> Table:
    """Datasets are sections and not column groups, because their values differ."""
    combined = Table("sensitivity", "Sensitivity", "", [], [])
    for name, sweep, runs, _ in sweeps:
        for family in sweep.searches:
            if table := build_sensitivity_table(sweep, runs, family):
                section = name + f", {get_label(sweep, family)}" * (len(sweep.searches) > 1)
                combined = replace(
                    table,
                    name=combined.name,
                    title=combined.title,
                    header=["dataset", *table.header],
                    rows=combined.rows + [[section, *row] for row in table.rows],
                    descriptions=combined.descriptions | table.descriptions,
                    has_sections=True,
                )
    caption = (
        f"One setting at a time around each dataset's best config, on validation. {_UNITS} "
        f"{METRIC_DEFINITIONS} Δ is a row's score minus that of the selected value, with a 95% "
        "interval that has a Bonferroni correction for each setting's values."
    )
    return replace(combined, caption=caption)


def _get_rows_by_method(leaderboard: Leaderboard) -> dict[str, Row]:
    """Return rows by a label that has one meaning on every dataset, whichever model won."""
    entries = sorted(leaderboard.entries, key=lambda entry: (entry.source is not None, entry.label))
    return {entry.label: entry.test for entry in entries if entry.source != "tuned"} | {
        f"{best.role_label}, tuned": best.test for best in leaderboard.best_by_family.values()
    }


def _describe_feasibility(leaderboard: Leaderboard) -> str | None:
    calibrations = [run.feasibility for run in leaderboard.winner.test.runs if run.feasibility]
    if not calibrations:
        return None
    pair_count = round(fmean(calibration["pair_count"] for calibration in calibrations))
    source = calibrations[0]["vectors"].rpartition("@")[0]
    return (
        f"With word vectors from {source}, the winner keeps {pair_count:,} of "
        f"{calibrations[0]['open_pair_count']:,} pairs."
    )


def _create_scores() -> _Scores:
    return defaultdict(lambda: defaultdict(dict))


def _add_scores(
    section: dict[str, dict[str, Mapping[str, MeanAndStd]]],
    column_group: str,
    sweep: SweepRecord,
    rows: Mapping[str, Row],
    world: World,
    top_k: int,
) -> list[PublishedResult]:
    """Add the scores of `rows` and any published ones to `section`, and return the latter."""
    for label, row in rows.items():
        section[label][column_group] = get_world_scores(sweep, row, world, top_k)
    has_scores = any(section[label][column_group] for label in rows)
    published = (
        list_published_results(sweep, world, top_k) if has_scores and world != "open" else []
    )
    for result in published:
        section[result.label][column_group] = {k: MeanAndStd(v) for k, v in result.metrics.items()}
    return published


def _build_table(
    name: str, title: str, caption: str, titles: list[str], scores: _Scores, groups: Iterable[str]
) -> Table:
    """Omit the rows and the column `groups` that have no score, and put published rows last."""
    rows = [
        (section, label, by_group)
        for section, by_label in scores.items()
        for label, by_group in sorted(
            by_label.items(), key=lambda item: item[0].endswith(", published")
        )
        if any(by_group.values())
    ]
    columns = [(g, m) for g in groups if any(row[2].get(g) for row in rows) for m in _METRICS]
    cells: list[list[Cell]] = [
        [section, label, *(by_group.get(group, {}).get(metric) for group, metric in columns)]
        for section, label, by_group in rows
    ]
    header = [*titles, *(METRIC_LABELS[metric] for _, metric in columns)]
    column_groups = ["", "", *(group for group, _ in columns)]
    return Table(
        name, title, caption, header, cells, column_groups=column_groups, has_sections=True
    )
