import pytest

from tests.support.http_client import Client


def test_the_key_guards_every_route_that_runs_the_model_or_shows_its_state(serve):
    client = serve(api_key=["first", "second"])
    routes = [(path, method.upper()) for path, item in client.json("/openapi.json")["paths"].items() for method in item]
    refused = {path for path, method in routes if client.request(path, method=method).status == 401}
    assert {path for path, _ in routes} - refused == {"/health", "/ping", "/version"}
    assert {"/v1/completions", "/v1/embeddings", "/v1/load_lora_adapter", "/memory"} <= refused
    for key in ("Bearer first", "bearer second"):
        assert client.request("/v1/completions", {"prompt": "a"}, {"Authorization": key}).status == 200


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
