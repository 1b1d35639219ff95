"""Predicts the learning curve of any params from the curves that benchmarks/curves.py recorded."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from trident.config.space import Choices, Range, SearchSpace


class CurveSurrogate:
    """The mean of a Gaussian process and a forest, so that it has neither's bias alone."""

    def __init__(self, path: Path) -> None:
        recording = json.loads(path.read_text())
        self.name, self.max_epochs, trials = path.stem, recording["epochs"], recording["trials"]
        self.default_params: dict[str, Any] = trials[0]["params"]
        self.space: SearchSpace = {
            name: Range(**value) if isinstance(value, dict) else Choices(tuple(value))
            for name, value in recording["space"].items()
        }
        self._inputs = np.array([self._encode_params(trial["params"]) for trial in trials])
        self._targets = np.array([self._encode_curve(trial["scores"]) for trial in trials])
        kernel = ConstantKernel() * Matern([2.0] * len(self.space), (0.4, 30), nu=2.5)
        process = GaussianProcessRegressor(kernel + WhiteKernel(0.05, (0.01, 1)), normalize_y=True)
        with warnings.catch_warnings(action="ignore"):  # an unimportant setting reaches its bound
            self._kernel = process.fit(self._inputs, self._targets).kernel_
        self._models = self._fit_models(self._inputs, self._targets)

    def predict_curve(self, params: Mapping[str, Any]) -> np.ndarray:
        """Return the best score so far after each epoch, up to the one at which the run stops."""
        inputs = [self._encode_params(params)]
        *scores, epoch_count = np.mean([model.predict(inputs)[0] for model in self._models], 0)
        epoch_count = np.clip(round(epoch_count * 10 * self.max_epochs), 1, self.max_epochs)
        return np.maximum.accumulate(np.clip(scores, 0, 1))[:epoch_count]

    def cross_validate(self, fold_count: int = 10) -> float:
        """Return the rank correlation of held-out final scores with their predictions."""
        folds = np.arange(len(self._inputs)) % fold_count
        predictions = np.zeros(len(folds))
        for fold in range(fold_count):
            models = self._fit_models(self._inputs[folds != fold], self._targets[folds != fold])
            outputs = [model.predict(self._inputs[folds == fold]) for model in models]
            predictions[folds == fold] = np.mean(outputs, 0)[:, -2]
        return float(spearmanr(predictions, self._targets[:, -2]).statistic)

    def _fit_models(self, inputs: np.ndarray, targets: np.ndarray) -> list[Any]:
        process = GaussianProcessRegressor(self._kernel, optimizer=None, normalize_y=True)
        forest = ExtraTreesRegressor(24, random_state=0)
        return [process.fit(inputs, targets), forest.fit(inputs, targets)]

    def _encode_params(self, params: Mapping[str, Any]) -> list[float]:
        """Map each setting to [0, 1]."""
        coordinates = []
        for name, dimension in self.space.items():
            if isinstance(dimension, Choices):
                index = dimension.values.index(params[name])
                coordinates.append(index / (len(dimension.values) - 1))
                continue
            scale = math.log if dimension.log else float
            value, low, high = map(scale, (params[name], dimension.low, dimension.high))
            coordinates.append((value - low) / (high - low))
        return coordinates

    def _encode_curve(self, scores: Sequence[float]) -> list[float]:
        """The run's length comes last, scaled down so that it decides no split of the forest."""
        best_scores = np.pad(
            np.maximum.accumulate(scores), (0, self.max_epochs - len(scores)), "edge"
        )
        return [*best_scores, len(scores) / (10 * self.max_epochs)]
