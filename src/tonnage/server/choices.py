"""How a choice looks in a chat reply and in a text completion. Neither form keeps the request's body."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

from tonnage.server.exchange import Part, Submitted
from tonnage.server.logprobs import LogprobWriter, prompt_logprobs
from tonnage.server.options import ServerOptions
from tonnage.server.pieces import Rows
from tonnage.server.protocol import ChatRequest, CompletionRequest, GenerationRequest
from tonnage.server.tool_use import ReplyReading
from tonnage.text.reply_parser import ReplyParser
from tonnage.text.reply_parts import CallPart
from tonnage.text.tokenizer import Tokenizer


class Form(Protocol):
    object_name: str
    is_plain: bool  # every choice is small and holds no `Rows`, so it can be encoded at one go

    def choice(self, part: Part) -> dict[str, Any]: ...

    def extras(self, prompt: Submitted) -> dict[str, Any]:
        """Fields that stand beside the choices, in a whole reply or a stream's first event."""


class ChatForm:
    def __init__(
        self, body: ChatRequest, options: ServerOptions, tokenizer: Tokenizer, reading: ReplyReading | None
    ) -> None:
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self.is_plain = not (body.logprobs or body.echo or body.return_token_ids)
        self.role = options.response_role if body.add_generation_prompt else str(body.messages[-1].get("role"))[:64]
        self._key = "delta" if body.stream else "message"
        self._with_token_ids = body.return_token_ids
        self._logprobs = _logprob_writer(body, body.top_logprobs, options, tokenizer)
        self._reading = reading
        self._parsers: dict[int, ReplyParser] = {}  # of the choices that have begun and not ended

    def choice(self, part: Part) -> dict[str, Any]:
        message: dict[str, Any] = {"content": part.text}
        finish_reason = part.finish_reason
        if self._reading:
            message, finish_reason = self._read(part, self._reading)
        if part.is_first:
            message["role"] = self.role
            if part.prompt.echo:
                message["content"] = part.prompt.echo + (message["content"] or "")
        choice = {
            "index": part.index,
            self._key: message,
            "logprobs": None if part.logprobs is None else self._logprobs.for_chat(part.logprobs),
            "finish_reason": finish_reason,
            "stop_reason": part.stop_reason,
        }
        if self._with_token_ids:
            choice["token_ids"] = Rows(part.tokens)
        return choice

    def extras(self, prompt: Submitted) -> dict[str, Any]:
        return _about_prompt(prompt, prompt.prompt_logprobs is not None, self._with_token_ids)

    def _read(self, part: Part, reading: ReplyReading) -> tuple[dict[str, Any], str | None]:
        parser, finish_reason = self._parsers.pop(part.index, None) or reading.new_parser(), part.finish_reason
        new = parser.push(part.text, is_last=finish_reason is not None)
        if finish_reason is None:
            self._parsers[part.index] = parser
        elif finish_reason == "stop" and parser.has_whole_calls:
            finish_reason = "tool_calls"
        message: dict[str, Any] = {}
        if reading.shows_reasoning and (reasoning := "".join(new.reasoning)):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [self._call(call, reading) for call in new.calls if reading.several_calls or call.index == 0]:
            message["tool_calls"] = calls
        return {"content": "".join(new.content) or (None if message else ""), **message}, finish_reason

    def _call(self, call: CallPart, reading: ReplyReading) -> dict[str, Any]:
        function = {"arguments": "".join(call.arguments)}
        place = {"index": call.index} if self._key == "delta" else {}
        if call.name is None:
            return {**place, "function": function}
        return {**place, "id": reading.new_call_id(), "type": "function", "function": {"name": call.name, **function}}


class CompletionForm:
    object_name = "text_completion"

    def __init__(self, body: CompletionRequest, options: ServerOptions, tokenizer: Tokenizer) -> None:
        self.is_plain = body.logprobs is None and not (body.echo or body.return_token_ids)
        self._tokenizer = tokenizer
        self._echoes = body.echo
        self._special_tokens_show = not body.skip_special_tokens
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._with_token_ids = body.return_token_ids
        self._logprobs = _logprob_writer(body, body.logprobs or 0, options, tokenizer)
        self._next_offsets: dict[int, int] = {}

    def choice(self, part: Part) -> dict[str, Any]:
        choice = {
            "index": part.index,
            "text": part.prompt.echo + part.text if part.is_first else part.text,
            "logprobs": self._logprobs_of(part),
            "finish_reason": part.finish_reason,
            "stop_reason": part.stop_reason,
        }
        if self._with_token_ids:
            choice["token_ids"] = Rows(part.tokens)
        if part.is_first:
            choice |= _about_prompt(part.prompt, self._with_prompt_logprobs, self._with_token_ids)
        return choice

    def extras(self, prompt: Submitted) -> dict[str, Any]:
        return {}

    def _logprobs_of(self, part: Part) -> dict[str, Any] | None:
        if part.logprobs is None:
            return None
        prompt = part.prompt
        if not (self._echoes and part.is_first and prompt.prompt_logprobs is not None):
            return self._logprobs.for_completion([part.logprobs], part.tokens, self._output_offsets(part))
        tokens = itertools.chain(prompt.handle.prompt_token_ids, part.tokens)
        offsets = itertools.chain(self._prompt_offsets(prompt), self._output_offsets(part))
        return self._logprobs.for_completion([prompt.prompt_logprobs, part.logprobs], tokens, offsets)

    def _prompt_offsets(self, prompt: Submitted) -> Iterator[int]:
        """The first token may hold what the tokenizer put before the text: all of a BOS token, or a space."""
        tokens = prompt.handle.prompt_token_ids
        first = self._tokenizer.token_text(tokens[0])
        is_added = tokens[0] in self._tokenizer.special_ids or first.startswith(" ")
        added_chars = 0
        if is_added and not prompt.echo.startswith(first):
            added_chars = 1 if first.startswith(" ") else len(first)
        offsets = self._logprobs.offsets(tokens, -added_chars, special_tokens_show=True)
        return (max(0, offset) for offset in itertools.islice(offsets, len(tokens)))

    def _output_offsets(self, part: Part) -> Iterator[int]:
        start = self._next_offsets.get(part.index, len(part.prompt.echo))
        offsets = self._logprobs.offsets(part.tokens, start, self._special_tokens_show)
        yield from itertools.islice(offsets, len(part.tokens))
        self._next_offsets[part.index] = next(offsets)


def _logprob_writer(body: GenerationRequest, count: int, options: ServerOptions, tokenizer: Tokenizer) -> LogprobWriter:
    asked = body.return_tokens_as_token_ids
    return LogprobWriter(tokenizer, count, options.return_tokens_as_token_ids if asked is None else asked)


def _about_prompt(prompt: Submitted, with_logprobs: bool, with_token_ids: bool) -> dict[str, Any]:
    fields = {}
    if with_logprobs and prompt.prompt_logprobs is not None:
        fields["prompt_logprobs"] = prompt_logprobs(prompt.prompt_logprobs)
    if with_token_ids:
        fields["prompt_token_ids"] = Rows(prompt.handle.prompt_token_ids)
    return fields
