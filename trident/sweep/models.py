"""The models that a sweep's runs have stored, and their scores on validation and test."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from trident.backbones.spec import BackboneSpec
from trident.cluster.cache import SharedValue
from trident.cluster.connect import Cluster
from trident.cluster.storage import Storage
from trident.config.run import RunConfig
from trident.errors import InputError
from trident.evaluation.metrics import Candidates, Evaluation
from trident.evaluation.outcomes import build_outcomes, read_outcomes, write_outcomes
from trident.families.registry import get_family
from trident.families.scorer_file import load_scorer
from trident.features.cache import is_valid_array_file
from trident.features.prepared import PreparedDataset
from trident.features.training_data import SplitFeatures
from trident.records import RunRecord, Stage, get_outcomes_path
from trident.sweep.jobs import get_model_key
from trident.sweep.run_store import get_run_spec
from trident.sweep.state import SweepState
from trident.training.ensemble import Ensemble, EnsembleMember
from trident.training.scorer import Scorer, build_candidates, evaluate_model, iter_score_chunks

_RUNS_PER_BATCH = 16


class ModelStore:
    def __init__(
        self,
        state: SweepState,
        prepared: PreparedDataset,
        cluster: Cluster,
        call_on_worker: Callable[..., Any],
    ) -> None:
        self.prepared, self._state, self._cluster = prepared, state, cluster
        self._call_on_worker = call_on_worker
        self._select_split = cache(prepared.select_split)
        self._embeddings: dict[tuple[str, str], Tensor] = {}  # by run name and split name

    def find_missing_models(self, runs: Iterable[RunRecord]) -> list[RunRecord]:
        """Return the complete runs, among `runs` and their members, without a valid model file."""

        def has_model(run: RunRecord) -> bool:
            with self._cluster.files.open_read_path(get_model_key(run)) as path:
                return bool(path and is_valid_array_file(path))

        members = self._list_members(runs)
        return [run for run in members if run.state == "COMPLETE" and not has_model(run)]

    def load_model(self, run: RunRecord) -> Ensemble:
        files = self._cluster.files
        members = (
            EnsembleMember(member.family, member.backbone, _load_run_scorer(files, member), weight)
            for member, weight in self._state.get_members(run)
        )
        return Ensemble(tuple(members))

    def get_embeddings(self, run: RunRecord, split_name: str) -> Tensor:
        self.compute_embeddings([run], split_name)
        members = self._list_members([run])
        return torch.cat([self._embeddings[member.name, split_name] for member in members], 1)

    def save_outcomes(self, runs: Sequence[RunRecord], split_name: str) -> None:
        """Store each run's per-image outcomes, from which significance tests are computed."""
        self.compute_embeddings(runs, split_name)
        for run in runs:
            self._evaluate_run(run, split_name)

    def save_missing_val_outcomes(self, runs: Iterable[RunRecord]) -> None:
        """For runs that are scored only once. Their embeddings are released batch by batch."""
        complete = (run for run in runs if run.state == "COMPLETE")
        due = [run for run in complete if self._can_rebuild_outcomes(run, "val")]
        for batch in batched(due, _RUNS_PER_BATCH):
            self.save_outcomes(batch, "val")
            for run in batch:
                del self._embeddings[run.name, "val"]

    def score_test_split(self, runs: Iterable[RunRecord]) -> None:
        """Score the complete runs that lack a test score or its outcomes."""
        complete = (run for run in runs if run.state == "COMPLETE")
        due = [
            run for run in complete if run.test is None or self._can_rebuild_outcomes(run, "test")
        ]
        self.compute_embeddings(due, "test")
        for run in due:
            self._state.set_test_metrics(run, self._evaluate_run(run, "test").metrics)

    def rebuild_outcomes(self) -> None:
        """Rebuild outcome files that are missing, as in a sweep of release 0.1, or corrupt."""
        state = self._state
        runs = [
            r for r in state.get_candidate_runs(*state.sweep.confirmation) if r.state == "COMPLETE"
        ]
        self.save_outcomes([run for run in runs if self._can_rebuild_outcomes(run, "val")], "val")
        self.score_test_split([run for run in state.runs.values() if run.test])

    def compute_closed_world_scores(
        self, runs: Sequence[RunRecord]
    ) -> tuple[list[Tensor], Candidates]:
        """Return validation scores for an ensemble. The open world's would not fit in memory."""
        candidates = self.build_candidates(0, "val", open_world=False)
        chunks = (
            iter_score_chunks(
                self.load_model(run), self.get_embeddings(run, "val"), candidates.pairs
            )
            for run in runs
        )
        return [torch.cat(list(run_chunks)) for run_chunks in chunks], candidates

    def create_ensemble(
        self, name: str, stage: Stage, weights: Mapping[str, float], config: RunConfig
    ) -> RunRecord:
        ensemble = self._state.create_ensemble(name, stage, weights, config)
        self._state.complete_ensemble(ensemble, self._evaluate_run(ensemble, "val").metrics)
        return ensemble

    def compute_embeddings(self, runs: Iterable[RunRecord], split_name: str) -> None:
        """Batch all runs into one remote call, because each call starts a process."""
        due = [
            run
            for run in self._list_members(runs)
            if (run.name, split_name) not in self._embeddings
        ]
        inputs = []
        for run in due:
            prepared, backbone = (
                self._select_split(run.split),
                self.prepared.backbones[run.backbone].spec,
            )
            required = get_family(run.family).get_requirements(get_run_spec(run).config, backbone)
            split = prepared.dataset.splits[split_name]
            features = prepared.get_split_features(split, run.backbone, required.image_features)
            inputs.append((run, self._cluster.share_value(features), backbone))
        results = self._call_on_worker(_embed_splits, self._cluster.files, inputs) if due else []
        for run, embeddings in zip(due, results, strict=True):
            self._embeddings[run.name, split_name] = embeddings

    def build_candidates(self, split_index: int, split_name: str, open_world: bool) -> Candidates:
        dataset, vocabulary = self._select_split(split_index).dataset, self.prepared.vocabulary
        split, encode_pairs = dataset.splits[split_name], vocabulary.encode_pairs
        labels = SplitFeatures({}, encode_pairs(split.labels), encode_pairs(split.pairs))
        return build_candidates(vocabulary, encode_pairs(dataset.train.pairs), labels, open_world)

    def _can_rebuild_outcomes(self, run: RunRecord, split_name: str) -> bool:
        """Return whether the outcomes are unreadable and the model is still there."""
        try:
            read_outcomes(get_outcomes_path(self._state.directory, run.name, split_name))
        except InputError:
            return not self.find_missing_models([run])
        return False

    def _list_members(self, runs: Iterable[RunRecord]) -> list[RunRecord]:
        members = (member for run in runs for member, _ in self._state.get_members(run))
        return list({member.name: member for member in members}.values())

    def _evaluate_run(self, run: RunRecord, split_name: str) -> Evaluation:
        sweep, split = self._state.sweep, self._select_split(run.split).dataset.splits[split_name]
        candidates = self.build_candidates(run.split, split_name, sweep.open_world)
        embeddings = self.get_embeddings(run, split_name)
        evaluation = evaluate_model(self.load_model(run), embeddings, candidates, sweep.top_k)
        outcomes = build_outcomes(evaluation, split.digests, split.labels)
        write_outcomes(get_outcomes_path(self._state.directory, run.name, split_name), outcomes)
        return evaluation


def _load_run_scorer(files: Storage, run: RunRecord) -> Scorer:
    with files.open_read_path(get_model_key(run)) as path:
        assert path
        return load_scorer(run.family, path)


def _embed_splits(
    files: Storage, inputs: Sequence[tuple[RunRecord, SharedValue[SplitFeatures], BackboneSpec]]
) -> list[Tensor]:
    return [
        _load_run_scorer(files, run).embed_split(features.load_value(), backbone).cpu()
        for run, features, backbone in inputs
    ]
