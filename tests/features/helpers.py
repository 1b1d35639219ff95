"""Helpers that prepare the inputs of one backbone and read them back."""

import json
import pickle

import torch

from trident.backbones.spec import CLS
from trident.cli.main import main
from trident.features.batches import iter_batches
from trident.features.jobs import ShardJob
from trident.features.pipeline import prepare_dataset
from trident.features.requirements import FeatureRequirements

DEFAULT_FEATURES = (CLS, "patches-2")  # at the reference depth of a tiny model


def prepare_inputs(request, feature_names=DEFAULT_FEATURES, *callbacks, **other_requirements):
    requirements = FeatureRequirements(frozenset(feature_names), **other_requirements)
    return prepare_dataset(request, lambda specs: dict.fromkeys(specs, requirements), *callbacks)


def get_training_data(prepared):
    [(backbone_name, requirements)] = prepared.requirements.items()
    return prepared.get_training_data(backbone_name, requirements)


def read_feature(prepared, name, split_name="test"):
    [backbone_name] = prepared.backbones
    split = prepared.get_split_features(prepared.dataset.splits[split_name], backbone_name, [name])
    return torch.cat([batch[name] for batch in iter_batches(split, [name], torch.device("cpu"))])


def run_command(command, **options):
    """Run `trident COMMAND --json` with `options` as flags, and return the exit code."""
    flags = [(f"--{name.replace('_', '-')}", str(value)) for name, value in options.items()]
    return main([command, *(argument for flag in flags for argument in flag), "--json"])


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class RecordingRunner:
    """A `JobRunner` that runs pickled copies of the jobs in reverse order, and records them."""

    def __init__(self, interrupt_after_shards=None):
        self.jobs, self._interrupt_after_shards = [], interrupt_after_shards

    @property
    def shard_jobs(self):
        return [job for job in self.jobs if isinstance(job, ShardJob)]

    @property
    def image_count(self):
        return sum(len(job.images) for job in self.shard_jobs)

    def __call__(self, jobs):
        for job in pickle.loads(pickle.dumps(jobs))[::-1]:
            if len(self.shard_jobs) == self._interrupt_after_shards:
                raise KeyboardInterrupt
            self.jobs.append(job)
            yield job, job.run()
