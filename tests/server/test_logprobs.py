import json
import math
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import fake_core
from tests.support.fake_core import FakeCore, fake_engine, says
from tests.support.tiny_tokenizer import tokens_of
from tonnage.core.sequences import TokenLogprobs
from tonnage.core.sizes import MIB
from tonnage.server.http.json_stream import Rows, json_pieces

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def test_echoed_logprobs_line_up_with_the_text_streamed_or_not(serve):
    client = serve(FakeCore(says(" é six"), step_seconds=0.002))
    body = {"prompt": "one two", "echo": True, "logprobs": 2}
    choice = client.json(COMPLETIONS, body)["choices"][0]
    logprobs = choice["logprobs"]
    assert choice["text"] == "one two é six"
    assert logprobs["tokens"] == ["<s>", "one", " two", " ", "\ufffd", "\ufffd", " six", "</s>"]
    assert logprobs["text_offset"] == [0, 0, 3, 7, 8, 9, 9, 13]
    assert logprobs["token_logprobs"] == [None] + [-0.5] * 7
    assert logprobs["top_logprobs"][0] is None and sorted(logprobs["top_logprobs"][1].values()) == [-1.5, -0.5]
    deltas = [event["choices"][0]["logprobs"] for event in client.stream(COMPLETIONS, body)]
    assert {name: [value for delta in deltas for value in delta[name]] for name in logprobs} == logprobs


def test_chat_logprobs_carry_the_bytes_of_split_characters(serve):
    client = serve(FakeCore(says("🙂 one")))
    reply = client.json(CHAT, {**HELLO, "logprobs": True, "top_logprobs": 3})
    *content, _ = reply["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode() == "🙂 one"
    assert [top["logprob"] for top in content[0]["top_logprobs"]] == [-0.5, -1.5, -2.5]


def test_prompt_logprobs_have_vllms_form_and_tokens_can_be_named_by_id(client):
    one, two = tokens_of("one two")
    body = {"prompt": [one, two], "temperature": 0, "max_tokens": 1, "prompt_logprobs": 1, "logprobs": 0}
    choice = client.json(COMPLETIONS, {**body, "return_tokens_as_token_ids": True})["choices"][0]
    assert choice["prompt_logprobs"] == [None, {str(two): {"logprob": -0.5, "rank": 1, "decoded_token": " two"}}]
    assert choice["logprobs"]["top_logprobs"] == [{f"token_id:{two}": -0.5}]
    chat = client.json(CHAT, {**HELLO, "max_tokens": 1, "prompt_logprobs": 0})
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize("value", [-math.inf, math.nan])
def test_logprobs_that_json_cannot_hold_are_clamped(client, monkeypatch, value):
    monkeypatch.setattr(fake_core, "logprobs_of", lambda token, _: TokenLogprobs(token, value, 2, [9], [value]))
    fields = {"max_tokens": 1, "prompt_logprobs": 1}
    choice = client.json(COMPLETIONS, {"prompt": "one", "echo": True, "logprobs": 1, **fields})["choices"][0]
    assert choice["logprobs"]["token_logprobs"] == [None, -9999, -9999]
    assert set(choice["logprobs"]["top_logprobs"][1].values()) == {-9999}
    assert choice["prompt_logprobs"][1]["9"]["logprob"] == -9999
    chat = client.json(CHAT, {**HELLO, "logprobs": True, "top_logprobs": 1, **fields})
    assert chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] == -9999


def test_a_large_reply_is_never_whole_in_memory(serve):
    client = serve(fake_engine(FakeCore(chunk_tokens=32), max_model_len=2048))
    body = {"prompt": [5] * 2000, "max_tokens": 1, "prompt_logprobs": 20}
    client.json(COMPLETIONS, {**body, "prompt": [5, 5]})
    tracemalloc.start()
    try:
        response = client.send(COMPLETIONS, body).getresponse()
        reply_bytes = sum(map(len, iter(lambda: response.read(8192), b"")))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply_bytes > 1.5 * MIB and peak_bytes < reply_bytes / 3


LEAVES = st.none() | st.integers() | st.text() | st.text(min_size=1).map(lambda text: text * 700)


@pytest.mark.slow
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
def test_pieces_join_to_the_same_json(value):
    pieces = json_pieces({"plain": value, "rows": Rows(iter([value] * 2)), "lazy": iter([value])})
    assert json.loads(b"".join(pieces)) == {"plain": value, "rows": [value] * 2, "lazy": [value]}


def test_a_positions_own_token_is_first_among_its_alternatives(client, monkeypatch):
    monkeypatch.setattr(fake_core, "logprobs_of", lambda token, _: TokenLogprobs(token, -3.0, 3, [7, 8], [-1.0, -2.0]))
    body = {"prompt": "one two", "echo": True, "logprobs": 2, "max_tokens": 1, "return_tokens_as_token_ids": True}
    logprobs = client.json(COMPLETIONS, body)["choices"][0]["logprobs"]
    assert [list(top) for top in logprobs["top_logprobs"][1:]] == [
        [own, "token_id:7", "token_id:8"] for own in logprobs["tokens"][1:]
    ]
