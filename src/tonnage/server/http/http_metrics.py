"""Prometheus metrics of HTTP requests, under the names and labels that vLLM's dashboards use."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PROBES = frozenset({"/health", "/ping", "/load", "/version", "/metrics"})
_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class CountRequests:
    """Middleware that counts and times requests by route. A path that reached no route has the handler `none`."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        labels = ("handler", "method")
        self._counts = Counter("http_requests", "HTTP requests.", (*labels, "status"), registry=registry)
        self._times = Histogram(
            "http_request_duration_seconds", "Until the reply's end.", labels, registry=registry, buckets=_SECONDS
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 499  # as nginx counts a client that left before its reply

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status = 500
            raise
        finally:
            handler = scope["route"].path if "route" in scope else "none"
            if handler not in _PROBES:
                self._counts.labels(handler, scope["method"], f"{status // 100}xx").inc()
                self._times.labels(handler, scope["method"]).observe(time.monotonic() - started)
