"""The linear probe's whole run against a plain version, on learnable synthetic features.

    python benchmarks/probe.py [--shape S] [--hidden-size N] [--generator G] [--one-plain-depth]

The plain version is release 0.2's: float32, autograd and torch's L-BFGS. Times include selecting
the depth and C on validation, and are process CPU time unless there is a GPU. The probe's input
has twice --hidden-size features. `float32` is the probe as it runs on a device without bfloat16.

At C-GQA's size, the plain version takes minutes for each of the three depths. --one-plain-depth
runs it only at the depth that the probe selected, so the speed-ups are then lower bounds.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from shapes import SHAPES, DatasetShape
from timing import create_parser, measure_seconds, print_result
from torch import Tensor
from torch.nn import functional

from trident.families.linear import DEPTHS, LinearConfig, get_feature_names, solver
from trident.families.linear.model import LinearScorer, LinearTrainer
from trident.features.batches import iter_batches
from trident.features.training_data import FeatureLocation, SplitFeatures, TrainingData, Vocabulary
from trident.training.trainer import Epoch, Trainer, ValidatedScorer

_LATENT_DIM = 96
# The attribute's and the object's signal in the global feature, and then at each depth.
_SIGNAL_SCALES = ((0.35, 0.75), (0.45, 0.3), (0.5, 0.5), (0.4, 0.7))


class PlainLinearTrainer(Trainer[LinearConfig]):
    def train(self) -> Iterator[Epoch]:
        yield Epoch(1, {}, chain.from_iterable(map(self._iter_fits, self.config.depths)))

    def _iter_fits(self, depth: float) -> Iterator[ValidatedScorer]:
        data, scores = self.data, []
        names = get_feature_names(data.backbone_spec, depth)
        batches = iter_batches(data.train, names, self.device)
        features = torch.cat([torch.cat([x.flatten(1) for x in b.values()], 1) for b in batches])
        features = features.float()
        mean, deviation = features.mean(0), features.std(0).clamp_min(1e-6)
        features = (features - mean) / deviation
        labels = data.train.labels.to(self.device)
        class_counts = [len(data.vocabulary.attributes), len(data.vocabulary.objects)]
        variances, axes = torch.linalg.eigh(features.T @ features / len(features))
        rotated = features @ axes
        curvature = 0.02 * functional.pad(variances.clamp_min(0), (0, 1), value=1)
        weights = features.new_zeros(features.shape[1] + 1, sum(class_counts))
        for c in (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0):
            l2_weight = 1 / (c * len(labels))
            scale = (curvature + l2_weight).rsqrt()[:, None]
            weights = minimize_loss(rotated, labels, class_counts, weights, scale, l2_weight)
            heads = torch.cat([axes @ weights[:-1], weights[-1:]]).split(class_counts, 1)
            config = self.config.replace(probe_depth=depth, inverse_penalty=c)
            scorer = LinearScorer(config, mean, deviation, *(head.clone() for head in heads))
            yield (validated := self.validate_scorer(scorer))
            scores.append(validated.score)
            if len(labels) * sum(class_counts) > 2**21 and max(scores) in scores[:-2]:
                return


def minimize_loss(
    features: Tensor,
    labels: Tensor,
    class_counts: list[int],
    initial_weights: Tensor,
    scale: Tensor,
    l2_weight: float,
) -> Tensor:
    unscaled = (initial_weights / scale).requires_grad_()
    solver = torch.optim.LBFGS(
        [unscaled],
        max_iter=100,
        tolerance_change=1e-5,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        solver.zero_grad()
        weights = unscaled * scale
        logits = torch.addmm(weights[-1], features, weights[:-1]).split(class_counts, 1)
        l2_term = weights[:-1].square().sum() * (l2_weight / 2)
        loss = sum(map(functional.cross_entropy, logits, labels.T), l2_term)
        loss.backward()
        return loss.detach()

    solver.step(compute_loss)
    return unscaled.detach() * scale


def sample_zipf(population_size: int, sample_count: int, exponent: float) -> Tensor:
    weights = torch.arange(1.0, population_size + 1) ** -exponent
    return torch.multinomial(weights, sample_count, replacement=True)


def sample_labels(shape: DatasetShape) -> tuple[Tensor, Tensor]:
    """Return long-tailed training and validation labels. Half of validation's are unseen pairs."""
    counts = shape.attribute_count, shape.object_count
    pair_count = shape.seen_pair_count + shape.unseen_pair_count
    weights = torch.outer(*(1 / torch.arange(1.0, count + 1) for count in counts))
    pairs = torch.stack(torch.unravel_index(weights.flatten().multinomial(pair_count), counts), 1)
    is_seen = torch.randperm(pair_count) < shape.seen_pair_count

    def sample_images(pairs: Tensor, image_count: int) -> Tensor:
        return torch.cat([pairs, pairs[sample_zipf(len(pairs), image_count - len(pairs), 0.8)]])

    seen_count = shape.val_image_count // 2
    val_seen = pairs[is_seen][sample_zipf(shape.seen_pair_count, seen_count, 0.8)]
    val_unseen = sample_images(pairs[~is_seen], shape.val_image_count - seen_count)
    return sample_images(pairs[is_seen], shape.train_image_count), torch.cat([val_seen, val_unseen])


def sample_class_vectors(class_ids: Tensor, dim: int) -> Tensor:
    """Return each image's class vector. Classes form clusters of about 8, as synonyms do."""
    class_count = int(class_ids.max()) + 1
    centers = torch.randn(class_count // 8 + 1, dim)
    vectors = centers[torch.randint(len(centers), (class_count,))] + torch.randn(class_count, dim)
    return vectors[class_ids] / 2**0.5


def generate_additive_features(labels: Tensor, dim: int) -> Iterator[Tensor]:
    """Yield sums of class vectors and noise, with a power-law spectrum."""
    pair_ids = labels.unique(dim=0, return_inverse=True)[1]
    attributes, objects, pairs = (sample_class_vectors(ids, dim) for ids in (*labels.T, pair_ids))
    visibility, shared_noise = 2 * torch.rand(len(labels), 2), torch.randn(len(labels), dim)
    ranks = torch.arange(1.0, dim + 1)
    for attribute_scale, object_scale in _SIGNAL_SCALES:
        signal = attribute_scale * visibility[:, :1] * attributes + 0.2 * pairs
        signal += object_scale * visibility[:, 1:] * objects
        latent = signal * (1 + ranks / 32) ** -0.5 + shared_noise + torch.randn_like(signal) / 2
        yield (latent * ranks**-0.5) @ torch.linalg.qr(torch.randn(dim, dim)).Q


def generate_network_features(labels: Tensor, dim: int) -> Iterator[Tensor]:
    """Yield the layers of a random residual GELU network, whose input is noisy class vectors."""
    latent = torch.cat([sample_class_vectors(ids, _LATENT_DIM // 2) for ids in labels.T], 1)
    latent += 1.6 * torch.randn_like(latent) * (torch.randn(len(labels), 1) / 2).exp()
    hidden = latent @ torch.randn(_LATENT_DIM, dim)
    for _ in _SIGNAL_SCALES:
        hidden = functional.layer_norm(hidden, (dim,))
        activations = functional.gelu(hidden @ torch.randn(dim, dim) * 2 / dim**0.5)
        hidden = hidden + activations @ torch.randn(dim, dim) / dim**0.5
        yield hidden


GENERATORS = {"additive": generate_additive_features, "network": generate_network_features}


def create_learnable_data(directory: Path, shape: DatasetShape, generator: str) -> TrainingData:
    train_labels, val_labels = sample_labels(shape)
    labels = torch.cat([train_labels, val_labels])
    names = dict.fromkeys(chain(*(get_feature_names(shape.backbone, depth) for depth in DEPTHS)))
    paths = {name: directory / f"{name}.npy" for name in names}
    for name, features in zip(names, GENERATORS[generator](labels, shape.hidden_size), strict=True):
        rows = features.view(-1, *shape.backbone.get_feature_shape(name)).bfloat16()
        np.save(paths[name], rows.view(torch.int16).numpy())

    def create_split(indices: Tensor) -> SplitFeatures:
        locations = {name: FeatureLocation((path,), indices) for name, path in paths.items()}
        return SplitFeatures(locations, labels[indices], labels[indices].unique(dim=0))

    vocabulary = Vocabulary(
        tuple(f"attribute {index}" for index in range(shape.attribute_count)),
        tuple(f"object {index}" for index in range(shape.object_count)),
    )
    indices = torch.arange(len(labels)).split([len(train_labels), len(val_labels)])
    return TrainingData(vocabulary, shape.backbone, *map(create_split, indices))


def measure_run(trainer: Trainer[LinearConfig]) -> dict[str, float]:
    start = time.process_time()
    wall_seconds = measure_seconds(lambda: list(trainer.iter_epochs()))
    seconds = time.process_time() - start if trainer.device.type == "cpu" else wall_seconds
    settings = vars(trainer.get_best_scorer().config)
    selected = {name: settings[name] for name in ("probe_depth", "inverse_penalty")}
    return {"seconds": seconds, "auc": 100 * trainer.history[0].val["auc"], **selected}


def compare_probes(data: TrainingData, one_plain_depth: bool) -> dict[str, float]:
    runs = {"default": measure_run(LinearTrainer(data, LinearConfig()))}
    with patch.object(solver, "get_compute_dtype", return_value=torch.float32):
        runs["float32"] = measure_run(LinearTrainer(data, LinearConfig()))
    depth = runs["default"]["probe_depth"] if one_plain_depth else None
    plain = measure_run(PlainLinearTrainer(data, LinearConfig(probe_depth=depth)))
    for run in runs.values():
        run["speedup"] = plain["seconds"] / run["seconds"]
    runs["plain"] = plain
    return {f"{name}_{key}": value for name, run in runs.items() for key, value in run.items()}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="cgqa")
    parser.add_argument("--hidden-size", type=int, default=384)
    parser.add_argument("--generator", choices=GENERATORS, default="additive")
    parser.add_argument("--one-plain-depth", action="store_true")
    args = parser.parse_args()
    shape = replace(SHAPES[args.shape], hidden_size=args.hidden_size)
    torch.manual_seed(0)
    with TemporaryDirectory() as directory:
        data = create_learnable_data(Path(directory), shape, args.generator)
        print_result({"shape": args.shape, **compare_probes(data, args.one_plain_depth)}, args.json)


if __name__ == "__main__":
    main()
