"""Times decoding against the GPU's memory bandwidth, and prefill against cuBLAS, on random weights at Llama 8B's size.

python -m benchmarks.gpu [--quantization int4] [--kv-cache-dtype fp8_e4m3] [--enforce-eager]
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tonnage.core.errors import TonnageError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import GIB
from tonnage.engine.loop.core import EngineCore
from tonnage.engine.startup.gpu_context import with_measured_context
from tonnage.engine.startup.preflight import plan_here
from tonnage.kernels.cuda.device import Device, open_device
from tonnage.kernels.torch_weights import TORCH_TYPES
from tonnage.models.registry import load_spec
from tonnage.planner.hardware.detect import Gpu, detect_gpus
from tonnage.planner.plan import Plan
from tonnage.planner.precision import as_run_on
from tonnage.spec.model import ModelSpec
from tonnage.spec.weight_layout import bundle_bytes
from tonnage.spec.weights import Matrix

TARGET = 0.8
LLAMA_8B = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"max_position_embeddings": 16384, "rope_theta": 500000.0}


@dataclass(frozen=True)
class Workload:
    decodes: Sequence[tuple[int, int]] = ((1, 128), (1, 8192), (16, 1024), (64, 512))  # requests, and their prompts
    prefills: Sequence[int] = (512, 2048, 8192)
    steps: int = 64
    repeats: int = 5
    copy_bytes: int = GIB


class Engine(NamedTuple):
    core: EngineCore
    spec: ModelSpec
    plan: Plan
    gpu: Gpu


def first_gpu() -> Gpu:
    """Where nvidia-ml-py is not installed, the GPU is taken to be empty."""
    if find_spec("pynvml") or not torch.cuda.is_available():
        return detect_gpus(Options(device="cuda"))[0]
    gpu = torch.cuda.get_device_properties(0)
    return Gpu(gpu.name, gpu.total_memory, gpu.total_memory, (gpu.major, gpu.minor))


@contextmanager
def random_engine(config: dict[str, Any], gpu: Gpu, **settings: Any) -> Iterator[Engine]:
    options = Options(device="cuda", dummy_weights=True, enable_prefix_caching=False, **settings)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        files, gpus = ModelFiles.open(folder), with_measured_context((gpu,))
        spec = load_spec(files, options)
        spec = as_run_on(spec, gpus, options)
        plan = plan_here(spec, options, gpus)
        with closing(EngineCore(files, spec, plan, options)) as core:
            yield Engine(core, spec, plan, gpus[0])


def add_random_sequence(
    engine: Engine, prompt_tokens: int, new_tokens: int, sampling: Sampling | None = None
) -> SequenceInput:
    seq_input = SequenceInput(
        random.choices(range(engine.spec.vocab_size), k=prompt_tokens), new_tokens, sampling or Sampling()
    )
    engine.core.add(seq_input)
    return seq_input


def drain(core: EngineCore) -> None:
    while core.has_work():
        for output in core.step():
            if output.error:
                raise output.error


def median_seconds(work: Callable[[], object], device: Device, repeats: int) -> float:
    """After one run that warms up."""
    seconds = []
    for _ in range(1 + repeats):
        device.mark()()
        started = time.perf_counter()
        work()
        device.mark()()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def copy_bytes_per_second(device: Device, load: Workload) -> float:
    """Read and written, by a copy within the device."""
    source, target = device.allocate(2 * load.copy_bytes).view(2, -1)
    return 16 * load.copy_bytes / median_seconds(lambda: [target.copy_(source) for _ in range(8)], device, load.repeats)


def decode(engine: Engine, requests: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
    """The seconds of a step, and the bytes that it must read: the cache, and all weights but the embedding."""
    core, spec, plan = engine.core, engine.spec, engine.plan
    seq_inputs = [
        add_random_sequence(engine, prompt_tokens, plan.max_model_len - prompt_tokens) for _ in range(requests)
    ]
    drawn: Counter[int] = Counter()
    while min(drawn[seq_input.seq_id] for seq_input in seq_inputs) < 2:
        drawn.update(output.seq_id for output in core.step() if output.token is not None)
    started = time.perf_counter()
    tokens = sum(len(core.step()) for _ in range(steps))
    seconds = (time.perf_counter() - started) / steps
    for seq_input in seq_inputs:
        core.abort(seq_input.seq_id)
    drain(core)
    if tokens != requests * steps:
        raise TonnageError(f"{requests} requests of {prompt_tokens} tokens do not decode together on this GPU")
    cached_tokens = requests * (prompt_tokens + steps / 2) + drawn.total()
    weight_bytes = bundle_bytes([w for w in spec.weights if spec.tied or w != spec.embedding], spec.dtype)
    return seconds, weight_bytes + cached_tokens * plan.cache.page_bytes / plan.page_tokens


def cublas_seconds(engine: Engine, device: Device, tokens: int, repeats: int) -> float:
    """For the layers' GEMMs alone, in 16 bits and in chunks as long as the engine's."""
    spec, rows = engine.spec, min(tokens, engine.plan.step.rows)
    kind: dict[str, Any] = {"dtype": TORCH_TYPES[spec.dtype], "device": device.place}
    gemms = [
        (
            torch.empty(rows, m.outputs, **kind),
            torch.randn(rows, m.inputs, **kind),
            torch.randn(m.outputs, m.inputs, **kind),
        )
        for m in spec.layers[0].weights
        if isinstance(m, Matrix)
    ]
    chunk = median_seconds(lambda: [device.multiply(*each) for _ in spec.layers for each in gemms], device, repeats)
    return chunk * tokens / rows


def run(config: dict[str, Any], load: Workload, **settings: Any) -> list[float]:
    """Prints the tables, and returns the shares."""
    gpu, shares = first_gpu(), []
    with closing(open_device()) as device:
        copying = copy_bytes_per_second(device, load)
        device.trim()
        bandwidth = gpu.bandwidth_gb_s * 1e9 if gpu.bandwidth_gb_s else copying
        print(f"{gpu.name}: copies at {copying / 1e9:,.0f} GB/s; shares are of {bandwidth / 1e9:,.0f} GB/s\n")
        with random_engine(config, gpu, max_num_seqs=max(count for count, _ in load.decodes), **settings) as engine:
            print("| Requests | Prompt | ms a step | Tokens/s | GB/s | Share of bandwidth |\n|---|---|---|---|---|---|")
            for requests, prompt_tokens in load.decodes:
                seconds, size = decode(engine, requests, prompt_tokens, load.steps)
                shares.append(size / seconds / bandwidth)
                rates = f"{1000 * seconds:.2f} | {requests / seconds:,.0f} | {size / seconds / 1e9:,.0f}"
                print(f"| {requests} | {prompt_tokens:,} | {rates} | {shares[-1]:.0%} |", flush=True)

            print("\n| Prompt | ms | Tokens/s | cuBLAS alone, ms | Share of cuBLAS |\n|---|---|---|---|---|")
            for tokens in load.prefills:
                seconds = median_seconds(
                    lambda tokens=tokens: (add_random_sequence(engine, tokens, 1), drain(engine.core)),
                    device,
                    load.repeats,
                )
                alone = cublas_seconds(engine, device, tokens, load.repeats)
                shares.append(alone / seconds)
                rates = f"{1000 * seconds:.1f} | {tokens / seconds:,.0f} | {1000 * alone:.1f}"
                print(f"| {tokens:,} | {rates} | {shares[-1]:.0%} |", flush=True)
    print(f"\n{sum(share >= TARGET for share in shares)} of {len(shares)} reach the target of {TARGET:.0%}")
    return shares


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--kv-cache-dtype", choices=("fp8_e4m3", "fp8_e5m2", "int8"))
    parser.add_argument("--enforce-eager", action="store_true")
    try:
        return int(min(run(LLAMA_8B, Workload(), **vars(parser.parse_args()))) < TARGET)
    except TonnageError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    raise SystemExit(main())
