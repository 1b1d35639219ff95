"""A sensitivity analysis as one curve for each setting."""

from dataclasses import dataclass
from typing import Any

from trident.records import UNCHANGED, SweepRecord
from trident.results.comparisons import Row, Runs, compare_sensitivity, get_difference
from trident.results.scores import Difference


@dataclass(frozen=True)
class CurvePoint:
    value: Any  # of the setting
    row: Row  # on validation
    is_center: bool  # whether this is the unchanged config
    differences: dict[str, Difference]  # from the unchanged config, by metric


@dataclass(frozen=True)
class SettingCurve:
    setting: str
    points: list[CurvePoint]  # by value

    def compute_spread(self, metric: str) -> float:
        """Return the highest mean score minus the lowest."""
        means = [point.row.means[metric] for point in self.points if point.row.runs]
        return max(means) - min(means)

    def list_significant_points(self, metric: str) -> list[CurvePoint]:
        return [p for p in self.points if (gap := p.differences.get(metric)) and gap.is_significant]


def build_setting_curves(sweep: SweepRecord, runs: Runs, family: str) -> list[SettingCurve]:
    """Return the curves of `family` that have a result besides the unchanged config's."""
    search = sweep.searches[family]
    rows, comparisons = compare_sensitivity(search, runs)
    if not (center := rows.get(search.prefix + UNCHANGED)) or not center.runs:
        return []
    differences: dict[str, dict[str, Difference]] = {group: {} for group in rows}
    for comparison in comparisons:
        if difference := get_difference(sweep, comparison):
            differences[comparison.model.group][comparison.metric or sweep.metric] = difference

    curves = []
    for setting, groups in search.sensitivity_groups.items():
        points = [CurvePoint(center.runs[0].settings[setting], center, True, {})]
        for group in groups:
            if run := next(
                (runs[name] for name in search.sensitivity[group] if name in runs), None
            ):
                points.append(
                    CurvePoint(run.settings[setting], rows[group], False, differences[group])
                )
        if any(point.row.runs for point in points[1:]):
            points.sort(key=lambda point: (point.value is not None, point.value))
            curves.append(SettingCurve(setting, points))
    return curves
