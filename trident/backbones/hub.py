"""Downloading and loading pretrained checkpoints, from the Hugging Face Hub or a directory.

A submodule, such as LLaVA's vision tower, is downloaded and loaded without the rest of the model.
"""

import json
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub import errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # its HTTP library
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trident.data.catalog import expand_user_path
from trident.errors import InputError
from trident.files import compute_content_key, compute_file_digest, read_text

OPEN_CLIP_CONFIG_FILE = "open_clip_config.json"
_CONFIG_FILES = ("config.json", OPEN_CLIP_CONFIG_FILE)
_OPEN_CLIP_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_INDEX_FILES = tuple(f"{name}.index.json" for name in _WEIGHT_FILES)
TOKENIZER_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model"),
    "chat_template.jinja",
)


@dataclass(frozen=True)
class PinnedModel:
    """A model at a fixed revision. The field names are stored in exported models."""

    name: str  # a Hub repository id, or an absolute directory
    revision: str  # the Hub commit, or a digest of the directory's files

    def __str__(self) -> str:
        """Return the identifier stored in provenance. It omits a local directory's path."""
        return f"{'folder' if self.is_local else self.name}@{self.revision}"

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def download_files(self, file_names: Sequence[str]) -> Path:
        """Download those of `file_names` that the model has, and return its directory."""
        if self.is_local:
            return Path(self.name)
        config_path = _find_cached_config(self.name, self.revision)
        if published_sizes := self._get_published_sizes():  # an absent file needs no request
            file_names = [name for name in file_names if name in published_sizes]
        if config_path and all((config_path.parent / name).exists() for name in file_names):
            return config_path.parent
        # The client logs a warning unless some pattern matches a file.
        patterns = [*file_names, *([config_path.name] if config_path else _CONFIG_FILES)]
        with _translate_hub_errors(self.name):
            snapshot = hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns
            )
        return Path(str(snapshot))

    def detect_library(self) -> str:
        """Return the library whose format is read: "transformers", "timm" or "open_clip"."""
        if not self._has_file("config.json"):
            return "open_clip"
        config = read_config_json(self)
        if "pretrained_cfg" in config or config.get("model_type") == "timm_wrapper":
            return "timm"
        # A repository may have both formats. `auto_map` names code in the repository.
        is_loadable = "model_type" in config and "auto_map" not in config
        if not is_loadable and self._has_file(OPEN_CLIP_CONFIG_FILE):
            return "open_clip"
        return "transformers"

    def get_weight_file_sizes(self, prefix: str = "") -> dict[str, int]:
        """Return the size in bytes of each file with a tensor whose name contains `prefix`."""
        sizes = self._get_file_sizes()
        is_open_clip = self.detect_library() == "open_clip"
        file_names = _OPEN_CLIP_WEIGHT_FILES if is_open_clip else _WEIGHT_FILES
        for file_name in file_names:
            if file_name in sizes:
                return {file_name: sizes[file_name]}
            if (index_name := f"{file_name}.index.json") in sizes:
                index = json.loads(read_text(self.download_files([index_name]) / index_name))
                shards = (shard for key, shard in index["weight_map"].items() if prefix in key)
                return {shard: sizes.get(shard, 0) for shard in shards}
        raise InputError(f"{self.name} has no weights: it needs {' or '.join(file_names)}.")

    def get_pending_downloads(self, prefix: str = "") -> dict[Path, int]:
        """Return the destination and size of each weight file for `prefix` that is not local."""
        directory = self.download_files(["config.json"])
        sizes = self.get_weight_file_sizes(prefix)
        return {directory / n: size for n, size in sizes.items() if not (directory / n).exists()}

    def _has_file(self, file_name: str) -> bool:
        return (self.download_files([file_name]) / file_name).is_file()

    def _get_file_sizes(self) -> dict[str, int]:
        directory = self.download_files(["config.json", *WEIGHT_INDEX_FILES])
        return self._get_published_sizes() or {
            path.name: path.stat().st_size for path in directory.iterdir() if path.is_file()
        }

    def _get_published_sizes(self) -> dict[str, int]:
        """Return the size of each file on the Hub, if an earlier download cached the list."""
        if self.is_local:
            return {}
        try:
            tree = hub.get_cached_repo_tree(self.name, revision=self.revision)
        except errors.CachedRepoTreeNotFoundError:
            return {}
        return {file.path: file.size for file in tree}


def pin_model(name: str) -> PinnedModel:
    """Resolve a Hub id or a directory to a revision. A downloaded model needs no network."""
    directory = expand_user_path(name)
    if directory.exists() or name.startswith(("/", ".", "~")):
        if not any((directory / file_name).is_file() for file_name in _CONFIG_FILES):
            raise InputError(
                f"{name} is not a model directory: it has no {' or '.join(_CONFIG_FILES)}."
            )
        paths = sorted(path for path in directory.iterdir() if path.is_file())
        digests = [(path.name, compute_file_digest(path)) for path in paths if path.name[0] != "."]
        return PinnedModel(str(directory.resolve()), compute_content_key(digests))
    with _translate_hub_errors(name):
        config_path = _find_cached_config(name) or _download_config(name)
    return PinnedModel(name, config_path.parent.name)


def _find_cached_config(name: str, revision: str | None = None) -> Path | None:
    paths = (hub.try_to_load_from_cache(name, file, revision=revision) for file in _CONFIG_FILES)
    return next((Path(path) for path in paths if isinstance(path, str)), None)


def _download_config(name: str) -> Path:
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except errors.EntryNotFoundError:  # behind a mirror, a missing file looks like a failed request
        return Path(hub.hf_hub_download(name, OPEN_CLIP_CONFIG_FILE))


@contextmanager
def _translate_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms, then run `hf auth login`.") from None
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RemoteEntryNotFoundError,
    ):
        raise InputError(
            f"{name!r} is neither a model directory nor a model on the hub. "
            "Check the name; for a private model, run `hf auth login`."
        ) from None
    except (errors.LocalEntryNotFoundError, httpx.HTTPError):
        raise InputError(
            f"{name} is not downloaded, and the request to the model hub failed. "
            "Check the name, the network and HF_HUB_OFFLINE, or pass a local model directory."
        ) from None


@contextmanager
def use_transformers(model: PinnedModel) -> Iterator[Any]:
    """Yield the transformers module, and convert its errors to an InputError about `model`."""
    import transformers  # Imported on demand: it takes seconds, and a warm cache does not need it.

    logging = transformers.logging
    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with _translate_load_errors(model):
            yield transformers
    finally:  # these settings are the caller's
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


@contextmanager
def use_optional_library(model: PinnedModel) -> Iterator[None]:
    """Convert the errors of importing timm or open_clip, and of building `model` with it."""
    # These libraries report an invalid config with any of these errors.
    config_errors = (AssertionError, AttributeError, KeyError, RuntimeError, TypeError)
    # Building a network draws random weights, which must not shift the caller's seed.
    with _translate_load_errors(model, *config_errors), torch.random.fork_rng(devices=[]):
        try:
            yield
        except ModuleNotFoundError as error:
            raise InputError(
                f"{model.name} is in {model.detect_library()}'s format, which needs the `timm` "
                f"extra ({error}). In a clone, run: .venv/bin/pip install -e '.[timm]'"
            ) from None


@contextmanager
def _translate_load_errors(model: PinnedModel, *other_errors: type[Exception]) -> Iterator[None]:
    error_types = (OSError, ValueError, ImportError, SafetensorError, pickle.UnpicklingError)
    try:
        yield
    except InputError:
        raise
    except error_types + other_errors as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, KeyError):
            cause = f"{cause} is missing from its config, or is not supported"
        raise InputError(f"Cannot load {model.name}: {cause}") from None


def read_config_json(model: PinnedModel, file_name: str = "config.json") -> dict[str, Any]:
    """Return the content of a config file, without importing transformers."""
    try:
        config = json.loads(read_text(model.download_files([file_name]) / file_name))
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot load {model.name}: {file_name} is corrupt ({error}).") from None
    if not isinstance(config, dict):
        raise InputError(f"Cannot load {model.name}: {file_name} is not a JSON object.")
    return config


def load_config(model: PinnedModel) -> Any:
    """Return the transformers config of `model`."""
    if (library := model.detect_library()) != "transformers":
        raise InputError(f"{model.name} is in {library}'s format, so it can only be a --backbone.")
    with use_transformers(model) as transformers:
        directory = model.download_files(["config.json"])
        return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)


def load_tokenizer(model: PinnedModel, class_name: str = "AutoTokenizer") -> Any:
    with use_transformers(model) as transformers:
        directory = model.download_files(TOKENIZER_FILES)
        return getattr(transformers, class_name).from_pretrained(directory, trust_remote_code=False)


def load_state_dict(model: PinnedModel, prefix: str) -> dict[str, Tensor]:
    """Return the tensors under `prefix`, with it removed from their names.

    Files are memory-mapped, so other tensors are never read.
    """
    file_names = list(model.get_weight_file_sizes(prefix))
    directory = model.download_files(file_names)
    # The nesting of a submodule depends on the transformers version that saved the checkpoint.
    pattern = re.compile(
        rf"(model\.)?{re.escape(prefix)}(model\.|vision_model\.)?" if prefix else ""
    )
    state_dict = {}
    with _translate_load_errors(model):
        for name in file_names:
            if name.endswith(".safetensors"):
                tensors = load_file(directory / name)
            else:
                tensors = torch.load(directory / name, "cpu", weights_only=True, mmap=True)
            for key, tensor in tensors.items():
                if match := pattern.match(key):
                    state_dict[key[match.end() :]] = tensor
    return state_dict


def load_projection(model: PinnedModel, prefix: str) -> Tensor:
    """Return the weight of the linear layer under `prefix`, in float32."""
    if (weight := load_state_dict(model, prefix).get("weight")) is None:
        raise InputError(f"{model.name} does not match its config.json: {prefix}weight is missing.")
    return weight.float()


def load_submodule(
    model: PinnedModel, prefix: str, config: Any, dtype: torch.dtype | str, class_name: str = ""
) -> Any:
    """Return the frozen network that `config` describes, with the weights under `prefix`.

    `class_name` is required if transformers maps no model class to `config`.
    """
    state_dict = load_state_dict(model, prefix)
    with use_transformers(model) as transformers:
        if class_name:
            model_class = getattr(transformers, class_name)
        else:
            model_class = transformers.MODEL_MAPPING[type(config)]
        network, loading_info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state_dict,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers initialises these randomly. Only a text encoder's pooler is never evaluated.
    keys = [*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])]
    _check_unloaded_keys(model, [key for key in keys if not key.startswith("pooler.")])
    return network.eval().requires_grad_(False)


def load_weights(model: PinnedModel, network: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Fill `network` from `tensors`, which may have other entries, and freeze it."""
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    _check_unloaded_keys(
        model, [key for key in shapes if key not in tensors or tensors[key].shape != shapes[key]]
    )
    network.load_state_dict({key: tensors[key] for key in shapes})
    network.eval().requires_grad_(False)


def _check_unloaded_keys(model: PinnedModel, keys: Sequence[str]) -> None:
    if keys:
        raise InputError(
            f"{model.name} does not match its config: {len(keys)} tensors are "
            f"missing or have another shape, such as {min(keys)}."
        )
