"""The request bodies of the routes for pooling models."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, StrictStr, model_validator

from tonnage.core.errors import InputError
from tonnage.core.pooling_params import PoolingTask
from tonnage.server.protocol import CachedBody, Conversation, Int, Items, Name, TokenIds

# vLLM has had each of these names for the two sides of a score request.
QUERY_NAMES, DOCUMENT_NAMES = ("queries", "text_1", "data_1"), ("documents", "text_2", "data_2", "items")

_TEXTS = "a string or a list of strings"


class PoolingFields(CachedBody):
    truncate_prompt_tokens: Int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    priority: Int = 0
    request_id: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if data.get(name):
                raise InputError(f"{name} is not supported: give truncate_prompt_tokens", name)
        if data.get("instruction"):
            raise InputError("instruction is not supported: write it into the text", "instruction")
        return data


class ClassifyRequest(PoolingFields, Conversation):
    """Either input or messages. For input, `add_special_tokens` defaults to true."""

    input: StrictStr | TokenIds | Items[StrictStr] | Items[TokenIds] | None = Field(
        None, description="a string, a list of token ids, or a list of either", examples=["A cat sits on the mat."]
    )
    messages: Items[dict[str, Any]] = []  # noqa: RUF012 (pydantic copies it)
    add_generation_prompt: bool = False

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.input is None) == (not self.messages):
            raise InputError("give either input or messages", "input")
        return self


class EmbeddingRequest(ClassifyRequest):
    dimensions: Int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # of base64's numbers
    endianness: Literal["native", "big", "little"] = "native"


class PoolingRequest(EmbeddingRequest):
    task: PoolingTask | None = None


class ScoreRequest(PoolingFields):
    """One query and any number of documents, or as many of each."""

    queries: StrictStr | Items[StrictStr] | None = Field(None, description=_TEXTS, examples=["capital of Norway"])
    documents: StrictStr | Items[StrictStr] | None = Field(None, description=_TEXTS, examples=[["Oslo", "Bergen"]])
    text_1: StrictStr | Items[StrictStr] | None = Field(None, description=_TEXTS)
    text_2: StrictStr | Items[StrictStr] | None = Field(None, description=_TEXTS)
    data_1: StrictStr | Items[StrictStr] | None = Field(None, description=_TEXTS)
    data_2: StrictStr | Items[StrictStr] | None = Field(None, description=_TEXTS)
    items: StrictStr | Items[StrictStr] | None = Field(None, description=_TEXTS)

    def side(self, names: tuple[str, ...]) -> str | list[str]:
        given = [name for name in names if name in self.model_fields_set]
        if len(given) != 1:
            raise InputError(f"give exactly one of {', '.join(names)}", names[0])
        texts: str | list[str] = getattr(self, given[0])
        if texts == []:
            raise InputError(f"{given[0]} is empty: give at least one text", given[0])
        return texts


class RerankRequest(PoolingFields):
    query: StrictStr = Field(examples=["capital of Norway"])
    documents: StrictStr | Items[StrictStr] = Field(description=_TEXTS, examples=[["Oslo", "Bergen"]])
    top_n: Int = Field(0, ge=0)  # 0 is all


class PoolingInvocation(PoolingFields):
    """Whichever request its fields belong to."""

    @classmethod
    def shape_for(cls, fields: Mapping[str, Any]) -> Any:
        given = {name for name, value in fields.items() if value is not None}
        if "query" in given:
            return RerankRequest
        if not given.isdisjoint(QUERY_NAMES):
            return ScoreRequest
        if not given.isdisjoint(("input", "messages")):
            return PoolingRequest
        if "prompt" in given:
            raise InputError("prompt needs a model that generates text, and this one does not: give input", "model")
        raise InputError("give input, as for /v1/embeddings or /classify, or the body of /score or /rerank", "input")
