"""Measure the near-duplicate detector's recall, false merges and time on a dataset's images."""

import argparse
import io
import json
import time
from collections.abc import Callable
from random import Random

import numpy as np
from PIL import Image, ImageEnhance

from trident.data.duplicates import cluster_near_duplicates, compute_signature, find_near_duplicates
from trident.data.images import read_image
from trident.data.inspection import read_signatures
from trident.data.load import load_without_generated_split
from trident.data.perceptual_hash import compute_hashes, match_hashes

RANDOM = Random(0)


def crop_randomly(image: Image.Image, max_fraction: float) -> Image.Image:
    left, top, right, bottom = (
        round(side * RANDOM.uniform(0, max_fraction)) for side in image.size * 2
    )
    return image.crop((left, top, image.width - right, image.height - bottom))


def scale_brightness(image: Image.Image, low: float, high: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(RANDOM.uniform(low, high))


def resize_image(
    image: Image.Image, factor: float, resample: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), resample)


def transpose_randomly(image: Image.Image) -> Image.Image:
    return image.transpose(RANDOM.choice(list(Image.Transpose)))


def encode_jpeg(image: Image.Image, quality: int = 90) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG quality 90": lambda image: image,
    "JPEG quality 30": lambda image: Image.open(io.BytesIO(encode_jpeg(image, 30))),
    "half size": lambda image: resize_image(image, 0.5),
    "double size": lambda image: resize_image(image, 2),
    "3/4 size, nearest": lambda image: resize_image(image, 0.75, Image.Resampling.NEAREST),
    "flip or quarter turn": transpose_randomly,
    "crop 3%": lambda image: crop_randomly(image, 0.03),
    "crop 6%": lambda image: crop_randomly(image, 0.06),
    "crop 10%": lambda image: crop_randomly(image, 0.1),
    "darker": lambda image: scale_brightness(image, 0.75, 0.95),
    "brighter": lambda image: scale_brightness(image, 1.05, 1.25),
    "combined": lambda image: resize_image(
        scale_brightness(crop_randomly(transpose_randomly(image), 0.04), 0.85, 1.15), 1.3
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--samples", type=int, default=200, help="images to transform")
    args = parser.parse_args()
    dataset = load_without_generated_split(args.dataset)
    splits = dataset.train, dataset.val, dataset.test
    images = [image for split in splits for image in split.images]
    labels = [pair for split in splits for pair in split.labels]
    signatures = read_signatures(images)

    start = time.process_time()
    cluster_ids = cluster_near_duplicates(signatures, labels)
    result: dict[str, float] = {"images": len(images), "cpu_seconds": time.process_time() - start}
    result["merged"] = len(images) - len(set(cluster_ids))
    result["merged_across_labels"] = sum(labels[a] != labels[b] for a, b in enumerate(cluster_ids))

    hashes, train = compute_hashes(signatures), dataset.train
    train_hashes = hashes[: len(train.images)]
    for name in ("val", "test"):
        if (split := dataset.splits[name]).images:
            is_copy = match_hashes(
                read_signatures(split.images), train_hashes, split.labels, train.labels
            )
            result[f"{name} images that match a training hash"] = int(is_copy.sum())

    sample = RANDOM.sample(range(len(images)), min(args.samples, len(images)))
    originals = [read_image(images[index]) for index in sample]
    for name, transform in TRANSFORMS.items():
        contents = [compute_signature(encode_jpeg(transform(image)), name) for image in originals]
        queries = np.frombuffer(b"".join(contents), np.uint8).reshape(len(sample), -1)
        query_labels = [labels[index] for index in sample]
        result[f"{name}, by hash"] = int(match_hashes(queries, hashes, query_labels, labels).sum())
        matches = find_near_duplicates(queries, signatures, query_labels, labels)
        result[name] = int(((matches >= 0) & (cluster_ids[matches] == cluster_ids[sample])).sum())
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
