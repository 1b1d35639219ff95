"""The model directory: model.json, and the tensor files that it names.

Dataclass field names are the keys of model.json.
"""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from trident.backbones.backbone import Backbone
from trident.config.run import RunConfig
from trident.data.catalog import expand_user_path
from trident.data.dataset import Pair
from trident.errors import InputError
from trident.families.registry import PluginInfo
from trident.features.training_data import Vocabulary
from trident.files import find_existing_ancestor, read_versioned_json, write_versioned_json
from trident.records import LEGACY_FAMILY, Metrics

FORMAT_VERSION = 3
METADATA_FILE_NAME = "model.json"
MODEL_DIRECTORY_NAME = "model"  # inside the directory of a sweep or a training run
_TEMPORARY_FILE_NAME = ".tensors.partial"
# The names that `add_tensor_file` and `write_metadata` create, including temporary ones.
_GENERATED_FILE_PATTERN = re.compile(
    r"(scorer|references|hashes)-[0-9a-f]{16}\.safetensors|\.+(tensors|model\.json)\..*partial"
)


@dataclass(frozen=True, kw_only=True)
class TensorFile:
    file: str  # its name in the model directory
    sha256: str


@dataclass(frozen=True, kw_only=True)
class MemberMetadata(TensorFile):
    """One scorer of the ensemble. The file holds its weights."""

    family: str
    backbone: Backbone
    weight: float
    settings: dict[str, Any]  # including the values that validation chose


@dataclass(frozen=True, kw_only=True)
class ReferenceMetadata(TensorFile):
    """The in-distribution test. The file holds the reference embeddings of training images."""

    feature: str  # of the first member's backbone
    threshold: float  # the minimum cosine similarity to the nearest reference embedding


class PrecisionBound(TypedDict):
    """What validation shows of the in-distribution images whose word reaches `threshold`."""

    threshold: float  # the minimum word probability
    precision: float  # a lower confidence bound
    coverage: float  # the fraction of all validation images


@dataclass(frozen=True)
class Calibration:
    """Maps scores to ranks and probabilities, for one set of candidate pairs."""

    bias: float  # added to the scores of unseen pairs
    temperature: float | None = None  # of the softmax; None for models of release 0.1
    unlisted_penalty: float = 0.0  # subtracted from the scores of pairs that no split lists
    # For the attribute's and the object's probability. If empty, both use `temperature`.
    word_temperatures: list[float] = field(default_factory=list)
    # For "attribute" and "object", by descending threshold. Empty if no validation supports them.
    precision_bounds: dict[str, list[PrecisionBound]] = field(default_factory=dict)

    def get_word_temperatures(self) -> list[float]:
        assert self.temperature
        return self.word_temperatures or [self.temperature] * 2


@dataclass(frozen=True)
class RefitSource:
    """The sweep that a refit came from. A refit has no test split, so it reports the sweep's."""

    sweep: str  # the sweep's id
    test: Metrics | None


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    dataset: str  # a name or an absolute path; only evaluation reads it
    columns: str | None = None
    provenance: dict[str, str]
    val: Metrics
    refit: RefitSource | None = None
    members: tuple[MemberMetadata, ...]
    plugins: dict[str, PluginInfo] = field(default_factory=dict)  # by family
    default_world: Calibration  # all pairs, with a penalty on unlisted ones
    closed_world: Calibration
    open_world: Calibration
    familiarity: ReferenceMetadata | None = None  # None for models of release 0.1
    # Each training image's perceptual hash and label. None for models of releases 0.1 and 0.2.
    image_hashes: TensorFile | None = None
    attributes: tuple[str, ...]
    objects: tuple[str, ...]
    seen_pairs: tuple[Pair, ...]
    unseen_pairs: tuple[Pair, ...]  # listed in the validation or test split, and not seen
    training_images: str  # space-separated digest prefixes

    @property
    def settings(self) -> RunConfig:
        """The scoring settings, which all members share."""
        return RunConfig.from_dict(self.members[0].settings)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.attributes, self.objects)

    @property
    def tensor_files(self) -> list[TensorFile]:
        return [file for file in (*self.members, self.familiarity, self.image_hashes) if file]

    def get_calibration(self, open_world: bool | None) -> Calibration:
        if open_world is None:
            return self.default_world
        return self.open_world if open_world else self.closed_world


def resolve_model_directory(path: str | Path) -> Path:
    """Return the model directory for `path`, which may be that of a sweep or a training run."""
    directory = expand_user_path(str(path))
    nested = directory / MODEL_DIRECTORY_NAME
    return directory if (directory / METADATA_FILE_NAME).exists() or not nested.is_dir() else nested


def read_metadata(directory: Path, *, verify_files: bool = True) -> ModelMetadata:
    """Read model.json in any format version. With `verify_files`, check the tensor files too."""
    path = _get_required_file(directory, METADATA_FILE_NAME)
    migrations = {1: _migrate_from_version_1, 2: _migrate_from_version_2}
    try:
        metadata = _parse_metadata(read_versioned_json(path, FORMAT_VERSION, migrations))
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt ({error}). Copy the model again.") from None
    for tensor_file in metadata.tensor_files if verify_files else ():
        if hash_file(path := _get_required_file(directory, tensor_file.file)) != tensor_file.sha256:
            raise InputError(f"{path} does not match its checksum. Copy the model again.")
    return metadata


def check_writable(directory: Path, flag: str = "--out") -> None:
    """Raise InputError if `directory`, the value of `flag`, cannot be created or written."""
    ancestor = find_existing_ancestor(directory)
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise InputError(
            f"Cannot write in {directory}: {ancestor} is not a writable directory. "
            f"Pass another {flag}."
        )


@contextmanager
def stage_model_directory(directory: Path) -> Iterator[Path]:
    """Yield the directory to write a model in. A new `directory` appears only when complete.

    An existing one is updated in place. That is atomic too: tensor files are named by content, so
    the previous model stays valid until `write_metadata` replaces model.json.
    """
    directory = directory.resolve()
    if directory.exists():
        yield directory
        return
    # The name is fixed, so that the next attempt cleans up after a killed one.
    staging_directory = directory.with_name(f".{directory.name}.partial")
    staging_directory.mkdir(parents=True, exist_ok=True)
    yield staging_directory
    staging_directory.rename(directory)


def add_tensor_file(directory: Path, prefix: str, write: Callable[[Path], object]) -> TensorFile:
    """Call `write` with a temporary path, and name the resulting file by its content."""
    write(path := directory / _TEMPORARY_FILE_NAME)
    digest = hash_file(path)
    name = f"{prefix}-{digest[:16]}.safetensors"
    path.replace(directory / name)
    return TensorFile(file=name, sha256=digest)


def write_metadata(directory: Path, metadata: ModelMetadata) -> None:
    """Commit a model, then delete the files of the previous model and of interrupted writes."""
    previous_names = set()
    with suppress(InputError):
        previous = read_metadata(directory, verify_files=False)
        previous_names = {tensor_file.file for tensor_file in previous.tensor_files}
    write_versioned_json(directory / METADATA_FILE_NAME, asdict(metadata), FORMAT_VERSION)
    current_names = {tensor_file.file for tensor_file in metadata.tensor_files}
    for path in directory.iterdir():
        if path.name not in current_names and (path.name in previous_names or is_generated(path)):
            path.unlink()


def is_generated(path: Path) -> bool:
    """Return whether `path` is a tensor file or a temporary file that writing a model creates."""
    return bool(_GENERATED_FILE_PATTERN.fullmatch(path.name))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_required_file(directory: Path, name: str) -> Path:
    if not (directory / name).is_file():
        raise InputError(
            f"{directory} is not an exported model: it has no {name}. "
            "A finished sweep or training run has one in its model/ directory."
        )
    return directory / name


def _parse_metadata(content: dict[str, Any]) -> ModelMetadata:
    for key in ("attributes", "objects"):
        content[key] = tuple(content[key])
    for key in ("seen_pairs", "unseen_pairs"):
        content[key] = tuple(map(tuple, content[key]))
    nested_classes = {
        "default_world": Calibration,
        "closed_world": Calibration,
        "open_world": Calibration,
        "familiarity": ReferenceMetadata,
        "image_hashes": TensorFile,
        "refit": RefitSource,
    }
    for key, nested_class in nested_classes.items():
        if content.get(key):
            content[key] = nested_class(**content[key])
    content["members"] = tuple(
        MemberMetadata(**member | {"backbone": Backbone.from_dict(member["backbone"])})
        for member in content["members"]
    )
    plugins = {name: PluginInfo(**info) for name, info in content.pop("plugins", {}).items()}
    return ModelMetadata(**content, plugins=plugins)


def _migrate_from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    member = {key: content.pop(key) for key in ("backbone", "settings")}
    member |= {"family": LEGACY_FAMILY, "weight": 1.0, "sha256": content.pop("weights_sha256")}
    for world in ("closed_world", "open_world"):
        content[world] = {"bias": content.pop(f"{world}_bias")}
    return _migrate_from_version_2(content | {"members": [member]})


def _migrate_from_version_2(content: dict[str, Any]) -> dict[str, Any]:
    members = content["members"]
    for number, member in enumerate(members, 1):
        member["file"] = (
            f"scorer-{number}.safetensors" if len(members) > 1 else "scorer.safetensors"
        )
    if content.get("familiarity"):
        content["familiarity"]["file"] = "anchors.safetensors"
    penalty = _estimate_unlisted_penalty(content)
    return content | {"default_world": content["closed_world"] | {"unlisted_penalty": penalty}}


def _estimate_unlisted_penalty(content: dict[str, Any]) -> float:
    """Derive a penalty for a model that stored none, as the larger of two estimates.

    One gives unlisted pairs the open world's bias. The other gives them, in total, the prior
    probability of the listed unseen pairs, which matters when they are far more numerous.
    """
    closed_world = content["closed_world"]
    # A model of release 0.1 has only its training temperature.
    temperature = (
        closed_world.get("temperature") or content["members"][0]["settings"]["temperature"]
    )
    listed_count = len(content["seen_pairs"]) + len(content["unseen_pairs"])
    unlisted_count = len(content["attributes"]) * len(content["objects"]) - listed_count
    # A refit has no unseen pairs left. Splits typically hold out a quarter of the listed ones.
    unseen_count = len(content["unseen_pairs"]) or listed_count / 4
    return max(
        closed_world["bias"] - content["open_world"]["bias"],
        temperature * math.log(max(unlisted_count / unseen_count, 1)),
    )
