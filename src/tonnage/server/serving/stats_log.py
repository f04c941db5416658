"""The periodic line of the server's log: throughput, the queue, the cache, and spilling."""

import logging
from typing import NamedTuple

from tonnage.core.sizes import format_bytes
from tonnage.engine.async_engine import AsyncLLMEngine
from tonnage.server.serving.metrics import Metrics

logger = logging.getLogger("tonnage")


class _Totals(NamedTuple):
    """Counts since the start, or the differences between two of them."""

    computed_tokens: int
    generated_tokens: int
    queried_tokens: int
    hit_tokens: int
    written_bytes: int
    read_bytes: int
    weight_bytes: int
    expert_bytes: int
    expert_lookups: int
    expert_hits: int
    preemptions: int


class StatsLog:
    """Logs a line for each interval in which the engine had work."""

    def __init__(self, engine: AsyncLLMEngine, metrics: Metrics, interval_seconds: float, now: float) -> None:
        self._engine, self._metrics = engine, metrics
        self._interval_seconds = interval_seconds
        self._last_time, self._last = now, self._totals()

    def tick(self, now: float) -> None:
        if (seconds := now - self._last_time) < self._interval_seconds:
            return
        totals, stats = self._totals(), self._engine.stats()
        new = _Totals(*(after - before for after, before in zip(totals, self._last, strict=True)))
        self._last_time, self._last = now, totals
        if any(new) or stats.running or stats.waiting:
            logger.info("%s", self._line(new, seconds))

    def _totals(self) -> _Totals:
        stats = self._engine.stats()
        step_tokens = sum(tokens * steps for tokens, steps in self._engine.step_sizes().items())
        return _Totals(
            step_tokens - (stats.drafted.tokens - stats.drafted.accepted_tokens),
            self._metrics.generation_tokens,
            stats.prefix_queried_tokens_total,
            stats.prefix_hit_tokens_total,
            stats.spill_written_bytes_total,
            stats.spill_read_bytes_total,
            stats.weight_read_bytes_total,
            stats.expert_read_bytes_total,
            stats.expert_lookups_total,
            stats.expert_hits_total,
            stats.preemptions_total,
        )

    def _line(self, new: _Totals, seconds: float) -> str:
        stats = self._engine.stats()
        # Counted by steps, so that a long prompt shows while it runs. Each generated token is computed once too.
        prompt_rate = max(0, new.computed_tokens - new.generated_tokens) / seconds
        tiers = (
            f"{tier.name} {tier.used_bytes / tier.capacity_bytes:.1%}" for tier in stats.tiers if tier.capacity_bytes
        )
        parts = [
            f"Prompt {prompt_rate:,.1f} tokens/s, generation {new.generated_tokens / seconds:,.1f} tokens/s",
            f"running {stats.running}, waiting {stats.waiting}",
            f"KV cache: {', '.join(tiers)}",
        ]
        if new.queried_tokens:
            parts.append(f"prefix cache hits {new.hit_tokens / new.queried_tokens:.1%}")
        if stats.spilled or new.written_bytes or new.read_bytes:
            written, read = format_bytes(new.written_bytes), format_bytes(new.read_bytes)
            parts.append(f"spilled {stats.spilled}, with {written} written and {read} read")
        if new.weight_bytes:
            parts.append(f"{format_bytes(new.weight_bytes)} of weights streamed")
        if new.expert_lookups:
            hits = new.expert_hits / new.expert_lookups
            parts.append(f"expert cache hits {hits:.1%}, with {format_bytes(new.expert_bytes)} read")
        if new.preemptions:
            parts.append(f"preempted {new.preemptions}")
        return "; ".join(parts)
