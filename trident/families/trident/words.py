"""Word embeddings: their preprocessing, and their projections into the visual space."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trident.features.pair_table import PairTable

_RANK_TOLERANCE = 1e-5  # smaller singular values, relative to the largest, are rounding error


class WordMLP(nn.Module):
    def __init__(self, word_width: int, width: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(word_width, max(word_width // 2, 1))
        self.norm = nn.BatchNorm1d(self.fc1.out_features)
        self.dropout = nn.Dropout(dropout)
        self.fc2 = nn.Linear(self.fc1.out_features, width)

    def forward(self, words: Tensor) -> Tensor:
        return self.fc2(self.dropout(self.norm(self.fc1(words)).relu()))


class PairLinear(nn.Linear):
    """The paper's linear layer on [attribute, object], applied to each word once."""

    def build_table(self, attribute_words: Tensor, object_words: Tensor) -> PairTable:
        attribute_weight, object_weight = self.weight.chunk(2, dim=1)
        return PairTable(
            functional.linear(attribute_words, attribute_weight, self.bias).to(self.weight.dtype),
            functional.linear(object_words, object_weight).to(self.weight.dtype),
        )


def standardize_words(words: Tensor) -> Tensor:
    """Standardise each dimension over the vocabulary, as raw hidden states are nearly parallel."""
    return (words - words.mean(0)) / words.std(0).clamp_min(1e-6)


def whiten_words(words: Tensor) -> Tensor:
    """Give equal variance to every direction that `words` spans, and a mean square of 1."""
    centred = (words - words.mean(0)).double()
    # The smaller Gram matrix is many times faster to decompose than an SVD of the words.
    wide = centred if len(centred) <= centred.shape[1] else centred.T
    eigenvalues, directions = torch.linalg.eigh(wide @ wide.T)
    is_spanned = eigenvalues > eigenvalues[-1] * _RANK_TOLERANCE**2
    basis = directions[:, is_spanned]
    whitened = (basis * eigenvalues[is_spanned].rsqrt()) @ (basis.T @ wide)
    whitened = whitened if wide is centred else whitened.T.contiguous()
    return (whitened / whitened.square().mean().sqrt().clamp_min(1e-12)).to(words.dtype)
