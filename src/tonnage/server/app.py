"""The table of routes, and the middleware around it.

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

from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import TonnageError
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.http.errors import error_response
from tonnage.server.http.middleware import CheckAccess, SendRequestId, SetRootPath
from tonnage.server.protocol.route import Route
from tonnage.server.routes.completions import CompletionRoutes
from tonnage.server.routes.status import StatusRoutes
from tonnage.server.routes.tokenize import TokenizeRoutes
from tonnage.server.serving.state import ServerState

# What each path needs of the model; None is any pooling task.
_TASKS = {
    "/v1/chat/completions": "generate",
    "/v1/completions": "generate",
    "/v1/embeddings": "embed",
    "/pooling": None,
    "/classify": "classify",
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), "score"),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), "transcription"),
}


def create_app(engine: AsyncLLMEngine, options: ServerArgs) -> Starlette:
    server, config = ServerState(engine, options), engine.model_config
    routes = [
        *CompletionRoutes(server).routes(),
        *TokenizeRoutes(server).routes(),
        *server.adapters.routes(),
        *StatusRoutes(server).routes(),
    ]
    if config.pooler:
        routes = [*_pooling_routes(server), *routes]
    if config.transcribes:
        from tonnage.server.routes.transcriptions import TranscriptionRoutes  # needs the audio extra

        routes += TranscriptionRoutes(server).routes()
    refusals = [_refusal(server, path, task) for path, task in _TASKS.items() if not config.serves(task)]

    app = Starlette(exception_handlers=dict.fromkeys((TonnageError, HTTPException, Exception), _answer_error))
    for route in (*refusals, *routes):  # the first that matches answers
        app.add_route(route.path, route.endpoint, [route.method])
    if not options.disable_fastapi_docs:
        docs = _Docs(lambda: routes if config.pooler else [*routes, *_pooling_routes(server)])
        for path in ("/docs", "/openapi.json"):
            app.router.routes.append(routing.Route(path, docs, methods=["GET"]))

    # The last one added is the outermost: a browser's preflight request carries no key.
    app.add_middleware(CheckAccess, options.api_key, options.allowed_origins)
    if options.enable_request_id_headers:
        app.add_middleware(SendRequestId)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    if root_path := options.root_path.rstrip("/"):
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


async def _answer_error(request: Request, error: Exception) -> Response:
    response = error_response(error)
    traceback.clear_frames(error.__traceback__)  # they hold the body, whose lease has ended
    return response
