"""From confirmed candidates to an ensemble, a winner, its test score and its export."""

import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from statistics import fmean

from trident.config.sweep import RUN_THREADS, SweepConfig
from trident.errors import InputError
from trident.evaluation.analysis_file import FILE_NAME as ANALYSIS_FILE
from trident.evaluation.analysis_file import read_analysis, write_analysis
from trident.evaluation.significance import run_significance_tests
from trident.families.registry import BASELINE_FAMILY
from trident.files import write_text
from trident.inference.analysis import analyze_errors, measure_calibration
from trident.inference.export import export_model, format_model_config
from trident.inference.metadata import read_metadata
from trident.records import ENSEMBLE, get_exported_run
from trident.results.scores import METRIC_LABELS, format_percent
from trident.sweep.directory import MODEL_DIRECTORY, WINNER_CONFIG_FILE
from trident.sweep.models import ModelStore
from trident.sweep.run_store import get_run_spec
from trident.sweep.stages.confirm import compute_mean_scores
from trident.sweep.stages.search import get_role
from trident.sweep.state import SweepState
from trident.sweep.study import compute_importance, filter_trials
from trident.training.ensemble import cross_validate_gain, select_weights

_EXPORTS = frozenset([MODEL_DIRECTORY, ANALYSIS_FILE, WINNER_CONFIG_FILE])


def select_and_export_model(config: SweepConfig, state: SweepState, models: ModelStore) -> None:
    sweep = state.sweep
    if sweep.winner:
        _export_winner(state, models, find_missing_exports(state))
        return
    print("Comparing the candidates, testing them and exporting the winner.", file=sys.stderr)
    runs = state.get_candidate_runs(*state.candidate_groups)
    models.save_outcomes([run for run in runs if run.state == "COMPLETE"], "val")
    best_groups = select_best_groups(config, state)
    means = compute_mean_scores({g: state.get_candidate_runs(g) for g in best_groups.values()})
    if not (eligible := [group for role, group in best_groups.items() if role in config.families]):
        error = next((run.error for run in runs if run.error), "")
        raise state.record_fatal_error(f"No family produced a model. The first error was: {error}")
    winner = max(eligible, key=means.__getitem__)
    if (ensemble_wins := _build_ensemble(config, state, models, best_groups, winner)) is not None:
        best_groups[ENSEMBLE] = ENSEMBLE
        winner = ENSEMBLE if ensemble_wins else winner
    importance = {}
    for family, search in config.searches.items():
        backbones = {run.backbone for run in state.get_candidate_runs(best_groups.get(family, ""))}
        trials = [run for run in state.trials[family] if run.backbone in backbones]
        comparable = filter_trials(config.default_configs[family], search.space, trials)
        importance[family] = compute_importance(comparable, search.space)
    state.record_selection(winner, best_groups, importance)  # before the test split is read

    controls = ([*s.reference_groups, s.default_group or ""] for s in sweep.searches.values())
    models.score_test_split(
        state.get_candidate_runs(*dict.fromkeys(chain(best_groups.values(), *controls)))
    )
    score_baseline(state, models)
    _export_winner(state, models, _EXPORTS)
    state.set_verdicts(run_significance_tests(state.directory, sweep, state.runs))
    state.finalize_best_model()


def export_provisional_model(
    state: SweepState, models: ModelStore, families: Sequence[str]
) -> None:
    """Export the best baseline, so that there is a model while the search runs."""
    baselines = [run for run in state.get_stage_runs("screen") if run.state == "COMPLETE"]
    if not baselines or models.find_missing_models(baselines):
        return
    run = max(baselines, key=lambda run: (get_role(run) in families, run.value or 0))
    path, embeddings = state.directory / MODEL_DIRECTORY, models.get_embeddings(run, "val")
    export_model(path, models.load_model(run), models.prepared, embeddings)
    note = (
        f"A provisional model is ready in {MODEL_DIRECTORY}/: {run.name}, with a validation "
        f"{METRIC_LABELS[state.sweep.metric]} of {format_percent(run.value or 0)}. "
        "The winner will replace it."
    )
    state.set_provisional_model(run, note)
    print(f"{note} To use it: trident predict {shlex.quote(str(path))} IMAGE", file=sys.stderr)


def select_best_groups(config: SweepConfig, state: SweepState) -> dict[str, str]:
    """Return each role's best candidate on validation. A tie goes to a reference config."""
    groups = {group: state.get_candidate_runs(group) for group in state.candidate_groups}
    means, best_groups = compute_mean_scores(groups), dict[str, str]()

    def get_rank(group: str) -> tuple[bool, float]:
        runs = groups[group]
        return not runs[0].seeded or len(runs) >= config.options.confirm_seeds, means[group]

    for group in sorted(means, key=get_rank, reverse=True):
        best_groups.setdefault(get_role(groups[group][0]), group)
    for family, trials in state.trials.items():
        if trials and family not in best_groups:
            errors = (run.error for run in state.runs.values() if run.family == family)
            raise state.record_fatal_error(
                f"No config of {family} trained on every seed. "
                f"The first error was: {next(filter(None, errors), '')}"
            )
    return best_groups


def score_baseline(state: SweepState, models: ModelStore) -> None:
    runs = [run for run in state.get_stage_runs("screen") if run.family == BASELINE_FAMILY]
    complete = (run for run in runs if run.state == "COMPLETE")
    if best := max(complete, key=lambda run: run.value or 0, default=None):
        models.score_test_split([best])
        state.set_baseline(best)


def find_missing_exports(state: SweepState) -> frozenset[str]:
    """Return the names of the winner's files that are missing or corrupt."""
    directory, valid = state.directory, set()
    with suppress(InputError):
        read_metadata(directory / MODEL_DIRECTORY)
        valid.add(MODEL_DIRECTORY)
    with suppress(InputError):
        if read_analysis(directory):
            valid.add(ANALYSIS_FILE)
    if (directory / WINNER_CONFIG_FILE).exists():
        valid.add(WINNER_CONFIG_FILE)
    return _EXPORTS - valid


def _build_ensemble(
    config: SweepConfig,
    state: SweepState,
    models: ModelStore,
    best_groups: Mapping[str, str],
    leader: str,
) -> bool | None:
    """Return whether an ensemble beats the candidate `leader`, or None if none was built."""
    baselines = [run for run in state.get_stage_runs("screen") if run.state == "COMPLETE"]
    runs = [run for run in baselines if get_role(run) in config.families]
    runs += state.get_candidate_runs(*(best_groups[f] for f in config.searches if f in best_groups))
    # A candidate's seeds share the weight of one model.
    run_counts = Counter((run.family, run.backbone) for run in runs)
    priors = [1 / run_counts[run.family, run.backbone] for run in runs]
    weights, top_k = dict[str, float](), config.shared_config.top_k
    if len(run_counts) > 1:
        scores, candidates = models.compute_closed_world_scores(runs)
        selected = select_weights(scores, priors, candidates, top_k)
        weights = {run.name: weight for run, weight in zip(runs, selected, strict=True) if weight}
    if len(weights) < 2:
        state.delete_ensemble()
        return None
    leader_runs = state.get_candidate_runs(leader)
    gain = cross_validate_gain(scores, priors, [*map(runs.index, leader_runs)], candidates, top_k)
    ensemble = models.create_ensemble(ENSEMBLE, "blend", weights, config.shared_config)
    state.add_ensemble_candidate(ensemble)
    finding = (
        "Validation is too small to cross-validate it, so it cannot win."
        if gain is None
        else f"In cross-validation it differs from {leader} by {100 * gain:+z.1f} AUC points."
    )
    state.set_note(
        ENSEMBLE,
        "The ensemble's validation score is optimistically biased, because validation selected "
        f"its weights. {finding}",
    )
    # `gain` is in closed-world AUC, but the sweep's objective may be another metric.
    leader_score = fmean(run.value or 0 for run in leader_runs)
    return gain is not None and gain > 0 and (ensemble.value or 0) > leader_score


def _export_winner(state: SweepState, models: ModelStore, names: frozenset[str]) -> None:
    if not names:
        return
    directory, prepared = state.directory, models.prepared
    run = get_exported_run(state.sweep, state.runs)
    if names & {MODEL_DIRECTORY, ANALYSIS_FILE}:
        model, test = models.load_model(run), models.get_embeddings(run, "test")
        card = export_model(
            directory / MODEL_DIRECTORY, model, prepared, models.get_embeddings(run, "val")
        )
        write_analysis(directory, analyze_errors(model, prepared, test, card))
        state.set_calibration(measure_calibration(model, prepared, test, card))
    if WINNER_CONFIG_FILE in names:
        members = [(get_run_spec(member), weight) for member, weight in state.get_members(run)]
        command = f"trident train --config {WINNER_CONFIG_FILE}"
        header = f"# {run.name}, the exported model. To repeat it: {command}\n"
        write_text(
            directory / WINNER_CONFIG_FILE,
            header + format_model_config(members, prepared, RUN_THREADS),
        )
