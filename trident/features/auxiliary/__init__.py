"""Auxiliary attributes: three adjectives for each seen pair, used for label smoothing.

In order of precedence they come from --aux-file, the dataset, cached replies and an LLM.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from trident.backbones.hub import pin_model
from trident.backbones.language_model import is_llava, load_chat_tokenizer
from trident.config.sweep import Sources
from trident.data.auxiliary_file import read_auxiliary
from trident.data.catalog import BENCHMARKS
from trident.data.dataset import AUXILIARY_PER_PAIR, Auxiliary, Dataset, Pair
from trident.errors import InputError, RunError
from trident.features.auxiliary.client import (
    API_KEY_VARIABLE,
    DEFAULT_MODEL,
    ChatClient,
    get_api_key,
)
from trident.features.auxiliary.replies import (
    ReplyCache,
    format_questions,
    parse_adjectives,
    query_local_model,
    query_server,
)
from trident.features.cache import RestoreFile, lock_cache_entry, skip_restore
from trident.features.jobs import JobRunner, run_jobs_locally

_FORMER_DEFAULT_MODEL = "gpt-3.5-turbo"  # retired, but its cached replies are still used
_PROBE_PAIR = ("ripe", "apple")


def collect_auxiliary_attributes(
    dataset: Dataset,
    sources: Sources,
    run_jobs: JobRunner = run_jobs_locally,
    restore_file: RestoreFile = skip_restore,
) -> Auxiliary:
    """Return the seen pairs' auxiliary attributes. An LLM, if configured, supplies missing ones."""
    seen_pairs, words = dataset.train.pairs, dict(dataset.auxiliary)
    if sources.aux_file:
        words |= read_auxiliary(Path(sources.aux_file), seen_pairs)
    llm_pairs = [pair for pair in seen_pairs if pair not in words]
    caches = _load_reply_caches(sources, restore_file) if llm_pairs else {}

    selected_caches, model = _select_caches(llm_pairs, caches), None
    if missing_pairs := set(llm_pairs).difference(selected_caches):
        if model := _select_model(sources):
            cache = caches[model]
            with lock_cache_entry(cache.path):
                cache.load_records()
                # Pairs that succeeded earlier show `query_server` that the model is usable.
                pairs = [p for p in seen_pairs if p in missing_pairs or cache.get_adjectives(p)]
                if _is_local_model(model, sources):
                    query_local_model(pairs, cache, run_jobs)
                else:
                    client = ChatClient(model, sources.aux_url)
                    query_server(pairs, cache, client, sources.aux_concurrency)
            selected_caches = _select_caches(llm_pairs, caches)
        elif sources.aux_model and not selected_caches:
            raise InputError(_format_missing_key_error(sources.aux_model))

    words |= {pair: cache.get_adjectives(pair) for pair, cache in selected_caches.items()}
    return Auxiliary(
        {pair: words[pair] for pair in seen_pairs if pair in words},
        ", ".join(sorted({cache.model for cache in selected_caches.values()})) or None,
        _format_warning([p for p in seen_pairs if p not in words], len(seen_pairs), model),
    )


def check_auxiliary_source(
    sources: Sources, benchmark_name: str, restore_file: RestoreFile = skip_restore
) -> list[str]:
    """Return the errors that collection would hit, before the benchmark is downloaded."""
    try:
        if sources.aux_file:
            read_auxiliary(Path(sources.aux_file), pairs=())
            return []
        cached_count = sum(map(len, _load_reply_caches(sources, restore_file).values()))
        if cached_count >= BENCHMARKS[benchmark_name].counts["train"][0]:
            return []
        if not (model := _select_model(sources)):
            if sources.aux_model and not cached_count:
                return [_format_missing_key_error(sources.aux_model)]
            return []
        if _is_local_model(model, sources):
            load_chat_tokenizer(pin_model(model))
            return []
        return _probe_server(ChatClient(model, sources.aux_url))
    except (InputError, RunError) as error:
        return [str(error)]


def _probe_server(client: ChatClient) -> list[str]:
    """Return an error message unless the server gives usable adjectives for `_PROBE_PAIR`."""
    adjectives: set[str] = set()
    with closing(client):
        for question in format_questions(_PROBE_PAIR):
            reply = client.request_reply(question)
            adjectives.update(parse_adjectives(reply, _PROBE_PAIR))
            if len(adjectives) >= AUXILIARY_PER_PAIR:
                return []
    outcome = f"replied {reply[:100]!r}" if reply else "returned an empty reply"
    return [
        f"Asked for {AUXILIARY_PER_PAIR} adjectives, {client.model} at {client.server} {outcome}. "
        "For a reasoning model, raise the server's token limit. Or choose another --aux-model."
    ]


def _load_reply_caches(sources: Sources, restore_file: RestoreFile) -> dict[str, ReplyCache]:
    """Load the replies of --aux-model, or else of every current and former default model."""
    models = [sources.aux_model] if sources.aux_model else [_FORMER_DEFAULT_MODEL, DEFAULT_MODEL]
    if not sources.aux_model:
        restore_file(path := ReplyCache(sources.word_model).path)
        if (path.exists() or not sources.word_vectors) and is_llava(pin_model(sources.word_model)):
            models.append(sources.word_model)
    caches = {model: ReplyCache(model) for model in models}
    for cache in caches.values():
        restore_file(cache.path)
        cache.load_records()
    return caches


def _select_caches(
    pairs: Sequence[Pair], caches: Mapping[str, ReplyCache]
) -> dict[Pair, ReplyCache]:
    """Map each pair to the cache that completed it first, so later replies change no sweep."""
    return {
        pair: min(complete_caches, key=lambda cache: cache.get_last_reply_time(pair))
        for pair in pairs
        if (complete_caches := [cache for cache in caches.values() if cache.get_adjectives(pair)])
    }


def _select_model(sources: Sources) -> str | None:
    """Return the model to query, or None if none is available."""
    if sources.aux_url or get_api_key():
        return sources.aux_model or DEFAULT_MODEL
    if sources.aux_model:
        return sources.aux_model if _is_local_model(sources.aux_model, sources) else None
    uses_llava = not sources.word_vectors and is_llava(pin_model(sources.word_model))
    return sources.word_model if uses_llava else None


def _is_local_model(model: str, sources: Sources) -> bool:
    # A Hub repository id contains a slash, and OpenAI's model names do not.
    return not sources.aux_url and ("/" in model or Path(model, "config.json").is_file())


def _format_missing_key_error(model: str) -> str:
    return (
        f"--aux-model={model} requires an API key. "
        f"Set {API_KEY_VARIABLE}, pass --aux-url, or omit --aux-model."
    )


def _format_warning(
    missing_pairs: Sequence[Pair], seen_pair_count: int, queried_model: str | None
) -> str | None:
    if not missing_pairs:
        return None
    summary = "Labels are not smoothed"
    if len(missing_pairs) < seen_pair_count:
        examples = ", ".join(repr(" ".join(pair)) for pair in missing_pairs[:3])
        summary += (
            f" for {len(missing_pairs):,} of the {seen_pair_count:,} seen pairs "
            f"({examples}{', …' if len(missing_pairs) > 3 else ''})"
        )
    if queried_model:
        return (
            f"{summary}, because {queried_model} gave too few usable adjectives; "
            "another --aux-model or an --aux-file can supply them."
        )
    return (
        f"{summary}, because there is no LLM to ask for adjectives; "
        f"{API_KEY_VARIABLE}, --aux-url or an --aux-file can supply them."
    )
