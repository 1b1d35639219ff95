"""Factories for sweep records and directories, shaped as the driver writes them."""

import base64
import io
import math
import random
import uuid
from dataclasses import replace

import numpy as np
from PIL import Image

from benchmarks import studies
from trident.evaluation import analysis_file
from trident.evaluation.outcomes import write_outcomes
from trident.evaluation.significance import compute_influence, run_significance_tests
from trident.records import (
    EpochResult,
    RunRecord,
    SearchRecord,
    SweepRecord,
    get_outcomes_path,
    write_run,
    write_sweep,
)

STARTED_AT = 1_800_000_000.0
SEEDS = (101, 102, 103)
DINO, SIGLIP = "facebook/dinov2-small", "google/siglip2-base-patch16-224"
SETTINGS = {
    "lr": 2e-4,
    "smoothing": 0.03,
    "local_features": 10,
    "standardize_words": False,
    "epochs": 50,
    "seed": 0,
}
LABELS = {
    "trident": "TRIDENT",
    "prototypes": "Text prototypes",
    "gaussian": "Gaussian head",
    "linear": "Linear probe",
    "zero-shot": "Zero-shot",
}
IMPORTANCE = {"lr": 0.5, "standardize_words": 0.35, "smoothing": 0.1}
SPECIAL_LABELS = ("<b>", "=1+1", "50%_off", "a|b & {c}", "<script>alert(1)</script>", "rosé 靴")


def make_metrics(auc):
    root = math.sqrt(auc)
    return {"auc": auc, "best_hm": 0.88 * root, "best_seen": 1.1 * root, "best_unseen": root}


def make_epoch(number, auc):
    losses = {"total": 3 / number, "comp": 2 / number}
    return EpochResult(number, losses, make_metrics(auc), 2.0, STARTED_AT + 2 * number)


def make_run(name, auc=0.5, *, stage="search", group=None, state="COMPLETE", epochs=6, **settings):
    """Return a TRIDENT run that reaches `auc` at its last epoch."""
    run = RunRecord(name, stage, group or name, state, SETTINGS | settings, family="trident")
    run.backbone, run.device, run.planned_epochs = DINO, "cpu", run.settings["epochs"]
    if stage == "search":
        run.number, run.params = int(name[-3:]), settings
    if epochs:
        run.history = [make_epoch(n, auc * (n / epochs) ** 0.4) for n in range(1, epochs + 1)]
        run.best_epoch, run.value, run.val = epochs, auc, make_metrics(auc)
    return run


def make_sweep(search=None, **changes):
    """Return a sweep that searches TRIDENT. `search` overrides fields of its `SearchRecord`."""
    search_fields = {"backbone": DINO, "trial_count": 6, "reference_epochs": {"paper": 50}}
    fields = {
        "id": uuid.uuid4().hex,
        "dataset": "/data/shoes",
        "dataset_name": "shoes",
        "sources": {"backbone": DINO, "image_size": 56},
        "provenance": {"data": "3f9a0c", "code": "0.1.0"},
        "metric": "auc",
        "top_k": 1,
        "open_world": False,
        "started_at": STARTED_AT,
        "labels": dict(LABELS),
        "baseline_family": "linear",
        "searches": {"trident": SearchRecord(**search_fields | (search or {}))},
    }
    return SweepRecord(**fields | changes)


def write_records(directory, sweep, runs):
    for run in runs:
        write_run(directory, run)
    write_sweep(directory, sweep)
    return directory


def index_runs(runs):
    return {run.name: run for run in runs}


def make_seeded_runs(stage, aucs_by_group, tested_groups, **settings):
    """Return a run table and its runs, from each group's validation AUC on each seed."""
    table, runs = {}, []
    for group, aucs in aucs_by_group.items():
        for seed, auc in zip(SEEDS, aucs, strict=False):
            changes = {"seed": seed} | ({} if group == "paper" else settings)
            run = make_run(f"{group}-seed-{seed}", auc, stage=stage, group=group, **changes)
            run.test = make_metrics(auc - 0.02) if group in tested_groups else None
            table.setdefault(group, []).append(run.name)
            runs.append(run)
    return table, runs


def make_trials():
    """Return six trials, of which trial-002 is the best, one is pruned and one failed."""
    rng, trials = random.Random(0), []
    states, epoch_counts = ["COMPLETE"] * 4 + ["PRUNED", "FAIL"], (6, 6, 6, 6, 3, 0)
    for number, auc in enumerate((0.40, 0.47, 0.56, 0.52, 0.31, 0.1)):
        params = {
            "lr": 2e-4 * 16 ** rng.random(),
            "smoothing": 0.3 * rng.random(),
            "local_features": rng.randint(2, 16),
            "standardize_words": number % 4 > 0,
        }
        state, epochs = states[number], epoch_counts[number]
        trials.append(make_run(f"trial-{number:03}", auc, state=state, epochs=epochs, **params))
    trials[-1].error = "The loss became NaN in epoch 1."
    return trials


def make_finished_sweep(search=None, **changes):
    """Return a sweep like release 0.1's, with no per-image outcomes. trial-002 wins."""
    trials = make_trials()
    candidates = {
        "paper": (0.38, 0.42, 0.40),
        "trial-002": (0.54, 0.57, 0.57),
        "trial-003": (0.50, 0.55, 0.51),
    }
    variants = {
        "full": (0.54, 0.57, 0.57),
        "no-faa": (0.50, 0.52, 0.53),
        "no-ortho": (0.55, 0.56, 0.57),
    }
    params, tested = trials[2].params, ("paper", "trial-002")
    confirmation, confirmation_runs = make_seeded_runs("confirm", candidates, tested, **params)
    ablation, ablation_runs = make_seeded_runs("ablation", variants, variants, **params)
    search_fields = {"importance": IMPORTANCE, "ablation": ablation, "ablated_group": "trial-002"}
    winner = changes.get("winner", "trial-002")
    fields = {
        "phase": "done",
        "baseline": {"val": make_metrics(0.53), "test": make_metrics(0.51)},
        "confirmation": confirmation,
        "winner": winner,
        "families": {"trident": winner} if winner else {},
    }
    sweep = make_sweep(search_fields | (search or {}), **fields | changes)
    return sweep, trials + confirmation_runs + ablation_runs


def make_compared_sweep(
    directory, plugin_label=None, plugin_seeded=True, has_sensitivity=False, **changes
):
    """Return a sweep of every built-in family, with verdicts. Text prototypes win.

    The per-image outcomes are written to `directory`. With `plugin_label`, the family "compcos" is
    also searched: it has no reference config, and beats TRIDENT.
    """
    runs, skills = make_trials(), {}

    def add_runs(group, stage, skill, seeds=(None,), family="trident", split=0, **params):
        seeded = family == "trident" or (family == "compcos" and plugin_seeded)
        names = []
        for seed in seeds if seeded else (None,):
            name = group + f"-seed-{seed}" * (seed is not None) + f"-split-{split}" * (split > 0)
            epochs = 6 if seeded else 1
            run = make_run(name, stage=stage, group=group, epochs=epochs, seed=seed or 0)
            run.family = "prototypes" if family == "zero-shot" else family
            run.seeded, run.split, run.params = seeded, split, params
            run.settings |= params
            run.backbone, skills[name] = DINO if group.endswith("small") else SIGLIP, skill
            runs.append(run)
            names.append(name)
        return names

    baselines = {"prototypes": 2.1, "gaussian": 1.7, "linear": 1.3, "zero-shot": 1.0}
    families = {family: f"{family}-siglip2-base-patch16-224" for family in baselines}
    screen = {g: add_runs(g, "screen", baselines[f], family=f) for f, g in families.items()}
    confirmation, other_group = dict(screen), "gaussian-dinov2-small"
    screen[other_group] = add_runs(other_group, "screen", 1, family="gaussian")
    confirmation |= {
        "paper": add_runs("paper", "confirm", 0.6, (0, *SEEDS[:2])),
        "trial-001": add_runs("trial-001", "confirm", 1.55, SEEDS, **runs[1].params),
        "trial-002": add_runs("trial-002", "confirm", 1.6, SEEDS, **runs[2].params),
        "blend": add_runs("blend", "blend", 1.7, family="blend"),
    }
    runs[-1].params = {families["prototypes"]: 0.7, "trial-002-seed-101": 0.3}
    variants = {"full": 1.6, "no-faa": 0.5, "no-ortho": 1.6}
    ablation = {g: add_runs(g, "ablation", skill, SEEDS) for g, skill in variants.items()}
    families |= {"trident": "trial-002", "blend": "blend"}
    splits = {
        families[f]: [add_runs(families[f], "splits", skill, family=f, split=n)[0] for n in (1, 2)]
        for f, skill in {"prototypes": 1.9, "gaussian": 1.8, "trident": 1.6}.items()
    }
    search = {"backbone": SIGLIP, "importance": IMPORTANCE, "default_group": "trial-001"}
    fields = {
        "phase": "done",
        "sources": {"backbone": f"{SIGLIP},{DINO}", "image_size": None},
        "screen": screen,
        "confirmation": confirmation,
        "splits": splits,
        "families": families,
        "winner": families["prototypes"],
        "notes": {"leaks": "2 test images have a <copy> in training."},
        "calibration": {"error": 0.031, "familiar": 0.95},
    }
    search |= {"ablation": ablation, "ablated_group": "trial-002"}
    sweep = make_sweep(search, **fields | changes)

    if plugin_label:
        trials = make_plugin_trials(plugin_seeded)
        runs += trials
        for trial, skill in ((trials[0], 1.2), (trials[2], 2.0)):
            arguments = trial.group, "confirm", skill, SEEDS, "compcos"
            confirmation[trial.group] = add_runs(*arguments, **trial.params)
        variants = {"compcos-full": 2.0, "compcos-no-mlp": 0.8}
        sweep.labels["compcos"], families["compcos"] = plugin_label, trials[2].group
        sweep.searches["compcos"] = SearchRecord(
            prefix="compcos-",
            backbone=SIGLIP,
            trial_count=len(trials),
            default_group=trials[0].group,
            importance={"lr": 0.7, "activation": 0.2},
            ablation={g: add_runs(g, "ablation", s, SEEDS, "compcos") for g, s in variants.items()},
            ablated_group=trials[2].group,
        )

    if has_sensitivity:
        search = sweep.searches["trident"]
        search.sensitivity = {"unchanged": add_runs("unchanged", "sensitivity", 1.6, SEEDS)}
        for setting, value, skill in (
            ("smoothing", 0.0, 1.6),
            ("smoothing", 0.3, 0.4),
            ("lr", 0.01, 1.6),
        ):
            group = f"{setting}-{value}"
            search.sensitivity[group] = add_runs(
                group, "sensitivity", skill, SEEDS, **{setting: value}
            )
            search.sensitivity_groups.setdefault(setting, []).append(group)
        search.sensitivity_center = "trial-002"
        search.setting_descriptions = {"smoothing": "α, the <b>smoothing</b> factor"}

    runs_by_name = index_runs(runs)
    _simulate_outcomes(directory, [runs_by_name[name] for name in skills], skills)
    baseline = runs_by_name[families["linear"]]
    sweep.baseline = {"val": baseline.val, "test": baseline.test}
    sweep.verdicts = run_significance_tests(directory, sweep, runs_by_name)
    return sweep, runs


def add_worlds(sweep, runs):
    """Give each tested candidate scores in every world, at top-1 and top-3."""
    sweep.report_top_k = [1, 3]
    for run in runs:
        if run.test and any(run.name in names for names in sweep.confirmation.values()):
            run.worlds = {
                world: {str(k): make_metrics(factor * run.test["auc"] ** (1 / k)) for k in (1, 3)}
                for world, factor in (("closed", 1), ("open", 0.5), ("calibrated", 0.6))
            }
            run.feasibility = {"vectors": "glove.txt@1", "pair_count": 90, "open_pair_count": 140}
    return sweep, runs


def make_plugin_trials(seeded=True):
    """Return four trials with values of mixed types, and settings named like other columns."""
    activations, trials = (None, "=1+1", "[/b]$\\x$", "<b>"), []
    for number, auc in enumerate((0.45, 0.5, 0.62, 0.58)):
        params = {"lr": 10.0 ** -(number + 2), "activation": activations[number]}
        params |= {"widths": [64] * (number + 1), "state": number % 2 == 0}
        trial = make_run(f"compcos-trial-{number:03}", auc, epochs=6 if seeded else 1)
        trial.params, trial.settings = params, params | {"seed": 0}
        trials.append(replace(trial, family="compcos", seeded=seeded))
    return trials


def _simulate_outcomes(directory, runs, skills):
    """Write simulated per-image outcomes for `runs`, and set each run's scores from them."""
    for split_index, split in ((0, "val"), (0, "test"), (1, "test"), (2, "test")):
        groups = {}
        for run in runs:
            if run.split == split_index:
                groups.setdefault(run.group, []).append(run)
        models = studies.simulate_study(
            np.random.default_rng([split_index, len(split)]),
            studies.Scenario(pair=0.3),
            20,
            [[n if run.seeded else None for n, run in enumerate(g)] for g in groups.values()],
            [skills[group[0].name] / 2 for group in groups.values()],
        )
        for group, model in zip(groups.values(), models, strict=True):
            for run, outcomes in zip(group, model, strict=True):
                write_outcomes(get_outcomes_path(directory, run.name, split), outcomes)
                auc = compute_influence(outcomes, "auc").score
                setattr(run, split, make_metrics(auc) | {"exact_auc": auc})
                run.value = run.val["auc"]


def make_analysis(labels=SPECIAL_LABELS):
    jpeg = io.BytesIO()
    Image.new("RGB", (30, 40), "teal").save(jpeg, "JPEG")
    thumbnail, top_five = base64.b64encode(jpeg.getvalue()).decode(), list(labels[:5])
    return analysis_file.Analysis(
        seed=101,
        images=120,
        metrics=make_metrics(0.52),
        seen_curve=[0.8, 0.78, 0.66, 0.4, 0.0],
        unseen_curve=[0.0, 0.3, 0.6, 0.7, 0.72],
        worst_pairs=[
            analysis_file.PairScore(label, False, 8, i, thumbnail, labels[i - 1])
            for i, label in enumerate(labels)
        ],
        confusions=[analysis_file.Confusion(label, labels[0], 3, 8) for label in labels[1:]],
        image_to_text=[
            analysis_file.ImageToText(thumbnail, label, False, label == labels[0], top_five)
            for label in labels
        ],
        text_to_image=[
            analysis_file.TextToImage(label, [thumbnail] * 5, top_five) for label in labels[:2]
        ],
        precision_curves={
            word_type: {
                "thresholds": [0.9, 0.2],
                "coverages": [0.4, 1.0],
                "precisions": [0.97, 0.7],
            }
            for word_type in ("attribute", "object")
        },
    )


def write_compared_sweep(directory, **changes):
    write_records(directory, *add_worlds(*make_compared_sweep(directory, **changes)))
    analysis_file.write_analysis(directory, replace(make_analysis(), seed=None))
    return directory


def write_finished_sweep(directory, **changes):
    write_records(directory, *make_finished_sweep(**changes))
    analysis_file.write_analysis(directory, make_analysis())
    return directory
