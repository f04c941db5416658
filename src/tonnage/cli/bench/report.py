"""A load test's results, under vLLM's keys and as a table."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tonnage.cli.bench.args import BenchArgs
from tonnage.cli.bench.load import Outcome

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "request_goodput": "Requests/s within --goodput",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "All tokens/s",
    "max_concurrent_requests": "Most requests at once",
}
_LATENCIES = {
    "ttft": "To the first token (TTFT)",
    "tpot": "Per later token (TPOT)",
    "itl": "Between tokens (ITL)",
    "e2el": "Whole request (E2EL)",
}


def summarize(args: BenchArgs, outcomes: Sequence[Outcome], seconds: float) -> dict[str, Any]:
    """Failed requests count only in `failed`."""
    done = [outcome for outcome in outcomes if not outcome.error]
    input_tokens, output_tokens = sum(each.input_tokens for each in done), sum(each.output_tokens for each in done)
    times, limits = [_times(each) for each in done], args.goodput_seconds()
    good = sum(all(each[name] <= limit for name, limit in limits.items()) for each in times)
    result: dict[str, Any] = {
        "duration": seconds,
        "completed": len(done),
        "failed": len(outcomes) - len(done),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) / seconds,
        "request_goodput": good / seconds if limits else None,
        "output_throughput": output_tokens / seconds,
        "total_token_throughput": (input_tokens + output_tokens) / seconds,
        "max_output_tokens_per_s": _peak_tokens_per_second(done),
        "max_concurrent_requests": _most_at_once(done),
    }
    samples: dict[str, Any] = {
        "ttft": [each["ttft"] for each in times],
        "tpot": [each["tpot"] for each, outcome in zip(times, done, strict=True) if outcome.output_tokens > 1],
        "itl": np.concatenate([[], *(np.diff(each.token_times) for each in done)]),
        "e2el": [each["e2el"] for each in times],
    }
    for name in args.metrics:
        ms = 1000 * np.asarray(samples[name] if len(samples[name]) else [0.0])
        figures = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
        figures |= {f"p{percent:g}": np.percentile(ms, percent) for percent in args.percentiles()}
        result |= {f"{figure}_{name}_ms": float(value) for figure, value in figures.items()}
    return result


def details(outcomes: Sequence[Outcome]) -> dict[str, list[Any]]:
    """A list for each figure, with an entry for each request. Times are seconds."""
    return {
        "input_lens": [each.input_tokens for each in outcomes],
        "output_lens": [0 if each.error else each.output_tokens for each in outcomes],
        "start_times": [each.sent_at for each in outcomes],
        "ttfts": [0.0 if each.error else _times(each)["ttft"] for each in outcomes],
        "itls": [np.diff(each.token_times).tolist() for each in outcomes],
        "latencies": [0.0 if each.error else _times(each)["e2el"] for each in outcomes],
        "generated_texts": ["".join(each.pieces) for each in outcomes],
        "errors": [each.error for each in outcomes],
    }


def render(args: BenchArgs, result: dict[str, Any]) -> str:
    lines = []
    for key, label in _TOTALS.items():
        if (value := result[key]) is not None:
            lines.append(f"{label:<28}{value:>11,}" if isinstance(value, int) else f"{label:<28}{value:>11,.2f}")
    figures = ["mean", "median", *(f"p{percent:g}" for percent in args.percentiles())]
    lines += ["", f"{'Milliseconds':<28}" + "".join(f"{figure:>11}" for figure in figures)]
    for name in args.metrics:
        values = (result[f"{figure}_{name}_ms"] for figure in figures)
        lines.append(f"{_LATENCIES[name]:<28}" + "".join(f"{value:>11,.1f}" for value in values))
    return "\n".join(lines)


def _times(outcome: Outcome) -> dict[str, float]:
    first, last = outcome.token_times[0], outcome.token_times[-1]
    pace = (last - first) / max(1, outcome.output_tokens - 1)
    return {"ttft": first - outcome.sent_at, "tpot": pace, "e2el": last - outcome.sent_at}


def _peak_tokens_per_second(done: Sequence[Outcome]) -> float:
    """The most events with tokens in any whole second of the test."""
    start = min((each.sent_at for each in done), default=0)
    counts = Counter(int(time - start) for each in done for time in each.token_times)
    return float(max(counts.values(), default=0))


def _most_at_once(done: Sequence[Outcome]) -> int:
    changes = sorted([*((each.sent_at, 1) for each in done), *((each.token_times[-1], -1) for each in done)])
    return max(itertools.accumulate(change for _, change in changes), default=0)
