"""A conversation with a running server."""

import contextlib
import logging
import re
import sys
from collections.abc import Generator, Mapping

import httpx2

from tonnage.cli.api_client import Chunk, Server, ServerError, json_body, read_chunk, refusal
from tonnage.cli.chat.conversation import Conversation, Turns, note_forgotten, show_piece
from tonnage.core.errors import InputError
from tonnage.core.terminal import printable

logger = logging.getLogger("tonnage")

_TOO_LONG = re.compile(r"context (length|size|window)", re.IGNORECASE)


class RemoteConversation(Conversation):
    """A conversation over /v1/chat/completions. The model's reasoning goes to stderr."""

    def __init__(
        self, url: str, api_key: str | None, model: str | None, sampling: Mapping[str, float], system_prompt: str | None
    ) -> None:
        super().__init__(system_prompt)
        base = url.rstrip("/").removesuffix("/chat/completions")
        self._server = Server(base, api_key)
        self._prefix = "" if re.search(r"/v\d", self._server.url.path) else "/v1"
        names = [card["id"] for card in self._server.models(f"{self._prefix}/models")]
        if not (model or names):
            raise InputError(f"{self._server.shown} lists no models: check --url, or give --model-name")
        self._fields = {"model": model or names[0], "stream": True, **sampling}
        logger.info("Talking to %s at %s", printable(model or names[0]), self._server.shown)

    def reply(self, message: str) -> None:
        turns = [*self.turns, {"role": "user", "content": message}]
        for start in range(0, len(turns), 2):
            try:
                answer = self._show_answer(turns[start:])
            except ServerError as error:
                if error.status != 400 or not _TOO_LONG.search(str(error)) or start == len(turns) - 1:
                    raise
            else:
                note_forgotten(start)
                self.turns = [*turns[start:], {"role": "assistant", "content": answer}]
                return

    def _show_answer(self, turns: Turns) -> str:
        pieces: list[str] = []
        finish_reason, is_reasoning = None, False
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(self._chunks(turns)) as chunks:
            for chunk in chunks:
                show_piece(chunk.reasoning + ("\n\n" if is_reasoning and chunk.text else ""), sys.stderr)
                is_reasoning = (is_reasoning or bool(chunk.reasoning)) and not chunk.text
                pieces.append(chunk.text)
                show_piece(chunk.text, sys.stdout)
                finish_reason = chunk.finish_reason or finish_reason
        print(flush=True)
        if finish_reason == "length":
            logger.info("(cut off at the limit on its length)")
        return "".join(pieces)

    def _chunks(self, turns: Turns) -> Generator[Chunk, None, None]:
        body, has_ended = {**self._fields, "messages": self.system + turns}, False
        with (
            self._server.explaining_errors(),
            httpx2.Client(**self._server.client_options()) as client,
            client.stream("POST", f"{self._prefix}/chat/completions", **json_body(body)) as response,
        ):
            if not response.is_success:
                response.read()
                raise refusal(response)
            for event in httpx2.EventSource(response):
                chunk = read_chunk(event.data)
                has_ended = has_ended or chunk.is_end or chunk.finish_reason is not None
                yield chunk
        if not has_ended:
            raise ServerError("the reply was cut short")
