import shutil
from pathlib import Path

import pytest
from support.models import build_linear_task

import casemate as cm

MARKUP = "</title></svg>\"'><script>document.title='ran'</script><i id=stray>{{7*7}}" + "W" * 120


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.mark.parametrize(
    ("width", "scheme", "media"),
    [(1280, "light", "screen"), (320, "dark", "screen"), (680, "dark", "print")],
)
def test_report_page_renders_offline_without_errors_or_injection(
    browser, make_full_report, tmp_path, width, scheme, media
):
    make_full_report(MARKUP).save(tmp_path)
    address = (tmp_path / "report.html").as_uri()
    # Without the page's content policy, so that escaping alone is what is tested.
    page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True)
    page.emulate_media(media=media, color_scheme=scheme)
    errors, requests = [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")

    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("script, #stray").count() == 0
    assert page.title().startswith(MARKUP)
    assert page.locator("h1 bdi").inner_text() == MARKUP
    assert MARKUP in page.locator(".planes .legend bdi").all_inner_texts()
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark" and media == "screen")

    page.get_by_role("link").click()
    page.wait_for_url("**/report-examples.html")
    assert page.evaluate("[...document.images].map(i => i.alt && i.naturalWidth)") == [8] * 18
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert errors == [] and page.locator("script, #stray").count() == 0


@pytest.mark.parametrize("kind", [cm.Certificate, cm.Comparison, cm.SpeechReport])
def test_other_pages_fit_a_phone_screen(browser, kind):
    (file,) = (Path(__file__).parent / "stored").glob(f"{kind._format.kind}-1.json")
    page = browser.new_page(viewport={"width": 320, "height": 800})
    edges = "[...document.querySelectorAll('main *')].map(e => e.getBoundingClientRect().right)"
    for name, content in kind.load(file)._render_files().items():
        if name.endswith(".html"):
            page.set_content(content)
            assert max(page.evaluate(edges)) <= 320


def test_repr_html_isolates_each_page_in_a_frame(browser, make_full_report):
    model, x, y = build_linear_task((6,), classes=2, count=4)
    results = {
        f"Robustness report {MARKUP}": make_full_report(MARKUP),
        "Certificate": cm.certify(model, (x, y), sigma=0.1, draws=100),
        f"Comparison {MARKUP}": cm.Comparison.of([cm.Row.of("a", [1], {"t": [0]})], title=MARKUP),
    }
    page = browser.new_page()
    cells = "".join(result._repr_html_() for result in results.values())
    page.set_content(f"<style>h1 {{ display: none }}</style>{cells}")
    assert page.locator("body > *").count() == page.locator("iframe[sandbox='']").count() == 3
    assert page.evaluate("getComputedStyle(document.body).margin") == "8px"
    for frame, heading in zip(page.locator("iframe").all(), results, strict=True):
        title = frame.content_frame.locator("h1")
        assert title.is_visible() and title.inner_text().strip() == heading
