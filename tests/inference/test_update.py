"""`trident update`."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trident
from tests.inference.catalogue import COLOURS, PATTERNS, Catalogue, create_catalogue
from tests.inference.conftest import list_rows, train_and_export, write_finished_sweep
from tests.plugins.conftest import unload_plugins  # noqa: F401
from tests.plugins.sources import write_plugin
from trident.cli.main import main
from trident.data.load import load_dataset, save_generated_split
from trident.evaluation.outcomes import build_outcomes, write_outcomes
from trident.families import registry
from trident.features.jobs import ShardJob
from trident.inference.calibration import build_label_candidates
from trident.maintenance import update
from trident.records import get_outcomes_path, read_sweep
from trident.training.scorer import evaluate_model


def write_sweep(exported, directory):
    """Write a finished sweep with the winner's outcomes, as a real one has."""
    write_finished_sweep(exported, directory)
    metadata, winner = exported.metadata, read_sweep(directory).winner
    for name, embeddings in exported.embeddings.items():
        split = exported.prepared.dataset.splits[name]
        candidates = build_label_candidates(
            metadata.vocabulary, metadata.seen_pairs, split.pairs, False, split.labels
        )
        evaluation = evaluate_model(exported.model, embeddings, candidates, 1)
        outcomes = build_outcomes(evaluation, split.digests, split.labels)
        write_outcomes(get_outcomes_path(directory, winner, name), outcomes)
    return directory


def read_splits(update_directory):
    """Return the split of each image by name, with those that were removed."""
    lines = json.loads((update_directory / "update-split.json").read_text())["images"]
    return {name: split for split, _, name in (line.split(" ", 2) for line in lines)}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def catalogue(tmp_path):
    return create_catalogue(tmp_path / "data")


@pytest.fixture
def create_sweep(catalogue, gaussian_model, tmp_path):
    """Train on the catalogue as it is now. Return the sweep, and each image's split by name."""

    def train_sweep(family="gaussian", plugin=None, **flags):
        backbone = gaussian_model.config.sources.backbone[0]
        flags = {"dataset": str(catalogue.write_table()), "backbone": backbone} | flags
        flags |= {"family": [str(plugin)]} if plugin else {"views": "pooled"}
        exported = train_and_export(tmp_path / "training", flags, [(family, backbone, 1.0)])
        save_generated_split(dataset := exported.prepared.dataset)
        splits = {i.name: name for name, split in dataset.splits.items() for i in split.images}
        return write_sweep(exported, tmp_path / "sweep"), splits

    return train_sweep


def assign_splits(catalogue, splits):
    for row in catalogue.rows:
        row.append(splits[row[0]])


def generate_splits(catalogue):
    dataset = load_dataset(str(catalogue.write_table()))
    return {image.name: name for name, split in dataset.splits.items() for image in split.images}


def test_update_takes_every_kind_of_change(run_json, catalogue, create_sweep, monkeypatch):
    sweep, splits = create_sweep()
    files = read_files(sweep) | read_files(catalogue.directory)
    first, second, *_ = catalogue.find_rows(splits, "train")
    catalogue.rows.remove(catalogue.find_rows(splits, "test")[0])
    first[2] = second[2] = "plaid"
    added = catalogue.add_images("yellow", "rows", 8) + catalogue.add_images("red", "dots", 3)
    for row in catalogue.rows:
        row[1] = row[1].title()  # Another spelling is no change.
    extracted, run_job = set(), ShardJob.run
    monkeypatch.setattr(ShardJob, "run", lambda job: extracted.update(job.images) or run_job(job))

    result = run_json("update", sweep, "--dataset", catalogue.write_table("next.csv"))

    assert {image.name for image in extracted} == {row[0] for row in added}
    assert result["changes"] == {
        **{"added": 11, "removed": 1, "relabelled": 2, "moved": 0},
        **{"new_attributes": ["Yellow"], "new_objects": ["plaid"]},
        **{"removed_attributes": [], "removed_objects": []},
    }
    assert Path(result["model"]) == sweep / "updates/001/model"
    new_splits = read_splits(sweep / "updates/latest")
    assert splits.items() <= new_splits.items()
    assert all(path.read_bytes() == content for path, content in files.items())
    assert not (catalogue.directory / "next.csv.trident-split.json").exists()

    # Recompute the accuracies from the two models' own predictions.
    rows, accuracy = catalogue.find_rows(new_splits, "test"), result["comparison"]["accuracy"]
    for name, directory in (("earlier", sweep), ("updated", result["model"])):
        model = trident.Recognizer(directory)
        predictions = model.predict([catalogue.directory / row[0] for row in rows], 1)
        correct = [
            [best.attribute.title(), best.object] == row[1:]
            for [best], row in zip(predictions, rows, strict=True)
        ]
        assert accuracy["all"][name] == pytest.approx(np.mean(correct))
    assert predictions[0][0].probability and predictions[0][0].familiar is not None
    low, high = accuracy["all"]["interval"]
    assert low < accuracy["all"]["updated"] - accuracy["all"]["earlier"] < high
    assert (accuracy["new_word"]["images"], accuracy["new_word"]["earlier"]) == (1, 0)
    assert result["comparison"]["curve"]["images"] == len(rows) - 1
    evaluation = run_json("evaluate", result["model"])
    assert evaluation["auc"] == pytest.approx(result["test"]["auc"])


def test_monthly_updates_in_place_keep_every_split(run_json, catalogue, create_sweep):
    sweep, splits = create_sweep()
    catalogue.path.with_name("labels.csv.trident-split.json").unlink()
    rng, removed = random.Random(0), []
    for month in (1, 2, 3):
        restored, removed = removed, rng.sample(catalogue.rows, 3)
        catalogue.rows = [row for row in catalogue.rows + restored if row not in removed]
        for _ in range(6):
            catalogue.add_images(rng.choice([*COLOURS]), rng.choice(PATTERNS), 2)
        rng.shuffle(catalogue.rows)
        catalogue.write_table()
        result = run_json("update", sweep)
        assert Path(result["earlier_model"]).parent.name == ["sweep", "001", "002"][month - 1]
        assert (result["changes"]["added"], result["changes"]["removed"]) == (12 + len(restored), 3)
        assert result["leaks"] == result["excluded_images"] == result["changes"]["moved"] == 0
        new_splits = read_splits(sweep / f"updates/{month:03}")
        assert all(new_splits.get(name, split) == split for name, split in splits.items())
        splits |= new_splits
    assert run_json("update", sweep) == {"updated": False, "model": result["model"]}
    assert (sweep / "updates/latest").readlink() == Path("003")
    assert run_json("refit", sweep / "updates/latest")["images"] == len(catalogue.rows)
    # An update's own directory starts from that model, and not from the latest.
    result = run_json("update", sweep / "updates/001")
    assert [Path(result[key]).parent.name for key in ("earlier_model", "model")] == ["001", "004"]


def test_copies_and_relabelled_images_do_not_leak(run_json, catalogue, create_sweep):
    sweep, splits = create_sweep()
    train, test = (catalogue.find_rows(splits, name) for name in ("train", "test"))
    held_out = next(row[1:] for row in test if row[1:] not in [other[1:] for other in train])
    copies = {catalogue.add_copy(row): splits[row[0]] for row in train[:6] + test[:6]}
    leaked = catalogue.add_copy(train[6], *held_out)
    train[7][1:] = held_out  # It moves to test, where the earlier model has an advantage.
    Image.open(path := catalogue.directory / train[8][0]).rotate(30).save(path)
    catalogue.write_table()

    result = run_json("update", sweep)

    new_splits = read_splits(sweep / "updates/001")
    assert new_splits == splits | copies | {train[7][0]: "test"}
    assert f"is in another split: 1 ({catalogue.directory / leaked})" in run_json.stderr
    assert (result["leaks"], result["changes"]["moved"], result["excluded_images"]) == (0, 1, 1)
    assert result["comparison"]["accuracy"]["all"]["images"] == len(test) + 6
    assert run_json("refit", sweep / "updates/001")["images"] == len(catalogue.rows)


def test_given_split_is_followed_and_compared_fairly(run_json, catalogue, create_sweep):
    assign_splits(catalogue, generate_splits(catalogue))
    sweep, splits = create_sweep()
    train, test = (catalogue.find_rows(splits, name) for name in ("train", "test"))
    held_out = next(row[1:3] for row in test if row[1:3] not in [other[1:3] for other in train])
    catalogue.add_images(*held_out, 3, "train")
    train[0][3] = "test"
    catalogue.add_copy(train[1], *train[1][1:3], "test")
    catalogue.add_copy(train[2], *train[2][1:3], "test")
    catalogue.rows.remove(train[2])  # Only the earlier model's hashes identify its copy.
    catalogue.write_table()

    result = run_json("update", sweep)

    assert {row[0]: row[3] for row in catalogue.rows}.items() <= read_splits(
        sweep / "updates/001"
    ).items()
    accuracy = result["comparison"]["accuracy"]
    assert (result["excluded_images"], accuracy["all"]["images"]) == (3, len(test))
    assert accuracy["now_seen"]["images"] == 7
    assert result["comparison"]["curve"]["images"] == len(test) - 7


def test_generated_validation_split_is_kept(run_json, catalogue, create_sweep):
    given = generate_splits(catalogue)
    assign_splits(catalogue, {k: "test" if v == "test" else "train" for k, v in given.items()})
    sweep, splits = create_sweep()
    for row in catalogue.find_rows(splits, "train")[::3]:
        catalogue.add_images(*row[1:3], 1, "train")
    catalogue.write_table()
    run_json("update", sweep)
    new_splits = read_splits(sweep / "updates/001")
    assert {name: new_splits[name] for name in splits if name in new_splits} == splits
    assert {new_splits[name] for name in new_splits.keys() - splits} == {"train", "val"}


def test_update_keeps_members_of_ensemble(run_json, ensemble_model, tmp_path):
    sweep = write_sweep(ensemble_model, tmp_path / "sweep")
    catalogue = Catalogue(tmp_path / "data")
    rows = list_rows(*ensemble_model.prepared.dataset.splits.values())
    catalogue.rows = [[image, *label] for image, label in rows]
    catalogue.add_images("yellow", "rows", 6)

    result = run_json("update", sweep, "--dataset", catalogue.write_table())

    assert (result["changes"]["added"], result["changes"]["moved"]) == (6, 0)
    assert result["comparison"]["accuracy"]["all"]["caveat"] == "one seed"
    metadata = trident.Recognizer(result["model"]).card
    assert "yellow" in metadata.attributes
    for new, old in zip(metadata.members, ensemble_model.metadata.members, strict=True):
        assert (new.family, new.settings, new.weight) == (old.family, old.settings, old.weight)
        assert new.sha256 != old.sha256
    # The table has no auxiliary attributes, so these are the sweep's.
    assert metadata.provenance["auxiliary"] == ensemble_model.metadata.provenance["auxiliary"]


def test_update_of_plugin_works_without_its_sweep(run_json, catalogue, create_sweep, tmp_path):
    sweep, _ = create_sweep("mine", epochs=2, plugin=write_plugin(tmp_path / "method.py"))
    for earlier, output in ((sweep, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")):
        registry._plugins.clear()
        catalogue.add_images("red", "rows", 2)
        catalogue.write_table()
        result = run_json("update", earlier, "--out", output)
        assert (result["family"], result["changes"]["added"]) == ("mine", 2)
        shutil.rmtree(earlier)


def test_interrupted_update_leaves_nothing_and_repeats(
    run_json, catalogue, create_sweep, monkeypatch, capsys
):
    sweep, _ = create_sweep()
    catalogue.add_images("red", "rows", 2)
    catalogue.write_table()
    files = read_files(sweep)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(update, "write_update", raise_interrupt)
        assert main(["update", str(sweep)]) == 130
    assert read_files(sweep) == files
    assert main(["update", str(sweep)]) == 0
    output = capsys.readouterr().out
    assert "114 images, 2 added, 0 removed, 0 relabelled." in output
    assert f"The updated model is in {sweep / 'updates/001/model'}" in output


def test_invalid_input_is_rejected_and_other_commands_point_to_update(
    run_json, run_rejected, catalogue, create_sweep, tmp_path
):
    sweep, splits = create_sweep()
    files, rows = read_files(sweep), [*catalogue.rows]
    assert "neither a sweep nor an update" in run_rejected("update", tmp_path)
    assert "not an empty directory" in run_rejected("update", sweep, "--out", catalogue.directory)
    for invalid_rows, expected in (
        ([*rows, ["absent.png", "red", "rows"]], "labels.csv:114"),
        ([row for row in rows if splits[row[0]] != "val"], "Restore its images"),
        (catalogue.add_images("red", "rows", 4), "none of the earlier model's images"),
    ):
        catalogue.rows = invalid_rows
        catalogue.write_table()
        assert expected in run_rejected("update", sweep)
    catalogue.path.unlink()
    assert "Pass --dataset" in run_rejected("update", sweep)
    assert read_files(sweep) == files

    catalogue.rows = rows
    catalogue.add_images("yellow", "rows", 8)
    catalogue.write_table()
    model = run_json("update", sweep)["model"]
    assert "trident update" in run_rejected("refit", sweep)
    assert "trident update" in run_rejected("compare", sweep, model)
