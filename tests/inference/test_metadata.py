"""Reading models of every format version, and rejecting corrupt ones."""

import json
import shutil

import pytest
from PIL import Image

import trident
from tests.features.photos import UNLISTED
from tests.inference.conftest import write_table
from trident.errors import InputError


def copy_as_format_2(source, directory, **changes):
    """Copy the model in `source`, with the keys and file names of release 0.2."""
    shutil.copytree(source, directory)
    content = json.loads((directory / "model.json").read_text()) | {"format": 2} | changes
    members = content["members"]
    for number, member in enumerate(members, 1):
        name = f"scorer-{number}" if len(members) > 1 else "scorer"
        (directory / member.pop("file")).rename(directory / f"{name}.safetensors")
    (directory / content["familiarity"].pop("file")).rename(directory / "anchors.safetensors")
    (directory / content.pop("image_hashes")["file"]).unlink()
    del content["default_world"], content["plugins"]
    for world in ("closed_world", "open_world"):
        content[world] = {key: content[world][key] for key in ("bias", "temperature")}
    (directory / "model.json").write_text(json.dumps(content))
    return directory


def test_format_2_predicts_as_before_and_ranks_all_pairs_by_default(any_model, tmp_path):
    images = any_model.prepared.dataset.test.images[:2]
    old = trident.Recognizer(copy_as_format_2(any_model.directory, tmp_path / "old"))
    new = trident.Recognizer(any_model.directory)
    for open_world in (False, True):
        assert old.predict(images, 9, open_world) == new.predict(images, 9, open_world)
    assert UNLISTED in [(pair.attribute, pair.object) for pair in old.predict(images, 9)[0]]


def test_format_2_finds_near_duplicates_through_its_dataset(
    run_json, run_rejected, gaussian_model, tmp_path
):
    train = gaussian_model.prepared.dataset.train
    Image.open(train.images[0]).save(tmp_path / "copy.bmp")
    table = write_table(tmp_path / "new.csv", [(tmp_path / "copy.bmp", train.labels[0])])
    model = copy_as_format_2(gaussian_model.directory, tmp_path / "old")
    assert "near-duplicates" in run_rejected("evaluate", model, "--dataset", table)
    model = copy_as_format_2(gaussian_model.directory, tmp_path / "orphan", dataset="/deleted")
    assert run_json("evaluate", model, "--dataset", table)["images"] == 1
    assert "are not detected" in run_json.stderr


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("model.json", '{"format": 4}', "has format 4"),
        *(("model.json", f'{{"format": {version}}}', "corrupt") for version in (1, 2, 3)),
        *((f"{name}-*", "truncated", "checksum") for name in ("scorer", "references", "hashes")),
    ],
)
def test_rejects_corrupt_model(pattern, content, message, gaussian_model, tmp_path):
    [path] = shutil.copytree(gaussian_model.directory, tmp_path / "model").glob(pattern)
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        trident.Recognizer(tmp_path / "model")
