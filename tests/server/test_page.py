"""The page at / and /memory, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.fake_core import EMBEDDER, FakeCore, counts, fake_engine, says
from tests.support.http_client import wait_until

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
    client = serve(FakeCore(says("Hello")), api_key=["sesame"], root_path="/llm")
    page.goto(f"http://127.0.0.1:{client.port}/llm")
    for key, status in (("wrong", "Wrong key"), ("sesame", "Live")):
        expect(page.locator("main")).to_be_hidden()
        page.get_by_label("API key").fill(key)
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_have_text(status)
    page.reload()
    expect(page.locator("#plan")).to_contain_text("KV cache")
    ask(page, "Hi")
    expect(page.locator(".assistant")).to_contain_text("Hello")
    assert "sesame" not in page.url


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


@pytest.mark.parametrize(("width", "parser"), [(1280, "qwen3"), (360, None)])
def test_the_chat_streams_folds_reasoning_stops_and_clears(browser, serve, width, parser):
    core = FakeCore(says(f"<think>Hm</think>{MARKUP}"), step_seconds=0.005)
    engine = fake_engine(core, reasoning_parser=parser, max_model_len=100_000)
    page, fetched, errors = browser.new_page(viewport={"width": width, "height": 800}), set(), []
    page.on("request", lambda request: fetched.add(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url := f"http://127.0.0.1:{serve(engine).port}/")
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief")
    ask(page, MARKUP + "x" * 300)
    expect(page.locator(".assistant > .text")).to_have_text(MARKUP)
    expect(page.locator(".speed")).to_contain_text(" out · first after")
    expect(page.get_by_text("Hm", exact=True)).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Hm", exact=True)).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    chat, memory = (page.locator(name).bounding_box() for name in ("#chat", "#memory"))
    assert (chat["y"] == memory["y"]) == (width > 1000) and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    core.script = counts
    ask(page, "More")
    expect(page.locator(".speed").last).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".speed").last).to_contain_text("stopped")
    wait_until(lambda: core.aborted)
    prompt = engine.tokenizer.decode(list(core.added[-1].prompt))
    assert "Be brief" in prompt and prompt.count(MARKUP) == 2

    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#messages")).to_be_empty()
    ask(page, "Anew")
    wait_until(lambda: len(core.added) == 3)
    assert MARKUP not in engine.tokenizer.decode(list(core.added[-1].prompt))
    assert (fetched, errors) == ({url, f"{url}memory", f"{url}v1/chat/completions"}, [])
    page.close()


def test_a_refused_message_comes_back_with_the_reason(browser, client):
    page = browser.new_page()
    page.goto(f"http://127.0.0.1:{client.port}/")
    ask(page, "x" * 2000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("x" * 2000)
    page.close()


def test_a_model_that_does_not_chat_gets_the_memory_view_alone(browser, serve):
    page = browser.new_page()
    page.goto(f"http://127.0.0.1:{serve(fake_engine(pooler=EMBEDDER)).port}/")
    expect(page.locator("#plan")).to_be_visible()
    expect(page.locator("#chat")).to_be_hidden()
