"""vLLM's SamplingParams."""

import copy
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral, Real
from typing import Any, Self

from tonnage.core.api.structured_outputs import StructuredOutputsParams
from tonnage.core.errors import InputError

# Stop strings and bad words are checked between steps, so their size delays every request in the batch.
MAX_PHRASES = 256
MAX_PHRASE_CHARS = 1024

_GREEDY_BELOW = 1e-5
_INT64 = 2**63


class RequestOutputKind(Enum):
    """Whether each output holds all the text so far or only what is new, or only a final one comes."""

    CUMULATIVE = 0  # each output holds everything so far
    DELTA = 1  # each output holds what is new
    FINAL_ONLY = 2


@dataclass
class SamplingParams:
    """A request's sampling parameters. Fields may be changed later; they are checked again when it is made."""

    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None runs to the end of the context; 0 only scores the prompt
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # no effect, as with vLLM's fast tokenizers
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None  # keep the prompt's last k tokens; -1 keeps what the context holds
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # the older name; it is moved to the newer one
    thinking_token_budget: int | None = None  # the reasoning is closed after so many tokens; -1 is no limit
    logits_processors: Any = None
    extra_args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_lengths()
        self.stop = _phrases("stop", self.stop)
        self.bad_words = _phrases("bad_words", self.bad_words)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InputError("allowed_token_ids is empty, so no token could be drawn", "allowed_token_ids")
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        if self.stop and not self.detokenize:
            raise InputError("stop strings need detokenize=True", "stop")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise _bad("output_kind", "a RequestOutputKind", self.output_kind)
        if self.logits_processors:
            raise InputError("logits_processors is not supported", "logits_processors")
        self._check_structure()

    @property
    def is_constrained(self) -> bool:
        return bool(self.structured_outputs or self.guided_decoding)

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Like the constructor, but None selects a field's default. For `max_tokens` it still means no limit."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def require_grammar_compatible(self) -> None:
        """Refuse the fields that cannot be honoured together with a grammar."""
        for name in ("allowed_token_ids", "bad_words"):
            if getattr(self, name):
                raise InputError(f"{name} could leave a grammar no token to draw: leave one of them out", name)

    def _check_numbers(self) -> None:
        self.n = _integer("n", self.n, 1)
        if self.best_of not in (None, self.n):
            raise InputError(f"best_of ({self.best_of}) other than n ({self.n}) is not supported", "best_of")
        self.presence_penalty = _number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _number("repetition_penalty", self.repetition_penalty, 0, above=True)
        self.temperature = _number("temperature", self.temperature, 0)
        if self.temperature < _GREEDY_BELOW:
            self.temperature = 0.0
        self.top_p = _number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = _integer("top_k", self.top_k, -1)
        self.min_p = _number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = None if self.seed == -1 else _integer("seed", self.seed, -_INT64, 2 * _INT64)

    def _check_structure(self) -> None:
        for name in ("structured_outputs", "guided_decoding"):
            value = getattr(self, name)
            if not isinstance(value, StructuredOutputsParams | None):
                raise _bad(name, "a StructuredOutputsParams", value)
        if self.structured_outputs and self.guided_decoding:
            raise InputError("give structured_outputs or guided_decoding, not both", "guided_decoding")
        if given := self.structured_outputs or self.guided_decoding:
            self.structured_outputs, self.guided_decoding = replace(given), None
            self.require_grammar_compatible()

    def _check_lengths(self) -> None:
        for name in ("logprobs", "prompt_logprobs", "truncate_prompt_tokens"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _integer(name, int(value) if isinstance(value, bool) else value, -1))
        if self.thinking_token_budget is not None:
            budget = _integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        if self.truncate_prompt_tokens == 0:
            raise _bad("truncate_prompt_tokens", "-1 or at least 1", 0)
        self.min_tokens = _integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = _integer("max_tokens", self.max_tokens, 1 if self.prompt_logprobs is None else 0)
            if self.min_tokens > self.max_tokens:
                raise _bad("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)


def _bad(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{name} must be {wanted}, got {reprlib.repr(value)}", name)


def _integer(name: str, value: object, least: int, below: int = _INT64) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise _bad(name, f"an integer of at least {least}", value)
    if int(value) >= below:
        raise InputError(f"{name} must be below {below}", name)
    return int(value)


def _number(name: str, value: Any, least: float, most: float = 1e30, *, above: bool = False) -> float:
    """The default bound keeps a value finite in 32 bits. NaN fails every comparison."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number: Any = value
        if least <= number <= most and not (above and number == least):
            return float(number)
    lower = f"above {least}" if above else f"at least {least}"
    raise _bad(name, f"a finite number {lower}" + (f" and at most {most}" if most < 1e30 else ""), value)


def _phrases(name: str, value: object) -> list[str]:
    phrases = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(phrases, list | tuple | set) or not all(isinstance(each, str) and each for each in phrases):
        raise _bad(name, "a string or a list of strings, none of them empty", value)
    if len(phrases) > MAX_PHRASES or any(len(each) > MAX_PHRASE_CHARS for each in phrases):
        raise InputError(f"{name} takes at most {MAX_PHRASES} strings of {MAX_PHRASE_CHARS} characters", name)
    return list(phrases)


def _token_ids(name: str, value: object) -> list[int]:
    if value is None:
        return []
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise _bad(name, "a list of token ids", value)
    return [_integer(name, token, 0) for token in value]


def _logit_bias(value: object) -> dict[int, float]:
    """JSON spells the token ids as strings. As in vLLM, each bias is clamped to ±100."""
    try:
        if isinstance(value, Mapping) and not any(map(math.isnan, value.values())):
            return {int(token): max(-100.0, min(100.0, float(bias))) for token, bias in value.items()}
    except (TypeError, ValueError, OverflowError):
        pass
    raise _bad("logit_bias", "a mapping from token ids to numbers", value)
