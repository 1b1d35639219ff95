"""`trident data audit`."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import sync_playwright

from tests import factories
from tests.inference.catalogue import create_catalogue
from tests.reporting.test_page import CHROMIUM_FLAGS
from trident.maintenance import label_errors

FORMULA = "=<b>red</b>"


@pytest.fixture
def catalogue(tmp_path):
    return create_catalogue(tmp_path / "data")


@pytest.fixture
def audit_arguments(catalogue, gaussian_model, tmp_path):
    backbone = gaussian_model.config.sources.backbone[0]
    return ["data", "audit", catalogue.path, "--backbone", backbone, "--out", tmp_path / "audit"]


def read_rows(result):
    with Path(result["csv"]).open(newline="") as file:
        return list(csv.DictReader(file))


def test_closed_form_equals_refitting_without_each_group():
    generator = torch.Generator().manual_seed(0)
    features = [torch.randn(40, dim, generator=generator) for dim in (3, 4)]
    targets = torch.randn(40, 2, generator=generator)
    # Single rows, pairs, and a group with more rows than there are features.
    groups = torch.tensor([*range(20), *[20, 21, 22, 23] * 2, *[24] * 12])
    predictions = label_errors.predict_out_of_fold(features, targets, groups.tolist())
    inputs = label_errors.standardize_features(features)
    penalty = torch.diag(torch.tensor([2 * label_errors.REGULARIZATION] * 7 + [0]))
    for group in groups.unique():
        train, held_out = groups != group, groups == group
        gram = inputs[train].T @ inputs[train] + penalty
        weights = torch.linalg.solve(gram, inputs[train].T @ targets[train])
        assert torch.allclose(predictions[held_out], inputs[held_out] @ weights, atol=1e-4)


@pytest.mark.parametrize("word_counts", [(1, 3), (2, 2), (30, 3)])
def test_uninformative_features_give_finite_scores(word_counts):
    labels = torch.stack([torch.arange(30) % count for count in word_counts], 1)
    for features in (torch.ones(30, 4), torch.eye(30)):
        estimates = label_errors.estimate_label_errors([features], labels, range(30))
        assert label_errors.compute_row_scores(estimates).isfinite().all()


def test_wrong_labels_of_every_split_rank_first(run_json, catalogue, audit_arguments):
    for index, row in enumerate(catalogue.rows):
        row.append(("train", "val", "test")[index % 3])
    expected = {row[0]: row[1:3] for row in (catalogue.rows[index] for index in (0, 37, 71))}
    catalogue.rows[0][1], catalogue.rows[37][1], catalogue.rows[71][1] = "green", "blue", "red"
    # In another fold, a copy with the same wrong label would vouch for its original.
    expected[catalogue.add_copy(catalogue.rows[0])] = expected["0.png"]
    catalogue.write_table()
    files = set(catalogue.directory.iterdir())

    result = run_json(*audit_arguments)

    rows = read_rows(result)
    assert [int(row["rank"]) for row in rows] == list(range(1, len(catalogue.rows) + 1))
    suspects = [row for row in rows if row["suspect"] == "True"]
    assert suspects == rows[: result["suspects"]]
    assert {
        row["image"]: [row["suggested_attribute"], row["suggested_object"]] for row in suspects
    } == expected
    assert set(catalogue.directory.iterdir()) == files


def test_labels_stay_text_in_table_and_page(run_json, catalogue, audit_arguments):
    for row in catalogue.rows:
        row[1] = FORMULA if row[1] == "red" else row[1]
    catalogue.rows[0][1] = "green"
    catalogue.add_images("yellow", "rows", 1)
    catalogue.write_table()
    result = run_json(*audit_arguments, "--thumbnails", 1)
    assert read_rows(result)[0]["suggested_attribute"] == f"'{FORMULA}"
    assert result["single_group_words"] == ["yellow"]

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_page()
        page.set_viewport_size({"width": 360, "height": 900})
        page.goto(Path(result["page"]).as_uri(), timeout=120_000)
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [32]
        assert page.locator("#suspects del, #suspects ins").all_inner_texts() == ["green", FORMULA]
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_audit_overwrites_only_its_own_files(
    run_json, run_rejected, catalogue, audit_arguments, tmp_path
):
    catalogue.write_table()
    result = run_json(*audit_arguments)
    assert run_json(*audit_arguments) == result
    assert result["suspects"] == 0
    Path(result["csv"]).write_text("reviewed")
    assert "tables/audit.csv. Move it" in run_rejected(*audit_arguments)
    assert Path(result["csv"]).read_text() == "reviewed"
    factories.write_records(tmp_path / "sweep", factories.make_sweep(), [])
    assert "contains a sweep" in run_rejected(*audit_arguments, "--out", tmp_path / "sweep")
    assert "--thumbnails must be" in run_rejected(*audit_arguments, "--thumbnails", 0)
    del catalogue.rows[10:]
    catalogue.write_table()
    assert "has 10 distinct images or groups" in run_rejected(*audit_arguments)
