"""Generating a split, deterministically, for images that have none.

Images are identified by digest. A group is a set of images that must be in the same split.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from random import Random

from trident.data.dataset import Pair

type Labels = Mapping[str, set[Pair]]  # by digest, or by group

_SEED = 0
_EVALUATION_SPLITS = ("val", "test")
_UNSEEN_FRACTION = 0.3  # of the pairs, half for validation and half for test
# The splits of a seen pair's groups after its first, which always trains.
_ROUND_ROBIN = ("val", "test", "train", "train", "train", "train")
_MAX_ATTEMPTS = 40
_MIN_TRAIN_FRACTION = 1 / 3  # of the groups, if a group can span several pairs


def generate_split(
    labels: Labels,
    groups: Mapping[str, str] | None = None,
    required_seen_pairs: Collection[Pair] = (),
    evaluation_splits: Sequence[str] = _EVALUATION_SPLITS,
) -> dict[str, str] | None:
    """Return each digest's split, or None if no valid split was found.

    `groups` maps digests to groups. `evaluation_splits` are the splits to generate besides train.
    The result does not depend on the order of `labels`.
    """
    groups = groups or {digest: digest for digest in labels}
    group_labels = _merge_labels(labels, groups)
    # A multi-label image always trains, so none of its pairs can be unseen.
    pinned = {groups[digest]: "train" for digest, pairs in labels.items() if len(pairs) > 1}
    seen_pairs = {*required_seen_pairs, *(pair for group in pinned for pair in group_labels[group])}
    groups_by_pair: dict[Pair, list[str]] = defaultdict(list)
    for group in sorted(group_labels.keys() - pinned.keys()):
        for pair in sorted(group_labels[group]):
            groups_by_pair[pair].append(group)
    pair_sizes = {pair: len(members) for pair, members in groups_by_pair.items()}
    groups_span_pairs = sum(pair_sizes.values()) > len(group_labels) - len(pinned)

    random = Random(_SEED)
    for attempt in range(_MAX_ATTEMPTS):
        conservative = attempt < _MAX_ATTEMPTS // 2
        fraction = _UNSEEN_FRACTION * len(evaluation_splits) / len(_EVALUATION_SPLITS)
        fraction *= 0.8**attempt if groups_span_pairs else 1
        count = max(len(evaluation_splits), round(fraction * len(pair_sizes)))
        unseen_pairs = _choose_unseen_pairs(pair_sizes, seen_pairs, count, random, conservative)
        unseen_splits = dict(zip(unseen_pairs, cycle(evaluation_splits)))
        splits = pinned | _assign_groups(groups_by_pair, unseen_splits, evaluation_splits, random)
        train_count = Counter(splits.values())["train"]
        if conservative and groups_span_pairs and train_count < _MIN_TRAIN_FRACTION * len(splits):
            continue
        if _is_valid_split(splits, group_labels, evaluation_splits):
            return {digest: splits[groups[digest]] for digest in labels}
    return None


def describe_split_failure(labels: Labels, groups: Mapping[str, str]) -> str:
    """Return why `generate_split` found no split, and how to fix the data."""
    if multi_label_count := sum(len(pairs) > 1 for pairs in labels.values()):
        return (
            f"no split was found. {multi_label_count:,} images have several labels, so their "
            "pairs cannot be held out. Keep one label for each image, or add a 'set' column."
        )
    if generate_split(labels):
        return (
            "no split keeps each group together. Near-duplicates and any 'group' column join the "
            f"{len(labels):,} images into {len(set(groups.values())):,} groups. Add images, use "
            "smaller groups, rename a 'group' column that means something else, or add a 'set' "
            "column."
        )
    return (
        "too few images or pairs to split. Two pairs must be held out while each of their words "
        "stays in another pair, and two more images of the remaining pairs. The minimum is "
        "2 attributes × 2 objects with 2 images of each pair."
    )


def generate_validation_split(
    train_labels: Labels, groups: Mapping[str, str], test_pairs: set[Pair]
) -> dict[str, str] | None:
    """Assign each training digest to train or val. Return None if no valid split was found."""
    seen_pairs = set[Pair]().union(*train_labels.values())
    if test_pairs <= seen_pairs:  # The only unseen test pairs would be those of validation.
        return None
    seen_test_pairs = sorted(test_pairs & seen_pairs)
    # Keep all of the test split's seen pairs in train if possible, and otherwise one.
    return generate_split(train_labels, groups, seen_test_pairs, ["val"]) or generate_split(
        train_labels, groups, seen_test_pairs[:1], ["val"]
    )


def extend_split(
    splits: Mapping[str, str], labels: Labels, groups: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Assign the digests of `labels` that `splits` lacks. No unseen pair becomes seen."""
    if not (new_digests := labels.keys() - splits.keys()):
        return dict(splits)
    groups = groups or {digest: digest for digest in labels}
    # A new image joins its group. If `splits` divides the group, it joins the part in train.
    train_last = sorted(splits.items(), key=lambda item: (item[1] == "train", item[1]))
    group_splits = {groups[digest]: name for digest, name in train_last}
    unseen_pairs = {pair for digest in splits for pair in labels[digest]}
    unseen_pairs -= {pair for key in splits if splits[key] == "train" for pair in labels[key]}
    assigned = dict(splits)
    for digest in new_digests:
        name = group_splits.get(groups[digest])
        if name and (name != "train" or not labels[digest] & unseen_pairs):
            assigned[digest] = name
    units = {key: key if key in assigned else f"{groups[key]} new" for key in labels}
    unit_splits = _assign_new_groups(assigned, _merge_labels(labels, units))
    return {digest: unit_splits[unit] for digest, unit in units.items()}


def get_words(pairs: Collection[Pair]) -> list[tuple[int, str]]:
    """Return the (position, word) items of `pairs`. One word can be an attribute and an object."""
    return [word for pair in pairs for word in enumerate(pair)]


def _merge_labels(labels: Labels, groups: Mapping[str, str]) -> dict[str, set[Pair]]:
    group_labels: dict[str, set[Pair]] = defaultdict(set)
    for key, pairs in labels.items():
        group_labels[groups[key]] |= pairs
    return dict(group_labels)


def _choose_unseen_pairs(
    pair_sizes: Mapping[Pair, int],
    seen_pairs: set[Pair],
    count: int,
    random: Random,
    conservative: bool,
) -> list[Pair]:
    """Choose up to `count` pairs outside `seen_pairs`, such that each word keeps a seen pair.

    If `conservative`, each word keeps half of its pairs, and half of the groups stay seen.
    """
    word_budgets = {
        word: pair_count // 2 if conservative else pair_count - 1
        for word, pair_count in Counter(get_words(pair_sizes.keys() | seen_pairs)).items()
    }
    size_budget = sum(pair_sizes.values()) / (2 if conservative else 1)

    unseen_pairs: list[Pair] = []
    candidates = [pair for pair in pair_sizes if pair not in seen_pairs]
    for pair in random.sample(candidates, len(candidates)):
        words = get_words([pair])
        fits = pair_sizes[pair] <= size_budget and all(word_budgets[word] for word in words)
        if fits and len(unseen_pairs) < count:
            unseen_pairs.append(pair)
            size_budget -= pair_sizes[pair]
            for word in words:
                word_budgets[word] -= 1
    return unseen_pairs


def _assign_groups(
    groups_by_pair: Mapping[Pair, list[str]],
    unseen_splits: Mapping[Pair, str],
    evaluation_splits: Sequence[str],
    random: Random,
) -> dict[str, str]:
    """Return each group's split. A group with unseen pairs of both splits goes to validation."""
    val_last = sorted(unseen_splits.items(), key=lambda item: item[1] == "val")
    splits = {group: name for pair, name in val_last for group in groups_by_pair[pair]}
    names = cycle([name if name in evaluation_splits else "train" for name in _ROUND_ROBIN])
    for groups in groups_by_pair.values():
        if unassigned := [group for group in groups if group not in splits]:
            first, *others = random.sample(unassigned, len(unassigned))
            splits |= {first: "train"} | {group: next(names) for group in others}
    return splits


def _is_valid_split(
    splits: Mapping[str, str], group_labels: Labels, evaluation_splits: Sequence[str]
) -> bool:
    """Return whether each evaluation split has seen and unseen pairs, and only trained words."""
    pairs_by_split = defaultdict(set, _merge_labels(group_labels, splits))
    seen_pairs = pairs_by_split["train"]
    trained_words = set(get_words(seen_pairs))
    return all(
        pairs & seen_pairs and pairs - seen_pairs and trained_words.issuperset(get_words(pairs))
        for pairs in (pairs_by_split[name] for name in evaluation_splits)
    )


def _assign_new_groups(splits: Mapping[str, str], labels: Labels) -> dict[str, str]:
    """Return `splits` with the keys of `labels` that it lacks."""
    splits_by_pair: dict[Pair, set[str]] = defaultdict(set)
    for key, name in splits.items():
        for pair in labels[key]:
            splits_by_pair[pair].add(name)

    # Hold out new pairs at the usual rate. Otherwise a growing dataset gains no unseen pair.
    new_keys = sorted(labels.keys() - splits.keys())
    pair_sizes = Counter(
        pair for key in new_keys for pair in sorted(labels[key]) if pair not in splits_by_pair
    )
    seen_pairs = {pair for pair, names in splits_by_pair.items() if "train" in names}
    for key in new_keys:
        if len(labels[key]) > 1:
            seen_pairs |= labels[key] & pair_sizes.keys()
    count = round(_UNSEEN_FRACTION * len(pair_sizes))
    unseen_pairs = _choose_unseen_pairs(
        pair_sizes, seen_pairs, count, Random(_SEED), conservative=True
    )
    for pair, name in zip(unseen_pairs, cycle(_EVALUATION_SPLITS)):
        splits_by_pair[pair].add(name)

    extended, round_robin = dict(splits), cycle(reversed(_ROUND_ROBIN))
    for key in new_keys:
        pair_splits = [splits_by_pair[pair] for pair in sorted(labels[key])]
        if unseen_splits := [names for names in pair_splits if names and "train" not in names]:
            extended[key] = min(unseen_splits[0])
        else:
            extended[key] = next(round_robin) if all(pair_splits) else "train"
        for names in pair_splits:
            names.add(extended[key])
    return extended
