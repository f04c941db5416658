"""A generation's reply, whole or as server-sent events."""

import asyncio
import functools
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tonnage.server.http.streaming import EventStream, send_error, send_events, send_json
from tonnage.server.routes.choices import ResponseFormatter
from tonnage.server.serving.request_context import RequestContext, SubmittedPrompt

# vLLM sends these. The OpenAI client raises AttributeError for a field of vLLM's own that is absent.
_NULL_FIELDS = dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params"))


@dataclass
class GenerationResponse:
    """The response to a chat or completion request: it reads the engine's outputs, and sends them."""

    ctx: RequestContext
    formatter: ResponseFormatter
    model_name: str
    usage_at_end: bool
    usage_in_every_event: bool
    usage_details: bool
    keep_alive_seconds: float

    async def whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        ctx = self.ctx
        try:
            deltas = [delta for prompt in ctx.prompts async for delta in ctx.deltas(prompt)]
        except Exception as error:
            return await send_error(error, scope, receive, send)
        reply = {**self._envelope, "choices": map(self.formatter.choice, deltas), "usage": self._usage()}
        await send_json(send, reply | _NULL_FIELDS | self.formatter.extras(ctx.prompts[0]))

    async def stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_events(send, self._forward_all, self.keep_alive_seconds)

    @functools.cached_property
    def _envelope(self) -> dict[str, Any]:
        ctx, name = self.ctx, self.formatter.object_name
        return {"id": ctx.id, "object": name, "created": int(ctx.created), "model": self.model_name}

    def _usage(self) -> dict[str, Any]:
        return self.ctx.usage().for_openai(self.usage_details)

    async def _forward_all(self, events: EventStream) -> None:
        first, *others = self.ctx.prompts
        await (self._forward_together(events) if others else self._forward(first, events))
        if self.usage_at_end:
            await events.send({**self._envelope, "choices": [], "usage": self._usage()})

    async def _forward_together(self, events: EventStream) -> None:
        tasks = [asyncio.create_task(self._forward(prompt, events)) for prompt in self.ctx.prompts]
        try:
            await asyncio.gather(*tasks)
        except Exception:
            await events.turn.acquire()  # so that no prompt is cut off in the middle of an event
            raise
        finally:
            for task in tasks:
                task.cancel()

    async def _forward(self, prompt: SubmittedPrompt, events: EventStream) -> None:
        extras = self.formatter.extras(prompt)
        async for delta in self.ctx.deltas(prompt):
            async with events.turn:
                event = {**self._envelope, "choices": [self.formatter.choice(delta)], **extras}
                extras = {}
                if self.usage_in_every_event:
                    event["usage"] = self._usage()
                if self.formatter.is_plain:
                    await events.write(b"data: %b\n\n" % to_json(event))
                else:
                    await events.write_large(event)
