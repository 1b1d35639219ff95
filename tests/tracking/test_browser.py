"""MLflow's UI in headless Chromium, on a small laptop's screen."""

import json
import re
import shutil
import time
from urllib.parse import urlsplit

import psutil
import pytest
from filelock import FileLock
from playwright.sync_api import expect, sync_playwright

from tests import factories
from tests.tracking.servers import run_mlflow_server
from trident.cli.main import main
from trident.records import LOCK_FILE, read_runs, read_sweep, write_run
from trident.reporting.tables import build_result_tables
from trident.tracking.background import sync_in_background
from trident.tracking.location import read_location

TRIAL_COUNT = 14
TIMEOUT_MS = 120_000
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1280, "height": 1000}) as page:
        page.set_default_timeout(TIMEOUT_MS)
        yield page


def write_large_sweep(directory, **changes):
    """Write a sweep with more trials and variants than the 10 that MLflow charts by default."""
    search = {"trial_count": TRIAL_COUNT, "default_group": "trial-001"}
    notes = {"leaks": "<b>2 images</b> leak."}
    sweep, runs = factories.make_finished_sweep(search, notes=notes, **changes)
    for number in range(6, TRIAL_COUNT):
        params = runs[2].params | {"lr": 1.2345678e-5 * number}
        auc = 0.41 + number / 200
        runs.append(factories.make_run(f"trial-{number:03}", auc, epochs=3, **params))
    variants = {f"no-part-{i}": (0.55, 0.56, 0.57) for i in range(8)}
    variants["no-smoothing"] = (0.40, 0.42, 0.43)
    table, ablation_runs = factories.make_seeded_runs("ablation", variants, variants, epochs=1)
    sweep.searches["trident"].ablation |= table
    factories.write_records(directory, sweep, runs + ablation_runs)
    (directory / "model").mkdir()
    (directory / "model" / "model.json").write_text("{}")
    return directory


def get_trial_links(page):
    return page.get_by_role("link", name="trial-0")


def get_plot(page, title):
    cards = page.get_by_test_id("experiment-view-compare-runs-card")
    return cards.filter(has_text=title).first.locator(".js-plotly-plot")


def expect_fully_visible(cell):
    """Assert that `cell` is inside the viewport and not truncated."""
    expect(cell).to_be_in_viewport(ratio=0.99)
    fits = "node => !node.clientWidth || node.scrollWidth <= node.clientWidth + 1"
    assert cell.evaluate(f"cell => [cell, ...cell.querySelectorAll('*')].every({fits})")


def test_printed_links_show_trials_ablation_and_summary(page, ui, tmp_path):
    directory = write_large_sweep(tmp_path / "runs" / "shoes 50% é")
    requested = []
    page.on("request", lambda request: requested.append(urlsplit(request.url)))
    with ui("--port", 0, cwd=tmp_path) as links:
        check_trials(page, links)
        check_ablation(page, links, directory)
        check_summary(page, links, directory)

        server = urlsplit(links["trials"])
        assert {url.netloc for url in requested if url.scheme.startswith("http")} == {server.netloc}
        listening = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
        assert {address.ip for address in listening if address.port == server.port} == {"127.0.0.1"}
        assistant = f"http://{server.netloc}/ajax-api/3.0/mlflow/assistant/config"
        assert page.request.get(assistant).status == 404


def check_trials(page, links):
    page.goto(links["trials"])
    expect(get_trial_links(page)).to_have_count(TRIAL_COUNT)
    expect(get_trial_links(page).first).to_have_text("trial-002 (winner)")
    for name in ("trial-000 (paper)", "trial-001 (recipe)", "trial-004 (pruned)"):
        expect(page.get_by_role("link", name=name)).to_be_visible()
    small_rate = page.get_by_role("gridcell", name="7.41e-05")
    expect_fully_visible(small_rate)

    get_trial_links(page).first.click()
    expect(page.get_by_text("About this run")).to_be_visible()
    page.go_back()
    expect(small_rate).to_be_visible()

    page.goto(links["curves"])
    page.reload()
    curves = get_plot(page, "val/auc")
    expect(curves.locator(".scatterlayer .trace:has(.point)")).to_have_count(
        TRIAL_COUNT - 1
    )  # 1 failed
    ends = curves.evaluate("plot => plot.data.map(trace => [trace.name, trace.y.at(-1)])")
    assert ["trial-000 (paper)", 0.40] in ends


def check_ablation(page, links, directory):
    tables = build_result_tables(read_sweep(directory), read_runs(directory))
    (table,) = (table for table in tables if table.name == "ablation")
    page.goto(links["ablation"])
    variants = page.get_by_role("link", name=re.compile("^(full|no-)"))
    expect(variants).to_have_text([row[0] for row in table.rows])
    assert len(table.rows) > 10
    worst = dict(zip(table.header, table.rows[-1], strict=True))
    for title in ("AUC", "Δ AUC", "Verdict"):
        expect_fully_visible(page.get_by_role("gridcell", name=str(worst[title]), exact=True).last)

    header = page.get_by_role("columnheader", name="Δ test AUC from the full model")
    expect_fully_visible(header.last)

    page.goto(links["ablation figure"])
    expect(page.get_by_alt_text("figures/ablation.svg")).to_be_visible()


def check_summary(page, links, directory):
    page.goto(links["summary"])
    expect(page.get_by_text(re.compile(" won, with"))).to_be_visible()
    page.get_by_text("Show more").click()
    model_uri = read_location(directory).model_uri
    expect(page.get_by_text(f"load_model('{model_uri}')")).to_be_visible()
    assert re.search(r"no-faa +49.7 ± 1.5  +−4.3", page.locator("pre").last.inner_text())
    expect(page.get_by_text("<b>2 images</b> leak.")).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html").click()
    expect(page.frame_locator("iframe").locator("body")).to_contain_text(model_uri)


@pytest.mark.slow
def test_running_sweep_on_shared_server(page, tmp_path, store, capsys):
    options = f"--workers 1 --backend-store-uri {store} --artifacts-destination {tmp_path}/files"
    with run_mlflow_server(f"server {options}") as server:
        directory = write_large_sweep(tmp_path / "sweep", tracking_uri=server, phase="ablation")
        with FileLock(directory / LOCK_FILE), sync_in_background(directory) as result:
            while not read_location(directory):
                time.sleep(0.1)
            assert main(["ui", str(directory), "--json"]) == 0
            links = json.loads(capsys.readouterr().out)
            page.goto(links["trials"])
            write_run(directory, factories.make_run("trial-099", 0.9, state="RUNNING"))
            expect(get_trial_links(page).first).to_have_text("trial-099")  # with no reload
            expect(page.get_by_role("gridcell", name="RUNNING")).to_be_visible()
        assert result.problem is None

        page.reload()  # a stock server drops the view, so only the run's name shows its state
        expect(page.get_by_role("link", name="trial-004 (pruned)")).to_be_visible()
        check_summary(page, links, directory)
        page.get_by_role("tab", name="Overview").click()
        page.get_by_text("Show more").click()
        page.goto(page.get_by_role("link", name="Ablation", exact=True).evaluate("a => a.href"))
        expect(page.get_by_role("gridcell", name="49.7 ± 1.5")).to_be_visible()

        page.goto(links["trials"])
        page.get_by_role("button", name="Override saved view").click()
        page.reload()
        expect(page.get_by_role("gridcell", name="PRUNED", exact=True)).to_be_visible()
