"""Messages to a prompt, as transformers' `apply_chat_template` writes it.

The result already holds the special tokens that the model expects: encode it with `add_special_tokens=False`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import jinja2

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.core.text_files import read_json_object, read_text
from tonnage.text.messages import IMAGE_MARK, ContentFormat, ImageForm, Message, image_sources, normalize_messages
from tonnage.text.sandbox import compile_template

FormatChoice = Literal["auto", "string", "openai"]

MAX_PROMPT_CHARS = 2**24  # ends a runaway template; a context of a million tokens is a quarter of this

_MARK = "TONNAGE_MARK_7f3a"  # text that no template rewrites, to find where a message's content lands


class Chat(Protocol):
    """How a model's conversations become prompts: as text, or as token ids where the format has no text form."""

    @property
    def exists(self) -> bool: ...

    @property
    def source(self) -> str | None:
        """The default template's text, if there is one."""

    @property
    def render(self) -> Callable[..., str | Sequence[int]]:
        """Takes the arguments of `ChatTemplate.render`."""

    def scratch_bytes(self, messages: object, tools: object = None) -> int:
        """What rendering these messages and tools takes, beyond a few copies of their text."""


class _Template:
    def __init__(self, source: str, origin: str) -> None:
        self.source, self._origin = source, origin
        self._marking: dict[str, _Template] = {}
        try:
            self._compiled = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{origin}, line {error.lineno}: bad template: {error.message}", "chat_template") from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{origin}: bad template: it is nested too deeply", "chat_template") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        pieces, chars = [], 0
        try:
            for piece in self._compiled.generate(variables):
                pieces.append(piece)
                if (chars := chars + len(piece)) > MAX_PROMPT_CHARS:
                    raise jinja2.TemplateError(f"the prompt is longer than {MAX_PROMPT_CHARS:,} characters")
        except Exception as error:  # a template is a program, and can fail in any way on messages it did not expect
            raise InputError(f"the chat template refused these messages: {error}", "messages") from None
        return "".join(pieces)

    @cached_property
    def content_format(self) -> ContentFormat:
        """Found by trying each form: some templates read only strings, some only lists of parts."""
        if not self._shows([{"type": "text", "text": _MARK}]):
            return "string"
        return "either" if self._shows(_MARK) else "openai"

    def marking(self, placeholder: str) -> "_Template":
        """The same, but that it writes IMAGE_MARK for the model's placeholder."""
        if placeholder not in self._marking:
            self._marking[placeholder] = _Template(self.source.replace(placeholder, IMAGE_MARK), self._origin)
        return self._marking[placeholder]

    @cached_property
    def marks_images(self) -> bool:
        return self._trial([{"type": "image"}, {"type": "text", "text": _MARK}]).count(IMAGE_MARK) == 1

    def _shows(self, content: object) -> bool:
        text = self._trial(content)
        return _MARK in text and f"{_MARK}'}}" not in text and f'{_MARK}"}}' not in text  # not the list, printed

    def _trial(self, content: object) -> str:
        try:
            return self.render({"messages": [{"role": "user", "content": content}], "bos_token": "", "eos_token": ""})
        except InputError:
            return ""


class ChatTemplate:
    """A model's templates by name. It may have none; then `render` says so."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        *,
        origin: str = "the chat template",
        content_format: FormatChoice = "auto",
    ) -> None:
        self._templates = {name: _Template(source, origin) for name, source in sources.items()}
        self._special_tokens = special_tokens
        self._content_format = content_format

    @classmethod
    def load(
        cls,
        files: ModelFiles,
        special_tokens: Mapping[str, str],
        override: str | None = None,
        content_format: FormatChoice = "auto",
    ) -> Self:
        """`override` is --chat-template: a file, the name of one of the model's templates, or a template itself."""
        if override is not None and (_is_inline(override) or os.path.isfile(os.path.expanduser(override))):
            origin, sources = _read_override(override)
        else:
            origin, sources = _read_model_templates(files)
            if override is not None:
                if override not in sources:
                    raise InputError(f"--chat-template {override}: there is no such file", "chat_template")
                sources = {"default": sources[override]}
        return cls(sources, special_tokens, origin=origin, content_format=content_format)

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    @property
    def source(self) -> str | None:
        return self._templates["default"].source if self.exists else None

    def scratch_bytes(self, messages: object, tools: object = None) -> int:
        return 0

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_placeholder: str | None = None,
    ) -> str:
        """`chat_template` is a name or a template, never a path, since it may come from a client.

        Given the model's `image_placeholder`, it writes IMAGE_MARK for each image. Otherwise it takes only
        `{"type": "image"}`, with no image in it, and leaves that to the template, as transformers does.
        """
        if add_generation_prompt and continue_final_message:
            raise InputError("continue_final_message needs add_generation_prompt to be false", "continue_final_message")
        template = self._choose(chat_template, bool(tools))
        content_format = template.content_format if self._content_format == "auto" else self._content_format
        sources = list(image_sources(messages))
        images: ImageForm = "refused"
        if sources and image_placeholder:
            template = template.marking(image_placeholder)
            images = "part" if content_format != "string" and template.marks_images else "mark"
        elif content_format != "string" and all(source is None for source in sources):
            images = "part"
        conversation = normalize_messages(messages, content_format, images)
        if continue_final_message:
            _mark_end(conversation[-1])
        variables = {**self._special_tokens, "tools": tools, "documents": documents, **(chat_template_kwargs or {})}
        text = template.render(variables | {"messages": conversation, "add_generation_prompt": add_generation_prompt})
        return _cut_at_mark(text) if continue_final_message else text

    def _choose(self, wanted: str | None, has_tools: bool) -> _Template:
        if wanted is not None and _is_inline(wanted):
            return _Template(wanted, "chat_template")
        name = wanted or ("tool_use" if has_tools and "tool_use" in self._templates else "default")
        if name in self._templates:
            return self._templates[name]
        if not self._templates:
            raise InputError("this model has no chat template: give one with --chat-template", "chat_template")
        raise InputError(f"no chat template is named {name[:40]!r}; there are {list(self._templates)}", "chat_template")


def _is_inline(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_override(override: str) -> tuple[str, dict[str, str]]:
    if _is_inline(override):
        return "--chat-template", {"default": override}
    path = Path(override).expanduser()
    if path.suffix == ".json":
        sources = _by_name(read_json_object(path).get("chat_template"), override)
    else:
        sources = {"default": read_text(path)}
    if not any(map(_is_inline, sources.values())):
        raise InputError(f"--chat-template {override} holds no Jinja template", "chat_template")
    return override, sources


def _read_model_templates(files: ModelFiles) -> tuple[str, dict[str, str]]:
    if (source := files.text("chat_template.jinja")) is not None:
        for_tools = files.text("additional_chat_templates/tool_use.jinja")
        return f"{files.name}/chat_template.jinja", {"default": source} | ({"tool_use": for_tools} if for_tools else {})
    for filename in ("chat_template.json", "tokenizer_config.json"):  # the first is the one that knows images
        origin = f"chat_template in {files.name}/{filename}"
        if sources := _by_name((files.json(filename) or {}).get("chat_template"), origin):
            return origin, sources
    return files.name, {}


def _by_name(value: Any, origin: str) -> dict[str, str]:
    """A config holds one template, or a list of named ones."""
    if not value or isinstance(value, str):
        return {"default": value} if value else {}
    try:
        return {str(entry["name"]): str(entry["template"]) for entry in value}
    except (KeyError, TypeError):
        raise InputError(f"{origin} should be a template, or a list of names and templates") from None


def _mark_end(message: Message) -> None:
    """The space after the mark shows whether the template trims the message."""
    if isinstance(message["content"], str):
        message["content"] += f"{_MARK} "
    elif message["content"]:
        if "text" not in message["content"][-1]:
            raise InputError("the last message ends in an image, so it cannot go on", "continue_final_message")
        message["content"][-1]["text"] += f"{_MARK} "


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_MARK)
    if not mark:
        raise InputError("the chat template drops the last message, so it cannot go on", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
