"""The routes of embedding models, classifiers and cross-encoders."""

import base64
import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tonnage.core.api.pooling_params import ACTIVATION_NAMES, PoolingParams, PoolingTask
from tonnage.engine.async_engine import RequestHandle
from tonnage.engine.frontend.pooling_batch import PoolingBatch
from tonnage.engine.frontend.pooling_head import Floats
from tonnage.engine.inputs.pooling import Inputs
from tonnage.engine.scoring import Scoring
from tonnage.server.http.json_stream import Rows
from tonnage.server.http.streaming import WatchedResponse, send_error, send_json
from tonnage.server.protocol.pooling import (
    DOCUMENT_NAMES,
    QUERY_NAMES,
    ClassifyRequest,
    EmbeddingRequest,
    PoolingFields,
    PoolingInvocation,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
    ScoringFields,
)
from tonnage.server.protocol.route import ENDPOINTS, Route
from tonnage.server.serving.request_context import RequestContext
from tonnage.server.serving.state import ServerState

logger = logging.getLogger(__name__)

_LISTED_VALUE_BYTES = 112  # of the vector that is being written: a float, its two slots, and its digits three times
_BASE64_VALUE_BYTES = 16  # at the most, two of: converted, as bytes, encoded, as a string; and the result before it
_BYTE_ORDERS = {"native": "=", "big": ">", "little": "<"}

Fields = Callable[[PoolingBatch], dict[str, Any]]  # a reply's own, from its results


class _PoolingContext(RequestContext):
    """Each input counts as one sequence."""

    batch: PoolingBatch

    def add_batch(self, handle: RequestHandle) -> None:
        assert handle.batch is not None
        self.batch = handle.batch
        self.add(handle)
        self._prompt_tokens = sum(len(each.tokens) for each in self.batch.inputs)

    async def wait(self) -> None:
        async for _ in self.prompts[0].handle:
            self.prompts[0].cached_tokens = self.batch.cached_tokens

    def close(self) -> None:
        if self.prompts:
            lengths = self.batch.pooled_lengths[:]
            self._metrics.record_pooling(lengths, self.prompts[0].handle.metrics)
            self._unfinished_choices -= len(lengths)
        super().close()


class PoolingRoutes:
    """The handlers of /v1/embeddings, /pooling, /classify, /score and /rerank."""

    def __init__(self, server: ServerState) -> None:
        self._server, self._engine, self._server_args = server, server.engine, server.server_args

    def routes(self) -> list[Route]:
        return [
            *ENDPOINTS["embeddings"].routes(self.embeddings, EmbeddingRequest),
            *ENDPOINTS["pooling"].routes(self.pooling, PoolingRequest),
            *ENDPOINTS["classify"].routes(self.classify, ClassifyRequest),
            *ENDPOINTS["score"].routes(self.score, ScoreRequest),
            *ENDPOINTS["rerank"].routes(self.rerank, RerankRequest),
            Route("POST", "/invocations", self.invocation, (PoolingRequest, ScoreRequest, RerankRequest)),
        ]

    async def embeddings(self, request: Request) -> Response:
        """A vector for each input."""
        async with self._server.read(request, EmbeddingRequest) as body:
            return await self._embed(request, body)

    async def pooling(self, request: Request) -> Response:
        """The model's own result for each input, or with a task like token_embed, one for each of its tokens."""
        async with self._server.read(request, PoolingRequest) as body:
            return await self._pool(request, body)

    async def classify(self, request: Request) -> Response:
        """The probability of each label, for each input."""
        async with self._server.read(request, ClassifyRequest) as body:
            return await self._classify(request, body)

    async def score(self, request: Request) -> Response:
        """How well each document answers its query."""
        async with self._server.read(request, ScoreRequest) as body:
            return await self._score(request, body)

    async def rerank(self, request: Request) -> Response:
        """The documents, with the one that best answers the query first."""
        async with self._server.read(request, RerankRequest) as body:
            return await self._rerank(request, body)

    async def invocation(self, request: Request) -> Response:
        """SageMaker's one route: takes the body of any other route that the model serves."""
        tasks = self._engine.model_config.supported_tasks
        async with self._server.read(request, PoolingInvocation) as body:
            if isinstance(body, RerankRequest):
                return await self._rerank(request, body)
            if isinstance(body, ScoreRequest):
                return await self._score(request, body)
            pooled = cast(PoolingRequest, body)
            if pooled.task or tasks[0].startswith("token_"):
                return await self._pool(request, pooled)
            return await (self._embed if "embed" in tasks else self._classify)(request, pooled)

    async def _embed(self, request: Request, body: EmbeddingRequest) -> Response:
        def item(index: int, result: Floats) -> dict[str, Any]:
            return {"index": index, "object": "embedding", "embedding": _encoded(result, body)}

        return await self._each_input(request, body, "embed", "embd", item)

    async def _pool(self, request: Request, body: PoolingRequest) -> Response:
        def item(index: int, result: Floats) -> dict[str, Any]:
            return {"index": index, "object": "pooling", "data": _encoded(result, body)}

        return await self._each_input(request, body, body.task, "pool", item)

    async def _classify(self, request: Request, body: ClassifyRequest) -> Response:
        pooler = self._engine.model_config.pooler
        labels = pooler.labels if pooler else ()

        def item(index: int, result: Floats) -> dict[str, Any]:
            probs = tuple(result.tolist())
            return {"index": index, "label": labels[result.argmax()], "probs": probs, "num_classes": len(probs)}

        return await self._each_input(request, body, "classify", "classify", item)

    async def _score(self, request: Request, body: ScoreRequest) -> Response:
        scoring = self._scoring(body, body.side(QUERY_NAMES), body.side(DOCUMENT_NAMES))

        def fields(batch: PoolingBatch) -> dict[str, Any]:
            scores = (scoring.score(index, batch.result) for index in range(len(scoring.documents)))
            return {"data": Rows({"index": i, "object": "score", "score": score} for i, score in enumerate(scores))}

        return await self._each_pair(request, body, scoring, "score", fields)

    async def _rerank(self, request: Request, body: RerankRequest) -> Response:
        scoring, top_n, has_text = self._scoring(body, body.query, body.documents), body.top_n, body.return_documents

        def result(index: int, score: float) -> dict[str, Any]:
            document = {"document": {"text": scoring.documents[index]}} if has_text else {}
            return {"index": index, **document, "relevance_score": score}

        def fields(batch: PoolingBatch) -> dict[str, Any]:
            scores = np.fromiter((scoring.score(index, batch.result) for index in range(len(scoring.documents))), float)
            best = map(int, np.argsort(-scores, kind="stable")[: top_n or None])
            return {"results": (result(index, float(scores[index])) for index in best)}

        return await self._each_pair(request, body, scoring, "rerank", fields)

    def _scoring(self, body: ScoringFields, queries: str | list[str], documents: str | list[str]) -> Scoring:
        limits = (body.max_tokens_per_query, body.max_tokens_per_doc)
        return Scoring(self._engine.model_config, queries, documents, *limits)

    async def _each_input(
        self,
        request: Request,
        body: ClassifyRequest,
        task: PoolingTask | None,
        prefix: str,
        item: Callable[[int, Floats], dict[str, Any]],
    ) -> Response:
        given: Any = await self._server.render(body) if body.input is None else body.input
        is_list = isinstance(given, list) and not (given and isinstance(given[0], int))
        items = given if is_list else [given]
        inputs = Inputs(items, len(items), "messages" if body.input is None else "input", body.cache_salt)
        adds = body.add_special_tokens if "add_special_tokens" in body.model_fields_set else body.input is not None
        # `item` keeps the body past its lease, so only the small fields may stay in it.
        body.input, body.messages, body.tools, body.documents = None, [], None, None
        body.chat_template, body.chat_template_kwargs = None, {}

        def fields(batch: PoolingBatch) -> dict[str, Any]:
            return {"data": (item(index, batch.result(index)) for index in range(len(batch.inputs)))}

        return await self._answer(request, body, inputs, task, prefix, fields, adds)

    async def _each_pair(
        self, request: Request, body: ScoringFields, scoring: Scoring, prefix: str, fields: Fields
    ) -> Response:
        inputs = Inputs(scoring.inputs(), scoring.input_count, "documents", body.cache_salt, body.template_kwargs())
        kept = (*scoring.queries, *scoring.documents)
        return await self._answer(request, body, inputs, "score", prefix, fields, body.add_special_tokens, kept)

    async def _answer(
        self,
        request: Request,
        body: PoolingFields,
        inputs: Inputs,
        task: PoolingTask | None,
        prefix: str,
        fields: Fields,
        add_special_tokens: bool,
        kept_texts: Iterable[str] = (),
    ) -> Response:
        engine, encoding = self._engine, body if isinstance(body, EmbeddingRequest) else None
        params = PoolingParams(
            task=task,
            dimensions=encoding.dimensions if encoding else None,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
            prompt_name=body.prompt_name,
            **{name: getattr(body, name) for name in ACTIVATION_NAMES},
        )
        with self._server.open_request(_PoolingContext, request, prefix, body.request_id, inputs.count) as ctx:
            if self._server_args.enable_log_requests:
                logger.info("Request %r: %d inputs, %r", ctx.id, inputs.count, params)
            ctx.hold(sum(map(sys.getsizeof, kept_texts)), inputs.param)
            handle = await engine.submit(
                inputs,
                params,
                ctx.id,
                body.priority,
                add_special_tokens=add_special_tokens,
                truncation_side=body.truncation_side,
            )
            ctx.add_batch(handle)
            ctx.hold(_writing_bytes(ctx.batch, encoding), inputs.param)

        async def write(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await ctx.wait()
            except Exception as error:
                return await send_error(error, scope, receive, send)
            envelope = {
                "id": ctx.id,
                "object": "list",
                "created": int(ctx.created),
                "model": self._server.model_names[0],
            }
            usage = ctx.usage().for_openai(self._server_args.enable_prompt_tokens_details)
            await send_json(send, {**envelope, **fields(ctx.batch), "usage": usage})

        return WatchedResponse(write, ctx.close)


def _encoded(result: Floats, body: EmbeddingRequest) -> object:
    """A tuple is written at one go, where a list would be written value by value."""
    if body.encoding_format == "base64":
        number = np.dtype(body.embed_dtype).newbyteorder(cast(Any, _BYTE_ORDERS[body.endianness]))
        return base64.b64encode(result.astype(number).tobytes()).decode()
    return tuple(result.tolist()) if result.ndim == 1 else Rows(row.tolist() for row in result)


def _writing_bytes(batch: PoolingBatch, body: EmbeddingRequest | None) -> int:
    if body and body.encoding_format == "base64":
        return max(map(batch.rows_of, batch.inputs)) * batch.dimensions * _BASE64_VALUE_BYTES
    return batch.dimensions * _LISTED_VALUE_BYTES
