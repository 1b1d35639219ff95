"""The sentences and names that the terminal, the report and MLflow share."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from trident.records import ENSEMBLE, RunRecord, SweepRecord, get_trials
from trident.results.comparisons import (
    Runs,
    build_candidate_rows,
    find_outdated_runs,
    get_current_trials,
    get_split_rows,
    get_table_runs,
    select_ablation_rows,
)
from trident.results.leaderboard import Leaderboard, LeaderboardEntry, build_leaderboard, get_label
from trident.results.scores import (
    BETTER,
    METRIC_LABELS,
    NOT_SIGNIFICANT,
    UNDETERMINED,
    WORSE,
    format_count,
    format_percent,
    format_points,
    has_inexact_auc,
    normalize_whitespace,
)
from trident.results.sensitivity import build_setting_curves

SPLIT_LABELS = {"val": "validation", "test": "test"}
PHASE_LABELS = {
    "screen": "baseline stage",
    "search": "search",
    "confirm": "confirmation",
    "test": "test",
    "reference": "reference stage",
    "ablation": "ablation",
    "splits": "evaluation on other splits",
    "sensitivity": "sensitivity analysis",
}
STATE_LABELS = {
    "COMPLETE": "complete",
    "PRUNED": "pruned",
    "FAIL": "failed",
    "RUNNING": "unfinished",
    "WAITING": "waiting",
}
_FEW_UNSEEN_PAIRS = 30
_VERDICT_HEADINGS = {
    WORSE: "Worse than the full model",
    BETTER: "Better than the full model",
    NOT_SIGNIFICANT: "Not significant",
    UNDETERMINED: "Too little data to test",
}


def format_title(sweep: SweepRecord, family: str, noun: str) -> str:
    """Return `noun` as a heading, with the family's label if several families are searched."""
    return f"{get_label(sweep, family)} {noun}" if len(sweep.searches) > 1 else noun.capitalize()


def format_protocol(sweep: SweepRecord) -> str:
    return f"{'open' if sweep.open_world else 'closed'} world, top-{sweep.top_k}"


def shorten_backbone(backbone: str) -> str:
    """Return `backbone` without its publisher or parent directory."""
    return " + ".join(name.rstrip("/").rpartition("/")[2] for name in backbone.split(" + "))


def list_searched_settings(trials: Iterable[RunRecord]) -> list[str]:
    return list(dict.fromkeys(name for run in trials for name in run.params))


def format_value(value: object) -> str:
    """Return a setting's value on one line. Booleans, lists and dicts are written as JSON."""
    if isinstance(value, float):
        return f"{value:.3g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "none" if value is None else normalize_whitespace(text)


def count_trained_epochs(run: RunRecord) -> int:
    """Return the last epoch's number. Epoch 0, if a family has one, precedes training."""
    return run.history[-1].epoch if run.history else 0


def format_device_counts(runs: Runs) -> str:
    counts = Counter(run.device for run in runs.values() if run.device).most_common()
    return ", ".join(f"{device} ({format_count(count, 'run')})" for device, count in counts)


def format_loading_snippet(tracking_uri: str, model_uri: str) -> list[str]:
    """Return the lines of Python that load the model at `model_uri` and call it."""
    return [
        "import mlflow, pathlib",
        f"mlflow.set_tracking_uri({tracking_uri!r})",
        f"model = mlflow.pyfunc.load_model({model_uri!r})",
        "model.predict([pathlib.Path('photo.jpg').read_bytes()], params={'top_k': 3})",
    ]


def describe_sweep(sweep: SweepRecord, runs: Runs, running: bool) -> list[str]:
    """Return sentences that state the main results, or why there are none yet."""
    sentences = describe_results(sweep, runs)
    if sweep.kind == "ablation":
        sentences.append("An ablation with fixed hyperparameters.")
        for family in sweep.searches:
            label = f"{get_label(sweep, family)}. " if len(sweep.searches) > 1 else ""
            sentences += [label + finding for finding in describe_ablation(sweep, runs, family)]
    elif not sweep.winner:
        status = "There is no winner" + ("." if sweep.phase == "done" else " yet.")
        sentences = [status, *_describe_leading_run(sweep, runs), *sentences]
    if sweep.phase != "done":
        state = "is still running" if running else "was stopped; the same command resumes it"
        sentences.append(f"The {PHASE_LABELS[sweep.phase]} {state}.")
    return sentences


def describe_results(sweep: SweepRecord, runs: Runs) -> list[str]:
    """Return sentences on the winner, the searched families and earlier uses of the test split."""
    sentences = []
    if leaderboard := build_leaderboard(sweep, runs):
        sentences.append(_describe_winner(leaderboard.winner, sweep.metric))
        sentences += _describe_family_comparisons(sweep, runs, leaderboard)
        sentences += _describe_winner_comparisons(sweep, runs, leaderboard)
        sentences += _describe_tuning_gains(sweep, leaderboard)
    elif sweep.winner:
        sentences.append(f"The winner, {sweep.winner}, has no test result that can be compared.")
    if sweep.earlier_winners:
        sentences.append(
            "The test split was also scored before the sweep was extended, for "
            f"{', '.join(sweep.earlier_winners)}."
        )
    return sentences


def describe_ablation(sweep: SweepRecord, runs: Runs, family: str) -> list[str]:
    """Return one sentence for each verdict, which lists the variants of `family` that got it."""
    variants = defaultdict(list)
    for row in select_ablation_rows(sweep, runs, family)[1]:
        if gap := row.difference:
            detail = format_points(gap.mean)
            if gap.verdict == NOT_SIGNIFICANT:
                detail += f"; up to {format_percent(gap.max_plausible_gap)} not ruled out"
            caveat = f" ({gap.caveat})" if gap.caveat else ""
            variants[gap.verdict, caveat].append(f"{row.group} ({detail})")
    return [
        f"{heading}{caveat}: {', '.join(names)}."
        for expected_verdict, heading in _VERDICT_HEADINGS.items()
        for (verdict, caveat), names in sorted(variants.items())
        if verdict == expected_verdict
    ]


def describe_search(sweep: SweepRecord, runs: Runs, family: str) -> str:
    search = sweep.searches[family]
    counts = Counter[str](run.state for run in get_trials(runs, family))
    states = (f"{counts[state]} {label}" for state, label in STATE_LABELS.items() if counts[state])
    backbones = " and ".join(filter(None, (search.backbone, search.other_backbone)))
    backbone = f" on {backbones}" if backbones else ""
    total = format_count(search.trial_count, "trial")
    return f"{total} of {get_label(sweep, family)}{backbone}: {', '.join(states)}."


def describe_unsearched(sweep: SweepRecord, runs: Runs, family: str) -> list[str]:
    """Return sentences on the settings of the family's space that no trial varied, and why."""
    settings, trials = defaultdict(list), get_trials(runs, family)
    for setting, reason in sweep.searches[family].unsearched.items():
        settings[f"Not searched, because {reason}"].append(setting)
    for setting in list_searched_settings(trials):
        if len({format_value(run.params.get(setting)) for run in trials}) == 1:
            count = format_count(len(trials), "trial")
            settings[f"In the search space, but with one value after {count}"].append(setting)
    return [f"{heading}: {', '.join(names)}." for heading, names in settings.items()]


def describe_sensitivity(sweep: SweepRecord, runs: Runs, family: str) -> list[str]:
    """Return sentences on which settings matter, the one with the largest effect first."""
    metric, label = sweep.metric, METRIC_LABELS[sweep.metric]
    curves = build_setting_curves(sweep, runs, family)
    sentences, others = [], defaultdict(list)
    for curve in sorted(curves, key=lambda curve: -curve.compute_spread(metric)):
        spread = f"{format_percent(curve.compute_spread(metric))} points"
        effects = defaultdict(list)
        for point in curve.list_significant_points(metric):
            gap = point.differences[metric]
            effects[gap.qualified_verdict].append(
                f"{format_value(point.value)} ({format_points(gap.mean)})"
            )
        verdicts = {p.differences[metric].verdict for p in curve.points if p.differences}
        if effects:
            findings = "; ".join(f"{verdict} at {', '.join(v)}" for verdict, v in effects.items())
            best = format_value(next(point.value for point in curve.points if point.is_center))
            sentences.append(
                f"{curve.setting} matters: validation {label} spans {spread}. "
                f"Against its selected value, {best}, it is {findings}."
            )
        else:
            heading = "No significant effect" if NOT_SIGNIFICANT in verdicts else "Not testable"
            others[heading].append(f"{curve.setting} ({spread})")
    return sentences + [
        f"{heading}, with the span of validation {label}: {', '.join(settings)}."
        for heading, settings in others.items()
    ]


def describe_selection(sweep: SweepRecord, runs: Runs, leaderboard: Leaderboard) -> list[str]:
    """Return sentences on why the winner won, and not the trial with the best score."""
    metric, label, winner = sweep.metric, METRIC_LABELS[sweep.metric], leaderboard.winner
    rows, sentences = build_candidate_rows(sweep, runs, "val"), []
    for family, best in leaderboard.best_by_family.items():
        search = sweep.searches[family]
        trials = [run for run in get_current_trials(runs, family) if run.value is not None]
        if not trials:
            continue
        top = max(trials, key=lambda run: run.value or 0)
        is_reference = search.is_reference_trial(top)
        group = search.reference_groups[top.number or 0] if is_reference else top.group
        text = (
            f"The best trial of {best.role_label} was {top.name}, with a validation {label} of "
            f"{format_percent(top.value or 0)} from one run."
        )
        if best.val.seeded:
            text += (
                " The best of many runs is partly luck, so the leaders were retrained on new seeds."
            )
        row, mean = rows.get(group), format_percent(best.val.means[metric])
        if group == best.group:
            text += f" It stayed ahead, with a mean of {mean}." * best.val.seeded
        elif row and row.runs and len(row.runs) == row.planned_count:
            text += (
                f" There it had a mean of {format_percent(row.means[metric])} over "
                f"{format_count(len(row.runs), 'seed')}, and {best.group} had {mean} over "
                f"{len(best.val.runs)}, so {best.group} replaced it."
            )
        else:
            text += f" It lacks a result on some seed, so {best.group} replaced it."
        sentences.append(text)

    rivals = [
        entry for entry in leaderboard.others if sweep.families.get(entry.role) == entry.group
    ]
    if rivals:
        rival = rivals[0]
        ours, theirs = (entry.val.means[metric] for entry in (winner, rival))
        text = (
            f"Families are ranked by mean validation {label}: {winner.phrase} has "
            f"{format_percent(ours)}, and {rival.phrase} {format_percent(theirs)}."
        )
        if ENSEMBLE in (winner.role, rival.role) and (theirs > ours or winner.role == ENSEMBLE):
            outcome = "did" if winner.role == ENSEMBLE else "did not"
            text += (
                f" An ensemble wins only if it also leads in cross-validation, which it {outcome}."
            )
        elif theirs > ours and rival.source is None:
            text += f" {rival.label} was fitted only for comparison, and cannot win."
        sentences.append(text)
    leader = max(leaderboard.entries, key=lambda entry: entry.test.means[metric])
    if leader is not winner:
        sentences.append(f"On test, {leader.phrase} scores higher, but test scores select nothing.")
    return sentences


def describe_split_size(sweep: SweepRecord, split: str) -> str | None:
    """Return a sentence on the number of pairs, which limits how narrow an interval can be."""
    if not (counts := sweep.counts.get(split)):
        return None
    unseen, seen, images = (
        format_count(counts[key], key.replace("_", " ").removesuffix("s"))
        for key in ("unseen_pairs", "seen_pairs", "images")
    )
    return f"The {SPLIT_LABELS[split]} split has {unseen}, {seen} and {images}."


def find_unranked_runs(sweep: SweepRecord, runs: Runs) -> tuple[set[str], set[str]]:
    """Return the outdated runs that the stored tables omit, and those that the searches omit."""
    ablations = (search.ablation for search in sweep.searches.values())
    tables = [sweep.screen, sweep.confirmation, sweep.splits, *ablations]
    in_tables = {name for t in tables for name in find_outdated_runs(get_table_runs(t, runs))}
    return in_tables, find_outdated_runs(run for run in runs.values() if run.stage == "search")


def get_notes(sweep: SweepRecord, runs: Runs) -> dict[str, str]:
    """Return the stored notes by topic, plus any note on mixed training versions."""
    in_tables, in_searches = find_unranked_runs(sweep, runs)
    if not (outdated := in_tables | in_searches):
        return sweep.notes
    note = (
        f"The results omit {format_count(len(outdated), 'run')} from an earlier version of the "
        "training code, because scores are comparable only within one version."
    )
    if in_tables:
        note += " Resuming the sweep retrains the runs that the tables lack."
    return {"training_versions": note} | sweep.notes


def list_notes(sweep: SweepRecord, runs: Runs) -> list[str]:
    """Return the notes and the exported model's calibration, as sentences."""
    sentences = list(get_notes(sweep, runs).values())
    if sweep.phase == "done" and (size := describe_split_size(sweep, "test")):
        if sweep.counts["test"]["unseen_pairs"] < _FEW_UNSEEN_PAIRS and not sweep.splits:
            size += " With so few unseen pairs, intervals are wide; --splits narrows them."
        sentences.insert(0, size)
    if (error := sweep.calibration.get("error")) is not None:
        sentences.append(
            f"The exported model has an expected calibration error of {format_percent(error)}% "
            "on the test split."
        )
    if (share := sweep.calibration.get("familiar")) is not None:
        sentences.append(
            f"The exported model flags {format_percent(share)}% of the test images as "
            "in-distribution."
        )
    return sentences


def _describe_leading_run(sweep: SweepRecord, runs: Runs) -> Iterator[str]:
    scored = [run for run in runs.values() if run.stage in ("screen", "search") and run.value]
    outdated = find_outdated_runs(scored)
    if current := [run for run in scored if run.name not in outdated]:
        best = max(current, key=lambda run: run.value or 0)
        yield (
            f"{best.name} leads with a validation {METRIC_LABELS[sweep.metric]} of "
            f"{format_percent(best.value or 0)}, from one unconfirmed run."
        )


def _describe_winner(winner: LeaderboardEntry, metric: str) -> str:
    subject, row = winner.phrase, winner.test
    if winner.source == "tuned":
        subject = f"Tuned {winner.role_label} ({winner.group})"
    elif winner.source is None and winner.role != ENSEMBLE:
        subject += f" on {shorten_backbone(winner.backbone)}"
    score = f"a test {METRIC_LABELS[metric]} of {row.metrics[metric]}"
    if row.seeded:
        score += f" over {format_count(len(row.runs), 'seed')}"
    if metric == "auc" and has_inexact_auc(row.means):
        score += f" ({format_percent(row.means['exact_auc'])} on the exact curve)"
    return f"{subject} won, with {score}."


def _describe_family_comparisons(
    sweep: SweepRecord, runs: Runs, leaderboard: Leaderboard
) -> Iterator[str]:
    """Compare the best of each other searched family with the best of the first."""

    def format_budget(family: str) -> str:
        count = sum(run.finished for run in get_current_trials(runs, family))
        return f"{format_count(count, 'trial')} of {get_label(sweep, family)}"

    families = list(sweep.searches)
    for family in families[1:]:
        budgets = f"After {format_budget(family)} and {format_budget(families[0])}"
        if difference := leaderboard.family_differences.get(family):
            entries = [leaderboard.best_by_family[name] for name in (family, families[0])]
            names = [entry.phrase for entry in entries]
            if entries[0].backbone != entries[1].backbone:
                names = [f"{e.phrase} on {shorten_backbone(e.backbone)}" for e in entries]
            reference = f"{names[1]} in test {METRIC_LABELS[sweep.metric]}"
            yield difference.format_sentence(f"{budgets}, {names[0]}", reference)
        else:
            yield f"{budgets}, there is no test result that compares the two."


def _describe_winner_comparisons(
    sweep: SweepRecord, runs: Runs, leaderboard: Leaderboard
) -> Iterator[str]:
    """Compare the winner with the first family's reference configs and with the runner-up."""
    winner, first_family = leaderboard.winner, next(iter(sweep.searches), "")
    competitors = [e for e in leaderboard.others if sweep.families.get(e.role, e.group) == e.group]
    # `_describe_family_comparisons` has stated the pairs that include the first family's best.
    stated_groups = {
        entry.group
        for family, entry in leaderboard.best_by_family.items()
        if winner.source and first_family in (family, winner.role)
    }
    entries = {e.group: e for e in leaderboard.list_references(first_family) + competitors[:1]}
    for entry in entries.values():
        if entry.test.difference and entry.group not in stated_groups:
            yield (-entry.test.difference).format_sentence("The winner", _qualify_phrase(entry))

    split_rows = {row.group: row for row in get_split_rows(sweep, runs)}
    for entry in competitors:
        if (row := split_rows.get(entry.group)) and row.difference:
            subject = f"On {format_count(len(row.runs), 'other split')}, the winner"
            yield (-row.difference).format_sentence(subject, entry.phrase)
            break


def _describe_tuning_gains(sweep: SweepRecord, leaderboard: Leaderboard) -> Iterator[str]:
    for family, best in leaderboard.best_by_family.items():
        if best.source != "tuned":
            yield (
                f"Tuning did not improve {best.role_label}: no trial beat its {best.config_name} "
                "on validation."
            )
        # `_describe_winner_comparisons` has compared the winner with these reference configs.
        references_stated = best is leaderboard.winner and family == next(iter(sweep.searches))
        subject = f"Tuned {best.role_label}" if best.source == "tuned" else best.phrase
        for entry in sorted(leaderboard.others, key=lambda entry: entry.source != "default"):
            gain = leaderboard.tuning_gains.get(entry.group) if entry.role == family else None
            if gain and not (references_stated and entry.source == "reference"):
                yield gain.format_sentence(subject, _qualify_phrase(entry))


def _qualify_phrase(entry: LeaderboardEntry) -> str:
    return f"{entry.phrase}, {entry.training_caveat}" if entry.training_caveat else entry.phrase
