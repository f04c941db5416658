"""Prometheus metrics: vLLM's, under its present and its older names, and Tonnage's own for tiers and spilling."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from tonnage.core.api.outputs import RequestMetrics
from tonnage.engine.async_engine import AsyncLLMEngine, RequestHandle

_OTHER_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:kv_offload_cpu_cache_usage_perc": "vllm:cpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
    "vllm:request_queue_time_seconds": "vllm:time_in_queue_requests",
    "tonnage:spill_written_bytes": "vllm:kv_offload_store_bytes",
    "tonnage:spill_read_bytes": "vllm:kv_offload_load_bytes",
}
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]


class _Histogram:
    """Unlike the library's, it takes many equal observations at once, and no lock: one event loop feeds it."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS) -> None:
        self._name, self._meaning = f"vllm:{name}", meaning
        self._total = 0.0
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._total += value * times

    def family(self) -> Metric:
        names = [*(str(round(float(bound), 6)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(names, itertools.accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._total)


class Metrics:
    """The Prometheus collector: counts of requests, and the engine's statistics."""

    def __init__(self, engine: AsyncLLMEngine, *, sees_requests: bool = True) -> None:
        """Where requests reach the engine by another server, the series that count them are left out."""
        self._sees_requests = sees_requests
        self._engine = engine
        self._labels = {"engine": "0", "model_name": engine.model_config.served_model_name}
        self._prompt_tokens = self.generation_tokens = 0
        self._endings = dict.fromkeys(("stop", "length", "abort"), 0)
        context = engine.model_config.max_model_len
        sizes = [step * 10**power for power in range(len(str(context))) for step in (1, 2, 5)]
        self._first_token = _Histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gaps = _Histogram("inter_token_latency_seconds", "Between two tokens of a sequence.")
        self._pace = _Histogram("request_time_per_output_token_seconds", "A request's mean time per token.")
        self._latency = _Histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self._queue = _Histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = _Histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self._decode = _Histogram("request_decode_time_seconds", "From the first token to the last.")
        self._inference = _Histogram("request_inference_time_seconds", "From the first step to the end.")
        self._prompts = _Histogram("request_prompt_tokens", "Tokens in a prompt.", sizes)
        self._outputs = _Histogram("request_generation_tokens", "Tokens generated for a request.", sizes)
        self._longest = _Histogram("request_max_num_generation_tokens", "Tokens in its longest choice.", sizes)
        self._limits = _Histogram("request_params_max_tokens", "A request's max_tokens.", sizes)
        self._choices = _Histogram("request_params_n", "A request's n.", (1, 2, 5, 10, 20))
        self._histograms = [each for each in vars(self).values() if isinstance(each, _Histogram)]

    def record_prompt(self, tokens: int, times: RequestMetrics) -> None:
        self._prompt_tokens += tokens
        if times.first_token_time is not None:
            self._first_token.observe(times.first_token_time - times.arrival_time)

    def record_tokens(self, count: int, gaps: int, seconds: float) -> None:
        """Tokens that are read together share the time since the last were read."""
        self.generation_tokens += count
        if gaps > 0:
            self._gaps.observe(seconds / gaps, gaps)

    def record_ending(self, reason: str, choices: int = 1) -> None:
        self._endings[reason] += choices

    def record_request(self, handle: RequestHandle, lengths: Sequence[int]) -> None:
        times = handle.metrics
        if not (times.first_scheduled_time and times.finished_time and lengths):
            return
        first_token_time = times.first_token_time or times.finished_time
        decode_seconds = (times.last_token_time or first_token_time) - first_token_time
        self._latency.observe(times.finished_time - times.arrival_time)
        self._queue.observe(max(0, times.first_scheduled_time - times.arrival_time))
        self._prefill.observe(first_token_time - times.first_scheduled_time)
        self._decode.observe(decode_seconds)
        self._inference.observe(times.finished_time - times.first_scheduled_time)
        if max(lengths) > 1:
            self._pace.observe(decode_seconds / (max(lengths) - 1))
        self._prompts.observe(len(handle.prompt_token_ids))
        self._outputs.observe(sum(lengths))
        self._longest.observe(max(lengths))
        self._limits.observe(handle.max_tokens)
        self._choices.observe(len(lengths))

    def record_pooling(self, lengths: Sequence[int], times: RequestMetrics) -> None:
        """Each input that was pooled is a sequence. The times are those of the request as a whole."""
        self._prompt_tokens += sum(lengths)
        self._endings["stop"] += len(lengths)
        for length in lengths:
            self._prompts.observe(length)
        if times.first_scheduled_time and times.finished_time:
            self._latency.observe(times.finished_time - times.arrival_time)
            self._queue.observe(max(0, times.first_scheduled_time - times.arrival_time))
            self._inference.observe(times.finished_time - times.first_scheduled_time)

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            family.samples = [each._replace(labels={**self._labels, **each.labels}) for each in family.samples]
            yield family
            if other_name := _OTHER_NAMES.get(family.name):
                other = Metric(other_name, family.documentation, family.type)
                other.samples = [
                    each._replace(name=each.name.replace(family.name, other_name)) for each in family.samples
                ]
                yield other

    def _request_families(self) -> Iterator[Metric]:
        counter = CounterMetricFamily
        yield counter("vllm:prompt_tokens", "Prompt tokens processed.", self._prompt_tokens)
        yield counter("vllm:generation_tokens", "Tokens generated.", self.generation_tokens)
        endings = counter("vllm:request_success", "Sequences that ended.", labels=["finished_reason"])
        for reason, count in self._endings.items():
            endings.add_metric([reason], count)
        yield endings
        yield from map(_Histogram.family, self._histograms)

    def _families(self) -> Iterator[Metric]:
        engine, gauge, counter = self._engine, GaugeMetricFamily, CounterMetricFamily
        stats, plan = engine.stats(), engine.plan
        shares = {tier.name: tier.used_bytes / max(1, tier.capacity_bytes) for tier in stats.tiers}
        queried, hits = stats.prefix_queried_tokens_total, stats.prefix_hit_tokens_total
        yield gauge("vllm:num_requests_running", "Sequences that are running.", stats.running)
        yield gauge("vllm:num_requests_waiting", "Sequences that are waiting.", stats.waiting)
        yield gauge("vllm:num_requests_swapped", "Running sequences that have spilled.", stats.spilled)
        yield gauge("vllm:kv_cache_usage_perc", "Share of the device's KV pool in use, 0 to 1.", shares["device"])
        yield gauge("vllm:kv_offload_cpu_cache_usage_perc", "The same for the host tier.", shares.get("host", 0))
        yield gauge("vllm:gpu_prefix_cache_hit_rate", "Hits per query, since the start.", hits / max(1, queried))
        yield counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", queried)
        yield counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.", hits)
        yield counter("vllm:num_preemptions", "Sequences that gave up their place.", stats.preemptions_total)
        if engine.args.speculation:
            drafts, tokens, accepted = stats.drafted
            yield counter("vllm:spec_decode_num_drafts", "Runs of guessed tokens that were checked.", drafts)
            yield counter("vllm:spec_decode_num_draft_tokens", "Tokens in them.", tokens)
            yield counter("vllm:spec_decode_num_accepted_tokens", "Those that were right.", accepted)
        if self._sees_requests:
            yield from self._request_families()
        steps = _Histogram("iteration_tokens_total", "Tokens in a step.", [2**power for power in range(15)])
        for tokens, count in engine.step_sizes().items():
            steps.observe(tokens, count)
        yield steps.family()
        config = {
            "block_size": plan.page_tokens,
            "num_gpu_blocks": plan.pool_pages,
            "cache_dtype": engine.args.kv_cache_dtype,
            "enable_prefix_caching": engine.args.enable_prefix_caching,
        }
        info = gauge("vllm:cache_config_info", "The KV pool's shape.", labels=list(config))
        info.add_metric([str(value) for value in config.values()], 1)
        yield info

        for name, meaning, values in (
            ("capacity", "Size of a KV tier.", [tier.capacity_bytes for tier in stats.tiers]),
            ("used", "Held by live sequences.", [tier.used_bytes for tier in stats.tiers]),
            ("cached", "Held only by the prefix cache.", [tier.cached_bytes for tier in stats.tiers]),
        ):
            family = gauge(f"tonnage:tier_{name}_bytes", meaning, labels=["tier"])
            for tier, value in zip(stats.tiers, values, strict=True):
                family.add_metric([tier.name], value)
            yield family
        yield counter("tonnage:spill_written_bytes", "KV written to lower tiers.", stats.spill_written_bytes_total)
        yield counter("tonnage:spill_read_bytes", "KV read from lower tiers.", stats.spill_read_bytes_total)
        yield counter("tonnage:weight_read_bytes", "Streamed weights read.", stats.weight_read_bytes_total)
        yield counter("tonnage:expert_read_bytes", "Experts read from disk.", stats.expert_read_bytes_total)
        yield counter("tonnage:expert_cache_queries", "Experts looked up in their cache.", stats.expert_lookups_total)
        yield counter("tonnage:expert_cache_hits", "Experts found in their cache.", stats.expert_hits_total)
        yield gauge("tonnage:reserve_capacity_bytes", "Room for arriving requests.", engine.reserve.capacity_bytes)
        yield gauge("tonnage:reserve_used_bytes", "The part of it that is leased.", engine.reserve.used_bytes)
        yield gauge("tonnage:gpu_unusable", "1 if it runs on the CPU beside a GPU.", int(bool(plan.gpu_warning)))
        yield gauge("tonnage:planned_peak_host_bytes", "The plan's bound on resident memory.", plan.host.peak_bytes)
        peak_bytes = self._engine.resident_bytes().peak + stats.rank_peak_host_bytes
        yield gauge("tonnage:peak_host_bytes", "Peak resident memory.", peak_bytes)
