"""The tested candidates' scores in each world and at each k, as means over seeds."""

from trident.records import Metrics, RunRecord, SweepRecord, World
from trident.results.comparisons import Row
from trident.results.scores import MeanAndStd, summarize_metrics

WORLD_LABELS: dict[World, str] = {
    "closed": "Closed world",
    "open": "Open world",
    "calibrated": "Open world, with feasibility",
}


def get_own_world(sweep: SweepRecord) -> World:
    """Return the world in which the sweep selects and compares its models."""
    return "open" if sweep.open_world else "closed"


def get_world_scores(
    sweep: SweepRecord, row: Row, world: World, top_k: int
) -> dict[str, MeanAndStd]:
    """Return the test scores of `row`, or {} unless all of its runs have them."""

    def get_metrics(run: RunRecord) -> Metrics:
        if (world, top_k) == (get_own_world(sweep), sweep.top_k):
            return run.test or {}
        return run.worlds.get(world, {}).get(str(top_k), {})

    return summarize_metrics([get_metrics(run) for run in row.runs])
