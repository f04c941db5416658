"""A plan's estimates: how many requests fit at once, and the decode speed that memory bandwidth allows."""

from tonnage.core.sizes import KIB
from tonnage.planner.candidate import Candidate
from tonnage.planner.hardware.gpus import recognize_gpu
from tonnage.planner.plan import Concurrency, DecodeSpeed
from tonnage.spec.layer import Layer
from tonnage.spec.mlps import Moe
from tonnage.spec.weight_layout import weight_bytes

_LENGTHS = (4 * KIB, 32 * KIB)
# Bytes a second: what PCIe 4.0 x16 delivers to each GPU, and what an NVMe disk delivers to all.
_HOST_RATE, _DISK_RATE = 25e9, 3e9


def concurrency(candidate: Candidate) -> tuple[Concurrency, ...]:
    """Of requests that lie wholly in the pool, and share no prefix."""
    lengths = [*(tokens for tokens in _LENGTHS if tokens < candidate.context), candidate.context]
    most = 0 if candidate.shortfall_bytes else candidate.step.sequences

    def requests(tokens: int) -> int:
        in_a_step = candidate.chunk_tokens // tokens if candidate.cache.transient else most
        return min(most, in_a_step, candidate.pool_pages // candidate.pages_for(tokens))

    return tuple(Concurrency(tokens, requests(tokens)) for tokens in lengths)


def decode_speeds(candidate: Candidate) -> tuple[DecodeSpeed, ...]:
    """A step of one request reads the weights that its token uses, and its whole cache. Nothing else is counted."""
    problem = candidate.problem
    cards = problem.hardware.gpus[: problem.parallel.ranks]
    rates = [gpu.bandwidth_gb_s or (recognize_gpu(gpu.name) or gpu).bandwidth_gb_s or 0 for gpu in cards]
    device_rate = 1e9 * min(rates, default=0)
    if candidate.shortfall_bytes or problem.shard.spec.pooler or not device_rate:
        return ()
    shard, tensor = problem.shard, problem.parallel.tensor
    used_bytes = shard.head_bytes + sum(shard.layer_bytes) - sum(_idle_bytes(candidate, x) for x in shard.spec.layers)
    streaming = candidate.streamed_bytes / (tensor * _HOST_RATE if candidate.weights_on_host else _DISK_RATE)

    def speed(tokens: int) -> DecodeSpeed:
        cached_bytes = sum(shard.cache.bytes_by_layer(shard.spec, tokens, 1))
        spilled = max(0, candidate.pages_for(tokens) - candidate.pool_pages)
        on_host = min(spilled, candidate.host_pages)
        spilling = candidate.spilled_page_bytes * (on_host / (tensor * _HOST_RATE) + (spilled - on_host) / _DISK_RATE)
        seconds = (used_bytes + cached_bytes) / device_rate + streaming + spilling
        return DecodeSpeed(tokens, float(f"{1 / seconds:.3g}"), spills=spilled > 0)

    lengths = {min(_LENGTHS[0], candidate.resident_tokens), candidate.resident_tokens, candidate.context} - {0}
    return tuple(map(speed, sorted(lengths)))


def _idle_bytes(candidate: Candidate, layer: Layer) -> int:
    """Of the experts that a token does not choose."""
    dtype, idle = candidate.problem.shard.spec.dtype, 0
    for moe in (body for body in layer.bodies if isinstance(body, Moe)):
        size = sum(weight_bytes(piece, dtype) for m in (moe.experts.gate_up, moe.experts.down) for piece in m.pieces)
        idle += size * (moe.router.rows - moe.routing.top_k) // moe.router.rows
    return idle
