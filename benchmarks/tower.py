"""The time that the lora family takes to reach the validation AUC of the usual LoRA script.

    python benchmarks/tower.py time --dataset D [--backbone B] [--image-size N] [--stride N] ...
    python benchmarks/tower.py memory [--backbone B] [--image-size N] [--set lora.NAME=VALUE ...]

`time`: the usual script puts peft's adapters on every block and trains from pixels, with warm-up
and cosine decay. It has the family's rank, epochs, head and precision, and decodes each image
once. Its time ends at its best epoch. The family's time ends at its first epoch with at least that
AUC. `first_run_ratio` adds extraction into an empty cache, which a sweep's later runs reuse. Both
exclude loading the encoder and embedding the prompts. On a CPU, times are process CPU time.

`memory`: the bytes that one training step holds, counted tensor by tensor on any device, and the
disk space of one cached hidden state. It downloads the backbone, and needs no dataset.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import peft
import torch
from timing import create_parser, print_result
from torch import Tensor, nn
from torch.nn import functional
from transformers import get_cosine_schedule_with_warmup

from trident.backbones.architectures import PatchPositions
from trident.backbones.backbone import Backbone, describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.towers import get_image_encoder, resize_to_square
from trident.config.sweep import SweepConfig
from trident.data.dataset import Split
from trident.data.images import read_image
from trident.data.load import load_dataset
from trident.device import disable_malloc_trim, enable_mixed_precision, get_default_device
from trident.families.lora import Lora, LoraConfig
from trident.families.lora.model import LoraModel, PairHead
from trident.features.jobs import run_jobs_locally
from trident.features.pipeline import prepare_dataset
from trident.features.prepared import PreparedDataset
from trident.features.requirements import FeatureRequirements
from trident.features.store import FeatureStore
from trident.presets.resolve import resolve_config
from trident.training.gradient import run_training_step
from trident.training.pair_model import Batch, ModelContext, PairModel, build_model
from trident.training.scorer import build_candidates, evaluate_model

CGQA_IMAGE_COUNT, CGQA_WORD_COUNTS, CGQA_SEEN_PAIR_COUNT = 39_298, (413, 674), 5_592
USUAL_SETTINGS = {"lr": 5e-4, "batch_size": 16, "loss_temperature": 1.0, "prior_scale": 50.0}
WARMUP_FRACTION = 0.1
STANDARDIZATION_IMAGE_COUNT = 32

type Curve = Iterable[tuple[float, float]]  # each epoch's cumulative seconds and validation AUC


def read_clock() -> float:
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class PixelModel(LoraModel):
    """The usual model: peft's own layers on every block, with PyTorch's own kernels."""

    def __init__(self, config: LoraConfig, context: ModelContext) -> None:
        PairModel.__init__(self, config, context)
        self.tower, self.head = context.load_upper_tower(0), PairHead(context, config.prior_scale)
        names = [name for name, layer in self.tower.named_modules() if type(layer) is nn.Linear]
        rank = config.adapter_rank
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names), self.tower
        )
        self.tower.cast_frozen_layers()

    def embed_images(self, features: Any) -> Tensor:
        tower = self.tower.tower
        hidden = tower.embed_pixels(features["pixels"])
        positions = PatchPositions(tower.backbone.spec.grid_size, None)
        for index, block in enumerate(tower.blocks):  # `run_block` would substitute kernels
            hidden = block(
                hidden, *tower.architecture.block_arguments(tower.network, index, positions)
            )
        return functional.normalize(tower.pool_tokens(hidden).float())


def load_pixels(split: Split, backbone: Backbone) -> Tensor:
    images = (read_image(path, min_side=2 * backbone.image_size) for path in split.images)
    return torch.from_numpy(np.stack([resize_to_square(image, backbone) for image in images]))


def iter_usual_epochs(prepared: PreparedDataset, config: LoraConfig) -> Curve:
    [(name, backbone)], device = prepared.backbones.items(), get_default_device()
    disable_malloc_trim()  # as in the family's trainer
    data = prepared.get_training_data(name, prepared.requirements[name])
    model = build_model(PixelModel, config, ModelContext.from_data(data))
    optimizer = model.build_optimizer()
    optimizer.param_groups[1]["lr"] = config.head_lr  # the head starts untrained
    step_count = config.epochs * -(-len(data.train) // config.batch_size)
    schedule = get_cosine_schedule_with_warmup(optimizer, WARMUP_FRACTION * step_count, step_count)
    candidates = build_candidates(data.vocabulary, data.train.pairs, data.val, open_world=False)
    targets = torch.stack([*data.train.labels.T, data.train.get_pair_indices()])

    start = read_clock()
    train, val = (load_pixels(s, backbone) for s in (prepared.dataset.train, prepared.dataset.val))
    torch.manual_seed(config.seed)
    with torch.no_grad(), enable_mixed_precision(device):
        sample = train[torch.randperm(len(train))[:STANDARDIZATION_IMAGE_COUNT]]
        model.head.fit_standardization(model.embed_images({"pixels": sample.to(device)}))
    for _ in range(config.epochs):
        model.train()
        for rows in torch.randperm(len(train)).split(config.batch_size):
            batch = Batch({"pixels": train[rows].to(device)}, *targets[:, rows].to(device))
            with enable_mixed_precision(device):
                run_training_step(model, optimizer, batch)
            schedule.step()
        model.eval()
        with torch.no_grad(), enable_mixed_precision(device):
            chunks = [model.embed_images({"pixels": rows.to(device)}) for rows in val.split(32)]
        auc = evaluate_model(model, torch.cat(chunks), candidates, config.top_k).metrics["auc"]
        yield read_clock() - start, auc


def measure_lora(prepared: PreparedDataset, config: LoraConfig) -> tuple[float, Curve]:
    """Return the seconds of extraction, and the curve of the training that follows it."""
    [(name, backbone)], family = prepared.backbones.items(), Lora()
    requirements = family.get_requirements(config, backbone.spec)
    get_image_encoder(backbone)
    with TemporaryDirectory(dir=Path.home()) as directory:  # /tmp may be a tmpfs
        os.environ["TRIDENT_HOME"] = directory
        start, store = read_clock(), FeatureStore(backbone)
        splits = [prepared.dataset.train, prepared.dataset.val]
        segments = store.find_missing_segments(splits, requirements.image_features)
        store.build_segments(segments, run_jobs_locally)
        data = replace(prepared, stores={name: store}).get_training_data(name, requirements)
        extracted = read_clock()
        results = family.create_trainer(data, config).iter_epochs()
        return extracted - start, [(read_clock() - extracted, r.val["auc"]) for r in results]


def subsample_split(split: Split, stride: int) -> Split:
    return split.select_rows([index % stride == 0 for index in range(len(split.images))])


def measure_time(config: SweepConfig, stride: int, val_stride: int) -> dict[str, Any]:
    dataset, lora_config = load_dataset(config.dataset, None), config.default_configs["lora"]
    train, val = subsample_split(dataset.train, stride), subsample_split(dataset.val, val_stride)
    prepared = prepare_dataset(
        config,
        lambda specs: {
            name: FeatureRequirements((), spec.has_text_tower, image_tower=True)
            for name, spec in specs.items()
        },
        dataset=replace(dataset, train=train, val=val),
    )
    usual = list(iter_usual_epochs(prepared, lora_config.replace(**USUAL_SETTINGS)))
    extraction_seconds, lora = measure_lora(prepared, lora_config)
    usual_seconds, target_auc = max(usual, key=lambda point: point[1])
    lora_seconds = next((seconds for seconds, auc in lora if auc >= target_auc), None)
    return {
        "train_images": len(train.images),
        "val_images": len(val.images),
        "extraction_seconds": extraction_seconds,
        "usual_curve": [(round(seconds, 1), round(100 * auc, 1)) for seconds, auc in usual],
        "lora_curve": [(round(seconds, 1), round(100 * auc, 1)) for seconds, auc in lora],
        # None if the family never reaches the AUC.
        "cached_run_ratio": lora_seconds and lora_seconds / usual_seconds,
        "first_run_ratio": lora_seconds and (extraction_seconds + lora_seconds) / usual_seconds,
    }


def measure_memory(config: SweepConfig) -> dict[str, Any]:
    sources, lora_config = config.sources, config.default_configs["lora"]
    backbone = describe_backbone(pin_model(sources.backbone[0]), sources.image_size)
    spec, device = backbone.spec, get_default_device()
    seen_pairs = torch.cartesian_prod(*map(torch.arange, CGQA_WORD_COUNTS))[:CGQA_SEEN_PAIR_COUNT]
    context = ModelContext(spec, *CGQA_WORD_COUNTS, seen_pairs, image_tower=backbone)
    model = build_model(LoraModel, lora_config, context).train()

    def count_saved_bytes(image_count: int) -> int:
        storages = {}

        def record_storage(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        tokens = torch.randn(image_count, spec.token_count, spec.hidden_size, device=device)
        targets = torch.zeros(3, image_count, dtype=torch.int64, device=device)
        with (
            torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor),
            torch.autocast(device.type, torch.bfloat16),
        ):
            model.compute_loss(Batch({model.feature_name: tokens}, *targets))
        return sum(storages.values())

    # Activations are linear in the batch size; the intercept is the weights cast to bfloat16.
    two_images, three_images = count_saved_bytes(2), count_saved_bytes(3)
    saved_bytes = two_images + (lora_config.batch_size - 2) * (three_images - two_images)
    # The moving average copies the model. A trained parameter adds a gradient and two moments.
    weight_bytes = sum((2 + 3 * p.requires_grad) * p.nbytes for p in model.parameters())
    return {
        "saved_mb_per_image": (three_images - two_images) / 1e6,
        "saved_gb_per_batch": saved_bytes / 1e9,
        "weights_and_optimizer_gb": weight_bytes / 1e9,
        "total_gb": (saved_bytes + weight_bytes) / 1e9,
        "stored_model_mb": sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6,
        "cgqa_disk_gb_per_depth": CGQA_IMAGE_COUNT * 2 * spec.token_count * spec.hidden_size / 1e9,
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("mode", choices=("time", "memory"))
    parser.add_argument("--dataset", default="demo")
    parser.add_argument("--backbone", default="google/siglip2-base-patch16-224")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--stride", type=int, default=1, help="use every Nth training image")
    parser.add_argument("--val-stride", type=int, default=1, help="and validation image")
    parser.add_argument("--set", nargs="+", default=[], metavar="lora.NAME=VALUE")
    args = parser.parse_args()
    flags = {name: getattr(args, name) for name in ("dataset", "backbone", "image_size", "set")}
    config = resolve_config(flags | {"family": "lora"}, command="train")
    if args.mode == "time":
        print_result(measure_time(config, args.stride, args.val_stride), args.json)
    else:
        print_result(measure_memory(config), args.json)


if __name__ == "__main__":
    main()
