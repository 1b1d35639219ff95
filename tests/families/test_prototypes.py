import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.synthetic import score_val_images
from trident.families.prototypes import PrototypeConfig, TextPrototypes
from trident.families.prototypes.model import PrototypeTrainer
from trident.features.training_data import open_feature_file


def test_epoch_0_is_zero_shot_and_residuals_improve_it(data):
    zero_shot = PrototypeTrainer(data, PrototypeConfig(**TextPrototypes.references["zero-shot"]))
    [result] = zero_shot.iter_epochs()
    table, (attribute_ids, object_ids) = load_file(data.prompt_embeddings_path), data.val.pairs.T
    prompts = table["attributes"][attribute_ids] + table["objects"][object_ids]
    images = open_feature_file(data.val.features["embedding"].files[0]).float()
    actual = score_val_images(zero_shot.get_best_scorer(), data, data.val.pairs)
    torch.testing.assert_close(actual, functional.cosine_similarity(images[:, None], prompts, 2))

    config = PrototypeConfig(residual_epochs=5, residual_lr=0.01)
    first, *_, last = PrototypeTrainer(data, config).iter_epochs()
    assert (first.epoch, first.val) == (0, result.val)
    assert last.val["auc"] > first.val["auc"] + 0.05
