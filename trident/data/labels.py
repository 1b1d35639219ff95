"""Normalising attribute and object labels, and recognising missing values among them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from statistics import median

from trident.data.dataset import Pair
from trident.errors import InputError

# A dot between digits is a decimal point, as in "1.5 litre".
_WORD_SEPARATOR = re.compile(r"_|(?<!\d)\.|\.(?!\d)")
# Pasted text can contain soft hyphens, zero-width spaces, direction marks and byte-order marks.
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\ufeff"))

# Compared in lower case and without punctuation, so "na" also matches N/A, #N/A and <NA>.
_MISSING_WORDS = re.compile(
    r"na|nan|nat|none|nonetype|null|nil|undefined|unknown|unspecified|missing|tbd|unlabell?ed"
    r"|no(label|data|value)|not(available|applicable|specified|set|known|given|provided)"
    r"|(np|numpy|float|math|npfloat(32|64))nan|pd(na|nat)"
)
# What spreadsheets, databases, C and JavaScript print for a missing value.
_MISSING_SYMBOLS = re.compile(
    r"""[-‐-―−?_./*\s]*|\\N|[(<\[](blank|empty)[)>\]]|\[\]|\{\}|\(\)|""|''|\[object Object\]"""
    r"|#(VALUE!|REF!|NAME\?|NUM!|DIV/0!|ERROR!|SPILL!|CALC!|N/A N/A)|-?1\.#(IND|QNAN)",
    re.IGNORECASE,
)
# Missing-value markers that are also real labels: a pattern can be "none", and "nan" is a bread.
_AMBIGUOUS_ATTRIBUTES = frozenset({"none", "None", "missing", "Missing"})
_AMBIGUOUS_OBJECTS = frozenset({"nan", "Nan"})


@lru_cache(maxsize=1 << 16)
def normalize_label(label: str) -> str:
    """Remove invisible characters and extra whitespace from `label`, and convert it to NFC."""
    return " ".join(unicodedata.normalize("NFC", label.translate(_INVISIBLE_CHARACTERS)).split())


def format_prompt_text(label: str) -> str:
    """Return `label` as plain words for a language model: "Boots.Ankle" is "boots ankle"."""
    return normalize_label(_WORD_SEPARATOR.sub(" ", label)).lower() or label


def get_label_key(label: str) -> str:
    """Return a key that is equal for labels that differ only in case, width or word separators."""
    return unicodedata.normalize("NFKC", format_prompt_text(label)).casefold()


def create_word_translator(words: Collection[str]) -> Callable[[str], str | None]:
    """Return a function that maps a label to its spelling in `words`, or to None if absent."""
    spellings = {get_label_key(word): word for word in words} | {word: word for word in words}
    return lambda label: spellings.get(label) or spellings.get(get_label_key(label))


def format_pair(pair: Pair) -> str:
    """Return `pair` in quotes, for a message."""
    return repr(" ".join(pair))


def split_words(name: str) -> list[str]:
    """Split a column or directory name into lower-case words and numbers, also at camelCase."""
    return re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=1 << 16)
def is_missing_value(text: str) -> bool:
    """Return whether `text` is empty or a missing-value marker, such as N/A or null."""
    return bool(
        _MISSING_SYMBOLS.fullmatch(text)
        or _MISSING_WORDS.fullmatch(re.sub(r"[\W_]", "", text).lower())
    )


def escape_label(label: str) -> str:
    """Prefix an apostrophe if `label` is a word that would be read as a missing value."""
    return f"'{label}" if label.isalpha() and is_missing_value(label) else label


def resolve_missing_labels(pairs: Sequence[Pair], source: object) -> dict[Pair, Pair]:
    """Map each pair that has both labels to its unescaped form. Omit the other pairs.

    `pairs` has one entry per image. Raises InputError, naming `source`, if a marker that is also a
    real word is frequent enough to be a label.
    """
    attribute_counts, object_counts = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    # A word that occurs in both columns is a missing-value marker, not an attribute and an object.
    ambiguous_attributes = _AMBIGUOUS_ATTRIBUTES - object_counts.keys()
    ambiguous_objects = _AMBIGUOUS_OBJECTS - attribute_counts.keys()
    attributes = _resolve_column(attribute_counts, ambiguous_attributes, "attribute", source)
    objects = _resolve_column(object_counts, ambiguous_objects, "object", source)
    return {
        (attribute, object_): (attributes[attribute], objects[object_])
        for attribute, object_ in pairs
        if attribute in attributes and object_ in objects
    }


def _resolve_column(
    counts: Mapping[str, int], ambiguous_words: Collection[str], role: str, source: object
) -> dict[str, str]:
    """Map each value in `counts` that is a label to its unescaped form."""
    labels = {}
    for value in counts:
        if not is_missing_value(value):
            labels[value] = value
        elif value == escape_label(value[1:]) and value:
            labels[value] = value[1:]
    median_count = median([counts[value] for value in labels] or [0])
    for word in sorted(ambiguous_words):
        if word in counts and counts[word] >= median_count / 2:
            raise InputError(
                f"{source}: {counts[word]:,} images have the {role} {word!r}. Is that a label or "
                f"a missing value? To keep it as a label, write it with a leading apostrophe "
                f"({escape_label(word)}) or rename it. To skip those images, write NA."
            )
    return labels
