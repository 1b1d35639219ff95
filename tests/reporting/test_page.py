"""The report in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests import factories

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
RIGHT_EDGES = "cells => cells.map(cell => cell.getBoundingClientRect().right)"


def test_page_is_self_contained_responsive_and_escapes_labels(compared_sweep, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    report_copy = shutil.copy(compared_sweep / "report.html", tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(report_copy.as_uri(), timeout=120_000)

        assert requested == [report_copy.as_uri()]
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 37
        assert page.locator("b, script, copy").count() == 0
        pairs = page.locator("#worst-pairs-table td:first-child").all_inner_texts()
        assert pairs == list(factories.SPECIAL_LABELS)
        assert page.locator("#errors .thumbnail").count() == len(pairs)
        assert page.locator("#examples li.incorrect").count() == 5

        assert page.locator("#errors .incorrect").first.inner_text() == f"predicted {pairs[-1]}"
        assert (
            page.locator("#ensemble-table td:first-child").last.inner_text() == "trial-002-seed-101"
        )
        headings = page.locator("h2").all_inner_texts()
        assert page.locator("nav a").all_inner_texts() == ["Summary", *headings]
        page.get_by_role("link", name="TRIDENT sensitivity").click()
        expect(page.locator("#sensitivity h2")).to_be_in_viewport()

        for width in (360, 1040, 1280):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            edges = page.locator("[data-title=Verdict], [data-title^=Δ]").evaluate_all(RIGHT_EDGES)
            assert len(edges) == 2 * (10 + 10 + 3 + 3 + 2) + 3 * 5
            assert max(edges) <= width
