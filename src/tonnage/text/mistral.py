"""Mistral's own tokenizer files, run by mistral-common. It writes a conversation straight to tokens."""

import functools
import json
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.files.text_files import read_bytes
from tonnage.core.packages import require_extra
from tonnage.text.chat.messages import (
    REASONING_KEYS,
    ChatInput,
    Message,
    last_message_text,
    message_text,
    normalize_messages,
    normalize_tool,
)
from tonnage.text.tokenizer.base import Tokenizer, utf8_bytes
from tonnage.text.tokenizer.byte_tokens import SPACE_MARK, fallback_byte
from tonnage.text.tokenizer.long_text import measure

# While a conversation is encoded: copies of its text, the merging of its longest word, and lists of its tokens.
_SCRATCH_PER_BYTE = 48
_SCRATCH_PER_TOKEN = 128
_CALL_ID_CHARS = 9


class MistralTokenizer(Tokenizer):
    """A tokenizer that mistral-common runs. As in Mistral's service, text such as `[INST]` stays text."""

    class_name = "MistralTokenizer"

    def __init__(self, path: Path) -> None:
        self.library = _load(path)
        self._raw = raw = self.library.instruct_tokenizer.tokenizer
        self._is_tekken = path.suffix == ".json"
        self._names: list[str] = raw.vocab()
        self.vocab_size = raw.n_words
        self.special_ids = frozenset(raw.special_ids)
        named = {"bos_token": raw.bos_id, "eos_token": raw.eos_id, "pad_token": raw.pad_id, "unk_token": raw.unk_id}
        self.special_tokens = {name: self._names[token] for name, token in named.items() if token >= 0}
        self.framing = ([raw.bos_id], [])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> "array[int]":
        utf8_bytes(text)
        try:
            return array("i", self._raw.encode(text, bos=add_special_tokens, eos=False))
        except ValueError as error:  # tiktoken's pattern gives up on a very long run of one kind of character
            raise InputError(f"the tokenizer refused this text: {error}", "prompt") from None

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        text = b"".join(self.token_bytes(token) for token in tokens if token not in skipped).decode(errors="replace")
        return text if self._is_tekken else text.removeprefix(" ")

    def token_id(self, name: str) -> int | None:
        try:
            return self._names.index(name)
        except ValueError:
            return None

    def token_name(self, token: int) -> str:
        return self._names[token] if token < self.vocab_size else ""

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        name = self.token_name(token)
        if not name or token in self.special_ids:
            return name.encode()
        if self._is_tekken:
            return bytes(self._raw.id_to_byte_piece(token))
        return fallback_byte(name) or name.replace(SPACE_MARK, " ").encode()


class MistralChat:
    """Mistral's own chat format, which goes from messages straight to token ids."""

    source = None
    exists = True

    def __init__(self, tokenizer: MistralTokenizer) -> None:
        self._tokenizer = tokenizer
        self.reasons = "[THINK]" in tokenizer.special_ids_by_name
        if (instruct := tokenizer.library.instruct_tokenizer).image_encoder is not None:
            instruct.image_encoder = functools.partial(_one_token, instruct.image_encoder.special_ids.img)

    def scratch_bytes(self, chat: ChatInput) -> int:
        """What rendering takes, beyond a few copies of the text."""
        text = json.dumps([normalize_messages(chat.messages, True), chat.tools], ensure_ascii=False, default=str)
        size = measure(self._tokenizer, text, 4 * len(text))
        return _SCRATCH_PER_BYTE * size.utf8_bytes + _SCRATCH_PER_TOKEN * size.tokens

    def render(self, chat: ChatInput) -> "array[int]":
        """An image becomes one token. A conversation in this format always ends where the reply begins."""
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        variables = dict(chat.variables)
        effort = variables.pop("reasoning_effort", None)
        if effort is not None:
            variables.pop("enable_thinking", None)  # which follows from it
        for name, value in (
            ("chat_template", chat.template),
            ("documents", chat.documents or None),
            *variables.items(),
        ):
            if value is not None:
                raise InputError(f"{name!r:.80} has no place in Mistral's chat format: leave it out", name)
        messages = normalize_messages([*map(_with_reasoning_apart, chat.messages)], bool(chat.images))
        conversation: list[Any] = [_for_library(message, self.reasons) for message in messages]
        tools = [*map(_tool_for_library, chat.tools)] if chat.tools else None
        try:
            request = ChatCompletionRequest.from_openai(
                conversation, tools, chat.continue_final_message, reasoning_effort=effort
            )
            return array("i", self._tokenizer.library.encode_chat_completion(request).tokens)
        except Exception as error:  # its own classes, pydantic's, and assertions
            raise InputError(f"Mistral's chat format refused these messages: {error}", "messages") from None


def _one_token(token: int, chunk: object) -> Any:
    """In place of the library's image encoder, which would fetch the image, and keep its pixels as floats."""
    import numpy as np
    from mistral_common.tokens.tokenizers.image import ImageEncoding

    return ImageEncoding([token], np.empty(0))


def _with_reasoning_apart(message: Any) -> Any:
    """Parts of the type `thinking` have tokens of their own in this format."""
    parts = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(parts, list) or message.get("role") != "assistant":
        return message
    thoughts = [part for part in parts if isinstance(part, Mapping) and part.get("type") == "thinking"]
    if not thoughts:
        return message
    others = [part for part in parts if not (isinstance(part, Mapping) and part.get("type") == "thinking")]
    return {**message, "content": others, "reasoning": last_message_text([{"content": thoughts}])}


def _for_library(message: Message, with_reasoning: bool) -> Message:
    """The format has no developer, and wants ids of nine letters and digits, which is how OpenAI's longer ones end."""
    reasoning = {"reasoning": message["reasoning"]} if with_reasoning and message.get("reasoning") else {}
    message = {key: value for key, value in message.items() if key not in REASONING_KEYS} | reasoning
    if message["role"] == "developer":
        message["role"] = "system"
    parts = message["content"]
    if isinstance(parts, list) and any(part["type"] == "image" for part in parts):
        blank = {"type": "image_url", "image_url": ""}
        message["content"] = [{"type": "text", "text": part["text"]} if "text" in part else blank for part in parts]
    else:
        message["content"] = message_text(message)
    if isinstance(message.get("tool_call_id"), str):
        message["tool_call_id"] = message["tool_call_id"][-_CALL_ID_CHARS:]
    for call in message.get("tool_calls", ()):
        if isinstance(call.get("id"), str):
            call["id"] = call["id"][-_CALL_ID_CHARS:]
    return message


def _tool_for_library(tool: Any) -> Any:
    """It requires parameters."""
    tool = normalize_tool(tool)
    if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
        tool["function"].setdefault("parameters", {})
    return tool


def _load(path: Path) -> Any:
    read_bytes(path)  # which explains an unreadable file, and a Git LFS pointer
    require_extra("mistral", f"reading {path.name}")
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer as Library

    try:
        return Library.from_file(path)
    except Exception as error:  # it checks the file with assertions
        raise InputError(f"{path} is not one of Mistral's tokenizers: {error!r:.200}") from None
