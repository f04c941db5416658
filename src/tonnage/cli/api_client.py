"""What `chat --url` and `bench serve` share as clients of an OpenAI-compatible server."""

import json
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx2

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.terminal import printable

_CONNECT_SECONDS = 10
_LIST_SECONDS = 30
_LOCAL_HOSTS = re.compile(r"localhost|127\.[\d.]+|::1|0\.0\.0\.0")
_MAX_MESSAGE_CHARS = 500


class ServerError(TonnageError):
    """The server refused a request, or did not answer it."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(printable(message[:_MAX_MESSAGE_CHARS]))
        self.status = status


class Chunk(NamedTuple):
    """One event of a streamed completion or chat reply."""

    text: str = ""
    reasoning: str = ""
    has_token: bool = False  # its text may still be empty, as for part of a character
    finish_reason: str | None = None
    usage: Mapping[str, Any] | None = None
    is_end: bool = False


class Server:
    """A server's address, and what each request to it carries."""

    def __init__(
        self, url: str, api_key: str | None, headers: Mapping[str, str] | None = None, *, insecure: bool = False
    ) -> None:
        """Without a key, that of VLLM_API_KEY or OPENAI_API_KEY is sent."""
        key = api_key or os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY")
        try:
            self.url = httpx2.URL((url if "://" in url else f"http://{url}").rstrip("/"))
        except httpx2.InvalidURL as error:
            raise InputError(f"the server's URL is not valid: {printable(str(error))}") from None
        if self.url.scheme not in ("http", "https") or not self.url.host or (self.url.port or 0) > 65535:
            raise InputError("the server's URL should be like http://localhost:8000")
        given = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        given |= {name.title(): value for name, value in (headers or {}).items()}
        if not all(text.isascii() and text.isprintable() for pair in given.items() for text in pair):
            raise InputError("an API key or a header has characters that HTTP cannot carry")
        self.shown = str(self.url.copy_with(username=None, password=None, query=None))
        self._headers = given
        self._tls: ssl.SSLContext = httpx2.create_ssl_context(verify=not insecure and self.url.scheme == "https")

    def client_options(self) -> dict[str, Any]:
        """Keywords for an httpx2 client. A reply may take any time, and no proxy stands before this machine."""
        return {
            "base_url": self.url,
            "headers": self._headers,
            "verify": self._tls,
            "timeout": httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            "trust_env": not _LOCAL_HOSTS.fullmatch(self.url.host),
        }

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise ServerError(f"cannot connect to {self.shown} ({str(error) or 'no answer'}): is it running?") from None
        except httpx2.HTTPError as error:
            raise ServerError(f"the reply of {self.shown} failed: {str(error) or type(error).__name__}") from None

    def models(self, path: str) -> list[dict[str, Any]]:
        """The cards at this path, each with an id; none if the server has no such list."""
        with self.explaining_errors(), httpx2.Client(**self.client_options()) as client:
            response = client.get(path, timeout=_LIST_SECONDS)
        if response.status_code in (401, 403, 502, 503):
            raise refusal(response)
        try:
            return [card for card in response.json()["data"] if isinstance(card["id"], str)]
        except (ValueError, LookupError, TypeError):
            return []


def json_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for a request. The client's own encoder raises for a lone surrogate or NaN; a server names it."""
    return {"content": json.dumps(fields).encode(), "headers": {"Content-Type": "application/json"}}


def refusal(response: httpx2.Response) -> ServerError:
    """For a reply that has been read, and whose status is an error."""
    try:
        reason = _message(response.json())
    except ValueError:
        reason = " ".join(response.text[: 4 * _MAX_MESSAGE_CHARS].split())
    hint = "; give --api-key" if response.status_code == 401 else ""
    return ServerError(f"the server answered {response.status_code}: {reason}{hint}", response.status_code)


def read_chunk(data: str) -> Chunk:
    """Raises for an event that reports an error."""
    if data.strip() in ("", "[DONE]"):
        return Chunk(is_end=bool(data.strip()))
    try:
        event = json.loads(data)
        if event.get("error"):
            raise ServerError(f"the reply failed: {_message(event)}")
        usage = dict(event.get("usage") or {})
        if not event.get("choices"):
            return Chunk(usage=usage)
        choice = event["choices"][0]
        delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason")
        text = str(choice.get("text") or delta.get("content") or "")
        reasoning = str(delta.get("reasoning") or delta.get("reasoning_content") or "")
        has_token = bool(text or reasoning or delta.get("tool_calls")) or not (finish_reason or delta.get("role"))
        return Chunk(text, reasoning, has_token, finish_reason, usage)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ServerError(f"the server sent an event that is not OpenAI's: {data[:80]}") from None


def _message(body: Any) -> str:
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and body.get(key):
            body = body[key]
    return str(body)
