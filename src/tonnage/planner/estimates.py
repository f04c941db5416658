"""A plan's estimates: how many requests fit at once, and how fast one of them decodes.

A step's time is that of its reads, at a measured share of the bandwidth, plus a fixed time for each layer. Nothing is
taken to overlap. docs/fitting.md says which figures were measured.
"""

from dataclasses import dataclass
from itertools import pairwise

from tonnage.core.sizes import KIB
from tonnage.planner.candidate import Candidate
from tonnage.planner.hardware.gpus import recognize_gpu
from tonnage.planner.memory.reads import LayerReads, WeightReads
from tonnage.planner.plan import Concurrency, DecodeSpeed, Rates
from tonnage.planner.problem import Problem
from tonnage.planner.stages import Stage

_LENGTHS = (4 * KIB, 32 * KIB)
# In GB/s: two channels of DDR5, PCIe 4.0 x16 to each GPU, and one NVMe disk.
_USUAL_RAM, _USUAL_BUS, _USUAL_DISK = 60.0, 25.0, 3.0
_ALL_REDUCE_SECONDS = 20e-6  # a guess: several GPUs have never been timed
_HANDOFF_SECONDS = 100e-6  # also a guess: a GPU waits for the host in each layer whose experts are there
# By its share of the experts, how often a cache of the most recent ones hits. From llama.cpp's pull request 27861,
# which traced Qwen3.8-Flash-Next.
_HIT_RATES = ((1 / 8, 0.67), (1 / 4, 0.81))


@dataclass(frozen=True)
class _Gpu:
    """The costs of a GPU's work, as they were measured on an H200."""

    nominal_bytes_s: float

    layer_seconds = 40e-6
    _COPY_SHARE = 0.86
    # Against 16-bit weights, our kernels were no faster with 8 bits, and took this many times as long with 4.
    _NARROW_FACTOR = 1.3

    def weight_seconds(self, reads: WeightReads) -> float:
        return self.read_seconds(reads.float_bytes + 2 * (reads.wide_codes + self._NARROW_FACTOR * reads.narrow_codes))

    def read_seconds(self, size_bytes: float, products: float = 0) -> float:
        return size_bytes / (self._COPY_SHARE * self.nominal_bytes_s)


@dataclass(frozen=True)
class _Cpu:
    """The costs of a CPU's work. It waits for RAM, unless its threads are too few for the arithmetic."""

    bytes_s: float
    threads: int

    layer_seconds = 60e-6
    _READ_SHARE = 0.95  # of what the probe reads
    # For each thread, in a second: the most quantized weights that have been timed, and attention's multiply-adds.
    _CODES, _ATTENTION_PRODUCTS = 24e9, 15e9

    def weight_seconds(self, reads: WeightReads) -> float:
        decoding = (reads.wide_codes + reads.narrow_codes) / (self.threads * self._CODES)
        return self.read_seconds(reads.float_bytes) + max(self.read_seconds(reads.quantized_bytes), decoding)

    def read_seconds(self, size_bytes: float, products: float = 0) -> float:
        return max(size_bytes / (self._READ_SHARE * self.bytes_s), products / (self.threads * self._ATTENTION_PRODUCTS))


def concurrency(candidate: Candidate) -> tuple[Concurrency, ...]:
    """Of requests that lie wholly in the pool, and share no prefix."""
    lengths = [*(tokens for tokens in _LENGTHS if tokens < candidate.context), candidate.context]
    most = 0 if candidate.shortfall_bytes else candidate.step.sequences

    def requests(tokens: int) -> int:
        in_a_step = candidate.chunk_tokens // tokens if candidate.cache.transient else most
        return min(most, in_a_step, candidate.pool_pages // candidate.pages_for(tokens))

    return tuple(Concurrency(tokens, requests(tokens)) for tokens in lengths)


def rates_of(problem: Problem) -> Rates:
    """A flag's, or else what was measured, or else the usual."""
    options, measured = problem.options, problem.hardware.ram_gb_s
    return Rates(
        ram_gb_s=options.ram_bandwidth or measured or _USUAL_RAM,
        bus_gb_s=options.bus_bandwidth or _USUAL_BUS,
        disk_gb_s=options.disk_bandwidth or _USUAL_DISK,
        ram_is_measured=bool(measured and not options.ram_bandwidth),
    )


def decode_speeds(candidate: Candidate) -> tuple[DecodeSpeed, ...]:
    """None for a pooling model, or where the device's bandwidth is not known."""
    problem, rates = candidate.problem, rates_of(candidate.problem)
    devices = _stage_devices(problem, rates)
    if candidate.shortfall_bytes or problem.shard.spec.pooler or not devices:
        return ()
    disk_bytes_s = 1e9 * rates.disk_gb_s * problem.hardware.nodes
    host_gb_s = rates.ram_gb_s
    if problem.ram_is_a_tier:
        host_gb_s = min(problem.parallel.tensor * rates.bus_gb_s, rates.ram_gb_s)
    stages = list(zip(candidate.stages, devices, strict=True))
    fixed_seconds = sum(_stage_seconds(problem, rates, stage, device) for stage, device in stages)
    fixed_seconds += sum(_missed_bytes(candidate, stage) for stage in candidate.stages) / disk_bytes_s
    fixed_seconds += candidate.streamed_bytes / (1e9 * host_gb_s if candidate.weights_on_host else disk_bytes_s)

    def speed(tokens: int) -> DecodeSpeed:
        reads = problem.shard.layer_reads
        attending = sum(_attention_seconds(reads[i], device, tokens) for stage, device in stages for i in stage.layers)
        spilled = max(0, candidate.pages_for(tokens) - candidate.pool_pages)
        on_host = min(spilled, candidate.host_pages)
        spilling = candidate.spilled_page_bytes * (on_host / (1e9 * host_gb_s) + (spilled - on_host) / disk_bytes_s)
        return DecodeSpeed(tokens, float(f"{1 / (fixed_seconds + attending + spilling):.3g}"), spills=spilled > 0)

    lengths = {min(_LENGTHS[0], candidate.resident_tokens), candidate.resident_tokens, candidate.context} - {0}
    return tuple(map(speed, sorted(lengths)))


def _stage_devices(problem: Problem, rates: Rates) -> list[_Gpu | _Cpu]:
    """A stage waits for its slowest rank."""
    parallel = problem.parallel
    if problem.device == "cpu":
        is_known = rates.ram_is_measured or problem.options.ram_bandwidth
        return [_cpu(problem, rates)] * parallel.pipeline if is_known else []
    cards = problem.hardware.gpus[: parallel.ranks]
    gb_s = [gpu.bandwidth_gb_s or (recognize_gpu(gpu.name) or gpu).bandwidth_gb_s or 0 for gpu in cards]
    starts = range(0, parallel.ranks, parallel.tensor)
    return [_Gpu(1e9 * min(gb_s[start : start + parallel.tensor])) for start in starts] if all(gb_s) else []


def _cpu(problem: Problem, rates: Rates) -> _Cpu:
    """A rank's share of its host."""
    return _Cpu(1e9 * rates.ram_gb_s / problem.ranks_on_host, problem.threads)


def _stage_seconds(problem: Problem, rates: Rates, stage: Stage, device: _Gpu | _Cpu) -> float:
    """All that does not grow with the context, but for streaming and the disk."""
    shard = problem.shard
    seconds = device.weight_seconds(shard.head_reads) if stage.layers.stop == len(shard.layer_reads) else 0.0
    exchanging = 2 * _ALL_REDUCE_SECONDS if problem.parallel.tensor > 1 else 0.0
    behind_gpu = set(stage.offloaded_layers if problem.device == "cuda" else ())
    for layer in stage.layers:
        reads = shard.layer_reads[layer]
        seconds += device.layer_seconds + exchanging + device.read_seconds(2 * reads.state_bytes)  # also written
        seconds += device.weight_seconds(reads.dense)
        if layer in behind_gpu:
            seconds += _HANDOFF_SECONDS + _host_expert_seconds(problem, rates, reads.experts, device)
        else:
            seconds += device.weight_seconds(reads.experts)
    return seconds


def _host_expert_seconds(problem: Problem, rates: Rates, chosen: WeightReads, gpu: _Gpu | _Cpu) -> float:
    """The CPU multiplies them, or else they are copied to the GPU. A stage's ranks work at once, and share the RAM."""
    ranks = min(problem.parallel.tensor, problem.ranks_on_host)
    if not problem.copies_experts:
        return _cpu(problem, rates).weight_seconds(chosen)
    if problem.unified:
        return gpu.read_seconds(2 * chosen.size_bytes) + gpu.weight_seconds(chosen)
    return chosen.size_bytes / (1e9 * min(rates.bus_gb_s, rates.ram_gb_s / ranks)) + gpu.weight_seconds(chosen)


def _missed_bytes(candidate: Candidate, stage: Stage) -> float:
    """Of the experts that a token reads from disk, over the stage's ranks."""
    problem, slots, layers = candidate.problem, candidate.cache_slots(stage), stage.offloaded_layers
    if not slots:
        return 0.0
    cached_share = slots / problem.shard.experts.count(layers)
    reads = (problem.shard.layer_reads[layer] for layer in layers)
    missed = sum(each.experts.size_bytes * (1 - _hit_rate(cached_share, each.chosen_share)) for each in reads)
    return problem.parallel.tensor * missed


def _hit_rate(cached_share: float, chosen_share: float) -> float:
    """Linear between the measured rates. A cache that holds only one token's experts is taken to hit nothing."""
    measured = (point for point in _HIT_RATES if point[0] >= 2 * chosen_share)
    for (low, low_rate), (high, high_rate) in pairwise([(chosen_share, 0.0), *measured, (1.0, 1.0)]):
        if low < cached_share <= high:
            return low_rate + (high_rate - low_rate) * (cached_share - low) / (high - low)
    return float(cached_share >= 1)


def _attention_seconds(reads: LayerReads, device: _Gpu | _Cpu, tokens: int) -> float:
    keys = min(tokens, reads.window or tokens)
    return device.read_seconds(keys * reads.key_bytes, keys * reads.key_products)
