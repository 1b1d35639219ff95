"""The difference between two models, with an interval over seeds, images and pairs.

To first order, a score is a sum of one term per image. Summing the terms by target pair makes the
pairs independent samples, whose variance includes that of the images. docs/verdicts.md derives it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from trident.errors import InputError
from trident.evaluation.outcomes import (
    Array,
    Outcomes,
    compute_seen_accuracy,
    compute_unseen_accuracy,
    maximize_harmonic_mean,
    read_outcomes,
)
from trident.files import compute_content_key
from trident.records import RunRecord, SweepRecord, get_outcomes_path
from trident.results.comparisons import Comparison, compare_over_seeds, list_comparisons
from trident.results.scores import CONFIDENCE_LEVEL, ONE_PAIR, ONE_SEED, SEEDS_ONLY, Difference

MAX_CHANGED_PAIRS = 10


class Influence(NamedTuple):
    """One run's score on the exact curve, and its influence function summed by target pair."""

    score: float
    pairs: Array  # sorted names; each array below has one entry per pair
    seen: Array
    image_fraction: Array  # of all seen images, or of all unseen images
    contribution: Array  # the pair's effect on the score, relative to an average pair
    max_image_effect: Array  # the largest change in the score from one of the pair's images


class _VarianceComponent(NamedTuple):
    variance: float
    degrees_of_freedom: float


def run_significance_tests(
    sweep_directory: Path, sweep: SweepRecord, runs: Mapping[str, RunRecord]
) -> dict[str, Any]:
    """Return the new value of `sweep.verdicts`, for every comparison that has results.

    A stored verdict is reused if it came from per-image outcomes, and its runs have not changed.
    """

    @cache
    def load_influence(run_name: str, split_name: str, metric: str) -> Influence:
        outcomes = read_outcomes(get_outcomes_path(sweep_directory, run_name, split_name))
        return compute_influence(outcomes, metric)

    verdicts = {}
    for comparison in list_comparisons(sweep, runs):
        metric, stored = comparison.metric or sweep.metric, sweep.verdicts.get(comparison.key, {})
        compared_runs = comparison.model.runs + comparison.reference.runs
        scores_key = compute_content_key([getattr(run, comparison.split) for run in compared_runs])
        subject = comparison.subject | {"scores": scores_key}
        if subject.items() <= stored.items() and stored["caveat"] != SEEDS_ONLY:
            verdicts[comparison.key] = stored
            continue
        try:
            difference = _evaluate_comparison(comparison, partial(load_influence, metric=metric))
        except InputError:  # An outcomes file is missing. Release 0.1 wrote none.
            difference = compare_over_seeds(comparison, metric)
        if difference:
            verdicts[comparison.key] = subject | difference.to_dict()
    return verdicts


def _evaluate_comparison(
    comparison: Comparison, load_influence: Callable[[str, str], Influence]
) -> Difference | None:
    sides, matched = (comparison.model.runs, comparison.reference.runs), comparison.pair_runs()
    paired = comparison.table == "splits" or len(matched) == len(sides[0]) == len(sides[1])
    if paired:
        if not matched:
            return None
        sides = tuple(run for run, _ in matched), tuple(run for _, run in matched)
    first, second = ([load_influence(run.name, comparison.split) for run in side] for side in sides)
    difference = estimate_difference(first, second, paired, comparison.level)
    if difference.interval and any(len(side) == 1 and side[0].seeded for side in sides):
        return replace(difference, caveat=ONE_SEED)
    return difference


def compute_influence(outcomes: Outcomes, metric: str) -> Influence:
    """Linearise `metric`, which is "auc" or "best_hm", around one run's `outcomes`."""
    seen, unseen = outcomes.bias[outcomes.seen], outcomes.bias[~outcomes.seen]
    max_terms: list[Any]  # for a seen image and for an unseen image
    if metric == "auc":
        seen_terms = compute_unseen_accuracy(unseen, seen)
        unseen_terms = compute_seen_accuracy(seen, unseen)
        score = unseen_terms.mean()
        max_terms = [np.mean(unseen < np.inf), np.mean(seen > -np.inf)]
    else:
        bias, score = maximize_harmonic_mean(seen, unseen)
        seen_correct, unseen_correct = seen > bias, unseen < bias
        total = seen_correct.mean() + unseen_correct.mean()
        # The partial derivatives of the harmonic mean.
        max_terms = [
            2 * (correct.mean() / total) ** 2 if total else 0.5
            for correct in (unseen_correct, seen_correct)
        ]
        seen_terms, unseen_terms = max_terms[0] * seen_correct, max_terms[1] * unseen_correct
    terms = np.empty(len(outcomes.bias))
    terms[outcomes.seen] = seen_terms - seen_terms.mean()
    terms[~outcomes.seen] = unseen_terms - unseen_terms.mean()

    pairs, first_images, pair_indices = np.unique(
        outcomes.pairs, return_index=True, return_inverse=True
    )
    is_seen = outcomes.seen[first_images]
    image_counts = np.where(is_seen, len(seen), len(unseen))
    fractions = np.bincount(pair_indices) / image_counts
    # Leverage correction: a pair shifts the mean towards itself, which shrinks its residual.
    correction = np.sqrt(np.where(fractions < 1, 1 - fractions, 1))
    contributions = np.bincount(pair_indices, terms) / image_counts / correction
    max_effects = np.maximum(np.where(is_seen, *max_terms), 1 / image_counts) / image_counts
    return Influence(float(score), pairs, is_seen, fractions, contributions, max_effects)


def estimate_difference(
    first: Sequence[Influence],
    second: Sequence[Influence],
    paired: bool,
    level: float = CONFIDENCE_LEVEL,
) -> Difference:
    """Return `first` − `second`, with its confidence interval at `level`.

    Each side has one run per seed or per split. If `paired`, runs correspond by position.
    """
    runs = [*first, *second]
    pairs = np.unique(np.concatenate([run.pairs for run in runs]))
    pair_indices = [np.searchsorted(pairs, run.pairs) for run in runs]

    def stack_by_pair(values_by_run: Iterable[Array]) -> Array:
        """Return an array of shape (runs, pairs), with 0 where a run's split lacks the pair."""
        table = np.zeros((len(runs), len(pairs)))
        for row, indices, values in zip(table, pair_indices, values_by_run, strict=True):
            row[indices] = values
        return table

    scores = np.split(np.array([run.score for run in runs]), [len(first)])
    contributions = np.split(stack_by_pair(run.contribution for run in runs), [len(first)])
    mean = float(scores[0].mean() - scores[1].mean())
    residuals = contributions[0].mean(0) - contributions[1].mean(0)
    fractions = stack_by_pair(run.image_fraction for run in runs).mean(0)
    max_effects = stack_by_pair(run.max_image_effect for run in runs).mean(0)
    is_unseen = stack_by_pair(~run.seen for run in runs).any(0)

    masks = [mask for mask in (is_unseen, ~is_unseen) if mask.any()]
    if any(run.image_fraction.max() == 1 for run in runs) and min(map(np.sum, masks)) < 2:
        return Difference(mean, None, ONE_PAIR)
    components = [
        _estimate_pair_variance(residuals[mask], fractions[mask], max_effects[mask])
        for mask in masks
    ]
    samples = (
        [(scores[0] - scores[1], contributions[0] - contributions[1])]
        if paired
        else zip(scores, contributions, strict=True)
    )
    components += [_estimate_run_variance(*sample) for sample in samples if len(sample[0]) > 1]
    margin = _compute_margin_of_error(components, level)
    return Difference(mean, (max(mean - margin, -1.0), min(mean + margin, 1.0)))


def _estimate_pair_variance(
    residuals: Array, fractions: Array, max_effects: Array
) -> _VarianceComponent:
    # The lower bound applies to models that agree on every image: they may differ on a new one.
    variance = max((residuals**2).sum(), max_effects.max() ** 2)
    return _VarianceComponent(variance, max(fractions.sum() ** 2 / (fractions**2).sum() - 1, 1))


def _estimate_run_variance(scores: Array, contributions: Array) -> _VarianceComponent:
    """Return the variance between runs, minus the part that the pair variance already counts."""
    excess = scores.var(ddof=1) - contributions.var(0, ddof=1).sum()
    return _VarianceComponent(max(excess, 0) / len(scores), len(scores) - 1)


def _compute_margin_of_error(components: Sequence[_VarianceComponent], level: float) -> float:
    variances, degrees_of_freedom = np.array(components).T
    pooled = variances.sum() ** 2 / (variances**2 / degrees_of_freedom).sum()  # Satterthwaite
    return float(stdtrit(pooled, (1 + level) / 2) * np.sqrt(variances.sum()))


@dataclass(frozen=True)
class PairChange:
    """Two models' accuracies on one pair, each at its own best bias. Fields are JSON keys."""

    pair: str
    seen: bool
    images: int
    ours: float
    theirs: float


@dataclass(frozen=True)
class ComparisonResult:
    """Scores are on the exact curve, and averaged over seeds. Fields are JSON keys."""

    metric: str
    ours: float
    theirs: float
    difference: Difference
    moved: list[PairChange]  # sorted by the change in the number of correct images

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | self.difference.to_dict()


def compare_outcomes(
    first: Sequence[Outcomes], second: Sequence[Outcomes], metric: str = "auc", paired: bool = False
) -> ComparisonResult:
    """Compare two models, each with one run per seed. If `paired`, seeds correspond by position.

    Raises InputError if the runs were not tested on the same images and candidates.
    """
    reference = max([*first, *second], key=lambda run: run.named)
    sides = [[_align_outcomes(run, reference) for run in side] for side in (first, second)]
    influences = [[compute_influence(run, metric) for run in side] for side in sides]
    ours, theirs = (float(np.mean([run.score for run in side])) for side in influences)
    difference = estimate_difference(influences[0], influences[1], paired)
    return ComparisonResult(metric, ours, theirs, difference, _find_changed_pairs(*sides))


def _align_outcomes(run: Outcomes, reference: Outcomes) -> Outcomes:
    """Return `run` with the pair names of `reference`, after checking that they are comparable."""

    def build_error(cause: str, fix: str = "Score both on the same split.") -> InputError:
        return InputError(f"Cannot compare the two models: {cause}. {fix}")

    if len(reference.bias) != len(run.bias):
        raise build_error(
            f"one has {len(reference.bias):,} test images and the other {len(run.bias):,}"
        )
    if reference.top_k != run.top_k:
        cause = f"one is top-{reference.top_k}, the other top-{run.top_k}"
        raise build_error(cause, "Pass the same --top-k.")
    if reference.named and run.named:
        reference_labels, labels = reference.pairs, run.pairs
    else:
        reference_labels, labels = reference.truth, run.truth
    if reference.images[0] and run.images[0]:
        reference_order = np.lexsort((reference_labels, reference.images))
        order = np.lexsort((labels, run.images))
        if (reference.images[reference_order] != run.images[order]).any():
            raise build_error("their test images differ")
    else:
        reference_order = order = np.arange(len(run.bias))
    if (reference_labels[reference_order] != labels[order]).any():
        raise build_error("their images' labels differ, or are in a different order")
    if (reference.seen[reference_order] != run.seen[order]).any():
        raise build_error(
            "a pair that one saw in training is unseen for the other",
            "Run `trident evaluate` with each model on the same images, and compare `accuracy`.",
        )
    if reference.candidates != run.candidates:
        cause = f"one ranks {reference.candidates:,} pairs and the other {run.candidates:,}"
        raise build_error(cause, "Score both in the closed world, or both in the open world.")
    return replace(run, pairs=reference.pairs[reference_order][order.argsort()])


def _find_changed_pairs(first: Sequence[Outcomes], second: Sequence[Outcomes]) -> list[PairChange]:
    pairs, first_images, image_counts = np.unique(
        first[0].pairs, return_index=True, return_counts=True
    )

    def count_correct(run: Outcomes) -> Array:
        bias, _ = maximize_harmonic_mean(run.bias[run.seen], run.bias[~run.seen])
        correct = np.where(run.seen, run.bias > bias, run.bias < bias)
        return np.bincount(np.searchsorted(pairs, run.pairs), correct)

    ours, theirs = (np.mean([count_correct(run) for run in side], 0) for side in (first, second))
    is_seen = first[0].seen[first_images]
    return [
        PairChange(
            pair=str(pairs[index]),
            seen=bool(is_seen[index]),
            images=int(image_counts[index]),
            ours=float(ours[index] / image_counts[index]),
            theirs=float(theirs[index] / image_counts[index]),
        )
        for index in np.argsort(-abs(ours - theirs), kind="stable")[:MAX_CHANGED_PAIRS]
        if ours[index] != theirs[index]
    ]
