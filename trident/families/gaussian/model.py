"""Fitting and scoring the Gaussian head.

One eigendecomposition serves every regularisation strength. It is of the images × images Gram
matrix while that is small, and otherwise of features × features, so memory is linear in images.

Ridge regressions on growing sets of features predict each image's attribute and object. The
Gaussians are fitted to their leave-one-out predictions, which resemble those on new images.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trident.backbones.spec import BackboneSpec
from trident.device import get_default_device
from trident.families.gaussian import GaussianConfig
from trident.features.batches import iter_batches
from trident.features.pair_table import PairTable, fit_pair_table
from trident.features.training_data import SplitFeatures
from trident.training.scorer import Scorer
from trident.training.trainer import Epoch, Trainer

MAX_MATRIX_SIZE = 6144  # the side of the matrix that is decomposed
ALPHAS = (0.03, 0.1, 0.3, 1.0, 3.0)  # regularisation strengths, per view
_CHUNK_ROWS = 4096

SHRINKAGES = (0.01, 0.1)
_MAX_WEIGHT_COUNT = 2**26  # a level that would make the model larger is skipped


class FeatureView:
    """One cached feature, flattened and standardised to about unit norm per image."""

    def __init__(self, split: SplitFeatures, name: str) -> None:
        self._split, self.name = split, name
        # Sums relative to the first image avoid cancellation when the mean dwarfs the variance.
        origin = next(self._iter_raw_batches())[0]
        total, squares = torch.zeros_like(origin), torch.zeros_like(origin)
        for batch in self._iter_raw_batches():
            total += batch.sub_(origin).sum(0)
            squares += batch.square_().sum(0)
        self.mean = origin + total / len(split)
        std = (squares / len(split) - (total / len(split)).square()).clamp_min(0).sqrt()
        self.scale = 1 / (std.maximum(1e-3 * std.mean() + 1e-9) * math.sqrt(len(origin)))

    def __len__(self) -> int:
        return len(self.mean)

    def iter_batches(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each batch's image rows and its standardised features."""
        start = 0
        for batch in self._iter_raw_batches():
            yield slice(start, start + len(batch)), batch.sub_(self.mean).mul_(self.scale)
            start += len(batch)

    def multiply_transposed(self, matrix: Tensor) -> Tensor:
        """Return Xᵀ `matrix`, where X is this view: images × k becomes features × k."""
        product = matrix.new_zeros(len(self), matrix.shape[1])
        for rows, batch in self.iter_batches():
            product.addmm_(batch.T, matrix[rows])
        return product

    def _iter_raw_batches(self) -> Iterator[Tensor]:
        batches = iter_batches(self._split, [self.name], get_default_device())
        return (batch[self.name].flatten(1).float() for batch in batches)


@dataclass(frozen=True)
class RidgeFit:
    weights: list[Tensor]  # for each view, on its centred features: features × targets
    held_out_predictions: Tensor  # images × targets


class RidgeRegression:
    """Fits centred `targets` on a growing list of views."""

    def __init__(self, targets: Tensor) -> None:
        self._targets = targets
        self.views: list[FeatureView] = []
        uses_gram = len(targets) <= MAX_MATRIX_SIZE
        self._gram = targets.new_zeros(len(targets), len(targets)) if uses_gram else None

    def add_view(self, view: FeatureView) -> None:
        self.views.append(view)
        if self._gram is not None:
            features = self._targets.new_empty(len(self._targets), len(view))
            for rows, batch in view.iter_batches():
                features[rows] = batch
            self._gram.addmm_(features, features.T)

    def fit(self) -> RidgeFit:
        """Fit with the regularisation strength that has the lowest leave-one-out error."""
        eigenvalues, basis = self._decompose_features()
        coefficients = basis.T @ self._targets
        alphas = (alpha * len(self.views) for alpha in ALPHAS)
        results = (self._compute_residuals(eigenvalues, basis, coefficients, a) for a in alphas)
        residuals, held_out_residuals, alpha = min(
            results, key=lambda result: result[1].square().mean().item()
        )
        if self._gram is None:
            gains = (eigenvalues.sqrt() / (eigenvalues + alpha))[:, None]
            weights = self._expand_sketch(self._right_vectors @ (coefficients * gains))
        else:  # the dual solution
            weights = [view.multiply_transposed(residuals) / alpha for view in self.views]
        scaled_weights = [
            view.scale[:, None] * weight for view, weight in zip(self.views, weights, strict=True)
        ]
        return RidgeFit(scaled_weights, self._targets - held_out_residuals)

    def _compute_residuals(
        self, eigenvalues: Tensor, basis: Tensor, coefficients: Tensor, alpha: float
    ) -> tuple[Tensor, Tensor, float]:
        """Return the training residuals, the leave-one-out residuals and `alpha`."""
        shrink_factors = eigenvalues / (eigenvalues + alpha)
        residuals = self._targets - basis @ (coefficients * shrink_factors[:, None])
        leverage = torch.cat([rows.square() @ shrink_factors for rows in basis.split(_CHUNK_ROWS)])
        return (
            residuals,
            residuals / (1 - 1 / len(basis) - leverage).clamp_min(1e-4)[:, None],
            alpha,
        )

    def _decompose_features(self) -> tuple[Tensor, Tensor]:
        """Return the squared singular values and left singular vectors of all views together."""
        if self._gram is not None:
            eigenvalues, basis = torch.linalg.eigh(self._gram)
            return eigenvalues.clamp_min(0), basis
        columns, signs = self._build_count_sketch()
        basis = self._targets.new_zeros(len(self._targets), min(len(columns), MAX_MATRIX_SIZE))
        sizes = [len(view) for view in self.views]
        for view, view_columns, view_signs in zip(
            self.views, columns.split(sizes), signs.split(sizes), strict=True
        ):
            for rows, batch in view.iter_batches():
                basis[rows].index_add_(1, view_columns, batch.mul_(view_signs))
        eigenvalues, self._right_vectors = torch.linalg.eigh(basis.T @ basis)
        eigenvalues = eigenvalues.maximum(eigenvalues[-1] * 1e-7).clamp_min(1e-12)
        for chunk in basis.split(_CHUNK_ROWS):
            chunk.copy_(chunk @ self._right_vectors * eigenvalues.rsqrt())
        return eigenvalues, basis

    def _build_count_sketch(self) -> tuple[Tensor, Tensor]:
        """Return each feature's column and sign. Beyond MAX_MATRIX_SIZE, features share columns."""
        feature_count, generator = sum(map(len, self.views)), torch.Generator().manual_seed(0)
        columns = torch.randperm(feature_count, generator=generator) % MAX_MATRIX_SIZE
        signs = torch.randint(2, (feature_count,), generator=generator) * 2.0 - 1
        return columns.to(self._targets.device), signs.to(self._targets.device)

    def _expand_sketch(self, weights: Tensor) -> Sequence[Tensor]:
        """Map weights on the sketch's columns to weights on each view's features."""
        columns, signs = self._build_count_sketch()
        return (weights[columns] * signs[:, None]).split([len(view) for view in self.views])


@dataclass
class GaussianScorer(Scorer):
    config: GaussianConfig
    mean: Tensor  # of the concatenated features
    weights: Tensor  # project to a space in which the covariance is the identity
    pair_means: PairTable  # in that space

    @property
    def embedding_dim(self) -> int:
        return self.weights.shape[1]

    def get_feature_names(self, backbone: BackboneSpec) -> list[str]:
        return self.config.get_feature_names(backbone)

    def embed_images(self, *features: Tensor) -> Tensor:
        return (
            torch.cat([feature.flatten(1) for feature in features], 1) - self.mean
        ) @ self.weights

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        """Return the log-likelihood, up to a constant."""
        dots, squared_norms = self.pair_means.compute_dot_products(embeddings, pairs)
        return dots.sub_(squared_norms / 2).sub_(embeddings.square().sum(1, keepdim=True) / 2)

    def state_dict(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "weights": self.weights, **self.pair_means.state_dict()}


class GaussianTrainer(Trainer[GaussianConfig]):
    def train(self) -> Iterator[Epoch]:
        yield Epoch(1, {}, map(self.validate_scorer, self._iter_scorers()))

    def _iter_scorers(self) -> Iterator[GaussianScorer]:
        data, config, backbone = self.data, self.config, self.data.backbone_spec
        class_counts = len(data.vocabulary.attributes), len(data.vocabulary.objects)
        labels = data.train.labels.to(self.device)
        targets = torch.cat(list(map(functional.one_hot, labels.T, class_counts)), 1).float()
        ridge = RidgeRegression(targets.sub_(targets.mean(0)))
        fits: list[RidgeFit] = []
        for level in config.levels:
            names = config.replace(views=level).get_feature_names(backbone)
            feature_count = sum(math.prod(backbone.get_feature_shape(name)) for name in names)
            if (
                fits
                and not config.shrinkage
                and feature_count * sum(class_counts) > _MAX_WEIGHT_COUNT
            ):
                return
            for name in names[len(ridge.views) :]:
                ridge.add_view(FeatureView(data.train, name))
            fits.append(ridge.fit())
            mean = torch.cat([view.mean for view in ridge.views])
            if not config.shrinkage or level == config.views:
                for shrinkage in (config.shrinkage,) if config.shrinkage else SHRINKAGES:
                    head = _fit_gaussians(fits, labels, class_counts, shrinkage)
                    yield GaussianScorer(
                        config.replace(views=level, shrinkage=shrinkage), mean, *head
                    )


def _fit_gaussians(
    fits: Sequence[RidgeFit], labels: Tensor, class_counts: tuple[int, int], shrinkage: float
) -> tuple[Tensor, PairTable]:
    """Return the feature weights and the means of Gaussians that share one covariance."""
    residuals = torch.cat([fit.held_out_predictions for fit in fits], 1)
    attribute_means, object_means, _ = fit_pair_table(labels, residuals, *class_counts)
    residuals.sub_(attribute_means[labels[:, 0]]).sub_(object_means[labels[:, 1]])
    covariance = (residuals.T @ residuals).double() * ((1 - shrinkage) / len(residuals))
    covariance.diagonal().add_(shrinkage * residuals.square_().mean() + 1e-12)
    whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T.float()
    # Directions outside the span of the means add the same to every pair's score, so drop them.
    span = torch.linalg.qr((torch.cat([attribute_means, object_means]) @ whitening).T).Q
    projection = whitening @ span
    weights = residuals.new_zeros(sum(map(len, fits[-1].weights)), projection.shape[1])
    for fit, block in zip(fits, projection.chunk(len(fits)), strict=True):
        fit_weights = torch.cat(fit.weights)
        weights[: len(fit_weights)] += fit_weights @ block
    return weights, PairTable(attribute_means @ projection, object_means @ projection)
