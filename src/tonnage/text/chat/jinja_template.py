"""One compiled chat template, and what it expects of its input, which is found by rendering sample conversations."""

import functools
import json
from collections.abc import Mapping
from typing import Any, Literal

import jinja2
import jinja2.nodes

from tonnage.core.errors import InputError
from tonnage.text.chat.messages import INSTRUCTION_ROLES, REASONING_KEYS, ImageMarking, Message
from tonnage.text.chat.sandbox import compile_template, parse_template
from tonnage.text.parsers.reasoning import REASONING_FORMATS, parser_of_messages

# How a role's content must come: one string, a list of parts, a list of one part, or whichever of the first two it is.
ContentFormat = Literal["string", "parts", "one_part", "either"]

MAX_PROMPT_CHARS = 2**24  # ends a runaway template; a context of a million tokens is a quarter of this
THINKING_PART = "[THINK]{}[/THINK]"  # as Mistral's templates write one

_SAMPLE, _OTHER_SAMPLE = "sampleq7", "samplez9"  # text that no template rewrites
_USER = {"role": "user", "content": "q"}
_ASSISTANT = {"role": "assistant", "content": "a"}
_SYSTEM = {"role": "system", "content": "s"}
_RESULT = {"role": "tool", "content": "r", "tool_call_id": "call00001", "name": "f"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": _PARAMETERS}}]


class JinjaTemplate:
    """A compiled chat template, with probes of what it reads."""

    def __init__(self, source: str, origin: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._origin, self._special_tokens = source, origin, special_tokens
        self._content_formats: dict[str, ContentFormat] = {}
        self._drops: dict[tuple[str, ...], bool] = {}
        self._efforts: dict[str, bool] = {}
        self._marking: dict[ImageMarking, JinjaTemplate] = {}
        try:
            tree = parse_template(source)
            self.variables = frozenset(name.name for name in tree.find_all(jinja2.nodes.Name) if name.ctx == "load")
            self._compiled = compile_template(tree)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{origin}, line {error.lineno}: bad template: {error.message}", "chat_template") from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{origin}: bad template: it is nested too deeply", "chat_template") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces, chars = [], 0
        try:
            for piece in self._compiled.generate({**self._special_tokens, **variables}):
                pieces.append(piece)
                chars += len(piece)
                if chars > MAX_PROMPT_CHARS:
                    raise jinja2.TemplateError(f"the prompt is longer than {MAX_PROMPT_CHARS:,} characters")
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way on messages it did not expect
            raise InputError(f"the chat template refused these messages: {error}", "messages") from None
        return "".join(pieces)

    def marking(self, images: ImageMarking) -> "JinjaTemplate":
        """The same template, but that it writes the mark in place of the model's image placeholder."""
        if images not in self._marking:
            source = self.source.replace(images.placeholder, images.mark)
            self._marking[images] = JinjaTemplate(source, self._origin, self._special_tokens)
        return self._marking[images]

    def names(self, word: str) -> bool:
        """Whether the source has this word as a string, as it has the roles and types of parts that it knows."""
        return f'"{word}"' in self.source or f"'{word}'" in self.source

    def content_format(self, role: str) -> ContentFormat:
        role = {"developer": "system", "ipython": "tool"}.get(role, role)
        role = role if role in ("system", "assistant", "tool") else "user"
        if role not in self._content_formats:
            self._content_formats[role] = self._find_content_format(role)
        return self._content_formats[role]

    def writes_images(self, mark: str, role: str) -> bool:
        """Some write a user's images, and drop those in a tool's result."""
        content = [{"type": "image"}, {"type": "text", "text": _SAMPLE}]
        if role == "tool":
            return self._try([_USER, self._sample_call, _RESULT | {"content": content}], _TOOLS).count(mark) == 1
        return self._try([{"role": "user", "content": content}]).count(mark) == 1

    @property
    def reads_calls(self) -> bool:
        return "tool_calls" in self.source

    @functools.cached_property
    def shows_system(self) -> bool:
        return _SAMPLE in self._sample([_SYSTEM | {"content": _SAMPLE}, _USER])

    def drops_instructions(self, roles: tuple[str, ...]) -> bool:
        """Whether it takes a conversation of these roles, and leaves out a system's or a developer's message."""
        if roles not in self._drops:
            samples = {at: f"{_SAMPLE}{at}" for at, role in enumerate(roles) if role in INSTRUCTION_ROLES}
            text = self._sample([{"role": role, "content": samples.get(at, "q")} for at, role in enumerate(roles)])
            self._drops[roles] = bool(text) and not all(sample in text for sample in samples.values())
        return self._drops[roles]

    @functools.cached_property
    def keeps_later_instructions(self) -> bool:
        """Whether it writes a system message that follows the first turn in its place, and can answer after one."""
        turns = [_SYSTEM, _USER, _ASSISTANT, _USER | {"content": _SAMPLE}, _SYSTEM | {"content": _OTHER_SAMPLE}]
        messages = [self._in_format(message) for message in turns]
        before, mark, after = self._try(messages, add_generation_prompt=True).partition(_OTHER_SAMPLE)
        opening = self._try(messages[:-1], add_generation_prompt=True).partition(_SAMPLE)[2].split()[-1:]
        goes_on = bool(self._sample([*turns, _ASSISTANT, _USER]))
        return bool(mark) and goes_on and _SAMPLE in before and all(word in after for word in opening)

    @functools.cached_property
    def takes_user_after_result(self) -> bool:
        return bool(self._sample([_USER, self._sample_call, _RESULT, _USER], _TOOLS))

    @functools.cached_property
    def known_efforts(self) -> tuple[str, ...]:
        """Those of its model, if it would print any other too. Otherwise there are none."""
        parser = parser_of_messages(self.source)
        return REASONING_FORMATS[parser].efforts if parser else ()

    def takes_effort(self, effort: str) -> bool:
        if self.known_efforts:
            return effort in self.known_efforts
        if effort not in self._efforts:
            text = self._try(
                [self._in_format(_USER)],
                add_generation_prompt=True,
                reasoning_effort=effort,
                enable_thinking=effort != "none",
            )
            self._efforts[effort] = bool(text)
        return self._efforts[effort]

    @functools.cached_property
    def has_thinking_switch(self) -> bool:
        """Whether `thinking` is its name for `enable_thinking`, as in Kimi-K2.5 and DeepSeek-V3.1."""
        if "thinking" not in self.variables or "enable_thinking" in self.variables:
            return False
        asking = [self._in_format(_USER)]
        on, off = (self._try(asking, add_generation_prompt=True, thinking=value) for value in (True, False))
        return on != off

    @functools.cached_property
    def writes_thinking_parts(self) -> bool:
        reply = _ASSISTANT | {"content": [{"type": "thinking", "thinking": _SAMPLE}]}
        return "[THINK]" in self.source and THINKING_PART.format(_SAMPLE) in self._try([_USER, reply])

    @functools.cached_property
    def shows_results(self) -> bool:
        return self.reads_calls or _SAMPLE in self._sample([_USER, _ASSISTANT, _RESULT | {"content": _SAMPLE}])

    @functools.cached_property
    def wants_null_beside_calls(self) -> bool:
        """Whether it writes a message's calls only if its content is null, as DeepSeek's do."""

        def shows_call(content: str | None) -> bool:
            calls = (_call(form, content) for form in ({"x": _SAMPLE}, json.dumps({"x": _SAMPLE})))
            return any(_SAMPLE in self._try([_USER, call, _RESULT], _TOOLS) for call in calls)

        return not shows_call("") and shows_call(None)

    @functools.cached_property
    def wants_argument_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Given an object, such a template fails or prints a repr."""
        arguments = {"x": _SAMPLE}
        content = None if self.wants_null_beside_calls else ""
        of_object, of_text = (
            self._try([_USER, _call(form, content), _RESULT], _TOOLS) for form in (arguments, json.dumps(arguments))
        )
        return json.dumps(arguments) in of_text and (_SAMPLE not in of_object or repr(arguments) in of_object)

    @functools.cached_property
    def needs_whole_tools(self) -> bool:
        """Whether it fails on a tool that has no description or no parameters."""
        bare = [{"type": "function", "function": {"name": "f"}}]
        return bool(self._sample([_USER], _TOOLS)) and not self._sample([_USER], bare)

    @functools.cached_property
    def needs_text_defaults(self) -> bool:
        """Whether it fails on an enum whose default is not a string, as gpt-oss's does."""

        def takes(default: object) -> bool:
            parameters = _PARAMETERS | {"properties": {"x": {"type": "integer", "enum": [1], "default": default}}}
            function = {"name": "f", "description": "d", "parameters": parameters}
            return bool(self._sample([_USER], [{"type": "function", "function": function}]))

        return not takes(1) and takes("1")

    @functools.cached_property
    def writes_one_call(self) -> bool:
        """Whether it drops all but the first of a message's calls, as gpt-oss's does, or refuses them."""
        message: Message = self._sample_call | {"content": None if self.wants_null_beside_calls else ""}
        first = message["tool_calls"][0]
        second = first | {"function": first["function"] | {"name": _SAMPLE}}
        alone, both = (
            self._sample([_USER, message | {"tool_calls": calls}, _RESULT], _TOOLS)
            for calls in ([second], [first, second])
        )
        return _SAMPLE in alone and _SAMPLE not in both

    @functools.cached_property
    def refuses_reasoning_beside_content(self) -> bool:
        """In a message with calls. gpt-oss takes both for the same thing."""
        call = self._sample_call | dict.fromkeys(REASONING_KEYS, "t")
        alone, both = (self._sample([_USER, call | {"content": text}, _RESULT], _TOOLS) for text in ("", "a"))
        return bool(alone) and not both

    @functools.cached_property
    def turn_text(self) -> str:
        """A plain conversation, which shows the tokens that begin and end turns."""
        turns = [_USER, _ASSISTANT, _USER]
        return self._sample([_SYSTEM, *turns]) or self._sample(turns) or self._sample([_USER])

    @functools.cached_property
    def result_text(self) -> str:
        """What follows a tool's result, which shows the tokens that end one."""
        text = self._sample([_USER, self._sample_call, _RESULT | {"content": _SAMPLE}], _TOOLS)
        return text.partition(_SAMPLE)[2]

    @property
    def _sample_call(self) -> Message:
        return _call("{}" if self.wants_argument_text else {})

    def _find_content_format(self, role: str) -> ContentFormat:
        """A template may treat a role in one way beside tools, and in another without them."""
        message = {"role": role}
        by_role: dict[str, list[tuple[list[Message], Any]]] = {
            "user": [([message], None), ([message], _TOOLS)],
            "system": [([message, _USER], None), ([message, _USER], _TOOLS)],
            "assistant": [([_USER, message, _USER], None), ([_USER, self._sample_call | message, _RESULT], _TOOLS)],
            "tool": [([_USER, self._sample_call, _RESULT], _TOOLS)],
        }

        def showing(content: object, sample: str) -> set[int]:
            """The conversations that show the text, and not a printed list of parts."""
            found = set()
            for index, (messages, tools) in enumerate(by_role[role]):
                others = messages if role == "user" else [self._in_format(each, role) for each in messages]
                text = self._try([m | {"content": content} if m["role"] == role else m for m in others], tools)
                if sample in text and f"{sample}'}}" not in text and f'{sample}"}}' not in text:
                    found.add(index)
            return found

        parts = [{"type": "text", "text": _SAMPLE}, {"type": "text", "text": _OTHER_SAMPLE}]
        of_string, of_one_part = showing(_SAMPLE, _SAMPLE), showing(parts[:1], _SAMPLE)
        of_parts = showing(parts, _SAMPLE) & showing(parts, _OTHER_SAMPLE)
        if of_one_part > of_string:
            return "parts" if of_parts >= of_one_part else "one_part"
        return "either" if of_parts and of_parts >= of_string else "string"

    def _sample(self, messages: list[Message], tools: Any = None) -> str:
        return self._try([self._in_format(message) for message in messages], tools)

    def _in_format(self, message: Message, but_for_role: str = "") -> Message:
        """While one role's format is being found, the others are taken to have the user's."""
        if message["role"] == but_for_role:
            return message
        if self.content_format("user" if but_for_role else message["role"]) in ("string", "either"):
            return message
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def _try(self, messages: list[Message], tools: Any = None, **others: object) -> str:
        """The prompt, or "" if the template refuses."""
        variables = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": False}
        try:
            return self.render({"bos_token": "", "eos_token": "", **self._special_tokens, **variables, **others})
        except InputError:
            return ""


def _call(arguments: object, content: str | None = "") -> Message:
    call = {"id": _RESULT["tool_call_id"], "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}
