"""The routes that run only the tokenizer."""

import sys

from starlette.requests import Request
from starlette.responses import Response

from tonnage.server.http.json_stream import Rows
from tonnage.server.http.streaming import json_response
from tonnage.server.protocol.requests import (
    DetokenizeRequest,
    TokenizeRequest,
)
from tonnage.server.protocol.route import Route
from tonnage.server.serving.state import ServerState


class TokenizeRoutes:
    """The handlers of /tokenize, /detokenize and /tokenizer_info."""

    def __init__(self, server: ServerState) -> None:
        self._server, self._engine = server, server.engine

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/tokenize", self.tokenize, (TokenizeRequest,)),
            Route("POST", "/detokenize", self.detokenize, (DetokenizeRequest,)),
            Route("GET", "/tokenizer_info", self.tokenizer_info),
        ]

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt, or of messages after the chat template."""
        engine = self._engine
        async with self._server.read(request, TokenizeRequest) as body:
            if body.prompt is None:
                tokens = await self._server.tokenize_chat(body)
            else:
                adds = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set
                tokens = await engine.tokenize(body.prompt, add_special_tokens=adds)
            reply = {
                "count": len(tokens),
                "max_model_len": engine.model_config.max_model_len,
                "tokens": Rows(tokens),
                "token_strs": Rows(map(engine.tokenizer.token_name, tokens)) if body.return_token_strs else None,
            }
            return json_response(reply, engine.reserve.lease(sys.getsizeof(tokens), "prompt").release)

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        async with self._server.read(request, DetokenizeRequest) as body:
            text = await self._engine.detokenize(body.tokens)
            return json_response({"prompt": text}, self._engine.reserve.lease(sys.getsizeof(text), "tokens").release)

    async def tokenizer_info(self, request: Request) -> Response:
        """The tokenizer's kind and its special tokens. With --enable-tokenizer-info-endpoint, the chat template too."""
        tokenizer, source = self._engine.tokenizer, self._engine.chat_template.source
        info = {
            "tokenizer_class": tokenizer.class_name,
            "model_max_length": self._engine.model_config.max_model_len,
            **tokenizer.special_tokens,
            "chat_template": source if self._server.server_args.enable_tokenizer_info_endpoint else None,
        }
        return json_response(info, lambda: None)
