"""A conversation to a prompt, by a model's Jinja chat templates.

The result already holds the special tokens that the model expects: encode it with `add_special_tokens=False`.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tonnage.core.errors import InputError
from tonnage.text.chat import typescript_tools
from tonnage.text.chat.jinja_template import JinjaTemplate
from tonnage.text.chat.messages import (
    INSTRUCTION_ROLES,
    ChatInput,
    Message,
    image_sources,
    normalize_messages,
    normalize_tool,
)
from tonnage.text.chat.template_input import (
    FormatChoice,
    adapt_calls,
    adapt_content,
    adapt_roles,
    adapt_tools,
    adapt_variables,
    join_to_results,
    keep_instructions_in_place,
    nearest_effort,
    with_marked_thinking,
    with_null_beside_calls,
    write_in_tools,
)
from tonnage.text.control_tokens import AddedTokens
from tonnage.text.parsers.reasoning import THINK
from tonnage.text.parsers.tool_formats import tool_format

_END_MARK = "TONNAGE_MARK_7f3a"  # text that no template rewrites, to find where the last message ends


class Chat(Protocol):
    """A model's chat format. It renders a conversation as text, or as token ids where it has no text form."""

    @property
    def exists(self) -> bool: ...

    @property
    def source(self) -> str | None:
        """The default template's text, if there is one."""

    def render(self, chat: ChatInput) -> str | Sequence[int]: ...


class _ControlTokens(NamedTuple):
    """The tokens that text may not become, by who wrote it."""

    of_turns: frozenset[str]  # for the operator and the model, who may use other markup, such as that of reasoning
    of_users: frozenset[str]
    of_tools: frozenset[str]


class ChatTemplate:
    """A model's Jinja chat templates, by name. It may have none; then `render` says so."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        origin: str = "the chat template",
        content_format: FormatChoice = "auto",
    ) -> None:
        self._sources, self._special_tokens, self._origin = dict(sources), dict(special_tokens), origin
        self._content_format = content_format
        self._templates = {name: JinjaTemplate(source, origin, special_tokens) for name, source in sources.items()}
        self._inline: JinjaTemplate | None = None  # the latest that a caller brought, as a batch brings one many times
        self._controls = weakref.WeakKeyDictionary[JinjaTemplate, _ControlTokens]()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Another process compiles the templates for itself."""
        return ChatTemplate, (self._sources, self._special_tokens, self._origin, self._content_format)

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    @property
    def source(self) -> str | None:
        return self._sources.get("default")

    @property
    def writes_calls(self) -> bool:
        """Whether it writes a message's tool calls itself."""
        return any(template.reads_calls for template in self._templates.values())

    def render(self, chat: ChatInput, guard: AddedTokens | None = None) -> str:
        """With a `guard`, control tokens that the conversation spells are marked as text.

        Without `chat.images`, the one image part that is taken is `{"type": "image"}`, which is left to the template.
        """
        if chat.add_generation_prompt and chat.continue_final_message:
            raise InputError("continue_final_message needs add_generation_prompt to be false", "continue_final_message")
        variables = dict(chat.variables)
        tools = [*map(normalize_tool, variables.pop("tools", chat.tools) or ())]
        documents = variables.pop("documents", chat.documents) or None
        template = self._choose(chat.template, bool(tools))
        if documents and "documents" not in template.variables:
            raise InputError("the chat template does not read documents: put their text in a message", "documents")
        controls = self._control_tokens(template, guard) if guard else None
        sources = list(image_sources(chat.messages))
        if sources and chat.images:
            template = template.marking(chat.images)
        reads_parts = self._content_format != "string" and template.content_format("user") != "string"
        takes_images = bool(chat.images) or (reads_parts and all(source is None for source in sources))
        messages = normalize_messages(chat.messages, takes_images)
        if template.writes_thinking_parts:
            messages = normalize_messages([*map(with_marked_thinking, chat.messages)], takes_images)
        declared = typescript_tools.declare(tools) if typescript_tools.VARIABLE in template.variables else ""
        if guard and controls:
            messages = _all_escaped(messages, chat, guard, controls)
            tools, documents, declared = guard.escape([tools, documents, declared], controls.of_users)
        if declared:
            variables[typescript_tools.VARIABLE] = declared
        if chat.is_agent:
            messages = join_to_results(template, keep_instructions_in_place(template, messages))
            if "reasoning_effort" in variables:
                variables["reasoning_effort"] = nearest_effort(template, variables["reasoning_effort"])
        if template.known_efforts and variables.get("reasoning_effort") not in (None, *template.known_efforts):
            raise InputError(f"reasoning_effort must be one of {', '.join(template.known_efforts)}", "reasoning_effort")
        variables = adapt_variables(template, variables) | {
            "messages": self._adapted(template, chat, messages, tools),
            "tools": adapt_tools(template, tools) if tools else None,
            "documents": documents,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        text = template.render(variables)
        if chat.continue_final_message:
            text = _cut_at_end_mark(text)
        return guard.drop_needless_marks(text, controls.of_tools) if guard and controls else text

    def _adapted(
        self, template: JinjaTemplate, chat: ChatInput, messages: list[Message], tools: list[Any]
    ) -> list[Message]:
        call_format = tool_format(chat.tool_parser)
        messages = adapt_calls(template, adapt_roles(template, messages), call_format)
        if tools and "tools" not in template.variables:
            messages = write_in_tools(template, messages, tools, call_format)
        messages = [adapt_content(template, message, self._content_format, chat.images) for message in messages]
        if chat.continue_final_message:
            messages[-1] = _with_end_mark(messages[-1])
        if any("tool_calls" in message for message in messages) and template.wants_null_beside_calls:
            messages = with_null_beside_calls(messages)
        return messages

    def _choose(self, wanted: str | None, has_tools: bool) -> JinjaTemplate:
        if wanted is not None and is_inline(wanted):
            inline = self._inline
            if inline is None or inline.source != wanted:
                inline = self._inline = JinjaTemplate(wanted, "chat_template", self._special_tokens)
            return inline
        name = wanted or ("tool_use" if has_tools and "tool_use" in self._templates else "default")
        if name in self._templates:
            return self._templates[name]
        if not self._templates:
            raise InputError("this model has no chat template: give one with --chat-template", "chat_template")
        raise InputError(f"no chat template is named {name[:40]!r}; there are {list(self._templates)}", "chat_template")

    def _control_tokens(self, template: JinjaTemplate, guard: AddedTokens) -> _ControlTokens:
        """Not every token that begins a turn is marked special in its tokenizer: DeepSeek's are not."""
        if template not in self._controls:
            of_turns = frozenset(guard.found_in(template.turn_text).difference(THINK.markers))
            of_users = of_turns | guard.special
            of_tools = of_users | guard.found_in(template.result_text)
            self._controls[template] = _ControlTokens(of_turns, of_users, of_tools)
        return self._controls[template]


def is_inline(text: str) -> bool:
    """Whether this is a template itself, and not a name or a path."""
    return "{{" in text or "{%" in text


def _all_escaped(
    messages: list[Message], chat: ChatInput, guard: AddedTokens, controls: _ControlTokens
) -> list[Message]:
    """A tool parser has taken the real calls out of past replies. Its markers there are text that the model quoted."""
    form = tool_format(chat.tool_parser)
    markers = guard.special.intersection((*form.markers, *form.stop_markers) if chat.tool_parser else ())
    of_replies = controls._replace(of_turns=controls.of_turns | markers)
    num_past = len(messages) - chat.continue_final_message
    return [
        _escaped(message, guard, of_replies if message["role"] == "assistant" and index < num_past else controls)
        for index, message in enumerate(messages)
    ]


def _escaped(message: Message, guard: AddedTokens, controls: _ControlTokens) -> Message:
    if message["role"] == "tool":
        return dict(guard.escape(message, controls.of_tools))
    if message["role"] not in (*INSTRUCTION_ROLES, "assistant"):
        return dict(guard.escape(message, controls.of_users))
    return {
        key: guard.escape(value, controls.of_users if key == "tool_calls" else controls.of_turns)
        for key, value in message.items()
    }


def _with_end_mark(message: Message) -> Message:
    """The space after the mark shows whether the template trims the message."""
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": f"{content}{_END_MARK} "}
    if "text" not in content[-1]:
        raise InputError("the last message ends in an image, so it cannot go on", "continue_final_message")
    return message | {"content": [*content[:-1], content[-1] | {"text": f"{content[-1]['text']}{_END_MARK} "}]}


def _cut_at_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise InputError("the chat template drops the last message, so it cannot go on", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
