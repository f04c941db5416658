"""The machine's own limits, and the speed that they allow for a workload."""

import atexit
import functools
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peer_tools import output_of
from benchmarks.workloads import THREADS, Workload
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import MIB
from tonnage.kernels.host_memory import allocate_host
from tonnage.models.registry import load_spec
from tonnage.runner.offload.stores import SpillFile
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import Moe
from tonnage.spec.weights.layout import bundle_bytes


@functools.cache
def _program(only_avx2: bool) -> Path:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    target = ("-mavx2", "-mfma") if only_avx2 else ("-march=native",)
    source, program = Path(__file__).with_suffix(".cpp"), Path(folder, "limits")
    output_of("c++", "-std=c++20", "-O2", "-pthread", *target, source, "-o", program)
    return program


@dataclass(frozen=True)
class Limits:
    read_bytes_s: float
    products_s: dict[str, float]  # multiply-adds, by the precision of the weights

    @classmethod
    def measure(cls, only_avx2: bool) -> "Limits":
        bandwidth, *products = map(float, output_of(_program(only_avx2), THREADS).split())
        return cls(bandwidth, dict(zip(("16-bit", "int8", "int4"), products, strict=True)))

    def speed(self, model: str, precision: str, work: Workload) -> float:
        """A step takes the longer of reading and multiplying. Mixers are in floats whatever the weights are."""
        costs = _costs(model, precision if precision in ("int8", "int4") else None)
        precision = precision if precision in self.products_s else "int4"  # a GGUF file of mostly 4 bits
        head_precision = "int8" if precision == "int4" else precision
        mixer_products_s = self.products_s["16-bit"]
        token_s = costs.token_weights / self.products_s[precision] + costs.state_products / mixer_products_s
        head_s = costs.head_weights / self.products_s[head_precision]
        pair_s = costs.pair_products / mixer_products_s

        prefill_s = work.requests * work.prompt * (token_s + pair_s * work.prompt / 2)
        context = work.prompt + work.new / 2
        weight_bytes = costs.bytes_used(work.requests)
        read_s = (weight_bytes + work.requests * (context * costs.kv_bytes + costs.state_bytes)) / self.read_bytes_s
        step_s = max(read_s, work.requests * (token_s + head_s + pair_s * context))
        if work.requests == 1 and work.new:
            return 1 / step_s
        return work.tokens / (prefill_s + work.new * step_s)


@dataclass(frozen=True)
class _Costs:
    """A model's work, summed over its layers."""

    token_weights: float  # by which the layers multiply one token
    head_weights: int
    dense_bytes: int  # with the head's
    expert_bytes: int
    chosen_share: float  # of the experts, by one token
    pair_products: int  # multiply-adds, for each token that a token attends to
    kv_bytes: int  # of one token
    state_bytes: int  # of one sequence

    @property
    def state_products(self) -> int:
        """A token reads each fp32 value of a delta net's state for its key, updates it, and reads it for its query."""
        return 3 * self.state_bytes // 4

    def bytes_used(self, tokens: int) -> float:
        """By at least one of so many tokens, each of which chooses its experts at random."""
        return self.dense_bytes + self.expert_bytes * (1 - (1 - self.chosen_share) ** tokens)


@functools.cache
def _costs(model: str, quantization: str | None) -> _Costs:
    spec = load_spec(ModelFiles.open(model), Options(quantization=quantization))
    moes = [body for body in spec.bodies if isinstance(body, Moe)]
    attentions = [body for body in spec.bodies if isinstance(body, Attention)]
    weights = [weight for layer in spec.layers for weight in layer.weights]
    experts = [matrix for moe in moes for matrix in (moe.experts.gate_up, moe.experts.down)]
    chosen_share = moes[0].routing.top_k / moes[0].router.rows if moes else 0
    unchosen_weights = (1 - chosen_share) * sum(matrix.parameters for matrix in experts)
    states = [state for layer in spec.layers for state in layer.states.values()]
    return _Costs(
        token_weights=sum(weight.parameters for weight in weights) - unchosen_weights,
        head_weights=spec.head.parameters,
        dense_bytes=bundle_bytes([*weights, spec.head], spec.dtype) - bundle_bytes(experts, spec.dtype),
        expert_bytes=bundle_bytes(experts, spec.dtype),
        chosen_share=chosen_share,
        pair_products=sum(2 * each.heads * each.head_dim for each in attentions),
        kv_bytes=sum(2 * 2 * each.kv_heads * each.head_dim for each in attentions),
        state_bytes=sum(state.blocks * state.block_bytes for state in states),
    )


def disk_read_bytes_s(folder: Path, size_bytes: int) -> float:
    """Direct reads of 2 MiB, four at a time, from a file of this size; the best of five passes."""
    buffers, offsets = allocate_host(8 * MIB).reshape(4, -1), range(0, size_bytes, 2 * MIB)
    buffers[:] = 1
    with closing(SpillFile(folder)) as file, ThreadPoolExecutor(4) as pool:
        for offset in offsets:
            file.write(offset, buffers[0])

        def one_pass() -> float:
            started = time.perf_counter()
            list(pool.map(lambda reader: [file.read(at, buffers[reader]) for at in offsets[reader::4]], range(4)))
            return len(offsets) * 2 * MIB / (time.perf_counter() - started)

        return max(one_pass() for _ in range(5))
