"""Reads image URLs for clients, who must not reach through them what only the server can."""

import base64
import contextlib
import functools
import http.client
import os
import socket
import ssl
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import punctuation, whitespace
from typing import Any
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from tonnage.config.environment import from_environment
from tonnage.config.flag_values import switch
from tonnage.core.errors import InputError
from tonnage.core.sizes import KIB, format_bytes
from tonnage.core.version import VERSION
from tonnage.spec.image_tower import MAX_URL_FILE_BYTES
from tonnage.vision.addresses import is_public

Hold = Callable[[int], None]  # leases this many more bytes, or gives some back, or raises

MAX_FETCHES = 8  # at a time
_PIECE_BYTES = 64 * KIB
_MAX_REDIRECTS = 5
_MAX_URL_CHARS = 8 * KIB
_PORTS = {"http": 80, "https": 443}
_HEADERS = {"Accept": "image/png,image/jpeg,image/webp,image/gif,*/*;q=0.5", "User-Agent": f"tonnage/{VERSION}"}
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def is_inline(source: object) -> bool:
    return not isinstance(source, str) or source[:5].lower() == "data:"


class UrlReader:
    """Fetches an image by its URL.

    With `domains`, only those hosts are asked, wherever they are. Without, any host on the public internet is.
    """

    def __init__(self, domains: Sequence[str], folder: str | None, seconds: float) -> None:
        self.seconds = seconds
        self._follows_redirects = from_environment("VLLM_MEDIA_URL_ALLOW_REDIRECTS", switch) is not False
        self._domains = frozenset(domain.strip("[]").rstrip(".").lower() for domain in domains)
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise InputError(
                f"--allowed-local-media-path {folder}: there is no such folder", "allowed_local_media_path"
            )
        self._lookups = ThreadPoolExecutor(MAX_FETCHES, "tonnage-lookup")  # one cannot be interrupted, only left

    def read(self, url: str, deadline: float, hold: Hold) -> bytes:
        """What it returns stays held. `deadline` is on the monotonic clock."""
        try:
            if is_inline(url):
                return _from_data(url, hold)
            if (parts := _split(url)).scheme == "file":
                return self._from_file(parts, hold)
            for _ in range(_MAX_REDIRECTS + 1):
                found = self._get(_split(url), deadline, hold)
                if isinstance(found, bytes):
                    return found
                if not self._follows_redirects:
                    raise InputError("the image's URL redirects, which VLLM_MEDIA_URL_ALLOW_REDIRECTS forbids here")
                url = urljoin(url, found)
        except InputError:
            raise
        except (ValueError, http.client.InvalidURL):
            raise InputError("the image's URL is malformed") from None
        raise InputError(f"the image's URL redirects more than {_MAX_REDIRECTS} times")

    def _from_file(self, url: SplitResult, hold: Hold) -> bytes:
        if self._folder is None:
            raise InputError("file: URLs need --allowed-local-media-path")
        path = Path(os.path.realpath(unquote(url.path)))
        if url.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
            raise InputError("the image's file is outside --allowed-local-media-path")
        try:
            # Opening a pipe would wait for a writer.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise InputError("the image's file is not an ordinary file")
                return _whole(file.read, hold)
        except OSError as error:
            raise InputError(f"the image's file cannot be read: {error.strerror}") from None

    def _get(self, url: SplitResult, deadline: float, hold: Hold) -> bytes | str:
        """The body, or where it has moved."""
        if url.scheme not in _PORTS or not url.hostname:
            raise InputError("an image's URL must begin with data:, http:// or https://")
        host, port = url.hostname.encode("idna").decode(), url.port or _PORTS[url.scheme]
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), punctuation)
        try:
            with self._connected(host, port, url.scheme == "https", deadline) as connection:
                connection.request("GET", target, headers=_HEADERS)
                with connection.getresponse() as reply:
                    if reply.status in (301, 302, 303, 307, 308) and (location := reply.getheader("Location")):
                        return quote(location, punctuation, "latin-1")
                    if reply.status != 200:
                        raise InputError(f"{host} answered the request for the image with status {reply.status}")
                    _require_size(reply.length or 0)
                    data = _whole(reply.read, hold)
                    _seconds_left(deadline)
                    if reply.length:
                        raise http.client.IncompleteRead(b"")
                    return data
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
                reason = f"a request's images must arrive within {self.seconds:g} s (VLLM_IMAGE_FETCH_TIMEOUT)"
            else:  # what the host sent is not passed on
                reason = (isinstance(error, OSError) and error.strerror) or "its reply is cut short, or is not HTTP"
            raise InputError(f"the image cannot be fetched from {host}: {reason}") from None

    def _addresses(self, host: str, port: int, deadline: float) -> Sequence[tuple[Any, ...]]:
        if self._domains and host.rstrip(".") not in self._domains:
            raise InputError(f"the image's host, {host}, is not among --allowed-media-domains")
        lookup = self._lookups.submit(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
        try:
            found = lookup.result(_seconds_left(deadline))
        finally:
            lookup.cancel()
        if not (self._domains or all(is_public(str(address[0])) for *_, address in found)):
            raise InputError(
                f"the image's host, {host}, is not on the public internet: send the image as a data: URL, or name "
                "the host in --allowed-media-domains"
            )
        return found

    @contextlib.contextmanager
    def _connected(self, host: str, port: int, tls: bool, deadline: float) -> Iterator[http.client.HTTPConnection]:
        """To one of the addresses that were checked: the name is not looked up again, and no proxy is asked."""
        plain = _connect(self._addresses(host, port, deadline), deadline)
        # A timeout bounds only each read, and a host may send a byte at a time.
        with plain, plain.dup() as twin, _at(deadline, twin):
            connection = http.client.HTTPConnection(host, port)
            connection.default_port, connection.auto_open = _PORTS["https" if tls else "http"], False
            with _tls().wrap_socket(plain, server_hostname=host) if tls else plain as connection.sock:
                yield connection


def _split(url: str) -> SplitResult:
    if len(url) > _MAX_URL_CHARS:
        raise InputError(
            f"the image's URL is over {_MAX_URL_CHARS:,} characters; base64 needs data:image/png;base64, before it"
        )
    return urlsplit(url.strip())


def _from_data(url: str, hold: Hold) -> bytes:
    comma = url.find(",", 0, 256)
    if comma < 0 or not url[:comma].lower().endswith(";base64"):
        raise InputError("an image's data: URL must look like data:image/png;base64,...")
    _require_size((len(url) - comma) * 3 // 4)
    hold(3 * len(url))
    try:
        text = url[comma + 1 :].encode("ascii")
        for escape in (b"%2B", b"%2F", b"%3D", b"%2b", b"%2f", b"%3d"):
            text = text.replace(escape, unquote_to_bytes(escape))
        text = text.translate(_TO_STANDARD_BASE64, whitespace.encode())
        data = base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InputError("the image's data: URL does not hold valid base64") from None
    hold(len(data) - 3 * len(url))
    return data


def _whole(read: Callable[[int], bytes], hold: Hold) -> bytes:
    pieces, size_bytes = [], 0
    while piece := read(_PIECE_BYTES):
        size_bytes += len(piece)
        _require_size(size_bytes)
        hold(2 * len(piece))  # it is copied once more
        pieces.append(piece)
    data = b"".join(pieces)
    hold(-size_bytes)
    return data


def _require_size(size_bytes: int) -> None:
    if size_bytes > MAX_URL_FILE_BYTES:
        raise InputError(f"the image's file is over the limit of {format_bytes(MAX_URL_FILE_BYTES)}: scale it down")


def _seconds_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _connect(addresses: Sequence[tuple[Any, ...]], deadline: float) -> socket.socket:
    for index, (family, kind, protocol, _, address) in enumerate(addresses):
        try:
            with contextlib.ExitStack() as undo:
                plain = undo.enter_context(socket.socket(family, kind, protocol))
                plain.settimeout(_seconds_left(deadline) / min(2, len(addresses) - index))
                plain.connect(address)
                plain.settimeout(_seconds_left(deadline))
                undo.pop_all()
                return plain
        except OSError:
            if index + 1 == len(addresses):
                raise
    raise ConnectionError


@contextlib.contextmanager
def _at(deadline: float, connection: socket.socket) -> Iterator[None]:
    """Ends the connection at the deadline."""

    def end() -> None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(deadline - time.monotonic(), end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
