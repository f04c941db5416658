"""Chooses the parsers for a model, by what its chat template writes."""

import logging
import re
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.text.chat.messages import ChatInput
from tonnage.text.chat.template import Chat, ChatTemplate
from tonnage.text.mistral import MistralChat
from tonnage.text.parsers.events import FinishEvent, ToolCallEvent
from tonnage.text.parsers.reasoning import REASONING_FORMATS, parser_of_messages
from tonnage.text.parsers.syntax import ToolFormat
from tonnage.text.parsers.tool_formats import TOOL_FORMATS
from tonnage.text.parsers.value_types import parameter_types
from tonnage.text.parsers.writer import new_call_id
from tonnage.text.reply_parser import ReplyParser
from tonnage.text.reply_plan import ReplyPlan

logger = logging.getLogger("tonnage")

AUTO = "auto"

_NAME, _QUESTION = "sample_tool", "sampleq7"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "d", "parameters": _SCHEMA}}]
_ASKING = ChatInput([{"role": "user", "content": _QUESTION}], _TOOLS)


def choose_reasoning_parser(given: str | None, template: Chat) -> str | None:
    """The parser for --reasoning-parser. A model whose replies are series of messages needs its own, flag or not."""
    needed = parser_of_messages(template.source or "")
    if needed and given not in (None, AUTO, needed):
        raise _wrong_parser("reasoning_parser", given, needed)
    if given == AUTO or (needed and not given):
        chosen = needed or _detect_reasoning(template)
        logger.info("Reasoning parser: %s, chosen by the chat template", chosen)
        return chosen
    return given


def choose_tool_parser(given: str | None, reasoning_parser: str | None, template: Chat) -> str | None:
    """The parser for --tool-call-parser, once the reasoning parser is chosen."""
    needed = REASONING_FORMATS[reasoning_parser].tool_parser if reasoning_parser else None
    if needed and given not in (None, AUTO, needed):
        raise _wrong_parser("tool_call_parser", given, needed)
    if given == AUTO or (needed and not given):
        if (chosen := needed or _detect_calls(template)) is None:
            raise _nothing_fits("tool_call_parser", "writes tool calls", list(TOOL_FORMATS), template)
        logger.info("Tool call parser: %s, chosen by the chat template", chosen)
        return chosen
    return given


def _detect_reasoning(template: Chat) -> str:
    if isinstance(template, MistralChat) and template.reasons:
        return "mistral"
    source, calls = template.source or "", _detect_calls(template)
    for known, form in REASONING_FORMATS.items():
        if form.template_phrase and form.template_phrase in source:
            return known
    for name in (calls and TOOL_FORMATS[calls].reasoning_parser, "gemma4", "qwen3"):
        if name and any(marker in source for marker in REASONING_FORMATS[name].markers):
            return name
    raise _nothing_fits("reasoning_parser", "marks reasoning", list(REASONING_FORMATS), template)


def _detect_calls(template: Chat) -> str | None:
    """The first format that reads back a call that the template has written, or else that its text shows."""
    if isinstance(template, MistralChat):
        return "mistral"
    if not isinstance(template, ChatTemplate):
        return None
    prompt = _rendered(template, _ASKING)
    for name, form in TOOL_FORMATS.items():
        if template.writes_calls and _reads_back(template, form, prompt):
            return name
    instructions = re.sub(r"\\n|\\|\s", "", template.source or "")  # as its string literals read
    for name, form in TOOL_FORMATS.items():
        syntax = form.usual_syntax
        is_telling = not (syntax.starts_reply or form.messages) and len(syntax.start) > 1
        if is_telling and "".join(syntax.start) in instructions:
            return name
    for name, form in TOOL_FORMATS.items():
        if form.template_phrase and form.template_phrase in (template.source or "") and not template.writes_calls:
            return name
    return None


def _reads_back(template: Chat, form: ToolFormat, prompt: str) -> bool:
    call = {"id": new_call_id(form, f"{_NAME}:0"), "function": {"name": _NAME, "arguments": {"x": 7}}}
    messages = [*_ASKING.messages, {"role": "assistant", "content": "", "tool_calls": [call]}]
    text = _rendered(template, replace(_ASKING, messages=messages, add_generation_prompt=False))
    if form.messages or form.usual_syntax.starts_reply:
        reply = text.removeprefix(prompt) if text.startswith(prompt) else ""
    else:
        reply = text.rpartition(_QUESTION)[2]
    if form.messages and form.messages.body not in reply:
        return False
    strict = replace(form, syntaxes=tuple(syntax for syntax in form.syntaxes if not syntax.is_lapse))
    plan = ReplyPlan(call_format=strict, names=frozenset([_NAME]), types={_NAME: parameter_types(_SCHEMA)})
    events = ReplyParser(plan).push(reply, "stop")
    calls = [(each.name, re.sub(r'[\s"]', "", each.arguments)) for each in events if isinstance(each, ToolCallEvent)]
    return calls == [(_NAME, "{x:7}")] and events[-1] == FinishEvent("tool_calls")


def _rendered(template: Chat, chat: ChatInput) -> str:
    """The prompt, or "" if the template refuses."""
    try:
        text = template.render(chat)
    except InputError:
        return ""
    return text if isinstance(text, str) else ""


def _wrong_parser(param: str, given: str | None, needed: str) -> InputError:
    flag = "--" + param.replace("_", "-")
    return InputError(f"{flag} {given} cannot read this model's replies: give {needed}, or leave the flag out", param)


def _nothing_fits(param: str, purpose: str, names: list[str], template: Chat) -> InputError:
    flag = "--" + param.replace("_", "-")
    cause = f"the chat template {purpose} in no known format" if template.exists else "the model has no chat template"
    return InputError(f"{flag} auto found no parser: {cause}. Leave it out, or name one of {', '.join(names)}", param)
