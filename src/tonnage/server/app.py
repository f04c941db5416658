"""The table of routes, and the middleware around it."""

import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from tonnage.core.errors import TonnageError
from tonnage.core.version import VERSION
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.engine.speech_engine import SpeechEngine
from tonnage.server.errors import error_response
from tonnage.server.metrics import Metrics
from tonnage.server.middleware import RequireKey, SendRequestId
from tonnage.server.options import ServerOptions
from tonnage.server.pooling import PoolingInference
from tonnage.server.pooling_protocol import (
    ClassifyRequest,
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from tonnage.server.protocol import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    LoadAdapterRequest,
    TokenizeRequest,
    UnloadAdapterRequest,
)
from tonnage.server.status import Status

_SCORE_PATHS, _RERANK_PATHS = ("/score", "/v1/score"), ("/rerank", "/v1/rerank", "/v2/rerank")
_BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
    "/v1/load_lora_adapter": LoadAdapterRequest,
    "/v1/unload_lora_adapter": UnloadAdapterRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/pooling": PoolingRequest,
    "/classify": ClassifyRequest,
    **dict.fromkeys(_SCORE_PATHS, ScoreRequest),
    **dict.fromkeys(_RERANK_PATHS, RerankRequest),
}
_INVOKED = (ChatRequest, CompletionRequest, PoolingRequest, ScoreRequest, RerankRequest)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The routes read their own bodies, within the reserve, so FastAPI cannot see their shapes."""
        if self.openapi_schema is not None:
            return self.openapi_schema
        document = super().openapi()
        shapes = [(shape, "validation") for shape in _BODIES.values()]
        references, schemas = models_json_schema(shapes, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
        for path, shape in _BODIES.items():
            content = {"application/json": {"schema": references[shape, "validation"]}}
            document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
        either = {"anyOf": [references[shape, "validation"] for shape in _INVOKED]}
        content = {"application/json": {"schema": either}}
        document["paths"]["/invocations"]["post"]["requestBody"] = {"required": True, "content": content}
        key = {"type": "http", "scheme": "bearer"}
        document["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"key": key}}
        document["security"] = [{"key": []}, {}]
        return document


def create_app(engine: AsyncLLMEngine, options: ServerOptions) -> FastAPI:
    metrics = Metrics(engine)
    inference = PoolingInference(engine, options, metrics)
    status = Status(engine, inference, metrics)
    routes: list[tuple[str, str, Callable[..., Awaitable[Response]]]] = [
        ("POST", "/v1/chat/completions", inference.chat_completion),
        ("POST", "/v1/completions", inference.completion),
        ("POST", "/v1/embeddings", inference.embeddings),
        ("POST", "/pooling", inference.pooling),
        ("POST", "/classify", inference.classify),
        *(("POST", path, inference.score) for path in _SCORE_PATHS),
        *(("POST", path, inference.rerank) for path in _RERANK_PATHS),
        ("POST", "/invocations", inference.invocation),
        ("GET", "/v1/models", status.models),
        ("POST", "/v1/load_lora_adapter", inference.adapters.load),
        ("POST", "/v1/unload_lora_adapter", inference.adapters.unload),
        ("POST", "/tokenize", inference.tokenize),
        ("POST", "/detokenize", inference.detokenize),
        ("GET", "/health", status.health),
        ("GET", "/ping", status.health),
        ("POST", "/ping", status.health),
        ("GET", "/load", status.load),
        ("GET", "/version", status.version),
        ("GET", "/metrics", status.metrics),
        ("GET", "/memory", status.memory),
    ]
    app = _App(
        title="Tonnage",
        version=VERSION,
        openapi_url=None if options.disable_fastapi_docs else "/openapi.json",
        redoc_url=None,
        exception_handlers=dict.fromkeys((TonnageError, HTTPException, Exception), _answer_error),
    )
    app.root_path = options.root_path.rstrip("/")  # uvicorn's would double the prefix if the proxy left it on
    for method, path, endpoint in routes:
        app.add_api_route(path, endpoint, methods=[method])
    if isinstance(engine, SpeechEngine):
        from tonnage.server.transcriptions import Transcriptions  # needs the audio extra

        Transcriptions(engine, options, metrics, inference.model_names, inference.open_exchanges).add_routes(app)
    else:

        async def refuse_audio(request: Request) -> Response:
            raise engine.model_config.refusal("transcription", request.scope["route"].path)

        for path in ("/v1/audio/transcriptions", "/v1/audio/translations"):
            app.add_api_route(path, refuse_audio, methods=["POST"], include_in_schema=False)

    # The last one added is the outermost: a browser's preflight request carries no key.
    if options.api_key:
        app.add_middleware(RequireKey, options.api_key)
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
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    response = error_response(error)
    traceback.clear_frames(error.__traceback__)  # they hold the body, whose lease has ended
    return response
