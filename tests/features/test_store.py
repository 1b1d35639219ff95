"""The feature cache is never stale, repeats no work, and survives interruption and concurrency."""

import csv
import errno
import fcntl
import io
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from tests.features.helpers import (
    DEFAULT_FEATURES,
    RecordingRunner,
    get_training_data,
    prepare_inputs,
    read_feature,
    run_command,
)
from tests.tiny_models import save_tiny_dinov2
from trident.backbones.spec import CLS, EMBEDDING
from trident.data.load import load_dataset
from trident.errors import RunError
from trident.features import store
from trident.features.jobs import ShardJob

IMAGE_COUNT = 18 + 21 + 21


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(store, "MAX_SHARD_IMAGES", 8)


def read_by_digest(prepared, name):
    return {
        digest: row
        for split_name, split in prepared.dataset.splits.items()
        for digest, row in zip(split.digests, read_feature(prepared, name, split_name), strict=True)
    }


def get_cls_path(prepared, split_name):
    [backbone_name] = prepared.backbones
    split = prepared.get_split_features(prepared.dataset.splits[split_name], backbone_name, [CLS])
    return split.features[CLS].files[0]


@pytest.fixture
def assert_matches_empty_cache(monkeypatch, tmp_path):
    def assert_matches(prepared, request, names=DEFAULT_FEATURES):
        actual = {name: read_by_digest(prepared, name) for name in names}
        monkeypatch.setenv("TRIDENT_HOME", str(tmp_path / "empty-cache"))
        rebuilt = prepare_inputs(request, names)
        # Not exactly equal, because rounding depends on the batch size.
        torch.testing.assert_close(actual, {name: read_by_digest(rebuilt, name) for name in names})

    return assert_matches


@pytest.fixture
def table_rows(photos):
    return [
        (image, *pair, name)
        for name, split in load_dataset(str(photos)).splits.items()
        for image, pair in zip(split.images, split.labels, strict=True)
    ]


def write_table(directory, rows):
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "attribute", "object", "set"), *rows])
    return str(directory / "labels.csv")


def test_training_data_matches_dataset_and_excludes_test_split(make_request):
    prepared = prepare_inputs(make_request(), word_vectors=True, auxiliary_attributes=True)
    data, dataset, vocabulary = get_training_data(prepared), prepared.dataset, prepared.vocabulary
    labels = [(vocabulary.attributes[a], vocabulary.objects[o]) for a, o in data.val.labels]
    assert tuple(labels) == dataset.val.labels
    for pair, indices in zip(dataset.train.pairs, data.auxiliary_word_indices, strict=True):
        assert tuple(vocabulary.words[index] for index in indices) == dataset.auxiliary[pair]
    assert read_feature(prepared, "patches-2", "train").shape == (18, 4, 32)
    assert prepared.sources.image_size == 28
    assert get_cls_path(prepared, "test").parent.name.encode() not in pickle.dumps(data)


def test_interrupted_extraction_resumes(make_request, assert_matches_empty_cache, cache_directory):
    first, second = RecordingRunner(interrupt_after_shards=4), RecordingRunner()
    with pytest.raises(KeyboardInterrupt):
        prepare_inputs(make_request(), DEFAULT_FEATURES, first)
    prepared = prepare_inputs(make_request(), DEFAULT_FEATURES, second)
    assert first.image_count > 0
    assert first.image_count + second.image_count == IMAGE_COUNT
    assert not [*cache_directory.rglob("*.partial"), *cache_directory.rglob("*.done")]
    assert_matches_empty_cache(prepared, make_request())


@pytest.fixture
def flock_unsupported(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)


@pytest.mark.parametrize("has_flock", [True, False])
def test_concurrent_builders_extract_once(
    has_flock, make_request, assert_matches_empty_cache, request
):
    if not has_flock:
        request.getfixturevalue("flock_unsupported")
    runner = RecordingRunner()
    prepare_inputs(make_request(image_size=14))  # transformers' lazy imports are not thread-safe
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(prepare_inputs, make_request(), DEFAULT_FEATURES, runner) for _ in range(2)
        ]
        results = [future.result() for future in futures]
    assert runner.image_count == IMAGE_COUNT
    assert_matches_empty_cache(results[1], make_request())


def test_prepare_works_without_flock(flock_unsupported, models, photos, siglip, cache_directory):
    assert run_command("prepare", dataset=photos, **models | {"backbone": siglip}) == 0
    assert not list(cache_directory.rglob("*.lock"))


@pytest.mark.parametrize("is_deleted", [False, True], ids=["overwritten", "deleted"])
def test_image_modified_during_extraction_is_not_cached(
    is_deleted, make_request, models, photos, assert_matches_empty_cache, tmp_path, capsys
):
    dataset = shutil.copytree(photos, tmp_path / "photos")
    path, run_shard = dataset / "images/train-000.png", ShardJob.run
    content, options = path.read_bytes(), {"backbone": models["backbone"], "family": "gaussian"}

    def run_with_modified_image(job):
        path.unlink()
        if not is_deleted:
            Image.new("RGB", (32, 24), "pink").save(path)
        try:
            return run_shard(job)
        finally:
            path.write_bytes(content)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardJob, "run", run_with_modified_image)
        assert run_command("prepare", dataset=dataset, **options) != 0
    assert str(path) in capsys.readouterr().err

    assert run_command("prepare", dataset=dataset, **options) == 0
    request = make_request(dataset=str(dataset))
    prepared = prepare_inputs(request, [EMBEDDING], runner := RecordingRunner())
    assert not runner.jobs
    assert_matches_empty_cache(prepared, request, [EMBEDDING])


@pytest.mark.parametrize("has_index", [True, False], ids=["release 0.2", "release 0.1"])
def test_only_images_with_new_decoder_version_are_extracted_again(
    has_index, make_request, photos, assert_matches_empty_cache, cache_directory, tmp_path
):
    dataset = shutil.copytree(photos, tmp_path / "photos")
    samples = np.random.default_rng(0).integers(0, 2**12, (24, 32), np.uint16)
    Image.fromarray(samples).save(path := dataset / "images/train-000.png")
    request = make_request(dataset=str(dataset))

    def decode_like_version_1(content, name, min_side):
        image = Image.open(io.BytesIO(content))
        return (Image.fromarray(samples >> 8) if name == path else image).convert("RGB")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "read_decoder_versions", lambda images: [1] * len(images))
        patch.setattr("trident.data.images.decode_image", decode_like_version_1)
        prepare_inputs(request)
    if not has_index:
        shutil.rmtree(cache_directory / "stores")

    runner = RecordingRunner()
    for _ in range(2):
        prepared = prepare_inputs(request, DEFAULT_FEATURES, runner)
    assert [job.images for job in runner.jobs] == [(path,)]
    assert_matches_empty_cache(prepared, request)


def test_new_depths_are_extracted_in_one_pass(make_request):
    prepare_inputs(make_request())
    runner = RecordingRunner()
    prepare_inputs(make_request(), [*DEFAULT_FEATURES, "patches-0", "patches-1"], runner)
    assert {job.feature_names for job in runner.jobs} == {("patches-0", "patches-1")}
    assert runner.image_count == IMAGE_COUNT


def test_smaller_grid_is_pooled_from_cache(make_request, assert_matches_empty_cache):
    request, names = make_request(image_size=56), ["patches-2-grid-1", "patches-2-grid-2"]
    patches = read_feature(prepare_inputs(request), "patches-2").float()
    prepared = prepare_inputs(request, names, runner := RecordingRunner())
    assert not runner.jobs
    quadrants = patches.view(-1, 2, 2, 2, 2, 32).mean((2, 4)).flatten(1, 2)
    for name, expected in zip(names, [patches.mean(1, keepdim=True), quadrants], strict=True):
        torch.testing.assert_close(read_feature(prepared, name), expected.bfloat16())
    assert_matches_empty_cache(prepared, request, names)


def test_reordered_table_reuses_features(make_request, table_rows, tmp_path):
    original = prepare_inputs(make_request(dataset=write_table(tmp_path, table_rows)))
    request = make_request(dataset=write_table(tmp_path, table_rows[::-1]))
    reordered = prepare_inputs(request, DEFAULT_FEATURES, runner := RecordingRunner())
    assert not runner.jobs
    assert reordered.provenance == original.provenance
    assert torch.equal(*(get_training_data(p).train.labels for p in (original, reordered)))
    for split_name in original.dataset.splits:
        assert torch.equal(*(read_feature(p, CLS, split_name) for p in (original, reordered)))


@pytest.mark.parametrize("extra_names", [[], [EMBEDDING]], ids=["same features", "extra feature"])
def test_added_image_repeats_no_extraction(
    extra_names, make_request, table_rows, assert_matches_empty_cache, tmp_path
):
    names, runner = [*DEFAULT_FEATURES, *extra_names], RecordingRunner()
    request = make_request(dataset=write_table(tmp_path, table_rows[1:]))
    prepare_inputs(request, DEFAULT_FEATURES, runner)
    write_table(tmp_path, table_rows)
    earlier_image_count, prepared = runner.image_count, prepare_inputs(request, names, runner)
    assert runner.image_count - earlier_image_count == (IMAGE_COUNT if extra_names else 1)
    row_count = sum(len(job.images) * len(job.feature_names) for job in runner.shard_jobs)
    assert row_count == IMAGE_COUNT * len(names)
    assert_matches_empty_cache(prepared, request, names)


def test_alternative_split_reuses_features(make_request):
    prepared = prepare_inputs(make_request(), auxiliary_attributes=True)
    alternative = prepared.select_split(1)
    data = get_training_data(alternative)
    assert alternative.dataset.train.pairs != prepared.dataset.train.pairs
    assert len(data.train.features[CLS].files) > 1
    assert len(data.auxiliary_word_indices) == len(alternative.dataset.train.pairs)
    expected = read_by_digest(prepared, CLS)
    assert all(torch.equal(row, expected[d]) for d, row in read_by_digest(alternative, CLS).items())


def test_deleted_feature_file_raises_run_error(make_request):
    prepared = prepare_inputs(make_request())
    get_cls_path(prepared, "test").unlink()
    with pytest.raises(RunError, match="again"):
        get_training_data(prepared.select_split(1))


def test_prepare_builds_only_required_inputs(photos, siglip, cache_directory):
    assert run_command("prepare", dataset=photos, backbone=siglip, family="prototypes") == 0
    baseline_names = {f"patches-{index}-grid-1" for index in range(3)}
    names = {path.stem for path in cache_directory.glob("tokens/*/*.npy")}
    assert names == {EMBEDDING, *baseline_names}
    assert (cache_directory / "prompts").exists() and not (cache_directory / "words").exists()


def test_keys_depend_on_content_not_path(make_request, models, photos, tmp_path):
    original, runner = prepare_inputs(make_request(), word_vectors=True), RecordingRunner()
    sources = models | {"dataset": photos}
    copies = {name: str(shutil.copytree(path, tmp_path / name)) for name, path in sources.items()}
    moved = prepare_inputs(make_request(**copies), DEFAULT_FEATURES, runner, word_vectors=True)
    assert moved.provenance == original.provenance
    assert not runner.jobs

    Image.new("RGB", (9, 9), "pink").save(tmp_path / "dataset/images/train-000.png")
    edited = prepare_inputs(make_request(**copies), DEFAULT_FEATURES, runner)
    assert runner.image_count == 1
    assert edited.provenance["data"] != original.provenance["data"]

    save_tiny_dinov2(tmp_path / "backbone", seed=1)
    for options in (copies, {"image_size": 42}, {"resize": "pad"}):
        changed = prepare_inputs(make_request(**options))
        assert not torch.equal(read_feature(changed, CLS), read_feature(original, CLS))


@pytest.mark.slow
def test_truncated_files_are_rebuilt(make_request, siglip, cache_directory):
    def prepare_and_read():
        request = make_request(backbone=siglip)
        return read_feature(prepare_inputs(request, word_vectors=True, prompt_embeddings=True), CLS)

    expected = prepare_and_read()
    patterns = ("tokens/*/*.npy", "words/*.npy", "prompts/*tensors", "stores/*/*", "backbones/*")
    paths = [next(cache_directory.glob(pattern)) for pattern in patterns]
    contents = {path: path.read_bytes() for path in paths}
    for fraction in (0, 0.9):
        for path, content in contents.items():
            path.write_bytes(content[: int(fraction * len(content))])
        assert torch.equal(prepare_and_read(), expected)
        assert {path: path.read_bytes() for path in paths} == contents


def test_restored_files_are_not_rebuilt(
    make_request, siglip, monkeypatch, cache_directory, tmp_path
):
    request, runner = make_request(backbone=siglip), RecordingRunner()
    requirements = {"word_vectors": True, "prompt_embeddings": True}
    expected = read_feature(prepare_inputs(request, **requirements), CLS)
    monkeypatch.setenv("TRIDENT_HOME", str(new_cache := tmp_path / "new-cache"))

    def restore_file(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cache_directory / path.relative_to(new_cache), path)

    prepared = prepare_inputs(request, DEFAULT_FEATURES, runner, restore_file, **requirements)
    assert not runner.jobs
    assert torch.equal(read_feature(prepared, CLS), expected)


def test_warm_cache_does_not_import_transformers(models, photos, siglip):
    assert run_command("prepare", dataset=photos, **models | {"backbone": siglip}) == 0
    script = (
        "import sys; from trident.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'transformers', 'openai'} & set(sys.modules)"
    )
    flags = ["--dataset", photos, "--backbone", siglip, "--word-model", models["word_model"]]
    subprocess.run([sys.executable, "-c", script, "prepare", *flags], check=True)
