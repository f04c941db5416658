"""Tool calls, reasoning and structured output through the routes, on a model that says what it is told to."""

import itertools
import json

import jsonschema
import openai
import pytest

from tests.support.fake_core import FakeCore, fake_engine
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, EOS, byte_level, with_special
from tonnage import InputError
from tonnage.config.server_args import ServerArgs
from tonnage.text.parsers.tool_formats import TOOL_FORMATS

CHAT = "/v1/chat/completions"
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
    "$defs": {"name": {"type": "string", "maxLength": 4}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "seed": 1}
ASK = {**HELLO, "tools": [WEATHER, CLOCK]}
OSLO = '{"city": "Oslo", "unit": "C"}'
TWO_CALLS = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "llama3_json": f'<|python_tag|>{{"name": "weather", "parameters": {OSLO}}}; '
    '{"name": "clock", "parameters": {}}',
    "mistral": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]clock[ARGS]{{}}",
    "functionary_v2": f"weather\n<|content|>{OSLO}\n<|from|>assistant\n<|recipient|>clock\n<|content|>{{}}<|stop|>",
}
SPECIAL = with_special("<think>", "</think>", "<|stop|>", *(m for f in TWO_CALLS for m in TOOL_FORMATS[f].markers))


@pytest.fixture
def saying(serve):
    def start(text, parser=None, tokenizer=SPECIAL, **engine_flags):
        core = FakeCore(lambda seq_input: itertools.cycle([*tokenizer.encode(text, add_special_tokens=False), EOS]))
        engine = fake_engine(core, vocabulary=tokenizer, **engine_flags)
        return serve(engine, tool_call_parser=parser, enable_auto_tool_choice=bool(parser))

    return start


def whole(client, body):
    choice = client.json(CHAT, body)["choices"][0]
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    return message["reasoning"] or "", message["content"] or "", calls, choice["finish_reason"]


def streamed(client, body):
    choices = [event["choices"][0] for event in client.stream(CHAT, body)]
    deltas, calls = [choice["delta"] for choice in choices], {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        assert ("id" in call) == ("name" in call["function"]) == (call["index"] not in calls)
        name, arguments = calls.get(call["index"], (call["function"].get("name"), ""))
        calls[call["index"]] = (name, arguments + call["function"]["arguments"])
    reasoning, content = ("".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning_content", "content"))
    return reasoning, content, list(calls.values()), choices[-1]["finish_reason"]


@pytest.mark.slow
@pytest.mark.parametrize("parser", TWO_CALLS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_two_calls_after_reasoning_arrive_whole_and_streamed(saying, parser, choice):
    """Under a grammar too: it must allow what the model would write by itself."""
    client = saying(f"<think>\nHm.\n</think>\n\n{TWO_CALLS[parser]}", parser, reasoning_parser="qwen3")
    body = {**ASK, "tool_choice": choice}
    expected = ("Hm.", "", [("weather", OSLO), ("clock", "{}")], "tool_calls")
    assert whole(client, body) == streamed(client, body) == expected
    assert whole(client, {**body, "parallel_tool_calls": False, "include_reasoning": False}) == (
        "",
        "",
        [("weather", OSLO)],
        "tool_calls",
    )


def test_a_reply_cut_anywhere_streams_as_it_reads_whole_and_is_never_reported_as_calls(saying):
    text = 'é</think>So [TOOL_CALLS]clock{"a":{"b":1}}'
    client = saying(text, "mistral", reasoning_parser="deepseek_r1")
    for max_tokens in range(1, len(SPECIAL.encode(text))):
        body = {**ASK, "max_tokens": max_tokens, "stop": ["}}x"]}
        assert whole(client, body) == (reply := streamed(client, body)) and reply[3] == "length"
    assert reply[:3] == ("é", "So", [("clock", '{"a":{"b":1}}')])
    assert whole(client, {**ASK, "stop": "1"}) == ("é", "So", [("clock", '{"a":{"b":')], "stop")


@pytest.mark.slow
@pytest.mark.parametrize("parser", [None, *TWO_CALLS, "qwen3_coder"])
def test_a_model_that_would_not_call_is_made_to(saying, parser):
    client = saying("I would rather not.", parser, byte_level())
    _, content, [(name, arguments)], reason = streamed(client, {**ASK, "tool_choice": WEATHER})
    assert (content, name, reason) == ("", "weather", "tool_calls")
    jsonschema.validate(json.loads(arguments), CITY)


@pytest.mark.parametrize(("more", "keys"), [({}, ["city"]), ({"additionalProperties": True}, ["city", "size"])])
def test_an_enforced_call_invents_no_parameter_unless_its_schema_provides_for_others(saying, more, keys):
    client = saying('[TOOL_CALLS]weather[ARGS]{"city": "Oslo", "size": 1}', "mistral")
    parameters = {"properties": {"city": {"type": "string"}}, **more}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    _, _, [(_, arguments)], _ = whole(client, {**ASK, "tools": tools, "tool_choice": WEATHER})
    assert list(json.loads(arguments)) == keys


def test_an_enforced_call_that_max_tokens_cuts_off_says_length(saying):
    client = saying(TWO_CALLS["mistral"], "mistral")
    limit = len(SPECIAL.encode('[TOOL_CALLS]weather[ARGS]{"city": "Os', add_special_tokens=False))
    body = {**ASK, "tool_choice": "required", "max_tokens": limit}
    assert whole(client, body) == streamed(client, body) == ("", "", [("weather", '{"city": "Os')], "length")


def test_with_no_tool_on_offer_a_call_is_content_and_other_special_tokens_stay_hidden(saying):
    client = saying(f"<|start|>{TWO_CALLS['hermes']}", "hermes", byte_level())
    for body in (HELLO, {**ASK, "tool_choice": "none"}):
        assert whole(client, body) == ("", TWO_CALLS["hermes"], [], "stop")
    assert whole(client, ASK)[1] == ""


def test_functionarys_heading_never_reaches_the_content(saying):
    client = saying(" all\n<|content|> Hello<|stop|> world", "functionary_v2")
    assert whole(client, HELLO) == streamed(client, ASK) == ("", "Hello", [], "stop")
    assert whole(client, {**HELLO, "guided_choice": ["Hello", "Bye"]})[1] == "Hello"


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", [SPECIAL, byte_level()], ids=["special markers", "markers as text"])
@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
def test_a_grammar_begins_after_the_reasoning_or_at_once_if_the_template_turns_that_off(saying, tokenizer, parser):
    template = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    client = saying(
        "<think>Any <b>words</think>\n\nmaybe", None, tokenizer, reasoning_parser=parser, chat_template=template
    )
    body = {**HELLO, "guided_choice": ["yes", "no"]}
    for reasoning, variables in (("Any <b>words", {}), ("", {"enable_thinking": False})):
        reply = streamed(client, {**body, "chat_template_kwargs": variables})
        assert reply in [(reasoning, answer, [], "stop") for answer in ("yes", "no")]


def test_a_continued_message_is_in_its_reasoning_only_if_it_left_that_open(saying):
    client = saying("one</think>two", reasoning_parser="deepseek_r1")
    for begun, expected in (("<think>So", ("one", "two")), ("<think></think>So", ("", "onetwo"))):
        messages = [*HELLO["messages"], {"role": "assistant", "content": begun}]
        body = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        assert whole(client, body)[:2] == expected


def test_with_a_response_format_the_model_may_still_call_a_tool(saying):
    body = {**ASK, "response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}}
    assert whole(saying(TWO_CALLS["hermes"], "hermes"), body)[2] == [("weather", OSLO), ("clock", "{}")]
    assert whole(saying(OSLO, "hermes"), body) == ("", OSLO, [], "stop")


def test_every_way_of_asking_constrains_every_choice(client):
    def texts(**fields):
        choices = client.json("/v1/completions", {"prompt": ["a", "b"], "n": 2, "max_tokens": 99, **fields})["choices"]
        assert [choice["finish_reason"] for choice in choices] == ["stop"] * 4
        return [choice["text"] for choice in choices]

    for fields in (
        {"guided_json": json.dumps(CITY)},
        {"structured_outputs": {"json": CITY, "disable_fallback": True}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    ):
        for text in texts(**fields):
            jsonschema.validate(json.loads(text), CITY)
    assert set(texts(guided_grammar='root ::= "a" [0-1]')) <= {"a0", "a1"}
    assert set(texts(guided_regex="x/?")) <= {"x", "x/"}
    assert whole(client, {**HELLO, "response_format": {"type": "json_object"}, "max_tokens": 1})[1] == "{"


def test_openais_client_gathers_the_calls_and_can_send_them_back(saying):
    api = openai.OpenAI(base_url=f"http://127.0.0.1:{saying(TWO_CALLS['mistral'], 'mistral').port}/v1", api_key="-")
    with api, api.chat.completions.stream(model="fake", **ASK) as stream:
        message = stream.get_final_completion().choices[0].message
        first, second = message.tool_calls
        assert (first.function.arguments, second.function.name) == (OSLO, "clock")
        assert first.id != second.id and len(first.id) == 9
        history = [*ASK["messages"], message, {"role": "tool", "tool_call_id": first.id, "content": "4"}]
        assert api.chat.completions.create(model="fake", messages=history, max_tokens=1).choices


@pytest.mark.parametrize("flags", [{"enable_auto_tool_choice": True}, {"tool_call_parser": "jamba"}])
def test_a_missing_or_unknown_parser_lists_the_known_ones(flags):
    with pytest.raises(InputError, match="hermes, llama3_json"):
        ServerArgs(**flags)


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_are_enforced_if_required_and_else_are_the_only_ones_shown(saying):
    client = saying(TWO_CALLS["hermes"], "hermes")
    calls = whole(client, {**ASK, "tool_choice": allowed("required", "clock"), "max_tokens": 200})[2]
    assert {name for name, _ in calls} == {"clock"}
    body = {**ASK, "tool_choice": allowed("auto", "clock"), "return_prompt_text": True}
    prompt = client.json(CHAT, body)["prompt_text"]
    assert "clock" in prompt and "weather" not in prompt
    for choice in (allowed("auto", "other"), allowed("always", "clock"), allowed("auto"), {"type": "allowed_tools"}):
        assert client.request(CHAT, {**ASK, "tool_choice": choice}).json()["param"] == "tool_choice"


def test_a_tool_may_be_only_a_name(client):
    body = {**HELLO, "tools": [{"name": "clock"}], "tool_choice": {"type": "function", "name": "clock"}}
    assert whole(client, body) == ("", "", [("clock", "{}")], "tool_calls")


def test_a_forced_call_that_is_cut_before_its_arguments_shows_no_markup(saying):
    client, body = saying(TWO_CALLS["hermes"], "hermes"), {**ASK, "tool_choice": "required", "max_tokens": 5}
    assert whole(client, body) == streamed(client, body) == ("", "", [], "length")


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_object", "schema": CITY},
        {"type": "json_schema", "schema": CITY},
        {"type": "json_object", "json_schema": {"name": "city", "schema": CITY}},
    ],
)
def test_a_schema_is_used_where_other_servers_take_it(client, form):
    jsonschema.validate(json.loads(whole(client, {**HELLO, "response_format": form})[1]), CITY)


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_schema", "json_schema": CITY},
        {"type": "json_schema", "json_schema": {"name": "city", "json_schema": CITY}},
        {"type": "json_schema", "json_schema": {"schema": "{}"}},
        {"type": "json_schema", "schema": {}, "json_schema": {"schema": CITY}},
        {"type": "json_object", "properties": CITY["properties"]},
        {"type": "text", "json_schema": {"schema": CITY}},
    ],
)
def test_a_schema_anywhere_else_is_refused_and_not_dropped(client, form):
    assert client.request(CHAT, {**HELLO, "response_format": form}).json()["param"] == "response_format"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parser", "text", "tokens"),
    [("qwen3", "<think>one two</think> three", 2), ("qwen3", "one two", 0), ("deepseek_r1", "one</think> two", 1)],
)
def test_usage_counts_the_reasoning_of_every_choice_even_if_it_is_hidden(saying, parser, text, tokens):
    client, body = saying(text, reasoning_parser=parser), {**HELLO, "n": 2, "include_reasoning": False}
    last = client.stream(CHAT, {**body, "stream_options": {"include_usage": True}})[-1]
    assert client.json(CHAT, body)["usage"] == last["usage"]
    assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2 * tokens}


def test_a_flag_keeps_tools_that_cannot_be_called_out_of_the_prompt(serve):
    def prompt_tokens(client, body):
        return client.json(CHAT, {**body, "max_tokens": 1})["usage"]["prompt_tokens"]

    usual, excluding = serve(), serve(exclude_tools_when_tool_choice_none=True)
    body = {**HELLO, "tools": [CLOCK], "tool_choice": "none"}
    assert prompt_tokens(usual, body) > prompt_tokens(excluding, body) == prompt_tokens(usual, HELLO)
