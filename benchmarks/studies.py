"""Simulated studies of two models whose true difference is known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from trident.evaluation.outcomes import Array, Outcomes
from trident.evaluation.significance import compute_influence, estimate_difference

MEAN_MARGINS = (0.9, 0.6)  # of the two models
# The seeds of each model. A deterministic model has the single seed None.
DESIGNS = {
    "3 shared seeds": ((1, 2, 3), (1, 2, 3)),
    "3 and 4 other seeds": ((1, 2, 3), (4, 5, 6, 7)),
    "3 seeds and none": ((1, 2, 3), (None,)),
    "no seeds": ((None,), (None,)),
    "3 splits": ((1, 2, 3), (1, 2, 3)),  # the same images, with different unseen pairs in each
}


@dataclass(frozen=True)
class Scenario:
    """Standard deviations of the random effects. Half of each variance is common to both models.

    An image has two normally distributed margins: within its group (seen or unseen pairs), and
    over the other group.
    """

    pair: float = 0.7
    image: float = 1.0
    seed: float = 0.03  # equal on all images, and only on the second margin
    seed_by_image: float = 0.3  # a third of this applies to each pair too
    median_images_per_pair: float = 12
    log_images_per_pair: float = 0.5

    def compute_true_score(self, mean_margin: float, seeded: bool, metric: str) -> float:
        """Return the score over the population of pairs, images and seeds."""
        variance = self.pair**2 + self.image**2 + seeded * self.seed_by_image**2 * 10 / 9
        seed_variance, cdf = seeded * self.seed**2, NormalDist().cdf
        max_accuracy = cdf((mean_margin + 0.7) / math.sqrt(variance))
        if metric == "auc":
            return max_accuracy**2 * cdf(
                2 * mean_margin / math.sqrt(2 * variance + 4 * seed_variance)
            )
        return max_accuracy * cdf(mean_margin / math.sqrt(variance + seed_variance))


SCENARIOS = {
    "typical": Scenario(),
    "identical pairs": Scenario(pair=0, log_images_per_pair=0),
    "imbalanced pairs": Scenario(median_images_per_pair=4, log_images_per_pair=1),
    "noisy seeds": Scenario(seed=0.15),
}


def simulate_study(
    rng: np.random.Generator,
    scenario: Scenario,
    pair_count: int,
    seeds: Sequence[Sequence[int | None]],
    mean_margins: Sequence[float] = MEAN_MARGINS,
) -> list[list[Outcomes]]:
    """Return each model's outcomes per seed, on `pair_count` unseen pairs and as many seen ones."""
    log_sizes = rng.normal(0, scenario.log_images_per_pair, 2 * pair_count)
    sizes = np.ceil(scenario.median_images_per_pair * np.exp(log_sizes))
    targets = np.repeat(np.arange(2 * pair_count), sizes.astype(int))
    is_seen, images = targets < pair_count, np.arange(len(targets)).astype(str)
    names = targets.astype(str)

    def sample_effects(pair_std: float, image_std: float) -> Array:
        pair_effects = rng.normal(0, pair_std, (2, 2 * pair_count))[:, targets]
        return pair_effects + rng.normal(0, image_std, (2, len(targets)))

    def sample_half_variance() -> Array:
        return sample_effects(scenario.pair, scenario.image) / math.sqrt(2)

    common_effects, seed_effects = sample_half_variance(), rng.normal(0, scenario.seed, 10)
    models = []
    for mean_margin, model_seeds in zip(mean_margins, seeds, strict=True):
        margins, runs = mean_margin + common_effects + sample_half_variance(), []
        for seed in model_seeds:
            within, between = margins
            if seed is not None:
                std = scenario.seed_by_image
                within, between = margins + sample_effects(std / 3, std)
                between = between + (seed_effects[seed] + rng.normal(0, scenario.seed)) / math.sqrt(
                    2
                )
            margin = np.where(within > -0.7, between, -np.inf)
            bias = np.where(is_seen, margin, -margin)
            runs.append(Outcomes(images, names, targets, is_seen, bias, 1, 2 * pair_count, True))
        models.append(runs)
    return models


def measure_coverage(
    scenario: Scenario, pair_count: int, design: str, metric: str, study_count: int
) -> float:
    """Return the fraction of 95% intervals that contain the true difference."""
    rng, seeds = np.random.default_rng(pair_count), DESIGNS[design]
    first_score, second_score = (
        scenario.compute_true_score(mean_margin, None not in model_seeds, metric)
        for mean_margin, model_seeds in zip(MEAN_MARGINS, seeds, strict=True)
    )
    covered_count = 0
    for _ in range(study_count):
        models = simulate_study(rng, scenario, pair_count, seeds)
        if design == "3 splits":
            splits = [rng.permutation(2 * pair_count) < pair_count for _ in seeds[0]]
            models = [list(map(_apply_split, runs, splits)) for runs in models]
        first, second = ([compute_influence(run, metric) for run in runs] for runs in models)
        bounds = estimate_difference(first, second, paired=seeds[0] == seeds[1]).interval
        covered_count += bounds is not None and bounds[0] <= first_score - second_score <= bounds[1]
    return covered_count / study_count


def _apply_split(run: Outcomes, is_seen_pair: Array) -> Outcomes:
    is_seen = is_seen_pair[run.truth]
    return replace(run, seen=is_seen, bias=np.where(is_seen == run.seen, run.bias, -run.bias))
