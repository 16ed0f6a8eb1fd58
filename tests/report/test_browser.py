"""The page in headless Chromium."""

import shutil

import pytest
import yaml
from playwright.sync_api import sync_playwright
from support.data import image_bytes, llava_record, write_jsonl

import vlmpack
from vlmpack.report.sample_view import spans

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")

MARKUP = "</pre><script>document.title='ran'</script><img src=absent.png> &amp; {{ 7*7 }}"
STICKING_OUT = """() => [...document.querySelectorAll('main *')].filter(element => {
    const frame = element.parentElement.closest('.card, .answers > div, main');
    const [box, limit] = [element, frame].map(e => e.getBoundingClientRect());
    return box.width > 0 && (box.right > limit.right + 1 || box.left < limit.left - 1);
}).map(element => element.outerHTML.slice(0, 100))"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def tab(browser):
    with browser.new_page() as tab:
        yield tab


@pytest.fixture
def awkward_page(report, tmp_path, tiny_model):
    """A mixture with markup in all its text, unbroken words, huge answers and noisy pictures."""
    (tmp_path / "noise.png").write_bytes(image_bytes(0, (330, 330)))
    question = "<image>" * 4 + MARKUP
    answers = [MARKUP, "w" * 30_000, "red\n" * 3_000, "\u202e\x00red", "blue", "green"]
    write_jsonl(
        tmp_path / "a.jsonl", [llava_record(question, a, ["noise.png"] * 4) for a in answers]
    )
    lost = llava_record("<image>", image="<script>" + "x" * 200 + ".png")
    write_jsonl(tmp_path / "b.jsonl", [lost, llava_record(MARKUP), llava_record("red?")])
    sources = [{"name": MARKUP, "path": "a.jsonl"}, {"name": "n" * 500, "path": "b.jsonl"}]
    recipe = tmp_path / ("<script>" + "m" * 100 + ".yaml")
    recipe.write_text(yaml.safe_dump({"sources": sources}))
    flags = ["--processor", tiny_model, "--max-tokens", 40_000, "--max-images", 500]
    return report(recipe, *flags, "--world-size", 20, "--no-suggest", "--on-error", "skip")[1]


def test_the_page_requests_nothing_and_users_text_stays_text(tab, awkward_page):
    requests, complaints = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.goto(awkward_page.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [tab.url]
    assert complaints == []  # where the browser reports all that the page's policy blocked
    assert tab.locator("script, [src]:not([src^='data:image/jpeg'])").count() == 0
    assert tab.title().startswith("<script>mmm")
    for section in ("#samples", "#sources"):
        assert MARKUP in tab.inner_text(section)
    assert "<script>xxx" in tab.inner_text("#left-out")
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth == 320)")
    assert tab.locator("img").count() > 3
    assert awkward_page.stat().st_size < 2_500_000


def test_the_policy_would_stop_markup_that_got_through(tab, report, tmp_path):
    (tmp_path / "s.csv").write_text("tokens\n5\n")
    (tmp_path / "absent.png").write_bytes(image_bytes(0))
    _, page = report("--sizes", "s.csv", "--max-tokens", 8)
    page.write_text(page.read_text().replace("<main>", "<main>" + MARKUP))
    tab.goto(page.as_uri())
    assert tab.title() == "s.csv: packing report"
    assert tab.evaluate("document.images[0].naturalWidth") == 0


def test_nothing_overflows_narrow_or_wide(tab, report, tmp_path, awkward_page):
    (tmp_path / "s.csv").write_text("tokens,images,count\n1999999999,70000,3000\n9,0,1\n")
    _, large = report("--sizes", "s.csv", "--max-tokens", 2 * 10**9, "--out", "large.html")
    for page in (awkward_page, large):
        tab.goto(page.as_uri())
        for width in (320, 390, 800, 1280):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.evaluate(STICKING_OUT) == []


def test_the_answer_comes_first_and_exactly_the_trained_text_is_marked(
    tab, report, tmp_path, tiny_model
):
    path = write_jsonl(tmp_path / "a.jsonl", [llava_record("How many?", "many red")] * 8)
    figures, page = report(path, "--processor", tiny_model, "--max-tokens", 128)
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.goto(page.as_uri())
    steps, padding = figures["steps"], figures["padding"]
    gain = figures["forecast"]["overall"]["padded batches"]
    answers = [f"{steps}", f"{padding:.1%}", f"{gain:.2f}x", "0"]
    assert tab.locator("#answer .figure").all_inner_texts() == answers
    assert tab.evaluate("answer.getBoundingClientRect().bottom") < 800
    found = spans(vlmpack.load(path, tiny_model), 0)
    card = tab.locator(".sample pre").first
    assert card.text_content() == "".join(span.text for span in found)
    assert card.locator("mark").all_text_contents() == [s.text for s in found if s.trained]
    assert tab.locator("svg.rows").count() == 6
    for link in tab.locator("a").all():
        assert tab.locator(link.get_attribute("href")).count() == 1


def test_a_card_shows_the_trained_text_without_scrolling(tab, report, tmp_path, tiny_model):
    path = write_jsonl(tmp_path / "a.jsonl", [llava_record("How many?\n" * 200, "many red")] * 2)
    tab.goto(report(path, "--processor", tiny_model, "--max-tokens", 4000)[1].as_uri())
    text, mark = (tab.locator(name).first for name in (".sample pre", ".sample mark"))
    assert text.evaluate("e => e.scrollHeight <= e.clientHeight")
    assert mark.bounding_box()["y"] - text.bounding_box()["y"] < 250
