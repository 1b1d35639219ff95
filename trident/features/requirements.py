"""How a model family declares which cached inputs it reads. Does not import torch."""

from dataclasses import dataclass

from trident.backbones.spec import EMBEDDING


@dataclass(frozen=True)
class FeatureRequirements:
    """The inputs to cache for a run. Each one populates a field of `TrainingData`."""

    image_features: frozenset[str] = frozenset([EMBEDDING])  # names, as defined in `backbones.spec`
    prompt_embeddings: bool = False  # the text tower's embedding of every pair
    word_vectors: bool = False  # the word model's vector for every word
    auxiliary_attributes: bool = False  # LLM-generated adjectives for every seen pair
    connector: bool = False  # the backbone's projector, if it has one
    image_tower: bool = False  # the backbone's identity, to load and tune its upper blocks

    def __post_init__(self) -> None:
        names = self.image_features  # a plugin may pass a set, a list or one name
        object.__setattr__(
            self, "image_features", frozenset([names] if isinstance(names, str) else names)
        )

    def __or__(self, other: "FeatureRequirements") -> "FeatureRequirements":
        """Return the union of both requirements."""
        return FeatureRequirements(
            **{name: value | getattr(other, name) for name, value in vars(self).items()}
        )
