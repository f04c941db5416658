"""One client's socket. It pays for its buffers from the reserve, and may not keep the server waiting."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.sizes import KIB, MIB
from tonnage.engine.reserve import Lease, Reserve
from tonnage.server.errors import StatusError, error_response

# Measured with stalled readers: the protocol's objects, the request's tasks, and two pieces of unsent output.
CONNECTION_BYTES = 48 * KIB
TLS_BYTES = 160 * KIB
MAX_HEAD_BYTES = 32 * KIB
_FREE_INPUT_BYTES = 4 * KIB  # of CONNECTION_BYTES; a health check needs no more
_HEADER_BYTES = 128  # the objects around a header's text
_SPARE_BYTES = 1 * MIB
_LINGER_SECONDS = 2  # closing with input unread resets the connection, which can destroy the reply


class ConnectionRoom:
    """Keeps a little aside, so that health checks and a proper 429 get through when the reserve is full."""

    def __init__(self, reserve: Reserve) -> None:
        self._reserve = reserve
        self._spare = Reserve(reserve.lease(_SPARE_BYTES).amount)

    def lease(self, amount: int) -> Lease:
        try:
            return self._reserve.lease(amount)
        except OverloadedError:
            return self._spare.lease(amount)


class _StopParsing(Exception):
    """The only way out of the parser from one of its callbacks."""


class Connection(HttpToolsProtocol):
    """uvicorn bounds neither a request's head, nor its queue of pipelined requests, nor the time a client takes."""

    def __init__(self, room: ConnectionRoom, timeout_seconds: float, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._room = room
        self._timeout_seconds = timeout_seconds
        self._lease: Lease | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_deaf = False  # further input is thrown away
        self._closes = False  # after this request
        self._head_bytes = 0
        self._unparsed_bytes = 0  # an unfinished header, which the parser holds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=1)  # the kernel's buffer is the only queue
        self._base_bytes = CONNECTION_BYTES + (TLS_BYTES if self.scheme == "https" else 0)
        try:
            self._lease = self._room.lease(self._base_bytes)
        except OverloadedError:
            self._refuse(OverloadedError("the server has no room for another connection; try again shortly"))
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer is not None:
            self._timer.cancel()
        if self._lease is not None:
            self._lease.release()
            self._lease = None

    def data_received(self, data: bytes) -> None:
        if self._is_deaf or not self._hold(len(data)):
            return
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > MAX_HEAD_BYTES:
            self._refuse_head()
        self.loop.call_soon(self._hold, 0)  # by then the route has taken the body, under a lease of its own

    def on_message_begin(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            self._is_deaf, self.cycle.keep_alive = True, False  # a client that pipelines asks again after the close
            raise _StopParsing
        super().on_message_begin()
        self._head_bytes = 0

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + _HEADER_BYTES)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        # A close waits for the end of the body, or a client that is still sending would never see its 413.
        self._closes, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        super().on_message_complete()
        self.cycle.more_body = False
        if self._closes:
            self.shutdown()
        self._restart_timer()

    def on_response_complete(self) -> None:
        self.cycle.body.clear()
        super().on_response_complete()
        self._restart_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._restart_timer()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InputError("the request is not valid HTTP/1.1"))

    def _hold(self, arriving_bytes: int) -> bool:
        if self._lease is None:
            return False
        unread_bytes = len(self.cycle.body) if self.cycle is not None else 0
        input_bytes = self._head_bytes + self._unparsed_bytes + unread_bytes + arriving_bytes
        try:
            self._lease.resize(self._base_bytes + max(0, input_bytes - _FREE_INPUT_BYTES))
        except OverloadedError as error:
            self._refuse(error)
        return not self._is_deaf

    def _count_head(self, count: int) -> None:
        self._unparsed_bytes = 0
        self._head_bytes += count
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse_head()
            raise _StopParsing

    def _refuse_head(self) -> None:
        self._refuse(StatusError(431, f"the URL and headers are over the limit of {MAX_HEAD_BYTES:,} bytes"))

    def _restart_timer(self) -> None:
        """The timer runs whenever it is the client's turn: to send its request, or to read what it was sent."""
        if self._timer is not None:
            self._timer.cancel()
        cycle = self.cycle
        if self.flow.write_paused:
            self._timer = self.loop.call_later(self._timeout_seconds, self.transport.abort)
        elif cycle is None or cycle.more_body or cycle.response_complete or cycle.disconnected:
            if self._is_deaf:
                self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
            else:
                late = f"the request did not arrive within {self._timeout_seconds:g} s (--client-timeout)"
                self._timer = self.loop.call_later(self._timeout_seconds, self._refuse, StatusError(408, late))

    def _refuse(self, error: Exception) -> None:
        """Answers in place of the route, which sees a disconnect."""
        if self._is_deaf:
            return
        self._is_deaf = True
        cycle = self.cycle
        if cycle is not None and (cycle.more_body or not cycle.response_complete):
            cycle.disconnected = True
            cycle.body.clear()
            cycle.message_event.set()
            if cycle.response_started:
                return self.transport.abort()
        if not self.transport.is_closing():
            response = error_response(error)
            status = f"HTTP/1.1 {response.status_code} {HTTPStatus(response.status_code).phrase}".encode()
            lines = [status, *map(b": ".join, response.raw_headers), b"connection: close", b"", response.body]
            self.transport.write(b"\r\n".join(lines))
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.flow.resume_reading()
        self._restart_timer()
