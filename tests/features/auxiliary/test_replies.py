import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trident.features.auxiliary.replies import format_prompt, parse_adjectives

PAIR = ("peeled", "apple")


def test_prompt_matches_paper_and_uses_plain_words():
    assert format_prompt(PAIR) == (
        "Please give me 3 adjectives that can describe the visual feature of a photo of "
        "a peeled apple well."
    )
    assert "of an almost empty glass well" in format_prompt(("almost_empty", "glass"))


@pytest.mark.parametrize(
    "reply",
    [
        "1. Juicy\n2. Pale\n3. Smooth",
        "1. Juicy 2. Pale 3. Smooth",
        "1) juicy, 2) pale, 3) smooth",
        "Sure! Here are three:\n\n1. **Juicy**: wet, shiny, soft\n2. **Pale** - light\n3. Smooth.",
        "1. Juicy (as it drips)\r\n2. Pale. It has no skin\r\n3. Smooth\r\n\r\nHope this helps!",
        "- Juicy\n- Pale\n- Smooth",
        "* juicy\n* pale\n* smooth",
        "Juicy\nPale\nSmooth",
        "Here they are:\nJuicy: it drips.\nPale: it has no skin.\nSmooth: it is even.",
        "Juicy, pale, smooth.",
        "juicy; pale; smooth",
        '["juicy", "pale", "smooth"]',
        "'Juicy', 'pale' and 'smooth'",
        "The apple looks juicy, pale, and smooth.",
        "Certainly! Three adjectives that describe it well are: “juicy,” “pale,” and “smooth.”",
        "Three adjectives that are apt for it would be juicy, pale and smooth. Enjoy!",
        "Juicy, juicy, JUICY, pale, smooth",
        "Peeled, juicy, apple, pale, peeled apple, smooth",
        "<think>red, round, big</think>juicy, pale, smooth",
    ],
)
def test_parse_handles_list_formats(reply):
    assert parse_adjectives(reply, PAIR) == ["juicy", "pale", "smooth"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("1. Redish 2. Reddish 3. Reddish", ["redish", "reddish"]),
        ("apple, ripe, well", ["ripe"]),
        ("1. Off-white\n2. Pale yellow\n3. Glacé", ["off-white", "pale yellow", "glacé"]),
        ("", []),
        ("I'm sorry, but I can’t see photos, videos, or drawings.", []),
        ("Unfortunately, no, never.\nI cannot help.", []),
        ("Apples grow on trees in temperate lands, ripen slowly, and keep for many months.", []),
        ("1. A picture of fruit on a table\n2. The skin is gone\n3. 42", []),
        ("<think>red, round, big", []),
    ],
)
def test_parse_skips_unusable_entries(reply, expected):
    assert parse_adjectives(reply, PAIR) == expected


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"\n ,.:-*'(é", "1.", "red", "Pale", "apple", " and ", " is "])))
def test_parsed_words_are_distinct_substrings_without_pair_words(fragments):
    reply = "".join(fragments)
    words = parse_adjectives(reply, PAIR)
    assert len(set(words)) == len(words)
    assert all(word in reply.lower() and "apple" not in word.split() for word in words)
