"""Means over seeds and differences between models, with their text formats."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any, Self

from trident.records import Metrics

METRIC_LABELS = {"auc": "AUC", "best_hm": "HM", "best_seen": "Seen", "best_unseen": "Unseen"}
CONFIDENCE_LEVEL = 0.95

# Verdicts and caveats are values of the JSON output and of stored records.
BETTER, WORSE = "better", "worse"
NOT_SIGNIFICANT, UNDETERMINED = "no difference found", "cannot tell"
# A caveat says which source of variance an interval omits, or why there is no interval.
SEEDS_ONLY, ONE_SEED, ONE_PAIR = "seeds only", "one seed", "one pair"
_CAVEAT_SENTENCES = {
    SEEDS_ONLY: " The interval covers seeds only.",
    ONE_SEED: " With one seed, the interval omits the variance between seeds.",
}


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def format_points(fraction: float) -> str:
    """Return a signed difference in percentage points."""
    return f"{100 * fraction:+z.1f}".replace("-", "−")


def _format_bound(fraction: float) -> str:
    """Keep the sign of a bound that rounds to zero, because the verdict depends on it."""
    return f"{100 * fraction:+.1f}".replace("-", "−")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def normalize_whitespace(text: str) -> str:
    """Return `text` on one line, with each run of whitespace and control characters as a space."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()


def has_inexact_auc(metrics: Metrics) -> bool:
    """Return whether the standard 20-point AUC is a percentage point or more from the exact AUC."""
    return "exact_auc" in metrics and abs(metrics["exact_auc"] - metrics["auc"]) >= 0.01


@dataclass(frozen=True)
class MeanAndStd:
    mean: float
    std: float | None = None  # the sample standard deviation; None for a single value

    def __str__(self) -> str:
        suffix = "" if self.std is None else f" ± {format_percent(self.std)}"
        return format_percent(self.mean) + suffix


def compute_mean_and_std(values: Sequence[float]) -> MeanAndStd:
    return MeanAndStd(fmean(values), stdev(values) if len(values) > 1 else None)


def summarize_metrics(scores: Sequence[Metrics]) -> dict[str, MeanAndStd]:
    """Return the mean and the deviation of each metric that all of `scores` have."""
    return {
        name: compute_mean_and_std([score[name] for score in scores])
        for name in next(iter(scores), ())
        if all(name in score for score in scores)
    }


@dataclass(frozen=True)
class Difference:
    """The difference between two models' scores, with its confidence interval."""

    mean: float
    interval: tuple[float, float] | None
    caveat: str | None = None  # None if the interval covers seeds, images and pairs

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)

    @property
    def is_too_wide(self) -> bool:
        """Whether the interval is as wide as the range of a score, and so says nothing."""
        return self.interval is not None and self.interval[1] - self.interval[0] >= 1

    @property
    def verdict(self) -> str:
        if self.interval is None or self.is_too_wide:
            return UNDETERMINED
        if not self.is_significant:
            return NOT_SIGNIFICANT
        return BETTER if self.mean > 0 else WORSE

    @property
    def qualified_verdict(self) -> str:
        reason = "too little data" if self.is_too_wide else self.caveat
        return f"{self.verdict} ({reason})" if reason else self.verdict

    @property
    def max_plausible_gap(self) -> float:
        """The largest absolute difference inside the interval."""
        return max(map(abs, self.interval)) if self.interval else math.inf

    def replace_mean(self, mean: float) -> Self:
        """Return a copy with another estimate. The interval grows if it must, to contain that."""
        interval = self.interval and (min(self.interval[0], mean), max(self.interval[1], mean))
        return replace(self, mean=mean, interval=interval)

    def __neg__(self) -> Self:
        interval = self.interval and (-self.interval[1], -self.interval[0])
        return replace(self, mean=-self.mean, interval=interval)

    def __str__(self) -> str:
        if self.interval is None:
            return format_points(self.mean)
        low, high = map(_format_bound, self.interval)
        return f"{format_points(self.mean)} [{low}, {high}]"

    def format_sentence(self, subject: str, reference: str) -> str:
        """Return a sentence such as "`subject` is 2.0 points above `reference` (…): …"."""
        direction = "below" if self.mean < 0 else "above"
        gap = f"{subject} is {format_percent(abs(self.mean))} points {direction} {reference}"
        if self.interval is None:
            sample = "these seeds" if self.caveat == SEEDS_ONLY else "one seen or unseen pair"
            return f"{gap}; significance cannot be tested with {sample}."
        if self.is_too_wide:
            return f"{gap}; there are too few pairs or seeds to tell whether that is significant."
        conclusion = "significant"
        if not self.is_significant:
            bound = format_percent(self.max_plausible_gap)
            conclusion = f"not significant; a gap of up to {bound} points is not ruled out"
        low, high = map(_format_bound, self.interval)
        caveat = _CAVEAT_SENTENCES.get(self.caveat or "", "")
        return f"{gap} (95% interval {low} to {high}): {conclusion}.{caveat}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "difference": self.mean,
            "interval": self.interval and list(self.interval),
            # Programs read this value, and have the interval beside it.
            "verdict": NOT_SIGNIFICANT if self.is_too_wide else self.verdict,
            "caveat": self.caveat,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        interval = stored["interval"]
        return cls(stored["difference"], interval and tuple(interval), stored["caveat"])


def estimate_difference(gaps: Sequence[float], level: float = CONFIDENCE_LEVEL) -> Difference:
    """Return the mean of `gaps`, one for each seed, with Student's t interval at `level`."""
    summary = compute_mean_and_std(gaps)
    if not summary.std:  # identical gaps give no estimate of the variance
        return Difference(summary.mean, None, SEEDS_ONLY)
    margin = _compute_critical_t(len(gaps) - 1, level) * summary.std / math.sqrt(len(gaps))
    return Difference(summary.mean, (summary.mean - margin, summary.mean + margin), SEEDS_ONLY)


def _compute_critical_t(degrees_of_freedom: int, level: float) -> float:
    """Return t such that P(|T| < t) = `level`, without SciPy, which would slow `status` down."""

    def integrate_density(angle: float) -> float:
        # With t = √df × tan(angle), Student's density is proportional to cos(angle)^(df − 1).
        power = degrees_of_freedom - 1
        total = math.sin(angle) if power % 2 else angle
        for n in range(2 + power % 2, power + 1, 2):
            total = (math.cos(angle) ** (n - 1) * math.sin(angle) + (n - 1) * total) / n
        return total

    low, high = 0.0, math.pi / 2
    target_area = level * integrate_density(high)
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if integrate_density(middle) < target_area else (low, middle)
    return math.sqrt(degrees_of_freedom) * math.tan(low)
