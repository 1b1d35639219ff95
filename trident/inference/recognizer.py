"""The public API of an exported model."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trident.data.catalog import expand_user_path
from trident.families.registry import FamilySpecs, load_families
from trident.inference.calibration import predict_pairs
from trident.inference.loading import AnyImage, LoadedModel, list_images
from trident.inference.metadata import resolve_model_directory
from trident.inference.prediction import DEFAULT_TOP_K, Prediction, check_top_k
from trident.inference.retrieval import Match, Retriever
from trident.inference.scoring import evaluate_on_dataset
from trident.inference.tagger import Tag, Tagger
from trident.records import Metrics

__all__ = ["Match", "Prediction", "Recognizer", "Tag"]


class Recognizer:
    def __init__(
        self,
        folder: str | Path,
        backbone: str | Path | Sequence[str | Path] | None = None,
        family: FamilySpecs = (),
    ) -> None:
        """Load the model in `folder`: a model's, a sweep's or a training run's directory.

        `backbone` is the new directory of each local backbone that has moved. `family` is the file
        or class of each plugin that the model uses; no other code is executed.
        """
        load_families(family)
        backbone_directories = [backbone] if isinstance(backbone, str | Path) else backbone or ()
        self._model = LoadedModel(resolve_model_directory(folder), backbone_directories)
        self._retriever = Retriever(self._model)
        self.card = self._model.metadata

    def predict(
        self,
        images: AnyImage | Iterable[AnyImage],
        top_k: int = DEFAULT_TOP_K,
        open_world: bool | None = None,
    ) -> list[list[Prediction]]:
        """Return the `top_k` best pairs of each image.

        By default all pairs are ranked, with a penalty on those that the training dataset does not
        list. `open_world=False` ranks only listed pairs, and `True` ranks all with no penalty.
        """
        check_top_k(top_k)
        if not (inputs := list_images(images)):
            return []
        metadata = self.card
        embeddings, in_distribution, _ = self._model.embed_images(inputs)
        rankings = predict_pairs(
            self._model.ensemble, metadata, embeddings, open_world, top_k, with_words=False
        )

        def build_prediction(image: int, rank: int) -> Prediction:
            attribute_id, object_id = rankings.pairs[image, rank].tolist()
            probabilities = rankings.probabilities
            return Prediction(
                attribute=metadata.attributes[attribute_id],
                object=metadata.objects[object_id],
                score=rankings.scores[image, rank].item(),
                seen=bool(rankings.seen[image, rank]),
                probability=None if probabilities is None else probabilities[image, rank].item(),
                familiar=bool(in_distribution[image]) if metadata.familiarity else None,
            )

        ranks = range(rankings.scores.shape[1])
        return [[build_prediction(image, rank) for rank in ranks] for image in range(len(inputs))]

    def tag(
        self,
        images: AnyImage | Iterable[AnyImage],
        precision: float | None = None,
        open_world: bool | None = None,
    ) -> list[Tag]:
        """Return the words of each image's best pair, with a probability for each word.

        With `precision`, a word is None unless it reaches a threshold that validation supports.
        """
        tagger = Tagger(self._model, precision, open_world)
        inputs = list_images(images)
        return tagger.build_tags(self._model.embed_images(inputs)) if inputs else []

    def write_tags(
        self,
        paths: str | Path | Iterable[str | Path],
        csv: str | Path,
        precision: float | None = None,
        open_world: bool | None = None,
    ) -> dict[str, Any]:
        """Stream the tags of files and directories to `csv`, and return the command's JSON."""
        names = [paths] if isinstance(paths, str | Path) else paths
        return Tagger(self._model, precision, open_world).write_csv(
            [expand_user_path(str(name)) for name in names], expand_user_path(str(csv))
        )

    def retrieve(self, phrase: str, folder: str | Path, top_k: int | None = None) -> list[Match]:
        """Return the images under `folder` that best match `phrase`. Corrupt files are skipped."""
        if top_k is not None:
            check_top_k(top_k)
        return self._retriever.rank_images(phrase, expand_user_path(str(folder)))[:top_k]

    def evaluate(
        self,
        dataset: str | Path | None = None,
        split: str = "test",
        *,
        top_k: int | None = None,
        open_world: bool | None = None,
        save_scores: str | Path | None = None,
        columns: str | None = None,
    ) -> Metrics:
        """Return the metrics of `trident evaluate`, whose flags these parameters mirror."""
        return evaluate_on_dataset(
            self._model,
            str(dataset) if dataset else None,
            split,
            top_k=top_k,
            open_world=open_world,
            scores_path=expand_user_path(str(save_scores)) if save_scores else None,
            columns=columns,
        ).metrics
