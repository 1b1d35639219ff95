"""Each ablation against the oracle `PlainTrident`, which is checked against the fixtures."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.plain import PlainTrident
from tests.conformance import NO_DROPOUT, STEP_FILES, get_fixture_key, load_step_fixture
from tests.synthetic import create_training_data
from trident.families.trident.config import ABLATION_FLAGS, TridentConfig
from trident.families.trident.model import WordEmbeddingTable
from trident.families.trident.trainer import TridentTrainer, build_model
from trident.training.scorer import select_prefix

LOCAL_MODULES = {"patch_linear", "patch_norm", "faa", "connector"}
PRIMITIVE_MODULES = {"share_main", "share_partner", "merge", "word_mlp"}
# By flag: the modules that it removes, and the loss terms that it changes or removes.
EXPECTED_EFFECTS = {
    "no_faa": ({"faa"}, {"comp", "ortho", "pri"}),
    "no_masks": ({"masks"}, {"comp", "ortho", "pri"}),
    "no_word_expanding": (set(), {"pri"}),
    "no_smoothing": (set(), {"pri"}),
    "no_disentangling": (PRIMITIVE_MODULES, {"pri"}),
    "no_ortho": (set(), {"ortho"}),
    "no_patches": (LOCAL_MODULES, {"comp", "ortho", "pri"}),
    "no_cls": ({"masks"}, {"comp", "ortho", "pri"}),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return create_training_data(tmp_path_factory.mktemp("data"), has_connector=True, noise_std=1.5)


def get_first_batch(data, config):
    batch = next(
        TridentTrainer(data, config.replace(no_patches=False, no_cls=False)).iter_batches(1)
    )
    batch.has_partner[0, :5] = False
    return type(batch)(*(None if field is None else field.cpu() for field in batch))


def build_oracle(model):
    rows = model.attribute_rows, model.object_rows
    table = WordEmbeddingTable(
        model.words.detach(), *rows, model.seen_pairs, model.attribute_labels[:, 1:]
    )
    width, local = model.visual.image_embedder.out_features, model.visual.local
    oracle = PlainTrident(width, local and local.patch_linear.in_features, table, model.config)
    weights = {get_fixture_key(name): tensor for name, tensor in model.state_dict().items()}
    assert not oracle.double().load_state_dict(weights, strict=False).unexpected_keys
    return oracle


def assert_matches_oracle(model, batch):
    oracle = build_oracle(model)
    actual, expected = model.compute_loss(batch), oracle(batch)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    (actual["total"] + expected["total"]).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = oracle.get_parameter(get_fixture_key(name)).grad
            torch.testing.assert_close(parameter.grad, gradient, rtol=0, atol=1e-9)


@pytest.mark.parametrize("path", STEP_FILES, ids=lambda path: path.stem)
def test_oracle_losses_match_fixture(path):
    model, batch, tensors = load_step_fixture(path)
    losses = build_oracle(model)(batch)
    expected = {name: loss.reshape(()) for name, loss in select_prefix("loss.", tensors).items()}
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("flag", ABLATION_FLAGS)
def test_ablation_matches_oracle(flag, data):
    config = TridentConfig(**{flag: True}, **NO_DROPOUT)
    model = build_model(data, config).double()
    assert_matches_oracle(model, get_first_batch(data, config))


@pytest.mark.parametrize("flag", ABLATION_FLAGS)
def test_ablation_changes_only_its_modules_and_losses(flag, data):
    full, ablated = (
        build_model(data, TridentConfig(**overrides, **NO_DROPOUT)).double()
        for overrides in ({}, {flag: True})
    )
    batch = get_first_batch(data, full.config)

    def list_modules(model):
        return {get_fixture_key(name).split(".")[0] for name in model.state_dict()}

    before, after = full.compute_loss(batch), ablated.compute_loss(batch)
    changed = {name for name in before if name not in after or before[name] != after[name]}
    assert (list_modules(full) - list_modules(ablated), changed - {"total"}) == EXPECTED_EFFECTS[
        flag
    ]
    assert before["total"] != after["total"]


@pytest.mark.parametrize("seed", range(5))
def test_random_config_matches_oracle(seed, data):
    generator = torch.Generator().manual_seed(seed)
    flags = {
        flag: bool(torch.rand((), generator=generator) < 0.3) for flag in list(ABLATION_FLAGS)[:-1]
    }
    p, q = torch.randint(1, 9, (2,), generator=generator).tolist()
    config = TridentConfig(
        **flags, **NO_DROPOUT, local_features=p, global_features=q, smoothing=0.2
    )
    model = build_model(data, config).double()
    assert_matches_oracle(model, get_first_batch(data, config))


def test_channel_dropout_zeroes_channel_across_patches(data):
    local = build_model(data, TridentConfig(no_faa=True, channel_dropout=0.3)).visual.local
    local.patch_norm.bias.data.fill_(10)  # so that ReLU zeroes nothing
    torch.manual_seed(0)
    patches = torch.randn(600, 4, 16)
    dropped = local(patches, 1)
    local.channel_dropout = 0
    ratios = dropped / local(patches, 1)
    assert (ratios == 0).float().mean().item() == pytest.approx(0.3, abs=0.02)
    torch.testing.assert_close(ratios[ratios != 0], torch.full_like(ratios[ratios != 0], 1 / 0.7))


class BatchedMatmulRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.inner_sizes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.bmm, torch.ops.aten.baddbmm):
            self.inner_sizes.add(args[-1].shape[1])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "overrides",
    [
        {"local_features": 1},
        {"global_features": 1},
        {"patch_grid": 1},
        {"patch_grid": 1, "local_features": 1, "no_cls": True},
        {"no_faa": True},
        {"no_masks": True, "no_patches": True},
    ],
    ids=str,
)
def test_step_has_no_batched_outer_product(overrides, data):
    """On a GPU, torch sends an outer product to Triton, which needs a C compiler."""
    trainer = TridentTrainer(data, TridentConfig(**overrides))
    with BatchedMatmulRecorder() as recorder:
        trainer.run_step(next(trainer.iter_batches(1)))
    assert 1 not in recorder.inner_sizes
    assert recorder.inner_sizes or overrides.get("no_patches")
