"""Compiles what the runner launches for models of real shapes, for a GPU that need not be there.

python -m tests.support.compile_kernels [--all] ARCHITECTURE ...

It prints a line of JSON for each kernel. Without --all, an architecture takes one variant of each kind, each another;
and a kind whose tiles and instructions are the same on every architecture goes to only one of them.
"""

import json
import os
import sys
import zlib
from collections import defaultdict
from dataclasses import replace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"
os.environ["TONNAGE_KERNELS"] = "builtin"  # absent_humming.py compiles the libraries' side

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support import planning
from tonnage.core.options import Options
from tonnage.core.sizes import KIB
from tonnage.kernels.cuda import device
from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.kernels.interface import NormWeight, PackedMatrix, PagedCache, Routes
from tonnage.planner.hardware.detect import Gpu
from tonnage.planner.ladder import make_plan
from tonnage.planner.precision import as_run_on
from tonnage.runner.loader.checkpoint import RandomWeights
from tonnage.runner.loader.weights import Loader
from tonnage.runner.runner import Runner
from tonnage.spec.kv_layout import layer_page_bytes
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.formats import GGML_BLOCKS, Ggml
from tonnage.spec.weights.layout import packed_bytes
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

# The processors, and the shared memory that one program may have, from NVIDIA's table of compute capabilities.
CHIPS = {
    75: device.Chip("T4", 75, 40, 64 * KIB),
    80: device.Chip("A100", 80, 108, 163 * KIB),
    86: device.Chip("RTX 3090", 86, 82, 99 * KIB),
    89: device.Chip("L40S", 89, 142, 99 * KIB),
    90: device.Chip("H100", 90, 132, 227 * KIB),
}
_ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": False}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_DEEPSEEK = {"hidden_size": 7168, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536}
_DEEPSEEK |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK |= {"first_k_dense_replace": 0, "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1}
_DEEPSEEK |= {"moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4, "quantization_config": _FP8}
_GEMMA = {"hidden_size": 3584, "num_attention_heads": 16, "head_dim": 256, "vocab_size": 256000}
_MINIMAX = {"hidden_size": 6144, "num_attention_heads": 64, "head_dim": 128, "intermediate_size": 9216}
_MINIMAX |= {"num_local_experts": 32, "num_experts_per_tok": 2, "num_hidden_layers": 2}
_MINIMAX |= {"layer_types": ["linear_attention", "full_attention"]}
_QWEN = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
_QWEN |= {"num_hidden_layers": 2, "full_attention_interval": 2}
_GEMMA4 = {"hidden_size": 2816, "num_attention_heads": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_local_experts": 32}
_NEMOTRON = {"hybrid_override_pattern": "M*E", "num_key_value_heads": 2, "n_routed_experts": 512}
_NEMOTRON |= {"num_experts_per_tok": 22, "moe_latent_size": 1024, "moe_intermediate_size": 2688}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 5376}
_SPILLS = {"kv_host_bytes": 1 << 30}

# One layer of each: the architecture, how its config differs from Mistral 7B's, and the options.
MODELS = {
    "Llama 3 8B": ("Llama", {"vocab_size": 128256}, {}),
    "Mistral 7B, GPTQ, FP8 KV": (
        "Llama",
        {"quantization_config": _ACT_ORDER},
        {"kv_cache_dtype": "fp8_e4m3"} | _SPILLS,
    ),
    "DeepSeek V3, FP8": ("DeepseekV3", _DEEPSEEK, {}),
    "Gemma 2 9B, int8": ("Gemma2", _GEMMA, {"quantization": "int8", "kv_cache_dtype": "int8"}),
    "Gemma 4 26B": ("Gemma4", _GEMMA4, {}),
    "gpt-oss 20B": ("GptOss", _GPT_OSS, _SPILLS),
    "MiniMax Text 01": ("MiniMax", _MINIMAX, {"kv_cache_dtype": "fp8_e5m2"}),
    "Qwen3.5 35B": ("Qwen3_5Moe", _QWEN, {}),
    "Nemotron 3 Super": ("NemotronH", _NEMOTRON, {}),
    "LFM2.5 1.2B": ("Lfm2", {"hidden_size": 2048, "num_hidden_layers": 2, "full_attn_idxs": [1]}, {}),
    "Llama 3 8B, NVFP4": ("Llama", {"quantization_config": {"quant_algo": "NVFP4"}}, {}),
    "Mixtral, MXFP4": ("Mixtral", {"quantization_config": {"quant_method": "mxfp4"}}, {}),
    "Llama 3 8B, fp32": ("Llama", {}, {"dtype": "fp32"}),
}


class AbsentDriver:
    """All that Triton asks a driver while it compiles."""

    def __init__(self, architecture):
        self.get_current_device = lambda: architecture  # which keys its caches
        self.get_current_stream = lambda _: None
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


class Collector(device.InterpretedDevice):
    """It notes each kernel, and runs nothing. Its memory is never touched, and so takes no room."""

    def __init__(self, chip):
        self.chip, self.kernels = chip, []

    def compile(self, *kernel):
        self.kernels.append(kernel)
        return lambda grid, values: None

    def multiply(self, out, x, weights):
        pass


def kernels_of(model, chip):
    architecture, changes, options = MODELS[model]
    options = Options(max_model_len=4096, kv_cache_memory_bytes=1 << 28, enforce_eager=True, **options)
    config = planning.config(f"{architecture}ForCausalLM", **{"num_hidden_layers": 1} | changes)
    gpus, collector = (Gpu(chip.name, 80 << 30, 80 << 30, divmod(chip.architecture, 10)),), Collector(chip)
    spec = as_run_on(planning.spec_of(config, options), gpus, options)
    plan = make_plan(spec, replace(planning.machine(), gpus=gpus), options)
    with mock.patch.object(device, "open_device", lambda: collector), mock.patch.object(Loader, "_load_expert"):
        Runner(RandomWeights(), spec, plan.stages[0], options, lambda _: None).close()
    return collector.kernels


def encoder_and_adapter_kernels(chip):
    """The calls that only these make: at BERT's shapes, for images, and for rank-16 adapters in one slot and four.

    They take the fallback kernels, which the models leave out.
    """
    collector, rows, width = Collector(chip), 512, 768
    calls = CudaBackend(collector, {"operand": 1 << 24, "sums": 1 << 24}, choice=KernelChoice()).record()

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    def floats(outputs, inputs, count=1):
        spec = Matrix((ModuleSlice("m", outputs),), inputs, count=count)
        return PackedMatrix(spec, "fp16", torch.empty(count, packed_bytes(spec, "fp16"), dtype=torch.uint8), None, None)

    count, x, gate_up, thin = ints(1), torch.empty(rows, width), torch.empty(rows, 2 * width), torch.empty(rows, 1, 16)
    calls.embed(count, x, ints(rows), floats(rows, width), "add")
    calls.norm_add(count, x, x, norm=NormWeight(x[0], 1e-12, x[1]))
    calls.act_and_mul(count, gate_up[:, :width], gate_up, "gelu")
    for shape, dtype in ((HeadShape(12, 64), "fp16"), (HeadShape(24, 32), "bf16"), (HeadShape(12, 64), "fp32")):
        pages = torch.empty(2, layer_page_bytes(shape, dtype), dtype=torch.uint8)
        cache = PagedCache(pages, dtype, shape, count, ints(64, 3), ints(64, 3), ints(64))
        calls.rope_and_cache(x, x, x, None, Rope(()), cache)
        calls.attend(x, gate_up, x, cache, scale=0.125, window=None, causal=False)
    calls.attend(x, gate_up, x, cache, scale=0.125, window=65, causal=False, distance_bias=torch.empty(12, 183))
    calls.attend(x, gate_up, x, cache, scale=0.125, window=1024, last_visible=ints(rows))
    calls.rope_cos_sin(count, x[:, :6], ints(3, rows), ints(rows), Rope((1.0, 0.1, 0.01), axes=(0, 1, 2)))
    for slots in (1, 4):
        routes = Routes(None, ints(rows), ints(slots + 1))
        calls.linear(
            count, thin, gate_up, floats(16, 2 * width, slots), routes=routes, norm=NormWeight(gate_up[0], 1e-6)
        )
        calls.linear(count, x[:, None], thin, floats(width, 16, slots), routes=routes, update="add")
    calls.prepare([])
    return collector.kernels


def gguf_kernels(number, chip):
    """An embedding, a GEMM and a grouped GEMM in one of ggml's types, for each range of rows."""
    collector, rows, dtype = Collector(chip), 512, "bf16" if chip.architecture >= 80 else "fp16"
    calls = CudaBackend(collector, dict.fromkeys(("operand", "sums", "unpacked"), 1 << 26)).record()

    def blocks(count):
        spec = Matrix((ModuleSlice("m", 2048, quantized=Ggml(number)),), 2048, count=count)
        return PackedMatrix(spec, dtype, torch.empty(count, packed_bytes(spec, dtype), dtype=torch.uint8), None, None)

    x, ints = torch.empty(rows, 2048), torch.zeros(2 * rows, dtype=torch.int32)
    calls.embed(ints[:1], x, ints[:rows], blocks(1), "set")
    calls.linear(ints[:1], torch.empty_like(x), x, blocks(1))
    calls.linear(ints[:1], torch.empty(rows, 2, 2048), x, blocks(8), routes=Routes(None, ints, ints[:9]))
    calls.prepare([])
    return [kernel for kernel in collector.kernels if "NUMBER" in kernel[0].arg_names]


def kind_of(function, arguments):
    """A name, and whether the kind differs by architecture: in its use of shared memory, or in how it takes FP8."""
    name, named = function.__name__, dict(zip(function.arg_names, arguments, strict=True))
    if name == "attend_tiles":
        return f"{name} {named['DEPTH']} {named['DECODES']}", named["DEPTH"] > 64
    if name == "_selective_scan":
        return f"{name} {named['ROWS']}", False
    if name == "_multiply" and named["VECTORS"] <= 16:
        return f"{name} {named['NUMBER']}", named["NUMBER"] in ("int4", "fp8")
    if name == "_multiply":
        return f"{name} {named['VECTORS']}", True
    return name, name in ("_look_up", "_rope_and_cache")


def chosen_kernels(chip, chips, takes_all):
    """With their models' names."""
    kinds, turn, place = defaultdict(list), list(CHIPS).index(chip.architecture), chips.index(chip)
    for model in MODELS:
        for kernel in kernels_of(model, chip):
            kinds[kind_of(*kernel[:2])].append((model, kernel))
    for kernel in encoder_and_adapter_kernels(chip):
        kinds[f"{kernel[0].__name__} apart", kernel[0].__name__ == "attend_tiles"].append(("BERT and LoRA", kernel))
    for (name, differs), variants in kinds.items():
        if takes_all:
            yield from variants
        elif differs or zlib.crc32(name.encode()) % len(chips) == place:
            yield variants[turn * len(variants) // len(CHIPS)]
    for index, number in enumerate(GGML_BLOCKS):
        if takes_all or index % len(chips) == place:
            variants = [(f"GGUF {number}", kernel) for kernel in gguf_kernels(number, chip)]
            yield from variants if takes_all else [variants[index % len(variants)]]


def main(words):
    chips = [CHIPS[int(word)] for word in words if word != "--all"]
    for chip in chips:
        triton.runtime.driver.set_active(AbsentDriver(chip.architecture))
        seen = set()
        for model, kernel in chosen_kernels(chip, chips, "--all" in words):
            compiled = device.compile_within(chip, *kernel)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                facts = {"architecture": chip.architecture, "model": model, "kernel": compiled.name}
                facts |= {"shared_bytes": compiled.metadata.shared, "binary_bytes": len(compiled.kernel)}
                print(json.dumps(facts | {"stages_lost": kernel[-1] - compiled.metadata.num_stages}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
