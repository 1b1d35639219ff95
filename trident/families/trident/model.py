"""The TRIDENT model: its loss on a batch of triplets, and the part that inference needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from trident.backbones.spec import BackboneSpec
from trident.device import enable_mixed_precision
from trident.families.trident.config import TridentConfig
from trident.families.trident.losses import (
    Disentangler,
    arrange_primitive_targets,
    compute_orthogonality_loss,
    compute_primitive_loss,
)
from trident.families.trident.visual import (
    Connector,
    GlobalFeatures,
    ImageFeatures,
    LocalFeatures,
    VisualFeatures,
)
from trident.families.trident.words import PairLinear, WordMLP
from trident.features.pair_table import PairTable
from trident.training.gradient import TrainableModel, derive_seed
from trident.training.scorer import Scorer, add_prefix, select_prefix

ROLE_COUNT = 3  # the main image, a partner with its attribute, and a partner with its object
_PRIOR_LOGIT_SCALE = 50.0  # multiplies the zero-shot cosines


@dataclass(frozen=True)
class WordEmbeddingTable:
    vectors: Tensor  # words × D: attributes and objects first, then other auxiliary attributes
    attribute_rows: Tensor
    object_rows: Tensor
    seen_pairs: Tensor  # pairs × 2: attribute id, object id
    auxiliary_rows: Tensor  # seen pairs × t, where t is 0 without smoothing
    prompts: PairTable | None = None  # for a text prior


class TripletBatch(NamedTuple):
    cls: Tensor | None  # (3 × batch) × d, ordered by role
    patches: Tensor | None  # (3 × batch) × n × d
    pair: Tensor  # 3 × batch: rows of the seen pairs
    has_partner: Tensor  # 2 × batch
    embedding: Tensor | None = None  # the backbone's pooled embedding, for a text prior


def compute_pair_scores(
    pair_table: PairTable,
    embeddings: Tensor,
    prompts: PairTable | None,
    backbone_embeddings: Tensor | None,
    pairs: Tensor,
    temperature: float,
) -> Tensor:
    """Return cos(f, pair(a, o)), plus any text prior. Both embeddings have unit norm."""
    scores = pair_table.compute_cosines(embeddings, pairs)
    if prompts is None or backbone_embeddings is None:
        return scores
    zero_shot_scores = prompts.compute_cosines(backbone_embeddings, pairs)
    return scores + _PRIOR_LOGIT_SCALE * temperature * zero_shot_scores


class TridentModel(TrainableModel):
    config: TridentConfig
    attribute_rows: Tensor
    object_rows: Tensor
    seen_pairs: Tensor
    attribute_labels: Tensor
    excluded_words: Tensor

    def __init__(
        self,
        width: int,
        connector: Connector | None,
        table: WordEmbeddingTable,
        config: TridentConfig,
        position_count: int = 0,
    ) -> None:
        """`position_count` is the number of patches if they have position embeddings, else 0."""
        super().__init__(config)
        self.prompts, word_width = table.prompts, table.vectors.shape[1]
        self.words = nn.Parameter(table.vectors.clone())
        self.visual = VisualFeatures(width, connector, config, position_count)
        self.pair_linear = PairLinear(2 * word_width, width)
        if not config.no_disentangling:
            self.disentangler = Disentangler(width)
            self.word_mlp = WordMLP(word_width, width, config.word_dropout)

        true_attribute_rows = table.attribute_rows[table.seen_pairs[:, :1]]
        buffers = {
            "attribute_rows": table.attribute_rows,
            "object_rows": table.object_rows,
            "seen_pairs": table.seen_pairs,
            "attribute_labels": torch.cat([true_attribute_rows, table.auxiliary_rows], dim=1),
        }
        if config.no_word_expanding:
            buffers["excluded_words"] = _build_exclusion_mask(table)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def compute_loss(self, batch: TripletBatch) -> dict[str, Tensor]:
        terms = self.compute_loss_terms(self.visual(batch.cls, batch.patches, ROLE_COUNT), batch)
        weighted = [getattr(self.config, f"weight_{name}") * term for name, term in terms.items()]
        return {"total": torch.stack(weighted).sum(), **terms}

    def compute_loss_terms(self, features: ImageFeatures, batch: TripletBatch) -> dict[str, Tensor]:
        """Return the unweighted terms. The weight of the term NAME is the setting weight_NAME."""
        config, dtype = self.config, self.words.dtype
        embeddings = functional.normalize(features.embedding.to(dtype), dim=-1)
        backbone_embeddings = batch.embedding
        if backbone_embeddings is not None:
            backbone_embeddings = functional.normalize(backbone_embeddings.to(dtype), dim=-1)
        scores = compute_pair_scores(
            self.build_pair_table(),
            embeddings,
            self.prompts,
            backbone_embeddings,
            self.seen_pairs,
            config.temperature,
        )
        terms = {
            "comp": functional.cross_entropy(scores / config.temperature, batch.pair.flatten())
        }
        if not config.no_ortho:
            terms["ortho"] = torch.stack([*map(compute_orthogonality_loss, features.groups)]).mean()
        if not config.no_disentangling:
            terms["pri"] = self._compute_primitive_loss(torch.cat(features.groups, dim=1), batch)
        return terms

    def build_pair_table(self) -> PairTable:
        words = functional.dropout(
            self.words.index_select(0, torch.cat([self.attribute_rows, self.object_rows])),
            self.config.word_dropout,
            self.training,
        )
        counts = [len(self.attribute_rows), len(self.object_rows)]
        return self.pair_linear.build_table(*words.split(counts))

    def build_optimizer(self) -> torch.optim.Adam:
        config = self.config
        others = [p for p in self.parameters() if p.requires_grad and p is not self.words]
        return torch.optim.Adam(
            [{"params": others, "lr": config.lr}, {"params": [self.words], "lr": config.lr_words}],
            weight_decay=config.weight_decay,
            fused=True,
        )

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Seed each tensor by its name, so that trials share initial weights for any p and q."""
        for prefix, module in self.named_modules():
            if prefix.partition(".")[0] not in (
                "visual",
                "pair_linear",
                "disentangler",
                "word_mlp",
            ):
                continue  # a subclass initialises the layers that it adds
            for name, weights in module.named_parameters(prefix, recurse=False):
                generator = torch.Generator().manual_seed(derive_seed(self.config.seed, name))
                if isinstance(module, GlobalFeatures | LocalFeatures):
                    for row in weights:
                        row.normal_(generator=generator)
                elif isinstance(module, nn.Linear) and weights.requires_grad:
                    bound = module.in_features**-0.5
                    weights.uniform_(-bound, bound, generator=generator)

    def _compute_primitive_loss(self, features: Tensor, batch: TripletBatch) -> Tensor:
        primitives = self.disentangler(features.unflatten(0, (ROLE_COUNT, -1)))
        classes = functional.normalize(self.word_mlp(self.words).to(features.dtype), dim=-1)
        logits = functional.normalize(primitives, dim=-1) @ (classes / self.config.temperature).T
        logits = logits.to(features.dtype)
        if self.config.no_word_expanding:
            logits = logits.masked_fill(self.excluded_words, -torch.inf)

        # A target without smoothing repeats its true word in the auxiliary columns.
        attributes = self.attribute_labels[batch.pair]
        objects = self.object_rows[self.seen_pairs[batch.pair, 1:]].expand_as(attributes)
        targets = arrange_primitive_targets(attributes, objects)
        targets[0, ..., 1:] = targets[0, ..., :1]  # the joint terms are not smoothed
        return compute_primitive_loss(logits, targets, self.config.smoothing, batch.has_partner)


def _build_exclusion_mask(table: WordEmbeddingTable) -> Tensor:
    """Without word expanding, mask the objects in attribute terms, and the reverse."""
    not_attribute, not_object = torch.ones(2, len(table.vectors), dtype=torch.bool)
    not_attribute[torch.cat([table.attribute_rows, table.auxiliary_rows.flatten()])] = False
    not_object[table.object_rows] = False
    masks = (mask.expand(ROLE_COUNT, 1, -1) for mask in (not_attribute, not_object))
    return arrange_primitive_targets(*masks)


@dataclass
class TridentScorer(Scorer):
    config: TridentConfig
    visual: VisualFeatures  # in evaluation mode
    pair_table: PairTable
    prompts: PairTable | None = None  # for a text prior

    @classmethod
    def from_state_dict(
        cls, config: TridentConfig, state: Mapping[str, Tensor], metadata: Mapping[str, str]
    ) -> Self:
        pair_table, visual_state = PairTable.from_state_dict(state), select_prefix("visual.", state)
        connector_state = select_prefix("local.connector.", visual_state)
        connector = Connector(connector_state, metadata["activation"]) if connector_state else None
        position_count = len(visual_state.get("local.positions", ()))
        visual = VisualFeatures(pair_table.objects.shape[1], connector, config, position_count)
        visual.to(pair_table.objects.device).load_state_dict(visual_state)
        prompt_state = select_prefix("prompts.", state)
        prompts = PairTable.from_state_dict(prompt_state) if prompt_state else None
        return cls(config, visual.eval(), pair_table, prompts)

    @property
    def embedding_dim(self) -> int:
        return sum(table.objects.shape[1] for table in (self.pair_table, self.prompts) if table)

    def get_feature_names(self, backbone: BackboneSpec) -> list[str]:
        return list(self.config.get_feature_names(backbone, bool(self.prompts)).values())

    @torch.no_grad()
    def embed_images(self, *features: Tensor) -> Tensor:
        """Return f, followed by the backbone's embedding for a text prior, each at unit norm."""
        inputs = dict(zip(self.config.get_input_names(bool(self.prompts)), features, strict=True))
        with enable_mixed_precision(self.pair_table.objects.device):
            parts = [self.visual(inputs.get("cls"), inputs.get("patches")).embedding]
        parts += [inputs["embedding"]] if self.prompts else []
        dtype = self.pair_table.objects.dtype
        return torch.cat([functional.normalize(part.to(dtype), dim=-1) for part in parts], 1)

    def score_pairs(self, embeddings: Tensor, pairs: Tensor) -> Tensor:
        width, temperature = self.pair_table.objects.shape[1], self.config.temperature
        learned, frozen = embeddings[:, :width], embeddings[:, width:]
        return compute_pair_scores(
            self.pair_table, learned, self.prompts, frozen, pairs, temperature
        )

    def state_dict(self) -> dict[str, Tensor]:
        return (
            self.pair_table.state_dict()
            | add_prefix("visual.", self.visual.state_dict())
            | add_prefix("prompts.", self.prompts.state_dict() if self.prompts else {})
        )

    def get_metadata(self) -> dict[str, str]:
        connector = self.visual.local and self.visual.local.connector
        return {"activation": connector.activation if connector else ""}
