from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.conftest import _serving
from tests.support.http_client import wait_until
from tests.support.image_host import image_host
from tests.support.tiny_vision import file_of, image_part, picture
from tonnage import AsyncEngineArgs, AsyncLLMEngine
from tonnage.server.http.connection_room import _SPARE_BYTES
from tonnage.vision.urls import MAX_FETCHES

CHAT, IMAGE = "/v1/chat/completions", picture(96, 50)


@pytest.fixture(scope="module")
def engine(tiny_vision):
    flags = {"limit_mm_per_prompt": "image=2", "allowed_media_domains": "127.0.0.1", "max_image_pixels": "100k"}
    return AsyncLLMEngine.from_engine_args(AsyncEngineArgs(str(tiny_vision("idefics3").folder), **flags))


@pytest.fixture(scope="module")
def client(engine):
    with _serving(engine) as client:
        yield client
    engine.shutdown()


@pytest.fixture(autouse=True)
def every_lease_ends(client, engine):
    yield
    wait_until(lambda: engine.reserve.used == _SPARE_BYTES)


def asking(*parts, **fields):
    return {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 1, **fields}


def test_a_url_and_its_data_give_the_references_answer(client, tiny_vision):
    tokens, expected = tiny_vision("idefics3").reference("user: <image>one</s>assistant:", [IMAGE])
    with image_host(file_of(IMAGE)) as host:
        for source in (IMAGE, f"{host.url}/a.png"):
            body = asking(image_part(source), {"type": "text", "text": "one"}, logprobs=True, echo=True)
            (choice,) = client.json(CHAT, body)["choices"]
            assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(expected[-1].max().item(), abs=1e-3)
            assert client.json("/tokenize", body)["tokens"] == tokens


def test_an_agents_image_makes_the_prompt_of_a_chats(client):
    part, words = image_part(IMAGE), {"type": "text", "text": "one"}
    url, tokens = part["image_url"]["url"], client.json("/tokenize", asking(part, words))["count"]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    body = asking({"type": "image", "source": source}, words)
    usage = client.json("/v1/messages", body)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == tokens
    assert client.json("/v1/messages/count_tokens", body) == {"input_tokens": tokens}
    body = {"input": asking({"type": "input_image", "image_url": url}, words)["messages"], "max_output_tokens": 1}
    assert client.json("/v1/responses", body)["usage"]["input_tokens"] == tokens


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (asking(image_part(file_of(IMAGE)[:-100])), "cannot be decoded"),
        (asking(image_part(picture(400, 400))), "--max-image-pixels"),
        (asking(*[image_part(IMAGE)] * 3), "--limit-mm-per-prompt allows 2"),
        (asking({"type": "image_url", "image_url": {"url": 5}}), "must look like"),
        (asking({"type": "image"}), "must look like"),
        (asking(image_part("file:///a.png")), "--allowed-local-media-path"),
        (asking(image_part(IMAGE), {"type": "text", "text": "one " * 1000}), "maximum context length is 1024"),
        (asking(image_part(IMAGE), mm_processor_kwargs={"do_image_splitting": False}), "mm_processor_kwargs"),
    ],
)
def test_a_bad_image_gets_a_400_before_the_stream(client, body, why):
    reply = client.request(CHAT, body | {"stream": True})
    assert reply.status == 400 and why in reply.json()["message"]


def test_slow_hosts_take_few_connections_and_hold_up_no_other_request(client):
    with image_host(file_of(IMAGE)) as host, ThreadPoolExecutor(MAX_FETCHES + 2) as pool:
        body = asking(image_part(f"{host.url}/held"))
        leaving = client.send(CHAT, body)
        wait_until(lambda: host.asked)
        replies = [pool.submit(client.request, CHAT, body) for _ in range(MAX_FETCHES + 2)]
        wait_until(lambda: len(host.asked) == MAX_FETCHES)
        leaving.close()
        assert client.request(CHAT, asking(image_part(IMAGE))).status == 200 and len(host.asked) == MAX_FETCHES
        host.release.set()
        assert {reply.result().status for reply in replies} == {200}
