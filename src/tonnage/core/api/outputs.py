"""vLLM's output types. Wrappers set attributes of their own on them, so they have no slots and are not frozen."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tonnage.core.api.logprobs import Logprobs


@dataclass
class RequestMetrics:
    """Moments in a request's life, by `time.time()`."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None

    @property
    def time_in_queue(self) -> float | None:
        return None if self.first_scheduled_time is None else self.first_scheduled_time - self.arrival_time


@dataclass
class CompletionOutput:
    """One of a request's `n` generated sequences."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: Logprobs | None
    finish_reason: str | None = None  # "stop", "length" or "abort"
    stop_reason: int | str | None = None  # the request's own stop string or stop token, if one ended it

    def finished(self) -> bool:
        return self.finish_reason is not None

    def defer_token_ids(self, tokens: "array[int]") -> None:
        """Build `token_ids` from these on first use. For each cumulative output, that would take quadratic time."""
        del self.token_ids
        self._tokens = tokens

    if not TYPE_CHECKING:  # or a type checker would take any attribute

        def __getattr__(self, name: str) -> list[int]:
            if name != "token_ids":
                raise AttributeError(f"CompletionOutput has no attribute {name!r}")
            self.token_ids = self._tokens.tolist()
            return self.token_ids


class RequestOutput:
    """A request's prompt, and what has been generated from it."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_token_ids: Sequence[int],
        prompt_logprobs: Logprobs | None,
        outputs: list[CompletionOutput],
        finished: bool,
        metrics: RequestMetrics,
        num_cached_tokens: int = 0,
    ) -> None:
        self.request_id = request_id
        self.prompt = prompt
        self._prompt_token_ids = prompt_token_ids
        self.num_prompt_tokens = len(prompt_token_ids)
        self.prompt_logprobs = prompt_logprobs
        self.outputs = outputs
        self.finished = finished
        self.metrics = metrics
        self.num_cached_tokens = num_cached_tokens

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        """Built on first use: a list takes ten times the memory of the array behind it."""
        return list(self._prompt_token_ids)

    def __repr__(self) -> str:
        shown = ("request_id", "prompt", "prompt_token_ids", "prompt_logprobs", "outputs", "finished", "metrics")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
