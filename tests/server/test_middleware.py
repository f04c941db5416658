import logging
import socket

import pytest

from tests.support.fake_core import FakeCore
from tests.support.http_client import Client, wait_until


def test_the_key_guards_every_route_that_runs_the_model_or_shows_its_state(serve):
    client = serve(api_key=["first", "second"])
    routes = [(path, method.upper()) for path, item in client.json("/openapi.json")["paths"].items() for method in item]
    refused = {path for path, method in routes if client.request(path, method=method).status == 401}
    assert {path for path, _ in routes} - refused == {"/", "/health", "/ping", "/version"}
    assert {"/v1/completions", "/v1/embeddings", "/v1/load_lora_adapter", "/memory"} <= refused
    for key in ("Bearer first", "bearer second"):
        assert client.request("/v1/completions", {"prompt": "a"}, {"Authorization": key}).status == 200


@pytest.mark.slow
@pytest.mark.parametrize("header", ["Bearer", "Bearer firs", "Bearer firstt", "Basic first", "first", "Bearer é"])
def test_a_wrong_key_is_refused(serve, header):
    reply = serve(api_key=["first"]).request("/v1/models", headers={"Authorization": header})
    assert (reply.status, reply.headers["WWW-Authenticate"], reply.json()["error"]["code"]) == (401, "Bearer", 401)


def test_asking_for_html_opens_only_the_empty_page(serve):
    browser = Client(serve(api_key=["k"]).port, {"Accept": "text/html, application/json"})
    page = browser.request("/memory")
    assert page.status == 200 and page.content.startswith(b"<!doctype html>") and b"Fake" not in page.content
    assert browser.request("/metrics").status == 401


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_root_path_is_guarded_whether_or_not_the_proxy_strips_it(serve, prefix):
    client = serve(api_key=["k"], root_path="/llm")
    assert [client.request(prefix + path).status for path in ("/health", "/load")] == [200, 401]
    assert b"/llm/openapi.json" in client.request(prefix + "/docs").content


def test_cors_is_closed_by_default_and_preflight_needs_no_key(serve, client):
    asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    assert "Access-Control-Allow-Origin" not in client.request("/v1/completions", None, asking, "OPTIONS").headers
    allowing = serve(api_key=["k"], allowed_origins=["http://localhost:3000"])
    reply = allowing.request("/v1/completions", None, asking, "OPTIONS")
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "http://localhost:3000")
    assert (
        allowing.request("/v1/completions", None, {**asking, "Origin": "http://localhost:1"}, "OPTIONS").status == 400
    )


def test_a_request_id_is_echoed_only_if_it_is_plain(serve):
    client = serve(enable_request_id_headers=True)
    reply = client.request("/v1/completions", {"prompt": "a"}, {"X-Request-Id": "abc"})
    assert (reply.headers["X-Request-Id"], reply.json()["id"]) == ("abc", "cmpl-abc")
    assert client.request("/health", None, {"X-Request-Id": "é \x85"}).headers["X-Request-Id"].isalnum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("proxy.example", None, 200),
        ("127.0.0.1:8000", "http://127.0.0.1:8000", 200),
        ("[::1]:9000", "http://[::1]:9000", 200),
        ("localhost", "https://localhost", 200),
        (f"{socket.gethostname()}:1", f"http://{socket.gethostname()}:1", 200),
        ("127.0.0.1:8000", "https://friend.example", 200),
        ("127.0.0.1:8000", "https://other.example", 403),
        ("127.0.0.1:8000", "http://127.0.0.1:3000", 403),
        ("127.0.0.1:8000", "null", 403),
        ("rebound.example:8000", "http://rebound.example:8000", 403),
        ("localhost.example", "http://localhost.example", 403),
        ("[", "http://[", 403),
    ],
)
def test_only_our_own_page_and_allowed_origins_may_call_a_server_with_no_key(serve, host, origin, status):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    reply = serve(allowed_origins=["https://friend.example"]).request("/v1/completions", {"prompt": "a"}, headers)
    assert reply.status == status and (b"--allowed-origins" in reply.content) == (status == 403)


def test_a_valid_key_passes_from_any_origin(serve):
    headers = {"Origin": "https://other.example", "Authorization": "Bearer k"}
    assert serve(api_key=["k"]).request("/v1/completions", {"prompt": "a"}, headers).status == 200


def test_keys_share_no_cache_and_see_only_their_own_requests(serve):
    port = serve(core := FakeCore(), api_key=["a", "b"]).port
    one, other = (Client(port, {"Authorization": f"Bearer {key}"}) for key in "ab")
    for client, salt in ((one, None), (one, None), (other, None), (one, "x"), (other, "x")):
        client.json("/v1/completions", {"prompt": "a", "cache_salt": salt})
    other.json("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1})
    other.json("/v1/completions", {"prompt": "a", "cache_salt": core.added[0].cache_salt})
    salts = [seq_input.cache_salt for seq_input in core.added]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 4, 2, 6]
    core.gate.clear()
    connection = one.send("/v1/completions", {"prompt": "a"})
    wait_until(lambda: one.json("/memory")["requests"]["open"] == 1)
    assert other.json("/memory")["requests"] == {"open": 0, "oldest": []}
    connection.close()


def test_the_access_log_has_no_query_string(client, caplog):
    with caplog.at_level(logging.INFO, "uvicorn.access"):
        client.request("/version?api_key=secret")
    assert "/version" in caplog.text and "secret" not in caplog.text
