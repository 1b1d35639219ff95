"""Both worlds, the sensitivity table, published figures, and the report on several sweeps."""

import csv
import html
import json
import re
import shutil
import subprocess

import pytest

from tests import factories
from trident.cli.main import main
from trident.evaluation import significance
from trident.records import read_runs, read_sweep
from trident.reporting.paper_tables import NamedSweep, build_combined_tables
from trident.reporting.published import list_published_results
from trident.reporting.summary import describe_selection, list_notes
from trident.reporting.tables import build_result_tables
from trident.results.leaderboard import build_leaderboard
from trident.results.scores import Difference

VAW_COUNTS = {"train": {"seen_pairs": 11_175, "images": 72_203}, "test": {"images": 10_856}}


def read_table(directory, name):
    with (directory / "tables" / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def combined_report(compared_sweep, tmp_path_factory):
    """The report on `compared_sweep` and on C-GQA, where TRIDENT's paper config won."""
    root = tmp_path_factory.mktemp("combined")
    changes = {"provenance": {"benchmark": "cgqa"}, "winner": "paper"}
    other = factories.write_records(
        root / "cgqa", *factories.add_worlds(*factories.make_finished_sweep(**changes))
    )
    files = set(other.rglob("*"))
    assert main(["report", str(compared_sweep), str(other), "--out", str(root / "out")]) == 0
    assert set(other.rglob("*")) == files
    return root / "out"


def test_worlds_table_has_each_model_at_each_k(compared_sweep):
    results = {row["Model"]: row for row in read_table(compared_sweep, "results")}
    rows = read_table(compared_sweep, "worlds")
    assert [(row["k"], row["Model"]) for row in rows] == [
        (k, model) for k in ("Top-1", "Top-3") for model in results
    ]
    tuned = next(row for row in rows if row["Model"] == "TRIDENT, tuned")
    expected = results["TRIDENT, tuned"]
    assert tuned["Closed world: AUC"] == expected["AUC"]
    for column, value in {
        "AUC": expected["AUC"],
        "AUC deviation": expected["AUC deviation"],
    }.items():
        assert float(tuned[f"Open world: {column}"]) == pytest.approx(float(value) / 2, abs=1e-3)
    assert float(tuned["Open world, with feasibility: HM"]) > float(tuned["Open world: HM"])


def test_sensitivity_table_and_findings(compared_sweep):
    rows = read_table(compared_sweep, "sensitivity")
    assert [(row["setting"], row["value"], row["Verdict"]) for row in rows] == [
        ("smoothing", "0.0", "no difference found"),
        ("smoothing", "0.03", "selected"),
        ("smoothing", "0.3", "worse"),
        ("lr", "0.0002", "selected"),
        ("lr", "0.01", "no difference found"),
    ]
    assert (
        float(rows[2]["Delta HM low"])
        < float(rows[2]["Delta HM"])
        < float(rows[2]["Delta HM high"])
    )
    page = html.unescape((compared_sweep / "report.html").read_text())
    assert re.search(r"smoothing matters: .* it is worse at 0\.3 \(−", page)
    assert re.search(r"No significant effect, [^<]*: lr \(", page)
    assert page.count("<code>trident sensitivity DIR</code>") == 1  # for the other family


def test_each_delta_is_the_gap_between_the_printed_scores(tmp_path):
    sweep, runs = factories.make_compared_sweep(tmp_path, has_sensitivity=True)
    for index, run in enumerate(runs):  # the exact curve, which the tests used, now differs
        for metrics in filter(None, (run.val, run.test)):
            metrics["auc"] -= 0.004 * (index % 7)
    for table in build_result_tables(sweep, factories.index_runs(runs))[:-1]:
        rows = [dict(zip(table.header, row, strict=True)) for row in table.rows]
        reference = next(row for row in rows if row["Δ AUC"] is None)
        assert [title for title in table.header if "AUC" in title] == ["AUC", "Δ AUC"]
        assert "AUC is the area" in table.caption
        for row in (row for row in rows if row["Δ AUC"]):
            gap = row["Δ AUC"]
            assert gap.mean == pytest.approx(row["AUC"].mean - reference["AUC"].mean)
            assert gap.interval[0] <= gap.mean <= gap.interval[1]


def test_uninformative_interval_cannot_tell():
    difference = Difference(0.02, (-1.0, 1.0))
    assert difference.qualified_verdict == "cannot tell (too little data)"
    assert "too few pairs or seeds" in difference.format_sentence("A", "B")
    counts = {"test": {"unseen_pairs": 2, "seen_pairs": 12, "images": 1200}}
    [note] = list_notes(factories.make_sweep(counts=counts, phase="done"), {})
    assert note.startswith("The test split has 2 unseen pairs, 12 seen pairs and 1,200 images.")


def test_selection_explains_why_the_best_trial_lost():
    sweep, runs = factories.make_finished_sweep()
    runs = factories.index_runs(runs)
    runs["trial-003"].value = 0.6
    text = " ".join(describe_selection(sweep, runs, build_leaderboard(sweep, runs)))
    assert "was trial-003, with a validation AUC of 60.0 from one run" in text
    assert "mean of 52.0 over 3 seeds, and trial-002 had 56.0" in text


def test_only_changed_comparisons_are_tested_again(compared_sweep, monkeypatch):
    sweep, runs, paths = read_sweep(compared_sweep), read_runs(compared_sweep), []
    read_outcomes = significance.read_outcomes
    monkeypatch.setattr(
        significance, "read_outcomes", lambda p: paths.append(p) or read_outcomes(p)
    )
    assert significance.run_significance_tests(compared_sweep, sweep, runs) == sweep.verdicts
    assert paths == []
    runs["no-faa-seed-101"].test["auc"] += 0.01
    significance.run_significance_tests(compared_sweep, sweep, runs)
    assert {path.name.partition("-seed")[0] for path in paths} == {"full", "no-faa"}


@pytest.mark.parametrize(
    ("benchmark", "counts", "world", "top_k", "expected"),
    [
        ("ut-zappos", {}, "closed", 1, {"CSP": 0.33, "DFSP": 0.369, "CAMS": 0.474}),
        ("mit-states", {}, "calibrated", 1, {"Troika": 0.072, "CAILA": 0.082}),
        ("cgqa", {}, "closed", 3, {}),
        ("vaw-czsl", VAW_COUNTS, "closed", 3, {"TRIDENT": 0.083}),
        ("vaw-czsl", VAW_COUNTS | {"test": {"images": 900}}, "closed", 3, {}),
        ("vaw-czsl", {}, "closed", 3, {}),
    ],
)
def test_published_results_need_the_same_data_and_protocol(
    benchmark, counts, world, top_k, expected
):
    sweep = factories.make_sweep(provenance={"benchmark": benchmark}, counts=counts)
    aucs = {r.method: r.metrics["auc"] for r in list_published_results(sweep, world, top_k)}
    assert aucs.items() >= expected.items() and bool(aucs) == bool(expected)


def test_combined_table_has_a_column_group_for_each_dataset(combined_report, compared_sweep):
    rows = {(row["Protocol"], row["Model"]): row for row in read_table(combined_report, "results")}
    own = {row["Model"]: row["AUC"] for row in read_table(compared_sweep, "results")}
    tuned = rows["Closed world, top-1", "TRIDENT, tuned"]
    assert (tuned["<b>shoes: AUC"], tuned["C-GQA: AUC"]) == (own["TRIDENT, tuned"], "38.0")
    assert rows["Closed world, top-1", "Zero-shot"]["C-GQA: AUC"] == ""
    published = rows["Open world, with feasibility, top-1", "CAMS, published"]
    assert (published["<b>shoes: AUC"], published["C-GQA: AUC"]) == ("", "4.8")
    assert len({protocol for protocol, _ in rows}) == 6
    assert "ybyangjing/CAMS" in (combined_report / "tables/results.md").read_text()
    assert "<b>" not in (combined_report / "report.html").read_text()
    assert (combined_report / "figures/b-shoes-sensitivity.pdf").read_bytes().startswith(b"%PDF")


def test_sweep_without_stored_worlds_gives_its_own_protocol():
    sweep, runs = factories.make_finished_sweep(open_world=True, top_k=3)
    runs = factories.index_runs(runs)
    named = NamedSweep("old", sweep, runs, build_leaderboard(sweep, runs))
    results = build_combined_tables([named, named._replace(name="copy")])[0]
    assert {row[0] for row in results.rows} == {"Open world, top-3"}


def test_latex_compiles_and_fits_the_page(combined_report, compared_sweep, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex on PATH")
    tables = [*combined_report.glob("tables/*.tex"), *compared_sweep.glob("tables/*.tex")]
    texts = (path.read_text() for path in tables)
    body = "\\clearpage\n".join(text for text in texts if "靴" not in text)  # that needs XeLaTeX
    for packages in ("booktabs", "booktabs,graphicx"):
        preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
        (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
        command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
        log = subprocess.run(
            command, cwd=tmp_path, capture_output=True, check=True, input=b""
        ).stdout
    assert b"Overfull \\hbox" not in log


def test_invalid_combined_report_writes_nothing(compared_sweep, tmp_path, capsys):
    unfinished = factories.write_records(tmp_path / "unfinished", factories.make_sweep(), [])
    sweep, out = str(compared_sweep), str(tmp_path / "out")
    for arguments, message in (
        ([sweep, sweep], "Pass --out"),
        ([sweep, "--out", str(unfinished)], "is a sweep"),
        ([sweep, "--out", str(unfinished / "sweep.json")], "is a file"),
        ([sweep, str(unfinished), "--out", out], "no tested winner"),
        ([sweep, str(tmp_path), "--out", out], "not a sweep directory"),
    ):
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["unfinished", "sweep.json"]


def test_status_json_has_worlds_and_sensitivity(compared_sweep, capsys):
    assert main(["status", str(compared_sweep), "--json"]) == 0
    output = capsys.readouterr()
    summary = json.loads(output.out)
    winner = summary["winner"]
    worlds = summary["worlds"][winner["name"]]
    assert worlds["closed"]["1"] == winner["test"]
    assert worlds["open"]["1"]["auc"] == pytest.approx(winner["test"]["auc"] / 2)
    points = summary["searches"]["trident"]["sensitivity"]["smoothing"]
    assert points[-1]["differences"]["auc"]["verdict"] == "worse"
    assert "smoothing matters" in output.err
