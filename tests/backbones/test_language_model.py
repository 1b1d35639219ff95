import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.features.helpers import get_training_data, prepare_inputs
from tests.tiny_models import reshard_llava
from trident.backbones import language_model
from trident.backbones.hub import pin_model
from trident.backbones.language_model import ChatModel, embed_words
from trident.errors import InputError

WORDS = ["red", "dark blue"]


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    monkeypatch.setattr(language_model, "_MAX_REPLY_TOKENS", 6)


@pytest.mark.parametrize("layout", ["published", "current", None])
@torch.no_grad()
def test_llava_word_vectors_match_transformers(layout, llava, make_request, tmp_path):
    directory = reshard_llava(llava, tmp_path / "llava", layout) if layout else llava
    prepared = prepare_inputs(make_request(word_model=str(directory)), word_vectors=True)
    data = get_training_data(prepared)
    network = transformers.LlavaForConditionalGeneration.from_pretrained(llava)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llava)
    assert "dark_blue" in data.vocabulary.words
    for word, vector in zip(data.vocabulary.words, np.load(data.word_vectors_path), strict=True):
        input_ids = tokenizer(word.replace("_", " "), return_tensors="pt").input_ids
        assert input_ids[0, 0] == tokenizer.bos_token_id
        states = network(input_ids=input_ids, output_hidden_states=True).hidden_states
        torch.testing.assert_close(torch.from_numpy(vector), states[-1][0, 1:].mean(0))


def test_missing_tokenizer_raises_input_error(models, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*")
    directory = shutil.copytree(models["word_model"], tmp_path / "model", ignore=ignore)
    with pytest.raises(InputError, match=r"[Tt]okenizer"):
        embed_words(pin_model(str(directory)), WORDS)


def test_large_model_in_bfloat16_is_close_to_float32(llava, set_compute_dtype, monkeypatch):
    expected = embed_words(pin_model(llava), WORDS)
    monkeypatch.setattr(language_model, "_MAX_FLOAT32_WEIGHT_BYTES", 0)
    set_compute_dtype(torch.bfloat16)
    np.testing.assert_allclose(embed_words(pin_model(llava), WORDS), expected, atol=0.05)


def test_large_float16_model_computes_in_float32_on_cpu(llava, tmp_path, monkeypatch):
    network = transformers.AutoModelForImageTextToText.from_pretrained(llava, dtype=torch.float16)
    for component in (network, transformers.AutoTokenizer.from_pretrained(llava)):
        component.save_pretrained(tmp_path / "float16")
    model = pin_model(str(tmp_path / "float16"))
    vectors, replies = embed_words(model, WORDS), ChatModel(model).generate_replies(WORDS)

    monkeypatch.setattr(language_model, "_MAX_FLOAT32_WEIGHT_BYTES", 0)
    monkeypatch.setattr(language_model, "fits_in_gpu_memory", lambda _: False)
    chat_model = ChatModel(model)
    assert {weight.dtype for weight in chat_model._network.parameters()} == {torch.float16}
    assert chat_model.generate_replies(WORDS) == replies
    assert embed_words(model, WORDS) == pytest.approx(vectors, abs=1e-6)


def test_reply_is_independent_of_batch(llava):
    chat_model, questions = ChatModel(pin_model(llava)), ["Short?", "A much longer question?"]
    expected = [chat_model.generate_replies([question])[0] for question in questions]
    assert chat_model.generate_replies(questions) == expected != ["", ""]


def test_llava_chat_template_receives_typed_parts(llava, tmp_path):
    directory = shutil.copytree(llava, tmp_path / "with-template")
    (directory / "chat_template.jinja").write_text(
        "{% for part in messages[0].content | selectattr('type', 'equalto', 'text') %}"
        "USER: {{ part.text }} {% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
    for path in (directory, llava):
        assert ChatModel(pin_model(str(path)))._apply_template("Red?") == "USER: Red? ASSISTANT:"
