"""The context of an accepted HTTP request: its prompts in the engine, and its token counts."""

import sys
import time
from array import array
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tonnage.core.api.logprobs import Logprobs
from tonnage.core.budget import Reserve
from tonnage.core.sizes import KIB
from tonnage.engine.async_engine import RequestHandle
from tonnage.server.serving.metrics import Metrics
from tonnage.text.parsers.reasoning_tracker import ReasoningCounter

PROMPT_BYTES = 4 * KIB  # the task and the generators that read one prompt's outputs


@dataclass(slots=True)
class SubmittedPrompt:
    """One prompt of a request, which the engine has accepted."""

    handle: RequestHandle
    first_index: int  # of its n choices, in the reply
    echo: str
    cached_tokens: int = 0
    prompt_logprobs: Logprobs | None = None


@dataclass(slots=True)
class ChoiceDelta:
    """What is new in one choice: a stream's delta, or all of it."""

    prompt: SubmittedPrompt
    index: int
    is_first: bool
    text: str
    tokens: Sequence[int]
    logprobs: Logprobs | None
    finish_reason: str | None
    stop_reason: int | str | None


class Usage(NamedTuple):
    """A request's token counts so far."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt tokens
    reasoning_tokens: int | None  # of the completion tokens, where they are counted

    def for_openai(self, with_details: bool) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        if with_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        if self.reasoning_tokens is not None:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return usage


class RequestContext:
    """One open HTTP request. It is in `open_requests` until it is closed, which aborts whatever is still running."""

    def __init__(
        self,
        reply_id: str,
        key_index: int | None,
        n: int,
        reserve: Reserve,
        metrics: Metrics,
        open_requests: dict["RequestContext", None],
    ) -> None:
        self.id = reply_id
        self.key_index = key_index  # of the API key that it came with
        self.created = time.time()
        self.prompts: list[SubmittedPrompt] = []
        self.reasoning: ReasoningCounter | None = None
        self._n = n
        self._lease = reserve.lease(0)
        self._metrics = metrics
        self._open_requests = open_requests
        self._prompt_tokens = self._completion_tokens = 0
        self._unfinished_choices = 0
        open_requests[self] = None

    def add(self, handle: RequestHandle) -> SubmittedPrompt:
        prompt = SubmittedPrompt(handle, len(self.prompts) * self._n, "")
        self.prompts.append(prompt)
        self._prompt_tokens += len(handle.prompt_token_ids)
        self._unfinished_choices += self._n
        self.hold(PROMPT_BYTES, "prompt")
        return prompt

    def hold(self, more_bytes: int, param: str) -> None:
        self._lease.resize(self._lease.amount + more_bytes, param)

    def set_echo(self, prompt: SubmittedPrompt, text: str) -> None:
        self.hold(sys.getsizeof(text), "echo")
        prompt.echo = text

    async def deltas(self, prompt: SubmittedPrompt) -> AsyncIterator[ChoiceDelta]:
        lengths: dict[int, int] = {}
        times, metrics = prompt.handle.metrics, self._metrics
        last_time = 0.0
        async for output in prompt.handle:
            if not lengths:
                prompt.cached_tokens, prompt.prompt_logprobs = output.num_cached_tokens, output.prompt_logprobs
                metrics.record_prompt(output.num_prompt_tokens, times)
                last_time = times.first_token_time or 0.0
            since, last_time = last_time, times.last_token_time or 0.0
            for new in output.outputs:
                is_first, count = new.index not in lengths, len(new.token_ids)
                lengths[new.index] = lengths.get(new.index, 0) + count
                self._completion_tokens += count
                if self.reasoning:
                    self.reasoning.add(new.index, new.token_ids)
                metrics.record_tokens(count, gaps=count - is_first, seconds=last_time - since)
                if new.finish_reason is not None:
                    self._unfinished_choices -= 1
                    metrics.record_ending(new.finish_reason)
                tokens = array("i", new.token_ids)  # a tenth of the list, for as long as the client takes to read
                new.token_ids.clear()
                index = prompt.first_index + new.index
                yield ChoiceDelta(
                    prompt, index, is_first, new.text, tokens, new.logprobs, new.finish_reason, new.stop_reason
                )
        metrics.record_request(prompt.handle, list(lengths.values()))
        prompt.handle.make_room_for(self.prompts[-1].handle)

    def usage(self) -> Usage:
        cached_tokens = sum(prompt.cached_tokens for prompt in self.prompts)
        reasoning_tokens = self.reasoning.tokens if self.reasoning else None
        return Usage(self._prompt_tokens, self._completion_tokens, cached_tokens, reasoning_tokens)

    def summary(self) -> dict[str, Any]:
        """For the memory page. It holds none of the prompt's text."""
        times = [prompt.handle.metrics for prompt in self.prompts]
        if not any(each.first_scheduled_time for each in times):
            state = "waiting"
        elif all(each.finished_time for each in times):
            state = "sending"
        else:
            state = "decoding" if any(each.first_token_time for each in times) else "prefilling"
        return {
            "id": self.id,
            "state": state,
            "prompt_tokens": self._prompt_tokens,
            "choices": self._n * len(self.prompts),
            "age_seconds": time.time() - self.created,
        }

    def close(self) -> None:
        for prompt in self.prompts:
            prompt.handle.close()
        self._metrics.record_ending("abort", self._unfinished_choices)
        self._lease.release()
        del self._open_requests[self]
