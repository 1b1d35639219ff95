"""Alternative splits, which repeat a comparison with other held-out pairs.

Hyperparameters were chosen on the original training and validation images, so only original test
images are ever tested. Some seen pairs lose their training and validation images and become the
unseen test pairs. The original unseen test pairs become seen.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from random import Random

from trident.data.dataset import Dataset, Pair, Split
from trident.data.splits.generation import get_words
from trident.errors import InputError

type _Sample = tuple[Split, int]  # a split, and an image's index in it


def build_alternative_split(dataset: Dataset, number: int) -> Dataset:
    """Return alternative split `number` of `dataset`. It does not depend on the row order."""
    if number < 1:
        raise ValueError(f"number must be at least 1, not {number}.")
    train, val, test = dataset.train, dataset.val, dataset.test
    moved_groups = _choose_groups_to_train(dataset)
    moved = [(test, index) for index, group in enumerate(test.groups) if group in moved_groups]
    tested = [(test, index) for index, group in enumerate(test.groups) if group not in moved_groups]
    new_seen_pairs = _get_pairs(moved)
    unseen_pairs = _choose_unseen_pairs(dataset, new_seen_pairs, _get_pairs(tested), number)

    def select_remaining(split: Split) -> list[_Sample]:
        return [(split, i) for i, pair in enumerate(split.labels) if pair not in unseen_pairs]

    seen_pairs = set(train.pairs) - unseen_pairs | new_seen_pairs
    return replace(
        dataset,
        train=_build_split(select_remaining(train) + moved, seen_pairs),
        val=_build_split(select_remaining(val), set(val.pairs) - unseen_pairs),
        test=_build_split(tested, set(test.pairs) | unseen_pairs),
        auxiliary={
            pair: words for pair, words in dataset.auxiliary.items() if pair not in unseen_pairs
        },
        benchmark=None,
    )


def _choose_groups_to_train(dataset: Dataset) -> set[str]:
    """Choose the same fraction of each unseen test pair's groups as the seen pairs train on."""
    train, val, test = dataset.train, dataset.val, dataset.test
    seen_pairs = set(train.pairs)
    unchanged_pairs = seen_pairs | set(val.pairs)
    rows = list(zip(test.groups, test.labels, strict=True))
    pinned_groups = {*train.groups, *val.groups}
    pinned_groups |= {group for group, pair in rows if pair in unchanged_pairs}
    groups_by_pair: dict[Pair, list[str]] = defaultdict(list)
    for group, pair in dict(sorted(rows)).items():  # A group of several pairs counts for one.
        if group not in pinned_groups:
            groups_by_pair[pair].append(group)

    seen_test_count = sum(pair in seen_pairs for pair in test.labels)
    fraction = len(train.labels) / (len(train.labels) + seen_test_count)
    chosen: set[str] = set()
    for groups in groups_by_pair.values():  # They are sorted by digest, which is pseudorandom.
        chosen.update(groups[: max(1, min(round(fraction * len(groups)), len(groups) - 1))])
    return chosen


def _choose_unseen_pairs(
    dataset: Dataset, new_seen_pairs: set[Pair], test_pairs: set[Pair], number: int
) -> set[Pair]:
    """Choose pairs for split `number`, preferring those that lower numbers chose least often."""
    train_pairs = set(dataset.train.labels)
    seen_pairs = train_pairs | new_seen_pairs
    candidates = sorted(train_pairs & test_pairs - _find_multi_label_pairs(dataset))
    count = len(set(dataset.test.labels) - set(dataset.train.pairs))
    # Each word must keep a seen pair, and so must the validation and test splits.
    dependants: dict[Pair, list[object]] = {pair: [*get_words([pair])] for pair in seen_pairs}
    for name, pairs in (("val", set(dataset.val.labels)), ("test", test_pairs)):
        for pair in pairs & seen_pairs:
            dependants[pair].append(name)

    times_chosen: Counter[Pair] = Counter()
    unseen_pairs: set[Pair] = set()
    for seed in range(1, number + 1):
        unseen_pairs = set()
        seen_counts = Counter(key for pair in seen_pairs for key in dependants[pair])
        shuffled = Random(seed).sample(candidates, len(candidates))
        for pair in sorted(shuffled, key=times_chosen.__getitem__):
            if len(unseen_pairs) < count and all(seen_counts[key] > 1 for key in dependants[pair]):
                unseen_pairs.add(pair)
                seen_counts.subtract(dependants[pair])
        times_chosen.update(unseen_pairs)
    if not unseen_pairs:
        raise InputError(
            f"{dataset.name} has no other split. That needs a seen pair with test images, whose "
            "attribute and object are each in another seen pair. Add pairs, or omit --splits."
        )
    return unseen_pairs


def _find_multi_label_pairs(dataset: Dataset) -> set[Pair]:
    labels: dict[str, set[Pair]] = defaultdict(set)
    for split in dataset.splits.values():
        for digest, pair in zip(split.digests, split.labels, strict=True):
            labels[digest].add(pair)
    return {pair for pairs in labels.values() if len(pairs) > 1 for pair in pairs}


def _get_pairs(samples: Iterable[_Sample]) -> set[Pair]:
    return {split.labels[index] for split, index in samples}


def _build_split(samples: list[_Sample], pairs: set[Pair]) -> Split:
    return Split(
        images=tuple(split.images[index] for split, index in samples),
        digests=tuple(split.digests[index] for split, index in samples),
        labels=tuple(split.labels[index] for split, index in samples),
        pairs=tuple(sorted(pairs)),
        groups=tuple(split.groups[index] for split, index in samples),
    )
