"""The adapters that a server knows by name, and the routes that change them."""

import os

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tonnage.config.flag_values import SWITCH_WORDS
from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.errors import InputError
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.engine.inputs.lora import MAX_ADAPTERS
from tonnage.server.http.errors import StatusError
from tonnage.server.protocol.requests import LoadAdapterRequest, UnloadAdapterRequest
from tonnage.server.protocol.route import Route
from tonnage.server.serving.body import read_body

_PERMISSION = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


class LoraRegistry:
    """The served LoRA adapters by name, with the handlers that load and unload them."""

    def __init__(self, engine: AsyncLLMEngine) -> None:
        self._engine = engine
        self.by_name = {module.name: module for module in engine.args.lora_modules or ()}

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/load_lora_adapter", self.load, (LoadAdapterRequest,)),
            Route("POST", "/v1/unload_lora_adapter", self.unload, (UnloadAdapterRequest,)),
        ]

    async def load(self, request: Request) -> Response:
        """Serve the adapter in a folder, or on the Hub, under a name."""
        _require_permission()
        async with read_body(request, LoadAdapterRequest, self._engine) as body:
            adapter = LoRARequest(body.lora_name, 1, body.lora_path)
            await self._engine.add_lora(adapter)
            if adapter.name in self._engine.args.model_names or (
                adapter.name in self.by_name and not body.load_inplace
            ):
                raise InputError(f"the name {adapter.name!r} is taken: unload it first, or choose another", "lora_name")
            if adapter.name not in self.by_name and len(self.by_name) >= MAX_ADAPTERS:
                raise InputError(f"this server has {MAX_ADAPTERS} adapters already: unload one", "lora_name")
            self.by_name[adapter.name] = adapter
            return PlainTextResponse(f"Serving the adapter {adapter.name!r}")

    async def unload(self, request: Request) -> Response:
        """Forget a name. Requests that are under way finish."""
        _require_permission()
        async with read_body(request, UnloadAdapterRequest, self._engine) as body:
            if self.by_name.pop(body.lora_name, None) is None:
                raise StatusError(404, f"there is no adapter {body.lora_name!r}: /v1/models lists them", "lora_name")
            return PlainTextResponse(f"No longer serving the adapter {body.lora_name!r}")


def _require_permission() -> None:
    """Loading makes the server read a path that a client chose."""
    if not SWITCH_WORDS.get(os.environ.get(_PERMISSION, "").strip().lower()):
        raise StatusError(403, f"adapters are fixed unless the server is started with {_PERMISSION}=1")
