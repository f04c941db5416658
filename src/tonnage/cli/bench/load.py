"""Sends a load test's requests at their times, and times each token of their replies."""

import asyncio
import itertools
import math
import random
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx2

from tonnage.cli.api_client import Server, ServerError, json_body, read_chunk, refusal
from tonnage.cli.bench.args import SAMPLING, BenchArgs
from tonnage.cli.bench.prompts import Prompt


@dataclass
class Outcome:
    """What happened to one request. Times are on `time.perf_counter`."""

    input_tokens: int
    output_tokens: int = 0
    sent_at: float = 0
    token_times: "array[float]" = field(default_factory=lambda: array("d"))  # of the events that had tokens
    pieces: list[str] = field(default_factory=list)  # only for --save-detailed
    has_usage: bool = False  # the counts are the server's
    error: str = ""


class LoadGenerator:
    """The client of a load test."""

    def __init__(self, args: BenchArgs, server: Server, path: str, model: str) -> None:
        self._args, self._server, self._path = args, server, path
        self._fields: dict[str, Any] = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        self._fields |= {name: getattr(args, name) for name in SAMPLING if getattr(args, name) is not None}
        if args.dataset == "random" if args.ignore_eos is None else args.ignore_eos:
            self._fields["ignore_eos"] = True
        # One connection each. A client's own pool looks at all its connections for each request.
        self._idle_clients: list[httpx2.AsyncClient] = []

    async def run(
        self, prompts: Sequence[Prompt], arrivals: Sequence[float], advance: Callable[[], None]
    ) -> list[Outcome]:
        """`arrivals` are seconds from now. The wait for --max-concurrency is not part of a request's times."""
        outcomes = [Outcome(prompt.tokens) for prompt in prompts]
        places, start = asyncio.Semaphore(self._args.max_concurrency or len(prompts)), time.perf_counter()

        def finished(_: object) -> None:
            places.release()
            advance()

        async with asyncio.TaskGroup() as group:
            for prompt, arrival, outcome in zip(prompts, arrivals, outcomes, strict=True):
                await asyncio.sleep(start + arrival - time.perf_counter())
                await places.acquire()
                group.create_task(self._request(prompt, outcome)).add_done_callback(finished)
        return outcomes

    async def close(self) -> None:
        while self._idle_clients:
            await self._idle_clients.pop().aclose()

    async def _request(self, prompt: Prompt, outcome: Outcome) -> None:
        text = (
            {"messages": [{"role": "user", "content": prompt.text}]} if self._args.is_chat else {"prompt": prompt.text}
        )
        body = json_body({**self._fields, **text, "max_tokens": prompt.output_tokens, **self._args.extra_body})
        client = self._idle_clients.pop() if self._idle_clients else httpx2.AsyncClient(**self._server.client_options())
        outcome.sent_at = time.perf_counter()
        try:
            with self._server.explaining_errors():
                async with client.stream("POST", self._path, **body) as response:
                    if not response.is_success:
                        await response.aread()
                        raise refusal(response)
                    await self._read(response, outcome)
        except ServerError as error:
            outcome.error = str(error)
        finally:
            self._idle_clients.append(client)

    async def _read(self, response: httpx2.Response, outcome: Outcome) -> None:
        ended_at = None
        async for event in httpx2.EventSource(response):
            now, chunk = time.perf_counter(), read_chunk(event.data)
            if chunk.has_token and ended_at is None:
                outcome.token_times.append(now)
            if chunk.finish_reason or chunk.is_end:
                ended_at = ended_at or now
            if self._args.save_detailed:
                outcome.pieces.append(chunk.reasoning + chunk.text)
            match chunk.usage:
                case {"prompt_tokens": int(prompt_tokens), "completion_tokens": int(completion_tokens)}:
                    outcome.input_tokens, outcome.output_tokens = prompt_tokens, completion_tokens
                    outcome.has_usage = True
        if ended_at is None:
            raise ServerError("the reply was cut short")
        if not outcome.token_times:  # its only token was the end of the text
            outcome.token_times.append(ended_at)
        if not outcome.has_usage:
            outcome.output_tokens = len(outcome.token_times)


def arrival_times(count: int, rate: float, burstiness: float, draws: random.Random) -> list[float]:
    """Gaps follow a gamma distribution whose shape is the burstiness, scaled so that the mean rate is exact."""
    if math.isinf(rate):
        return [0.0] * count
    gaps = [draws.gammavariate(burstiness, 1) if burstiness < 1e9 else 1 for _ in range(count)]
    scale = count / rate / (sum(gaps) or 1)
    return [scale * total for total in itertools.accumulate(gaps)]
