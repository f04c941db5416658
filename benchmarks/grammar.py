"""Whether a small model's constrained output is valid, and what the grammar costs: python -m benchmarks.grammar"""

import json
import statistics
import time
from contextlib import closing

import jsonschema

from benchmarks.served import Served, decode_speed
from benchmarks.workloads import smol
from tests.support.http_client import read_events
from tests.support.schemas import SCHEMAS


def decode(served: Served, question: str, **fields: object) -> tuple[str, list[tuple[float, int]]]:
    """The reply, and the time of each event with the tokens so far. The first entry is the request's start."""
    counting = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, **counting, **fields}
    text, arrivals = "", [(time.perf_counter(), 0)]
    with closing(served.client.send("/v1/chat/completions", body)) as connection:
        for event in read_events(connection.getresponse()):
            if event["choices"]:
                text += event["choices"][0]["delta"]["content"]
                arrivals.append((time.perf_counter(), event["usage"]["completion_tokens"]))
    return text, arrivals


def is_valid(text: str, schema: dict[str, object]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> None:
    """Each schema's reply is followed by a free one of the same length to the same prompt."""
    valid, tokens, seconds, waits = 0, 0, {"constrained": 0.0, "free": 0.0}, []
    with closing(Served(smol("135M"))) as served:
        for name, schema in SCHEMAS.items():
            question = f"Give an example in JSON: {name}."
            decode(served, question, max_tokens=1)  # caches the prompt
            text, bound = decode(served, question, max_tokens=600, structured_outputs={"json": schema})
            _, free = decode(served, question, max_tokens=bound[-1][1], ignore_eos=True)
            is_good = is_valid(text, schema)
            valid += is_good
            if not is_good:
                print(f"invalid: {name}: {text!r}")
            waits.append((bound[1][0] - bound[0][0]) - (free[1][0] - free[0][0]))
            if min(len(bound), len(free)) > 2:
                count = bound[-1][1] - 1
                tokens += count
                seconds["constrained"] += count / decode_speed(bound[1:])
                seconds["free"] += count / decode_speed(free[1:])
    print(f"valid: {valid} of {len(SCHEMAS)}")
    for kind, total in seconds.items():
        print(f"{kind}: {tokens / total:.1f} tokens/s over {tokens} tokens, {seconds['free'] / total:.3f}x")
    print(f"wait for a new grammar: {waits[0]:.2f} s for the first, then a median of {statistics.median(waits):.2f} s")


if __name__ == "__main__":
    main()
