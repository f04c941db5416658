"""The plan and the limits, against the peak that the kernel measured."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest

from tests.soak.tiny_llama import write_tiny_llama
from tests.support.child_cgroup import child_cgroup
from tests.support.server_process import SERVE, ServerProcess
from tonnage.core.sizes import MIB

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fill_the_pool(client, prompt_tokens):
    """Different prompts, all at once, with a quarter more tokens than the pool holds."""
    client.json("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]})  # which starts the renderer
    cache = client.json("/memory")["plan"]["kv_cache"]
    count = 5 * cache["pages"] * cache["page_tokens"] // (4 * prompt_tokens) + 1
    prompts = ([index % 256, index // 256] * (prompt_tokens // 2) for index in range(count))
    bodies = [{"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "logprobs": 5} for prompt in prompts]
    with ThreadPoolExecutor(64) as pool:
        replies = list(pool.map(lambda body: client.json("/v1/completions", body), bodies))
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {4}
    report = client.json("/memory")
    assert report["tiers"][0]["cached_bytes"] > 0.7 * report["tiers"][0]["capacity_bytes"]
    return report["plan"]["host"]


def test_the_plan_is_a_tight_bound_once_the_pool_is_full():
    with ServerProcess(MODEL, "--kv-cache-memory-bytes", 24 * MIB, "--max-model-len", 1024) as server:
        host = fill_the_pool(server.client(), prompt_tokens=128)
        planned_bytes = host["peak_bytes"] - host["reserve_bytes"]
        assert 0.9 * planned_bytes <= server.peak_bytes() <= min(1.1 * planned_bytes, host["peak_bytes"])


def test_a_flood_past_the_reserve_gets_429_and_stays_within_the_memory_limit(tmp_path):
    bodies = [
        ("/v1/completions", {"prompt": [[7] * 500] * 12, "max_tokens": 1, "prompt_logprobs": 1}),
        ("/v1/completions", {"prompt": "word 🙂 " * 30000, "max_tokens": 1, "truncate_prompt_tokens": 500}),
        ("/v1/completions", {"prompt": [8] * 100, "max_tokens": 4, "n": 64, "logprobs": 20}),
        ("/tokenize", {"messages": [{"role": "user", "content": "word 🙂 " * 5000}]}),
        ("/tokenize", {"prompt": "1234 " * 4000}),
    ]
    with ServerProcess(write_tiny_llama(tmp_path), "--memory-limit", "170MiB") as server:
        client = server.client()
        with ThreadPoolExecutor(96) as pool:
            replies = list(pool.map(lambda request: client.request(*request), bodies * 32))
        assert {(reply.status, reply.headers["Retry-After"]) for reply in replies} == {(200, None), (429, "1")}
        assert server.peak_bytes() <= client.json("/memory")["plan"]["host"]["peak_bytes"] <= 170 * MIB


def test_the_plan_counts_mistrals_library(tmp_path):
    (write_tiny_llama(tmp_path) / "tokenizer.json").unlink()
    shutil.copy(files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    with ServerProcess(tmp_path, "--load-format", "dummy", "--hf-overrides.vocab_size", 131072) as server:
        client = server.client()
        client.json("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
        items = client.json("/memory")["plan"]["devices"][0]["items"]
        assert server.peak_bytes() <= items["runtime"] + items["weights"] + items["activations"]


def test_the_limit_of_an_enclosing_cgroup_bounds_the_server(tmp_path):
    """With no limit, this model's pool would be a gigabyte."""
    limit_bytes = 224 * MIB
    model = write_tiny_llama(tmp_path)
    with child_cgroup(limit_bytes) as inside, ServerProcess(model, command=(*inside, *SERVE)) as server:
        host = fill_the_pool(server.client(), prompt_tokens=256)
        assert limit_bytes / 2 < server.peak_bytes() <= host["peak_bytes"] <= host["budget_bytes"] <= limit_bytes
