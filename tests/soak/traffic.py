"""The kinds of client in the soak. Each sends one request, and raises unless it ends as it should."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from http.client import HTTPException, HTTPResponse
from random import Random
from statistics import fmean
from typing import Any

from tests.support.http_client import Client, read_events, strict_json, wait_until

COMPLETIONS = "/v1/completions"
CLIENT_TIMEOUT_SECONDS = 10
ROUNDING = 0.08  # mean distance in logprob between two runs of one text; another text's pages give several times this


class Traffic:
    def __init__(self, client: Client) -> None:
        plan = client.json("/memory")["plan"]
        self._client = client
        self._pool_tokens = plan["resident_tokens"]
        self._longest_tokens = min(3 * self._pool_tokens, plan["max_model_len"] - 64)
        assert self._pool_tokens < self._longest_tokens, "the pool is too large for any prompt to spill"
        self.refusals: list[int] = []
        random = Random(0)
        lengths = [*(random.randint(20, 300) for _ in range(7)), self._longest_tokens]
        self._known = [(prompt, self._score(prompt)) for prompt in (_tokens(random, count) for count in lengths)]

    def kinds(self) -> dict[Callable[[Random], None], int]:
        """With their shares, in percent."""
        return {
            self.short: 32,
            self.chat_stream: 20,
            self.several_choices: 12,
            self.prompt_logprobs: 10,
            self.known_continuation: 8,
            self.long_prompt: 4,
            self.disconnect: 10,
            self.slow_reader: 2,
            self.stalled_reader: 2,
        }

    def short(self, random: Random) -> None:
        self._complete(_body(_tokens(random, random.randint(1, 100)), random.randint(1, 32)))

    def long_prompt(self, random: Random) -> None:
        self._complete(_body(_tokens(random, random.randint(self._pool_tokens, self._longest_tokens)), 8))

    def several_choices(self, random: Random) -> None:
        body = _body(_tokens(random, random.randint(1, 200)), random.randint(1, 16))
        self._complete({**body, "n": random.randint(2, 6), "seed": random.getrandbits(31)})

    def chat_stream(self, random: Random) -> None:
        messages = [
            {"role": "system", "content": "Every chat starts with these words, so they come from the prefix cache."},
            {"role": "user", "content": f"What is {random.random()} in words? 日本語 🙂"},
        ]
        body = {"messages": messages, "max_tokens": random.randint(1, 48), "ignore_eos": True, **_STREAM}
        with self._accepted("/v1/chat/completions", body) as response:
            _check_stream(body, response)

    def prompt_logprobs(self, random: Random) -> None:
        prompt, (scores, _) = random.choice(self._known)
        choice = self._complete({**_body(prompt, 1), "prompt_logprobs": 3})["choices"][0]
        rows = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        _check_close([row[str(token)]["logprob"] for token, row in rows], scores)

    def known_continuation(self, random: Random) -> None:
        prompt, (_, continuation) = random.choice(self._known)
        choice = self._complete({**_body(prompt, 16), **_FORCED})["choices"][0]
        _check_close(choice["logprobs"]["token_logprobs"], continuation)

    def disconnect(self, random: Random) -> None:
        """Leaves at once, or while queued, or in the middle of a stream."""
        body = _body(_tokens(random, random.choice([10, 100, self._pool_tokens + 10])), 1000)
        if random.random() < 0.5:
            with contextlib.closing(self._client.send(COMPLETIONS, {**body, "stream": random.random() < 0.5})):
                time.sleep(random.choice([0, 0.05, 0.5]))
        else:
            with self._accepted(COMPLETIONS, {**body, **_STREAM}) as response:
                assert next(read_events(response))["choices"]

    def slow_reader(self, random: Random) -> None:
        body = {**_body(_tokens(random, 20), 150), "logprobs": 20, **_STREAM}
        with self._accepted(COMPLETIONS, body, small_window=True) as response:
            time.sleep(CLIENT_TIMEOUT_SECONDS / 4)
            _check_stream(body, response)

    def stalled_reader(self, random: Random) -> None:
        """Reads nothing of a reply that no buffer can hold, until the server has hung up."""
        name = f"stalled-{random.getrandbits(64)}"
        body = {**_body(_tokens(random, 600), 1), "echo": True, "logprobs": 20, "request_id": name, **_STREAM}
        with self._accepted(COMPLETIONS, body, small_window=True) as response:
            accepted = time.monotonic()
            wait_until(lambda: self._has_ended(name, accepted), seconds=600)
            with contextlib.suppress(ConnectionError, HTTPException, ValueError):
                list(read_events(response))
                raise AssertionError("the server kept the whole reply for a reader that had stalled")

    def _has_ended(self, name: str, accepted: float) -> bool:
        """Only the oldest requests are listed, so one that is missing has ended only if a younger one is there."""
        time.sleep(2)
        age_seconds = time.monotonic() - accepted
        requests = self._client.json("/memory")["requests"]
        listed = requests["oldest"]
        if any(name in request["id"] for request in listed):
            return False
        return len(listed) == requests["open"] or listed[-1]["age_seconds"] < age_seconds

    def _score(self, prompt: list[int]) -> tuple[list[float], list[float]]:
        """The logprobs of a prompt and of its forced continuation, from the server at rest."""
        scores = self._complete({**_body(prompt, 16), **_FORCED, "echo": True})["choices"][0]["logprobs"]
        return scores["token_logprobs"][1 : len(prompt)], scores["token_logprobs"][len(prompt) :]

    def _complete(self, body: dict[str, Any]) -> Any:
        with self._accepted(COMPLETIONS, body) as response:
            reply = strict_json(response.read())
        assert reply["usage"]["prompt_tokens"] == len(body["prompt"]), reply["usage"]
        _check_ending(body, reply["choices"], reply["usage"])
        return reply

    @contextlib.contextmanager
    def _accepted(self, path: str, body: dict[str, Any], small_window: bool = False) -> Iterator[HTTPResponse]:
        for _ in range(600):
            with contextlib.closing(self._client.send(path, body, small_window=small_window)) as connection:
                response = connection.getresponse()
                if response.status != 429:
                    assert response.status == 200, f"{response.status}: {response.read()!r}"
                    yield response
                    return
            self.refusals.append(response.status)
            time.sleep(int(response.headers["Retry-After"]))
        raise AssertionError("refused for ten minutes")


_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_FORCED = {"allowed_token_ids": [77], "logprobs": 0}


def _tokens(random: Random, count: int) -> list[int]:
    return random.choices(range(20, 250), k=count)


def _body(prompt: list[int], max_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}


def _check_stream(body: dict[str, Any], response: HTTPResponse) -> None:
    events = list(read_events(response))
    assert not any("error" in event for event in events), events[-1]
    endings = [choice for event in events for choice in event["choices"] if choice["finish_reason"]]
    _check_ending(body, endings, events[-1]["usage"])


def _check_ending(body: dict[str, Any], choices: list[Any], usage: dict[str, int]) -> None:
    count = body.get("n", 1)
    endings = Counter((choice["index"], choice["finish_reason"]) for choice in choices)
    assert endings == Counter((index, "length") for index in range(count)), endings
    assert usage["completion_tokens"] == count * body["max_tokens"], usage


def _check_close(logprobs: list[float], at_rest: list[float]) -> None:
    distance = fmean(abs(loaded - rested) for loaded, rested in zip(logprobs, at_rest, strict=True))
    assert distance < ROUNDING, f"logprobs under load are {distance:.3f} from those at rest"
