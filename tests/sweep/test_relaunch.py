"""Later launches of a finished sweep of two searched families, through the CLI and real Ray."""

import csv
import shutil
import signal
from dataclasses import replace

import pytest
import torch

from tests.features.photos import write_photos
from tests.sweep.processes import assert_consistent
from tests.tiny_models import save_tiny_dinov2
from trident.cli.main import main
from trident.families.linear import LinearProbe
from trident.families.registry import load_families
from trident.records import read_runs, read_sweep, write_run
from trident.reporting.serialization import read_summary
from trident.sweep.scheduler import Scheduler

OLD_SCORE = 2.0  # impossible, so it would win any ranking that included it


def create_family_classes():
    """Return two searched families that train in milliseconds. Ray pickles local classes."""

    class Shallow(LinearProbe):
        name, is_seeded = "shallow", True
        search_space = {"inverse_penalty": [0.003, 0.01, 0.03]}
        references = {"strong": {"inverse_penalty": 0.001}}
        ablations = {"weak": {"inverse_penalty": 0.02}}

    class Deep(Shallow):
        name, is_seeded, references, ablations = "deep", False, {}, {}

    return [Shallow, Deep]


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    """The directory of a sweep whose data, labels.csv beside it, has no split column."""
    root = tmp_path_factory.mktemp("relaunch")
    photos = write_photos(root / "photos", per_pair=8, auxiliary=False)
    rows = torch.load(photos / "metadata_compositional-split-natural.t7")
    with (root / "labels.csv").open("w", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["image", "attribute", "object"])
        writer.writerows([f"photos/images/{r['image']}", r["attr"], r["obj"]] for r in rows)
    flags = ["--dataset", root / "labels.csv", "--backbone", save_tiny_dinov2(root / "backbone")]
    flags += ["--family", *load_families(create_family_classes())]
    flags += ["--set", "shallow.probe_depth=0.5", "--set", "deep.probe_depth=1"]
    flags += ["--trials", 2, "--confirm-top", 1, "--confirm-seeds", 2]
    assert launch_sweep(root / "sweep", *flags) == 0
    return root / "sweep"


@pytest.fixture
def directory(finished_sweep, tmp_path):
    return shutil.copytree(finished_sweep, tmp_path / "sweep")


def launch_sweep(directory, *flags):
    return main(["sweep", "--out", str(directory), "--parallel", "1", *map(str, flags)])


def interrupt_launch(directory, stage, *flags):
    """Launch the sweep, and send SIGINT when the first run of `stage` is complete."""
    handle_report, pending_signals = Scheduler.handle_report, [signal.SIGINT]

    def handle_report_and_interrupt(scheduler, job, report):
        handle_report(scheduler, job, report)
        if pending_signals and report.is_complete and read_sweep(directory).phase == stage:
            signal.raise_signal(pending_signals.pop())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "handle_report", handle_report_and_interrupt)
        assert launch_sweep(directory, *flags) == 130
    states = {run.state for run in read_runs(directory).values() if run.stage == stage}
    assert states == {"COMPLETE", "WAITING"}


def mark_as_outdated(directory, is_outdated):
    """Give the runs for which `is_outdated` is true version 1 and `OLD_SCORE`."""
    for run in filter(is_outdated, read_runs(directory).values()):
        write_run(directory, replace(run, training_version=1, value=OLD_SCORE))


def test_sweep_saves_generated_split_and_tests_every_family(finished_sweep):
    assert (finished_sweep.parent / "labels.csv.trident-split.json").is_file()
    assert_consistent(finished_sweep)
    summary = read_summary(finished_sweep)
    assert [*summary["searches"]] == ["shallow", "deep"]
    for search in summary["searches"].values():
        assert len(search["trials"]) == 2 and search["best"]["test"]


@pytest.mark.slow
def test_bare_command_finishes_interrupted_ablation_and_splits(directory, capsys):
    interrupt_launch(directory, "ablation", "--ablate", "--ablation-seeds", 2, "--splits", 3)
    interrupt_launch(directory, "splits")
    assert launch_sweep(directory) == 0
    sweep, runs = read_sweep(directory), assert_consistent(directory)
    assert sweep.phase == "done" and not sweep.earlier_winners
    assert sweep.splits.keys() >= {sweep.families["shallow"], sweep.families["deep"]}
    for names in sweep.splits.values():
        assert [runs[name].split for name in names if runs[name].test] == [1, 2, 3]
    ablation = sweep.searches["shallow"].ablation
    assert {
        group: [runs[name].settings["seed"] for name in names if runs[name].test]
        for group, names in ablation.items()
    } == {"shallow-full": [101, 102], "shallow-weak": [101, 102]}

    summary = read_summary(directory)
    capsys.readouterr()
    assert launch_sweep(directory, "--splits", 1, "--ablation-seeds", 1) == 0
    stderr = capsys.readouterr().err
    assert "keeps its --splits 3" in stderr and "keeps its --ablation-seeds 2" in stderr
    assert read_summary(directory) == summary


@pytest.mark.slow
def test_outdated_runs_are_retrained_only_when_a_new_run_is_compared_with_them(directory):
    mark_as_outdated(directory, lambda run: run.family == "shallow")
    old_runs, old_winner = read_runs(directory), read_sweep(directory).winner
    assert launch_sweep(directory) == 0
    assert read_runs(directory) == old_runs and read_sweep(directory).winner == old_winner

    assert launch_sweep(directory, "--confirm-seeds", 3) == 0
    runs, sweep = assert_consistent(directory), read_sweep(directory)
    assert {run.training_version for run in runs.values()} == {2}
    assert max(run.value for run in runs.values()) <= 1
    assert len(sweep.confirmation["shallow-strong"]) == 3
    assert "shallow" in sweep.notes["training_version"] and sweep.earlier_winners == [old_winner]
    assert all(
        run.history == runs[name].history for name, run in old_runs.items() if "deep" in name
    )


@pytest.mark.slow
def test_sweep_that_mixes_versions_is_repaired_without_a_flag(directory):
    old_runs = read_runs(directory)
    mark_as_outdated(directory, lambda run: run.name in ("shallow-trial-000", "shallow-trial-001"))
    assert launch_sweep(directory) == 0
    runs = assert_consistent(directory)
    assert {name: (run.training_version, run.value, run.test) for name, run in runs.items()} == {
        name: (2, run.value, run.test) for name, run in old_runs.items()
    }
    retrained = {name for name, run in runs.items() if run.history != old_runs[name].history}
    assert retrained == {"shallow-trial-000", "shallow-trial-001"}
    assert read_sweep(directory).winner
