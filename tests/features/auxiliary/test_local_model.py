"""Without an API key, a local model supplies the auxiliary attributes."""

import json

import pytest

from tests.features.photos import SEEN
from trident.backbones import language_model
from trident.config.sweep import Sources
from trident.data.load import load_dataset
from trident.features.auxiliary import check_auxiliary_source, collect_auxiliary_attributes, replies
from trident.features.auxiliary.replies import MAX_ATTEMPTS
from trident.features.jobs import run_jobs_locally

SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def collect(photos_without_auxiliary):
    def collect_attributes(run_jobs=run_jobs_locally, **options):
        dataset = load_dataset(str(photos_without_auxiliary))
        return collect_auxiliary_attributes(dataset, Sources(**options), run_jobs)

    return collect_attributes


def read_records(cache_directory):
    [path] = cache_directory.glob("auxiliary/*.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines() if line]


def reject_jobs(jobs):
    pytest.fail("the model was run again")


def test_interrupted_llava_queries_resume(collect, llava, cache_directory, monkeypatch):
    monkeypatch.setattr(language_model, "_MAX_REPLY_TOKENS", 6)
    monkeypatch.setattr(replies, "PAIRS_PER_JOB", 2)
    assert check_auxiliary_source(Sources(word_model=llava), "cgqa") == []

    def interrupt_after_first_job(jobs):
        yield from run_jobs_locally(jobs[:1])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        collect(interrupt_after_first_job, word_model=llava)
    assert len(read_records(cache_directory)) == 2 * MAX_ATTEMPTS

    auxiliary = collect(word_model=llava)
    assert f"{llava} gave too few usable adjectives" in auxiliary.note  # its weights are random
    assert len(read_records(cache_directory)) == len(SEEN) * MAX_ATTEMPTS
    assert collect(reject_jobs, word_model=llava) == auxiliary


def test_cached_llava_replies_are_used_with_static_vectors(collect, llava, monkeypatch):
    assert collect(reject_jobs, word_model=llava, word_vectors="glove.txt").words == {}
    monkeypatch.setattr(
        language_model.ChatModel,
        "generate_replies",
        lambda _, questions: ["Vivid, noisy and flat."] * len(questions),
    )
    auxiliary = collect(word_model=llava)
    assert auxiliary.words == dict.fromkeys(SEEN, ("vivid", "noisy", "flat"))
    assert (auxiliary.model, auxiliary.note) == (llava, None)
    assert collect(reject_jobs, word_model=llava, word_vectors="glove.txt") == auxiliary
    assert collect(reject_jobs, aux_model=auxiliary.model) == auxiliary


def test_check_rejects_model_without_chat_template(models):
    [problem] = check_auxiliary_source(Sources(aux_model=models["word_model"]), "cgqa")
    assert "no chat template" in problem


@pytest.mark.slow
def test_pretrained_model_supplies_adjectives(collect, cache_directory):
    auxiliary = collect(aux_model=SMALL_CHAT_MODEL)
    records = read_records(cache_directory)
    assert auxiliary.model == (SMALL_CHAT_MODEL if auxiliary.words else None)
    assert any(record["words"] for record in records)
    assert all(len(set(words)) == 3 for words in auxiliary.words.values())
    assert all(word in record["reply"].lower() for record in records for word in record["words"])
    assert collect(reject_jobs, aux_model=SMALL_CHAT_MODEL) == auxiliary
