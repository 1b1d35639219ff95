"""The data structures of a dataset: labelled image files in three splits."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path

Pair = tuple[str, str]  # (attribute, object)
PairLists = Mapping[str, Mapping[Pair, str]]  # split name -> pair -> "file:line" that lists it

AUXILIARY_PER_PAIR = 3
DIGEST_PREFIX_LENGTH = 12  # identifies an image in a model and in outcomes
SPLIT_NAMES = ("train", "val", "test")
# Names of a held-out split that do not say whether it is for validation or for testing.
HOLDOUT_NAMES = ("eval", "evaluation", "holdout", "heldout")

_ROW_FIELDS = ("images", "digests", "labels", "groups")  # of a Split
_SPLIT_BY_SYNONYM = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev"), "val"),
    **dict.fromkeys(("test", "tests", "testing"), "test"),
}


@lru_cache(maxsize=256)
def parse_split_name(text: str) -> str | None:
    """Return the member of SPLIT_NAMES that `text` spells ("Validation set" is "val"), or None."""
    return _SPLIT_BY_SYNONYM.get(re.sub(r"[\W_]*(set|split|data)$", "", text.strip().lower()))


@dataclass(frozen=True, slots=True)
class Row:
    """One labelled image as a reader returns it. The file has not been opened yet."""

    location: str  # "file:line", for error messages
    image: Path
    pair: Pair
    split: str | None  # the split name, or None if the data has no split
    group: str | None = None  # rows with the same group must be in the same split


@dataclass(frozen=True)
class Split:
    """The images of one split. `digests`, `labels` and `groups` are parallel to `images`."""

    images: tuple[Path, ...]  # absolute paths
    digests: tuple[str, ...]  # SHA-256 of the file's bytes
    labels: tuple[Pair, ...]
    pairs: tuple[Pair, ...]  # the sorted candidate pairs; a pair may have no image
    groups: tuple[str, ...] = ()  # equal for near-duplicates and for rows of one group

    def select_rows(self, mask: Sequence[bool]) -> "Split":
        """Return the images for which `mask` is true. The candidate pairs are unchanged."""
        return replace(
            self, **{name: tuple(compress(getattr(self, name), mask)) for name in _ROW_FIELDS}
        )


def concatenate_splits(*splits: Split) -> Split:
    """Return the images of all `splits`. The pairs are the first split's, and every label."""
    columns = {
        name: tuple(value for split in splits for value in getattr(split, name))
        for name in _ROW_FIELDS
    }
    return Split(**columns, pairs=tuple(sorted({*splits[0].pairs, *columns["labels"]})))


@dataclass(frozen=True)
class Auxiliary:
    """The auxiliary attributes used for label smoothing, from a file or from an LLM."""

    words: Mapping[Pair, tuple[str, ...]]  # only the seen pairs that have AUXILIARY_PER_PAIR words
    model: str | None  # the LLMs that generated the words, comma-separated
    note: str | None  # a warning if some seen pair has no words


@dataclass(frozen=True)
class Dataset:
    """A validated dataset. The seen pairs are `train.pairs`."""

    name: str
    attributes: tuple[str, ...]  # sorted
    objects: tuple[str, ...]  # sorted
    train: Split
    val: Split
    test: Split
    auxiliary: Mapping[Pair, tuple[str, ...]]  # from the dataset's own file; may be empty
    benchmark: str | None = None  # the key in BENCHMARKS, if all published counts match
    warnings: tuple[str, ...] = ()  # from validation
    has_group_column: bool = False

    @property
    def splits(self) -> dict[str, Split]:
        return dict(zip(SPLIT_NAMES, (self.train, self.val, self.test), strict=True))

    @property
    def leak_count(self) -> int:
        """The number of validation and test images whose group also occurs in another split."""
        split_counts = Counter(
            group for split in self.splits.values() for group in set(split.groups)
        )
        return sum(split_counts[group] > 1 for group in self.val.groups + self.test.groups)

    @property
    def leak_warning(self) -> str | None:
        if not (leak_count := self.leak_count):
            return None
        return (
            f"{leak_count:,} of the {len(self.val.images) + len(self.test.images):,} validation "
            f"and test images {'has' if leak_count == 1 else 'have'} a near-duplicate or a member "
            "of the same group in another split, so scores may be too high. The split is kept "
            "as it was given or saved."
        )

    def merge_splits(self) -> "Dataset":
        """Move every image to the training split. A listed pair without images stays unseen."""
        val, test = (Split((), (), (), split.pairs) for split in (self.val, self.test))
        train = concatenate_splits(*self.splits.values())
        return replace(self, train=train, val=val, test=test, benchmark=None)

    def count_by_split(self) -> dict[str, dict[str, int]]:
        """Return each split's numbers of images, seen pairs and unseen pairs."""
        seen_pairs = set(self.train.pairs)
        return {
            name: {
                "images": len(split.images),
                "seen_pairs": len(seen_pairs.intersection(split.pairs)),
                "unseen_pairs": len(set(split.pairs) - seen_pairs),
            }
            for name, split in self.splits.items()
        }
