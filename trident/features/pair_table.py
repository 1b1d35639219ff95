"""A factorised table with one vector for every attribute-object pair."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_FIT_CHUNK_ROWS = 4096


class PairTable(NamedTuple):
    """The vector of the pair (a, o) is `attributes[a] + objects[o] + remainder[a, o]`.

    Without a `remainder`, no per-pair vector is ever materialised.
    """

    attributes: Tensor  # (attribute_count, dim)
    objects: Tensor  # (object_count, dim)
    remainder: Tensor | None = None  # (attribute_count, object_count, dim)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> "PairTable":
        """Build a table from the result of `state_dict()`. Other keys are ignored."""
        return cls(state_dict["attributes"], state_dict["objects"], state_dict.get("remainder"))

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}

    def add_table(self, other: "PairTable") -> "PairTable":
        """Return the elementwise sum of both tables. `other` must have no `remainder`."""
        attributes, objects = self.attributes + other.attributes, self.objects + other.objects
        return PairTable(attributes, objects, self.remainder)

    def compute_cosines(self, unit_embeddings: Tensor, pairs: Tensor) -> Tensor:
        """Return cosine similarities, (image_count, pair_count).

        `unit_embeddings` is (image_count, dim), L2-normalised. `pairs` is (pair_count, 2).
        """
        dot_products, squared_norms = self.compute_dot_products(unit_embeddings, pairs)
        return dot_products * squared_norms.clamp_min(1e-24).rsqrt()

    def compute_dot_products(self, embeddings: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Return dot products, (image_count, pair_count), and squared pair norms, (pair_count,).

        `embeddings` is (image_count, dim), and `pairs` is (pair_count, 2). Autocast is disabled,
        because close scores would tie in bfloat16.
        """
        attributes, objects, remainder = self
        attribute_ids, object_ids = pairs.T.contiguous()
        with torch.autocast(attributes.device.type, enabled=False):
            if remainder is not None:
                vectors = attributes[attribute_ids] + objects[object_ids]
                vectors = vectors + remainder[attribute_ids, object_ids]
                return functional.linear(embeddings, vectors), vectors.square().sum(1)
            squared_norms = attributes.square().sum(1)[:, None] + objects.square().sum(1)
            squared_norms = squared_norms + 2 * attributes @ objects.T
            dot_products = (embeddings @ attributes.T).index_select(1, attribute_ids)
            dot_products += (embeddings @ objects.T).index_select(1, object_ids)
            return dot_products, squared_norms[attribute_ids, object_ids]


def fit_pair_table(
    pairs: Tensor, vectors: Tensor, attribute_count: int, object_count: int
) -> PairTable:
    """Fit a table with no remainder to `vectors`, (pair_count, dim), by least squares.

    `pairs` is (pair_count, 2). A word that occurs in no pair contributes no offset from the mean.
    """
    word_count, mean = attribute_count + object_count, vectors.mean(0)
    word_columns = (pairs.cpu() + torch.tensor([0, attribute_count])).T
    gram = torch.zeros(word_count, word_count, dtype=torch.float64)
    sums = torch.zeros(word_count, vectors.shape[1], dtype=torch.float64)
    for word_ids in word_columns:
        chunks = zip(word_ids.split(_FIT_CHUNK_ROWS), vectors.split(_FIT_CHUNK_ROWS), strict=True)
        for chunk_ids, chunk in chunks:
            sums.index_add_(0, chunk_ids, (chunk - mean).cpu().double())
        for other_ids in word_columns:
            gram.index_put_((word_ids, other_ids), gram.new_ones(len(word_ids)), accumulate=True)
    # Ridge term. The system is singular: a constant can move from all objects to all attributes.
    gram.diagonal().add_(1e-3)
    solution = torch.linalg.solve(gram, sums).to(vectors)
    attributes, objects = solution.split([attribute_count, object_count])
    return PairTable(attributes + mean, objects.clone())
