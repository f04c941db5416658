"""Writes calls as a model would, for chat templates that know nothing of tools, and makes the ids of calls."""

import json
import secrets
import string
import uuid
from collections.abc import Sequence
from typing import Any

from tonnage.text.parsers.markup import write_markup
from tonnage.text.parsers.syntax import Arguments, JsonCall, Literals, Tags, ToolFormat

Calls = Sequence[tuple[str, str]]  # each a function's name, and its arguments as JSON


def write_calls(form: ToolFormat, calls: Calls) -> str:
    syntax, messages = form.usual_syntax, form.messages
    begin, end = write_markup(syntax.begin), write_markup(syntax.end)
    written = [
        write_markup(syntax.head, name, index) + _arguments(syntax.arguments, name, text) + write_markup(syntax.tail)
        for index, (name, text) in enumerate(calls)
    ]
    if messages is None:
        return begin + syntax.separator.join(written) + end
    headers = (write_markup(messages.call_headers[0], name) for name, _ in calls)
    bodies = (header + begin + call + end for header, call in zip(headers, written, strict=True))
    return write_markup(messages.next_message).join(bodies)


def write_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def describe_tools(form: ToolFormat, tools: Sequence[Any]) -> str:
    listed = "\n".join(map(_json, tools))
    example = write_calls(form, [("FUNCTION_NAME", '{"PARAMETER": "VALUE"}')])
    return f"You may call these functions:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n{example}"


def new_call_id(form: ToolFormat, numbered_name: str) -> str:
    """`numbered_name` is like `get_weather:0`."""
    if form.call_ids == "numbered":
        return f"functions.{numbered_name}"
    if form.call_ids == "short":
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return f"chatcmpl-tool-{uuid.uuid4().hex}"


def _arguments(syntax: Arguments, name: str, text: str) -> str:
    if isinstance(syntax, JsonCall):
        return f'{{"name": {json.dumps(name)}, "{syntax.key}": {text}}}'
    if isinstance(syntax, Tags):
        return "".join(_tag(syntax, key, value) for key, value in json.loads(text).items())
    if isinstance(syntax, Literals):
        pairs = (key + syntax.assign + _literal(syntax, value) for key, value in json.loads(text).items())
        return syntax.opening + syntax.comma.join(pairs) + syntax.closing
    return text


def _tag(tags: Tags, key: str, value: Any) -> str:
    text = tags.padding + (value if isinstance(value, str) else _json(value)) + tags.padding
    return write_markup((*tags.before_key, key, *tags.after_key, text, tags.closing, *tags.after))


def _literal(syntax: Literals, value: Any) -> str:
    if not syntax.raw_quote:
        return repr(value) if isinstance(value, bool | None) else _json(value)
    if isinstance(value, str):
        return syntax.raw_quote + value + syntax.raw_quote
    if isinstance(value, dict):
        return "{" + syntax.comma.join(f"{key}:{_literal(syntax, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + syntax.comma.join(_literal(syntax, item) for item in value) + "]"
    return _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
