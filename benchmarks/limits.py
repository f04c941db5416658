"""The machine's own limits, and the speed that they allow for a workload."""

import atexit
import functools
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peer_tools import model_folder, output_of
from benchmarks.workloads import THREADS, Workload
from tonnage.core.sizes import MIB
from tonnage.kernels.host_memory import allocate_host
from tonnage.runner.offload.stores import SpillFile

# With scales and zero points. The head is never below int8.
_WEIGHT_BYTES = {"16-bit": 2.0, "int8": 1 + 2 / 64, "int4": 0.5 + 4 / 32}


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
        return cls(bandwidth, dict(zip(_WEIGHT_BYTES, products, strict=True)))

    def speed(self, model: str, precision: str, work: Workload) -> float:
        """A step takes the longer of reading and multiplying. Attention is in 16 bits whatever the weights are."""
        config = json.loads(Path(model_folder(model), "config.json").read_text())
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        body, head = (
            layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"]),
            hidden * config["vocab_size"],
        )
        head_precision = "int8" if precision == "int4" else precision
        token_s, head_s = body / self.products_s[precision], head / self.products_s[head_precision]
        pair_s = 2 * layers * hidden / self.products_s["16-bit"]

        prefill_s = work.requests * work.prompt * (token_s + pair_s * work.prompt / 2)
        context = work.prompt + work.new / 2
        read_bytes = body * _WEIGHT_BYTES[precision] + head * _WEIGHT_BYTES[head_precision]
        read_s = (read_bytes + work.requests * context * layers * 4 * kv_width) / self.read_bytes_s
        step_s = max(read_s, work.requests * (token_s + head_s + pair_s * context))
        if work.requests == 1 and work.new:
            return 1 / step_s
        return work.tokens / (prefill_s + work.new * step_s)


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
