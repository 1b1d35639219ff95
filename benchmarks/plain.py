"""An unoptimised implementation of TRIDENT's equations: the test oracle and the speed baseline.

Its parameters have the names of the conformance fixtures.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trident.families.trident.config import TridentConfig
from trident.families.trident.model import TripletBatch, WordEmbeddingTable
from trident.families.trident.trainer import TridentTrainer, build_word_table


class Perceptron(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: nn.Module) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class PlainTrident(nn.Module):
    def __init__(
        self,
        d: int,
        connector_width: int | None,
        table: WordEmbeddingTable,
        config: TridentConfig,
    ) -> None:
        super().__init__()
        self.config, self.table = config, table
        word_width, self.connector = table.vectors.shape[1], nn.Identity()
        if connector_width:
            self.connector = Perceptron(d, connector_width, connector_width, nn.GELU())
            self.connector.requires_grad_(False)
        self.patch_linear = nn.Linear(connector_width or d, d)
        self.patch_norm = nn.BatchNorm1d(d)
        self.faa = nn.Linear(d, config.local_features)
        self.masks = nn.Parameter(torch.randn(config.global_features, d))
        self.image_embedder = nn.Linear(d if config.no_patches or config.no_cls else 2 * d, d)
        self.words = nn.Parameter(table.vectors.clone())
        self.pair_linear = nn.Linear(2 * word_width, d)
        self.word_mlp = Perceptron(word_width, word_width // 2, d, nn.ReLU())
        self.word_mlp.norm = nn.BatchNorm1d(word_width // 2)
        self.share_main = Perceptron(2 * d, d, 1, nn.ReLU())
        self.share_partner = Perceptron(2 * d, d, 1, nn.ReLU())
        self.merge = nn.Linear(2 * d, d)

    def build_optimizer(self) -> torch.optim.Adam:
        others = [p for p in self.parameters() if p.requires_grad and p is not self.words]
        groups = [{"params": others}, {"params": [self.words], "lr": self.config.lr_words}]
        return torch.optim.Adam(groups, self.config.lr, weight_decay=self.config.weight_decay)

    def compute_local_features(self, patches: Tensor) -> Tensor:
        z = self.patch_linear(self.connector(patches))
        z = self.patch_norm(z.flatten(0, 1)).view_as(z).relu()
        z = functional.dropout1d(z.mT, self.config.channel_dropout, self.training).mT
        if self.config.no_faa:
            return z.mean(1, keepdim=True)
        modules = zip(self.faa.weight, self.faa.bias, strict=True)
        return torch.stack([((z @ w + b).sigmoid()[..., None] * z).mean(1) for w, b in modules], 1)

    def compute_features(self, cls: Tensor, patches: Tensor) -> list[Tensor]:
        groups = [] if self.config.no_patches else [self.compute_local_features(patches)]
        if not self.config.no_cls:
            groups.append(cls[:, None] * (1 if self.config.no_masks else self.masks.relu()))
        return groups

    def embed_images(self, groups: list[Tensor]) -> Tensor:
        return self.image_embedder(torch.cat([group.mean(1) for group in groups], 1))

    def embed_pairs(self, pairs: Tensor) -> Tensor:
        attributes = self.words[self.table.attribute_rows[pairs[:, 0]]]
        objects = self.words[self.table.object_rows[pairs[:, 1]]]
        return self.pair_linear(self.apply_dropout(torch.cat([attributes, objects], 1)))

    def apply_dropout(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.config.word_dropout, self.training)

    def compute_logits(self, x: Tensor, classes: Tensor) -> Tensor:
        cosines = functional.normalize(x, dim=-1) @ functional.normalize(classes, dim=-1).T
        return cosines / self.config.temperature

    def forward(self, batch: TripletBatch) -> dict[str, Tensor]:
        config, dtype = self.config, self.words.dtype
        tokens = zip(batch.cls.to(dtype).chunk(3), batch.patches.to(dtype).chunk(3), strict=True)
        roles = [self.compute_features(cls, patches) for cls, patches in tokens]
        seen = self.embed_pairs(self.table.seen_pairs)
        comp = [
            functional.cross_entropy(self.compute_logits(self.embed_images(groups), seen), pair)
            for groups, pair in zip(roles, batch.pair, strict=True)
        ]
        losses = {"comp": sum(comp) / 3}
        if not config.no_ortho:
            terms = [self.compute_orthogonality_loss(group) for groups in roles for group in groups]
            losses["ortho"] = sum(terms) / len(terms)
        if not config.no_disentangling:
            losses["pri"] = self.compute_primitive_loss(
                [torch.cat(groups, 1) for groups in roles], batch
            )
        total = sum(getattr(config, f"weight_{name}") * loss for name, loss in losses.items())
        return {"total": total, **losses}

    def compute_orthogonality_loss(self, features: Tensor) -> Tensor:
        unit = functional.normalize(features, dim=-1)
        return (unit @ unit.mT - torch.eye(unit.shape[1], device=unit.device)).square().mean()

    def compute_primitive_loss(self, roles: list[Tensor], batch: TripletBatch) -> Tensor:
        mlp, main = self.word_mlp, roles[0]
        expanded = mlp.fc2(self.apply_dropout(mlp.norm(mlp.fc1(self.words)).relu()))
        terms = []
        for role, shared, exclusive in ((1, "attribute", "object"), (2, "object", "attribute")):
            partner, rows = roles[role], batch.has_partner[role - 1]
            concatenated = torch.cat([main, partner], -1)
            w_m, w_x = (
                self.share_main(concatenated).sigmoid(),
                self.share_partner(concatenated).sigmoid(),
            )
            shared_m, shared_x = (w_m * main).mean(1), (w_x * partner).mean(1)
            for x, primitive, label_role, smooth in (
                (self.merge(torch.cat([shared_m, shared_x], 1)), shared, 0, False),
                (shared_m, shared, 0, True),
                (shared_x, shared, role, True),
                (((1 - w_m) * main).mean(1), exclusive, 0, True),
                (((1 - w_x) * partner).mean(1), exclusive, role, True),
            ):
                labels, words = self.build_labels(primitive, batch.pair[label_role], smooth)
                logits = self.compute_logits(x, expanded[words])
                losses = functional.cross_entropy(logits, labels[:, words], reduction="none")
                terms.append(losses[rows].sum() / rows.sum().clamp_min(1))
        return sum(terms) / 10

    def build_labels(
        self, primitive: str, pair: Tensor, smooth: bool
    ) -> tuple[Tensor, Tensor | slice]:
        """Return each image's target distribution over all words, and the softmax's columns."""
        table, alpha = self.table, self.config.smoothing
        rows = table.attribute_rows if primitive == "attribute" else table.object_rows
        true_rows = rows[table.seen_pairs[pair, int(primitive == "object")]]
        labels = functional.one_hot(true_rows, len(self.words)).to(self.words.dtype)
        if primitive == "attribute":
            rows = torch.cat([rows, table.auxiliary_rows.flatten()])
            if smooth and not self.config.no_smoothing:
                auxiliary = functional.one_hot(table.auxiliary_rows[pair], len(self.words))
                labels = (1 - alpha) * labels + alpha * auxiliary.to(labels.dtype).mean(1)
        return labels, rows.unique() if self.config.no_word_expanding else slice(None)


def build_plain_model(trainer: TridentTrainer) -> PlainTrident:
    """Return a new plain model with the data, config and device of `trainer`."""
    visual, table = trainer.model.visual, build_word_table(trainer.data, trainer.config)
    connector = visual.local and visual.local.connector
    tensors = {name: value for name, value in vars(table).items() if isinstance(value, Tensor)}
    table = WordEmbeddingTable(
        **{name: value.to(trainer.device) for name, value in tensors.items()}
    )
    widths = visual.image_embedder.out_features, connector and connector.fc2.out_features
    return PlainTrident(*widths, table, trainer.config).to(trainer.device)


def run_plain_step(
    model: PlainTrident, optimizer: torch.optim.Optimizer, batch: TripletBatch
) -> Tensor:
    total = model(batch)["total"]
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
    return total.detach()
