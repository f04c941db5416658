"""The request bodies: their fields and types. The engine checks the ranges of sampling values."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

from tonnage.core.errors import InputError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # an error object per bad item would be a hundred times the body
Int = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Name = Annotated[str, Field(max_length=256)]
TokenIds = Items[StrictInt]

# Fields that would change the result and are not implemented, each with the values, besides null, that ask for nothing.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "response_format": ({"type": "text"},),
    "structural_tag": (),
    "structured_outputs": ({},),
    "suffix": ("",),
    "thinking_token_budget": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
}


class Body(BaseModel):
    """Unknown fields are accepted, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    model: Name | None = None


class Conversation(Body):
    """What the chat template is rendered from."""

    messages: Items[dict[str, Any]] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello!"}]])
    tools: Items[dict[str, Any]] | None = None
    documents: Items[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Name | None = None


class StreamOptions(BaseModel, defer_build=True):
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
    allowed_token_ids: TokenIds | None = None
    bad_words: Items[str] | None = None
    stop: str | Items[str] | None = Field(None, description="a string or a list of strings")
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Int = 0
    max_tokens: Int | None = None
    truncate_prompt_tokens: Int | None = None
    prompt_logprobs: Int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True


class GenerationRequest(SamplingFields):
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    best_of: Int | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: Int = 0
    request_id: Name | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in UNSUPPORTED.items():
            if name in data and data[name] not in harmless:
                raise InputError(f"{name} is not supported: leave it out", name)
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
    prompt: StrictStr | TokenIds | Items[StrictStr] | Items[TokenIds] = Field(
        description="a string, a list of token ids, or a list of either", examples=["Once upon a time"]
    )
    logprobs: Int | None = None
    add_special_tokens: bool = True


class ChatRequest(Conversation, GenerationRequest):
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)
    tool_choice: str | dict[str, Any] | None = Field(None, description='"none", or left out')

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs: true", "top_logprobs")
        if self.tool_choice != "none" and (self.tools or self.tool_choice not in (None, "auto")):
            raise InputError('tool calls are not supported: leave out tools, or set tool_choice: "none"', "tool_choice")
        return self


class TokenizeRequest(Conversation):
    """Either a prompt or messages. For a prompt, `add_special_tokens` defaults to true."""

    prompt: str | None = Field(None, examples=["Hello!"])
    messages: Items[dict[str, Any]] = []
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise InputError("give either prompt or messages", "prompt")
        return self


class DetokenizeRequest(Body):
    tokens: TokenIds
