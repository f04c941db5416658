"""Drafts from n-grams against plain decoding, on a task that repeats its input and on free text."""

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


def measure(model: str, runs: int) -> None:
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
