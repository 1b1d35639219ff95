"""One run of any family: it yields a validated result for each epoch."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load_file

from trident.config.run import RunConfig
from trident.device import disable_malloc_trim, get_default_device, get_device_name
from trident.features.pair_table import PairTable
from trident.features.training_data import TrainingData
from trident.records import EpochResult, Metrics, get_best_epoch
from trident.training.scorer import Scorer, build_candidates, evaluate_model

_MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE = 10, 8


class ValidatedScorer(NamedTuple):
    scorer: Scorer
    metrics: Metrics  # empty in a refit, which has no validation split
    score: float  # the objective


class Epoch(NamedTuple):
    number: int
    losses: dict[str, float]
    scorers: Iterable[ValidatedScorer]  # alternatives, of which the best is the epoch's result


class Trainer[C: RunConfig](ABC):
    def __init__(self, data: TrainingData, config: C) -> None:
        self.data, self.config, self.device = data, config, get_default_device()
        if self.device.type == "cpu":
            disable_malloc_trim()
        self.history: list[EpochResult] = []
        self._best_scorer: Scorer | None = None

    @abstractmethod
    def train(self) -> Iterator[Epoch]:
        """Yield the epochs after those in `history`, which gains an entry after each."""

    @property
    def best_epoch(self) -> EpochResult | None:
        return get_best_epoch(self.history, self.config.metric)

    @property
    def device_name(self) -> str:
        return get_device_name(self.device)

    def validate_scorer(self, scorer: Scorer) -> ValidatedScorer:
        data, config = self.data, self.config
        if data.val is None:
            return ValidatedScorer(scorer, {}, 0.0)
        candidates = build_candidates(
            data.vocabulary, data.train.pairs, data.val, config.open_world
        )
        embeddings = scorer.embed_split(data.val, data.backbone_spec)
        metrics = evaluate_model(scorer, embeddings, candidates, config.top_k).metrics
        return ValidatedScorer(scorer, metrics, metrics[config.metric])

    def iter_epochs(self) -> Iterator[EpochResult]:
        """Train to the end, and retain the scorer of the best epoch."""
        start = time.perf_counter()
        for number, losses, scorers in self.train():
            scorer, metrics, _ = max(scorers, key=lambda validated: validated.score)
            result = EpochResult(number, losses, metrics, time.perf_counter() - start, time.time())
            self.history.append(result)
            if self.best_epoch is result:
                self.set_best_scorer(scorer)
            yield result
            start = time.perf_counter()

    def replay_history(self, history: Sequence[EpochResult]) -> Scorer:
        """Train up to the best epoch of `history`, whose scores drive the schedule.

        The config must be that of the earlier run's scorer, so that an epoch has no alternatives.
        """
        best_epoch = get_best_epoch(history, self.config.metric)
        for result, epoch in zip(history, self.train(), strict=False):
            self.history.append(result)
            if result is best_epoch:
                [validated] = epoch.scorers
                self.set_best_scorer(validated.scorer)
                break
        return self.get_best_scorer()

    def set_best_scorer(self, scorer: Scorer) -> None:
        self._best_scorer = scorer

    def get_best_scorer(self) -> Scorer:
        assert self._best_scorer
        return self._best_scorer

    def serialize_checkpoint(self) -> bytes | None:
        """Return the state between two epochs, or None if an interrupted run should restart."""
        return None

    def load_checkpoint(self, path: Path) -> None:
        raise NotImplementedError


def count_steps(image_count: int, batch_size: int) -> int:
    """Return the number of equal-sized batches in an epoch.

    A short last batch would take a full step on a noisy gradient. A small dataset gets smaller
    batches, so that an epoch has several steps.
    """
    min_steps = min(_MIN_STEPS_PER_EPOCH, image_count // _MIN_BATCH_SIZE)
    steps = max(math.ceil(image_count / batch_size), min_steps)
    return max(min(steps, image_count // 2), 1)  # batch normalisation needs two images


def load_prompt_embeddings(data: TrainingData) -> PairTable:
    """Return the text tower's embeddings of the pairs, on the default device."""
    assert data.prompt_embeddings_path
    state, device = load_file(data.prompt_embeddings_path), get_default_device()
    return PairTable.from_state_dict({name: tensor.to(device) for name, tensor in state.items()})
