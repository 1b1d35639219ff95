"""The lora family, from its tower to an exported model."""

import ast
import shutil
import subprocess
import sys
from collections import Counter
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import trident
from tests.inference.conftest import (
    run_json,  # noqa: F401
    run_rejected,  # noqa: F401
    train_and_export,
    write_finished_sweep,
)
from tests.tiny_models import save_tiny_clip, save_tiny_dinov2
from trident import plugin
from trident.backbones.image_tower import ImageTower
from trident.families import lora
from trident.inference.loading import LoadedModel
from trident.presets.resolve import resolve_config
from trident.testing import check_family

FLAGS = {"family": ["lora", "linear"], "tuned_blocks": 2, "adapter_rank": 2, "epochs": 2}


@pytest.fixture(scope="module")
def lora_model(tmp_path_factory):
    """A single model, on a backbone without a text tower."""
    root = tmp_path_factory.mktemp("lora")
    dino = str(save_tiny_dinov2(root / "dino"))
    return train_and_export(root, FLAGS | {"backbone": dino}, [("lora", dino, 1.0)])


@pytest.fixture(scope="module")
def lora_ensemble(tmp_path_factory):
    """Two tuned members and a frozen one, on a backbone with a text tower."""
    root = tmp_path_factory.mktemp("lora-ensemble")
    clip = str(save_tiny_clip(root / "clip"))
    members = [("lora", clip, 1.0), ("lora", clip, 0.5), ("linear", clip, 0.5)]
    return train_and_export(root, FLAGS | {"backbone": clip}, members)


def test_training_changes_every_adapter_and_no_pretrained_weight(lora_model):
    [trainer] = lora_model.trainers
    pretrained = ImageTower(trainer.data.image_tower).state_dict()
    parameters = dict(trainer.model.tower.tower.named_parameters())
    updates = [tensor for name, tensor in parameters.items() if "lora_B" in name]
    assert len(updates) == 2 * 6
    assert all(update.any() for update in updates)
    for name, tensor in parameters.items():
        if "lora_" not in name:
            assert torch.equal(tensor, pretrained[name.replace("base_layer.", "")].to(tensor))


def test_model_file_and_checkpoint_hold_no_pretrained_weight(lora_model):
    [member], [trainer] = lora_model.metadata.members, lora_model.trainers
    for tensors in (
        load_file(lora_model.directory / member.file),
        load(trainer.serialize_checkpoint()),
    ):
        tower_names = [name for name in tensors if "tower." in name]
        assert tower_names
        assert all(".lora_" in name for name in tower_names)


def test_ensemble_members_share_the_lower_blocks(lora_ensemble, monkeypatch):
    model, calls = LoadedModel(lora_ensemble.directory), Counter()
    model.embed_images(lora_ensemble.prepared.dataset.test.images[:1])  # loads the towers
    run_block = ImageTower.run_block

    def count_and_run_block(tower, index, *arguments):
        calls[index] += 1
        return run_block(tower, index, *arguments)

    monkeypatch.setattr(ImageTower, "run_block", count_and_run_block)
    embeddings = model.embed_images(lora_ensemble.prepared.dataset.test.images).embeddings
    assert calls == {0: 1, 1: 3, 2: 3}
    torch.testing.assert_close(
        embeddings, lora_ensemble.embeddings["test"].cpu(), atol=0.05, rtol=0.02
    )


def test_commands_accept_the_model(run_json, lora_model, tmp_path):  # noqa: F811
    dataset, sweep = lora_model.prepared.dataset, write_finished_sweep(lora_model, tmp_path)
    result = run_json("evaluate", sweep, "--split", "val")
    assert result["auc"] == pytest.approx(lora_model.metadata.val["auc"])
    assert lora_model.metadata.familiarity.feature == plugin.EMBEDDING
    phrase = " ".join(dataset.train.pairs[0])
    assert len(run_json("retrieve", sweep, phrase, lora_model.photos)["matches"]) == 10
    refit = trident.Recognizer(run_json("refit", sweep)["model"])
    results = zip(refit.predict(dataset.test.images, 1), dataset.test.labels, strict=True)
    correct_count = sum((best.attribute, best.object) == label for [best], label in results)
    assert correct_count > len(dataset.test.images) / 4  # chance is 1/9


def test_model_loads_its_tower_from_a_moved_backbone(lora_model, tmp_path):
    [member], images = lora_model.metadata.members, lora_model.prepared.dataset.test.images[:2]
    expected = trident.Recognizer(lora_model.directory).predict(images)
    moved = shutil.move(member.backbone.model.name, tmp_path / "moved")
    try:
        assert trident.Recognizer(lora_model.directory, moved).predict(images) == expected
    finally:
        shutil.move(moved, member.backbone.model.name)


def test_estimated_flops_match_a_counted_run(lora_model):
    [trainer], family = lora_model.trainers, lora.Lora()
    data, config = trainer.data, trainer.config.replace(epochs=1, adapter_rank=1)
    trainer = family.create_trainer(data, config)
    with FlopCounterMode(display=False) as counter:
        list(trainer.iter_epochs())
    estimate = family.estimate_run_flops(config, data.backbone_spec, len(data.train), len(data.val))
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.2)


def test_plugin_can_unfreeze_part_of_the_tower():
    class TunedModel(plugin.PairModel):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.upper = context.load_upper_tower(context.backbone.layer_count - 1)
            self.upper.tower.blocks[-1].requires_grad_()
            self.head = nn.Linear(context.backbone.embedding_dim, context.attribute_count)

        def embed_images(self, features):
            [tokens] = features.values()
            return self.head(self.upper(tokens))

        def score_pairs(self, embeddings, pairs):
            return embeddings[:, pairs[:, 0]]

        def compute_loss(self, batch):
            return nn.functional.cross_entropy(self.embed_images(batch.features), batch.attributes)

    class Tuned(plugin.GradientFamily):
        name, model_class, search_space = "tuned", TunedModel, {}

        def get_requirements(self, config, backbone):
            name = backbone.get_token_feature_name(backbone.layer_count - 1)
            return plugin.FeatureRequirements(name, image_tower=True)

    assert check_family(Tuned) is None


@pytest.mark.slow
def test_mlflow_model_predicts_like_the_recognizer(lora_ensemble, tmp_path):
    import mlflow

    from trident.tracking.pyfunc import save_pyfunc

    paths = lora_ensemble.prepared.dataset.test.images[:3]
    save_pyfunc(lora_ensemble.directory, tmp_path / "model", mlflow.models.Model())
    table = mlflow.pyfunc.load_model(tmp_path / "model").predict([p.read_bytes() for p in paths])
    expected = [
        best.score for [best] in trident.Recognizer(lora_ensemble.directory).predict(paths, 1)
    ]
    assert list(table["score"]) == pytest.approx(expected)


def test_short_flags_keep_their_families():
    flags = {"dataset": "demo", "family": ["trident", "lora", "prototypes"]}
    configs = resolve_config(flags | {"lr": 0.25, "adapter_rank": 3}).default_configs
    assert (configs["trident"].lr, configs["lora"].lr) == (0.25, lora.LoraConfig.lr)
    assert configs["lora"].adapter_rank == 3


def test_family_imports_only_the_public_interface():
    imported = {
        alias.name
        for path in Path(lora.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith("trident")
        and not node.module.startswith(lora.__name__)
        for alias in node.names
    }
    assert imported <= set(plugin.__all__)


@pytest.mark.slow
def test_plugin_interface_imports_without_peft_or_transformers():
    code = "import sys, trident.plugin; assert not {'peft', 'transformers'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("grid_size", "fraction", "expected_count"),
    [(14, 0.25, 49), (24, 0.25, 144), (8, 0.25, 49), (4, 0.25, 16), (14, 1, 196)],
)
def test_merging_keeps_a_minimum_patch_count(grid_size, fraction, expected_count):
    backbone = plugin.BackboneSpec(8, 2, grid_size, 8)
    actual = lora.LoraConfig(token_fraction=fraction).get_token_fraction(backbone)
    assert round(actual * grid_size**2) == expected_count


def test_only_training_merges_patches_and_applies_the_loss_temperature(lora_model, monkeypatch):
    monkeypatch.setattr(lora, "MIN_PATCH_COUNT", 1)
    [trainer], patch_counts = lora_model.trainers, []
    model, batch = deepcopy(trainer.model), next(trainer.iter_batches(1))
    spec, config = model.tower.spec, model.config
    model.tower.tower.blocks[-1].register_forward_pre_hook(
        lambda _, inputs: patch_counts.append(inputs[0].shape[1] - spec.prefix_token_count)
    )
    scores = model.score_pairs(model.train().embed_images(batch.features), model.seen_pairs)
    model.eval().embed_images(batch.features)
    assert patch_counts == [round(config.token_fraction * spec.grid_size**2), spec.grid_size**2]
    expected = nn.functional.cross_entropy(scores / config.loss_temperature, batch.pair_indices)
    torch.testing.assert_close(model.train().compute_loss(batch)["pair"], expected)
