"""What is to be fitted, the room that there is, and the sizes that no rung of the ladder changes."""

from typing import NamedTuple

from tonnage.core.options import KvType, Options
from tonnage.core.sizes import GIB, KIB, MIB
from tonnage.models.lora import stacks
from tonnage.models.sharding import shard
from tonnage.models.spec import ModelSpec
from tonnage.models.weights import Matrix
from tonnage.planner.activations import Activations
from tonnage.planner.allowances import torch_bytes
from tonnage.planner.cache import CacheLayout, lay_out_cache
from tonnage.planner.hardware import Gpu, Hardware
from tonnage.planner.plan import Parallel
from tonnage.planner.tower import decoding_bytes, tower_bytes
from tonnage.planner.weights import bundle_bytes

DEFAULT_GPU_SHARE = 0.9
# Left free on a GPU that is filled to the brim, for the driver and for a display.
GPU_MARGIN_BYTES = 512 * MIB
_LOAD_BUFFER_BYTES = 4 * MIB

# Allowances, measured on a server under load: the interpreter with its libraries, and the tokenizer's tables. Those
# take more while they load, but less than the weights, which are not there yet.
_INTERPRETER_BYTES = 80 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 512
# An encoder with so large a vocabulary usually has XLM-RoBERTa's, a Unigram model whose trie takes 1,180 bytes a token.
_UNIGRAM_TOKENS, _UNIGRAM_BYTES_PER_TOKEN = 200_000, 1280
# What a process that has made its plan still has to import and start.
_STILL_TO_START_BYTES = 44 * MIB
# What Ray adds to each rank's. Its own services are not ours to count.
_RAY_BYTES = 100 * MIB
# Not measured, but taken from public logs: what torch, Triton and the CUDA libraries hold on the host; the CUDA context
# with the libraries' workspaces; and NCCL's buffers. What is measured at start may raise the second.
_CUDA_HOST_BYTES = 2 * GIB
_CUDA_CONTEXT_BYTES = 560 * MIB
_NCCL_BYTES = 400 * MIB


class Share:
    """The sizes of the largest tensor-parallel share of a model."""

    def __init__(self, whole: ModelSpec, tensor: int, kv_dtype: KvType) -> None:
        self.spec = spec = shard(whole, 0, tensor)
        self.whole_cache: CacheLayout = lay_out_cache(whole, kv_dtype)
        self.activations = Activations(spec, self.whole_cache.dtype, summed=tensor > 1)
        self.layer_bytes = [bundle_bytes(layer.weights, spec.dtype) for layer in spec.layers]
        self.embedding_bytes = bundle_bytes([spec.embedding], spec.dtype)
        self.added_embedding_bytes = bundle_bytes(spec.added_embeddings, spec.dtype)
        self.head_bytes = bundle_bytes([*spec.final_norm.vectors, spec.head], spec.dtype)
        tables_bytes = (0 if spec.tied else self.embedding_bytes) + self.added_embedding_bytes
        self.weight_bytes = tables_bytes + sum(self.layer_bytes) + self.head_bytes
        layers = (range(index, index + 1) for index in range(len(spec.layers)))
        self.layer_adapter_bytes = [bundle_bytes(stacks(spec, layer), spec.dtype) for layer in layers]
        matrices = [weight for weight in spec.weights if isinstance(weight, Matrix)]
        widest_row_bytes = max(4 * max(m.columns, m.rows if m.quantized else 0) for m in matrices)
        self.load_buffer_bytes = max(_LOAD_BUFFER_BYTES, widest_row_bytes)


class Room(NamedTuple):
    """What a device offers."""

    name: str
    budget_bytes: int
    ceiling_bytes: int  # how far the ladder may raise the budget
    runtime_bytes: int


class Problem:
    def __init__(self, share: Share, hardware: Hardware, options: Options, parallel: Parallel) -> None:
        self.share, self.hardware, self.options, self.parallel = share, hardware, options, parallel
        self.on_gpu = bool(hardware.gpus)
        self.threads = max(1, hardware.threads * hardware.nodes // parallel.ranks)

        ram_share = None if self.on_gpu else options.gpu_memory_utilization
        limits = (options.memory_limit, int(ram_share * hardware.total_bytes) if ram_share else None)
        self.host_budget_bytes = min([hardware.available_bytes, *(limit for limit in limits if limit is not None)])

        alone = parallel.ranks == 1 and not options.on_ray  # then the rank runs in the server's own process
        needs_torch = options.backend == "reference" or not alone
        torch = torch_bytes(hardware.cpu_only_torch and options.backend == "cpu")
        libraries = _CUDA_HOST_BYTES if self.on_gpu else torch if needs_torch else 0
        self.tower = tower_bytes(share.spec, self.on_gpu, self.threads, 0 if libraries else torch)
        libraries += _RAY_BYTES * options.on_ray
        server = max(_INTERPRETER_BYTES + alone * libraries, hardware.process_bytes + _STILL_TO_START_BYTES)
        is_unigram = not share.spec.causal and share.spec.vocab_size >= _UNIGRAM_TOKENS
        server += (_UNIGRAM_BYTES_PER_TOKEN if is_unigram else _TOKENIZER_BYTES_PER_TOKEN) * share.spec.vocab_size
        server += 4 * share.spec.pooler.parameters if share.spec.pooler else 0
        self.server_bytes = 0 if alone else server + decoding_bytes(share.spec.tower)
        self.rank_process_bytes = (server if alone else _INTERPRETER_BYTES + libraries) + 128 * KIB * self.threads

        if self.on_gpu:
            self.rooms = [self._gpu_room(gpu) for gpu in hardware.gpus[: parallel.ranks]]
        else:
            budget = (self.host_budget_bytes - self.server_bytes) // self.ranks_on_host
            self.rooms = [Room("cpu", budget, budget, self.rank_process_bytes)] * parallel.ranks

    @property
    def ranks_on_host(self) -> int:
        return min(self.parallel.ranks, self.hardware.most_ranks_on_node or self.parallel.ranks)

    def stage_room(self, stage: int) -> Room:
        """A stage's ranks hold equal shares, so the smallest of them counts."""
        tensor = self.parallel.tensor
        names, budgets, ceilings, runtimes = zip(*self.rooms[stage * tensor : (stage + 1) * tensor], strict=True)
        return Room(names[0], min(budgets), min(ceilings), max(runtimes))

    def _gpu_room(self, gpu: Gpu) -> Room:
        share, limit = self.options.gpu_memory_utilization, self.options.gpu_memory_limit
        ceiling = max(0, gpu.free_bytes - GPU_MARGIN_BYTES)
        if asked := [size for size in (limit, int(share * gpu.total_bytes) if share else None) if size is not None]:
            ceiling = min(ceiling, *asked)
        budget = ceiling if asked else min(ceiling, int(DEFAULT_GPU_SHARE * gpu.total_bytes))
        runtime = max(_CUDA_CONTEXT_BYTES, gpu.context_bytes) + (_NCCL_BYTES if self.parallel.ranks > 1 else 0)
        return Room(gpu.name, budget, ceiling, runtime)
