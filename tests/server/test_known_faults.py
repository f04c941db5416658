"""Faults that other servers have shipped, where no test of a single feature would show them."""

import itertools

import pytest
import tokenizers

from tests.server.test_replies import BODIES, CHAT, COMPLETIONS, joined, text_of
from tests.server.test_tool_use import ASK, SPECIAL, streamed, whole
from tests.soak.tiny_llama import KV_BYTES_PER_TOKEN, write_tiny_llama
from tests.support.fake_core import FakeCore, fake_engine
from tests.support.http_client import read_events, wait_until
from tests.support.tiny_tokenizer import EOS, SPECIAL_TOKENS, byte_level, sentencepiece
from tonnage import AsyncEngineArgs, AsyncLLMEngine, TonnageError
from tonnage.text.tokenizer.hf import HfTokenizer

POOL_TOKENS = 256
ARGUMENTS = ("{}", '{"a":1}', '{"a":{"b":2}}')  # empty, ending in a number, and ending in an object
CALLS = {
    "hermes": "".join(f'<tool_call>{{"name":"f","arguments":{each}}}</tool_call>' for each in ARGUMENTS),
    "llama3_json": "<|python_tag|>" + ";".join(f'{{"name":"f","parameters":{each}}}' for each in ARGUMENTS),
    "mistral": "".join(f"[TOOL_CALLS]f[ARGS]{each}" for each in ARGUMENTS),
    "functionary_v2": "<|from|><|recipient|>".join(f"f\n<|content|>{each}" for each in ARGUMENTS),
}
THOUGHT = "<think>Hm.</think>"


@pytest.fixture
def saying(serve):
    """Its steps take long enough for a stream to come in many pieces."""

    def start(text, tokenizer, parser=None, **engine_flags):
        tokens = [*tokenizer.encode(text, add_special_tokens=False), EOS]
        core = FakeCore(lambda seq_input: itertools.cycle(tokens), step_seconds=0.0005)
        engine = fake_engine(core, vocabulary=tokenizer, **engine_flags)
        return serve(engine, tool_call_parser=parser, enable_auto_tool_choice=bool(parser))

    return start


@pytest.fixture(scope="module")
def small_pool(tmp_path_factory):
    """The flags of a real engine whose pool holds a sixteenth of the context."""
    folder = tmp_path_factory.mktemp("faults")
    model = str(write_tiny_llama(folder / "model"))
    return {"model": model, "kv_cache_memory_bytes": POOL_TOKENS * KV_BYTES_PER_TOKEN, "kv_disk_dir": str(folder)}


@pytest.fixture
def real(serve, small_pool, monkeypatch):
    monkeypatch.setenv("TONNAGE_NUM_THREADS", "1")
    return serve(AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**small_pool)))


@pytest.mark.parametrize("stream", [True, False])
def test_a_chat_whose_client_leaves_frees_its_pages_long_before_max_tokens(real, stream):
    connection = real.send(CHAT, {**BODIES[CHAT], "n": 4, "max_tokens": 4000, "ignore_eos": True, "stream": stream})
    wait_until(lambda: any(tier["used_bytes"] for tier in real.json("/memory")["tiers"]))
    connection.close()
    wait_until(real.is_idle)
    metrics = real.request("/metrics").content.decode().splitlines()
    (generated,) = (float(line.split()[-1]) for line in metrics if line.startswith("vllm:generation_tokens_total"))
    assert generated < 2 * 4000


@pytest.mark.parametrize("path", BODIES)
def test_a_token_that_ends_in_the_stop_string_keeps_its_start(saying, path):
    backend = tokenizers.Tokenizer.from_str(byte_level().backend.to_str())
    backend.add_tokens(["?\n"])
    client = saying("Is it so?\nHello", HfTokenizer(backend, SPECIAL_TOKENS))
    body = {**BODIES[path], "stop": ["\n"], "return_token_ids": True}
    choice = client.json(path, body)["choices"][0]
    assert choice["token_ids"][-1] == backend.token_to_id("?\n")
    assert joined(client.stream(path, body)) == (text_of(choice), choice["finish_reason"]) == ("Is it so?", "stop")


@pytest.mark.slow
@pytest.mark.parametrize("parser", CALLS)
def test_text_held_for_a_stop_string_goes_through_the_parsers_when_max_tokens_ends_the_reply(saying, parser):
    text = THOUGHT + CALLS[parser]
    client = saying(text, SPECIAL, parser, reasoning_parser="qwen3")
    count = len(SPECIAL.encode(text, add_special_tokens=False))
    for max_tokens in (*range(1, 9), count // 2, count):
        body = {**ASK, "max_tokens": max_tokens}
        holding_all = {**body, "stop": [text + "never"]}
        assert whole(client, body) == whole(client, holding_all) == (reply := streamed(client, holding_all))
        assert reply[3] == "length"
    assert reply[:3] == ("Hm.", "", [("f", each) for each in ARGUMENTS])


@pytest.mark.slow
@pytest.mark.parametrize("parser", CALLS)
@pytest.mark.parametrize("tokenizer", [SPECIAL, byte_level()], ids=["special markers", "markers as text"])
def test_stop_strings_that_never_match_leave_streamed_arguments_whole(saying, parser, tokenizer):
    text = THOUGHT + CALLS[parser]
    client = saying(text, tokenizer, parser, reasoning_parser="qwen3")
    expected = ("Hm.", "", [("f", each) for each in ARGUMENTS], "tool_calls")
    for beginnings in (["}", "1}", "2}}}"], ["<", "[", "{"], [text[5:30], text[-12:]]):
        body = {**ASK, "stop": [f"{beginning}never" for beginning in beginnings]}
        assert whole(client, body) == streamed(client, body) == expected


def test_a_stop_string_may_end_the_reasoning_or_a_call(saying):
    client = saying(THOUGHT + CALLS["hermes"], SPECIAL, "hermes", reasoning_parser="qwen3")
    for stop, expected in (
        ("m.", ("H", "", [], "stop")),
        ("</think>", ("Hm.", "", [], "stop")),
        ("</tool_call>", ("Hm.", "", [("f", "{}")], "tool_calls")),
    ):
        assert whole(client, {**ASK, "stop": stop}) == streamed(client, {**ASK, "stop": stop}) == expected


@pytest.mark.slow
@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
def test_a_character_that_max_tokens_cuts_is_marked_alike_in_both_modes(saying, kind, path):
    """Each byte of these characters is a token."""
    data = "🙂𠮷日".encode()
    client = saying(data.decode(), kind())
    lead_tokens = len(kind().encode(data.decode(), add_special_tokens=False)) - len(data)  # SentencePiece's space
    for count, stop in itertools.product(range(1, len(data) + 1), ([], ["𠮷日never"])):
        body = {**BODIES[path], "max_tokens": lead_tokens + count, "stop": stop}
        text = text_of(client.json(path, body)["choices"][0])
        assert joined(client.stream(path, body)) == (text, "length")
        complete = data[:count].decode(errors="ignore")
        assert text.lstrip().rstrip("\ufffd") == complete
        assert text.endswith("\ufffd") == (len(complete.encode()) < count)


@pytest.mark.parametrize(
    "fields", [{"echo": True, "logprobs": 1, "top_k": 1}, {"temperature": 0.01, "top_p": 0.3, "logprobs": 5}]
)
def test_logprobs_are_strict_json_when_the_sampler_rules_tokens_out(real, fields):
    logprobs = real.json(COMPLETIONS, {"prompt": "one two", "ignore_eos": True, **fields})["choices"][0]["logprobs"]
    values = [value for top in logprobs["top_logprobs"] if top for value in top.values()]
    assert len(values) >= 16 and all(-9999 <= value <= 0 for value in values)


def test_a_seed_draws_the_same_tokens_alone_and_beside_unseeded_requests_and_its_copy(real):
    body = {"prompt": "one", "temperature": 0.8, "ignore_eos": True, "return_token_ids": True}

    def tokens(**fields):
        return [tuple(choice["token_ids"]) for choice in real.json(COMPLETIONS, body | fields)["choices"]]

    alone = {seed: tokens(seed=seed) for seed in (0, 42)}
    unseeded = real.send(COMPLETIONS, {**body, "max_tokens": 4000, "stream": True})
    events = read_events(unseeded.getresponse())
    next(events)
    for seed, expected in alone.items():
        assert tokens(seed=seed, prompt=["one", "one"]) == expected * 2
    assert real.json("/memory")["requests"]["open"] >= 1
    unseeded.close()
    assert len({tokens()[0] for _ in range(5)}) == 5


@pytest.mark.slow
def test_a_request_larger_than_the_pool_holds_up_none_behind_it_and_the_pool_ends_empty(real):
    lengths = [4 * POOL_TOKENS, 5, *[POOL_TOKENS // 2] * 8]
    body = {"max_tokens": 100, "ignore_eos": True, "stream": True}
    responses = [
        real.send(COMPLETIONS, {**body, "prompt": [token] * length}).getresponse()
        for token, length in enumerate(lengths)
    ]
    assert [joined(list(read_events(response)))[1] for response in responses] == ["length"] * len(lengths)
    wait_until(real.is_idle)


def test_with_spilling_off_a_pool_smaller_than_the_context_is_refused_at_the_start(small_pool):
    with pytest.raises(TonnageError, match=r"spilling\s+is\s+off"):
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**small_pool, kv_host_bytes=0, kv_disk_bytes=0))


def test_an_empty_prompt_harms_neither_a_running_stream_nor_the_next_request(real):
    body = {"prompt": "one", "max_tokens": 200, "ignore_eos": True}
    events = read_events(real.send(COMPLETIONS, {**body, "stream": True}).getresponse())
    first = next(events)
    assert [real.request(COMPLETIONS, {"prompt": prompt}).status for prompt in ("", [])] == [400, 400]
    assert joined([first, *events])[1] == "length"
    assert real.json(COMPLETIONS, body)["usage"]["completion_tokens"] == 200
