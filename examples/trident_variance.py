"""TRIDENT with one more loss term, which keeps its image embeddings from collapsing.

trident sweep --dataset demo --family trident examples/trident_variance.py --ablate
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from trident import plugin


@dataclass(frozen=True, kw_only=True)
class VarianceConfig(plugin.TridentConfig):
    weight_variance: float = plugin.option(0.5, "the variance loss's weight", low=0)


class VarianceModel(plugin.TridentModel):
    def compute_loss_terms(
        self, features: plugin.ImageFeatures, batch: plugin.TripletBatch
    ) -> dict[str, Tensor]:
        unit = functional.normalize(features.embedding.float(), dim=-1)
        # Each dimension's deviation is 1 if the batch is spread evenly over the sphere.
        deviations = (unit.var(0) * unit.shape[1] + 1e-4).sqrt()
        terms = super().compute_loss_terms(features, batch)
        return terms | {"variance": (1 - deviations).relu().mean()}


class TridentVariance(plugin.Trident):
    name = "variance"
    label = "TRIDENT + variance"
    config_class = VarianceConfig
    model_class = VarianceModel
    search_space = {
        **plugin.Trident.search_space,
        "weight_variance": {"low": 0.05, "high": 5.0, "log": True},
    }
    references = {}  # the paper has no settings for this method
    ablations = {"no-variance": {"weight_variance": 0.0}}
