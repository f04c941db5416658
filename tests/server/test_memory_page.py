"""The page at /memory, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.fake_core import FakeCore, fake_engine

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


def test_the_page_draws_the_plan_follows_requests_and_keeps_text_as_text(browser, serve):
    engine = fake_engine(FakeCore(step_seconds=0.05), served_model_name=MARKUP)
    engine.plan.to_json()["decisions"].append({"rung": "spill_kv", "why": MARKUP})
    client = serve(engine)
    page, fetched, complaints = browser.new_page(), set(), []
    page.on("request", lambda request: fetched.add(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url := f"http://127.0.0.1:{client.port}/memory")

    expect(page.locator("#plan")).to_contain_text("Weights 300.0 MiB")
    bar = page.locator("#plan .bar").first
    share = bar.locator("[title^=Weights]").bounding_box()["width"] / bar.bounding_box()["width"]
    assert share == pytest.approx(300 / 512, abs=0.005)
    expect(page.locator("#decisions")).to_contain_text(MARKUP)

    connection = client.send("/v1/completions", {"prompt": "one", "max_tokens": 1000, "request_id": MARKUP})
    expect(page.locator("#requests")).to_contain_text(f"cmpl-{MARKUP}decoding")
    expect(page.locator("#live")).to_contain_text("Live sequences")
    assert page.locator("img").count() == 0
    connection.close()
    expect(page.locator("#more")).to_have_text("None.")
    assert (fetched, complaints) == ({url}, [])


def test_the_page_asks_for_the_key(browser, serve):
    page = browser.new_page()
    page.goto(f"http://127.0.0.1:{serve(api_key=['sesame']).port}/memory")
    for key, status in (("wrong", "Wrong key"), ("sesame", "Live")):
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("API key").fill(key)
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_have_text(status)
    page.reload()
    expect(page.locator("#plan")).to_contain_text("KV cache")
    assert "sesame" not in page.url
