"""The server's shared state, and what every route does first: read the body, find the model, open a context."""

import contextlib
import hashlib
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TypeVar

from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.requests import Request

from tonnage.config.server_args import ServerArgs
from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.api.prompts import as_prompt
from tonnage.core.errors import InputError, OverloadedError
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.engine.inputs.prompt_encoder import checked_cache_salt
from tonnage.server.http.errors import StatusError
from tonnage.server.http.middleware import given_request_id, key_index
from tonnage.server.protocol.requests import Body, CachedBody, Conversation
from tonnage.server.serving.body import B, read_body
from tonnage.server.serving.lora import LoraRegistry
from tonnage.server.serving.metrics import Metrics
from tonnage.server.serving.parser_flags import with_tool_parser
from tonnage.server.serving.request_context import RequestContext
from tonnage.server.serving.tool_choice import nested
from tonnage.text.chat.messages import ChatInput

E = TypeVar("E", bound=RequestContext)


class ServerState:
    """The engine, flags, metrics, adapters and open requests of one server."""

    def __init__(self, engine: AsyncLLMEngine, server_args: ServerArgs) -> None:
        self.engine = engine
        self.server_args = with_tool_parser(server_args, engine.reasoning_parser, engine.chat_template)
        self.metrics = Metrics(engine)
        self.registry = CollectorRegistry()  # all that /metrics shows
        self.registry.register(self.metrics)
        ProcessCollector(registry=self.registry)
        self.model_names: Sequence[str] = engine.args.model_names
        self.adapters = LoraRegistry(engine)
        self.open_requests: dict[RequestContext, None] = {}  # oldest first
        self._bodies_total = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request, shape: type[B]) -> AsyncIterator[B]:
        """A JSON body that names a model of this server, or none."""
        reserve, stats = self.engine.reserve, self.engine.stats()
        is_idle = not (self.open_requests or stats.running or stats.waiting) and reserve.used < reserve.capacity // 8
        self._bodies_total = arrival = self._bodies_total + 1
        try:
            async with read_body(request, shape, self.engine) as body:
                self.adapter_for(body)
                if isinstance(body, CachedBody) and len(self.server_args.api_key) > 1:
                    body.cache_salt = _salt_of_key(key_index(request), body.cache_salt)
                yield body
        except OverloadedError:
            if is_idle and arrival == self._bodies_total:  # it had the server to itself, so a retry would fail too
                raise StatusError(
                    413, "the request alone is more than the queue holds: split it into several"
                ) from None
            raise

    def adapter_for(self, body: Body) -> LoRARequest | None:
        """None for the model itself. A name that is neither gets a 404."""
        if not body.model or body.model in self.model_names:
            return None
        if body.model not in self.adapters.by_name and not self.server_args.takes_any_model_name:
            raise self.unknown_model(body.model)
        return self.adapters.by_name.get(body.model)

    def model_name_for(self, body: Body) -> str:
        """The name that a reply has: an adapter's, or the model's first."""
        return body.model if body.model and body.model not in self.model_names else self.model_names[0]

    def unknown_model(self, name: str) -> StatusError:
        served = ", ".join([*self.model_names, *self.adapters.by_name])
        return StatusError(404, f"the model {name[:256]!r} does not exist; this server has {served}", "model")

    def chat_input(self, body: Conversation) -> ChatInput:
        """A request's variables win over its `reasoning_effort`, and that over the server's defaults."""
        server_args = self.server_args
        if body.chat_template is not None and not server_args.trust_request_chat_template:
            raise InputError("chat_template needs a server started with --trust-request-chat-template", "chat_template")
        effort: dict[str, object] = {}
        if body.reasoning_effort is not None:
            effort = {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
        return ChatInput(
            body.messages,
            [*map(nested, body.tools or ())],
            body.documents,
            body.add_generation_prompt,
            body.continue_final_message,
            body.chat_template,
            server_args.default_chat_template_kwargs | effort | body.chat_template_kwargs,
            server_args.tool_call_parser,
            is_agent=body.is_agent,
        )

    async def render(self, body: Conversation) -> str | Sequence[int]:
        return await self.engine.render_chat(self.chat_input(body))

    async def tokenize_chat(self, body: Conversation) -> Sequence[int]:
        """The tokens of a conversation's prompt, with those of its images."""
        engine, adds = self.engine, body.add_special_tokens
        async with engine.images.holding(body.messages, engine.reserve) as images:
            prompt = await self.render(body)
            if images:
                return await engine.expand(as_prompt(prompt, images), add_special_tokens=adds)
            return await engine.tokenize(prompt, add_special_tokens=adds) if isinstance(prompt, str) else prompt

    @contextlib.contextmanager
    def open_request(
        self, kind: type[E], request: Request, prefix: str, request_id: str | None = None, n: int = 1
    ) -> Iterator[E]:
        """Closed here if the block fails, and otherwise by its response."""
        reply_id = f"{prefix}-{given_request_id(request.headers) or request_id or uuid.uuid4().hex}"
        ctx = kind(reply_id, key_index(request), n, self.engine.reserve, self.metrics, self.open_requests)
        try:
            yield ctx
        except BaseException:
            ctx.close()
            raise


def _salt_of_key(index: int | None, given: str | None) -> str:
    """A cache hit would tell the holder of one key what the holder of another has sent."""
    return hashlib.sha256(f"{index}/{checked_cache_salt(given) or ''}".encode()).hexdigest()
