"""`trident refit`."""

from dataclasses import replace

import trident
from tests.features.photos import UNLISTED, write_photos
from tests.inference.conftest import SWEEP_TEST_METRICS, list_rows, write_finished_sweep
from trident.sweep.manifest import SweepManifest, write_manifest


def test_refit_trains_on_all_images_and_keeps_calibration(
    run_json, run_rejected, any_model, tmp_path
):
    sweep, dataset = write_finished_sweep(any_model, tmp_path), any_model.prepared.dataset
    result = run_json("refit", sweep)
    assert (result["images"], result["pairs"]) == (120, 8)
    assert result["sweep"]["test"] == SWEEP_TEST_METRICS
    original, refit = trident.Recognizer(sweep), trident.Recognizer(result["model"])
    assert original.card == any_model.metadata

    assert refit.card.val == original.card.val
    for world in (None, False, True):
        expected = replace(original.card.get_calibration(world), precision_bounds={})
        assert refit.card.get_calibration(world) == expected
    for new, old in zip(refit.card.members, original.card.members, strict=True):
        assert replace(new, file=old.file, sha256=old.sha256) == old
    [pairs] = refit.predict(dataset.test.images[0], 9)
    assert [(pair.attribute, pair.object) for pair in pairs if not pair.seen] == [UNLISTED]

    def count_correct(model):
        results = zip(model.predict(dataset.test.images, 1), dataset.test.labels, strict=True)
        return sum((best.attribute, best.object) == label for [best], label in results)

    assert count_correct(refit) > count_correct(original)
    assert "A refit trains on every image" in run_rejected("evaluate", result["model"])


def test_refit_finds_all_training_images_familiar(run_json, gaussian_model, tmp_path):
    sweep = write_finished_sweep(gaussian_model, tmp_path)
    # Raise the threshold, so that the sweep's model rejects its validation and test images.
    path, threshold = sweep / "model/model.json", gaussian_model.metadata.familiarity.threshold
    path.write_text(path.read_text().replace(repr(threshold), "0.995"))
    images = [image for image, _ in list_rows(*gaussian_model.prepared.dataset.splits.values())]
    refit = run_json("refit", sweep)["model"]
    for model, expected in ((sweep, False), (refit, True)):
        predictions = trident.Recognizer(model).predict(images, 1)
        assert all(best.familiar for [best] in predictions) == expected


def test_refit_replaces_only_itself_and_requires_same_data(
    run_json, run_rejected, gaussian_model, tmp_path
):
    sweep = write_finished_sweep(gaussian_model, tmp_path / "sweep")
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / "model.json").write_text("user content")
    for directory in (tmp_path / "user", sweep / "model", sweep):
        assert "is not a refit of this sweep" in run_rejected("refit", sweep, "--out", directory)
    assert run_json("refit", sweep) == run_json("refit", sweep)
    other_photos = write_photos(tmp_path / "other", per_pair=2)
    write_manifest(sweep, SweepManifest(replace(gaussian_model.config, dataset=str(other_photos))))
    assert "has changed since the sweep" in run_rejected("refit", sweep)
