"""The translators, on bodies that are malformed anywhere, and on those that cost the most memory."""

import contextlib
import copy
import json
import tracemalloc

import pytest

from tonnage.core.errors import InputError
from tonnage.server.agents.messages_request import MessagesRequest
from tonnage.server.agents.responses_request import ResponsesRequest
from tonnage.server.serving.body import parse_body, parsing_bytes
from tonnage.server.serving.tool_choice import choose_tools
from tonnage.text.chat.messages import normalize_messages

TEXT = {"type": "text", "text": "a"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A"}, "transformations": {}}
DOCUMENT = {"type": "document", "title": "t", "source": {"type": "content", "content": [TEXT]}, "citations": {}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE, DOCUMENT], "is_error": True, "status": None}
CHANGES = [
    {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": "f"}} for kind in ("addition", "removal")
]
MESSAGES = {
    "max_tokens": 1,
    "system": [TEXT],
    "tools": [{"name": name, "input_schema": {}, "input_examples": [{}], "allowed_callers": None} for name in "fg"],
    "tool_choice": {"type": "tool", "name": "g"},
    "context_management": {"edits": [{"type": "clear_thinking_1", "keep": {"value": 1}}]},
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "tonnage.1.YQ=="}, USE]},
        {"role": "user", "content": [RESULT, {"type": "search_result", "source": "s", "content": [TEXT]}]},
        {"role": "system", "content": CHANGES, "output_config": {"effort": "low"}, "clear_at": "never"},
    ],
}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
FUNCTION = {"type": "function", "name": "f", "parameters": {}, "output_schema": {"type": "string"}, "strict": True}
CALL = {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"}
RESPONSES = {
    "tools": [{"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]}, CUSTOM],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
    "text": {"format": {"type": "json_schema", "schema": {}}},
    "input": [
        {"type": "reasoning", "content": [], "summary": [TEXT]},
        CALL,
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "i"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "u"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "r"}], "status": "incomplete"},
    ],
}


def translate(raw, shape):
    body = parse_body(raw, shape)
    return body, (body.to_chat([])[0] if shape is ResponsesRequest else body.to_chat())


def places(value, path=()):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(each, (*path, key))


@pytest.mark.parametrize(("shape", "good"), [(MessagesRequest, MESSAGES), (ResponsesRequest, RESPONSES)])
def test_any_value_in_any_place_is_translated_or_refused(shape, good):
    translate(json.dumps(good).encode(), shape)
    for *parents, key in places(good):
        for value in (None, True, 1, "", "tonnage.1.é", [], [[]], [{}], {}, {"type": []}):
            holder = body = copy.deepcopy(good)
            for parent in parents:
                holder = holder[parent]
            holder[key] = value
            with contextlib.suppress(InputError):
                _, chat = translate(json.dumps(body).encode(), shape)
                choose_tools(chat, True), chat.structure(), normalize_messages(chat.messages, True)


LONG = TEXT | {"text": "😀" + "a" * 100_000}
TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 500
TOOLS = [{"type": "custom", "name": str(number)} for number in range(1000)]


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        (MessagesRequest, {"messages": TURNS}),
        (MessagesRequest, {"messages": [{"role": "user", "content": [LONG, LONG]}]}),
        (MessagesRequest, {"messages": [{"role": "assistant", "content": [USE] * 1000}]}),
        (
            MessagesRequest,
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": ""}] * 999}]},
        ),
        (ResponsesRequest, {"input": TURNS}),
        (ResponsesRequest, {"input": [CALL, {"type": "function_call_output", "output": "a"}] * 500}),
        (ResponsesRequest, {"input": "a", "tools": [{"type": "namespace", "name": "😀" * 126, "tools": TOOLS}]}),
    ],
)
def test_a_bodys_lease_covers_its_translation(shape, fields):
    raw = json.dumps(fields | {"max_tokens": 1}, ensure_ascii=False, separators=(",", ":")).encode()
    translate(raw, shape)  # which builds the validators
    tracemalloc.start()
    try:
        translate(raw, shape)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes <= parsing_bytes(raw, shape) + 16_384
