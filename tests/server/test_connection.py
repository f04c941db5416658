import contextlib
import tracemalloc
from http.client import HTTPException

import pytest

from tests.support.fake_core import FakeCore, fake_engine
from tests.support.http_client import read_events, wait_until
from tonnage.core.sizes import KIB, MIB
from tonnage.server.http.connection import IDLE_BYTES

COMPLETIONS = "/v1/completions"
LARGE_REPLY = {"prompt": "one", "max_tokens": 1000, "logprobs": 20}
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def answer(client, data):
    """Everything that the server says before it hangs up."""
    with client.connect() as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


@pytest.mark.parametrize(
    "head",
    [b"GET /" + b"a" * MIB, b"GET / HTTP/1.1\r\nX: " + b"a" * MIB, b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 1000],
    ids=["url", "one header", "many headers"],
)
def test_an_endless_head_gets_431(client, head):
    assert answer(client, head).startswith(b"HTTP/1.1 431")


def test_what_is_not_http_gets_400(client):
    assert answer(client, b"\x16\x03\x01 hello\r\n\r\n").startswith(b"HTTP/1.1 400")


def test_a_connection_is_reused_but_pipelined_requests_are_not_queued(client):
    connection = client.send("/version")
    for _ in range(300):
        assert connection.getresponse().read()
        connection.request("GET", "/version")
    connection.close()
    said = answer(client, HEALTH * 200_000)  # still arriving after the reply, which a reset would destroy
    assert said.count(b"HTTP/1.1") == 1 and said.startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("sent", [b"", b"GET /hea"])
def test_a_client_that_never_finishes_asking_gets_408(serve, sent):
    assert answer(serve(client_timeout=0.1), sent).startswith(b"HTTP/1.1 408")


def test_time_spent_waiting_for_the_model_is_not_the_clients(serve):
    client = serve(FakeCore(step_seconds=0.15), client_timeout=0.1)
    assert client.json(COMPLETIONS, {"prompt": "one", "max_tokens": 2})["usage"]["completion_tokens"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_stalled_reader_delays_nobody_and_is_dropped(serve, stream):
    client = serve(client_timeout=0.5)
    at_rest = client.json("/memory")["reserve"]
    response = client.send(COMPLETIONS, {**LARGE_REPLY, "stream": stream}, small_window=True).getresponse()
    assert client.json(COMPLETIONS, {"prompt": "one"})["usage"]["completion_tokens"] == 16
    wait_until(lambda: client.is_idle() and client.json("/memory")["reserve"] == at_rest)
    with pytest.raises((ConnectionError, HTTPException)):
        response.read()


def test_stalled_readers_stay_within_their_leases_and_lose_nothing(serve):
    engine = fake_engine()
    client = serve(engine)
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 100, "logprobs": True, "top_logprobs": 20}
    client.stream("/v1/chat/completions", body)
    wait_until(client.is_idle)
    leased_bytes = -engine.reserve.used_bytes
    tracemalloc.start()
    try:
        readers = [client.send("/v1/chat/completions", {**body, "stream": True}, small_window=True) for _ in range(10)]
        wait_until(lambda: [each["state"] for each in client.json("/memory")["requests"]["oldest"]] == ["sending"] * 10)
        leased_bytes += engine.reserve.used_bytes
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    print(held_bytes, leased_bytes)
    assert held_bytes <= leased_bytes
    for reader in readers:
        events = read_events(reader.getresponse())
        assert sum(len(event["choices"][0]["logprobs"]["content"]) for event in events) == 100


def test_a_full_reserve_answers_429_and_health_still_passes(serve):
    engine = fake_engine()
    client = serve(engine)
    with engine.reserve.lease(engine.reserve.capacity_bytes - engine.reserve.used_bytes):
        assert client.request("/health").status == 200
        for prompt in ("one", "one" * 500 * KIB):
            refused = client.request(COMPLETIONS, {"prompt": prompt})
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        with contextlib.ExitStack() as stack:
            for _ in range(MIB // IDLE_BYTES):
                stack.enter_context(client.connect())
            assert client.request("/health").json()["code"] == 429
    wait_until(lambda: client.request(COMPLETIONS, {"prompt": "one"}).status == 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /hea", b"POST /tokenize HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{"],
)
def test_silent_connections_give_way_to_new_ones(serve, sent):
    client = serve(fake_engine(reserve_bytes=12 * MIB))
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(client.connect()) for _ in range(450)]
        for connection in silent:
            with contextlib.suppress(ConnectionError):
                connection.sendall(sent)
        assert client.request("/health").status == 200
        assert client.request(COMPLETIONS, {"prompt": "one"}).status == 200
        assert silent[0].recv(12) == b"HTTP/1.1 429"


def test_idle_connections_stay_within_their_leases(serve):
    client = serve(engine := fake_engine())
    client.request("/health")
    leased_bytes = engine.reserve.used_bytes
    tracemalloc.start()
    try:
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                connection = stack.enter_context(client.connect())
                connection.sendall(HEALTH)
                connection.recv(KIB)
            wait_until(lambda: engine.reserve.used_bytes <= leased_bytes + 100 * IDLE_BYTES)
            assert tracemalloc.get_traced_memory()[0] <= 100 * IDLE_BYTES
    finally:
        tracemalloc.stop()
