"""/v1/messages and /v1/messages/count_tokens, on a model that says what it is told to."""

import dataclasses

import pytest

from tests.support.agent_streams import joined_message, named_events, read_named_events, without_ids
from tests.support.fake_core import fake_model
from tests.support.http_client import wait_until
from tonnage.core.errors import SpillError
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.agents.history import History
from tonnage.server.agents.messages_request import MessagesRequest

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 200}
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"enum": ["Ås"]}}}}
ASK = HELLO | {"tools": [WEATHER]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Ås"}}\n</tool_call>'
REPLY = f"<think>\nHm é.\n</think>\n\nSo {CALL}\n{CALL} ten"
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.slow
def test_a_reply_cut_anywhere_streams_as_it_reads_whole(saying):
    model = saying(REPLY)
    model.core.cached_tokens = 3
    for max_tokens in range(len(model.tokens) + 2):
        body = ASK | {"max_tokens": max_tokens}
        whole = model.client.json(PATH, body)
        assert without_ids(joined_message(named_events(model.client, PATH, body))) == without_ids(whole)
        assert whole["stop_reason"] == ("max_tokens" if max_tokens <= len(model.tokens) else "tool_use")
    assert [block["type"] for block in whole["content"]] == ["thinking", "text", "tool_use", "tool_use", "text"]
    assert (whole["content"][0]["thinking"], whole["content"][2]["input"]) == ("Hm é.", {"city": "Ås"})
    usage = whole["usage"]
    assert (usage["cache_read_input_tokens"], usage["output_tokens"]) == (3, len(model.tokens) + 1)
    assert usage["input_tokens"] + 3 == model.client.json(COUNT, ASK)["input_tokens"]


@pytest.mark.slow
def test_the_sdk_runs_a_tool_loop_and_omitted_thinking_comes_back_in_the_signature(saying):
    import anthropic

    model = saying(f"<think>Hm é.</think>{CALL}", api_key=["k"])
    sdk = anthropic.Anthropic(base_url=model.url, api_key="k", max_retries=0)
    ask = ASK | {"model": "fake", "thinking": {"type": "adaptive", "display": "omitted"}}
    with sdk.beta.messages.stream(**ask, betas=["context-management-2025-06-27"]) as stream:
        reply = stream.get_final_message()
    whole = anthropic.types.Message.model_validate(sdk.messages.create(**ask).to_dict())
    assert (reply.content[0].thinking, reply.content[0].signature) == ("", whole.content[0].signature)
    result = {"type": "tool_result", "tool_use_id": reply.content[1].id, "content": "rain"}
    ask["messages"] = [*HELLO["messages"], {"role": "assistant", "content": reply.content}, user(result)]
    sdk.messages.create(**ask)
    prompt = model.engine.tokenizer.decode(list(model.core.added[-1].prompt))
    assert prompt.endswith('assistant:(Hm é.)[weather {"city": "Ås"}]|tool weather:rain|assistant:')

    @anthropic.beta_tool
    def weather(city: str) -> str:
        return f"snow in {city}"

    sdk.beta.messages.tool_runner(**HELLO, model="fake", tools=[weather], max_iterations=2).until_done()
    assert "tool weather:snow in Ås" in model.engine.tokenizer.decode(list(model.core.added[-1].prompt))


def test_claude_codes_next_turn_extends_the_prompt_of_its_last(saying):
    model = saying("one")

    def prompt(hash_, messages):
        body = {
            "system": [text(f"x-anthropic-billing-header: cch={hash_};"), text("Be brief.") | {"cache_control": {}}],
            "messages": messages,
            "max_tokens": 32_000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "u"},
        }
        return model.prompt_of(f"{PATH}?beta=true", body)

    messages = [user(text("Hi"), text("you")), {"role": "system", "content": "It is May."}]
    first = prompt("a1", messages)
    assert first == "effort xhigh|thinking True|system:Be brief.|user:Hi\nyou\n\nIt is May.|assistant:"
    thought = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    call = {"type": "tool_use", "id": "1", "name": "ls", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("no")], "is_error": True}
    messages += [{"role": "assistant", "content": [thought, call]}, user(result, text("Go on"))]
    messages += [{"role": "system", "content": [text("It is June.")]}]
    assert prompt("b2", messages) == f"{first}(Hm)[ls {{}}]|tool ls:Error:\nno|user:Go on\n\nIt is June.|assistant:"


def test_fields_reach_the_prompt(saying):
    model = saying("one")
    thinks = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, text("a")]}
    ask = user(text("q"))
    note = {"role": "system", "content": "Now", "clear_at": "next_user_message"}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER | {"name": "w"}}}
    changes = {"role": "system", "content": [addition, {"type": "tool_removal", "tool": {"name": "weather"}}]}
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}]}
    for fields, expected in [
        ({"messages": [ask, {"role": "assistant", "content": "It is"}]}, "user:q|assistant:It is"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "effort none|thinking False|user"),
        ({"messages": [ask, note, thinks, ask, note]}, "user:q|assistant:(Hm)a|user:q\n\nNow|"),
        ({"messages": [ask, changes], "tools": [WEATHER]}, '{"name": "w", "parameters"'),
        ({"messages": [ask, thinks, user(text(""))]}, "user:q|assistant:(Hm)a|user:|assistant:"),
        ({"messages": [user(document), ask]}, "user:T\nD\n\nq|"),
        (
            {"messages": [ask, thinks, ask, thinks, ask], "context_management": edits},
            "user:q|assistant:a|user:q|assistant:(Hm)a|",
        ),
    ]:
        assert model.prompt_of(PATH, HELLO | fields).startswith(expected)


def test_a_thinking_budget_reaches_the_engine_and_a_model_that_does_not_reason_needs_none(saying, client):
    model, body = saying("<think>Hm</think>one"), HELLO | {"thinking": {"type": "enabled", "budget_tokens": 31_999}}
    model.client.json(PATH, body)
    assert model.core.added[-1].sampling.thinking_budget.tokens == 31_999
    assert client.json(PATH, body)["content"][0]["type"] == "text"


def test_the_images_of_tools_results_follow_the_results():
    calls = [{"type": "tool_use", "id": name, "name": "see", "input": {}} for name in "12"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": [PICTURE, text(name)]} for name in "12"]
    messages = [user(text("q")), {"role": "assistant", "content": calls}, user(*results, text("So?"))]
    chat = MessagesRequest.model_validate(HELLO | {"messages": messages}).to_chat()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert [(each["role"], each["content"]) for each in chat.messages[2:]] == [
        ("tool", "1"),
        ("tool", "2"),
        ("user", [image, image, text("So?")]),
    ]


def test_a_history_is_translated_in_linear_time_and_memory(monkeypatch):
    kept = []
    monkeypatch.setattr(History, "forget_reasoning", lambda _, turns: kept.append(turns))
    edits = [{"type": "clear_thinking_20251015", "keep": keep} for keep in ({"value": 3}, {"value": 2}, "all")]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f" * 10_000}]}
    messages = [call, user(*[{"type": "tool_result", "tool_use_id": "1"}] * 100)]
    chat = MessagesRequest.model_validate(HELLO | {"messages": messages, "context_management": {"edits": edits}})
    assert len(str(chat.to_chat().messages)) < 100_000 and kept == [3]


def test_a_request_that_only_caches_has_no_output(saying):
    reply = saying("").client.json(PATH, HELLO | {"max_tokens": 0})
    assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)


def test_the_operators_cap_is_not_the_end_of_the_context(serve):
    model = fake_model()
    capped = dataclasses.replace(model, generation=dataclasses.replace(model.generation, max_tokens_cap=2))
    assert serve(AsyncLLMEngine(capped)).json(PATH, HELLO | {"max_tokens": 32_000})["stop_reason"] == "max_tokens"


def test_each_ending_has_its_reason(saying):
    model = saying("one two three", {"max_model_len": 256})

    def ending(**fields):
        reply = model.client.json(PATH, HELLO | fields)
        return reply["stop_reason"], reply["stop_sequence"], without_ids(reply["content"])

    assert ending() == ("end_turn", None, [text("one two three")])
    assert ending(stop_sequences=["tw"]) == ("stop_sequence", "tw", [text("one ")])
    assert ending(max_tokens=32_000, ignore_eos=True)[0] == "model_context_window_exceeded"
    model.text = "7"
    assert ending(output_config={"format": {"type": "json_schema", "schema": {"const": 7}}}, ignore_eos=True)[2] == [
        text("7")
    ]
    model.text = f"{CALL}\n{CALL}"
    call = {"type": "tool_use", "name": "weather", "input": {"city": "Ås"}}
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        assert ending(tools=[WEATHER], tool_choice=choice, max_tokens=150) == ("tool_use", None, [call])
    model.text = CALL.replace('"Ås"', "Oslo")
    assert ending(tools=[WEATHER])[2] == [call | {"input": {"INVALID_JSON": '{"city": Oslo}'}}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0] has the type 'web_search_"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"n": 2}, "n is not supported"),
        ({"output_config": {"task_budget": {}}}, "output_config.task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
        ({"messages": [user({"type": "document", "source": {"type": "base64"}})]}, "not as a PDF"),
        ({"messages": [user({"type": "tool_result"})]}, "messages[0].content[0].tool_use_id must be a string"),
        ({"messages": [user(PICTURE)]}, "this model reads only text"),
        ({"messages": [user(text(" one" * 2000))]}, "prompt is too long: 4010 tokens > 1023 maximum"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, words):
    reply = client.request(PATH, HELLO | fields)
    assert (reply.status, reply.json()["type"], reply.json()["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert words in reply.json()["error"]["message"]


def test_every_refusal_has_anthropics_shape(serve):
    client = serve(api_key=["k"], root_path="/llm")
    for path in (PATH, COUNT, f"/llm{PATH}"):
        for headers, method, expected in [
            ({"x-api-key": "wrong"}, "POST", (401, "authentication_error")),
            ({"x-api-key": "k", "Authorization": "Bearer wrong"}, "POST", (400, "invalid_request_error")),
            ({"x-api-key": "wrong", "Authorization": "Bearer k"}, "PUT", (405, "invalid_request_error")),
            ({"x-api-key": "k", "Content-Length": "999999999"}, "POST", (413, "request_too_large")),
        ]:
            reply = client.request(path, {}, headers, method)
            assert (reply.status, reply.json()["error"]["type"], reply.json()["type"]) == (*expected, "error")


def test_a_silent_stream_pings_a_failed_one_says_so_and_a_left_one_frees_its_memory(saying):
    model = saying("one", sse_keep_alive_interval=0.02)
    model.core.gate.clear()
    at_rest = model.engine.reserve.used_bytes
    connection = model.client.send(PATH, HELLO | {"stream": True})
    events = read_named_events(connection.getresponse())
    assert [next(events)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
    connection.close()
    events.close()
    wait_until(lambda: model.core.aborted and model.engine.reserve.used_bytes == at_rest)
    model.core.gate.set()
    model.core.script = lambda seq_input: [*model.tokens, SpillError("the disk is full")]
    error = {"type": "error", "error": {"type": "api_error", "message": "the disk is full"}}
    assert named_events(model.client, PATH, HELLO)[-1] == model.client.request(PATH, HELLO).json() == error
