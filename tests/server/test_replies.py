"""Streams and whole replies: they agree, and they end properly whatever the client or the engine does."""

import time

import pytest

from tests.support.fake_core import FakeCore, counts, says
from tests.support.http_client import Client, read_events, wait_until
from tests.support.tiny_tokenizer import tokens_of
from tonnage.core.errors import SpillError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: {"messages": [{"role": "user", "content": "Hello"}]}, COMPLETIONS: {"prompt": "one"}}


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]


def joined(events, index=0):
    deltas = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    assert not any(delta["finish_reason"] for delta in deltas[:-1])
    return "".join(map(text_of, deltas)), deltas[-1]["finish_reason"]


@pytest.mark.slow
@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        (" five six seven eight nine", ["six seven eight"], " five "),
        (" six seven six seven ten", ["six seven eight"], " six seven six seven ten"),
        ("Is it so?\nHello", ["\n"], "Is it so?"),
        ("日本🙂 𠮷!", [], "日本🙂 𠮷!"),
    ],
)
def test_the_stream_equals_the_whole_reply_wherever_it_is_cut(serve, path, text, stop, expected):
    client = serve(FakeCore(says(text), step_seconds=0.001))
    for max_tokens in range(1, len(tokens_of(text)) + 2):
        body = {**BODIES[path], "stop": stop, "max_tokens": max_tokens}
        whole = client.json(path, body)["choices"][0]
        assert joined(client.stream(path, body)) == (text_of(whole), whole["finish_reason"])
        assert text.startswith(text_of(whole).rstrip("\ufffd"))
    assert (text_of(whole), whole["finish_reason"]) == (expected, "stop")


def test_text_held_for_a_stop_string_is_sent_when_max_tokens_ends_the_reply(client):
    body = {"prompt": "one", "temperature": 0, "stop": "three four five", "max_tokens": 3}
    assert joined(client.stream(COMPLETIONS, body)) == (" two three four", "length")


@pytest.mark.parametrize("path", BODIES)
def test_choices_that_end_at_different_steps_all_reach_a_slow_reader(client, path):
    body = {**BODIES[path], "n": 4, "seed": 1, "stop": "ten ten", "max_tokens": 300, "return_token_ids": True}
    whole = client.json(path, body)
    connection = client.send(path, {**body, "stream": True, "stream_options": {"include_usage": True}})
    time.sleep(0.1)
    events = list(read_events(connection.getresponse()))
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    assert [joined(events, index) for index in range(4)] == [(text_of(c), c["finish_reason"]) for c in whole["choices"]]
    lengths = [len(choice["token_ids"]) for choice in whole["choices"]]
    assert len(set(lengths)) > 1 and whole["usage"]["completion_tokens"] == sum(lengths)
    assert (events[-1]["choices"], events[-1]["usage"]) == ([], whole["usage"])


def test_a_chat_stream_names_the_role_once_and_counts_as_it_goes(serve):
    client = serve(FakeCore(step_seconds=0.01), response_role="bot")
    wishes = {"include_usage": True, "continuous_usage_stats": True}
    *events, _ = client.stream(CHAT, {**BODIES[CHAT], "max_tokens": 5, "stream_options": wishes})
    first, *others = (event["choices"][0]["delta"] for event in events)
    assert first["role"] == "bot" and others and not any("role" in delta for delta in others)
    counted = [event["usage"]["completion_tokens"] for event in events]
    assert counted == sorted(set(counted)) and counted[-1] == 5
    assert {event["object"] for event in events} == {"chat.completion.chunk"}


def test_a_token_is_sent_before_the_next_is_made(serve):
    def one_then_wait(seq_input):
        yield from tokens_of("one")
        core.gate.clear()
        yield from counts(seq_input)

    core = FakeCore(one_then_wait)
    events = read_events(serve(core).send(COMPLETIONS, {"prompt": "a", "stream": True}).getresponse())
    assert next(events)["choices"][0]["text"].startswith("one") and core.steps <= 2


def test_a_silent_stream_gets_keep_alive_comments(serve):
    core = FakeCore()
    core.gate.clear()
    client = serve(core, sse_keep_alive_interval=0.02)
    response = client.send(COMPLETIONS, {"prompt": "one", "stream": True}).getresponse()
    assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    core.gate.set()
    assert joined(list(read_events(response)))[1] == "length"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("is_queued", [True, False])
def test_a_client_that_leaves_is_aborted_through_every_middleware(serve, stream, is_queued):
    core = FakeCore(step_seconds=0.01, max_running=0 if is_queued else 8)
    port = serve(core, api_key=["k"], allowed_origins=["*"], enable_request_id_headers=True).port
    client = Client(port, {"Authorization": "Bearer k", "Origin": "http://localhost"})
    at_rest = client.json("/memory")["reserve"]
    connection = client.send(COMPLETIONS, {"prompt": ["a", "b"], "n": 2, "max_tokens": 1000, "stream": stream})
    wait_until(lambda: len(core.added) == 4)
    connection.close()
    wait_until(lambda: len(core.aborted) == 4, seconds=2)
    wait_until(lambda: client.is_idle() and client.json("/memory")["reserve"] == at_rest)


def test_a_bad_request_leaves_a_running_stream_alone(serve):
    client = serve(FakeCore(step_seconds=0.002))
    response = client.send(COMPLETIONS, {"prompt": "one", "max_tokens": 100, "stream": True}).getresponse()
    for prompt in ("", [], ["one", ""]):
        assert client.request(COMPLETIONS, {"prompt": prompt, "add_special_tokens": False}).status == 400
    assert joined(list(read_events(response)))[1] == "length"
    wait_until(client.is_idle)


def test_a_failed_sequence_ends_its_own_request_with_the_reason(serve):
    def fails_on_short_prompts(seq_input):
        return [*tokens_of("one"), SpillError("the disk is full")] if len(seq_input.prompt) == 1 else counts(seq_input)

    client = serve(FakeCore(fails_on_short_prompts, step_seconds=0.002))
    body = {"prompt": [[5, 6], [5], [5, 6]], "max_tokens": 1000, "logprobs": 20}
    assert client.stream(COMPLETIONS, body)[-1]["error"]["message"] == "the disk is full"
    whole = client.request(COMPLETIONS, {"prompt": [5]})
    assert (whole.status, whole.json()["message"]) == (500, "the disk is full")
    assert client.request(COMPLETIONS, {"prompt": [5, 6]}).status == 200
    wait_until(client.is_idle)
