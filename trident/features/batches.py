"""The batch loader. Features are read from GPU memory if preloaded, else from memory maps."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trident.features.training_data import FeatureLocation, SplitFeatures, open_feature_file

PREFETCH_BATCH_COUNT = 3  # on a GPU
DEFAULT_BATCH_SIZE = 128
_UPLOAD_CHUNK_ROWS = 256

# Module-level, so that later trials in this process reuse the uploaded features.
_preloaded_features: dict[tuple[Path, ...], Tensor] = {}


def iter_batches(
    split: SplitFeatures,
    feature_names: Sequence[str],
    device: torch.device,
    batch_indices: Sequence[Tensor] | None = None,
) -> Iterator[dict[str, Tensor]]:
    """Yield `{feature_name: tensor}` for each batch: bfloat16, (batch_size, *feature_shape).

    Each element of `batch_indices` is a CPU tensor with the image indices of one batch. By
    default, all images of `split` are read in order.
    """
    if batch_indices is None:
        batch_indices = torch.arange(len(split)).split(DEFAULT_BATCH_SIZE)
    iterators = [
        iter_feature_batches(split.features[name], batch_indices, device) for name in feature_names
    ]
    return (dict(zip(feature_names, batch, strict=True)) for batch in zip(*iterators, strict=True))


def iter_feature_batches(
    location: FeatureLocation, batch_indices: Sequence[Tensor], device: torch.device
) -> Iterator[Tensor]:
    """Yield one feature on `device` for each tensor of image indices in `batch_indices`."""
    row_indices = location.row_indices[torch.cat(list(batch_indices))]
    batch_sizes = [len(indices) for indices in batch_indices]
    if device.type == "cuda" and location.files in _preloaded_features:
        # Upload all indices at once, because each upload synchronises the host with the GPU.
        features = _preloaded_features[location.files]
        return (features.index_select(0, i) for i in row_indices.to(device).split(batch_sizes))
    mapped_files = [open_feature_file(path) for path in location.files]
    return _stream_batches(mapped_files, row_indices.split(batch_sizes), device)


def preload_features(
    locations: Sequence[FeatureLocation], device: torch.device, reserved_bytes: int
) -> None:
    """Upload each of `locations`, in order, if that leaves `reserved_bytes` free on `device`.

    Features preloaded earlier are evicted only if their memory is needed. Does nothing on a CPU.
    """
    if device.type != "cuda":
        return
    sizes = {
        location.files: sum(open_feature_file(path).nbytes for path in location.files)
        for location in locations
    }
    upload_bytes = sum(size for files, size in sizes.items() if files not in _preloaded_features)
    torch.cuda.empty_cache()
    for unused_files in [files for files in _preloaded_features if files not in sizes]:
        if _get_free_bytes(device) < reserved_bytes + upload_bytes:
            del _preloaded_features[unused_files]
            torch.cuda.empty_cache()
    for files, size in sizes.items():
        if files not in _preloaded_features and size + reserved_bytes <= _get_free_bytes(device):
            _upload_files(files, device)


def _upload_files(files: tuple[Path, ...], device: torch.device) -> None:
    chunks = [
        chunk for path in files for chunk in open_feature_file(path).split(_UPLOAD_CHUNK_ROWS)
    ]
    row_counts = [len(chunk) for chunk in chunks]
    shape = (sum(row_counts), *chunks[0].shape[1:])
    try:
        features = torch.empty(shape, dtype=torch.bfloat16, device=device)
    except torch.OutOfMemoryError:  # another trial on this GPU allocated the memory first
        return
    for target, source in zip(features.split(row_counts), chunks, strict=True):
        target.copy_(source)
    _preloaded_features[files] = features


def _get_free_bytes(device: torch.device) -> int:
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    limit_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    return min(free_bytes, limit_bytes - torch.cuda.memory_reserved(device))


@cache  # the caching allocator reuses a block only on the stream that allocated it
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _gather_rows(mapped_files: Sequence[Tensor], row_indices: np.ndarray, output: Tensor) -> None:
    # NumPy copies on the calling thread, which leaves torch's thread pool to the training step.
    sources = [tensor.view(torch.int16).numpy() for tensor in mapped_files]
    target = output.view(torch.int16).numpy()
    if len(sources) == 1:
        sources[0].take(row_indices, axis=0, out=target, mode="clip")  # mode="raise" copies twice
        return
    for source in sources:
        mask = (row_indices >= 0) & (row_indices < len(source))
        target[mask] = source[row_indices[mask]]
        row_indices = row_indices - len(source)


def _stream_batches(
    mapped_files: Sequence[Tensor], batch_rows: Sequence[Tensor], device: torch.device
) -> Iterator[Tensor]:
    copy_stream = _get_copy_stream(device) if device.type == "cuda" else None

    def load_batch(row_indices: np.ndarray, batch: Tensor) -> Tensor:
        _gather_rows(mapped_files, row_indices, batch)
        if copy_stream is not None:
            with torch.cuda.stream(copy_stream):
                batch = batch.to(device, non_blocking=True)
            copy_stream.synchronize()
        return batch

    def wait_for_batch(future: Future[Tensor]) -> Tensor:
        batch = future.result()
        if copy_stream is not None:
            batch.record_stream(torch.cuda.current_stream(device))
        return batch

    prefetch_count = PREFETCH_BATCH_COUNT if copy_stream is not None else 1
    with ThreadPoolExecutor(prefetch_count) as pool:
        pending: deque[Future[Tensor]] = deque()
        for row_indices in batch_rows:
            shape = (len(row_indices), *mapped_files[0].shape[1:])
            buffer = torch.empty(shape, dtype=torch.bfloat16, pin_memory=copy_stream is not None)
            pending.append(pool.submit(load_batch, row_indices.numpy(), buffer))
            if len(pending) > prefetch_count:
                yield wait_for_batch(pending.popleft())
        while pending:
            yield wait_for_batch(pending.popleft())
