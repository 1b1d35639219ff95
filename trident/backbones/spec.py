"""The names and shapes of the features that a backbone produces. Does not import torch.

| Feature name       | Shape for one image         | Content                                     |
| ------------------ | --------------------------- | ------------------------------------------- |
| `embedding`        | (embedding_dim,)            | the pooled and projected output             |
| `cls`              | (hidden_size,)              | the CLS token, or the mean patch token      |
| `patches-N`        | (grid_size², hidden_size)   | the patch tokens of hidden state N          |
| `patches-N-grid-G` | (G², hidden_size)           | the same, average-pooled to a G × G grid    |
| `tokens-N`         | (token_count, hidden_size)  | all of hidden state N; the patches are last |
"""

import math
import re
from dataclasses import dataclass

REFERENCE_DEPTH = 1.0  # selects `BackboneSpec.feature_layer`, from which `cls` is also read

CLS = "cls"
EMBEDDING = "embedding"

_TOKEN_FEATURE_PREFIX = "tokens-"
_PATCH_FEATURE_PATTERN = re.compile(r"patches-(\d+)(?:-grid-(\d+))?")


@dataclass(frozen=True)
class BackboneSpec:
    """The dimensions and capabilities of a backbone: its interface to a model family."""

    hidden_size: int
    layer_count: int  # transformer blocks; there are `layer_count + 1` hidden states
    grid_size: int  # patches along each side of an image
    embedding_dim: int
    has_text_tower: bool = False
    has_connector: bool = False  # a projector into a language model, as in LLaVA
    feature_layer: int = -2  # the index of the hidden state at depth 1; may be negative
    prefix_token_count: int = 0  # the CLS and register tokens, which precede the patches

    @property
    def token_count(self) -> int:
        return self.prefix_token_count + self.grid_size**2

    def get_token_feature_name(self, hidden_state_index: int) -> str:
        """Return the name of a whole hidden state, from which the upper blocks can run."""
        if not self.prefix_token_count:
            return format_patch_feature_name(hidden_state_index)
        return f"{_TOKEN_FEATURE_PREFIX}{hidden_state_index}"

    def get_merge_block(self, first_block: int) -> int:
        """Return the first block to read merged patches. Merging any lower loses much accuracy."""
        return max(first_block, 2 * self.layer_count // 3)

    def get_hidden_state_index(self, depth: float) -> int:
        """Map `depth` in [0, 1] to a hidden state: 0 is the input, and 1 is `feature_layer`."""
        return round(depth * (self.feature_layer % (self.layer_count + 1)))

    def get_patch_feature_name(self, depth: float, grid: int = 0) -> str:
        """Return the name of the patch tokens at `depth`, pooled to at most `grid` × `grid`.

        `grid=0` disables pooling. The pooling window is a whole number of patches, so `grid=8`
        reduces a 14 × 14 grid to 7 × 7.
        """
        window_size = math.ceil(self.grid_size / (grid or self.grid_size))
        pooled_size = math.ceil(self.grid_size / window_size) if window_size > 1 else 0
        return format_patch_feature_name(self.get_hidden_state_index(depth), pooled_size)

    def get_feature_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the feature `name` for one image."""
        if parsed := parse_patch_feature_name(name):
            return (parsed[1] or self.grid_size) ** 2, self.hidden_size
        if name.startswith(_TOKEN_FEATURE_PREFIX):
            return self.token_count, self.hidden_size
        return (self.embedding_dim if name == EMBEDDING else self.hidden_size,)


def format_patch_feature_name(hidden_state_index: int, grid_size: int = 0) -> str:
    """Return the name of a patch feature. `grid_size=0` means unpooled."""
    return f"patches-{hidden_state_index}" + (f"-grid-{grid_size}" if grid_size else "")


def parse_patch_feature_name(name: str) -> tuple[int, int] | None:
    """Return `(hidden_state_index, grid_size)`, or None if `name` is not a patch feature."""
    match = _PATCH_FEATURE_PATTERN.fullmatch(name)
    return (int(match[1]), int(match[2] or 0)) if match else None
