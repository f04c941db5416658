"""The request bodies of the routes for pooling models."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictStr, model_validator

from tonnage.core.api.pooling_params import PoolingTask
from tonnage.core.errors import InputError
from tonnage.server.protocol.requests import (
    CachedBody,
    Conversation,
    Int,
    Items,
    Messages,
    Name,
    TokenIds,
    refuse_unsupported,
)

# vLLM has had each of these names for the two sides of a score request.
QUERY_NAMES, DOCUMENT_NAMES = ("queries", "text_1", "data_1"), ("documents", "text_2", "data_2", "items")

# Fields of vLLM's and Cohere's that would change the result, each with the values, besides null, that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "max_chunks_per_doc": (1,),
    "mm_processor_kwargs": ({},),
    "padding": ("do_not_pad", False),
    "rank_fields": ([], ["text"]),
}
_TEXTS = 'a string, {"text": ...} or {"content": [text parts]}, or a list of them'


def _text_of(given: object) -> object:
    """Cohere's and Jina's clients send a document as an object, and vLLM's as content parts."""
    if not isinstance(given, dict):
        return given
    parts = given.get("content")
    if not isinstance(parts, list):
        return given if given.keys() & {"image", "image_url"} else given.get("text", given)
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else None for part in parts]
    return "\n".join(texts) if all(isinstance(text, str) for text in texts) else given


Count = Annotated[int, Field(ge=0, lt=2**63)]
Text = Annotated[StrictStr, BeforeValidator(_text_of)]
Texts = Text | Items[Text]


class PoolingFields(CachedBody):
    """The fields that all pooling requests share."""

    truncate_prompt_tokens: Int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: Name | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None
    priority: Int = 0
    request_id: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, _UNSUPPORTED, " by this route")
        return data


class ScoringFields(PoolingFields):
    """The fields that /score and /rerank share."""

    max_tokens_per_query: Count = 0  # 0 is no limit
    max_tokens_per_doc: Count = 0
    add_special_tokens: bool = True
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    def template_kwargs(self) -> dict[str, Any]:
        return ({"instruction": self.instruction} if self.instruction else {}) | self.chat_template_kwargs


class ClassifyRequest(PoolingFields, Conversation):
    """The body of /classify. Either input or messages. For input, `add_special_tokens` defaults to true."""

    input: StrictStr | TokenIds | Items[StrictStr] | Items[TokenIds] | None = Field(
        None, description="a string, a list of token ids, or a list of either", examples=["A cat sits on the mat."]
    )
    messages: Messages = []  # noqa: RUF012 (pydantic copies it)
    add_generation_prompt: bool = False

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.input is None) == (not self.messages):
            raise InputError("give either input or messages", "input")
        return self


class EmbeddingRequest(ClassifyRequest):
    """The body of /v1/embeddings."""

    dimensions: Int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # of base64's numbers
    endianness: Literal["native", "big", "little"] = "native"


class PoolingRequest(EmbeddingRequest):
    """The body of /pooling."""

    task: PoolingTask | None = None


class ScoreRequest(ScoringFields):
    """The body of /score. One query and any number of documents, or as many of each."""

    queries: Texts | None = Field(None, description=_TEXTS, examples=["capital of Norway"])
    documents: Texts | None = Field(None, description=_TEXTS, examples=[["Oslo", "Bergen"]])
    text_1: Texts | None = Field(None, description=_TEXTS)
    text_2: Texts | None = Field(None, description=_TEXTS)
    data_1: Texts | None = Field(None, description=_TEXTS)
    data_2: Texts | None = Field(None, description=_TEXTS)
    items: Texts | None = Field(None, description=_TEXTS)

    def side(self, names: tuple[str, ...]) -> str | list[str]:
        given = [name for name in names if name in self.model_fields_set]
        if len(given) != 1:
            raise InputError(f"give exactly one of {', '.join(names)}", names[0])
        texts: str | list[str] = getattr(self, given[0])
        if texts == []:
            raise InputError(f"{given[0]} is empty: give at least one text", given[0])
        return texts


class RerankRequest(ScoringFields):
    """The body of /rerank."""

    query: Text = Field(description="a string", examples=["capital of Norway"])
    documents: Texts = Field(description=_TEXTS, examples=[["Oslo", "Bergen"]])
    top_n: Count = 0  # 0 is all
    return_documents: bool = True


class PoolingInvocation(PoolingFields):
    """The body of /invocations for a pooling model: whichever request its fields belong to."""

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
