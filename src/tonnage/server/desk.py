"""What every route does with a request before its own work: read the body, find the model, open an exchange."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TypeVar

from starlette.requests import Request

from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.lora_request import LoRARequest
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.adapters import NamedAdapters
from tonnage.server.body import B, read_body
from tonnage.server.errors import StatusError
from tonnage.server.exchange import Exchange
from tonnage.server.metrics import Metrics
from tonnage.server.middleware import given_request_id
from tonnage.server.options import ServerOptions
from tonnage.server.protocol import Body, Conversation

E = TypeVar("E", bound=Exchange)


class Desk:
    """One for each server."""

    def __init__(self, engine: AsyncLLMEngine, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        self.metrics = Metrics(engine)
        self.model_names: Sequence[str] = engine.args.model_names
        self.adapters = NamedAdapters(engine)
        self.open_exchanges: dict[Exchange, None] = {}  # oldest first
        self._bodies_total = 0

    @contextlib.asynccontextmanager
    async def read(self, request: Request, shape: type[B]) -> AsyncIterator[B]:
        """A JSON body that names a model of this server, or none."""
        reserve, stats = self.engine.reserve, self.engine.stats()
        is_idle = not (self.open_exchanges or stats.running or stats.waiting) and reserve.used < reserve.capacity // 8
        self._bodies_total = arrival = self._bodies_total + 1
        try:
            async with read_body(request, shape, self.engine) as body:
                self.adapter_for(body)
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
        if body.model not in self.adapters.by_name:
            served = ", ".join([*self.model_names, *self.adapters.by_name])
            raise StatusError(404, f"the model {body.model!r} does not exist; this server has {served}", "model")
        return self.adapters.by_name[body.model]

    async def render(self, body: Conversation) -> str | Sequence[int]:
        if body.chat_template is not None and not self.options.trust_request_chat_template:
            raise InputError("chat_template needs a server started with --trust-request-chat-template", "chat_template")
        effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
        return await self.engine.render_chat(
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            tools=body.tools,
            documents=body.documents,
            chat_template=body.chat_template,
            chat_template_kwargs=self.options.default_chat_template_kwargs | effort | body.chat_template_kwargs,
        )

    @contextlib.contextmanager
    def exchange(
        self, kind: type[E], request: Request, prefix: str, request_id: str | None = None, n: int = 1
    ) -> Iterator[E]:
        """Closed here if the block fails, and otherwise by its response."""
        reply_id = f"{prefix}-{given_request_id(request.headers) or request_id or uuid.uuid4().hex}"
        exchange = kind(reply_id, n, self.engine.reserve, self.metrics, self.open_exchanges)
        try:
            yield exchange
        except BaseException:
            exchange.close()
            raise
