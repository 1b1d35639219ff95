"""Training and scoring text prototypes. The residuals start at zero, so epoch 0 is zero-shot."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trident.backbones.spec import EMBEDDING, BackboneSpec
from trident.families.prototypes import PrototypeConfig
from trident.features.batches import iter_batches
from trident.features.pair_table import PairTable
from trident.training.scorer import Scorer
from trident.training.trainer import Epoch, Trainer, count_steps, load_prompt_embeddings

_BATCH_SIZE = 128


@dataclass
class PrototypeScorer(Scorer):
    config: PrototypeConfig
    prototypes: PairTable

    @property
    def embedding_dim(self) -> int:
        return self.prototypes.objects.shape[1]

    def get_feature_names(self, backbone: BackboneSpec) -> list[str]:
        return [EMBEDDING]

    def embed_images(self, *features: Tensor) -> Tensor:
        return functional.normalize(features[0].float(), dim=-1)

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        return self.prototypes.compute_cosines(embeddings, pairs)

    def state_dict(self) -> dict[str, Tensor]:
        return self.prototypes.state_dict()


class PrototypeTrainer(Trainer[PrototypeConfig]):
    """It takes seconds, so it has none of the shared loop's schedule, averaging or checkpoints."""

    def train(self) -> Iterator[Epoch]:
        data, config, device = self.data, self.config, self.device
        prompts = load_prompt_embeddings(data)
        zero_shot = PrototypeScorer(config, prompts)
        yield Epoch(0, {}, [self.validate_scorer(zero_shot)])

        batches = iter_batches(data.train, [EMBEDDING], device)
        embeddings = torch.cat([zero_shot.embed_images(batch[EMBEDDING]) for batch in batches])
        seen_pairs, targets = data.train.pairs.to(device), data.train.get_pair_indices().to(device)
        residuals = [
            torch.zeros_like(vectors, requires_grad=True)
            for vectors in (prompts.attributes, prompts.objects)
        ]
        optimizer = torch.optim.Adam(residuals, config.residual_lr)
        generator = torch.Generator().manual_seed(config.seed)
        for epoch in range(1, config.residual_epochs + 1):
            order, losses = torch.randperm(len(embeddings), generator=generator).to(device), []
            for rows in order.tensor_split(count_steps(len(embeddings), _BATCH_SIZE)):
                prototypes = prompts.add_table(PairTable(*residuals))
                logits = config.logit_scale * prototypes.compute_cosines(
                    embeddings[rows], seen_pairs
                )
                loss = functional.cross_entropy(logits, targets[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            prototypes = prompts.add_table(PairTable(*map(Tensor.detach, residuals)))
            validated = self.validate_scorer(PrototypeScorer(config, prototypes))
            yield Epoch(epoch, {"total": torch.stack(losses).mean().item()}, [validated])
