"""The ASGI app: the table of routes, and the middleware around it.

Starlette serves it. The code of a route that the model lacks, and FastAPI, are imported only when /docs is asked for.
"""

import asyncio
import traceback
from collections.abc import Callable

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tonnage.core.errors import InputError, TonnageError
from tonnage.server.agents.messages import MessagesRoutes
from tonnage.server.agents.responses import ResponsesRoutes
from tonnage.server.http.errors import error_response
from tonnage.server.http.http_metrics import CountRequests
from tonnage.server.http.middleware import CheckAccess, SendRequestId, SetRootPath
from tonnage.server.protocol.route import ENDPOINTS, Route
from tonnage.server.routes.completions import CompletionRoutes
from tonnage.server.routes.status import StatusRoutes
from tonnage.server.routes.tokenize import TokenizeRoutes
from tonnage.server.serving.state import ServerState

_UNSUPPORTED = {
    "/v1/chat/completions/batch": "send the conversations at once, a request each",
    "/v1/responses/compact": "shorten the history in the client",
    "/v1/responses/input_tokens": "read the count in a response's usage",
}


def create_app(server: ServerState) -> Starlette:
    server_args, config = server.server_args, server.engine.model_config
    routes = [
        *CompletionRoutes(server).routes(),
        *ResponsesRoutes(server).routes(),
        *MessagesRoutes(server).routes(),
        *TokenizeRoutes(server).routes(),
        *server.adapters.routes(),
        *StatusRoutes(server).routes(),
    ]
    if config.pooler:
        routes = [*_pooling_routes(server), *routes]
    if config.transcribes:
        from tonnage.server.routes.transcriptions import TranscriptionRoutes  # needs the audio extra

        routes += TranscriptionRoutes(server).routes()
    unserved = [endpoint for endpoint in ENDPOINTS.values() if not config.serves(endpoint.task)]
    refusals = [_refusal(server, path, endpoint.task) for endpoint in unserved for path in endpoint.paths]
    refusals += [_unsupported(path, remedy) for path, remedy in _UNSUPPORTED.items()]

    app = Starlette(exception_handlers=dict.fromkeys((TonnageError, HTTPException, Exception), _answer_error))
    for route in (*refusals, *routes):  # the first that matches answers
        app.add_route(route.path, route.handler, [route.method])
    if not server_args.disable_fastapi_docs:
        docs = _Docs(lambda: routes if config.pooler else [*routes, *_pooling_routes(server)])
        for path in ("/docs", "/openapi.json"):
            app.router.routes.append(routing.Route(path, docs, methods=["GET"]))

    # The last one added is the outermost: a browser's preflight request carries no key.
    app.add_middleware(CheckAccess, server_args.api_key, server_args.allowed_origins, server_args.public_metrics)
    app.add_middleware(CountRequests, server.registry)
    if server_args.enable_request_id_headers:
        app.add_middleware(SendRequestId)
    if server_args.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=server_args.allowed_origins,
            allow_methods=server_args.allowed_methods,
            allow_headers=server_args.allowed_headers,
            allow_credentials=server_args.allow_credentials,
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    if root_path := server_args.root_path.rstrip("/"):
        app.add_middleware(SetRootPath, root_path)
    return app


class _Docs:
    """Built for the first reader, off the event loop."""

    def __init__(self, routes: Callable[[], list[Route]]) -> None:
        self._routes = routes
        self._app: ASGIApp | None = None
        self._building = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._building:
            self._app = self._app or await asyncio.to_thread(self._build)
        await self._app(scope, receive, send)

    def _build(self) -> ASGIApp:
        from tonnage.server.openapi import docs_app

        return docs_app(self._routes())


def _pooling_routes(server: ServerState) -> list[Route]:
    from tonnage.server.routes.pooling import PoolingRoutes

    return PoolingRoutes(server).routes()


def _refusal(server: ServerState, path: str, task: str | None) -> Route:
    async def refuse(request: Request) -> Response:
        raise server.engine.model_config.refusal(task, path)

    return Route("POST", path, refuse)


def _unsupported(path: str, remedy: str) -> Route:
    async def refuse(request: Request) -> Response:
        raise InputError(f"{path} is not supported: {remedy}")

    return Route("POST", path, refuse)


async def _answer_error(request: Request, error: Exception) -> Response:
    response = error_response(error, request.scope["path"])
    traceback.clear_frames(error.__traceback__)  # they hold the body, whose lease has ended
    return response
