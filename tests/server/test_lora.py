"""Adapters by name, on a tiny real model. tests/models/test_lora.py checks their arithmetic."""

import json
import shutil

import pytest

from tests.support.adapters import save_adapter, save_merged
from tests.support.tiny_models import build
from tonnage import LLM, AsyncLLMEngine, EngineArgs, InputError, LoRARequest, SamplingParams

PROMPT = list(range(20, 120))
PARAMS = SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build("llama", tmp_path_factory.mktemp("llama")).folder


@pytest.fixture
def start(serve, model):
    def start(**flags):
        args = EngineArgs(model=str(model), served_model_name="base", enable_lora=True, **flags)
        return serve(AsyncLLMEngine.from_engine_args(args), enable_prompt_tokens_details=True)

    return start


def ask(client, name):
    """The logprobs of a few tokens, and how much of the prompt was cached."""
    body = {"model": name, "prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    reply = client.json("/v1/completions", body)
    assert reply["model"] == name
    return reply["choices"][0]["logprobs"]["token_logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def logprobs(output):
    (choice,) = output.outputs
    return [row[token].logprob for token, row in zip(choice.token_ids, choice.logprobs, strict=True)]


def cold(model, folder, **shape):
    """Saves an adapter there. Returns what a new engine answers with it merged."""
    merged = save_merged(model, folder.with_name(f"merged-{shape}"), save_adapter(model, folder, **shape))
    return pytest.approx(logprobs(LLM(str(merged)).generate(PROMPT, PARAMS)[0]), abs=1e-3)


def test_the_prefix_cache_goes_by_an_adapters_weights_and_not_by_its_name(start, model, tmp_path):
    expected_a, expected_b = cold(model, tmp_path / "a", seed=1), cold(model, tmp_path / "b", seed=2, rank=24)
    client = start(lora_modules=[f"a={tmp_path / 'a'}", json.dumps({"name": "b", "path": str(tmp_path / "b")})])
    assert [ask(client, name) for name in "aba"] == [(expected_a, 0), (expected_b, 0), (expected_a, 96)]
    assert ask(client, "base")[1] == 0
    expected_new = cold(model, tmp_path / "a", seed=3)
    assert ask(client, "a") == (expected_new, 0)
    shutil.rmtree(tmp_path / "a")
    assert ask(client, "a") == (expected_new, 96)

    cards = client.json("/v1/models")["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("a", "base"), ("b", "base")]
    assert client.json("/memory")["plan"]["devices"][0]["items"]["adapters"] > 0


def test_adapters_are_loaded_and_unloaded_only_where_that_is_allowed(start, model, tmp_path, monkeypatch):
    expected_a, expected_b = cold(model, tmp_path / "a", seed=1), cold(model, tmp_path / "b", seed=2)
    save_adapter(model, tmp_path / "wide", rank=17)
    client = start()

    def load(name, folder, **more):
        return client.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": f"{tmp_path}/{folder}", **more})

    def unload(name):
        return client.request("/v1/unload_lora_adapter", {"lora_name": name}).status

    assert (load("x", "a").status, unload("x")) == (403, 403)
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    assert load("x", "a").status == 200 and ask(client, "x") == (expected_a, 0)
    assert [load(*pair).status for pair in (("x", "b"), ("base", "b"), ("y", "none"), ("y", "\0"))] == [400] * 4
    assert b"--max-lora-rank 17" in load("y", "wide").content
    assert load("x", "b", load_inplace=True).status == 200 and ask(client, "x") == (expected_b, 0)
    assert (unload("x"), unload("x")) == (200, 404)
    assert client.request("/v1/completions", {"model": "x", "prompt": PROMPT}).status == 404


def test_each_prompt_of_the_python_api_may_have_its_own_adapter(model, tmp_path):
    expected = [cold(model, tmp_path / name, seed=seed) for seed, name in enumerate("ab")]
    llm = LLM(str(model), enable_lora=True)
    adapters = [LoRARequest("same", 1, tmp_path / "a"), LoRARequest("same", 1, lora_local_path=str(tmp_path / "b"))]
    assert list(map(logprobs, llm.generate([PROMPT, PROMPT], PARAMS, lora_request=adapters))) == expected
    with pytest.raises(InputError, match="must be a LoRARequest"):
        llm.generate(PROMPT, lora_request=object())


def test_a_listed_adapter_is_checked_before_any_weight_is_read(model, tmp_path):
    save_adapter(model, tmp_path / "a", rank=9)
    shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InputError, match="--max-lora-rank 9"):
        LLM(str(tmp_path / "bare"), lora_modules=f"a={tmp_path / 'a'}", max_lora_rank=8)
