from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path
from random import Random

import pytest

from trident.data.dataset import SPLIT_NAMES, Dataset, Split
from trident.data.splits.alternatives import build_alternative_split
from trident.data.splits.generation import generate_split, get_words
from trident.data.splits.storage import compute_fingerprint
from trident.errors import InputError


def build_dataset(rows):
    """Return a dataset from (digest, pair, group, split name) rows."""

    def build_split(name):
        digests, labels, groups, _ = zip(*(row for row in rows if row[3] == name), strict=True)
        return Split(tuple(map(Path, digests)), digests, labels, tuple(sorted({*labels})), groups)

    attributes, objects = (tuple(sorted({row[1][n] for row in rows})) for n in (0, 1))
    return Dataset("synthetic", attributes, objects, *map(build_split, SPLIT_NAMES), auxiliary={})


def generate_rows(random, multi_label=True):
    pairs = list(product("abcdef"[: random.randint(4, 6)], "abxyz"))
    labels = {f"{random.random()}": {pair} for pair in pairs for _ in range(random.randint(7, 12))}
    for group in random.sample(sorted(labels), 2 * multi_label):
        labels[group].add(random.choice(pairs))
    splits = generate_split(labels)
    return [
        (f"{group}-{copy}", pair, group, splits[group])
        for group in labels
        for copy in range(random.choice((1, 1, 3)))
        for pair in sorted(labels[group])
    ]


def get_samples(split):
    return set(zip(split.digests, split.labels, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_alternative_split_is_valid_and_tests_only_original_test_images(seed):
    random = Random(seed)
    rows = generate_rows(random)
    original, shuffled = build_dataset(rows), build_dataset(random.sample(rows, len(rows)))
    assert compute_fingerprint(shuffled) == compute_fingerprint(original)
    original_seen, fingerprints = set(original.train.pairs), {compute_fingerprint(original)}
    for number in (1, 2, 3):
        alternative = build_alternative_split(original, number)
        seen = set(alternative.train.pairs)
        assert compute_fingerprint(alternative) == compute_fingerprint(
            build_alternative_split(shuffled, number)
        )
        fingerprints.add(compute_fingerprint(alternative))
        assert (
            get_samples(alternative.test)
            == get_samples(build_alternative_split(original, 1).test)
            < get_samples(original.test)
        )
        assert get_samples(alternative.val) <= get_samples(original.val)
        assert get_samples(alternative.train) <= get_samples(original.train) | get_samples(
            original.test
        )
        assert alternative.leak_count == 0
        assert seen == set(alternative.train.labels) and set(get_words(seen)) == set(
            get_words(original_seen)
        )
        assert set(alternative.val.pairs) - seen == set(original.val.pairs) - original_seen
        assert set(alternative.val.labels) & seen and set(alternative.test.labels) & seen
        unseen_pairs = set(alternative.test.labels) - seen
        assert unseen_pairs <= original_seen and len(unseen_pairs) == len(
            set(original.test.labels) - original_seen
        )
        dropped = {digest for digest, pair in get_samples(original.train) if pair in unseen_pairs}
        assert dropped.isdisjoint(alternative.train.digests)
    assert len(fingerprints) == 4


def test_pairs_are_held_out_equally_often():
    original = build_dataset(generate_rows(Random(0), multi_label=False))
    alternatives = [build_alternative_split(original, number) for number in range(1, 13)]
    times_chosen = Counter(
        pair for o in alternatives for pair in set(o.test.labels) - set(o.train.pairs)
    )
    assert times_chosen.keys() == set(original.test.labels) & set(original.train.pairs)
    assert max(times_chosen.values()) - min(times_chosen.values()) <= 1


def test_dataset_without_candidate_pair_is_rejected():
    splits = {"ax": "train val", "by": "train test", "ay": "val", "bx": "test"}
    rows = [(p + n, tuple(p), p + n, n) for p, names in splits.items() for n in names.split()]
    with pytest.raises(InputError, match="no other split"):
        build_alternative_split(build_dataset(rows), 1)


def test_fingerprint_depends_on_image_labels():
    original = build_dataset(generate_rows(Random(0)))
    relabelled = replace(original, test=replace(original.test, labels=original.test.labels[::-1]))
    assert compute_fingerprint(relabelled) != compute_fingerprint(original)
