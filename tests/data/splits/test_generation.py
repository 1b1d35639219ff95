from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from trident.data.splits.generation import extend_split, generate_split, get_words

SPLITTABLE_PAIRS = [*product("pq", "rs")] * 2  # a 2 × 2 grid, so that a split always exists

pair_strategy = st.tuples(st.sampled_from("abcde"), st.sampled_from("abxyz"))
labels_strategy = st.lists(
    st.one_of(*[st.tuples(pair_strategy)] * 9, st.tuples(pair_strategy, pair_strategy)), min_size=8
)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def get_pairs_by_split(splits, labels):
    return [
        {pair for digest in splits if splits[digest] == name for pair in labels[digest]}
        for name in ("train", "val", "test")
    ]


def assert_valid_split(splits, labels):
    seen, val, test = get_pairs_by_split(splits, labels)
    assert splits.keys() == labels.keys()
    assert set(get_words(seen)) == set(get_words(seen | val | test))
    assert all((val & seen, val - seen, test & seen, test - seen))


@seeded
@given(labels_strategy, labels_strategy)
def test_split_is_valid_and_extension_moves_nothing(first_labels, new_labels):
    image_labels = [(pair,) for pair in SPLITTABLE_PAIRS] + first_labels
    labels = {f"{index:03}": set(pairs) for index, pairs in enumerate(image_labels)}
    splits = generate_split(labels)
    assert splits == generate_split(dict(reversed(labels.items())))
    assert_valid_split(splits, labels)
    seen, val, test = get_pairs_by_split(splits, labels)
    assert not (val & test) - seen

    labels |= {f"new {index}": set(pairs) for index, pairs in enumerate(new_labels)}
    extended = extend_split(splits, labels)
    assert extended.keys() == labels.keys()
    assert extended.items() >= splits.items()
    assert not get_pairs_by_split(extended, labels)[0] & ((val | test) - seen)


def test_extension_holds_out_new_pairs():
    labels = {f"{index}": {pair} for index, pair in enumerate(SPLITTABLE_PAIRS)}
    splits = generate_split(labels)
    new_pairs = [*product("abcdefgh", "ijklmnop")] * 3
    labels |= {f"new {index}": {pair} for index, pair in enumerate(new_pairs)}
    extended = extend_split(splits, labels)
    assert_valid_split(extended, labels)
    seen, val, test = get_pairs_by_split(extended, labels)
    assert (len(val - seen), len(test - seen)) == (11, 10)


@seeded
@given(st.lists(pair_strategy, min_size=30), st.randoms(use_true_random=False))
def test_groups_that_span_pairs_stay_together(pairs, random):
    labels = {f"{index:03}": {pair} for index, pair in enumerate(SPLITTABLE_PAIRS + pairs)}
    groups = {digest: digest for digest in labels}
    groupable = sorted(labels)[len(SPLITTABLE_PAIRS) :]
    for digest in random.sample(groupable, 15):
        groups[digest] = random.choice(groupable)
    splits = generate_split(labels, groups)
    assert splits == generate_split(dict(reversed(labels.items())), groups)
    assert len({(groups[key], name) for key, name in splits.items()}) == len({*groups.values()})
    assert_valid_split(splits, labels)

    labels |= {f"{digest} copy": pairs for digest, pairs in labels.items()}
    groups |= {f"{digest} copy": group for digest, group in groups.items()}
    extended = extend_split(splits, labels, groups)
    assert all(extended[key] == extended[f"{key} copy"] == splits[key] for key in splits)
