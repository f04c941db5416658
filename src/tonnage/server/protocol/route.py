"""The rows of the table of routes, and the paths that need a certain kind of model."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from tonnage.server.protocol.requests import Body

Handler = Callable[[Request], Awaitable[Response]]


class Route(NamedTuple):
    """A method and a path, with their handler."""

    method: str
    path: str
    handler: Handler  # its docstring describes the route in /docs
    bodies: tuple[type[Body], ...] = ()  # it takes any one of them
    is_upload: bool = False  # the body is a form with a file, and not JSON


class Endpoint(NamedTuple):
    """Paths that run the model. A model that lacks the task refuses them, and their handler is never imported."""

    task: str | None  # None is any pooling task
    paths: tuple[str, ...]

    def routes(self, handler: Handler, *bodies: type[Body]) -> list[Route]:
        return [Route("POST", path, handler, bodies, is_upload=self.task == "transcription") for path in self.paths]


ENDPOINTS = {
    "chat": Endpoint("generate", ("/v1/chat/completions",)),
    "completions": Endpoint("generate", ("/v1/completions",)),
    "responses": Endpoint("generate", ("/v1/responses",)),
    "messages": Endpoint("generate", ("/v1/messages",)),
    "count_tokens": Endpoint("generate", ("/v1/messages/count_tokens",)),
    "embeddings": Endpoint("embed", ("/v1/embeddings",)),
    "pooling": Endpoint(None, ("/pooling",)),
    "classify": Endpoint("classify", ("/classify",)),
    "score": Endpoint("score", ("/score", "/v1/score")),
    "rerank": Endpoint("score", ("/rerank", "/v1/rerank", "/v2/rerank")),
    "transcriptions": Endpoint("transcription", ("/v1/audio/transcriptions",)),
    "translations": Endpoint("transcription", ("/v1/audio/translations",)),
}
