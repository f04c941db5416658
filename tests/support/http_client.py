"""A loopback HTTP client that can also misbehave: leave, stall, or send half a request."""

import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from email.message import Message
from http.client import HTTPConnection, HTTPResponse
from typing import Any, NoReturn


def wait_until(condition: Callable[[], object], seconds: float = 10) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.01)


def strict_json(text: bytes) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_events(response: HTTPResponse) -> Iterator[Any]:
    assert response.status == 200, response.read()
    for line in response:
        if line == b"data: [DONE]\n":
            assert response.read() == b"\n"
            return
        if line.startswith(b"data: "):
            yield strict_json(line[6:])
    raise ConnectionError("the stream ended without [DONE]")


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Message
    content: bytes

    def json(self) -> Any:
        return strict_json(self.content)


@dataclass(frozen=True)
class Client:
    port: int
    headers: Mapping[str, str] = field(default_factory=dict)

    def connect(self, small_window: bool = False) -> socket.socket:
        """With a small window, the server notices after a few kilobytes that nobody is reading."""
        connection = socket.socket()
        connection.settimeout(300)
        if small_window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def send(
        self,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        method: str | None = None,
        small_window: bool = False,
    ) -> HTTPConnection:
        """Sends a request and reads nothing. A dict goes as JSON, bytes as they are, an iterator in chunks."""
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.sock = self.connect(small_window)
        content: Any = json.dumps(body).encode() if isinstance(body, dict) else body
        sent = {"Content-Type": "application/json", **self.headers, **(headers or {})}
        connection.request(method or ("GET" if body is None else "POST"), path, content, sent)
        return connection

    def request(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None, method: str | None = None
    ) -> Reply:
        connection = self.send(path, body, headers, method)
        try:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def json(self, path: str, body: object = None) -> Any:
        reply = self.request(path, body)
        assert reply.status == 200, reply.content
        return reply.json()

    def stream(self, path: str, body: Mapping[str, object]) -> list[Any]:
        connection = self.send(path, {**body, "stream": True})
        try:
            return list(read_events(connection.getresponse()))
        finally:
            connection.close()

    def is_idle(self) -> bool:
        """No request is open, and none holds a page."""
        report = self.json("/memory")
        counts = (report["requests"]["open"], report["sequences"]["running"], report["sequences"]["waiting"])
        return not any(counts) and not any(tier["used_bytes"] for tier in report["tiers"])
