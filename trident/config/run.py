"""The configuration of one training run."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from trident.config.options import Options, option
from trident.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RunConfig(Options):
    """The settings that all runs of a sweep share. A family's config subclasses it."""

    seed: int = option(0, "seeds the initial weights, batches and dropout", low=0, high=2**31 - 1)
    top_k: int = option(1, "a prediction is correct if the pair is in the top k", low=1, high=100)
    open_world: bool = option(False, "rank every attribute-object combination")
    objective: str = option("auc", "the validation metric to maximise", choices=("auc", "hm"))

    @property
    def metric(self) -> str:
        """The key of the objective in a dictionary of metrics."""
        return {"auc": "auc", "hm": "best_hm"}[self.objective]

    @property
    def max_epochs(self) -> int:
        """A closed-form fit counts as one epoch."""
        return 1

    @property
    def expected_epochs(self) -> int:
        """The ETA's estimate until a run has finished."""
        return self.max_epochs

    def replace(self, **overrides: Any) -> Self:
        return dataclasses.replace(self, **overrides)

    def accepts_overrides(self, **overrides: Any) -> bool:
        """Return whether the config is still valid with `overrides`."""
        try:
            self.replace(**overrides)
        except InputError:
            return False
        return True

    def disable_early_stopping(self) -> Self:
        """Return a copy that trains for `max_epochs`."""
        return self

    def get_inactive_settings(self) -> set[str]:
        """Return the settings that have no effect, given the values of the others."""
        return set()


@dataclass(frozen=True, kw_only=True)
class GradientConfig(RunConfig):
    """The settings of the training loop that gradient-trained families share."""

    lr: float = option(1e-3, "Adam's learning rate", low=0, high=1e6)
    weight_decay: float = option(5e-5, "L2 weight decay", low=0, high=1)
    batch_size: int = option(64, "maximum batch size", low=2, high=65_536)
    average_epochs: float = option(
        1.5, "span in epochs of the weights' moving average; 0 disables it", low=0, high=100
    )
    epochs: int = option(50, "maximum epochs", low=1, high=10_000, search="never", shared=True)
    patience: int = option(
        2,
        "epochs without improvement before the learning rate drops, and again before the run "
        "stops; 0 disables early stopping",
        low=0,
        high=10_000,
        search="never",
        shared=True,
    )

    @property
    def max_epochs(self) -> int:
        return self.epochs

    @property
    def expected_epochs(self) -> int:
        # Two plateaus follow the epochs that improve the score.
        return min(4 + 2 * self.patience, self.epochs) if self.patience else self.epochs

    def disable_early_stopping(self) -> Self:
        return self.replace(patience=0)


@dataclass(frozen=True)
class RunSpec:
    family: str
    backbone: str  # as in `Sources.backbone`
    config: RunConfig
    split: int = 0  # 0 is the dataset's own split; the others hold out other pairs

    def replace_settings(self, **overrides: Any) -> Self:
        return dataclasses.replace(self, config=self.config.replace(**overrides))
