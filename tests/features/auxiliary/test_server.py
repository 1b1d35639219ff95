"""The real openai client against a scripted server, and `transformers serve`, on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from openai.types.shared import chat_model

from tests.features.helpers import run_command
from tests.features.photos import SEEN
from trident.config.sweep import Sources
from trident.data.dataset import Auxiliary
from trident.data.load import load_dataset
from trident.errors import InputError
from trident.features.auxiliary import check_auxiliary_source, collect_auxiliary_attributes
from trident.features.auxiliary.client import DEFAULT_MODEL, MAX_RETRIES
from trident.features.auxiliary.replies import MAX_ATTEMPTS, MAX_FAILED_PAIRS, format_prompt

API_KEY = "sk-test-0123456789"
VALID_REPLY = "1. Vivid\n2. Noisy\n3. Flat"
EXPECTED_WORDS = dict.fromkeys(SEEN, ("vivid", "noisy", "flat"))
SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_error(status, code, message="Request failed.", **fields):
    return status, {"error": {"message": message, "code": code, **fields}}


def get_questions(server):
    return [request["messages"][0]["content"] for request in server.requests]


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = request["messages"][0]["content"]
        self.server.requests.append(request | {"key": self.headers["Authorization"]})
        response = self.server.respond(question, get_questions(self.server).count(question))
        if not isinstance(response, tuple):
            response = 200, {"choices": [{"message": {"role": "assistant", "content": response}}]}
        status, body = response
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """`server.respond(question, request_count)` returns the content, or `(status, body)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.requests, server.respond = [], lambda *_: VALID_REPLY
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def collect(server, models, photos_without_auxiliary):
    def collect_attributes(dataset=None, **options):
        sources = Sources(**models | {"aux_url": server.url} | options)
        dataset = dataset or load_dataset(str(photos_without_auxiliary))
        return collect_auxiliary_attributes(dataset, sources)

    return collect_attributes


@pytest.fixture
def run_prepare(server, models, photos_without_auxiliary, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    options = models | {"dataset": photos_without_auxiliary, "aux_concurrency": 1}
    return lambda: run_command("prepare", **options)


def test_pairs_are_requested_concurrently_and_once(collect, server, capsys):
    barrier = threading.Barrier(len(SEEN), timeout=30)
    server.respond = lambda *_: (barrier.wait(), VALID_REPLY)[1]
    assert collect().words == collect().words == EXPECTED_WORDS
    assert [request["model"] for request in server.requests] == [DEFAULT_MODEL] * len(SEEN)
    assert f"{len(SEEN)} requests" in capsys.readouterr().err


def test_adjectives_accumulate_across_attempts(collect, server):
    replies = ["I'm sorry, I cannot.", None, "1. Vivid 2. Vivid 3. Noisy", "noisy, flat, dull"]
    server.respond = lambda *_: replies[(len(server.requests) - 1) % 4]
    assert collect(aux_concurrency=1).words == EXPECTED_WORDS
    questions = get_questions(server)
    assert questions[::4] == [format_prompt(pair) for pair in sorted(SEEN)]
    assert len(set(questions)) == len(questions), "a greedy server would repeat its reply"


def test_failed_pair_is_reported_and_not_requested_again(collect, server):
    server.respond = lambda question, _: "1. Red" if "red plain" in question else VALID_REPLY
    auxiliary = collect()
    assert set(auxiliary.words) == set(SEEN) - {("red", "plain")}
    assert auxiliary.model == DEFAULT_MODEL
    assert f"1 of the {len(SEEN)} seen pairs ('red plain')" in auxiliary.note
    assert collect() == auxiliary
    assert len(server.requests) == len(SEEN) - 1 + MAX_ATTEMPTS


@pytest.mark.parametrize("response", ["", [], (200, {"choices": []})])
def test_empty_reply_is_not_cached(response, collect, server):
    server.respond = lambda *_: response
    assert collect().words == {}
    server.respond = lambda *_: VALID_REPLY
    assert collect().words == EXPECTED_WORDS


def test_requests_stop_after_max_failed_pairs(collect, server, photos_without_auxiliary):
    dataset = load_dataset(str(photos_without_auxiliary))
    pairs = tuple(("red", f"object {index}") for index in range(2 * MAX_FAILED_PAIRS))
    dataset = replace(dataset, train=replace(dataset.train, pairs=pairs))
    server.respond = lambda *_: "I cannot."
    for _ in range(2):
        assert "too few usable adjectives" in collect(dataset, aux_concurrency=1).note
    assert len(server.requests) == MAX_FAILED_PAIRS * MAX_ATTEMPTS


def test_request_sets_no_token_limit(collect, server):
    server.respond = lambda *_: f"<think>{'Dull, grey or plain? ' * 200}</think>{VALID_REPLY}"
    assert collect().words == EXPECTED_WORDS
    assert {name for request in server.requests for name in request} == {"model", "messages", "key"}


def test_prepare_reads_text_parts_of_list_content(run_prepare, collect, server):
    server.respond = lambda *_: [
        {"type": "thinking", "thinking": [{"type": "text", "text": "1. Dull\n2. Grey\n"}]},
        {"type": "text", "text": VALID_REPLY[:12]},
        {"type": "text", "text": VALID_REPLY[12:]},
    ]
    assert run_prepare() == 0
    assert collect().words == EXPECTED_WORDS
    assert len(server.requests) == len(SEEN)


def test_default_model_is_not_deprecated():
    current, _, deprecated = Path(chat_model.__file__).read_text().partition("Deprecated values")
    assert f'"{DEFAULT_MODEL}"' in current
    assert '"gpt-3.5-turbo"' in deprecated
    assert f'"{DEFAULT_MODEL}"' not in deprecated


def test_rate_limit_is_retried(collect, server):
    rate_limit = make_error(429, "rate_limit_exceeded", "See billing to raise your limit.")
    server.respond = lambda _, request_count: rate_limit if request_count < 3 else VALID_REPLY
    assert collect().words == EXPECTED_WORDS
    assert len(server.requests) == 3 * len(SEEN)


def test_prepare_reports_persistent_server_error(run_prepare, server, capsys):
    server.respond = lambda *_: (503, b"<html>Unavailable</html>")
    assert run_prepare() == 1
    assert "503" in capsys.readouterr().err
    assert len(server.requests) == 1 + MAX_RETRIES


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (make_error(401, "invalid_api_key", f"Incorrect key {API_KEY}"), "rejected the API key"),
        (make_error(404, "model_not_found", f"Not found for {API_KEY}"), "may be retired"),
        (make_error(400, "model_decommissioned"), "may be retired"),
        (make_error(400, "unsupported_value", "Invalid role."), "(400: Invalid role.)"),
        (make_error(403, None, "Region not supported."), "(403: Region not supported.)"),
        ((404, {"detail": "Not Found"}), "Check --aux-url"),
        (make_error(429, "insufficient_quota"), "is exhausted"),
        (make_error(429, None, type="insufficient_quota"), "is exhausted"),
        (make_error(429, "credit_balance_exhausted"), "is exhausted"),
        (make_error(429, "project_spend_limit_exceeded"), "is exhausted"),
        (make_error(400, "billing_hard_limit_reached"), "is exhausted"),
        (make_error(402, 402), "is exhausted"),
        (make_error(200, "credit_balance_exhausted"), "is exhausted"),
        ((200, {"hello": "world"}), "did not return a chat completion"),
        ((200, {"choices": [{"message": None}]}), "did not return a chat completion"),
        ((200, b"<html>Sign in</html>"), "did not return a chat completion"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value[0]),
)
def test_prepare_stops_on_fatal_error_without_retry(response, message, run_prepare, server, capsys):
    server.respond = lambda *_: response
    assert run_prepare() == 2
    output = capsys.readouterr().err
    assert message in output
    assert ("retired" in output) == ("retired" in message)
    assert API_KEY not in output
    assert len(server.requests) == 1


def test_replies_survive_error_and_truncated_line(collect, server, cache_directory):
    error = make_error(429, "insufficient_quota")
    server.respond = lambda *_: VALID_REPLY if len(server.requests) <= 2 else error
    with pytest.raises(InputError):
        collect(aux_concurrency=1)
    [path] = cache_directory.glob("auxiliary/*.jsonl")
    path.write_bytes(path.read_bytes() + b'\n{"prompt": "trunc')
    server.respond = lambda *_: VALID_REPLY
    assert collect().words == collect().words == EXPECTED_WORDS
    assert len(server.requests) == len(SEEN) + 1


def test_api_key_is_sent_but_not_stored(run_prepare, server, cache_directory, capsys):
    assert run_prepare() == 0
    assert server.requests[0]["key"] == f"Bearer {API_KEY}"
    assert API_KEY not in "".join(capsys.readouterr())
    paths = [path for path in cache_directory.rglob("*") if path.is_file()]
    assert not any(API_KEY.encode() in path.read_bytes() for path in paths)


@pytest.mark.parametrize(
    "url", [f"http://me:{API_KEY}@localhost/v1", f"http://localhost/v1?key={API_KEY}", API_KEY]
)
def test_url_that_may_contain_secret_is_rejected(url):
    with pytest.raises(InputError) as raised:
        Sources(aux_url=url)
    assert API_KEY not in str(raised.value)


def test_aux_file_overrides_dataset_and_llm(collect, server, photos, tmp_path):
    (path := tmp_path / "words.jsonl").write_text(
        '{"dark_blue columns": ["deep", "barred", "cold"]}'
    )
    override = {("dark_blue", "columns"): ("deep", "barred", "cold")}
    assert collect(aux_file=str(path)).words == EXPECTED_WORDS | override
    assert len(server.requests) == len(SEEN) - 1
    dataset = load_dataset(str(photos))
    assert collect(dataset, aux_file=str(path)).words == dict(dataset.auxiliary) | override


def test_missing_api_key_disables_smoothing_with_warning(collect, server):
    auxiliary = collect(aux_url=None)
    assert (auxiliary.words, auxiliary.model, server.requests) == ({}, None, [])
    assert auxiliary.note.startswith("Labels are not smoothed, because there is no LLM")


def test_explicit_model_requires_api_key(collect):
    with pytest.raises(InputError, match="OPENAI_API_KEY") as raised:
        collect(aux_url=None, aux_model=DEFAULT_MODEL)
    assert check_auxiliary_source(Sources(aux_model=DEFAULT_MODEL), "cgqa") == [str(raised.value)]


@pytest.mark.parametrize("aux_model", ["gpt-3.5-turbo", None])
def test_release_1_replies_need_no_api_key(collect, cache_directory, aux_model):
    words = ("old", "dull", "worn")
    records = [
        {"format": 1, "prompt": prompt, "words": words, "question": prompt, "reply": ""}
        for prompt in map(format_prompt, SEEN)
    ]
    path = cache_directory / "auxiliary/adfd2dd290e79593dd75e498.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text("\n".join(map(json.dumps, records)))
    expected = Auxiliary(dict.fromkeys(SEEN, words), "gpt-3.5-turbo", None)
    assert collect(aux_url=None, aux_model=aux_model) == expected


def test_truncated_release_1_replies_are_requested_again(collect, server, cache_directory):
    server.respond = lambda *_: "<think>Let me"
    assert collect().words == {}
    [path] = cache_directory.glob("auxiliary/*.jsonl")
    path.write_text(re.sub(r', "at": [\d.]+', "", path.read_text()))
    server.respond = lambda *_: VALID_REPLY
    assert collect().words == EXPECTED_WORDS


def test_earliest_reply_takes_precedence(collect, server):
    first = collect()
    server.respond = lambda *_: "1. Late 2. Other 3. New"
    assert collect(aux_model="gpt-3.5-turbo").words != first.words
    assert collect() == collect(aux_url=None) == first


@pytest.mark.parametrize(
    ("response", "expected_problem"),
    [
        (make_error(404, "model_not_found"), "may be retired"),
        ("", "returned an empty reply. For a reasoning model"),
        ("<think>Red, round, and", "replied '<think>Red"),
        (VALID_REPLY, None),
    ],
)
def test_probe_requires_usable_reply(server, models, response, expected_problem):
    server.respond = lambda *_: response
    problems = check_auxiliary_source(Sources(**models, aux_url=server.url), "cgqa")
    assert len(problems) == bool(expected_problem)
    assert all(expected_problem in problem for problem in problems)


def test_probe_runs_despite_partial_cache(collect, server, models):
    collect()
    server.respond = lambda *_: make_error(401, "invalid_api_key")
    assert check_auxiliary_source(Sources(**models, aux_url=server.url), "cgqa")


@pytest.fixture
def transformers_server_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", SMALL_CHAT_MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.mark.slow
def test_transformers_serve_supplies_adjectives(collect, transformers_server_url, cache_directory):
    url = transformers_server_url
    auxiliary = collect(aux_url=url, aux_model=SMALL_CHAT_MODEL, aux_concurrency=2)
    assert auxiliary.model == (SMALL_CHAT_MODEL if auxiliary.words else None)
    assert all(len(set(words)) == 3 for words in auxiliary.words.values())
    assert (auxiliary.note is None) == (len(auxiliary.words) == len(SEEN))

    [path] = cache_directory.glob("auxiliary/*.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines() if line]
    assert len(SEEN) <= len(records) <= len(SEEN) * MAX_ATTEMPTS
    assert all(word in record["reply"].lower() for record in records for word in record["words"])
