import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests import factories
from tests.features.photos import write_photos
from tests.tiny_models import save_tiny_clip, save_tiny_dinov2, save_tiny_llava
from trident.cli.main import main
from trident.config.run import RunSpec
from trident.families.registry import get_family
from trident.families.requirements import get_run_requirements
from trident.features.pipeline import prepare_dataset
from trident.inference.export import embed_prepared_split, export_model
from trident.presets.resolve import resolve_config
from trident.records import ENSEMBLE, RunRecord
from trident.sweep.manifest import SweepManifest, write_manifest
from trident.training.ensemble import Ensemble, EnsembleMember

SWEEP_TEST_METRICS = {"auc": 0.25}


@pytest.fixture
def run_json(capsys):
    """Run a command that must succeed, and return its JSON. `.stderr` holds the other output."""

    def run_command(*arguments):
        exit_code = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        assert exit_code == 0, output.err
        run_command.stderr = output.err
        return json.loads(output.out)

    return run_command


@pytest.fixture
def run_rejected(capsys):
    """Run a command that must exit with an input error, and return its standard error."""

    def run_command(*arguments):
        assert main(list(map(str, arguments))) == 2
        return capsys.readouterr().err

    return run_command


def write_distinct_photos(directory):
    """Write the stripes dataset with random squares, so that it has no near-duplicates."""
    rng = np.random.default_rng(0)
    for path in sorted(write_photos(directory, per_pair=6).glob("images/*")):
        pixels = np.array(Image.open(path))
        for top, left in rng.integers((21, 29), size=(3, 2)):
            pixels[top : top + 4, left : left + 4] = rng.choice([0, 255])
        Image.fromarray(pixels).save(path)
    return directory


def train_and_export(root, flags, members):
    """Train `members`, each a family, a backbone and a weight. Export the model, then move it."""
    photos = write_distinct_photos(root / "photos")
    config = resolve_config({"dataset": str(photos)} | flags)
    runs = [
        (RunSpec(name, backbone, config.default_configs[name]), w) for name, backbone, w in members
    ]
    prepared = prepare_dataset(config, partial(get_run_requirements, [run for run, _ in runs]))
    trainers, members = [], []
    for run, weight in runs:
        model_family = get_family(run.family)
        requirements = model_family.get_requirements(
            run.config, prepared.backbones[run.backbone].spec
        )
        data = prepared.get_training_data(run.backbone, requirements)
        trainers.append(trainer := model_family.create_trainer(data, run.config))
        list(trainer.iter_epochs())
        members.append(EnsembleMember(run.family, run.backbone, trainer.get_best_scorer(), weight))
    model = Ensemble(tuple(members))
    embeddings = {
        name: embed_prepared_split(model, prepared, prepared.dataset.splits[name])
        for name in ("val", "test")
    }
    metadata = export_model(root / "sweep" / "model", model, prepared, embeddings["val"])
    return SimpleNamespace(
        directory=shutil.move(root / "sweep", root / "moved") / "model",
        metadata=metadata,
        model=model,
        embeddings=embeddings,
        photos=photos,
        config=config,
        prepared=prepared,
        runs=runs,
        trainers=trainers,
    )


def write_finished_sweep(exported, directory):
    """Write a sweep whose winner is the model `exported`. It has no stored outcomes."""
    records = []
    for (run, _), trainer in zip(exported.runs, exported.trainers, strict=True):
        record = RunRecord(run.family, "confirm", run.family, "COMPLETE", vars(run.config))
        record.family, record.backbone, record.history = run.family, run.backbone, trainer.history
        records.append(record)
    if len(records) > 1:
        weights = {run.family: weight for run, weight in exported.runs}
        records.append(
            RunRecord(ENSEMBLE, ENSEMBLE, ENSEMBLE, "COMPLETE", {}, weights, family=ENSEMBLE)
        )
    for record in records:
        record.test = SWEEP_TEST_METRICS
    winner = records[-1].name
    factories.write_records(
        directory, factories.make_sweep(winner=winner, confirmation={winner: [winner]}), records
    )
    write_manifest(directory, SweepManifest(exported.config, auxiliary=exported.prepared.auxiliary))
    shutil.copytree(exported.directory, directory / "model")
    return directory


def write_table(path, rows, header="image,attribute,object", suffix=""):
    """Write `rows`, each an image and its label, with the attributes in upper case."""
    lines = [
        f"{image},{attribute.upper()},{object_}{suffix}" for image, (attribute, object_) in rows
    ]
    path.write_text("\n".join([header, *lines]))
    return path


def list_rows(*splits):
    return [row for split in splits for row in zip(split.images, split.labels, strict=True)]


@pytest.fixture(scope="session")
def trident_model(tmp_path_factory):
    """TRIDENT on a tiny LLaVA."""
    root = tmp_path_factory.mktemp("trident")
    llava = str(save_tiny_llava(root / "llava"))
    flags = {"backbone": llava, "word_model": llava, "patch_depth": 0.5}
    flags |= {"epochs": 12, "batch_size": 12, "lr": 3e-3}
    return train_and_export(root, flags, [("trident", llava, 1.0)])


@pytest.fixture(scope="session")
def gaussian_model(tmp_path_factory):
    """A closed-form model, for tests that train repeatedly."""
    root = tmp_path_factory.mktemp("gaussian")
    dino = str(save_tiny_dinov2(root / "dino"))
    return train_and_export(root, {"backbone": dino, "views": "pooled"}, [("gaussian", dino, 1.0)])


@pytest.fixture(scope="session")
def ensemble_model(tmp_path_factory, trident_model):
    """An ensemble of every built-in family, on two backbones."""
    root = tmp_path_factory.mktemp("ensemble")
    clip, dino = str(save_tiny_clip(root / "clip")), str(save_tiny_dinov2(root / "dino"))
    flags = {"backbone": [dino, clip], "word_model": trident_model.config.sources.word_model}
    flags |= {"epochs": 2, "batch_size": 12, "lr": 3e-3, "residual_epochs": 3, "views": "pooled"}
    members = [
        ("gaussian", dino, 0.05),
        ("prototypes", clip, 2.0),
        ("trident", clip, 1.5),
        ("linear", dino, 0.25),
    ]
    return train_and_export(root, flags, members)


@pytest.fixture(params=["trident_model", "ensemble_model"])
def any_model(request):
    return request.getfixturevalue(request.param)
