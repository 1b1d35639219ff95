"""Local language models, including the one inside LLaVA: word vectors and chat replies."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import register_parametrization
from tqdm import tqdm

from trident.backbones.hub import (
    WEIGHT_INDEX_FILES,
    PinnedModel,
    load_config,
    load_submodule,
    load_tokenizer,
    read_config_json,
    use_transformers,
)
from trident.device import get_compute_dtype, get_default_device
from trident.errors import InputError

_WORD_BATCH_SIZE = 128
_CHAT_BATCH_SIZE = 16  # LLaVA-7B's key-value cache then takes about 1 GB
_MAX_REPLY_TOKENS = 96
_MAX_FLOAT32_WEIGHT_BYTES = 2 * 10**9


def is_llava(model: PinnedModel) -> bool:
    is_transformers = model.detect_library() == "transformers"
    return is_transformers and read_config_json(model).get("model_type") == "llava"


def get_language_model_prefix(model: PinnedModel) -> str:
    """Return the prefix of the language model's tensors in the checkpoint."""
    return "language_model." if is_llava(model) else ""


@torch.no_grad()
def embed_words(model: PinnedModel, words: Sequence[str]) -> np.ndarray:
    """Return the mean last hidden state over each word's tokens: float32, (len(words), dim)."""
    config, prefix = load_config(model), get_language_model_prefix(model)
    config = config.text_config if prefix else config
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise InputError(
            f"{model.name} is a {config.model_type!r} model, which cannot embed words. "
            "Set --word-model to a language model such as Llama or BERT, or to LLaVA."
        )
    tokenizer = load_tokenizer(model)
    encoded = tokenizer(list(words), return_special_tokens_mask=True)
    indices_by_length = defaultdict(list)  # batches of one length need no padding
    unknown_words = []
    for index, special_mask in enumerate(encoded["special_tokens_mask"]):
        indices_by_length[len(special_mask)].append(index)
        tokens = zip(encoded["input_ids"][index], special_mask, strict=True)
        if all(is_special or token == tokenizer.unk_token_id for token, is_special in tokens):
            unknown_words.append(words[index])
    if unknown_words:
        raise InputError(
            f"The tokenizer of {model.name} has no tokens for "
            f"{', '.join(map(repr, unknown_words[:20]))}. Check that its files are present, or "
            "choose a --word-model that supports this writing system."
        )

    weight_bytes = sum(model.get_weight_file_sizes(prefix).values())
    network = _load_on_device(
        lambda dtype: load_submodule(model, prefix, config, dtype), weight_bytes
    )
    device = network.device
    vectors: dict[int, torch.Tensor] = {}
    batches = [
        indices[start : start + _WORD_BATCH_SIZE]
        for indices in indices_by_length.values()
        for start in range(0, len(indices), _WORD_BATCH_SIZE)
    ]
    for batch in tqdm(batches, f"Word vectors, on {device.type}", unit=" batches", delay=2):
        input_ids, special_masks = (
            torch.tensor([encoded[field][index] for index in batch], device=device)
            for field in ("input_ids", "special_tokens_mask")
        )
        word_mask = 1 - special_masks[..., None]  # BOS is an input, but is excluded from the mean
        hidden = network(input_ids=input_ids).last_hidden_state.float()
        means = (hidden * word_mask).sum(1) / word_mask.sum(1)
        vectors.update(zip(batch, means.cpu(), strict=True))
    return torch.stack([vectors[index] for index in range(len(words))]).numpy()


def load_chat_tokenizer(model: PinnedModel) -> Any:
    """Raise an InputError if `model` cannot chat. Downloads no weights."""
    tokenizer = load_tokenizer(model)
    if not (tokenizer.chat_template or is_llava(model)):
        raise InputError(
            f"{model.name} has no chat template, so it cannot answer questions. "
            "Set --aux-model to an instruction-tuned model, such as Qwen/Qwen2.5-7B-Instruct."
        )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "left"
    return tokenizer


class ChatModel:
    """An instruction-tuned language model, or LLaVA without image input."""

    def __init__(self, model: PinnedModel) -> None:
        self._tokenizer, self._is_llava = load_chat_tokenizer(model), is_llava(model)
        weight_sizes = model.get_weight_file_sizes()
        directory = model.download_files(
            [*weight_sizes, *WEIGHT_INDEX_FILES, "config.json", "generation_config.json"]
        )
        class_name = "AutoModelForImageTextToText" if self._is_llava else "AutoModelForCausalLM"

        def load_network(dtype: torch.dtype | str) -> Any:
            with use_transformers(model) as transformers:
                model_class = getattr(transformers, class_name)
                return model_class.from_pretrained(directory, dtype=dtype, trust_remote_code=False)

        self._network = _load_on_device(load_network, sum(weight_sizes.values()))

    def generate_replies(self, questions: Sequence[str]) -> list[str]:
        """Return the greedily decoded reply to each of `questions`."""
        tokenizer, replies = self._tokenizer, []
        for start in range(0, len(questions), _CHAT_BATCH_SIZE):
            texts = list(map(self._apply_template, questions[start : start + _CHAT_BATCH_SIZE]))
            has_bos = bool(tokenizer.bos_token) and texts[0].startswith(tokenizer.bos_token)
            batch = tokenizer(
                texts, padding=True, add_special_tokens=not has_bos, return_tensors="pt"
            ).to(self._network.device)
            output_ids = self._network.generate(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                do_sample=False,
                max_new_tokens=_MAX_REPLY_TOKENS,
                pad_token_id=tokenizer.pad_token_id,
            )
            reply_ids = output_ids[:, batch["input_ids"].shape[1] :].tolist()
            replies += tokenizer.batch_decode(reply_ids, skip_special_tokens=True)
        return replies

    def _apply_template(self, question: str) -> str:
        if not self._tokenizer.chat_template:
            return f"USER: {question} ASSISTANT:"  # LLaVA 1.5's training format
        content = [{"type": "text", "text": question}] if self._is_llava else question
        return self._tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,  # reasoning tokens would exhaust _MAX_REPLY_TOKENS
        )


get_chat_model = lru_cache(maxsize=1)(ChatModel)  # loaded once for all jobs in a process


def fits_in_gpu_memory(byte_count: int) -> bool:
    return torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > byte_count * 1.1


def _load_on_device(load_network: Callable[[torch.dtype | str], Any], weight_bytes: int) -> Any:
    """Return `load_network(dtype)`, choosing the device and the dtype from `weight_bytes`."""
    if weight_bytes <= _MAX_FLOAT32_WEIGHT_BYTES:
        return load_network(torch.float32).to(get_default_device())
    # "auto" keeps the stored dtype, so that no converted copy is made in host memory.
    if fits_in_gpu_memory(weight_bytes):
        return load_network("auto").to(get_default_device())
    if get_compute_dtype(torch.device("cpu")) == torch.bfloat16:
        return load_network(torch.bfloat16)
    network = load_network("auto")
    for module in list(network.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, _Float32Cast(), unsafe=True)
    return network


class _Float32Cast(torch.nn.Module):
    """Casts a weight to float32 on each use, for CPUs that emulate 16-bit arithmetic slowly."""

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()
