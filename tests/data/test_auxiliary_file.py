import pytest

from trident.data.auxiliary_file import read_auxiliary, write_auxiliary
from trident.data.labels import format_prompt_text
from trident.errors import InputError

WORDS = ("dull", "worn out", "âgé")


@pytest.mark.parametrize(
    ("label", "plain"),
    [
        ("Boots.Mid-Calf", "boots mid-calf"),
        ("Full.grain.leather", "full grain leather"),
        ("almost_empty", "almost empty"),
        ("1.5_litre", "1.5 litre"),
        ("...", "..."),
    ],
)
def test_prompt_text_has_plain_words(label, plain):
    assert format_prompt_text(label) == plain


def test_round_trip_keeps_labels_with_spaces(tmp_path):
    auxiliary = {("dark red", "shoe"): WORDS, ("red", "tennis shoe"): WORDS[::-1]}
    write_auxiliary(tmp_path / "a.jsonl", auxiliary)
    assert read_auxiliary(tmp_path / "a.jsonl", [*auxiliary, ("red", "hat")]) == auxiliary


@pytest.mark.parametrize("key", ["almost_empty jar", "Almost empty Jar", "almost empty+jar"])
def test_read_accepts_windows_line_endings_and_key_spellings(tmp_path, key):
    text = (
        f'\ufeff{{"{key}": ["a", "b", "c"]}}\r\n\r\n{{"{key}": [" dull", "worn out", "âgé", "x"]}}'
    )
    (tmp_path / "a.jsonl").write_bytes(text.encode())
    pair = ("almost_empty", "jar")
    assert read_auxiliary(tmp_path / "a.jsonl", [pair]) == {pair: WORDS}


def test_read_reports_every_invalid_line(tmp_path):
    lines = ["{'a b': 1}", "[]", '{"a b": "c, d, e"}', '{"a b": ["c", "", "e"]}', "[" * 100_000]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError) as error:
        read_auxiliary(tmp_path / "a.jsonl", [])
    assert all(f"a.jsonl:{number}: " in str(error.value) for number in range(1, 6))
