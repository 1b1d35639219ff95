"""The contract of `Family`, tested on every built-in family and on a closed-form plugin."""

from dataclasses import dataclass, replace

import pytest
import torch

from tests.synthetic import (
    ALL_PAIRS,
    HIDDEN_SIZE,
    compute_val_metrics,
    run_to_completion,
    score_val_images,
)
from trident.backbones.spec import EMBEDDING
from trident.config.options import option
from trident.config.run import RunConfig
from trident.families.base import Family
from trident.families.registry import get_builtin_families, get_family
from trident.families.requirements import get_run_requirements, list_baseline_runs
from trident.families.scorer_file import load_scorer, save_scorer
from trident.presets.resolve import resolve_config
from trident.testing import create_random_tower
from trident.training.scorer import Scorer
from trident.training.trainer import Epoch, Trainer

FAST_SETTINGS = {"epochs": 5, "lr": 1e-2, "residual_epochs": 4, "residual_lr": 0.02}
FAST_SETTINGS |= {"tuned_blocks": 1, "head_lr": 0.01}


def restrict_data(data, requirements):
    """Return `data` without the inputs that `requirements` omits."""
    train, val = (
        replace(split, features={n: split.features[n] for n in requirements.image_features})
        for split in (data.train, data.val)
    )
    is_required = {
        "word_vectors_path": requirements.word_vectors,
        "auxiliary_word_indices": requirements.auxiliary_attributes,
        # The random tower's embeddings are not in the prompts' space.
        "prompt_embeddings_path": requirements.prompt_embeddings and not requirements.image_tower,
        "image_tower": requirements.image_tower,
    }
    omitted = {field: None for field in is_required if not is_required[field]}
    return replace(data, train=train, val=val, **omitted)


@pytest.fixture(scope="module")
def data(data, tmp_path_factory):
    tower = create_random_tower(tmp_path_factory.mktemp("tower") / "model", data.backbone_spec)
    return replace(data, image_tower=tower)


@pytest.fixture(scope="module", params=get_builtin_families())
def family(request):
    return get_family(request.param)


@pytest.fixture(scope="module")
def trainer(family, data):
    config = family.config_class.from_dict(FAST_SETTINGS)
    requirements = family.get_requirements(config, data.backbone_spec)
    return run_to_completion(family.create_trainer(restrict_data(data, requirements), config))


def test_family_generalizes_to_unseen_pairs(trainer):
    assert trainer.best_epoch.val["best_unseen"] > 0.6
    assert len(trainer.history) <= trainer.config.max_epochs


def test_saved_scorer_gives_same_scores(family, trainer, data, tmp_path):
    best = trainer.get_best_scorer()
    save_scorer(family.name, best, tmp_path / "scorer")
    loaded = load_scorer(family.name, tmp_path / "scorer")
    assert (type(loaded), loaded.config) == (type(best), best.config)
    torch.testing.assert_close(score_val_images(loaded, data), score_val_images(best, data))
    embeddings = loaded.embed_split(data.val, data.backbone_spec)
    assert embeddings.shape == (len(data.val), loaded.embedding_dim)
    assert embeddings.dtype == torch.float32
    assert compute_val_metrics(loaded, data) == pytest.approx(trainer.best_epoch.val)


def test_score_is_independent_of_other_pairs(trainer, data):
    scorer, indices = trainer.get_best_scorer(), [17, 3]
    expected = score_val_images(scorer, data)[:, indices]
    torch.testing.assert_close(score_val_images(scorer, data, ALL_PAIRS[indices]), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="GPU kernels are not deterministic")
def test_replay_without_validation_reproduces_best_scorer(family, trainer, data):
    best = trainer.get_best_scorer()
    requirements = family.get_requirements(best.config, data.backbone_spec)
    train_only = replace(restrict_data(data, requirements), val=None)
    replayed = family.create_trainer(train_only, best.config).replay_history(trainer.history)
    assert torch.equal(score_val_images(replayed, data), score_val_images(best, data))


@dataclass(frozen=True, kw_only=True)
class CentroidConfig(RunConfig):
    norm: float = option(2.0, "the order of the distance's norm", low=1)


@dataclass
class CentroidScorer(Scorer):
    config: CentroidConfig
    attributes: torch.Tensor
    objects: torch.Tensor
    embedding_dim = HIDDEN_SIZE

    def get_feature_names(self, backbone):
        return [EMBEDDING]

    def embed_images(self, *features):
        return features[0].float()

    def score_pairs(self, embeddings, pairs):
        means = self.attributes[pairs[:, 0]] + self.objects[pairs[:, 1]]
        return -torch.cdist(embeddings, means, self.config.norm)

    def state_dict(self):
        return {"attributes": self.attributes, "objects": self.objects}


class CentroidTrainer(Trainer):
    def train(self):
        split, backbone = self.data.train, self.data.backbone_spec
        embeddings = CentroidScorer(self.config, None, None).embed_split(split, backbone)
        means = (
            torch.stack([embeddings[labels == label].mean(0) for label in labels.unique()])
            for labels in split.labels.T
        )
        yield Epoch(1, {}, [self.validate_scorer(CentroidScorer(self.config, *means))])


def test_plugin_without_search_space_runs_as_baseline(data, tmp_path):
    class Centroids(Family):
        name = "centroids"
        config_class = CentroidConfig

        def create_trainer(self, data, config):
            return CentroidTrainer(data, config)

        def load_scorer(self, config, state, metadata):
            return CentroidScorer(config, **state)

    (config_path := tmp_path / "sweep.yaml").write_text("norm: 1")
    config = resolve_config({"dataset": "demo", "family": Centroids}, config_path)
    backbones = {"vit": data.backbone_spec}
    [run] = [run for run in list_baseline_runs(config, backbones) if run.family == "centroids"]
    restricted = restrict_data(data, get_run_requirements([run], backbones)["vit"])
    trainer = get_family(run.family).create_trainer(restricted, run.config)
    [result] = trainer.iter_epochs()
    assert result.val["best_unseen"] > 0.5
    save_scorer(run.family, trainer.get_best_scorer(), tmp_path / "scorer")
    assert load_scorer(run.family, tmp_path / "scorer").config.norm == 1
