"""Times the loading of 4-bit checkpoints against the reading of their files, and compares peak memory with the plan.

python -m benchmarks.load [--gib 4] [--folder DIR] [FORMAT ...]
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.process import resident_bytes
from tonnage.core.sizes import GIB, MIB
from tonnage.engine.loop.core import EngineCore
from tonnage.engine.startup.preflight import plan_here
from tonnage.models.registry import load_spec

# Mistral 7B's layers, as many as the size asks for. The vocabulary is small, so that nearly every byte is quantized.
HIDDEN, INNER, KEYS, VOCABULARY, GROUP = 4096, 14336, 1024, 4096, 128
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
_W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP}}
FORMATS: dict[str, dict[str, Any]] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True, "sym": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": _W4A16},
        "ignore": ["lm_head"],
    },
}

Tensors = dict[str, NDArray[Any]]


class Load(NamedTuple):
    seconds: float
    peak_bytes: int
    planned_bytes: int  # for an idle engine: the runtime, the weights and the buffer that they pass through


def module_tensors(settings: dict[str, Any], rows: int, columns: int) -> Tensors:
    random, groups = np.random.default_rng(0), columns // GROUP
    codes = random.integers(-(2**31), 2**31, rows * columns // 8, np.int32)
    scales = random.uniform(0.001, 0.003, rows * groups).astype(np.float16)
    if settings["quant_method"] == "compressed-tensors":
        return {"weight_packed": codes.reshape(rows, -1), "weight_scale": scales.reshape(rows, -1)}
    shared = {"qzeros": np.full((groups, rows // 8), 0x77777777, np.int32), "scales": scales.reshape(-1, rows)}
    if settings["quant_method"] == "awq":
        return {"qweight": codes.reshape(columns, -1), **shared}
    g_idx = np.arange(columns, dtype=np.int32) // GROUP
    if settings.get("desc_act"):
        random.shuffle(g_idx)
    return {"qweight": codes.reshape(-1, rows), "g_idx": g_idx, **shared}


def write_checkpoint(folder: Path, settings: dict[str, Any], size_bytes: float) -> Path:
    norm, table = np.ones(HIDDEN, np.float16), np.full((VOCABULARY, HIDDEN), 0.01, np.float16)
    layer = {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}
    for module, shape in PROJECTIONS.items():
        layer |= {f"{module}.{name}": tensor for name, tensor in module_tensors(settings, *shape).items()}
    layers = math.ceil(size_bytes / sum(tensor.nbytes for tensor in layer.values()))
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": norm}
    tensors |= {f"model.layers.{index}.{name}": tensor for index in range(layers) for name, tensor in layer.items()}

    config = {"model_type": "llama", "dtype": "float16", "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    config |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"max_position_embeddings": 4096, "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "model.safetensors"
    with path.open("wb") as file:
        file.writelines(safetensors_bytes(tensors))
        file.flush()
        os.fsync(file.fileno())
    return path


def safetensors_bytes(tensors: Tensors) -> Iterator[bytes | memoryview]:
    """In the library's order, by type and then by name, but without its copy of the whole file in memory."""
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    entries, end = {}, 0
    for name, tensor in ordered:
        dtype = "I32" if tensor.dtype == np.int32 else "F16"
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (end, end + tensor.nbytes)}
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    yield len(header).to_bytes(8, "little") + header
    yield from (tensor.data for _, tensor in ordered)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(path: Path) -> float:
    buffer, started = bytearray(4 * MIB), time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - started


def load(folder: Path) -> Load:
    files, options = ModelFiles.open(str(folder)), Options(max_num_seqs=1)
    spec = load_spec(files, options)
    plan = plan_here(spec, options)
    planned_bytes = sum(plan.devices[0].items[item] for item in ("runtime", "weights")) + plan.stages[0].buffers["load"]
    started = time.perf_counter()
    with closing(EngineCore(files, spec, plan, options)):
        return Load(time.perf_counter() - started, resident_bytes().peak, planned_bytes)


def load_in_new_process(folder: Path) -> Load:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(load, folder).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"of {', '.join(FORMATS)}; all by default")
    parser.add_argument("--gib", type=float, default=4, help="the least size of each checkpoint")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; the temporary folder by default")
    args = parser.parse_args()
    if unknown := set(args.formats) - set(FORMATS):
        parser.error(f"unknown format {', '.join(sorted(unknown))}")

    print("| Format | GiB | Read, s/GiB | Load, s/GiB | Peak, MiB | Plan, MiB | Target |")
    print("|---|---|---|---|---|---|---|")
    missed = False
    for name in args.formats or FORMATS:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            path = write_checkpoint(Path(folder), FORMATS[name], args.gib * GIB)
            gib = path.stat().st_size / GIB
            evict(path)
            read = read_seconds(path)
            evict(path)
            cold = load_in_new_process(path.parent)
        met = cold.seconds <= max(1.5 * read, 2 * gib) and cold.peak_bytes <= cold.planned_bytes
        missed |= not met
        times = " | ".join(f"{seconds / gib:.2f}" for seconds in (read, cold.seconds))
        memory = f"{cold.peak_bytes / MIB:,.0f} | {cold.planned_bytes / MIB:,.0f}"
        print(f"| {name} | {gib:.2f} | {times} | {memory} | {'met' if met else 'MISSED'} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
