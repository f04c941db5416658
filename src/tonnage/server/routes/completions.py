"""The routes that generate text."""

from collections.abc import Sequence
from typing import Any, cast

from starlette.requests import Request
from starlette.responses import Response

from tonnage.core.api.prompts import as_prompt
from tonnage.engine.frontend.admission import min_request_bytes
from tonnage.server.http.errors import StatusError
from tonnage.server.http.streaming import WatchedResponse
from tonnage.server.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Invocation,
    StreamOptions,
)
from tonnage.server.protocol.route import ENDPOINTS, Route
from tonnage.server.routes.choices import ChatFormatter, CompletionFormatter, ResponseFormatter
from tonnage.server.routes.replies import GenerationResponse
from tonnage.server.serving.chat import ChatService
from tonnage.server.serving.generation import sampling_params, submit
from tonnage.server.serving.request_context import PROMPT_BYTES, RequestContext
from tonnage.server.serving.state import ServerState

_COMPLETION_TOKENS = 16  # OpenAI's default


class CompletionRoutes:
    """The handlers of /v1/chat/completions, /v1/completions and /invocations."""

    def __init__(self, server: ServerState) -> None:
        self._server, self._engine, self._server_args = server, server.engine, server.server_args
        self._chats = ChatService(server)

    def routes(self) -> list[Route]:
        return [
            *ENDPOINTS["chat"].routes(self.chat_completion, ChatRequest),
            *ENDPOINTS["completions"].routes(self.completion, CompletionRequest),
            Route("POST", "/invocations", self.invocation, (ChatRequest, CompletionRequest)),
        ]

    async def chat_completion(self, request: Request) -> Response:
        """Answer a conversation, whole or as server-sent events."""
        async with self._server.read(request, ChatRequest) as body:
            return await self._chat(request, body)

    async def completion(self, request: Request) -> Response:
        """Continue one prompt or several, each a text or token ids."""
        async with self._server.read(request, CompletionRequest) as body:
            return await self._complete(request, body)

    async def invocation(self, request: Request) -> Response:
        """SageMaker's one route: takes the body of any other route that the model serves."""
        self._engine.model_config.require("generate", "/invocations")
        async with self._server.read(request, Invocation) as body:
            if isinstance(body, ChatRequest):
                return await self._chat(request, body)
            return await self._complete(request, cast(CompletionRequest, body))

    async def _chat(self, request: Request, body: ChatRequest) -> Response:
        with self._server.open_request(RequestContext, request, "chatcmpl", body.request_id, body.n) as ctx:
            reply = await self._chats.start(ctx, body)
            return self._respond(ctx, body, ChatFormatter(body, self._server_args, self._engine.tokenizer, reply))

    async def _complete(self, request: Request, body: CompletionRequest) -> Response:
        chosen: dict[str, Any] = {"logprobs": body.logprobs}
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            counts = (body.logprobs or 0, body.prompt_logprobs or 0)
            chosen["prompt_logprobs"] = -1 if -1 in counts else max(counts)
        defaults = self._engine.default_sampling_params | {"max_tokens": _COMPLETION_TOKENS}
        params = sampling_params(body, defaults, **chosen)
        is_list = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        prompts = cast(list[str | list[int]], body.prompt if is_list else [body.prompt])
        self._require_room(len(prompts), body.n)
        with self._server.open_request(RequestContext, request, "cmpl", body.request_id, body.n) as ctx:
            for each in prompts:
                given = as_prompt(each, cache_salt=body.cache_salt)
                prompt = await submit(self._server, ctx, body, given, params, body.add_special_tokens)
                if body.echo:
                    ctx.set_echo(prompt, await self._echo(body, each, prompt.handle.prompt_token_ids))
            return self._respond(ctx, body, CompletionFormatter(body, self._server_args, self._engine.tokenizer))

    async def _echo(self, body: CompletionRequest, given: str | list[int], tokens: Sequence[int]) -> str:
        """The prompt as the model saw it, without the BOS that was added to a text."""
        if isinstance(given, str):
            if body.truncate_prompt_tokens is None:
                return given
            added = self._engine.tokenizer.framing[0] if body.add_special_tokens else []
            if list(tokens[: len(added)]) == added:
                tokens = tokens[len(added) :]
        return await self._engine.detokenize(tokens)

    def _require_room(self, prompts: int, n: int) -> None:
        """Refuses too many prompts before the first is tokenized. A lone prompt's `n` is the engine's to refuse."""
        by_memory = self._engine.reserve.capacity_bytes // (min_request_bytes(n) + PROMPT_BYTES)
        by_count = self._engine.args.max_num_queued_reqs // n
        if prompts > max(1, min(by_memory, by_count)):
            bound = "memory" if by_memory < by_count else "--max-num-queued-reqs"
            raise StatusError(
                413,
                f"the request alone is more than the queue holds: it has {prompts:,} prompts, and {bound} allows "
                f"{min(by_memory, by_count):,} at most; split it into several",
                "prompt",
            )

    def _respond(self, ctx: RequestContext, body: GenerationRequest, formatter: ResponseFormatter) -> Response:
        server_args, wishes = self._server_args, body.stream_options or StreamOptions()
        is_forced = server_args.enable_force_include_usage
        reply = GenerationResponse(
            ctx,
            formatter,
            self._server.model_name_for(body),
            usage_at_end=is_forced or bool(wishes.include_usage),
            usage_in_every_event=is_forced or bool(wishes.include_usage and wishes.continuous_usage_stats),
            usage_details=server_args.enable_prompt_tokens_details,
            keep_alive_seconds=server_args.sse_keep_alive_interval,
        )
        return WatchedResponse(reply.stream if body.stream else reply.whole, ctx.close)
