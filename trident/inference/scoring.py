"""Scoring an exported model on a labelled dataset, for `trident evaluate` and `trident compare`."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from torch import Tensor

from trident.config.run import RunConfig
from trident.data.build import DatasetWithGeneratedSplit, read_dataset
from trident.data.catalog import get_dataset_title
from trident.data.dataset import Dataset, Pair, Split
from trident.data.diagnostics import format_examples
from trident.data.duplicates import Mask, find_near_duplicates
from trident.data.inspection import read_signatures
from trident.data.labels import create_word_translator
from trident.data.load import get_download_bytes, load_without_generated_split, locate_dataset
from trident.data.perceptual_hash import count_unusable_hashes, match_hashes
from trident.data.splits.storage import UPDATE_SPLIT_FILE_NAME, read_split_file
from trident.errors import InputError
from trident.evaluation.metrics import Candidates
from trident.evaluation.outcomes import Outcomes, build_outcomes, read_outcomes, shorten_digest
from trident.evaluation.score_file import (
    check_score_file_replaceable,
    read_score_file_outcomes,
    write_score_file,
)
from trident.features.pipeline import resolve_dataset_spec
from trident.features.prepared import load_stored_dataset, matches_fingerprint
from trident.inference.calibration import build_label_candidates, predict_pairs
from trident.inference.loading import LoadedModel
from trident.inference.metadata import (
    ModelMetadata,
    check_writable,
    read_metadata,
    resolve_model_directory,
)
from trident.records import Metrics, get_outcomes_path, read_sweep
from trident.training.scorer import evaluate_model, iter_score_chunks

# Of the training images. An unrelated generated split has about half of them outside train.
_MAX_MOVED_FRACTION = 0.25


@dataclass(frozen=True)
class EvaluationReport:
    split_name: str | None  # None if the dataset has no split, so that every image was scored
    settings: RunConfig
    image_count: int
    curve_metrics: Metrics  # empty unless there are images of both seen and unseen pairs
    prediction_metrics: Metrics  # the accuracies of `predict`

    @property
    def metrics(self) -> Metrics:
        return self.curve_metrics | self.prediction_metrics | {"images": self.image_count}


def evaluate_on_dataset(
    model: LoadedModel,
    dataset_spec: str | None = None,
    split_name: str = "test",
    *,
    top_k: int | None = None,
    open_world: bool | None = None,
    scores_path: Path | None = None,
    columns: str | None = None,
) -> EvaluationReport:
    """Evaluate `model` on `dataset_spec`, which defaults to its training dataset.

    If `open_world` is None, the curve uses the model's setting and `predict` uses its default.
    """
    metadata = model.metadata
    settings = override_settings(metadata.settings, top_k=top_k, open_world=open_world)
    if scores_path:
        check_writable(scores_path.parent, "--save-scores")
        check_score_file_replaceable(scores_path)
    split, selected_name = load_evaluation_split(model, dataset_spec, split_name, columns)
    embeddings = model.embed_split(split)
    candidates = _build_split_candidates(metadata, split, settings.open_world)
    if scores_path:
        chunks = iter_score_chunks(model.ensemble, embeddings, candidates.pairs)
        digests = [*map(shorten_digest, split.digests)]
        names = {"attributes": metadata.attributes, "objects": metadata.objects}
        write_score_file(scores_path, chunks, candidates, {**names, "images": digests})

    curve_metrics = {}
    if _has_curve(metadata, split):
        curve_metrics = evaluate_model(
            model.ensemble, embeddings, candidates, settings.top_k
        ).metrics
    is_seen = candidates.seen[candidates.targets]
    accuracies = _measure_predictions(model, split, embeddings, is_seen, open_world, settings.top_k)
    # The published protocol has its own attribute and object accuracies, at bias 0.
    accuracies = {name: value for name, value in accuracies.items() if name not in curve_metrics}
    return EvaluationReport(selected_name, settings, len(split.images), curve_metrics, accuracies)


def override_settings(settings: RunConfig, **overrides: object) -> RunConfig:
    """Return `settings` with the `overrides` that are not None."""
    return settings.replace(**{k: value for k, value in overrides.items() if value is not None})


def _measure_predictions(
    model: LoadedModel,
    split: Split,
    embeddings: Tensor,
    is_seen: Tensor,
    open_world: bool | None,
    top_k: int,
) -> Metrics:
    labels = model.metadata.vocabulary.encode_pairs(split.labels)
    rankings = predict_pairs(
        model.ensemble, model.metadata, embeddings, open_world, top_k, with_words=False
    )
    correct = rankings.match_labels(labels).any(1)
    attribute_correct, object_correct = (rankings.pairs == labels[:, None]).any(1).T
    results = {
        "accuracy": correct,
        "seen_accuracy": correct[is_seen],
        "unseen_accuracy": correct[~is_seen],
        "attr_accuracy": attribute_correct,
        "obj_accuracy": object_correct,
    }
    return {name: flags.double().mean().item() for name, flags in results.items() if len(flags)}


def _has_curve(metadata: ModelMetadata, split: Split) -> bool:
    seen_pairs, labels = set(metadata.seen_pairs), set(split.labels)
    return bool(labels & seen_pairs and labels - seen_pairs)


def _build_split_candidates(metadata: ModelMetadata, split: Split, open_world: bool) -> Candidates:
    pairs = split.pairs if _has_curve(metadata, split) else split.pairs + metadata.unseen_pairs
    return build_label_candidates(
        metadata.vocabulary, metadata.seen_pairs, pairs, open_world, split.labels
    )


def load_evaluation_split(
    model: LoadedModel, dataset_spec: str | None, split_name: str, columns: str | None
) -> tuple[Split, str | None]:
    """Return the images to score, labelled in the model's spelling, and the name of their split.

    The name is None if every image is scored. Raises InputError if the model trained on any.
    """
    metadata = model.metadata
    if split_name not in ("val", "test"):
        raise InputError(f"split must be 'val' or 'test', not {split_name!r}.")
    training_path = Path(metadata.dataset)
    if not dataset_spec and training_path.is_absolute() and not training_path.exists():
        raise InputError(f"The model's dataset is no longer at {training_path}. Pass --dataset.")
    dataset_spec = dataset_spec or metadata.dataset
    if not columns and resolve_dataset_spec(dataset_spec) == metadata.dataset:
        columns = metadata.columns
    dataset = _load_with_applicable_split(model, dataset_spec, columns, split_name)
    splits = {name: split for name, split in dataset.splits.items() if split.images}
    if len(splits) == 1:
        selected_name, [split] = None, splits.values()
    elif split_name in splits:
        selected_name, split = split_name, splits[split_name]
    else:
        raise InputError(f"{dataset.name} has no {split_name} images, only {' and '.join(splits)}.")
    split = _translate_labels(split, metadata, dataset.name)
    if not matches_fingerprint(metadata.provenance["data"], dataset):
        _reject_training_images(model, split, selected_name)
        print(
            f"note: {dataset.name} differs from the data that the model was trained on. "
            "A pair counts as seen if the model saw it.",
            file=sys.stderr,
        )
    return split, selected_name


def _load_with_applicable_split(
    model: LoadedModel, spec: str, columns: str | None, split_name: str
) -> Dataset:
    """Load a dataset with the user's split, or the generated split that the model trained on.

    Training images that relabelling has moved into the generated `split_name` are left out.
    """
    metadata, dataset = model.metadata, load_without_generated_split(spec, columns)
    if metadata.refit or all(split.images for split in dataset.splits.values()):
        return dataset
    training_digests = set(metadata.training_images.split())

    def count_training_images(*splits: Split) -> int:
        digests = {shorten_digest(digest) for split in splits for digest in split.digests}
        return len(digests & training_digests)

    # A majority suffices, because images may have been edited or removed since training.
    if 2 * count_training_images(*dataset.splits.values()) <= len(training_digests):
        return dataset
    update_split = read_split_file(model.directory.resolve().parent / UPDATE_SPLIT_FILE_NAME)
    generated = load_stored_dataset(spec, columns, metadata.provenance["data"], update_split)
    is_saved = update_split or (
        isinstance(generated, DatasetWithGeneratedSplit) and generated.split_file.path.exists()
    )
    max_moved_count = _MAX_MOVED_FRACTION * len(training_digests) if is_saved else 0
    if count_training_images(generated.val, generated.test) > max_moved_count:
        return dataset
    split = _drop_training_images(generated.splits[split_name], training_digests)
    return replace(generated, val=split) if split_name == "val" else replace(generated, test=split)


def _drop_training_images(split: Split, training_digests: set[str]) -> Split:
    """Return `split` without the images in `training_digests`, and print a note that names them."""
    is_new = [shorten_digest(digest) not in training_digests for digest in split.digests]
    if moved := [str(image) for image, new in zip(split.images, is_new, strict=True) if not new]:
        print(
            "note: Images left out, because they were in train when the model was trained: "
            f"{len(moved):,} ({format_examples(moved)}).",
            file=sys.stderr,
        )
    return split.select_rows(is_new)


def _translate_labels(split: Split, metadata: ModelMetadata, dataset_name: str) -> Split:
    """Return `split` with labels in the model's spelling. Raises InputError for unknown labels."""
    translators = [*map(create_word_translator, (metadata.attributes, metadata.objects))]
    unknown_words = set()

    def translate_word(word: str, position: int) -> str:
        if not (translation := translators[position](word)):
            unknown_words.add(word)
        return translation or word

    translations = {
        pair: (translate_word(pair[0], 0), translate_word(pair[1], 1))
        for pair in {*split.pairs, *split.labels}
    }
    if unknown_words:
        raise InputError(
            f"{dataset_name} has {len(unknown_words)} labels that the model was not trained on, "
            f"such as {', '.join(map(repr, sorted(unknown_words)[:10]))}. Remove those images, "
            "or retrain with `trident update`."
        )
    labels = tuple(translations[label] for label in split.labels)
    return replace(split, labels=labels, pairs=tuple(sorted({*translations.values()})))


def _reject_training_images(model: LoadedModel, split: Split, split_name: str | None) -> None:
    """Raise InputError if `split` has a training image or a near-duplicate of one."""
    training_digests = set(model.metadata.training_images.split())
    is_leaked = np.array([shorten_digest(digest) in training_digests for digest in split.digests])
    is_leaked |= match_training_images(model, split)
    if leaked := [str(split.images[index]) for index in np.flatnonzero(is_leaked)]:
        print("Training images and their near-duplicates:", *leaked, sep="\n", file=sys.stderr)
        fix = "Remove them, or use the split that the model was trained with."
        if model.metadata.refit:
            fix = "A refit trains on every image. Pass new images, or evaluate its sweep's model."
        images = f"{split_name} images" if split_name else "images"
        raise InputError(
            f"The model was trained on {len(leaked):,} of these {images}, or on near-duplicates "
            f"of them ({format_examples(leaked)}). {fix}"
        )


def match_training_images(model: LoadedModel, split: Split) -> Mask:
    """Return whether each image in `split` is a near-duplicate of a training image.

    The full detector needs the training images. For those that are gone, the model has hashes.
    """
    metadata, signatures = model.metadata, read_signatures(split.images)
    images, labels, missing_count = _locate_training_images(metadata)
    matches = np.zeros(len(signatures), bool)
    if images:
        matches |= (
            find_near_duplicates(signatures, read_signatures(images), split.labels, labels) >= 0
        )
    if not missing_count:
        return matches
    limitation = "Near-duplicates of them are not detected, as this model has no image hashes."
    if metadata.image_hashes:
        arrays = load_file(model.directory / metadata.image_hashes.file)
        labels = [(metadata.attributes[a], metadata.objects[o]) for a, o in arrays["labels"]]
        matches |= match_hashes(signatures, arrays["hashes"], split.labels, labels)
        limitation = (
            "Identical files are detected. Most re-saved copies with the same label are detected "
            "by their hashes, but crops and relabelled copies are not."
        )
        if unusable_count := count_unusable_hashes(arrays["hashes"], labels):
            limitation += (
                f" At least {unusable_count:,} of the {len(labels):,} hashes are blank or resemble "
                "another label's, as with a fixed camera, so re-saved copies of those images are "
                "not detected either."
            )
    print(
        f"note: {missing_count:,} training images are not in {metadata.dataset}. {limitation}",
        file=sys.stderr,
    )
    return matches


def _locate_training_images(metadata: ModelMetadata) -> tuple[list[Path], list[Pair], int]:
    """Return the paths and labels of the training images that remain, and the number missing."""
    training_digests = set(metadata.training_images.split())
    images, labels, missing_digests = [], [], set(training_digests)
    with suppress(InputError):
        if not get_download_bytes(metadata.dataset):
            # Not `load_dataset`, whose warnings would seem to be about the evaluated dataset.
            source, name = locate_dataset(metadata.dataset), get_dataset_title(metadata.dataset)
            dataset = read_dataset(source, name, metadata.columns, training=False)
            for split in dataset.splits.values():
                for image, digest, label in zip(
                    split.images, map(shorten_digest, split.digests), split.labels, strict=True
                ):
                    if digest in training_digests:
                        images.append(image)
                        labels.append(label)
                        missing_digests.discard(digest)
    return images, labels, len(missing_digests)


def read_scoring_settings(path: Path) -> RunConfig | None:
    """Return the scoring settings of the sweep or model at `path`, or None for a score file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass a sweep, a model or a score file.")
    if path.is_file():
        return None
    if not _is_sweep(path):
        return read_metadata(resolve_model_directory(path), verify_files=False).settings
    if not (sweep := read_sweep(path)).winner:
        raise InputError(f"{path} has no winner. Pass a finished sweep.")
    objective = "hm" if sweep.metric == "best_hm" else "auc"
    return RunConfig(top_k=sweep.top_k, open_world=sweep.open_world, objective=objective)


def load_test_outcomes(
    path: Path, settings: RunConfig, dataset_spec: str | None, columns: str | None
) -> list[Outcomes]:
    """Return the test outcomes of the sweep, model or score file at `path`, one per seed."""
    if path.is_file():
        return [read_score_file_outcomes(path, settings.top_k, settings.open_world)]
    if _is_sweep(path):
        if not dataset_spec and (outcomes := _read_sweep_outcomes(path, settings)):
            return outcomes
        print(f"note: {path} has no stored outcomes for this; scoring its model.", file=sys.stderr)
    model = LoadedModel(resolve_model_directory(path))
    split, _ = load_evaluation_split(model, dataset_spec, "test", columns)
    candidates = _build_split_candidates(model.metadata, split, settings.open_world)
    evaluation = evaluate_model(
        model.ensemble, model.embed_split(split), candidates, settings.top_k
    )
    return [build_outcomes(evaluation, split.digests, split.labels)]


def _is_sweep(directory: Path) -> bool:
    return (directory / "sweep.json").is_file()


def _read_sweep_outcomes(directory: Path, settings: RunConfig) -> list[Outcomes]:
    sweep = read_sweep(directory)
    if (sweep.top_k, sweep.open_world) != (settings.top_k, settings.open_world):
        return []
    paths = (
        get_outcomes_path(directory, run, "test") for run in sweep.confirmation[sweep.winner or ""]
    )
    return [read_outcomes(path) for path in paths if path.is_file()]
