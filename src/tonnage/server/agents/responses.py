"""The routes of OpenAI's Responses API."""

import uuid
from typing import Any

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response

from tonnage.core.budget import Lease
from tonnage.core.errors import InputError, PromptTooLongError
from tonnage.server.agents.response_store import Record, ResponseStore
from tonnage.server.agents.responses_reply import ResponseWriter
from tonnage.server.agents.responses_request import ResponsesRequest
from tonnage.server.http.errors import StatusError
from tonnage.server.http.json_stream import Encoded
from tonnage.server.http.middleware import key_index
from tonnage.server.http.streaming import json_response
from tonnage.server.protocol.route import ENDPOINTS, Route
from tonnage.server.serving.body import parsing_bytes
from tonnage.server.serving.chat import ChatService
from tonnage.server.serving.request_context import RequestContext
from tonnage.server.serving.state import ServerState

# A chat request's fields, under their names here.
_PARAMS = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens", "response_format": "text"}


class ResponsesRoutes:
    """The handlers of /v1/responses and /v1/responses/{id}."""

    def __init__(self, server: ServerState) -> None:
        self._server = server
        self._chats = ChatService(server)
        is_stored = server.server_args.store_responses and server.engine.model_config.serves("generate")
        self._store = ResponseStore(server.engine.reserve) if is_stored else None

    def routes(self) -> list[Route]:
        return [
            *ENDPOINTS["responses"].routes(self.create_response, ResponsesRequest),
            Route("GET", "/v1/responses/{response_id}", self.get_response),
            Route("DELETE", "/v1/responses/{response_id}", self.delete_response),
        ]

    async def create_response(self, request: Request) -> Response:
        """Answer a conversation in OpenAI's Responses API, whole or as server-sent events."""
        server, response_id = self._server, uuid.uuid4().hex
        async with server.read(request, ResponsesRequest) as body:
            with (
                server.engine.reserve.lease(0) as lease,
                server.open_request(RequestContext, request, "resp", body.request_id or response_id) as ctx,
            ):
                history = None
                if body.previous_response_id is not None:
                    history = self._stored(request, body.previous_response_id, "previous_response_id").previous
                chat, tools = body.to_chat(_items_of(history, lease))
                writer = ResponseWriter(ctx, f"resp_{response_id}", body, tools, server)
                try:
                    reply = await self._chats.start(ctx, chat)
                except PromptTooLongError as error:
                    if not body.stream:
                        raise _overflow(error, body) from None
                    return writer.refusal(_overflow(error, body))  # Codex reads this code only in a stream
                except InputError as error:
                    error.param = _PARAMS.get(error.param or "", error.param)
                    raise
                if self._store and body.store:
                    writer.store_in(self._store, history, to_json(body.items, inf_nan_mode="null"))
                return writer.response(reply, body.stream, server.server_args.sse_keep_alive_interval)

    async def get_response(self, request: Request) -> Response:
        """A stored response. It needs --store-responses."""
        held = [self._stored(request, request.path_params["response_id"], "response_id")]
        return json_response(Encoded(held[0].data), held.clear)

    async def delete_response(self, request: Request) -> Response:
        """Forget a stored response. Those that continue it keep their history."""
        response_id = request.path_params["response_id"]
        self._stored(request, response_id, "response_id")
        self._require_store("response_id").delete(key_index(request), response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True}, lambda: None)

    def _require_store(self, param: str) -> ResponseStore:
        if self._store is None:
            remedy = "start the server with --store-responses, or send the whole conversation as input"
            raise InputError(f"{param} needs stored responses, and this server keeps none: {remedy}", param)
        return self._store

    def _stored(self, request: Request, response_id: str, param: str) -> Record:
        response = self._require_store(param).get(key_index(request), response_id)
        if response is None:
            raise StatusError(
                404,
                f"the response {response_id[:256]!r} is not stored, or has made room for newer ones: "
                "send the whole conversation as input",
                param,
                "previous_response_not_found" if param == "previous_response_id" else None,
            )
        return response


def _items_of(history: Record | None, lease: Lease) -> list[Any]:
    items = []
    for data in history.chain() if history else ():
        lease.resize(lease.amount + parsing_bytes(data, ResponsesRequest), "previous_response_id")
        items += from_json(data, cache_strings=False)
    return items


def _overflow(error: PromptTooLongError, body: ResponsesRequest) -> StatusError:
    """`truncation: "auto"` matters only here, so only here is it refused."""
    remedy = "Shorten it" + ('; truncation: "auto" is not supported.' if body.truncation == "auto" else ".")
    message = (
        f"This model's maximum context length is {error.max_tokens} tokens. However, your input has "
        f"{error.prompt_tokens} tokens, which leaves no room for a reply. {remedy}"
    )
    return StatusError(400, message, "input", "context_length_exceeded")
