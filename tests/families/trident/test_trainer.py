import subprocess
import sys
from dataclasses import replace
from itertools import islice

import pytest
import torch

from tests.synthetic import compute_val_metrics, create_training_data, run_to_completion
from trident.errors import InputError
from trident.families.scorer_file import load_scorer, save_scorer
from trident.families.trident.config import TridentConfig
from trident.families.trident.trainer import TridentTrainer, TripletSampler, build_model
from trident.training.gradient import DivergenceError

FAST_CONFIG = TridentConfig(epochs=6, batch_size=16, lr=1e-2)
NORMALIZATION = {"standardize_words": True, "whiten_words": True, "normalize_features": True}


@pytest.fixture(scope="module", params=[False, True], ids=["no connector", "connector"])
def data(request, tmp_path_factory):
    return create_training_data(tmp_path_factory.mktemp("data"), has_connector=request.param)


def create_trainer(data, **overrides):
    return TridentTrainer(data, FAST_CONFIG.replace(**overrides))


def get_untimed_history(trainer):
    return [(result.epoch, result.losses, result.val) for result in trainer.history]


def assert_saved_model_matches_best_epoch(trainer, directory):
    save_scorer("trident", trainer.get_best_scorer(), directory / "scorer")
    scorer = load_scorer("trident", directory / "scorer")
    assert compute_val_metrics(scorer, trainer.data) == trainer.best_epoch.val


@pytest.mark.parametrize(
    "overrides", [{}, NORMALIZATION, {"average_epochs": 1.5}], ids=["paper", "normalized", "EMA"]
)
def test_trainer_generalizes_and_retains_best_epoch(data, overrides, tmp_path):
    trainer = run_to_completion(create_trainer(data, **overrides))
    assert trainer.best_epoch.val["best_unseen"] > 0.6
    assert trainer.best_epoch.val["auc"] == max(result.val["auc"] for result in trainer.history)
    assert_saved_model_matches_best_epoch(trainer, tmp_path)


@pytest.mark.parametrize("setting", ["patch_positions", "pooled_cls", "text_prior"])
def test_extension_changes_loss_and_is_saved(setting, data, tmp_path):
    base, extended = create_trainer(data), create_trainer(data, **{setting: True})
    assert next(extended.iter_epochs()).losses != next(base.iter_epochs()).losses
    assert_saved_model_matches_best_epoch(extended, tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="GPU kernels are not deterministic")
@pytest.mark.parametrize(("stop_epoch", "average_epochs"), [(1, 0), (4, 0), (2, 1.5)])
def test_resumed_run_equals_uninterrupted_run(data, stop_epoch, average_epochs, tmp_path):
    interrupted, resumed, uninterrupted = (
        create_trainer(data, **NORMALIZATION, patience=2, average_epochs=average_epochs)
        for _ in range(3)
    )
    run_to_completion(uninterrupted)
    list(islice(interrupted.iter_epochs(), stop_epoch))
    (tmp_path / "checkpoint").write_bytes(interrupted.serialize_checkpoint())
    resumed.load_checkpoint(tmp_path / "checkpoint")
    run_to_completion(resumed)
    assert get_untimed_history(resumed) == get_untimed_history(uninterrupted)
    torch.testing.assert_close(resumed.best_weights, uninterrupted.best_weights, rtol=0, atol=0)


def test_scorer_has_moving_average_of_step_weights(data):
    unaveraged = create_trainer(data, epochs=1)
    averaged = run_to_completion(create_trainer(data, epochs=1, average_epochs=0.2))
    step_weights, run_step = [], unaveraged.run_step

    def record_step(batch):
        losses = run_step(batch)
        step_weights.append(unaveraged.model.visual.image_embedder.weight.detach().clone())
        return losses

    unaveraged.run_step = record_step
    losses = next(unaveraged.iter_epochs()).losses
    assert losses == pytest.approx(averaged.history[0].losses, rel=1e-3)
    expected = step_weights[0]
    for step, weight in enumerate(step_weights, 1):
        expected = expected.lerp(weight, max(4 / (step + 3), 1 / (0.2 * len(step_weights))))
    actual = averaged.get_best_scorer().visual.image_embedder.weight
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(actual, step_weights[-1])


def test_initial_weights_are_shared_across_feature_counts(data):
    small, large, reseeded = (
        build_model(data, FAST_CONFIG.replace(**overrides)).state_dict()
        for overrides in ({}, {"local_features": 9, "global_features": 5}, {"seed": 1})
    )
    for name, weights in small.items():
        assert torch.equal(weights, large[name][: len(weights)] if weights.ndim else large[name])
    assert not torch.equal(small["pair_linear.weight"], reseeded["pair_linear.weight"])


@pytest.mark.parametrize("image_count", [129, 1025])
def test_batches_have_equal_sizes(image_count, data):
    rows = torch.arange(image_count) % len(data.train)
    features = {
        name: replace(location, row_indices=rows) for name, location in data.train.features.items()
    }
    train = replace(data.train, features=features, labels=data.train.labels[rows])
    trainer = TridentTrainer(replace(data, train=train), TridentConfig())
    sizes = [batch.pair.shape[1] for batch in trainer.iter_batches(1)]
    assert sum(sizes) == image_count and max(sizes) - min(sizes) <= 1 and len(sizes) >= 10


def test_minimal_batch_single_patch_and_low_temperature_train(data):
    nine_images = replace(data, train=replace(data.train, labels=data.train.labels[:9]))
    overrides = {"batch_size": 2, "patch_grid": 1, "temperature": 0.01}
    trainer = create_trainer(nine_images, **NORMALIZATION, **overrides)
    assert next(trainer.iter_epochs()).losses["total"] > 0


def test_nan_loss_raises_divergence_error(data):
    trainer = create_trainer(data)
    trainer.model.words.data[0] = torch.nan
    with pytest.raises(DivergenceError, match="epoch 1"):
        next(trainer.iter_epochs())


def test_smoothing_requires_auxiliary_attributes(data):
    without_auxiliary = replace(data, auxiliary_word_indices=None)
    with pytest.raises(InputError, match="--no-smoothing"):
        create_trainer(without_auxiliary)
    assert next(create_trainer(without_auxiliary, no_smoothing=True).iter_epochs()).val


def test_trainer_imports_no_sweep_library():
    script = "import sys, trident.families.trident.trainer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"ray", "optuna", "mlflow", "transformers", "openai", "rich"}.isdisjoint(modules)


@pytest.mark.parametrize("seed", range(20))
def test_partner_shares_exactly_one_label_if_any_image_does(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2 + seed // 2, (3 + 2 * seed, 2), generator=generator)
    main, *partners = TripletSampler(labels).sample_epoch(seed, 1)
    assert sorted(main.tolist()) == list(range(len(labels)))
    is_equal = labels[main, None] == labels
    for shared_column, partner in enumerate(partners):
        is_eligible = is_equal[..., shared_column] & ~is_equal[..., 1 - shared_column]
        assert torch.equal(is_eligible.any(1), partner != main)
        assert torch.equal(is_eligible.any(1), is_eligible.gather(1, partner[:, None])[:, 0])


def test_partner_is_sampled_uniformly_over_images():
    sampler = TripletSampler(torch.tensor([[0, 1], [0, 0], [0, 2], [0, 2], [0, 2], [0, 1], [1, 0]]))
    epochs = [sampler.sample_epoch(0, epoch) for epoch in range(2000)]
    partners = torch.cat([triplets[1, triplets[0] == 0] for triplets in epochs])
    frequencies = partners.bincount(minlength=7) / len(partners)
    assert frequencies.tolist() == pytest.approx([0, 0.25, 0.25, 0.25, 0.25, 0, 0], abs=0.04)
