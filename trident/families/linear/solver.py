"""L2-regularised multinomial logistic regression, by preconditioned nonlinear conjugate gradient.

The preconditioner is a diagonal Hessian: the variance along each principal axis of the features,
times each class's current curvature. With long-tailed classes, that curvature varies by orders of
magnitude, and a solver that ignores it needs many more iterations.

An iteration has two matrix products, which may be in bfloat16. The logits are accumulated in
float32, so the rounding error shrinks with the step, and the line search needs no matrix product.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trident.device import get_compute_dtype

_MAX_ITERATIONS, _MAX_BACKTRACKS = 100, 12
_SUFFICIENT_DECREASE = 0.25  # the constant of the Armijo condition
_MIN_CURVATURE = 1e-3  # the bias has no penalty, so its curvature could reach 0


def fit_logistic_path(
    features: Tensor,
    labels: Tensor,
    class_counts: Sequence[int],
    c_values: Sequence[float],
    tolerance: float,
) -> Iterator[tuple[Tensor, ...]]:
    """For each C, yield a head for each column of `labels`. `features` must be centred.

    A head is (features + 1) × classes, and its last row is the bias. Each fit warm-starts the next,
    and ends when the squared Newton decrement is at most `tolerance` times the loss.
    """
    variances, axes = torch.linalg.eigh(features.T @ features / len(features))
    variances = functional.pad(variances.clamp_min(0), (0, 1), value=1)
    inputs = functional.pad(features @ axes, (0, 1), value=1)
    if get_compute_dtype(features.device) == torch.bfloat16:  # a gradient could overflow float16
        inputs = inputs.bfloat16()
    solvers = [
        _LogisticSolver(inputs, variances, targets, class_count)
        for targets, class_count in zip(labels.T, class_counts, strict=True)
    ]
    for c in c_values:
        heads = (solver.fit_weights(c, tolerance) for solver in solvers)
        yield tuple(torch.cat([axes @ head[:-1], head[-1:]]) for head in heads)


class _LogisticSolver:
    """Minimises the summed cross-entropy plus |weights|² / 2C. The last input is the constant 1."""

    def __init__(
        self, inputs: Tensor, variances: Tensor, targets: Tensor, class_count: int
    ) -> None:
        self._inputs, self._variances, self._targets = inputs, variances[:, None], targets[:, None]
        self._weights = variances.new_zeros(len(variances), class_count)
        self._weights[-1] = (targets.bincount(minlength=class_count) + 0.5).log()
        self._logits = self._weights[-1].expand(len(inputs), -1)
        self._probabilities = self._logits.softmax(1)
        self._update_derivatives()

    def fit_weights(self, c: float, tolerance: float) -> Tensor:
        """Continue from the previous fit, and return the weights for this `c`."""
        penalties = torch.full_like(self._variances, 1 / c)
        penalties[-1] = 0
        loss = self._compute_loss(self._probabilities, self._weights, penalties)
        previous: tuple[Tensor, Tensor, Tensor] | None = None
        for _ in range(_MAX_ITERATIONS):
            gradient = self._data_gradient + penalties * self._weights
            newton_step = gradient / (self._variances * self._class_curvatures + penalties)
            # Softmax ignores a shift of all classes, so the preconditioner is wrong along it.
            newton_step -= newton_step.mean(1, keepdim=True)
            decrement = (gradient * newton_step).sum()
            if decrement <= tolerance * loss:
                break
            direction = -newton_step
            if previous:  # the Polak-Ribière formula
                old_gradient, old_decrement, old_direction = previous
                momentum = (decrement - (old_gradient * newton_step).sum()) / old_decrement
                direction += momentum.clamp_min(0) * old_direction
            previous = gradient, decrement, direction
            if (new_loss := self._search_line(direction, gradient, loss, penalties)) is None:
                break
            loss = new_loss
            self._update_derivatives()
        return self._weights

    def _search_line(
        self, direction: Tensor, gradient: Tensor, loss: Tensor, penalties: Tensor
    ) -> Tensor | None:
        """Step along `direction` and return the new loss, or None if no step decreases `loss`."""
        direction = direction.to(self._inputs.dtype)
        logit_direction = (self._inputs @ direction).float()
        direction = direction.float()
        weighted = self._probabilities * logit_direction
        means = weighted.sum(1)
        variances = weighted.mul_(logit_direction).sum(1) - means.square()
        slope = (gradient * direction).sum()
        step_size = -slope / (variances.sum() + (penalties * direction.square()).sum())
        for _ in range(_MAX_BACKTRACKS):
            logits = torch.addcmul(self._logits, step_size, logit_direction, out=weighted)
            weights, probabilities = self._weights + step_size * direction, logits.softmax(1)
            new_loss = self._compute_loss(probabilities, weights, penalties)
            if new_loss < loss - _SUFFICIENT_DECREASE * (step_size * slope).abs():
                self._weights, self._logits, self._probabilities = weights, logits, probabilities
                return new_loss
            step_size /= 2
        return None

    def _compute_loss(self, probabilities: Tensor, weights: Tensor, penalties: Tensor) -> Tensor:
        cross_entropy = -probabilities.gather(1, self._targets).log().sum()
        return cross_entropy + (penalties * weights.square()).sum() / 2

    def _update_derivatives(self) -> None:
        probabilities, dtype = self._probabilities, self._inputs.dtype
        # Subtract before rounding, because bfloat16 cannot represent a probability near 1.
        target_residuals = (probabilities.gather(1, self._targets) - 1).to(dtype)
        residuals = probabilities.to(dtype, copy=True).scatter_(1, self._targets, target_residuals)
        # With few classes, this operand order is about twice as fast as inputs.T @ residuals.
        self._data_gradient = (residuals.T @ self._inputs).T.contiguous().float()
        variances = probabilities.addcmul(probabilities, probabilities, value=-1)
        self._class_curvatures = variances.sum(0) + _MIN_CURVATURE
