"""The adapted tower, and the head that scores pairs from its embedding."""

from collections.abc import Mapping
from typing import Any

import peft
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from trident.backbones.spec import EMBEDDING
from trident.families.lora import LoraConfig
from trident.features.batches import iter_batches
from trident.features.pair_table import PairTable
from trident.features.training_data import TrainingData
from trident.training.pair_model import Batch, ModelContext, PairModel

_HEAD_BATCH_SIZE = 128


class FusedLoraLinear(peft.tuners.lora.Linear):
    """peft's layer with a scale of 1, without its two elementwise passes over the output."""

    def forward(self, inputs: Tensor) -> Tensor:
        [down], [up] = self.lora_A.values(), self.lora_B.values()
        rows = inputs.flatten(0, -2).to(self.base_layer.weight.dtype)  # one cast for both layers
        outputs = self.base_layer(rows)
        outputs.addmm_(down(rows), up.weight.T.to(outputs.dtype))
        return outputs.unflatten(0, inputs.shape[:-1])


def add_adapters(module: nn.Module, rank: int) -> None:
    """Add an adapter to each linear layer of `module`."""
    # nn.MultiheadAttention reads its out_proj's weight directly, which would bypass an adapter.
    names = [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) and not isinstance(layer, NonDynamicallyQuantizableLinear)
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names)
    config._register_custom_module({nn.Linear: FusedLoraLinear})
    peft.inject_adapter_in_model(config, module)


class PairHead(nn.Module):
    """Scores a pair by its two words' logits, plus any cosine with the pair's prompt."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, context: ModelContext, prior_scale: float) -> None:
        super().__init__()
        self.prior_scale, width = prior_scale, context.backbone.embedding_dim
        self.word_counts = [context.attribute_count, context.object_count]
        self.weight = nn.Parameter(torch.zeros(sum(self.word_counts), width))
        self.bias = nn.Parameter(torch.zeros(sum(self.word_counts)))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(()))
        self.prompts = nn.Module()
        if context.prompt_embeddings:
            for name, tensor in context.prompt_embeddings.state_dict().items():
                self.prompts.register_buffer(name, tensor, persistent=False)  # the context's

    def fit_standardization(self, embeddings: Tensor) -> None:
        self.mean.copy_(embeddings.mean(0))
        self.deviation.copy_(embeddings.var(0).mean().sqrt().clamp_min(1e-6))

    def compute_word_logits(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        """Return the attributes' and the objects' logits. In bfloat16, close scores would tie."""
        with torch.autocast(embeddings.device.type, enabled=False):
            standardized = (embeddings - self.mean) / self.deviation
            logits = functional.linear(standardized, self.weight, self.bias)
        return logits.split(self.word_counts, 1)

    def forward(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        attributes, objects = self.compute_word_logits(embeddings)
        scores = attributes.index_select(1, pairs[:, 0]) + objects.index_select(1, pairs[:, 1])
        if prompts := dict(self.prompts.named_buffers()):
            cosines = PairTable.from_state_dict(prompts).compute_cosines(embeddings, pairs)
            scores = scores + self.prior_scale * cosines
        return scores


class LoraModel(PairModel):
    config: LoraConfig

    def __init__(self, config: LoraConfig, context: ModelContext) -> None:
        super().__init__(config, context)
        self.feature_name = config.get_token_feature_name(context.backbone)
        self.tower = context.load_upper_tower(config.get_first_block(context.backbone))
        add_adapters(self.tower, config.adapter_rank)
        self.tower.cast_frozen_layers()
        self.head = PairHead(context, config.prior_scale)

    def initialize_from_data(self, data: TrainingData) -> None:
        """Fit the head on frozen embeddings, so that its errors do not distort the adapters."""
        device = self.seen_pairs.device
        batches = iter_batches(data.train, [EMBEDDING], device)
        embeddings = functional.normalize(torch.cat([b[EMBEDDING] for b in batches]).float())
        self.head.fit_standardization(embeddings)
        targets = torch.stack([*data.train.labels.T, data.train.get_pair_indices()]).to(device)
        optimizer = torch.optim.Adam(self.head.parameters(), self.config.head_lr)
        for _ in range(self.config.head_epochs):
            for rows in torch.randperm(len(embeddings)).to(device).split(_HEAD_BATCH_SIZE):
                losses = self._compute_losses(embeddings[rows], Batch({}, *targets[:, rows]))
                losses["total"].backward()
                optimizer.step()
                optimizer.zero_grad()

    def build_optimizer(self) -> torch.optim.Optimizer:
        # Scaled by the batch size, so that the head moves as far per epoch as when it was fitted.
        head_lr = self.config.head_lr * self.config.batch_size / _HEAD_BATCH_SIZE
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.tower.parameters() if p.requires_grad]},
            {"params": [*self.head.parameters()], "lr": head_lr},
        ]
        return torch.optim.AdamW(
            groups, self.config.lr, weight_decay=self.config.weight_decay, fused=True
        )

    def embed_images(self, features: Mapping[str, Tensor]) -> Tensor:
        token_fraction = self.config.get_token_fraction(self.tower.spec) if self.training else 1
        return functional.normalize(self.tower(features[self.feature_name], token_fraction))

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        return self.head(embeddings, pairs)

    def compute_loss(self, batch: Batch) -> dict[str, Tensor]:
        # The fitted head saturates the softmax, so at temperature 1 few images have a gradient.
        embeddings = self.embed_images(batch.features)
        return self._compute_losses(embeddings, batch, self.config.loss_temperature)

    def _compute_losses(
        self, embeddings: Tensor, batch: Batch, temperature: float = 1
    ) -> dict[str, Tensor]:
        def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
            return functional.cross_entropy(logits / temperature, targets)

        pair = compute_cross_entropy(self.head(embeddings, self.seen_pairs), batch.pair_indices)
        attributes, objects = self.head.compute_word_logits(embeddings)
        words = compute_cross_entropy(attributes, batch.attributes)
        words = words + compute_cross_entropy(objects, batch.objects)
        return {"total": pair + self.config.weight_words * words, "pair": pair, "words": words}
