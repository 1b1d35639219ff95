"""The tested candidates in the closed and the open world, with feasibility calibration."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from trident.errors import InputError
from trident.evaluation.worlds import compute_feasibility, evaluate_worlds, select_threshold
from trident.features.embeddings import read_static_vectors
from trident.features.prepared import PreparedDataset
from trident.files import compute_file_digest
from trident.sweep.models import ModelStore
from trident.sweep.state import SweepState
from trident.training.scorer import iter_score_chunks


class Feasibility(NamedTuple):
    scores: Tensor  # of every attribute-object pair
    vectors: str  # the provenance of the word vectors


def load_feasibility(prepared: PreparedDataset, vectors_file: str | None) -> Feasibility | None:
    """Use `vectors_file`, the sweep's word vectors or its text tower's. None if it has neither."""
    vocabulary = prepared.vocabulary
    words = vocabulary.attributes + vocabulary.objects
    if vectors_file:
        if not (path := Path(vectors_file)).is_file():
            raise InputError(f"--feasibility-vectors: {path} is not a file.")
        vectors = torch.tensor(read_static_vectors(path, words))
        source = f"{path.name}@{compute_file_digest(path)[:12]}"
    elif prepared.word_vectors_path:
        vectors = torch.tensor(np.load(prepared.word_vectors_path))
        vectors, source = vectors[vocabulary.get_word_indices(words)], str(prepared.word_source_id)
    elif prepared.prompt_embeddings_paths:
        backbone, path = next(iter(prepared.prompt_embeddings_paths.items()))
        table = load_file(path)
        vectors = torch.cat(
            [table[name] - table[name].mean(0) for name in ("attributes", "objects")]
        )
        source = str(prepared.backbones[backbone].model)
    else:
        return None
    attributes, objects = vectors.split([len(vocabulary.attributes), len(vocabulary.objects)])
    seen_pairs = vocabulary.encode_pairs(prepared.dataset.train.pairs)
    return Feasibility(compute_feasibility(attributes, objects, seen_pairs), source)


def score_worlds(state: SweepState, models: ModelStore, feasibility: Feasibility | None) -> None:
    """Score each tested candidate that lacks a world or a k, and whose model is still stored."""
    sweep, source = state.sweep, feasibility.vectors if feasibility else None
    due = [
        run
        for run in state.get_candidate_runs(*sweep.confirmation)
        if run.test
        and (
            run.feasibility.get("vectors") != source
            or not run.worlds.get("open", {}).keys() >= set(map(str, sweep.top_ks))
        )
        and not models.find_missing_models([run])
    ]
    if not due:
        return
    val, test = (models.build_candidates(0, name, open_world=True) for name in ("val", "test"))
    closed_pairs = models.build_candidates(0, "test", open_world=False).pairs
    is_closed = torch.zeros_like(test.seen)
    is_closed.view(-1, len(models.prepared.vocabulary.objects))[closed_pairs.unbind(1)] = True
    for split_name in ("val", "test") if feasibility else ("test",):
        models.compute_embeddings(due, split_name)
    for run in due:
        model, is_feasible, calibration = models.load_model(run), None, {}
        if feasibility:
            chunks = iter_score_chunks(model, models.get_embeddings(run, "val"), val.pairs)
            threshold = select_threshold(chunks, val, feasibility.scores, sweep.top_k)
            is_feasible = test.seen | (feasibility.scores >= threshold)
            calibration = {
                "vectors": source,
                "threshold": threshold,
                "pair_count": int(is_feasible.sum()),
                "open_pair_count": len(is_feasible),
            }
        chunks = iter_score_chunks(model, models.get_embeddings(run, "test"), test.pairs)
        worlds = evaluate_worlds(chunks, test, is_closed, is_feasible, sweep.top_ks)
        state.set_world_metrics(run, worlds, calibration)
