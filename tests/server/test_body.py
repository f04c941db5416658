import gc
import json
import time
import tracemalloc
import urllib.error
import urllib.request

import pytest

from tests.support.fake_core import FakeCore, fake_engine
from tests.support.http_client import wait_until
from tonnage.core.errors import InputError
from tonnage.core.sizes import KIB, MIB
from tonnage.server.protocol.requests import ChatRequest, CompletionRequest
from tonnage.server.serving.body import parse_body, parsing_bytes

COMPLETIONS = "/v1/completions"
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"{not json",
        b"[1]",
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        pytest.param(b"[" * 50_000, id="deep"),
        pytest.param(b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), id="long number"),
    ],
)
def test_a_body_that_is_not_a_json_object_gets_a_400(client, raw):
    reply = client.request(COMPLETIONS, raw)
    assert reply.status == 400 and reply.json()["message"]


def test_a_type_that_any_web_page_could_post_is_refused(client):
    assert client.request(COMPLETIONS, {"prompt": "a"}, {"Content-Type": "text/plain"}).status == 415
    assert (
        client.request(COMPLETIONS, {"prompt": "a"}, {"Content-Type": "application/JSON; charset=utf-8"}).status == 200
    )


def test_an_announced_body_over_the_limit_gets_413_before_any_is_sent(client):
    limit = client.json("/memory")["reserve"]["body_limit_bytes"]
    with client.connect() as connection:
        connection.sendall(HEAD % (limit + 1))
        reader = connection.makefile("rb")
        assert reader.readline().startswith(b"HTTP/1.1 413")
    assert f"{limit:,} bytes" in client.request(COMPLETIONS, b" " * (limit + 1)).json()["message"]


def test_a_client_that_asked_for_a_close_still_reads_its_413(client):
    request = urllib.request.Request(
        f"http://127.0.0.1:{client.port}{COMPLETIONS}", b" " * (32 * MIB), {"Content-Type": "application/json"}
    )
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def test_a_chunked_body_gets_413_as_it_passes_the_limit(client):
    limit = client.json("/memory")["reserve"]["body_limit_bytes"]
    with client.connect() as connection:
        connection.sendall(HEAD.replace(b"Content-Length: %d", b"Transfer-Encoding: chunked"))
        connection.sendall(b"%x\r\n" % (2 * limit) + b" " * (limit + 1))
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_small_body_of_very_many_values_gets_413(client):
    reply = client.request(COMPLETIONS, b'{"prompt": [%b[]]}' % (b"[]," * 300_000))
    assert reply.status == 413 and "so many values" in reply.json()["message"]


@pytest.mark.parametrize(
    ("field", "item"),
    [
        ("prompt", b"999"),
        ("prompt", b"0.5"),
        ("prompt", b"[]"),
        ("prompt", '"🙂"'.encode()),
        ("prompt", b'"\\\\",[[[]]],"\\""'),
        ("prompt", '"🙂{}"'.format("a" * 100).encode()),
        ("messages", b"{}"),
        ("messages", b'{"ab":999}'),
    ],
    ids=range(8),
)
def test_the_lease_covers_parsing(field, item):
    raw = b'{"%b": [%b]}' % (field.encode(), b",".join([item] * 5000))
    shape = ChatRequest if field == "messages" else CompletionRequest
    shape.model_rebuild()
    tracemalloc.start()
    try:
        parse_body(raw, shape)
    except InputError as error:
        assert error.param == field
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert len(raw) + peak_bytes <= parsing_bytes(raw)


def test_punctuation_in_a_prompt_costs_no_more_than_letters():
    code = json.dumps({"prompt": '{"a": [1, "\\\\"], ' * 100}).encode()
    assert parsing_bytes(code) == parsing_bytes(b'{"prompt": "%b"}' % (b"a" * (len(code) - 14)))


def test_a_full_context_passes_with_the_smallest_reserve(serve):
    tokens = 131_072
    client = serve(fake_engine(max_model_len=tokens, reserve_bytes=32 * MIB + tokens * KIB))
    assert client.json("/memory")["reserve"]["body_limit_bytes"] >= 32 * tokens
    reply = client.json(COMPLETIONS, {"prompt": [300] * (tokens - 1), "max_tokens": 1})
    assert reply["usage"]["total_tokens"] == tokens


@pytest.mark.slow
@pytest.mark.parametrize(("fields", "status"), [({}, 200), ({"suffix": "x"}, 400), ({"top_p": 7}, 400)])
def test_a_body_is_freed_with_its_lease_without_the_collectors_help(serve, fields, status):
    core = FakeCore()
    core.gate.clear()
    client = serve(core)
    raw = json.dumps({"prompt": [300] * (MIB // 8), "truncate_prompt_tokens": 5, "stream": True, **fields}).encode()
    client.send(COMPLETIONS, raw).getresponse()
    gc.disable()
    tracemalloc.start()
    try:
        response = client.send(COMPLETIONS, raw).getresponse()
        time.sleep(0.05)
        assert response.status == status and tracemalloc.get_traced_memory()[0] < MIB / 2
    finally:
        tracemalloc.stop()
        gc.enable()


def test_an_uploader_holds_only_what_it_has_sent_and_not_for_long(serve):
    client = serve(client_timeout=0.5)
    at_rest = client.json("/memory")["reserve"]["used_bytes"]

    def held_bytes():
        return client.json("/memory")["reserve"]["used_bytes"] - at_rest

    with client.connect() as connection:
        connection.sendall(HEAD % (2 * MIB) + b" " * (100 * KIB))
        wait_until(lambda: 200 * KIB <= held_bytes() < 400 * KIB)
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    wait_until(lambda: held_bytes() == 0)
