"""Reading and writing aux_label.jsonl, whose lines are `{"attribute object": [three words]}`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trident.data.dataset import AUXILIARY_PER_PAIR, Pair
from trident.data.diagnostics import ValidationReport, check_label_file_size
from trident.data.labels import format_prompt_text, normalize_label
from trident.files import read_text, write_text

AUXILIARY_FILE = Path("aux_label/aux_label.jsonl")
_EXAMPLE_LINE = '{"red shoe": ["bright", "glossy", "new"]}'


def read_auxiliary(path: Path, pairs: Iterable[Pair]) -> dict[Pair, tuple[str, ...]]:
    """Return the auxiliary attributes of those `pairs` that the file lists.

    `pairs` is needed because a key does not show where a multi-word attribute ends. A later line
    overrides an earlier one. Raises InputError with every invalid line.
    """
    report = ValidationReport()
    auxiliary = collect_auxiliary(path, pairs, report)
    report.raise_errors()
    return auxiliary


def collect_auxiliary(
    path: Path, pairs: Iterable[Pair], report: ValidationReport
) -> dict[Pair, tuple[str, ...]]:
    """Like `read_auxiliary`, but add errors to `report` instead of raising them."""
    words_by_key: dict[str, tuple[str, ...]] = {}
    with report.collect_errors():
        check_label_file_size(path)
        for line_number, line in enumerate(read_text(path).split("\n"), 1):
            try:
                words_by_key |= _parse_line(line)
            except (ValueError, RecursionError) as error:
                cause = f"invalid JSON ({error.msg})" if hasattr(error, "msg") else error
                message = f"{cause}. Each line must be like {_EXAMPLE_LINE}."
                report.add_error("invalid auxiliary lines", f"{path}:{line_number}", message)
    words_by_normalized_key = {_normalize_key(key): words for key, words in words_by_key.items()}
    keys = {pair: " ".join(pair) for pair in pairs}
    return {
        pair: words
        for pair, key in keys.items()
        if (words := words_by_key.get(key) or words_by_normalized_key.get(_normalize_key(key)))
    }


def write_auxiliary(path: Path, auxiliary: Mapping[Pair, Sequence[str]]) -> None:
    """Write one line for each pair in `auxiliary`."""
    entries = ({" ".join(pair): list(words)} for pair, words in auxiliary.items())
    write_text(path, "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries))


def _parse_line(line: str) -> dict[str, tuple[str, ...]]:
    entry = json.loads(line.strip() or "{}")
    if not isinstance(entry, dict):
        raise ValueError("not a JSON object")
    for key, words in entry.items():
        if not isinstance(words, list) or not all(
            isinstance(word, str) and normalize_label(word) for word in words
        ):
            raise ValueError(f"{key!r} must have a list of words")
        if len(words) < AUXILIARY_PER_PAIR:
            raise ValueError(f"{key!r} has {len(words)} of the {AUXILIARY_PER_PAIR} words required")
    return {
        normalize_label(key): tuple(map(normalize_label, words[:AUXILIARY_PER_PAIR]))
        for key, words in entry.items()
    }


def _normalize_key(key: str) -> str:
    return format_prompt_text(key.replace("+", " "))
