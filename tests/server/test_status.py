import pytest
from prometheus_client.parser import text_string_to_metric_families

import tonnage
from tests.soak.tiny_llama import write_tiny_llama
from tests.support.fake_core import FakeCore, fake_engine
from tests.support.http_client import wait_until
from tonnage.engine.loop.proposers import NgramProposer
from tonnage.scheduler.drafts import Draft


def scrape(client):
    families = text_string_to_metric_families(client.request("/metrics").content.decode())
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    (found,) = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
    return found


def test_a_gpu_that_is_not_used_shows_in_the_metrics(serve):
    engine = fake_engine()
    client = serve(engine)
    assert value(scrape(client), "tonnage:gpu_unusable") == 0
    engine.plan.gpu_warning = "THE GPU IS NOT USED"
    assert value(scrape(client), "tonnage:gpu_unusable") == 1


def test_the_small_routes(client):
    for path, method in (("/health", "GET"), ("/ping", "GET"), ("/ping", "POST")):
        reply = client.request(path, method=method)
        assert (reply.status, reply.content) == (200, b"")
    assert client.json("/version") == {"version": tonnage.__version__}
    assert client.request("/v1/nothing").json()["error"]["code"] == 404
    wrong_method = client.request("/v1/completions")
    assert (wrong_method.json()["code"], wrong_method.headers["Allow"]) == (405, "POST")


def test_the_schema_describes_the_bodies_unless_docs_are_off(client, serve):
    document = client.json("/openapi.json")
    schema = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert "top_k" in document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
    assert serve(disable_fastapi_docs=True).request("/docs").status == 404


@pytest.mark.parametrize("stream", [True, False])
def test_metrics_count_requests_under_both_generations_of_names(serve, stream):
    name = 'odd "name"\n'
    client = serve(fake_engine(FakeCore(step_seconds=0.005), served_model_name=name))
    client.request("/v1/completions", {"prompt": [5, 6, 7], "n": 2, "max_tokens": 10, "stream": stream})
    samples = scrape(client)
    assert {sample.labels["model_name"] for sample in samples if ":" in sample.name} == {name}
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 20,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 18,
        "time_per_output_token_seconds_count": 18,
        "time_in_queue_requests_count": 1,
        "request_params_n_sum": 2,
        "request_max_num_generation_tokens_sum": 10,
        "gpu_prefix_cache_hits_total": 0,
        "kv_offload_store_bytes_total": 0,
    }
    assert {name: value(samples, f"vllm:{name}") for name in expected} == expected
    assert value(samples, "vllm:request_success_total", finished_reason="length") == 2
    assert value(samples, "vllm:iteration_tokens_total_count") >= 9
    assert value(samples, "vllm:request_prompt_tokens_bucket", le="2.0") == 0
    assert value(samples, "vllm:request_prompt_tokens_bucket", le="5.0") == 1
    assert value(samples, "vllm:e2e_request_latency_seconds_sum") >= 0.05
    assert value(samples, "vllm:cache_config_info", block_size="16", num_gpu_blocks="4096") == 1


def test_metrics_count_drafts_only_when_there_may_be_some(client, serve, tmp_path, monkeypatch):
    assert not [each for each in scrape(client) if "spec_decode" in each.name]
    monkeypatch.setattr(NgramProposer, "propose", lambda _, seqs: dict.fromkeys(seqs, Draft([7, 7, 8], 1.0)))
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    args = tonnage.EngineArgs(str(write_tiny_llama(tmp_path)), speculative_config=ngram, kv_cache_memory_bytes="8MiB")
    client = serve(tonnage.AsyncLLMEngine.from_engine_args(args))
    # The first token has no draft. Each later step accepts two drafts, and adds a token of its own.
    client.json("/v1/completions", {"prompt": [5, 6], "max_tokens": 14, "allowed_token_ids": [7], "ignore_eos": True})
    wait_until(client.is_idle)
    names = ("drafts", "draft_tokens", "accepted_tokens")
    assert [value(scrape(client), f"vllm:spec_decode_num_{name}_total") for name in names] == [4, 12, 8]


def test_load_metrics_and_memory_show_what_is_open(serve):
    client = serve(FakeCore(step_seconds=0.01, max_running=1))
    body = {"prompt": [5, 6], "max_tokens": 1000, "stream": True}
    responses = [client.send("/v1/completions", {**body, "request_id": name}).getresponse() for name in "ab"]
    responses[0].readline()
    wait_until(lambda: client.json("/memory")["sequences"] == {"running": 1, "waiting": 1, "spilled": 0})
    report, samples = client.json("/memory"), scrape(client)
    listed = [(each["id"], each["state"]) for each in report["requests"]["oldest"]]
    assert listed == [("cmpl-a", "decoding"), ("cmpl-b", "waiting")]
    assert report["plan"]["fits"] and report["measured"]["peak_host_bytes"] >= report["measured"]["host_bytes"] > 0
    assert client.json("/load") == {"server_load": 2}
    assert value(samples, "vllm:num_requests_running") == value(samples, "vllm:num_requests_waiting") == 1
    assert 0 < value(samples, "vllm:kv_cache_usage_perc") == value(samples, "vllm:gpu_cache_usage_perc") < 1
    assert value(samples, "tonnage:tier_used_bytes", tier="device") > 0
    for response in responses:
        response.close()
    del responses
    wait_until(lambda: value(scrape(client), "vllm:request_success_total", finished_reason="abort") == 2)


def test_any_name_means_the_model_only_where_validation_is_off(client, serve):
    body = {"model": "gpt-4o", "prompt": [5], "max_tokens": 1}
    assert client.request("/v1/completions", body).status == 404
    assert serve(takes_any_model_name=True).request("/v1/completions", body).status == 200
