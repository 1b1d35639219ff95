"""Records a family's learning curves across its search space, for benchmarks/search.py.

    python benchmarks/curves.py OUTPUT.json --dataset D [--family F] [--count N] [--stride N] ...

The first curve is the family's reference config, or else its default. The first half of the others
are random, and TPE proposes the rest, so that the best region is sampled densely. No run is pruned.
An existing OUTPUT is extended.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import optuna

from trident.config.space import get_params, serialize_space
from trident.config.sweep import SweepConfig
from trident.families.registry import get_family
from trident.families.requirements import get_sweep_requirements
from trident.features.pipeline import prepare_dataset
from trident.features.training_data import SplitFeatures, TrainingData
from trident.files import write_text
from trident.presets.resolve import resolve_config
from trident.sweep.study import build_distributions, silence_optuna


def load_training_data(config: SweepConfig, stride: int = 1) -> TrainingData:
    """Return the data of the config's one backbone, with every `stride`-th training image."""
    prepared = prepare_dataset(config, partial(get_sweep_requirements, config))
    [(backbone, requirements)] = prepared.requirements.items()
    data = prepared.get_training_data(backbone, requirements)
    features = {
        name: replace(location, row_indices=location.row_indices[::stride])
        for name, location in data.train.features.items()
    }
    train = SplitFeatures(features, data.train.labels[::stride], data.train.pairs)
    return replace(data, train=train)


@silence_optuna()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--family", default="trident")
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    parser.add_argument("--image-size", type=int, default=56)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--stride", type=int, default=1, help="train on every N-th image")
    args = parser.parse_args()
    flags = ("dataset", "family", "backbone", "image_size", "epochs")
    config = resolve_config({name: getattr(args, name) for name in flags})
    [(family, search)] = config.searches.items()
    data, default_config = load_training_data(config, args.stride), config.default_configs[family]
    start = next(iter(search.references.values()), default_config)
    start = start.replace(patience=default_config.patience)
    space = dict(search.space)
    if data.auxiliary_word_indices is None:
        start = start.replace(**get_family(family).no_auxiliary_overrides)
        space = {name: space[name] for name in space if name not in start.get_inactive_settings()}

    trials = json.loads(args.output.read_text())["trials"] if args.output.exists() else []
    distributions = build_distributions(space)
    while len(trials) < args.count:
        sampler = optuna.samplers.TPESampler(seed=len(trials), n_startup_trials=args.count // 2)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(
            optuna.create_trial(
                params=trial["params"], distributions=distributions, value=max(trial["scores"])
            )
            for trial in trials
        )
        params = study.ask(distributions).params if trials else get_params(start, space)
        trainer = get_family(family).create_trainer(data, start.replace(**params))
        trials.append({"params": params, "scores": [e.val["auc"] for e in trainer.iter_epochs()]})
        content = {"space": serialize_space(space), "epochs": args.epochs, "trials": trials}
        write_text(args.output, json.dumps(content))


if __name__ == "__main__":
    main()
