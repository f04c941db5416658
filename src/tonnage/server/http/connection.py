"""One client's socket. It pays for its buffers from the reserve, and may not keep the server waiting."""

import asyncio
import contextlib
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tonnage.core.budget import Lease
from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.sizes import KIB
from tonnage.server.http.connection_room import ConnectionRoom
from tonnage.server.http.errors import StatusError, error_response

# Measured with stalled readers: the protocol's objects, the request's tasks, and two pieces of unsent output.
CONNECTION_BYTES = 48 * KIB
IDLE_BYTES = 12 * KIB  # between requests, and until a head is complete
TLS_BYTES = 160 * KIB
MAX_HEAD_BYTES = 32 * KIB
_FREE_INPUT_BYTES = 4 * KIB  # of either; a health check needs no more
_HEADER_BYTES = 128  # the objects around a header's text
_LINGER_SECONDS = 2  # closing with input unread resets the connection, which can destroy the reply
_NO_ROOM = "the server has no room for another connection; try again shortly"


class _StopParsing(Exception):
    """The only way out of the parser from one of its callbacks."""


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with bounds.

    uvicorn bounds neither a request's head, nor its queue of pipelined requests, nor the time a client takes.
    """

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
        if self._room.enter():
            self._hold(0)
            self._restart_timer()
        else:
            self._evict()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._is_deaf = True
        if self._timer is not None:
            self._timer.cancel()
        self._room.leave()
        self._release()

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
            self._is_deaf = True  # a client that pipelines asks again after the close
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
        self.scope["query_string"] = b""  # no route reads one, and the access log would show a key that is in it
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
        if self._is_deaf:
            self._end_output()
        self._hold(0)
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
        """Lease what the connection takes now. Returns whether it may go on."""
        if self._is_deaf:
            return False
        cycle = self.cycle
        is_idle = cycle is None or cycle.response_complete
        unread_bytes = len(cycle.body) if cycle is not None else 0
        input_bytes = self._head_bytes + self._unparsed_bytes + unread_bytes + arriving_bytes
        needed_bytes = IDLE_BYTES if is_idle and not arriving_bytes and not self.flow.write_paused else CONNECTION_BYTES
        needed_bytes += max(0, input_bytes - _FREE_INPUT_BYTES) + (TLS_BYTES if self.scheme == "https" else 0)
        if not arriving_bytes and (is_idle or cycle.more_body) and not self.flow.write_paused:
            self._room.start_waiting(self._evict, needed_bytes)
        else:
            self._room.stop_waiting(self._evict)
        try:
            self._resize(needed_bytes)
        except (OverloadedError, InputError):
            self._refuse(OverloadedError(_NO_ROOM))
        return not self._is_deaf

    def _resize(self, needed_bytes: int) -> None:
        """A lease that cannot grow is exchanged for a new one, which may come from the spare room."""
        if self._lease is not None:
            with contextlib.suppress(OverloadedError, InputError):
                return self._lease.resize(needed_bytes)
            self._lease.release()
        self._lease = self._room.lease(needed_bytes)

    def _release(self) -> None:
        self._room.stop_waiting(self._evict)
        if self._lease is not None:
            self._lease.release()

    def _evict(self) -> None:
        """A client that has had its answer is only disconnected, as at the end of any keep-alive."""
        if self.cycle is None or not self.cycle.response_complete:
            self._refuse(OverloadedError(_NO_ROOM))
        self._is_deaf = True
        self.transport.close()
        self._release()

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
            response = error_response(error, cycle.scope["path"] if cycle and not cycle.response_complete else "")
            status = f"HTTP/1.1 {response.status_code} {HTTPStatus(response.status_code).phrase}".encode()
            lines = [status, *map(b": ".join, response.raw_headers), b"connection: close", b"", response.body]
            self.transport.write(b"\r\n".join(lines))
            self._end_output()
        self._restart_timer()

    def _end_output(self) -> None:
        """Close our half, and go on discarding input until the client closes or `_LINGER_SECONDS` pass."""
        if not self.transport.is_closing():
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.flow.resume_reading()
