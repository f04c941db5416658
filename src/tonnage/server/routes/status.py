"""The routes that show the server's state."""

import dataclasses
import time

from prometheus_client import generate_latest
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from tonnage.core.version import VERSION
from tonnage.server.http.middleware import key_index, wants_page
from tonnage.server.protocol.route import Route
from tonnage.server.routes.page import page_response
from tonnage.server.serving.body import body_limit_bytes
from tonnage.server.serving.state import ServerState

LISTED_REQUESTS = 50


class StatusRoutes:
    """The handlers of /, /v1/models, /health, /load, /version, /metrics and /memory."""

    def __init__(self, server: ServerState) -> None:
        self._server, self._engine = server, server.engine
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/", self.page),
            Route("GET", "/v1/models", self.models),
            Route("GET", "/v1/models/{name:path}", self.model),
            Route("GET", "/health", self.health),
            Route("GET", "/ping", self.health),
            Route("POST", "/ping", self.health),
            Route("GET", "/load", self.load),
            Route("GET", "/version", self.version),
            Route("GET", "/metrics", self.metrics),
            Route("GET", "/memory", self.memory),
        ]

    async def page(self, request: Request) -> Response:
        """A page for a browser: a chat beside the memory view."""
        return page_response()

    async def models(self, request: Request) -> Response:
        """One card for each served name, and for each adapter."""
        return _json({"object": "list", "data": self._cards()})

    async def model(self, request: Request) -> Response:
        """The card of one served name or adapter."""
        name = request.path_params["name"]
        for card in self._cards():
            if card["id"] == name:
                return _json(card)
        raise self._server.unknown_model(name)

    async def health(self, request: Request) -> Response:
        """An empty 200, or 503 once the engine has stopped."""
        await self._engine.check_health()
        return Response()

    async def load(self, request: Request) -> Response:
        """The number of open requests."""
        return _json({"server_load": len(self._server.open_requests)})

    async def version(self, request: Request) -> Response:
        return _json({"version": VERSION})

    async def metrics(self, request: Request) -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(self._server.registry), media_type="text/plain; version=0.0.4")

    async def memory(self, request: Request) -> Response:
        """The plan, the measured peak, and what is in use now. A browser gets a page."""
        response = page_response() if wants_page(request.headers) else _json(self._report(key_index(request)))
        response.headers.update({"Vary": "Accept", "Cache-Control": "no-store"})
        return response

    def _cards(self) -> list[dict[str, object]]:
        config = self._engine.model_config
        card: dict[str, object] = {
            "object": "model",
            "created": self._started,
            "owned_by": "vllm",  # gateways recognise the protocol's extensions by this
            "root": config.model,
            "parent": None,
            "max_model_len": config.max_model_len,
            "permission": [],
        }
        cards = [{"id": name, **card} for name in self._server.model_names]
        for adapter in self._server.adapters.by_name.values():
            cards.append({"id": adapter.name, **card, "root": adapter.path, "parent": config.served_model_name})
        return cards

    def _report(self, key: int | None) -> dict[str, object]:
        """Of the requests, it shows only those that came with the same API key."""
        engine = self._engine
        exchanges = [ctx for ctx in self._server.open_requests if ctx.key_index == key]
        stats, resident = engine.stats(), engine.resident_bytes()
        return {
            "model": self._server.model_names[0],
            "chats": engine.model_config.serves("generate") and engine.chat_template.exists,
            "plan": engine.plan.to_json(),
            "measured": {
                "peak_host_bytes": resident.peak + stats.rank_peak_host_bytes,
                "host_bytes": resident.now + stats.rank_host_bytes,
            },
            "tiers": [dataclasses.asdict(tier) for tier in stats.tiers],
            "reserve": {
                "capacity_bytes": engine.reserve.capacity_bytes,
                "used_bytes": engine.reserve.used_bytes,
                "body_limit_bytes": body_limit_bytes(engine.reserve),
            },
            "sequences": {"running": stats.running, "waiting": stats.waiting, "spilled": stats.spilled},
            "traffic": {
                "spill_written_bytes": stats.spill_written_bytes_total,
                "spill_read_bytes": stats.spill_read_bytes_total,
                "weight_read_bytes": stats.weight_read_bytes_total,
                "expert_read_bytes": stats.expert_read_bytes_total,
                "preemptions": stats.preemptions_total,
            },
            "requests": {
                "open": len(exchanges),
                "oldest": [ctx.summary() for ctx in exchanges[:LISTED_REQUESTS]],
            },
        }


def _json(value: object) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")
