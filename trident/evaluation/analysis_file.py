"""The stored error analysis of a sweep's best model, so that the report needs no dataset.

All field names are keys of analysis.json. A thumbnail is a base64-encoded JPEG.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from trident.files import read_versioned_json, write_versioned_json
from trident.records import Metrics

FORMAT_VERSION = 2
FILE_NAME = "analysis.json"


@dataclass(frozen=True)
class PairScore:
    pair: str
    seen: bool
    images: int
    right: int  # the number of images classified correctly
    thumbnail: str | None = None  # of one misclassified image
    answer: str | None = None  # the prediction for that image


@dataclass(frozen=True)
class Confusion:
    truth: str  # the target pair
    answer: str  # the predicted pair
    images: int
    of: int  # the number of images of the target pair


@dataclass(frozen=True)
class ImageToText:
    thumbnail: str
    truth: str
    seen: bool
    right: bool  # whether the target is in the top k
    answers: list[str]  # the predictions, best first


@dataclass(frozen=True)
class TextToImage:
    query: str
    thumbnails: list[str]  # best first
    truths: list[str]  # the label of each retrieved image


@dataclass(frozen=True)
class Analysis:
    """One model's results on the test split, at the bias calibrated on validation."""

    seed: int | None  # None for a closed-form model or an ensemble
    images: int
    metrics: Metrics
    seen_curve: list[float]
    unseen_curve: list[float]
    worst_pairs: list[PairScore]
    confusions: list[Confusion]
    image_to_text: list[ImageToText]
    text_to_image: list[TextToImage]  # the best queries, then the worst
    # For "attribute" and "object": the parallel lists "thresholds", "coverages" and "precisions".
    precision_curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)


def write_analysis(directory: Path, analysis: Analysis) -> None:
    write_versioned_json(directory / FILE_NAME, asdict(analysis), FORMAT_VERSION)


def read_analysis(directory: Path) -> Analysis | None:
    if not (directory / FILE_NAME).is_file():
        return None
    # Version 1 lacks only the optional thumbnails.
    content = read_versioned_json(directory / FILE_NAME, FORMAT_VERSION, {1: dict})
    item_classes = {
        "worst_pairs": PairScore,
        "confusions": Confusion,
        "image_to_text": ImageToText,
        "text_to_image": TextToImage,
    }
    for key, item_class in item_classes.items():
        content[key] = [item_class(**item) for item in content[key]]
    return Analysis(**content)
