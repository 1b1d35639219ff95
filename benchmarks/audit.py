"""How many randomly flipped labels `trident data audit` ranks among the top 7% of rows.

    python benchmarks/audit.py DATASET --seeds 100 101 [--words object attribute] [--cleanlab]

For each seed, 5% of the rows get another word, and the result is audited as a table. The method
was designed on the seeds 0 to 2. `--cleanlab` needs that package, and ranks the same out-of-fold
probabilities by each of its scores too.
"""

import math
import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from timing import create_parser, print_result
from update import write_table

from trident.data.load import load_without_generated_split
from trident.maintenance.audit import estimate_split_errors, prepare_audit, rank_labels
from trident.presets.resolve import resolve_config

FLIPPED_FRACTION, TOP_FRACTION = 0.05, 0.07
WORD_TYPES = ("attribute", "object")


def flip_words(labels, position, seed):
    """Return `labels`, by image, with some words at `position` replaced by another."""
    rng, flipped = random.Random(seed), dict(labels)
    words = sorted({label[position] for label in labels.values()})
    for image in rng.sample(sorted(labels), round(FLIPPED_FRACTION * len(labels))):
        label = list(labels[image])
        label[position] = rng.choice([word for word in words if word != label[position]])
        flipped[image] = tuple(label)
    return flipped


def compute_cleanlab_scores(word_ids, estimates):
    """Return each method's quality score for each row: the lower of its two words' scores."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    scores = defaultdict(list)
    for ids, estimate in zip(word_ids.T.numpy(), estimates, strict=True):
        probabilities = estimate.log_probabilities.double().softmax(1).numpy()
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
            scores[method].append(get_label_quality_scores(ids, probabilities, method=method))
        is_issue = find_label_issues(ids, probabilities, n_jobs=1)
        scores["find_label_issues"].append(scores["self_confidence"][-1] + ~is_issue)
    return {method: np.min(columns, 0) for method, columns in scores.items()}


def measure_audit(labels, flipped, flags, uses_cleanlab):
    with TemporaryDirectory() as directory:
        rows = [(image, *label) for image, label in flipped.items()]
        table = write_table(Path(directory, "labels.csv"), rows)
        prepared = prepare_audit(resolve_config(flags | {"dataset": table}, command="train"))
    split = prepared.dataset.merge_splits().train
    estimates = estimate_split_errors(prepared, split)
    ranked = rank_labels(prepared.vocabulary, split, estimates)
    flips = {image for image in labels if labels[image] != flipped[image]}
    top_count = math.floor(TOP_FRACTION * len(labels))
    found = [row for row in ranked[:top_count] if row.image in flips]
    suspects = [row.image in flips for row in ranked if row.is_suspect]
    result = {
        "found": len(found) / len(flips),
        "correct suggestions": fmean(row.suggestion == labels[row.image] for row in found),
        "suspects": len(suspects),
        "flips among suspects": sum(suspects) / max(len(suspects), 1),
    }
    if uses_cleanlab:
        word_ids = prepared.vocabulary.encode_pairs(split.labels)
        for method, scores in compute_cleanlab_scores(word_ids, estimates).items():
            top = scores.argsort()[:top_count]
            result[method] = sum(split.images[index] in flips for index in top) / len(flips)
    return result


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--seeds", type=int, nargs="+", required=True)
    parser.add_argument("--words", nargs="+", choices=WORD_TYPES, default=WORD_TYPES)
    parser.add_argument("--backbone")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--cleanlab", action="store_true")
    args = parser.parse_args()
    flags = {name: value for name in ("backbone", "image_size") if (value := getattr(args, name))}
    split = load_without_generated_split(args.dataset).merge_splits().train
    labels, result = dict(zip(split.images, split.labels, strict=True)), {}
    for word_type in args.words:
        flips = (flip_words(labels, WORD_TYPES.index(word_type), seed) for seed in args.seeds)
        runs = [measure_audit(labels, flipped, flags, args.cleanlab) for flipped in flips]
        result |= {f"{word_type}: {key}": fmean(run[key] for run in runs) for key in runs[0]}
        result[f"{word_type}: found, by seed"] = [round(run["found"], 3) for run in runs]
    print_result(result, args.json)


if __name__ == "__main__":
    main()
