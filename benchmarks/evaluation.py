"""The evaluator at C-GQA's size: the closed world from scores, and the open world from embeddings.

python benchmarks/evaluation.py [--json]

`both_worlds` is what a sweep adds for each tested run: the search for the feasibility threshold on
validation, and then three worlds at top-1 and top-3 on test.
"""

import resource
import time
from collections.abc import Iterator

import torch
from shapes import SHAPES
from timing import create_parser, measure_medians, measure_seconds, print_result
from torch.nn import functional

from trident.data.catalog import BENCHMARKS
from trident.device import disable_malloc_trim
from trident.evaluation.metrics import Candidates, evaluate_scores, get_chunk_size
from trident.evaluation.worlds import compute_feasibility, evaluate_worlds, select_threshold
from trident.families.prototypes import PrototypeConfig
from trident.families.prototypes.model import PrototypeScorer
from trident.features.pair_table import PairTable
from trident.training.scorer import iter_score_chunks

SHAPE, CPU = SHAPES["cgqa"], torch.device("cpu")
TEST_IMAGES = BENCHMARKS["cgqa"].counts["test"][2]


def sample_candidates(count: int, image_count: int) -> Candidates:
    all_pairs = torch.cartesian_prod(
        torch.arange(SHAPE.attribute_count), torch.arange(SHAPE.object_count)
    )
    pairs = all_pairs[torch.randperm(len(all_pairs))[:count].sort().values]
    order = torch.randperm(count)
    targets = order[torch.randint(SHAPE.seen_pair_count + SHAPE.unseen_pair_count, (image_count,))]
    return Candidates(pairs, order.argsort() < SHAPE.seen_pair_count, targets)


def measure_open_world() -> dict[str, float]:
    candidates = sample_candidates(SHAPE.attribute_count * SHAPE.object_count, TEST_IMAGES)
    table = PairTable(
        *(torch.randn(n, SHAPE.hidden_size) for n in (SHAPE.attribute_count, SHAPE.object_count))
    )
    embeddings = functional.normalize(torch.randn(TEST_IMAGES, SHAPE.hidden_size))
    chunks = embeddings.split(get_chunk_size(len(candidates.pairs), CPU))
    scores = (table.compute_cosines(chunk, candidates.pairs) for chunk in chunks)
    return {
        "open_world_seconds": measure_seconds(lambda: evaluate_scores(scores, candidates, 1)),
        "open_world_peak_gb": get_peak_gigabytes(),
    }


def measure_both_worlds() -> dict[str, float]:
    val, test = (
        sample_candidates(SHAPE.attribute_count * SHAPE.object_count, image_count)
        for image_count in (SHAPE.val_image_count, TEST_IMAGES)
    )
    word_counts = SHAPE.attribute_count, SHAPE.object_count
    table = PairTable(*(torch.randn(count, SHAPE.hidden_size) for count in word_counts))
    model = PrototypeScorer(PrototypeConfig(), table)

    def score_images(candidates: Candidates) -> Iterator[torch.Tensor]:
        """Each image is a noisy copy of its pair, so that some thresholds beat others."""
        attribute_ids, object_ids = candidates.pairs[candidates.targets].T
        embeddings = table.attributes[attribute_ids] + table.objects[object_ids]
        embeddings = functional.normalize(embeddings + 10 * torch.randn_like(embeddings))
        return iter_score_chunks(model, embeddings, candidates.pairs)

    start = time.process_time()
    words = (torch.randn(count, SHAPE.word_dim) for count in word_counts)
    feasibility = compute_feasibility(*words, val.pairs[val.seen])
    threshold = select_threshold(score_images(val), val, feasibility, 1)
    search_seconds = time.process_time() - start
    is_closed = test.seen.index_fill(0, test.targets, True)
    evaluate_worlds(score_images(test), test, is_closed, feasibility >= threshold, [1, 3])
    total_seconds = time.process_time() - start
    evaluate_scores(score_images(val), val, 1)
    return {
        "threshold_search_cpu_seconds": search_seconds,
        "one_threshold_cpu_seconds": time.process_time() - start - total_seconds,
        "both_worlds_cpu_seconds": total_seconds,
        "both_worlds_peak_gb": get_peak_gigabytes(),
    }


def get_peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_closed_world() -> dict[str, float]:
    candidates = sample_candidates(
        SHAPE.seen_pair_count + SHAPE.unseen_pair_count, SHAPE.val_image_count
    )
    scores = torch.randn(SHAPE.val_image_count, len(candidates.pairs))
    scores[torch.arange(len(scores)), candidates.targets] += 3
    chunks = scores.split(get_chunk_size(len(candidates.pairs), CPU))
    functions = {
        f"top_{k}_seconds": lambda k=k: evaluate_scores(chunks, candidates, k) for k in (1, 3)
    }
    return measure_medians(functions | {"one_pass_seconds": lambda: scores.amax(1)}, 5)


if __name__ == "__main__":
    as_json = create_parser(__doc__).parse_args().json
    torch.manual_seed(0)
    disable_malloc_trim()  # `trident evaluate` and the trainer do this too.
    print_result(measure_open_world() | measure_both_worlds() | measure_closed_world(), as_json)
