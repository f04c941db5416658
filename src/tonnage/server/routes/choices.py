"""How a choice looks in a chat reply and in a text completion. Neither form keeps the request's body."""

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
    object_name: str
    is_plain: bool  # every choice is small and holds no `Rows`, so it can be encoded at one go

    def choice(self, part: ChoiceDelta) -> dict[str, Any]: ...

    def extras(self, prompt: SubmittedPrompt) -> dict[str, Any]:
        """Fields that stand beside the choices, in a whole reply or a stream's first event."""


class ChatFormatter:
    def __init__(self, body: ChatRequest, options: ServerArgs, tokenizer: Tokenizer, reply: ChatReply) -> None:
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self.is_plain = not (body.logprobs or body.echo or body.return_token_ids or body.return_prompt_text)
        self._is_streamed = body.stream
        self._with_reasoning = body.include_reasoning
        self._with_token_ids = body.return_token_ids
        self._with_prompt_text = body.return_prompt_text
        self._logprobs = _logprob_writer(body, body.top_logprobs, options, tokenizer)
        self._tokenizer = tokenizer
        self._reply = reply

    def choice(self, part: ChoiceDelta) -> dict[str, Any]:
        texts, thoughts, calls, finish_reason = [], [], [], None
        for event in self._reply.events(part):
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
        if part.is_first:
            message["role"] = self._reply.role
        return {
            "index": part.index,
            **({"delta": message} if self._is_streamed else {"message": _NULL_MESSAGE | message}),
            "logprobs": None if part.logprobs is None else self._logprobs.for_chat(part.logprobs),
            "finish_reason": finish_reason,
            "stop_reason": part.stop_reason,
            "token_ids": Rows(part.tokens) if self._with_token_ids else None,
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
    object_name = "text_completion"

    def __init__(self, body: CompletionRequest, options: ServerArgs, tokenizer: Tokenizer) -> None:
        self.is_plain = body.logprobs is None and not (body.echo or body.return_token_ids)
        self._tokenizer = tokenizer
        self._echoes = body.echo
        self._special_tokens_show = not body.skip_special_tokens
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._with_token_ids = body.return_token_ids
        self._logprobs = _logprob_writer(body, body.logprobs or 0, options, tokenizer)
        self._next_offsets: dict[int, int] = {}

    def choice(self, part: ChoiceDelta) -> dict[str, Any]:
        is_first = part.is_first
        return {
            "index": part.index,
            "text": part.prompt.echo + part.text if is_first else part.text,
            "logprobs": self._logprobs_of(part),
            "finish_reason": part.finish_reason,
            "stop_reason": part.stop_reason,
            "token_ids": Rows(part.tokens) if self._with_token_ids else None,
            **_about_prompt(part.prompt, is_first and self._with_prompt_logprobs, is_first and self._with_token_ids),
        }

    def extras(self, prompt: SubmittedPrompt) -> dict[str, Any]:
        return {}

    def _logprobs_of(self, part: ChoiceDelta) -> dict[str, Any] | None:
        if part.logprobs is None:
            return None
        prompt = part.prompt
        if not (self._echoes and part.is_first and prompt.prompt_logprobs is not None):
            return self._logprobs.for_completion([part.logprobs], part.tokens, self._output_offsets(part))
        tokens = itertools.chain(prompt.handle.prompt_token_ids, part.tokens)
        offsets = itertools.chain(self._prompt_offsets(prompt), self._output_offsets(part))
        return self._logprobs.for_completion([prompt.prompt_logprobs, part.logprobs], tokens, offsets)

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

    def _output_offsets(self, part: ChoiceDelta) -> Iterator[int]:
        start = self._next_offsets.get(part.index, len(part.prompt.echo))
        offsets = self._logprobs.offsets(part.tokens, start, self._special_tokens_show)
        yield from itertools.islice(offsets, len(part.tokens))
        self._next_offsets[part.index] = next(offsets)


def _logprob_writer(body: GenerationRequest, count: int, options: ServerArgs, tokenizer: Tokenizer) -> LogprobWriter:
    asked = body.return_tokens_as_token_ids
    return LogprobWriter(tokenizer, count, options.return_tokens_as_token_ids if asked is None else asked)


def _about_prompt(prompt: SubmittedPrompt, with_logprobs: bool, with_token_ids: bool) -> dict[str, Any]:
    table = prompt.prompt_logprobs if with_logprobs else None
    return {
        "prompt_logprobs": None if table is None else prompt_logprobs(table),
        "prompt_token_ids": Rows(prompt.handle.prompt_token_ids) if with_token_ids else None,
    }
