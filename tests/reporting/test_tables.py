import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests import factories
from trident.reporting.table_formats import escape_markdown, to_csv, to_latex, to_markdown
from trident.reporting.tables import Table, build_result_tables

labels = st.text("<>b&;=+-@1%_$#{}[]()~^\\|*`,\"'!é.", min_size=1, max_size=8)
property_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def make_label_table(label):
    return Table("t", "T", "Caption", ["Pair", "Images"], [[label, 3]])


def make_ablation_table(change=lambda runs: None):
    sweep, runs = factories.make_finished_sweep()
    runs = factories.index_runs(runs)
    change(runs)
    return next(table for table in build_result_tables(sweep, runs) if table.name == "ablation")


def test_ablation_table_in_each_format():
    table = make_ablation_table()
    cells = "no-faa | 49.7 ± 1.5 | 62.0 ± 1.0 | 77.5 ± 1.2 | 70.5 ± 1.1 | −4.3 [−6.4, −2.3] | worse"
    assert cells in to_markdown(table)
    assert r"no-faa & 49.7 $\pm$ 1.5 & 62.0 $\pm$ 1.0" in to_latex(table)
    assert to_latex(table).isascii()
    _, no_faa, no_ortho = csv.DictReader(io.StringIO(to_csv(table)))
    numbers = [float(no_faa[name]) for name in ("AUC", "AUC deviation", "Delta AUC high")]
    assert numbers == pytest.approx([49.667, 1.528, -2.265])
    assert no_ortho["Verdict"] == "no difference found (seeds only)"
    assert "covers seeds only" in table.caption
    assert "test split, closed world, top-1" in table.caption


def test_failed_seeds_are_counted():
    def fail_runs(runs):
        for name in ("no-faa-seed-101", *(f"no-ortho-seed-{seed}" for seed in factories.SEEDS)):
            runs[name].state = "FAIL"

    table = make_ablation_table(fail_runs)
    assert [row[-1] for row in table.rows] == [3, "2 of 3", "0 of 3"]
    assert table.rows[2][-2] == "no result"


def test_table_never_mixes_splits():
    table = make_ablation_table(lambda runs: setattr(runs["no-faa-seed-101"], "test", None))
    assert "validation split" in table.caption
    assert str(table.rows[0][1]) == "56.0 ± 1.7"


@property_settings
@given(labels)
def test_markdown_escapes_labels(label):
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(to_markdown(make_label_table(label)))
    )
    _, _, cell, count, _ = (token.children for token in tokens if token.type == "inline")
    assert [(part.type, part.content) for part in cell + count] == [("text", label), ("text", "3")]


@property_settings
@given(labels)
def test_csv_escapes_formulas(label):
    _, (cell, count) = csv.reader(io.StringIO(to_csv(make_label_table(label))))
    assert (cell, count) == ("'" + label if label[0] in "=+-@" else label, "3")


@property_settings
@given(labels)
def test_latex_escapes_special_characters(label):
    cell = to_latex(make_label_table(label)).splitlines()[10].removesuffix(r" & 3 \\")
    remainder = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*`]\}", "", cell)
    assert not set(remainder) & set("\\&%$#_{}~^<>|[*`")


def test_latex_escapes_known_labels():
    assert r"50\%\_off & 3" in to_latex(make_label_table("50%_off"))
    assert r"\textless{}b\textgreater{} & 3" in to_latex(make_label_table("<b>"))


@pytest.mark.parametrize("label", ["# a", "- a", "+ a", "1. a", "2) a", "> a", "![a](b)", "---"])
def test_markdown_escapes_label_at_start_of_paragraph(label):
    tokens = MarkdownIt("commonmark").parse(escape_markdown(label))
    assert [token.type for token in tokens] == ["paragraph_open", "inline", "paragraph_close"]
    assert [(part.type, part.content) for part in tokens[1].children] == [("text", label)]
