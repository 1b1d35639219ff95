import csv
import html
import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from filelock import FileLock

from tests import factories
from trident.cli.main import main
from trident.evaluation.analysis_file import read_analysis, write_analysis
from trident.records import LOCK_FILE, get_run_path, read_run
from trident.reporting.published import get_published_metrics
from trident.reporting.report import write_report


def read_header(directory, write=True):
    """Return the text above the first section."""
    page = write_report(directory) if write else directory / "report.html"
    header = re.search("<header>(.*)</header>", page.read_text(), re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", header)).split())


def test_report_starts_with_results_and_skips_unchanged_files(tmp_path):
    factories.write_finished_sweep(
        tmp_path, provenance={"benchmark": "cgqa"}, earlier_winners=["trial-003"]
    )
    text = read_header(tmp_path)
    assert "Tuned TRIDENT (trial-002) won, with a test AUC of 54.0 ± 1.7" in text
    assert "16.0 points above TRIDENT with its paper config" in text
    assert "Linear probe 51.0 Test AUC, no seed" in text
    assert "TRIDENT, published LLaVA-1.5 8.0 22.6 CSP, published CLIP ViT-L 6.2" in text
    assert "The interval covers seeds only." in text
    assert "also scored before the sweep was extended, for trial-003" in text

    inodes = {path: path.stat().st_ino for path in tmp_path.rglob("*")}
    write_report(tmp_path)
    assert inodes == {path: path.stat().st_ino for path in tmp_path.rglob("*")}


@pytest.mark.parametrize(
    ("benchmark", "changes", "auc"),
    [
        ("cgqa", {}, 0.08),
        ("cgqa", {"top_k": 3}, None),
        ("cgqa", {"open_world": True}, None),
        ("ut-zappos", {}, None),
        ("", {"dataset": "cgqa"}, None),  # its counts were not the published ones
    ],
)
def test_published_metrics_require_same_protocol(benchmark, changes, auc):
    figures = get_published_metrics(
        factories.make_sweep(provenance={"benchmark": benchmark}, **changes)
    )
    assert (figures and figures["auc"]) == pytest.approx(auc)


def test_unfinished_sweep_has_no_winner(tmp_path):
    runs = [
        factories.make_run("trial-000", state="RUNNING"),
        factories.make_run("trial-001", epochs=0),
    ]
    factories.write_records(tmp_path, factories.make_sweep(), runs)
    write_analysis(tmp_path, factories.make_analysis())  # of a winner before an extension
    text = read_header(tmp_path)
    assert "no winner yet. trial-000 leads" in text
    assert "The search was stopped" in text
    assert "Examples" not in (tmp_path / "report.html").read_text()
    with FileLock(tmp_path / LOCK_FILE):
        assert "The search is still running" in read_header(tmp_path)


def test_sweep_without_runs_shows_its_error(tmp_path):
    factories.write_records(tmp_path, factories.make_sweep(error="Out of memory in <module>"), [])
    assert "Out of memory in <module>" in read_header(tmp_path)


def test_standalone_ablation_report(tmp_path):
    variants = {"full": (0.5, 0.52, 0.55), "no-cls": (0.4, 0.43, 0.45)}
    names, runs = factories.make_seeded_runs("ablation", variants, variants)
    factories.write_records(
        tmp_path,
        factories.make_sweep({"trial_count": 0, "ablation": names}, kind="ablation", phase="done"),
        runs,
    )
    assert "Worse than the full model (seeds only): no-cls (−9.7)" in read_header(tmp_path)
    tables = sorted(path.name for path in (tmp_path / "tables").iterdir())
    assert tables == ["ablation.csv", "ablation.md", "ablation.tex"]


def test_analysis_round_trips(tmp_path):
    write_analysis(tmp_path, factories.make_analysis())
    assert read_analysis(tmp_path) == factories.make_analysis()


def test_release_1_analysis_is_readable(tmp_path):
    write_analysis(tmp_path, factories.make_analysis())
    stored = json.loads((tmp_path / "analysis.json").read_text()) | {"format": 1}
    for pair in stored["worst_pairs"]:
        del pair["thumbnail"]
    (tmp_path / "analysis.json").write_text(json.dumps(stored))
    assert [pair.thumbnail for pair in read_analysis(tmp_path).worst_pairs] == [None] * 6


def test_header_and_results_table_list_every_family(compared_sweep):
    text = read_header(compared_sweep, write=False)
    assert "Text prototypes on siglip2-base-patch16-224 won" in text
    assert "Tuned TRIDENT is" in text
    assert "On 2 other splits, the winner is" in text
    assert "2 test images have a <copy> in training." in text
    assert "seeds only" not in text
    with (compared_sweep / "tables" / "results.csv").open(encoding="utf-8") as file:
        rows = {row["Model"]: row for row in csv.DictReader(file)}
    assert len(rows) == 10
    assert all(name.lstrip("'") in text for name in rows)
    assert (rows["Zero-shot"]["Verdict"], rows["Zero-shot"]["Seeds"]) == ("worse", "none")
    paper = read_run(get_run_path(compared_sweep, "paper-seed-0")).test["auc"]
    assert float(rows["TRIDENT, paper config"]["AUC"]) == pytest.approx(100 * paper, abs=3)


@pytest.mark.parametrize(
    ("stored", "model"),
    [
        ({"format": 1, "run_id": "abc"}, "runs:/abc/model"),
        ({"format": 2, "run_id": "abc", "model_uri": "models:/m-1"}, "models:/m-1"),
    ],
)
def test_snippet_names_logged_model(stored, model, tmp_path):
    sweep, runs = factories.make_finished_sweep({"ablation": {}, "importance": {}})
    factories.write_records(tmp_path, sweep, [run for run in runs if run.stage == "confirm"])
    (tmp_path / "mlflow.json").write_text(json.dumps(stored))
    page = html.unescape(write_report(tmp_path).read_text())
    assert f"load_model('{model}')" in page
    assert f"set_tracking_uri('sqlite:///{tmp_path}/mlflow.db')" in page


@pytest.mark.parametrize("command", [["report", "."], ["ui", "."], ["ui"]])
def test_directory_without_sweep_is_rejected(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command) == 2
    assert "sweep directory" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_port_out_of_range_is_rejected(tmp_path, capsys):
    assert (
        main(
            [
                "ui",
                str(factories.write_records(tmp_path, factories.make_sweep(), [])),
                "--port",
                "99999",
            ]
        )
        == 2
    )
    assert "--port=99999" in capsys.readouterr().err


def test_each_searched_family_has_its_tables_and_figures(compared_sweep, plugin_label):
    text = read_header(compared_sweep, write=False)
    comparison = (
        f"After 4 trials of {plugin_label} and 6 trials of TRIDENT, tuned {plugin_label} is"
    )
    assert re.search(rf"won, .*?\. {re.escape(comparison)} [\d.]+ points above tuned TRIDENT", text)
    assert f"above {plugin_label} with its defaults" in text

    figures = (
        "search-history",
        "learning-curves",
        "importance",
        "parallel-coordinates",
        "settings",
        "ablation",
    )
    expected = {prefix + name for prefix in ("", "compcos-") for name in figures}
    expected |= {"seen-unseen", "precision-coverage", "sensitivity"}
    for suffix in ("svg", "pdf"):
        assert {path.stem for path in compared_sweep.glob(f"figures/*.{suffix}")} == expected
    svg = ElementTree.parse(compared_sweep / "figures" / "compcos-parallel-coordinates.svg")
    assert {"none", "[/b]$\\x$", "<b>", "[64, 64]", "defaults"} <= set(svg.getroot().itertext())

    def read_column(table, column):
        with (compared_sweep / "tables" / f"{table}.csv").open(encoding="utf-8") as file:
            return [row[column] for row in csv.DictReader(file)]

    assert read_column("ablation", "Variant") == ["full", "no-faa", "no-ortho"]
    assert read_column("compcos-ablation", "Variant") == ["full", "no-mlp"]
    assert read_column("compcos-ablation", "Verdict") == ["", "worse"]
    assert read_column("compcos-trials", "activation") == ["[/b]$\\x$", "<b>", "'=1+1", ""]
    assert len(read_column("trials", "Trial")) == 6
    assert f"'{plugin_label}, defaults" in read_column("results", "Model")
    assert "Zero-shot" in read_column("screen", "Model")
    assert read_column("confusions", "Answer") == ["<b>"] * 5


def test_variant_descriptions_are_in_their_ablation_table(tmp_path, monkeypatch):
    monkeypatch.setattr("trident.reporting.report._draw_figures", lambda *_: {})
    sweep, runs = factories.make_compared_sweep(tmp_path, "CompCos")
    sweep.searches["trident"].variant_descriptions = {"no-faa": "No <FAA>.", "absent": "Not run."}
    sweep.searches["compcos"].variant_descriptions = {"full": "Every layer."}
    page = write_report(factories.write_records(tmp_path, sweep, runs)).read_text()
    tables = dict(re.findall(r'<table id="(\S*ablation)-table"(.*?)</table>', page, re.S))
    assert 'no-faa<small class="description">No &lt;FAA&gt;.' in tables["ablation"]
    assert 'full<small class="description">Every layer.' in tables["compcos-ablation"]
    assert page.count("Every layer.") == 1 and "Not run." not in page


def test_only_searched_family_may_be_unseeded_and_have_no_ablation(tmp_path):
    sweep, runs = factories.make_compared_sweep(tmp_path, "Ridge", plugin_seeded=False)
    sweep.searches["compcos"].ablation = {}
    sweep.confirmation = {g: names for g, names in sweep.confirmation.items() if "compcos" in g}
    sweep.searches, sweep.winner = {"compcos": sweep.searches["compcos"]}, "compcos-trial-002"
    sweep.families, sweep.splits = {"compcos": sweep.winner}, {}
    factories.write_records(tmp_path, sweep, [run for run in runs if run.family != "trident"])
    text = read_header(tmp_path)
    assert re.search(r"Tuned Ridge \(compcos-trial-002\) won, with a test AUC of [\d.]+\. ", text)
    assert "TRIDENT" not in text.removeprefix("TRIDENT Sweep")
    figures = {path.stem.removeprefix("compcos-") for path in tmp_path.glob("figures/*")}
    assert figures == {"search-history", "importance", "parallel-coordinates", "settings"}


NOTEBOOK_SCRIPT = """
import logging, os, sys, threading
from pathlib import Path

def snapshot_state():
    return dict(os.environ), logging.root.level, list(logging.root.handlers)

before = snapshot_state()
import trident.cli.review, trident.reporting.terminal
from trident.reporting.report import write_report

thread = threading.Thread(target=write_report, args=[Path(sys.argv[1])])
thread.start()
thread.join()
assert snapshot_state() == before
assert not {"matplotlib", "mlflow", "torch"} & sys.modules.keys()
"""


def test_report_ignores_mplbackend_and_leaves_caller_state_unchanged(tmp_path):
    factories.write_records(tmp_path, factories.make_sweep(), [factories.make_run("trial-000")])
    environment = os.environ | {"MPLBACKEND": "not-a-backend"}
    subprocess.run([sys.executable, "-c", NOTEBOOK_SCRIPT, tmp_path], env=environment, check=True)
    assert (tmp_path / "figures" / "search-history.svg").is_file()
