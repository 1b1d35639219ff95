import random

import pytest

from trident.tracking.views import DESCRIPTION_TAG, merge_description

RELEASE_1_DESCRIPTION = """\
trial-002 won, with a test AUC of 54.0 ± 1.7 over 3 fresh seeds. It is 16.0 points above the \
paper's settings (95% interval +13.5 to +18.5), which is beyond seed noise. The ablation is still \
running.

### Ablation

| Variant | AUC | HM | Seen | Unseen | Δ AUC | Verdict | Seeds |
| --- | ---: | ---: | ---: | ---: | ---: | --- | ---: |
| full | 54.0 ± 1.7 | 64.7 ± 1.0 | 80.8 ± 1.3 | 73.5 ± 1.2 |  |  | 3 |
| no-faa | 49.7 ± 1.5 | 62.0 | 77.5 | 70.5 | −4.3 [−5.8, −2.9] | worse | 2 of 3 |

Variants of the winner (trial-002) on common seeds: shoes, test split, closed world, top-1. \
Percent, mean ± deviation over seeds, and are not corrected for the number of rows.
"""


def test_release_1_description_keeps_only_user_lines():
    assert (
        merge_description({DESCRIPTION_TAG: RELEASE_1_DESCRIPTION}, ["New."])[DESCRIPTION_TAG]
        == "New."
    )
    edited = RELEASE_1_DESCRIPTION.replace("worse", "worse, oddly") + "\nAsk Ada."
    row, *rest = merge_description({DESCRIPTION_TAG: edited}, ["New."])[DESCRIPTION_TAG].split(
        "\n\n"
    )
    assert row.startswith("| no-faa") and rest == ["Ask Ada.", "New."]


@pytest.mark.parametrize("seed", range(5))
def test_user_lines_are_kept_once_and_generated_lines_replaced(seed):
    rng, tags, notes = random.Random(seed), {}, []
    for iteration in range(20):
        expected = [f"generated {iteration}.{i}\n\n    code {i}" for i in range(rng.randint(1, 4))]
        tags = merge_description(tags, expected)
        assert merge_description(tags, expected) == tags
        user_content, match, rest = tags[DESCRIPTION_TAG].partition("\n\n".join(expected))
        assert match and not rest and sorted(user_content.split()) == sorted(notes)

        lines = tags[DESCRIPTION_TAG].split("\n")
        notes.append(f"note-{iteration}")
        lines.insert(rng.randint(0, len(lines)), notes[-1])
        tags[DESCRIPTION_TAG] = "\n".join(lines)


def test_long_user_note_displaces_generated_text():
    note = "é" * 6000
    assert merge_description({DESCRIPTION_TAG: note}, ["Generated."])[DESCRIPTION_TAG] == note


@pytest.mark.parametrize("note_length", [0, 1000, 3000, 4500])
def test_description_names_what_does_not_fit(note_length):
    tables = [f"### Table {number}\n\n    {'é' * 600}" for number in range(5)]
    tags = merge_description({DESCRIPTION_TAG: "n" * note_length}, ["The winner.", *tables])
    text = tags[DESCRIPTION_TAG]
    assert len(text.encode()) <= 5000 and "The winner." in text and "“Table 4”" in text
    for number, table in enumerate(tables):
        assert (table in text) != (f"“Table {number}”" in text)
    assert "omits" not in merge_description(tags, ["Short."])[DESCRIPTION_TAG]
