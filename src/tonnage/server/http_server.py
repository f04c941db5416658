"""uvicorn, set to run the app until a signal comes or the engine dies."""

import asyncio
import functools
import logging
import math
import socket
import ssl
import time
from types import FrameType
from typing import Any

import uvicorn

from tonnage.config.server_args import ServerArgs
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.app import create_app
from tonnage.server.http.connection import Connection
from tonnage.server.http.connection_room import ConnectionRoom
from tonnage.server.serving.state import ServerState
from tonnage.server.serving.stats_log import StatsLog

_LAST_WORDS_SECONDS = 2  # for clients to read their errors, and for a health check to see the 503
_EXIT_SECONDS = 1


class _QuietPaths(logging.Filter):
    """Keeps the paths of --disable-access-log-for-endpoints out of the access log, and the page's polling too."""

    def __init__(self, server_args: ServerArgs) -> None:
        super().__init__()
        self._paths = {path.strip() for path in server_args.disable_access_log_for_endpoints.split(",")}
        self._root_path = server_args.root_path.rstrip("/")

    def filter(self, record: logging.LogRecord) -> bool:
        match record.args:
            case (_client, "GET", str(path), _version, 200) if path.removeprefix(self._root_path) == "/memory":
                return False
            case (_client, _method, str(path), *_):
                return self._paths.isdisjoint((path, path.removeprefix(self._root_path)))
        return True


class HttpServer(uvicorn.Server):
    """The uvicorn server, with a bounded drain at shutdown."""

    def __init__(self, engine: AsyncLLMEngine, server_args: ServerArgs, tls: ssl.SSLContext | None) -> None:
        protocol: Any = functools.partial(Connection, ConnectionRoom(engine.reserve), server_args.client_timeout)
        state = ServerState(engine, server_args)
        config = uvicorn.Config(
            create_app(state),
            loop="uvloop",
            http=protocol,
            ws="none",
            lifespan="off",
            backlog=socket.SOMAXCONN,
            log_config=None,
            log_level=server_args.uvicorn_log_level,
            access_log=not server_args.disable_uvicorn_access_log,
            server_header=False,
            timeout_keep_alive=math.ceil(min(server_args.keep_alive_seconds, server_args.client_timeout)),
        )
        logging.getLogger("uvicorn.access").filters = [_QuietPaths(server_args)]
        config.load()
        config.ssl = tls
        super().__init__(config)
        self.engine_died = False
        self._engine = engine
        self._drain_seconds = server_args.drain_timeout
        self._deadline = float("inf")
        self._stats_log = StatsLog(engine, state.metrics, server_args.stats_interval_seconds, time.monotonic())

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts the drain, and a second ends it."""
        self._deadline = time.monotonic() + (0 if self.should_exit else self._drain_seconds)
        self.should_exit = True

    @property
    def is_overdue(self) -> bool:
        """Whether it should have stopped by now."""
        return time.monotonic() > self._deadline + _LAST_WORDS_SECONDS + _EXIT_SECONDS

    async def on_tick(self, counter: int) -> bool:
        if self._engine.errored:
            await asyncio.sleep(_LAST_WORDS_SECONDS)
            return True
        if not self._engine.args.disable_log_stats:
            self._stats_log.tick(time.monotonic())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        drained = asyncio.create_task(super().shutdown(sockets))
        while not (drained.done() or self._engine.errored) and time.monotonic() < self._deadline:
            await asyncio.wait([drained], timeout=0.05)
        self.engine_died, self._deadline = self._engine.errored, min(self._deadline, time.monotonic())
        await asyncio.to_thread(self._engine.shutdown)  # which fails the requests that are still open
        await asyncio.wait([drained], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await drained
