"""A row in the table of routes."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from tonnage.server.protocol.requests import Body


class Route(NamedTuple):
    method: str
    path: str
    endpoint: Callable[[Request], Awaitable[Response]]  # its docstring describes the route in /docs
    bodies: tuple[type[Body], ...] = ()  # it takes any one of them
    is_upload: bool = False  # the body is a form with a file, and not JSON
