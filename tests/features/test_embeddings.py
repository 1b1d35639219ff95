"""Static word vectors and prompt embeddings."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.features.helpers import get_training_data, prepare_inputs
from trident.backbones.backbone import describe_backbone
from trident.backbones.hub import pin_model
from trident.backbones.towers import TextEncoder
from trident.errors import InputError
from trident.features.embeddings import (
    MAX_EXACT_PAIRS,
    build_prompt_embeddings,
    read_static_vectors,
)
from trident.features.pair_table import PairTable
from trident.features.training_data import Vocabulary

LINES = [
    "the 9 9",
    "red 1 2",
    "dark 0 4",
    "blue 2 0",
    "red herring 7 7",
    "café -1e-1 .5",
    "red 8 8",
]
WORDS = ["Red", "dark_blue", "Dark.Blue", "red herring", "café"]
VECTORS = np.float32([[1, 2], [1, 2], [1, 2], [7, 7], [-0.1, 0.5]])


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES[::-1][1:]) + "\r\n\r\n",
        "7 2\n" + " \n".join(LINES),
        "\n" + "\n".join(line.replace(" ", "\t") for line in LINES),
    ],
    ids=["clean", "windows", "word2vec", "tabs"],
)
def test_static_vectors_accept_common_formats(text, tmp_path):
    (file := tmp_path / "vectors.txt").write_bytes(text.encode())
    np.testing.assert_array_equal(read_static_vectors(file, WORDS), VECTORS)


def test_error_lists_all_missing_words(tmp_path):
    (file := tmp_path / "vectors.txt").write_text("red 1 2\ndark 3 4\n")
    with pytest.raises(InputError, match="2 words: 'dark_blue', 'shoe'"):
        read_static_vectors(file, ["red", "dark_blue", "shoe"])


@pytest.mark.parametrize("line", ["red 1", "red 1 nan", "red 1 x", "red 1,5 2,5"])
def test_error_names_malformed_line(line, tmp_path):
    (file := tmp_path / "vectors.txt").write_text(f"the 1 2\n{line}\n")
    with pytest.raises(InputError, match=r"vectors\.txt:2"):
        read_static_vectors(file, ["red"])


def test_static_vectors_replace_word_model_and_track_edits(make_request, tmp_path):
    file = tmp_path / "vectors.txt"
    request = make_request(word_vectors=str(file), word_model="./unused")
    words = ["dark", "blue", "green", "red", "rows", "columns", "plain"]
    for value in (1, 20):
        file.write_text("".join(f"{word} {value} {len(word)}\n" for word in words))
        data = get_training_data(prepare_inputs(request, word_vectors=True))
        vectors = np.load(data.word_vectors_path)
        assert vectors[data.vocabulary.words.index("red")].tolist() == [value, 3]


def test_small_vocabulary_has_exact_prompt_embeddings(make_request, siglip):
    data = get_training_data(prepare_inputs(make_request(backbone=siglip), prompt_embeddings=True))
    table = PairTable.from_state_dict(load_file(data.prompt_embeddings_path))
    unseen_pairs = data.vocabulary.encode_pairs([("dark_blue", "plain"), ("red", "rows")])
    captions = ["a photo of a dark blue plain.", "a photo of a red rows."]
    expected = TextEncoder(pin_model(siglip)).embed_texts(captions).cpu()
    torch.testing.assert_close(table.compute_cosines(torch.eye(32), unseen_pairs).T, expected)


def test_large_vocabulary_recovers_additive_text_tower_from_few_prompts(siglip):
    attributes, objects = (tuple(f"{prefix}{n:02}" for n in range(50)) for prefix in "ao")
    vocabulary, generator = Vocabulary(attributes, objects), torch.Generator().manual_seed(0)
    vectors = {word: torch.randn(8, generator=generator) for word in vocabulary.words}
    # Ids from 45 occur in no seen pair, except two that occur only with each other.
    pair_ids = [*torch.randint(45, (400, 2), generator=generator).tolist(), (47, 48)]
    seen_pairs, embedded_pairs = [(attributes[a], objects[o]) for a, o in pair_ids], []

    def run_additive_tower(jobs):
        [job] = jobs
        embedded_pairs.extend(prompt.rstrip(".").split()[-2:] for prompt in job.prompts)
        sums = torch.stack([vectors[a] + vectors[o] for a, o in embedded_pairs])
        yield job, {"vectors": sums.numpy()}

    backbone = describe_backbone(pin_model(siglip))
    path = build_prompt_embeddings(backbone, vocabulary, seen_pairs, run_additive_tower)
    table = PairTable.from_state_dict(load_file(path))
    assert len(embedded_pairs) < 500 < MAX_EXACT_PAIRS and table.remainder is None
    expected = torch.stack([vectors[a] + vectors[o] for a in attributes for o in objects])
    actual = (table.attributes[:, None] + table.objects).flatten(0, 1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.05)
