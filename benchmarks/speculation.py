"""Drafts against plain decoding: from n-grams, and from a draft model."""

import inspect
import json
import textwrap
from contextlib import ExitStack, closing

from benchmarks.served import Served, decode_speed
from benchmarks.spilling import pool_for

_DRAFTING = ("--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 7}))
_CODE = "\n\n".join(inspect.getsource(function) for function in (textwrap.dedent, textwrap.indent))
_EDIT = f"```python\n{_CODE}```\nRepeat this code exactly, but rename `margin` to `common`."
_ESSAY = "Write an essay on the history of lighthouses."
_PROGRAM = "Write a Python class for an LRU cache, with get and put methods, using a doubly linked list."
# New tokens, without drafts and with them. A plain step takes the same time whatever its token is, so fewer will do.
_RESIDENT_TOKENS, _STREAMED_TOKENS = (32, 128), (6, 64)


def measure_ngrams(model: str, runs: int) -> None:
    with ExitStack() as stack:

        def servers(*flags: object) -> list[Served]:
            return [stack.enter_context(closing(Served(model, *flags, *more))) for more in ((), _DRAFTING)]

        resident = servers()
        spilled = servers(*pool_for(resident[0], 256))
        for name, task, pair in (
            ("edit", _EDIT, resident),
            ("edit, spilled", _EDIT, spilled),
            ("essay", _ESSAY, resident),
        ):
            prompt = pair[0].tokenize(messages=[{"role": "user", "content": task}])
            rounds = [[decode_speed(list(served.arrivals(prompt, 160))) for served in pair] for _ in range(runs)]
            plain, drafting = map(max, zip(*rounds, strict=True))
            print(f"drafts: {name:<14}{drafting:7.1f} tokens/s   {drafting / plain:.2f}x plain decoding")


def measure_draft_model(model: str, draft: str, runs: int) -> None:
    drafting = ("--speculative-config", json.dumps({"model": draft}))
    for flags, new_tokens, tasks in (
        ((), _RESIDENT_TOKENS, {"code": _PROGRAM, "prose": _ESSAY}),
        (("--memory-limit", "2GiB"), _STREAMED_TOKENS, {"code, streamed": _PROGRAM}),
    ):
        with closing(Served(model, *flags)) as plain, closing(Served(model, *flags, *drafting)) as served:
            for name, task in tasks.items():
                _compare(name, task, plain, served, new_tokens, runs)


def _compare(name: str, task: str, plain: Served, drafting: Served, new_tokens: tuple[int, int], runs: int) -> None:
    def counts() -> list[float]:
        return [drafting.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")]

    prompt, before = plain.tokenize(messages=[{"role": "user", "content": task}]), counts()
    pair = list(zip((plain, drafting), new_tokens, strict=True))
    rounds = [[decode_speed(list(served.arrivals(prompt, tokens))) for served, tokens in pair] for _ in range(runs)]
    base, speed = map(max, zip(*rounds, strict=True))
    drafted, accepted = (after - earlier for after, earlier in zip(counts(), before, strict=True))
    print(
        f"draft model: {name:<15}{speed:6.2f} tokens/s   {speed / base:.2f}x plain decoding, at {base:.2f};"
        f" {accepted:.0f} of {drafted:.0f} drafts accepted"
    )
