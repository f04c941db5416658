"""/v1/responses and its store, on a model that says what it is told to."""

import dataclasses

import openai
import pytest

from tests.support.agent_streams import joined_response, named_events, read_named_events, without_ids
from tests.support.http_client import wait_until
from tonnage.core.budget import Reserve
from tonnage.core.errors import SpillError
from tonnage.core.sizes import KIB, MIB
from tonnage.server.agents.response_store import ResponseStore

PATH = "/v1/responses"
HELLO = {"input": "Hello", "max_output_tokens": 200}
READ = {"type": "function", "name": "read", "parameters": {"type": "object", "properties": {"n": {"const": 1}}}}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}}
ASK = HELLO | {"tools": [{"type": "namespace", "name": "fs", "description": "Files", "tools": [READ]}, PATCH]}
READS = '<tool_call>\n{"name": "fs__read", "arguments": {"n": 1}}\n</tool_call>'
PATCHES = '<tool_call>\n{"name": "patch", "arguments": {"input": "+é\\n\\"\\u00e5"}}\n</tool_call>'
REPLY = f"<think>\nHm é.\n</think>\n\nSo {READS}\n{PATCHES}"


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


@pytest.mark.slow
def test_a_reply_cut_anywhere_streams_as_it_reads_whole(saying):
    model = saying(REPLY)
    model.core.cached_tokens = 3
    for max_tokens in range(1, len(model.tokens) + 2):
        body = ASK | {"max_output_tokens": max_tokens}
        whole = model.client.json(PATH, body)
        assert without_ids(joined_response(named_events(model.client, PATH, body))) == without_ids(whole)
        if max_tokens <= len(model.tokens):
            assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
            assert all(item["status"] == "incomplete" for item in whole["output"][-1:])
            assert all('+é\n"å'.startswith(item.get("input", "").rstrip("\ufffd")) for item in whole["output"])
    thought, said, read, patch = whole["output"]
    assert (whole["status"], thought["content"][0]["text"], said["content"][0]["text"]) == ("completed", "Hm é.", "So")
    assert (read["namespace"], read["name"], read["arguments"]) == ("fs", "read", '{"n": 1}')
    assert (patch["type"], patch["input"]) == ("custom_tool_call", '+é\n"å')
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == 3
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


@pytest.mark.slow
def test_every_event_is_of_the_sdks_types_and_the_sdk_continues_a_stored_response(saying):
    from openai.types.responses import ResponseStreamEvent
    from pydantic import TypeAdapter

    model = saying(REPLY, store_responses=True)
    body = ASK | {"text": {"format": {"type": "text"}}, "reasoning": {"effort": "low", "summary": "auto"}}
    events = TypeAdapter(list[ResponseStreamEvent])
    events.validate_python(named_events(model.client, PATH, body))
    responses = openai.OpenAI(base_url=f"{model.url}/v1", api_key="k", max_retries=0).responses
    with responses.stream(model="fake", instructions="First", **ASK) as stream:
        first = stream.get_final_response()
    assert responses.retrieve(first.id).output_text == first.output_text == "So"
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "text"}
    assert model.prompt_of(PATH, {"previous_response_id": first.id, "input": [result]}) == (
        'user:Hello|assistant:(Hm é.)So[fs__read {"n": 1}][patch {"input": "+é\\n\\"å"}]|tool fs__read:text|assistant:'
    )
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    with pytest.raises(openai.APIError, match="maximum context length"):
        list(responses.create(model="fake", input=" one" * 2000, stream=True))


def test_codexs_next_turn_extends_the_prompt_of_its_last(saying):
    model = saying(REPLY)
    body = ASK | {
        "instructions": "Code.",
        "input": [message("developer", "Sandbox."), message("user", "AGENTS.md"), message("user", "Fix it")],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"window": "1"},
    }
    first, output = model.prompt_of(PATH, body), model.client.json(PATH, body)["output"]
    assert first.startswith('effort low|thinking True|{"name": "fs__read", "description": "Files"')
    assert "start: X" in first and first.endswith("|system:Code.\n\nSandbox.|user:AGENTS.md\n\nFix it|assistant:")
    body["input"] += [
        *output,
        {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "text"},
        {"type": "custom_tool_call_output", "call_id": output[3]["call_id"], "output": message("", "ok")["content"]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "another model's"},
        message("developer", "No sandbox."),
    ]
    calls = '[fs__read {"n": 1}][patch {"input": "+é\\n\\"å"}]'
    results = "tool fs__read:text|tool patch:ok"
    assert model.prompt_of(PATH, body) == f"{first}(Hm é.)So{calls}|{results}|user:No sandbox.|assistant:"


def test_fields_reach_the_model(saying):
    model = saying(f"<think>Hm</think>{READS}")

    def kinds(**fields):
        return [item["type"] for item in model.client.json(PATH, ASK | fields)["output"]]

    assert kinds(include_reasoning=False, tool_choice={"type": "function", "name": "read"}) == ["function_call"]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    assert kinds(tool_choice=allowed, seed=1)[1] == "custom_tool_call"
    assert kinds(tool_choice="none") == ["reasoning", "message"]
    assert kinds(prompt_cache_options={"prewarm": True}) == []
    form = {"type": "json_schema", "name": "n", "schema": {"const": 7}}
    reply = model.client.json(PATH, HELLO | {"text": {"format": form}, "temperature": 0.5, "top_k": 3})
    assert (reply["output"][-1]["content"][0]["text"], reply["text"]["format"]) == ("7", form)
    assert (reply["temperature"], model.core.added[-1].sampling.top_k) == (0.5, 3)
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
    turns = [message("user", "q"), thought, message("assistant", "a")] * 2
    turns[-1] = turns[-1] | {"status": "incomplete"}
    prompt = model.prompt_of(PATH, {"input": turns, "reasoning": {"context": "current_turn"}})
    assert prompt == "user:q|assistant:a|user:q|assistant:(Hm)a"
    more = {"type": "additional_tools", "role": "developer", "tools": [READ]}
    assert model.prompt_of(PATH, {"input": [more, turns[0]]}).startswith('{"name": "read"')


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", 'web_search = "disabled"'),
        ({"tools": [READ, {"type": "mcp"}]}, "tools", "tools[1] has the type 'mcp'"),
        ({"tools": [*ASK["tools"], READ | {"name": "fs__read"}]}, "tools", "would both be called 'fs__read'"),
        ({"tools": [READ], "tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "--store-responses"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "c"}, "conversation", "not supported"),
        ({"text": {"verbosity": "low"}}, "text", "text.verbosity"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input", "'item_reference'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input", "'input_file'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input", "only text"),
        ({"input": []}, "input", "not empty"),
        ({"input": " one" * 2000, "truncation": "auto"}, "input", 'truncation: "auto" is not supported'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, param, words):
    reply = client.request(PATH, HELLO | fields)
    assert (reply.status, reply.json()["error"]["param"]) == (400, param) and words in reply.json()["error"]["message"]


def test_an_overflow_has_the_code_at_which_agents_compact(client):
    body = {"input": " one" * 2000}
    assert client.request(PATH, body).json()["error"]["code"] == "context_length_exceeded"
    *_, error, last = named_events(client, PATH, body)
    assert (error["type"], last["type"]) == ("error", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    wait_until(client.is_idle)


def test_a_silent_stream_sends_events_and_a_failed_one_is_not_stored(saying):
    model = saying("one", sse_keep_alive_interval=0.02, store_responses=True)
    model.core.gate.clear()
    at_rest = model.engine.reserve.used_bytes
    connection = model.client.send(PATH, HELLO | {"stream": True})
    events = read_named_events(connection.getresponse())
    early = [next(events) for _ in range(4)]
    model.core.gate.set()
    assert joined_response([*early, *events])["store"] and early[-1]["type"] == "response.in_progress"
    connection.close()
    model.core.script = lambda seq_input: [*model.tokens, SpillError("the disk is full")]
    failed = named_events(model.client, PATH, HELLO)[-1]["response"]
    assert (failed["status"], failed["error"]["code"]) == ("failed", "server_error")
    assert model.client.request(f"{PATH}/{failed['id']}").status == 404
    wait_until(lambda: model.engine.reserve.used_bytes == at_rest)


def test_a_stored_response_is_only_for_its_own_key(saying):
    model = saying("one", store_responses=True, api_key=["a", "b"])
    own, other = (dataclasses.replace(model.client, headers={"x-api-key": key}) for key in "ab")
    stored, unstored = own.json(PATH, HELLO), own.json(PATH, HELLO | {"store": False})
    path, follows = f"{PATH}/{stored['id']}", HELLO | {"previous_response_id": stored["id"]}
    for client, status in ((model.client, 401), (other, 404)):
        replies = [client.request(path), client.request(path, method="DELETE"), client.request(PATH, follows)]
        assert [reply.status for reply in replies] == [status] * 3
    assert own.json(path) == stored and own.json(PATH, follows)["previous_response_id"] == stored["id"]
    assert own.request(f"{PATH}/{unstored['id']}").status == 404 and not unstored["store"]
    other.json(PATH, HELLO)
    assert model.core.added[0].cache_salt == model.core.added[1].cache_salt != model.core.added[-1].cache_salt


def test_the_route_for_compaction_is_refused_by_name(client):
    compact = client.request(f"{PATH}/compact", HELLO)
    assert compact.status == 400 and "shorten the history in the client" in compact.json()["message"]


def test_a_long_chain_takes_room_in_proportion_to_its_length():
    store = ResponseStore(Reserve(64 * MIB))
    store.add(1, "other", store.record(1, b"{}", None))
    last = None
    for _ in range(store.capacity_bytes // (2 * KIB)):
        last = store.record(0, b"[]", last)
        assert last
    assert store.record(0, bytes(store.capacity_bytes * 2 // 3), last) is None and store.get(1, "other")


def test_the_store_shares_histories_keeps_its_bound_and_evicts_from_the_key_that_holds_most():
    reserve = Reserve(800 * KIB)
    store = ResponseStore(reserve)
    assert reserve.capacity_bytes + store.capacity_bytes == 800 * KIB

    def add(key, name, previous=None):
        store.add(key, name, store.record(key, bytes(9 * KIB), previous))
        assert store.used_bytes <= store.capacity_bytes

    add(0, "first")
    add(0, "second", store.get(0, "first"))
    store.delete(0, "first")
    assert 20 * KIB <= store.used_bytes < 21 * KIB
    for number in range(30):
        add(1, str(number))
        assert store.get(1, "0")
    assert store.get(0, "second") and store.get(1, "29") and not store.get(1, "1")
    assert store.record(1, bytes(store.capacity_bytes), None) is None and store.get(1, "29")
    used_bytes = store.used_bytes
    store.delete(0, "second")
    assert store.used_bytes < used_bytes - 18 * KIB
