"""The routes that run the model or its tokenizer."""

import contextlib
import logging
import sys
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, cast

from starlette.requests import Request
from starlette.responses import Response

from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.lora_request import LoRARequest
from tonnage.core.prompts import as_prompt
from tonnage.core.sampling_params import RequestOutputKind, SamplingParams
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.adapters import NamedAdapters
from tonnage.server.body import B, read_body
from tonnage.server.choices import ChatForm, CompletionForm, Form
from tonnage.server.errors import StatusError, unknown_model
from tonnage.server.exchange import Exchange, Submitted
from tonnage.server.metrics import Metrics
from tonnage.server.middleware import given_request_id
from tonnage.server.options import ServerOptions
from tonnage.server.pieces import Rows
from tonnage.server.protocol import (
    Body,
    ChatRequest,
    CompletionRequest,
    Conversation,
    DetokenizeRequest,
    GenerationRequest,
    Invocation,
    SamplingFields,
    StreamOptions,
    TokenizeRequest,
)
from tonnage.server.replies import Reply, WatchedResponse, json_response
from tonnage.server.tool_use import ToolUse
from tonnage.text.messages import normalize_messages

logger = logging.getLogger(__name__)

_SAMPLING_FIELDS = frozenset(SamplingFields.model_fields) - {"model"}


class Inference:
    def __init__(self, engine: AsyncLLMEngine, options: ServerOptions, metrics: Metrics) -> None:
        self.model_names: Sequence[str] = engine.args.model_names
        self.adapters = NamedAdapters(engine)
        self.open_exchanges: dict[Exchange, None] = {}  # oldest first
        self._engine = engine
        self._options = options
        self._metrics = metrics
        self._tool_use = ToolUse(options, engine.args.reasoning_parser, engine.tokenizer)
        self._bodies_total = 0

    async def chat_completion(self, request: Request) -> Response:
        """Answer a conversation, whole or as server-sent events."""
        self._engine.model_config.require("generate", "/v1/chat/completions")
        async with self._read(request, ChatRequest) as body:
            return await self._chat(request, body)

    async def completion(self, request: Request) -> Response:
        """Continue one prompt or several, each a text or token ids."""
        self._engine.model_config.require("generate", "/v1/completions")
        async with self._read(request, CompletionRequest) as body:
            return await self._complete(request, body)

    async def invocation(self, request: Request) -> Response:
        """SageMaker's one route: takes the body of a chat request or of a completion request."""
        async with self._read(request, Invocation) as body:
            if isinstance(body, ChatRequest):
                return await self._chat(request, body)
            return await self._complete(request, cast(CompletionRequest, body))

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt, or of messages after the chat template."""
        engine = self._engine
        async with (
            self._read(request, TokenizeRequest) as body,
            engine.images.holding(body.messages, engine.reserve) as images,
        ):
            given = await self._render(body) if body.prompt is None else body.prompt
            is_given = "add_special_tokens" in body.model_fields_set
            adds = body.add_special_tokens if is_given else body.prompt is not None
            if images:
                given = await engine.expand(as_prompt(given, images), add_special_tokens=adds)
            tokens = await engine.tokenize(given, add_special_tokens=adds) if isinstance(given, str) else given
            reply = {
                "count": len(tokens),
                "max_model_len": engine.model_config.max_model_len,
                "tokens": Rows(tokens),
                "token_strs": Rows(map(engine.tokenizer.token_name, tokens)) if body.return_token_strs else None,
            }
            return json_response(reply, engine.reserve.lease(sys.getsizeof(tokens), "prompt").release)

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        async with self._read(request, DetokenizeRequest) as body:
            text = await self._engine.detokenize(body.tokens)
            return json_response({"prompt": text}, self._engine.reserve.lease(sys.getsizeof(text), "tokens").release)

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
        rendered = await self._render(body)
        params.reply_layout, reading = self._tool_use.plan(body, rendered, params.is_constrained)
        form = ChatForm(body, self._options, self._engine.tokenizer, reading)
        with self._exchange(request, body, "chatcmpl") as exchange:
            exchange.hold(reading.held_bytes(body.n) if reading else 0, "n")
            prompt = await self._submit(exchange, body, rendered, params, body.add_special_tokens, images)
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
        with self._exchange(request, body, "cmpl") as exchange:
            for each in cast(list[str | list[int]], body.prompt if is_list else [body.prompt]):
                prompt = await self._submit(exchange, body, each, params, body.add_special_tokens)
                if body.echo:
                    if not isinstance(each, str) or body.truncate_prompt_tokens is not None:
                        each = await self._engine.detokenize(prompt.handle.prompt_token_ids)
                    exchange.set_echo(prompt, each)
            return self._respond(exchange, body, CompletionForm(body, self._options, self._engine.tokenizer))

    @contextlib.asynccontextmanager
    async def _read(self, request: Request, shape: type[B]) -> AsyncIterator[B]:
        reserve, stats = self._engine.reserve, self._engine.stats()
        is_idle = not (self.open_exchanges or stats.running or stats.waiting) and reserve.used < reserve.capacity // 8
        self._bodies_total = arrival = self._bodies_total + 1
        try:
            async with read_body(request, shape, reserve) as body:
                self._adapter_for(body)
                yield body
        except OverloadedError:
            if is_idle and arrival == self._bodies_total:  # it had the server to itself, so a retry would fail too
                raise StatusError(
                    413, "the request alone is more than the queue holds: split it into several"
                ) from None
            raise

    def _adapter_for(self, body: Body) -> LoRARequest | None:
        """None for the model itself."""
        if not body.model or body.model in self.model_names:
            return None
        if body.model not in self.adapters.by_name:
            raise unknown_model(body.model, [*self.model_names, *self.adapters.by_name])
        return self.adapters.by_name[body.model]

    def _params(self, body: GenerationRequest, max_tokens: int | None, chosen: dict[str, Any]) -> SamplingParams:
        """The route's choices come first, then the request's fields, then the model's defaults."""
        given = {name: getattr(body, name) for name in _SAMPLING_FIELDS & body.model_fields_set}
        if structure := body.structure():
            given["structured_outputs"] = structure[1]
        defaults = self._engine.default_sampling_params
        limit: dict[str, Any] = {"max_tokens": max_tokens or defaults.get("max_tokens")}
        kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**defaults | limit | given | chosen, output_kind=kind)

    async def _render(self, body: Conversation) -> str | Sequence[int]:
        if body.chat_template is not None and not self._options.trust_request_chat_template:
            raise InputError("chat_template needs a server started with --trust-request-chat-template", "chat_template")
        effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
        return await self._engine.render_chat(
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=body.tools,
            documents=body.documents,
            chat_template=body.chat_template,
            chat_template_kwargs=self._options.default_chat_template_kwargs | effort | body.chat_template_kwargs,
        )

    @contextlib.contextmanager
    def _exchange(self, request: Request, body: GenerationRequest, prefix: str) -> Iterator[Exchange]:
        """Closed here if the block fails, and otherwise by its response."""
        reply_id = f"{prefix}-{given_request_id(request.headers) or body.request_id or uuid.uuid4().hex}"
        exchange = Exchange(reply_id, body.n, self._engine.reserve, self._metrics, self.open_exchanges)
        try:
            yield exchange
        except BaseException:
            exchange.close()
            raise

    async def _submit(
        self,
        exchange: Exchange,
        body: GenerationRequest,
        given: str | Sequence[int],
        params: SamplingParams,
        add_special_tokens: bool,
        images: Sequence[object] = (),
    ) -> Submitted:
        if self._options.enable_log_requests:  # repr keeps a prompt from forging lines or driving the terminal
            logger.info("Request %r: prompt %r, %r", exchange.id, given[: self._options.max_log_len], params)
        prompt = as_prompt(given, images, body.cache_salt)
        side, adapter = body.truncation_side, self._adapter_for(body)
        try:
            handle = await self._engine.submit(
                prompt,
                params,
                exchange.id,
                body.priority,
                add_special_tokens=add_special_tokens,
                truncation_side=side,
                lora_request=adapter,
            )
        except InputError as error:
            if error.param == "structured_outputs":  # the engine's one name for every grammar
                error.param = structure[0] if (structure := body.structure()) else "tools"
            raise
        return exchange.add(handle)

    def _respond(self, exchange: Exchange, body: GenerationRequest, form: Form) -> Response:
        options, wishes = self._options, body.stream_options or StreamOptions()
        reply = Reply(
            exchange,
            form,
            body.model if body.model and body.model not in self.model_names else self.model_names[0],
            usage_at_end=bool(wishes.include_usage or options.enable_force_include_usage),
            usage_in_every_event=bool(wishes.include_usage and wishes.continuous_usage_stats),
            usage_details=options.enable_prompt_tokens_details,
            keep_alive_seconds=options.sse_keep_alive_interval,
        )
        return WatchedResponse(reply.stream if body.stream else reply.whole, exchange.close)
