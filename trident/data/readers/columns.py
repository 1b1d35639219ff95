"""Assigning roles to a table's columns, and reading the split that its columns define."""

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trident.data.dataset import HOLDOUT_NAMES, parse_split_name
from trident.data.labels import is_missing_value, split_words
from trident.errors import InputError

REQUIRED_ROLES = ("image", "attribute", "object")

# The normalised column names that each role accepts, in order of preference.
_DEFAULT_NAMES = {
    "image": "image imagepath imagefile path filepath file filename imagename img photo picture "
    "imageid imageurl url id imagefilename",
    "attribute": "attribute attr state adjective",
    "object": "object obj noun",
    "set": "set split subset partition",
    "group": "group groupid",
}
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "x", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
# Words that do not change what a split column means, as in is_training_image and fold_id.
_FILLER_WORD = re.compile(
    r"is|in|for|used?|as|flag|mask|image|img|sample|row|data|dataset|set|id|idx|index|num|number"
    r"|name|type|k|cv|or|official|\d+"
)
_PARTITION_WORD = re.compile(r"(k|cv)?folds?|splits?|partition|subset")
# A column named "val" or "valid" with more distinct values than this holds prices or dates.
_MAX_SPLIT_VALUES = 20
_SPLIT_COLUMN_FIX = "add a 'set' column with train, val and test"


def parse_columns_option(option: str | None) -> dict[str, str]:
    """Map each required role to the column name that the `--columns` value `option` gives it."""
    if option is None:
        return {}
    names = [name.strip() for name in next(csv.reader([" ".join(option.splitlines())]), [])]
    if not len(names) == len(set(filter(None, names))) == len(REQUIRED_ROLES):
        raise InputError(
            "--columns needs three different column names, as IMAGE,ATTRIBUTE,OBJECT, "
            f"not {option!r}."
        )
    return dict(zip(REQUIRED_ROLES, names, strict=True))


def get_columns_suffix(option: str | None) -> str:
    """Return a file name suffix that identifies the label columns; empty for the default ones."""
    names = {
        role: normalize_column_name(name) for role, name in parse_columns_option(option).items()
    }
    names.pop("image", None)
    if all(name in _DEFAULT_NAMES[role].split() for role, name in names.items()):
        return ""
    return "." + "-".join(name[:20] for name in names.values())


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without punctuation or a plural s."""
    return re.sub(r"[\W_]", "", name).lower().removesuffix("s")


def find_columns(header: Sequence[str], explicit_names: Mapping[str, str]) -> dict[str, int]:
    """Map each role to its column index. Roles not in `explicit_names` use the default names."""
    exact_indices = {name.strip(): index for index, name in enumerate(header)}
    indices = {
        normalize_column_name(name): index for index, name in enumerate(header) if name.strip()
    }
    columns = {
        role: index
        for role, name in explicit_names.items()
        if (index := exact_indices.get(name, indices.get(normalize_column_name(name)))) is not None
    }
    for role, names in _DEFAULT_NAMES.items():
        candidates = [indices[name] for name in names.split() if name in indices]
        candidates = [index for index in candidates if index not in columns.values()]
        if candidates and role not in explicit_names:
            columns[role] = candidates[0]
    return columns


def require_columns(
    location: str, header: Sequence[str], explicit_names: Mapping[str, str]
) -> dict[str, int]:
    """Like `find_columns`, but raise InputError if a required column is absent or duplicated."""
    columns = find_columns(header, explicit_names)
    if absent := [explicit_names.get(role, role) for role in REQUIRED_ROLES if role not in columns]:
        listing = ", ".join(repr(name[:40]) for name in header[:20]) or "none"
        raise InputError(
            f"{location}: no column is named {' or '.join(absent)}. Columns found: {listing}. "
            "Name three columns with --columns IMAGE,ATTRIBUTE,OBJECT, or use the header "
            "image,attribute,object."
        )
    names = list(map(normalize_column_name, header))
    for role, index in columns.items():
        if names.count(names[index]) > 1:
            raise InputError(f"{location}: two columns are named {role!r}. Remove or rename one.")
    return columns


@dataclass(frozen=True)
class SplitFlags:
    """Boolean columns, such as is_train and is_valid, that together assign each row a split."""

    header: Sequence[str]
    split_by_index: Mapping[int, str]  # column index -> the split of the rows that are true there
    default_split: str | None  # the split of a row that is false in every column
    sparse_indices: Collection[int]  # the columns in which an empty cell means false

    def get_split(self, cells: Sequence[str]) -> str:
        """Return the split of the row `cells`. Raise ValueError if the flags do not define one."""
        splits = set()
        for index, split in self.split_by_index.items():
            cell = cells[index] if index < len(cells) else ""
            if cell.lower() not in _BOOLEANS and (cell or index not in self.sparse_indices):
                raise ValueError(f"{self.header[index]} is {cell!r}. It must be true or false.")
            if _BOOLEANS.get(cell.lower()):
                splits.add(split)
        if not splits and self.default_split:
            return self.default_split
        if len(splits) != 1:
            names = ", ".join(self.header[index] for index in self.split_by_index)
            raise ValueError(
                f"exactly one of {names} must be true. Fix it, or {_SPLIT_COLUMN_FIX}."
            )
        return splits.pop()


def find_split_flags(
    location: str, header: Sequence[str], rows: Sequence[Sequence[str]], used: Collection[int]
) -> SplitFlags | None:
    """Return the Boolean split columns among those not in `used`, or None if there are none.

    Raises InputError for a column that seems to define a split in any other way. Ignoring it would
    train on images that the user held out.
    """
    split_by_index, sparse_indices = {}, set()
    for index, name in enumerate(header):
        if index in used:
            continue
        cells = [row[index].lower() if index < len(row) else "" for row in rows]
        if len(values := set(cells)) < 2:
            continue
        if _has_split_names(values):
            raise InputError(
                f"{location}: the column {name!r} has split names. Rename it to 'set'."
            )
        words = split_words(re.sub(r"(?i)(hold|held)[\W_]out", r"\1out", name))
        words = [word for word in words if not _FILLER_WORD.fullmatch(word)]
        splits = {split for word in words if (split := _parse_split_word(word))}
        has_other_words = not words or not all(
            _parse_split_word(word) or _PARTITION_WORD.fullmatch(word) for word in words
        )
        # With other words, as in exclude_from_training, the meaning of a true cell is unknown.
        if has_other_words and not (
            splits and all(value in _BOOLEANS or is_missing_value(value) for value in values)
        ):
            continue
        true_count = sum(_BOOLEANS.get(cell, False) for cell in cells)
        is_boolean = sum(cell in _BOOLEANS or not cell for cell in cells) > len(cells) / 2
        # A mostly true is_valid column probably means "this row is correct".
        is_quality_flag = words[-1].endswith("valid") and true_count > len(cells) / 2
        is_ambiguous = has_other_words or is_quality_flag
        if len(splits) == 1 and is_boolean and true_count and not is_ambiguous:
            split_by_index[index] = splits.pop()
            if not any(_BOOLEANS.get(value) is False for value in values):
                sparse_indices.add(index)
        elif len(values) <= _MAX_SPLIT_VALUES or any(map(_PARTITION_WORD.fullmatch, words)):
            raise InputError(
                f"{location}: does the column {name!r} define a split? If so, "
                f"{_SPLIT_COLUMN_FIX}. If not, rename or remove it."
            )
    if not split_by_index:
        return None
    # A single held-out split is the test split. Validation is then taken from the training rows.
    has_test = not {"test", "holdout"}.isdisjoint(split_by_index.values())
    holdout_split = "val" if "test" in split_by_index.values() else "test"
    renames = {"holdout": holdout_split, "val": "val" if has_test else "test"}
    split_by_index = {index: renames.get(split, split) for index, split in split_by_index.items()}
    flagged_splits = set(split_by_index.values())
    default_split = (
        "train" if "train" not in flagged_splits else "test" if len(flagged_splits) == 1 else None
    )
    return SplitFlags(header, split_by_index, default_split, sparse_indices)


def _parse_split_word(word: str) -> str | None:
    """Return a split name, "holdout" or None. An attached prefix is allowed, as in istest."""
    word = word.removeprefix("is")
    return "holdout" if word in HOLDOUT_NAMES else parse_split_name(word)


def _has_split_names(values: Collection[str]) -> bool:
    """Return whether `values` name several splits, or one split with the other cells empty."""
    splits = {_parse_split_word(value.replace("-", "").replace("_", "")) for value in values}
    if len(splits - {None}) > 1:
        return True
    non_missing = [value for value in values if not is_missing_value(value)]
    return bool(non_missing) and all(map(_parse_split_word, non_missing))
