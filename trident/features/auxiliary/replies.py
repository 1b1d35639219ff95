"""Prompting a model for auxiliary attributes, and parsing and caching its replies."""

import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Lock
from typing import Any, cast

import numpy as np
from tqdm import tqdm

from trident.backbones.hub import PinnedModel, pin_model
from trident.backbones.language_model import get_chat_model
from trident.backbones.towers import release_model_memory
from trident.data.dataset import AUXILIARY_PER_PAIR, Pair
from trident.data.labels import format_prompt_text
from trident.features.auxiliary.client import ChatClient
from trident.features.jobs import Arrays, JobRunner
from trident.files import CACHE_FORMAT, compute_content_key, get_cache_directory

# One suffix per attempt, because a model tends to repeat its reply to an identical question.
_ATTEMPT_SUFFIXES = (
    "",
    " Each must be a different word.",
    " Then give 5 more, all different. Answer with a numbered list of single words.",
    " Then give 7 more, all different. Answer with only the words, separated by commas.",
)
MAX_ATTEMPTS = len(_ATTEMPT_SUFFIXES)

_WORD = r"[^\W\d_]+(?:-[^\W\d_]+)*"
_ENTRY = re.compile(rf"{_WORD}(?: {_WORD})?")  # "ripe", "sun-dried", "bright red"
_LIST_MARKER = re.compile(r"(?:^|\s)\(?\d{1,2}[.):]\s*|^\s*[-*•]\s+", re.MULTILINE)
_EXPLANATION = re.compile(r":|\s[-–—]\s|[–—(]|\.\s")
_PREAMBLE = re.compile(r".*(?::|\b(?:are|is|be|as|includes?|looks?|appears?)\b)")
_SEPARATOR = re.compile(r"[,;，、]|\b(?:and|or)\b")
_REFUSAL = re.compile(r"\b(sorry|apologi[sz]e|as an ai|unable to|i (can ?not|can't|won't|don't))\b")
_STOP_WORDS = set(
    re.findall(
        r"\w+",
        """a an the this that these it its i you your my we of in on to for with is are and or
        not no yes sure certainly course okay ok here well please thanks thank hello hi however
        enjoy also etc none null unknown adjective adjectives photo photos image picture visual
        feature features describe word words answer example""",
    )
)

MAX_FAILED_PAIRS = 20  # a server is no longer queried if this many pairs fail and none succeeds
PAIRS_PER_JOB = 128


def format_prompt(pair: Pair) -> str:
    """Return the paper's prompt. It is also the key of the pair's cached replies."""
    phrase = " ".join(format_prompt_text(label) for label in pair)
    article = "an" if phrase[0] in "aeiou" else "a"
    return (
        f"Please give me {AUXILIARY_PER_PAIR} adjectives that can describe "
        f"the visual feature of a photo of {article} {phrase} well."
    )


def format_questions(pair: Pair) -> list[str]:
    """Return the question for each of the `MAX_ATTEMPTS` attempts."""
    return [format_prompt(pair) + suffix for suffix in _ATTEMPT_SUFFIXES]


def parse_adjectives(reply: str, pair: Pair) -> list[str]:
    """Return the distinct adjectives in `reply`, in order, without the words of `pair`."""
    text = reply.lower().replace("’", "'").rpartition("</think>")[2]
    if "<think>" in text or _REFUSAL.search(text):
        return []
    text = re.sub(r"\*\*|[`\"“”\[\]]|(?<!\w)'|'(?!\w)", "", text)
    pair_words = {word for label in pair for word in re.findall(_WORD, format_prompt_text(label))}
    excluded_words = pair_words | _STOP_WORDS
    entries = dict.fromkeys(entry.strip(" \t\r.,;!*_") for entry in _split_entries(text))
    return [e for e in entries if _ENTRY.fullmatch(e) and excluded_words.isdisjoint(e.split())]


def _split_entries(text: str) -> list[str]:
    """Split a list with markers, a list with one entry per line, or lists within sentences."""
    if items := _LIST_MARKER.split(text)[1:]:
        heads = (_EXPLANATION.split(item.partition("\n")[0])[0] for item in items)
        return [entry for head in heads for entry in _split_inline_list(head) or [head]]
    lines = [line for line in text.splitlines() if line.strip() and line.rstrip()[-1] != ":"]
    line_heads = [_EXPLANATION.split(line)[0] for line in lines]
    if len(lines) >= AUXILIARY_PER_PAIR and all(len(head.split()) <= 2 for head in line_heads):
        return line_heads
    clauses = (_PREAMBLE.sub("", sentence, count=1) for sentence in re.split(r"[.!?\n]", text))
    return [entry for clause in clauses for entry in _split_inline_list(clause)]


def _split_inline_list(text: str) -> list[str]:
    """Split "a, b and c". Return nothing for prose, which has items of more than two words."""
    items = [item for item in _SEPARATOR.split(text) if item.strip()]
    is_list = len(items) > 1 and all(len(item.split()) <= 2 for item in items)
    return items if is_list else []


class ReplyCache:
    """All replies of one model, for any dataset, in a JSON Lines file."""

    def __init__(self, model: str) -> None:
        self.model = model
        # A server's URL or a directory's path may change, so neither is part of the key.
        is_local = (Path(model).expanduser() / "config.json").is_file()
        key = compute_content_key(pin_model(model).revision if is_local else model)
        self.path = get_cache_directory() / "auxiliary" / f"{key}.jsonl"
        self._records_by_prompt: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._lock = Lock()

    def __len__(self) -> int:
        """Return the number of pairs that have a reply."""
        return len(self._records_by_prompt)

    def load_records(self) -> None:
        self._records_by_prompt.clear()
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # a line that a crash truncated
                record = json.loads(line)
                self._records_by_prompt[record["prompt"]].append(record)

    def add_reply(self, pair: Pair, question: str, reply: str) -> None:
        record = {
            "format": CACHE_FORMAT,
            "prompt": format_prompt(pair),
            "words": parse_adjectives(reply, pair),
            "question": question,
            "reply": reply,
            "at": time.time(),
        }
        with self._lock, self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(record))  # the newline terminates a truncated last line
            self._records_by_prompt[format_prompt(pair)].append(record)

    def get_adjectives(self, pair: Pair) -> tuple[str, ...]:
        """Return `AUXILIARY_PER_PAIR` adjectives, or none if all replies together have fewer."""
        records = self._get_records(pair)
        words = tuple(dict.fromkeys(word for record in records for word in record["words"]))
        return words[:AUXILIARY_PER_PAIR] if len(words) >= AUXILIARY_PER_PAIR else ()

    def get_last_reply_time(self, pair: Pair) -> float:
        return max(record.get("at", 0.0) for record in self._get_records(pair))

    def get_pending_questions(self, pair: Pair) -> list[str]:
        """Return the questions without a cached reply, or none if `pair` has its adjectives."""
        if self.get_adjectives(pair):
            return []
        # Records without "at" are from release 0.1, whose token limit could truncate a reply.
        answered = {record["question"] for record in self._get_records(pair) if "at" in record}
        return [question for question in format_questions(pair) if question not in answered]

    def _get_records(self, pair: Pair) -> list[dict[str, Any]]:
        return self._records_by_prompt.get(format_prompt(pair), [])


def query_server(
    pairs: Sequence[Pair], cache: ReplyCache, client: ChatClient, concurrency: int
) -> None:
    """Send the pending questions about `pairs` through `client`, and add the replies to `cache`."""
    stop_event = Event()
    pending_pairs = [pair for pair in pairs if cache.get_pending_questions(pair)]
    succeeded_pairs = {pair for pair in pairs if cache.get_adjectives(pair)}
    failed_pairs = set(pairs).difference(pending_pairs, succeeded_pairs)

    def has_too_many_failures() -> bool:
        return len(failed_pairs) >= MAX_FAILED_PAIRS and not succeeded_pairs

    def query_pair(pair: Pair) -> None:
        if has_too_many_failures():
            return
        try:
            for question in cache.get_pending_questions(pair):
                if stop_event.is_set() or cache.get_adjectives(pair):
                    break
                # An empty reply is a server fault. It is not cached, so a later command retries.
                if reply := client.request_reply(question):
                    cache.add_reply(pair, question, reply)
        except BaseException:
            stop_event.set()
            raise
        (succeeded_pairs if cache.get_adjectives(pair) else failed_pairs).add(pair)

    if not pending_pairs or has_too_many_failures():
        return
    print(
        f"Asking {client.model} at {client.server} for auxiliary attributes: "
        f"{len(pending_pairs):,} requests, and up to {MAX_ATTEMPTS - 1} more for a pair whose "
        "reply is unusable.",
        file=sys.stderr,
    )
    with closing(client), ThreadPoolExecutor(concurrency) as pool:
        try:
            results = pool.map(query_pair, pending_pairs)
            list(tqdm(results, "Auxiliary attributes", len(pending_pairs), unit=" pairs"))
        finally:
            stop_event.set()  # requests in flight are billed, so they complete and are cached


@dataclass(frozen=True)
class ChatJob:
    """Queries a local model until each pair has enough adjectives, up to `MAX_ATTEMPTS` times."""

    model: PinnedModel
    pairs: tuple[Pair, ...]

    @property
    def key(self) -> str:
        return compute_content_key("chat", self.model.revision, self.pairs)

    def run(self) -> Arrays:
        """Return three parallel arrays: `rows` (indices in `pairs`), `questions` and `replies`."""
        adjectives: list[set[str]] = [set() for _ in self.pairs]
        exchanges: list[tuple[int, str, str]] = []
        for attempt in range(MAX_ATTEMPTS):
            rows = [row for row, words in enumerate(adjectives) if len(words) < AUXILIARY_PER_PAIR]
            questions = [format_questions(self.pairs[row])[attempt] for row in rows]
            replies = get_chat_model(self.model).generate_replies(questions)
            for row, question, reply in zip(rows, questions, replies, strict=True):
                adjectives[row].update(parse_adjectives(reply, self.pairs[row]))
                exchanges.append((row, question, reply))
        columns = map(np.array, zip(*exchanges, strict=True))
        return dict(zip(("rows", "questions", "replies"), columns, strict=True))


def query_local_model(pairs: Sequence[Pair], cache: ReplyCache, run_jobs: JobRunner) -> None:
    """Run `cache.model` on those of `pairs` with pending questions, and cache the replies."""
    if not (pending_pairs := [pair for pair in pairs if cache.get_pending_questions(pair)]):
        return
    print(f"Asking {cache.model} for auxiliary attributes, with no API key.", file=sys.stderr)
    model = pin_model(cache.model)
    jobs = [
        ChatJob(model, tuple(pending_pairs[start : start + PAIRS_PER_JOB]))
        for start in range(0, len(pending_pairs), PAIRS_PER_JOB)
    ]
    try:
        with tqdm(desc="Auxiliary attributes", total=len(pending_pairs), unit=" pairs") as progress:
            for job, arrays in run_jobs(jobs):
                job_pairs = cast(ChatJob, job).pairs
                columns = (arrays[name].tolist() for name in ("rows", "questions", "replies"))
                for row, question, reply in zip(*columns, strict=True):
                    cache.add_reply(job_pairs[row], question, reply)
                progress.update(len(job_pairs))
    finally:
        get_chat_model.cache_clear()
        release_model_memory()
