"""The request bodies: their fields and types. The engine checks the ranges of sampling values."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

from tonnage.core.api.structured_outputs import KINDS, StructuredOutputsParams
from tonnage.core.errors import InputError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # an error object per bad item would be a hundred times the body
Int = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Name = Annotated[str, Field(max_length=256)]
TokenIds = Items[StrictInt]
# These lists are walked on the event loop, or in the engine's.
MAX_MESSAGES = 32_768
Messages = Annotated[Items[dict[str, Any]], Field(max_length=MAX_MESSAGES)]
TokenSet = Annotated[TokenIds, Field(max_length=300_000)]  # more than any vocabulary

_LABELS = frozenset({"name", "description", "strict"})  # of a response_format; they constrain nothing

# Fields that would change the result and are not implemented, each with the values, besides null, that ask for nothing.
_UNSUPPORTED_FOR_MESSAGES: Mapping[str, tuple[object, ...]] = {"media_io_kwargs": ({},), "mm_processor_kwargs": ({},)}
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **_UNSUPPORTED_FOR_MESSAGES,
    "audio": (),
    "ec_transfer_params": ({},),
    "function_call": ("none",),
    "functions": ([],),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "repetition_detection": ({},),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}
# The rest of vLLM's fields cannot change a reply here. `user`, `session_id` and `stream_interval` concern accounting
# and pacing; `length_penalty` needs beam search; `mm_payload`, `return_mm_kwargs` and `return_token_offsets` belong to
# its /render routes; and `routed_experts_prompt_start` needs a flag that is refused.


def refuse_unsupported(data: Mapping[str, Any], unsupported: Mapping[str, tuple[object, ...]], where: str = "") -> None:
    for name, harmless in unsupported.items():
        if data.get(name) not in (None, *harmless):
            raise InputError(f"{name} is not supported{where}: leave it out", name)


class Body(BaseModel):
    """The base of all request bodies. Unknown fields are accepted, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    translation_bytes: ClassVar[int] = 0  # what its route makes of each of its objects, before the engine has them

    model: Name | None = None

    @classmethod
    def shape_for(cls, fields: Mapping[str, Any]) -> type[Self]:
        return cls


class CachedBody(Body):
    """A request whose prompts go through the prefix cache."""

    cache_salt: str | None = None


class Conversation(Body):
    """The fields of a request that the chat template is rendered from."""

    is_agent: ClassVar[bool] = False  # see `ChatInput`

    messages: Messages = Field(min_length=1, examples=[[{"role": "user", "content": "Hello!"}]])
    tools: Items[dict[str, Any]] | None = None
    documents: Items[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_image_settings(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, _UNSUPPORTED_FOR_MESSAGES)
        return data


class StreamOptions(BaseModel, defer_build=True):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(Body):
    """The fields that go to `SamplingParams` as they are. Those left out take the model's defaults."""

    n: Int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    allowed_token_ids: TokenSet | None = None
    bad_words: Items[str] | None = None
    stop: str | Items[str] | None = Field(None, description="a string or a list of strings")
    stop_token_ids: TokenSet | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Int = 0
    max_tokens: Int | None = None
    thinking_token_budget: StrictInt | None = None
    truncate_prompt_tokens: Int | None = None
    prompt_logprobs: Int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True


class ResponseFormat(BaseModel, defer_build=True, extra="allow"):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(None, examples=[{"name": "answer", "schema": {"type": "object"}}])
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")  # where some other servers have it

    def structure(self) -> dict[str, Any] | None:
        """The arguments of `StructuredOutputsParams`. A schema that stands anywhere else is refused, not dropped."""
        wrapper = self.json_schema or {}
        schemas = [each for each in (wrapper.get("schema"), self.bare_schema) if each is not None]
        keys = [key for key, value in [*wrapper.items(), *(self.model_extra or {}).items()] if value is not None]
        has_strays = not schemas and not _LABELS.issuperset(keys)
        is_missing = self.type == "json_schema" and self.json_schema is None and not schemas
        is_one_object = all(isinstance(each, dict) and each == schemas[0] for each in schemas)
        if has_strays or is_missing or not is_one_object or (schemas and self.type == "text"):
            shape = '{"type": "json_schema", "json_schema": {"schema": {...}}}'
            raise InputError(f"response_format takes one schema, and as {shape}", "response_format")
        if schemas:
            return {"json": schemas[0]}
        return None if self.type == "text" else {"json_object": True}


class StructureFields(Body):
    """The fields that ask for structured output: OpenAI's, and vLLM's new and old ones. A request uses one kind."""

    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = Field(None, description="a JSON schema, or its text")
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def structure(self) -> tuple[str, StructuredOutputsParams] | None:
        """The field that asks, and what it asks for."""
        asked: dict[str, dict[str, Any]] = {}
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                asked[f"guided_{kind}"] = {kind: value}
        if self.structured_outputs:
            known = (*KINDS, "structural_tag", "whitespace_pattern", "disable_additional_properties")
            asked["structured_outputs"] = {key: self.structured_outputs.get(key) for key in known}
        if self.response_format and (wish := self.response_format.structure()):
            asked["response_format"] = wish
        if not asked:
            return None
        name, *others = asked
        if others:
            raise InputError(f"{name} and {others[0]} both constrain the output: give one of them", name)
        asked[name].setdefault("whitespace_pattern", self.guided_whitespace_pattern)
        try:
            return name, StructuredOutputsParams(**asked[name])
        except InputError as error:
            raise InputError(str(error), name) from None


class GenerationRequest(SamplingFields, StructureFields, CachedBody):
    """The fields that chat and completion requests share."""

    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    best_of: Int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: Int = 0
    request_id: Name | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(data, UNSUPPORTED)
        return data

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.best_of not in (None, self.n):
            raise InputError("best_of is not supported: leave it out, or ask for n choices and pick one", "best_of")
        if self.stream_options and not self.stream:
            raise InputError("stream_options needs stream: true", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise InputError("prompt_logprobs cannot be streamed: set stream: false", "prompt_logprobs")
        return self


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: StrictStr | TokenIds | Items[StrictStr] | Items[TokenIds] = Field(
        description="a string, a list of token ids, or a list of either", examples=["Once upon a time"]
    )
    logprobs: Int | None = None
    add_special_tokens: bool = True


class ChatRequest(Conversation, GenerationRequest):
    """The body of /v1/chat/completions."""

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = Field(
        None, description='"none", "auto", "required", or an object of the type "function" or "allowed_tools"'
    )
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs: true", "top_logprobs")
        return self


class Invocation(GenerationRequest):
    """The body of /invocations: a chat request if it has `messages`, and otherwise a completion request."""

    @classmethod
    def shape_for(cls, fields: Mapping[str, Any]) -> Any:
        if fields.get("messages") is None and fields.get("prompt") is None:
            raise InputError(
                "give messages, as for /v1/chat/completions, or prompt, as for /v1/completions; "
                "other bodies need an embedding or classification model, and this one generates text",
                "prompt",
            )
        return CompletionRequest if fields.get("messages") is None else ChatRequest


class TokenizeRequest(Conversation):
    """The body of /tokenize. Either a prompt or messages. For a prompt, `add_special_tokens` defaults to true."""

    prompt: str | None = Field(None, examples=["Hello!"])
    messages: Messages = []
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise InputError("give either prompt or messages", "prompt")
        return self


class DetokenizeRequest(Body):
    """The body of /detokenize."""

    tokens: TokenIds


class UnloadAdapterRequest(Body):
    """The body of /v1/unload_lora_adapter."""

    lora_name: Annotated[Name, Field(min_length=1)]


class LoadAdapterRequest(UnloadAdapterRequest):
    """The body of /v1/load_lora_adapter."""

    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False  # replace the adapter that has this name
