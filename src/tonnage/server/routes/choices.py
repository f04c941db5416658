"""The JSON of a choice, in a chat reply and in a text completion. A formatter keeps nothing of the request's body."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

from tonnage.config.server_args import ServerArgs
from tonnage.server.http.json_stream import Rows
from tonnage.server.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from tonnage.server.routes.logprobs import LogprobWriter, prompt_logprobs
from tonnage.server.serving.chat import ChatReply
from tonnage.server.serving.request_context import ChoiceDelta, SubmittedPrompt
from tonnage.text.parsers.events import ReasoningEvent, TextEvent, ToolCallEvent
from tonnage.text.tokenizer.base import Tokenizer

_NULL_MESSAGE = dict.fromkeys(
    ("role", "content", "refusal", "audio", "function_call", "reasoning", "reasoning_content")
)


class ResponseFormatter(Protocol):
    """Writes the choices of one response."""

    object_name: str
    is_plain: bool  # every choice is small and holds no `Rows`, so it can be encoded at one go

    def choice(self, delta: ChoiceDelta) -> dict[str, Any]: ...

    def extras(self, prompt: SubmittedPrompt) -> dict[str, Any]:
        """Fields that stand beside the choices, in a whole reply or a stream's first event."""


class ChatFormatter:
    """Writes the chat service's events as the choices of a chat completion."""

    def __init__(self, body: ChatRequest, server_args: ServerArgs, tokenizer: Tokenizer, reply: ChatReply) -> None:
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self.is_plain = not (body.logprobs or body.echo or body.return_token_ids or body.return_prompt_text)
        self._is_streamed = body.stream
        self._with_reasoning = body.include_reasoning
        self._with_token_ids = body.return_token_ids
        self._with_prompt_text = body.return_prompt_text
        self._logprobs = _logprob_writer(body, body.top_logprobs, server_args, tokenizer)
        self._tokenizer = tokenizer
        self._reply = reply

    def choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        texts, thoughts, calls, finish_reason = [], [], [], None
        for event in self._reply.events(delta):
            if isinstance(event, TextEvent):
                texts.append(event.text)
            elif isinstance(event, ReasoningEvent):
                thoughts.append(event.text)
            elif isinstance(event, ToolCallEvent):
                calls.append(self._call(event))
            else:
                finish_reason = event.reason
        message: dict[str, Any] = {}
        if self._with_reasoning and (reasoning := "".join(thoughts)):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = calls
        message["content"] = "".join(texts) or (None if message else "")
        if delta.is_first:
            message["role"] = self._reply.role
        return {
            "index": delta.index,
            **({"delta": message} if self._is_streamed else {"message": _NULL_MESSAGE | message}),
            "logprobs": None if delta.logprobs is None else self._logprobs.for_chat(delta.logprobs),
            "finish_reason": finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": Rows(delta.tokens) if self._with_token_ids else None,
        }

    def extras(self, prompt: SubmittedPrompt) -> dict[str, Any]:
        text = None
        if self._with_prompt_text:  # Mistral's format gives only tokens
            text = prompt.handle.prompt or self._tokenizer.decode(list(prompt.handle.prompt_token_ids))
        return {**_about_prompt(prompt, True, self._with_token_ids), "prompt_text": text}

    def _call(self, call: ToolCallEvent) -> dict[str, Any]:
        place = {"index": call.index} if self._is_streamed else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": call.id, "type": "function", "function": function}


class CompletionFormatter:
    """Writes the choices of a text completion."""

    object_name = "text_completion"

    def __init__(self, body: CompletionRequest, server_args: ServerArgs, tokenizer: Tokenizer) -> None:
        self.is_plain = body.logprobs is None and not (body.echo or body.return_token_ids)
        self._tokenizer = tokenizer
        self._echoes = body.echo
        self._special_tokens_show = not body.skip_special_tokens
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._with_token_ids = body.return_token_ids
        self._logprobs = _logprob_writer(body, body.logprobs or 0, server_args, tokenizer)
        self._next_offsets: dict[int, int] = {}

    def choice(self, delta: ChoiceDelta) -> dict[str, Any]:
        is_first = delta.is_first
        return {
            "index": delta.index,
            "text": delta.prompt.echo + delta.text if is_first else delta.text,
            "logprobs": self._logprobs_of(delta),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": Rows(delta.tokens) if self._with_token_ids else None,
            **_about_prompt(delta.prompt, is_first and self._with_prompt_logprobs, is_first and self._with_token_ids),
        }

    def extras(self, prompt: SubmittedPrompt) -> dict[str, Any]:
        return {}

    def _logprobs_of(self, delta: ChoiceDelta) -> dict[str, Any] | None:
        if delta.logprobs is None:
            return None
        prompt = delta.prompt
        if not (self._echoes and delta.is_first and prompt.prompt_logprobs is not None):
            return self._logprobs.for_completion([delta.logprobs], delta.tokens, self._output_offsets(delta))
        tokens = itertools.chain(prompt.handle.prompt_token_ids, delta.tokens)
        offsets = itertools.chain(self._prompt_offsets(prompt), self._output_offsets(delta))
        return self._logprobs.for_completion([prompt.prompt_logprobs, delta.logprobs], tokens, offsets)

    def _prompt_offsets(self, prompt: SubmittedPrompt) -> Iterator[int]:
        """The first token may hold what the tokenizer put before the text: all of a BOS token, or a space."""
        tokens = prompt.handle.prompt_token_ids
        first = self._tokenizer.token_text(tokens[0])
        is_added = tokens[0] in self._tokenizer.special_ids or first.startswith(" ")
        added_chars = 0
        if is_added and not prompt.echo.startswith(first):
            added_chars = 1 if first.startswith(" ") else len(first)
        offsets = self._logprobs.offsets(tokens, -added_chars, special_tokens_show=True)
        return (max(0, offset) for offset in itertools.islice(offsets, len(tokens)))

    def _output_offsets(self, delta: ChoiceDelta) -> Iterator[int]:
        start = self._next_offsets.get(delta.index, len(delta.prompt.echo))
        offsets = self._logprobs.offsets(delta.tokens, start, self._special_tokens_show)
        yield from itertools.islice(offsets, len(delta.tokens))
        self._next_offsets[delta.index] = next(offsets)


def _logprob_writer(
    body: GenerationRequest, count: int, server_args: ServerArgs, tokenizer: Tokenizer
) -> LogprobWriter:
    asked = body.return_tokens_as_token_ids
    return LogprobWriter(tokenizer, count, server_args.return_tokens_as_token_ids if asked is None else asked)


def _about_prompt(prompt: SubmittedPrompt, with_logprobs: bool, with_token_ids: bool) -> dict[str, Any]:
    table = prompt.prompt_logprobs if with_logprobs else None
    return {
        "prompt_logprobs": None if table is None else prompt_logprobs(table),
        "prompt_token_ids": Rows(prompt.handle.prompt_token_ids) if with_token_ids else None,
    }
