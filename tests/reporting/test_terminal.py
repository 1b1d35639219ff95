import io
import json
import subprocess
import sys
from types import SimpleNamespace
from typing import get_args

import pytest
from rich.console import Console

from tests import factories
from trident.cli.main import main
from trident.records import Phase, SearchRecord, get_run_path, read_run
from trident.reporting.serialization import read_result_rows, read_summary, read_trial_rows
from trident.reporting.terminal import display_progress


def run_status(directory, capsys):
    """Return the JSON object and the printed text of `trident status`."""
    assert main(["status", str(directory), "--json"]) == 0
    output = capsys.readouterr()
    return json.loads(output.out), " ".join(output.err.split())


def test_status_lists_every_family(compared_sweep, capsys):
    summary, text = run_status(compared_sweep, capsys)
    winner, families = summary["winner"], summary["families"]
    assert (winner["family"], winner["backbone"]) == ("prototypes", factories.SIGLIP)
    assert set(families) == {
        "trident",
        "prototypes",
        "gaussian",
        "linear",
        "zero-shot",
        "blend",
        "compcos",
    }
    assert (
        families["zero-shot"]["test"]
        == read_run(get_run_path(compared_sweep, "zero-shot-siglip2-base-patch16-224")).test
    )
    assert families["linear"]["val"] == summary["baseline"]["val"]
    assert list(summary["splits"]["trial-002"]["each"]) == ["1", "2"]
    tables = {verdict["table"] for verdict in summary["verdicts"]}
    assert tables == {"results", "confirmation", "ablation", "splits", "sensitivity"}
    assert text.index("Zero-shot") < text.index("won, with") < text.index("TRIDENT best trials")
    assert "have a <copy> in training" in text
    assert "Trained on cpu (64 runs)" in text


def test_partly_tested_ablation_is_shown_on_validation(tmp_path, capsys):
    sweep, runs = factories.make_finished_sweep(phase="ablation")
    runs[-1].test = None
    _, text = run_status(factories.write_records(tmp_path, sweep, runs), capsys)
    assert "Ablation val AUC" in text
    assert "full 56.0 ± 1.7" in text


@pytest.mark.parametrize("winner", ["trial-002", None])
def test_status_mentions_earlier_winners(winner, tmp_path, capsys):
    factories.write_records(
        tmp_path, *factories.make_finished_sweep(winner=winner, earlier_winners=["trial-003"])
    )
    _, text = run_status(tmp_path, capsys)
    assert "also scored before" in text
    assert "for trial-003." in text


@pytest.mark.parametrize("phase", get_args(Phase))
def test_status_works_in_every_phase_without_run_records(phase, tmp_path, capsys):
    summary, _ = run_status(
        factories.write_records(tmp_path, factories.make_finished_sweep(phase=phase)[0], []), capsys
    )
    assert (summary["phase"], summary["winner"]) == (phase, None)


def test_status_does_not_import_numpy(tmp_path):
    factories.write_records(tmp_path, *factories.make_finished_sweep())
    code = (
        "import sys; from trident.cli.main import main; main(['status', sys.argv[1]]);"
        "assert 'numpy' not in sys.modules"
    )
    process = subprocess.run(
        [sys.executable, "-c", code, tmp_path], capture_output=True, check=True
    )
    assert b"seeds only" in process.stdout


def test_status_lists_each_search(compared_sweep, plugin_label, capsys):
    summary, text = run_status(compared_sweep, capsys)
    assert summary == read_summary(compared_sweep)  # which therefore holds only JSON types
    trident, plugin = summary["searches"]["trident"], summary["searches"]["compcos"]
    assert (summary["trials"], summary["ablation"]) == (trident["trials"], trident["ablation"])
    assert [trial["number"] for trial in plugin["trials"]] == [0, 1, 2, 3]
    assert list(plugin["ablation"]) == ["full", "no-mlp"]
    assert list(plugin["best"]) == ["name", "params", "val", "test"]
    assert plugin["best"]["test"] == summary["families"]["compcos"]["test"]
    assert (plugin["backbone"], plugin["importance"]["lr"]) == (factories.SIGLIP, 0.7)

    verdicts = {(v["table"], v["split"], v["model"], v["against"]): v for v in summary["verdicts"]}
    gap = plugin["best"]["test"]["auc"] - trident["best"]["test"]["auc"]
    verdict = verdicts["results", "test", "compcos-trial-002", "trial-002"]
    assert verdict["difference"] == pytest.approx(gap)
    assert verdicts["ablation", "test", "no-faa", "full"]["level"] == 0.975
    assert verdicts["ablation", "test", "compcos-no-mlp", "compcos-full"]["level"] == 0.95
    for expected in (f"After 4 trials of {plugin_label}", f"{plugin_label} ablation", "[/b]$"):
        assert expected in text


def test_top_level_trials_are_empty_without_default_family(tmp_path, capsys):
    sweep = factories.make_sweep(searches={"compcos": SearchRecord("compcos-", trial_count=4)})
    factories.write_records(tmp_path, sweep, factories.make_plugin_trials())
    summary, _ = run_status(tmp_path, capsys)
    assert (summary["trials"], summary["ablation"]) == ([], {})
    assert len(summary["searches"]["compcos"]["trials"]) == 4
    assert summary["searches"]["compcos"]["best"] is None
    assert read_result_rows(tmp_path) == []


def test_rows_for_data_frames(compared_sweep, plugin_label):
    trials = read_trial_rows(compared_sweep)
    assert [row["family"] for row in trials] == ["trident"] * 6 + ["compcos"] * 4
    assert list(trials[6])[:7] == ["family", "number", "name", "state", "value", "epochs", "lr"]
    assert (trials[6]["state"], trials[6]["params_state"]) == ("COMPLETE", True)

    winner, *others = read_result_rows(compared_sweep)
    assert (winner["model"], winner["seeds"], winner["verdict"]) == ("Text prototypes", 0, "winner")
    (row,) = (row for row in others if row["model"] == f"{plugin_label}, defaults")
    assert (row["family"], row["group"], row["seeds"]) == ("compcos", "compcos-trial-000", 3)
    assert row["difference"] == pytest.approx(row["test_auc"] - winner["test_auc"])
    assert row["difference_low"] < row["difference"] < row["difference_high"]


def test_status_never_pools_or_ranks_training_versions(tmp_path, capsys):
    sweep, runs = factories.make_finished_sweep()
    for run in runs:
        if run.name in ("trial-002", "trial-002-seed-101") or run.stage == "ablation":
            run.training_version = 1
    summary, text = run_status(factories.write_records(tmp_path, sweep, runs), capsys)
    assert summary["winner"]["test"]["auc"] == pytest.approx(0.55)
    assert "55.0 ± 0.0 over 2 seeds" in text
    assert "Best trials 3 1 0 (paper) 4" in text
    assert summary["ablation"]["full"]["test"]["auc"] == pytest.approx(0.54)  # it has one version
    assert "omit 2 runs" in summary["notes"]["training_versions"]
    assert "Resuming the sweep retrains" in text


def test_outdated_winner_is_listed_but_not_ranked(tmp_path, capsys):
    sweep, runs = factories.make_finished_sweep()
    for run in runs:
        run.training_version = 1 if run.group == "trial-002" else 2
    summary, text = run_status(factories.write_records(tmp_path, sweep, runs), capsys)
    assert summary["winner"]["test"]["auc"] == pytest.approx(0.54)
    assert summary["confirmation"]["trial-002"] == {"val": None, "test": None}
    assert "The winner, trial-002, has no test result that can be compared." in text


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


def make_running_state():
    runs = [
        factories.make_run(
            f"trial-{n:03}", 0.5 + n / 100, state="RUNNING" if n else "COMPLETE", epochs=1
        )
        for n in range(12)
    ]
    sweep = factories.make_sweep({"trial_count": 12}, dataset_name="[/bold]shoes", seconds_left=600)
    return SimpleNamespace(sweep=sweep, runs={run.name: run for run in runs})


def test_terminal_shows_bars_time_left_and_best_trials(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = FakeTerminal()
    with display_progress(Console(file=screen, force_terminal=True, width=80, height=50)) as update:
        update(make_running_state())
    for text in ("[/bold]shoes", "10 min left", "1/12 runs", "1/50 epochs", "and 3 more", "61.0"):
        assert text in screen.getvalue()
    assert "0 (paper)" in screen.getvalue()
    assert "on cpu" in screen.getvalue()


def test_log_has_one_line_per_finished_run(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in a Jupyter kernel
    monkeypatch.setenv("TERM", "xterm-color")
    state = make_running_state()
    with display_progress() as update:
        update(state)
        update(state)
        state.runs["trial-003"].state = "PRUNED"
        update(state)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "trial-003: val AUC 53.0, pruned at epoch 1, on cpu (Search 2/12; about 10 min left)"
    ]


def test_terminal_shows_each_searched_family(monkeypatch, plugin_label):
    monkeypatch.setenv("TERM", "xterm")
    state, screen = make_running_state(), FakeTerminal()
    state.runs |= factories.index_runs(factories.make_plugin_trials())
    state.sweep.labels["compcos"] = plugin_label
    search = SearchRecord("compcos-", trial_count=12, default_group="compcos-trial-000")
    state.sweep.searches["compcos"] = search
    with display_progress(Console(file=screen, force_terminal=True, width=99, height=50)) as update:
        update(state)
    for text in ("TRIDENT search", f"{plugin_label} best trials", "4/12 runs", "0 (defaults)"):
        assert text in screen.getvalue()
