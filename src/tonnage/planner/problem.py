"""The planner's inputs: the model's sizes and the memory budgets, which no rung of the ladder changes."""

import functools

from tonnage.core.options import DeviceKind, KvType, Options
from tonnage.core.sizes import KIB, MIB
from tonnage.planner.hardware.detect import Hardware
from tonnage.planner.memory import allowances
from tonnage.planner.memory.activations import Activations
from tonnage.planner.memory.budgets import DeviceBudget, default_pool_bytes, gpu_budget, host_budget_bytes
from tonnage.planner.memory.experts import ExpertSizes
from tonnage.planner.memory.reads import LayerReads, WeightReads, layer_reads, weight_reads
from tonnage.planner.memory.tower import decoding_bytes, tower_bytes
from tonnage.planner.plan import Parallel, Plan
from tonnage.spec.kv_layout import KV_VALUE_BYTES, CacheLayout, lay_out_cache
from tonnage.spec.lora import lora_matrices
from tonnage.spec.model import ModelSpec
from tonnage.spec.sharding import shard
from tonnage.spec.weights.layout import bundle_bytes
from tonnage.spec.weights.tensors import Matrix

_LOAD_BUFFER_BYTES = 4 * MIB


class ShardSizes:
    """The sizes of the largest tensor-parallel shard of a model."""

    def __init__(self, whole: ModelSpec, tensor: int, kv_dtype: KvType) -> None:
        self.spec = spec = shard(whole, 0, tensor)
        # Ranks may repeat the KV heads of only some layers, so the groups that fill pages depend on the shard.
        self.cache: CacheLayout = lay_out_cache(spec, kv_dtype)
        self.whole_cache = self.cache.for_layers(whole, range(len(whole.layers)))
        self.unsharded_cache = lay_out_cache(whole, kv_dtype) if tensor > 1 else self.cache
        self.activations = Activations(spec, kv_dtype, tensor_parallel=tensor > 1)
        self.layer_bytes = [bundle_bytes(layer.weights, spec.dtype) for layer in spec.layers]
        self.experts = ExpertSizes(spec)
        self.input_bytes = functools.cache(self._input_bytes)
        self.head_bytes = bundle_bytes([*spec.final_norm.vectors, spec.head], spec.dtype)
        input_bytes = self.input_bytes(embedding_resident=True, holds_head=True)
        self.weight_bytes = input_bytes + sum(self.layer_bytes) + self.head_bytes
        layers = (range(index, index + 1) for index in range(len(spec.layers)))
        self.layer_adapter_bytes = [bundle_bytes(lora_matrices(spec, layer), spec.dtype) for layer in layers]
        matrices = [weight for weight in spec.weights if isinstance(weight, Matrix)]
        widest_row_bytes = max(4 * max(m.columns, m.rows if m.quantized else 0) for m in matrices)
        self.load_buffer_bytes = max(_LOAD_BUFFER_BYTES, widest_row_bytes)

    @functools.cached_property
    def layer_reads(self) -> list[LayerReads]:
        return [layer_reads(self.spec, layer, KV_VALUE_BYTES[self.cache.dtype]) for layer in self.spec.layers]

    @functools.cached_property
    def head_reads(self) -> WeightReads:
        return weight_reads(self.spec.head.pieces, self.spec.dtype)

    def _input_bytes(self, *, embedding_resident: bool, holds_head: bool) -> int:
        weights = self.spec.input_weights(embedding_resident=embedding_resident, holds_head=holds_head)
        return bundle_bytes(weights, self.spec.dtype)


class Problem:
    """The fixed inputs for one parallel layout: the shard's sizes, each device's budget, and the processes' RAM."""

    def __init__(
        self, shard: ShardSizes, hardware: Hardware, options: Options, parallel: Parallel, draft: Plan | None = None
    ) -> None:
        self.shard, self.hardware, self.options, self.parallel = shard, hardware, options, parallel
        self.device: DeviceKind = "cuda" if hardware.gpus else "cpu"  # of the layers and the KV pool
        self.threads = max(1, hardware.threads * hardware.nodes // parallel.ranks)
        self.host_budget_bytes = host_budget_bytes(hardware, options)
        self.default_pool_bytes = default_pool_bytes(hardware, options)
        self.unified = any(gpu.unified for gpu in hardware.gpus)  # then each machine has one GPU
        self.ram_is_a_tier = self.device == "cuda" and not self.unified
        # Whether experts that are off the device are copied to it to be multiplied. If not, the CPU's kernels do it.
        # With unified memory the copy crosses no bus, and the GPU reads that memory faster than the cores do.
        cpu_computes = hardware.has_cpu_kernels and not self.unified if hardware.gpus else not options.kernels_use_torch
        self.copies_experts = not cpu_computes
        asked_bytes = options.offload_weight_bytes
        self.asked_expert_bytes = asked_bytes if options.offload_only_experts and shard.experts.moes else 0
        self.asked_stream_bytes = 0 if options.offload_only_experts else asked_bytes

        by_default = options.engine_loop == "auto" and self.device == "cuda"
        self.loop_process = by_default or options.engine_loop == "process"
        # Each process may hold its copy of all that requests have leased, and a heap keeps the size of its peak.
        self.reserve_copies = 2 if self.loop_process else 1

        spec = shard.spec
        alone = parallel.ranks == 1 and not options.on_ray  # then the rank runs in the loop's process
        needs_torch = options.kernels_use_torch or not alone
        torch = allowances.torch_bytes(hardware.cpu_only_torch and not options.kernels_use_torch)
        libraries = torch if needs_torch else 0
        if self.device == "cuda":
            libraries = allowances.CUDA_HOST_BYTES
        # A rank of its own holds the images' files of each open step, and of the one that it has just run.
        files = 0 if alone else parallel.pipeline + 2
        self.tower = tower_bytes(spec, self.device, self.threads, 0 if libraries else torch, files)
        self.draft = draft
        self.first_stage_items = self.tower.items | ({"draft_model": _draft_bytes(draft)} if draft else {})
        if options.on_ray:
            libraries += allowances.RAY_BYTES
        in_server = alone and not self.loop_process
        server = allowances.server_bytes(
            hardware, libraries if in_server else 0, spec.vocab_size, is_encoder=not spec.causal
        )
        server += 4 * spec.pooler.parameters if spec.pooler else 0
        loop = (
            allowances.loop_process_bytes(hardware, 0 if spec.pooler else spec.vocab_size) if self.loop_process else 0
        )
        # `server_bytes` are those of the processes that hold no rank.
        if in_server:
            self.server_bytes, process_bytes = 0, server
        elif alone:
            self.server_bytes, process_bytes = server + decoding_bytes(spec.tower), loop + libraries
        else:
            self.server_bytes = server + decoding_bytes(spec.tower) + loop
            process_bytes = allowances.INTERPRETER_BYTES + libraries
        self.rank_process_bytes = (
            process_bytes + 128 * KIB * self.threads + (allowances.DRAFT_HOST_BYTES if draft else 0)
        )

        if self.device == "cuda":
            gpus = hardware.gpus[: parallel.ranks]
            self.device_budgets = [gpu_budget(gpu, options, uses_nccl=not alone) for gpu in gpus]
        else:
            budget = (self.host_budget_bytes - self.server_bytes) // self.ranks_on_host
            self.device_budgets = [DeviceBudget("cpu", budget, budget, self.rank_process_bytes)] * parallel.ranks

    @property
    def ranks_on_host(self) -> int:
        return min(self.parallel.ranks, self.hardware.max_ranks_per_node or self.parallel.ranks)

    def stage_budget(self, stage: int) -> DeviceBudget:
        """A stage's ranks hold equal shards, so the smallest of them counts."""
        tensor = self.parallel.tensor
        devices = self.device_budgets[stage * tensor : (stage + 1) * tensor]
        names, budgets, ceilings, runtimes = zip(*devices, strict=True)
        return DeviceBudget(names[0], min(budgets), min(ceilings), max(runtimes))


def _draft_bytes(draft: Plan) -> int:
    """What a draft model adds to the first rank's device. It shares that rank's runtime."""
    items = draft.devices[0].items
    return sum(items.values()) - items["runtime"] + (0 if draft.on_cpu else allowances.CUDA_DRAFT_BYTES)
