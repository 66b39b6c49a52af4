"""The HTML pages, in headless Chromium."""

import os
import shutil

import pytest
from torch import nn, rand

import jitcount
from jitcount import Analysis
from tests.models import HOSTILE, hostile, mlp, shared_model, spikes, spiking_model, with_mystery

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    page, problems, path = browser.new_page(), [], tmp_path / "page.html"
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))

    def open_page(result, **options):
        path.write_text(result.to_html(**options), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not problems


def names(page):
    return [text.lstrip("▾▸") for text in page.locator("#tree td.name").all_text_contents()]


def test_fold_sort_and_filter(show):
    page = show(Analysis(nn.Sequential(*(mlp() for _ in range(12)), mlp(8, 999)), rand(8)).report())
    assert names(page) == ["(model)", "0×12", "0.0", "0.1", "0.2", "12", "12.0", "12.1", "12.2"]
    page.get_by_role("button", name="Fold 0", exact=True).click()
    assert names(page)[:3] == ["(model)", "0×12", "12"]
    page.get_by_role("button", name="MACs").click()
    assert names(page) == ["(model)", "12", "12.0", "12.2", "12.1", "0×12"]
    page.uncheck("#repeats")
    page.click("#collapse")
    assert len(names(page)) == 14
    page.fill("#filter", "7.1")
    assert names(page) == ["(model)", "7", "7.1"]


def test_the_ancestor_switch(show):
    page = show(Analysis(shared_model(), rand(5, 4)).report())

    def differing():
        return page.locator("#tree tr.differs td:nth-child(4)").all_text_contents()

    assert differing() == ["160", "0"]
    page.check("input[value=caller]")
    assert differing() == ["80", "80"]


def test_charts(show):
    analysis = Analysis(spiking_model(), spikes(4, 3, 6, 6), metric="synops")
    page = show(analysis.report(), chunks=analysis.plan_chunks(1), device="a100-40gb")
    assert page.locator("#timeline polygon").count() == page.locator("#timeline polyline").count() == 1
    assert page.locator("#roofline circle").count() == 4 and page.locator("#crossbar tbody tr").count() == 2
    page.select_option("#icicle-metric", label="MACs")
    page.locator("#icicle div").nth(1).click()
    assert page.locator("#icicle div").all_text_contents() == ["0 · 120.960 K"]


def test_completeness_comes_first(show):
    page = show(Analysis(with_mystery(), rand(4)).report())
    assert "mystery" in page.inner_text("header #completeness") and page.locator("#tree .mark").count() == 4


def test_names_show_as_text(show):
    analysis = hostile()
    analysis.crossbar()
    page = show(analysis.report())
    assert HOSTILE[3] in names(page) and HOSTILE[6] in page.inner_text("#crossbar")
    assert page.locator("img, b").count() == 0
    page = show(jitcount.diff(Analysis(mlp(), rand(8)), analysis))
    page.fill("#filter", "<img")
    assert (
        HOSTILE[3] in page.locator("#changes tbody tr:visible").first.inner_text()
        and page.locator("img, b").count() == 0
    )
