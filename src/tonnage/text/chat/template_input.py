"""Normalized messages and tools, rewritten into the form that one chat template reads, so that none of them is lost."""

import itertools
import json
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal

from tonnage.text.chat.jinja_template import THINKING_PART, ContentFormat, JinjaTemplate
from tonnage.text.chat.messages import (
    INSTRUCTION_ROLES,
    REASONING_KEYS,
    ImageMarking,
    Message,
    Part,
    last_message_text,
    message_text,
)
from tonnage.text.parsers.syntax import ToolFormat
from tonnage.text.parsers.writer import describe_tools, new_call_id, write_calls, write_result

FormatChoice = Literal["auto", "string", "openai"]  # of --chat-template-content-format

_NO_PARAMETERS = {"type": "object", "properties": {}}
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_NEAREST_STRENGTHS = {"none": "low", "minimal": "low", "max": "xhigh"}  # to the efforts that Muse-Glimmer lacks


def adapt_roles(template: JinjaTemplate, messages: list[Message]) -> list[Message]:
    """`developer` is `system` to a template that does not name it. System messages are then merged, as in vLLM.

    So are those that the template would drop. If it knows of none, and would drop all, they go into the first message.
    """
    instructions = [message for message in messages if message["role"] in INSTRUCTION_ROLES]
    if not instructions:
        return messages
    renames = any(message["role"] == "developer" for message in instructions) and not template.names("developer")
    if not renames and not template.drops_instructions(_outline(messages)):
        return messages
    others = [message for message in messages if message["role"] not in INSTRUCTION_ROLES]
    text = "\n\n".join(filter(None, map(message_text, instructions)))
    images = [part for message in instructions for part in _parts(message) if part["type"] == "image"]
    if others and not images and not template.names("system") and template.drops_instructions(("system", "user")):
        return [_with_text(others[0], before=text), *others[1:]]
    if len(instructions) == 1:
        return [instructions[0] | {"role": "system"}, *others]
    return [{"role": "system", "content": [*images, _text_part(text)] if images else text}, *others]


def keep_instructions_in_place(template: JinjaTemplate, messages: list[Message]) -> list[Message]:
    """Later system messages that the template would move, drop or refuse become part of the user's turn."""
    if all(message["role"] != "system" for message in messages[1:]) or template.keeps_later_instructions:
        return messages
    result = messages[:1] if messages[0]["role"] == "system" else []
    for is_asking, group in itertools.groupby(messages[len(result) :], lambda each: each["role"] in ("system", "user")):
        run = list(group)
        result += [_joined(run) | {"role": "user"}] if is_asking else run
    return result


def join_to_results(template: JinjaTemplate, messages: list[Message]) -> list[Message]:
    """What follows a tool's result in the user's turn joins that result, for a template that wants the model next."""
    joined: list[Message] = []
    for message in messages:
        if (
            message["role"] == "user"
            and joined
            and joined[-1]["role"] == "tool"
            and not template.takes_user_after_result
        ):
            joined[-1] = _joined([joined[-1], message])
        else:
            joined.append(message)
    return joined


def nearest_effort(template: JinjaTemplate, effort: object) -> object:
    """Some templates refuse all but a few levels: Qwen3.8's has no "high". Of two that are as near, the higher wins."""
    if effort not in ("none", *_EFFORTS) or template.takes_effort(str(effort)):
        return effort
    rank = _EFFORTS.index(effort) if effort in _EFFORTS else 0
    taken = filter(template.takes_effort, reversed(_EFFORTS))
    return min(taken, key=lambda each: abs(_EFFORTS.index(each) - rank), default=effort)


def adapt_variables(template: JinjaTemplate, variables: dict[str, Any]) -> dict[str, Any]:
    """The settings of reasoning, under the names that this template has for them too, unless those are given."""
    others: dict[str, Any] = {}
    if "enable_thinking" in variables and template.has_thinking_switch:
        others["thinking"] = variables["enable_thinking"]
    effort = variables.get("reasoning_effort")
    if effort in ("none", *_EFFORTS) and "reasoning_strength" in template.variables:
        others["reasoning_strength"] = _NEAREST_STRENGTHS.get(str(effort), effort)
    return others | variables


def with_marked_thinking(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A valid message as the client gave it, with its reasoning as the text that Mistral's templates write for it.

    They read only parts of the type `thinking`, and normalizing would make plain text of those.
    """
    if message["role"] not in (*INSTRUCTION_ROLES, "assistant"):
        return message
    content = message.get("content") or []
    parts: list[Any] = [content] if isinstance(content, str) else list(content)
    thoughts = [at for at, part in enumerate(parts) if isinstance(part, Mapping) and part.get("type") == "thinking"]
    for at in thoughts:
        parts[at] = THINKING_PART.format(last_message_text([{"content": [parts[at]]}]))
    reasoning = [message[key] for key in REASONING_KEYS if message.get(key) and isinstance(message[key], str)]
    if reasoning and not thoughts:
        parts.insert(0, THINKING_PART.format(reasoning[0]))
    return {**message, "content": parts} if thoughts or reasoning else message


def adapt_tools(template: JinjaTemplate, tools: list[Any]) -> list[Any]:
    if template.needs_text_defaults:
        tools = [*map(_with_text_defaults, tools)]
    if not template.needs_whole_tools:
        return tools
    return [_whole_tool(tool) if isinstance(tool, dict) and "function" in tool else tool for tool in tools]


def write_in_tools(
    template: JinjaTemplate, messages: list[Message], tools: list[Any], call_format: ToolFormat
) -> list[Message]:
    """For a template that does not read `tools`: they go into the system message, or else the first one."""
    text = describe_tools(call_format, tools)
    if template.shows_system and messages[0]["role"] in INSTRUCTION_ROLES:
        return [_with_text(messages[0], after=text), *messages[1:]]
    if template.shows_system:
        return [{"role": "system", "content": text}, *messages]
    first = next((at for at, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES), 0)
    return [*messages[:first], _with_text(messages[first], before=text), *messages[first + 1 :]]


def adapt_calls(template: JinjaTemplate, messages: list[Message], call_format: ToolFormat) -> list[Message]:
    if template.reads_calls:
        if call_format.call_ids == "numbered":
            messages = _with_numbered_ids(messages, call_format)
        if any(len(message.get("tool_calls", ())) > 1 for message in messages) and template.writes_one_call:
            messages = _one_call_each(messages)
        return [_for_template(template, each) if "tool_calls" in each else each for each in messages]
    has_calls = any("tool_calls" in message for message in messages)
    if not has_calls and (all(message["role"] != "tool" for message in messages) or template.shows_results):
        return messages
    written: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result and call_format.has_tool_role and template.shows_results:
            written += run
        elif is_result:
            written.append(_results_as_user_message(list(run)))
        else:
            written += (_with_calls_as_text(each, call_format) if "tool_calls" in each else each for each in run)
    return written


def with_null_beside_calls(messages: list[Message]) -> list[Message]:
    """A message's text goes into one of its own, before its calls."""
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            result.append({key: value for key, value in message.items() if key != "tool_calls"})
        result.append(message | {"content": None} if "tool_calls" in message else message)
    return result


def adapt_content(
    template: JinjaTemplate, message: Message, choice: FormatChoice, marking: ImageMarking | None
) -> Message:
    """With a `marking`, images become its mark at the start of their message's text, where vLLM puts them."""
    content, wanted = message["content"], _content_format(template, message["role"], choice)
    if isinstance(content, str):
        return message if wanted in ("string", "either") else message | {"content": [_text_part(content)]}
    images = [part for part in content if part["type"] == "image"]
    if images and (
        wanted == "string" or not (marking is None or template.writes_images(marking.mark, message["role"]))
    ):
        texts = [part["text"] for part in content if "text" in part]
        marks = [marking.mark.join(marking.framing) if marking else ""] * len(images)
        content, images = [*map(_text_part, ["\n".join([*marks, *texts[:1]]), *texts[1:]])], []
    if not template.names("tool_reference"):
        content = [_text_part(part["text"]) if part["type"] == "tool_reference" else part for part in content]
    text = message_text({"content": content})
    is_text_result = message["role"] == "tool" and all(part["type"] == "text" for part in content)
    if wanted == "string" or (wanted == "either" and is_text_result):  # vLLM joins a tool's parts for every template
        return message | {"content": text}
    if wanted == "one_part" and len(content) - len(images) > 1:
        content = [*images, _text_part(text)]
    return message | {"content": content}


def _outline(messages: list[Message]) -> tuple[str, ...]:
    """The roles of a short conversation that has instructions where this one has them."""
    roles = [message["role"] for message in messages]
    leading = list(itertools.takewhile(INSTRUCTION_ROLES.__contains__, roles))
    later = [role for role in INSTRUCTION_ROLES if role in roles[len(leading) :]]
    return (*leading[:3], "user", *(("assistant", *later, "user") if later else ()))


def _content_format(template: JinjaTemplate, role: str, choice: FormatChoice) -> ContentFormat:
    if choice == "string":
        return "string"
    return "parts" if choice == "openai" and role != "tool" else template.content_format(role)


def _whole_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    if not isinstance(function, dict) or not isinstance(function.get("parameters", {}), dict):
        return tool
    parameters = function.get("parameters", {})
    whole = {"name": None, "description": "", **function, "parameters": parameters}
    if "properties" not in parameters:
        whole["parameters"] = _NO_PARAMETERS | parameters
    return tool | {"function": whole}


def _with_text_defaults(tool: Any) -> Any:
    """The default of a parameter that has an `enum` or a `oneOf` becomes its JSON."""
    try:
        function = tool["function"]
        properties = dict(function["parameters"]["properties"])
        for key, schema in properties.items():
            if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
                properties[key] = schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    except (LookupError, TypeError, ValueError, AttributeError):  # a tool of another shape is the template's to judge
        return tool
    return tool | {"function": function | {"parameters": function["parameters"] | {"properties": properties}}}


def _with_numbered_ids(messages: list[Message], call_format: ToolFormat) -> list[Message]:
    """Kimi's templates write a call's id and not its name, so an id that a client made up would hide the function."""
    numbers = itertools.count()
    new_ids: dict[str, deque[str]] = {}  # by the client's id, which a message's calls may share or lack

    def numbered(call: dict[str, Any]) -> dict[str, Any]:
        given = str(call.get("id") or "")
        wanted = new_call_id(call_format, f"{call['function'].get('name')}:{next(numbers)}")
        new_id = given if given.rpartition(":")[0] == wanted.rpartition(":")[0] else wanted
        new_ids.setdefault(given, deque()).append(new_id)
        return call | {"id": new_id}

    written = []
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                new_ids.pop(str(call.get("id") or ""), None)
            written.append(message | {"tool_calls": [*map(numbered, message["tool_calls"])]})
        elif message["role"] == "tool" and (waiting := new_ids.get(str(message.get("tool_call_id", "")))):
            written.append(message | {"tool_call_id": waiting.popleft() if len(waiting) > 1 else waiting[0]})
        else:
            written.append(message)
    return written


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become a message each, and each is followed by its own result."""
    written: list[Message] = []
    at = 0
    while at < len(messages):
        message, start = messages[at], at + 1
        at, calls = start, message.get("tool_calls", ())
        if len(calls) < 2:
            written.append(message)
            continue
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        places = {str(call["id"]): index for index, call in enumerate(calls) if "id" in call}
        results: list[list[Message]] = [[] for _ in calls]
        for index, result in enumerate(messages[start:at]):
            place = places.get(str(result.get("tool_call_id"))) if len(places) == len(calls) else None
            results[min(index, len(calls) - 1) if place is None else place].append(result)
        for index, call in enumerate(calls):
            first = {"role": message["role"], "content": ""} if index else message
            written += [first | {"tool_calls": [call]}, *results[index]]
    return written


def _for_template(template: JinjaTemplate, message: Message) -> Message:
    if message["content"] and message.get("thinking") and template.refuses_reasoning_beside_content:
        both = f"{message['thinking']}\n\n{message_text(message)}"
        message = message | dict.fromkeys(REASONING_KEYS, both) | {"content": ""}
    if template.wants_argument_text:
        return message
    return message | {"tool_calls": [*map(_with_argument_object, message["tool_calls"])]}


def _with_argument_object(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
    return call | {"function": function} | ({"arguments": function["arguments"]} if "arguments" in call else {})


def _with_calls_as_text(message: Message, call_format: ToolFormat) -> Message:
    calls = [(str(call["function"].get("name")), call["function"]["arguments"]) for call in message["tool_calls"]]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return _with_text(rest, after=write_calls(call_format, calls))


def _results_as_user_message(results: list[Message]) -> Message:
    """One message for the run, since many templates want the user's turns and the model's to alternate."""
    text = "\n".join(write_result(message_text(result)) for result in results)
    images = [part for result in results for part in _parts(result) if part["type"] == "image"]
    return {"role": "user", "content": [*images, _text_part(text)] if images else text}


def _with_text(message: Message, before: str = "", after: str = "") -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": "\n\n".join(filter(None, (before, content, after)))}
    opening = [_text_part(f"{before}\n")] if before else []
    closing = [_text_part(f"\n{after}")] if after else []
    return message | {"content": [*opening, *content, *closing]}


def _joined(run: list[Message]) -> Message:
    """The first message, with the content of all."""
    if all(isinstance(each["content"], str) for each in run):
        return run[0] | {"content": "\n\n".join(each["content"] for each in run)}
    return run[0] | {"content": [part for each in run for part in _parts(each) or [_text_part(each["content"])]]}


def _parts(message: Mapping[str, Any]) -> list[Part]:
    return [] if isinstance(message["content"], str) else list(message["content"])


def _text_part(text: str) -> Part:
    return {"type": "text", "text": text}
