"""The routes that generate text."""

import logging
from collections.abc import Sequence
from typing import Any, cast

from starlette.requests import Request
from starlette.responses import Response

from tonnage.core.errors import InputError
from tonnage.core.prompts import as_prompt
from tonnage.core.reply_layout import ReplyLayout
from tonnage.core.sampling_params import RequestOutputKind, SamplingParams
from tonnage.server.choices import ChatForm, CompletionForm, Form
from tonnage.server.desk import Desk
from tonnage.server.exchange import Exchange, Submitted
from tonnage.server.protocol import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Invocation,
    SamplingFields,
    StreamOptions,
)
from tonnage.server.replies import Reply
from tonnage.server.route import Route
from tonnage.server.sending import WatchedResponse
from tonnage.server.tool_use import ToolUse
from tonnage.text.messages import normalize_messages

logger = logging.getLogger(__name__)

_SAMPLING_FIELDS = frozenset(SamplingFields.model_fields) - {"model"}


class Inference:
    def __init__(self, desk: Desk) -> None:
        self._desk, self._engine, self._options = desk, desk.engine, desk.options
        self._tool_use = ToolUse(desk.options, desk.engine.args.reasoning_parser, desk.engine.tokenizer)

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/chat/completions", self.chat_completion, (ChatRequest,)),
            Route("POST", "/v1/completions", self.completion, (CompletionRequest,)),
            Route("POST", "/invocations", self.invocation, (ChatRequest, CompletionRequest)),
        ]

    async def chat_completion(self, request: Request) -> Response:
        """Answer a conversation, whole or as server-sent events."""
        async with self._desk.read(request, ChatRequest) as body:
            return await self._chat(request, body)

    async def completion(self, request: Request) -> Response:
        """Continue one prompt or several, each a text or token ids."""
        async with self._desk.read(request, CompletionRequest) as body:
            return await self._complete(request, body)

    async def invocation(self, request: Request) -> Response:
        """SageMaker's one route: takes the body of any other route that the model serves."""
        self._engine.model_config.require("generate", "/invocations")
        async with self._desk.read(request, Invocation) as body:
            if isinstance(body, ChatRequest):
                return await self._chat(request, body)
            return await self._complete(request, cast(CompletionRequest, body))

    async def _chat(self, request: Request, body: ChatRequest) -> Response:
        async with self._engine.images.holding(body.messages, self._engine.reserve) as images:
            return await self._converse(request, body, images)

    async def _converse(self, request: Request, body: ChatRequest, images: Sequence[object]) -> Response:
        if body.top_logprobs > (most := self._engine.model_config.max_logprobs):
            raise InputError(f"top_logprobs is {body.top_logprobs}, but --max-logprobs allows {most}", "top_logprobs")
        chosen: dict[str, Any] = {"logprobs": body.top_logprobs if body.logprobs else None}
        if body.max_completion_tokens is not None:
            chosen["max_tokens"] = body.max_completion_tokens
        chosen["stop_token_ids"] = [*(body.stop_token_ids or ()), *self._tool_use.stop_token_ids]
        params = self._params(body, None, chosen)
        rendered = await self._desk.render(body)
        layout, reading = self._tool_use.plan(body, rendered, params.is_constrained)
        form = ChatForm(body, self._options, self._engine.tokenizer, reading)
        with self._desk.exchange(Exchange, request, "chatcmpl", body.request_id, body.n) as exchange:
            exchange.hold(reading.held_bytes(body.n) if reading else 0, "n")
            prompt = await self._submit(exchange, body, rendered, params, body.add_special_tokens, images, layout)
            if body.echo and body.messages[-1]["role"] == form.role:
                exchange.set_echo(prompt, normalize_messages(body.messages[-1:], "string", "dropped")[0]["content"])
            return self._respond(exchange, body, form)

    async def _complete(self, request: Request, body: CompletionRequest) -> Response:
        chosen: dict[str, Any] = {"logprobs": body.logprobs}
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            counts = (body.logprobs or 0, body.prompt_logprobs or 0)
            chosen["prompt_logprobs"] = -1 if -1 in counts else max(counts)
        params = self._params(body, 16, chosen)
        is_list = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        with self._desk.exchange(Exchange, request, "cmpl", body.request_id, body.n) as exchange:
            for each in cast(list[str | list[int]], body.prompt if is_list else [body.prompt]):
                prompt = await self._submit(exchange, body, each, params, body.add_special_tokens)
                if body.echo:
                    if not isinstance(each, str) or body.truncate_prompt_tokens is not None:
                        each = await self._engine.detokenize(prompt.handle.prompt_token_ids)
                    exchange.set_echo(prompt, each)
            return self._respond(exchange, body, CompletionForm(body, self._options, self._engine.tokenizer))

    def _params(self, body: GenerationRequest, max_tokens: int | None, chosen: dict[str, Any]) -> SamplingParams:
        """The route's choices come first, then the request's fields, then the model's defaults."""
        given = {name: getattr(body, name) for name in _SAMPLING_FIELDS & body.model_fields_set}
        if structure := body.structure():
            given["structured_outputs"] = structure[1]
        defaults = self._engine.default_sampling_params
        limit: dict[str, Any] = {"max_tokens": max_tokens or defaults.get("max_tokens")}
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**defaults | limit | given | chosen, output_kind=kind)

    async def _submit(
        self,
        exchange: Exchange,
        body: GenerationRequest,
        given: str | Sequence[int],
        params: SamplingParams,
        add_special_tokens: bool,
        images: Sequence[object] = (),
        layout: ReplyLayout | None = None,
    ) -> Submitted:
        if self._options.enable_log_requests:  # repr keeps a prompt from forging lines or driving the terminal
            logger.info("Request %r: prompt %r, %r", exchange.id, given[: self._options.max_log_len], params)
        prompt = as_prompt(given, images, body.cache_salt)
        side, adapter = body.truncation_side, self._desk.adapter_for(body)
        try:
            handle = await self._engine.submit(
                prompt,
                params,
                exchange.id,
                body.priority,
                add_special_tokens=add_special_tokens,
                truncation_side=side,
                lora_request=adapter,
                layout=layout,
            )
        except InputError as error:
            if error.param == "structured_outputs":  # the engine's one name for every grammar
                error.param = structure[0] if (structure := body.structure()) else "tools"
            raise
        return exchange.add(handle)

    def _respond(self, exchange: Exchange, body: GenerationRequest, form: Form) -> Response:
        options, names, wishes = self._options, self._desk.model_names, body.stream_options or StreamOptions()
        reply = Reply(
            exchange,
            form,
            body.model if body.model and body.model not in names else names[0],
            usage_at_end=bool(wishes.include_usage or options.enable_force_include_usage),
            usage_in_every_event=bool(wishes.include_usage and wishes.continuous_usage_stats),
            usage_details=options.enable_prompt_tokens_details,
            keep_alive_seconds=options.sse_keep_alive_interval,
        )
        return WatchedResponse(reply.stream if body.stream else reply.whole, exchange.close)
