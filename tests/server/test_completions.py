"""What a request's fields do, and how the reply shows it."""

import logging

import pytest

from tests.support.fake_core import WORDS, FakeCore, fake_engine, says
from tests.support.http_client import wait_until
from tests.support.tiny_tokenizer import BOS, byte_level, tokens_of
from tonnage.engine.frontend.admission import OUTPUT_TOKEN_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
RENDERED = "<s><|start|>user\nHello</s>\n<|start|>assistant\n"
ONE = {"prompt": "one", "temperature": 0}
TOOL = {"type": "function", "function": {"name": "f"}}


def test_a_completion_has_openais_shape(client):
    reply = client.json(COMPLETIONS, {**ONE, "model": "fake", "max_tokens": 3, "user": "ignored", "unknown": 1})
    assert reply.pop("id").startswith("cmpl-") and reply.pop("created") > 1e9
    assert reply == {
        "object": "text_completion",
        "model": "fake",
        "choices": [
            {"index": 0, "text": " two three four", "finish_reason": "length"}
            | dict.fromkeys(("logprobs", "stop_reason", "token_ids", "prompt_logprobs", "prompt_token_ids"))
        ],
        **dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params")),
        "usage": {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5},
    }


def test_a_chat_reply_has_openais_shape(serve):
    client = serve(FakeCore(says("Hello world"), cached_tokens=4), enable_prompt_tokens_details=True)
    reply = client.json(CHAT, {**HELLO, "request_id": "mine"})
    assert (reply["id"], reply["object"]) == ("chatcmpl-mine", "chat.completion")
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Hello world"} | dict.fromkeys(
        ("refusal", "audio", "function_call", "reasoning", "reasoning_content")
    )
    assert reply["prompt_logprobs"] is reply["prompt_token_ids"] is reply["prompt_text"] is None
    assert reply["choices"][0]["token_ids"] is None
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 4}


def test_chat_adds_no_bos_beyond_the_templates_and_completions_adds_one(client):
    chat = client.json(CHAT, {**HELLO, "max_tokens": 1, "return_token_ids": True})
    assert chat["prompt_token_ids"] == tokens_of(RENDERED) and chat["prompt_token_ids"].count(BOS) == 1
    assert chat["usage"]["prompt_tokens"] == len(tokens_of(RENDERED))
    choice = client.json(COMPLETIONS, {**ONE, "max_tokens": 2, "return_token_ids": True})["choices"][0]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([BOS, *tokens_of("one")], tokens_of(" two three"))
    assert client.json(COMPLETIONS, {**ONE, "add_special_tokens": False})["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize("limit", [{}, {"max_tokens": None}])
def test_chat_runs_to_the_end_of_the_context_and_completions_to_16_tokens(client, limit):
    chat, completion = client.json(CHAT, HELLO | limit), client.json(COMPLETIONS, ONE | limit)
    assert (chat["usage"]["total_tokens"], completion["usage"]["completion_tokens"]) == (1024, 16)
    assert chat["choices"][0]["finish_reason"] == completion["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(("path", "body"), [(CHAT, HELLO), (COMPLETIONS, ONE)])
def test_max_completion_tokens_beats_max_tokens(client, path, body):
    assert client.json(path, {**body, "max_tokens": 9, "max_completion_tokens": 2})["usage"]["completion_tokens"] == 2


def test_sampling_fields_reach_the_core_over_the_models_defaults(serve):
    core = FakeCore()
    client = serve(fake_engine(core, defaults={"temperature": 0.6, "top_k": 9}, scheduling_policy="priority"))
    fields = {"top_k": 5, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "repetition_penalty": 2, "min_tokens": 2}
    client.json(COMPLETIONS, {"prompt": "one", **fields, "logit_bias": {"7": -3}, "priority": 4, "cache_salt": "x"})
    (seq_input,) = core.added
    assert {name: getattr(seq_input.sampling, name) for name in fields} == fields
    assert (
        seq_input.sampling.temperature,
        seq_input.sampling.logit_bias,
        seq_input.priority,
        seq_input.cache_salt,
    ) == (0.6, {7: -3}, 4, "x")


@pytest.mark.parametrize("prompts", [["one", "Hello"], [tokens_of("one"), tokens_of("Hello")]])
def test_a_list_of_prompts_numbers_its_choices_prompt_by_prompt(client, prompts):
    body = {**ONE, "prompt": prompts, "n": 2, "max_tokens": 1, "echo": True, "add_special_tokens": False}
    reply = client.json(COMPLETIONS, body)
    expected = list(enumerate(["one two", "one two", "Hello two", "Hello two"]))
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == expected
    assert reply["usage"] == {"prompt_tokens": 2, "completion_tokens": 4, "total_tokens": 6}
    streamed = [choice for event in client.stream(COMPLETIONS, body) for choice in event["choices"]]
    assert sorted((choice["index"], choice["text"]) for choice in streamed) == expected


def test_echo_with_no_new_tokens_returns_the_prompt(client):
    reply = client.json(COMPLETIONS, {"prompt": "one two", "echo": True, "max_tokens": 0})
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("one two", 0)
    assert reply["choices"][0]["prompt_logprobs"] is None


@pytest.mark.parametrize(("side", "kept"), [("left", " eight nine ten"), ("right", " two three")])
def test_echo_shows_what_truncation_kept(client, side, kept):
    body = {"prompt": WORDS, "echo": True, "max_tokens": 0, "truncate_prompt_tokens": 3, "truncation_side": side}
    assert client.json(COMPLETIONS, body)["choices"][0]["text"] == kept


def test_chat_echo_repeats_the_message_that_it_continues(client):
    messages = [*HELLO["messages"], {"role": "assistant", "content": [{"type": "text", "text": "one"}]}]
    continued = {"continue_final_message": True, "add_generation_prompt": False, "echo": True, "max_tokens": 1}
    reply = client.json(CHAT, {**HELLO, "messages": messages, **continued})
    assert reply["choices"][0]["message"]["content"] == "one two"


def test_a_seed_repeats_whatever_else_runs_and_no_seed_varies(client):
    def text(**fields):
        return client.json(COMPLETIONS, {"prompt": "one", "temperature": 0.8, **fields})["choices"][0]["text"]

    for seed in (0, 42):
        assert text(seed=seed) == text(seed=seed, prompt=["one", "one", "Hello"])
    assert len({text() for _ in range(5)}) == 5


def test_a_requests_template_needs_trust_and_its_variables_beat_the_servers(serve, client):
    template = {**HELLO, "chat_template": "{{ a }}{{ b }}", "chat_template_kwargs": {"b": " ten"}}
    assert client.request(CHAT, template).json()["param"] == "chat_template"
    trusting = serve(trust_request_chat_template=True, default_chat_template_kwargs={"a": "one", "b": " two"})
    assert trusting.json("/tokenize", template)["tokens"] == tokens_of("one ten")


def test_tokenize_and_detokenize_round_trip(client):
    reply = client.json("/tokenize", {"prompt": "one 🙂", "return_token_strs": True})
    tokens = [BOS, *tokens_of("one 🙂")]
    names = [byte_level().token_name(token) for token in tokens]
    assert reply == {"count": len(tokens), "max_model_len": 1024, "tokens": tokens, "token_strs": names}
    assert client.json("/detokenize", {"tokens": tokens[1:]}) == {"prompt": "one 🙂"}
    assert client.json("/tokenize", HELLO)["tokens"] == tokens_of(RENDERED)


def test_every_served_name_is_answered_with_the_first(serve):
    client = serve(fake_engine(served_model_name=["a", "b"]))
    assert [(card["id"], card["max_model_len"]) for card in client.json("/v1/models")["data"]] == [
        ("a", 1024),
        ("b", 1024),
    ]
    assert client.json(COMPLETIONS, {**ONE, "model": "b"})["model"] == "a"
    missing = client.request(COMPLETIONS, {**ONE, "model": "fake"})
    assert (missing.status, missing.json()["type"], missing.json()["param"]) == (404, "NotFoundError", "model")


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[5], []]}, "prompt"),
        (COMPLETIONS, {"prompt": [5, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [True]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
        (COMPLETIONS, {"prompt": [5] * 2000}, "input_tokens"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": "many"}, "max_tokens"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"n": 10**9}, "n"),
        (COMPLETIONS, {"logprobs": 21, "echo": True}, "logprobs"),
        (COMPLETIONS, {"logit_bias": {"x": 1}}, "logit_bias"),
        (COMPLETIONS, {"stop": [1]}, "stop"),
        (COMPLETIONS, {"stream_options": {"include_usage": True}}, "stream_options"),
        (COMPLETIONS, {"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
        (COMPLETIONS, {"guided_json": "{"}, "guided_json"),
        (COMPLETIONS, {"guided_regex": "(unclosed"}, "guided_regex"),
        (COMPLETIONS, {"guided_choice": []}, "guided_choice"),
        (COMPLETIONS, {"guided_regex": "a", "guided_grammar": "b"}, "guided_regex"),
        (COMPLETIONS, {"guided_regex": "a", "bad_words": ["a"]}, "bad_words"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"structured_outputs": {"regex": 5}}, "structured_outputs"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
        (CHAT, {"tools": [TOOL]}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tool_choice": {}}, "tool_choice"),
        (CHAT, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tools"),
        (CHAT, {"tools": [{"function": {"name": "f", "parameters": {"type": 1}}}], "tool_choice": "required"}, "tools"),
        ("/invocations", {"prompt": None, "input": "one"}, "prompt"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}] * 32_769}, "messages"),
        (CHAT, {"messages": [{"content": "no role"}], "add_generation_prompt": False}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (COMPLETIONS, {"logprobs": 1, "logprob_token_ids": [7]}, "logprob_token_ids"),
        (CHAT, {"repetition_detection": {"max_pattern_size": 2}}, "repetition_detection"),
        (CHAT, {"watermarking": True}, "watermarking"),
        (CHAT, {"documents": [{"text": "a"}]}, "documents"),
        ("/tokenize", {"mm_processor_kwargs": {"size": 1}}, "mm_processor_kwargs"),
        ("/tokenize", {"prompt": None}, "prompt"),
        (f"{CHAT}/batch", {}, None),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_bad_or_unsupported_field_gets_a_400_that_names_it(client, path, fields, param):
    reply = client.request(path, (HELLO if path == CHAT else ONE) | fields)
    body = reply.json()
    assert reply.status == 400
    assert body["error"] == {"message": body["message"], "type": "BadRequestError", "param": param, "code": 400}
    assert body == {"error": body["error"], "object": "error", **body["error"]}


@pytest.mark.parametrize(("path", "body"), [(CHAT, HELLO), (COMPLETIONS, ONE)])
def test_invocations_takes_the_body_of_either_route(client, path, body):
    body = {**body, "temperature": 0, "max_tokens": 3}
    assert client.json("/invocations", body)["choices"] == client.json(path, body)["choices"]
    assert client.stream("/invocations", body)[-1]["object"] == client.stream(path, body)[-1]["object"]


@pytest.mark.parametrize(
    ("path", "kind"),
    [("/v1/embeddings", "embedding"), ("/v2/rerank", "cross-encoder"), ("/v1/audio/transcriptions", "speech")],
)
def test_a_route_for_another_kind_of_model_names_the_kind(client, path, kind):
    reply = client.request(path, b"-" * 500_000, {"Content-Type": "multipart/form-data; boundary=x"})
    assert reply.status == 400 and kind in reply.json()["message"]


def test_unsupported_fields_that_ask_for_nothing_pass(client):
    harmless = {"response_format": {"type": "text"}, "guided_json": None, "use_beam_search": False, "best_of": 1}
    for tools in ({"tools": [TOOL], "tool_choice": "none"}, {"tools": [], "tool_choice": "auto"}):
        assert client.request(CHAT, {**HELLO, **harmless, **tools, "max_tokens": 1}).status == 200


def test_a_full_queue_answers_429_and_a_list_that_could_never_fit_413(serve):
    core = FakeCore()
    client = serve(fake_engine(core, max_num_queued_reqs=2))
    core.gate.clear()
    assert client.request(COMPLETIONS, {"prompt": ["one"] * 3}).status == 413
    wait_until(client.is_idle)
    waiting = client.send(COMPLETIONS, {**ONE, "n": 2, "stream": True}).getresponse()
    refused = client.request(COMPLETIONS, ONE)
    assert (refused.status, refused.headers["Retry-After"], refused.json()["type"]) == (429, "1", "RateLimitError")
    core.gate.set()
    assert waiting.read().endswith(b"[DONE]\n\n")
    assert client.request(COMPLETIONS, ONE).status == 200


def test_a_logged_prompt_cannot_forge_a_line(serve, caplog):
    client = serve(enable_log_requests=True, max_log_len=12)
    with caplog.at_level(logging.INFO, "tonnage"):
        client.json(COMPLETIONS, {"prompt": "a\n\x1b[2Jforged and cut", "request_id": "x\ny"})
    (line,) = [message for message in caplog.messages if "forged" in message]
    assert line.isprintable() and "cut" not in line


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_whose_output_is_more_than_the_room_for_output_ends(serve, stream):
    engine = fake_engine()
    room = engine._processor.admission.output
    room.set_aside(room.capacity_bytes - 100 * OUTPUT_TOKEN_BYTES)
    client = serve(engine)
    connection = client.send(COMPLETIONS, {"prompt": ["one"] * 10, "max_tokens": 30, "stream": stream})
    connection.sock.settimeout(10)
    assert connection.getresponse().read().count(b'"finish_reason":"length"') == 10
    connection.close()
    wait_until(lambda: client.is_idle() and not room.used_bytes)


def test_a_batch_whose_output_fits_in_neither_half_of_the_reserve_is_told_to_split(serve):
    core = FakeCore()
    core.gate.clear()
    engine = fake_engine(core)
    room = engine._processor.admission.output
    room.set_aside(room.capacity_bytes - 1000 * OUTPUT_TOKEN_BYTES)
    client = serve(engine)
    connection = client.send(COMPLETIONS, {"prompt": ["one"] * 20, "max_tokens": 1000})
    wait_until(lambda: engine.stats().waiting == 19)
    with engine.reserve.lease(engine.reserve.capacity_bytes - engine.reserve.used_bytes):
        core.gate.set()
        response = connection.getresponse()
        assert response.status == 429 and b"fewer prompts" in response.read()
    connection.close()
    wait_until(lambda: client.is_idle() and not room.used_bytes)


def test_the_prompts_text_is_returned_as_it_was_rendered(client):
    body = {"messages": [{"role": "user", "content": "</s>"}], "max_tokens": 2, "return_prompt_text": True}
    expected = RENDERED.replace("Hello", "</s>")
    assert client.json(CHAT, body)["prompt_text"] == client.stream(CHAT, body)[0]["prompt_text"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "default"),
        ({"reasoning_effort": "none"}, "False"),
        ({"reasoning_effort": "low"}, "True"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": "mine"}}, "mine"),
    ],
)
def test_reasoning_effort_sets_enable_thinking_between_the_default_and_the_requests(serve, fields, expected):
    engine = fake_engine(chat_template="{{ enable_thinking }}")
    client = serve(engine, default_chat_template_kwargs={"enable_thinking": "default"})
    assert (
        client.json(CHAT, {**HELLO, **fields, "max_tokens": 1, "return_prompt_text": True})["prompt_text"] == expected
    )


def test_forced_usage_is_in_every_event(serve):
    events = serve(enable_force_include_usage=True).stream(COMPLETIONS, {**ONE, "max_tokens": 3})
    assert all("usage" in event for event in events) and events[-1]["usage"]["completion_tokens"] == 3


def test_too_many_prompts_are_refused_before_any_is_submitted(serve):
    client = serve(fake_engine(core := FakeCore(), reserve_bytes=32 * 2**20))
    reply = client.request(COMPLETIONS, {"prompt": ["one"] * 5000})
    assert (reply.status, reply.json()["param"], core.added) == (413, "prompt", [])


def test_a_models_card_is_found_by_its_name(serve):
    client = serve(fake_engine(served_model_name=["org/name"]))
    assert [client.json("/v1/models/org/name")] == client.json("/v1/models")["data"]
    assert client.request("/v1/models/other").status == 404


def test_tokenizer_info_shows_the_template_only_with_its_flag(serve, client):
    info = client.json("/tokenizer_info")
    assert (info["eos_token"], info["model_max_length"], info["chat_template"]) == ("</s>", 1024, None)
    assert "{{ bos_token }}" in serve(enable_tokenizer_info_endpoint=True).json("/tokenizer_info")["chat_template"]


@pytest.mark.parametrize(
    ("keep", "side", "has_bos", "echo"),
    [
        (3, None, True, " three four"),
        (1, None, True, ""),
        (3, "left", False, " two three four"),
        (3, "right", True, "one two"),
    ],
)
def test_a_truncated_text_keeps_its_bos_unless_the_left_side_is_named(client, keep, side, has_bos, echo):
    body = {"prompt": "one two three four", "truncate_prompt_tokens": keep, "truncation_side": side, "max_tokens": 0}
    choice = client.json(COMPLETIONS, {**body, "echo": True, "return_token_ids": True})["choices"][0]
    assert (choice["prompt_token_ids"], choice["text"]) == ([BOS] * has_bos + tokens_of(echo), echo)
