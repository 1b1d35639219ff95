"""The loop of all gradient-trained families: precision, schedule, EMA and checkpoints."""

import json
import math
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from trident.config.run import GradientConfig
from trident.device import enable_mixed_precision, get_compute_dtype
from trident.errors import RunError
from trident.features.batches import PREFETCH_BATCH_COUNT, preload_features
from trident.features.training_data import TrainingData
from trident.files import check_format, read_tensors
from trident.records import EpochResult
from trident.training.scorer import Scorer
from trident.training.trainer import Epoch, Trainer, count_steps
from trident.training.upper_tower import UpperTower

CHECKPOINT_FORMAT = 1
_MIN_IMPROVEMENT = 1.003  # a score must exceed the best so far by this factor
_EMA_WARMUP = 4  # before its span is reached, the average covers the last 1/4 of the steps
_NO_SCALING = torch.GradScaler(enabled=False)


class DivergenceError(RunError):
    """The loss or the weights are not finite. A retry with the same config would fail too."""


class TrainableModel(nn.Module):
    """A module with a loss and an optimiser."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    def compute_loss(self, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """Return a scalar, or terms to log by name, of which "total" is minimised."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_loss.")

    def build_optimizer(self) -> torch.optim.Optimizer:
        """The schedule scales the initial learning rate of each parameter group."""
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(
            parameters, self.config.lr, weight_decay=self.config.weight_decay, fused=True
        )


def run_training_step(
    model: TrainableModel,
    optimizer: torch.optim.Optimizer,
    batch: Any,
    scaler: torch.GradScaler = _NO_SCALING,
) -> dict[str, Tensor]:
    loss = model.compute_loss(batch)
    losses = {"total": loss} if isinstance(loss, Tensor) else loss
    if "total" not in losses:
        raise RunError(f"compute_loss returned the terms {list(losses)}, but none named 'total'.")
    optimizer.zero_grad()
    with torch.autocast(losses["total"].device.type, enabled=False):
        scaler.scale(losses["total"]).backward()
        scaler.step(optimizer)
        scaler.update()
    return {name: term.detach() for name, term in losses.items()}


def derive_seed(seed: int, purpose: str) -> int:
    """Return an independent seed for `purpose`, so that no use of randomness shifts another."""
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode())]).generate_state(1)[0])


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Seed the CPU generator while a model is constructed, and then restore it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initialization"))
        yield


def get_lr_factor(scores: Sequence[float], config: GradientConfig) -> float | None:
    """Return the next epoch's learning rate multiplier, or None if the run is over.

    `scores` has the validation score of each finished epoch. The rate drops tenfold after 60% and
    80% of `config.epochs`. A first plateau brings the first drop forward; a second ends the run.
    """
    plateau_count = _count_plateaus(scores, config.patience) if config.patience else 0
    if len(scores) >= config.epochs or plateau_count == 2:
        return None
    drop_count = sum(5 * len(scores) >= fifths * config.epochs for fifths in (3, 4))
    return 0.1 ** max(drop_count, plateau_count)


def _count_plateaus(scores: Sequence[float], plateau_epochs: int) -> int:
    best_score, stale_epochs, plateau_count = 0.0, 0, 0
    for score in scores:
        # A run whose best score is still 0 has not started to learn, so it is not on a plateau.
        if score > best_score * _MIN_IMPROVEMENT or not best_score:
            best_score, stale_epochs = score, 0
        else:
            stale_epochs += 1
        if stale_epochs == plateau_epochs:
            stale_epochs, plateau_count = 0, plateau_count + 1
    return plateau_count


class ExponentialMovingAverage[M: nn.Module]:
    """A copy of a model whose weights and normalisation statistics are averaged over steps."""

    def __init__(self, model: M, span_steps: float) -> None:
        self.model, self._source, self._span = deepcopy(model).eval(), model, max(span_steps, 1)
        self._averages, self._currents = map(_get_averaged_tensors, (self.model, model))

    def update(self, step: int) -> None:
        """Call after each optimiser step. `step` counts from 1."""
        weight = max(1 / self._span, _EMA_WARMUP / (step + _EMA_WARMUP - 1))
        get_ema_multi_avg_fn(1 - weight)(self._averages, self._currents, step)

    @torch.no_grad()
    def copy_other_state(self) -> None:
        """Copy buffers and frozen parameters, which a model may update itself as it trains."""
        averaged_ids = set(map(id, self._averages))
        for target, source in zip(_get_state(self.model), _get_state(self._source), strict=True):
            if id(target) not in averaged_ids:
                target.copy_(source)


def _get_averaged_tensors(model: nn.Module) -> list[Tensor]:
    """Return parameters, not their data, since a model may assign to `parameter.data`."""
    tensors: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats:
            tensors += map(module.get_buffer, ("running_mean", "running_var"))
    return tensors


def _get_state(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


class GradientTrainer[C: GradientConfig, M: TrainableModel](Trainer[C]):
    """Trains `model` on the cached features `feature_names`."""

    images_per_example = 1

    def __init__(self, data: TrainingData, config: C, model: M, feature_names: list[str]) -> None:
        super().__init__(data, config)
        self.model, self.feature_names = model.to(self.device), feature_names
        self.optimizer = self.model.build_optimizer()
        self.steps_per_epoch = count_steps(len(data.train), config.batch_size)
        self.best_weights: dict[str, Tensor] = {}
        self._initial_lrs = [group["lr"] for group in self.optimizer.param_groups]
        span_steps = config.average_epochs * self.steps_per_epoch
        self._ema = ExponentialMovingAverage(self.model, span_steps) if span_steps else None
        # A GPU without bfloat16 computes in float16, where unscaled gradients underflow.
        is_float16 = get_compute_dtype(self.device) == torch.float16
        self._scaler = torch.GradScaler(self.device.type, init_scale=2**12, enabled=is_float16)
        self._preload_features()

    @abstractmethod
    def iter_batches(self, epoch: int) -> Iterator[Any]:
        """Yield `steps_per_epoch` batches, which depend only on the seed and `epoch`."""

    @abstractmethod
    def create_scorer(self, model: M) -> Scorer:
        """Return a scorer that may share tensors with `model`, which is in evaluation mode."""

    @abstractmethod
    def load_scorer(self, state: dict[str, Tensor], metadata: Mapping[str, str]) -> Scorer: ...

    def is_constant(self, tensor_name: str) -> bool:
        """Return whether a tensor of the model or the scorer can be left out of checkpoints."""
        return False

    def train(self) -> Iterator[Epoch]:
        metric = self.config.metric
        while factor := get_lr_factor([result.val[metric] for result in self.history], self.config):
            epoch = len(self.history) + 1
            losses = self._train_epoch(epoch, factor)
            weight_norm = nn.utils.get_total_norm(self.model.parameters()).item()
            if not all(map(math.isfinite, [*losses.values(), weight_norm])):
                raise DivergenceError(
                    f"The loss is not finite in epoch {epoch}. Try an lr below {self.config.lr:g}."
                )
            yield Epoch(epoch, losses, [self.validate_scorer(self.get_current_scorer())])

    def run_step(self, batch: Any) -> dict[str, Tensor]:
        with enable_mixed_precision(self.device):
            return run_training_step(self.model, self.optimizer, batch, self._scaler)

    @torch.no_grad()
    def get_current_scorer(self) -> Scorer:
        if self._ema is None:
            return self.create_scorer(self.model.eval())
        self._ema.copy_other_state()
        return self.create_scorer(self._ema.model)

    def set_best_scorer(self, scorer: Scorer) -> None:
        weights = self._drop_constants(scorer.state_dict())
        self.best_weights = {name: tensor.clone() for name, tensor in weights.items()}

    def get_best_scorer(self) -> Scorer:
        scorer = self.get_current_scorer()
        state = deepcopy(scorer.state_dict() | self.best_weights)
        return self.load_scorer(state, scorer.get_metadata())

    def serialize_checkpoint(self) -> bytes:
        sections = {"model": self._drop_constants(self.model.state_dict())}
        sections["best"] = self.best_weights
        if self._ema:
            sections["average"] = self._drop_constants(self._ema.model.state_dict())
        for parameter_index, moments in self.optimizer.state_dict()["state"].items():
            sections[str(parameter_index)] = moments
        tensors = {
            # Copied, because safetensors rejects tied weights.
            f"{section}/{name}": tensor.to("cpu", copy=True).contiguous()
            for section, section_tensors in sections.items()
            for name, tensor in section_tensors.items()
        }
        history = json.dumps([*map(asdict, self.history)])
        return save(tensors, {"format": str(CHECKPOINT_FORMAT), "history": history})

    def load_checkpoint(self, path: Path) -> None:
        tensors, metadata = read_tensors(path)
        check_format(path, metadata.get("format"), CHECKPOINT_FORMAT)
        sections: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            section, _, name = key.partition("/")
            sections.setdefault(section, {})[name] = tensor.to(self.device, copy=True)
        self.history = [EpochResult(**result) for result in json.loads(metadata["history"])]
        self.best_weights = sections.pop("best", {})
        self.model.load_state_dict(self.model.state_dict() | sections.pop("model"))
        if self._ema:
            self._ema.model.load_state_dict(self.model.state_dict() | sections.pop("average"))
        moments = {int(index): section for index, section in sections.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _train_epoch(self, epoch: int, lr_factor: float) -> dict[str, float]:
        self.model.train()
        for group, initial_lr in zip(self.optimizer.param_groups, self._initial_lrs, strict=True):
            group["lr"] = initial_lr * lr_factor
        # Seeding each epoch makes a resumed run repeatable without storing generator state.
        torch.manual_seed(derive_seed(self.config.seed, f"dropout {epoch}"))
        step_losses = []
        for batch in self.iter_batches(epoch):
            step_losses.append(self.run_step(batch))
            if self._ema:
                self._ema.update((epoch - 1) * self.steps_per_epoch + len(step_losses))
        return {
            name: torch.stack([losses[name] for losses in step_losses]).mean().item()
            for name in step_losses[0]
        }

    def _drop_constants(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if not self.is_constant(name)}

    def _preload_features(self) -> None:
        data, names = self.data, self.feature_names
        splits = [split for split in (data.train, data.val) if split]
        image_bytes = 2 * max(math.prod(data.backbone_spec.get_feature_shape(n)) for n in names)
        image_count = self.images_per_example * self.config.batch_size
        # Activations and their gradients take under 16 times a batch's features.
        activation_bytes = (16 + PREFETCH_BATCH_COUNT) * image_count * image_bytes
        towers = (module for module in self.model.modules() if isinstance(module, UpperTower))
        activation_bytes += sum(tower.estimate_activation_bytes(image_count) for tower in towers)
        state_bytes = 6 * sum(parameter.nbytes for parameter in self.model.parameters())
        locations = [split.features[name] for name in names for split in splits]
        preload_features(locations, self.device, activation_bytes + state_bytes + 2**30)
