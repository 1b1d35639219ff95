"""The names that a plugin family needs. docs/plugins.md is the tutorial."""

from trident.backbones.spec import CLS, EMBEDDING, BackboneSpec
from trident.config.options import option
from trident.config.run import GradientConfig, RunConfig
from trident.families.base import Family, GradientFamily, Preset
from trident.families.lora import Lora, LoraConfig
from trident.families.trident import Trident
from trident.families.trident.config import TridentConfig
from trident.families.trident.model import TridentModel, TripletBatch
from trident.families.trident.visual import ImageFeatures
from trident.features.batches import iter_batches
from trident.features.pair_table import PairTable
from trident.features.requirements import FeatureRequirements
from trident.features.training_data import TrainingData
from trident.training.pair_model import (
    Batch,
    ModelContext,
    PairModel,
    PairModelScorer,
    PairModelTrainer,
)
from trident.training.scorer import Scorer
from trident.training.trainer import Epoch, Trainer
from trident.training.upper_tower import UpperTower

__all__ = [
    "CLS",
    "EMBEDDING",
    "BackboneSpec",
    "Batch",
    "Epoch",
    "Family",
    "FeatureRequirements",
    "GradientConfig",
    "GradientFamily",
    "ImageFeatures",
    "Lora",
    "LoraConfig",
    "ModelContext",
    "PairModel",
    "PairModelScorer",
    "PairModelTrainer",
    "PairTable",
    "Preset",
    "RunConfig",
    "Scorer",
    "Trainer",
    "TrainingData",
    "Trident",
    "TridentConfig",
    "TridentModel",
    "TripletBatch",
    "UpperTower",
    "iter_batches",
    "option",
]
