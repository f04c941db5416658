import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest

from tests.support.fake_core import FakeCore, fake_engine
from tests.support.http_client import Client
from tonnage.config.server_args import ServerArgs
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.http.listener import listen
from tonnage.server.http_server import HttpServer


@pytest.fixture(scope="module", autouse=True)
def quick_ticks() -> Iterator[None]:
    """uvicorn sleeps a tenth of a second before it sees that it should stop, and another before it does."""
    hurried = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})
    with mock.patch("uvicorn.server.asyncio", hurried):
        yield


@contextlib.contextmanager
def _serving(engine: AsyncLLMEngine, **flags: Any) -> Iterator[Client]:
    options = ServerArgs(port=0, drain_timeout=0, **flags)
    with listen(options) as listener:
        server = HttpServer(engine, options, None)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.handle_exit(0, None)
            thread.join()


@pytest.fixture
def serve() -> Iterator[Callable[..., Client]]:
    """Starts the real server, in a thread, on a fake core or an engine built on one. Keywords are `ServerArgs`."""
    with contextlib.ExitStack() as stack:

        def start(backing: FakeCore | AsyncLLMEngine | None = None, **flags: Any) -> Client:
            engine = backing if isinstance(backing, AsyncLLMEngine) else fake_engine(backing)
            return stack.enter_context(_serving(engine, **flags))

        yield start


@pytest.fixture(scope="module")
def client() -> Iterator[Client]:
    """A server with default options, whose model counts: " two three four" and so on."""
    with _serving(fake_engine()) as client:
        yield client
