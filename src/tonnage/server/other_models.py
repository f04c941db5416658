"""vLLM's routes for kinds of model that Tonnage does not run. A client learns that, and not just "not found"."""

from starlette.requests import Request
from starlette.responses import Response

from tonnage.core.errors import InputError

_PATHS_BY_KIND = {
    "a speech recognition model": ("/v1/audio/transcriptions", "/v1/audio/translations"),
}
NEEDED_MODELS = {path: kind for kind, paths in _PATHS_BY_KIND.items() for path in paths}


async def refuse(request: Request) -> Response:
    path = request.scope["route"].path
    raise InputError(
        f"{path} needs {NEEDED_MODELS[path]}, and Tonnage runs only models that generate text: "
        "use /v1/chat/completions or /v1/completions",
        "model",
    )
