"""Every report, opened in a real browser."""

import os
import shutil

import pytest
import tiny
from playwright.sync_api import sync_playwright

import sparsexpert

MARKUP = "<img src=x onerror=alert(1)>$_{$ 病"
QUICK = {"seq_len": 32, "calib_tokens": 256}


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def look(browser):
    def open_page(file, figures):
        page, requests = browser.new_page(viewport={"width": 500, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert len([url for url in requests if not url.startswith("data:")]) == 1
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * figures
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth && !document.scripts.length")
        assert page.locator("h1 + #verdict").inner_text().strip()
        return page

    return open_page


def test_adapt_and_analyze(look, base, tmp_path):
    rows = [{"prompt": f"{number}</dd><script>", "completion": MARKUP} for number in range(20)]
    result = sparsexpert.adapt(base, rows, tmp_path / MARKUP, epochs=1, reference=True)
    page = look(result.report, 2)
    assert page.locator("h2").all_inner_texts() == [
        "Quality",
        "Sparsity by layer",
        "Training",
        "Sample outputs",
    ]
    assert page.title() == MARKUP and page.locator("dd").nth(1).inner_text() == MARKUP
    assert page.locator("dl >> nth=0 >> dt").all_inner_texts()[2:] == ["base", "dense LoRA", MARKUP]
    assert f"{result.comparison.scores[-1].perplexity:,.2f}" in page.locator("#verdict").inner_text()
    sparsexpert.adapt(base, rows, tmp_path / "dense", recipe="dense", epochs=1, no_eval=True)
    found = sparsexpert.analyze(result.out, tmp_path / "dense", out=tmp_path / "study", model=base)
    assert MARKUP in look(found.out / "report.html", 3).locator("td").all_inner_texts()


def test_a_collapse_comes_first(look, tuned, notes, out):
    page = look(sparsexpert.prune(tuned, notes, out, method="magnitude", sparsity=0.95, **QUICK).report, 1)
    assert page.locator("#verdict.alarm").inner_text().startswith("Do not ship")


def test_a_size_is_shown_with_its_bits_and_plotted(look, tuned, notes, out, tmp_path):
    page = look(sparsexpert.compress(tuned, notes, out, size="24kB", **QUICK).report, 1)
    assert "kB of weights" in page.locator("#verdict").inner_text()
    assert "Bits a weight" in page.locator("th").all_inner_texts()
    sparsexpert.compare(tuned, notes, tmp_path / "a", size="24kB", **QUICK)
    assert "compress at 24kB is" in look(tmp_path / "a" / "report.html", 2).locator("#verdict").inner_text()


def test_compare_and_study(look, tuned, notes, tmp_path):
    sparsexpert.compare(tuned, notes, tmp_path / "a", method=["magnitude", "refit"], sparsity=[0.5, "2:4"], **QUICK)
    assert "refit at 2:4 has the lowest" in look(tmp_path / "a" / "report.html", 2).locator("#verdict").inner_text()
    data = {MARKUP: tiny.documents("law"), "sea": tiny.documents("sea")}
    sparsexpert.domains.study(tuned, data, tmp_path / "b", method="wanda", one_order=True, **QUICK)
    assert MARKUP in look(tmp_path / "b" / "report.html", 2).locator("th").all_inner_texts()
