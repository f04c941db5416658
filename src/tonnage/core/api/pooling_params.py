"""vLLM's PoolingParams and PoolerConfig."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, Self, TypedDict, get_args

from tonnage.core.errors import InputError

PoolingTask = Literal["embed", "classify", "score", "token_embed", "token_classify"]

# Newest first: vLLM has called the switch for a pooler's last step by each of these names.
ACTIVATION_NAMES = ("use_activation", "normalize", "activation", "softmax")


class PoolerConfig(TypedDict, total=False):
    """The keys of --pooler-config."""

    task: str | None
    pooling_type: str | None
    seq_pooling_type: str | None
    tok_pooling_type: str | None
    dimensions: int | None
    use_activation: bool | None
    normalize: bool | None
    activation: bool | None
    softmax: bool | None


@dataclass(kw_only=True)
class PoolingParams:
    """The parameters of a pooling request.

    None leaves a choice to the model. Fields are checked again when a request is made.
    """

    task: PoolingTask | None = None
    dimensions: int | None = None  # keep an embedding's first values, before it is normalized
    truncate_prompt_tokens: int | None = None  # keep this many tokens; -1 keeps what the context holds
    prompt_name: str | None = None  # one of the model's sentence-transformers prompts, to go before each text
    use_activation: bool | None = None  # normalize an embedding, or turn logits into probabilities
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in get_args(PoolingTask):
            raise self._bad("task", f"one of {', '.join(get_args(PoolingTask))}")
        if not _is_count(self.dimensions):
            raise self._bad("dimensions", "an integer of at least 1")
        if not _is_count(self.truncate_prompt_tokens, -1):
            raise self._bad("truncate_prompt_tokens", "an integer of at least 1, or -1 for the whole context")
        if not isinstance(self.prompt_name, str | None):
            raise self._bad("prompt_name", "a string")
        for name in ACTIVATION_NAMES:
            if not isinstance(getattr(self, name), bool | None):
                raise self._bad(name, "true or false")

    @property
    def activates(self) -> bool | None:
        return next((value for name in ACTIVATION_NAMES if (value := getattr(self, name)) is not None), None)

    def clone(self) -> Self:
        return replace(self)

    def _bad(self, name: str, wanted: str) -> InputError:
        return InputError(f"{name} must be {wanted}, got {reprlib.repr(getattr(self, name))}", name)


def with_tokenization(
    params: PoolingParams | None, task: PoolingTask | None, keep_tokens: int | None, settings: Mapping[str, Any] | None
) -> tuple[PoolingParams, bool]:
    """The parameters with a call's own keywords folded in, and whether to add special tokens.

    `settings` are vLLM's `tokenization_kwargs`.
    """
    params = PoolingParams() if params is None else params
    if not isinstance(params, PoolingParams):
        raise InputError(f"pooling_params must be a PoolingParams, not a {type(params).__name__}", "pooling_params")
    if task and params.task not in (None, task):
        raise InputError(f"pooling_params asks for the task {params.task!r:.80}, and the call for {task}", "task")
    settings = settings or {}
    if unknown := settings.keys() - {"truncate_prompt_tokens", "truncation", "max_length", "add_special_tokens"}:
        raise InputError(f"tokenization_kwargs has {min(unknown)!r:.80}, which is not supported", "tokenization_kwargs")
    as_transformers = (settings.get("max_length") or -1) if settings.get("truncation") else None
    wishes = (keep_tokens, settings.get("truncate_prompt_tokens"), as_transformers, params.truncate_prompt_tokens)
    keep_tokens = next((wish for wish in wishes if wish is not None), None)
    params = replace(params, task=task or params.task, truncate_prompt_tokens=keep_tokens)
    return params, bool(settings.get("add_special_tokens", True))


def _is_count(value: object, *others: int) -> bool:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value) >= 1 or int(value) in others
    return value is None
